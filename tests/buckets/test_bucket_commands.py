"""The commands, and all else that reads, on a bucket."""

import errno
import json
import math
import os
import signal
import subprocess

import numpy as np
import pytest

import stoker as package
from helpers import as_user, await_cached, errno_of, running
from rig import MIB, is_mounted, make_file, wait_for
from rig.mpi import joined, stoker_mpi
from rig.proxy import error
from stalls import unless_stalled


def test_nothing_can_be_written(bucket):
    bucket.put({"d/file": b"bytes"})
    root = bucket.mount().path
    file = root / "d/file"
    changes = [(root / "new").touch, (root / "new").mkdir, file.unlink, lambda: file.open("r+b")]
    changes += [lambda: file.rename(root / "other"), lambda: file.chmod(0o600), lambda: os.truncate(file, 0)]
    assert {errno_of(change) for change in changes} == {errno.EROFS}
    facts = file.stat()
    assert (facts.st_size, facts.st_blocks, facts.st_mode, facts.st_atime) == (5, 1, 0o100644, facts.st_mtime)
    assert os.statvfs(root).f_flag & os.ST_RDONLY
    assert {request.method for request in bucket.proxy.requests} == {"GET"}


def test_bad_input_gets_one_line_and_no_mount(bucket, stoker, scratch):
    bucket.put({"file": b""})
    for words, status, cause in [
        ([bucket.url, "--writes", "through"], 2, "--writes: a bucket is mounted read-only"),
        (
            [bucket.url, "--writes", "back", "--cache-dir", scratch],
            2,
            "--writes: a bucket is mounted read-only",
        ),
        ([bucket.url, "--endpoint-url", "127.0.0.1:1"], 2, "is not a URL that starts with"),
        ([scratch, "--profile", "x"], 2, "--profile: needs a source of the form s3://"),
        (["s3://"], 1, "is not of the form s3://BUCKET"),
        ([f"{bucket.url}/fil"], 1, "no key in the bucket starts with"),
        (["s3://absent"], 1, "absent"),
        ([bucket.url, "--profile", "nobody"], 1, "nobody"),
    ]:
        result = stoker("mount", words[0], scratch / "mount", *words[1:])
        assert (result.returncode, result.stderr.count("\n")) == (status, 1) and cause in result.stderr
        assert not (scratch / "mount").exists()
    result = stoker("run", "--in-place", bucket.url, "--", "true")
    assert result.returncode == 2 and "--in-place" in result.stderr


