"""The jobs that have a target: the least ratio of the fastest peer's time to ours."""

from functools import partial

import numpy as np

from benchmarks import workloads as w

TARGETS = {
    "poly-8-4": (3, partial(w.single_fit, 200_000, 8, 4, extras=True)),
    "poly-3-6": (3, partial(w.single_fit, 1_000_000, 3, 6, extras=True)),
    "poly-4-5": (3, partial(w.single_fit, 500_000, 4, 5)),
    "poly-11-3": (2, partial(w.single_fit, 200_000, 11, 3)),
    "poly-10-2": (2, partial(w.single_fit, 1_000_000, 10, 2)),
    "poly-30-2": (2, partial(w.single_fit, 200_000, 30, 2)),
    "poly-1-8": (6, partial(w.single_fit, 5_000_000, 1, 8)),
    "linear-c": (1.5, partial(w.single_fit, 1_000_000, 100, 1)),
    "linear-f": (1.5, partial(w.single_fit, 1_000_000, 100, 1, order="F")),
    "linear-narrow": (1.2, partial(w.single_fit, 5_000_000, 6, 1)),
    "linear-wide": (1.2, partial(w.single_fit, 50_000, 1000, 1)),
    "linear-float32": (1.2, partial(w.single_fit, 1_000_000, 100, 1, np.float32)),
    "tiny": (1, partial(w.single_fit, 25, 1, 1)),
    "batch-cubics": (3, partial(w.batch_fit, 100_000, 64, 1, 3)),
    "batch-linear": (1, partial(w.batch_fit, 20_000, 200, 8, 1)),
    "cube-gaps": (10, partial(w.cube_fit, 240, 256, 2, 0.2)),
    "cube-whole": (2, partial(w.cube_fit, 240, 256, 2, 0)),
    "groups": (3, partial(w.grouped_fit, 2_000_000, 20_000, 2)),
    "cross-validate": (25, partial(w.cross_validation, 50_000, 6, 4)),
    "predict": (3, partial(w.prediction, 500_000, 6, 4)),
    "features": (1.2, partial(w.expansion, 500_000, 6, 4)),
    "descent": (30, partial(w.full_batch_descent, 100_000, 20, 1500)),
    "mini-batch": (None, partial(w.mini_batch_descent, 100_000, 20, 256)),
    "normalize-z": (2, partial(w.normalization, 2_000_000, 50, "z")),
    "normalize-minmax": (2, partial(w.normalization, 2_000_000, 50, "minmax")),
    "metric-mse": (2, partial(w.metric, 20_000_000, "mean_squared_error")),
    "metric-mae": (2, partial(w.metric, 20_000_000, "mean_absolute_error")),
    "metric-r2": (2, partial(w.metric, 20_000_000, "r2_score")),
}
