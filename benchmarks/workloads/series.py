"""Rolling windows, robust fits of spectra, and a cube that is chunked in time."""

import numpy as np

import gramfit as gf
from benchmarks.devices import asking_for, installed, place
from benchmarks.peers import on_each_library
from benchmarks.work import Extrapolated, Work, require

_WINDOW = 250
# A loop over this many spectra stands for one over them all.
_LOOPED = 200


def _last_windows(X, y, ends):
    design = np.c_[np.ones(len(X)), X]
    windows = (slice(end + 1 - _WINDOW, end + 1) for end in ends)
    return np.stack([np.linalg.lstsq(design[own], y[..., own].T)[0][1:].T for own in windows], -2)


def _polars(X, y):
    import polars as pl

    frame, peers = pl.DataFrame(X).with_columns(y=y), {}
    names = frame.columns[:-1]
    if installed("polars_ols"):
        import polars_ols  # noqa: F401

        options = {"window_size": _WINDOW, "add_intercept": True, "mode": "coefficients"}
        by_ols = pl.col("y").least_squares.rolling_ols(*map(pl.col, names), **options)
        peers["polars-ols"] = lambda: frame.select(by_ols).to_series().struct.unnest()[names]
    if installed("polars_ds"):
        import polars_ds

        by_ds = polars_ds.rolling_lin_reg(*names, target="y", window_size=_WINDOW, add_bias=True)
        peers["polars-ds"] = lambda: frame.select(by_ds).to_series().struct["coeffs"]
    return peers


def _by_differences(X, y, *, xp):
    """Subtract cumulative sums, each along a contiguous axis. A spike spoils every later window."""
    columns = xp.stack([xp.ones_like(y), *X.T, y])
    totals = xp.stack([(a * b).cumsum(0) for a in columns[:-1] for b in columns])
    sums = (totals[:, _WINDOW:] - totals[:, :-_WINDOW]).T.reshape(
        -1, len(columns) - 1, len(columns)
    )
    return xp.linalg.solve(sums[..., :-1], sums[..., -1:])[:, 1:, 0]


def rolling(shape, setting):
    if setting.cpu_peers:
        require("polars")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(shape.rows, shape.features))
    y, ends = (
        X.sum(axis=1) + rng.normal(size=shape.rows),
        np.linspace(_WINDOW, len(X) - 1, 50, dtype=int),
    )

    def read(answer):
        rows = answer[(ends - len(X) + len(answer)).tolist()]
        rows = np.array(rows.to_list()) if hasattr(rows, "to_list") else gf.to_numpy(rows)
        return rows[:, : shape.features]

    def prepare(way):
        inputs = [place(array, way) for array in (X, y)]
        return lambda: gf.rolling(*inputs, _WINDOW, **asking_for(way)).coef

    peers = _polars(X, y) if setting.cpu_peers else {}
    if setting.card:
        peers |= on_each_library("cumulative sums", _by_differences, setting.card, X, y)

    return Work(
        f"rolling {shape}, window {_WINDOW}",
        _last_windows(X, y, ends),
        setting.ours(prepare),
        peers,
        read,
        bytes=2 * X.nbytes + y.nbytes,
    )


def _by_cumulative_sums(X, y):
    """`y` is (rows, targets). Totals are subtracted, so a spike spoils every later window."""
    design = np.c_[np.ones(len(X)), X]

    def in_windows(values):
        np.cumsum(values, axis=0, out=values)
        return values[_WINDOW:] - values[:-_WINDOW]

    gram = in_windows(design[:, :, None] * design[:, None, :])
    betas = np.linalg.inv(gram)[:, 1:] @ in_windows(design[:, :, None] * y[:, None, :])
    return betas.transpose(2, 0, 1)


def betas(shape, setting):
    rng = np.random.default_rng(0)
    X, ends = rng.normal(size=(shape.rows, shape.features)), [-900, -77, -1]
    y = rng.normal(size=(shape.batch, shape.features)) @ X.T + rng.normal(
        size=(shape.batch, len(X))
    )
    by_rows = np.ascontiguousarray(y.T)
    return Work(
        f"rolling betas of {shape.batch:,} targets on {len(X):,} × {shape.features}",
        _last_windows(X, y, len(X) + np.array(ends)),
        setting.ours(lambda way: lambda: gf.rolling(X, y, _WINDOW, axis=-1, backend=way).coef),
        {"NumPy cumulative sums": lambda: _by_cumulative_sums(X, by_rows)},
        lambda answer: answer[:, ends],
    )


def _spectra(shape):
    rng, x = np.random.default_rng(0), np.linspace(-1, 1, shape.rows)
    y = rng.normal(1 + x - x**2, 0.1, (shape.batch, shape.rows))
    for _ in range(3):
        first = rng.integers(shape.rows - 8, size=(shape.batch, 1))
        y[np.arange(shape.batch)[:, None], first + np.arange(8)] += (
            rng.uniform(0, 4, first.shape) * np.hanning(10)[1:-1]
        )
    return x, y, min(_LOOPED, shape.batch)


def _robustly(what, shape, setting, loss, name, one, tolerance):
    x, y, count = _spectra(shape)

    def loop():
        return np.stack([one(x, series)[1:] for series in y[:count]])

    return Work(
        f"{what} on {shape.batch:,} spectra of {shape.rows}, degree {shape.degree}",
        loop(),
        setting.ours(lambda way: lambda: gf.fit(x, y, shape.degree, loss=loss, backend=way).coef),
        {name: Extrapolated(loop, shape.batch / count)},
        lambda coef: coef[:count],
        tolerance,
    )


def huber(shape, setting):
    require("statsmodels")
    from statsmodels.api import RLM

    design = np.vander(np.linspace(-1, 1, shape.rows), shape.degree + 1, increasing=True)
    return _robustly(
        "Huber",
        shape,
        setting,
        gf.Huber(),
        "statsmodels RLM",
        lambda _, y: RLM(y, design).fit().params,
        1e-5,
    )


def clipping(shape, setting):
    require("astropy")
    from astropy.modeling import fitting, models
    from astropy.stats import sigma_clip

    fitter = fitting.FittingWithOutlierRemoval(fitting.LinearLSQFitter(), sigma_clip, niter=99)
    start = models.Polynomial1D(shape.degree)
    return _robustly(
        "clipping",
        shape,
        setting,
        gf.Clip(),
        "astropy",
        lambda x, y: fitter(start, x, y)[0].parameters,
        1e-9,
    )


def chunked_cube(shape, setting):
    require("xarray")
    require("dask")
    import xarray as xr

    rng, t = np.random.default_rng(0), np.arange(float(shape.rows))
    values = rng.normal(
        t[:, None, None] / 100, 1, (len(t), min(180, shape.batch), max(1, shape.batch // 180))
    )
    values[rng.random(values.shape) < 0.1] = np.nan
    cube = xr.DataArray(values, {"time": t}, ("time", "lat", "lon")).chunk(time=1)

    def peer():
        return cube.polyfit("time", 1, skipna=True).polyfit_coefficients.compute()[0]

    def prepare(way):
        return lambda: gf.fit(cube.time, cube, missing="omit", backend=way).coef[..., 0]

    return Work(
        f"Dask cube {' × '.join(map(str, values.shape))}, 10% NaN, a step to a chunk",
        peer().to_numpy(),
        setting.ours(prepare),
        {"xr.polyfit": peer},
    )
