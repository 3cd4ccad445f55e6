"""The lasso and bounds, against scikit-learn, SciPy and the optimality conditions."""

import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear, nnls
from sklearn.linear_model import ElasticNet, Lasso
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from support.oracle import terms

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

EXACT = {"tol": 1e-13, "max_iter": 10**6}


def correlated(n_rows, n_features, seed=0, batch=()):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(*batch, n_rows, n_features)) + rng.normal(size=(*batch, n_rows, 1)) / 2
    y = 3 + X[..., 0] - 2 * X[..., 1] + X[..., 0] * X[..., -1] + rng.normal(size=(*batch, n_rows))
    return X, y


def assert_optimal(model, design, y, *, w=1.0, ridge=0.0, lasso=0.0, lower=-np.inf, upper=np.inf):
    coef, w = gf.to_numpy(model.coef), np.broadcast_to(w, y.shape)
    residuals = w * (y - gf.to_numpy(model.intercept) - design @ coef)
    slope, l1 = ridge * coef - design.T @ residuals, lasso * w.sum()
    size = 1e-9 * np.sqrt(w @ design**2 + ridge) * np.sqrt(w @ y**2)
    assert ((lower <= coef) & (coef <= upper)).all()
    assert ((slope + np.where(coef >= 0, l1, -l1) >= -size) | (coef == upper)).all()
    assert ((slope + np.where(coef > 0, l1, -l1) <= size) | (coef == lower)).all()


@pytest.mark.parametrize(("degree", "intercept"), [(1, True), (2, False), (4, True)])
def test_the_lasso_is_scikit_learn_s(xp, degree, intercept):
    (X, y), w = correlated(200, 3), np.arange(200) % 4 / 2
    options = {"lasso": 0.05, "intercept": intercept, "weights": xp.asarray(w)}
    model = gf.fit(xp.asarray(X), xp.asarray(y), degree, **options)
    design = terms(X, degree)[:, 1:]
    theirs = Lasso(0.05, fit_intercept=intercept, **EXACT).fit(design, y, w)
    assert_allclose(xp.host(model.coef), theirs.coef_, rtol=1e-8)
    assert_allclose(xp.host(model.predict(xp.asarray(X))), theirs.predict(design), atol=1e-9)
    assert int(model.rank) == np.count_nonzero(theirs.coef_) + intercept
    assert np.isnan(xp.host(model.stderr)).all()
    assert np.isnan(xp.host(model.aic))


def test_a_standardized_elastic_net():
    X, y = correlated(200, 3)
    X = X * [1e-3, 1, 1e4] + [0, 50, 0]
    model = gf.fit(X, y, 3, lasso=0.1, ridge=20.0, standardize=True)
    design = PolynomialFeatures(3, include_bias=False).fit_transform(
        StandardScaler().fit_transform(X)
    )
    theirs = ElasticNet(alpha=0.2, l1_ratio=0.5, **EXACT).fit(design, y)
    assert_allclose(model.predict(X), theirs.predict(design), atol=1e-9)
    assert_array_equal(model.coef[-10:] == 0, theirs.coef_[-10:] == 0)
    assert_allclose(terms(X, 3) @ np.r_[model.intercept, model.coef], model.predict(X), atol=1e-7)
    assert "lasso 0.1" in model.summary()


def test_non_negative_fits_of_many_targets(xp):
    rng = np.random.default_rng(0)
    spectra = rng.uniform(size=(50, 5))
    pixels = rng.normal(size=(60, 5)) @ spectra.T + rng.normal(size=(60, 50))
    model = gf.fit(xp.asarray(spectra), xp.asarray(pixels), intercept=False, bounds=(0, None))
    assert_allclose(xp.host(model.coef), [nnls(spectra, pixel)[0] for pixel in pixels], rtol=1e-9)


def test_zeros_are_exact_with_no_noise():
    rng = np.random.default_rng(0)
    spectra, amounts = rng.uniform(size=(50, 5)), rng.normal(size=(30_000, 5)).clip(0)
    model = gf.fit(spectra, amounts @ spectra.T, intercept=False, bounds=(0, None))
    assert_allclose(model.coef, amounts, rtol=1e-7)


@pytest.mark.parametrize("standardize", [False, True])
def test_bounds_for_each_term_are_met_exactly(standardize):
    X, y = correlated(100, 4)
    X, lower, upper = X * [1, 1, 30, 1e-3], [-np.inf, -0.7, 0.1, 3], [-0.9, np.inf, 5, 3]
    model = gf.fit(X, y, bounds=(lower, upper), ridge=1e-9, standardize=standardize)
    assert model.coef.tolist() == [-0.9, -0.7, 0.1, 3]
    chosen = gf.fit(X, y, terms=["x1^2", "x0"], bounds=([0.5, None], None))
    theirs = lsq_linear(np.c_[y * 0 + 1, X[:, 1] ** 2, X[:, 0]], y, ([-99, 0.5, -99], 99), "bvls")
    assert_allclose([chosen.intercept, *chosen.coef], theirs.x)


