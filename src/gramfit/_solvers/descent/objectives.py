"""The least-squares objective as descent sees it: through a factor, or through the rows."""

import functools
import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from gramfit._basis.origin import shift_terms
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._passes.records import pick
from gramfit._passes.rows import Tile, count_rows
from gramfit._passes.tiling import reduce_tiles, tile_grid
from gramfit._solvers.driver import reduce_to_factor, solve
from gramfit._solvers.estimates import inflation, relative_change
from gramfit._solvers.solution import Solution, all_ok, code, recode
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import flagged_past
from gramfit._solvers.triangular import with_penalty
from gramfit._status import Method, Status
from gramfit._sums.centering import measure_units
from gramfit._sums.design import design_of
from gramfit._sums.finite import check_finite
from gramfit._sums.residuals import residual_squares, sum_residuals
from gramfit._sums.scaling import (
    Scaling,
    about_user_origin,
    across_levels,
    penalty_root,
    penalty_weights,
)
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    dot_over_rows,
    dot_over_terms,
    finite_or_zero,
    nonzero,
    sum_squares,
)


class Slope(NamedTuple):
    """A sum of squares at some coefficients."""

    gradient: Array
    """(p, B): half of it."""
    value: Array


class Objective(ABC):
    """RSS plus the ridge penalty, as a function of scaled coefficients (p, B)."""

    scaling: Scaling
    n_obs: Array
    tss: Array
    memory: int
    """How many earlier directions descent may keep."""
    inv_cholesky: Array | None = None
    """W such that W'W inverts the curvature. It judges an iterate, and never moves one."""
    attainable: Array = 0.0
    """The relative error that rounding alone leaves."""

    def __init__(self, task: Task) -> None:
        self.rows, self.ridge, self.basis, self.bk = task.rows, task.ridge, task.basis, task.bk

    def _set_standard(self, means: Array, squares: Array, lengths: Array) -> None:
        """Take the terms' means, and their squared norms with and without centring."""
        self._means = means
        varies = squares > (256 * self.bk.eps) ** 2 * lengths
        self._reciprocals = self.bk.xp.where(varies, 1 / squares, 0.0)
        self.norms = self.bk.xp.sqrt(self.bk.xp.where(varies, squares, 0.0))
        """(p, B): the weights under which coefficients are compared."""

    def standardized(self, gradient: Array) -> Array:
        """Return the step that a rate of 1 would take on centred terms of unit variance."""
        xp, reciprocals = self.bk.xp, self._reciprocals
        if not self.basis.intercept:
            return gradient * reciprocals
        slopes = (gradient[1:, :] - self._means * gradient[:1, :]) * reciprocals[1:, :]
        first = gradient[0, :] * reciprocals[0, :] - dot_over_terms(self._means, slopes, xp)
        return xp.concat([first[None, :], slopes])

    @abstractmethod
    def penalty(self, coef: Array) -> Slope:
        """Return the ridge's part of the objective."""

    @abstractmethod
    def at(self, coef: Array) -> Slope:
        """Return the objective and its gradient."""

    @abstractmethod
    def curvature(self, direction: Array) -> Array:
        """Return half the Hessian times `direction`."""

    @abstractmethod
    def solution(self, coef: Array, tol: float) -> Solution:
        """Return the solution that has these coefficients, which were sought to `tol`."""


class FactorObjective(Objective):
    """Reads the rows once. The factor R gives the gradient, as R'R is the Gram matrix."""

    def __init__(self, task: Task, *, monomials: bool) -> None:
        super().__init__(task)
        bk, xp, basis = task.bk, task.bk.xp, task.basis
        self._factor = factor = reduce_to_factor(task, for_merging=monomials)
        self._direct = solve(task.on_factor(factor))._replace(pending=None)
        self.scaling, self.n_obs, self.tss = factor.scaling, factor.n_obs, self._direct.tss
        self.inv_cholesky, self.memory = finite_or_zero(self._direct.inv_cholesky, xp), basis.size
        self._system = with_penalty(factor, task.ridge, basis, bk)
        upper = self._system.upper
        lengths = squares = sum_squares(upper, xp)
        if basis.intercept:
            squares = xp.concat([lengths[:1, :], sum_squares(upper[1:, 1:, :], xp)])
        if self._direct.collinear.dropped is not None:
            squares = xp.where(self._direct.collinear.dropped, 0.0, squares)
        self._set_standard(upper[0, 1:, :] / nonzero(upper[0, 0, :], xp), squares, lengths)
        self.attainable = (
            16 * bk.eps * xp.sqrt(xp.sum(inflation(self.inv_cholesky, lengths, xp), axis=0))
        )

    def standardized(self, gradient: Array) -> Array:
        xp, direct = self.bk.xp, self._direct
        if direct.collinear.alias_map is None:
            return super().standardized(gradient)
        # Move among the same terms as the direct fit, which judges the iterates.
        is_folded = xp.any(direct.collinear.dropped & (direct.coef != 0), axis=0)
        pulled = gradient + apply_transposed(direct.collinear.alias_map, gradient, xp)
        step = super().standardized(xp.where(is_folded, pulled, gradient))
        return xp.where(is_folded, direct.without_aliases(step, xp), step)

    @functools.cached_property
    def _penalty_root(self) -> Array:
        return penalty_root(self.scaling, self.ridge, self.basis, self.bk)

    def penalty(self, coef: Array) -> Slope:
        xp, root = self.bk.xp, self._penalty_root
        values = apply(root, coef, xp)
        return Slope(apply_transposed(root, values, xp), sum_squares(values, xp))

    def at(self, coef: Array) -> Slope:
        xp, system = self.bk.xp, self._system
        excess = apply(system.upper, coef, xp) - system.qty
        return Slope(
            apply_transposed(system.upper, excess, xp), system.rss + sum_squares(excess, xp)
        )

    def curvature(self, direction: Array) -> Array:
        xp, upper = self.bk.xp, self._system.upper
        return apply_transposed(upper, apply(upper, direction, xp), xp)

    def solution(self, coef: Array, tol: float) -> Solution:
        bk, xp, direct = self.bk, self.bk.xp, self._direct
        status = direct.status
        if self.ridge is not None:
            # A weak ridge lets descent fit the rounding that tells dependent terms apart.
            change = relative_change(direct.coef, coef, self.scaling, self.basis, bk)
            differs = change > max(flagged_past(bk), 100 * tol)
            status = recode(status, differs, Status.INACCURATE, bk)
            if direct.exact.user_coef is not None:
                direct = direct._replace(
                    exact=direct.exact._replace(
                        user_coef=xp.where(differs, 0.0, direct.exact.user_coef)
                    )
                )
        return direct._replace(coef=coef, rss=self._factor.error_of(coef, xp), status=status)


