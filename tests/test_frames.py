"""pandas, Polars and Arrow."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.oracle import answer, assert_close, assert_same_fit, exact_fit, sample

import gramfit as gf

X, y = sample(60)
CITY = np.array(["rome", "oslo", "lima"])[np.arange(60) % 3]
COLUMNS = {"a": X[:, 0], "city": CITY.tolist(), "b": X[:, 1]}
ENCODED = np.c_[X[:, 0], CITY == "oslo", CITY == "rome", X[:, 1]]


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def frame(request):
    return request.param


def test_names_categories_and_linear(frame):
    model = gf.fit(frame(COLUMNS), frame({"y": y})["y"], 2, linear="b")
    assert model.terms == ["a", "city[oslo]", "city[rome]", "b", "a^2"]
    exact = exact_fit(ENCODED, y, 2, linear=(1, 2, 3))
    assert_close(answer(model), exact.coef)
    assert "city[rome]" in model.summary()
    shuffled = {"note": ["x"] * 60, "b": X[:, 1], "city": CITY.tolist(), "a": X[:, 0]}
    assert_close(model.predict(frame(shuffled)), exact.fitted)
    assert_close(model.predict(frame({k: v[:1] for k, v in shuffled.items()})), exact.fitted[:1])


def test_float_columns_are_matched_by_name_and_arrays_by_position(frame):
    model = gf.fit(frame({"a": X[:, 0], "b": X[:, 1]}), y, 2)
    assert_close(model.predict(frame({"b": X[:, 1], "a": X[:, 0]})), model.predict(X))
    assert_close(gf.fit(X, y, 2).predict(frame({"p": X[:, 0], "q": X[:, 1]})), model.predict(X))


def test_missing_columns_and_unseen_levels_are_named(frame):
    model = gf.fit(frame(COLUMNS), y)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        model.predict(frame({"a": [1.0], "city": ["rome"]}))
    with pytest.raises(ValueError, match=r"'city'.*'kyiv'"):
        model.predict(frame({"a": [1.0], "city": ["kyiv"], "b": [1.0]}))
    with pytest.raises(TypeError, match="'a' of `X` must hold numbers"):
        model.predict(frame({"a": ["one"], "city": ["rome"], "b": [1.0]}))
    with pytest.raises(TypeError, match="must be a data frame"):
        model.predict(ENCODED)


@pytest.mark.parametrize(
    ("values", "sample_value"),
    [
        (["1", "2", "?"], "'\\?'"),
        (["1,5", "2,25", "3"], "'1,5'"),
        (["$1,200", "$30", "$4"], "'\\$1,200'"),
        (["1.5", "2", "3"], "'1.5'"),
        (["7", "n/a", "-", "7", "7"], "'n/a'"),
    ],
)
def test_numbers_that_arrived_as_text_are_refused(frame, values, sample_value):
    with pytest.raises(ValueError, match=f"'v'.*{sample_value}"):
        gf.fit(frame({"v": values}), np.arange(len(values)))


def test_gaps_in_every_kind_of_column(frame):
    def gap(values, row):
        return [None if k == row else value for k, value in enumerate(values)]

    days, flag, count = np.arange(60) ** 2 % 97, X[:, 1] > 0, np.arange(60) % 7
    columns = {
        "a": gap(X[:, 0].tolist(), 0),
        "count": gap(count.tolist(), 1),
        "flag": gap(flag.tolist(), 2),
        "day": gap([dt.date(1970, 1, 1) + dt.timedelta(int(k)) for k in days], 3),
        "city": gap(CITY.tolist(), 4),
    }
    table = frame(columns)
    for data in [table, table.convert_dtypes()] if frame is pd.DataFrame else [table]:
        model = gf.fit(data, y, missing="omit")
        exact = exact_fit(np.c_[X[:, 0], count, flag, days, ENCODED[:, 1:3]][5:], y[5:])
        assert_close(answer(model), exact.coef)
        assert_close(model.predict(data), np.r_[[np.nan] * 5, exact.fitted])
    with pytest.raises(ValueError, match="NaN at row 4, column 'city'"):
        gf.fit(frame({"city": columns["city"]}), y)


def test_dates_whatever_their_unit_or_zone():
    moments = pd.date_range("2020-01-01", periods=60, freq="7h")
    days = (moments - pd.Timestamp(0)) / pd.Timedelta(days=1)
    expected = gf.fit(days.to_numpy(), y, 2)
    zoned = moments.tz_localize("UTC").tz_convert("Asia/Tokyo")
    for when in (moments.as_unit("s"), moments.as_unit("ns"), zoned):
        table = pd.DataFrame({"when": when})
        for data in (table, pl.from_pandas(table), pa.table(table), when):
            assert_close(gf.fit(data, y, 2).predict(table), expected.predict(days), 1e-9)


def test_declared_orders_and_unused_levels():
    order = ["rome", "unused", "lima", "oslo"]
    for column in (
        pd.Series(pd.Categorical(CITY, order), name="c"),
        pl.Series("c", CITY, pl.Enum(order)),
    ):
        assert gf.fit(column, y).terms == ["c[lima]", "c[oslo]"]
    assert gf.fit(pl.Series("c", CITY, pl.Categorical), y).terms == ["c[oslo]", "c[rome]"]
    model = gf.fit(pd.DataFrame({"n": pd.Categorical(np.arange(60) % 3 * 5)}), y)
    assert model.terms == ["n[5]", "n[10]"]
    assert_close(model.predict(pd.DataFrame({"n": [10.0, 0.0]})), [y[2::3].mean(), y[::3].mean()])


def test_a_level_of_absent_rows_is_not_there(frame):
    kept = CITY != "lima"
    expected = gf.fit(frame({k: np.array(v)[kept] for k, v in COLUMNS.items()}), y[kept])
    assert_same_fit(gf.fit(frame(COLUMNS), y, weights=kept), expected)
    assert_same_fit(gf.fit(frame(COLUMNS), np.where(kept, y, np.nan), missing="omit"), expected)


def test_a_float32_column_keeps_its_own_rounding():
    celsius = X[:, 0] * 8 + 15
    table = pd.DataFrame({"c": celsius, "f": (celsius * 1.8 + 32).astype(np.float32)})
    with pytest.warns(gf.FitWarning, match="RANK_DEFICIENT"):
        gf.fit(table, y)


def test_several_targets(frame):
    model = gf.fit(X, frame({"u": y, "v": 2 * y}))
    assert model.targets == ["u", "v"]
    assert_close(model.predict(X), np.outer(gf.fit(X, y).predict(X), [1, 2]))
    assert_close(model.score(X, frame({"v": 2 * y, "u": y})), model.r2)
    assert "target v" in model.summary()
    assert gf.fit(X, frame({"u": y})).predict(X).shape == (60, 1)


def test_groups_from_a_column(frame):
    table = frame(COLUMNS)
    model = gf.fit(table["a"], y, groups=table["city"])
    assert_same_fit(model, gf.fit(X[:, 0], y, groups=CITY))
    assert model.groups.tolist() == ["lima", "oslo", "rome"]


def test_indexes_that_disagree_are_refused():
    table, series = pd.DataFrame(X), pd.Series(y)
    other = series.sample(frac=1, random_state=0)
    model = gf.fit(table, series, groups=CITY)
    for call in (
        lambda: gf.fit(table, other),
        lambda: gf.fit(X, series, weights=other.abs()),
        lambda: gf.fit(table, y, groups=other > 0),
        lambda: model.predict(table, groups=pd.Series(CITY, other.index)),
        lambda: gf.r2_score(series, other),
        lambda: gf.split_data(table, other),
        lambda: gf.coefficients(series, other),
        lambda: gf.compute_cost(table, other, [0, 0]),
    ):
        with pytest.raises(ValueError, match="different pandas indexes"):
            call()


def test_scalers_and_splits_return_the_kind_of_frame_given(frame):
    table = frame({"a": [1.0, 2.0, None, 3.0], "n": [10, 20, 30, 40]})
    scaler = gf.fit_scaler(table, "minmax")
    scaled = scaler.transform(frame({"n": [25], "a": [3.0]}))
    assert type(scaled) is type(table)
    assert pa.table(scaled).to_pydict() == {"n": [0.5], "a": [1.0]}
    assert pa.table(gf.normalize_z(table))["a"].to_pylist() == [-1, 0, None, 1]
    assert type(gf.normalize_z(table["n"])) is type(table["n"])
    parts = gf.split_data(table, table["n"], 0.5, seed=0)
    assert [type(part) for part in parts] == [type(table)] * 2 + [type(table["n"])] * 2
    assert np.array_equal(parts[1]["n"], parts[3])
    with pytest.raises(ValueError, match=r"not fitted on.*'z'"):
        scaler.transform(frame({"n": [25], "a": [3.0], "z": [0]}))


def test_pandas_keeps_its_index():
    table = pd.DataFrame(X, index=np.arange(60)[::-1] * 2)
    assert gf.normalize_z(table).index.equals(table.index)
    _, test, _, y_test = gf.split_data(table, table[0], seed=0)
    assert test.equals(table.loc[y_test.index])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [0.0, 1.0])
def test_a_stream_sorted_by_its_category(frame, intercept, ridge):
    options = {"degree": 2, "intercept": intercept, "ridge": ridge}
    for order in (np.argsort(CITY), np.argsort(CITY)[::-1]):
        accumulator = gf.Accumulator(**options)
        for rows in np.array_split(order, 7):
            accumulator.update(frame({k: np.array(v)[rows] for k, v in COLUMNS.items()}), y[rows])
        assert_same_fit(accumulator.fit(), gf.fit(frame(COLUMNS), y, **options))


def test_identifiers_and_lazy_frames_are_refused():
    with pytest.raises(ValueError, match="'id' of `X` has 20,000 levels"):
        gf.fit(pd.DataFrame({"id": [f"u{k}" for k in range(20_000)]}), np.ones(20_000))
    with pytest.raises(TypeError, match="lazy frame"):
        gf.fit(pl.DataFrame(COLUMNS).lazy(), y)


def test_an_arrow_batch_is_matched_by_name():
    model = gf.fit(pa.record_batch(COLUMNS), pa.array(y))
    turned = pa.record_batch(dict(reversed(COLUMNS.items())))
    assert_close(model.predict(turned), exact_fit(ENCODED, y).fitted)
    backed = pa.table({"city": pa.array(CITY).dictionary_encode()}).to_pandas(
        types_mapper=pd.ArrowDtype
    )
    assert gf.fit(backed, y).terms == ["city[oslo]", "city[rome]"]


def test_a_first_chunk_with_no_values_settles_no_types(frame):
    accumulator = gf.Accumulator(missing="omit")
    accumulator.update(frame({"a": [1.0], "city": [None], "b": [2.0]}), [3.0])
    assert_same_fit(accumulator.update(frame(COLUMNS), y).fit(), gf.fit(ENCODED, y))


def test_score_ignores_the_levels_of_absent_rows(frame):
    model = gf.fit(frame(COLUMNS), y, weights=CITY != "lima")
    assert_close(model.score(frame(COLUMNS), y, weights=CITY != "lima"), model.r2)


def test_periods_and_intervals_as_groups():
    years = pd.Series(pd.date_range("2020", periods=60, freq="MS")).dt.to_period("Y")
    for labels in (years, pd.cut(pd.Series(np.arange(60)), 5)):
        model = gf.fit(X, y, groups=labels)
        assert_close(model.predict(X, groups=labels)[:12], gf.fit(X[:12], y[:12]).predict(X[:12]))


def test_the_textbook_steps_read_frames_by_row_and_by_name():
    table = pd.DataFrame(X, columns=["a", "b"])
    assert_close(gf.coefficients(table, table * [2, 3])[1], [2, 3])
    assert_close(
        gf.compute_cost(table, y, pd.Series({"b": 0, "a": 1})), gf.compute_cost(X, y, [1, 0])
    )
    with pytest.raises(ValueError, match="different names"):
        gf.fit(pd.DataFrame(X, columns=[1, "1"]), y)


def test_a_stream_learns_names_from_its_first_frame():
    table, targets = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame({"u": y, "v": -y})
    accumulator = gf.Accumulator(axis=0).update(X, np.c_[y, -y]).update(table, targets)
    model = accumulator.update(table[["b", "a"]], targets[["v", "u"]]).fit()
    assert (model.terms, model.targets) == (["a", "b"], ["u", "v"])
    assert_close(model.coef, gf.fit(table, targets).coef)


@pytest.mark.many_shapes
@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"ridge": 1.0}, {"degree": 2}], ids=str
)
@pytest.mark.parametrize(("unit", "noise"), [(1, 1), (1e100, 1e-7)])
def test_many_levels_give_what_their_indicators_give(xp, options, unit, noise):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(60, size=900), rng.normal(9, 1, (900, 2))
    frame = pd.DataFrame(
        {
            "a": x[:, 0],
            "shop": pd.Series(codes, dtype="category").where(np.arange(900) % 50 > 0),
            "b": x[:, 1],
        }
    )
    y = unit * (codes % 7 + x.T + noise * rng.normal(size=(2, 900)))
    ones = (
        codes[:, None] == np.arange(options.keys().isdisjoint({"intercept", "ridge"}), 60)
    ) * 1.0
    dense, w = np.c_[x[:, 0], ones, x[:, 1]], (1.0 + codes % 3) * (np.arange(900) % 50 > 0)
    expected = gf.fit(dense, y, weights=w, linear=range(1, 1 + ones.shape[1]), **options)
    model = gf.fit(frame, xp.asarray(y), weights=1.0 + codes % 3, missing="omit", **options)
    coef, stderr = expected.coef.copy(), expected.stderr
    if "ridge" in options:
        # A ridge penalizes every level, and reports the differences from the first.
        coef[:, 2:61] -= coef[:, 1:2]
        coef, stderr = np.delete(coef, 1, axis=1), np.nan
    np.testing.assert_allclose(xp.host(model.coef), coef, atol=1e-9 * unit)
    np.testing.assert_allclose(xp.host(model.stderr), stderr, rtol=1e-6)
    np.testing.assert_allclose(
        model.predict(frame), np.where(w, expected.predict(dense), np.nan), rtol=1e-10
    )


def test_many_levels_of_which_one_outweighs_the_rest():
    rng, codes = np.random.default_rng(0), np.arange(1000) % 50
    effects = rng.normal(size=50)[codes]
    a, y = 1e4 * effects + 0.01 * rng.normal(size=1000), effects + rng.normal(size=1000)
    w, frame = (
        np.where(codes == 1, 1e12, 1.0) * rng.random(1000),
        pd.DataFrame({"c": pd.Categorical(codes), "a": a}),
    )
    within = [v - (np.bincount(codes, w * v) / np.bincount(codes, w))[codes] for v in (a, y)]
    slope = np.sum(w * within[0] * within[1]) / np.sum(w * within[0] ** 2)
    found = gf.fit(frame, y, weights=w).predict(frame)
    np.testing.assert_allclose(found, y - within[1] + slope * within[0], atol=1e-6)
