"""Many ridges on one design. One singular value decomposition serves all ridges and all targets."""

from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import as_array, as_index, patch
from gramfit._passes.rows import by_label
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.driver import distinct_factor, solve
from gramfit._solvers.solution import (
    Solution,
    Stage,
    all_ok,
    code,
    mark_empty,
    mark_unrepresentable,
)
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import Goal
from gramfit._solvers.wide import Dual, rows_as_factor
from gramfit._status import Method
from gramfit._sums.factor import Factor, restrict
from gramfit._sums.finite import check_finite
from gramfit._types import Array, Indices, Selection
from gramfit.kernels._algebra import safe_norm, stack_rows, sum_squares

# Up to this many values in all, each problem keeps a matrix of its own, and so its leverages.
_MOST_MATRIX_VALUES = 2**24
# The decomposition rounds relative to the longest column, which must not swamp the shortest.
_WIDEST_RANGE_OF_COLUMNS = 1e4
_FEWEST_TARGETS_PER_RIDGE = 8


class Spectrum(NamedTuple):
    """A design as polynomials that are orthonormal on its rows, and that a ridge only shrinks."""

    factor: Factor
    polynomials: Array
    """(p, r), in scaled units. Those of directions in which the rows do not vary are 0."""
    squares: Any
    """(r,) on the host: the squared singular values. The constant's is infinite."""
    qty: Array
    """(r, B): each target's part along each polynomial."""

    def kept(self, ridge: Any) -> tuple[Any, Any]:
        """Return the shares (r, ridges) of each polynomial that ridges keep, and that they lose."""
        ratios = np.where(self.squares[:, None] > 0, ridge / self.squares[:, None], np.inf)
        return 1 / (1 + ratios), 1 / (1 + 1 / ratios)

    @property
    def condition(self) -> float:
        """That of the directions in which the rows vary."""
        real = self.squares[np.isfinite(self.squares) & (self.squares > 0)]
        return float(np.sqrt(real.max() / real.min()))

    def is_accurate(self, ridge: Any, bk: Backend) -> Any:
        """Tell for which ridges (B,) this gives the coefficients well enough."""
        largest = self.squares[np.isfinite(self.squares)].max()
        condition = np.sqrt(largest / (largest / self.condition**2 + ridge))
        is_unique = (ridge > 0) | (np.count_nonzero(self.squares) == self.polynomials.shape[0])
        return is_unique & (8 * bk.eps * condition <= Goal.usual(bk).coef)


def spectrum_of(factor: Factor, basis: Basis, bk: Backend) -> Spectrum | None:
    """Decompose a factor that all problems share, or return None if that would lose digits."""
    xp, first = bk.xp, int(basis.intercept)
    if not (basis.n_terms and factor.scaling.shape.is_plain and factor.upper.shape[-1] == 1):
        return None
    dual = Dual(factor, bk.full((1,), 1.0), None, basis, bk)
    if dual.design.shape[-1] > 1:
        return None
    varying = safe_norm(factor.upper[first:, first:, :], xp)
    if bk.any_true((varying > 0) & (varying < bk.eps**0.5 * factor.lengths(xp)[first:, :])):
        # What a constant column has beside the intercept is only rounding.
        return None
    lengths = bk.to_numpy(safe_norm(dual.design[..., 0].T, xp))
    lengths, limit = lengths[lengths != 0], float(bk.limits.max) ** 0.25
    if not (len(lengths) and 1 / limit < lengths.max() < limit):
        return None
    if lengths.max() > _WIDEST_RANGE_OF_COLUMNS * lengths.min():
        return None
    # This matrix has no more columns than the design has terms or rows, so the host decomposes it.
    right, values, left = np.linalg.svd(bk.to_numpy(dual.design[..., 0]), full_matrices=False)
    is_real = values > 8 * bk.eps * len(lengths) ** 0.5 * values[0]
    directions = bk.constant(np.where(is_real, right / values, 0.0))
    polynomials = dual.coefficients(directions, bk.full((1,), 0.0))
    squares, qty = (
        np.where(is_real, values * values, 0.0),
        xp.matmul(bk.constant(left), dual.target),
    )
    if first:
        constant = bk.constant(np.eye(basis.size, 1)) / factor.upper[0, 0, :]
        polynomials, squares = xp.concat([constant, polynomials], axis=1), np.r_[np.inf, squares]
        qty = stack_rows([factor.qty[:1, :], qty], xp)
    return Spectrum(factor, polynomials, squares, qty)


