"""Harsh random problems, each fitted by one route and judged in 220-digit arithmetic."""

import decimal
import warnings
from dataclasses import dataclass, replace

import numpy as np

import gramfit as gf
from support.oracle import terms

ROUTES = ["single", "batch", "groups", "gaps", "stream", "merge", "folds", "descent"]
_DIGITS = decimal.Context(prec=220)
_exact = np.frompyfunc(lambda value: decimal.Decimal(float(value)), 1, 1)

FEATURES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "ages": lambda rng, n: rng.uniform(18, 80, n),
    "years": lambda rng, n: rng.integers(1990, 2026, n).astype(float),
    "timestamps": lambda rng, n: 1.7e9 + rng.uniform(0, 10 ** rng.uniform(3, 8), n),
    "log-normal": lambda rng, n: rng.lognormal(0, rng.uniform(0.5, 2), n),
    "Pareto": lambda rng, n: 1 + rng.pareto(rng.uniform(1, 3), n),
    "clusters": lambda rng, n: (
        rng.normal(size=3)[rng.integers(0, 3, n)] + rng.normal(0, 10 ** rng.uniform(-4, -1), n)
    ),
    "integers": lambda rng, n: rng.integers(0, rng.integers(2, 6), n).astype(float),
    "sentinel": lambda rng, n: np.where(
        np.arange(n) == rng.integers(n), rng.choice([-999, -9999, 1e6]), rng.uniform(0, 30, n)
    ),
}
DERIVED = {
    "multiple": lambda a, rng: (9 * a + 160) / 5,
    "inverse": lambda a, rng: 1 / (1 + np.abs(a)),
    "square": lambda a, rng: a * a,
    "root": lambda a, rng: np.sqrt(np.abs(a)),
    "log": lambda a, rng: np.log1p(np.abs(a)),
    "correlated": lambda a, rng: a + a.std() * 10 ** rng.uniform(-4, -1) * rng.normal(size=len(a)),
}


@dataclass
class Problem:
    X: np.ndarray
    y: np.ndarray
    w: np.ndarray | None
    degree: int
    intercept: bool
    ridge: float
    route: str
    kinds: list[str]

    def __str__(self):
        notes = ["weights"] * (self.w is not None) + ["no intercept"] * (not self.intercept)
        notes += [f"ridge {self.ridge:.0e}"] * (self.ridge > 0)
        what = f"{len(self.y)} {self.X.dtype} rows of {'+'.join(self.kinds)}, degree {self.degree}"
        return ", ".join([self.route, what, *notes])


