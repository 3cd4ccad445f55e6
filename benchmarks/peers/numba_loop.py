"""A compiled loop over problems: sums in cache, then Cholesky, on every core."""

import functools

import numba
import numpy as np

from benchmarks.reference import terms_of

# Enough for any number of cores, and few enough that scratch arrays cost nothing.
_CHUNKS = 256


@numba.njit(fastmath=True, error_model="numpy", inline="always")
def _solve_in_place(gram, beta, size):
    for i in range(size):
        for j in range(i + 1):
            total = gram[i, j]
            for k in range(j):
                total -= gram[i, k] * gram[j, k]
            gram[i, j] = np.sqrt(total) if i == j else total / gram[j, j]
        for k in range(i):
            beta[i] -= gram[i, k] * beta[k]
        beta[i] /= gram[i, i]
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            beta[i] -= gram[k, i] * beta[k]
        beta[i] /= gram[i, i]


@functools.cache
def compiled_loop(n_features, degree):
    """Return a function of (X, y), compiled with the sizes as constants."""
    terms = terms_of(n_features, degree)
    size, index = len(terms), {term: i for i, term in enumerate(terms)}
    parents = np.array([index[term[:-1]] for term in terms])
    factors = np.array([term[-1] if term else 0 for term in terms])

    @numba.njit(fastmath=True, error_model="numpy")
    def fit_some(X, y, betas):
        n_rows = y.shape[1]
        design, gram = np.ones((size, n_rows)), np.empty((size, size))
        for p in range(len(y)):
            for i in range(1, size):
                parent, factor = parents[i], factors[i]
                for row in range(n_rows):
                    design[i, row] = design[parent, row] * X[p, row, factor]
            for i in range(size):
                for j in range(i + 1):
                    if n_features == 1 and j > 0 and i < size - 1:
                        continue
                    total = 0.0
                    for row in range(n_rows):
                        total += design[i, row] * design[j, row]
                    gram[i, j] = total
                total = 0.0
                for row in range(n_rows):
                    total += design[i, row] * y[p, row]
                betas[p, i] = total
            if n_features == 1:
                # Powers of one feature have a Gram matrix that is constant along antidiagonals.
                for i in range(size - 2, 0, -1):
                    for j in range(1, i + 1):
                        gram[i, j] = gram[i + 1, j - 1]
            _solve_in_place(gram, betas[p], size)

    @numba.njit(parallel=True)
    def fit(X, y):
        betas, n_chunks = np.empty((len(y), size)), min(_CHUNKS, len(y))
        for chunk in numba.prange(n_chunks):
            start, stop = chunk * len(y) // n_chunks, (chunk + 1) * len(y) // n_chunks
            fit_some(X[start:stop], y[start:stop], betas[start:stop])
        return betas

    return fit
