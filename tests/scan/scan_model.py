"""The rules of stoker-scan.h in NumPy."""

import math

import numpy as np

POISSON_BELOW = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(18)])


def splitmix(x):
    x = np.atleast_1d(np.asarray(x, np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def uniform(seed, salt, rows):
    key = splitmix(splitmix(seed) ^ np.uint64(salt))
    return (splitmix(key ^ np.arange(rows, dtype=np.uint64)) >> np.uint64(11)) / 2.0**53


def subsample(seed, share, rows):
    return uniform(seed, 1, rows) < share


def bootstrap(seed, rows):
    return np.searchsorted(POISSON_BELOW, uniform(seed, 2, rows), side="right")


def make_table(rows, seed=0):
    generator = np.random.default_rng(seed)
    return {
        "id": np.arange(rows),
        "x": generator.normal(size=rows).astype(np.float32),
        "w": generator.exponential(size=rows),
        "label": generator.integers(0, 5, rows, np.uint8),
        "position": generator.normal(size=(rows, 3)).astype(np.float16),
    }


def joined(batches, name):
    return np.concatenate([batch[name] for batch in batches] or [[]])
