"""Following the advice of an error message gives the right answer, which here is a slope of 2."""

import re

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose

import gramfit as gf
from gramfit._inputs import limits

rng = np.random.default_rng(0)
x, X, curves, cube = (rng.normal(size=shape) for shape in (12, (12, 3), (5, 12), (12, 3, 4)))
y, total, square = 2 * x + 1, 2 * X.sum(axis=1), np.outer(2 * x, np.ones(12)) + np.arange(12)
labels, wild, lazy = list("ab") * 6, np.r_[y[:-1], 99], da.from_array(x, 4)
table = pd.DataFrame({"x": x, "y": y, "shop": labels})
named = xr.DataArray(curves, {"time": range(12)}, ("place", "time"))
line, by_shop = gf.fit(x, y), gf.fit(x, y, groups=labels)
with_shop = gf.fit(table[["x", "shop"]], y)
unseen = pd.DataFrame({"x": [0.5, 0], "shop": ["a", "c"]})

# The text of the advice, the call that is refused, and the call that follows the advice.
ADVICE = [
    (
        "`x[..., None]`",
        lambda: gf.fit(curves, 2 * curves),
        lambda: gf.fit(curves[..., None], 2 * curves),
    ),
    ("`X.T`", lambda: gf.fit(X.T, total), lambda: gf.fit(X.T.T, total)),
    (
        "`y[..., 0]`",
        lambda: gf.fit(curves[..., None], 2 * curves[..., None]),
        lambda: gf.fit(curves[..., None], 2 * curves[..., None][..., 0]),
    ),
    ("`axis=0`", lambda: gf.fit(x, square[:, :3]), lambda: gf.fit(x, square[:, :3], axis=0)),
    ("`axis=0` or", lambda: gf.fit(x, square), lambda: gf.fit(x, square, axis=0)),
    (
        "`fit(np.moveaxis(x, 0, -1)[..., None], np.moveaxis(y, 0, -1))`",
        lambda: gf.fit(cube, 2 * cube, axis=0),
        lambda: gf.fit(np.moveaxis(cube, 0, -1)[..., None], np.moveaxis(2 * cube, 0, -1)),
    ),
    (
        "`a[:, None]`",
        lambda: gf.fit(x, [y] * 3, ridge=[0, 1e-12]),
        lambda: gf.fit(x, [y] * 3, ridge=np.array([0, 1e-12])[:, None]),
    ),
    (
        "`ridge[:, None]`",
        lambda: gf.fit(x, y, groups=[1] * 12, ridge=[0, 1e-12]),
        lambda: gf.fit(x, y, groups=[1] * 12, ridge=np.array([0, 1e-12])[:, None]),
    ),
    (
        "`.values`",
        lambda: gf.fit(x, y, ridge=xr.DataArray([0.0])),
        lambda: gf.fit(x, y, ridge=xr.DataArray([0.0]).values),
    ),
    (
        "`groups=`",
        lambda: gf.fit([x[:5], x[5:]], [y[:5], y[5:]]),
        lambda: gf.fit(x, y, groups=[0] * 5 + [1] * 7),
    ),
    (
        "`groups=table['shop']`",
        lambda: gf.fit(table.x, table.y, groups="shop"),
        lambda: gf.fit(table.x, table.y, groups=table["shop"]),
    ),
    (
        "`y.loc[X.index]`",
        lambda: gf.fit(table.x, table.y[::-1]),
        lambda: gf.fit(table.x, table.y[::-1].loc[table.x.index]),
    ),
    (
        "`y.to_numpy()`",
        lambda: gf.fit(table.x, pd.Series(y, x)),
        lambda: gf.fit(table.x, pd.Series(y, x).to_numpy()),
    ),
    (
        '`axis="time"`',
        lambda: gf.fit(named, 2 * named),
        lambda: gf.fit(named, 2 * named, axis="time"),
    ),
    (
        "`xr.align`",
        lambda: gf.fit(named[0], 2 * named[0, ::-1]),
        lambda: gf.fit(*xr.align(named[0], 2 * named[0, ::-1])),
    ),
    (
        'missing="omit"',
        lambda: gf.fit(x, np.r_[y[:-1], np.nan]),
        lambda: gf.fit(x, np.r_[y[:-1], np.nan], missing="omit"),
    ),
    (
        "dense array",
        lambda: gf.fit(scipy.sparse.csr_array(X), total),
        lambda: gf.fit(scipy.sparse.csr_array(X).toarray(), total),
    ),
    (
        "`weights=~model.outliers(X, y)`",
        lambda: gf.fit(x, wild, loss=gf.Huber(), errors="HC1"),
        lambda: gf.fit(
            x, wild, errors="HC1", weights=~gf.fit(x, wild, loss=gf.Huber()).outliers(x, wild)
        ),
    ),
    (
        "`.compute()`",
        lambda: gf.fit(lazy, y, solver=gf.GradientDescent()),
        lambda: gf.fit(lazy.compute(), y, solver=gf.GradientDescent()),
    ),
    (
        "`.compute_chunk_sizes()`",
        lambda: gf.fit(lazy[lazy < 9], y),
        lambda: gf.fit(lazy[lazy < 9].compute_chunk_sizes(), y),
    ),
    (
        "`.rechunk(-1)`",
        lambda: gf.fit(x, 2 * lazy, errors=gf.NeweyWest(1)),
        lambda: gf.fit(x, 2 * lazy.rechunk(-1), errors=gf.NeweyWest(1)),
    ),
    ("`update(X, y)`", lambda: gf.Accumulator().fit(), lambda: gf.Accumulator().update(x, y).fit()),
    ("degree=1", lambda: gf.fit(x, y, 0, linear=0), lambda: gf.fit(x, y, 1, linear=0)),
    (
        "as `model.terms` does",
        lambda: gf.fit(x, y, terms="x0*1"),
        lambda: gf.fit(x, y, terms=line.terms),
    ),
    (
        "as in '1'",
        lambda: gf.fit(pd.DataFrame(X, columns=[1, 2, 0]), total, linear=1),
        lambda: gf.fit(pd.DataFrame(X, columns=[1, 2, 0]), total, linear="1"),
    ),
    ("`[X]`", lambda: line.predict(0.5), lambda: line.predict([0.5])),
    (
        "`X[..., None]`",
        lambda: line.predict(np.full((2, 3), 0.5)),
        lambda: line.predict(np.full((2, 3), 0.5)[..., None]),
    ),
    (
        "pass `groups=`",
        lambda: by_shop.predict([0.5]),
        lambda: by_shop.predict([0.5], groups=["a"]),
    ),
    (
        'unseen="nan"',
        lambda: with_shop.predict(unseen),
        lambda: with_shop.predict(unseen, unseen="nan")[0],
    ),
    (
        "`weights` too",
        lambda: gf.fit(x, y, weights=2).influence(x, y),
        lambda: gf.fit(x, y, weights=2).influence(x, y, weights=2)[0].sum(),
    ),
    (
        "`loss=gf.Huber()`",
        lambda: line.outliers(x, wild),
        lambda: 2 * gf.fit(x, wild, loss=gf.Huber()).outliers(x, wild).sum(),
    ),
    ("Use `predict`", lambda: line.forecast([0.5]), lambda: line.predict([0.5])),
    ("`model.iloc`", lambda: gf.plot.effect(by_shop, table, "x0"), lambda: by_shop.iloc[0]),
]


@pytest.mark.parametrize(("advice", "refused", "advised"), ADVICE, ids=[case[0] for case in ADVICE])
def test_advice(advice, refused, advised):
    with pytest.raises((TypeError, ValueError), match=re.escape(advice)):
        refused()
    result = advised()
    assert_allclose(result.coef if isinstance(result, gf.Model) else result, 2, rtol=1e-6)


def test_advice_at_the_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LEVELS", 1)
    with pytest.raises(ValueError, match="pass it as `groups=`"):
        gf.fit(table[["x", "shop"]], y)
    assert_allclose(gf.fit(table[["x"]], y, groups=table.shop).coef, 2)
