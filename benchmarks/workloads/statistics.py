"""Standard errors, slopes, chosen terms, many levels and leave-one-out."""

import math

import numpy as np

import gramfit as gf
from benchmarks.devices import installed
from benchmarks.work import Work, require


def _table(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(shape.rows, shape.features))
    return X, X.sum(axis=1) + rng.normal(size=shape.rows) * (1 + np.abs(X[:, 0]))


def _pyfixest(X, y, labels):
    import pandas as pd
    import pyfixest

    frame = pd.DataFrame(X).add_prefix("x")
    formula, frame = "y ~ " + " + ".join(frame), frame.assign(y=y, label=labels)
    options = {"vcov": "hetero" if labels is None else {"CRV1": "label"}, "lean": True}
    options |= {"copy_data": False, "store_data": False}
    return lambda: pyfixest.feols(formula, frame, **options).se().to_numpy()[1:]


def robust(shape, setting, *, n_clusters):
    require("statsmodels")
    import statsmodels.api as sm

    X, y = _table(shape)
    labels = np.random.default_rng(1).integers(n_clusters, size=len(y)) if n_clusters else None
    design, errors = sm.add_constant(X), gf.Cluster(labels) if n_clusters else "HC1"
    options = (
        {"cov_type": "cluster", "cov_kwds": {"groups": labels}}
        if n_clusters
        else {"cov_type": "HC1"}
    )
    peers = {"statsmodels": lambda: sm.OLS(y, design, hasconst=True).fit(**options).bse[1:]}
    if installed("pyfixest"):
        peers["pyfixest"] = _pyfixest(X, y, labels)
    return Work(
        f"fit {shape} with {f'{n_clusters:,} clusters' if n_clusters else 'HC1'}",
        peers["statsmodels"](),
        setting.ours(lambda way: lambda: gf.fit(X, y, errors=errors, backend=way).stderr),
        peers,
        bytes=2 * X.nbytes,
    )


def trend_map(shape, setting, *, lags=12):
    require("statsmodels")
    import statsmodels.api as sm

    side, t = math.isqrt(shape.batch), np.arange(float(shape.rows))
    images = np.random.default_rng(0).normal(size=(len(t), side, side))
    series, design = images.reshape(len(t), -1), sm.add_constant(t)
    some, options = slice(None, None, 1 + side**2 // 200), {"cov_kwds": {"maxlags": lags}}

    def loop(columns):
        return np.array(
            [
                sm.OLS(y, design, hasconst=True).fit(cov_type="HAC", **options).bse[1]
                for y in columns.T
            ]
        )

    return Work(
        f"cube {len(t)} × {side} × {side} with Newey-West errors",
        loop(series[:, some]),
        setting.ours(lambda _: lambda: gf.fit(t, images, axis=0, errors=gf.NeweyWest(lags)).stderr),
        {"statsmodels loop": lambda: loop(series)},
        lambda stderr: stderr.ravel()[some],
        bytes=2 * images.nbytes,
    )


def slopes(shape, setting):
    X, y = _table(shape)
    model, steps = gf.fit(X, y, shape.degree, ridge=1.0), 1e-6 * np.eye(shape.features)

    def differences():
        return np.stack([model.predict(X + step) for step in steps], 1) - at_rows

    at_rows = model.predict(X)[:, None]
    return Work(
        f"slopes at {shape}, {shape.terms:,} terms",
        np.stack([model.predict(X + step) - model.predict(X - step) for step in steps], 1) / 2e-6,
        setting.ours(lambda _: lambda: model.slope(X, stderr=False)),
        {"a predict for each feature": lambda: differences() / 1e-6},
        tolerance=1e-6,
    )


def powers_alone(shape, setting):
    X, y = _table(shape)
    powers = range(1, shape.degree + 1)
    terms = [f"x{j}^{k}" for k in powers for j in range(shape.features)]
    matrix = np.hstack([X**k for k in powers])
    return Work(
        f"fit {shape}, powers to {shape.degree} and no products",
        np.linalg.lstsq(np.c_[np.ones(len(y)), matrix], y)[0][1:],
        setting.ours(lambda _: lambda: gf.fit(X, y, terms=terms).coef),
        {"our linear fit, given the matrix": lambda: gf.fit(matrix, y).coef},
    )


def leave_one_out(shape, setting):
    require("sklearn")
    from sklearn.linear_model import RidgeCV

    (X, y), ridges = _table(shape), [0.01, 0.1, 1.0, 10.0, 100.0]

    def peer():
        return RidgeCV(ridges, store_cv_results=True).fit(X, y).cv_results_.T

    return Work(
        f"leave-one-out on {shape}, 5 ridges",
        peer(),
        setting.ours(
            lambda way: lambda: gf.cross_validate(X, y, [1], ridges, "loo", backend=way).fold_mse[0]
        ),
        {"RidgeCV": peer},
    )


def many_levels(shape, setting, *, n_levels=500):
    require("pyfixest")
    import pandas as pd
    import pyfixest

    X, y = _table(shape)
    codes = np.random.default_rng(1).integers(min(n_levels, len(y) // 20), size=len(y))
    frame = pd.DataFrame(X).add_prefix("x")
    formula, y = f"y ~ {' + '.join(frame)} | shop", y + codes % 7
    frame["shop"] = pd.Categorical(codes)
    table, options = frame.assign(y=y), {"lean": True, "copy_data": False, "store_data": False}

    def peer():
        return pyfixest.feols(formula, table, "iid", **options).coef().to_numpy()

    return Work(
        f"fit {shape} and a category of {n_levels} levels",
        peer(),
        setting.ours(lambda way: lambda: gf.fit(frame, y, backend=way).coef[: shape.features]),
        {"pyfixest": peer},
    )
