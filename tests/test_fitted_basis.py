"""Data on which monomials about the mean lose their digits."""

import decimal
import warnings

import numpy as np
import pytest
from support.harsh import Problem, judge
from support.oracle import answer, assert_close, exact_fit, exactly, sample, terms

import gramfit as gf
from gramfit.sklearn import PolynomialRegression


def rng():
    return np.random.default_rng(0)


def noisy(x):
    ranks = x.argsort().argsort() / len(x)
    return np.sin(5 * ranks) + 0.1 * np.random.default_rng(1).normal(size=len(x))


def projected(x, y, degree, w=None):
    """Return fitted values by orthogonal polynomials, made in 120 digits by their recurrence."""
    # At this precision, decimal is ten times as fast as mpmath.
    given = x, y, np.ones(len(x)) if w is None else w
    x, y, w = (np.array([decimal.Decimal(float(value)) for value in a]) for a in given)
    with decimal.localcontext(prec=120):
        x, earlier, fitted = x - x[1], [], 0
        for _ in range(degree + 1):
            q = x * earlier[-1][0] if earlier else x * 0 + 1
            for p, square in earlier:
                q = q - p * (w @ (p * q) / square)
            earlier.append((q, w @ (q * q)))
            fitted = fitted + q * (w @ (q * y) / earlier[-1][1])
    return fitted.astype(float)


ONE_FEATURE = {
    "grid": np.linspace(0, 1, 150),
    "exponential": rng().exponential(size=150),
    "log-normal": rng().lognormal(0, 2, 150),
    "sentinel": np.r_[rng().uniform(0, 30, 149), 1e6],
    "float32 sentinel": np.r_[-9999, rng().uniform(0, 30, 149)].astype(np.float32),
    "years": np.linspace(1990, 2025, 150),
}


@pytest.mark.parametrize(("degree", "heavy"), [(2, True), (4, False), (20, True), (100, False)])
@pytest.mark.parametrize("name", ONE_FEATURE)
def test_one_feature_to_any_degree(name, degree, heavy):
    x = ONE_FEATURE[name]
    y, w = noisy(x), np.where(np.arange(150) == 40, 1e30, 1) if heavy else None
    model = gf.fit(x, y, degree, weights=w)
    assert model.status == gf.Status.OK
    assert_close(model.predict(x.astype(float)), projected(x, y, degree, w), 1e-9)
    assert_close(model.score(x, y, weights=w), model.r2, 1e-9)


def test_a_compiled_prediction_at_an_extreme_value():
    x = ONE_FEATURE["sentinel"]
    y = noisy(x)
    assert_close(gf.fit(x, y, 100).predict(np.tile(x, 100))[-150:], projected(x, y, 100), 1e-9)


@pytest.mark.parametrize("degree", [36, 38])
@pytest.mark.many_shapes
def test_a_chebyshev_polynomial(xp, degree):
    t = np.cos(np.pi * (np.arange(300) + 0.5) / 300)
    y = np.cos(degree * np.arccos(t))
    assert_close(gf.fit(xp.asarray(t), xp.asarray(y), degree).predict(xp.asarray(t)), y, 1e-12)


def test_a_heavy_weight_on_float32_years():
    year = np.arange(1990, 2026, dtype=np.float32)
    y, w = noisy(year), np.where(year == 2000, 1e12, 1).astype(np.float32)
    assert_close(
        gf.fit(year, y, 2, weights=w).predict(year.astype(float)), projected(year, y, 2, w)
    )


@pytest.mark.parametrize("stream", [False, True])
def test_years_with_no_intercept(xp, stream):
    year = np.arange(1990.0, 2026)
    data, options = map(xp.asarray, (year, noisy(year))), {"degree": 8, "intercept": False}
    model = gf.Accumulator(**options).update(*data).fit() if stream else gf.fit(*data, **options)
    assert_close(model.predict(year), exact_fit(year, noisy(year), **options).fitted, 1e-9)


@pytest.mark.many_shapes
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", ["newton", "whitened"])
def test_intervals_and_slopes_in_a_fitted_basis(xp, shape, intercept):
    X, y = sample(80, 3)
    if shape == "newton":
        X, degree, linear = np.c_[np.exp(X[:, 0]), X[:, 1]], 10, (1,)
    else:
        X, degree, linear = np.c_[X[:, 0] + 9, X[:, 2], X[:, 0] + X[:, 1] / 1e3], 3, (1,)
    options = {"degree": degree, "linear": linear, "intercept": intercept}
    model, exact = gf.fit(xp.asarray(X), xp.asarray(y), **options), exact_fit(X, y, **options)
    assert_close(answer(model) / np.where(exact.coef, exact.coef, 1), exact.coef != 0, 1e-7)
    assert_close(xp.host(model.stderr) / exact.stderr[1:], np.ones(len(model.terms)), 1e-7)

    def spread(rows):
        rows = rows[:, int(not intercept) :]
        return np.sqrt(np.sum(rows @ exact.covariance * rows, axis=1).astype(float))

    (new,) = exactly(X[:6])
    lower, upper = map(xp.host, model.predict_interval(xp.asarray(X[:6]), kind="mean"))
    half = np.diff(xp.host(model.conf_int())[0]) / exact.stderr[1]
    assert_close((upper - lower) / half, spread(terms(new, degree, linear)), 1e-7)
    value, stderr = map(xp.host, model.slope(xp.asarray(X[:6])))
    for j, step in enumerate(1e-40 * np.eye(X.shape[1])):
        rows = (terms(new + step, degree, linear) - terms(new, degree, linear)) / 1e-40
        assert_close(
            value[:, j], (rows[:, int(not intercept) :] @ exact.solution).astype(float), 1e-7
        )
        assert_close(stderr[:, j], spread(rows), 1e-7)


