"""The S3 client against a mock that fails as servers and networks do."""

import dataclasses
import email.utils
import errno
import math
import random
import re
import threading
import time

import pytest
from driving import clients, md5

from rig.bucket import own_network
from rig.proxy import FaultProxy, Reply, cut, error
from stalls import unless_stalled

DATA = random.Random(2).randbytes(400_000)
KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "the-secret", "AWS_SESSION_TOKEN": "the-token"}
ITEM = "<Contents><Key>{}</Key><Size>1</Size></Contents>"


def page(inside):
    return Reply(200, f"<ListBucketResult>{inside}</ListBucketResult>".encode())


class Bucket(FaultProxy):
    """Has one object, under every key."""

    data, etag = DATA, '"one"'

    def forward(self, request):
        if request.kind == "list":
            return page(ITEM.format("file"))
        if request.headers.get("if-match", self.etag) != self.etag:
            return Reply(412)
        if "range" not in request.headers:
            return Reply(200, self.data, {"etag": self.etag})
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        last = min(last, len(self.data) - 1)
        headers = {"etag": self.etag, "content-range": f"bytes {first}-{last}/{len(self.data)}"}
        return Reply(206, self.data[first : last + 1], headers)


@pytest.fixture
def bucket():
    with own_network(), Bucket() as mock:
        yield mock


@pytest.fixture
def client(request, bucket):
    with clients() as connect:
        yield connect(bucket.env | KEYS | {"STOKER_TEST_S3_PATIENCE": getattr(request, "param", "1m")})


impatient = pytest.mark.parametrize("client", ["300ms"], indirect=True)


def with_headers(**changes):
    """Changes the request's headers on its way; None removes one."""

    def fault(request, forward):
        headers = request.headers | {name.replace("_", "-"): value for name, value in changes.items()}
        return forward(
            dataclasses.replace(request, headers={name: value for name, value in headers.items() if value})
        )

    return fault


@impatient
def test_faults_that_pass_are_retried(bucket, client):
    faults = [
        error(500, "InternalError"),
        error(502, ""),
        error(503, "SlowDown"),
        error(429, ""),
        error(400, "RequestTimeout"),
    ]
    faults += [cut(sent, ending) for sent in (-1, 20) for ending in ("close", "reset", "stall")]
    for fault in faults:
        bucket.inject(fault, 2)
        assert client.get("file", etag="one").md5 == md5(DATA)
        bucket.inject(fault)
        assert client.list().keys == ["file"]
    bucket.inject(error(500, "InternalError"))
    head = client.head("file")
    assert (head.size, head.heads) == (len(DATA), bucket.count("head"))
    with unless_stalled():
        assert head.slow_downs == 6


def test_a_body_cut_short_goes_on_from_there_in_the_same_version(bucket, client):
    bucket.inject(cut(100_000), 2)
    assert client.get("file", len(DATA) - 5, offset=5).md5 == md5(DATA[5:])
    asked = [(request.headers["range"], request.headers.get("if-match")) for request in bucket.requests]
    assert asked == [
        ("bytes=5-399999", None),
        ("bytes=100005-399999", '"one"'),
        ("bytes=200005-399999", '"one"'),
    ]

    def cut_and_replace(request, forward):
        reply = cut(100_000)(request, forward)
        bucket.data, bucket.etag = bucket.data[::-1], f'"{len(bucket.requests)}"'
        return reply

    bucket.inject(cut_and_replace)
    assert client.get("file", etag="one").result == -errno.ESTALE
    bucket.inject(cut_and_replace)
    got = client.get("file")
    assert (got.md5, f'"{got.etag}"') == (md5(bucket.data), bucket.etag)


def test_a_reply_with_other_bytes_is_refused(bucket, client):
    for offset, sent in (0, None), (1000, None), (1000, "bytes=0-99"), (1000, "bytes=1000-1999"):
        bucket.inject(with_headers(range=sent))
        got = client.get("file", 100, offset=offset, etag="one")
        assert (got.result, got.error) == (
            -errno.EIO,
            "s3://data/file: the server ignores the range that was asked for",
        )
    bucket.inject(with_headers(if_match=None))
    assert client.get("file", etag="older").result == -errno.ESTALE
    bucket.inject(lambda request, forward: Reply(416))
    assert client.get("file", offset=len(DATA), etag="older").result == -errno.ESTALE

    # These two are within the rules.
    bucket.inject(with_headers(range=None))
    assert client.get("file", etag="one").md5 == md5(DATA)
    bucket.inject(with_headers(range="bytes=0-99999"))
    assert client.get("file", etag="one").md5 == md5(DATA)


