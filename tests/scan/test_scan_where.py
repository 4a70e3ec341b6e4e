"""Conditions keep the rows that NumPy would."""

import operator
import random

import ml_dtypes
import numpy as np
import pytest
from scan_model import joined

import stoker

ROWS = 1300
BIG = 2**53


@pytest.fixture(scope="module")
def table():
    generator = np.random.default_rng(0)
    special = [np.nan, np.inf, -np.inf, 0, -0.0, 0.1, 1]
    return {
        "x": np.append(generator.normal(size=ROWS - 7), special).astype(np.float32),
        "y": np.append(special, generator.normal(size=ROWS - 7)),
        "n": generator.integers(-9, 10, ROWS),
        "small": generator.integers(-128, 128, ROWS, np.int8),
        "flag": generator.random(ROWS) < 0.5,
        "big": np.append(BIG + np.arange(ROWS - 2), [-(2**63), -1]),
        "hash": np.append(
            np.uint64(BIG) + np.arange(ROWS - 2, dtype=np.uint64), np.uint64([2**63, 2**64 - 1])
        ),
        "half": (np.arange(ROWS) / 10).astype(np.float16),
        "grid": generator.integers(0, 9, (ROWS, 2, 3), np.uint16),
        "one": np.arange(ROWS, dtype=np.int32).reshape(ROWS, 1),
        "1/größe `m`": np.arange(ROWS, dtype=np.uint32),
        "layer.größe": np.arange(ROWS, dtype=np.int16),
        "wave": np.zeros(ROWS, np.complex64),
    }


@pytest.fixture(scope="module")
def store(table, tmp_path_factory):
    store = stoker.Store(tmp_path_factory.mktemp("where"))
    store.persist(table)
    return store


def kept(store, where):
    return joined(store.batches(columns=[], where=where, row_ids=True), "_row").tolist()


def by_numpy(table, code):
    with np.errstate(all="ignore"):
        outcome = eval(code, {"np": np, "row": np.arange(ROWS), **table})
    return np.flatnonzero(np.broadcast_to(outcome, ROWS)).tolist()


SAME_IN_NUMPY = [
    *("flag", "~flag", "n", "x != x", "x == 0.1", "x <= 0.1", "y == 0.1", "half == 0.1", "half > 100.1"),
    *("(x > 0) & (y < 0) | flag", "-x ** 2 < -1", "2 ** 3 ** 2 > 500 + n * 2", "n - 2 - 3 > 0", "n / 2 > 1"),
    *("n % 3 == 1", "n % -3 == -1", "n // 2 == -1", "7 // n == 0", "y % 1 > 0.5", "y // 0.25 == -2"),
    *("big == 9007199254740993", "big > 2**53 + 1", "big // -1 < 0", "big == -9223372036854775808"),
    *(
        "hash == big",
        "hash > big",
        "big >= hash",
        "big != hash",
        "hash > -1",
        "hash % 10 == 5",
        "big < 2**63",
    ),
    *("hash == 0xffff_ffff_ffff_ffff", "hash >= 2**63", "y < 10**30", "x * 0.1 == 0.1"),
    *("abs(small + 0.5) > 100", "x > 1e-1", "x > .5", "x > 5.E-1", "flag == True", "1 < 2", "x ** 0.5 > 1"),
]
SPELLED_OTHERWISE = {
    "x > 0 and y < 0 or not flag": "(x > 0) & (y < 0) | ~flag",
    "x > 0 & y < 0 | flag": "(x > 0) & (y < 0) | flag",
    "x>0&&!(y<0)||n=3": "(x > 0) & ~(y < 0) | (n == 3)",
    "NOT n <> 3 AND flag = TRUE": "(n == 3) & flag",
    "\ufeff x\u00a0≥\t\u22121\r\n and n ≠ 0 and y ≤ inf ": "(x >= -1) & (n != 0) & (y <= np.inf)",
    "-1 < x <= 1": "(-1 < x) & (x <= 1)",
    "n in (1, -2, 3,) or n not in [-9, 9] and small in ()": "np.isin(n, [1, -2, 3])",
    "n not in (0)": "n != 0",
    "not n": "n == 0",
    "isnan(x) or not isfinite(y)": "np.isnan(x) | ~np.isfinite(y)",
    "max(x, y) > 1 or min(n, 0) == -9": "(np.maximum(x, y) > 1) | (n == -9)",
    "floor(x) == ceil(y)": "np.floor(x) == np.ceil(y)",
    "sqrt(n) > 2 and log(exp(y)) > 0.5": "(n > 4) & (y > 0.5)",
    "grid[1, 0] > grid[0][-1]": "grid[:, 1, 0] > grid[:, 0, -1]",
    "small * small > 1000": "small.astype(int) ** 2 > 1000",
    "flag + flag == 2": "flag",
    "one < 5 or layer.größe == 5": "row < 6",
    '`1/größe ``m``` == 7 or "1/größe `m`" = 8': "(row == 7) | (row == 8)",
    "(" * 64 + "flag" + ")" * 64: "flag",
    " or ".join(f"one == {2 * row}" for row in range(1000)): "row % 2 == 0",
}


