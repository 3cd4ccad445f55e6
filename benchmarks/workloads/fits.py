"""Fits by the normal equations."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

import gramfit as gf
from benchmarks import data, reference
from benchmarks.devices import asking_for, installed, place
from benchmarks.peers import batches, fits, on_each_library
from benchmarks.work import Work, require


def _finished(model):
    """Put `coef` first, so that the clock waits for it."""
    return model.coef, model


def _model_of(answer):
    is_ours = isinstance(answer, tuple) and isinstance(answer[1], gf.Model)
    return answer[1] if is_ours else answer


def _coefficients_of(answer):
    answer = _model_of(answer)
    if isinstance(answer, np.polynomial.Polynomial):
        return answer.convert().coef
    parts = (answer.intercept, answer.coef) if isinstance(answer, gf.Model) else answer
    intercept, coef = map(gf.to_numpy, parts)
    return np.concatenate([intercept.reshape(*coef.shape[:-1], 1), coef], axis=-1)


def _values_of(answer, X, degree):
    answer = _model_of(answer)
    if isinstance(answer, np.polynomial.Polynomial):
        return answer(X[:, 0])
    if hasattr(answer, "predict"):
        return gf.to_numpy(answer.predict(X))
    return np.matvec(reference.monomials(X, degree), _coefficients_of(answer))


def _stream(chunks, degree):
    accumulator = gf.Accumulator(degree)
    for X, y in chunks:
        accumulator.update(X, y)
    return _finished(accumulator.fit())


def _through(way, X, y, degree):
    if way == "frame":
        require("pandas")
        import pandas as pd

        frame = pd.DataFrame(X).add_prefix("x")
        return lambda: _finished(gf.fit(frame, y, degree))
    if way == "estimator":
        require("sklearn")
        from gramfit.sklearn import PolynomialRegression

        return lambda: _finished(PolynomialRegression(degree).fit(X, y).model_)
    if way == "stream":
        step = max(100_000, len(y) // 10)
        chunks = [(X[i : i + step], y[i : i + step]) for i in range(0, len(y), step)]
        return lambda: _stream(chunks, degree)
    if (backend := way.removesuffix(" from the host")) != way:
        return lambda: _finished(gf.fit(X, y, degree, backend=backend))
    X, y = place(X, way), place(y, way)
    return lambda: _finished(gf.fit(X, y, degree, **asking_for(way)))


def _check(sample, *, by_coefficients):
    """Return the reference, and how to read an answer in its form."""
    degree = sample.shape.degree
    problem = (sample.X, sample.y, degree, sample.counts)
    if by_coefficients:
        return sample.for_each_problem(reference.coefficients(*problem)), _coefficients_of
    n_checked = min(2000, max(2, 10**7 // ((sample.shape.batch or 1) * sample.shape.terms)))
    rows = sample.for_each_problem(sample.X[..., :n_checked, :])
    values = sample.for_each_problem(reference.fitted_values(*problem)[..., :n_checked])
    return values, lambda answer: _values_of(answer, rows, degree)


def fit(shape, setting, *, with_default_pipeline=False):
    """One table, or a stack of them."""
    sample, degree = data.draw(shape, setting), shape.degree
    X, y = sample.whole(sample.X), sample.whole(sample.y)
    # Elsewhere the coefficients are ill-determined or not unique, but the fitted values are sure.
    well_conditioned = (
        setting.data == "independent" and degree <= 8 and shape.rows >= 4 * shape.terms
    )
    expected, read = _check(sample, by_coefficients=well_conditioned)
    ours, peers = setting.ours(lambda way: _through(way, X, y, degree)), {}
    if shape.batch:
        peers = batches.stacked(X, y, shape, setting)
    else:
        if setting.cpu_peers:
            peers |= fits.on_cpu(X, y, shape, well_conditioned=well_conditioned)
        if setting.card:
            peers |= fits.on_card(X, y, shape, setting.card)
    work = Work(
        setting.describe(f"fit {shape}, degree {degree}"),
        expected,
        ours,
        peers,
        read,
        setting.tolerance(1e-9) if well_conditioned else setting.tolerance(1e-6, 1e-3),
        # A ridge is the usual answer to such tables, though it moves the fitted values.
        peer_tolerance=0.05 if well_conditioned else 0.5,
        flops=2 * y.size * (replace(shape, degree=2 * degree).terms + shape.terms),
        bytes=X.nbytes + y.nbytes,
    )
    if with_default_pipeline and installed("sklearn"):
        work.also["default pipeline"] = lambda: fits.default_pipeline(X, y, degree)
    return work


def uneven(shape, setting, *, gaps):
    """A stack of curves with weights, or else with gaps."""
    rng, degree, some = np.random.default_rng(0), shape.degree, slice(0, 200)
    x = rng.normal(size=(shape.batch, shape.rows))
    y, w = np.sin(x) + rng.normal(size=x.shape), rng.uniform(0.5, 2, x.shape)
    w = rng.random(x.shape) > gaps if gaps else w
    curves = zip(x[some], y[some], np.sqrt(w[some], dtype=float), strict=True)
    expected = [np.polyfit(a, b, degree, w=root)[::-1] for a, b, root in curves]
    y, options = np.where(w, y, np.nan), {"missing": "omit"} if gaps else {"weights": w}
    return Work(
        f"fit {shape}, degree {degree}, {f'{gaps:.0%} NaN' if gaps else 'weights'}",
        np.stack(expected),
        setting.ours(
            lambda way: lambda: _finished(gf.fit(x[..., None], y, degree, backend=way, **options))
        ),
        {"NumPy batched solve": lambda: batches.weighted(x, y, w, degree)},
        lambda answer: _coefficients_of(answer)[some],
        bytes=(2 + (not gaps)) * x.nbytes,
    )


def stream(shape, setting):
    """One chunk, fed over and over."""
    chunk = replace(shape, rows=min(shape.rows, 1_000_000))
    sample = data.draw(chunk, setting)
    chunks = [(sample.whole(sample.X), sample.whole(sample.y))] * (shape.rows // chunk.rows)
    expected, read = _check(sample, by_coefficients=True)
    ours = setting.ours(lambda _: lambda: _stream(chunks, shape.degree))
    return Work(f"stream of {shape}, degree {shape.degree}", expected, ours, {}, read)


def wampler(shape, setting, *, number):
    """NIST's Wampler1 and Wampler2 are exact quintics, so their formulas give the data."""
    x = np.arange(float(shape.rows))
    certified = np.array([1 / {1: 1, 2: 10}[number] ** power for power in range(shape.degree + 1)])
    y = np.polynomial.polynomial.polyval(x, certified).round(5)
    return Work(
        f"NIST Wampler{number}, worst coefficient",
        np.ones_like(certified),
        setting.ours(lambda way: _through(way, x, y, shape.degree)),
        {},
        lambda answer: _coefficients_of(answer) / certified,
        tolerance={1: 1e-13, 2: 1e-12}[number],
    )


