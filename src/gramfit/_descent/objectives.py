"""The least-squares objective as descent sees it: through a summary, or through the rows."""

import math
from abc import ABC, abstractmethod

import numpy as np

from gramfit._backends import Backend, kernel
from gramfit._descent.steps import STEPS_PER_CHECK
from gramfit._engine.centering import measure_scaling
from gramfit._engine.design import weighted_system
from gramfit._engine.ladder import summarize
from gramfit._engine.records import pick
from gramfit._engine.residuals import sum_residuals
from gramfit._engine.rows import Rows, Tile, count_rows
from gramfit._engine.scaling import Scaling, about_user_origin
from gramfit._engine.solution import (
    Solution,
    all_ok,
    inverse_trace,
    mark_empty,
    mark_unrepresentable,
    penalty_weights,
    recode,
    solve_with,
)
from gramfit._engine.tiling import reduce_tiles, tile_grid
from gramfit._engine.triangular import solve_summary, with_penalty
from gramfit._engine.validity import check_finite
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import apply, finite_or_zero, nonzero, sum_squares
from gramfit._kernels.polynomials import shift_terms
from gramfit._status import Status
from gramfit._types import Array

# Further from the origin than this many ranges, uncentred powers are too alike for descent.
_NEAR_ORIGIN = 4.0
_PROBE_SHRINKS_TO = 1e-6


class Objective(ABC):
    """RSS plus the ridge penalty, as a function of scaled coefficients (p, B)."""

    scaling: Scaling
    n_obs: Array
    tss: Array
    whitener: Array = None
    """W such that W'W inverts the curvature, if it is known."""

    def __init__(self, rows: Rows, ridge: Array, basis: Basis) -> None:
        self.rows, self.ridge, self.basis, self.bk = rows, ridge, basis, rows.bk

    def _set_standard(self, means: Array, squares: Array, lengths: Array) -> None:
        """Take the terms' means, and their squared norms with and without centring."""
        self._means = means
        varies = squares > (256 * self.bk.eps) ** 2 * lengths
        self._reciprocals = self.bk.xp.where(varies, 1 / squares, 0.0)
        self.norms = self.bk.xp.sqrt(self.bk.xp.where(varies, squares, 0.0))
        """(p, B): the weights under which coefficients are compared."""

    def standardized(self, descent: Array) -> Array:
        """Return the step that a rate of 1 would take on centred terms of unit variance."""
        if not self.basis.intercept:
            return descent * self._reciprocals
        slopes = (descent[1:, :] - self._means * descent[:1, :]) * self._reciprocals[1:, :]
        first = descent[0, :] * self._reciprocals[0, :] - self.bk.sum_products(self._means, slopes)
        return self.bk.xp.concat([first[None, :], slopes])

    def penalty(self, coef: Array) -> tuple[Array, Array]:
        """Return half the gradient of the penalty (p, B), and the penalty (B,)."""
        if self.ridge is None:
            return 0.0, 0.0
        basis, bk = self.basis, self.bk
        weights = penalty_weights(self.scaling, self.ridge, basis, bk)
        root = weights * about_user_origin(coef, self.scaling, basis, bk)
        if not basis.intercept:
            return (weights * root)[1:, :], sum_squares(root, bk)
        pull = shift_terms(weights * root, -self.scaling.offset, basis=basis, bk=bk)
        return pull, sum_squares(root, bk)

    @abstractmethod
    def descent(self, coef: Array) -> tuple[Array, Array]:
        """Return minus half the gradient (p, B), and the objective (B,)."""

    @abstractmethod
    def curvature(self, direction: Array) -> Array:
        """Return half the Hessian times `direction`."""

    @abstractmethod
    def solution(self, coef: Array, converged: Array, n_steps: int) -> Solution:
        """Return the solution that has these coefficients, which took `n_steps` to reach."""


class SummaryObjective(Objective):
    """Reads the rows once. The summary also gives the rank, and the exact error of an iterate."""

    def __init__(self, rows: Rows, ridge: Array, rounding: Array, basis: Basis) -> None:
        super().__init__(rows, ridge, basis)
        bk = rows.bk
        self._summary = summarize(rows, rounding, basis)
        self._system = with_penalty(self._summary, ridge, basis, bk)
        self._direct = solve_summary(self._summary, ridge, rounding, basis, bk)
        self.scaling, self.n_obs, self.tss = (
            self._summary.scaling,
            self._summary.n_obs,
            self._direct.tss,
        )
        self.whitener = finite_or_zero(self._direct.whitener, bk)
        factor = self._system.factor
        lengths = squares = sum_squares(factor, bk)
        if basis.intercept:
            squares = bk.xp.concat([lengths[:1, :], sum_squares(factor[1:, 1:, :], bk)])
        self._set_standard(factor[0, 1:, :] / nonzero(factor[0, 0, :], bk), squares, lengths)
        self.attainable = 16 * bk.eps * bk.xp.sqrt(inverse_trace(self.whitener, lengths, bk))
        """(B,): the relative error that rounding alone leaves."""

    def descent(self, coef: Array) -> tuple[Array, Array]:
        bk, system = self.bk, self._system
        residual = system.projected - apply(system.factor, coef, bk)
        return bk.combine(residual, system.factor), system.rss + sum_squares(residual, bk)

    def curvature(self, direction: Array) -> Array:
        return self.bk.combine(apply(self._system.factor, direction, self.bk), self._system.factor)

    def solution(self, coef: Array, converged: Array, n_steps: int) -> Solution:
        bk, direct = self.bk, self._direct
        # Of the coefficients that fit equally well, the contract asks for the least.
        least, _ = solve_with(self.whitener, self.curvature(coef), bk)
        coef = bk.xp.where(direct.status == int(Status.RANK_DEFICIENT), least, coef)
        # Near an exact fit, what `tol` leaves in the coefficients would swamp the noise.
        rss = bk.xp.where(converged, direct.rss, self._summary.error_of(coef, bk))
        return mark_empty(direct._replace(coef=coef, rss=rss), bk)


