"""What a careful user does without a cache: copy the data to the local disk, in parallel."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import MIB

THREADS = 32
PIECE_BYTES = 16 * MIB


def _copy_piece(source: Path, target: Path, offset: int, end: int) -> None:
    with source.open("rb", 0) as reader, open(os.open(target, os.O_WRONLY | os.O_CREAT), "wb", 0) as writer:
        writer.seek(offset)
        while offset < end and (sent := os.sendfile(writer.fileno(), reader.fileno(), offset, end - offset)):
            offset += sent


def copy_tree(source: Path, target: Path) -> None:
    with ThreadPoolExecutor(THREADS) as pool:
        copies = []
        for directory, _, names in os.walk(source):
            copy = target / Path(directory).relative_to(source)
            copy.mkdir()
            for name in names:
                original = Path(directory, name)
                size = original.stat().st_size
                for offset in range(0, max(size, 1), PIECE_BYTES):
                    end = min(offset + PIECE_BYTES, size)
                    copies.append(pool.submit(_copy_piece, original, copy / name, offset, end))
        for done in copies:
            done.result()
