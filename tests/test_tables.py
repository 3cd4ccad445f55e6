"""A model's table, its parts and its summary."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from support.oracle import assert_close, assert_same_fit, sample

import gramfit as gf


@pytest.fixture
def sales():
    X, y = sample(120, 2)
    days = [datetime.datetime(2020, 1, 1 + k % 2, tzinfo=datetime.UTC) for k in range(120)]
    return {"a": X[:, 0], "b": X[:, 1], "price": y, "town": ["u", "v", "w"] * 40, "day": days}


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("keys", [["town"], ["town", "day"]])
def test_a_table_joins_back_on_its_keys(sales, library, keys, tmp_path):
    frame = library(sales)
    if library is pl.DataFrame:
        frame = frame.cast({"town": pl.Enum(["w", "v", "u"])})
    select = frame.__getitem__ if library is pd.DataFrame else frame.select
    gf.fit(select(["a"]), frame["price"], groups=select(keys)).save(tmp_path / "model.npz")
    table = gf.load(tmp_path / "model.npz").table()
    assert type(table) is type(frame)
    joined = pl.DataFrame(
        table.merge(frame, on=keys) if library is pd.DataFrame else table.join(frame, keys)
    )
    assert len(joined) == 240
    assert joined.columns[: len(keys) + 7] == [
        *keys,
        "term",
        "coef",
        "stderr",
        "t",
        "pvalue",
        "lower",
        "upper",
    ]
    for _, part in joined.filter(term="a").group_by(keys):
        alone = gf.fit(part["a"], part["price"])
        assert_close(
            part.select("coef", "stderr", "lower", "upper").row(0),
            [*alone.coef, *alone.stderr, *alone.conf_int()[0]],
        )


def test_the_keys_of_other_batches(sales):
    frame = pd.DataFrame(sales)
    table = gf.fit(frame.a, frame[["b", "price"]], ridge=[[0], [2]]).table()
    assert table[["target", "ridge", "term"]].to_numpy().tolist()[3:5] == [
        ["price", 0, "a"],
        ["b", 2, "intercept"],
    ]
    cube = xr.DataArray(sample(9, 1, (2, 3))[1], {"lat": [10, 20]}, ("lat", "lon", "time"))
    model = gf.fit(np.arange(9.0), cube, axis="time")
    assert model.table().set_index(["lat", "lon", "term"]).coef[20, 2, "x0"] == model.coef[1, 2, 0]
    assert model[1].coef.dims == ("lon", "term")
    assert model[:, 1:].coef.lat.values.tolist() == [10, 20]
    assert model.cov.dims == ("lat", "lon", "row", "column")


@pytest.mark.many_shapes
def test_parts_of_a_batch(xp):
    X, y = sample(20, 2, (4, 3))
    model = gf.fit(xp.asarray(X), xp.asarray(y))
    for key in ((3, 1), 2, (slice(1, None), -1), (..., 0)):
        own = (..., 0, slice(None)) if key == (..., 0) else key
        assert_same_fit(model[key], gf.fit(X[:, 0] if own != key else X[key], y[own]))
    with pytest.raises(IndexError):
        model[4]


def test_parts_by_label(sales):
    frame = pd.DataFrame(sales)
    model = gf.fit(frame[["a"]], frame[["b", "price"]], groups=frame[["town", "day"]])
    rows = frame[(frame.town == "v") & (frame.day == frame.day[1])]
    alone = gf.fit(rows[["a"]], rows.price)
    assert_same_fit(model["price"]["v", frame.day[1]], alone)
    assert_same_fit(model["v", "2020-01-02"]["price"], alone)
    assert_close(model[1, 3].predict(rows), alone.predict(rows))
    assert model["b"][1:3].groups["town"].tolist() == ["u", "v"]
    by_number = gf.fit(frame.a, frame.b, groups=np.arange(120) % 3 + 1)
    assert by_number.loc[1].coef == by_number.coef[0]
    with pytest.raises(KeyError):
        by_number[0]


def test_a_summary_folds_levels_before_it_hides_terms(sales):
    frame = pd.DataFrame(sales).assign(street=pd.Categorical(np.arange(120) % 70))
    with pytest.warns(gf.FitWarning, match="cannot estimate"):
        model = gf.fit(frame[["street", "a", "b"]], frame.price, 2, errors="HC1")
    text = model.summary()
    assert all(
        part in text for part in ("street (69 terms)", "b^2", "Response price", "Errors HC1")
    )
    assert "baseline of street is 0" in text
    assert "more terms" not in text
    assert "street[69]" in model.summary(max_terms=None)
    assert "and 4 more terms" in model.summary(max_terms=3)


def test_a_summary_says_when_its_digits_cannot_reproduce_the_curve():
    year = np.linspace(1990, 2020, 50)
    assert "cannot reproduce" in " ".join(gf.fit(year, np.sin(year / 4), 4).summary().split())
    assert "reproduce" not in gf.fit(year - 2005, np.sin(year / 4), 4).summary()


@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"terms": ["x0^2", "x1 x2"]}])
@pytest.mark.usefixtures("either_path")
@pytest.mark.many_shapes
def test_slopes_without_their_errors(xp, options):
    X, y = sample(90, 3)
    X[:, 1] += 9 * X[:, 0]
    model = gf.fit(xp.asarray(X), xp.asarray(y), 1 if "terms" in options else 3, **options)
    assert_close(model.slope(xp.asarray(X), stderr=False), xp.host(model.slope(xp.asarray(X))[0]))


@pytest.mark.parametrize(
    "key",
    [
        lambda f: pd.cut(f.b, 3),
        lambda f: f.day.dt.date,
        lambda f: f.day.dt.tz_localize(None).dt.to_period("D"),
        lambda f: f.day.astype("category"),
    ],
    ids=["intervals", "dates", "periods", "category"],
)
def test_keys_of_pandas_own_classes_join_too(sales, key):
    frame = pd.DataFrame(sales).assign(key=key)
    assert len(frame.merge(gf.fit(frame.a, frame.price, groups=frame.key).table(), on="key")) == 240


def test_an_integer_that_names_another_target_is_refused():
    x = np.arange(5.0)
    model = gf.fit(x, pd.DataFrame({2: 2 * x, 1: x, 0: -x}))
    assert_close([model["2"].coef, model[1].coef], [[2], [1]])
    with pytest.raises(KeyError, match="both the label"):
        model[2]
