"""Factorizations. None raises: one that fails leaves numbers that may well look finite."""

import math

import numpy as np
from scipy.linalg import lapack

from support.stand_in.arrays import counts, launched, unwrapped


def _library(name, function, loops=lambda rows, columns: False):
    """Wrap a function of one matrix. Where CuPy `loops` over a stack, each is a library call."""

    def call(stack, **options):
        stack = unwrapped(stack)
        *batch, rows, columns = stack.shape
        counts[name] += math.prod(batch) if loops(rows, columns) else 1
        with np.errstate(all="ignore"):
            found = [function(matrix, **options) for matrix in stack.reshape(-1, rows, columns)]
        several = isinstance(found[0], tuple)
        parts = map(np.stack, zip(*found, strict=True) if several else [found])
        results = tuple(launched(part.reshape(*batch, *part.shape[1:]), stack) for part in parts)
        return results if several else results[0]

    return call


def _cholesky(matrix):
    return np.tril(lapack.dpotrf(matrix, lower=True, clean=False)[0]).astype(matrix.dtype)


def _svd(matrix, **options):
    return np.linalg.svd(np.nan_to_num(matrix), **options)


FUNCTIONS = {
    "cholesky": _library("cholesky", _cholesky),
    "qr": _library("qr", np.linalg.qr, lambda rows, columns: True),
    "svd": _library("svd", _svd, lambda rows, columns: max(rows, columns) > 32),
}
