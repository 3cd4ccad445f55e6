"""One design with many targets: ridge paths, cross-validation of a batch, and wide streams."""

import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LassoCV, Ridge, RidgeCV
from sklearn.model_selection import KFold
from support.libraries import compiling_everything
from support.oracle import assert_close, terms

import gramfit as gf
from gramfit._solvers import ridge_path
from gramfit._streams import validation

pytestmark = pytest.mark.filterwarnings("ignore:The best")
RIDGES = np.array([0, 1e-3, 1, 30, 1e3])


def encoding(n_rows, n_features, n_targets, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features)) + rng.normal(size=(n_rows, 1))
    signal = rng.normal(size=(n_targets, n_features)) @ X.T
    return X, 5 + signal * np.geomspace(0.01, 1, n_targets)[:, None] + rng.normal(size=signal.shape)


@pytest.fixture
def always_shared(monkeypatch):
    monkeypatch.setattr(ridge_path, "_MOST_MATRIX_VALUES", 0)


DESIGNS = {
    "plain": (lambda X: X, {}),
    "no intercept": (lambda X: X, {"intercept": False}),
    "quadratic": (lambda X: X + 3, {"degree": 2}),
    "through the origin": (lambda X: X + 3, {"degree": 2, "intercept": False}),
    "standardized": (lambda X: X * [1e-6, 1, 1, 1e6], {"standardize": True, "degree": 2}),
    "unequal units": (lambda X: X * [1e-7, 1, 1, 1e3], {"degree": 2}),
    "dependent": (lambda X: X[:, [0, 1, 1, 2]], {}),
    "wide": (lambda X: X, {"degree": 5}),
    "chosen": (lambda X: X, {"terms": ["x0^2", "x1"]}),
    "weighted": (lambda X: X, {"weights": np.arange(60) % 3}),
    "levels": (lambda X: pd.DataFrame({"x": X[:, 0], "g": list("abc") * 20}), {}),
}


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.usefixtures("always_shared")
@pytest.mark.parametrize("name", DESIGNS)
def test_a_grid_of_ridges_equals_a_loop(name):
    (X, Y), (changed, options) = encoding(60, 4, 9), DESIGNS[name]
    X = changed(X)
    grid, each = (gf.fit(X, Y, ridge=r, **options) for r in (RIDGES[:, None], np.resize(RIDGES, 9)))
    for k, ridge in enumerate(RIDGES):
        alone = gf.fit(X, Y, ridge=ridge, **options)
        assert_allclose(grid.coef[k], alone.coef, rtol=1e-6, atol=1e-12 * (name == "wide"))
        assert_allclose(grid.predict(X)[k], alone.predict(X), rtol=1e-8)
        assert_allclose(grid.r2[k], alone.r2, rtol=1e-8)
        assert_allclose(grid.stderr[k], alone.stderr, rtol=1e-7)
        assert_allclose(each.coef[k::5], grid.coef[k, k::5], rtol=1e-6)
    found, expected = (
        model.influence(X, Y[0], weights=options.get("weights"))[0]
        for model in (grid[-1, 0], alone[0])
    )
    assert np.isnan(found).all() or np.allclose(found, expected)


@pytest.mark.usefixtures("always_shared")
def test_a_grid_of_ridges_on_every_backend(xp):
    X, Y = encoding(60, 4, 3)
    model = gf.fit(xp.asarray(X), xp.asarray(Y), ridge=RIDGES[:, None])
    assert_close(xp.host(model.coef), [gf.fit(X, Y, ridge=ridge).coef for ridge in RIDGES])


def test_memory_grows_with_the_coefficients():
    X, Y = encoding(400, 200, 300)
    tracemalloc.start()
    model = gf.fit(X, Y, ridge=np.geomspace(0.1, 1e3, 10)[:, None])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * model.coef.nbytes


