"""The bytes of a mounted bucket: their versions, and what they cost."""

import errno
import hashlib
import math
import os
import random
import re

import pytest
from bucketing import on_both_servers

from helpers import await_cached, errno_of, wait_until_reads
from rig import KIB, MIB, wait_for
from rig.proxy import Reply, error


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def size_of(request):
    first, last = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["range"]).groups()
    return int(last) + 1 - int(first)


@on_both_servers
def test_a_small_file_is_one_request(bucket, stoker):
    files = bucket.put({f"{size}.dat": noise(size) for size in (1, 4096, 70 * KIB, 600 * KIB, MIB)})
    daemon = bucket.mount()
    assert {name: (daemon.path / name).read_bytes() for name in files} == files
    gets = [request for request in bucket.proxy.requests if request.kind == "get"]
    etags = [f'"{hashlib.md5(content).hexdigest()}"' for content in files.values()]
    assert sorted(request.headers["if-match"] for request in gets) == sorted(etags)

    # One listing was the supervisor's, before it mounted.
    def counted():
        return {"get": len(files), "head": 0, "list": bucket.proxy.count("list") - 1}

    wait_for(lambda: daemon.status()["bucket_requests"] == counted(), "every request to be counted")
    assert "5 GET" in stoker("status", daemon.path, check=True).stdout
    metrics = stoker("status", daemon.path, "--prometheus", check=True).stdout
    assert f'stoker_bucket_requests_total{{mountpoint="{daemon.path}",kind="get"}} 5\n' in metrics


@pytest.mark.concurrent
@pytest.mark.parametrize("how", ["stream", "model", "warm"])
def test_a_large_file_comes_in_large_ranges(bucket, stoker, how):
    name = "model.safetensors" if how == "model" else "records.tar"
    content = bucket.put({name: noise(48 * MIB + 5)})[name]
    path = bucket.mount("--memory", "256M").path / name
    with bucket.requests() as made:
        if how == "warm":
            stoker("warm", f"{bucket.url}/{name}", check=True)
        elif how == "model":
            with path.open("rb", 0) as file:
                assert os.pread(file.fileno(), 100, 21 * MIB) == content[21 * MIB :][:100]
            await_cached(path)
        assert path.read_bytes() == content
    sizes = [size_of(request) for request in made["get"]]
    assert sum(sizes) == len(content)
    assert max(sizes) == 4 * MIB and len(sizes) < 32
    assert all("if-match" in request.headers for request in made["get"]) and not made["head"]


@pytest.mark.parametrize(
    "etags",
    [None, ["0" * 31 + "1", "0" * 31 + "2"], ["a" * 32 + "-9", "a" * 32 + "-10"], ["0x8D1", "0x8D2"]],
    ids=["own", "last-digit", "parts", "opaque"],
)
def test_a_replaced_object_is_never_mixed_with_its_old_self(bucket, scratch, etags):
    """Nothing but the ETag tells the two apart. Both begin alike, as a file that was only touched would."""
    old, new = (b"text\n" * MIB + noise(MIB, seed) for seed in (1, 2))
    true = [hashlib.md5(content).hexdigest() for content in (old, new)]
    shown = dict(zip(true, etags or true, strict=True))

    def disguise(request, forward):
        if request.kind == "list":
            reply = forward(request)
            reply.body = re.sub(rb"(?<=<LastModified>)[^<]*", b"2020-01-01T00:00:00.000Z", reply.body)
            for etag, other in shown.items():
                reply.body = reply.body.replace(etag.encode(), other.encode())
            return reply
        key = f"/data/{bucket.prefix}file"
        headers, body = bucket.server.request("GET", key)
        etag = f'"{shown[headers["ETag"].strip(chr(34))]}"'
        facts = {"etag": etag, "last-modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        if request.kind == "head":
            return Reply(200, body, facts)
        if request.headers["if-match"] != etag:
            return error(412, "PreconditionFailed")(request, forward)
        first = int(request.headers["range"][6:].partition("-")[0])
        part = body[first : first + size_of(request)]
        return Reply(
            206, part, facts | {"content-range": f"bytes {first}-{first + len(part) - 1}/{len(body)}"}
        )

    if etags:
        bucket.proxy.inject(disguise, math.inf)
    bucket.put({"file": old})
    daemon = bucket.mount("--no-prefetch", cache=scratch / "cache")
    with (daemon.path / "file").open("rb", 0) as file:
        assert file.read(100) == old[:100]
        bucket.put({"file": new})
        with bucket.requests() as made:
            assert errno_of(lambda: os.pread(file.fileno(), 100, 5 * MIB)) == errno.ESTALE
        assert len(made["get"]) <= 2
        wait_until_reads(daemon.path / "file", new)
        assert errno_of(lambda: os.pread(file.fileno(), 100, 5 * MIB)) == errno.ESTALE
    daemon.stop()

    bucket.put({"file": old})
    assert (bucket.mount(cache=scratch / "cache").path / "file").read_bytes() == old


@pytest.mark.concurrent
def test_a_set_that_changes_and_does_not_fit(bucket):
    files = bucket.put({f"{index % 8}/{index}.jpg": noise(8000, index) for index in range(560)})
    root = bucket.mount("--cache-size", "512K", "--no-prefetch").path
    assert sum(len(names) for _, _, names in os.walk(root)) == len(files)
    with bucket.requests() as made:
        for name in random.Random(0).sample(list(files)[8:], 200):
            assert (root / name).read_bytes() == files[name]
    assert (len(made["get"]), len(made["head"])) == (200, 0)

    # Their listings still hold, so the first to hear of these changes is the open.
    replaced = bucket.put({"0/0.jpg": b"shorter", "1/1.jpg": noise(9000)})
    bucket.delete("2/2.jpg")
    assert {name: (root / name).read_bytes() for name in replaced} == replaced
    assert errno_of((root / "2/2.jpg").open) == errno.ENOENT


def test_with_no_ttl_each_open_is_checked(bucket):
    bucket.put({"file": b"0"})
    path = bucket.mount("--ttl", "0").path / "file"
    for content in b"1", b"2", b"three":
        bucket.put({"file": content})
        assert path.read_bytes() == content
    bucket.delete("file")
    assert errno_of(path.read_bytes) == errno.ENOENT
