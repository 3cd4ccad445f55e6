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
from gramfit._inputs.splits import Folds, given_folds, k_folds
from gramfit._inputs.terms import parsed
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import tile_grid, write_tiles
from gramfit._solvers.driver import solve
from gramfit._solvers.restricted import Restriction
from gramfit._solvers.solution import Solution
from gramfit._solvers.task import Task
from gramfit._status import Status
from gramfit._streams.fold_fits import FoldFitter
from gramfit._streams.partial import Partial
from gramfit._sums.design import design_of, root_weights
from gramfit._sums.factor import restrict
from gramfit._types import Array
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
    ) -> "Grid":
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

    def models(self) -> Iterator[tuple[Basis, Restriction]]:
        """Yield each degree's basis and restriction. Chosen terms are all part of one basis."""
        for options in self.each:
            basis = (self.highest if options.terms else options).basis(self.schema)
            yield basis, options.restriction(self.schema, basis)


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


def _fitter(problem: Problem, grid: Grid, split: Folds) -> FoldFitter:
    basis, n_pieces = grid.highest.basis(problem.schema).with_constant, len(split.pieces.lengths)
    check_memory(basis, 8 * basis.size**2 * _MATRICES_PER_PIECE * n_pieces)
    rows = problem.rows._replace(n_problems=n_pieces).in_subsets(split.pieces)
    pieces = Partial.of(problem._replace(rows=rows, batch=(n_pieces,)), grid.highest)
    with pieces.bk.scope(basis.size):
        return FoldFitter(pieces, split, problem.rows._replace(progress=None))


def score_folds(problem: Problem, grid: Grid, split: Folds) -> Scores:
    """Fit and test on each fold, from one pass over the rows."""
    fitter, bk = _fitter(problem, grid, split), problem.rows.bk
    with bk.scope(grid.highest.basis(problem.schema).size):
        results = [
            fitter.errors(basis, restriction, grid.ridges) for basis, restriction in grid.models()
        ]
        errors = bk.xp.stack([errors for errors, _ in results])
    statuses = [(status, len(split.test) * len(grid.ridges)) for _, status in results]
    return Scores(bk, errors, fitter.y_scale, fitter.variance, statuses, fitter.whole)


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
    """Leave out each row in turn. Its leverage says what a fit without it would predict there."""
    bk, xp, in_use = problem.rows.bk, problem.rows.bk.xp, row_numbers_in_use(problem.rows)
    if len(in_use) < 2 or any(restriction.standardized for _, restriction in grid.models()):
        # Each fold has its own statistics, and so its own penalty.
        return score_folds(problem, grid, k_folds(len(in_use), in_use, shuffle=False, seed=None))
    whole, ridges = Partial.of(problem, grid.highest), grid.highest.ridge
    count, errors, statuses = 1 if ridges is None else len(ridges), [], []
    with bk.scope(whole.basis.size):
        y_scale, factor = whole.factor.scaling.units(bk).y, whole.factor
        for basis, restriction in grid.models():
            solution = whole.solve(basis, restriction, ridges, (count,))
            if restriction.is_plain and (bk.to_numpy(solution.status) == Status.INACCURATE).any():
                strength = None if ridges is None else bk.constant(ridges)
                solution = solve(
                    Task.on_rows(
                        problem.rows._replace(n_problems=count),
                        basis,
                        strength,
                        problem.rounding(bk),
                    )
                )
            shares_units = restriction.is_plain and solution.scaling.center.shape[-1] == 1
            parts = (
                [solution]
                if shares_units
                else [pick(solution, range(k, k + 1), bk) for k in range(count)]
            )
            each = xp.concat([_by_leverage(problem.rows, part, y_scale, basis) for part in parts])
            errors.append(
                xp.broadcast_to(
                    bk.take(each, as_slice(in_use), -1), (len(grid.ridges), len(in_use))
                )
            )
            statuses.append((solution.status, len(grid.ridges)))
        found = xp.stack(errors)
        variance = factor.total(whole.basis, xp) / factor.upper[0, 0, :] ** 2
        doubtful = np.flatnonzero(bk.to_numpy(xp.any(xp.isnan(found), axis=(0, 1))))
    if len(doubtful):
        splits = ((np.delete(in_use, k), in_use[k : k + 1]) for k in doubtful)
        again = score_folds(problem, grid, given_folds(splits, problem.rows.n_rows))
        with bk.scope():
            found = bk.put_along(found, doubtful, again.errors * (again.y_scale / y_scale) ** 2, -1)
        statuses += again.statuses

    def of_degree(degree: int) -> Partial:
        lower = whole._replace(options=whole.options._replace(degree=degree))
        return lower._replace(factor=restrict(factor, lower.basis, bk))

    return Scores(bk, found, y_scale, variance, statuses, of_degree)
