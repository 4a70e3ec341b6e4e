"""Real ML libraries get through a mount what they get from the source.

The libraries are imported inside the tests, so that runs which leave these out do not pay for them.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(300)]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]

# TensorFlow gets its own process: beside PyTorch, their copies of shared libraries can clash.
WRITE_TFRECORDS = """
import random, sys
import tensorflow as tf

for shard in range(6):
    with tf.io.TFRecordWriter(f"{sys.argv[1]}/train-{shard:05}-of-00006.tfrecord") as writer:
        for index in range(100):
            writer.write(random.Random(f"{shard}/{index}").randbytes(20_000))
"""
DIGEST_TFRECORDS = """
import hashlib, json, sys
import tensorflow as tf

def digests(root):
    shards = tf.data.Dataset.list_files(f"{root}/*.tfrecord", seed=1)
    records = shards.interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=4)
    return [hashlib.sha256(record).hexdigest() for record in records.as_numpy_iterator()]

print(json.dumps([digests(root) for root in sys.argv[1:]]))
"""


@pytest.fixture(params=[["--read-only"], []], ids=["read-only", "writable"])
def flags(request):
    return request.param


@pytest.fixture
def weights():
    import torch

    generator = torch.Generator().manual_seed(0)
    return {
        "embedding": torch.randn(3000, 1024, generator=generator),
        "projection": torch.randn(513, 255, generator=generator).to(torch.bfloat16),
        "step": torch.tensor(7),
    }


@pytest.fixture(scope="session")
def hub_snapshot():
    """The model's snapshot directory in the user's own hub cache, downloaded if need be."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=MODEL_FILES))


@pytest.fixture
def snapshot(share, hub_snapshot):
    """Puts a hub cache at hub/ on the share, and returns the snapshot's path relative to the share."""
    repository = hub_snapshot.parents[1]
    copy = share.disk / "hub" / repository.name
    relative = Path("hub", repository.name, "snapshots", hub_snapshot.name)
    shutil.copytree(repository / "refs", copy / "refs")
    (copy / "blobs").mkdir()
    (share.disk / relative).mkdir(parents=True)
    for name in MODEL_FILES:
        target = os.readlink(hub_snapshot / name)
        assert target.startswith("../../blobs/")
        shutil.copyfile(hub_snapshot / name, share.disk / relative / target)
        (share.disk / relative / name).symlink_to(target)
    return relative


def embed(model, **options):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, local_files_only=True, **options)
    network = AutoModel.from_pretrained(model, local_files_only=True, **options)
    with torch.no_grad():
        return network(**tokenizer("The loader never waits.", return_tensors="pt")).last_hidden_state


def assert_same(seen, expected):
    import torch

    torch.testing.assert_close(seen, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_image_folder_with_workers(share, mount, flags):
    import torch
    from torchvision import datasets, transforms

    from demo.pictures import make_pictures

    def two_epochs(root):
        images = datasets.ImageFolder(root, transforms.PILToTensor())
        order = torch.Generator().manual_seed(0)
        loader = torch.utils.data.DataLoader(images, 16, shuffle=True, num_workers=3, generator=order)
        return [*loader, *loader]

    make_pictures(share.disk, 160)
    batches = two_epochs(mount(share.path, *flags).path)
    assert len(batches) == 20
    assert_same(batches, two_epochs(share.path))


def test_tf_data_over_tfrecords(share, mount, flags):
    subprocess.run([sys.executable, "-c", WRITE_TFRECORDS, share.disk], check=True)
    mounted = mount(share.path, *flags)
    command = [sys.executable, "-c", DIGEST_TFRECORDS, mounted.path, share.path]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    seen, expected = json.loads(result.stdout)
    assert len(set(seen)) == 600
    assert seen == expected


@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "mapped"])
def test_torch_load(share, mount, flags, weights, mapped):
    import torch

    torch.save(weights, share.disk / "model.pt")
    seen = torch.load(mount(share.path, *flags).path / "model.pt", mmap=mapped)
    assert_same(seen, torch.load(share.path / "model.pt", mmap=mapped))
    assert_same(seen, weights)