@pytest.mark.parametrize(("n_rows", "n_features"), [(80, 10), (30, 300)])
def test_leave_one_out_chooses_what_ridge_cv_does(xp, n_rows, n_features):
    (X, Y), ridges = encoding(n_rows, n_features, 7), np.geomspace(1e-8, 1e4, 7)
    cv = gf.cross_validate(xp.asarray(X), xp.asarray(Y.T), [1], ridges, "loo", axis=0)
    for k, ridge in enumerate(ridges):
        refit = Ridge(ridge, solver="svd").fit(X[1:], Y.T[1:])
        missed = refit.predict(X[:1])[0] - Y[:, 0]
        assert_allclose(xp.host(cv.fold_mse)[:, 0, k, 0], missed**2, rtol=1e-8)
    theirs = RidgeCV(ridges, alpha_per_target=True).fit(X, Y.T)
    assert_allclose(xp.host(cv.model.coef), theirs.coef_, atol=1e-6)
    assert xp.host(cv.mse).shape == (7, 1, 7)


def test_many_leave_one_out_errors_are_not_kept(monkeypatch):
    X, Y = encoding(50, 4, 6)
    expected = gf.cross_validate(X, Y, [1, 2], RIDGES, "loo", weights=np.arange(50))
    monkeypatch.setattr(validation, "MOST_FOLD_ERRORS", 0)
    cv = gf.cross_validate(X, Y, [1, 2], RIDGES, "loo", weights=np.arange(50))
    assert cv.fold_mse is None
    assert_allclose(cv.mse, expected.mse)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("folds", [3, "loo"])
@pytest.mark.parametrize("name", [*DESIGNS, "own designs"])
def test_each_problem_chooses_what_it_would_alone(name, folds):
    (X, Y), (changed, options) = encoding(60, 4, 3), DESIGNS.get(name, DESIGNS["plain"])
    Y, X = Y + np.outer([0, 1, 3], X[:, 0] ** 2), changed(X)
    X = np.stack([X, X + 1, X * 2]) if name == "own designs" else X
    options = {key: value for key, value in options.items() if key != "degree"}
    degrees, ridges = [2, 1] if name != "wide" else [1, 5], [1, 30] if name == "wide" else [0, 30]
    if folds == "loo" and name == "standardized":
        X, Y = X[:20], Y[:, :20]
    cv = gf.cross_validate(X, Y, degrees, ridges, folds, **options)
    for k in range(3):
        own = X[k] if name == "own designs" else X
        alone = gf.cross_validate(own, Y[k], degrees, ridges, folds, **options)
        assert_allclose(cv.fold_mse[k], alone.fold_mse, rtol=1e-6)
        assert (cv.degree[k], cv.ridge[k]) == (alone.degree, alone.ridge)
        assert_allclose(cv.model[k].predict(own), alone.model.predict(own), rtol=1e-8)
        found, expected = (model.table().set_index("term") for model in (cv.model[k], alone.model))
        assert_allclose(found.loc[expected.index], expected, rtol=1e-6, atol=1e-12)
        assert (found.drop(expected.index).coef == 0).all()
        assert found.drop(expected.index).stderr.isna().all()


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_a_compiled_batch_with_levels_chooses_what_each_target_would_alone():
    with compiling_everything():
        test_each_problem_chooses_what_it_would_alone("levels", 3)


def test_degrees_from_0_up_in_one_model(tmp_path):
    x = np.linspace(2000, 2010, 40)
    Y = np.stack([0 * x + 1, x, (x - 2005) ** 7, x * np.nan])
    cv = gf.cross_validate(x, Y, range(9), missing="omit")
    assert cv.degree[:3].tolist() == [0, 1, 7]
    cv.model.save(tmp_path / "model.npz")
    assert_allclose(gf.load(tmp_path / "model.npz").predict(x), Y, atol=1e-6)


def test_a_lasso_path_scores_as_lasso_cv_does():
    X, Y = encoding(200, 5, 2)
    Y, lassos = Y + X[:, 0] * X[:, 1], np.geomspace(1, 1e-2, 6)
    cv = gf.cross_validate(X, Y, [3], lassos=[*lassos, 0])
    assert cv.mse.shape == (2, 1, 1, 7)
    for k, y in enumerate(Y):
        folds = KFold(5, shuffle=True, random_state=0)
        theirs = LassoCV(alphas=lassos, cv=folds, tol=1e-12, max_iter=10**6)
        theirs.fit(terms(X, 3)[:, 1:], y)
        alone = gf.cross_validate(X, y, [3], lassos=lassos)
        assert_allclose([cv.fold_mse[k, 0, 0, :-1], alone.fold_mse[0, 0]], [theirs.mse_path_] * 2)
        assert_allclose([cv.model.coef[k], alone.model.coef], [theirs.coef_] * 2, rtol=1e-7)
        assert cv.lasso[k] == alone.lasso == theirs.alpha_
    assert gf.plot.validation_curve(alone).get_xlabel() == "lasso"


