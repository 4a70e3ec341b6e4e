import pytest


@pytest.fixture
def share(share):
    """These tests change the share's disk behind it, and few of them need it slow."""
    share.set(latency_ms=0, bandwidth=0, cache_seconds=0)
    return share
