"""Where the S3 client finds its endpoint and credentials, and how it renews them. Every service is a mock."""

import contextlib
import datetime
import errno
import hashlib
import json
import math
import re
import subprocess
import threading
import time
from urllib.parse import parse_qs

import pytest
from driving import clients

from rig import stoker_program, wait_for
from rig.bucket import own_network, signature
from rig.proxy import FaultProxy, Reply, error

ROLES = "/latest/meta-data/iam/security-credentials/"


class Place:
    """A home, a bucket that tells whose key signed, and a service that hands out keys in all three ways."""

    def __init__(self, home, stack):
        self.home, self.lifetime, self.serial = home, 3600, 0
        self.bucket, self.service = stack.enter_context(FaultProxy()), stack.enter_context(FaultProxy())
        self.bucket.forward, self.service.forward = self.check, self.hand_out
        self._connect = stack.enter_context(clients())
        (home / ".aws").mkdir()
        (home / "token").write_text("hush-web+token\n")
        self.env = self.bucket.env | {
            "HOME": home,
            "AWS_CONFIG_FILE": None,
            "AWS_SHARED_CREDENTIALS_FILE": None,
        }
        self.env |= {
            "AWS_ENDPOINT_URL_STS": self.service.url,
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": self.service.url,
        }
        self.ways = {
            "web": {"AWS_WEB_IDENTITY_TOKEN_FILE": home / "token", "AWS_ROLE_ARN": "arn:aws:iam::1:role/r"},
            "container": {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.service.url}/container",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": home / "token",
            },
            "instance": {"AWS_EC2_METADATA_DISABLED": None, "AWS_METADATA_SERVICE_TIMEOUT": 60},
        }

    def write(self, config="", credentials=""):
        (self.home / ".aws/config").write_bytes(config.encode())
        (self.home / ".aws/credentials").write_bytes(credentials.encode())

    def script(self, text):
        path = self.home / "get keys"
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return f'credential_process = "{path}" --password hush\n'

    def connect(self, *flags, **env):
        client = self._connect(self.env | env, *flags)
        assert "hush" not in f"{vars(client)} {client.stderr}"
        return client

    @staticmethod
    def check(request):
        """The secret of each key is hush/ and its ID."""
        key, scope, names, signed = re.findall(
            "=(.*?)/(.*?),.*?=(.*?),.*=(.*)", request.headers["authorization"]
        )[0]
        lines = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
        payload = hashlib.sha256(request.body).hexdigest()
        canonical = "\n".join([request.method, request.target, "", lines, names, payload])
        assert signed == signature(f"hush/{key}", scope, request.headers["x-amz-date"], canonical)
        return Reply(200, headers={"etag": key})

    def keys(self, way, token_name="Token"):
        self.serial += 1
        expiry = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=-7)))
        expiry += datetime.timedelta(seconds=self.lifetime)
        key = f"{way}{self.serial}"
        return {
            "AccessKeyId": key,
            "SecretAccessKey": f"hush/{key}",
            token_name: "hush",
            "Expiration": expiry.isoformat(),
        }

    def hand_out(self, request):
        token = (self.home / "token").read_text().strip()
        if request.method == "POST":
            form = parse_qs(request.body.decode())
            if form["Action"] == ["AssumeRole"]:
                assert "/sts/aws4_request" in request.headers["authorization"]
                way = f"{self.check(request).headers['etag']}-{form['RoleArn'][0]}"
            else:
                assert (form["WebIdentityToken"], form["RoleArn"]) == ([token], ["arn:aws:iam::1:role/r"])
                way = "web"
            inside = "".join(
                f"<{name}>{value}</{name}>" for name, value in self.keys(way, "SessionToken").items()
            )
            return Reply(200, f"<Response><Credentials>{inside}</Credentials></Response>".encode())
        if request.target == "/container":
            assert request.headers["authorization"] == token
            return Reply(200, json.dumps(self.keys("container")).encode())
        if (request.method, request.target) == ("PUT", "/latest/api/token"):
            assert request.headers["x-aws-ec2-metadata-token-ttl-seconds"]
            return Reply(200, b"hush-session")
        assert request.headers["x-aws-ec2-metadata-token"] == "hush-session"
        return Reply(
            200, {ROLES: "role", f"{ROLES}role": json.dumps(self.keys("instance"))}[request.target].encode()
        )


