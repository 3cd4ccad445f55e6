"""The jobs, at any shape. References come from LAPACK's QR or from plain NumPy."""

import math

import numpy as np
from sklearn import metrics
from sklearn.preprocessing import PolynomialFeatures

import gramfit as gf
from benchmarks import peers
from benchmarks.measure import Work


def joined(intercept, coef):
    return np.concatenate([np.asarray(intercept)[..., None], coef], axis=-1)


def answer(model):
    return model.intercept, model.coef


def place(backend, *arrays):
    if backend == "jax":
        peers.jax_in_float64()
    return [gf.asarray(array, backend) for array in arrays]


def table_of(n_rows, n_features, degree, dtype=np.float64, order="C"):
    """Return X, a noisy polynomial y, and the QR answer."""
    rng = np.random.default_rng(n_rows + n_features)
    X = np.asarray(rng.uniform(-1, 1, (n_rows, n_features)), dtype=dtype, order=order)
    expansion = PolynomialFeatures(degree, order="F").fit(X[:1])
    size = expansion.n_output_features_
    true, y, factor = rng.normal(size=size), np.empty(n_rows, dtype), np.empty((0, size + 1))
    for start in range(0, n_rows, step := max(20_000, 10 * size)):
        terms = expansion.transform(X[start : start + step].astype(np.float64))
        y[start : start + step] = terms @ true + rng.normal(0, 0.1, len(terms))
        factor = np.linalg.qr(np.r_[factor, np.c_[terms, y[start : start + step]]], mode="r")
    return X, y, np.linalg.solve(factor[:size, :size], factor[:size, size])