def test_run_shares_a_mount_only_under_the_same_credentials(bucket, stoker, scratch):
    bucket.put({"file": b"hello"})
    cat = ["--", "sh", "-c", 'cat "$STOKER_MOUNT/file"']
    with package.mount(bucket.url, cache_dir=scratch / "cache") as root:
        assert (root / "file").read_bytes() == b"hello"
        run = ["run", f"{bucket.url}//", "--cache-dir", scratch / "cache"]
        assert stoker(*run, "--", "sh", "-c", 'printf %s "$STOKER_MOUNT"', check=True).stdout == str(root)
        refused = stoker(*run, *cat, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
        assert (refused.returncode, refused.stdout) == (1, "")
    assert not is_mounted(root)

    with bucket.requests() as made:
        assert stoker(*run, *cat, check=True).stdout == "hello"
    assert not made["get"]
    (listed,) = json.loads(stoker("cache", scratch / "cache", "--json", check=True).stdout)["directories"]
    assert [source["source"] for source in listed["sources"]] == [bucket.url]
    stoker("cache", scratch / "cache", "--clear", f"{bucket.url}/", check=True)
    with bucket.requests() as made:
        assert stoker(*run, *cat, check=True).stdout == "hello"
    assert len(made["get"]) == 1


@pytest.mark.concurrent
def test_a_config_file_a_crash_and_a_reload(bucket, stoker, scratch):
    content = bucket.put({"file.dat": make_file(scratch / "file", 6 * MIB).read_bytes()})["file.dat"]
    root, env = scratch / "mount", bucket.proxy.env
    keys = "".join(
        f"{name.lower()} = {env[name]}\n" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    )
    (scratch / "keys").write_text(f"[lab]\n{keys}")
    settings = (
        f'source = "{bucket.url}"\nmountpoint = {root}\nendpoint-url = {bucket.proxy.url}\nprofile = lab\n'
    )
    (scratch / "conf").write_text(f"{settings}no-prefetch\nallow-other\n")
    elsewhere = {"AWS_SHARED_CREDENTIALS_FILE": "keys", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    elsewhere |= {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}

    def pid():
        return json.loads(stoker("status", root, "--json", check=True).stdout)["pid"]

    stoker("mount", "--config", "conf", cwd=scratch, env=elsewhere, check=True)
    try:
        with (root / "file.dat").open("rb", 0) as file:
            assert os.pread(file.fileno(), 100, 0) == content[:100]
            os.kill(first := pid(), signal.SIGKILL)
            assert os.pread(file.fileno(), 100, 2 * MIB) == content[2 * MIB :][:100]
            stoker("reload", "--config", scratch / "conf", check=True)
            assert os.pread(file.fileno(), 100, 4 * MIB) == content[4 * MIB :][:100]
        assert pid() != first
        assert subprocess.check_output([*as_user(1234), "cat", root / "file.dat"]) == content
        (scratch / "conf").write_text(settings.replace("= lab", "= other") + "allow-other\n")
        assert "profile: cannot change" in stoker("reload", root).stderr
    finally:
        stoker("unmount", root, check=True)


def test_a_reader_waits_out_an_outage(bucket):
    bucket.put({"a": b"a", "b": b"b"})
    daemon, impatient = bucket.mount(), bucket.mount("--source-timeout", "500ms")
    bucket.proxy.inject(error(500, "InternalError"), math.inf)
    assert errno_of((impatient.path / "a").read_bytes) == errno.EIO
    with running(subprocess.Popen(["cat", daemon.path / "b"], stdout=subprocess.PIPE)) as reader:
        wait_for(lambda: daemon.status()["bucket_retries"], "a retry")
        bucket.proxy.heal()
        assert reader.stdout.read() == b"b"


def test_a_plan_is_fetched_ahead(bucket, stoker):
    files = bucket.put({f"set/{index}.jpg": b"%d" % index for index in range(20)})
    root = bucket.mount().path
    planned = list(files)[::2]
    stoker("plan", root, input="\n".join(f"{root}/{name}" for name in planned), check=True)
    for name in planned:
        await_cached(root / name)
    assert [(root / name).read_bytes() for name in planned] == [files[name] for name in planned]


@unless_stalled()
def test_history_loads_what_an_earlier_process_went_on_to_read(bucket, stoker):
    names = list(bucket.put({f"{letter}.yaml": b"text" for letter in "hcafbged"}))
    daemon = bucket.mount()
    subprocess.run(["cat", *names], cwd=daemon.path, capture_output=True, check=True)
    daemon.stop()
    root = bucket.mount(cache=daemon.cache).path
    stoker("evict", root, check=True)
    with running(
        subprocess.Popen(["cat", *names[:6], "-"], cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    ):
        await_cached(root / names[-1])


def test_a_store_has_its_views(bucket, scratch):
    table = np.random.default_rng(0).random((3000, 256), np.float32)
    package.Store(scratch / "disk/store").persist({"table": table})
    bucket.upload(scratch / "disk")
    daemon = bucket.mount(cache=scratch / "cache")
    assert "model.safetensors" in os.listdir(daemon.path / "store")
    assert (daemon.path / "store/model.safetensors").read_bytes().endswith(table.tobytes())
    daemon.stop()

    bucket.proxy.inject(error(403, "AccessDenied"), math.inf, lambda request: request.kind != "list")
    view = bucket.mount(cache=scratch / "cache").path / "store/model.safetensors"
    assert errno_of(view.read_bytes) == errno.EACCES


@pytest.mark.concurrent
@pytest.mark.usefixtures("patient_peers")
def test_nodes_warm_together(bucket, scratch, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none")
    files = {f"data/{index}.jpg": b"%d" % index * 1000 for index in range(10)}
    bucket.put(files := files | {"data/big.tar": make_file(scratch / "big", 9 * MIB).read_bytes()})
    nodes = [bucket.mount() for _ in range(2)]
    result = stoker_mpi("warm", [node.path / "data" for node in nodes]).finish()
    assert result.returncode == 0, result.stderr
    for node in nodes:
        assert {name: (node.path / name).read_bytes() for name in files} == files
    assert sum(node.status()["source_read_bytes"] for node in nodes) == sum(map(len, files.values()))

    # What a joined node has cached is no more to be had without the right to it.
    bucket.proxy.inject(error(403, "AccessDenied"), math.inf, lambda request: request.kind != "list")
    with joined([nodes[0], newcomer := bucket.mount()]):
        assert {errno_of((newcomer.path / name).read_bytes) for name in files} == {errno.EACCES}
