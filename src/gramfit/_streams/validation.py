"""The test errors of every candidate on every fold."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis, as_slice
from gramfit._devices import Backend
from gramfit._inputs.limits import check_memory
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Problem, row_numbers_in_use
from gramfit._inputs.schema import Schema
from gramfit._inputs.splits import Folds, given_folds, k_folds, without_unseen_levels
from gramfit._inputs.terms import parsed
from gramfit._passes.operand import FrameOperand
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import tile_grid, write_tiles
from gramfit._solvers.design import Design
from gramfit._solvers.driver import solve
from gramfit._solvers.solution import Solution
from gramfit._solvers.task import Task
from gramfit._status import Status
from gramfit._streams.fold_fits import FoldFitter
from gramfit._streams.partial import Partial
from gramfit._sums.design import design_of, root_weights
from gramfit._sums.factor import restrict
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import apply_to_rows, batch_first

_MATRICES_PER_PIECE = 8
# A row with less than this between its leverage and 1 would lose digits, and is fitted again.
_LEAST_UNEXPLAINED = 1e-5


class Grid(NamedTuple):
    """The candidates."""

    each: list[ModelOptions]
    highest: ModelOptions
    """Has the terms of them all."""
    ridges: Any
    schema: Schema

    @classmethod
    def of(
        cls, options: ModelOptions, degrees: Iterable[int] | None, ridges: Any, schema: Schema
    ) -> Grid:
        """List the models for some degrees. With chosen terms, None stands for all of them."""
        options = options._replace(ridge=ridges if ridges.any() else None)
        if options.terms is None:
            each = [options._replace(degree=degree) for degree in degrees or ()]
            return cls(each, max(each, key=lambda own: own.degree), ridges, schema)
        sizes = [*map(len, parsed(options.terms, schema.given or schema.names))]
        each = [
            options._replace(
                degree=d,
                terms=tuple(t for t, n in zip(options.terms, sizes, strict=True) if n <= d),
            )
            for d in degrees or [max(sizes, default=0)]
        ]
        return cls(each, options, ridges, schema)

    def designs(self) -> Iterator[Design]:
        """Yield each degree's design. Chosen terms are all part of one basis."""
        for options in self.each:
            yield options.design(
                self.schema, self.highest.basis(self.schema) if options.terms else None
            )


class Scores(NamedTuple):
    """What validation found."""

    bk: Backend
    errors: Array
    """(degrees, ridges, folds), in units of `y_scale` squared."""
    y_scale: Array
    variance: Array
    """That of y, in the same units."""
    statuses: list[tuple[Array, int]]
    """Each with its number of fits."""
    whole: Callable[[int], Partial]
    """Gives the factor of all the rows, for a degree."""
    fold_weights: Array
    """(folds,): what each counts for in the mean. It is 0 for one with no row to score."""
    n_unscored: int = 0
    """The test rows whose level has no training row."""


def _fitter(problem: Problem, grid: Grid, split: Folds) -> FoldFitter:
    basis, n_pieces = grid.highest.basis(problem.schema).with_constant, len(split.pieces.lengths)
    check_memory(basis, 8 * basis.size**2 * _MATRICES_PER_PIECE * n_pieces)
    rows = problem.rows._replace(n_problems=n_pieces).in_subsets(split.pieces)
    pieces = Partial.of(problem._replace(rows=rows, batch=(n_pieces,)), grid.highest)
    with pieces.bk.scope(basis.size):
        return FoldFitter(pieces, split, problem.rows._replace(progress=None))


def _level_codes(problem: Problem) -> list[Indices]:
    operand = problem.rows.x.operand
    return operand.level_codes() if isinstance(operand, FrameOperand) else []


def _spread_over_folds(scores: Scores, scored: Indices, n_folds: int) -> Scores:
    """Give NaN to the folds that were not `scored`."""
    bk = scores.bk
    if len(scored) == n_folds:
        return scores
    with bk.scope():
        errors = bk.full((*scores.errors.shape[:2], n_folds), float("nan"))
        return scores._replace(
            errors=bk.put_along(errors, scored, scores.errors, -1),
            fold_weights=bk.put_along(bk.full((n_folds,), 0.0), scored, scores.fold_weights, 0),
        )


def score_folds(problem: Problem, grid: Grid, split: Folds) -> Scores:
    """Fit and test on each fold, from one pass over the rows."""
    scored, n_unscored = np.arange(n_folds := len(split.test)), 0
    if codes := _level_codes(problem):
        in_use = row_numbers_in_use(problem.rows)
        split, scored, n_unscored = without_unseen_levels(split, codes, in_use)
    fitter, bk = _fitter(problem, grid, split), problem.rows.bk
    with bk.scope(grid.highest.basis(problem.schema).size):
        results = [fitter.errors(design, grid.ridges) for design in grid.designs()]
        errors, weights = bk.xp.stack([errors for errors, _ in results]), bk.full(scored.shape, 1.0)
    statuses = [(status, len(split.test) * len(grid.ridges)) for _, status in results]
    given = fitter.y_scale, fitter.variance, statuses, fitter.whole, weights, n_unscored
    return _spread_over_folds(Scores(bk, errors, *given), scored, n_folds)


