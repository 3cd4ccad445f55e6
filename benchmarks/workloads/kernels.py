"""The three public kernels, on an explicit matrix of polynomial features."""

import functools
import importlib
from dataclasses import replace

import numpy as np

import gramfit as gf
from benchmarks import data, reference
from benchmarks.devices import place
from benchmarks.peers import descent, lazily
from benchmarks.work import Work
from gramfit import kernels


def _expanded(shape, setting):
    """Return a sample whose features are the polynomial terms, with the constant first."""
    sample = data.draw(shape, setting)
    return replace(sample, X=np.ascontiguousarray(reference.monomials(sample.X, shape.degree)))


def _label(kernel, A, shape, setting):
    return setting.describe(f"{kernel} {replace(shape, features=A.shape[-1])}")


def _ours(kernel, setting, *arrays):
    return setting.ours(lambda way: functools.partial(kernel, *(place(a, way) for a in arrays)))


def _plain(name, expression, setting, *arrays):
    """Return an expression as a peer, in the library of each backend."""

    def in_library(way):
        library = {"jax": "jax.numpy", "numba": "numpy"}.get(own := way.split(":")[0], own)
        inputs, xp = lazily(way, *arrays), importlib.import_module(library)
        return lambda: expression(*inputs(), xp=xp)

    return {f"{name} on {way}": in_library(way) for way in setting.ways}


def _z_scores(X, *, xp):
    centred = X - X.mean(-2)[..., None, :]
    return centred / xp.sqrt((centred * centred).sum(-2) / (X.shape[-2] - 1))[..., None, :]


def standardize(shape, setting):
    sample = _expanded(shape, setting)
    X, checked = sample.whole(sample.X[..., 1:]), (..., slice(0, 20), slice(None))
    expected = reference.normalized(sample.X[..., 1:], "z", sample.counts)[checked]
    return Work(
        _label("standardize", X, shape, setting),
        sample.for_each_problem(expected),
        _ours(kernels.standardize, setting, X),
        _plain("(X - mean) / std", _z_scores, setting, X),
        lambda answer: gf.to_numpy(answer[checked]),
        setting.tolerance(1e-11, 1e-4),
        flops=5 * X.size,
        bytes=3 * X.nbytes,
    )


def _solve(A, y, *, xp):
    transposed = A.swapaxes(-1, -2)
    return xp.linalg.solve(transposed @ A, transposed @ y[..., None])[..., 0]


def solve_normal_equations(shape, setting):
    sample = _expanded(shape, setting)
    A, y = sample.whole(sample.X), sample.whole(sample.y)
    expected = reference.coefficients(sample.X[..., 1:], sample.y, 1, sample.counts)
    return Work(
        _label("solve_normal_equations", A, shape, setting),
        sample.for_each_problem(expected),
        _ours(kernels.solve_normal_equations, setting, A, y),
        _plain("solve(A.T @ A, A.T @ y)", _solve, setting, A, y),
        tolerance=setting.tolerance(1e-9, 1e-2),
        flops=A.size * (A.shape[-1] + 3),
        bytes=A.nbytes,
    )


def descend(shape, setting, *, n_steps=1000):
    sample = _expanded(shape, setting)
    A, y = sample.whole(sample.X), sample.whole(sample.y)
    # No eigenvalue is above the trace, so this rate is stable.
    start, rate = np.zeros_like(A[..., 0, :]), float(1 / (sample.X**2).mean(-2).sum(-1).max())
    expected = reference.descent(sample.X, sample.y, sample.counts, rate, n_steps)
    loop = functools.partial(descent.gram_loop, alpha=rate, n_steps=n_steps)
    size = A.shape[-1]
    return Work(
        _label(f"descend {n_steps:,} steps on", A, shape, setting),
        sample.for_each_problem(expected),
        _ours(functools.partial(kernels.descend, rate=rate, steps=n_steps), setting, A, y, start),
        _plain("loop on the Gram matrix", loop, setting, A, y, start),
        lambda answer: np.concatenate([gf.to_numpy(part) for part in answer], axis=-1),
        setting.tolerance(1e-9, 1e-3),
        flops=A.size * (size + 3) + 2 * n_steps * size * start.size,
        bytes=A.nbytes,
    )
