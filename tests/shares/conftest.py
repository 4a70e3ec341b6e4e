"""Tests that ask for `source` run on every kind of source, or on those of their `sources` mark.

Those on NFS need the guest's kernel. `tools/guest pytest tests/shares` runs them alone, and plain pytest all
the others.
"""

import os

import pytest
from sources import KINDS, NFS, open_source

from mounting import checked_mounts

# The emulator is slow, so by default each version of NFS runs either with root squash or without.
SPARED = () if os.environ.get("STOKER_TEST_EVERY_SOURCE") else ("nfs3", "nfs4-squashed")
USUAL_KINDS = [kind for kind in KINDS if kind not in SPARED]


def pytest_generate_tests(metafunc):
    if "source" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("sources")
        kinds = mark.args if mark else USUAL_KINDS
        assert set(kinds) <= set(KINDS)
        cases = [pytest.param(kind, marks=[pytest.mark.guest] * (kind in NFS)) for kind in kinds]
        metafunc.parametrize("source", cases, indirect=True)


@pytest.fixture
def source(request, scratch):
    cached = request.node.get_closest_marker("uncached") is None
    with open_source(request.param, scratch, cached=cached) as opened:
        yield opened


@pytest.fixture
def mount(scratch, source):
    """As the `mount` of other tests, but it ends before `source`."""
    with checked_mounts(scratch) as start:
        yield start
        source.heal()
