"""Input with two readings is refused, and the advised call gives the right answer."""

import datetime

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import gramfit as gf

rng = np.random.default_rng(0)
i = np.arange(40.0)
x = np.cos(i)
y = 1 + 2 * x + np.sin(3 * i) / 4
t = pd.date_range("2020", periods=40)


@pytest.mark.parametrize("n_targets", [3, 4, 10])
def test_each_problem_of_a_batch_has_its_own_targets(xp, n_targets):
    X, W = rng.normal(size=(10, 30, 4)), rng.normal(size=(10, 4, n_targets))
    given, Y = xp.asarray(X), xp.asarray(X @ W)
    with pytest.raises(ValueError, match="pass `axis=1`"):
        gf.fit(given, Y)
    model = gf.fit(given, Y, axis=1)
    assert_allclose(xp.host(model.coef), W.mT)
    assert_allclose(xp.host(model.predict(given)), X @ W)
    assert_allclose(xp.host(model.score(given, Y)), 1)


def test_targets_of_a_batch_on_every_route(tmp_path):
    X, W = rng.normal(size=(5, 30, 2)), rng.normal(size=(5, 2, 5))
    Y, lazy = X @ W, da.from_array(X, (2, 15, 2))
    gf.fit(X, Y, axis=-2).save(tmp_path / "model.npz")
    stream = gf.Accumulator(axis=1).update(X[:, :9], Y[:, :9]).update(X[:, 9:], Y[:, 9:])
    for model in gf.load(tmp_path / "model.npz"), stream.fit(), gf.fit(lazy, Y, axis=1):
        assert_allclose(model.coef, W.mT)
        assert_allclose(model.predict(lazy).compute(), Y)
        assert_allclose(model.score(lazy, Y), 1)
        assert_allclose(model.predict(X[0]), X[0] @ W)
        assert_allclose(model[1:3].predict(X[1:3]), Y[1:3])
        assert_allclose(model[:, 2].predict(X), Y[..., 2])
        assert_allclose(model[2].predict(X[2]), Y[2])
        assert_allclose(model.slope(X, stderr=False)[:, 0], W.mT)
    assert_allclose(gf.rolling(X, Y, 9, axis=1).coef[:, :, -1], W.mT)
    with pytest.raises(ValueError, match="`axis=1` or `axis=-1`"):
        gf.fit(X[:, :5], Y[:, :5])


def test_an_integer_is_a_label_or_a_position():
    labels = i % 3 + 1
    model = gf.fit(x, labels * x, groups=labels.astype(int))
    with pytest.raises(KeyError, match=r"model.loc\[2\].*model.iloc\[2\]"):
        model[np.argmax(model.coef[:, 0])]
    with pytest.raises(KeyError, match="iloc"):
        model[0]
    found = model.iloc[np.argmax(model.coef[:, 0])], model.loc[2], model[3], model.iloc[-3]
    assert_allclose([part.coef[0] for part in found], [3, 2, 3, 1])
    assert_allclose(gf.fit(x, labels * x, groups=i % 3)[1].coef, [2])

    model = gf.fit(x, pd.DataFrame({1: x, 0: 2 * x}), groups=np.where(i % 2, "a", "b"))
    with pytest.raises(KeyError, match="one target"):
        model[0]
    assert_allclose([model.loc[0, "a"].coef, model.iloc[0, 0].coef], [[2], [1]])
    assert model.loc["a"].targets == ["1", "0"]
    with pytest.raises(TypeError, match="`iloc` takes integers"):
        model.iloc[:, "a"]
    with pytest.raises(TypeError, match="goes by position"):
        model.loc[0:1]


@pytest.mark.parametrize(
    "window", [np.timedelta64(3, "M"), pd.Timedelta(days=3), datetime.timedelta(3)]
)
def test_a_window_is_no_duration(window):
    with pytest.raises(TypeError, match="is the duration"):
        gf.rolling(t, y, window)


INDEXES = {
    "index": pd.Index(np.arange(40)[::-1] * 3),
    "day": t.tz_localize("Asia/Tokyo").rename("day"),
    "month": pd.period_range("2020-01", periods=40, freq="M", name="month"),
    "name": pd.Index([f"row {k}" for k in range(40)], name="name"),
    ("firm", "year"): pd.MultiIndex.from_product([["b", "a"], range(20)], names=["firm", "year"]),
}


@pytest.mark.parametrize("names", INDEXES, ids=str)
def test_a_rolling_table_joins_its_frame(names, tmp_path):
    frame = pd.DataFrame({"x": x, "y": y, "shop": list("ab") * 20}, INDEXES[names])
    model = gf.rolling(frame.x, frame.y, 5, groups=frame.shop)
    model.save(tmp_path / "model.npz")
    keys = [*np.atleast_1d(names), "shop"]
    for each in model, gf.load(tmp_path / "model.npz"):
        joined = frame.reset_index().merge(each.table().query("term == 'x'"), on=keys)
        assert_array_equal(joined.coef, model.coef[:, 0])
        assert each[30:].table()[keys].equals(each.table()[keys][60:].reset_index(drop=True))
        with pytest.raises(ValueError, match="in another order"):
            each.forecast(frame.x[::-1])
        assert_allclose(each.forecast(frame.x[::-1].loc[frame.index]), model.forecast(x))


