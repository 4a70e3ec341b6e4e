"""stoker.mount and PlannedSampler."""

import itertools
import json
import os
import pickle
import random
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import stoker as package
from helpers import running, start_python
from rig import KIB, is_mounted, make_file, run_stoker, wait_for

pytestmark = pytest.mark.usefixtures("stoker")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(package.__file__).parents[1]))


@pytest.fixture
def source(scratch):
    (scratch / "the source").mkdir()
    (scratch / "the source/a.txt").write_text("hello")
    return scratch / "the source"


def status_of(root):
    return json.loads(run_stoker("status", root, "--json", check=True).stdout)


def test_a_mount_is_shared_and_ends_with_its_last_user(source):
    with package.mount(source, read_only=True) as root:
        with package.mount(str(source), read_only=True, immutable=False, ttl=None) as again:
            assert again == root
        joined = run_stoker("run", source, "--read-only", "--", "printenv", "STOKER_MOUNT", check=True)
        assert joined.stdout == f"{root}\n"
        assert (root / "a.txt").read_text() == "hello"
    assert not is_mounted(root)


def test_options_become_flags(source, scratch):
    held = package.mount(
        source,
        scratch / "mount\npoint",
        cache_dir=scratch / "my cache",
        cache_size="64M",
        memory=32 << 20,
        ttl=timedelta(minutes=5),
        class_=["model:*.txt", "log:*.out"],
    )
    with held as root:
        assert os.fspath(held) == str(root) == str(scratch / "mount\npoint")
        status = status_of(root)
        assert (status["cache_dir"], status["memory_limit_bytes"]) == (str(scratch / "my cache"), 32 << 20)
        assert json.loads(run_stoker("inspect", root / "a.txt", "--json").stdout)["class"] == "model"
    held.close()


@pytest.mark.parametrize(
    ("name", "options", "kind", "message"),
    [
        ("absent", {}, package.Error, "absent.*No such file"),
        ("the source", {"cache_sise": "1G"}, ValueError, "cache-size"),
        ("the source", {"cache_size": "lots"}, ValueError, "lots"),
        ("the source", {"in_place": True}, ValueError, "mountpoint"),
    ],
)
def test_a_refusal_names_its_cause(source, scratch, name, options, kind, message):
    with pytest.raises(kind, match=message):
        package.mount(scratch / name, scratch / "mount", **options)


FORKING = """
import os, sys, stoker
with stoker.mount(*sys.argv[1:]) as root:
    if os.fork() == 0:
        sys.exit()
    os.wait()
    print((root / "a.txt").read_text())
    waiting, ended = os.pipe()
    if os.fork() == 0:
        os.close(ended)
        os._exit(len(os.read(waiting, 1)))
print(os.path.ismount(root), "torch" in sys.modules)
"""


def test_a_forked_child_neither_ends_the_mount_nor_holds_it_up(source, scratch):
    with running(start_python(FORKING, source, scratch / "mount")) as program:
        assert program.stdout.read() == "hello\nFalse False\n"


