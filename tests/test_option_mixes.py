"""Every route gives the fit of its rows alone, under any mix of options, by a dense oracle."""

import os
import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import dense
from support.libraries import compiling_everything

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")

_FIRST, _COUNT = (int(n) for n in os.environ.get("GRAMFIT_MIXES", "0,150").split(","))
_TERMS = [
    ["x", "z", "g"],
    ["x", "g", "h"],
    ["x", ("x", "x"), "g", "h"],
    ["x", "g", ("g", "x")],
    ["g", ("g", "x"), "z"],
    [("g", "x"), "z"],
    [("g", "h")],
    ["h", "g", ("g", "h")],
    ["g", "h", "x", ("h", "x"), ("g", "h")],
    [("x", "x"), "g"],
    ["x", "z", ("x", "z")],
]


class Case(NamedTuple):
    table: pd.DataFrame
    y: np.ndarray
    weights: np.ndarray | None
    options: dict
    model: dense.Model
    errors: str

    @property
    def counts(self):
        w = np.ones(len(self.y)) if self.weights is None else self.weights
        return ~np.isnan(self.y) & (w > 0)

    def weights_of(self, rows):
        return None if self.weights is None else self.weights[rows]

    def expected(self, rows, points):
        rows = rows & self.counts
        w = np.ones(rows.sum()) if self.weights is None else self.weights[rows]
        return dense.fit(self.model, self.table[rows], self.y[rows], w, points)


