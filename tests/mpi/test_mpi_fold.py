"""A checkpoint that is deleted and saved again under the same names, within one round."""

import contextlib
import errno
import json
import os
import random
import shutil
import signal

import pytest
from mpi_helpers import complaint_of, flush, report_of, run_alone, tree_of

from rig import KIB, make_file, wait_for

COLLECTIVE = ("--writes", "collective")
SHARDS = ["ckpt/shard0", "ckpt/part/shard1", "ckpt/shard2"]
MARKER = "ckpt/.metadata"
FILES = ["x", "y", "DONE"]


@pytest.fixture
def old(share):
    return {name: make_file(share.disk / name, KIB).read_bytes() for name in [*SHARDS, MARKER, "ckpt/stale"]}


def flush_alone(node):
    result = run_alone("flush", node.path, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def delete_own(cluster):
    for name in MARKER, "ckpt/stale":
        (cluster[0].path / name).unlink(missing_ok=True)
    for node, name in zip(cluster, SHARDS, strict=True):
        (node.path / name).unlink()


def remake_on_first(cluster):
    shutil.rmtree(cluster[0].path / "ckpt")
    (cluster[0].path / "ckpt").mkdir()


def remake_on_all(cluster):
    for node in cluster:
        remake_on_first([node])


def save(cluster, step, by_rename=False):
    files = {name: f"{name} of step {step}".encode() for name in [*SHARDS, MARKER]}
    for node, (name, content) in zip([*cluster, cluster[0]], files.items(), strict=True):
        path = node.path / name
        path.parent.mkdir(exist_ok=True)
        written = path.with_suffix(".tmp") if by_rename else path
        written.write_bytes(content)
        if by_rename:
            (node.path / f"progress-{path.name}").touch()  # so that the rename is a change of its own
            written.rename(path)
    return files


def checkpoint_in(top):
    return {name: content for name, content in tree_of(top).items() if name.startswith("ckpt/")}


def changes_of_names(share):
    """What happened to the checkpoint's own names, in order."""
    changes = [(change.call, change.new_path or change.path) for change in share.trace()]
    return [
        ("gone" if call == "remove" else "new", path)
        for call, path in changes
        if call in ("remove", "rename", "link", "mkdir") and path in ("ckpt", *SHARDS, MARKER)
    ]


@pytest.mark.concurrent
@pytest.mark.parametrize(
    ("delete", "by_rename", "saves"),
    [
        (delete_own, False, 1),
        (delete_own, True, 2),
        (remake_on_first, False, 1),
        (remake_on_all, False, 2),
    ],
)
def test_shards_are_replaced_without_a_gap_while_no_marker_shows(nodes, share, old, delete, by_rename, saves):
    cluster = nodes(3, *COLLECTIVE)
    share.set(trace=True)
    for step in range(saves):
        delete(cluster)
        new = save(cluster, step, by_rename)
    report = report_of(flush(cluster))

    first, *between, last = changes_of_names(share)
    assert (first, last) == (("gone", MARKER), ("new", MARKER))
    assert sorted(between) == sorted([("new", name) for name in SHARDS] * saves)
    assert checkpoint_in(share.disk) == new
    # The one report is of the subdirectory, which a node has removed and another has filled.
    assert report["conflicts"] == {delete_own: 0, remake_on_first: 1, remake_on_all: 2}[delete]
    assert checkpoint_in(cluster[0].path) == new


@pytest.mark.concurrent
@pytest.mark.parametrize("renamer", [0, 2])
def test_a_checkpoint_that_one_node_has_moved_away_is_not_saved_over(nodes, share, old, renamer):
    cluster = nodes(3, *COLLECTIVE)
    share.set(trace=True)
    expected = {name.replace("ckpt", "ckpt.0"): content for name, content in old.items()}
    for step in 0, 1:
        (cluster[renamer].path / "ckpt").rename(cluster[renamer].path / f"ckpt.{step}")
        (cluster[renamer].path / "ckpt").mkdir()
        new = save(cluster, step)
        expected |= new if step else {name.replace("ckpt", "ckpt.1"): new[name] for name in new}
    report_of(flush(cluster))
    assert tree_of(share.disk) == expected
    assert changes_of_names(share)[-1] == ("new", MARKER)


def test_of_two_checkpoints_that_take_turns_one_is_always_whole(nodes, share):
    cluster = nodes(2, *COLLECTIVE)
    names = ["0", "1", "DONE"]
    for name in names:
        make_file(share.disk / "a" / name, KIB)
        make_file(share.disk / "b" / name, KIB)
    share.set(trace=True)
    for directory in "bab":
        (cluster[0].path / directory / "DONE").unlink()
        for node, name in zip([*cluster, cluster[0]], names, strict=True):
            (node.path / directory / name).unlink(missing_ok=True)
            (node.path / directory / name).write_text(f"{directory} {name}")
    assert report_of(flush(cluster))["conflicts"] == 0

    marked = {"a", "b"}
    for change in share.trace():
        directory, _, name = (change.new_path or change.path).partition("/")
        if name in names and change.call in ("remove", "rename", "link"):
            assert name == "DONE" or directory not in marked
            if name == "DONE":
                marked ^= {directory}
            assert marked
    assert tree_of(share.disk) == {
        f"{top}/{name}": f"{top} {name}".encode() for top in "ab" for name in names
    }


def test_a_marker_that_came_and_went_is_shown_if_an_older_checkpoint_went_meanwhile(nodes, share, old):
    (node,) = nodes(1, *COLLECTIVE)

    def save_in(directory):
        (node.path / directory).mkdir(exist_ok=True)
        (node.path / directory / "DONE").unlink(missing_ok=True)
        for name in "shard", "DONE":
            (node.path / directory / name).write_text(name)

    share.set(trace=True)
    save_in("a")
    shutil.rmtree(node.path / "ckpt")
    save_in("b")
    save_in("a")
    assert flush_alone(node)["conflicts"] == 0

    markers = {MARKER}
    for change in share.trace():
        path = change.new_path or change.path
        if path in (MARKER, "a/DONE", "b/DONE") and change.call in ("remove", "rename", "link"):
            markers ^= {path}
            assert markers
    assert markers == {"a/DONE", "b/DONE"}


def test_an_open_file_does_not_let_other_nodes_save_over_what_it_holds_back(nodes, share):
    cluster = nodes(2, *COLLECTIVE)
    names = [f"{top}/{name}" for top in ("moved", "unmarked") for name in ("shard", "DONE")]
    before = {name: make_file(share.disk / name, KIB).read_bytes() for name in names}
    with (cluster[0].path / "open.tmp").open("wb"):
        (cluster[0].path / "open.tmp").rename(cluster[0].path / "open")
        (cluster[0].path / "moved").rename(cluster[0].path / "moved.old")
        (cluster[0].path / "moved").mkdir()
        (cluster[0].path / "unmarked/DONE").unlink()
        for top in "moved", "unmarked":
            (cluster[1].path / top / "shard").write_text("new")
        assert "renamed or linked while open" in complaint_of(flush(cluster))
        assert tree_of(share.disk) == before
    report_of(flush(cluster))
    assert tree_of(share.disk) == {
        **{f"moved.old/{name}": before[f"moved/{name}"] for name in ("shard", "DONE")},
        "open": b"",
        "moved/shard": b"new",
        "unmarked/shard": b"new",
    }


def test_a_removal_is_not_folded_past_a_use_of_its_name_by_another_path(nodes, share, old):
    (node,) = nodes(1, *COLLECTIVE)
    (node.path / SHARDS[0]).unlink()
    (node.path / "ckpt").rename(node.path / "away")
    (node.path / "away/shard0").write_text("between")
    (node.path / "progress").touch()
    (node.path / "away/shard0").rename(node.path / "away/kept")
    (node.path / "away").rename(node.path / "ckpt")
    (node.path / SHARDS[0]).write_text("last")
    assert flush_alone(node)["conflicts"] == 0
    assert checkpoint_in(share.disk) == {**old, "ckpt/kept": b"between", SHARDS[0]: b"last"}


def test_a_marker_is_withdrawn_first_after_a_failed_round_and_a_restart(nodes, share, old):
    cluster = nodes(2, *COLLECTIVE)
    remake_on_first(cluster)
    (cluster[1].path / SHARDS[0]).write_text("new")
    (cluster[0].path / MARKER).write_text("new")
    share.set(write_errno=errno.ENOSPC)
    assert flush(cluster).finish().returncode == 1
    share.heal()
    pid = cluster[0].status()["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: cluster[0].status()["pid"] != pid, "a new serving process")
    share.set(trace=True)
    report_of(flush(cluster))
    changes = changes_of_names(share)
    assert (
        changes.index(("gone", MARKER)) < changes.index(("new", SHARDS[0])) < changes.index(("new", MARKER))
    )
    assert checkpoint_in(share.disk) == {SHARDS[0]: b"new", MARKER: b"new"}


def test_a_marker_that_is_replaced_by_itself_has_no_gap(nodes, share, old):
    (node,) = nodes(1, *COLLECTIVE)
    share.set(trace=True)
    (node.path / MARKER).unlink()
    (node.path / MARKER).write_text("new")
    flush_alone(node)
    assert changes_of_names(share) == [("new", MARKER)]
    assert tree_of(share.disk) == {**old, MARKER: b"new"}


@pytest.mark.parametrize("ended", ["nothing", "serving process", "daemon"])
def test_a_folded_round_that_fails_changes_neither_the_share_nor_the_mount(nodes, mount, share, old, ended):
    (node,) = nodes(1, *COLLECTIVE)
    with contextlib.ExitStack() as held:
        reader = held.enter_context((node.path / SHARDS[0]).open("rb", buffering=0))
        held.callback(os.close, os.open(node.path / "ckpt", os.O_RDONLY))
        remake_on_first([node])
        new = save([node] * 3, 1)
        share.set(write_errno=errno.ENOSPC)
        assert run_alone("flush", node.path).returncode == 1
        assert old.items() <= tree_of(share.disk).items()
        share.heal()
        if ended == "daemon":
            held.close()
            node.kill()
            node = mount(share.path, *COLLECTIVE, path=node.path, cache=node.cache)
        elif ended != "nothing":
            os.kill(node.status()["pid"], signal.SIGKILL)
        assert checkpoint_in(node.path) == new

        assert flush_alone(node)["conflicts"] == 0
        assert tree_of(share.disk) == tree_of(node.path) == new
        assert ended == "daemon" or reader.read() == old[SHARDS[0]]
        (node.path / "ckpt/later").touch()
        flush_alone(node)


def test_a_deletion_does_not_take_a_file_that_another_node_saved_before_it(nodes, share, old):
    cluster = nodes(2, *COLLECTIVE)
    (cluster[1].path / SHARDS[0]).write_text("unseen")
    (cluster[0].path / SHARDS[0]).unlink()
    assert report_of(flush(cluster), 1)["conflicts"] == 1
    assert (share.disk / SHARDS[0]).read_text() == "unseen"


def change_at_random(chance, tops):
    def pick(names):
        return chance.choice(["", "a/", "a/", "a/b/", "b/"]) + chance.choice(names)

    file, other, directory, content = pick(FILES), pick(FILES), pick("ab"), chance.randbytes(9)
    moved = pick("ab")
    change = chance.choice(
        [
            *[lambda top: (top / file).write_bytes(content)] * 4,
            *[lambda top: ((top / file).unlink(), (top / file).write_bytes(content))] * 2,
            *[lambda top: (top / directory).mkdir()] * 2,
            lambda top: (shutil.rmtree(top / directory), (top / directory).mkdir()),
            lambda top: shutil.rmtree(top / directory),
            lambda top: (top / file).unlink(),
            lambda top: (top / file).rename(top / other),
            lambda top: (top / file).chmod(0o600),
            lambda top: (top / directory).rename(top / moved),
        ]
    )
    for top in tops:
        with contextlib.suppress(OSError):
            change(top)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STOKER_TEST_SEEDS", "2"))))
def test_random_changes_fold_to_what_a_plain_directory_has(nodes, share, tmp_path, seed):
    def state_of(top):
        return tree_of(top), {path.relative_to(top): path.stat().st_mode for path in top.rglob("*")}

    (node,) = nodes(1, *COLLECTIVE)
    share.set(latency_ms=0)
    chance = random.Random(seed)
    for _ in range(5):
        for _ in range(60):
            change_at_random(chance, [node.path, tmp_path])
        assert flush_alone(node)["conflicts"] == 0
        assert state_of(share.disk) == state_of(node.path) == state_of(tmp_path)
