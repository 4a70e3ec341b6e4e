"""With --writes back, on every kind of share: conflicts are real, and real ones are found."""

import contextlib
import json
import os

import pytest
from sources import open_source

from helpers import files_in
from rig import KIB, MIB, is_mounted, run_stoker, wait_for

LONG_AGO = (10**9, 10**9)


def sync(node):
    """Returns the notes, of which there are none if it succeeds."""
    result = run_stoker("sync", node.path, "--json", "--timeout", 20)
    report = json.loads(result.stdout)
    assert (report["unsent_count"], result.returncode) == (0, bool(report["notes"])), result.stderr
    return report["notes"]


@contextlib.contextmanager
def holding_back(node):
    """A file that is renamed while open holds back all later changes."""
    fd = os.open(node.path / "hold.tmp", os.O_WRONLY | os.O_CREAT)
    os.rename(node.path / "hold.tmp", node.path / "hold")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.close(fd)


def replace(path, content):
    draft = path.with_name(f"draft-{os.urandom(4).hex()}")
    draft.write_bytes(content)
    draft.rename(path)


def replace_later(path, content):
    """Another change comes between the write and the rename, so they land one by one."""
    path.with_name("draft").write_bytes(content)
    (path.parent.parent / f"between-{os.urandom(4).hex()}").touch()
    path.with_name("draft").rename(path)


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def rotate(path, content):
    path.rename(path.with_name("previous"))
    path.write_bytes(content)


def rotate_directory(path, content):
    path.parent.rename(path.parent.with_name(f"{path.parent.name}.previous"))
    path.parent.mkdir()
    path.write_bytes(content)


def rewrite(path, content):
    path.write_bytes(content)


def seed(source, names, content=b"first!"):
    for name in names:
        (source.disk / name).parent.mkdir()
        (source.disk / name).write_bytes(content)
        os.utime(source.disk / name, LONG_AGO)
        for path in source.disk / name, (source.disk / name).parent:
            owner = 65534 if source.kind.endswith("squashed") else 0
            os.chown(path, owner, owner)


def test_a_lone_node_meets_no_conflict(source, mount):
    """All saves have one size, and several fall in one second."""
    node = mount(source.a, "--writes", "back")
    root, expected = node.path / "run", {"train.log": b"", "empty": b""}
    root.mkdir()
    (root / "empty").touch()
    for step in range(6):
        content = bytes([step]) * 70 * KIB
        for save in rewrite, replace, replace_later:
            save(root / f"{save.__name__}.pt", content)
            expected[f"{save.__name__}.pt"] = content
        append(root / "train.log", b"step %d\n" % step)
        expected["train.log"] += b"step %d\n" % step
        (root / "step.tmp").mkdir()
        (root / "step.tmp/shard").write_bytes(content)
        os.utime(root / "step.tmp/shard", LONG_AGO)
        (root / "step.tmp").rename(root / f"step-{step}")
        if step:
            (root / f"step-{step - 1}/shard").unlink()
            (root / f"step-{step - 1}").rmdir()
        if step % 3 == 0:
            assert sync(node) == []
    assert sync(node) == []
    assert files_in(source.disk / "run") == files_in(root) == expected | {"step-5/shard": content}


def clear_dead_mount(path):
    """The unmount fails even when it removes the mount, since changes are left unflushed."""
    wait_for(lambda: run_stoker("unmount", path) and not is_mounted(path), "the daemon to end")


@pytest.mark.sources("bucket", "sshfs", "rclone", "nfs3", "nfs4")
def test_nor_does_its_journal_after_a_new_mount_of_the_share(source, mount):
    seed(source, [f"{name}/file" for name in "abcde"])
    (source.disk / "run").mkdir()
    for name in "abcde":
        (source.disk / name).rename(source.disk / "run" / name)
    node = mount(source.a / "run", "--writes", "back", "--no-restart")
    root = node.path
    with holding_back(node):
        replace(root / "a/file", b"new")
        (root / "b").rename(root / "moved")
        append(root / "moved/file", b"more")
        (root / "c/file").unlink()
        (root / "c").rmdir()
        (root / "d/new").write_bytes(b"inside")
        (root / "d").rename(root / "b")
        (root / "b/file").rename(root / "e/file")
        expected = files_in(root)
        node.kill()
    clear_dead_mount(root)
    client = source.clients[0]
    client.restart() if source.kind == "bucket" else (client.stop(), client.start())
    for path in sorted(source.a.rglob("*"), reverse=True):  # so that inodes get other numbers
        path.stat()

    node = mount(source.a / "run", "--writes", "back", "--bandwidth", "10", path=root, cache=node.cache)
    assert files_in(root) == expected
    assert sync(node) == []
    assert files_in(source.disk / "run") == files_in(root) == expected


@pytest.mark.sources("bucket", "sshfs", "rclone", "nfs3", "nfs4")
def test_a_journal_is_refused_to_another_share_at_the_same_path(source, mount, scratch):
    seed(source, ["run/old.pt"])
    node = mount(source.a, "--writes", "back", "--no-restart")
    with holding_back(node):
        (node.path / "run/new.pt").write_bytes(b"new")
        node.kill()
    clear_dead_mount(node.path)
    for client in source.clients:
        client.stop()
    with open_source(source.kind, scratch) as other:
        assert other.a == source.a
        result = run_stoker("mount", other.a, node.path, "--cache-dir", node.cache)
        assert (result.returncode, "holds unflushed writes" in result.stderr) == (1, True), result.stderr
        assert os.listdir(other.disk) == []


