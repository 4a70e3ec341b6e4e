"""ML libraries on a bucket, held against the same files on a disk."""

import tarfile

import pytest
from bucketing import on_both_servers

pytestmark = [pytest.mark.frameworks, on_both_servers]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_image_folder_and_webdataset(bucket, tmp_path):
    import torch
    import webdataset
    from torchvision import datasets, transforms

    from demo.pictures import make_pictures

    def epoch(root):
        images = datasets.ImageFolder(root / "train", transforms.PILToTensor())
        order = torch.Generator().manual_seed(0)
        return list(torch.utils.data.DataLoader(images, 16, shuffle=True, num_workers=2, generator=order))

    def samples(root):
        shards = webdataset.WebDataset(f"{root}/class{{0..9}}.tar", shardshuffle=False)
        return [(sample["__key__"], sample["jpg"]) for sample in shards]

    make_pictures(tmp_path / "train", 80)
    for directory in (tmp_path / "train").iterdir():
        with tarfile.open(tmp_path / f"{directory.name}.tar", "w") as archive:
            archive.add(directory, directory.name)
    bucket.upload(tmp_path)
    root = bucket.mount().path
    batches, seen = epoch(root), samples(root)
    assert (len(batches), len(seen)) == (5, 80)
    torch.testing.assert_close(batches, epoch(tmp_path), rtol=0, atol=0)
    assert seen == samples(tmp_path)


def test_parquet_and_a_model(bucket, tmp_path):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch
    from safetensors.torch import load_file, save_file

    generator = np.random.default_rng(0)
    table = pa.table({name: generator.random(200_000) for name in "abcdefgh"})
    pq.write_table(table, tmp_path / "table.parquet", row_group_size=100_000)
    weights = {f"layer{index}": torch.randn(700, 1024) for index in range(5)}
    save_file(weights, tmp_path / "model.safetensors")
    bucket.upload(tmp_path)

    # The proxy runs in this process, where safetensors holds the GIL while it waits for a page.
    daemon = bucket.mount("--endpoint-url", bucket.server.url)
    assert pq.read_table(daemon.path / "table.parquet", columns=["c"]) == table.select(["c"])
    assert daemon.status()["source_read_bytes"] < (tmp_path / "table.parquet").stat().st_size / 3
    assert pq.read_table(daemon.path / "table.parquet") == table
    torch.testing.assert_close(load_file(daemon.path / "model.safetensors"), weights, rtol=0, atol=0)
    assert daemon.status()["classes"]["model"] == 1
