"""A journal of format 1, as the first release wrote it, is replayed whole. Never write these files anew."""

import os
import shutil
import stat
import struct
from pathlib import Path

from writing import files_in

GOLDEN = Path(__file__).parent / "golden-1"
SIGNATURE = b"stoker journal 1\n"
FRAME_HEAD = 24


def header_frame(journal):
    """It names the source and the boot, so the golden frames have to borrow one."""
    start = journal.index(b"\n") + 1
    return journal[start : start + FRAME_HEAD + struct.unpack_from("<I", journal, start + 4)[0]]


def test_a_journal_of_format_1_is_replayed(back):
    back.hold_flusher()
    back.crash()
    header = header_frame((back.staging / "journal").read_bytes())
    for path in back.staging.iterdir():
        path.unlink()
    for path in GOLDEN.glob("*.data"):
        shutil.copy(path, back.staging)
    (back.staging / "journal").write_bytes(SIGNATURE + header + (GOLDEN / "frames").read_bytes())

    expected = {"config.json": b"{}", "best.pt": b"weights EDITED  weights "}
    back.start()
    assert files_in(back.path) == expected
    back.release_flusher()
    assert files_in(back.disk) == expected
    assert (back.disk / "gate").read_bytes() == b"first"
    assert back.status()["conflicts"] == 0
    assert (back.disk / "model.pt").is_dir()
    assert os.readlink(back.disk / "latest") == "model.pt"
    assert os.getxattr(back.disk / "config.json", "user.note") == b"kept"
    info = (back.disk / "config.json").stat()
    assert (stat.S_IMODE(info.st_mode), info.st_mtime_ns) == (0o640, 10**18 + 123)


def test_a_journal_of_a_later_format_is_refused_and_kept(back, stoker):
    back.hold_flusher()
    back.crash()
    journal = back.staging / "journal"
    later = journal.read_bytes().replace(SIGNATURE, b"stoker journal 9\n")
    journal.write_bytes(later)
    result = stoker("mount", back.share.path, back.path, "--cache-dir", back.daemon.cache)
    assert result.returncode == 1
    assert "format 9" in result.stderr
    assert journal.read_bytes() == later
