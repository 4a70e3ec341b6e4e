"""Open files that have lost their names outlive the serving process."""

import os
import signal

import pytest
from writing import each_mode

from helpers import drop_pages, open_files
from rig import MIB, make_file, run_stoker, wait_for


def restart(daemon):
    pid = daemon.status()["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: daemon.status()["pid"] != pid, "a new serving process")


def holds_deleted(daemon, path):
    """Does the serving process or its supervisor have the file open?"""
    pid, supervisor = map(daemon.status().get, ("pid", "supervisor_pid"))
    return f"{path} (deleted)" in open_files(pid) + open_files(supervisor)


@each_mode
@pytest.mark.parametrize("loss", ["removed", "replaced"])
@pytest.mark.parametrize("access", ["rb", "r+b"])
def test_an_open_file_that_has_left_the_share_carries_on(share, mount, mode, loss, access):
    content = make_file(share.disk / "old.pt", 2 * MIB).read_bytes()
    daemon = mount(share.path, "--writes", mode)
    with (daemon.path / "old.pt").open(access, 0) as file:
        if loss == "removed":
            (daemon.path / "old.pt").unlink()
        else:
            (daemon.path / "new.pt").write_bytes(b"new")
            (daemon.path / "new.pt").rename(daemon.path / "old.pt")
        for round_ in (b"first", b"second"):
            if access == "r+b":
                file.write(round_)
                content = content[: file.tell() - len(round_)] + round_ + content[file.tell() :]
            run_stoker("sync", daemon.path, check=True)
            restart(daemon)
            drop_pages(f"/proc/self/fd/{file.fileno()}")
            assert os.pread(file.fileno(), 3 * MIB, 0) == content
        assert holds_deleted(daemon, share.path / "old.pt")
    wait_for(lambda: not holds_deleted(daemon, share.path / "old.pt"), "the file to be let go")
    assert {path.name: path.read_bytes() for path in share.disk.iterdir()} == (
        {} if loss == "removed" else {"old.pt": b"new"}
    )
