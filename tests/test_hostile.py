"""Data on which other tools return wrong numbers in silence."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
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
from gramfit import Status

rng = np.random.default_rng


def flagged(*args, match, **options):
    with pytest.warns(gf.FitWarning, match=match) as caught:
        model = gf.fit(*args, **options)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    return model


def test_float32_far_from_the_origin(xp):
    X = rng(0).normal([1000, 0], 1, (1_000_000, 2)).astype(np.float32)
    y = (X.astype(float) @ [2, 1] - 2000).astype(np.float32)
    assert_allclose(answer(gf.fit(xp.asarray(X), xp.asarray(y))), [-2000, 2, 1], rtol=1e-7)


@pytest.mark.many_shapes
@pytest.mark.parametrize(
    ("scales", "y_scale"),
    [
        ((1e7, 1), 1),
        ((1e200, 1e-200), 1),
        ((1e-170, 1e-165), 1e-160),
        ((1e300, 1e160), 1e290),
        ((1, 1), 1e-200),
    ],
)
def test_units_change_nothing(xp, either_path, scales, y_scale):
    X = rng(1).normal(size=(100, 2))
    clean = 1 + X @ [2, 3]
    fit = lambda y: gf.fit(xp.asarray(X * scales), xp.asarray(y * y_scale))  # noqa: E731
    assert_allclose(
        answer(fit(clean)), np.array([1, 2 / scales[0], 3 / scales[1]]) * y_scale, rtol=1e-12
    )
    noisy = clean + rng(2).normal(size=100)
    model, exact = fit(noisy), exact_fit(X, noisy)
    assert_allclose(
        gf.to_numpy(model.coef / model.stderr), (exact.coef / exact.stderr)[1:], rtol=1e-10
    )
    assert_allclose(float(model.residual_std), exact.residual_std * y_scale, rtol=1e-10)
    assert_allclose(float(model.score(X * scales, noisy * y_scale)), exact.r2, rtol=1e-10)


@pytest.mark.parametrize("factor", [1e-300, 1e300])
def test_the_size_of_the_weights_changes_nothing(either_path, factor):
    X, y = sample(50)
    w = rng(3).uniform(1, 5, 50)
    model, exact = gf.fit(X, y, 2, weights=w * factor), exact_fit(X, y, 2, weights=w)
    assert_close(answer(model), exact.coef)
    assert_close(model.stderr, exact.stderr[1:])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_coefficients_beyond_the_range_of_floats_are_flagged(either_path, scale):
    x = np.linspace(1, 2, 20)
    model = flagged(x * scale, x**2, 2, match="INACCURATE")
    assert_close(model.predict(x * scale), x**2)


def test_calendar_years(xp):
    year = np.arange(1990.0, 2026)
    y = (year - 2008) ** 3 - 100 * (year - 2008)
    model = gf.fit(xp.asarray(year), xp.asarray(y), 3)
    assert_close(model.predict(xp.asarray(year)), y, 1e-14)
    assert_allclose(
        answer(model), [-(2008.0**3) + 200800, 3 * 2008**2 - 100, -3 * 2008, 1], rtol=1e-12
    )


def test_timestamps(either_path):
    k = np.arange(60)
    for x in (1.8e9 + k, 1_800_000_000 + k):
        assert_allclose(answer(gf.fit(x, 3 + k / 2)), [3 - 0.9e9, 0.5], rtol=1e-13)


@pytest.mark.parametrize("n_rows", [60, 300_000])
@pytest.mark.many_shapes
def test_a_full_one_hot_block(xp, n_rows):
    if xp.compiles and n_rows > 60:
        n_rows = 6000
    level = rng(4).integers(0, 4, n_rows)
    X = np.c_[np.eye(4)[level], rng(5).normal(size=n_rows)]
    y = level + 2 * X[:, 4] + rng(6).normal(size=n_rows)
    model = flagged(xp.asarray(X), xp.asarray(y), match="RANK_DEFICIENT")
    assert int(model.rank) == 5
    assert xp.host(model.dropped).tolist() == [False, False, False, True, False]
    reduced = gf.fit(np.delete(X, 3, axis=1), y)
    assert_close(answer(model), np.insert(answer(reduced), 4, np.nan))
    assert_close(model.predict(X), reduced.predict(np.delete(X, 3, axis=1)))
    assert_close(model.stderr, np.insert(reduced.stderr, 3, np.nan))
    assert_close(model.intercept_stderr, reduced.intercept_stderr)


@pytest.mark.many_shapes
@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("center", [15, 1000])
def test_celsius_and_fahrenheit_in_float32(xp, either_path, degree, center):
    celsius = rng(7).normal(center, 8, 500).astype(np.float32)
    X = np.c_[celsius, celsius * np.float32(1.8) + np.float32(32)]
    y = (2 * celsius + rng(8).normal(size=500)).astype(np.float32)
    model = flagged(xp.asarray(X), xp.asarray(y), degree, match="RANK_DEFICIENT")
    assert int(model.rank) == degree + 1
    assert_close(model.predict(X), exact_fit(celsius, y, degree).fitted, 1e-6)
    assert np.array_equal(xp.host(model.dropped), model.powers[:, 1] > 0)
    assert_allclose(answer(model)[~np.isnan(answer(model))], exact_fit(celsius, y, degree).coef)


def test_high_powers_of_a_float32_feature_are_independent():
    year = np.linspace(1950, 2025, 400, dtype=np.float32)
    y = np.sin(year / 5)
    assert_close(gf.fit(year, y, 14).predict(year), exact_fit(year, y, 14).fitted, 1e-6)


@pytest.mark.many_shapes
def test_columns_that_differ_by_1e_8(xp, either_path):
    a, b = rng(9).normal(size=(2, 300))
    X = np.c_[a, a + 1e-8 * b]
    y = 1 + X @ [2, 3]
    model = gf.fit(xp.asarray(X), xp.asarray(y))
    assert int(model.rank) == 3
    assert_close(answer(model), exact_fit(X, y).coef, 2e-8)


def test_integers_do_not_overflow(xp):
    x = np.array([1, 300, 70000])
    assert xp.host(gf.polynomial_features(xp.asarray(x), 4))[2, 3] == 2.401e19
    x = np.array([1, 300, 70000, 20000, 50000, 35000], dtype=np.int32)
    model = gf.fit(xp.asarray(x), xp.asarray(x.astype(float) ** 4), 4)
    assert_allclose(xp.host(model.predict(xp.asarray(x)))[2], 2.401e19, rtol=1e-13)


def test_a_row_of_weight_zero_is_not_there(xp):
    w = xp.asarray([1, 3, 0, 2, 1])
    for x2, y2 in ((2, 1), (np.nan, np.inf), (1e300, -1e300)):
        model = gf.fit(xp.asarray([0.0, 1, x2, 3, 4]), xp.asarray([0.0, 2, y2, 5, 3]), weights=w)
        assert_allclose(answer(model), [79 / 90, 89 / 90], rtol=1e-13)
        errors = [float(model.intercept_stderr), float(model.stderr[0])]
        assert_allclose(errors, [1.1871, 0.51634], rtol=5e-5)
        assert int(model.n_obs) == 4


def test_masked_rows_are_not_there(either_path):
    X, y = sample(30)
    expected = gf.fit(X[3:], y[3:], 2)
    X[0, 1], y[1] = np.inf, np.nan
    rows = np.arange(30)
    masked = (np.ma.masked_invalid(X), np.ma.array(y, mask=rows == 1))
    assert_same_fit(gf.fit(*masked, 2, weights=np.ma.array(np.ones(30), mask=rows == 2)), expected)


@pytest.mark.many_shapes
def test_targets_with_different_gaps(xp):
    x = np.arange(10.0)
    y = np.stack([1 + 2 * x, 3 - x, np.full(10, np.nan)])
    y[0, :3] = y[1, 6:] = np.nan
    model = gf.fit(xp.asarray(x), xp.asarray(y), missing="omit")
    flagged(x, y[[2, 2]], missing="omit", match="2 of 2 problems ended NO_DATA")
    assert_close(answer(model), [[1, 2], [3, -1], [np.nan, np.nan]], 1e-14)
    assert xp.host(model.status).tolist() == [Status.OK, Status.OK, Status.NO_DATA]
    assert xp.host(model.n_obs).tolist() == [7, 6, 0]
    assert np.isnan(xp.host(model.predict(xp.asarray(x)))[2]).all()


@pytest.mark.many_shapes
@pytest.mark.parametrize("constant", [0.0, 0.1, 1e30])
def test_constant_x_stays_with_its_problem(xp, either_path, constant):
    x = rng(10).normal(size=(70, 12))
    x[5] = constant
    y = 1 + 2 * x
    y[5] = np.arange(12)
    model = flagged(
        xp.asarray(x[..., None]), xp.asarray(y), 2, match="1 of 70 problems ended RANK_DEF"
    )
    assert np.flatnonzero(xp.host(model.status)).tolist() == [5]
    assert_close(
        answer(model),
        np.where(np.arange(70)[:, None] == 5, [5.5, np.nan, np.nan], [1, 2, 0]),
        1e-12,
    )


def test_a_column_that_is_constant_but_for_rounding():
    x = rng(11).normal(size=50)
    X = np.c_[x, np.where(x > 0, 0.1 + 0.2, 0.3)]
    y = x + np.sign(x)
    assert_close(answer(flagged(X, y, match="RANK_DEFICIENT")), [*exact_fit(x, y).coef, np.nan])


@pytest.mark.parametrize("wild", ["x", "y", None])
def test_a_wild_first_row_or_sorted_x(small_tiles, wild):
    x = np.sort(rng(12).lognormal(size=3000))
    y = 1 + x + rng(13).normal(size=3000)
    if wild:
        {"x": x, "y": y}[wild][0] = 1e6 if wild == "x" else 1e12
    order, exact = rng(14).permutation(3000), exact_fit(x, y, 2)
    for rows in (slice(None), order):
        model = gf.fit(x[rows], y[rows], 2)
        assert_close(model.predict(x), exact.fitted)
        assert_allclose(answer(model), exact.coef, rtol=1e-6)


@pytest.mark.parametrize("n_rows", [200, 200_000])
def test_tiny_noise_is_measured(xp, n_rows):
    X, noise = rng(15).normal(size=(n_rows, 2)), 1e-9 * rng(16).normal(size=n_rows)
    model = gf.fit(xp.asarray(X), xp.asarray(1 + X @ [2, 3] + noise))
    assert_allclose(float(model.residual_std), gf.fit(X, noise).residual_std, rtol=1e-6)


@pytest.mark.many_shapes
def test_no_intercept_means_no_shift(xp, either_path):
    x = np.linspace(1000, 1010, 40)
    y = np.cos(x)
    model, exact = (
        gf.fit(xp.asarray(x), xp.asarray(y), 3, intercept=False),
        exact_fit(x, y, 3, intercept=False),
    )
    assert_allclose(answer(model), exact.coef, rtol=1e-9)
    assert_close(model.r2, exact.r2, 1e-9)


def test_a_target_seen_on_a_small_part_of_the_range():
    t = np.arange(500.0)
    y = rng(17).normal(size=(30, 500))
    y[4, 12:] = np.nan
    model = gf.fit(t, y, 4, missing="omit")
    assert_allclose(answer(model)[4], exact_fit(t[:12], y[4, :12], 4).coef, rtol=1e-9)
    assert_close(model.predict(t)[5], exact_fit(t, y[5], 4).fitted)


@pytest.mark.parametrize("value", [0.0, 0.1, -3e200, 1e-300])
def test_constant_y(either_path, value):
    model = gf.fit(sample(33)[0], np.full(33, value), 2)
    assert answer(model).tolist() == [value, 0, 0, 0, 0, 0]
    assert (model.r2, model.residual_std, model.status) == (1, 0, Status.OK)


def test_too_few_rows(either_path):
    point = flagged([2.0], [5.0], match="RANK_DEFICIENT")
    assert_close(answer(point), [5, np.nan], 0)
    assert np.isnan(point.slope([2.0])).all()
    line = gf.fit([1, 3], [2, 6])
    assert_close(answer(line), [0, 2], 1e-15)
    assert np.isnan(line.stderr).all()
    x, y = np.array([1.0, 2, 4]), np.array([3.0, -1, 2])
    assert_close(answer(flagged(x, y, 5, match="RANK_DEFICIENT")), without([2, 3, 4], x, y, 5).coef)
    assert_close(flagged(x + 2000, y, 8, match="RANK_DEFICIENT").predict(x + 2000), y)


def test_powers_of_a_two_valued_feature(either_path):
    X, y = sample(80)
    for low, high in ((0, 1), (-1, 1), (3, 7)):
        X[:, 1] = np.where(np.arange(80) % 3, low, high)
        model = flagged(X, y, 3, match="RANK_DEFICIENT")
        assert model.rank == 7
        exact = without([4, 7, 8], X, y, 3)
        assert_close(answer(model), exact.coef)
        assert_close(model.stderr, exact.stderr[1:])


def test_a_ridge_makes_dependent_terms_unique(either_path):
    x, y = sample(50, 1)
    X = np.c_[x, x, 1 - x]
    assert_close(answer(gf.fit(X, y, 2, ridge=1e-3)), exact_fit(X, y, 2, ridge=1e-3).coef, 1e-9)


@pytest.mark.parametrize("degree", [2, 3, 5])
def test_a_ridge_far_from_the_origin(either_path, degree):
    year = np.arange(1990.0, 2026)
    y = np.sin(year / 7)
    assert_close(
        gf.fit(year, y, degree, ridge=1.0).predict(year),
        exact_fit(year, y, degree, ridge=1.0).fitted,
        1e-9,
    )


@pytest.mark.parametrize(
    "form",
    [
        lambda a: np.repeat(a, 2, axis=0)[::2],
        lambda a: a[::-1].copy()[::-1],
        np.asfortranarray,
        lambda a: a.astype(">f8"),
        lambda a: a.astype(">i4"),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(np.longdouble),
        lambda a: a.astype(np.uint8),
        lambda a: a.astype(object),
        lambda a: a.tolist(),
        np.ma.array,
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_data_as_users_hold_it(xp, form, weighted):
    X, y, w = (rng(18).integers(1, 200, shape).astype(float) for shape in ((40, 2), 40, 40))
    y = y[::-1].copy()
    model = gf.fit(form(X), form(y), 3, weights=form(w) if weighted else None, backend=xp.backend)
    assert_close(answer(model), exact_fit(X, y, 3, weights=w if weighted else None).coef)
    assert_close(model.predict(form(X)), model.predict(X), 1e-3)


@pytest.mark.many_shapes
@pytest.mark.parametrize("n_rows", [250, 3000, 200_000])
@pytest.mark.parametrize("n_levels", [2, 7, 30])
@pytest.mark.many_rows
def test_rounding_on_sorted_indicators_does_not_hide_their_dependence(xp, n_rows, n_levels):
    level = np.sort(rng(n_levels).integers(0, n_levels, n_rows))
    X = xp.asarray(0.7 * np.eye(n_levels)[level])
    for y in (level, np.stack([level, -level])):
        model = flagged(X, xp.asarray(y), match="RANK_DEFICIENT")
        assert (xp.host(model.rank) == n_levels).all()


def test_booleans(xp):
    x = np.array([True, False, True, False])
    model = gf.fit(xp.asarray(x), xp.asarray(~x), weights=xp.asarray(np.ones(4, dtype=bool)))
    assert_close(answer(model), [1, -1], 1e-15)


@pytest.mark.parametrize("unit", ["M", "D", "h", "s", "ms", "ns"])
def test_dates_are_days_since_1970(unit):
    months = np.arange("2020-01", "2023-01", dtype="M8[M]")
    days = months.astype("M8[D]").astype(float)
    dates = months.astype(f"M8[{unit}]")
    dates[3] = np.datetime64("NaT", unit)
    model = gf.fit(dates, 5 + 2 * days, missing="omit")
    assert_allclose(answer(model), [5, 2], rtol=1e-11)
    assert_close(model.predict(months.astype("M8[D]").tolist()), 5 + 2 * days)


@pytest.mark.many_shapes
@pytest.mark.parametrize("intercept", [True, False])
def test_wide_problems(xp, intercept):
    X, y = sample(12, 24)
    design = terms(X, 2)[:, 1:]
    model = flagged(xp.asarray(X), xp.asarray(y), 2, intercept=intercept, match="RANK_DEFICIENT")
    norms = np.linalg.norm(design, axis=0)
    plain = np.r_[0, np.linalg.pinv(design / norms) @ y / norms]
    new = sample(30, 24, seed=1)[0]
    assert_close(
        model.predict(new), least_norm(X, y, 2)(new) if intercept else terms(new, 2) @ plain
    )
    assert int(model.rank) == 12
    assert np.isnan(gf.to_numpy(model.stderr)).all()

    centred = design - design.mean(axis=0) * intercept
    expected = centred.T @ np.linalg.solve(
        centred @ centred.T + 2 * np.eye(12), y - y.mean() * intercept
    )
    assert_close(
        gf.fit(xp.asarray(X), xp.asarray(y), 2, intercept=intercept, ridge=2.0).coef, expected
    )


def test_wide_problems_with_repeated_rows_gaps_and_mixed_ridges():
    X, y = sample(12, 300, batch=(2,))
    X[0, 3], y[1, 5] = X[0, 2], np.nan
    model = flagged(
        X, y, missing="omit", ridge=[[0], [1e-3]], match="2 of 4 problems ended RANK_DEF"
    )
    kept = np.arange(12) != 5
    new = sample(400, 300, seed=1)[0]
    expected = [least_norm(X[0], y[0])(new), least_norm(X[1, kept], y[1, kept])(new)]
    assert_close(model.predict(new)[0], expected)
    assert model.rank[0].tolist() == [11, 11]
    assert_close(model.coef[1, 1], gf.fit(X[1, kept], y[1, kept], ridge=1e-3).coef)


def test_a_wide_ridge_with_columns_in_very_different_units():
    X, y = sample(6, 300)
    X *= np.r_[1e7, 1e5, np.ones(298)]
    centred = X - X.mean(axis=0)
    dual = exact_dual(centred, y - y.mean(), 1.0)
    assert_close(gf.fit(X, y, ridge=1.0).coef * X.std(axis=0), dual * X.std(axis=0), 1e-8)


def exact_dual(design, y, ridge):
    import mpmath

    with mpmath.workdps(60):
        A = mpmath.matrix(design.tolist())
        dual = mpmath.lu_solve(A * A.T + ridge * mpmath.eye(len(y)), mpmath.matrix(y.tolist()))
        return np.array([float(value) for value in A.T * dual])


@pytest.mark.parametrize("scale", [1e3, 1e7, 1e8])
@pytest.mark.many_shapes
def test_a_weak_ridge_shares_the_slope_between_twins(xp, scale):
    x = rng(19).normal(size=5000)
    y, X = x + rng(20).normal(size=5000), np.c_[x, x] * scale
    exact = exact_fit(X[:, 0], y, ridge=0.5).coef[1] / 2
    # The condition number is about 100 times the scale, and QR may lose that factor.
    assert_close(
        gf.fit(xp.asarray(X), xp.asarray(y), ridge=1.0).coef, [exact, exact], 1e-13 * scale
    )


@pytest.mark.parametrize("ridge", [1e-6, 1e-2, 1.0])
def test_a_weak_wide_ridge_with_a_repeated_row(ridge):
    X, y = 1e6 * rng(21).normal(size=(12, 300)), rng(22).normal(size=12)
    X[1] = X[0]
    expected = np.linalg.pinv(X - X.mean(axis=0), rcond=1e-10) @ (y - y.mean())
    assert_close(gf.fit(X, y, ridge=ridge).coef, expected)


def test_a_constant_column_under_a_tiny_ridge(either_path):
    x, y = rng(23).normal(size=(2, 2000))
    model = gf.fit(np.c_[x, np.full(2000, 1e6 + 0.1)], y, ridge=1e-14)
    assert_close(answer(model), [*exact_fit(x, y).coef, 0])


@pytest.mark.many_shapes
@pytest.mark.parametrize("times", [400, 20_000, 240_000])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.many_rows
def test_rounding_adds_up_on_repeated_rows(xp, times, intercept):
    X = np.array([[1.1, 1.12], [0.3, 0.31], [2.3, 2.27], [0.7, 0.74], [1.9, 1.9]])
    y = X.sum(axis=1) + np.array([1, -1, 2, 0, -2]) * 1e-3
    exact = exact_fit(X, y, intercept=intercept)
    data = [xp.asarray(np.repeat(a, times, axis=0)) for a in (X, y)]
    freedom = 5 - 2 - intercept
    for model in (
        gf.fit(*data, intercept=intercept),
        gf.Accumulator(intercept=intercept).update(*data).fit(),
    ):
        assert_close(answer(model), exact.coef)
        assert_close(
            model.stderr, exact.stderr[1:] * np.sqrt(freedom / (5 * times - 5 + freedom)), 1e-7
        )


def test_a_ridge_too_weak_to_tell_from_rounding_is_flagged():
    x, y = rng(24).normal(size=(2, 5000))
    model = flagged(np.c_[x, x], y, ridge=1e-22, match="INACCURATE")
    assert_close(model.predict(np.c_[x, x]), exact_fit(x, y).fitted, 1e-8)


def test_a_ridge_with_one_row_pinned_by_its_weight():
    x, y = 1e6 + rng(25).normal(size=60), rng(26).normal(size=60)
    options = {"weights": np.r_[1e24, np.ones(59)], "ridge": 1e-3}
    assert_close(gf.fit(x, y, 2, **options).predict(x), exact_fit(x, y, 2, **options).fitted, 1e-8)