class _ColumnSums(NamedTuple):
    terms: Array
    squares: Array
    y: Array
    yy: Array
    n_obs: Array


@compiled
def _column_sums(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> _ColumnSums:
    xp, design = bk.xp, design_of(tile, scaling, basis.with_constant, bk)
    terms, y, ones = design.columns, design.y, design.columns[0, ...]
    sums = dot_over_rows(terms, ones, xp), xp.vecdot(terms, terms)
    return _ColumnSums(*sums, xp.vecdot(y, ones), xp.vecdot(y, y), count_rows(tile, bk))


class RowsObjective(Objective):
    """Reads the rows at every step, and holds no matrix of terms by terms."""

    def __init__(self, task: Task, memory: int) -> None:
        super().__init__(task)
        rows, basis, bk, xp = task.rows, task.basis, task.bk, task.bk.xp
        check_finite(rows)
        scaling = measure_units(rows, basis, exact_means=True)
        sums = reduce_tiles(
            rows,
            tile_grid(rows, 2 * basis.size, shared=rows.shares_design),
            lambda tile, ids: _column_sums(tile, pick(scaling, ids, bk), basis=basis, bk=bk),
        )
        self.scaling, self.n_obs, self.tss, self.memory = scaling, sums.n_obs, sums.yy, memory
        weight = nonzero(sums.terms[0, :], xp)
        means, squares, first = sums.terms / weight, sums.squares, int(not basis.intercept)
        if basis.intercept:
            self.tss = sums.yy - sums.y**2 / weight
            centred = (squares - sums.terms * means)[1:, :]
            # What is left of a constant term is the rounding of this difference.
            centred = xp.where(centred > math.sqrt(bk.eps) * squares[1:, :], centred, 0.0)
            squares = xp.concat([squares[:1, :], centred])
        if task.ridge is not None:
            squares = squares + penalty_weights(scaling, task.ridge, basis, bk) ** 2
        self._set_standard(means[1:, :], squares[first:, :], sums.squares[first:, :])

    def penalty(self, coef: Array) -> Slope:
        if self.ridge is None:
            return Slope(0.0, 0.0)
        basis, bk = self.basis, self.bk
        weights = penalty_weights(self.scaling, self.ridge, basis, bk)
        root = across_levels(weights * about_user_origin(coef, self.scaling, basis, bk), basis, bk)
        if not basis.intercept:
            return Slope((weights * root)[1:, :], sum_squares(root, bk.xp))
        pull = shift_terms(
            weights * across_levels(root, basis, bk), -self.scaling.offset, basis=basis, bk=bk
        )
        return Slope(pull, sum_squares(root, bk.xp))

    def at(self, coef: Array) -> Slope:
        sums, penalty = sum_residuals(self.rows, self.scaling, coef, self.basis), self.penalty(coef)
        return Slope(penalty.gradient - sums.xtr, penalty.value + sums.rss)

    def curvature(self, direction: Array) -> Array:
        sums = sum_residuals(self.rows, self.scaling, direction, self.basis, with_y=False)
        return self.penalty(direction).gradient - sums.xtr

    def solution(self, coef: Array, tol: float) -> Solution:
        bk, xp, size = self.bk, self.bk.xp, self.basis.size
        # Without a factor, the rank is known only to be at most this.
        varying = xp.sum(xp.astype(self.norms > 0, bk.int_dtype), axis=0, dtype=bk.int_dtype)
        rank = xp.minimum(varying, self.n_obs)
        if self.ridge is not None:
            rank = recode(rank, self.ridge > 0, size, bk)
        return Solution(
            self.scaling,
            coef,
            bk.full((1, size, 1), float("nan")),
            residual_squares(self.rows, self.scaling, coef, self.basis),
            self.tss,
            self.n_obs,
            rank,
            recode(all_ok(bk), rank < size, Status.RANK_DEFICIENT, bk),
            code(Method.DESCENT, bk),
        )
