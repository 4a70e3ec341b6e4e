"""An ordinary PyTorch input pipeline, which knows nothing of Stoker."""

import time
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

WORKERS = 4


class LayoutError(Exception):
    """ImageFolder finds no classes, or a class without images."""


@dataclass(frozen=True)
class Epoch:
    seconds: float
    images: int
    checksum: int


def run_epochs(root: Path, count: int, started: float) -> list[Epoch]:
    """Loads every image `count` times, in the same orders for any `root`. The first counts from `started`."""
    to_tensor = transforms.Compose([transforms.Resize((64, 64)), transforms.PILToTensor()])
    try:
        images = datasets.ImageFolder(str(root), to_tensor)
    except FileNotFoundError as error:
        raise LayoutError(error) from None
    # Workers that wait for storage are worth having beyond the number of cores.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(images, batch_size=32, shuffle=True, num_workers=WORKERS, generator=order)

    epochs = []
    for _ in range(count):
        checksum = 0
        for pixels, labels in loader:
            checksum = zlib.crc32(pixels.numpy().tobytes() + labels.numpy().tobytes(), checksum)
        now = time.monotonic()
        epochs.append(Epoch(now - started, len(images), checksum))
        started = now
    return epochs