OURS = [rewrite, replace, replace_later, append, lambda path, _: path.unlink()]
THEIRS = [rewrite, replace, rotate, rotate_directory]


def test_another_nodes_save_is_never_lost(source, mount):
    cases = {
        f"{i}-{j}/best.pt": (ours, theirs) for i, ours in enumerate(OURS) for j, theirs in enumerate(THEIRS)
    }
    seed(source, cases)
    node = mount(source.a, "--writes", "back")
    with holding_back(node):
        for name, (ours, _) in cases.items():
            (node.path / name).read_bytes()
            ours(node.path / name, b"ours!!")
        for name, (_, theirs) in cases.items():
            theirs(source.b / name, b"theirs")
    notes = "\n".join(sync(node))

    for name, (ours, _) in cases.items():
        assert (source.disk / name).read_bytes() == b"theirs", name
        assert name in notes
        kept = [path.read_bytes()[-6:] for path in source.disk.glob(f"{name}.stoker-conflict-*")]
        assert kept == [b"ours!!"] * (ours is not OURS[-1]), name


@pytest.mark.uncached
def test_a_file_that_another_node_removed_is_saved_again(source, mount):
    seed(source, ["a/best.pt", "b/best.pt"])
    node = mount(source.a, "--writes", "back")
    with holding_back(node):
        replace(node.path / "a/best.pt", b"ours")
        (node.path / "b/best.pt").unlink()
        for name in "ab":
            (source.b / name / "best.pt").unlink()
    assert sync(node) == []
    assert files_in(source.disk) == {"hold": b"", "a/best.pt": b"ours"}


@pytest.mark.sources("plain", "simulated", "bucket", "sshfs", "nfs3", "nfs4")
def test_nor_is_one_under_a_name_that_was_free(source, mount):
    seed(source, ["run/old.pt"])
    node = mount(source.a, "--writes", "back")
    with holding_back(node):
        assert not (source.a / "run/moved.pt").exists() and not (source.a / "run/new.pt").exists()
        (node.path / "run/old.pt").rename(node.path / "run/moved.pt")
        (node.path / "run/new.pt").write_bytes(b"ours")
        for name in "moved.pt", "new.pt":
            (source.b / "run" / name).write_bytes(b"theirs")
    assert len(sync(node)) == 2
    assert sorted(files_in(source.disk / "run").values()) == [b"first!", b"ours", b"theirs", b"theirs"]


@pytest.mark.uncached
@pytest.mark.parametrize("differs", [False, True], ids=["equal", "last byte differs"])
def test_equal_bytes_are_no_conflict(source, mount, differs):
    saves = {f"{save.__name__}/kernel.bin": save for save in (rewrite, replace, replace_later, append)}
    seed(source, saves, b"")
    content = os.urandom(2 * MIB + 5)
    node = mount(source.a, "--writes", "back")
    with holding_back(node):
        for name, save in saves.items():
            save(node.path / name, content + b"a")
            replace(source.b / name, content + b"ab"[differs:][:1])
    assert len(sync(node)) == differs * len(saves)
    found = {name: data for name, data in files_in(source.disk).items() if data}
    assert len(found) == (1 + differs) * len(saves)
    assert differs or found == dict.fromkeys(saves, content + b"a")
    assert all((node.path / name).read_bytes() == found[name] for name in saves)


@pytest.mark.sources("rclone")
def test_a_source_without_edits_gets_whole_copies(source, mount):
    content = bytearray(os.urandom(5 * MIB))
    (source.disk / "table.db").write_bytes(content)
    node = mount(source.a, "--writes", "back")
    with (node.path / "table.db").open("r+b") as file, (node.path / "sparse").open("wb") as sparse:
        for target in file, sparse:
            os.pwrite(target.fileno(), b"row", 3 * MIB)
            os.fsync(target.fileno())
            target.truncate(4 * MIB)
            os.pwrite(target.fileno(), b"head", 0)
            target.truncate(6 * MIB)
    (node.path / "model.pt").write_bytes(content * 4)
    expected = files_in(node.path)
    assert sync(node) == []
    assert files_in(source.disk) == expected
    assert expected["table.db"][4 : 3 * MIB] == content[4 : 3 * MIB]


@pytest.mark.sources("rclone")
def test_a_link_that_the_source_cannot_make_holds_nothing_back(source, mount):
    node = mount(source.a, "--writes", "back")
    (node.path / "model.pt").write_bytes(b"weights")
    (node.path / "soft.pt").symlink_to("model.pt")
    (node.path / "next.pt").write_bytes(b"next")
    assert "soft.pt: could not be made" in sync(node)[0]
    with holding_back(node):
        os.link(node.path / "model.pt", node.path / "hard.pt")
    assert "hard.pt: could not be made" in sync(node)[0]
    assert files_in(source.disk) == {"model.pt": b"weights", "next.pt": b"next", "hold": b""}