def test_leave_one_out_with_a_lasso():
    X, (y,) = encoding(12, 2, 1)
    cv = gf.cross_validate(X, y, [1], folds="loo", lassos=[0.01, 0.1])
    fits = [gf.fit(np.delete(X, k, 0), np.delete(y, k), lasso=[0.01, 0.1]) for k in range(12)]
    errors = [(fit.predict(X)[:, k] - y[k]) ** 2 for k, fit in enumerate(fits)]
    assert_allclose(cv.fold_mse[0, 0], np.transpose(errors))


def test_a_wide_stream_holds_short_chunks_back_and_loses_none():
    (X, Y), w = encoding(4000, 130, 2), np.r_[np.ones(2000), np.arange(2000) % 3]
    stream, chunk = gf.Accumulator(), np.empty((100, 130))
    for rows in np.split(np.arange(4000), 40):
        chunk[:] = X[rows]
        stream.update(chunk, Y[:, rows], weights=w[rows] if rows[0] >= 2000 else None)
        if rows[0] == 3500:
            with pytest.raises(ValueError, match="NaN at row 0"):
                stream.update(chunk * np.nan, Y[:, rows])
            stream = pickle.loads(pickle.dumps(stream))
    expected = gf.fit(X, Y, weights=w)
    for model in gf.Accumulator().merge(stream).fit(), stream.fit():
        assert_allclose([model.coef, model.stderr], [expected.coef, expected.stderr], rtol=1e-8)
        assert_allclose(model.aic, expected.aic)


@pytest.mark.parametrize("groups", [None, np.arange(60) % 2])
@pytest.mark.parametrize("loss", [gf.Huber(), gf.Clip(2.5)], ids=str)
def test_dask_takes_a_loss(loss, groups):
    X, Y = encoding(60, 2, 6)
    Y[:, ::17] += 30
    cube, options = Y.reshape(2, 3, 60), {"loss": loss, "groups": groups}
    model, expected = (gf.fit(X, y, **options) for y in (da.from_array(cube, (1, 2, 60)), cube))
    assert_allclose([model.coef, model.stderr], [expected.coef, expected.stderr], rtol=1e-6)
    assert_array_equal(*(each.outliers(X, cube, groups=groups) for each in (model, expected)))


def test_the_kernel_takes_a_ridge_and_shares_its_factorization(xp):
    rng = np.random.default_rng(0)
    A, Y, ridge = rng.normal(size=(4, 20, 3)), rng.normal(size=(4, 5, 20)), np.arange(4.0)
    expected = np.linalg.solve(A.mT @ A + ridge[:, None, None] * np.eye(3), A.mT @ Y.mT).mT
    solve = gf.kernels.solve_normal_equations
    assert_close(xp.host(solve(*map(xp.asarray, (A[:, None], Y, ridge[:, None])))), expected)
    assert_close(xp.host(solve(*map(xp.asarray, (A, Y[:, 0], ridge)))), expected[:, 0])
    assert_close(xp.host(solve(xp.asarray(A[2]), xp.asarray(Y[2]), 2.0)), expected[2])
    assert_close(xp.host(solve(*map(xp.asarray, (A[2], Y[2, 0], ridge))))[2], expected[2, 0])


@pytest.mark.usefixtures("always_shared")
def test_constant_columns_get_nothing_from_a_tiny_ridge():
    y, w = np.random.default_rng(0).uniform(0.1, 2, (2, 5))
    assert_array_equal(gf.fit(np.full((5, 2), 0.3), y, 3, weights=w, ridge=[1e-12, 1]).coef, 0)
