"""What jobs rely on of the kernel's NFS, they can rely on through a mount of it."""

import contextlib
import errno
import json
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from helpers import as_user, running, start_python
from rig import MIB, make_file, nfs, replace_file, run_stoker, wait_for
from stalls import unless_stalled

both_versions = pytest.mark.sources("nfs3", "nfs4")
OWNER = 4001


def make_checkpoint(directory, content):
    directory.mkdir()
    for name in "config.json", "model.pt":
        (directory / name).write_bytes(content)


@both_versions
def test_a_directory_that_another_node_makes_anew_works_at_once(source, mount):
    uses = {
        "read": lambda run: (run / "config.json").read_bytes() == b"new",
        "list": lambda run: sorted(os.listdir(run)) == ["added", "config.json", "model.pt"],
        "create": lambda run: (run / "out").write_bytes(b"out") == 3,
        "mkdir": lambda run: (run / "step").mkdir() is None,
    }
    for name in uses:
        (source.disk / name).mkdir()
        make_checkpoint(source.disk / name / "run", b"old")
    root = mount(source.a).path

    for name, use in uses.items():
        assert [path.read_bytes() for path in (root / name / "run").iterdir()] == [b"old"] * 2
        shutil.rmtree(source.b / name / "run")
        make_checkpoint(source.b / name / "run", b"new")
        (source.b / name / "run/added").touch()
        assert use(root / name / "run"), name
    assert (source.disk / "create/run/out").read_bytes() == b"out"
    assert (source.disk / "mkdir/run/step").is_dir()


@both_versions
@pytest.mark.parametrize("mode", ["through", "back"])
@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.unsampled
def test_so_does_one_whose_change_only_the_client_has_noticed(source, mount, mode, is_traced):
    makers = {"mkdir": os.mkdir, "symlink": lambda path: path.symlink_to("other")}
    makers["link"] = lambda path: path.hardlink_to(root / "other")
    (source.disk / "other").touch()
    root = mount(source.a, "--writes", mode, env={} if is_traced else {"STOKER_TEST_UNTRACED": "1"}).path

    def make_anew(name, *taken):
        make_checkpoint(source.b / name, b"old")
        assert [path.read_bytes() for path in (root / name).iterdir()] == [b"old"] * 2
        shutil.rmtree(source.b / name)
        for path in "", *taken:
            (source.b / name / path).mkdir()
        assert os.listdir(source.a) and os.listdir(source.a / name) == list(taken)

    for name, make in makers.items():
        make_anew(name)
        make(root / name / "model.pt")
        run_stoker("sync", root, check=True)
        assert os.listdir(source.disk / name) == ["model.pt"]
    make_anew("twin")
    (source.b / "model.pt").touch()
    assert "model.pt" in os.listdir(source.a)
    (root / "twin/model.pt").hardlink_to(root / "model.pt")
    for name, make in makers.items():
        for taken in "step", "model.pt":
            make_anew(f"{name}-{taken}", taken)
            with pytest.raises(FileExistsError):
                make(root / f"{name}-{taken}" / taken)


