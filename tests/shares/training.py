"""Trains on the images in the first directory, and saves a checkpoint in the second after each epoch."""

import json
import os
import sys
import zlib
from pathlib import Path

import torch


class Samples(torch.utils.data.Dataset):
    """A file is 16 by 16 grey pixels, and its directory is its class."""

    def __init__(self, root):
        self.paths = sorted(root.glob("*/*.raw"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        content = self.paths[index].read_bytes()
        pixels = torch.frombuffer(bytearray(content), dtype=torch.uint8) / 255 - 0.5
        return pixels, int(self.paths[index].parent.name), zlib.crc32(content)


def main(data, run):
    torch.manual_seed(0)
    model = torch.nn.Linear(256, 4)
    loader = torch.utils.data.DataLoader(Samples(data), batch_size=16, shuffle=True, num_workers=2)
    epochs = []
    for _ in range(3):
        loss_sum, checksums = 0, []
        for pixels, classes, sums in loader:
            model.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(pixels), classes)
            loss.backward()
            # By hand, because an optimiser imports PyTorch's compiler, which is slow under emulation.
            for weights in model.parameters():
                weights.data -= 0.1 * weights.grad
            loss_sum += loss.item()
            checksums += sums.tolist()
        epochs.append({"loss": loss_sum, "checksums": sorted(checksums)})
        torch.save(model.state_dict(), run / "last.tmp")
        os.replace(run / "last.tmp", run / "last.pt")
        assert torch.equal(torch.load(run / "last.pt", mmap=True)["weight"], model.weight)
    print(json.dumps(epochs))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
