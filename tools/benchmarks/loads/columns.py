"""One column of a Parquet table, read by pyarrow."""

import random

from rig import RigError, Share

from ..load import WITHOUT_STAGE, Figures, Load, Workload
from ..ways import Way

NAME = "train/table.parquet"
COLUMNS = 10
WANTED = 4
ROW_GROUPS = 8
ROWS_PER_GROUP = 500_000


def prepare(share: Share) -> Workload:
    # Imported late: its threads and its memory would burden the forked readers of every other load.
    import pyarrow
    import pyarrow.parquet

    rows = ROW_GROUPS * ROWS_PER_GROUP
    generator = random.Random(0)
    buffers = (pyarrow.py_buffer(generator.randbytes(8 * rows)) for _ in range(COLUMNS))
    arrays = [pyarrow.Array.from_buffers(pyarrow.int64(), rows, [None, buffer]) for buffer in buffers]
    table = pyarrow.table(arrays, names=[f"column{index}" for index in range(COLUMNS)])
    (share.disk / NAME).parent.mkdir()
    pyarrow.parquet.write_table(table, share.disk / NAME, row_group_size=ROWS_PER_GROUP, use_dictionary=False)

    expected = table.select([WANTED])
    layout = pyarrow.parquet.read_metadata(share.disk / NAME)
    size = sum(layout.row_group(group).column(WANTED).total_compressed_size for group in range(ROW_GROUPS))

    def run(way: Way) -> Figures:
        with way.job() as job:
            with pyarrow.parquet.ParquetFile(job.root / NAME) as file:
                column = file.read(columns=expected.column_names)
            figures = {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / size}
        if not column.equals(expected):
            raise RigError(f"{job.root / NAME}: the column differs from the original")
        return figures

    return Workload(size, run)


LOADS = [Load("parquet", "one column of ten", prepare, {"first_s": "share"}, WITHOUT_STAGE)]
