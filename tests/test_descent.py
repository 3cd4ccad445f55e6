"""The textbook steps, and descent as a solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.oracle import (
    answer,
    assert_close,
    assert_same_fit,
    exact_fit,
    exactly,
    least_norm,
    sample,
)

import gramfit as gf
from gramfit._solvers.descent import solver


def textbook_loop(X, y, beta, alpha, n_steps, batch_size=None, seed=None):
    rng, costs = np.random.default_rng(seed), []
    for _ in range(n_steps):
        order = rng.permutation(len(y))
        for rows in np.split(order, range(batch_size or len(y), len(y), batch_size or len(y))):
            beta = beta - alpha / len(rows) * X[rows].T @ (X[rows] @ beta - y[rows])
        costs.append(np.sum((X @ beta - y) ** 2) / (2 * len(y)))
    return beta, np.array(costs)


@pytest.mark.parametrize(
    ("shape", "n_steps", "batch_size"),
    [
        ((50, 3), 101, None),
        ((50, 3), 1, None),
        ((50, 3), 0, None),
        ((4, 9), 30, None),
        ((50, 3), 5, 16),
    ],
)
def test_follows_the_textbook_loop(xp, shape, n_steps, batch_size):
    X, y = sample(*shape)
    start = np.ones(shape[1])
    beta, costs = gf.gradient_descent(
        *map(xp.asarray, (X, y, start)), 0.05, n_steps, batch_size, seed=1
    )
    expected, history = textbook_loop(X, y, start, 0.05, n_steps, batch_size, seed=1)
    assert_close(xp.host(beta), expected, 1e-13)
    assert_allclose(xp.host(costs), history, rtol=1e-11)
    if n_steps:
        assert_close(xp.host(gf.compute_cost(xp.asarray(X), xp.asarray(y), beta)), history[-1])


@pytest.mark.many_shapes
@pytest.mark.parametrize("batch_size", [None, 7])
def test_many_problems_and_rates_in_one_call(xp, small_tiles, batch_size):
    X, y = sample(30, 3, batch=(60,))
    rates = np.array([[0.01], [0.1]])
    beta, costs = map(
        xp.host, gf.gradient_descent(xp.asarray(X), y, np.zeros(3), rates, 20, batch_size, seed=0)
    )
    assert (beta.shape, costs.shape) == ((2, 60, 3), (2, 60, 20))
    for i, j in ((0, 0), (1, 59)):
        expected, history = textbook_loop(
            X[j], y[j], np.zeros(3), rates[i, 0], 20, batch_size, seed=0
        )
        assert_close(beta[i, j], expected)
        assert_close(costs[i, j], history)


def test_unscaled_dependent_and_exact_designs(either_path):
    x = np.linspace(0, 500, 200)
    for X, alpha in (
        (np.c_[x**0, x], 2e-5),
        (np.c_[x**0, x, x], 1e-5),
        (np.c_[x**0, x / 250 - 1], 0.5),
    ):
        beta, costs = gf.gradient_descent(X, 1 + 2 * x, np.zeros(X.shape[1]), alpha, 120)
        expected, history = textbook_loop(*exactly(X, 1 + 2 * x, 0 * X[0]), alpha, 120)
        assert_allclose(beta, expected.astype(float), rtol=1e-10)
        assert_allclose(costs, history.astype(float), rtol=1e-6, atol=1e-22)


def test_columns_come_back_columns():
    X, y = sample(20)
    assert gf.gradient_descent(X, y[:, None], np.zeros((2, 1)), 0.1, 5)[0].shape == (2, 1)
    assert_close(gf.normal_equation(X, y[:, None]), np.linalg.lstsq(X, y[:, None])[0])
    assert_close(gf.compute_cost(X, y[:, None], np.zeros((2, 1))), np.mean(y**2) / 2)
    with pytest.raises(ValueError, match="add_intercept"):
        gf.compute_cost(X, y, np.zeros(3))
    with pytest.raises(ValueError, match=r"\(20,\).*\(20, 1\)"):
        gf.coefficients(y, y[:, None])


def test_closed_forms(xp):
    X, y = sample(20, 2, batch=(20,))
    expected = np.stack([np.linalg.lstsq(a, b)[0] for a, b in zip(X, y, strict=True)])
    assert_close(xp.host(gf.normal_equation(xp.asarray(X), xp.asarray(y))), expected)
    b0, b1 = gf.coefficients(xp.asarray(X[0, :, 0]), xp.asarray(y))
    assert_close(np.stack([xp.host(b1), xp.host(b0)]), np.polyfit(X[0, :, 0], y.T, 1))


@pytest.mark.parametrize(("shape", "batch_size"), [((50, 3), None), ((4, 9), None), ((50, 3), 10)])
def test_a_rate_that_diverges_warns_and_keeps_its_history(shape, batch_size):
    X, y = sample(*shape)
    stable = 2 * len(y) / np.linalg.norm(X, 2) ** 2
    with pytest.warns(
        gf.FitWarning, match=f"1 of 2 problems.*stable rate is {stable:.6g}"
    ) as caught:
        _, costs = gf.gradient_descent(
            X,
            y,
            np.zeros(shape[1]),
            [0.1 * stable, 1.5 * stable],
            3000 // (batch_size or 1),
            batch_size,
            0,
        )
    assert len(caught) == 1
    assert_allclose(
        costs[1, :9], textbook_loop(X, y, np.zeros(shape[1]), 1.5 * stable, 9, batch_size, 0)[1]
    )
    assert not np.isfinite(costs[1, -1])


def test_the_solver_needs_no_scaling(xp):
    x = np.linspace(0, 500, 200)
    model = gf.fit(xp.asarray(x), xp.asarray(1 + 2 * x), solver=gf.GradientDescent())
    assert_allclose(answer(model), [1, 2], rtol=1e-9)
    assert xp.host(model.costs)[-1] < 1e-15


@pytest.mark.parametrize("batch_size", [None, 32])
@pytest.mark.parametrize("degree", [5, 14])
def test_the_solver_fits_a_chebyshev_polynomial(batch_size, degree):
    x = np.linspace(0, 1, 500)
    y = np.polynomial.Chebyshev.basis(degree)(2 * x - 1)
    model = gf.fit(x, y, degree, solver=gf.GradientDescent(batch_size=batch_size, seed=0))
    assert model.r2 > 1 - 1e-9
    assert_close(model.predict(x), y, 1e-7)
    assert (np.diff(model.costs) <= 1e-12).all()


@pytest.mark.many_shapes
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_size": 25, "seed": 0},
        {"learning_rate": 0.3, "max_iter": 3000},
        {"learning_rate": 0.1, "batch_size": 25, "seed": 0},
    ],
)
def test_the_solver_agrees_with_the_direct_one(xp, settings):
    X, y = sample(100, 2, batch=(2,))
    w = np.random.default_rng(1).integers(0, 3, 100)
    options = {"degree": 2, "weights": w, "ridge": [[0], [2]]}
    model = gf.fit(xp.asarray(X), xp.asarray(y), solver=gf.GradientDescent(**settings), **options)
    direct = gf.fit(X, y, **options)
    assert_same_fit(model, direct)
    cost = (
        np.sum(w * (y - direct.predict(X)) ** 2, -1) + [[0], [2]] * np.sum(direct.coef**2, -1)
    ) / (2 * direct.n_obs)
    assert_close(xp.host(model.costs)[..., -1], cost)


def test_a_fixed_rate_is_the_textbook_s_on_standardized_terms():
    X, y = sample(100, 3)
    with pytest.warns(gf.FitWarning, match="NOT_CONVERGED"):
        model = gf.fit(X, y, solver=gf.GradientDescent(0.01, max_iter=40))
    design = gf.add_intercept(gf.normalize_z(X, ddof=0))
    assert_close(model.costs, textbook_loop(design, y, np.r_[y.mean(), 0, 0, 0], 0.01, 40)[1])


def test_status_is_per_problem():
    x = np.tile(np.linspace(0, 1, 50), (4, 1))
    y = np.stack([np.full(50, 2.0), np.sin(9 * x[0]), np.full(50, np.nan), x[0]])
    x[3] = 1
    with pytest.warns(gf.FitWarning, match="RANK_DEFICIENT.*NOT_CONVERGED"):
        model = gf.fit(x[..., None], y, 7, missing="omit", solver=gf.GradientDescent(max_iter=2))
    assert model.status.tolist() == [0, 3, 2, 1]
    assert model.costs.shape == (4, 2)
    with pytest.warns(gf.FitWarning, match="NOT_CONVERGED"):
        gf.fit(x[1], y[1], 3, solver=gf.GradientDescent(learning_rate=50))


@pytest.mark.parametrize("batch_size", [None, 8])
def test_dependent_terms_and_groups(batch_size):
    X, y = sample(200)
    X, labels = np.c_[X, X[:, 0] + 2], np.arange(200) ** 2 // 15000
    with pytest.warns(gf.FitWarning, match="3 of 3 problems ended RANK_DEFICIENT"):
        models = [
            gf.fit(X, y, 2, groups=labels, solver=s)
            for s in (gf.GradientDescent(batch_size=batch_size, seed=0), None)
        ]
    assert_same_fit(*models, 1e-8)


@pytest.mark.many_shapes
@pytest.mark.parametrize("batch_size", [None, 40])
@pytest.mark.parametrize(("ridge", "intercept"), [(0.0, True), (3.0, True), (3.0, False)])
def test_descent_on_the_rows_alone(xp, monkeypatch, batch_size, ridge, intercept):
    monkeypatch.setattr(solver, "LARGEST_FACTOR", 0)
    X, y = sample(200, 3)
    X = X * [1, 30, 0.1] + 1
    model = gf.fit(
        xp.asarray(X),
        y,
        2,
        ridge=ridge,
        intercept=intercept,
        solver=gf.GradientDescent(batch_size=batch_size, seed=0),
    )
    exact = exact_fit(X, y, 2, ridge=ridge, intercept=intercept)
    assert_close(model.predict(X), exact.fitted, 1e-9)
    assert_close(model.r2, exact.r2)
    assert np.isnan(xp.host(model.stderr)).all()


@pytest.mark.parametrize(
    "settings", [{"learning_rate": -1}, {"max_iter": 0}, {"tol": np.nan}, {"batch_size": 1.5}]
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        gf.GradientDescent(**settings)


def test_descent_on_the_rows_finds_out_about_flat_directions(monkeypatch):
    monkeypatch.setattr(solver, "LARGEST_FACTOR", 0)
    X, y = sample(200, 20)
    with pytest.warns(gf.FitWarning, match="RANK_DEFICIENT"):
        model = gf.fit(np.c_[X, X[:, 0]], y, solver=gf.GradientDescent())
    assert model.rank == 21
    new = sample(40, 21, seed=1)[0]
    assert_close(model.predict(new), least_norm(np.c_[X, X[:, 0]], y)(new), 1e-8)

    wide = X[:8] * np.geomspace(1e5, 1e7, 20)
    with pytest.warns(gf.FitWarning, match="NOT_CONVERGED"):
        gf.fit(wide, y[:8], ridge=1e-3, solver=gf.GradientDescent())
    with pytest.warns(gf.FitWarning, match="RANK_DEFICIENT"):
        model = gf.fit(X[:8] + 2, y[:8], 2, solver=gf.GradientDescent())
    assert_close(model.predict(X), least_norm(X[:8] + 2, y[:8], 2)(X), 1e-8)


@pytest.mark.parametrize("batch_size", [None, 10])
def test_a_problem_with_no_rows_does_not_diverge(batch_size):
    X, y = sample(60, 2, (2,))
    masked = np.ma.array(y, mask=[[False] * 60, [True] * 60])
    beta, _ = gf.gradient_descent(X, masked, np.zeros(2), 0.01, 5, batch_size, seed=0)
    assert_close(beta[0], textbook_loop(X[0], y[0], np.zeros(2), 0.01, 5, batch_size, 0)[0])
    assert np.isnan(beta[1]).all()
