"""One polynomial on a tile, without its terms of the highest degree, which are most of them.

Each is a factor times a term of the degree below. So their sum is sum(factors * (C @ below)), for
a matrix C of their coefficients. A kernel goes on so through every degree, which is Horner's rule.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace
from gramfit._passes.rows import Tile
from gramfit._sums.design import TileDesign, design_of, mixed_features, scaled_features
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import dot_over_terms

# With fewer terms of the highest degree for each crossed feature, making them costs less.
_WORTH_NESTING = 8


class _Nesting(NamedTuple):
    lower: Basis
    n_below: int
    terms: Indices
    """The term of the highest degree in each cell of C. A cell with none points past the last."""


@functools.lru_cache(maxsize=64)
def _nesting(basis: Basis) -> _Nesting | None:
    if basis.chosen or basis.degree < 3:
        return None
    if len(basis.levels[-1].places) < _WORTH_NESTING * len(basis.crossed):
        return None
    top, n_below = basis.levels[-1], len(basis.levels[-2].places)
    cells = top.places * n_below + top.sources
    terms = np.full(len(basis.crossed) * n_below, len(cells))
    terms[cells] = np.arange(len(cells))
    return _Nesting(replace(basis, degree=basis.degree - 1), n_below, terms)


class NestedDesign(NamedTuple):
    """What a `TileDesign` does, for one problem."""

    lower: TileDesign
    factors: Array
    """(c, m)"""
    nesting: _Nesting
    bk: Backend

    @property
    def y(self) -> Array:
        """The scaled target: (1, m)."""
        return self.lower.y

    @property
    def _below(self) -> Array:
        return self.lower.columns[-self.nesting.n_below :, 0, :]

    def times(self, coef: Array, xp: Namespace) -> Array:
        """Return the design times coefficients (p, 1): (1, m)."""
        size = self.nesting.lower.size
        top = xp.concat([coef[size:, 0], self.bk.full((1,), 0.0)])
        matrix = xp.reshape(self.bk.take(top, self.nesting.terms), (-1, self.nesting.n_below))
        highest = dot_over_terms(self.factors, xp.matmul(matrix, self._below), xp)
        return self.lower.times(coef[:size, :], xp) + highest


class HornerDesign(NamedTuple):
    """Nesting at every degree, which takes a kernel one multiply-add a term and few registers."""

    linear: TileDesign
    """The constant and the terms of degree 1."""
    factors: list[Array]
    """For each degree from 2 up: (c, 1, 1)."""
    basis: Basis

    @property
    def y(self) -> Array:
        """The scaled target: (1, 1)."""
        return self.linear.y

    def times(self, coef: Array, xp: Namespace) -> Array:
        """Return the design times coefficients (p, 1): (1, 1)."""
        shift, levels = int(not self.basis.intercept), self.basis.levels
        values = [coef[k, :] for k in range(coef.shape[0])]
        below = [1, *(level.start for level in levels)]
        for level, factors, first in reversed(list(zip(levels, self.factors, below, strict=False))):
            for k, (source, place) in enumerate(zip(level.sources, level.places, strict=True)):
                own = factors[place, 0, :] * values[level.start + k - shift]
                values[first + source - shift] = values[first + source - shift] + own
        return self.linear.times(xp.stack(values[: self.linear.columns.shape[0]]), xp)


def horner_design(
    tile: Tile, design: TileDesign, scaling: Scaling, basis: Basis, bk: Backend
) -> HornerDesign:
    """Return the nested form of a tile's design."""
    mixed = mixed_features(scaled_features(tile, scaling, bk), scaling.shape, basis, bk)
    factors = [scaling.shape.factor(k + 1, mixed) for k in range(len(basis.levels))]
    linear = design.columns[: basis.intercept + basis.n_features, ...]
    return HornerDesign(TileDesign(linear, design.y), factors, basis)


def terms_held(basis: Basis, n_problems: int) -> int:
    """Return how many values `design_to_multiply` holds for each row."""
    nesting = _nesting(basis) if n_problems == 1 else None
    return basis.size if nesting is None else nesting.lower.size + 4 * len(basis.crossed)


def design_to_multiply(
    tile: Tile, scaling: Scaling, coef: Array, basis: Basis, bk: Backend
) -> TileDesign | NestedDesign | HornerDesign:
    """Return a tile's design, in the cheapest form that can multiply `coef`."""
    # In a Newton basis, the inner sums can overflow at a node, where a factor of 0 then gives NaN.
    if bk.tracer and basis.levels and scaling.shape.stretch is None:
        return horner_design(tile, design_of(tile, scaling, basis, bk), scaling, basis, bk)
    counts = [array.shape[-2] for array in tile if array is not None]
    nesting = _nesting(basis) if max(coef.shape[-1], *counts) == 1 else None
    if nesting is None:
        return design_of(tile, scaling, basis, bk)
    lower = design_of(tile, scaling, nesting.lower, bk)
    mixed = mixed_features(scaled_features(tile, scaling, bk), scaling.shape, basis, bk)
    return NestedDesign(lower, scaling.shape.factor(basis.degree - 1, mixed)[:, 0, :], nesting, bk)
