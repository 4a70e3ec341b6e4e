"""The journal as a file: what a power cut leaves of it, and who waits while it is synced."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from writing import files_in, fsync_path

from rig import KIB, wait_for

SECTOR = 512
MARK = bytes.fromhex("f7534a46 00000000 ffffffff 00000000 c294d3380580062d")
GAPS = {
    "start": lambda start, end: (start, start - start % SECTOR + SECTOR),
    "middle": lambda start, end: (first := start - start % SECTOR + 2 * SECTOR, first + SECTOR),
    "end": lambda start, end: (start + 100, end),
}


def crash_with_a_gap(node, gap, *, syncs, filler=0):
    """The gap is in the frames that follow those of a file which was synced."""
    journal = node.staging / "journal"
    node.hold_flusher()
    (node.path / "first").write_text("first")
    fsync_path(node.path)
    start = journal.stat().st_size
    for index in range(4):
        (node.path / f"later-{index}").write_text("later")
    if syncs:
        fsync_path(node.path)
    node.crash()
    node.share.heal()

    content = bytearray(journal.read_bytes())
    if not syncs:  # as the daemon does by itself after a few seconds
        content[start:] = content[start:].replace(MARK, b"")
    first, last = GAPS[gap](start, len(content))
    content[first:last] = bytes([filler]) * (last - first)
    journal.write_bytes(content)
    return content


def recover(node):
    """Returns the copies of the journal that are kept."""
    node.start()
    node.drain()
    assert files_in(node.disk)["first"] == b"first"
    kept = [path.read_bytes() for path in node.daemon.cache.glob("stoker-kept/*/journal")]
    assert bool(kept) == ("damaged" in node.daemon.stderr)
    return kept


@pytest.mark.parametrize("gap", GAPS)
def test_a_tail_that_a_power_cut_has_torn_is_no_damage(back, gap):
    crash_with_a_gap(back, gap, syncs=False)
    back.reboot()
    assert recover(back) == []
    assert "later-3" not in files_in(back.disk)
    # An upload that the lost tail had begun stays on the share, under its temporary name.
    landed = [content for name, content in files_in(back.disk).items() if name.startswith("later")]
    saved = [*landed, *files_in(back.daemon.cache / "stoker-kept").values()]
    assert saved.count(b"later") == 4


@pytest.mark.parametrize(
    ("gap", "syncs", "reboots", "filler"),
    [
        ("start", True, True, 0),
        ("middle", True, True, 0),
        ("end", True, True, 0xAA),
        ("middle", False, False, 0),
    ],
)
def test_what_no_power_cut_explains_is_damage(back, gap, syncs, reboots, filler):
    content = crash_with_a_gap(back, gap, syncs=syncs, filler=filler)
    if reboots:
        back.reboot()
    assert recover(back) == [content]


def test_data_that_two_power_cuts_leave_unnamed_is_kept_apart(back):
    journal = back.staging / "journal"
    back.hold_flusher()
    fsync_path(back.path)
    back.crash()
    for content in b"one", b"two":
        back.start()
        synced = journal.read_bytes()
        (back.path / "model.pt").write_bytes(content)
        back.crash()
        journal.write_bytes(synced)
    back.share.heal()
    back.start()
    assert len(back.drain()) == 2
    assert sorted(files_in(back.daemon.cache / "stoker-kept").values()) == [b"one", b"two"]


def answers_while_held(disk, ask, *causes):
    """Runs `causes` until a call to `disk` hangs, and then `ask`."""
    with ThreadPoolExecutor() as pool:
        try:
            running = [pool.submit(cause) for cause in causes]
            wait_for(lambda: disk.counters().held_calls, "a sync")
            pool.submit(ask).result(timeout=30)
        finally:
            disk.heal()
    for each in running:
        each.result()


@pytest.mark.concurrent
@pytest.mark.parametrize("change", ["touch", "unlink"])
def test_a_reader_does_not_wait_for_a_new_journal(local_disk, start_on_local_disk, share, change):
    for name in "data/sample", "run/old":
        (share.disk / name).parent.mkdir()
        (share.disk / name).touch()
    node = start_on_local_disk("back")
    local_disk.set(only="*/journal*", hang="sync")
    changed = node.path / ("run/new" if change == "touch" else "run/old")
    answers_while_held(local_disk, (node.path / "data/sample").read_bytes, getattr(changed, change))
    node.sync()
    assert sorted(os.listdir(share.disk / "run")) == (["new", "old"] if change == "touch" else [])


@pytest.mark.concurrent
def test_nobody_waits_for_the_removal_of_the_journal(local_disk, start_on_local_disk):
    node = start_on_local_disk("back")
    with (node.path / "file").open("wb"):
        local_disk.set(only="*/stoker-writes", hang="sync")
        (node.path / "file").unlink()
    answers_while_held(local_disk, node.status)
    wait_for(lambda: not (node.staging / "journal").exists(), "its removal")


@pytest.mark.concurrent
def test_what_is_written_while_the_journal_is_renewed_survives(local_disk, start_on_local_disk):
    node = start_on_local_disk("back", "--cache-size", "4M")
    journal = node.staging / "journal"
    node.hold_flusher()
    local_disk.set(only="*/journal.new", hang="sync")

    def grow():
        while journal.stat().st_size < 128 * KIB and journal.stat().st_ino == first:
            os.utime(node.path / "draft")

    with (node.path / "draft").open("wb"):
        first = journal.stat().st_ino
        answers_while_held(local_disk, lambda: (node.path / "meanwhile").write_text("kept"), grow)
    wait_for(lambda: journal.stat().st_ino != first, "the new journal")
    node.crash()
    node.share.heal()
    node.start()
    node.sync()
    assert files_in(node.disk) == {"draft": b"", "meanwhile": b"kept"}


@pytest.mark.parametrize("harm", ["zeros", "cut"])
def test_the_end_of_a_rewritten_journal_is_no_torn_tail(back, harm):
    journal = back.staging / "journal"
    back.hold_flusher()
    (back.path / "model.pt").write_bytes(b"synced")
    fsync_path(back.path / "model.pt")
    back.crash()
    back.start()
    fsync_path(back.path)
    back.crash()
    content = journal.read_bytes()
    snapshot = content[: content.index(MARK)]
    journal.write_bytes(snapshot[:-100] + bytes(100 + len(MARK) if harm == "zeros" else 0))
    back.reboot()
    back.share.heal()
    back.start()
    back.drain()
    assert "damaged" in back.daemon.stderr
    assert b"synced" in [*files_in(back.disk).values(), *files_in(back.daemon.cache / "stoker-kept").values()]