def test_a_rolling_table_leaves_a_missing_group_missing():
    frame = pl.DataFrame({"x": x, "y": y, "shop": [None, *"abc" * 13]})
    model = gf.rolling(frame["x"], frame["y"], 5, groups=frame["shop"], missing="omit")
    assert model.table()["shop"][::2].to_list() == frame["shop"].to_list()


def test_every_window_at_every_row_is_refused_with_what_was_meant():
    long = np.linspace(0, 1, 400_000)
    model = gf.rolling(long, long**2, 2001, 2)
    with pytest.raises(MemoryError, match=r"\(rows, 1, features\)"):
        model.slope(long)
    slopes = model.slope(long[:, None, None], stderr=False)
    assert_allclose(slopes[2000:, 0, 0], 2 * long[2000:])
    assert_allclose(model.forecast(long, lag=0)[2000:], long[2000:] ** 2)


def test_a_dataset_of_a_date_and_a_number():
    frame = pd.DataFrame({"t": t, "x": x})
    dataset, target = frame.to_xarray(), xr.DataArray(y, {"index": frame.index})
    expected = gf.fit(frame, y)
    for model in gf.fit(dataset, target), gf.fit(dataset, y), gf.fit(dataset.chunk(10), target):
        assert_allclose(model.coef, expected.coef)
        for rows in frame, dataset[["x", "t"]], dataset.chunk(10):
            assert_allclose(model.predict(rows), expected.predict(frame))
        with pytest.raises(TypeError, match="holds numbers, but there were dates"):
            model.predict(dataset.assign(t=dataset.x))
    frame["t"] = pd.date_range("2020", periods=40, freq="min")
    assert_allclose(gf.fit(frame, y).predict(frame.to_xarray()), expected.predict(dataset))


def test_columns_that_are_named_like_terms():
    names = ["a", "b", "a^2", "a b", "intercept"]
    frame = pd.DataFrame(rng.normal(size=(40, 5)), columns=names)
    model = gf.fit(frame, y, 2)
    table = model.table().set_index("term")
    assert table.index.is_unique
    for term in ("intercept", "`intercept`", "a^2", "`a^2`", "a b", "`a b`^2"):
        assert_allclose(model.test(term)[1], table.pvalue[term])
    chosen = gf.fit(frame, y, terms=["`a^2`", "`a b` b"])
    assert_allclose(chosen.coef, gf.fit(np.c_[frame["a^2"], frame["a b"] * frame.b], y).coef)
    assert gf.fit(frame[["a b", "a^2"]], y).terms == ["a b", "a^2"]


@pytest.mark.parametrize("wrap", [np.asarray, lambda column: pd.DataFrame({"n": column, "x": x})])
def test_a_stream_s_boolean_column_takes_no_other_numbers(wrap):
    stream = gf.Accumulator(2).update(wrap(i % 2 == 0), y).update(wrap(i % 2), y)
    with pytest.raises(ValueError, match="boolean columns must be the same"):
        stream.update(wrap(i % 4), y)
    assert stream.fit().n_obs == 80


def test_targets_of_a_batch_under_several_ridges():
    X = rng.normal(size=(4, 20, 2))
    Y = X @ rng.normal(size=(4, 2, 4))
    model = gf.fit(X, Y, axis=1, ridge=np.array([0.0, 1])[:, None, None])
    assert_allclose([model.predict(X)[0], model[0].predict(X)], [Y, Y])
    assert_allclose(model[0].score(X, Y), 1)


@pytest.mark.parametrize(
    "index",
    [
        [*range(39), "total"],
        t.tz_localize("dateutil/Europe/London"),
        [np.nan] * 40,
        [datetime.time(0, k) for k in range(40)],
    ],
    ids=["mixed", "zone from a file", "missing", "objects"],
)
def test_a_rolling_fit_takes_any_index(index, tmp_path):
    model = gf.rolling(series := pd.Series(x, index), y, 5)
    assert series.index.isna().all() or (model.table()["index"][::2].array == series.index).all()
    model.save(tmp_path / "model.npz")
    assert_array_equal(gf.load(tmp_path / "model.npz").table().coef, model.table().coef)
    assert_allclose(model.forecast(pd.Series(x)), model.forecast(x))


def test_a_rolling_model_is_selected_by_its_index():
    model = gf.rolling(pd.Series(x, np.arange(40) + 10), y, 5)
    assert model.loc[20].coef == model.coef[10]
    assert gf.rolling(pd.Series(x, t), y, 5).loc[t[10]].coef == model.coef[10]


def test_a_dataset_refuses_dates_that_floats_cannot_tell_apart():
    frame = pd.DataFrame({"t": pd.date_range("2020", periods=40, freq="us"), "x": x})
    with pytest.raises(ValueError, match="pass durations"):
        gf.fit(frame.to_xarray(), i + x)
    frame["t"] -= frame.t[0]
    assert_allclose(gf.fit(frame.to_xarray(), i + x).coef, [8.64e10, 1])
