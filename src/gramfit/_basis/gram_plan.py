"""Gram matrices of polynomial terms, with each distinct moment computed about once.

A moment of degree up to 2d is a sorted list of 2d features, padded in front with the constant.
Cut in the middle, it is a term whose last feature is j times a term of degree d whose first
feature is at least j. So one product for each j covers the whole Gram matrix, and the products
of neighbouring j are merged into sizes that suit a matrix multiplication.

Every basis here has a constant.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from gramfit._basis.terms import Basis, as_slice
from gramfit._types import Array, Indices

# Costs for one row of data, in multiply-adds, as measured on OpenBLAS.
_PACK_COST = 9
_GATHER_COST = 6
# A call is shared by a tile's rows, which are fewer the more terms there are.
_CALL_COST_PER_TERM = 0.1
_MATVEC_COST = 2.5
_KEY_OF_Y = np.uint64(0x9E3779B97F4A7C15)

_Block = tuple[slice | Indices, slice]


class GramPlan(NamedTuple):
    """Products of terms, and where each entry of the Gram matrix lies in their joined results."""

    blocks: tuple[_Block, ...]
    layout: Indices | None
    """None when the one block is the Gram matrix itself."""


def _block_cost(left: int, right: int, size: int) -> float:
    by_rows = _MATVEC_COST * left * right
    packed = left * right + _PACK_COST * (left + right)
    return min(by_rows, packed) + _GATHER_COST * left + _CALL_COST_PER_TERM * size


def _cheapest_blocks(basis: Basis) -> tuple[float, list[_Block]]:
    """Choose which neighbouring features share a product, by dynamic programming."""
    end, n_crossed = 1 + basis.n_terms, len(basis.crossed)
    last_feature = basis.factors[:, 0]
    ending_by = [math.comb(j + basis.degree, basis.degree) for j in range(n_crossed + 1)]
    starts = [step.target.start for step in basis.products()[-1]]
    best: list[tuple[float, list[tuple[int, int]]]] = [(0.0, [])]
    for stop in range(1, n_crossed + 1):
        best.append(
            min(
                (
                    cost + _block_cost(ending_by[stop] - ending_by[j], end - starts[j], end),
                    [*runs, (j, stop)],
                )
                for j, (cost, runs) in enumerate(best)
            )
        )
    cost, runs = best[-1]
    blocks: list[_Block] = [
        (
            as_slice(np.flatnonzero(np.isin(last_feature, basis.crossed[j:stop]))),
            slice(starts[j], end),
        )
        for j, stop in runs
    ]
    once = np.append(0, 1 + basis.uncrossed)
    return cost + _block_cost(len(once), end, end), [(as_slice(once), slice(0, end)), *blocks]


def _distinct(keys: Array, basis: Basis, *, with_y: bool = False) -> tuple[Indices, Indices]:
    """Return one position for each moment in `keys`, and each Gram entry's place among these."""
    own = np.append(basis.keys, _KEY_OF_Y) if with_y else basis.keys
    distinct, positions = np.unique(keys, return_index=True)
    n_crossed, n_once = len(basis.crossed), len(basis.uncrossed) + with_y
    expected = math.comb(n_crossed + 2 * basis.degree, n_crossed)
    expected += n_once * math.comb(n_crossed + basis.degree, n_crossed) + math.comb(n_once + 1, 2)
    if len(distinct) != expected:
        raise RuntimeError(f"Two moments of {basis} share a hash. Please report this.")
    return positions, np.searchsorted(distinct, np.add.outer(own, own).ravel())


@functools.lru_cache(maxsize=16)
def gram_plan(basis: Basis, *, planned: bool) -> GramPlan:
    """Return the cheapest products if `planned`, or else the whole one, which suits few rows."""
    columns = slice(0, basis.size)
    whole = GramPlan(((columns, columns),), None)
    if not (planned and basis.crossed):
        return whole
    cost, blocks = _cheapest_blocks(basis)
    if cost > (0.55 * basis.size + 2 * _PACK_COST) * basis.size:
        return whole
    keys = [np.add.outer(basis.keys[left], basis.keys[right]).ravel() for left, right in blocks]
    positions, layout = _distinct(np.concatenate(keys), basis)
    return GramPlan(tuple(blocks), positions[layout])


@functools.lru_cache(maxsize=16)
def device_plan(basis: Basis) -> tuple[Indices, GramPlan]:
    """Return an order of the terms and y in which two large products of slices cover them.

    A device wants few products and no gathers. The layout is that of the Gram matrix with y last.
    """
    factors, size = basis.factors, basis.size
    is_crossed, is_top = np.isin(factors[:, 0], basis.crossed), factors[:, -1] >= 0

    def cut_at(feature: int) -> tuple[int, Indices, list[_Block]]:
        early = is_crossed & (factors[:, 0] < feature)
        kinds = [early & ~is_top, early, is_top & (factors[:, -1] < feature), is_top, ~is_crossed]
        places = np.append(np.select(kinds, range(5), 5), 4)
        a, b, c, _, d = np.cumsum(np.bincount(places, minlength=6))[:5].tolist()
        blocks = [(slice(0, b), slice(a, d))] * (b > 0) + [(slice(b, size + 1), slice(c, d))]
        return b * (d - a) + (size + 1 - b) * (d - c), np.argsort(places, kind="stable"), [*blocks]

    _, order, blocks = min(map(cut_at, basis.crossed), key=lambda plan: plan[0])
    own = np.append(basis.keys, _KEY_OF_Y)[order]
    keys = [np.add.outer(own[left], own[right]).ravel() for left, right in blocks]
    positions, layout = _distinct(np.concatenate(keys), basis, with_y=True)
    return order, GramPlan(tuple(blocks), positions[layout])


class MomentPairs(NamedTuple):
    """Each distinct moment as a product of two terms, and each Gram entry's moment."""

    left: Indices
    right: Indices
    layout: Indices


@functools.lru_cache(maxsize=16)
def moment_pairs(basis: Basis, *, repeats: bool) -> MomentPairs:
    """List the moments, so that many weightings of the same rows are one matrix product.

    If no product of terms `repeats` another, each pair is a moment.
    """
    if not repeats:
        left, right = np.triu_indices(basis.size)
        places = np.empty((basis.size, basis.size), dtype=np.intp)
        places[left, right] = places[right, left] = np.arange(len(left))
        return MomentPairs(left, right, places.ravel())
    positions, layout = _distinct(np.add.outer(basis.keys, basis.keys).ravel(), basis)
    return MomentPairs(*np.divmod(positions, len(basis.keys)), layout)
