"""Fitting and testing every fold from the summaries of pieces of the rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis, basis_for
from gramfit._inputs.splits import Folds
from gramfit._passes.records import join, pick
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.normal import solve_normal
from gramfit._solvers.solution import Goal, Solution
from gramfit._streams.partial import Partial
from gramfit._sums.factor import Factor, restrict
from gramfit._sums.merging import merge, rescaled
from gramfit._sums.moments import Moments
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices, Selection
from gramfit.kernels._algebra import apply_transposed, outer_over_rows, sum_squares


def _unions(pieces: Partial, basis: Basis, sets: Sequence[Indices]) -> Factor:
    """Merge each set of pieces, for the terms of `basis`, and put the results side by side."""
    bk = pieces.bk
    summary = restrict(pieces.summary, basis, bk)
    # Sets that share a subtree of pieces share its merges.
    subtrees: dict[range, Factor] = {}

    def union(members: Indices, span: range) -> Factor:
        if len(span) == 1:
            return pick(summary, span, bk)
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

    def __init__(self, pieces: Partial, folds: Folds, scaling: Scaling) -> None:
        """`scaling` is a guess that should suit all the rows."""
        self._pieces, self._folds, self._scaling = pieces, folds, scaling
        self._bk, self._basis = pieces.bk, pieces.basis
        self._test = _unions(pieces, self._basis, folds.test)
        mean = _unions(pieces, basis_for(0, 0), [folds.everything])
        self.y_scale = mean.scaling.with_scales(self._bk).y_scale
        """A unit in which the squares of y neither overflow nor vanish."""
        self.variance = mean.rss / mean.upper[0, 0, :] ** 2
        """That of y, in this unit."""

    def whole(self, degree: int) -> Partial:
        """Return the summary of all the rows, for one degree."""
        lower = self._pieces._replace(
            options=self._pieces.options._replace(degree=degree), batch=()
        )
        return lower._replace(summary=_unions(self._pieces, lower.basis, [self._folds.everything]))

    @functools.cached_property
    def _train(self) -> Partial:
        sets = self._folds.train
        summary = _unions(self._pieces, self._basis, sets)
        return self._pieces._replace(summary=summary, batch=(len(sets),))

    @functools.cached_property
    def _train_moments(self) -> Moments:
        """Each training set's moments are a sum of those of its pieces, in one scaling."""
        bk, xp = self._bk, self._bk.xp
        (n_pieces,), sets = self._pieces.batch, self._folds.train
        pieces = rescaled(self._pieces.summary, self._scaling, basis=self._basis, bk=bk)
        columns = xp.permute_dims(pieces.upper, (1, 2, 0))
        members = np.zeros((len(sets), n_pieces))
        for row, numbers in zip(members, sets, strict=True):
            row[numbers] = 1
        members = bk.constant(members)

        def summed(values: Array) -> Array:
            each = xp.moveaxis(xp.broadcast_to(values, (*values.shape[:-1], n_pieces)), -1, 0)
            sums = members @ xp.reshape(bk.floats(each), (n_pieces, -1))
            return xp.moveaxis(xp.reshape(sums, (len(sets), *values.shape[:-1])), 0, -1)

        return Moments(
            summed(outer_over_rows(columns, columns, xp)),
            summed(apply_transposed(pieces.upper, pieces.projected, xp)),
            summed(pieces.rss + sum_squares(pieces.projected, xp)),
            xp.astype(summed(pieces.n_obs), bk.int_dtype),
        )

    def _solve_quickly(self, basis: Basis, ridge: Any, folds: Indices) -> Solution | None:
        """Solve by the normal equations, or return None if any fit needs more than they give."""
        bk = self._bk
        gram, cross, yy, n_obs = self._train_moments
        kept = slice(int(not basis.intercept), 1 + basis.n_terms)
        moments = Moments(gram[kept, kept, :], cross[kept, :], yy, n_obs)
        scaling = self._scaling._replace(center=self._scaling.center[: basis.n_features, :])
        rounding = self._pieces.schema.rounding(self._pieces.precision, bk)
        strength = None if ridge is None else bk.constant(ridge)
        # The training RSS is of no interest, so it need not be accurate.
        goal = Goal(max(1e-10, 64 * bk.eps), None, 0.0, thorough=False)

        def slab(ids: Selection) -> Solution:
            part, alpha = pick(moments, folds[ids], bk), pick(strength, ids, bk)
            return solve_normal(
                part, scaling, alpha, rounding, basis=basis, goal=goal, bk=bk
            )._replace(whitener=None)

        solution = map_slabs(slab, [range(len(folds))], basis.size**2, bk)
        return None if bk.to_numpy(solution.pending).any() else solution._replace(scaling=scaling)

    def errors(self, basis: Basis, ridges: Any) -> tuple[Array, Array]:
        """Fit `basis` for each ridge and fold.

        Returns the test errors (ridges, folds), in units of `y_scale` squared, and the statuses.
        """
        bk, n_folds = self._bk, len(self._folds.train)
        batch = (len(ridges) if ridges.any() else 1, n_folds)
        ridge = np.repeat(ridges, n_folds) if ridges.any() else None
        folds = np.arange(math.prod(batch)) % n_folds
        solution = self._solve_quickly(basis, ridge, folds) or self._train.solve(
            basis, ridge, batch
        )

        full = basis.with_constant
        scaling = pick(solution.scaling, range(n_folds), bk)
        test = rescaled(restrict(self._test, full, bk), scaling, basis=full, bk=bk)
        unit = (scaling.with_scales(bk).y_scale / self.y_scale / test.upper[0, 0, :]) ** 2
        coef = with_constant(solution.coef, basis, bk)
        runs = [range(start, start + n_folds) for start in range(0, len(folds), n_folds)]
        mse = bk.xp.stack([test.error_of(pick(coef, run, bk), bk.xp) * unit for run in runs])
        return bk.xp.broadcast_to(mse, (len(ridges), n_folds)), solution.status