def test_expressions(store, table):
    for where, code in (dict(zip(SAME_IN_NUMPY, SAME_IN_NUMPY, strict=True)) | SPELLED_OTHERWISE).items():
        assert kept(store, where) == by_numpy(table, code), where


def test_random_expressions(store, table):
    chance = random.Random(0)

    def number(depth):
        if depth == 0 or chance.random() < 0.2:
            return chance.choice(["x", "y", "n", "big"])
        operands = [number(depth - 1), chance.choice([number(depth - 1), "3", "-2", "0.1", "0"])]
        chance.shuffle(operands)
        return "({} {} {})".format(operands[0], chance.choice(["+", "-", "*", "/", "%"]), operands[1])

    def condition(depth):
        if depth == 0:
            return f"({number(3)} {chance.choice(['<', '<=', '==', '!=', '>', '>='])} {number(1)})"
        return (
            f"{chance.choice(['', '~'])}({condition(depth - 1)} {chance.choice('&|')} {condition(depth - 1)})"
        )

    for _ in range(300):
        where = condition(chance.randrange(3))
        assert kept(store, where) == by_numpy(table, where), where


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "bfloat16",
        *(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
    ],
)
def test_every_value_of_a_narrow_float_is_read_exactly(tmp_path, dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    values = np.resize(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}"), 66_000).view(dtype)
    store = stoker.Store(tmp_path / "table")
    store.persist({"v": values})
    with np.errstate(invalid="ignore"):
        exact = values.astype(np.float64)
    assert np.array_equal(joined(store.batches(weights="v"), "_weight"), exact, equal_nan=True)
    if "e8m0" not in dtype.name:
        for sign, compare in ("==", operator.eq), ("<", operator.lt):
            assert (
                kept(store, f"v {sign} 0.1")
                == np.flatnonzero(compare(exact, float(dtype.type(0.1)))).tolist()
            )


REFUSALS = {
    "": r"position 1 \(the end\): expected a value",
    "x > > 3": r'position 5 \("> 3"\): expected a value',
    "layer.größe >": r"position 14 \(the end\)",
    "(x > 1": r"position 7 .*expected '\)'",
    "x > 1)": "position 6 .*nothing to close",
    "x 1": "position 3 .*expected an operator",
    "x > 1,5": "position 6",
    "x > 1.2.3": "position 5 .*not a number",
    "x > 0 and and": "position 11 .*expected a value",
    "n > 0 and flg": "position 11 .*unknown column 'flg'; the nearest is 'flag'",
    "`x > 0": "position 1 .*not closed",
    "n == 'cat'": "position 6 .*no text",
    "x == nan": "isnan",
    "sin(x) > 0": "position 1 .*unknown function",
    "min(x) > 0": "expected ','",
    "n in (1 2)": "position 9",
    "n & 4 != 0": "position 3 .*conditions, not numbers",
    "grid > 0": "'grid' has 6 values.*2 indices",
    "grid[2, 0] > 0": "position 6 .*out of range",
    "grid[0, -4] > 0": "out of range",
    "grid[0, n] > 0": "expected an index",
    "x[0] > 0": "too many indices",
    "wave > 0": "C64",
    "x\udcff": "position 2.*UTF-8",
    "(" * 65 + "flag" + ")" * 65: "position 66 .*nests too deeply.*64",
    "-" * 60_000 + "x": "nests too deeply",
    "not " * 10_000 + "x": "nests too deeply",
    "x**" * 10_000 + "x": "nests too deeply",
    "abs(" * 10_000: "nests too deeply",
    "x+" * 10_000 + "x": "limit of 4096 operations",
    "x" + " " * 2**16: "limit of 64 KiB",
}


def test_what_does_not_parse_is_refused_with_its_position(store):
    for where, message in REFUSALS.items():
        with pytest.raises(stoker.UsageError, match=message):
            store.batches(where=where)
