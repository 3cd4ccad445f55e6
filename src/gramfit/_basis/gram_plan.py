"""Gram matrices of polynomial terms, with each distinct moment computed about once.

A moment of degree up to 2d is a sorted list of 2d features, padded in front with the constant.
Cut in the middle, it is a term whose last feature is j times a term of degree d whose first
feature is at least j. So one rectangle of products for each j covers the whole Gram matrix.
Neighbouring rectangles are merged where that wastes less than their ragged edges would.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._types import Indices

# Compiled kernels sum products in blocks of this shape.
_BLOCK = (4, 6)
_MOST_MERGED = 8


@dataclass(frozen=True, eq=False)
class ProductPlan:
    """Which products of left and right columns to sum over the rows, and where each belongs."""

    rectangles: tuple[tuple[Indices, Indices], ...]
    """Each is some left columns times some right ones. Their products are listed in C order."""
    layout: Indices
    """For each entry of the result, its place in that list."""

    @functools.cached_property
    def distinct(self) -> Indices:
        """The places that the result uses."""
        return np.flatnonzero(np.bincount(self.layout.ravel()))

    @functools.cached_property
    def distinct_pairs(self) -> tuple[Indices, Indices]:
        """The left and the right column of each product that the result uses."""
        left = np.concatenate([np.repeat(a, len(b)) for a, b in self.rectangles])
        right = np.concatenate([np.tile(b, len(a)) for a, b in self.rectangles])
        return left[self.distinct], right[self.distinct]

    @functools.cached_property
    def among_distinct(self) -> Indices:
        """For each entry of the flattened result, its place among those products."""
        return np.searchsorted(self.distinct, self.layout.ravel())


@functools.lru_cache(maxsize=16)
def all_products(*shape: int, symmetric: bool = False) -> ProductPlan:
    """Plan every product. If both sides are the same columns, a triangle of them is enough.

    `shape` counts the left columns, and then the right ones unless there is just one.
    """
    places, (n_left, n_right, *_) = np.arange(math.prod(shape)).reshape(shape), (*shape, 1)
    layout = np.minimum(places, places.T) if symmetric else places
    return ProductPlan(((np.arange(n_left), np.arange(n_right)),), layout)


@functools.lru_cache(maxsize=64)
def projection_plan(basis: Basis) -> ProductPlan:
    """Plan the sums of each term times a column r, without the terms of the highest degree.

    A term is a lower term times a crossed feature. So the left columns are the terms below the
    highest degree. The right ones are r, and then r times each crossed feature.
    """
    first, width = int(not basis.intercept), 1 + len(basis.crossed)
    layout, below = [width * np.arange(1 + basis.n_features - first)], 1 - first
    for start, sources, places in basis.levels:
        layout.append(width * (below + sources) + 1 + places)
        below = start - first
    return ProductPlan(((np.arange(below), np.arange(width)),), np.concatenate(layout))


def _count_blocks(n_left: int, n_right: int) -> int:
    return min(-(-n_left // a) * -(-n_right // b) for a, b in (_BLOCK, _BLOCK[::-1]))


def _cheapest_rectangles(basis: Basis) -> list[tuple[Indices, Indices]]:
    """Choose which neighbouring features share a rectangle, by dynamic programming."""
    end, n_crossed = 1 + basis.n_terms, len(basis.crossed)
    ending_by = [math.comb(j + basis.degree, basis.degree) for j in range(n_crossed + 1)]
    starts = [step.target.start for step in basis.products()[-1]]
    best: list[tuple[int, list[tuple[int, int]]]] = [(0, [])]
    for stop in range(1, n_crossed + 1):
        options = []
        for j in range(max(0, stop - _MOST_MERGED), stop):
            cost = best[j][0] + _count_blocks(ending_by[stop] - ending_by[j], end - starts[j])
            options.append((cost, [*best[j][1], (j, stop)]))
        best.append(min(options))
    last_feature = basis.factors[:, 0]
    # The constant, and the features that enter once, multiply every term.
    return [
        *(
            (
                np.flatnonzero(np.isin(last_feature, basis.crossed[j:stop])),
                np.arange(starts[j], end),
            )
            for j, stop in best[-1][1]
        ),
        (np.append(0, 1 + basis.uncrossed), np.arange(end)),
    ]


@functools.lru_cache(maxsize=16)
def distinct_moments(basis: Basis) -> ProductPlan:
    """Plan the Gram matrix of a basis of monomials, from the terms of `basis.complete`."""
    (complete, kept), rectangles = basis.complete, _cheapest_rectangles(basis.complete[0])
    keys = complete.keys
    listed = np.concatenate([np.add.outer(keys[a], keys[b]).ravel() for a, b in rectangles])
    distinct, places = np.unique(listed, return_index=True)
    n_crossed, n_once = len(basis.crossed), len(basis.uncrossed)
    expected = math.comb(n_crossed + 2 * basis.degree, n_crossed)
    expected += n_once * math.comb(n_crossed + basis.degree, n_crossed) + math.comb(n_once + 1, 2)
    if len(distinct) != expected:
        raise RuntimeError(f"Two moments of {basis} share a hash. Please report this.")
    layout = places[np.searchsorted(distinct, np.add.outer(keys[kept], keys[kept]))]
    return ProductPlan(tuple(rectangles), layout)


def repeats_moments(basis: Basis) -> bool:
    """Tell whether `distinct_moments` pays. It does unless booleans, with no powers, are many."""
    return bool(basis.crossed) and not basis.chosen and basis.complete[0].size <= 1.5 * basis.size


def gram_plan(basis: Basis, *, monomials: bool) -> tuple[Basis, ProductPlan]:
    """Return the terms to multiply for a basis's Gram matrix, and the plan of their products."""
    if monomials and repeats_moments(basis):
        return basis.complete[0], distinct_moments(basis)
    return basis, all_products(basis.size, basis.size, symmetric=True)
