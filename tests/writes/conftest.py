"""Fixtures for tests that write through a mount."""

import pytest

pytest.register_assert_rewrite("writing", "checkpointing")

from writing import Node  # noqa: E402

from rig import Share  # noqa: E402


@pytest.fixture
def share(share):
    share.set(latency_ms=0, bandwidth=0)
    return share


@pytest.fixture
def start_node(mount, share):
    """Starts a Node in a mode: "through", "back", or "bare" for the share itself."""

    def start(mode, *flags, share=share, **options):
        return Node(mount, share, mode, flags, options)

    return start


@pytest.fixture
def node(start_node, mode):
    return start_node(mode)


@pytest.fixture
def back(start_node):
    return start_node("back")


@pytest.fixture
def local_disk(scratch):
    """A second simulated filesystem, to hold the cache directory. Ask for it before anything that mounts."""
    with Share(scratch / "local") as disk:
        disk.set(latency_ms=0, bandwidth=0)
        yield disk


@pytest.fixture
def start_on_local_disk(local_disk, start_node):
    def start(mode, *flags):
        return start_node(mode, *flags, cache=local_disk.path / "cache", env={"STOKER_TRUST_CACHE_DIR": "1"})

    yield start
    local_disk.heal()
