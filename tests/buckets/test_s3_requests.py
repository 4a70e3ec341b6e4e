"""The S3 client against real servers: signatures, ranges, listings, and the line for each cause of failure."""

import contextlib
import errno
import random

import pytest
from driving import Client, md5

from rig import scratch_directory
from rig.bucket import S3Server, own_network

DATA = random.Random(1).randbytes(300_000)
ODD_NAMES = [
    "a b",
    "a+b",
    "100%",
    "%41",
    "q?x=1&y",
    "#",
    "é世界😀",
    "<&>\"'",
    "*~!$(),;:@=",
    "[{\\^`|}]",
    "\t\n\r\x01\x7f",
    "...",
]


@pytest.fixture(scope="module")
def servers():
    """Starts each kind once."""
    with own_network(), scratch_directory() as top, contextlib.ExitStack() as stack:
        started = {}

        def get(kind, tls=False):
            if (kind, tls) not in started:
                started[kind, tls] = stack.enter_context(
                    S3Server(top / f"{kind}-{tls}", kind, tls=tls, region="eu-west-3")
                )
                started[kind, tls].put("big", DATA)
            return started[kind, tls]

        yield get


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(Client(*args, **options)))


@pytest.mark.parametrize("signer", [{}, {"STOKER_TEST_OLD_LIBCURL": "1"}], ids=["libcurl", "own"])
@pytest.mark.parametrize(
    ("kind", "tls"), [("minio", False), ("minio", True), ("garage", False), ("garage", True)]
)
def test_any_key_is_listed_and_read(servers, connect, kind, tls, signer):
    server = servers(kind, tls)
    keys = {f"odd/{name}/{name}": server.put(f"odd/{name}/{name}", name.encode()) for name in ODD_NAMES}
    client = connect(server.env | signer)

    pages = [client.list("odd/", max_keys=5)]
    while pages[-1].token:
        pages.append(client.list("odd/", max_keys=5, token=pages[-1].token))
    listed = {key: item for page in pages for key, item in zip(page.keys, page.items, strict=True)}
    assert ({key: item["etag"] for key, item in listed.items()}, len(pages)) == (keys, 3)
    assert sorted(client.list("odd/", delimiter="/").prefixes) == sorted(f"odd/{name}/" for name in ODD_NAMES)

    for name, (key, etag) in zip(ODD_NAMES, keys.items(), strict=True):
        assert client.list(f"odd/{name}/").keys == [key]
        got, head = client.get(key, etag=etag), client.head(key)
        assert (got.error, got.md5) == (None, md5(name.encode()))
        assert (head.size, head.etag, head.mtime) == (len(name.encode()), etag, listed[key]["mtime"])
    assert (head.lists, head.gets, head.heads, head.retries) == (4 + len(keys), len(keys), len(keys), 0)


@pytest.mark.parametrize("kind", ["minio", "garage"])
def test_ranges_and_versions(servers, connect, kind):
    server = servers(kind)
    client = connect(server.env)
    etag = server.put("changing", DATA)
    for offset, size in (0, 1), (7, 100_000), (299_999, 5), (0, 300_000), (0, 300_001), (300_000, 1):
        got = client.get("changing", size, offset=offset, etag=etag)
        assert (got.result, got.md5) == (len(DATA[offset:][:size]), md5(DATA[offset:][:size]))
    assert client.get("empty", etag=server.put("empty", b"")).result == 0

    newer = server.put("changing", DATA[::-1])
    assert client.get("changing", etag=etag).result == -errno.ESTALE
    got = client.get("changing", 10)
    assert (got.etag, got.size, got.md5) == (newer, len(DATA), md5(DATA[::-1][:10]))
    server.delete("changing")
    assert client.get("changing", etag=newer).result == -errno.ESTALE
    assert client.get("changing").result == client.head("changing").result == -errno.ENOENT
    assert client.get("x/../big").result == -errno.ENOENT
