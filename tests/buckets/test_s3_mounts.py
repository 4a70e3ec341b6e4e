"""What users of a mounted bucket see of its credentials and its failures."""

import email.utils
import errno
import json
import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from helpers import errno_of
from rig import wait_for
from rig.bucket import KEY, SECRET
from rig.proxy import Certificate, FaultProxy, error

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


def test_a_failure_at_mounting_is_one_line_and_leaves_no_mount(bucket, stoker, scratch):
    bucket.put({"file": b""})
    later = {"date": email.utils.formatdate(time.time() + 3600, usegmt=True)}
    with FaultProxy(bucket.server, certificate=Certificate(scratch / "certs")) as unknown:
        for url, env, fault, cause in [
            (bucket.url, {"AWS_SECRET_ACCESS_KEY": "wrong"}, None, "wrong secret access key"),
            (bucket.url, NO_KEYS, None, "no credentials"),
            ("s3://absent", {}, None, "no such bucket"),
            (bucket.url, {}, error(301, "PermanentRedirect"), "wrong region"),
            (
                bucket.url,
                {},
                error(403, "RequestTimeTooSkewed", headers=later),
                "minutes behind the server's",
            ),
            (bucket.url, {"AWS_ENDPOINT_URL": unknown.url}, None, "certificate is not trusted"),
        ]:
            if fault:
                bucket.proxy.inject(fault)
            result = stoker("mount", url, scratch / "mount", env=env)
            assert (result.returncode, result.stderr.count("\n")) == (1, 1)
            assert cause in result.stderr
            assert not (scratch / "mount").exists()


@pytest.mark.exhaustive
def test_a_mount_waits_for_a_server_but_not_for_a_key(bucket, stoker, scratch):
    bucket.put({"file": b"bytes"})
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong"}
    result = stoker("mount", bucket.url, scratch / "mount", "--wait-for-source", "10m", env=wrong)
    assert "wrong secret access key" in result.stderr
    assert "a bucket that can be listed" in stoker("doctor", bucket.url).stdout
    assert "wrong secret access key" in stoker("doctor", bucket.url, env=wrong).stdout

    back_at = time.monotonic() + 11  # A mount that does not wait gives up after 10 s.
    bucket.proxy.inject(error(502, ""), math.inf, lambda request: time.monotonic() < back_at)
    assert (bucket.mount("--wait-for-source", "10m").path / "file").read_bytes() == b"bytes"


def test_an_archived_object_is_named_and_others_are_read(bucket):
    bucket.put({"cold": b"cold", "warm": b"warm"})
    bucket.proxy.inject(
        error(403, "InvalidObjectState"), math.inf, lambda request: request.target.endswith("/cold")
    )
    daemon = bucket.mount()
    assert [errno_of((daemon.path / "cold").read_bytes) for _ in range(3)] == [errno.ENODATA] * 3
    assert (daemon.path / "warm").read_bytes() == b"warm"
    line = f"{bucket.url}/cold: the object is archived"
    assert line in json.dumps(daemon.status(), ensure_ascii=False)
    wait_for(lambda: line in daemon.stderr, "the line in the log")
    bucket.proxy.heal()
    assert (daemon.path / "cold").read_bytes() == b"cold"


def test_status_names_an_outage_while_it_lasts(bucket):
    bucket.put({"file": b"bytes"})
    daemon = bucket.mount("--source-timeout", "1m")
    bucket.proxy.inject(error(500, "InternalError"), math.inf)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit((daemon.path / "file").read_bytes)
        assert "HTTP 500 InternalError" in wait_for(lambda: daemon.status()["last_error"], "the cause")
        bucket.proxy.heal()
        assert reading.result() == b"bytes"


def test_a_profile_outlasts_a_crash_and_shows_no_secret(bucket, stoker, scratch, monkeypatch):
    bucket.put({"a": b"a", "b": b"b"})
    keys = scratch / "keys.json"
    keys.write_text(json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}))
    # Every path is relative, and the process fails once if it finds the file "fail".
    process = "sh -c 'rm fail || cat keys.json'"
    (scratch / "config").write_text(
        f"[default]\ncredential_process = {process}\nca_bundle = certs/public.crt\n"
    )
    monkeypatch.chdir(scratch)
    with FaultProxy(bucket.server, certificate=Certificate(scratch / "certs")) as secure:
        env = NO_KEYS | {"AWS_CONFIG_FILE": "config", "AWS_ENDPOINT_URL": secure.url}
        daemon = bucket.mount("--log-level", "debug", "--no-prefetch", cache=scratch / "cache", env=env)
        assert (daemon.path / "a").read_bytes() == b"a"
        (scratch / "fail").touch()
        os.kill(first := daemon.status()["pid"], signal.SIGKILL)
        assert (daemon.path / "b").read_bytes() == b"b"
        assert not (scratch / "fail").exists()

        status = wait_for(lambda: (status := daemon.status())["pid"] != first and status, "a successor")
        shown = [json.dumps(status), stoker("status", daemon.path, check=True).stdout]
        for pid in daemon.pid, status["pid"]:
            shown += [
                Path(f"/proc/{pid}/{name}").read_text(errors="replace") for name in ("cmdline", "environ")
            ]
        daemon.stop()
    assert "s3: GET https://" in daemon.stderr
    assert not [text for text in [*shown, daemon.stderr] if SECRET in text]
    for file in filter(Path.is_file, (scratch / "cache").rglob("*")):
        with file.open("rb") as opened:
            assert SECRET.encode() not in opened.read(1 << 24)