@both_versions
@pytest.mark.parametrize("keeps_old", [False, True], ids=["removed", "renamed"])
@pytest.mark.parametrize("is_late", [False, True], ids=["prompt", "late"])
@pytest.mark.unsampled
def test_an_unseen_call_reaches_what_has_taken_a_directorys_place(source, mount, keeps_old, is_late):
    hooks = ["STOKER_TEST_UNTRACED", "STOKER_TEST_LATE_NOTICES"][: 1 + is_late]
    root = mount(source.a, env=dict.fromkeys(hooks, "1")).path

    def make_anew(name):
        (source.a / name).mkdir()
        make_checkpoint(source.a / name / "last", b"old")
        assert [path.read_bytes() for path in (root / name / "last").iterdir()] == [b"old"] * 2
        if keeps_old:
            os.rename(source.b / name / "last", source.b / name / "previous")
        else:
            shutil.rmtree(source.b / name / "last")
        make_checkpoint(source.b / name / "last", b"new")
        (source.b / name / "last/added").write_bytes(b"new")
        (source.b / name / "last/logs").mkdir()
        assert "last" in os.listdir(source.a / name) and "added" in os.listdir(source.a / name / "last")
        return root / name / "last"

    def on_server(name):
        return {str(path.relative_to(source.disk / name)) for path in (source.disk / name).glob("*/*")}

    names = {"last/added", "last/config.json", "last/logs", "last/model.pt"}
    names |= {"previous/config.json", "previous/model.pt"} if keeps_old else set()
    assert (make_anew("read") / "added").read_bytes() == b"new"
    (make_anew("write") / "added").write_bytes(b"newer")
    assert (source.disk / "write/last/added").read_bytes() == b"newer"
    (make_anew("unlink") / "added").unlink()
    with unless_stalled(OSError):  # the retry has to come before the daemon moves the directory back
        (make_anew("rmdir") / "logs").rmdir()
    (make_anew("rename") / "added").rename(root / "moved")
    assert on_server("unlink") == on_server("rename") == names - {"last/added"}
    assert on_server("rmdir") == names - {"last/logs"}
    (make_anew("below") / "logs/step").mkdir()
    assert (source.disk / "below/last/logs/step").is_dir()
    with contextlib.chdir(logs := make_anew("chdir") / "logs"):
        os.listdir(root / "chdir")
        wait_for(
            lambda: os.path.exists("../added") and Path.cwd() == logs, "the kernel to move the directory"
        )


IN_CONTAINER = """
import errno, os, sys
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
"""


