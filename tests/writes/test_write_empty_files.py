"""An empty file that was synced outlives a kill of all processes, wherever its directory has gone."""

import contextlib
import os
import random
import subprocess

import pytest
from writing import SEEDS, files_in

KILLS = 12  # for each seed


def close_quietly(fd):
    with contextlib.suppress(OSError):
        os.close(fd)


@pytest.mark.parametrize("renamed", [False, True], ids=["in place", "directory renamed"])
@pytest.mark.parametrize("closer", ["nobody", "a child"])
@pytest.mark.parametrize("power", ["stays", "goes"])
def test_an_empty_file_is_safe_once_it_is_synced(back, renamed, closer, power):
    (back.path / "draft").mkdir()
    fd = os.open(back.path / "draft/_SUCCESS", os.O_CREAT | os.O_WRONLY)
    os.fsync(fd)
    if closer == "a child":
        subprocess.run(["true"], check=True)
    if renamed:
        (back.path / "draft").rename(back.path / "final")
    back.crash()
    close_quietly(fd)
    if power == "goes":
        back.reboot()
    back.start()
    back.sync()
    assert files_in(back.disk) == files_in(back.path) == {f"{'final' if renamed else 'draft'}/_SUCCESS": b""}


@pytest.mark.parametrize("name", ["model.pt", "new.pt"])
def test_a_sync_before_the_first_write_vouches_for_nothing_later(back, name):
    """torch.distributed.checkpoint syncs before it writes."""
    (back.disk / "model.pt").write_bytes(b"whole")
    fd = os.open(back.path / name, os.O_CREAT | os.O_TRUNC | os.O_WRONLY)
    os.fsync(fd)
    if name == "new.pt":
        os.write(fd, b"half")
    back.crash()
    close_quietly(fd)
    back.start()
    back.drain()
    assert files_in(back.disk) == {"model.pt": b"whole"}


class Job:
    """Makes small and empty files in a directory that it keeps renaming, until something fails."""

    def __init__(self, root, generator):
        self.root, self.random = root, generator
        self.places = ["0"]  # where the directory may be
        self.safe = {}

    def rename(self):
        self.places.append(str(int(self.places[0]) + 1))
        os.rename(*(self.root / place for place in self.places))
        del self.places[0]

    def save(self, name):
        content = self.random.choice([b"", b"", b"data"])
        fd = os.open(self.root / self.places[0] / name, os.O_CREAT | os.O_WRONLY)
        try:
            os.write(fd, content)
            os.fsync(fd)
            self.safe[name] = content
            if not content and self.random.random() < 0.7:
                self.rename()
        finally:
            close_quietly(fd)

    def run(self):
        with contextlib.suppress(OSError):
            (self.root / "0").mkdir(parents=True)
            for index in range(8):
                self.save(str(index))
                if self.random.random() < 0.5:
                    self.rename()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_kills_among_empty_files_and_renames_of_directories(local_disk, start_on_local_disk, seed):
    node, generator = start_on_local_disk("back"), random.Random(seed)
    kills = 0
    for attempt in range(3 * KILLS):
        where, most = generator.choice([(local_disk, 150), (node.share, 40)])
        where.reset()
        where.fail_call(generator.randint(1, most), calls="changes", kill=node.pid, lasting=True)
        job = Job(node.path / f"job-{attempt}", generator)
        job.run()
        node.try_sync(timeout=30)
        kills += where.counters().faults > 0
        node.crash()
        where.heal()
        node.start()
        node.drain()
        found = files_in(node.disk / f"job-{attempt}")
        wanted = [{f"{place}/{name}": data for name, data in job.safe.items()} for place in job.places]
        assert any(files.items() <= found.items() for files in wanted), f"job-{attempt}: {wanted}, {found}"
        if kills == KILLS:
            return
    pytest.fail(f"only {kills} kills came")
