"""Least squares in 120-digit arithmetic, written without any of gramfit."""

import itertools
from dataclasses import dataclass

import mpmath
import numpy as np
from numpy.testing import assert_allclose

from gramfit import to_numpy

_context = mpmath.mp.clone()
_context.dps = 120
_exact = np.frompyfunc(lambda v: v if isinstance(v, _context.mpf) else _context.mpf(float(v)), 1, 1)


def exactly(*arrays):
    return [_exact(np.asarray(array)) for array in arrays]


def terms(X, degree, linear=()):
    """Return the columns [1, terms] in scikit-learn's order."""
    X = np.asarray(X).reshape(len(X), -1)
    columns = [X[:, 0] * 0 + 1]
    for k in range(1, degree + 1):
        for factors in itertools.combinations_with_replacement(range(X.shape[1]), k):
            if k == 1 or not set(factors) & set(linear):
                columns.append(np.prod(X[:, factors], axis=1))
    return np.stack(columns, axis=1)


@dataclass
class Exact:
    coef: np.ndarray
    """The intercept, or 0, then the coefficients."""
    fitted: np.ndarray
    stderr: np.ndarray
    residual_std: float
    r2: float
    solution: np.ndarray
    covariance: np.ndarray
    """These two keep all their digits."""


def exact_fit(X, y, degree=1, *, intercept=True, weights=None, ridge=0.0, linear=()):
    design = terms(_exact(np.asarray(X)), degree, linear)[:, int(not intercept) :]
    y = _exact(np.asarray(y))
    w = _exact(np.ones(len(y)) if weights is None else np.asarray(weights))
    gram = (design.T * w) @ design
    for k in range(int(intercept), len(gram)):
        gram[k, k] += ridge
    norms = np.array([_context.sqrt(value) for value in gram.diagonal()])
    inverse = _context.matrix((gram / np.outer(norms, norms)).tolist()) ** -1
    inverse = np.array(inverse.tolist()) / np.outer(norms, norms)
    coef = inverse @ ((design.T * w) @ y)
    fitted = design @ coef
    rss = w @ (y - fitted) ** 2
    tss = w @ (y - (w @ y / w.sum() if intercept else 0)) ** 2
    freedom = np.count_nonzero(w) - len(coef)
    variance = rss / freedom if freedom > 0 else _context.nan
    stderr = [float(_context.sqrt(variance * value)) for value in inverse.diagonal()]
    return Exact(
        np.array([0.0] * (not intercept) + [float(value) for value in coef]),
        fitted.astype(float),
        np.array([np.nan] * (not intercept) + stderr),
        float(_context.sqrt(variance)),
        float(1 - rss / tss) if tss else 1.0,
        coef,
        inverse * variance,
    )


def least_norm(X, y, degree=1):
    """Return the polynomial of least norm in the centred features' terms, centred and scaled."""
    design = terms(X - X.mean(axis=0), degree)[:, 1:]
    means = design.mean(axis=0)
    norms = np.linalg.norm(design - means, axis=0)
    coef = np.linalg.pinv((design - means) / norms, rcond=1e-10) @ (y - y.mean()) / norms
    return lambda new: y.mean() + (terms(new - X.mean(axis=0), degree)[:, 1:] - means) @ coef


def without(dropped, X, y, degree=1, **options):
    """Return the exact fit that lacks some terms, with NaN in their places."""
    design = terms(_exact(np.asarray(X)), degree, options.pop("linear", ()))[:, 1:]
    exact = exact_fit(np.delete(design, dropped, axis=1), y, **options)
    places = 1 + np.array(dropped, dtype=int) - np.arange(len(dropped))
    exact.coef, exact.stderr = (np.insert(a, places, np.nan) for a in (exact.coef, exact.stderr))
    return exact


def answer(model):
    """Return a model's [intercept, coef] as NumPy: (..., 1 + terms)."""
    return np.concatenate([to_numpy(model.intercept)[..., None], to_numpy(model.coef)], axis=-1)


def assert_close(actual, expected, tolerance=1e-10):
    """Compare relative to the largest expected value, shapes included."""
    actual, expected = to_numpy(actual), np.asarray(expected, dtype=float)
    assert actual.shape == expected.shape
    size = np.nanmax(np.abs(expected), initial=0.0)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * size)


def assert_same_fit(model, other, tolerance=1e-9):
    assert_close(answer(model), answer(other), tolerance)
    for name in ("stderr", "r2", "residual_std"):
        assert_close(getattr(model, name), to_numpy(getattr(other, name)), 100 * tolerance)
    for name in ("n_obs", "rank", "status"):
        assert np.array_equal(to_numpy(getattr(model, name)), to_numpy(getattr(other, name)))


def sample(n_rows=200, n_features=2, batch=(), seed=0, noise=0.1):
    """Return X and a smooth, noisy y."""
    rng = np.random.default_rng(seed)
    X = rng.normal(0.5, 1.0, (*batch, n_rows, n_features))
    return X, np.sin(X.sum(axis=-1)) + X[..., 0] ** 2 + noise * rng.normal(size=(*batch, n_rows))