@both_versions
@pytest.mark.unsampled
def test_so_does_one_from_a_container_unless_it_starts_in_the_old_directory(source, mount, scratch):
    for name in "path", "log", "cwd", "bind":
        (source.disk / "jobs" / name).mkdir(parents=True)
        (source.disk / "jobs" / name / "train.log").touch()
    root = mount(source.a, env={"STOKER_TEST_UNTRACED": "1"}).path
    script = (
        'mkdir jobs bind; mount --bind "$0/jobs" jobs; mount --bind jobs/bind bind; umount -l "$0"; exec "$@"'
    )
    command = ["unshare", "--mount", "sh", "-ec", script, root, sys.executable, "-c", IN_CONTAINER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with running(subprocess.Popen(command, cwd=scratch, **pipes)) as job:

        def ask(expression):
            print(expression, file=job.stdin, flush=True)
            return job.stdout.readline().strip()

        def make_anew(name):
            assert ask(f"os.listdir('{scratch}/jobs/{name}')") == "['train.log']"
            os.rename(source.b / "jobs" / name, source.b / f"old-{name}")
            (source.b / "jobs" / name / "step").mkdir(parents=True)
            assert name in os.listdir(source.a / "jobs") and os.listdir(source.a / "jobs" / name) == ["step"]

        make_anew("path")
        assert ask("os.mkdir('jobs/path/step')") == "EEXIST"
        assert ask("os.open('jobs/log/train.log', os.O_RDONLY)").isdigit()
        make_anew("log")
        assert ask("os.mkdir('jobs/log/step')") == "EEXIST"
        assert ask("os.chdir('jobs/cwd')") == "None"
        make_anew("cwd")
        assert ask("os.path.exists('step')") == "False"
        make_anew("bind")
        assert ask(f"os.path.exists('{scratch}/bind/step')") == "False"


@both_versions
@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.unsampled
def test_a_directory_that_another_node_rotates_works_by_path_and_from_within(source, mount, is_traced):
    for name in "path", "new", "old", "wait":
        (source.disk / name / "last/logs").mkdir(parents=True)
    root = mount(source.a, env={} if is_traced else {"STOKER_TEST_UNTRACED": "1"}).path

    def start_anew(name):
        os.rename(source.b / name / "last", source.b / name / "previous")
        (source.b / name / "last").mkdir()
        assert sorted(os.listdir(source.a / name)) == ["last", "previous"]

    assert os.listdir(root / "path/last") == ["logs"]
    start_anew("path")
    (root / "path/last/logs").mkdir()
    assert (source.disk / "path/last/logs").is_dir()

    with contextlib.chdir(root / "new/last"):
        start_anew("new")
        os.mkdir("step")
    assert sorted(os.listdir(source.disk / "new/previous")) == ["logs", "step"]
    with contextlib.chdir(root / "old/last"):
        start_anew("old")
        assert os.path.isdir("logs")
    with contextlib.chdir(root / "wait/last"):
        start_anew("wait")
        assert not os.path.exists("done")
        (source.a / "wait/previous/done").touch()
        assert os.path.exists("done")


@both_versions
@pytest.mark.unsampled
def test_a_name_that_the_kernel_still_has_leads_where_the_clients_does(source, mount):
    root = mount(source.a).path

    def rename_elsewhere(old, new):
        os.rename(source.b / old, source.b / new)
        os.listdir(source.a)

    def put_over_link(name):
        (root / name).symlink_to("missing")
        (root / "draft").write_text("new")
        assert (root / name).is_symlink()
        rename_elsewhere("draft", name)

    put_over_link("opened")
    assert (root / "opened").read_text() == "new"
    put_over_link("linked")
    os.link(root / "linked", root / "other", follow_symlinks=False)
    assert (root / "other").read_text() == "new"

    (root / "log").symlink_to("other")
    os.link(root / "log", root / "twin", follow_symlinks=False)
    rename_elsewhere("log", "moved")
    (root / "log").write_text("line")
    assert (source.disk / "other").read_text() == "new"

    for number, use in enumerate([Path.read_text, lambda path: os.link(path, root / "never")]):
        (root / "before").write_text("text")
        assert (root / "before").read_text() == "text"
        rename_elsewhere("before", f"after{number}")
        assert (root / f"after{number}").exists()
        with pytest.raises(FileNotFoundError):
            use(root / "before")

    (root / "first").write_text("text")
    os.link(root / "first", root / "second")
    rename_elsewhere("first", "third")
    wait_for(lambda: not (root / "first").exists(), "the old name to go", 15)

    make_checkpoint(root / "last", b"old")
    rename_elsewhere("last", "previous")
    with pytest.raises(FileNotFoundError):
        os.listdir(root / "last")


@both_versions
@pytest.mark.unsampled
@pytest.mark.parametrize("mode", ["through", "back"])
@pytest.mark.parametrize("hooks", [{}, {"STOKER_TEST_UNTRACED": "1"}], ids=["traced", "untraced"])
def test_nor_does_a_name_that_the_kernel_has_yet_to_drop_reach_a_renamed_file(source, mount, mode, hooks):
    root = mount(source.a, "--writes", mode, env={"STOKER_TEST_LATE_NOTICES": "1", **hooks}).path

    def find_renamed(new):
        os.listdir(source.a)
        for pause in 0, 0.06:  # the second time the daemon is asked, and finds that the old name has gone
            time.sleep(pause)
            assert (root / new).exists()

    def rename_elsewhere(old, new):
        (source.a / old).write_text("saved")
        assert (root / old).read_text() == "saved"
        os.rename(source.b / old, source.b / new)
        find_renamed(new)
        return root / old

    rename_elsewhere("draft", "final").write_text("next")
    with pytest.raises(FileNotFoundError):
        rename_elsewhere("read", "unread").read_text()
    with pytest.raises(FileNotFoundError):
        os.link(rename_elsewhere("linked", "unlinked"), root / "copy")

    # A call that had its one retry, and ended in the kernel, leaves the next call its own.
    (source.a / "second").write_text("saved")
    assert (root / "second").exists()
    (source.a / "link").symlink_to("missing")
    assert os.readlink(root / "link") == "missing"
    (source.a / "link").unlink()
    (source.a / "link").touch()
    with pytest.raises(OSError, match="Invalid argument"):
        os.readlink(root / "link")
    os.rename(source.b / "second", source.b / "kept")
    find_renamed("kept")
    (root / "second").write_text("next")
    run_stoker("sync", root, check=True)
    for names in ("draft", "final"), ("second", "kept"):
        assert [(source.disk / name).read_text() for name in names] == ["next", "saved"]


@pytest.mark.sources("nfs4")
@pytest.mark.parametrize("mode", ["through", "back"])
@pytest.mark.unsampled
def test_a_replaced_file_is_not_reached_because_the_daemon_still_has_it_open(source, mount, mode):
    root = mount(source.a, "--writes", mode).path

    def replace_elsewhere(name):
        replace_file(source.b / name, b"old")
        assert (root / name).read_bytes() == b"old"
        with pytest.raises(FileExistsError):  # its lookup opens the file, for an open that never comes
            (root / name).open("xb")
        replace_file(source.b / name, b"new")
        return root / name

    assert replace_elsewhere("read").read_bytes() == b"new"
    replace_elsewhere("written").write_bytes(b"ours")
    with replace_elsewhere("appended").open("ab") as file:
        file.write(b" and ours")
    run_stoker("sync", root, check=True)
    assert (source.disk / "written").read_bytes() == b"ours"
    assert (source.disk / "appended").read_bytes() == b"new and ours"


@both_versions
@pytest.mark.parametrize("use", [os.link, os.rename])
def test_one_call_cannot_use_both_the_old_and_the_new_path_of_a_directory(source, mount, use):
    root = mount(source.a).path
    for name in "old", "archive":
        (root / name).mkdir()
    (root / "old/file").write_text("text")
    assert (root / "old/file").read_text() == "text"
    os.rename(source.b / "old", source.b / "archive/new")
    with pytest.raises(FileNotFoundError):
        use(root / "old/file", root / "archive/new/other")
    use(root / "archive/new/file", root / "archive/new/other")
    assert (source.disk / "archive/new/other").read_text() == "text"


@both_versions
@pytest.mark.parametrize("mode", ["through", "back"])
@pytest.mark.parametrize("renames", [1, 2])
@pytest.mark.unsampled
def test_a_file_can_be_linked_that_was_renamed_as_the_one_it_had_replaced(source, mount, mode, renames):
    root = mount(source.a, "--writes", mode).path
    (root / "0").write_text("old")
    run_stoker("sync", root, check=True)
    assert (root / "0").read_text() == "old"
    replace_file(source.b / "0", b"new")
    assert (source.a / "0").read_text() == "new"
    for step in range(renames):
        os.rename(root / f"{step}", root / f"{step + 1}")
    os.link(root / f"{renames}", root / "copy")
    run_stoker("sync", root, check=True)
    assert (source.disk / "copy").read_text() == "new"


@pytest.mark.sources("simulated")
def test_a_tree_is_flushed_away_once_a_file_in_it_is_closed_by_its_other_name(source, mount):
    (source.disk / "step").mkdir()
    (source.disk / "best.pt").write_text("saved")
    (source.disk / "step/model.pt").hardlink_to(source.disk / "best.pt")
    root = mount(source.a, "--writes", "back").path
    with (root / "best.pt").open():
        with (root / "gate.tmp").open("wb"):  # holds the later changes back
            (root / "gate.tmp").rename(root / "gate")
            shutil.rmtree(root / "step")
            with (root / "best.pt").open("a") as writer:
                writer.write(" again")
        wait_for(lambda: not (source.disk / "step/model.pt").exists(), "the removal to land")
    run_stoker("sync", root, check=True)
    assert sorted(os.listdir(source.disk)) == ["best.pt", "gate"]
    assert (source.disk / "best.pt").read_text() == "saved again"


@both_versions
@pytest.mark.parametrize("mode", ["through", "back"])
def test_a_tree_can_be_removed_straight_after_a_read(source, mount, mode):
    contents = [make_file(source.disk / f"step{step}/model.pt", MIB + 1).read_bytes() for step in range(6)]
    root = mount(source.a, "--writes", mode).path
    for step, content in enumerate(contents):
        assert (root / f"step{step}/model.pt").read_bytes() == content
        shutil.rmtree(root / f"step{step}")
    run_stoker("sync", root, check=True)
    assert os.listdir(source.disk) == []


@both_versions
@pytest.mark.parametrize("is_own", [True, False], ids=["own-retry", "other-retry"])
@pytest.mark.unsampled
def test_so_can_one_whose_file_the_retry_of_an_unseen_call_has_opened(source, mount, is_own):
    root = mount(source.a, env={"STOKER_TEST_UNTRACED": "1"}).path
    for step in "one", "two", "three":
        (source.a / step).mkdir()
        (source.a / step / "last").symlink_to("missing")
        assert os.readlink(root / step / "last") == "missing"
        replace_file(source.a / step / "last", b"saved")
        with ThreadPoolExecutor(1) as others:
            refusal = others.submit(os.readlink, root / step / "last").exception()
            assert refusal.errno == errno.EINVAL
            if is_own:
                others.submit(shutil.rmtree, root / step).result()
            else:
                shutil.rmtree(root / step)
    assert os.listdir(source.disk) == []


@both_versions
@pytest.mark.parametrize("flags", [(), ("--read-only",)], ids=["default", "read-only"])
def test_another_node_can_remove_a_tree_that_this_one_has_read(source, mount, flags):
    content = make_file(source.disk / "step/model.pt", MIB + 1).read_bytes()
    assert (mount(source.a, *flags).path / "step/model.pt").read_bytes() == content
    shutil.rmtree(source.b / "step")
    assert os.listdir(source.disk) == []


@both_versions
def test_the_bare_mount_of_this_node_can_soon_remove_a_tree_that_was_read(source, mount):
    """A descriptor that the daemon kept would make the client hide the file, and the rmdir fail."""
    content = make_file(source.disk / "step/model.pt", MIB + 1).read_bytes()
    assert (mount(source.a).path / "step/model.pt").read_bytes() == content
    (source.a / "step/model.pt").unlink()
    wait_for(lambda: not os.listdir(source.disk / "step"), "the daemon to close the file", timeout=20)


def copy_of(pages):
    """The kernel touches the pages, so that a fault is an error here and no SIGBUS."""
    with tempfile.TemporaryFile() as copy:
        copy.write(pages)
        copy.seek(0)
        return copy.read()


@pytest.mark.sources("nfs4")
@pytest.mark.parametrize(
    "change", [lambda path: replace_file(path, b"new"), os.unlink], ids=["replaced", "removed"]
)
def test_an_open_file_keeps_its_bytes(source, mount, change):
    names = ["read.pt", "mapped.pt", "train.tar"]
    contents = [make_file(source.disk / name, 3 * MIB).read_bytes() for name in names]
    root = mount(source.a, "--no-prefetch").path

    with (
        open(root / "read.pt", "rb", buffering=0) as begun,
        open(root / "train.tar", "rb", buffering=0) as unread,
    ):
        with open(root / "mapped.pt", "rb") as file:
            pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        head = begun.read(8)
        for name in names:
            change(source.b / name)
            assert (name in os.listdir(root)) == (change is not os.unlink)  # which renews cached names
            if change is not os.unlink:
                assert (root / name).read_bytes() == b"new"
        with pages:
            assert [head + begun.read(), copy_of(pages), unread.read()] == contents


SHOW_MAPPING = """
import mmap, os, sys
os.setgroups([]), os.setgid(int(sys.argv[2])), os.setuid(int(sys.argv[2]))
with open(sys.argv[1], "rb") as file:
    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
while sys.stdin.readline():
    print(pages[:3].decode(), flush=True)
"""


@pytest.mark.sources("nfs3-squashed", "nfs4-squashed")
def test_refresh_reaches_what_root_may_not(source, mount):
    table = source.disk / "home/train.bin"
    table.parent.mkdir(mode=0o700)
    table.write_text("old" * 9)
    for path in table, table.parent:
        os.chown(path, OWNER, OWNER)
    root = mount(source.a, "--allow-other", "--immutable").path

    with running(start_python(SHOW_MAPPING, root / "home/train.bin", OWNER, stdin=subprocess.PIPE)) as job:

        def mapped():
            print(file=job.stdin, flush=True)
            return job.stdout.readline().strip()

        assert mapped() == "old"
        edit = [*as_user(OWNER), "dd", "conv=notrunc", "status=none", f"of={source.b}/home/train.bin"]
        subprocess.run(edit, input=b"new", check=True)
        run_stoker("refresh", root, check=True)
        assert mapped() == "new"
    assert subprocess.check_output([*as_user(OWNER), "cat", root / "home/train.bin"])[:6] == b"newold"


@both_versions
def test_an_outage_is_a_wait(source, mount):
    content = make_file(source.disk / "train/shard.tar", MIB).read_bytes()
    daemon = mount(source.a)
    with nfs.outage():
        reader = subprocess.Popen(["cat", daemon.path / "train/shard.tar"], stdout=subprocess.PIPE)
        writer = subprocess.Popen(["cp", source.disk / "train/shard.tar", daemon.path / "copy.tar"])
        wait_for(lambda: "train" in json.dumps(daemon.status()), "status to name the call", interval=0.5)
        assert (reader.poll(), writer.poll()) == (None, None)
    assert reader.communicate()[0] == content
    assert writer.wait() == 0
    assert (source.disk / "copy.tar").read_bytes() == content


def rotate(path, content):
    path.rename(f"{path}.previous")
    path.write_bytes(content)


@both_versions
def test_write_back_never_destroys_the_save_of_another_node(source, mount):
    theirs = [replace_file, rotate, lambda path, content: path.write_bytes(content)]
    ours = [replace_file, lambda path, content: path.unlink()]
    races = {f"race{n}": pair for n, pair in enumerate((a, b) for a in ours for b in theirs)}
    for name in races:
        make_file(source.disk / name / "best.pt", 6)
    root = mount(source.a, "--writes", "back").path

    # The rename of an open file holds back all later changes, as a long upload would.
    with open(root / "slow.tmp", "wb"):
        (root / "slow.tmp").rename(root / "slow")
        for name, (our_change, _) in races.items():
            (root / name / "best.pt").read_bytes()
            our_change(root / name / "best.pt", b"ours  ")
        for name, (_, their_change) in races.items():
            their_change(source.b / name / "best.pt", b"theirs")
    result = run_stoker("sync", root)

    for name, (our_change, _) in races.items():
        assert (source.disk / name / "best.pt").read_bytes() == b"theirs", name
        beside = [path.read_bytes() for path in (source.disk / name).glob("*.stoker-conflict-*")]
        assert beside == [b"ours  "] * (our_change is replace_file), name
    assert result.returncode == 1
    assert "best.pt" in result.stderr
    run_stoker("sync", root, check=True)


@both_versions
def test_a_new_file_is_read_back_from_the_client_until_a_refresh(source, mount):
    root = mount(source.a).path
    path, content = root / "model.pt", os.urandom(MIB + 1)

    def reads_after(step):
        step()
        time.sleep(0.1)  # until the last close has arrived, the writer's descriptor would serve
        before = source.clients[0].calls()["READ"]
        assert path.read_bytes() == content
        return source.clients[0].calls()["READ"] - before

    # Now and then the client drops what it wrote, also for a program on the bare mount.
    wait_for(lambda: reads_after(lambda: path.write_bytes(content)) == 0, "a read from the client's pages")
    wait_for(lambda: reads_after(lambda: run_stoker("refresh", root, check=True)), "a read from the server")