@pytest.fixture
def place(tmp_path):
    with own_network(), contextlib.ExitStack() as stack:
        yield Place(tmp_path, stack)


def signer(client, ms=20_000):
    head = client.head("file", ms=ms)
    return head.error or head.etag


def keys_of(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = hush/{name}\n"


def test_the_order_of_the_chain(place):
    process = place.script(f"echo '{json.dumps({'Version': 1} | place.keys('process', 'SessionToken'))}'")
    env = {"AWS_ACCESS_KEY_ID": "env", "AWS_SECRET_ACCESS_KEY": "hush/env", "AWS_PROFILE": "default"}
    ways = place.ways["web"] | place.ways["container"] | place.ways["instance"]
    place.write(f"[default]\n{process}{keys_of('config')}", f"[default]\n{keys_of('file')}")
    found = [place.connect(**env, **ways), place.connect("--profile", "default", **env, **ways)]
    for config in process + keys_of("config"), keys_of("config"), "region = eu-west-3":
        place.write(f"[default]\n{config}")
        found.append(place.connect(**ways))
    assert len(place.service.requests) == 1
    found.append(place.connect(**place.ways["container"], **place.ways["instance"]))
    found.append(
        place.connect(**place.ways["instance"], http_proxy=place.bucket.url, no_proxy="none.invalid")
    )
    assert not place.bucket.requests  # The service was asked directly.
    found[-1] = place.connect(**place.ways["instance"])

    names = [signer(client).rstrip("0123456789") for client in found]
    assert names == ["env", "file", "process", "config", "web", "container", "instance"]
    assert len({client.identity for client in found}) == len(found)
    assert place.connect(**place.ways["instance"]).identity == found[-1].identity
    assert re.match("no credentials: .*--no-sign-request$", place.connect().error)


def test_temporary_keys_share_a_cache_but_no_rights(place):
    def connect(key, token):
        return place.connect(AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY="hush", AWS_SESSION_TOKEN=token)

    lasting = [connect("a", None), connect("b", None)]
    temporary = [connect("a", "hush-1"), connect("a", "hush-2"), connect("b", "hush-2")]
    for _ in range(2):
        place.write(
            "[default]\n" + place.script(f"echo '{json.dumps({'Version': 1} | place.keys('process'))}'")
        )
        temporary.append(place.connect())
    assert len({client.identity for client in temporary}) == 2
    assert len({client.identity for client in lasting + temporary}) == 4
    assert len({client.holder for client in lasting + temporary}) == 7
    for way in place.ways["web"], place.ways["instance"]:
        place.write()
        assert place.connect(**way).holder == place.connect(**way).holder


def test_a_profile_assumes_a_role(place):
    place.write(
        f"[profile own]\nrole_arn = A\nsource_profile = own\n{keys_of('self')}"
        "[profile far]\nrole_arn = C\nsource_profile = near\nexternal_id = x+y\nduration_seconds = 900\n"
        "[profile near]\nrole_arn = B\nsource_profile = default\n"
        "[profile node]\nrole_arn = D\ncredential_source = Ec2InstanceMetadata\n",
        f"[default]\n{keys_of('base')}",
    )
    found = [place.connect("--profile", name, **place.ways["instance"]) for name in ("own", "node", "far")]
    assert [signer(client) for client in found] == ["self-A1", "instance3-D4", "base-B5-C6"]
    form = parse_qs(place.service.requests[-1].body.decode())
    assert (form["ExternalId"], form["DurationSeconds"]) == (["x+y"], ["900"])
    again = place.connect("--profile", "far")
    assert (again.identity, again.holder) == (found[-1].identity, found[-1].holder)
    place.service.inject(error(403, "AccessDenied"))
    assert "the role of profile own: HTTP 403 AccessDenied" in place.connect("--profile", "own").error


def test_profiles_as_people_type_them(place):
    config = f"""\ufeff; written on Windows
[profile other]
this line is another profile's trouble
[ profile   "my work" ]  # the usual one
    Region: eu-west-3   ; Paris
    output=
    services = local
    s3 =
        max_concurrent_requests = 20
        region = not-this-one
    endpoint_url = http://127.0.0.1:1
[services local]
s3 =
\tendpoint_url = {place.bucket.url}/
"""
    credentials = '[my work]\nAWS_ACCESS_KEY_ID="me@work"\n\n# old\n'
    credentials += "aws_secret_access_key\t= hush/me@work \naws_session_token = a#b;c=="
    place.write(config.replace("\n", "\r\n"), credentials)
    client = place.connect(AWS_PROFILE="my work", AWS_ENDPOINT_URL=None)
    assert (client.endpoint, client.origin) == (place.bucket.url, "profile my work")
    assert signer(client) == "me@work"
    headers = place.bucket.requests[0].headers
    assert ("/eu-west-3/s3/" in headers["authorization"], headers["x-amz-security-token"]) == (
        True,
        "a#b;c==",
    )

    urls = {"AWS_PROFILE": "my work", "AWS_ENDPOINT_URL": "http://127.0.0.1:2"}
    assert place.connect(**urls).endpoint == "http://127.0.0.1:2"
    urls["AWS_ENDPOINT_URL_S3"] = "http://127.0.0.1:3"
    assert place.connect(**urls).endpoint == "http://127.0.0.1:3"
    assert place.connect("--endpoint-url", "http://127.0.0.1:4", **urls).endpoint == "http://127.0.0.1:4"


def test_a_broken_choice_is_an_error_and_no_other_is_tried(place):
    others = place.ways["container"] | place.ways["instance"]
    run, role = "[profile p]\n" + place.script(""), "[profile p]\nrole_arn = r\n"
    for config, script, line in [
        (
            "[profile p]\nsso_session = s\n" + keys_of("stale"),
            "",
            "profile p: sso_session is not supported; .*credential_process",
        ),
        (f"{role}source_profile = q\n[profile q]\nsso_session = s", "", "profile q: sso_session is not"),
        (f"{role}source_profile = p\nmfa_serial = m\n{keys_of('base')}", "", "mfa_serial is not supported"),
        (role + keys_of("base"), "", "profile p: role_arn needs either source_profile or"),
        (f"{role}source_profile = p", "", "profile p: source_profile leads round in a circle"),
        (f"{role}source_profile = q\n[profile q]", "", "profile p: its source_profile q has no credentials"),
        (f"{role}credential_source = Elsewhere", "", "credential_source Elsewhere is unknown"),
        ("[profile q]\n", "", "profile p: not found in .*/.aws/config or"),
        ("[p]\n" + keys_of("p"), "", r"must be headed \[profile p\]"),
        ("[profile p]\naws_access_key_id = p\n", "", "profile p: the secret access key is missing"),
        ("[profile p]\naws_secret_access_key hush\n", "", "config: line 2 is neither"),
        ("[profile p]\ncredential_process = PASS=hush run\n", "", "cannot run PASS: it is missing"),
        (run, "echo hush; echo hush >&2; exit 3", "get.* ended with status 3"),
        (run, "echo '{hush'", "not a JSON object"),
        (run, "echo '{\"Version\": 2}'", 'must have "Version": 1'),
        (run, "exec yes hush", "prints too much"),
    ]:
        place.write(config)
        place.script(script)
        assert re.search(line, place.connect(AWS_PROFILE="p", **others).error)

    place.write()
    for env, line in [
        ({"AWS_ACCESS_KEY_ID": "id"}, "the environment: the secret access key is missing"),
        (
            {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "s", "AWS_SESSION_TOKEN": "hush\nhush"},
            "a character",
        ),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": place.home / "token"}, "no AWS_ROLE_ARN"),
        ({"AWS_ENDPOINT_URL": "http://me:hush@127.0.0.1:1"}, "may not hold a user or a password"),
        ({"AWS_ENDPOINT_URL": "localhost:1"}, "must look like https://host"),
        ({"AWS_REGION": "US East (Ohio)"}, "is not a name such as us-east-1"),
        # That address leads to the mock as well.
        (
            {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://0.0.0.0:{place.service.port}/container"},
            "needs https",
        ),
    ]:
        assert line in place.connect(**others | env).error
    assert not place.service.requests

    place.service.inject(error(400, "InvalidIdentityToken", "bad token hush-web+token"))
    assert "web identity: HTTP 400 InvalidIdentityToken" in place.connect(**others, **place.ways["web"]).error
    assert len(place.service.requests) == 1


def test_keys_are_renewed_before_they_expire(place):
    def write_keys():
        (place.home / "keys").write_text(json.dumps({"Version": 1} | place.keys("process", "SessionToken")))

    place.lifetime, expiry = 6, time.monotonic() + 5  # Fractions of a second are dropped.
    write_keys()
    place.write("[profile p]\n" + place.script("cat ~/keys"))
    place.service.inject(error(500, "InternalError"))
    found = [place.connect(**way) for way in (*place.ways.values(), {"AWS_PROFILE": "p"})]
    asked, last_old = len(place.service.requests), place.serial
    place.lifetime = 3600
    (place.home / "token").write_text("hush-rotated")
    write_keys()
    time.sleep(3.05)
    assert len(place.service.requests) == asked  # An idle client asks nobody.

    def has_new_keys(client):
        return int(re.fullmatch(r"[a-z]+(\d+)", signer(client))[1]) > last_old

    # One request starts the renewal, and does not wait for it.
    assert not any(map(has_new_keys, found)) or time.monotonic() > expiry
    wait_for(lambda: len(place.service.requests) == asked + 5, "each service to be asked")
    wait_for(lambda: all(map(has_new_keys, found)), "the new keys")
    heads = [client.head("file", times=20, threads=4) for client in found]
    assert [head.error for head in heads] == [None] * 4
    assert [head.holder for head in heads] == [client.holder for client in found]
    assert len(place.service.requests) == asked + 5


def test_requests_wait_for_expired_keys_to_be_renewed(place):
    place.lifetime = -1
    client = place.connect(**place.ways["container"])
    place.lifetime = 3600
    place.service.inject(error(403, "Denied"), math.inf)
    refusal = client.head("file", ms=100)
    assert (refusal.result, place.bucket.requests) == (-errno.EIO, [])
    assert "the credentials have expired, and cannot be renewed" in refusal.error

    threading.Timer(0.2, place.service.heal).start()
    assert client.head("file", times=16, threads=16).error is None
    assert (signer(client), place.serial) == ("container2", 2)


def test_refused_keys_are_read_again_from_their_file(place):
    place.write(credentials=f"[default]\n{keys_of('old')}")
    client = place.connect()
    place.write(credentials=f"[default]\n{keys_of('new')}")
    assert signer(client) == "old"
    place.bucket.inject(
        error(400, "ExpiredToken"), math.inf, lambda request: "=old/" in request.headers["authorization"]
    )
    assert signer(client) == "new"
    assert client.head("file").holder != client.holder


def test_a_process_may_leave_an_agent_behind(place):
    keys = json.dumps({"Version": 1} | place.keys("process", "SessionToken"))
    place.write("[default]\n" + place.script(f"mkfifo ~/end; cat ~/end &\necho '{keys}'"))
    client = place.connect()
    (place.home / "end").write_text("")
    assert signer(client) == "process1"


def test_a_build_without_libcurl_says_so(place):
    driver = stoker_program().parents[1] / "tests/buckets/s3-driver-without-libcurl"
    assert b"built without libcurl" in subprocess.check_output([driver, "data"], stdin=subprocess.DEVNULL)
