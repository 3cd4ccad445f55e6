"""A traced function gives what NumPy gives, or is refused."""

import itertools

import numpy as np
import pytest
from support import stand_in
from support.libraries import compiling_everything

from gramfit._devices import HOST, backend_named
from gramfit._fusing.launch import fused
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 7.9, 5e-324, 1e-310, 1e-42, 1e30, 1.7e308]
SPECIAL += [np.inf, -np.inf, np.nan]
A, B = np.array(list(itertools.product(SPECIAL, repeat=2))).T.copy()


def single(xp, a):
    return xp.astype(a, xp.float32)


def whole(xp, a):
    return xp.astype(xp.where(xp.abs(a) < 1e9, a, 0.0), xp.int64)


def flag(xp, a):
    return xp.astype(a > 0, xp.float64)


OPERATIONS = {
    **{
        name: lambda xp, a, b, name=name: getattr(xp, name)(a, b)
        for name in ("add", "subtract", "multiply", "divide")
    },
    **{
        name: lambda xp, a, _, name=name: getattr(xp, name)(a)
        for name in ("sqrt", "abs", "log", "isnan", "isfinite")
    },
    # Which of two zeros is the least is not defined, so their signs are left out.
    "minimum": lambda xp, a, b: xp.minimum(a, b) + 0.0,
    "maximum": lambda xp, a, b: xp.maximum(a, b) + 0.0,
    "min and max": lambda xp, a, b: xp.min(c := xp.stack([a, b]), axis=0) - xp.max(c, axis=0) + 0.0,
    "comparisons": lambda xp, a, b: xp.stack([a < b, a <= b, a > b, a >= b, a == b, a != b]),
    "logic": lambda xp, a, b: xp.stack([(a > 0) & (b > 0), (a > 0) | (b > 0), ~(a > 0)]),
    "all and any": lambda xp, a, b: xp.all(c := xp.stack([a, b]), axis=0) | ~xp.any(c, axis=0),
    "negative and square": lambda xp, a, b: xp.stack([-a, b**2]),
    "constants": lambda xp, a, _: xp.stack([a * 0, 0 / a, a + 0, a - 0, 0 - a, a * 1, a + -0.0]),
    "zeros": lambda xp, a, b: xp.stack([a * 0.0, a * -0.0, xp.zeros_like(b) * a, a / 0.0]),
    "where": lambda xp, a, b: xp.stack([xp.where(a > b, a, b), xp.where(a > b, 0.0, -0.0)]),
    "where on numbers": lambda xp, a, b: xp.where(a, 1.0, b),
    "masks": lambda xp, a, b: xp.stack(
        [xp.where(a > 0, b, 0.0) * xp.sqrt(flag(xp, a)), flag(xp, a) * b, 1 / flag(xp, a)]
    ),
    "to bool": lambda xp, a, _: xp.astype(a, xp.bool),
    "to integer": lambda xp, a, _: 1 / xp.astype(whole(xp, a), xp.float64),
    "integers": lambda xp, a, b: whole(xp, a) - xp.maximum(whole(xp, b), 1) + 3,
    "count": lambda xp, a, b: xp.sum(xp.stack([a > 0, b > 0, a > b]), axis=0),
    "to float32": lambda xp, a, _: xp.astype(single(xp, a), xp.float64),
    "float32": lambda xp, a, b: xp.astype((single(xp, a) + 0.1) / single(xp, b), xp.float64),
    "mixed types": lambda xp, a, b: xp.stack([whole(xp, a), b]),
}


@pytest.fixture(params=["cpu", "cuda"])
def bk(request, monkeypatch, pytestconfig):
    monkeypatch.delenv("GRAMFIT_DISABLE_JIT", raising=False)
    if request.param == "cpu":
        pytest.importorskip("llvmlite")
        with compiling_everything():
            yield HOST
    elif pytestconfig.has_real_cupy or not stand_in.kernels.COMPILER:
        pytest.skip("needs the stand-in and a C compiler")
    else:
        with stand_in.installed():
            yield backend_named("cupy")


def on_values(a, b, *, operation, bk):
    return operation(bk.xp, a, b)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_on_special_values(bk, name):
    with np.errstate(all="ignore"):
        expected = OPERATIONS[name](np, A, B)
    found = fused(on_values, *map(bk.from_numpy, (A, B)), operation=OPERATIONS[name], bk=bk)
    found = bk.to_numpy(found)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=5e-16 * (name == "log"), atol=0)
    is_number = expected == expected
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))


def test_logarithms_over_the_whole_range(bk):
    rng = np.random.default_rng(0)
    x = np.r_[2.0 ** rng.uniform(-1074, 1024, 5000), 1 + rng.normal(0, 1e-3, 5000)]
    found = fused(on_values, *[bk.from_numpy(x)] * 2, operation=OPERATIONS["log"], bk=bk)
    np.testing.assert_allclose(bk.to_numpy(found), np.log(x), rtol=7e-16)


def added_in_place(xp, a, b):
    a += b
    return a


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (lambda xp, a, b: a if a > b else b, "a branch on a value"),
        (lambda xp, a, b: a * float(b), "a value on the host"),
        (lambda xp, a, b: a * np.asarray(b), "a value on the host"),
        (lambda xp, a, b: xp.exp(a), "xp.exp"),
        (lambda xp, a, b: a**3, "a power"),
        (lambda xp, a, b: a // b, "floordiv"),
        (lambda xp, a, b: xp.astype(a, xp.int8), "a cast from float64 to int8"),
        (lambda xp, a, b: (a > 0) + (b > 0), "add on bool"),
        (lambda xp, a, b: whole(xp, a) & whole(xp, b), "logical_and on int64"),
        (lambda xp, a, b: whole(xp, a) * whole(xp, b), "multiply on int64"),
        (lambda xp, a, b: xp.take(a, whole(xp, b)), "an index that depends on the data"),
        (added_in_place, "an update in place"),
    ],
)
def test_what_a_kernel_cannot_express_is_refused(bk, monkeypatch, operation, reason):
    monkeypatch.setenv("GRAMFIT_STRICT_JIT", "1")
    with pytest.warns(RuntimeWarning, match=reason):
        assert fused(on_values, *map(bk.from_numpy, (A, B)), operation=operation, bk=bk) is None


def total(rows, combine=lambda a, b: a + b, keep=lambda tile: None):
    def of_tile(tile, _):
        keep(tile)
        return rows.bk.xp.sum(tile.y, axis=-1)

    return reduce_tiles(rows, tile_grid(rows, 1), of_tile, combine)


def leaking(rows):
    tiles = []
    return total(rows, keep=tiles.append) + tiles[0].y[:, 0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda rows: total(rows) / rows.n_rows, "the row count"),
        (lambda rows: total(rows) * (rows.n_rows > 5), "the row count"),
        (lambda rows: total(rows) * float(rows.x.operand.n_rows), "the row count"),
        (lambda rows: total(rows, lambda a, b: a + 2 * b), "combines rows by other than a sum"),
        (leaking, "a row's value after the pass"),
    ],
)
def test_a_pass_that_depends_on_its_tiles_is_refused(bk, monkeypatch, function, reason):
    monkeypatch.setenv("GRAMFIT_STRICT_JIT", "1")
    y = bk.from_numpy(np.arange(40.0)[None, :])
    rows = Rows.of_tile(Tile(y[None, ...], y, None), bk)
    assert bk.to_numpy(fused(total, rows)).tolist() == [780]
    with pytest.warns(RuntimeWarning, match=reason):
        assert fused(function, rows) is None
