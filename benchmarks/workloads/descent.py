"""Textbook gradient descent, on a column of ones and standardized features."""

from dataclasses import replace

import numpy as np

import gramfit as gf
from benchmarks import data, reference
from benchmarks.devices import asking_for, place
from benchmarks.peers import descent
from benchmarks.work import Work


def _sample(shape, setting):
    sample = data.draw(replace(shape, degree=1), setting)
    design = reference.monomials(reference.normalized(sample.X, "z", sample.counts), 1)
    noise = np.random.default_rng(0).normal(size=sample.y.shape)
    return replace(sample, X=design, y=sample.y + noise)


def full_batch(shape, setting, *, n_steps=1500):
    sample, n_columns = _sample(shape, setting), shape.features + 1
    X, y = sample.whole(sample.X), sample.whole(sample.y)
    # No eigenvalue is above the number of columns, so this rate is stable.
    start, alpha = np.zeros_like(X[..., 0, :]), min(0.01, 1 / n_columns)
    expected = reference.descent(sample.X, sample.y, sample.counts, alpha, n_steps)

    def prepare(way):
        inputs = [place(array, way) for array in (X, y, start)]
        return lambda: gf.gradient_descent(*inputs, alpha, n_steps, **asking_for(way))

    return Work(
        setting.describe(f"{n_steps:,} descent steps on {replace(shape, features=n_columns)}"),
        sample.for_each_problem(expected),
        setting.ours(prepare),
        descent.full_batch(X, y, start, alpha, n_steps, setting),
        lambda answer: np.concatenate([gf.to_numpy(part) for part in answer], axis=-1),
        setting.tolerance(1e-9, 1e-6),
        flops=X.size * n_columns + 2 * n_steps * start.size * n_columns,
        bytes=X.nbytes,
    )


def mini_batches(shape, setting, *, batch_size=256):
    """One epoch, at rates that bring everyone within 1% of the least cost."""
    sample, n_columns = _sample(shape, setting), shape.features + 1
    X, y, start = sample.whole(sample.X), sample.whole(sample.y), np.zeros(n_columns)
    rate = 0.006 / n_columns

    def cost(beta):
        return np.mean((X @ gf.to_numpy(beta) - y) ** 2) / 2

    def prepare(way):
        given = X, y, start, rate * batch_size, 1, batch_size
        return lambda: gf.gradient_descent(*given, seed=0, backend=way)[0]

    return Work(
        f"mini-batches of {batch_size} on {len(y):,} × {n_columns}, to 1% of the least cost",
        cost(np.linalg.lstsq(X, y)[0]),
        setting.ours(prepare),
        descent.one_epoch(X, y, rate, batch_size),
        cost,
        tolerance=0.01,
        bytes=X.nbytes,
    )
