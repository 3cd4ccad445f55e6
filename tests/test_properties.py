"""Seeded property tests. The failure that they hunt is `OK` with a wrong answer."""

import warnings

import numpy as np
import pytest
from support.oracle import answer, assert_close, assert_same_fit, exact_fit, sample, terms
from threadpoolctl import threadpool_limits

import gramfit as gf
from gramfit._devices import HOST, backend_named

SEEDS = range(12)
EPS = np.finfo(float).eps


def random_problem(seed):
    rng = np.random.default_rng(seed)
    n_features = int(rng.integers(1, 4))
    degree = int(rng.integers(1, {1: 8, 2: 5, 3: 3}[n_features] + 1))
    draw = rng.choice([rng.normal, rng.uniform, rng.exponential])
    X = np.round(draw(size=(int(rng.integers(40, 90)), n_features)) * 2**20) / 2**20
    signal = terms(X, degree) @ rng.normal(size=terms(X, degree).shape[1])
    return rng, X, signal + 10.0 ** rng.uniform(-7, 1) * rng.normal(size=len(X)), degree


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_the_oracle(either_path, seed):
    rng, X, y, degree = random_problem(seed)
    options = {"weights": rng.lognormal(0, 2, len(y)), "intercept": seed % 3 > 0}
    model, exact = gf.fit(X, y, degree, **options), exact_fit(X, y, degree, **options)
    assert_close(model.predict(X), exact.fitted)
    assert_close(model.stderr, exact.stderr[1:], 1e-6)
    assert_close(model.r2, exact.r2)


@pytest.mark.parametrize("seed", SEEDS)
def test_units_origin_and_row_order(either_path, seed):
    rng, X, y, degree = random_problem(seed)
    fitted = exact_fit(X, y, degree).fitted
    units = 10.0 ** rng.uniform(-30, 30, X.shape[1])
    # The features have 20 fractional bits, so this shift is exact.
    origin = rng.integers(-(2**30), 2**30, X.shape[1])
    order = rng.permutation(len(y))
    assert_close(gf.fit(X * units, y, degree).predict(X * units), fitted)
    assert_close(gf.fit(X + origin, y, degree).predict(X + origin), fitted)
    assert_close(gf.fit(X[order], y[order], degree).predict(X), fitted)


@pytest.mark.parametrize("seed", SEEDS)
def test_weights_are_repeated_rows(either_path, seed):
    rng, X, y, degree = random_problem(seed)
    times = rng.integers(0, 5, len(y))
    repeated = gf.fit(np.repeat(X, times, axis=0), np.repeat(y, times), degree, ridge=seed % 2)
    weighted = gf.fit(X, y, degree, weights=times, ridge=seed % 2)
    assert_close(weighted.predict(X[times > 0]), repeated.predict(X[times > 0]))
    assert_close(weighted.r2, repeated.r2)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.many_shapes
@pytest.mark.parametrize("shared_x", [False, True])
@pytest.mark.parametrize("tile", [2**9, 2**19])
def test_a_batch_of_mixed_troubles_equals_a_loop(xp, monkeypatch, shared_x, tile):
    monkeypatch.setattr(backend_named(xp.backend), "tile_elements", tile)
    rng = np.random.default_rng(0)
    X, y = sample(30, 2, batch=(120,))
    X[::7, :, 1] = X[::7, :, 0] + 1e-5 * X[::7, :, 1]
    X[1::11, :, 1] = 4.0
    X[2::13] *= 1e100
    X = X[3] if shared_x else X
    y[3::5] = np.broadcast_to(X, (120, 30, 2))[3::5, :, 0] / np.abs(X).max()
    y[rng.random(y.shape) < rng.random((120, 1)) ** 4] = np.nan
    model = gf.fit(xp.asarray(X), xp.asarray(y), 2, missing="omit")
    predicted = model.predict(X)
    for i in range(120):
        X1 = X if shared_x else X[i]
        one = gf.fit(X1, y[i], 2, missing="omit")
        for name in ("status", "rank", "n_obs"):
            assert xp.host(getattr(model, name))[i] == getattr(one, name)
        seen = ~np.isnan(y[i])
        assert_close(predicted[i, seen], one.predict(X1[seen]), 1e-5 if i % 7 == 0 else 1e-9)


@pytest.mark.parametrize("tile", [2**8, 2**11, 2**14])
@pytest.mark.parametrize("n_threads", [1, 2, 5])
@pytest.mark.parametrize("gap", [1.0, 1e-3, 1e-6])
def test_block_size_and_thread_count(monkeypatch, tile, n_threads, gap):
    X, y = sample(5000, 2)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    y = np.stack([y, 1 + X @ [1, 2] + 1e-3 * y])
    expected = gf.fit(X, y)
    monkeypatch.setattr(HOST, "tile_elements", tile)
    with threadpool_limits(n_threads):
        assert_same_fit(gf.fit(X, y), expected, 1e-10 if gap > 1e-6 else 1e-7)


@pytest.mark.many_shapes
@pytest.mark.parametrize("seed", range(4))
def test_backends_agree(xp, either_path, seed):
    _, X, y, degree = random_problem(seed)
    assert_close(
        gf.fit(xp.asarray(X), xp.asarray(y), degree).predict(X), gf.fit(X, y, degree).predict(X)
    )


@pytest.mark.parametrize("digits", range(14))
@pytest.mark.parametrize("residual", [0.0, 1e-6, 1.0])
def test_condition_numbers(either_path, digits, residual):
    rng = np.random.default_rng(digits)
    condition = 10.0**digits
    q = np.linalg.qr(rng.normal(size=(60, 6)))[0]
    X = (q[:, :5] * np.geomspace(1, 1 / condition, 5)) @ np.linalg.qr(rng.normal(size=(5, 5)))[0]
    y = X @ rng.normal(size=5) + residual * q[:, 5]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = gf.fit(X, y, intercept=False)
    exact = exact_fit(X, y, intercept=False).coef
    # The first-order bound that a backward-stable QR meets.
    bound = 4 * EPS * (condition + condition**2 * residual / np.linalg.norm(exact))
    assert model.rank == 5
    assert_close(answer(model), exact, max(1e-10, bound))
