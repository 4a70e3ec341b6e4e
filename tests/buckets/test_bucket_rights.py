"""Who may have the cached bytes of a bucket, and what it costs to ask."""

import errno
import json
import math
import os
import random
import re
import signal
import time
from urllib.parse import urlencode

import pytest

from helpers import errno_of, read_or_none
from rig import wait_for
from rig.proxy import error


def count_files(root):
    return sum(len(names) for _, _, names in os.walk(root))


class Jobs:
    """They read a large set of eight directories, one after another, over one cache."""

    def __init__(self, bucket, cache):
        self.bucket, self.cache = bucket, cache
        self.files = bucket.put({f"{index % 8}/{index}.jpg": b"%d" % index for index in range(560)})
        self.order = random.Random(0).sample(list(self.files), len(self.files))

    def mount(self, *flags, env=None):
        daemon = self.bucket.mount("--ttl", "1h", *flags, cache=self.cache, env=env or {})
        assert count_files(daemon.path) == len(self.files)
        return daemon

    def run(self, names, *flags, env=None):
        """Returns the names that were refused, and the numbers of GETs and HEADs."""
        with self.bucket.requests() as made:
            daemon = self.mount(*flags, env=env)
            seen = {name: read_or_none(daemon.path / name) for name in names}
            assert daemon.stop() == 0
        assert all(content in (None, self.files[name]) for name, content in seen.items())
        return [name for name in names if seen[name] is None], len(made["get"]), len(made["head"])

    def deny(self, name):
        self.bucket.proxy.inject(
            error(403, "AccessDenied"), math.inf, lambda request: request.target.endswith(f"/{name}")
        )


@pytest.fixture
def jobs(bucket, scratch):
    return Jobs(bucket, scratch / "cache")


