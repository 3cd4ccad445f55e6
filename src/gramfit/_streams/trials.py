"""Every candidate's fit to one set of training rows, for a whole batch, and its residuals."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Problem
from gramfit._passes.records import pick
from gramfit._passes.rows import Tile
from gramfit._solvers.columns import in_units, standard_units
from gramfit._solvers.design import Design
from gramfit._solvers.pipeline import solve_rows
from gramfit._solvers.ridge_path import Spectrum, spectrum_of
from gramfit._solvers.solution import Solution
from gramfit._solvers.task import Task
from gramfit._solvers.wide import rows_as_factor
from gramfit._status import Status
from gramfit._streams.candidates import Grid
from gramfit._streams.partial import SufficientStats
from gramfit._sums.design import design_of, with_weights
from gramfit._sums.factor import restrict
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import apply_to_rows, sum_over_terms, sum_squares, transposed

# A row with less than this between its leverage and 1 would lose digits, and is fitted again.
_LEAST_UNEXPLAINED = 1e-5
# Leverages from a decomposition are good to about this many roundings, times its condition.
_ROUNDINGS = 256
_WORST_CONDITION = 1e5


class Trial(NamedTuple):
    """The fits of some candidates."""

    places: Indices
    """Their numbers in the flattened grid."""
    scaling: Scaling
    residuals: Callable[[Tile, range], Iterator[Array]]
    """Yields each one's weighted residuals (B, m) in the units of `scaling`."""
    width: int
    """The working memory for each row."""


def _left_out(missed: Array, rest: Array, least: Array, bk: Backend) -> Array:
    """Return what a fit without each row would miss it by, or NaN where that is in doubt."""
    return missed * bk.xp.where(rest > least, 1 / rest, float("nan"))


def _of_solution(
    solution: Solution, count: int, basis: Basis, bk: Backend, tile: Tile, ids: range, *, loo: bool
) -> Iterator[Array]:
    """Yield the residuals of each run of `count` fits. The runs have the same scaling."""
    xp, scaling = bk.xp, pick(solution.scaling, ids, bk)
    design = design_of(with_weights(tile, scaling, bk), scaling, basis, bk)
    coef = xp.reshape(solution.coef, (basis.size, -1, count))[..., ids.start : ids.stop]
    if design.columns.shape[1] == 1:
        fitted = sum_over_terms(xp.reshape(coef, (basis.size, -1)), design.columns, xp)
        missed = design.y - xp.reshape(fitted, (*coef.shape[1:], -1))
    else:
        missed = design.y - apply_to_rows(transposed(coef, xp), design.columns, xp)
    if loo:
        leverage = sum_squares(
            apply_to_rows(pick(solution.inv_cholesky, ids, bk), design.columns, xp), xp
        )
        missed = _left_out(missed, 1 - leverage, _LEAST_UNEXPLAINED, bk)
    yield from xp.unstack(missed)


def _of_spectrum(
    spectrum: Spectrum, ridges: Any, basis: Basis, bk: Backend, tile: Tile, ids: range, *, loo: bool
) -> Iterator[Array]:
    """Yield the residuals for each ridge. Each takes one matrix product."""
    xp, (scaling, qty) = bk.xp, pick((spectrum.factor.scaling, spectrum.qty), ids, bk)
    design = design_of(with_weights(tile, scaling, bk), scaling, basis, bk)
    values, y = spectrum.polynomials.T @ design.columns[:, 0, :], design.y
    kept, lost = map(bk.constant, spectrum.kept(ridges))
    if not loo:
        for shares in xp.unstack(kept, axis=1):
            yield y - sum_over_terms(qty, (values * shares[:, None])[:, None, :], xp)
        return
    # A row that the plain fit passes through has only the part that the ridge loses. Taking that
    # directly keeps its digits, however small the ridge is.
    squares = values * values
    is_exact = 1 - xp.sum(squares, axis=0) < _ROUNDINGS * bk.eps * spectrum.condition
    rest = xp.where(is_exact, lost.T @ squares, 1 - kept.T @ squares)
    y, least = xp.where(is_exact, 0.0, y), _LEAST_UNEXPLAINED * bk.floats(~is_exact)
    for k in range(len(ridges)):
        keeps, loses = kept[:, k, None], lost[:, k, None]
        if qty.shape[1] < qty.shape[0] // 4:
            # With few targets, two products cost less than scaling every row.
            fitted = xp.where(is_exact, -(qty * loses).T @ values, (qty * keeps).T @ values)
        else:
            fitted = qty.T @ (values * xp.where(is_exact, -loses, keeps))
        yield _left_out(y - fitted, rest[k, :], least, bk)