def _draw(rng, n_rows=90):
    """The last third of the rows, which each route fits apart, has only some of the levels."""
    table = pd.DataFrame({"x": rng.normal(2, 1, n_rows), "z": rng.uniform(-1, 1, n_rows)})
    for name in dense.CATEGORIES:
        levels = rng.permutation([*"abcde"])[: rng.integers(2, 6)]
        own = levels[: rng.integers(1, len(levels) + 1)]
        shares = rng.dirichlet(np.full(len(own), rng.choice([0.7, 9])))
        table[name] = np.r_[
            rng.choice(levels, 2 * n_rows // 3), rng.choice(own, n_rows // 3, p=shares)
        ]
    y = table.x * table.g.map(ord) % 3 + table.h.map(ord) % 4 + rng.normal(size=n_rows)
    y, weights, terms = y.to_numpy(copy=True), None, _TERMS[rng.integers(len(_TERMS))]
    if rng.random() < 0.4:
        weights = rng.uniform(0.2, 3, n_rows) * (rng.random(n_rows) > 0.1)
    if rng.random() < 0.4:
        y[rng.random(n_rows) < 0.1] = np.nan
    intercept, ridge = bool(rng.random() < 0.7), float(rng.choice([0, 0, 0.1, 5]))
    standardize = bool(intercept and rng.random() < 0.3)
    options = {"intercept": intercept, "ridge": ridge, "standardize": standardize}
    options |= {"terms": terms, "missing": "omit"}
    named = [term if isinstance(term, tuple) else (term,) for term in terms]
    # With no intercept, a category in its place brings no margin.
    cells = [t for t in sorted(named, key=len) if set(t) <= set(dense.CATEGORIES)]
    standing = None if intercept or not cells else cells[0][0]
    brought = [
        tuple(c for c in t if c != b)
        for t in named
        for b in t
        if b in dense.CATEGORIES and b != standing
    ]
    every = tuple(dict.fromkeys(t for t in named + brought if t))
    model = dense.Model(every, intercept, ridge, standardize)
    return Case(table, y, weights, options, model, rng.choice(["classic", "HC1"]))


def _alone(case, own, **more):
    given = case.table[own], case.y[own]
    return gf.fit(*given, weights=case.weights_of(own), **case.options, **more)


def _in_a_batch(case, own):
    y = np.stack([case.y, np.where(own, case.y, np.nan)])
    return gf.fit(case.table, y, weights=case.weights, errors=case.errors, **case.options)[1]


def _as_a_group(case, own, **more):
    labels = np.where(own, "own", "other")
    more |= {"groups": labels, "weights": case.weights}
    return gf.fit(case.table, case.y, **more, **case.options)["own"]


def _as_a_window(case, own):
    options = {"weights": case.weights, "errors": case.errors, "min_obs": 1, **case.options}
    return gf.rolling(case.table, case.y, int(own.sum()), **options)[-1]


def _in_a_stream(case, own):
    stream, labels = gf.Accumulator(**case.options), np.where(own, "own", "other")
    for rows in np.array_split(np.argsort(case.table.g.to_numpy())[::-1], 4):
        given = case.table.iloc[rows], case.y[rows]
        stream.update(*given, weights=case.weights_of(rows), groups=labels[rows])
    return pickle.loads(pickle.dumps(stream)).fit()["own"]


def _by_the_estimator(case, own):
    regression = PolynomialRegression(**case.options)
    return regression.fit(case.table[own], case.y[own], case.weights_of(own)).model_


def _compiled(case, own):
    with compiling_everything():
        return _as_a_group(case, own, errors=case.errors)


_ROUTES = {
    "fit": lambda case, own: _alone(case, own, errors=case.errors),
    "batch": _in_a_batch,
    "groups": lambda case, own: _as_a_group(case, own, errors=case.errors),
    "windows": _as_a_window,
    "stream": _in_a_stream,
    "estimator": _by_the_estimator,
    "compiled": _compiled,
}


def _assert_same_as_alone(model, alone):
    """Each coefficient that the rows have alone is the same, and any other is 0 or NaN."""
    assert (model.status, model.rank, model.n_obs) == (alone.status, alone.rank, alone.n_obs)
    places = [model.terms.index(term) for term in alone.terms]
    for name in ("coef", "stderr"):
        found, wanted = getattr(model, name), getattr(alone, name)
        assert_allclose(found[places], wanted, rtol=1e-6, atol=1e-7, err_msg=name)
        assert not np.nan_to_num(np.delete(found, places)).any()
    assert_allclose([model.intercept, model.r2], [alone.intercept, alone.r2], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("seed", range(_FIRST, _FIRST + _COUNT))
def test_each_route_gives_the_fit_of_its_rows_alone(seed, tmp_path):
    rng, own = np.random.default_rng(seed), np.arange(90) >= 60
    case, route = _draw(rng), list(_ROUTES)[seed % len(_ROUTES)]
    if route == "compiled" and seed % 16:
        route = "groups"
    if route in ("stream", "estimator"):
        case = case._replace(errors="classic")
    model, points = _ROUTES[route](case, own), case.table.assign(x=case.table.x + 0.5)
    if rng.random() < 0.3:
        model.save(tmp_path / "model.npz")
        model = gf.load(tmp_path / "model.npz")
    _assert_same_as_alone(model, _alone(case, own, errors=case.errors))

    expected, values = case.expected(own, points), model.predict(points, unseen="nan")
    known = ~np.isnan(expected.values)
    assert_allclose(values[known], expected.values[known], rtol=1e-7, atol=1e-7)
    for name in {column for term in case.model.terms for column in term} & {*dense.CATEGORIES}:
        assert np.isnan(values[~points[name].isin(case.table[name][own & case.counts])]).all()
    if case.model.ridge or expected.dof < 1 or not known.any():
        return
    assert model.dof == expected.dof
    low, high = model.predict_interval(points[known], kind="mean")
    half = stats.t(expected.dof).ppf(0.975) * np.sqrt(expected.variances[case.errors][known])
    assert_allclose((high - low) / 2, half, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(_FIRST, _FIRST + _COUNT // 5))
def test_a_robust_fit_of_a_group_is_its_fit_alone(seed):
    case, own = _draw(np.random.default_rng([1, seed]), 180), np.arange(180) >= 120
    case.y[::17] += 30
    loss = gf.Clip() if seed % 2 else gf.Huber()
    model, alone = _as_a_group(case, own, loss=loss), _alone(case, own, loss=loss)
    points = case.table[own & case.counts]
    assert model.n_obs == alone.n_obs
    assert_allclose(model.predict(points), alone.predict(points), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(_FIRST, _FIRST + _COUNT // 5))
def test_each_fold_is_scored_by_its_training_rows_alone(seed):
    rng = np.random.default_rng([2, seed])
    case = _draw(rng, 60)
    case.table.loc[rng.integers(60), "g"] = rng.choice(["_", "z"])
    rows = np.flatnonzero(case.counts)
    tests = np.array_split(rng.permutation(rows), 4) if seed % 2 else rows[:, None]
    folds = [(np.setdiff1d(rows, test), test) for test in tests] if seed % 2 else "loo"
    options = dict(case.options)
    ridges, w = [options.pop("ridge")], np.ones(60) if case.weights is None else case.weights
    cv = gf.cross_validate(case.table, case.y, None, ridges, folds, weights=case.weights, **options)
    for found, test in zip(cv.fold_mse[0, 0], tests, strict=True):
        train, points = ~np.isin(np.arange(60), test), case.table.iloc[test]
        used = {column for term in case.model.terms for column in term} & {*dense.CATEGORIES}
        seen = np.ones(len(test), bool)
        for name in used:
            seen &= points[name].isin(case.table[name][train & case.counts]).to_numpy()
        missed = (case.expected(train, points).values - case.y[test])[seen]
        if not seen.any():
            assert np.isnan(found)
        elif not np.isnan(missed).any():
            assert_allclose(found, np.average(missed**2, weights=w[test][seen]), rtol=1e-6)
    scored = ~np.isnan(cv.fold_mse[0, 0])
    shares = None if seed % 2 else w[rows][scored]
    assert_allclose(cv.mse[0, 0], np.average(cv.fold_mse[0, 0, scored], weights=shares))
