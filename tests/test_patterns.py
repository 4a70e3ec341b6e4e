"""Each way of reading is recognised on a real mount, and fetches what it should and no more."""

import json
import mmap
import os
import random
import subprocess
import sys
import tarfile
import time

import pytest

from helpers import both_modes, drop_pages
from rig import KIB, MIB, make_file, make_samples, make_text, run_stoker, wait_for
from stalls import unless_stalled

TFRECORDS = """
import random, sys
import tensorflow as tf

disk, mount = sys.argv[1:]
names = [f"train-{shard:05}-of-00004.tfrecord" for shard in range(4)]
for name in names:
    with tf.io.TFRecordWriter(f"{disk}/{name}") as writer:
        for index in range(90):
            writer.write(random.randbytes(100_000))
shards = tf.data.Dataset.from_tensor_slices([f"{mount}/{name}" for name in names])
print(sum(1 for _ in shards.interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=4)))
"""


def inspect(path):
    return json.loads(run_stoker("inspect", path, "--json", check=True).stdout)


def wait_until_cached(path):
    wait_for(lambda: inspect(path)["cached_fraction"] == 1, f"all of {path} in the cache", interval=0.05)


def only_dataset(daemon):
    (dataset,) = daemon.status()["datasets"]
    return dataset


def settled_traffic(share, quiet_seconds=0.3):
    """The bytes read by path, once the share has been left alone for a while."""
    before = None
    while (now := share.paths_read()) != before:
        before = now
        time.sleep(quiet_seconds)
    return now


def check_bytes(seen, real, name):
    if seen != real:
        pytest.fail(f"wrong bytes in {name}")


def read_files(daemon, share, names):
    for name in names:
        check_bytes((daemon.path / name).read_bytes(), (share.disk / name).read_bytes(), name)


