"""The worker that joins a caller on its processor holds nobody up, and leaves no thread in the idle class."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from helpers import running, start_python
from rig import KIB, make_file, wait_for

pytestmark = pytest.mark.concurrent

MODULE = "site-packages/module.py"  # each stat of it is a request, which is answered from memory
# Calls stat until it gets a line, and then looks for the file that this names.
STAT_IN_TURN = """
import os, select, sys
while not select.select([0], [], [], 0)[0]:
    os.stat(sys.argv[1])
print(os.path.exists(input()))
"""


def lowered_threads(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            thread = int(task.name)
            is_pinned = os.sched_getaffinity(thread) != os.sched_getaffinity(pid)
            if is_pinned or os.sched_getscheduler(thread) != os.SCHED_OTHER:
                found.append(thread)
    return found


def await_escort(pid):
    def is_escort(thread):
        name = Path(f"/proc/{pid}/task/{thread}/comm").read_text()
        return name == "fuse\n" and os.sched_getscheduler(thread) == os.SCHED_IDLE

    return wait_for(lambda: next(filter(is_escort, lowered_threads(pid)), None), "an escort", 60)


@pytest.fixture
def daemon(share, mount):
    make_file(share.disk / MODULE, KIB)
    make_file(share.disk / "cold.bin", KIB)
    return mount(share.path, env={"STOKER_TEST_EAGER_ESCORT": "1"})


@pytest.fixture
def caller(daemon):
    pid = daemon.status()["pid"]
    with running(start_python(STAT_IN_TURN, daemon.path / MODULE, stdin=subprocess.PIPE)) as process:
        await_escort(pid)
        yield process
    wait_for(lambda: not lowered_threads(pid), "every thread to be as it was")


def test_an_escort_keeps_its_turn_at_the_disks(daemon, caller):
    escort = await_escort(daemon.status()["pid"])
    assert subprocess.check_output(["ionice", "-p", str(escort)], text=True).startswith("best-effort")


def test_an_escort_that_waits_for_the_source_holds_nobody_else_up(share, daemon, caller):
    share.set(hang="all")
    print(daemon.path / "cold.bin", file=caller.stdin, flush=True)
    wait_for(lambda: share.counters().held_calls, "its call to hang")
    # The daemon refuses such a name by itself.
    with running(start_python("import os, sys; os.stat(sys.argv[1])", daemon.path / ("x" * 300))) as other:
        assert other.wait(30) == 1
    share.set(hang=())
    assert caller.communicate(timeout=60)[0] == "True\n"


def test_nor_does_one_whose_processor_is_taken_by_other_work(daemon, caller):
    def served():
        return daemon.status()["requests"]["lookup"]

    with contextlib.ExitStack() as stack:
        for processor in sorted(os.sched_getaffinity(0))[:4] * 2:
            hog = stack.enter_context(running(start_python("while True: pass")))
            os.sched_setaffinity(hog.pid, {processor})
        os.sched_setaffinity(caller.pid, {processor})
        before = served()
        wait_for(lambda: served() > before + 5000, "the caller to go on", 60)