def draw(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_features = int(rng.integers(30, 90)), int(rng.choice([1, 1, 2, 2, 3]))
    columns, kinds = [], []
    for j in range(n_features):
        derived = j and rng.random() < 0.3
        kinds.append(str(rng.choice(list(DERIVED if derived else FEATURES))))
        kind = kinds[-1]
        columns.append(DERIVED[kind](columns[0], rng) if derived else FEATURES[kind](rng, n_rows))
    X = np.stack(columns, axis=1).astype(np.float32 if rng.random() < 0.25 else np.float64)
    ranks = X.argsort(axis=0).argsort(axis=0) / n_rows
    y = np.sin(4 * ranks.sum(axis=1)) + 10 ** rng.uniform(-6, 0) * rng.normal(size=n_rows)
    return Problem(
        X,
        y + rng.choice([0, 100]),
        10 ** rng.uniform(0, rng.uniform(0, 20), n_rows) if rng.random() < 0.25 else None,
        int(rng.integers(1, {1: 8, 2: 4, 3: 3}[n_features] + 1)),
        bool(rng.random() < 0.8),
        10 ** rng.uniform(-12, 12) if rng.random() < 0.25 else 0.0,
        ROUTES[seed % len(ROUTES)],
        kinds,
    )


def draw_ridge(seed):
    """Draw a ridge on features in very small and very large units, some of them repeated."""
    problem, rng = draw(seed), np.random.default_rng([seed, 1])
    X, kinds = problem.X.astype(np.float64), ["scaled"] * len(problem.kinds)
    X = X * 10.0 ** (rng.uniform(-9, 9, len(kinds)) * (rng.random(len(kinds)) < 0.6))
    if len(kinds) < 3 and rng.random() < 0.25:
        X, kinds = np.c_[X, X[:, -1]], [*kinds, "repeated"]
    degree = min(problem.degree, {1: 6, 2: 4, 3: 3}[len(kinds)])
    ridge = 10 ** rng.uniform(-4, 4)
    return replace(problem, X=X, w=None, kinds=kinds, degree=degree, ridge=ridge)


def exact_values(X, problem, train, allowed):
    """Fit the `allowed` terms on some rows, dropping those that are exactly dependent.

    Returns the values at all rows, and each coefficient times its column's norm.
    """
    with decimal.localcontext(_DIGITS):
        design = terms(X, problem.degree)[:, int(not problem.intercept) :]
        w = _exact(np.ones(len(X)) if problem.w is None else problem.w)[train]
        system = (design[train].T * w) @ np.c_[design[train], _exact(problem.y)[train]]
        size = len(system)
        for k in range(int(problem.intercept), size):
            system[k, k] += decimal.Decimal(problem.ridge)
        floor, kept = system.diagonal() * decimal.Decimal("1e-170"), []
        for k in np.flatnonzero(allowed):
            if system[k, k] > floor[k]:
                kept.append(k)
                system[k + 1 :, k:] -= np.outer(system[k + 1 :, k] / system[k, k], system[k, k:])
        coef = _exact(np.zeros(size))
        for k in reversed(kept):
            coef[k] = (system[k, -1] - system[k, k:size] @ coef[k:]) / system[k, k]
        return (design @ coef).astype(float), coef.astype(float)


def _rounded_otherwise(X):
    """Move each value by its type's precision. Equal values move alike, and whole ones stay."""
    _, labels = np.unique(X, return_inverse=True)
    nudges = np.random.default_rng(0).uniform(-1, 1, X.size)[labels.reshape(X.shape)]
    nudges = np.where((X.round() == X) & (np.abs(X) < 1e7), 0, nudges * np.finfo(X.dtype).eps)
    with decimal.localcontext(_DIGITS):
        return _exact(X) * (1 + _exact(nudges))


def _before_rounding(problem):
    """Return X with its algebraic columns derived exactly."""
    X = _exact(problem.X)
    with decimal.localcontext(_DIGITS):
        for j, kind in enumerate(problem.kinds):
            if kind in ("multiple", "inverse", "square", "root"):
                X[:, j] = DERIVED[kind](X[:, 0], None)
    return X


def _fit(problem):
    """Return the model, its place in its batch, its values, its score, and a fold's error."""
    X, y, w, route = problem.X, problem.y, problem.w, problem.route
    options = {"intercept": problem.intercept, "ridge": problem.ridge}
    rng, n, at, fold_mse = np.random.default_rng(1), len(y), (), None
    wide = X.astype(np.float64)
    if route == "groups":
        labels = np.repeat([1, 0], [n, n // 2])
        longer = [a if a is None else np.concatenate([a, a[: n // 2]]) for a in (X, y, w)]
        model = gf.fit(*longer[:2], problem.degree, weights=longer[2], groups=labels, **options)
        values = model.predict(wide, groups=labels[:n])
        return model, 1, values, model.score(X, y, weights=w, groups=labels[:n])[1], None
    if route == "batch":
        others = rng.normal(size=(60, *X.shape)).astype(X.dtype)
        at, model = 0, gf.fit(np.r_[[X], others], y, problem.degree, weights=w, **options)
    elif route == "gaps":
        targets = np.where(rng.random((20, n + 5)) < 0.2, np.nan, rng.normal(size=(20, n + 5)))
        targets[0] = np.r_[y, [np.nan] * 5]
        more = np.r_[X, 1.5 * X[:5]], targets, problem.degree
        weights = w if w is None else np.r_[w, w[:5]]
        at, model = 0, gf.fit(*more, weights=weights, missing="omit", **options)
    elif route in ("stream", "merge"):
        order = np.argsort(X[:, 0]) if rng.random() < 0.5 else np.arange(n)
        parts = [
            gf.Accumulator(problem.degree, **options) for _ in range(1 + 2 * (route == "merge"))
        ]
        for k, rows in enumerate(np.array_split(order, [1, 2, n // 3, n // 3 + 4, n - 9])):
            parts[k % len(parts)].update(X[rows], y[rows], weights=w if w is None else w[rows])
        model = (parts[0] if route == "stream" else parts[0].merge(parts[1].merge(parts[2]))).fit()
    elif route == "folds":
        test = np.arange(n) % 5 == 0
        grid = [problem.degree], [problem.ridge], [(~test, test)]
        cv = gf.cross_validate(X, y, *grid, weights=w, intercept=problem.intercept)
        model, fold_mse = cv.model, cv.mse[0, 0]
    else:
        solver = gf.GradientDescent() if route == "descent" else None
        model = gf.fit(X, y, problem.degree, weights=w, solver=solver, **options)
    return model, at, model.predict(wide)[at], model.score(X, y, weights=w)[at], fold_mse


def _spans_a_constant(X):
    """Tell whether the features come near enough to a constant that R² may be centred."""
    unit = X / np.linalg.norm(X.astype(float), axis=0)
    return np.abs(unit @ np.linalg.lstsq(unit, np.ones(len(X)))[0] - 1).min() < 1e-5


@dataclass
class Verdict:
    status: gf.Status
    error: float
    """The worst relative error, beyond ten times what the input's rounding moves."""
    r2_gap: float

    @property
    def is_promised(self):
        return self.status in (gf.Status.OK, gf.Status.RANK_DEFICIENT)


def judge(problem):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gf.FitWarning)
        model, at, values, score, fold_mse = _fit(problem)
    status = gf.Status(model.status[at])
    if problem.route == "folds" and any("INACCURATE" in str(w.message) for w in caught):
        status = gf.Status.INACCURATE

    first, y = int(not problem.intercept), problem.y
    inputs = _exact(problem.X), _rounded_otherwise(problem.X), _before_rounding(problem)
    kept, rows, errors = ~np.r_[False, model.dropped[at]][first:], np.arange(len(y)), []

    def compare(found, exact_for, size):
        exact, moved = exact_for(inputs[0]), exact_for(inputs[1])
        miss = np.abs(found - exact).max() - 10 * np.abs(moved - exact).max()
        if miss > 1e-6 * size(exact):
            # On few distinct rows, rounding alone can make terms independent however it falls.
            miss = min(miss, np.abs(found - exact_for(inputs[2])).max())
        errors.append(miss / size(exact))

    # The fit must be that of its own terms, and dropping must have lost nothing.
    spread, every = np.ptp(y) if problem.intercept else np.abs(y).max(), [True] * len(kept)
    for allowed in (kept,) if kept.all() else (kept, every):
        compare(values, lambda X, a=allowed: exact_values(X, problem, rows, a)[0], lambda _: spread)
    if kept.all():
        norms = np.linalg.norm(terms(problem.X.astype(float), problem.degree), axis=0)[first:]
        compare(
            np.r_[model.intercept[at], model.coef[at]][first:] * norms,
            lambda X: exact_values(X, problem, rows, every)[1] * norms,
            lambda exact: np.abs(exact).max(),
        )
    if problem.ridge:
        # The penalty treats all coefficients alike, so a wrong one shows however small its term is.
        compare(
            model.coef[at],
            lambda X: exact_values(X, problem, rows, every)[1][1 - first :],
            lambda exact: np.abs(exact).max(),
        )
    if fold_mse is not None:
        test, w = rows % 5 == 0, np.ones(len(y)) if problem.w is None else problem.w

        def fold_error(X):
            misses = exact_values(X, problem, ~test, every)[0] - y
            return np.sqrt(np.average(misses[test] ** 2, weights=w[test]))

        compare(np.sqrt(fold_mse), fold_error, lambda exact: max(exact, np.ptp(y)))

    r2 = model.r2[at]
    scores = [score] if problem.intercept or _spans_a_constant(problem.X) else []
    if not problem.intercept:
        # `score` is about the mean, and `r2` may then be about 0.
        w = np.ones(len(y)) if problem.w is None else problem.w
        scores.append(1 - (1 - score) * (w @ (y - np.average(y, weights=w)) ** 2) / (w @ y**2))
    gap = min(abs(r2 - score) / max(1, abs(score)) for score in scores)
    return Verdict(status, float(np.max(errors)), gap)