def _by_spectrum(spectrum: Spectrum, ridge: Any, basis: Basis, bk: Backend) -> Solution:
    xp, factor, (values, places) = bk.xp, spectrum.factor, np.unique(ridge, return_inverse=True)
    kept, lost = (bk.take(bk.constant(shares), places, -1) for shares in spectrum.kept(values))
    solution = Solution(
        factor.scaling,
        xp.matmul(spectrum.polynomials, kept * spectrum.qty),
        None,
        factor.rss + sum_squares(lost * spectrum.qty, xp),
        factor.total(basis, xp),
        factor.n_obs,
        bk.full((1,), basis.size, bk.int_dtype),
        all_ok(bk),
        code(Method.SHARED, bk),
        code(Stage.DONE, bk),
    )
    return mark_unrepresentable(mark_empty(solution, bk), basis, bk)


def _without_matrices(solution: Solution) -> Solution:
    collinear = solution.collinear._replace(alias_map=None)
    return solution._replace(inv_cholesky=None, collinear=collinear)


def _ridge_by_ridge(task: Task, ridge: Any) -> Solution:
    """Solve with the usual methods. Targets that have the same ridge still share a matrix."""
    bk, classes = task.bk, by_label(ridge)
    if len(ridge) < _FEWEST_TARGETS_PER_RIDGE * len(classes):
        classes = [range(len(ridge))]

    def is_one_ridge(ids: Selection) -> bool:
        return bool(np.ptp(ridge[as_index(ids)]) == 0)

    def slab(ids: Selection) -> Solution:
        own = task.select(ids)
        own = (
            own._replace(ridge=bk.constant(ridge[as_array(ids)[:1]])) if is_one_ridge(ids) else own
        )
        return _without_matrices(solve(own))

    return map_slabs(slab, classes, lambda ids: task.basis.size ** (2 - is_one_ridge(ids)), bk)


def _factor_to_share(task: Task) -> Factor:
    if task.factor is not None:
        return task.factor
    if task.rows.n_rows <= task.basis.size:
        check_finite(task.rows)
        return rows_as_factor(task)
    whole = distinct_factor(task._replace(basis=task.basis.with_constant))
    return restrict(whole, task.basis, task.bk)


def solve_sharing(task: Task) -> Solution:
    """Do what `solve` does, but with no matrix for each of very many ridges on one design."""
    bk, basis, count = task.bk, task.basis, task.n_problems
    if (
        task.ridge is None
        or task.has_one_matrix
        or not task._replace(ridge=None).has_one_matrix
        or basis.size**2 * count <= _MOST_MATRIX_VALUES
    ):
        return solve(task)
    ridge, spectrum = bk.to_numpy(task.ridge), spectrum_of(_factor_to_share(task), basis, bk)
    if spectrum is None:
        solution = _ridge_by_ridge(task, ridge)
    else:
        solution = _by_spectrum(spectrum, ridge, basis, bk)
        if len(ids := np.flatnonzero((ridge > 0) & ~spectrum.is_accurate(ridge, bk))):
            solution = patch(
                solution, ids, _ridge_by_ridge(task.select(ids), ridge[ids]), count, bk
            )
    return _with_plain_fits(task, solution, np.flatnonzero(ridge == 0))


def _with_plain_fits(task: Task, solution: Solution, ids: Indices) -> Solution:
    """Solve the problems whose ridge is 0. They share one matrix for their standard errors."""
    bk, inv_cholesky = task.bk, task.bk.full((1, task.basis.size, 1), float("nan"))
    solution = solution._replace(method=code(Method.SHARED, bk))
    if len(ids):
        plain = solve(task.select(ids)._replace(ridge=None))
        if plain.collinear.alias_map is None and plain.inv_cholesky.shape[-1] == 1:
            inv_cholesky = plain.inv_cholesky
        elif plain.collinear.alias_map is not None:
            plain = plain._replace(coef=plain.without_aliases(plain.coef, bk.xp))
        solution = patch(solution, ids, _without_matrices(plain), task.n_problems, bk)
    pending = None if task.factor is None else solution.pending
    return solution._replace(inv_cholesky=inv_cholesky, pending=pending)