@kernel
def _column_sums(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> tuple[Array, ...]:
    terms, y = weighted_system(tile, scaling, basis, bk)
    ones = terms[0, ...]
    sums = (bk.project(terms, ones), bk.dot_rows(terms, terms), bk.dot_rows(y, ones))
    return (*sums, bk.dot_rows(y, y), count_rows(tile, bk))


class RowsObjective(Objective):
    """Reads the rows at every step, and holds nothing larger than the coefficients."""

    def __init__(self, rows: Rows, ridge: Array, basis: Basis) -> None:
        super().__init__(rows, ridge, basis)
        bk, first = rows.bk, int(not basis.intercept)
        check_finite(rows)
        scaling = measure_scaling(rows, basis)
        if rows.n_rows < basis.size and basis.crossed:
            # Descent finds the least norm in the terms that it works on, so use the user's.
            near = bk.xp.abs(scaling.offset) < _NEAR_ORIGIN
            scaling = scaling._replace(center=bk.xp.where(near, 0.0, scaling.center))
        self.scaling = scaling
        sums, lengths, sum_y, self.tss, self.n_obs = reduce_tiles(
            rows,
            tile_grid(rows, 2 * basis.size, shared=rows.shares_design),
            lambda tile, ids: _column_sums(tile, pick(scaling, ids, bk), basis=basis, bk=bk),
        )
        means, squares = sums / nonzero(sums[0, :], bk), lengths
        if basis.intercept:
            self.tss = self.tss - sum_y**2 / nonzero(sums[0, :], bk)
            centred = (lengths - sums * means)[1:, :]
            # What is left of a constant term is the rounding of this difference.
            centred = bk.xp.where(centred > math.sqrt(bk.eps) * lengths[1:, :], centred, 0.0)
            squares = bk.xp.concat([lengths[:1, :], centred])
        if ridge is not None:
            squares = squares + penalty_weights(scaling, ridge, basis, bk) ** 2
        self._set_standard(means[1:, :], squares[first:, :], lengths[first:, :])

    def descent(self, coef: Array) -> tuple[Array, Array]:
        descent, rss = sum_residuals(self.rows, self.scaling, coef, self.basis)
        pull, penalty = self.penalty(coef)
        return descent - pull, rss + penalty

    def curvature(self, direction: Array) -> Array:
        product, _ = sum_residuals(self.rows, self.scaling, direction, self.basis, with_y=False)
        return self.penalty(direction)[0] - product

    def _has_flat_direction(self, n_steps: int) -> Array:
        """Tell where conjugate gradients cannot bring a random polynomial back to zero.

        Descent on the data never enters a direction that is flat, or nearly so, and so cannot
        know of it. A random start has a part along every direction.
        """
        bk, xp = self.bk, self.bk.xp
        random = bk.constant(np.random.default_rng(0).normal(size=(self.basis.size, 1)))
        probe = finite_or_zero(random / self.norms, bk)
        small = _PROBE_SHRINKS_TO**2 * sum_squares(probe * self.norms, bk)
        descent = -self.curvature(probe)
        move, slope, flat = xp.zeros_like(descent), 1.0, xp.ones_like(small, dtype=xp.bool)
        for step in range(1, n_steps + 1):
            steepest, previous = self.standardized(descent), slope
            slope = bk.sum_products(steepest, descent)
            move = steepest + finite_or_zero(slope / previous, bk) * move
            bent = self.curvature(move)
            length = finite_or_zero(slope / bk.sum_products(move, bent), bk)
            probe, descent = probe + length * move, descent - length * bent
            flat = flat & (sum_squares(probe * self.norms, bk) > small)
            if step % STEPS_PER_CHECK == 0 and not bk.to_numpy(flat).any():
                break
        return flat

    def solution(self, coef: Array, converged: Array, n_steps: int) -> Solution:
        bk, size = self.bk, self.basis.size
        _, rss = sum_residuals(self.rows, self.scaling, coef, self.basis)
        # Without a factor, the rank is known only to be at most this.
        varying = bk.xp.sum(bk.xp.astype(self.norms > 0, bk.int_dtype), axis=0, dtype=bk.int_dtype)
        rank = bk.xp.minimum(varying, self.n_obs)
        if self.ridge is not None:
            rank = recode(rank, self.ridge > 0, size, bk)
        flat = (rank == size) & converged
        if bk.to_numpy(flat).any():
            flat = flat & self._has_flat_direction(100 + 4 * n_steps)
        unpenalized = flat if self.ridge is None else flat & (self.ridge == 0)
        rank = recode(rank, unpenalized, size - 1, bk)
        status = recode(all_ok(bk), flat, Status.NOT_CONVERGED, bk)
        status = recode(status, rank < size, Status.RANK_DEFICIENT, bk)
        unknown = bk.full((1, size, 1), float("nan"))
        solution = Solution(self.scaling, coef, unknown, rss, self.tss, self.n_obs, rank, status)
        return mark_unrepresentable(mark_empty(solution, bk), self.basis, bk)
