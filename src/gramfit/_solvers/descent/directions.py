"""The steps that the descent solver takes. Each follows from gradients alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._devices import Namespace
from gramfit._passes.records import padded, pick
from gramfit._passes.rows import Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._solvers.descent.objectives import Objective, Slope
from gramfit._solvers.descent.steps import Epoch, largest_eigenvalue
from gramfit._sums.design import design_of
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    dot_over_terms,
    finite_or_zero,
    nonzero,
    sum_squares,
)
from gramfit.kernels._cholesky import SMALL_MATRIX

_POWER_STEPS = 8
_ROOM_AT_ONCE = 16
# The earlier directions are taken out of a new one this many times. If the last time still takes
# out more than the share below, nothing but their rounding was left.
_PASSES = 3
_LEFT_OVER = 1e-2


def _largest_row_curvature(objective: Objective) -> Array:
    """Return the largest curvature (B,) that a single row adds, on standardized terms."""
    rows, basis, bk = objective.rows, objective.basis, objective.bk

    def largest(tile: Tile, ids: range) -> Array:
        scaling, norms = pick((objective.scaling, objective.norms), ids, bk)
        terms = design_of(tile, scaling, basis, bk).columns
        terms = terms * finite_or_zero(1 / norms, bk.xp)[..., None]
        return bk.xp.max(sum_squares(terms, bk.xp), axis=-1)

    return reduce_tiles(rows, tile_grid(rows, 3 * basis.size), largest, bk.xp.maximum)


def _for_a_kernel(linear: Callable[[Array], Array], objective: Objective) -> Any:
    """Return a linear map's matrices (p, p, B), where a kernel could use them. Else the map."""
    bk, size = objective.bk, objective.basis.size
    if not bk.compiles(objective.rows.n_values * (size + 1)) or size > SMALL_MATRIX:
        return linear
    units = bk.eye(size)[..., None] + bk.full((objective.rows.n_problems,), 0.0)
    return bk.xp.stack([linear(units[k, ...]) for k in range(size)], axis=1)


def _corrected_step(move: Array, bent: Array, n_rows: Array, given: Any, xp: Namespace) -> Array:
    gradient, rate, batch_size, all_rows, standardized, pull = given

    def mapped(linear: Any, values: Array) -> Array:
        return linear(values) if callable(linear) else apply(linear, values, xp)

    left = gradient if pull is None else gradient - mapped(pull, move)
    return move + rate * mapped(standardized, (n_rows * left - all_rows * bent) / batch_size)


class Epochs:
    """Turns a full gradient into the move of one epoch of mini-batches.

    A batch estimates only how the gradient has changed since the epoch began, so its noise dies
    away as descent converges. This is the stochastic variance-reduced gradient.
    """

    def __init__(
        self, objective: Objective, batch_size: int, rate: float | None, seed: int | None
    ) -> None:
        self._objective, self._batch_size = objective, batch_size
        rng = np.random.default_rng(seed)
        self._epoch = Epoch(objective.rows, objective.scaling, objective.basis, batch_size, rng)
        self._rate = float(rate) if rate else self._safe_rate()
        pull = None if objective.ridge is None else lambda move: objective.penalty(move).gradient
        self._maps = [f and _for_a_kernel(f, objective) for f in (objective.standardized, pull)]

    def _safe_rate(self) -> Array:
        objective, bk = self._objective, self._objective.bk
        noise = objective.rows.n_rows / self._batch_size * _largest_row_curvature(objective)
        steepest = largest_eigenvalue(
            lambda v: objective.standardized(objective.curvature(v)),
            objective.basis.size,
            _POWER_STEPS,
            bk,
        )
        return 1 / nonzero(steepest + noise, bk.xp)

    def __call__(self, gradient: Array) -> Array:
        """Return the move (p, B) to subtract."""
        epoch = self._epoch
        given = gradient, self._rate, float(epoch.batch_size), float(epoch.rows.n_rows), *self._maps
        return epoch.run(
            _corrected_step, given, epoch.rows.bk.xp.zeros_like(gradient), with_y=False
        )


class Steps:
    """Turns each gradient into a step: a direction as it is, or a conjugate one of exact length.

    Rounding makes plain conjugate gradients revisit old directions, without end on a polynomial's
    terms. Remembering them all ends descent in about as many steps as there are terms.
    """

    def __init__(
        self, objective: Objective, direction_for: Callable[[Array], Array], *, conjugate: bool
    ) -> None:
        self._objective, self._direction_for, self._conjugate = objective, direction_for, conjugate
        bk, shape = objective.bk, (1, objective.basis.size, objective.rows.n_problems)
        # Earlier directions of unit curvature, and the Hessian times each.
        self._earlier, self._bent = bk.full(shape, 0.0), bk.full(shape, 0.0)
        self._n_taken = 0
        self.flattest = bk.full((1,), 1.0)
        """The least curvature met so far, on standardized terms."""

    def _bend(self, direction: Array) -> tuple[Array, Array]:
        objective, xp = self._objective, self._objective.bk.xp
        bent = objective.curvature(direction)
        steepness = dot_over_terms(direction, bent, xp)
        ratio = steepness / sum_squares(direction * objective.norms, xp)
        self.flattest = xp.where((ratio > 0) & (ratio < self.flattest), ratio, self.flattest)
        return bent, steepness

    def _remember(self, direction: Array, bent: Array, is_new: Array) -> None:
        bk, memory = self._objective.bk, self._objective.memory
        slot, self._n_taken = self._n_taken % memory, self._n_taken + 1
        room = max(self._earlier.shape[0], min(memory, (slot // _ROOM_AT_ONCE + 1) * _ROOM_AT_ONCE))

        def stored(store: Array, values: Array) -> Array:
            store = padded(store, room, 0, bk)
            return bk.put(store, (slot, ...), bk.xp.where(is_new, values, store[slot, ...]))

        self._earlier, self._bent = stored(self._earlier, direction), stored(self._bent, bent)

    def __call__(self, here: Slope) -> Array:
        """Return the step (p, B) to subtract."""
        xp = self._objective.bk.xp
        direction = self._direction_for(here.gradient)
        if not self._conjugate:
            if self._objective.inv_cholesky is None:
                self._bend(direction)
            return direction
        for _ in range(_PASSES):
            overlaps = apply(self._bent, direction, xp)
            direction = direction - apply_transposed(self._earlier, overlaps, xp)
        bent, steepness = self._bend(direction)
        is_new = sum_squares(overlaps, xp) < _LEFT_OVER**2 * steepness
        length = xp.sqrt(steepness)
        self._remember(direction / length, bent / length, is_new)
        # Conjugate directions do not interfere, so this is the least cost along all of them.
        return apply_transposed(self._earlier, apply(self._earlier, here.gradient, xp), xp)
