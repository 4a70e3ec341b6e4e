"""What the tests of mounted buckets share. Each has a prefix of its own on a server that its module keeps."""

import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

on_both_servers = pytest.mark.parametrize("bucket", ["minio", "garage"], indirect=True)
# MinIO keeps objects as files, and so refuses keys that are no paths.
on_garage = pytest.mark.parametrize("bucket", ["garage"], indirect=True)

ODD_PARTS = ["a b", "a+b", "100%", "%41", "q?x=1&y", "#", "é世界😀", "<&>\"'", "*~!$(),;:@="]
ODD_PARTS += ["\t\n\r\x01\x7f", "..."]

_numbers = itertools.count()


class Bucket:
    """The keys under one prefix. Mounts reach them through `proxy`."""

    def __init__(self, server, proxy, start):
        self.server, self.proxy, self._start = server, proxy, start
        self.prefix = f"test {next(_numbers)}/é/"
        self.url = f"s3://data/{self.prefix[:-1]}"

    def put(self, files):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: self.server.put(self.prefix + name, files[name]), files))
        return files

    def delete(self, name):
        self.server.delete(self.prefix + name)

    def upload(self, directory):
        self.server.upload(directory, self.prefix)

    def mount(self, *flags, **options):
        return self._start(self.url, *flags, **options)

    @contextlib.contextmanager
    def requests(self):
        """Gives those that were made in the block, by kind, once it has ended."""
        made, before = {"list": [], "get": [], "head": []}, len(self.proxy.requests)
        yield made
        for request in self.proxy.requests[before:]:
            made[request.kind].append(request)


def read_tree(root):
    """Each file's bytes, and None for each empty directory."""
    found = {}
    for directory, directories, names in os.walk(root, onerror=pytest.fail):
        above = os.path.relpath(directory, root)
        found |= {os.path.normpath(f"{above}/{name}"): (root / above / name).read_bytes() for name in names}
        if not directories and not names:
            found[above] = None
    return found