INTERRUPTED = """
import signal, sys, stoker
signal.signal(signal.SIGINT, lambda *_: None)
root = stoker.mount(*sys.argv[1:]).path
while True:
    print((root / "a.txt").read_text(), flush=True)
    if not sys.stdin.readline():
        break
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_mount_outlasts_ctrl_c_and_ends_with_the_program(source, scratch, killed):
    root = scratch / "mount"
    with start_python(INTERRUPTED, source, root, stdin=subprocess.PIPE, start_new_session=True) as program:
        assert program.stdout.readline() == "hello\n"
        os.killpg(program.pid, signal.SIGINT)
        print(file=program.stdin, flush=True)
        assert program.stdout.readline() == "hello\n"
        if killed:
            program.kill()
    wait_for(lambda: not is_mounted(root), "the end of the mount")


@pytest.fixture
def plans(scratch, monkeypatch):
    """Returns the orders announced so far, seen on their way to the real command."""
    announced, run = [], subprocess.run

    def spy(command, **options):
        if command[1] == "plan":
            announced.append([Path(os.fsdecode(path)) for path in options["input"].split(b"\0")[:-1]])
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", spy)
    return announced


def test_a_planned_order_is_fetched_before_it_is_read(share, mount, scratch, monkeypatch):
    names = [make_file(share.disk / f"{index} é\n.jpg", 4 * KIB).name for index in range(40)]
    daemon = mount(share.path, path=scratch / "a b")
    monkeypatch.chdir(scratch)
    order = random.Random(0).sample(range(40), 20)
    sampler = package.PlannedSampler(order, [f"a b/{name}" for name in names])
    assert len(sampler) == 20
    assert list(sampler) == order
    assert daemon.status()["plans"] == 1
    wait_for(lambda: set(share.paths_read()) == {names[index] for index in order}, "the prefetch")


def test_batches_of_samples_with_files_on_two_mounts(source, mount, plans):
    roots = [mount(source).path for _ in range(2)]
    for index in range(4):
        (source / str(index)).touch()
    sampler = package.PlannedSampler([[3, 1], [0]], lambda index: [root / str(index) for root in roots])
    assert list(sampler) == [[3, 1], [0]]
    assert plans == [[root / name for name in "310"] for root in roots]


def test_an_endless_sampler_is_planned_a_piece_at_a_time(source, mount, plans):
    sampler = package.PlannedSampler(itertools.cycle([0]), [mount(source).path / "a.txt"])
    assert sum(1 for _ in itertools.islice(sampler, 20_000)) == 20_000
    assert len(plans) == 2
    with pytest.raises(TypeError):
        len(sampler)


def test_without_a_mount_it_warns_once_and_goes_on(source):
    sampler = pickle.loads(pickle.dumps(package.PlannedSampler(range(1), [source / "a.txt"])))
    with pytest.warns(RuntimeWarning, match="a.txt") as warnings:
        assert [*sampler, *sampler] == [0, 0]
    assert len(warnings) == 1


@pytest.mark.frameworks
def test_torch_samplers_keep_their_order(source, mount, plans):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

    root = mount(source).path
    paths = [root / make_file(source / f"{index}.jpg", KIB).name for index in range(30)]

    def epoch(sampler):
        torch.manual_seed(0)
        return torch.cat(list(DataLoader(range(30), 4, sampler=sampler))).tolist()

    plain, inner = (DistributedSampler(paths, num_replicas=2, rank=1) for _ in range(2))
    wrapped, orders = package.PlannedSampler(inner, paths), []
    for number in range(2):
        plain.set_epoch(number)
        wrapped.set_epoch(number)
        orders.append(epoch(plain))
        assert epoch(wrapped) == orders[-1]
    orders.append(epoch(RandomSampler(paths)))
    assert epoch(package.PlannedSampler(RandomSampler(paths), paths)) == orders[-1]
    assert plans == [[paths[index] for index in order] for order in orders]


def test_the_package_imports_with_nothing_else_installed():
    subprocess.run([sys.executable, "-S", "-c", "import stoker; stoker.mount"], check=True)


SAVE_IN_A_RACE = """
import sys, stoker
mount = stoker.mount(sys.argv[1], writes="back", cache_dir=sys.argv[2])
with open(mount.path / "model.pt", "w"), open(sys.argv[1] + "/model.pt", "w") as theirs:
    theirs.write("theirs")
"""


@pytest.mark.parametrize("ending", ["mount.close()", "pass"])
def test_a_conflict_fails_the_program(source, scratch, ending):
    command = [sys.executable, "-c", SAVE_IN_A_RACE + ending, source, scratch / "cache"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, "model.pt.stoker-conflict-" in result.stderr) == (1, True), result.stderr


def test_a_job_of_several_nodes_is_warned_of_back(source, scratch, monkeypatch):
    monkeypatch.setenv("SLURM_NNODES", "2")
    with pytest.warns(RuntimeWarning, match="several nodes"):
        package.mount(source, writes="back", cache_dir=scratch / "cache").close()
