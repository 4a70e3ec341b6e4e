"""Readers that want a small part of each file. Bytes and round trips are held against the share's."""

import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rig import KIB, MIB, RigError, Share, make_file

from ..load import Figures, Load, Workload
from ..readers import Read, deal, in_workers, ranges, shuffled, total_bytes, verify
from ..ways import Way


def compared(size: int, read: Callable[[Path], object]) -> Workload:
    def run(way: Way) -> Figures:
        with way.job() as job:
            mounted_s = job.seconds()
            read(job.root)
            seconds = job.seconds() - mounted_s
            fetched = job.bytes_fetched()
            return {"read_s": seconds, "mib": fetched / MIB, "trips": job.share.counters().round_trips}

    return Workload(size, run)


def some_ranges(share: Share, size: int, length: int, offsets: Mapping[str, Sequence[int]]) -> Workload:
    for name in offsets:
        make_file(share.disk / name, size)
    files = shuffled([ranges(share.disk, name, length, offsets[name]) for name in offsets], 0)

    def work(root: Path, part: Sequence[list[Read]]) -> None:
        for reads in part:
            with (root / reads[0].name).open("rb", 0) as file:
                for read in reads:
                    file.seek(read.offset)
                    verify(root, read, file.read(read.length))

    return compared(
        sum(map(total_bytes, files)), lambda root: in_workers(lambda part: work(root, part), deal(files))
    )


def prepare_frames(share: Share) -> Workload:
    # A demuxer reads the head, the index at the tail, and then the frames, 32 KiB at a time.
    size, length = 8 * MIB, 32 * KIB
    names = [f"train/class{index % 10}/{index:04}.mp4" for index in range(100)]
    offsets = [0, size - length, *range(length, 512 * KIB, length)]
    return some_ranges(share, size, length, dict.fromkeys(names, offsets))


def prepare_clips(share: Share) -> Workload:
    size, length, generator = 8 * MIB, 32 * KIB, random.Random(0)
    offsets = {}
    for index in range(120):
        start = generator.randrange(5 * MIB)
        end = start + generator.randrange(MIB // 2, 3 * MIB)
        offsets[f"train/class{index % 10}/{index:04}.flac"] = [0, *range(start, end, length)]
    return some_ranges(share, size, length, offsets)


def prepare_headers(share: Share) -> Workload:
    names = [f"train/class{index % 10}/{index:04}.jpg" for index in range(1000)]
    return some_ranges(share, 400 * KIB, 4 * KIB, dict.fromkeys(names, (0,)))


def prepare_hdf5(share: Share) -> Workload:
    # Imported late, here and below: threads and memory would burden the forked readers of every other load.
    import h5py
    import numpy

    (share.disk / "train").mkdir()
    wanted = {}
    for name in (f"train/{index:04}.h5" for index in range(80)):
        variables = numpy.frombuffer(random.Random(name).randbytes(8 * MIB), "<u4").reshape(8, -1)
        with h5py.File(share.disk / name, "w") as file:
            file.update({f"variable{index}": values for index, values in enumerate(variables)})
        wanted[name] = variables[3].tobytes()

    def work(root: Path, names: Sequence[str]) -> None:
        for name in names:
            with h5py.File(root / name, "r") as file:
                if file["variable3"][:].tobytes() != wanted[name]:
                    raise RigError(f"{root / name}: the variable differs from the original")

    parts = deal(shuffled(list(wanted), 0))
    return compared(len(wanted) * MIB, lambda root: in_workers(lambda names: work(root, names), parts))


def prepare_parquet(share: Share) -> Workload:
    import pyarrow
    import pyarrow.parquet

    rows, columns = 200_000, ["column3", "column9"]
    (share.disk / "train").mkdir()
    wanted = {}
    for name in (f"train/part-{index:05}.parquet" for index in range(16)):
        generator = random.Random(name)
        buffers = (pyarrow.py_buffer(generator.randbytes(8 * rows)) for _ in range(16))
        arrays = [pyarrow.Array.from_buffers(pyarrow.int64(), rows, [None, buffer]) for buffer in buffers]
        table = pyarrow.table(arrays, names=[f"column{index}" for index in range(16)])
        pyarrow.parquet.write_table(table, share.disk / name, row_group_size=rows // 4, use_dictionary=False)
        wanted[name] = table.select(columns)

    def read(root: Path) -> None:
        for name, expected in wanted.items():
            if not pyarrow.parquet.read_table(root / name, columns=columns).equals(expected):
                raise RigError(f"{root / name}: the columns differ from the original")

    return compared(sum(table.nbytes for table in wanted.values()), read)


LOADS = [
    Load(name, summary, prepare, dict.fromkeys(("read_s", "mib", "trips"), "share"), ("share", "stoker"))
    for name, summary, prepare in (
        ("part-frames", "the first 512 KiB and the index of 100 shuffled videos of 8 MiB", prepare_frames),
        ("part-clips", "a clip of 0.5 to 3 MiB from anywhere in each of 120 files of 8 MiB", prepare_clips),
        ("part-headers", "the first 4 KiB of 1,000 shuffled images of 400 KiB", prepare_headers),
        ("part-hdf5", "one variable of eight, in 80 shuffled files of 8 MiB", prepare_hdf5),
        ("part-parquet", "two columns of sixteen, in 16 files of 26 MB", prepare_parquet),
    )
]
