"""The named lists of jobs, and the jobs for a user's own sizes."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.devices import cpu, installed
from benchmarks.race import Job
from benchmarks.sweep import sweep
from benchmarks.tables import TABLES
from benchmarks.work import Setting, Shape
from benchmarks.workloads import descent, fits, kernels, penalties, statistics, transforms
from benchmarks.workloads import series as series_jobs
from benchmarks.workloads.fits import fit

SELECTIONS = {
    "targets": "the jobs that have a target, beside their peers",
    "tables": "polynomials of ten real tables, with the median and the worst speedup",
    "sweep": "every job through every way in, on shapes drawn afresh",
    "kernels": "the three public kernels on explicit polynomial features, for any --backends",
    "growth": "time and memory at one and ten times the size",
    "gpu": "the GPU's speed, certified accuracy and tests, within nine minutes",
}

# The README's chart shows these jobs, by kind. They include the worst losses.
HEADLINES = {
    "Polynomials": ["poly-8-4", "poly-housing-3"],
    "Linear fits": ["linear-c"],
    "Batches": ["batch-cubics", "batch-lines", "groups"],
    "Rolling windows": ["rolling"],
    "Penalties": ["penalty-non-negative", "penalty-folds", "penalty-wide-loo"],
}


def targets():
    backends = Setting(("numpy", *filter(installed, ("torch", "jax"))))
    fit_widely = partial(fit, with_default_pipeline=True)
    table, linear = Shape(200_000, 8, 4), Shape(1_000_000, 100)
    images, series = Shape(240, 1, 2, 256**2), Shape(500, 1, 15, 10_000)
    labelled, columns = Shape(2_000_000, 1, 2), Shape(2_000_000, 50)
    tall = Shape(2_000_000, 20)
    spectra, cubics = Shape(500, 1, 4, 100_000), Shape(64, 1, 3, 100_000)
    narrow, in_float32, frame = Shape(5_000_000, 6), Setting(dtype="float32"), Shape(2_000_000, 4)
    metrics = {"mse": "mean_squared_error", "mae": "mean_absolute_error", "r2": "r2_score"}
    return [
        Job("poly-8-4", fit_widely, table, 10, backends),
        Job("poly-3-6", fit_widely, Shape(1_000_000, 3, 6), 10, backends),
        Job("poly-4-5", fit, Shape(500_000, 4, 5), 10),
        Job("poly-11-3", fit, Shape(200_000, 11, 3), 7),
        Job("poly-10-2", fit, Shape(1_000_000, 10, 2), 5),
        Job("poly-30-2", fit, Shape(200_000, 30, 2), 5),
        Job("poly-1-8", fit, Shape(5_000_000, 1, 8), 6),
        Job("poly-correlated", fit, table, 10, Setting(data="correlated")),
        Job("poly-binary", fit, table, 10, Setting(data="one 0/1 column")),
        Job("poly-three-values", fit, table, 10, Setting(data="one column of 3 values")),
        Job("poly-skewed", fit, table, 10, Setting(data="skewed")),
        Job("poly-housing-3", fit, Shape(150_000, 8, 3), 7, Setting(data="california")),
        Job("poly-housing-4", fit, Shape(150_000, 8, 4), 10, Setting(data="california")),
        Job("linear-c", fit, linear, 2),
        Job("linear-f", fit, linear, 2, Setting(order="F")),
        Job("linear-narrow", fit, narrow, 2),
        Job("linear-20", fit, tall, 2),
        Job("linear-wide", fit, Shape(50_000, 1000), 1.2),
        Job("linear-float32", fit, linear, 1.2, in_float32),
        Job("linear-narrow-float32", fit, narrow, 1.2, in_float32),
        Job("tiny", fit, Shape(25), 1),
        Job("batch-cubics", fit, cubics, 0.8, peer_targets={"NumPy": 10}),
        Job("batch-linear", fit, Shape(200, 8, 1, 20_000), 0.8),
        Job("batch-quintics", fit, Shape(1000, 1, 5, 10_000), 0.8),
        Job("batch-quadratics", fit, Shape(100, 2, 2, 50_000), 0.8),
        Job("batch-lines", fit, Shape(8, 1, 1, 1_000_000), 0.8),
        Job("batch-weights", partial(fits.uneven, gaps=0), cubics),
        Job("batch-gaps", partial(fits.uneven, gaps=0.1), cubics),
        Job("masked-15", fits.masked, series, 1),
        Job("masked-30", fits.masked, replace(series, degree=30), 1),
        Job("cube-gaps", partial(fits.cube, gaps=0.2), images, 4),
        Job("cube-whole", partial(fits.cube, gaps=0), images, 2),
        Job("groups", partial(fits.groups, n_groups=20_000), labelled, 3),
        Job("groups-50", partial(fits.groups, n_groups=50), labelled, 1),
        Job("groups-frame-80", partial(fits.grouped_frame, n_groups=80), frame, 2),
        Job("groups-frame-15000", partial(fits.grouped_frame, n_groups=15_000), frame, 4),
        Job("errors-hc1", partial(statistics.robust, n_clusters=0), tall, 5, megabytes_target=100),
        Job(
            "errors-clusters",
            partial(statistics.robust, n_clusters=5000),
            tall,
            5,
            megabytes_target=100,
        ),
        Job("errors-lags", statistics.trend_map, replace(images, degree=1), 50),
        Job("slopes", statistics.slopes, Shape(1000, 10, 5), 1),
        Job("chosen-terms", statistics.powers_alone, Shape(200_000, 50, 5), 1),
        Job("leave-one-out", statistics.leave_one_out, Shape(20_000, 20), 1),
        Job("rolling", series_jobs.rolling, Shape(1_000_000, 3), 2),
        Job("rolling-betas", series_jobs.betas, Shape(2500, 3, 1, 2000), 1),
        Job("huber", series_jobs.huber, spectra, 50, megabytes_target=200),
        Job("clipping", series_jobs.clipping, spectra, 4),
        Job("levels", statistics.many_levels, Shape(200_000, 3), 1),
        Job("dask-cube", series_jobs.chunked_cube, Shape(365, 1, 1, 180 * 360), 2),
        Job("cross-validate", fits.cross_validation, Shape(50_000, 6, 4), 25),
        Job("predict", transforms.prediction, Shape(500_000, 6, 4), 3),
        Job("predict-linear", transforms.prediction, narrow, 1),
        Job("predict-linear-float32", transforms.prediction, narrow, 1, in_float32),
        Job("features", transforms.expansion, Shape(500_000, 6, 4), 1.2),
        Job(
            "descent",
            descent.full_batch,
            Shape(100_000, 19),
            1,
            peer_targets={"NumPy loop on the rows": 30, "jax": 30},
        ),
        # One epoch of fewer rows does not reach the least cost.
        Job("mini-batch", descent.mini_batches, Shape(100_000, 19), can_shrink=False),
        Job("normalize-z", transforms.normalization, columns, 2),
        Job("normalize-minmax", partial(transforms.normalization, method="minmax"), columns, 2),
        *(
            Job(f"metric-{short}", partial(transforms.metric, name=name), Shape(20_000_000), 2)
            for short, name in metrics.items()
        ),
        *many_targets(Setting()),
    ]


def many_targets(setting):
    job, encoding = partial(Job, setting=setting), Shape(5000, 1000, 1, 5000)
    choice, table = (
        partial(penalties.ridge_choice, ridges=np.logspace(-1, 8, 10)),
        Shape(100_000, 8, 4),
    )
    from_tiny = partial(penalties.ridge_choice, folds="loo", ridges=np.logspace(-8, 2, 21))
    return [
        job("penalty-loo", partial(choice, folds="loo"), encoding, 1.5),
        job("penalty-folds", partial(choice, folds=5), encoding, 2),
        job("penalty-wide-loo", from_tiny, Shape(50, 600), 0.2),
        job("penalty-non-negative", penalties.non_negative, Shape(50, 5, 1, 1_000_000), 10),
        job("penalty-lasso-sparse", partial(penalties.lasso_path, n_true=10), table, 5),
        job("penalty-lasso-dense", partial(penalties.lasso_path, n_true=494), table, 5),
        job(
            "image-stack", penalties.image_stack, Shape(30, 1, 3, 2048**2), 1, megabytes_target=270
        ),
        job("wide-stream", penalties.wide_stream, Shape(512 * 200, 2048), 0.67),
        job("ridge-layer", penalties.ridge_layer, Shape(100, 32, 1, 256), 0.67),
    ]


def real_tables():
    return [
        Job(
            f"{name}-{degree}", fit, Shape(150_000, table.n_features, degree), 1, Setting(data=name)
        )
        for name, table in TABLES.items()
        for degree in (2, 3, 4)
    ]


def growth():
    job = partial(Job, setting=Setting(cpu_peers=False))
    return [
        job("stream", fits.stream, Shape(10**8, 1, 3)),
        job("stream-10x", fits.stream, Shape(10**9, 1, 3)),
        job("cubics", fit, Shape(64, 1, 3, 10**5)),
        job("cubics-10x", fit, Shape(64, 1, 3, 10**6)),
        job("table", fit, Shape(5 * 10**6, 8, 3)),
        job("table-10x", fit, Shape(5 * 10**7, 8, 3)),
    ]


def public_kernels(backends):
    """Each backend gets jobs of its own, so that a ratio compares work on the same device."""
    shapes = {
        "tall": Shape(1_000_000, 3, 4),
        "wide": Shape(100_000, 8, 4),
        "batch": Shape(200, 2, 3, 10_000),
    }
    workloads = {
        "standardize": kernels.standardize,
        "descend": kernels.descend,
        "solve": kernels.solve_normal_equations,
    }
    return [
        Job(f"{name}-{size}", workload, shape, setting=Setting((backend,)))
        for backend in backends
        for name, workload in workloads.items()
        for size, shape in shapes.items()
    ]


def gpu(card):
    """The headline jobs come first, in case the run is stopped. The CPU may stand in for a card."""
    on_card = Setting((card.arrays,), cpu_peers=False, card=card)
    on_both = replace(on_card, ways=tuple(filter(None, (card.arrays, card.torch))))
    beside_numpy = replace(on_card, ways=tuple(dict.fromkeys((card.arrays, "numpy"))))
    from_host = Setting((f"{card.arrays} from the host", "numpy"), cpu_peers=False)
    # The peers' matrix of terms stays under 2 ** 31 values, past which cuSOLVER may fault.
    job, table = partial(Job, target=3, setting=on_card), Shape(4_000_000, 8, 4)
    return [
        job("batch-cubics", fit, Shape(64, 1, 3, 1_000_000)),
        job("batch-linear", fit, Shape(200, 8, 1, 100_000)),
        job("poly-8-4", fit, table, setting=beside_numpy, megabytes_target=4000),
        job("wampler1", partial(fits.wampler, number=1), Shape(21, 1, 5), setting=on_both),
        job("wampler2", partial(fits.wampler, number=2), Shape(21, 1, 5), setting=on_both),
        job("linear", fit, Shape(50_000_000, 20)),
        job("cube-gaps", partial(fits.cube, gaps=0.2), Shape(240, 1, 2, 1024**2)),
        job("predict", transforms.prediction, table),
        job("normalize-z", transforms.normalization, Shape(20_000_000, 50)),
        job("descent", descent.full_batch, Shape(1000, 15, 1, 10_000)),
        job("rolling", series_jobs.rolling, Shape(10_000_000, 3)),
        job("groups", partial(fits.groups, n_groups=10**6), Shape(10**8, 1, 2)),
        Job("host", fit, Shape(50_000_000, 16), setting=from_host, rate_target=("upload", 0.7)),
        *public_kernels([card.arrays]),
        *(replace(job, target=None) for job in many_targets(on_card)),
    ]


def selected(name, seed=0, card=None, backends=("numpy",)):
    """Return a selection's jobs. With no card, the GPU's are a rehearsal on the CPU."""
    makers = {
        "targets": targets,
        "tables": real_tables,
        "sweep": lambda: list(sweep(seed)),
        "kernels": lambda: public_kernels(backends),
        "growth": growth,
        "gpu": lambda: gpu(card or cpu()),
    }
    return makers[name]()


def own_sizes(shapes, setting):
    linear_shapes = dict.fromkeys(replace(shape, degree=1) for shape in shapes)
    workloads = {
        "normalize": (transforms.normalization, linear_shapes),
        "descent": (descent.full_batch, linear_shapes),
        "fit": (fit, shapes),
        "predict": (transforms.prediction, shapes),
    }
    return [
        Job(name, workload, shape, setting=setting)
        for name, (workload, its_shapes) in workloads.items()
        for shape in its_shapes
    ]