@pytest.mark.many_shapes
def test_batches_groups_and_gaps_at_a_high_degree(xp):
    x = np.linspace(0, 1, 200)
    y = noisy(x) + rng().normal(size=(20, 200))
    seen = rng().random(y.shape) > 0.1
    seen[3, 60:] = False
    rows, expected = np.nonzero(seen), [projected(x[seen[k]], y[k, seen[k]], 25) for k in (0, 3)]
    masked = gf.fit(xp.asarray(x), xp.asarray(np.where(seen, y, np.nan)), 25, missing="omit")
    grouped = gf.fit(xp.asarray(x[rows[1]]), xp.asarray(y[rows]), 25, groups=rows[0])
    for k, fitted in zip((0, 3), expected, strict=True):
        assert_close(masked.predict(x[seen[k]])[k], fitted, 1e-9)
        assert_close(grouped.predict(x[seen[k]], groups=[k] * len(fitted)), fitted, 1e-9)


def derived_columns(n_rows):
    a = rng().uniform(18, 80, n_rows)
    year, height = np.resize(np.arange(1990.0, 2026), n_rows), rng().normal(1.7, 0.1, n_rows)
    return {
        "inverse": (np.c_[a, 1 / a].astype(np.float32), 2, a),
        "square": (np.c_[year, year**2], 4, year),
        "BMI": (np.c_[height, a, a / height**2].astype(np.float32), 4, a),
        "log": (np.c_[a, np.log(a)], 3, a),
        "log, degree 4": (np.c_[a, np.log(a)], 4, a),
        "root": (np.c_[a, np.sqrt(a)], 3, a),
        "root, degree 4": (np.c_[a, np.sqrt(a)], 4, a),
    }


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("n_rows", [200, 20_000])
@pytest.mark.parametrize("name", derived_columns(1))
def test_derived_columns(name, n_rows):
    X, degree, a = derived_columns(n_rows)[name]
    y = np.sin(a / 20) + 0.1 * np.random.default_rng(1).normal(size=n_rows)
    model = gf.fit(X, y, degree)
    assert model.status in (gf.Status.OK, gf.Status.RANK_DEFICIENT)
    assert_close(model.score(X, y), model.r2, 1e-6)
    assert abs(model.residual_std - 0.1) < 0.01
    if n_rows == 200:
        # These inputs' own rounding moves the exact fit, which the judge allows for.
        assert judge(Problem(X, y, None, degree, True, 0.0, "single", ["", name])).error < 1e-10
    stream = gf.Accumulator(degree).update(X[:90], y[:90]).update(X[90:], y[90:]).fit()
    assert stream.status == gf.Status.INACCURATE or abs(stream.score(X, y) - stream.r2) < 1e-6
    test = np.arange(n_rows) % 5 == 0
    alone = gf.fit(X[~test], y[~test], degree).predict(X[test].astype(float))
    mse = gf.cross_validate(X, y, [degree], folds=[(~test, test)]).mse
    assert_close(mse, [[np.mean((alone - y[test]) ** 2)]], 1e-3)


@pytest.mark.parametrize("solver", [None, gf.GradientDescent()])
def test_a_weak_ridge_on_a_multiple_is_right_or_flagged(solver):
    a = rng().uniform(0, 1e4, 200)
    X, y = np.c_[a, 2 * a], noisy(a)
    with warnings.catch_warnings(action="ignore"):
        model = gf.fit(X, y, 2, ridge=1e-3, solver=solver)
    if solver is None or model.status == gf.Status.OK:
        assert model.status == gf.Status.OK
        assert_close(answer(model) / exact_fit(X, y, 2, ridge=1e-3).coef, np.ones(6), 1e-5)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("wild", [1e6, 1e20, 9.97e36])
@pytest.mark.parametrize("size", [1, 50])
def test_a_term_that_arithmetic_lost_is_never_called_dependent(wild, size):
    x = np.r_[wild, rng().uniform(0, 30, 99)]
    accumulator, y = gf.Accumulator(4), noisy(x)
    for start in range(0, 100, size):
        accumulator.update(x[start : start + size], y[start : start + size])
    assert accumulator.fit().status == gf.Status.INACCURATE
    for model in (gf.fit(x, y, 4), PolynomialRegression(4).fit(x[:, None], y).model_):
        assert model.status == gf.Status.OK
        assert_close(model.predict(x[1:]), projected(x, y, 4)[1:], 1e-9)


@pytest.mark.parametrize("n_values", [None, 2, 3])
def test_correlated_features_keep_to_the_normal_equations(n_values):
    X, y = sample(30_000, 5)
    X = X[:, :1] + X / 100
    if n_values:
        X[:, 2] = np.arange(30_000) % n_values
    with warnings.catch_warnings(action="ignore"):
        model = gf.fit(X, y, 3)
    assert model.method == gf.Method.NORMAL
    white = X - X[:, :1] * [0, 1, not n_values, 1, 1]
    design = terms((white - white.mean(0)) / white.std(0), 3)
    expected = design @ np.linalg.lstsq(design, y, rcond=1e-10)[0]
    assert_close(model.predict(X), expected)
