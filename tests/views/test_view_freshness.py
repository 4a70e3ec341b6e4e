"""By default, views follow what another node does to a store as files do."""

import os
import shutil

import numpy as np
from viewing import make_store, noise, same

from rig import wait_for


def test_a_store_that_is_made_anew_shows_at_the_next_open(share, mount, scratch):
    tables = [noise(100, 4, seed=seed) for seed in range(4)]
    for number, table in enumerate(tables):
        make_store(scratch / f"store{number}", table=table)
    root = mount(share.path).path
    for number, table in enumerate(tables):
        shutil.copytree(scratch / f"store{number}", share.disk / "store", dirs_exist_ok=True)
        assert same(np.load(root / "store/table.npy"), table)


def test_a_store_that_is_copied_among_files_in_use_shows_without_a_refresh(share, mount, scratch):
    table = noise(100, 4)
    make_store(scratch / "store", table=table)
    np.save(share.disk / "own.npy", table)
    root = mount(share.path, "--ttl", "1h").path
    assert os.listdir(root) == ["own.npy"]
    assert not (root / "table.npy").exists()
    shutil.copytree(scratch / "store", share.disk, dirs_exist_ok=True)
    wait_for(lambda: (root / "own.npy").read_bytes() and (root / "table.npy").exists(), "the view")
    assert same(np.load(root / "table.npy"), table)