def read_pages(daemon, share, name, offsets):
    with open(daemon.path / name, "rb") as seen, open(share.disk / name, "rb") as real:
        os.posix_fadvise(seen.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for offset in offsets:
            check_bytes(
                os.pread(seen.fileno(), 4 * KIB, offset), os.pread(real.fileno(), 4 * KIB, offset), name
            )


def read_range(daemon, share, name, start, size):
    with open(daemon.path / name, "rb", buffering=0) as seen, open(share.disk / name, "rb") as real:
        for offset in range(start, start + size, 64 * KIB):
            check_bytes(
                os.pread(seen.fileno(), 64 * KIB, offset), os.pread(real.fileno(), 64 * KIB, offset), name
            )


def pick(population, count):
    return random.Random(1).sample(population, count)


@unless_stalled()
def test_a_stream_is_fetched_ahead_of_its_reader(share, mount):
    make_file(share.disk / "shard.tar", 48 * MIB)
    daemon = mount(share.path)
    with open(daemon.path / "shard.tar", "rb", buffering=0) as file:
        while file.tell() <= 4 * MIB:  # pushed reads are unseen, but the one at 4 MiB is not pushed
            file.read(8 * KIB)
    assert 7 * MIB <= settled_traffic(share)["shard.tar"] <= 24 * MIB
    assert inspect(daemon.path / "shard.tar")["pattern"] == "sequential"


@unless_stalled()
def test_strides_fetch_the_next_strides_only(share, mount):
    make_file(share.disk / "volume.h5", 64 * MIB)
    daemon = mount(share.path)
    read_pages(daemon, share, "volume.h5", range(0, 24 * MIB, MIB))
    assert settled_traffic(share)["volume.h5"] <= 64 * 64 * KIB
    assert inspect(daemon.path / "volume.h5")["pattern"] == "strided"
    share.reset()
    read_pages(daemon, share, "volume.h5", range(24 * MIB, 32 * MIB, MIB))
    assert daemon.status()["hit_bytes"] >= 8 * 4 * KIB
    assert share.counters().bytes_read < 8 * 64 * KIB


@unless_stalled()
def test_random_reads_fetch_a_file_that_fits(share, mount):
    make_file(share.disk / "train.bin", 32 * MIB)
    daemon = mount(share.path)
    read_pages(daemon, share, "train.bin", pick(range(0, 32 * MIB, 4 * KIB), 80))
    wait_until_cached(daemon.path / "train.bin")
    assert inspect(daemon.path / "train.bin")["pattern"] == "random"
    assert share.counters().bytes_read <= 33 * MIB


@pytest.mark.parametrize("name", ["train.npy", "model.safetensors"])
def test_mapped_records_are_right_and_a_file_of_them_is_fetched_once(share, mount, name):
    size, record = 64 * MIB, 300 * KIB
    make_file(share.disk / name, size)
    expected = (share.disk / name).read_bytes()
    daemon = mount(share.path)
    with (daemon.path / name).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        for start in pick(range(0, size, record), 120):
            assert mapped[start : start + record] == expected[start : start + record]
    assert settled_traffic(share)[name] <= size


def test_random_reads_in_a_larger_file_fetch_only_what_is_asked(share, mount):
    make_file(share.disk / "train.bin", 96 * MIB)
    daemon = mount(share.path, "--cache-size", "32M")
    read_pages(daemon, share, "train.bin", pick(range(0, 96 * MIB, 4 * KIB), 200))
    assert inspect(daemon.path / "train.bin")["pattern"] == "random"
    assert settled_traffic(share)["train.bin"] <= 2 * MIB


@pytest.mark.parametrize("in_hub", [False, True], ids=["plain", "hub"])
@unless_stalled()
def test_a_model_brings_its_other_shards(share, mount, in_hub):
    home = "models--org--llm/snapshots/main"
    names = [f"{home}/model-{shard:05}-of-00003.safetensors" for shard in (1, 2, 3)]
    make_file(share.disk / home / "other.safetensors", 4 * MIB)
    for shard, name in enumerate(names):
        if in_hub:
            (share.disk / name).symlink_to(f"../../blobs/{shard:064x}")
        make_file((share.disk / name).resolve(), 4 * MIB)
    daemon = mount(share.path)
    read_pages(daemon, share, names[1], [2 * MIB])
    for name in names:
        wait_until_cached(daemon.path / name)
    facts = inspect(daemon.path / names[1])
    assert (facts["class"], facts["pattern"]) == ("model", "model")
    assert sum(settled_traffic(share).values()) == 12 * MIB


@pytest.mark.parametrize("name", ["__{}_0.distcp", "rank-0000{}-of-00003.distcp"])
def test_another_ranks_shards_are_left_alone(share, mount, name):
    for rank in 1, 2, 3:
        make_file(share.disk / name.format(rank), 4 * MIB)
    daemon = mount(share.path)
    read_pages(daemon, share, name.format(1), [2 * MIB])
    wait_until_cached(daemon.path / name.format(1))
    assert set(settled_traffic(share)) == {name.format(1)}


@unless_stalled()
def test_batches_are_measured_and_fetched_ahead(share, mount):
    names = make_samples(share.disk, 1024, 8 * KIB, classes=1)
    daemon = mount(share.path, "--disable", "push")
    os.listdir(daemon.path / "train/class0000")
    for start in range(0, 512, 32):
        read_files(daemon, share, names[start : start + 16])
    dataset = only_dataset(daemon)
    assert (dataset["pattern"], dataset["batch_size"]) == ("batch", 16)
    assert names[496] in settled_traffic(share)
    assert names[-1] not in share.paths_read()


@both_modes
@unless_stalled()
def test_a_shuffle_from_a_manifest_fills_train_and_not_val(share, mount, mode):
    names = make_samples(share.disk, 600, 8 * KIB)
    make_samples(share.disk, 100, 8 * KIB, split="val")
    daemon = mount(share.path, *mode)
    read_files(daemon, share, pick(names, 100))
    wait_for(lambda: len(share.paths_read()) >= len(names), "the fill")
    assert settled_traffic(share) == {name: (share.disk / name).stat().st_size for name in names}
    dataset = only_dataset(daemon)
    assert (dataset["path"], dataset["pattern"]) == (str(daemon.path / "train"), "shuffle")


@unless_stalled()
def test_samples_that_are_directories_fill_with_their_sidecars(share, mount):
    share.set(latency_ms=0)
    read = "a.png", "b.png", "c.png", "d.png", "meta.json"
    cases = [f"train/case_{index:03}" for index in range(300)]
    for case in [*cases, "val/case_000"]:
        for name in *read, "notes.yaml":
            make_file(share.disk / case / name, 100)
    daemon = mount(share.path)
    read_files(daemon, share, [f"{case}/{name}" for case in pick(cases, 260) for name in read])
    expected = {f"{case}/{name}" for case in cases for name in read}
    wait_for(lambda: len(share.paths_read()) >= len(expected), "the fill")
    assert set(settled_traffic(share)) == expected


@unless_stalled()
def test_epochs_are_counted(share, mount):
    names = make_samples(share.disk, 200, 8 * KIB)
    daemon = mount(share.path)
    for epoch in range(3):
        read_files(daemon, share, random.Random(epoch).sample(names, len(names)))
    dataset = only_dataset(daemon)
    assert (dataset["pattern"], dataset["epochs"], dataset["cached_fraction"]) == ("epoch", 3, 1)


@pytest.mark.parametrize("command", [["find"], ["du", "-a"], ["ls", "-lR"]], ids=lambda words: words[0])
def test_walking_fetches_no_data(share, mount, command):
    make_samples(share.disk, 200, 8 * KIB)
    daemon = mount(share.path)
    assert subprocess.check_output([*command, daemon.path]).count(b".jpg") == 200
    assert settled_traffic(share) == {}


def test_probing_heads_fetches_no_other_data(share, mount):
    names = make_samples(share.disk, 60, MIB, classes=2)
    make_file(share.disk / "model.safetensors", 8 * MIB)
    probed = [*pick(names, 40), "model.safetensors"]
    daemon = mount(share.path)
    subprocess.run(["head", "-c", "100", *probed], cwd=daemon.path, capture_output=True, check=True)
    traffic = settled_traffic(share)
    assert set(traffic) == set(probed)
    assert max(traffic.values()) <= 256 * KIB


def make_sparse(share, names, size):
    for name in names:
        (share.disk / name).parent.mkdir(exist_ok=True)
        with open(share.disk / name, "wb") as file:
            file.truncate(size)
    return names


@unless_stalled()
def test_first_frames_fetch_the_first_frames_of_the_other_videos(share, mount):
    names = make_sparse(share, [f"videos/{index:03}.mp4" for index in range(50)], 16 * MIB)
    daemon = mount(share.path)
    order = pick(names, 25)
    for name in order:
        read_range(daemon, share, name, 0, MIB)
    wait_for(lambda: len(share.paths_read()) == len(names), "the fill")
    traffic = settled_traffic(share)
    assert all(MIB <= traffic[name] <= 1.5 * MIB for name in names if name not in order[:3])


@unless_stalled()
def test_headers_in_order_are_fetched_ahead_and_no_more(share, mount):
    names = make_sparse(share, [f"arrays/{index:03}.npy" for index in range(200)], MIB)
    daemon = mount(share.path)
    subprocess.run(["head", "-c", "100", *names[:100]], cwd=daemon.path, capture_output=True, check=True)
    traffic = settled_traffic(share)
    assert {traffic[name] for name in names[5:110]} == {16 * KIB}


@unless_stalled()
def test_one_ranks_shards_leave_the_others_alone(share, mount):
    names = make_sparse(share, [f"shards/{index:03}.tar" for index in range(64)], 8 * MIB)
    share.set(latency_ms=0, bandwidth=0)
    daemon = mount(share.path)
    os.listdir(daemon.path / "shards")
    read_files(daemon, share, names[1:49:4])
    traffic = settled_traffic(share)
    assert names[49] in traffic
    assert set(traffic) <= set(names[1::4])


@pytest.mark.parametrize("name", ["libfoo.so.2", "python"])
def test_a_mapped_library_is_not_fetched_whole(share, mount, name):
    with open(share.disk / name, "wb") as file:
        file.write(b"\x7fELF")
        file.truncate(32 * MIB)
    daemon = mount(share.path)
    read_pages(daemon, share, name, [0, *pick(range(0, 32 * MIB, 4 * KIB), 80)])
    assert settled_traffic(share)[name] <= 81 * 64 * KIB


@pytest.mark.parametrize("command", ["warm", "plan"])
@unless_stalled()
def test_a_list_bounds_the_fill_until_the_job_reads_beyond_it(share, mount, tmp_path, command):
    names = make_samples(share.disk, 400, 8 * KIB)
    subset = pick(names, 60)
    (tmp_path / "list").write_text("\n".join(subset))
    daemon = mount(share.path, "--disable", "push")
    run_stoker(command, daemon.path, *["--from"][: command == "warm"], tmp_path / "list", check=True)
    for epoch in range(2):
        read_files(daemon, share, random.Random(epoch).sample(subset, len(subset)))
        drop_pages(*(daemon.path / name for name in subset))
    assert set(settled_traffic(share)) == set(subset)
    read_files(daemon, share, pick(sorted(set(names) - set(subset)), 100))
    wait_for(lambda: len(share.paths_read()) == len(names), "the fill")


@pytest.mark.parametrize("resolved_first", [False, True], ids=["on the way", "when indexed"])
@unless_stalled()
def test_a_farm_of_links_fills_its_own_targets(share, mount, resolved_first):
    targets = pick(make_samples(share.disk, 600, 8 * KIB), 200)
    (share.disk / "split").mkdir()
    links = [f"split/{index}.jpg" for index in range(len(targets))]
    for link, target in zip(links, targets, strict=True):
        (share.disk / link).symlink_to(f"../{target}")
    daemon = mount(share.path, "--read-only")
    if resolved_first:
        assert all((daemon.path / link).is_file() for link in links)
    read_files(daemon, share, pick(links, 100))
    wait_for(lambda: len(share.paths_read()) >= len(targets), "the fill")
    assert set(settled_traffic(share)) == set(targets)


@unless_stalled()
def test_a_jobs_patterns_end_with_it(share, mount):
    names = make_samples(share.disk, 100, 8 * KIB)
    daemon = mount(share.path, "--idle-timeout", "1s")
    script = 'cat "$@" >/dev/null; echo; read -r line'
    with subprocess.Popen(
        ["sh", "-c", script, "sh", *pick(names, 50)],
        cwd=daemon.path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as job:
        job.stdout.readline()
        assert only_dataset(daemon)["pattern"] == "shuffle"
    wait_for(lambda: daemon.status()["jobs"] == 0, "the job to end")
    assert daemon.status()["datasets"] == []


@unless_stalled()
def test_the_fill_stops_when_its_reader_is_gone(share, mount):
    names = make_samples(share.disk, 1500, 32 * KIB, classes=3)
    daemon = mount(share.path, "--bandwidth", "4M")
    subprocess.run(["cat", *pick(names, 60)], cwd=daemon.path, capture_output=True, check=True)
    assert 100 < len(settled_traffic(share, 1)) < len(names)


@unless_stalled()
def test_unused_prefetch_makes_the_prefetcher_back_off(share, mount):
    names = [make_file(share.disk / f"file{index}", 7 * MIB).name for index in range(36)]
    daemon = mount(
        share.path, "--cache-size", "32M", "--memory", "16M", "--disable", "push,batch,shuffle,epoch"
    )
    for index, name in enumerate(names):
        read_range(daemon, share, name, 0, 7 * MIB if index < 9 else MIB)
    status = daemon.status()
    assert status["prefetch_unused_bytes"] > 0
    assert status["prefetch_backoff"] > 0


@pytest.mark.parametrize(
    ("make", "flags", "shrinks"),
    [(make_text, [], True), (make_file, [], False), (make_text, ["--disable", "compression"], False)],
    ids=["text", "noise", "disabled"],
)
def test_compression(share, mount, make, flags, shrinks):
    size = make(share.disk / "train.jsonl", 4 * MIB).stat().st_size
    daemon = mount(share.path, *flags)
    read_files(daemon, share, ["train.jsonl"])
    wait_until_cached(daemon.path / "train.jsonl")
    room = daemon.status()["cache_bytes"]
    assert room <= size / 2.5 if shrinks else size <= room <= size * 1.01
    share.reset()
    drop_pages(daemon.path / "train.jsonl")
    read_files(daemon, share, ["train.jsonl"])
    assert share.counters().bytes_read == 0


def test_first_bytes_that_lie_cost_no_correctness(share, mount):
    heads = [b"GGUF", b"PAR1", b"\x93NUMPY", b"\x28\xb5\x2f\xfd", b'\xff\xff\xff\xff\0\0\0\0{"', b"PK\3\4"]
    body = make_text(share.disk / "body", 2 * MIB).read_bytes()
    contents = dict(zip("abcdefghijkl", heads + [head + body for head in heads], strict=True))
    for name, content in contents.items():
        (share.disk / name).write_bytes(content)
    daemon = mount(share.path)
    for _ in range(2):
        read_files(daemon, share, contents)
        drop_pages(*(daemon.path / name for name in contents))
    assert inspect(daemon.path / "g")["class"] == "model"


@pytest.mark.frameworks
def test_webdataset_is_sequential(share, mount):
    import webdataset

    sample = make_file(share.disk / "sample", 100 * KIB)
    with tarfile.open(share.disk / "train-0.tar", "w") as shard:
        for index in range(100):
            shard.add(sample, f"{index}.bin")
    daemon = mount(share.path)
    samples = webdataset.WebDataset(str(daemon.path / "train-0.tar"), shardshuffle=False)
    assert [each["bin"] for each in samples] == [sample.read_bytes()] * 100
    assert only_dataset(daemon)["pattern"] == "sequential"


@pytest.mark.frameworks
def test_lmdb_is_random(share, mount):
    import lmdb

    values = {b"%06d" % index: random.Random(index).randbytes(3000) for index in range(6000)}
    with lmdb.open(str(share.disk / "db"), map_size=64 * MIB) as db, db.begin(write=True) as writer:
        writer.cursor().putmulti(values.items())
    daemon = mount(share.path)
    with (
        lmdb.open(str(daemon.path / "db"), readonly=True, lock=False, readahead=False) as db,
        db.begin() as reader,
    ):
        for key in pick(list(values), 300):
            assert reader.get(key) == values[key]
    assert only_dataset(daemon)["pattern"] == "random"
    wait_until_cached(daemon.path / "db/data.mdb")


@pytest.mark.frameworks
def test_hdf5_rows_are_random(share, mount):
    import h5py
    import numpy

    rows = numpy.random.default_rng(1).random((4000, 1024))
    with h5py.File(share.disk / "train.h5", "w") as file:
        file.create_dataset("rows", data=rows, chunks=(1, 1024))
    daemon = mount(share.path)
    with h5py.File(daemon.path / "train.h5") as file:
        for index in pick(range(len(rows)), 300):
            assert (file["rows"][index] == rows[index]).all()
    assert only_dataset(daemon)["pattern"] == "random"
    wait_until_cached(daemon.path / "train.h5")


@pytest.mark.frameworks
@pytest.mark.parametrize("pre_buffer", [True, False], ids=["advised", "unadvised"])
def test_one_parquet_column_is_strided(share, mount, pre_buffer):
    import numpy
    import pyarrow.parquet

    table = pyarrow.table({f"c{index}": numpy.random.default_rng(index).random(MIB) for index in range(10)})
    pyarrow.parquet.write_table(
        table, share.disk / "t.parquet", row_group_size=MIB // 8, use_dictionary=False
    )

    def traffic_through(root):
        share.reset()
        with pyarrow.parquet.ParquetFile(root / "t.parquet", pre_buffer=pre_buffer) as file:
            assert file.read(["c3"], use_threads=False)["c3"] == table["c3"]
        return settled_traffic(share)["t.parquet"]

    daemon = mount(share.path)
    traffic = traffic_through(daemon.path)
    assert only_dataset(daemon)["pattern"] == "strided"
    # Without the reader's advice, the kernel itself reads far past each column, on any filesystem.
    drop_pages(share.path / "t.parquet")
    with unless_stalled():
        assert traffic <= (1.5 * table["c3"].nbytes if pre_buffer else 1.15 * traffic_through(share.path))


@pytest.mark.frameworks
def test_interleaved_tfrecords_are_sequential(share, mount):
    share.set(cache_seconds=0)
    daemon = mount(share.path)
    assert int(subprocess.check_output([sys.executable, "-c", TFRECORDS, share.disk, daemon.path])) == 360
    with unless_stalled():
        assert daemon.status()["patterns"]["sequential"] == 4
        assert share.counters().bytes_read <= 1.05 * 360 * 100_000


@pytest.mark.parametrize("suffix", [".arrow", ".npy"], ids=["one set", "a set each"])
@unless_stalled()
def test_random_reads_over_many_files_fetch_no_more_than_the_cache_holds(share, mount, suffix):
    names = [f"train/data-{index:05}{suffix}" for index in range(16)]
    for name in names:
        make_file(share.disk / name, 12 * MIB)
    share.set(latency_ms=0, bandwidth=0)
    daemon = mount(share.path, "--cache-size", "32M", "--memory", "8M")
    for turn in range(6):
        for name in names:
            offsets = random.Random(f"{name}{turn}").sample(range(0, 12 * MIB, 4 * KIB), 20)
            read_pages(daemon, share, name, offsets)
            drop_pages(daemon.path / name)
    assert sum(settled_traffic(share).values()) <= 96 * MIB
