"""Made-up files. The same arguments always give the same bytes."""

import json
import os
import random
from pathlib import Path

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def make_file(path: Path, size: int, seed: int | str | None = None) -> Path:
    """Writes `size` bytes that do not compress. The seed defaults to the file's name and its directory's."""
    generator = random.Random(os.fsencode(f"{path.parent.name}/{path.name}" if seed is None else str(seed)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for offset in range(0, size, MIB):
            file.write(generator.randbytes(min(MIB, size - offset)))
    return path


def replace_file(path: Path, content: bytes) -> None:
    """Puts a new file in the place of `path` by renaming, as careful writers do."""
    temporary = path.with_name(".replacement")
    temporary.write_bytes(content)
    temporary.replace(path)


def make_samples(
    root: Path, count: int, mean_size: int, *, classes: int = 10, split: str = "train", suffix: str = ".jpg"
) -> list[str]:
    """Lays out random files as `split`/class/sample, and returns their sorted paths relative to `root`.

    Sizes lie between a half and one and a half times `mean_size`.
    """
    sizes = random.Random(split)
    names = sorted(f"{split}/class{index % classes:04}/{index:08}{suffix}" for index in range(count))
    for name in names:
        make_file(root / name, sizes.randint(mean_size // 2, mean_size * 3 // 2), seed=name)
    return names


def make_text(path: Path, size: int) -> Path:
    """Writes at least `size` bytes of JSON lines, whose words are as unevenly common as a language's."""
    generator = random.Random(path.name)
    letters = "eeeettaaooiinnsshrdlcumwfgypb"
    words = ["".join(generator.choices(letters, k=generator.randint(2, 10))) for _ in range(3000)]
    # Real text repeats whole phrases, which is where most of its compression comes from.
    word_pool = generator.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=50_000)
    phrases = [" ".join(generator.choices(word_pool, k=generator.randint(1, 4))) for _ in range(10_000)]
    pool = generator.choices(phrases, [1 / rank for rank in range(1, len(phrases) + 1)], k=100_000)

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        while file.tell() < size:
            record = {"id": file.tell(), "language": "en", "text": " ".join(generator.choices(pool, k=120))}
            file.write(json.dumps(record).encode() + b"\n")
    return path
