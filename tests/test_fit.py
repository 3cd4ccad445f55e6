"""`fit` and `predict` on well-behaved data, on every backend."""

import pickle

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures
from support.oracle import answer, assert_close, assert_same_fit, exact_fit, sample, terms

import gramfit as gf


def test_single_fit_matches_the_oracle(xp):
    X, y = sample()
    model, exact = gf.fit(xp.asarray(X), xp.asarray(y), 3), exact_fit(X, y, 3)
    assert_close(answer(model), exact.coef)
    assert_close(xp.host(model.predict(xp.asarray(X))), exact.fitted)
    assert_close(xp.host(model.stderr), exact.stderr[1:])
    assert_close(xp.host(model.r2), exact.r2)
    assert_close(xp.host(model.score(xp.asarray(X), xp.asarray(y))), exact.r2)
    assert xp.host(model.coef).dtype == np.float64
    assert (xp.host(model.status), xp.host(model.rank), xp.host(model.n_obs)) == (0, 10, 200)


@pytest.mark.many_shapes
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [0.0, 3.0])
@pytest.mark.parametrize("linear", [(), (1,)])
def test_weights_ridge_and_linear_features(xp, either_path, intercept, ridge, linear):
    X, y = sample(40, 3)
    w = np.random.default_rng(1).uniform(0, 2, 40).round()
    options = {"intercept": intercept, "ridge": ridge, "linear": linear}
    model = gf.fit(xp.asarray(X), xp.asarray(y), 3, weights=xp.asarray(w), **options)
    exact = exact_fit(X, y, 3, weights=w, **options)
    assert_close(answer(model), exact.coef)
    assert_close(model.residual_std, exact.residual_std)
    assert_close(model.r2, exact.r2)


@pytest.mark.parametrize(
    ("n_features", "degree", "linear"),
    [(1, 7, ()), (2, 6, ()), (3, 4, ()), (6, 3, ()), (14, 2, ()), (5, 3, (0, 3)), (4, 5, (3,))],
)
@pytest.mark.parametrize("intercept", [True, False])
def test_repeated_moments_give_the_full_gram_answer(n_features, degree, linear, intercept):
    X, y = sample(9000, n_features)
    design = terms(X, degree, linear)[:, int(not intercept) :]
    model = gf.fit(X, y, degree, linear=linear, intercept=intercept)
    assert_close(answer(model)[int(not intercept) :], np.linalg.lstsq(design, y)[0])


def test_large_fit_on_every_backend(xp):
    X, y = sample(9000, 4)
    model = gf.fit(xp.asarray(X), xp.asarray(y), 4)
    assert_close(answer(model), np.linalg.lstsq(terms(X, 4), y)[0])


def test_terms_and_ridge_follow_scikit_learn():
    X, y = sample(100, 3)
    expansion = PolynomialFeatures(3, include_bias=False).fit(X)
    model = gf.fit(X, y, 3, ridge=2.5)
    assert model.terms == list(expansion.get_feature_names_out())
    assert np.array_equal(model.powers, expansion.powers_)
    assert_close(model.coef, Ridge(2.5).fit(expansion.transform(X), y).coef_, 1e-8)
    assert gf.fit(X, y, 2, linear=1).terms == ["x0", "x1", "x2", "x0^2", "x0 x2", "x2^2"]


def test_many_small_problems(xp):
    X, y = sample(30, 1, batch=(300,))
    model = gf.fit(xp.asarray(X), xp.asarray(y), 3)
    expected = np.stack([np.linalg.lstsq(terms(a, 3), b)[0] for a, b in zip(X, y, strict=True)])
    assert_close(answer(model), expected)
    fitted = np.einsum("bnk,bk->bn", X ** np.arange(4), expected)
    assert_close(xp.host(model.predict(xp.asarray(X))), fitted)


@pytest.mark.many_shapes
@pytest.mark.parametrize(
    ("x_batch", "y_batch", "w_batch", "ridge_batch"),
    [
        ((), (3,), (), ()),
        ((), (20,), (20,), ()),
        ((3,), (), (), ()),
        ((2, 1), (1, 3), (), ()),
        ((3,), (2, 3), (2, 1), ()),
        ((), (), (), (3,)),
        ((), (), (4,), ()),
        ((2,), (2,), (), (3, 1)),
    ],
)
def test_leading_axes_broadcast(xp, either_path, x_batch, y_batch, w_batch, ridge_batch):
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(*x_batch, 25, 2)), rng.normal(size=(*y_batch, 25))
    w = rng.uniform(0.5, 2, (*w_batch, 25))
    ridge = rng.uniform(0, 2, ridge_batch) if ridge_batch else 0.0
    model = gf.fit(xp.asarray(X), xp.asarray(y), 2, weights=xp.asarray(w), ridge=ridge)
    batch = np.broadcast_shapes(x_batch, y_batch, w_batch, ridge_batch)
    predicted, scores = gf.to_numpy(model.predict(xp.asarray(X))), model.score(X, y, weights=w)
    for at in np.ndindex(batch):
        X1, y1, w1 = (
            np.broadcast_to(a, batch + s)[at] for a, s in ((X, (25, 2)), (y, (25,)), (w, (25,)))
        )
        one = gf.fit(X1, y1, 2, weights=w1, ridge=np.broadcast_to(ridge, batch)[at])
        assert_close(answer(model)[at], answer(one))
        assert_close(predicted[at], one.predict(X1))
        assert_close(scores[at], one.r2)