def temporary_keys(server, *denied):
    """A session of the one user, who may do anything but read those keys."""
    statements = [{"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::*"}]
    statements += [
        {"Effect": "Deny", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::data/*/{name}"}
        for name in denied
    ]
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    form = urlencode({"Action": "AssumeRole", "Version": "2011-06-15", "Policy": policy})
    answer = server.request("POST", "/", form.encode(), service="sts")[1].decode()
    tags = {
        "ACCESS_KEY_ID": "AccessKeyId",
        "SECRET_ACCESS_KEY": "SecretAccessKey",
        "SESSION_TOKEN": "SessionToken",
    }
    return {f"AWS_{name}": re.search(f"<{tag}>(.*?)<", answer)[1] for name, tag in tags.items()}


@pytest.mark.concurrent
def test_other_credentials_ask_for_each_object_and_fetch_none(bucket, jobs):
    env, everything, last = temporary_keys(bucket.server), jobs.order, jobs.order[-1]
    most = 1.05 * len(everything)
    refused, gets, heads = jobs.run(everything, env=env)
    assert (refused, heads) == ([], 0) and gets <= most
    refused, gets, heads = jobs.run(everything, env=env)
    assert (refused, gets) == ([], 0) and 8 <= heads < len(everything) / 10
    refused, gets, heads = jobs.run(everything, env=temporary_keys(bucket.server))
    assert (refused, gets) == ([], 0) and len(everything) <= heads <= most
    assert jobs.run(everything[-40:], "--no-prefetch", env=temporary_keys(bucket.server, last))[:2] == (
        [last],
        0,
    )


@pytest.mark.parametrize("remounts", [False, True])
def test_a_right_withdrawn_from_one_member_of_a_set_ends_within_the_ttl(jobs, remounts):
    *others, withdrawn = names = [name for name in jobs.order if name.startswith("0/")][:8]
    flags = ("--ttl", "2s", "--no-prefetch")
    daemon = jobs.mount(*flags)
    assert all(read_or_none(daemon.path / name) for name in names)
    jobs.deny(withdrawn)
    if remounts:
        assert daemon.stop() == 0
        daemon = jobs.mount(*flags)
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        assert count_files(daemon.path) == len(jobs.files)
        assert all(read_or_none(daemon.path / name) for name in others)
        time.sleep(0.1)
    assert errno_of((daemon.path / withdrawn).open) == errno.EACCES


def test_status_says_when_readers_wait_for_rights(bucket, jobs, stoker):
    def answer_late(request, forward):
        time.sleep(0.02)
        return forward(request)

    names = jobs.order[:64]
    daemon = jobs.mount("--no-prefetch", env=temporary_keys(bucket.server))
    assert all(read_or_none(daemon.path / name) for name in names * 2)
    assert not daemon.status()["waits_for_rights"]
    assert daemon.stop() == 0

    daemon = jobs.mount("--no-prefetch", env=temporary_keys(bucket.server))
    bucket.proxy.inject(answer_late, math.inf, lambda request: request.method == "HEAD")
    assert all(read_or_none(daemon.path / name) for name in names)
    assert daemon.status()["checked_opens"] == len(names)
    assert "a longer --ttl" in stoker("status", daemon.path, check=True).stdout


def test_an_earlier_mounts_answers_count_only_until_there_is_doubt(bucket, jobs, stoker):
    names = [name for name in jobs.order if name.startswith("0/")][:8]
    first, second, *_, last = names

    def heads(*flags):
        refused, gets, count = jobs.run(names, "--no-prefetch", *flags)
        assert (refused, gets) == ([], 0)
        return count

    assert jobs.run(names, "--no-prefetch")[0] == []
    assert heads() < len(names) <= heads("--immutable", "--ttl", "1ms")

    # One refusal voids them, though a neighbour is allowed afterwards.
    heads()
    jobs.deny(first)
    jobs.deny(last)
    assert jobs.run(names, "--no-prefetch")[:2] == ([first, last], 0)

    # Nor does a crash bring back what a refusal has voided.
    bucket.proxy.heal()
    assert heads() >= len(names)
    jobs.deny(first)
    jobs.deny(last)
    daemon = jobs.mount("--no-prefetch")
    assert errno_of((daemon.path / first).open) == errno.EACCES
    os.kill(killed := daemon.status()["pid"], signal.SIGKILL)
    assert (daemon.path / second).read_bytes() == jobs.files[second]
    wait_for(lambda: daemon.status()["pid"] != killed, "a successor")
    assert count_files(daemon.path) == len(jobs.files)
    assert (daemon.path / names[2]).read_bytes() == jobs.files[names[2]]
    assert errno_of((daemon.path / last).open) == errno.EACCES

    # After a refresh each object answers for itself.
    assert (daemon.path / second).read_bytes() == jobs.files[second]
    jobs.deny(second)
    stoker("refresh", daemon.path, check=True)
    assert count_files(daemon.path) == len(jobs.files)
    assert (daemon.path / names[2]).read_bytes() == jobs.files[names[2]]
    assert errno_of((daemon.path / second).open) == errno.EACCES


def test_cached_bytes_follow_the_policy(bucket, stoker, scratch):
    def allow(*names):
        objects = [f"arn:aws:s3:::data/{bucket.prefix}{name}" for name in names]
        grants = {"s3:ListBucket": ["arn:aws:s3:::data"], "s3:GetObject": objects}
        statements = [
            {"Effect": "Allow", "Principal": "*", "Action": action, "Resource": resources}
            for action, resources in grants.items()
        ]
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        bucket.server.request("PUT", "/data", policy.encode(), {"policy": ""})

    files = bucket.put({"open.txt": b"open", "secret.txt": b"secret"})
    signed = bucket.mount(cache=scratch / "cache")
    assert {name: (signed.path / name).read_bytes() for name in files} == files
    signed.stop()

    allow("open.txt")
    public = bucket.mount("--no-sign-request", "--ttl", "1s", cache=scratch / "cache")
    assert errno_of((public.path / "secret.txt").read_bytes) == errno.EACCES
    allow("open.txt", "secret.txt")
    assert {name: (public.path / name).read_bytes() for name in files} == files

    allow("open.txt")
    time.sleep(1)
    assert errno_of((public.path / "secret.txt").open) == errno.EACCES
    assert "secret.txt" in public.status()["last_error"]
    public.stop()
    again = bucket.mount("--no-sign-request", cache=scratch / "cache").path
    assert (again / "open.txt").read_bytes() == b"open"
    assert errno_of((again / "secret.txt").open) == errno.EACCES
    allow("secret.txt")
    stoker("refresh", again, check=True)
    assert errno_of((again / "open.txt").open) == errno.EACCES