def _through(way, X, y, degree):
    if way == "frame":
        import pandas as pd

        frame = pd.DataFrame(X).add_prefix("x")
        return lambda: answer(gf.fit(frame, y, degree))
    if way == "estimator":
        from gramfit.sklearn import PolynomialRegression

        return lambda: answer(PolynomialRegression(degree).fit(X, y).model_)
    if way == "stream":

        def stream():
            accumulator = gf.Accumulator(degree)
            for start in range(0, len(y), step := max(100_000, len(y) // 10)):
                accumulator.update(X[start : start + step], y[start : start + step])
            return answer(accumulator.fit())

        return stream
    X, y = place(way, X, y)
    return lambda: answer(gf.fit(X, y, degree))


def _describe(what, dtype=np.float64, order="C", way="numpy"):
    notes = (
        ["float32"] * (dtype == np.float32)
        + ["F order"] * (order == "F")
        + [way] * (way != "numpy")
    )
    return ", ".join([what, *notes])


def single_fit(
    n_rows, n_features, degree, dtype=np.float64, order="C", way="numpy", *, extras=False
):
    X, y, reference = table_of(n_rows, n_features, degree, dtype, order)
    if degree == 1:
        others = peers.linear(X, y)
    elif n_features == 1:
        others = {"Polynomial.fit": lambda: peers.polynomial_fit(X[:, 0], y, degree)}
    else:
        others = {"PolynomialFeatures + Ridge": lambda: peers.sklearn_ridge(X, y, degree)}
    work = Work(
        _describe(f"fit {n_rows:,} × {n_features:,}, degree {degree}", dtype, order, way),
        n_rows,
        reference,
        _through(way, X, y, degree),
        others,
        joined,
        tolerance=1e-9 if dtype == np.float64 else 2e-7,
        flops=2 * n_rows * (math.comb(n_features + 2 * degree, n_features) + len(reference)),
        bytes=X.nbytes + y.nbytes,
    )
    if extras:
        work.also["default pipeline"] = lambda: peers.sklearn_default(X, y, degree)
        for backend in set(gf.available_backends()) - {"numpy"}:
            work.also[f"gramfit on {backend}"] = _through(backend, X, y, degree)
    return work


def batch_of(n_problems, n_rows, n_features, degree, dtype=np.float64):
    rng = np.random.default_rng(n_problems)
    X = rng.uniform(-1, 1, (n_problems, n_rows, n_features)).astype(dtype)
    y, answers = np.empty((n_problems, n_rows), dtype), []
    for start in range(0, n_problems, 10_000):
        design = peers.design_of(X[start : start + 10_000].astype(np.float64), degree, np)
        true = rng.normal(size=(len(design), design.shape[-1], 1))
        y[start : start + 10_000] = (design @ true)[..., 0] + rng.normal(0, 0.1, design.shape[:2])
        r = np.linalg.qr(np.concatenate([design, y[start : start + 10_000, :, None]], -1), mode="r")
        answers.append(np.linalg.solve(r[:, :-1, :-1], r[:, :-1, -1:])[..., 0])
    return X, y, np.concatenate(answers)


def batch_fit(n_problems, n_rows, n_features, degree, dtype=np.float64, way="numpy"):
    X, y, reference = batch_of(n_problems, n_rows, n_features, degree, dtype)
    return Work(
        _describe(
            f"{n_problems:,} fits of {n_rows} × {n_features}, degree {degree}", dtype, way=way
        ),
        y.size,
        reference,
        _through(way, X, y, degree),
        peers.batched(X, y, degree),
        joined,
        flops=2 * y.size * (math.comb(n_features + 2 * degree, n_features) + reference.shape[-1]),
        bytes=X.nbytes + y.nbytes,
    )


def cube_fit(n_times, side, degree, gaps):
    rng = np.random.default_rng(side)
    t = np.linspace(0, 20, n_times)
    cube = (rng.normal(size=(n_times, side, side)) + 15 + t[:, None, None] / 5).astype(np.float32)
    if gaps:
        cube[rng.random(cube.shape) < gaps] = np.nan
        name, peer = "np.polyfit loop", lambda: peers.polyfit_with_gaps(t, cube, degree)
    else:
        name, peer = "np.polyfit", lambda: peers.polyfit(t, cube.reshape(n_times, -1), degree)
    return Work(
        f"cube {n_times} × {side} × {side}, degree {degree}, {gaps:.0%} NaN",
        cube.size,
        joined(*peer()).ravel(),
        lambda: answer(gf.fit(t, cube, degree, axis=0, missing="omit" if gaps else "raise")),
        {name: peer},
        lambda *parts: joined(*parts).ravel(),
        bytes=cube.nbytes,
    )


def grouped_fit(n_rows, n_groups, degree):
    rng = np.random.default_rng(n_groups)
    shares = 1 / np.arange(1, n_groups + 1)
    extra = rng.choice(n_groups, n_rows - 10 * n_groups, p=shares / shares.sum())
    labels = rng.permutation(np.r_[np.repeat(np.arange(n_groups), 10), extra])
    x = rng.uniform(0, 10, n_rows)
    y = labels % 7 + x + rng.normal(size=n_rows)

    def peer():
        return peers.polyfit_by_group(x, y, labels, degree)

    return Work(
        f"{n_rows:,} rows in {n_groups:,} skewed groups, degree {degree}",
        n_rows,
        joined(*peer()),
        lambda: answer(gf.fit(x, y, degree, groups=labels)),
        {"sort and np.polyfit loop": peer},
        joined,
        bytes=3 * x.nbytes,
    )


def prediction(n_rows, n_features, degree, dtype=np.float64, order="C", way="numpy"):
    X, y, _ = table_of(max(5000, 2 * n_features), n_features, degree)
    new = np.asarray(np.random.default_rng(0).uniform(-1, 1, (n_rows, n_features)), dtype, order)
    model, pipeline = gf.fit(X, y, degree), peers.sklearn_pipeline(X, y, degree)
    pipeline[0].set_params(order="F")
    estimator, (placed,) = pipeline if degree > 1 else pipeline[-1], place(way, new)
    return Work(
        _describe(f"predict {n_rows:,} × {n_features}, degree {degree}", dtype, order, way),
        n_rows,
        estimator.predict(new.astype(np.float64)),
        lambda: model.predict(placed),
        {"scikit-learn": lambda: estimator.predict(new)},
        tolerance=1e-9 if dtype == np.float64 else 2e-7,
        flops=2 * n_rows * len(model.coef),
        bytes=new.nbytes + n_rows * new.itemsize,
    )


def expansion(n_rows, n_features, degree, dtype=np.float64, order="C", way="numpy"):
    X = np.asarray(np.random.default_rng(0).uniform(-1, 1, (n_rows, n_features)), dtype, order)
    peer, (placed,) = (
        PolynomialFeatures(degree, include_bias=False, order="F").fit(X),
        place(way, X),
    )
    some = slice(None, None, 1 + n_rows // 1000)
    return Work(
        _describe(
            f"polynomial_features {n_rows:,} × {n_features}, degree {degree}", dtype, order, way
        ),
        n_rows,
        peer.transform(X[some].astype(np.float64)),
        lambda: gf.polynomial_features(placed, degree),
        {"PolynomialFeatures": lambda: peer.transform(X)},
        lambda terms: terms[some],
        tolerance=1e-14 if dtype == np.float64 else 1e-6,
        bytes=X.nbytes + n_rows * peer.n_output_features_ * X.itemsize,
    )


def normalization(n_rows, n_features, method, dtype=np.float64, order="C", way="numpy"):
    X = np.asarray(np.random.default_rng(0).normal(5, 2, (n_rows, n_features)), dtype, order)
    normalize, (placed,) = getattr(gf, f"normalize_{method}"), place(way, X)
    some = slice(None, None, 1 + n_rows // 1000)
    return Work(
        _describe(f"normalize_{method} {n_rows:,} × {n_features}", dtype, order, way),
        n_rows,
        peers.normalize_plainly(X.astype(np.float64, copy=False), method)[some].copy(),
        lambda: normalize(placed),
        peers.normalizers(X, method),
        lambda scaled: scaled[some],
        tolerance=1e-11 if dtype == np.float64 else 2e-7,
        bytes=3 * X.nbytes,
    )


def metric(n_rows, name, dtype=np.float64, way="numpy"):
    y, noise = np.random.default_rng(0).normal(size=(2, n_rows)).astype(dtype)
    pred = y + noise / 2
    ours, theirs, placed = getattr(gf, name), getattr(metrics, name), place(way, y, pred)
    return Work(
        _describe(f"{name} {n_rows:,}", dtype, way=way),
        n_rows,
        np.array(theirs(y.astype(np.float64), pred.astype(np.float64))),
        lambda: ours(*placed),
        {"scikit-learn": lambda: theirs(y, pred)},
        bytes=2 * y.nbytes,
    )


def split(n_rows, n_features):
    from sklearn.model_selection import train_test_split

    X = np.random.default_rng(0).normal(size=(n_rows, n_features))
    y, n_test = X[:, 0].copy(), int(0.3 * n_rows)

    def peer():
        return train_test_split(X, y, test_size=n_test, random_state=0)[1]

    return Work(
        f"split_data {n_rows:,} × {n_features}",
        n_rows,
        peer(),
        lambda: gf.split_data(X, y, n_test, seed=0)[1],
        {"train_test_split": peer},
        bytes=2 * X.nbytes,
    )


def _design(n_rows, n_columns):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(n_rows), rng.normal(size=(n_rows, n_columns - 1))]
    return X, X @ rng.normal(size=n_columns) + rng.normal(size=n_rows), np.zeros(n_columns)


def full_batch_descent(n_rows, n_columns, n_steps):
    X, y, start = _design(n_rows, n_columns)
    others = {"NumPy loop": lambda: peers.descent_loop(X, y, start, 0.01, n_steps)}
    if peers.installed("jax"):
        others["jax.jit + lax.scan"] = peers.descent_scan(X, y, 0.01, n_steps)
    return Work(
        f"{n_steps:,} descent steps on {n_rows:,} × {n_columns}",
        n_rows,
        np.concatenate(others["NumPy loop"]()),
        lambda: gf.gradient_descent(X, y, start, 0.01, n_steps),
        others,
        lambda beta, costs: np.r_[beta, costs],
        flops=n_rows * n_columns**2,
        bytes=X.nbytes,
    )


def mini_batch_descent(n_rows, n_columns, batch_size):
    """One epoch, at rates that bring everyone within 1% of the least cost."""
    X, y, start = _design(n_rows, n_columns)
    rate = 0.006 / n_columns
    others = {"SGDRegressor": lambda: peers.sgd_regressor(X, y, rate, 1)}
    if peers.installed("torch"):
        others["torch loop"] = lambda: peers.torch_mini_batches(
            X, y, rate * batch_size, batch_size, 1
        )

    def cost(beta):
        return np.mean((X @ beta - y) ** 2) / 2

    return Work(
        f"mini-batches of {batch_size} on {n_rows:,} × {n_columns}, to 1% of the least cost",
        n_rows,
        cost(np.linalg.lstsq(X, y)[0]),
        lambda: gf.gradient_descent(X, y, start, rate * batch_size, 1, batch_size, seed=0)[0],
        others,
        cost,
        tolerance=0.01,
        bytes=X.nbytes,
    )


def cross_validation(n_rows, n_features, highest):
    X, y, _ = table_of(n_rows, n_features, highest - 1)
    grid = (list(range(1, highest + 1)), [1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0], 5)
    reference = peers.grid_search(X, y, *grid)
    return Work(
        f"cross_validate {n_rows:,} × {n_features}, {highest} degrees, 6 ridges, 5 folds",
        n_rows,
        np.ones_like(reference),
        lambda: gf.cross_validate(X, y, *grid).mse,
        {"GridSearchCV": lambda: peers.grid_search(X, y, *grid)},
        lambda mse: mse / reference,
        tolerance=1e-8,
        flops=2 * n_rows * math.comb(n_features + 2 * highest, n_features),
    )
