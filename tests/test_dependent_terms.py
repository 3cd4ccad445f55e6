"""Dependent terms are dropped in order, and booleans have no powers."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support.oracle import (
    answer,
    assert_close,
    assert_same_fit,
    exact_fit,
    least_norm,
    sample,
    terms,
    without,
)

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")

X, y = sample(120, 3)
FLAG = X[:, 2] > 0.5


def streamed(X, y, degree, **options):
    return gf.Accumulator(degree, **options).update(X[:50], y[:50]).update(X[50:], y[50:]).fit()


WAYS = {
    "fit": gf.fit,
    "stream": streamed,
    "descent": lambda *data, **options: gf.fit(*data, solver=gf.GradientDescent(), **options),
    "folds": lambda X, y, degree, **options: gf.cross_validate(X, y, [degree], **options).model,
}
CLOSE = X[:, :1] + X[:, 1:2] / 100
CASES = {
    "a flag": (np.c_[FLAG, X[:, 0]], 2, (), [2]),
    "a flag among correlated features": (np.c_[FLAG, X[:, 0], CLOSE], 2, (), [3]),
    "exclusive flags": (1.0 * np.c_[FLAG, X[:, 2] < 0], 2, (), [2, 3, 4]),
    "a sum": (np.c_[X[:, :2].round(), X[:, :2].round().sum(1)], 2, (), [2, 5, 7, 8]),
    "a square": (np.c_[(k := (9 * X[:, 0]).round()), k * k], 2, (), [2]),
    "a constant": (np.c_[X[:, 0], np.full(120, 0.1)], 2, (), [1, 3, 4]),
    "a linear copy, whose square is new": (np.c_[X[:, 0], X[:, 0]] + 3, 2, (0,), [1]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", CASES)
def test_the_rest_is_an_ordinary_fit(either_path, case, way):
    X, degree, linear, dropped = CASES[case]
    model, exact = (
        WAYS[way](X, y, degree, linear=linear),
        without(dropped, X, y, degree, linear=linear),
    )
    assert (np.flatnonzero(model.dropped).tolist(), model.status) == (
        dropped,
        gf.Status.RANK_DEFICIENT,
    )
    assert_close(answer(model), exact.coef, 1e-9)
    assert_close(model.stderr, exact.stderr[1:], 1e-8)
    assert_close(model.r2, exact.r2)
    elsewhere = X[:9] + 0.3
    assert_close(
        model.predict(elsewhere), terms(elsewhere, degree, linear) @ np.nan_to_num(exact.coef), 1e-8
    )


@pytest.mark.many_shapes
@pytest.mark.parametrize("case", CASES)
def test_on_every_backend_in_a_batch(xp, case):
    X, degree, linear, dropped = CASES[case]
    both = np.stack([X, sample(120, X.shape[1])[0]])
    model = gf.fit(xp.asarray(both), xp.asarray(y), degree, linear=linear)
    exact = [
        without(dropped, X, y, degree, linear=linear),
        exact_fit(both[1], y, degree, linear=linear),
    ]
    assert_close(answer(model), [fit.coef for fit in exact], 1e-9)
    assert_close(model.predict(xp.asarray(both)), [fit.fitted for fit in exact], 1e-9)


def test_a_flag_keeps_its_effect_and_the_dropped_term_is_named():
    table = pd.DataFrame({"flag": 1.0 * FLAG, "x": X[:, 0]})
    with pytest.warns(gf.FitWarning, match=r"RANK_DEFICIENT.*dropped.*: flag\^2\. .*: flag\.$"):
        model = gf.fit(table, 10 * table.flag + table.x, 2)
    assert_close(model.coef, [10, 1, np.nan, 0, 0])
    assert "dropped, and are NaN in `coef`: flag^2" in " ".join(model.summary().split())
    assert "nan" not in repr(model)


def test_plain_coefficients_hold_zero():
    twins, slope = X[:, [0, 0]], exact_fit(X[:, 0], y, intercept=False).coef[1]
    assert_close(gf.normal_equation(twins, y), [slope, 0])
    assert_close(PolynomialRegression(1, intercept=False).fit(twins, y).coef_, [slope, 0])


def test_a_group_of_one_row_has_no_slope():
    model = gf.fit([1, 2, 3], [1, 3, 7], groups=[0, 0, 1])
    assert_close(model.coef, [[2], [np.nan]])
    assert_close(model.predict([9, 9], groups=[0, 1]), [17, 7])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_booleans_have_products_but_no_powers(frame, way):
    columns = {"a": FLAG, "x": X[:, 0], "b": X[:, 1] > 0}
    model = WAYS[way](frame(columns), y, 3)
    assert model.terms == [
        "a",
        "x",
        "b",
        "a x",
        "a b",
        "x^2",
        "x b",
        "a x^2",
        "a x b",
        "x^3",
        "x^2 b",
    ]
    design = np.prod(np.stack(list(columns.values()), 1)[:, None] ** model.powers, axis=-1)
    assert_same_fit(model, gf.fit(design, y))


@pytest.mark.parametrize("n_flags", [1, 6])
def test_booleans_in_a_large_fit(xp, n_flags):
    X, y = sample(4000, 7)
    flags = X[:, :n_flags] > 0.5
    table = pd.DataFrame({"x": X[:, 6]} | dict(zip("abcdef", flags.T, strict=False)))
    model = gf.fit(table, y, 3, backend=xp.backend)
    design = np.prod(table.to_numpy(float)[:, None] ** model.powers, axis=-1)
    assert_same_fit(model, gf.fit(design, y))
    assert gf.fit(xp.asarray(X[:, :2] > 0), y, 5).terms == ["x0", "x1", "x0 x1"]


@pytest.mark.parametrize("ridge", [0.0, 1e-3])
@pytest.mark.parametrize("degree", [1, 2])
def test_large_tables_need_no_qr(degree, ridge):
    rng = np.random.default_rng(0)
    level, x = rng.integers(0, 4, 400_000), rng.normal(size=400_000)
    X, y = np.c_[np.eye(4)[level], x], level + x * x + rng.normal(size=400_000)
    model, reduced = gf.fit(X, y, degree, ridge=ridge), gf.fit(X[:, 1:], y, degree)
    assert model.method in (gf.Method.NORMAL, gf.Method.REFINED)
    assert_close(model.predict(X[:99]), reduced.predict(X[:99, 1:]), 1e-7 if ridge else 1e-10)


def test_columns_that_only_look_dependent_in_the_gram_matrix_are_kept():
    a, b = np.random.default_rng(0).normal(size=(2, 800_000))
    model = gf.fit(np.c_[a, a + 1e-10 * b], 1 + b)
    assert model.status == gf.Status.OK
    assert_close(model.coef, [-1e10, 1e10], 1e-5)


@pytest.mark.parametrize("way", ["fit", "gaps", "groups", "stream", "descent"])
def test_more_terms_than_rows_keep_least_norm_on_every_route(way):
    X, y = sample(160, 8)
    few, new = slice(0, 20), X[100:]
    if way == "gaps":
        found = gf.fit(X, np.where(np.arange(160) < 20, y, np.nan), 2, missing="omit").predict(new)
    elif way == "groups":
        found = gf.fit(X, y, 2, groups=np.arange(160) >= 20).predict(new, groups=[False] * 60)
    elif way == "stream":
        found = gf.Accumulator(2).update(X[:7], y[:7]).update(X[7:20], y[7:20]).fit().predict(new)
    else:
        found = WAYS[way](X[few], y[few], 2).predict(new)
    assert_close(found, least_norm(X[few], y[few], 2)(new), 1e-8)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_multiples_of_a_feature_that_a_linear_one_gives_are_kept():
    rng = np.random.default_rng(0)
    (a, b, noise), rare = rng.normal(size=(3, 300_000)), rng.integers(0, 2, 300_000)
    rare[7] = 2
    model = gf.fit(np.c_[a, 2 * a, b, rare], a * b + noise / 10, 2, linear=[0])
    assert np.array(model.terms)[model.dropped].tolist() == ["x1"]
    assert model.r2 > 0.98


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("intercept", [True, False])
def test_near_twins_times_a_flag_on_rows_where_they_agree(intercept, dtype):
    a, noise = np.random.default_rng(3).normal(size=(2, 100_000))
    X = np.c_[a, a, np.arange(100_000) % 5000 == 1].astype(dtype)
    X[[11, 222, 333], 1] += 1
    model = gf.fit(X, a + noise, 2, intercept=intercept)
    assert model.status == gf.Status.RANK_DEFICIENT
    design = gf.polynomial_features(X.astype(float), 2, bias=intercept)
    assert_close(
        model.predict(X), design @ np.linalg.lstsq(design, a + noise, rcond=1e-11)[0], 1e-8
    )


@pytest.mark.parametrize("order", [["t", "k"], ["k", "t"]])
def test_a_power_that_is_lost_beside_a_stand_in_for_the_constant_is_not_dependent(order):
    row = np.arange(80)
    frame = pd.DataFrame({"t": 1.7e9 + row, "k": np.array([*"pqr"])[row % 3]})[order]
    assert gf.fit(frame, (row - 40) ** 2, 2, intercept=False).status == gf.Status.INACCURATE


@pytest.mark.parametrize("origin", [0, 1e5, 1e6, 2e7, 4.2e8, 7.7e8])
def test_levels_in_place_of_the_intercept_give_its_fit_or_a_flag(origin):
    rng = np.random.default_rng(1)
    for _ in range(6):
        t, level = rng.integers(-50, 50, (2, 40)), rng.integers(3, size=40)
        y = ((t / 50) ** 4).sum(axis=0) + rng.normal(0, 0.1, 40)
        narrow = pd.DataFrame({"t": origin + t[0], "k": np.array([*"pqr"])[level]})
        wide = pd.DataFrame({"t": origin + t[0], "u": t[1], **{k: level == k for k in range(3)}})
        for frame in narrow, wide:
            expected, stream = gf.fit(frame, y, 4), gf.Accumulator(4, intercept=False)
            for model in gf.fit(frame, y, 4, intercept=False), stream.update(frame, y).fit():
                if model.status != gf.Status.INACCURATE or not origin:
                    assert_close(model.predict(frame), expected.predict(frame), 1e-3)
