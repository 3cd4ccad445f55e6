"""The columns that a ridge penalizes: one for every level, so that no level is special.

A first level has no indicator. But its indicator is 1 less those of the other levels, so each of
its terms is a combination of the terms of the basis.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit._solvers.design import Design
from gramfit._types import Indices

Term = tuple[int, ...]
"""Some features. The first level of the i-th category, if it has no indicator, is -1 - i."""


class FirstLevel(NamedTuple):
    """A first level's feature, as `constant + weights @ indicators`. Each is (..., B)."""

    constant: Any
    weights: Any


class Columns(NamedTuple):
    """The columns to fit. The design's own terms come first."""

    combinations: Any
    """(1 + terms, columns, B)"""
    alike: Indices
    """For each column, a term that has the same numbers and levels of the same categories."""


def _families(design: Design, i: int, terms: list[Term]) -> Iterator[tuple[Term, dict[int, int]]]:
    """Yield each term that is multiplied by the i-th category, and the product's place by level."""
    category, families = design.categories[i], defaultdict[Term, dict[int, int]](dict)
    for place, term in enumerate(terms):
        for level in (j for j in term if j in category.features or j == -1 - i):
            families[tuple(j for j in term if j != level)][level] = place
    known = {*terms, ()} if len(design.constant) and category.has_baseline else {*terms}
    return ((rest, places) for rest, places in families.items() if rest in known)


def _all_terms(design: Design) -> list[Term]:
    """Add the first level's term wherever all other levels have one beside the rest of it."""
    factors = design.basis.factors[1:][design.fitted[1:]].tolist()
    terms = [tuple(sorted(j for j in row if j >= 0)) for row in factors]
    for i, category in enumerate(design.categories):
        first = -1 - i if category.has_baseline else category.features.start
        for rest, places in _families(design, i, terms):
            if places.keys() == {*category.features} - {first}:
                terms.append(tuple(sorted((first, *rest))))
    return terms


def one_hot_columns(design: Design, first_levels: list[FirstLevel], empty: Any) -> Columns:
    """Return the columns of problems that have these empty levels (levels, B)."""
    basis, categories, terms = design.basis, design.categories, _all_terms(design)
    count = max(empty.shape[-1], *(first.weights.shape[-1] for first in first_levels))
    combinations = np.zeros((1 + basis.n_terms, len(terms), count))

    def parts_of(j: int) -> list[tuple[Term, Any]]:
        if j >= 0:
            return [((j,), 1.0)]
        category, (constant, weights) = categories[-1 - j], first_levels[-1 - j]
        has_rows = ~empty[category.levels.start]
        own = zip(category.features, weights * has_rows, strict=True)
        return [((), constant * has_rows), *(((k,), weight) for k, weight in own)]

    for column, term in enumerate(terms):
        for parts in itertools.product(*map(parts_of, term)):
            features, weight = sum((part for part, _ in parts), ()), np.ones(count)
            for _, factor in parts:
                weight = weight * factor
            combinations[basis.places_of([features]) if features else design.constant, column] += (
                weight
            )
    for i, category in enumerate(categories):
        has_several = (own := ~empty[category.levels]).sum(axis=0) > 1
        for _, places in _families(design, i, terms):
            # Alone, a category of one level has no such terms, as they would only repeat others.
            combinations[:, [*places.values()]] *= has_several | (len(places) < len(own))
    alike = (tuple(j if j >= 0 else categories[-1 - j].features.start for j in t) for t in terms)
    return Columns(combinations, basis.places_of(alike))
