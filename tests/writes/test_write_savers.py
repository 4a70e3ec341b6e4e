"""What real tools save through a mount loads back from the share, and from the mount before it has landed."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from writing import MODES, assert_same_tree, each_mode, files_in

from rig import KIB, MIB, make_file, make_samples, make_text

frameworks = pytest.mark.frameworks
pytestmark = pytest.mark.timeout(300)

# TensorFlow gets its own process, and that serves every mode, because the import is slow.
TENSORFLOW = """
import sys
import tensorflow as tf

weights = tf.Variable(tf.zeros([300, 500]))
checkpoint = tf.train.Checkpoint(weights=weights)
for line in sys.stdin:
    action, root = line.split()
    if action == "save":
        manager = tf.train.CheckpointManager(checkpoint, f"{root}/checkpoints", max_to_keep=2)
        with tf.summary.create_file_writer(f"{root}/logs").as_default():
            for step in range(1, 5):
                weights.assign(tf.fill([300, 500], float(step)))
                manager.save(checkpoint_number=step)
                tf.summary.scalar("loss", 1 / step, step=step)
                tf.summary.flush()
        print("saved", flush=True)
    else:
        weights.assign(tf.zeros([300, 500]))
        checkpoint.restore(tf.train.latest_checkpoint(f"{root}/checkpoints")).assert_consumed()
        [log] = tf.io.gfile.glob(f"{root}/logs/*")
        steps = [event.step for event in tf.compat.v1.train.summary_iterator(log) if event.summary.value]
        print(int(tf.reduce_min(weights)), *steps, flush=True)
"""


def save_and_load(node, save, load):
    """Calls `save` twice, since overwriting takes other calls, and returns what `load` gives each time."""
    save(node.path, 1)
    node.sync()
    node.hold_flusher()
    save(node.path, 2)
    unflushed = load(node.path)
    node.release_flusher()
    assert not [name for name in files_in(node.disk) if ".stoker-" in name]
    return [unflushed, load(node.disk), load(node.path)]


def state(step):
    import torch

    generator = torch.Generator().manual_seed(step)
    return {"embedding": torch.randn(600, 1024, generator=generator), "step": torch.tensor([step])}


def assert_states(loaded):
    for tensors in loaded:
        assert tensors.keys() == state(2).keys()
        assert all(tensors[name].equal(tensor) for name, tensor in state(2).items())


@frameworks
@each_mode
def test_torch_save(node):
    import torch

    def save(root, step):
        torch.save(state(step), root / "model.pt")

    assert_states(save_and_load(node, save, lambda root: torch.load(root / "model.pt")))
    assert_states([torch.load(node.path / "model.pt", mmap=True)])


@frameworks
@each_mode
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_distributed_checkpoint(node):
    import torch.distributed.checkpoint as dcp

    def save(root, step):
        dcp.save(state(step), storage_writer=dcp.FileSystemWriter(root / "step", thread_count=2))

    def load(root):
        tensors = state(0)
        dcp.load(tensors, checkpoint_id=root / "step")
        return tensors

    assert_states(save_and_load(node, save, load))


@frameworks
@each_mode
def test_safetensors(node):
    from safetensors.torch import load_file, save_file

    def save(root, step):
        save_file(state(step), root / "model.safetensors")

    assert_states(save_and_load(node, save, lambda root: load_file(root / "model.safetensors")))


@frameworks
def test_tensorflow_checkpoints_and_summaries(start_node, share):
    command = [sys.executable, "-c", TENSORFLOW]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as tensorflow:

        def ask(action, root):
            print(action, root, file=tensorflow.stdin, flush=True)
            return tensorflow.stdout.readline().strip()

        for mode in MODES:
            node = start_node(mode)
            assert ask("save", node.path / mode) == "saved"
            assert ask("load", node.path / mode) == "4 1 2 3 4"
            node.sync()
            kept = {name.split(".")[0] for name in os.listdir(share.disk / mode / "checkpoints")}
            assert kept == {"checkpoint", "ckpt-3", "ckpt-4"}
            node.daemon.stop()  # or a path recorded in the checkpoint could lead back to the mount
            assert ask("load", share.disk / mode) == "4 1 2 3 4"


# TensorBoard writes through TensorFlow where it can import that. Otherwise it reopens its log for each event.
TENSORBOARD = """
import sys, types
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary import Writer

action, *paths = sys.argv[1:]
for path in paths:
    if action == "save":
        writer = Writer(path)
        for step in range(50):
            writer.add_scalar("loss", 1 / (step + 1), step)
            writer.flush()
        writer.close()
    else:
        print(sum(1 for event in LegacyEventFileLoader(path).Load() if event.summary.value))
