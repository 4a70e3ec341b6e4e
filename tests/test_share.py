"""The simulated share behaves as the other tests and the benchmarks assume."""

import errno
import mmap
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import errno_of
from rig import MIB, RigError, is_mounted, make_file, make_samples, replace_file, wait_for

NOBODY = 65534


def nobody_can(*command, groups=()):
    result = subprocess.run(
        command, user=NOBODY, group=NOBODY, extra_groups=groups, cwd="/", capture_output=True, check=False
    )
    return result.returncode == 0


def test_shows_files_links_and_attributes(share):
    name = os.fsdecode(b'odd "\xff\n name')
    original = make_file(share.disk / name, 3 * MIB + 1)
    os.link(original, share.disk / "hard")
    (share.disk / "soft").symlink_to(name)

    assert sorted(os.listdir(share.path)) == sorted(os.listdir(share.disk))
    assert os.readlink(share.path / "soft") == name
    assert (share.path / "hard").samefile(share.path / name)
    for field in "st_ino", "st_mode", "st_nlink", "st_size", "st_mtime_ns", "st_ctime_ns":
        assert getattr((share.path / name).stat(), field) == getattr(original.stat(), field)
    assert os.statvfs(share.path).f_blocks == os.statvfs(share.disk).f_blocks


def test_counts_what_crosses_the_link(share):
    name = os.fsdecode(b'train/"\xff\n.bin')
    content = make_file(share.disk / name, MIB + 5).read_bytes()
    make_file(share.disk / "val/unread.bin", MIB)

    assert (share.path / name).read_bytes() == content
    assert (share.counters().opens, share.counters().bytes_read) == (1, len(content))
    assert share.paths_read() == {name: len(content)}
    share.reset()
    assert (share.counters().round_trips, share.paths_read()) == (0, {})


def test_accepts_direct_reads(share):
    content = make_file(share.disk / "file", 5000).read_bytes()
    fd = os.open(share.path / "file", os.O_RDONLY | os.O_DIRECT)
    with open(fd, "rb", buffering=0) as file, mmap.mmap(-1, MIB) as buffer:
        length = file.readinto(buffer)
        assert buffer[:length] == content


@pytest.mark.parametrize("with_attributes", [True, False])
def test_listings_spare_lookups_only_with_attributes(share, with_attributes):
    names = make_samples(share.disk, 300, 10, classes=1)
    share.set(latency_ms=0, listing_attributes=with_attributes)
    listed = list((share.path / names[0]).parent.iterdir())
    share.reset()

    assert sorted(str(path.relative_to(share.path)) for path in listed if path.stat()) == names
    assert share.counters().lookups == (0 if with_attributes else len(names))


def test_holds_no_descriptor_for_a_closed_file(share):
    share.set(latency_ms=0)
    before = len(os.listdir(f"/proc/{share.pid}/fd"))
    for name in make_samples(share.disk, 200, 10):
        (share.path / name).read_bytes()
    assert wait_for(lambda: len(os.listdir(f"/proc/{share.pid}/fd")) == before, "descriptors to close")


def test_open_sees_changes_at_once(share):
    for content in b"first", b"edited in place":
        (share.disk / "file").write_bytes(content)
        assert (share.path / "file").read_bytes() == content
    replace_file(share.disk / "file", b"replaced")
    assert (share.path / "file").read_bytes() == b"replaced"
    (share.disk / "file").unlink()
    assert errno_of((share.path / "file").read_bytes) == errno.ENOENT


def test_an_open_file_survives_a_rename_but_not_a_replacement(share):
    content = make_file(share.disk / "file", 4 * MIB).read_bytes()
    share.set(cache_seconds=0)
    with open(share.path / "file", "rb", buffering=0) as file:
        (share.disk / "file").rename(share.disk / "moved")
        assert file.read(100) == content[:100]
        replace_file(share.disk / "moved", b"new")
        assert errno_of(lambda: os.pread(file.fileno(), 100, 3 * MIB)) == errno.ESTALE


def test_a_reused_inode_number_is_another_file(share):
    share.set(cache_seconds=0, latency_ms=0)
    for _ in range(20):
        (share.disk / "file").write_bytes(b"old")
        fd = os.open(share.path / "file", os.O_PATH)
        (share.disk / "file").unlink()
        (share.disk / "file").write_bytes(b"new")
        assert errno_of(lambda fd=fd: os.fstat(fd)) == errno.ESTALE
        os.close(fd)


def test_injected_errors_last_until_healed(share):
    (share.disk / "file").write_bytes(b"content")
    share.set(read_errno=errno.EIO)
    assert os.listdir(share.path) == ["file"]
    assert errno_of((share.path / "file").read_bytes) == errno.EIO
    share.set(call_errno=errno.ETIMEDOUT)
    assert errno_of(lambda: os.listdir(share.path)) == errno.ETIMEDOUT
    share.heal()
    assert (share.path / "file").read_bytes() == b"content"


@pytest.mark.parametrize("hang", ["all", "reads"])
def test_calls_in_one_directory_overlap(share, hang):
    contents = {share.path / f"{n}": make_file(share.disk / f"{n}", 100).read_bytes() for n in range(32)}
    share.set(hang=hang)
    with ThreadPoolExecutor(len(contents)) as pool:
        reads = {path: pool.submit(path.read_bytes) for path in contents}
        wait_for(lambda: share.counters().held_calls == len(contents), "every call to reach the share")
        held = share.counters()
        share.heal()
    assert (held.lookups, held.peak_reads) == (32, 32 if hang == "reads" else 0)
    assert {path: read.result() for path, read in reads.items()} == contents


@pytest.mark.parametrize("hang", ["all", "reads"])
def test_a_held_reader_can_be_killed(share, hang):
    make_file(share.disk / "file", MIB)
    share.set(hang=hang)
    with subprocess.Popen(["dd", f"if={share.path}/file", "of=/dev/null", "iflag=direct", "bs=1M"]) as reader:
        wait_for(lambda: share.counters().held_calls, "the reader to be held")
        reader.kill()
        assert reader.wait(30) < 0


def test_enforces_the_callers_permissions(share):
    for name in "public", "secret", "group", "granted", "closed/file":
        make_file(share.disk / name, 10).chmod(0o644 if name in ("public", "closed/file") else 0o640)
    (share.disk / "closed").chmod(0o700)
    os.chown(share.disk / "group", 0, 4242)
    subprocess.run(["setfacl", "-m", f"u:{NOBODY}:r", share.disk / "granted"], check=True)
    (share.path / "closed/file").read_bytes()

    assert nobody_can("cat", share.path / "public")
    assert nobody_can("cat", share.path / "granted")
    assert nobody_can("cat", share.path / "group", groups=[4242])
    assert not nobody_can("cat", share.path / "group")
    assert not nobody_can("cat", share.path / "secret")
    assert not nobody_can("stat", share.path / "closed/file")
    (share.disk / "public").chmod(0o600)
    assert not nobody_can("cat", share.path / "public")


def test_refuses_a_setting_out_of_range(share):
    with pytest.raises(RigError, match="latency_us -1000: the value is out of range"):
        share.set(latency_ms=-1)


def test_unmounts_when_its_owner_goes_away(share):
    share.process.stdin.close()
    assert share.process.wait(30) == 0
    assert not is_mounted(share.path)
