"""Tar shards, streamed as webdataset streams them."""

import io
import random
import tarfile
from collections.abc import Sequence
from pathlib import Path

from rig import RigError, Share

from ..load import LINK, Figures, Load, Workload
from ..readers import Read, deal, fingerprint, in_workers, shuffled, verify
from ..ways import Way

SHARDS = 24
SAMPLES_PER_SHARD = 200


def make_shard(disk: Path, name: str) -> list[Read]:
    """Returns a read for each member, in order."""
    generator = random.Random(name)
    members = []
    (disk / name).parent.mkdir(exist_ok=True)
    with tarfile.open(disk / name, "w") as archive:
        for index in range(SAMPLES_PER_SHARD):
            content = generator.randbytes(generator.randint(50_000, 150_000))
            header = tarfile.TarInfo(f"{index:06}.jpg")
            header.size = len(content)
            members.append(Read(name, archive.offset + tarfile.BLOCKSIZE, len(content), fingerprint(content)))
            archive.addfile(header, io.BytesIO(content))
    return members


def stream_shards(root: Path, shards: Sequence[list[Read]]) -> None:
    for members in shards:
        with (root / members[0].name).open("rb") as file, tarfile.open(fileobj=file, mode="r|") as archive:
            for expected in members:
                header = archive.next()
                if header is None or (member := archive.extractfile(header)) is None:
                    raise RigError(f"{root / expected.name}: no member at offset {expected.offset}")
                verify(root, expected, member.read())


def prepare(share: Share) -> Workload:
    shards = [make_shard(share.disk, f"train/shard-{index:06}.tar") for index in range(SHARDS)]
    size = sum(path.stat().st_size for path in share.disk.glob("train/*"))

    def run(way: Way) -> Figures:
        with way.job() as job:
            in_workers(lambda part: stream_shards(job.root, part), deal(shuffled(shards, 0)))
            return {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / size}

    return Workload(size, run)


LOADS = [Load("shards", "24 tar shards of 20 MB, shuffled among four readers", prepare, {"first_s": LINK})]
