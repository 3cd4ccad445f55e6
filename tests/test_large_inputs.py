"""Paths that only large inputs take."""

import numpy as np
import pytest
from support.oracle import answer, assert_close, assert_same_fit

import gramfit as gf


def least_squares(X, y):
    design = np.c_[np.ones(len(y)), X - X.mean(axis=0, dtype=float)]
    coef, (rss,), *_ = np.linalg.lstsq(design, y.astype(float))
    stderr = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * rss / (len(y) - len(coef)))
    return coef[1:], stderr[1:]


@pytest.mark.parametrize("trouble", [None, "correlated", "outlier", "huge"])
def test_float32_input_gets_the_float64_answer(xp, trouble):
    rng = np.random.default_rng(0)
    X = rng.normal(50, 1, (6000, 70))
    if trouble == "correlated":
        X[:, 1] = X[:, 0] + 0.002 * X[:, 1]
    elif trouble == "outlier":
        X[1, :2] = 1e5
    X = (X * (1e15 if trouble == "huge" else 1)).astype(np.float32)
    y = (X @ rng.normal(size=70) / X[0, 0] + 1e-3 * rng.normal(size=6000)).astype(np.float32)
    model = gf.fit(xp.asarray(X), xp.asarray(y))
    coef, stderr = least_squares(X / np.float64(X[0, 0]), y)
    assert_close(model.coef, coef / X[0, 0], 1e-9)
    assert_close(model.stderr, stderr / X[0, 0], 1e-6)


def test_more_than_2_to_the_31_elements(xp):
    if xp.name not in ("cupy", "torch:cuda"):
        pytest.skip("needs a GPU")
    n_rows, period = 2**29 + 2**20, 2**20
    rng = np.random.default_rng(0)
    X = rng.integers(-100, 100, (period, 4)).astype(np.float32)
    y = (X @ [1, -2, 3, 0.5] + 7).astype(np.float32)
    namespace = xp.namespace
    big_X = namespace.tile(xp.asarray(X), (n_rows // period, 1))
    big_y = namespace.tile(xp.asarray(y), (n_rows // period,))
    # Only rows past the 32-bit limit see this step.
    big_y[-period:] += 513
    model = gf.fit(big_X, big_y)
    assert int(model.n_obs) == n_rows
    assert_close(answer(model), [8, 1, -2, 3, 0.5])
    assert_close(model.predict(big_X)[-5:], y[-5:] + 1, 1e-6)


@pytest.mark.parametrize("discrete", [False, True])
def test_tiny_noise_is_measured_on_float32_features(xp, discrete):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(6000, 64))
    X, noise = ((X > 1) * 0.1 if discrete else X).astype(np.float32), 1e-9 * rng.normal(size=6000)
    model = gf.fit(xp.asarray(X), xp.asarray(X.sum(axis=1, dtype=float) + noise))
    assert_close(model.residual_std, gf.fit(X.astype(float), noise).residual_std, 1e-6)


def test_a_float32_quadratic(xp):
    rng = np.random.default_rng(2)
    X = rng.normal(3, 1, (9000, 12)).astype(np.float32)
    y = (X[:, 0] * X[:, 1] + rng.normal(size=9000)).astype(np.float32)
    assert_same_fit(gf.fit(xp.asarray(X), xp.asarray(y), 2), gf.fit(X.astype(float), y, 2), 1e-8)


def test_thousands_of_short_groups_of_several_targets():
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(5000), 3)
    x, slopes = np.tile([0.0, 1, 2], 5000), rng.normal(size=(4, 5000))
    y = slopes[:, labels] * x + np.tile([1, -2, 1], 5000)
    np.testing.assert_allclose(gf.fit(x, y, groups=labels).coef[..., 0], slopes, atol=1e-12)
