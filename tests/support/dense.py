"""An oracle for any mix of options. It builds the dense matrix and shares no code with gramfit."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

CATEGORIES = ("g", "h")


class Model(NamedTuple):
    """Terms as tuples of columns, each category standing for all its levels."""

    terms: tuple
    intercept: bool
    ridge: float
    standardize: bool


def with_margins(terms):
    """A category in a product brings the rest of the product."""
    found = set(terms)
    for term in terms:
        for column in set(term) & set(CATEGORIES):
            found |= with_margins([tuple(c for c in term if c != column)])
    return found - {()}


def _standardized(values, is_centred, w):
    mean = np.average(values, weights=w)
    deviation = np.sqrt(np.average((values - mean) ** 2, weights=w))
    return (values - mean * is_centred) / (deviation if deviation > 1e-12 else 1)


def _one_hot_design(model, train, w, points):
    """Return a column for every term and level, at the training rows and then at the points."""
    both, terms = pd.concat([train, points]), sorted(model.terms)
    weights, features = np.r_[w, np.zeros(len(points))], {}
    for name in {column for term in terms for column in term}:
        values = [both[name].to_numpy(float)] if name not in CATEGORIES else []
        if name in CATEGORIES:
            values = [(both[name] == level).to_numpy(float) for level in set(train[name])]
        if model.standardize and model.ridge:
            lowered = {t[: t.index(name)] + t[t.index(name) + 1 :] for t in terms if name in t}
            values = [_standardized(v, lowered <= {(), *terms}, weights) for v in values]
        features[name] = values

    def only_repeats(term):
        """A category of one level adds nothing to the rest of a term."""
        rests = (
            tuple(c for c in term if c != g)
            for g in term
            if g in CATEGORIES and len(features[g]) == 1
        )
        return any(rest in terms or (not rest and term != standing) for rest in rests)

    standing = (
        None if model.intercept else next((t for t in model.terms if t in [("g",), ("h",)]), None)
    )
    columns = [
        np.prod(factors, axis=0)
        for term in terms
        if not only_repeats(term)
        for factors in itertools.product(*(features[name] for name in term))
    ]
    design = np.column_stack([np.ones(len(both))] * model.intercept + columns)
    return design[: len(train)], design[len(train) :]


class Fit(NamedTuple):
    values: np.ndarray
    """At the points, or NaN where the training rows do not determine one."""
    dof: int
    variances: dict
    """Of those values, for each kind of standard errors."""


def fit(model, train, y, w, points):
    design, at_points = _one_hot_design(model, train, w, points)
    root, size = np.sqrt(w), design.shape[1]
    weighted, penalty = design * root[:, None], np.sqrt(model.ridge) * np.eye(size)
    system = np.vstack([weighted, penalty[model.intercept :]])
    inverse = np.linalg.pinv(system, rcond=1e-11)
    rank = np.linalg.matrix_rank(system, rtol=1e-11)
    gains = at_points @ inverse[:, : len(y)]
    residuals = (y - design @ inverse[:, : len(y)] @ (y * root)) * root
    is_known = np.abs(at_points @ inverse @ system - at_points).max(axis=1) < 1e-7
    for name in {column for term in model.terms for column in term} & set(CATEGORIES):
        is_known &= points[name].isin(train[name]).to_numpy()
    is_alone = np.einsum("ij,ji->i", weighted, inverse[:, : len(y)]) > 1 - 1e-9
    leans = (gains[:, is_alone] ** 2).sum(axis=1) > 1e-14 * (gains**2).sum(axis=1)
    with np.errstate(all="ignore"):
        dof = len(y) - rank
        variances = {
            "classic": (gains**2).sum(axis=1) * (residuals @ residuals) / dof,
            "HC1": np.where(leans, np.nan, gains**2 @ residuals**2 * len(y) / dof),
        }
    return Fit(np.where(is_known, gains @ (y * root), np.nan), dof, variances)
