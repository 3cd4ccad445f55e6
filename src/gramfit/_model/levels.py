"""Levels that some problems of a batch lack, so that each problem gives what it would alone.

A lacking level has no coefficient and no prediction. Where the first level is lacking, the next
takes its place, with a coefficient of 0. All this is small, and is worked out on the host.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._inputs.schema import Schema
from gramfit._solvers.baselines import LEAST_SHARE
from gramfit._types import Indices


class _Category(NamedTuple):
    features: slice
    levels: slice
    """Its place among the levels of all categories."""
    has_baseline: bool


def _categories(schema: Schema) -> Iterator[_Category]:
    start = 0
    for column, features in zip(schema.spelled_out(), schema.features_of(), strict=True):
        if column.levels:
            stop = start + len(column.levels)
            yield _Category(
                slice(features.start, features.stop), slice(start, stop), column.has_baseline
            )
            start = stop


def find_lacking(means: Any, schema: Schema) -> Any:
    """Tell which levels (levels, B) have no rows, given the features' means. None if all have."""
    shares = [
        np.vstack([1 - means[c.features].sum(axis=0)] * c.has_baseline + [means[c.features]])
        for c in _categories(schema)
    ]
    lacking = np.vstack([np.empty((0, means.shape[-1])), *shares]) < LEAST_SHARE
    return lacking if lacking.any() else None


def lacking_test(lacking: Any, schema: Schema) -> Any:
    """Return a line (1 + features, B) in the features that counts a row's lacking levels."""
    line = np.zeros((1 + schema.n_features, lacking.shape[-1]))
    for c in _categories(schema):
        own = lacking[c.levels].astype(float)
        baseline = own[0] * c.has_baseline
        line[0] += baseline
        line[1:][c.features] = own[int(c.has_baseline) :] - baseline
    return line


class Rebased(NamedTuple):
    """How the solver's terms become those of each problem alone. All are (1 + terms, B)."""

    moves: list[tuple[Any, Any]]
    """Pairs (a, b): the coefficients lose b times the one that a marks."""
    dropped: Any
    """What is dependent still."""
    absent: Any


def _families(category: _Category, basis: Basis) -> Iterator[tuple[int, Indices]]:
    """Yield each term that a category multiplies, and its products with the indicators."""
    features = range(category.features.start, category.features.stop)
    yield 0, 1 + np.array(features, dtype=np.intp)
    if crossed := [found for found in basis.occurrences if found.feature in features]:
        for rest in crossed[0].lowered[1:]:
            yield rest, np.concatenate([found.terms[found.lowered == rest] for found in crossed])


def rebased(
    lacking: Any, dropped: Any, schema: Schema, basis: Basis, places: Indices | None
) -> Rebased:
    """Work out the change, given the terms (1 + terms, B) that the solver dropped."""
    shape = (len(dropped), max(lacking.shape[-1], dropped.shape[-1]))
    as_solved = np.broadcast_to(dropped, shape)
    dropped, absent, moves = as_solved.copy(), np.zeros(shape, bool), []
    is_fitted = (
        np.isin(np.arange(shape[0]), np.r_[0, places])
        if places is not None
        else np.ones(shape[0], bool)
    )
    constant: Indices = np.zeros(int(basis.intercept), dtype=np.intp)
    for c in _categories(schema):
        for rest, family in _families(c, basis):
            constant = constant if rest or c.has_baseline else family
            absent[family] |= lacking[c.levels][int(c.has_baseline) :] & is_fitted[family, None]
    for c in _categories(schema):
        own = np.broadcast_to(lacking[c.levels], (c.levels.stop - c.levels.start, shape[1]))
        for rest, family in _families(c, basis):
            # Beside the rest of the term, even a category with every level has one slope less.
            if not c.has_baseline and (not rest or is_fitted[family[0]]):
                continue
            terms, present = family[int(not c.has_baseline) :], ~own[1:]
            # Without its first level, a category's indicators add up to the constant.
            total = np.array([rest]) if rest else constant
            if not (len(total) and is_fitted[[*terms, *total]].all()):
                continue
            # The solver may have left the next level out already.
            following = present & (np.cumsum(present, axis=0) == 1) & own[0]
            is_done = (as_solved[terms] & following).any(axis=0)
            dropped[terms] &= ~(following & is_done)
            moved = own[0] & ((dropped[terms] & present).sum(axis=0) == 1) & ~is_done
            moved &= ~(as_solved[total] & ~absent[total]).any(axis=0)
            if moved.any():
                first, direction = np.zeros(shape), np.zeros(shape)
                first[terms] = following & moved
                direction[terms], direction[total] = present & moved, -1.0 * moved
                dropped[terms] &= ~moved
                moves.append((first, direction))
    return Rebased(moves, dropped & ~absent, absent)
