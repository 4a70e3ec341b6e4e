"""Calls the S3 client through s3-driver.c."""

import contextlib
import hashlib
import json
import os
import subprocess
import tempfile
from types import SimpleNamespace
from urllib.parse import quote, unquote

from rig import stoker_program

# A request that a busy machine keeps waiting would be made again, and counted twice.
PATIENT = {"STOKER_TEST_S3_PATIENCE": "1m"}


def md5(data):
    return hashlib.md5(data).hexdigest()


class Client:
    """It has an `error`, or `endpoint`, `identity`, `holder` and `origin`. A variable of None is unset."""

    def __init__(self, env, *flags, bucket="data"):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (close() closes it)
        self.process = subprocess.Popen(
            [stoker_program().parents[1] / "tests/buckets/s3-driver", bucket, *flags],
            env={
                name: str(value)
                for name, value in {**os.environ, **PATIENT, **env}.items()
                if value is not None
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        vars(self).update(json.loads(self.process.stdout.readline()))

    def close(self):
        self.process.communicate(timeout=60)
        with self._log:
            assert self.process.returncode == 0, self.stderr

    @property
    def stderr(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def _call(self, do, key, ms=60_000, **order):
        assert self.error is None
        print(
            json.dumps({"do": do, "key": quote(key), "ms": ms, **order}), file=self.process.stdin, flush=True
        )
        return SimpleNamespace(**json.loads(self.process.stdout.readline()))

    def head(self, key, **order):
        return self._call("head", key, **order)

    def get(self, key, size=1 << 20, **order):
        return self._call("get", key, size=size, **order)

    def list(self, prefix="", **order):
        page = self._call("list", prefix, **order)
        if page.result == 0:
            page.keys = [unquote(item["key"], errors="surrogateescape") for item in page.items]
            page.prefixes = [unquote(prefix) for prefix in page.prefixes]
        return page


@contextlib.contextmanager
def clients():
    """Gives a function that makes a Client, and closes all that it made."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(Client(*args, **options)))