def _by_leverage(rows: Rows, solution: Solution, y_scale: Array, basis: Basis) -> Array:
    """Return (residual / (1 - leverage))^2 for each fit and row, or NaN where that is in doubt."""
    bk, xp, count = rows.bk, rows.bk.xp, solution.coef.shape[-1]
    scaling = pick(solution.scaling, range(1), bk)
    whiteners = xp.broadcast_to(solution.whitener, (*solution.whitener.shape[:2], count))
    stacked = xp.reshape(batch_first(whiteners, xp), (-1, basis.size, 1))

    def errors(tile: Tile, *_: range) -> Array:
        design, root = design_of(tile, scaling, basis, bk), root_weights(tile, scaling, bk)
        whitened = xp.reshape(
            apply_to_rows(stacked, design.columns, xp), (count, -1, tile.x.shape[-1])
        )
        rest = 1 - xp.vecdot(whitened, whitened, axis=-2)
        missed = (design.y - design.times(solution.coef, xp)) * (scaling.units(bk).y / y_scale)
        missed = missed / (rest if root is None else rest * root)
        return xp.where(rest > _LEAST_UNEXPLAINED, missed * missed, float("nan"))[:, None, :]

    return write_tiles(
        rows, tile_grid(rows, 4 * (count + 1) * basis.size), errors, count, bk.dtype
    )[:, 0, :]


def leave_one_out(problem: Problem, grid: Grid) -> Scores:
    """Leave out each row in turn. The mean of their errors is weighted as the fit is."""
    rows, bk, in_use = problem.rows, problem.rows.bk, row_numbers_in_use(problem.rows)
    if len(in_use) < 2 or any(design.standardized for design in grid.designs()):
        # Each fold has its own statistics, and so its own penalty.
        scores = score_folds(problem, grid, k_folds(len(in_use), in_use, shuffle=False, seed=None))
    else:
        has_others = np.ones(len(in_use), bool)
        for codes in _level_codes(problem):
            has_others &= np.bincount(codes[in_use])[codes[in_use]] > 1
        scores = _each_by_leverage(problem, grid, in_use, scored := np.flatnonzero(has_others))
        scores = _spread_over_folds(scores, scored, len(in_use))
    if rows.w is None:
        return scores
    with bk.scope():
        weights = bk.take(bk.floats(rows.w.read(range(1), slice(None), bk))[0, :], in_use)
        return scores._replace(fold_weights=scores.fold_weights * weights / bk.xp.max(weights))


def _each_by_leverage(problem: Problem, grid: Grid, in_use: Indices, scored: Indices) -> Scores:
    """Score some of the rows in use. A row's leverage says what a fit without it would predict."""
    bk, xp, tested = problem.rows.bk, problem.rows.bk.xp, in_use[scored]
    whole, ridges = Partial.of(problem, grid.highest), grid.highest.ridge
    count, errors, statuses = 1 if ridges is None else len(ridges), [], []
    with bk.scope(whole.basis.size):
        y_scale, factor = whole.factor.scaling.units(bk).y, whole.factor
        for design in grid.designs():
            basis, solution = design.basis, whole.solve(design, ridges, (count,))
            if design.is_plain and (bk.to_numpy(solution.status) == Status.INACCURATE).any():
                strength = None if ridges is None else bk.constant(ridges)
                solution = solve(
                    Task.on_rows(
                        problem.rows._replace(n_problems=count),
                        basis,
                        strength,
                        problem.rounding(bk),
                    )
                )
            shares_units = design.is_plain and solution.scaling.center.shape[-1] == 1
            parts = (
                [solution]
                if shares_units
                else [pick(solution, range(k, k + 1), bk) for k in range(count)]
            )
            each = xp.concat([_by_leverage(problem.rows, part, y_scale, basis) for part in parts])
            errors.append(
                xp.broadcast_to(
                    bk.take(each, as_slice(tested), -1), (len(grid.ridges), len(tested))
                )
            )
            statuses.append((solution.status, len(grid.ridges)))
        found, weights = xp.stack(errors), bk.full(scored.shape, 1.0)
        variance = factor.total(whole.basis, xp) / factor.upper[0, 0, :] ** 2
        doubtful = np.flatnonzero(bk.to_numpy(xp.any(xp.isnan(found), axis=(0, 1))))
    if len(doubtful):
        splits = ((np.delete(in_use, k), in_use[k : k + 1]) for k in scored[doubtful])
        again = score_folds(problem, grid, given_folds(splits, problem.rows.n_rows))
        with bk.scope():
            found = bk.put_along(found, doubtful, again.errors * (again.y_scale / y_scale) ** 2, -1)
        statuses += again.statuses

    def of_degree(degree: int) -> Partial:
        lower = whole._replace(options=whole.options._replace(degree=degree))
        return lower._replace(factor=restrict(factor, lower.basis, bk))

    return Scores(
        bk, found, y_scale, variance, statuses, of_degree, weights, len(in_use) - len(scored)
    )
