"""What is checked and loaded ahead of a process: by its user's history, or as it enters a Python package."""

import compileall
import os
import subprocess
import time

import pytest

from helpers import as_user, running, start_python
from rig import KIB, MIB, make_file, run_stoker, wait_for
from stalls import unless_stalled

SITE = "env/lib/python3.12/site-packages"
MODULES = 25  # with their bytecode, fewer than history looks ahead at first
# Imports one module, waits for a line, and then imports the rest.
IMPORT = """
import sys
sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])
import pkg.m0
print(flush=True)
input()
print(sum(__import__(f"pkg.m{i}", fromlist="value").value for i in range(int(sys.argv[2]))))
"""


def install(disk, packages=("pkg", "unused")):
    for package in packages:
        (disk / SITE / package).mkdir(parents=True)
        (disk / SITE / package / "__init__.py").touch()
        make_file(disk / SITE / package / "data.bin", 10 * KIB)
        for number in range(MODULES):
            (disk / SITE / package / f"m{number}.py").write_text(f"value = {number}\npad = {'x' * 5000!r}\n")
    compileall.compile_dir(disk / SITE, quiet=1)


def importer(root):
    return running(start_python(IMPORT, root / SITE, MODULES, stdin=subprocess.PIPE))


def await_silence(share):
    def is_silent():
        before = share.counters()
        time.sleep(0.3)
        return share.counters() == before

    wait_for(is_silent, "prefetch to end")


def import_with_a_pause(share, root):
    """Returns what has been read. The modules that follow the pause cost next to no calls of their own."""
    share.reset()
    with importer(root) as process:
        assert process.stdout.readline() == "\n"
        with unless_stalled():
            wait_for(lambda: share.calls()["query"] > 2 * MODULES, "checks of the modules and their bytecode")
        await_silence(share)
        before = share.counters().round_trips
        assert process.communicate("\n", timeout=60)[0] == f"{sum(range(MODULES))}\n"
    with unless_stalled():
        assert share.counters().round_trips - before < MODULES
    return share.paths_read()


def test_a_package_is_fetched_as_it_is_entered_and_then_checked_by_history(share, mount):
    install(share.disk)
    daemon = mount(share.path, "--ttl", "1h")
    read = import_with_a_pause(share, daemon.path)
    with unless_stalled():
        assert len(read) == MODULES + 1
    assert all("/pkg/__pycache__/" in path for path in read)
    assert import_with_a_pause(share, daemon.path) == {}

    assert daemon.stop() == 0
    daemon = mount(share.path, "--ttl", "1h", cache=daemon.cache)
    assert import_with_a_pause(share, daemon.path) == {}
    with unless_stalled():
        assert daemon.status()["pushed_bytes"] >= MODULES // 2 * 4 * KIB


def test_a_walk_of_an_environment_fetches_nothing(share, mount):
    install(share.disk)
    subprocess.run(["du", mount(share.path).path], check=True, capture_output=True)
    await_silence(share)
    assert share.paths_read() == {}


@pytest.mark.parametrize("uid", [1001, 1002], ids=["same user", "another user"])
@unless_stalled()
def test_history_loads_the_ranges_that_its_own_user_read(share, mount, uid):
    names = [f"{letter}.yaml" for letter in "hcafbged"]
    for name in names:
        make_file(share.disk / name, 10)
    make_file(share.disk / "table", 20 * MIB)
    daemon = mount(share.path, "--allow-other")
    script = (
        "my $skip = shift; for (@ARGV) { open my $f, '<', $_ or die; sysseek $f, /table/ ? $skip : 0, 0;"
        "sysread $f, my $b, 10 or die } $| = 1; print qq(\\n); <STDIN>"
    )

    def reader(user, *files):
        command = [*as_user(user), "perl", "-e", script, str(7 * MIB), *(daemon.path / f for f in files)]
        return running(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    with reader(1001, *names, "table") as process:
        process.stdout.readline()
    await_silence(share)
    needed = share.paths_read()["table"]
    run_stoker("evict", daemon.path, check=True)
    share.reset()
    with reader(uid, *names[:6]) as process:
        process.stdout.readline()
        await_silence(share)
    read = share.paths_read()
    assert set(read) == ({*names, "table"} if uid == 1001 else set(names[:6]))
    assert read.get("table", 0) <= needed < MIB


def test_the_kernel_keeps_an_absent_name_until_a_refresh(share, mount):
    share.set(cache_seconds=0)
    install(share.disk, ["pkg"])
    daemon = mount(share.path, "--immutable")
    package = os.open(daemon.path / SITE / "pkg", os.O_PATH)
    before = daemon.status()["requests"]["lookup"]
    assert not any(os.access("new.py", os.F_OK, dir_fd=package) for _ in range(1000))
    assert daemon.status()["requests"]["lookup"] - before < 500
    (share.disk / SITE / "pkg/new.py").touch()
    assert not os.access("new.py", os.F_OK, dir_fd=package)
    run_stoker("refresh", daemon.path, check=True)
    assert os.access("new.py", os.F_OK, dir_fd=package)
    os.close(package)


def test_a_link_that_the_kernel_keeps_is_whole_and_follows_a_refresh(share, mount):
    """Made again in place, it is likely to get the same inode number."""
    link = share.disk / "link"
    link.symlink_to("../outside-0")
    daemon = mount(share.disk, "--immutable")
    for number in range(3):
        for _ in range(2):
            assert os.readlink(daemon.path / "link") == f"{share.disk.parent}/outside-{number}"
        link.unlink()
        link.symlink_to(f"../outside-{number + 1}")
        run_stoker("refresh", daemon.path, check=True)
