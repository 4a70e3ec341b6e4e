"""With `through`, the last writes of a long stream are answered while they are on their way."""

import errno
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from writing import has_ended

from helpers import errno_of
from rig import KIB, MIB, wait_for

STREAM, LAST = os.urandom(17 * MIB), os.urandom(256 * KIB)


@pytest.fixture
def daemon(share, mount):
    return mount(share.path)


@pytest.fixture
def stream(share, daemon):
    with (daemon.path / "model.pt").open("w+b", buffering=0) as file:
        file.write(STREAM)
        os.fsync(file)
        yield file
        share.heal()


def write_while_the_share_hangs(share, stream):
    """Start no process after this: it would wait to close its copy of the descriptor."""
    share.set(hang="write")
    assert stream.write(LAST) == len(LAST)
    wait_for(lambda: share.counters().held_calls, "the write to reach the share")


def test_an_answered_write_survives_a_crash(share, daemon, stream):
    pid = daemon.status()["pid"]
    write_while_the_share_hangs(share, stream)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: has_ended(pid), "the serving process to end")
    assert (share.disk / "model.pt").stat().st_size == len(STREAM)
    share.heal()
    stream.close()
    assert (share.disk / "model.pt").read_bytes() == STREAM + LAST


@pytest.mark.parametrize("crashes", [False, True], ids=["", "after a crash"])
@pytest.mark.parametrize("room", [0, 100 * KIB])
def test_its_error_reaches_the_next_write_the_sync_and_the_close(share, daemon, stream, room, crashes):
    share.set(space=room)
    assert stream.write(LAST) == len(LAST)
    if crashes:
        assert os.fstat(stream.fileno()).st_size == len(STREAM) + room
        pid = daemon.status()["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: daemon.status()["pid"] != pid, "a new serving process")
    assert errno_of(lambda: os.fsync(stream)) == errno.ENOSPC
    share.heal()
    assert [errno_of(lambda: stream.write(LAST)), errno_of(stream.close)] == [errno.ENOSPC] * 2
    assert (daemon.path / "model.pt").read_bytes() == STREAM + LAST[:room]


def test_streams_of_uneven_writes_arrive_whole(share, daemon):
    content = STREAM + STREAM[::-1]

    def save(number):
        draw = random.Random(number)
        with (daemon.path / f"{number}.pt").open("wb", buffering=0) as file:
            while file.tell() < len(content):
                file.write(content[file.tell() : file.tell() + draw.choice([100, 70_001, MIB, 5 * MIB + 3])])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(save, range(6)))
    for number in range(6):
        assert (share.disk / f"{number}.pt").read_bytes() == content
        assert (daemon.path / f"{number}.pt").read_bytes() == content


FOLLOWERS = {
    "stat": (lambda path, file: path.stat(), STREAM + LAST),
    "read": (lambda path, file: path.read_bytes(), STREAM + LAST),
    "close": (lambda path, file: file.close(), STREAM + LAST),
    "overwrite": (lambda path, file: os.pwrite(file.fileno(), b"x", len(STREAM)), STREAM + b"x" + LAST[1:]),
    "truncate": (lambda path, file: file.truncate(5), STREAM[:5]),
    "empty": (lambda path, file: path.write_bytes(b""), b""),
}


@pytest.mark.parametrize("name", FOLLOWERS)
def test_what_follows_waits_for_it(share, daemon, stream, name):
    follow, content = FOLLOWERS[name]
    write_while_the_share_hangs(share, stream)
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow, daemon.path / "model.pt", stream)
        was_early = bool(wait([following], 0.2).done)
        share.heal()
    assert (was_early, following.exception()) == (False, None)
    assert (share.disk / "model.pt").read_bytes() == content