def test_a_listing_is_whole_or_an_error(bucket, client):
    for partial in Reply(200, page(ITEM.format("other")).body[:-9]), error(200, "InternalError")(None, None):
        bucket.inject(lambda request, forward, reply=partial: reply)
        assert client.list().keys == ["file"]

    truncated = "<IsTruncated>true</IsTruncated>"
    again = f"{truncated}<NextContinuationToken>same</NextContinuationToken>"
    for wrong in (
        Reply(200, b"<html></html>"),
        page(truncated),
        page(again),
        page("<Contents><Key>a</Key></Contents>"),
    ):
        bucket.inject(lambda request, forward, reply=wrong: reply)
        assert "not one of ListObjectsV2" in client.list(token="same").error

    keys = "".join(map(ITEM.format, ["a+%2B", "%FF", "b%00"]))
    bucket.inject(lambda request, forward: page(keys))
    assert client.list().keys == ["a+%2B", "%FF", "b%00"]
    bucket.inject(lambda request, forward: page(f"{keys}<EncodingType>url</EncodingType>"))
    listed = client.list()
    assert (listed.keys, listed.with_nul) == (["a +", "\udcff"], 1)


@impatient
def test_a_call_ends_at_its_deadline_with_the_cause(bucket, client):
    for fault, cause in (error(500, "InternalError"), "HTTP 500 InternalError"), (cut(-1, "stall"), "silent"):
        bucket.inject(fault, math.inf)
        got = client.get("file", ms=700)
        assert got.result == -errno.EIO
        with unless_stalled():
            assert cause in got.error
        bucket.heal()
    assert got.gets < 25  # It paused between attempts.
    assert client.get("file").md5 == md5(DATA)


def test_work_in_the_background_outlasts_routine_faults(bucket):
    def late(request, forward):
        time.sleep(1.2)
        return forward(request)

    bucket.inject(error(503, "SlowDown"))
    bucket.inject(late)
    with clients() as connect:
        assert connect(bucket.env | KEYS).get("file", ms=0).md5 == md5(DATA)


def test_a_proxy_keeps_its_password(bucket):
    with clients() as connect:
        line = connect(bucket.env | KEYS | {"http_proxy": "odd://me:private@127.0.0.1:1"}).list(ms=1).error
    assert "cannot reach the server" in line
    assert "private" not in line


def test_the_depth_follows_the_server(bucket, client):
    room, crowd = threading.Semaphore(4), threading.Barrier(32)

    def crowded(request, forward):
        crowd.wait(60)
        return error(503, "SlowDown")(request, forward)

    def limited(request, forward):
        if not room.acquire(blocking=False):
            return error(503, "SlowDown")(request, forward)
        time.sleep(0.005)
        room.release()
        return forward(request)

    bucket.inject(crowded, 32)
    bucket.inject(limited, math.inf)
    done = client.get("file", 10, times=32, threads=32)
    assert done.error is None
    assert 0 < done.depth < 32
    more = client.get("file", 10, times=300, threads=32)
    assert more.error is None
    with unless_stalled():
        assert more.slow_downs - done.slow_downs < 100

    bucket.heal()
    assert client.get("file", 10, times=600, threads=4).depth == 0


def test_each_refusal_has_its_line_and_no_secret(bucket, client):
    earlier = {"date": email.utils.formatdate(time.time() - 7200, usegmt=True)}
    echo = "<CanonicalRequest>x-amz-security-token:the-token</CanonicalRequest>"
    for fault, number, line in [
        (
            error(403, "RequestTimeTooSkewed", headers=earlier),
            errno.EIO,
            "clock is 12[01] minutes ahead of the server's",
        ),
        (error(403, "InvalidObjectState"), errno.ENODATA, "archived, and must be restored"),
        (error(301, "PermanentRedirect"), errno.EIO, "wrong region: .* in us-east-1; check AWS_REGION"),
        (
            error(400, "AuthorizationHeaderMalformed", more="<Region>a.b/</Region>"),
            errno.EIO,
            "wrong region: this",
        ),
        (error(403, "SignatureDoesNotMatch", more=echo), errno.EACCES, "wrong secret access key"),
        (lambda request, forward: Reply(400, b"Use HTTPS.\nmore"), errno.EIO, r"HTTP 400: Use HTTPS\.\)"),
        (error(400, "ExpiredToken"), errno.EACCES, "expired session token from the environment"),
        (error(400, "Odd", "the-token\nthe-secret"), errno.EIO, r"HTTP 400 Odd: \.\.\.\\x0a\.\.\."),
    ]:
        before = len(bucket.requests)
        bucket.inject(fault)
        got = client.get("file")
        assert re.fullmatch(f"s3://data/file: .*{line}.*", got.error)
        assert "the-" not in got.error
        assert (got.result, len(bucket.requests)) == (-number, before + 1)

    bucket.inject(error(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-west-3"}), 2)
    assert "wrong region" in client.get("file").error
    assert "/eu-west-3/s3/" in bucket.requests[-1].headers["authorization"]


def test_nothing_follows_a_redirect(bucket, client):
    with FaultProxy() as other:
        for status in 301, 302, 307:
            location = f"http://localhost:{other.port}/file?X-Amz-Signature=private"
            bucket.inject(error(status, "TemporaryRedirect", headers={"location": location}))
            line = client.get("file").error
            assert "redirects to localhost, where credentials do not follow" in line
            assert "private" not in line
        assert not other.requests
