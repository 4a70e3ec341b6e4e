"""Batches in a DataLoader and in tf.data."""

import numpy as np
import pytest
from scan_model import joined, make_table

import stoker

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork:DeprecationWarning"),
]

ROWS = 1003


@pytest.fixture
def store(tmp_path):
    store = stoker.Store(tmp_path / "table")
    store.persist(make_table(ROWS))
    return store


@pytest.mark.parametrize("split", ["contiguous", "files", "interleaved"])
def test_workers_divide_the_rows_of_their_rank(store, split):
    from torch.utils.data import DataLoader

    for rank in range(2):
        scan = store.batches(50, columns="id", rank=rank, world=2, split=split, framework="torch")
        reading = iter(scan)  # its threads are at work while the loader forks
        loader = DataLoader(scan, batch_size=None, num_workers=3, multiprocessing_context="fork")
        batches = list(loader)
        assert sorted(joined(batches, "id")) == list(joined(reading, "id"))
        assert len(batches) == len(loader)


def test_spawned_workers_give_the_same_sample_each_epoch(store):
    from torch.utils.data import DataLoader

    scan = store.batches(64, where="label != 0", subsample=0.5)
    loader = DataLoader(scan, None, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    wanted = joined(scan, "position")
    store.persist(make_table(10))
    for _ in range(2):
        assert np.array_equal(joined(loader, "position"), wanted)


def test_batches_made_in_a_worker_are_not_divided_again(store):
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Own(IterableDataset):
        def __iter__(self):
            return iter(store.batches(100, rank=get_worker_info().id, world=2))

    loader = DataLoader(Own(), None, num_workers=2, multiprocessing_context="fork")
    assert sorted(joined(loader, "id")) == list(range(ROWS))


def test_tf_data(store):
    scan = store.batches(100, where="x > 0", weights="w", bootstrap=True)
    dataset = scan.to_tensorflow().prefetch(2)
    assert dataset.element_spec["position"].shape.as_list() == [None, 3]
    for name in "position", "_weight":
        assert np.array_equal(joined(dataset.as_numpy_iterator(), name), joined(scan, name))
