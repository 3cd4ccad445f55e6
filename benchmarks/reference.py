"""Right answers from LAPACK's QR and SVD, with no help from gramfit."""

import functools
import itertools

import numpy as np


@functools.cache
def terms_of(n_features, degree):
    """Return each term as the features that it multiplies, in scikit-learn's order."""
    return [
        term
        for size in range(degree + 1)
        for term in itertools.combinations_with_replacement(range(n_features), size)
    ]


def monomials(X, degree, xp=np):
    """Return [1, terms], of shape (..., rows, terms), in any array library."""
    if degree == 1:
        return xp.concatenate([xp.ones_like(X[..., :1]), X], axis=-1)
    columns = {(): xp.ones_like(X[..., 0])}
    for term in terms_of(X.shape[-1], degree)[1:]:
        columns[term] = columns[term[:-1]] * X[..., term[-1]]
    return xp.stack(list(columns.values()), -2).swapaxes(-1, -2)


def triangle(design, y, counts):
    """Return R of [design, y], with each row counted so many times."""
    weighted = np.concatenate([design, y[..., None]], -1)
    weighted *= np.sqrt(counts)[:, None]
    return np.linalg.qr(weighted, mode="r")


def coefficients(X, y, degree, counts):
    r = triangle(monomials(X, degree), y, counts)
    size = r.shape[-1] - 1
    return np.linalg.solve(r[..., :size, :size], r[..., :size, size:])[..., 0]


def _orthonormal_powers(x, degree):
    """Arnoldi's polynomials of one feature. Those past its distinct values are 0."""
    x, basis = x - x.mean(-1, keepdims=True), np.zeros((*x.shape[:-1], degree + 1, x.shape[-1]))
    basis[..., 0, :] = x.shape[-1] ** -0.5
    for power in range(1, degree + 1):
        column = x * basis[..., power - 1, :]
        before = np.linalg.norm(column, axis=-1, keepdims=True)
        for _ in range(2):
            column -= np.vecmat(np.matvec(basis, column), basis)
        norm = np.linalg.norm(column, axis=-1, keepdims=True)
        basis[..., power, :] = column / np.where(norm > 1e-12 * before, norm, np.inf)
    return basis * x.shape[-1] ** 0.5


def fitted_values(X, y, degree, counts):
    """Return the fit at the given rows, which is unique even where the coefficients are not."""
    powers = [_orthonormal_powers(x, degree) for x in np.moveaxis(X, -1, 0)]
    terms = terms_of(X.shape[-1], degree)
    design = np.ones((*y.shape[:-1], len(terms), y.shape[-1]))
    for index, term in enumerate(terms):
        for feature in set(term):
            design[..., index, :] *= powers[feature][..., term.count(feature), :]
    norms = np.linalg.norm(design, axis=-1, keepdims=True)
    design /= np.where(norms > 0, norms, 1)
    r = triangle(design.mT, y, counts)
    each = r.reshape(-1, *r.shape[-2:])
    # LAPACK's SVD may not converge on the rounding that dependent columns leave in R.
    each = np.where(np.abs(each) < 1e-16, 0, each)
    coef = [np.linalg.lstsq(one[:, :-1], one[:, -1], rcond=1e-13)[0] for one in each]
    return np.vecmat(np.reshape(coef, design.shape[:-1]), design)


def normalized(X, method, counts):
    if method == "minmax":
        low = X.min(-2, keepdims=True)
        return (X - low) / (X.max(-2, keepdims=True) - low)
    centred = X - np.vecmat(counts / counts.sum(), X)[..., None, :]
    return centred / np.sqrt(np.vecmat(counts / (counts.sum() - 1), centred**2))[..., None, :]


def descent(design, y, counts, alpha, n_steps):
    """Return the last coefficients, then every cost. R gives the rows' gradients and costs."""
    r = triangle(design, y, counts / counts.sum())
    beta, residual, costs = np.zeros_like(design[..., 0, :]), -r[..., -1], []
    for _ in range(n_steps):
        beta -= alpha * np.vecmat(residual, r[..., :-1])
        residual = np.matvec(r[..., :-1], beta) - r[..., -1]
        costs.append(np.vecdot(residual, residual) / 2)
    return np.concatenate([beta, np.stack(costs, -1)], -1)