def cube(shape, setting, *, gaps):
    """A trend in time at each pixel."""
    side, degree = math.isqrt(shape.batch), shape.degree
    rng, t = np.random.default_rng(side), np.linspace(0, 20, shape.rows)
    images = rng.standard_normal((len(t), side, side), np.float32)
    images += 15 + t[:, None, None] / 5
    name, peer, missing = "np.polyfit", batches.polyfit, "raise"
    exact = batches.polyfit_with_gaps
    if gaps:
        images[rng.random(images.shape, np.float32) < gaps] = np.nan
        name, peer, missing = "NumPy masked normal equations", batches.masked_solve, "omit"
    series, some = images.reshape(len(t), -1), slice(None, None, 1 + side**2 // 2000)
    peers = {name: lambda: peer(t, series, degree)} if setting.cpu_peers else {}
    if setting.card:
        masked = partial(batches.masked_solve, degree=degree)
        peers |= on_each_library("masked normal equations", masked, setting.card, t, series)

    def prepare(way):
        inputs, options = [place(a, way) for a in (t, images)], asking_for(way)
        return lambda: _finished(gf.fit(*inputs, degree, axis=0, missing=missing, **options))

    return Work(
        f"cube {len(t)} × {side} × {side}, degree {degree}, {gaps:.0%} NaN",
        _coefficients_of(exact(t, series[:, some].astype(float), degree)),
        setting.ours(prepare),
        peers,
        lambda answer: _coefficients_of(answer).reshape(side**2, -1)[some],
        bytes=images.nbytes,
    )


def masked(shape, setting):
    """Series on one shared x, each with its own gaps."""
    rng, x, degree = np.random.default_rng(0), np.linspace(-1, 1, shape.rows), shape.degree
    y = np.sin(rng.uniform(1, 9, (shape.batch, 1)) * x) + rng.normal(0, 0.1, (shape.batch, len(x)))
    y[rng.random(y.shape) < 0.1] = np.nan
    design, some = np.polynomial.legendre.legvander(x, degree), slice(0, None, 1 + len(y) // 100)
    seen = ~np.isnan(y[some])
    expected = [
        design[rows] @ np.linalg.lstsq(design[rows], series[rows])[0]
        for series, rows in zip(y[some], seen, strict=True)
    ]

    def read(answer):
        answer = _model_of(answer)
        values = answer.predict(x) if isinstance(answer, gf.Model) else answer @ design.T
        return values[some][seen]

    return Work(
        f"{len(y):,} series of {len(x)} on one x, degree {degree}, 10% NaN",
        np.concatenate(expected),
        setting.ours(lambda _: lambda: _finished(gf.fit(x, y, degree, missing="omit"))),
        {"NumPy Legendre normal equations": lambda: batches.masked_legendre(x, y, degree)},
        read,
        bytes=y.nbytes,
    )


def groups(shape, setting, *, n_groups):
    """Group k has 10 rows, and a share of the rest that falls as 1 / k."""
    n_groups, degree = min(n_groups, shape.rows // 20), shape.degree
    rng = np.random.default_rng(n_groups)
    extra = np.exp(rng.uniform(0, np.log(n_groups + 1), shape.rows - 10 * n_groups)).astype(int) - 1
    labels = rng.permutation(np.r_[np.repeat(np.arange(n_groups), 10), extra])
    x = rng.uniform(0, 10, shape.rows)
    y = labels % 7 + x + rng.normal(size=shape.rows)
    step = 1 + n_groups // 2000
    checked = labels % step == 0

    def prepare(way):
        on_x, on_y, on_labels = (place(array, way) for array in (x, y, labels))
        return lambda: _finished(gf.fit(on_x, on_y, degree, groups=on_labels, **asking_for(way)))

    return Work(
        f"{shape.rows:,} rows in {n_groups:,} skewed groups, degree {degree}",
        _coefficients_of(batches.polyfit_by_group(x[checked], y[checked], labels[checked], degree)),
        setting.ours(prepare),
        batches.grouped(x, y, labels, degree, n_groups, setting),
        lambda answer: _coefficients_of(answer)[::step],
        bytes=3 * x.nbytes,
    )


def grouped_frame(shape, setting, *, n_groups):
    """A linear fit for each group of a Polars frame, whose rows are in random order."""
    require("polars_ds")
    import polars as pl

    rng, n_groups = np.random.default_rng(n_groups), min(n_groups, shape.rows // 50)
    X, labels = (
        rng.normal(size=(shape.rows, shape.features)),
        rng.integers(n_groups, size=shape.rows),
    )
    y, step = labels % 7 + X.sum(axis=1) + rng.normal(size=shape.rows), 1 + n_groups // 50
    names = [f"x{j}" for j in range(shape.features)]
    frame = pl.DataFrame(dict(zip(names, X.T.copy(), strict=True)) | {"y": y, "label": labels})
    checked = (labels == label for label in range(0, n_groups, step))
    return Work(
        f"Polars frame of {shape} in {n_groups:,} groups",
        np.stack(
            [np.linalg.lstsq(reference.monomials(X[rows], 1), y[rows])[0] for rows in checked]
        ),
        setting.ours(
            lambda _: lambda: _finished(gf.fit(frame[names], frame["y"], groups=frame["label"]))
        ),
        {"polars-ds": lambda: batches.polars_by_group(frame.lazy(), names)},
        lambda answer: _coefficients_of(answer)[::step],
        bytes=X.nbytes + 2 * y.nbytes,
    )


def cross_validation(shape, setting):
    require("sklearn")
    sample = data.draw(replace(shape, degree=shape.degree - 1), setting)
    X, y = sample.whole(sample.X), sample.whole(sample.y)
    grid = (list(range(1, shape.degree + 1)), [1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0], 5)
    expected = fits.grid_search(X, y, *grid)
    return Work(
        f"cross_validate {shape}, {shape.degree} degrees, 6 ridges, 5 folds",
        np.ones_like(expected),
        setting.ours(lambda _: lambda: gf.cross_validate(X, y, *grid).mse),
        {"GridSearchCV": lambda: fits.grid_search(X, y, *grid)},
        lambda mse: mse / expected,
        tolerance=1e-8,
        flops=2 * shape.rows * replace(shape, degree=2 * shape.degree).terms,
    )
