"""Fitting and testing every fold from the factors of pieces of the rows."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis, basis_for
from gramfit._devices import Backend
from gramfit._inputs.splits import Folds
from gramfit._passes.records import copied, join, map_fields, pairs_merged, patch, pick
from gramfit._passes.rows import Rows, Subsets
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.design import Design
from gramfit._solvers.driver import Step, escalate
from gramfit._solvers.normal import solve_normal
from gramfit._solvers.pipeline import solve_rows
from gramfit._solvers.solution import Solution, Stage, code, recode
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import Goal
from gramfit._status import Status
from gramfit._streams.partial import SufficientStats
from gramfit._sums.centering import Preconditioner, at_means, centring_sample
from gramfit._sums.factor import Factor, restrict
from gramfit._sums.merging import merge, rescaled
from gramfit._sums.moments import Moments
from gramfit._sums.residuals import residual_squares
from gramfit._sums.rounding import SummationError
from gramfit._types import Array, Indices, Selection
from gramfit.kernels._algebra import apply_transposed, outer_over_rows, sum_squares


def _all_but_each[Record](
    record: Record, count: int, merged: Callable[[Record, Record], Record], bk: Backend
) -> Record:
    """Merge, for each of 2 problems or more, all the others. Nothing is ever subtracted."""
    numbers = np.arange(count - count % 2)
    partners = pick(record, numbers ^ 1, bk)
    if count == 2:
        return partners
    outside = _all_but_each(pairs_merged(record, count, merged, bk), (count + 1) // 2, merged, bk)
    paired = merged(pick(outside, numbers // 2, bk), partners)
    last = range(count // 2, count // 2 + 1)
    return join([paired, pick(outside, last, bk)], [count - 1, 1], bk) if count % 2 else paired


def _unions(pieces: SufficientStats, basis: Basis, sets: Sequence[Indices]) -> Factor:
    """Merge each set of pieces, for the terms of `basis`, and put the results side by side."""
    bk = pieces.bk
    factor = restrict(pieces.factor, basis, bk)
    if len(sets) == 1 and len(sets[0]) == (count := pieces.batch[0]):
        while count > 1:
            factor = pairs_merged(factor, count, partial(merge, basis=basis, bk=bk), bk)
            count = (count + 1) // 2
        return factor
    if all(len(members) == 1 for members in sets):
        return pick(factor, np.concatenate(sets), bk)
    # Sets that share a subtree of pieces share its merges.
    subtrees: dict[range, Factor] = {}

    def union(members: Indices, span: range) -> Factor:
        if len(span) == 1:
            return pick(factor, span, bk)
        whole = len(members) == len(span)
        if whole and span in subtrees:
            return subtrees[span]
        middle = len(span) // 2
        halves = np.split(members, [np.searchsorted(members, span[middle])])
        spans = (span[:middle], span[middle:])
        parts = [union(half, s) for half, s in zip(halves, spans, strict=True) if len(half)]
        merged = parts[0] if len(parts) == 1 else merge(*parts, basis=basis, bk=bk)
        if whole:
            subtrees[span] = merged
        return merged

    return join([union(members, range(pieces.batch[0])) for members in sets], [1] * len(sets), bk)


class FoldFitter:
    """Make and use one inside the backend's scope."""

    def __init__(self, pieces: SufficientStats, folds: Folds, rows: Rows) -> None:
        self._pieces, self._folds, self._rows = pieces, folds, rows
        self._scaling = at_means(centring_sample(rows, pieces.basis), pieces.basis)
        self._bk, self._basis = pieces.bk, pieces.basis
        self._test = _unions(pieces, self._basis, folds.test)
        mean = _unions(pieces, basis_for(0, 0), [folds.everything])
        self.y_scale = mean.scaling.units(self._bk).y
        """A unit in which the squares of y neither overflow nor vanish."""
        self.variance = mean.rss / mean.upper[0, 0, :] ** 2
        """That of y, in this unit."""

    def whole(self, degree: int) -> SufficientStats:
        """Return the factor of all the rows, for one degree."""
        lower = self._pieces._replace(
            options=self._pieces.options._replace(degree=degree), batch=()
        )
        return lower._replace(factor=_unions(self._pieces, lower.basis, [self._folds.everything]))

    @functools.cached_property
    def _train(self) -> SufficientStats:
        bk, sets, count = self._bk, self._folds.train, len(self._folds.test)
        if sets is None:
            factor = _all_but_each(
                self._pieces.factor, count, partial(merge, basis=self._basis, bk=bk), bk
            )
        else:
            factor = _unions(self._pieces, self._basis, sets)
        return self._pieces._replace(factor=factor, batch=(count,))

    @functools.cached_property
    def _train_moments(self) -> Moments:
        """Each training set's moments are a sum of those of its pieces, in one scaling."""
        bk, xp = self._bk, self._bk.xp
        (n_pieces,), sets = self._pieces.batch, self._folds.train
        pieces = rescaled(self._pieces.factor, self._scaling, basis=self._basis, bk=bk)
        columns = xp.permute_dims(pieces.upper, (1, 2, 0))
        own = Moments(
            outer_over_rows(columns, columns, xp),
            apply_transposed(pieces.upper, pieces.qty, xp),
            pieces.rss + sum_squares(pieces.qty, xp),
            pieces.n_obs,
        )
        if sets is None:
            return _all_but_each(own, n_pieces, partial(map_fields, operator.add), bk)
        members = np.zeros((len(sets), n_pieces))
        for row, numbers in zip(members, sets, strict=True):
            row[numbers] = 1
        members = bk.constant(members)

        def summed(values: Array) -> Array:
            each = xp.moveaxis(xp.broadcast_to(values, (*values.shape[:-1], n_pieces)), -1, 0)
            sums = members @ xp.reshape(bk.floats(each), (n_pieces, -1))
            return xp.moveaxis(xp.reshape(sums, (len(sets), *values.shape[:-1])), 0, -1)

        total = map_fields(summed, own)
        return total._replace(n_obs=xp.astype(total.n_obs, bk.int_dtype))

    def _solve_moments(self, folds: Indices, task: Task, _: None) -> Solution:
        """Solve by the normal equations. If any fit needs more, all take the factors."""
        bk, basis, moments = self._bk, task.basis, self._train_moments
        kept = slice(int(not basis.intercept), 1 + basis.n_terms)
        moments = moments._replace(gram=moments.gram[kept, kept, :], xty=moments.xty[kept, :])
        scaling = self._scaling._replace(center=self._scaling.center[: basis.n_features, :])

        def slab(ids: Selection) -> Solution:
            part, ridge = pick(moments, folds[ids], bk), pick(task.ridge, ids, bk)
            return solve_normal(
                part,
                Preconditioner(scaling),
                ridge,
                task.rounding,
                SummationError(),
                guessed=True,
                basis=basis,
                goal=task.goal,
                bk=bk,
            )._replace(inv_cholesky=None)

        solution = map_slabs(slab, [range(len(folds))], basis.size**2, bk)
        pending = recode(code(Stage.DONE, bk), bk.xp.any(solution.pending != 0), Stage.QR, bk)
        return solution._replace(scaling=scaling, pending=pending)

    def errors(self, design: Design, ridges: Any) -> tuple[Array, Array]:
        """Fit a design for each ridge and fold.

        Returns the test errors (ridges, folds), in units of `y_scale` squared, and the statuses.
        """
        bk, basis, n_folds = self._bk, design.basis, len(self._folds.test)
        batch = (len(ridges) if ridges.any() else 1, n_folds)
        ridge = np.repeat(ridges, n_folds) if ridges.any() else None
        folds = np.arange(math.prod(batch)) % n_folds
        rounding = self._pieces.schema.rounding(self._pieces.precision, bk)[: basis.n_features, :]
        # The training RSS is of no interest, and there are no rows to refine against.
        goal = Goal.usual(bk)._replace(rss=None)
        strength = None if ridge is None else bk.constant(ridge)
        steps: dict[Stage, Step] = {
            Stage.GUESSED: partial(self._solve_moments, folds),
            Stage.QR: lambda *_: self._train.solve(design, batch, ridge),
        }
        task = Task(bk, len(folds), basis, strength, rounding, goal)
        solution = escalate(task, steps) if design.is_plain else steps[Stage.QR](task, None)
        status = bk.xp.broadcast_to(solution.status, (len(folds),))
        if solution.scaling.shape.is_plain:
            mse = self._errors_by_factors(solution, basis, len(folds))
            failed = np.flatnonzero((bk.to_numpy(status) == Status.INACCURATE) & design.is_plain)
        else:
            mse, failed = bk.empty((len(folds),)), np.arange(len(folds))
        if len(failed):
            again = self._errors_by_rows(task.select(failed), design, folds[failed])
            mse, status = patch((mse, copied(status, bk)), failed, again, len(folds), bk)
        return bk.xp.broadcast_to(bk.xp.reshape(mse, batch), (len(ridges), n_folds)), status

    def _rows_of(self, pieces_of: Callable[[int], Indices], folds: Indices) -> Rows:
        """Return one problem for each entry of `folds`, with the rows of that fold's set."""
        wanted, places = np.unique(folds, return_inverse=True)
        rows = [self._folds.rows_of(pieces_of(fold)) for fold in wanted.tolist()]
        counts = np.array([*map(len, rows)])
        subsets = Subsets(
            np.concatenate(rows), (np.cumsum(counts) - counts)[places], counts[places]
        )
        return self._rows._replace(n_problems=len(folds)).in_subsets(subsets)

    def _errors_by_rows(self, task: Task, design: Design, folds: Indices) -> tuple[Array, Array]:
        """Fit and test on the rows, where a basis can be fitted to each training set."""
        bk, test = self._bk, self._rows_of(self._folds.test.__getitem__, folds)
        train = self._rows_of(self._folds.training, folds)
        solution = solve_rows(Task.on_rows(train, task.basis, task.ridge, task.rounding), design)
        tested = pick(self._test, folds, bk)
        scaling = solution.scaling._replace(w_scale=tested.scaling.w_scale)
        rss = residual_squares(test, scaling, solution.coef, task.basis)
        return rss * (
            scaling.units(bk).y / self.y_scale / tested.upper[0, 0, :]
        ) ** 2, solution.status

    def _errors_by_factors(self, solution: Solution, basis: Basis, count: int) -> Array:
        bk, n_folds = self._bk, len(self._folds.test)
        full = basis.with_constant
        scaling = pick(solution.scaling, range(n_folds), bk)
        test = rescaled(restrict(self._test, full, bk), scaling, basis=full, bk=bk)
        unit = (scaling.units(bk).y / self.y_scale / test.upper[0, 0, :]) ** 2
        coef = with_constant(solution.coef, basis, bk)
        runs = [range(start, start + n_folds) for start in range(0, count, n_folds)]
        return bk.xp.concat([test.error_of(pick(coef, run, bk), bk.xp) * unit for run in runs])
