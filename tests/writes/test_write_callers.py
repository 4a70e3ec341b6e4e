"""A change is made as its caller would have made it on the share, and only while that caller waits."""

import errno
import os
import stat
import subprocess

import pytest
from writing import files_in

from helpers import errno_of, running, start_python
from rig import wait_for
from stalls import unless_stalled


def rights_of(path):
    listing = subprocess.run(["getfacl", "-cnp", path], capture_output=True, text=True, check=True)
    return oct(path.stat().st_mode), listing.stdout


def make_one_of_each(directory, mask):
    before = os.umask(mask)
    try:
        (directory / "directory").mkdir()
        (directory / "file").write_bytes(b"data")
        (directory / "directory/inner").write_bytes(b"data")
        os.close(os.open(directory / "private", os.O_CREAT | os.O_WRONLY, 0o600))
        os.mknod(directory / "fifo", stat.S_IFIFO | 0o666)
    finally:
        os.umask(before)


@pytest.mark.parametrize("flags", [(), ("--allow-other", "--acl")], ids=["one user", "acl"])
@pytest.mark.parametrize("mode", ["through", "back"])
def test_a_default_acl_overrules_the_umask(scratch, mount, stoker, mode, flags):
    source = scratch / "source"
    acls = {"plain": None, "team": "u::rwx,g::rwx,g:4321:rwx,o::-", "minimal": "u::rwx,g::r-x,o::r--"}
    cases = [(name, mask) for name in acls for mask in (0o022, 0o077)]
    for way in "direct", "mounted":
        for name, mask in cases:
            (source / way / f"{name}-{mask}").mkdir(parents=True)
            if acls[name]:
                subprocess.run(["setfacl", "-dm", acls[name], source / way / f"{name}-{mask}"], check=True)
    root = mount(source, "--writes", mode, *flags).path
    for name, mask in cases:
        make_one_of_each(source / f"direct/{name}-{mask}", mask)
        make_one_of_each(root / f"mounted/{name}-{mask}", mask)
    stoker("sync", root, check=True)

    def rights_below(top):
        return {path.relative_to(top): rights_of(path) for path in top.rglob("*")}

    assert rights_below(source / "mounted") == rights_below(source / "direct")


CHANGES = {
    "create": "os.open('slow/new', os.O_CREAT | os.O_WRONLY)",
    "empty": "os.open('slow/file', os.O_TRUNC | os.O_WRONLY)",
    "truncate": "os.truncate('slow/file', 1)",
    "chmod": "os.chmod('slow/file', 0o600)",
    "mkdir": "os.mkdir('slow/new')",
    "symlink": "os.symlink('file', 'slow/new')",
    "link": "os.link('slow/file', 'slow/new')",
    "unlink": "os.unlink('slow/file')",
    "rename": "os.rename('slow/file', 'slow/new')",
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("end", ["killed", "timed out"])
@unless_stalled(OSError)
def test_a_change_that_was_given_up_is_not_sent(start_node, share, change, end):
    """It waits behind the rename of another directory, on which the share hangs."""
    for name in "slow", "other/moving":
        (share.disk / name).mkdir(parents=True)
    (share.disk / "slow/file").write_bytes(b"data")
    before = (share.disk / "slow/file").stat()
    node = start_node("through", "--source-timeout", "1s" if end == "timed out" else "100s")
    share.set(hang="rename", only="other/*")
    start = f"import os\nos.chdir({str(node.path)!r})\n"
    with running(start_python(start + "os.rename('other/moving', 'other/moved')")):
        wait_for(lambda: share.counters().held_calls, "the rename to hang")
        with running(start_python(start + CHANGES[change], stderr=subprocess.PIPE)) as caller:
            if end == "killed":
                wait_for(lambda: node.status()["waiting_requests"] == 2, "the change to wait")
            else:
                assert "Input/output error" in caller.communicate()[1]
    share.heal()
    (node.path / "other/moved").rename(node.path / "other/again")  # waits for all that is under way
    assert node.daemon.stop() == 0
    assert os.listdir(share.disk / "slow") == ["file"]
    assert (share.disk / "slow/file").stat() == before


@unless_stalled(OSError)
def test_a_change_that_was_given_up_on_the_way_to_its_directory_is_not_sent(start_node, share):
    (share.disk / "slow").mkdir()
    (share.disk / "slow/file").write_bytes(b"data")
    share.set(cache_seconds=0)
    node = start_node("through", "--source-timeout", "1s")
    directory = os.open(node.path / "slow", os.O_PATH)
    os.stat("file", dir_fd=directory)
    share.set(hang="query", only="slow")
    assert errno_of(lambda: os.unlink("file", dir_fd=directory)) == errno.EIO
    os.close(directory)
    share.heal()
    (node.path / "slow").rename(node.path / "later")  # waits for all that is under way
    assert files_in(share.disk) == {"later/file": b"data"}
