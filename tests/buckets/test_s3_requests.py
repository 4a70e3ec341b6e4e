"""The S3 client against real servers: signatures, ranges, listings, and the line for each refusal."""

import contextlib
import errno
import random
import re

import pytest
from bucketing import ODD_PARTS
from driving import clients, md5

from rig import scratch_directory
from rig.bucket import KEY, SECRET, S3Server, own_network
from rig.proxy import Certificate, FaultProxy

DATA = random.Random(1).randbytes(300_000)
ODD_NAMES = [*ODD_PARTS, "[{\\^`|}]"]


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
    with clients() as start:
        yield start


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
    server.put("changing", b"short")
    assert client.get("changing", offset=100, etag=newer).result == -errno.ESTALE
    server.delete("changing")
    assert client.get("changing", etag=newer).result == -errno.ESTALE
    assert client.get("changing").result == client.head("changing").result == -errno.ENOENT
    assert client.get("x/../big").result == -errno.ENOENT


@pytest.mark.parametrize(
    ("kind", "change", "bucket", "cause"),
    [
        ("minio", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "data", "wrong secret access key from the environment"),
        (
            "minio",
            {"AWS_ACCESS_KEY_ID": "wrong"},
            "data",
            "does not know the access key ID from the environment",
        ),
        ("minio", {"AWS_SESSION_TOKEN": "wrong"}, "data", "wrong session token from the environment"),
        ("minio", {}, "absent", "no such bucket"),
        (
            "garage",
            {"AWS_SECRET_ACCESS_KEY": "wrong"},
            "data",
            "key from the environment .*Invalid signature",
        ),
        ("garage", {}, "absent", "no such bucket"),
    ],
)
@pytest.mark.unsampled
def test_a_refusal_names_its_cause(servers, connect, kind, change, bucket, cause):
    refusal = connect(servers(kind).env | change, bucket=bucket).list()
    assert re.fullmatch(f"s3://{bucket}: .*{cause}.*", refusal.error)
    assert (refusal.result, refusal.lists) == (-errno.EACCES if change else -errno.EIO, 1)


@pytest.mark.parametrize("kind", ["minio", "garage"])
def test_the_region_is_found_once(servers, connect, kind):
    server = servers(kind)
    for region, said in (None, 0), ("us-west-1", 1):
        client = connect(server.env | {"AWS_REGION": region})
        assert client.list("big").keys == ["big"]
        got = client.get("big")
        assert (got.md5, got.lists, got.gets) == (md5(DATA), 2, 1)
        assert client.stderr.count("the bucket is in region eu-west-3, not us-west-1") == said


@pytest.mark.parametrize("signer", [{}, {"STOKER_TEST_OLD_LIBCURL": "1"}], ids=["libcurl", "own"])
def test_host_style_with_temporary_keys(servers, connect, tmp_path, signer):
    server = servers("minio")
    answer = server.request("POST", "/", b"Action=AssumeRole&Version=2011-06-15", service="sts")[1].decode()
    names = {
        "ACCESS_KEY_ID": "AccessKeyId",
        "SECRET_ACCESS_KEY": "SecretAccessKey",
        "SESSION_TOKEN": "SessionToken",
    }
    keys = {f"AWS_{name}": re.search(f"<{tag}>(.*?)<", answer)[1] for name, tag in names.items()}
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    with FaultProxy(server) as proxy:
        place = {"AWS_ENDPOINT_URL": f"http://localhost:{proxy.port}", "AWS_CONFIG_FILE": tmp_path / "config"}
        client = connect(proxy.env | keys | signer | place)
        assert "big" in client.list(delimiter="/").keys
        assert client.get("big").md5 == md5(DATA)
    assert [request.target.partition("?")[0] for request in proxy.requests] == ["/", "/big"]
    assert "&prefix=" in proxy.requests[0].target
    assert len({request.connection for request in proxy.requests}) == 1
    for request in proxy.requests:
        assert request.headers["host"] == f"data.localhost:{proxy.port}"
        # AWS insists on these, though MinIO does not.
        signed = re.search("SignedHeaders=(.*?),", request.headers["authorization"])[1].split(";")
        assert {"host", "x-amz-content-sha256", "x-amz-date", "x-amz-security-token"} <= set(signed)


def test_a_real_server_takes_the_signature_for_a_role(servers, connect, tmp_path):
    server = servers("minio")
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "config").write_text(
        f"[profile p]\nrole_arn = arn:aws:iam::1:role/r\nsource_profile = p\n{keys}"
    )
    client = connect(server.env | {"AWS_CONFIG_FILE": tmp_path / "config"}, "--profile", "p")
    assert (client.origin, client.get("big").md5) == ("the role of profile p", md5(DATA))


def test_only_a_public_bucket_is_read_unsigned(servers, connect):
    server = servers("minio")
    server.request("PUT", "/public")
    server.put("file", DATA, "public")
    rule = (
        '{"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::public/*"}'
    )
    server.request(
        "PUT", "/public", f'{{"Version": "2012-10-17", "Statement": [{rule}]}}'.encode(), {"policy": ""}
    )
    client = connect(server.env, "--unsigned", bucket="public")
    assert (client.identity, client.get("file").md5) == ("anonymous", md5(DATA))
    assert "access denied without credentials" in connect(server.env, "--unsigned").get("big").error


def test_certificates_are_verified_on_every_connection(servers, connect, tmp_path):
    server = servers("minio")
    good, stranger = Certificate(tmp_path / "good"), Certificate(tmp_path / "stranger")
    misnamed = Certificate(tmp_path / "misnamed", "DNS:elsewhere.invalid")
    bundle = tmp_path / "bundle"
    bundle.write_bytes(good.path.read_bytes() + misnamed.path.read_bytes())
    with FaultProxy(server, certificate=good) as proxy:
        assert "certificate is not trusted" in connect(proxy.env | {"AWS_CA_BUNDLE": None}).list().error
        assert "cannot load the certificates" in connect(proxy.env | {"AWS_CA_BUNDLE": good.key}).list().error
        assert (
            "cannot read the CA bundle" in connect(proxy.env | {"AWS_CA_BUNDLE": tmp_path / "absent"}).error
        )
        assert not proxy.requests

        client = connect(proxy.env | {"AWS_CA_BUNDLE": bundle})
        assert client.get("big").md5 == md5(DATA)
        bundle.unlink()  # Further connections do not read it again.
        assert client.get("big", times=16, threads=4).error is None
        for certificate in stranger, misnamed:
            proxy.present(certificate)
            before = len(proxy.requests)
            assert "certificate is not trusted" in client.get("big").error
            assert len(proxy.requests) == before
