"""Made-up JPEGs, laid out for ImageFolder."""

import random
from pathlib import Path

from PIL import Image

CLASSES = 10


def make_pictures(root: Path, count: int) -> None:
    for index in range(count):
        # Enlarged noise compresses about as well as a photograph.
        noise = Image.frombytes("RGB", (40, 30), random.Random(index).randbytes(40 * 30 * 3))
        path = root / f"class{index % CLASSES}" / f"{index:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        noise.resize((160, 120)).save(path, quality=90)