def test_many_targets_on_each_of_a_few_designs():
    rng = np.random.default_rng(3)
    X, y = rng.normal(size=(3, 400, 2)), rng.normal(size=(100, 3, 400))
    found = answer(gf.fit(X, y, 2))
    for k in range(3):
        assert_close(found[:, k], np.linalg.lstsq(terms(X[k], 2), y[:, k].T)[0].T)


def test_axis_names_the_rows_of_y(xp):
    t = np.arange(12.0)
    cube = np.random.default_rng(4).normal(size=(12, 3, 4))
    model = gf.fit(xp.asarray(t), xp.asarray(cube), 2, axis=0)
    expected = np.polyfit(t, cube.reshape(12, -1), 2)[::-1]
    assert_close(answer(model), expected.T.reshape(3, 4, 3))
    assert_close(
        xp.host(model.predict(xp.asarray(t[:5]))), (terms(t[:5], 2) @ expected).reshape(5, 3, 4)
    )
    assert_close(model.score(xp.asarray(t), xp.asarray(cube)), gf.to_numpy(model.r2))


def test_rows_on_a_middle_axis_of_an_uneven_view():
    t, cube = np.arange(9.0), np.random.default_rng(5).normal(size=(4, 9, 10))[:, :, ::2]
    model = gf.fit(t, cube, 2, axis=1)
    assert_same_fit(model, gf.fit(t, cube.transpose(0, 2, 1).copy(), 2))
    assert model.predict(t[:3]).shape == (4, 3, 5)
    assert model.slope(t[:3])[0].shape == (4, 3, 5, 1)


def test_a_column_comes_back_a_column():
    X, y = sample(20)
    model = gf.fit(X, y[:, None], weights=np.ones((20, 1)))
    assert model.coef.shape == (2,)
    assert_close(model.predict(X), gf.fit(X, y).predict(X)[:, None])
    assert_close(model.score(X, y[:, None]), model.r2)


def test_degree_zero_is_the_mean():
    X, y = sample(20)
    model = gf.fit(X, y, 0)
    assert model.terms == []
    assert model.powers.shape == (0, 2)
    assert_close(model.predict(X[:3]), np.full(3, y.mean()))
    assert_close(model.intercept_stderr, y.std(ddof=1) / np.sqrt(20))


def test_float32_gives_float64_coefficients_and_float32_predictions(xp):
    X, y = (a.astype(np.float32) for a in sample())
    model = gf.fit(xp.asarray(X), xp.asarray(y), 3)
    assert xp.host(model.coef).dtype == np.float64
    assert xp.host(model.predict(xp.asarray(X))).dtype == np.float32
    assert_close(answer(model), exact_fit(X, y, 3).coef, 1e-7)


def test_predict_passes_gaps_through():
    X, y = sample(20)
    model = gf.fit(X, y, 2)
    X[3, 1] = np.nan
    masked = np.ma.array(X, mask=np.arange(40).reshape(20, 2) == 10)
    assert np.flatnonzero(np.isnan(model.predict(masked))).tolist() == [3, 5]
    assert model.predict(X[:0]).shape == (0,)


def test_inputs_are_not_changed(either_path):
    X, y = sample(50)
    y[3], w = np.nan, np.ones(50)
    before = [a.copy() for a in (X, y, w)]
    gf.fit(X, y, 5, weights=w, missing="omit").predict(X)
    for array, copy in zip((X, y, w), before, strict=True):
        assert np.array_equal(array, copy, equal_nan=True)


def test_changing_a_result_leaves_the_model_alone():
    X, y = sample(50)
    model = gf.fit(X, y, intercept=False)
    model.coef[:] = 0
    assert_close(model.predict(X), exact_fit(X, y, intercept=False).fitted)


def test_a_model_pickles_without_its_rows(xp):
    X, y = sample()
    model = gf.fit(xp.asarray(X), xp.asarray(y), 3)
    stored = pickle.dumps(model)
    assert len(stored) < X.nbytes
    assert np.array_equal(xp.host(pickle.loads(stored).coef), gf.to_numpy(model.coef))


def test_repr():
    assert repr(gf.fit([0, 1, 2], [1, -1, -3])) == "<Model: y = 1 - 2 x0; 3 rows, R² 1, OK>"
    assert (
        repr(gf.fit(*sample(9, 1, (2, 3)), 2)) == "<Model: degree 2, 2 terms, batch (2, 3), 6 OK>"
    )


def test_targets_in_columns_that_share_a_centre():
    X, y = sample(700, 2, (12,))
    X, y = X[0], np.ascontiguousarray(y.T)
    assert_close(gf.normal_equation(X, y, axis=0), np.linalg.lstsq(X, y)[0].T)
    model = gf.fit(X, y, axis=0)
    assert_close(model.score(X, y), model.r2)