class Training:
    """One set of training rows. Make and use it inside the backend's scope."""

    def __init__(self, problem: Problem, grid: Grid, *, has_empty_levels: bool, loo: bool) -> None:
        self._problem = problem._replace(batch=(problem.rows.n_problems,))
        self._grid, self._has_empty_levels, self._loo = grid, has_empty_levels, loo
        self._bk = problem.rows.bk
        self.statuses: list[tuple[Array, int]] = []

    @functools.cached_property
    def _whole(self) -> SufficientStats:
        return SufficientStats.of(self._problem, self._grid.highest)

    def of_degree(self, degree: int) -> SufficientStats:
        """Return the factor of the rows for one degree."""
        lower = self._whole._replace(options=self._whole.options._replace(degree=degree))
        return lower._replace(factor=restrict(lower.factor, lower.basis, self._bk))

    def _task(self, basis: Basis) -> Task:
        rounding = self._problem.rounding(self._bk)
        return Task.on_rows(self._problem.rows, basis, None, rounding)

    def _spectrum(self, design: Design) -> Spectrum | None:
        bk, basis, task = self._bk, design.basis, self._task(design.basis)
        if self._has_empty_levels or not (design.is_direct and task.rows.shares_design):
            return None
        if task.rows.n_rows <= basis.size:
            factor = rows_as_factor(task, with_resolution=design.standardized)
        else:
            factor = restrict(self._whole.factor, basis, bk)
        units = (
            in_units(factor, *standard_units(task, factor), bk) if design.standardized else factor
        )
        spectrum = spectrum_of(units, basis, bk)
        if spectrum is None or (self._loo and spectrum.condition > _WORST_CONDITION):
            return None
        return spectrum._replace(factor=factor)

    def _solved(self, options: ModelOptions, ridge: float, lassos: Any) -> Solution:
        """Fit each problem with each of some lassos, or with none."""
        count = self._problem.rows.n_problems
        options = options._replace(ridge=np.array([ridge]) if ridge else None, lasso=lassos)
        design, batch = self._grid.design(options), (1 if lassos is None else len(lassos), count)
        lasso = None if lassos is None else np.repeat(lassos, count)
        solution = self._whole.solve(design, batch, options.ridge, lasso)
        may_improve = design.is_plain and lassos is None
        if may_improve and self._bk.any_true(solution.status == int(Status.INACCURATE)):
            solution = solve_rows(
                self._task(design.basis).with_penalties(options.ridge, None), design
            )
        self.statuses.append((solution.status, batch[0] * count))
        return solution._replace(pending=None)

    def _trial(self, places: Any, options: ModelOptions, solution: Solution) -> Trial:
        bk, count, basis = self._bk, self._problem.rows.n_problems, self._grid.design(options).basis
        coef = bk.xp.broadcast_to(solution.coef, (basis.size, len(places) * count))
        residuals = partial(
            _of_solution, solution._replace(coef=coef), count, basis, bk, loo=self._loo
        )
        scaling = pick(solution.scaling, range(count), bk)
        return Trial(places, scaling, residuals, 2 * basis.size + 4 * len(places))

    def trials(self) -> Iterator[Trial]:
        """Fit all the candidates, a few at a time."""
        grid, bk = self._grid, self._bk
        numbers, has_lasso = np.arange(np.prod(grid.shape)).reshape(grid.shape), grid.lassos > 0
        for options, places in zip(grid.each, numbers, strict=True):
            design, is_left = grid.design(options), np.ones(len(grid.ridges), bool)
            for plain in places[:, ~has_lasso].T:
                if grid.ridges.any() and (spectrum := self._spectrum(design)):
                    is_left = ~spectrum.is_accurate(grid.ridges, bk)
                    given = spectrum, grid.ridges[~is_left], design.basis, bk
                    residuals = partial(_of_spectrum, *given, loo=self._loo)
                    if n_fits := int((~is_left).sum()) * self._problem.rows.n_problems:
                        self.statuses.append((bk.full((1,), 0, bk.int_dtype), n_fits))
                        scaling = spectrum.factor.scaling
                        yield Trial(plain[~is_left], scaling, residuals, 4 * design.basis.size)
                for place, ridge in zip(plain[is_left], grid.ridges[is_left], strict=True):
                    yield self._trial(place[None], options, self._solved(options, ridge, None))
            for own, ridge in zip(places[:, has_lasso], grid.ridges, strict=True):
                if len(own):
                    solution = self._solved(options, ridge, grid.lassos[has_lasso])
                    yield self._trial(own, options, solution)
