"""Every public job through every way in, on shapes drawn afresh."""

import os
from functools import partial

import numpy as np

from benchmarks.devices import installed
from benchmarks.race import Job
from benchmarks.work import Setting, Shape
from benchmarks.workloads import descent, fits, series, statistics, transforms

# Roughly the number of values that a job touches.
SIZES = {"tiny": 3e2, "middling": 3e5, "large": 3e7}
METRICS = ["mean_squared_error", "root_mean_squared_error", "mean_absolute_error", "r2_score"]


def sweep(seed):
    rng = np.random.default_rng(seed)
    for size in SIZES:
        yield from _jobs(rng, size)


def _jobs(rng, size):
    def between(low, high):
        return int(rng.integers(low, high + 1))

    def rows(width, least=20):
        return max(least, int(SIZES[size] * rng.uniform(0.6, 1.4) / width))

    def job(kind, workload, shape, setting=None, **options):
        return Job(
            f"{kind}-{size}", partial(workload, **options), shape, None, setting or Setting()
        )

    tiny = size == "tiny"
    if os.environ.get("GRAMFIT_REFERENCE_DATA") and not tiny:
        for way in ("numpy", "frame", "stream", "estimator"):
            yield job(
                "fit",
                fits.fit,
                Shape(rows(200, 3000), 8, between(1, 3)),
                Setting((way,), "california"),
            )
    settings = [Setting(), Setting(order="F"), Setting(dtype="float32")]
    settings += [Setting((backend,)) for backend in filter(installed, ("numba", "torch", "jax"))]
    for setting in [*settings, *(Setting((way,)) for way in ("frame", "stream", "estimator"))]:
        width = between(1, 4) if tiny else round(np.exp(rng.uniform(1, 5)))
        yield job("fit", fits.fit, Shape(rows(width, 3 * width + 20), width), setting)
        width = between(1, 2 if tiny else 9)
        degree = 2 if tiny else between(2, 4 + 4 // width)
        shape = Shape(rows(3 * width**2, 30 if tiny else 3000), width, degree)
        yield job("fit", fits.fit, shape, setting)
    for setting in settings:
        width, degree = between(2, 7), between(1, 3)
        cost = width ** (1 + degree // 2)
        yield job("predict", transforms.prediction, Shape(rows(cost), width, degree), setting)
        shape = Shape(rows(2 * cost), width, degree + 1)
        yield job("features", transforms.expansion, shape, setting)
        width, method = between(2, 10 if tiny else 80), rng.choice(["z", "minmax"])
        shape = Shape(rows(width), width)
        yield job("normalize", transforms.normalization, shape, setting, method=method)
        if setting.order == "C":
            yield job(
                "metric", transforms.metric, Shape(rows(2)), setting, name=rng.choice(METRICS)
            )
            length = between(20, 300)
            width, degree = [(1, between(1, 5)), (between(2, 9), 1)][between(0, 1)]
            shape = Shape(length, width, degree, rows(3 * length * width, 3))
            yield job("batch", fits.fit, shape, setting)
    length = between(30, 400)
    for gaps in (0, 0.1):
        shape = Shape(length, 1, between(1, 3), rows(4 * length, 4))
        yield job("cube", fits.cube, shape, gaps=gaps)
    shape = Shape(rows(15, 100), 1, between(1, 2))
    yield job("groups", fits.groups, shape, n_groups=max(2, shape.rows // between(30, 500)))
    yield job("split", transforms.split, Shape(rows(10), between(2, 20)))
    shape = Shape(rows(300), between(1, 9 if tiny else 39))
    yield job("descent", descent.full_batch, shape, n_steps=between(200, 1000))
    shape = Shape(rows(100, 600), between(1, 6))
    yield job("rolling", series.rolling, shape)
    length = between(60, 900)
    for kind, workload in (("huber", series.huber), ("clipping", series.clipping)):
        yield job(kind, workload, Shape(length, 1, between(1, 4), rows(10 * length, 2)))
    width = between(2, 30)
    for n_clusters in (0, between(20, 90)):
        yield job(
            "errors", statistics.robust, Shape(rows(3 * width, 200), width), n_clusters=n_clusters
        )
    yield job(
        "levels",
        statistics.many_levels,
        Shape(rows(100, 400), between(1, 8)),
        n_levels=between(20, 2000),
    )
    yield job("loo", statistics.leave_one_out, Shape(rows(100, 100), between(2, 40)))
    shape = Shape(rows(300, 200), between(2, 4), between(2, 4))
    yield job("validate", fits.cross_validation, shape)