def test_safetensors(share, mount, flags, weights):
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    save_file(weights, share.disk / "model.safetensors")
    path = mount(share.path, *flags).path / "model.safetensors"
    with safe_open(path, "pt") as file:
        assert_same(file.get_slice("embedding")[2000:2010], weights["embedding"][2000:2010])
    assert_same(load_file(path), load_file(share.path / "model.safetensors"))


def test_mapped_numpy_array(share, mount, flags):
    import numpy as np

    generator = np.random.default_rng(0)
    np.save(share.disk / "features.npy", generator.random((20_000, 100)))
    seen = np.load(mount(share.path, *flags).path / "features.npy", mmap_mode="r")
    expected = np.load(share.path / "features.npy", mmap_mode="r")
    rows = generator.integers(len(expected), size=200)
    assert np.array_equal(seen[rows], expected[rows])
    assert np.array_equal(seen, expected)


def test_webdataset(share, mount, flags, tmp_path):
    import webdataset

    from demo.pictures import make_pictures

    def samples(root):
        shards = webdataset.WebDataset(f"{root}/class{{0..9}}.tar", shardshuffle=False)
        return [(sample["__key__"], sample["jpg"]) for sample in shards]

    make_pictures(tmp_path, 100)
    for directory in tmp_path.iterdir():
        with tarfile.open(share.disk / f"{directory.name}.tar", "w") as archive:
            archive.add(directory, directory.name)
    seen = samples(mount(share.path, *flags).path)
    assert len(seen) == 100
    assert seen == samples(share.path)


def test_lmdb(share, mount, flags):
    import lmdb

    records = {b"%05d" % index: os.urandom(9000) for index in range(500)}
    with lmdb.open(str(share.disk / "train"), map_size=1 << 26) as store, store.begin(write=True) as writer:
        writer.cursor().putmulti(records.items())
    path = mount(share.path, *flags).path / "train"
    with lmdb.open(str(path), readonly=True, lock=False, readahead=False) as store, store.begin() as reader:
        assert {key: reader.get(key) for key in reversed(records)} == records


def test_hdf5(share, mount, flags):
    import h5py
    import numpy as np

    images = np.random.default_rng(0).random((300, 64, 64))
    with h5py.File(share.disk / "train.h5", "w") as file:
        file.create_dataset("images", data=images, chunks=(4, 64, 64))
    with h5py.File(mount(share.path, *flags).path / "train.h5") as file:
        assert np.array_equal(file["images"][::7], images[::7])


def test_parquet(share, mount, flags):
    import pyarrow
    from pyarrow import parquet

    table = pyarrow.table({"id": range(200_000), "text": [f"row {index}" for index in range(200_000)]})
    parquet.write_table(table, share.disk / "train.parquet", row_group_size=30_000)
    seen = parquet.read_table(mount(share.path, *flags).path / "train.parquet", columns=["text"])
    assert seen.equals(table.select(["text"]))


def test_model_from_a_mounted_hub_cache(share, mount, flags, snapshot):
    mounted = mount(share.path, *flags)
    link = snapshot / "model.safetensors"
    assert os.readlink(mounted.path / link) == os.readlink(share.disk / link)

    assert_same(embed(MODEL, cache_dir=mounted.path / "hub"), embed(MODEL, cache_dir=share.path / "hub"))
    assert mounted.status()["source_read_bytes"] > (share.disk / link).stat().st_size / 2


@pytest.mark.parametrize("follows", [False, True], ids=["links", "follow-symlinks"])
def test_model_from_a_mounted_snapshot(share, mount, flags, snapshot, follows):
    """The snapshot's links leave the source, so the weights are cached only if links are followed."""
    mounted = mount(share.path / snapshot, *flags, *(["--follow-symlinks"] if follows else []))

    assert_same(embed(mounted.path), embed(share.path / snapshot))
    size = (share.disk / snapshot / "model.safetensors").stat().st_size
    assert (mounted.status()["source_read_bytes"] > size / 2) == follows