@pytest.mark.parametrize("seed", range(60))
def test_every_answer_meets_the_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_features, degree = rng.choice([6, 30, 200]), rng.choice([2, 5]), rng.integers(1, 4)
    X, y = correlated(n_rows, n_features, seed)
    X = (X + rng.choice([0, 10])) * 10.0 ** rng.integers(-2, 3, n_features)
    X[:, -1] = [X[:, -1], X[:, 0], X[:, -1] > np.median(X[:, -1]), 7][rng.integers(4)]
    w, intercept = rng.uniform(0.1, 3, n_rows), bool(rng.integers(2))
    penalties = {"ridge": rng.choice([0, 0, 2.0]), "lasso": rng.choice([0, 1e-3, 0.1])}
    lower, upper = [(0, np.inf), (-0.1, 0.5), (-np.inf, 1e3), (0.01, 1)][rng.integers(4)]
    with warnings.catch_warnings(action="ignore", category=gf.FitWarning):
        model = gf.fit(
            X, y, degree, weights=w, intercept=intercept, bounds=(lower, upper), **penalties
        )
    assert model.status != gf.Status.NOT_CONVERGED
    if model.status != gf.Status.INACCURATE:
        assert_optimal(
            model, terms(X, degree)[:, 1:], y, w=w, lower=lower, upper=upper, **penalties
        )


def test_a_wide_lasso_recovers_a_sparse_polynomial():
    X = np.random.default_rng(0).uniform(-1, 1, (150, 7))
    y = 2 * X[:, 0] - X[:, 1] * X[:, 2] + X[:, 3] ** 2 + X[:, 4] * X[:, 5] * X[:, 6] + X[:, 0] ** 4
    model = gf.fit(X, y, 4, lasso=1e-5)
    found = {name for name, coef in zip(model.terms, model.coef, strict=True) if abs(coef) > 0.01}
    assert found == {"x0", "x1 x2", "x3^2", "x4 x5 x6", "x0^4"}
    assert_optimal(model, terms(X, 4)[:, 1:], y, lasso=1e-5)


def test_a_path_equals_its_fits_one_by_one():
    (X, y), lassos = correlated(300, 5), [1e-3, 1, 0, 0.03]
    model = gf.fit(X, y, 3, lasso=lassos)
    for k, lasso in enumerate(lassos):
        assert_allclose(model[k].coef, gf.fit(X, y, 3, lasso=lasso).coef, rtol=1e-8)
    assert model.table().lasso.unique().tolist() == lassos


@pytest.mark.parametrize("options", [{"lasso": 0.05}, {"bounds": (0, 0.5), "ridge": 3.0}])
def test_every_route_gives_the_same_fit(options, tmp_path):
    X, y = correlated(60, 2, batch=(3,))
    expected = np.array([gf.fit(X[k], y[k], 2, **options).coef for k in range(3)])
    flat, target, groups = X.reshape(-1, 2), y.ravel(), np.arange(180) // 60
    gf.fit(X, y, 2, **options).save(tmp_path / "model.npz")
    late = gf.Accumulator(2).update(X[:, :7], y[:, :7]).update(X[:, 7:], y[:, 7:])
    found = [
        gf.load(tmp_path / "model.npz").coef,
        gf.fit(flat, target, 2, groups=groups, **options).coef,
        gf.fit(da.from_array(X, (2, 25, 2)), y, 2, **options).coef,
        gf.rolling(flat, target, 60, 2, **options).coef[59::60],
        gf.Accumulator(2, **options).update(X, y).fit().coef,
        late.fit(**options).coef,
        [PolynomialRegression(2, **options).fit(X[k], y[k]).coef_ for k in range(3)],
    ]
    assert_allclose(found, [expected] * len(found), rtol=1e-9)
    assert_allclose(late.fit().coef, gf.fit(X, y, 2).coef)