"""


@frameworks
def test_tensorboard(start_node, share):
    nodes = [start_node(mode) for mode in MODES]
    output_of(sys.executable, "-c", TENSORBOARD, "save", *(node.path / node.mode for node in nodes))
    for node in nodes:
        node.sync()
    logs = share.disk.glob("*/events.*")
    assert output_of(sys.executable, "-c", TENSORBOARD, "load", *logs).split() == ["50"] * len(MODES)


@each_mode
def test_numpy(node):
    import numpy as np

    def save(root, step):
        np.save(root / "big.npy", np.full(17 * MIB, step, np.uint8))  # large enough to be preallocated
        np.savez(root / "small.npz", step=step)
        mapped = np.load(root / "big.npy", mmap_mode="r+")
        mapped[MIB] = 100
        mapped.flush()

    def load(root):
        with np.load(root / "small.npz") as small:
            return int(np.load(root / "big.npy").sum()), int(small["step"])

    assert save_and_load(node, save, load) == [(2 * 17 * MIB + 98, 2)] * 3


@each_mode
def test_h5py(node):
    import h5py
    import numpy as np

    def save(root, step):
        with h5py.File(root / "data.h5", "a") as file:
            file.create_dataset(f"step{step}", data=np.arange(100_000) * step, chunks=(7000,))
            file.attrs["last"] = step

    def load(root):
        with h5py.File(root / "data.h5") as file:
            return file.attrs["last"], [int(values[:].sum()) for values in file.values()]

    total = sum(range(100_000))
    assert save_and_load(node, save, load) == [(2, [total, 2 * total])] * 3


@each_mode
@pytest.mark.parametrize("writemap", [False, True], ids=["writes", "map"])
def test_lmdb(node, writemap):
    import lmdb

    def records(step):
        return {f"{step}-{index}".encode(): bytes([index]) * 3000 for index in range(200)}

    def save(root, step):
        with lmdb.open(str(root / "db"), map_size=1 << 34, writemap=writemap) as database:
            for batch in range(4):
                with database.begin(write=True) as transaction:
                    for key, value in list(records(step).items())[batch::4]:
                        transaction.put(key, value)

    def load(root):
        with lmdb.open(str(root / "db"), readonly=True) as database, database.begin() as transaction:
            return dict(transaction.cursor()) == records(1) | records(2)

    save(node.path, 1)
    node.sync()
    node.hold_flusher()
    save(node.path, 2)
    assert load(node.path)
    node.release_flusher()
    assert load(node.disk)
    assert (node.disk / "db/data.mdb").stat().st_blocks * 512 < 20 * MIB


@each_mode
@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite(node, journal):
    def save(root, step):
        with closing(sqlite3.connect(root / "runs.db")) as database:
            database.execute(f"pragma journal_mode = {journal}")
            database.execute("create table if not exists metrics (step, value)")
            for _ in range(10):
                with database:
                    database.executemany("insert into metrics values (?, randomblob(500))", [(step,)] * 50)
            with database:
                database.execute("delete from metrics where step < ?", (step,))
            database.execute("vacuum")

    def load(root):
        with closing(sqlite3.connect(root / "runs.db")) as database:
            [verdict] = database.execute("pragma integrity_check").fetchone()
            return verdict, *database.execute("select count(*), min(step) from metrics").fetchone()

    assert save_and_load(node, save, load) == [("ok", 500, 2)] * 3


@frameworks
@each_mode
def test_datasets_map(node, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    lines = make_text(node.disk / "corpus.jsonl", 300 * KIB).read_text().splitlines()

    def prepare():
        corpus = datasets.Dataset.from_json(
            str(node.path / "corpus.jsonl"), cache_dir=str(node.path / "cache")
        )
        return corpus.map(lambda row: {"length": len(row["text"])})

    [cached] = prepare().cache_files
    node.sync()
    landed = node.disk / os.path.relpath(cached["filename"], node.path)
    rows = datasets.Dataset.from_file(str(landed)).to_list()
    assert len(rows) == len(lines)
    assert all(row["length"] == len(row["text"]) > 0 for row in rows)

    written = node.share.counters().bytes_written
    assert prepare().cache_files == [cached]
    node.sync()
    assert node.share.counters().bytes_written == written


def output_of(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def git(directory, *words):
    return output_of(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", directory, *words
    )


@each_mode
def test_git(node, scratch):
    origin = scratch / "origin"
    names = make_samples(origin, 40, 5 * KIB, classes=4)
    git(origin, "init", "-q")
    git(origin, "add", ".")
    git(origin, "commit", "-qm", "first")

    git(node.path, "clone", "-q", "--no-local", origin, "clone")
    git(node.path / "clone", "mv", names[0], "moved")
    git(node.path / "clone", "commit", "-qm", "second")
    git(node.path / "clone", "gc", "-q", "--prune=now")
    assert git(node.path / "clone", "status", "--porcelain") == ""
    node.sync()
    assert_same_tree(node.disk, node.path)
    git(node.disk / "clone", "fsck", "--strict")
    assert git(node.disk / "clone", "log", "--format=%s") == "second\nfirst\n"


@each_mode
def test_rsync(node, scratch):
    origin = scratch / "origin"
    names = make_samples(origin, 40, 20 * KIB, classes=4)
    os.link(origin / names[0], origin / "hard")
    (origin / "soft").symlink_to(names[1])
    (origin / names[2]).chmod(0o400)
    os.setxattr(origin / names[3], "user.label", b"cat")

    for flags in [], ["--inplace", "--no-whole-file", "--delete"]:
        rsync = ["rsync", "-aHX", "--modify-window=-1", *flags, f"{origin}/"]
        output_of(*rsync, node.path / "copy")
        node.sync()
        for root in node.disk, node.path:
            assert output_of(*rsync, "--dry-run", "--itemize-changes", "--checksum", root / "copy") == ""
        make_file(origin / names[4], 30 * KIB)
        (origin / names[5]).unlink(missing_ok=True)
