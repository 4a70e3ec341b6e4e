import pytest
from graph_cases import Partitioner


@pytest.fixture
def partition(stoker, scratch):
    return Partitioner(stoker, scratch)