@pytest.mark.parametrize("names", ["abcd", "dcba"])
def test_a_lasso_penalizes_every_level_alike(names):
    (X, y), codes = correlated(120, 2), np.arange(120) % 4
    frame, y = pd.DataFrame({"x": X[:, 0], "g": np.array([*names])[codes]}), y + codes**2
    groups = (codes > 0) & (np.arange(120) > 50)
    model = gf.fit(frame, y, lasso=0.1, groups=groups)
    for label in (False, True):
        own = groups == label
        design = np.c_[X[own, 0], OneHotEncoder().fit_transform(frame[own][["g"]]).toarray()]
        expected = Lasso(0.1, **EXACT).fit(design, y[own]).predict(design)
        assert_allclose(model.loc[label].predict(frame[own]), expected, atol=1e-8)
        features = pd.get_dummies(frame[own].g).reindex(columns=list("bcd"), fill_value=0)
        part = model.loc[label]
        by_coef = part.intercept + np.c_[X[own, 0], features] @ np.nan_to_num(part.coef)
        assert_allclose(by_coef.astype(float), expected, atol=1e-8)


def test_fits_that_the_rows_do_not_settle_are_flagged():
    X, y = correlated(50, 2)
    with pytest.warns(gf.FitWarning, match="RANK_DEFICIENT"):
        twice = gf.fit(X[:, [0, 0]], y, bounds=(0, None))
    assert_allclose(twice.coef.sum(), gf.fit(X[:, 0], y).coef[0])
    with pytest.warns(gf.FitWarning, match="INACCURATE"):
        gf.fit(X[:, 0] + 2000, y, 5, bounds=(-1e30, [1e30] * 4 + [-1]))
    assert gf.fit(X, [y, y * np.nan], missing="omit", lasso=0.1).status.tolist() == [0, 2]


def test_bounds_with_a_loss():
    X, y = correlated(100, 2)
    y[:3] += 50
    for loss in gf.Huber(), gf.Clip():
        model = gf.fit(X, y, bounds=(0, None), loss=loss)
        assert_allclose(model.coef, [gf.fit(X[:, 0], y, loss=loss).coef[0], 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "crossed"),
        ({"bounds": ([0, 2], 1)}, "lower bound 2.0 is above the upper 1.0"),
        ({"bounds": (np.nan, 1)}, "holds NaN"),
        ({"bounds": (np.inf, None)}, "holds NaN or inf"),
        ({"bounds": ([0, 0, 0], None)}, "has 3 values, but the model has 2 terms"),
        ({"bounds": 0}, "must be a pair"),
        ({"bounds": (0, 1), "degree": 2, "ridge": 1, "standardize": True}, "normalize_z"),
        ({"lasso": -1}, "`lasso` must be 0 or more"),
        ({"lasso": 1, "loss": gf.Huber()}, "does not take a lasso"),
        ({"lasso": 1, "solver": gf.GradientDescent()}, "Descent does not take"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gf.fit(*correlated(20, 2), **options)


def test_a_penalized_category_takes_no_bounds():
    X, y = correlated(40, 2)
    frame = pd.DataFrame({"x": X[:, 1], "g": list("ab") * 20})
    with pytest.raises(ValueError, match="infinite bounds"):
        gf.fit(frame, y, ridge=1, bounds=(0, None))
    assert gf.fit(frame, y, ridge=1, bounds=([0, -np.inf], None)).coef[0] == 0
    with pytest.raises(ValueError, match="infinite bounds"):
        gf.fit(frame, y, terms=["x", "g", ("g", "x")], intercept=False, lasso=0.01, bounds=(-1, 1))


def test_bounds_that_are_not_reached_change_nothing():
    x = 2000 + np.linspace(0, 20, 30)
    model, expected = gf.fit(x, np.sin(x / 3), 5, bounds=(-1e30, 1e30)), gf.fit(x, np.sin(x / 3), 5)
    assert_allclose(model.predict(x), expected.predict(x))
    assert_allclose(model.coef, expected.coef)


def test_the_rank_of_an_elastic_net_on_levels(tmp_path):
    model = gf.fit(pd.DataFrame({"t": list("pqr") * 2}), [0, 5, 9, 1, 6, 11], lasso=0.01, ridge=1)
    model.save(tmp_path / "model.npz")
    assert gf.load(tmp_path / "model.npz").rank == 3


def test_a_level_that_ties_at_zero_is_no_inaccuracy():
    rng, codes = np.random.default_rng(0), np.arange(120) % 4
    frame = pd.DataFrame({"x": rng.normal(size=120), "g": pd.Categorical(codes)})
    Y = rng.normal(size=(1000, 120)) + rng.normal(size=(1000, 4))[:, codes]
    model, dummies = gf.fit(frame, Y, lasso=0.05), pd.get_dummies(frame, dtype=float)
    assert (model.status == gf.Status.OK).all()
    expected = Lasso(0.05, tol=1e-13, max_iter=10**5).fit(dummies, Y[671]).predict(dummies)
    assert_allclose(model[671].predict(frame), expected, atol=1e-9)
