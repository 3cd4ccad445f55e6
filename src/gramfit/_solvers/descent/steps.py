"""What both kinds of descent share: mini-batches, and the curvature that limits a rate."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace
from gramfit._fusing.launch import fused_steps
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._sums.design import design_of
from gramfit._sums.scaling import Scaling, no_scaling
from gramfit._types import Array
from gramfit.kernels._algebra import dot_over_rows, nonzero, safe_norm, sum_over_terms

STEPS_PER_CHECK = 16
"""How often the host waits for the device, to see whether descent can stop."""


def _mini_batches(
    rows: Rows, scaling: Scaling, basis: Basis, batch_size: int
) -> Iterator[tuple[Array, Array]]:
    """Yield terms (p, B, m) and y (B, m). Each pair is valid until the next."""
    bk = rows.bk
    # Rows are gathered and expanded a tile at a time, which leaves a step only its arithmetic.
    per_row = (basis.size + 1) * (1 if rows.shares_design else rows.n_problems) + rows.n_problems
    tile_rows = batch_size * max(1, bk.tile_elements // 4 // (per_row * batch_size))
    for first in range(0, rows.n_rows, tile_rows):
        run = range(first, min(first + tile_rows, rows.n_rows))
        tile = rows.read(range(rows.n_problems), run)
        design = design_of(tile, scaling, basis, bk)
        terms, y = design.columns, design.y
        assert y is not None
        for start in range(0, len(run), batch_size):
            part = slice(start, min(start + batch_size, len(run)))
            yield terms[..., part], y[..., part]


def _batch_gradient(terms: Array, y: Array | None, coef: Array, xp: Namespace) -> Array:
    fitted = sum_over_terms(coef, terms, xp)
    return dot_over_rows(terms, fitted if y is None else fitted - y, xp)


def _one_batch(
    rows: Rows,
    scaling: Scaling | None,
    given: Any,
    coef: Array,
    *,
    advance: Any,
    with_y: bool,
    basis: Basis,
) -> Array:
    bk, xp = rows.bk, rows.bk.xp

    def sums(tile: Tile, _: range) -> tuple[Array, Array]:
        design = design_of(tile, scaling or no_scaling(basis, bk), basis, bk)
        gradient = _batch_gradient(design.columns, design.y if with_y else None, coef, xp)
        return gradient, bk.full((1,), float(tile.x.shape[-1]))

    return advance(coef, *reduce_tiles(rows, tile_grid(rows, basis.size), sums), given, xp)


class Epoch(NamedTuple):
    """One pass over the rows in shuffled mini-batches."""

    rows: Rows
    scaling: Scaling | None
    """None for the user's own units, whose zeros then cost a kernel nothing."""
    basis: Basis
    batch_size: int
    rng: np.random.Generator

    def run(self, advance: Callable[..., Array], given: Any, coef: Array, *, with_y: bool) -> Array:
        """Repeat `coef = advance(coef, gradient, rows, given, xp)` for each batch.

        The gradient is A'(A coef - y) on the batch, and `rows` is its length.
        """
        bk, size = self.rows.bk, self.batch_size
        rows = self.rows._replace(shuffle=self.rng.permutation(self.rows.n_rows), progress=None)
        if not any(map(callable, given)):
            settings: Any = {"advance": advance, "with_y": with_y, "basis": self.basis}
            steps = {"n_steps": -(-rows.n_rows // size), "batch_size": size}
            last = fused_steps(_one_batch, rows, self.scaling, given, coef, **steps, **settings)
            if last is not None:
                return last[0]
        for terms, y in _mini_batches(
            rows, self.scaling or no_scaling(self.basis, bk), self.basis, size
        ):
            gradient = _batch_gradient(terms, y if with_y else None, coef, bk.xp)
            coef = advance(coef, gradient, terms.shape[-1], given, bk.xp)
        return coef


def largest_eigenvalue(
    operator: Callable[[Array], Array], size: int, n_steps: int, bk: Backend
) -> Array:
    """Estimate by power iteration the largest eigenvalue (B,) of a map on vectors (size, B)."""
    vector = bk.constant(np.random.default_rng(0).normal(1.0, 1.0, (size, 1)))
    value = safe_norm(vector, bk.xp)
    for _ in range(n_steps):
        vector = operator(vector / nonzero(value, bk.xp))
        value = safe_norm(vector, bk.xp)
    return value
