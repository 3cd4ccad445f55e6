"""The test errors of every candidate on every fold."""

import math
from collections.abc import Callable

import numpy as np

from gramfit._basis.terms import as_slice
from gramfit._inputs.limits import check_memory
from gramfit._inputs.problem import Problem, row_numbers_in_use
from gramfit._inputs.splits import Folds, given_folds, k_folds, without_unseen_levels
from gramfit._passes.operand import FrameOperand
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.tiling import reduce_tiles, tile_grid, tree_reduce, write_tiles
from gramfit._solvers.design import empty_levels, level_counter
from gramfit._solvers.wide import is_wide
from gramfit._streams.candidates import Grid, Scores
from gramfit._streams.fold_fits import FoldFitter
from gramfit._streams.partial import SufficientStats
from gramfit._streams.trials import Training, Trial
from gramfit._sums.centering import feature_sums
from gramfit._sums.columns import column_spread
from gramfit._sums.finite import check_finite
from gramfit._sums.powers_of_two import power_of_two_above
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import sum_over_terms

_MATRICES_PER_PIECE = 8
MOST_FOLD_ERRORS = 2**25
"""Leave-one-out on a batch keeps the error of each row only up to this many in all."""
# A product with many targets needs this many rows to run at full speed.
_FEWEST_ROWS = 256


def _in_one_pass(problem: Problem, grid: Grid, split: Folds) -> Scores:
    """Score one problem's ridges on all folds at once, from the factors of pieces of its rows."""
    scored, n_unscored = np.arange(n_folds := len(split.test)), 0
    operand, bk = problem.rows.x.operand, problem.rows.bk
    if isinstance(operand, FrameOperand) and (codes := operand.level_codes()):
        in_use = row_numbers_in_use(problem.rows)
        split, scored, n_unscored = without_unseen_levels(split, codes, in_use)
    basis, n_pieces = grid.basis.with_constant, len(split.pieces.lengths)
    check_memory(basis, 8 * basis.size**2 * _MATRICES_PER_PIECE * n_pieces)
    rows = problem.rows._replace(n_problems=n_pieces).in_subsets(split.pieces)
    pieces = SufficientStats.of(problem._replace(rows=rows, batch=(n_pieces,)), grid.highest)
    fitter = FoldFitter(pieces, split, problem.rows._replace(progress=None))
    results = [fitter.errors(grid.design(options), grid.ridges) for options in grid.each]
    errors = bk.xp.stack([errors for errors, _ in results])[:, :, None, :, None]
    statuses = [(status, len(split.test) * len(grid.ridges)) for _, status in results]
    given = fitter.y_scale, fitter.variance, statuses, n_unscored, fitter.whole
    return Scores(bk, errors, bk.full((len(scored), 1), 1.0), *given).at_folds(scored, n_folds)


class _Tested:
    """Test rows. One that holds a level with at most `most_rows` training rows counts for 0."""

    def __init__(self, problem: Problem, train: Rows, test: Rows, most_rows: int) -> None:
        self.rows, self.bk, schema = test, test.bk, problem.schema
        self._counter, self.has_empty_levels = None, False
        if schema.categories:
            sums, n_obs = map(self.bk.to_numpy, feature_sums(train))
            self.has_empty_levels = empty_levels(sums, n_obs, schema.categories) is not None
            if (rare := empty_levels(sums, n_obs, schema.categories, most_rows)) is not None:
                line = level_counter(rare, schema.categories, schema.n_features)
                self._counter = self.bk.constant(line)

    def weights(self, tile: Tile, ids: range) -> Array:
        """Return the weights (B, m) of a tile's rows in the score."""
        bk, w = self.bk, self.bk.full((1, tile.x.shape[-1]), 1.0) if tile.w is None else tile.w
        if self._counter is None:
            return w
        line = pick(self._counter, ids, bk)
        count = sum_over_terms(line[1:, :], bk.floats(tile.x), bk.xp) + line[0, :, None]
        return bk.xp.where(count > 0.5, 0.0, w)

    def _grid(self, width: int) -> tuple[list[range], list[range]]:
        return tile_grid(self.rows, width, shared=self.rows.shares_design, min_rows=_FEWEST_ROWS)

    def totals(self) -> tuple[Array, int]:
        """Return the total weight (B,), and the number of rows that cannot be scored."""
        bk, xp = self.bk, self.bk.xp

        def sums(tile: Tile, ids: range) -> tuple[Array, Array]:
            w = self.weights(tile, ids)
            is_lost = w == 0 if tile.w is None else (w == 0) & (tile.w != 0)
            return xp.sum(w, axis=-1), xp.sum(bk.floats(is_lost), axis=-1)

        total, n_lost = reduce_tiles(
            self.rows, self._grid(self.rows.x.operand.n_features + 4), sums
        )
        return total, int(np.broadcast_to(bk.to_numpy(n_lost), self.rows.n_problems).sum())

    def each_row(self, function: Callable[[Tile, range], Array], count: int, width: int) -> Array:
        """Collect values (count, B, m) for each tile, as (count, rows, B)."""
        xp = self.bk.xp

        def spread(tile: Tile, ids: range, run: range) -> Array:
            return xp.broadcast_to(function(tile, ids), (count, len(ids), len(run)))

        return write_tiles(self.rows, self._grid(width), spread, count, self.bk.dtype).mT

    def squares(self, trial: Trial, y_scale: Array, *, by_row: bool) -> Array:
        """Return weighted squared errors (candidates, rows or 1, B), by row or summed."""
        xp, units = self.bk.xp, trial.scaling.units(self.bk)

        def of_tile(tile: Tile, ids: range) -> Array:
            each = trial.residuals(tile, ids)
            if self._counter is not None or tile.w is not None:
                is_scored = self.weights(tile, ids) != 0
                each = (xp.where(is_scored, missed, 0.0) for missed in each)
            return xp.stack([m * m if by_row else xp.vecdot(m, m) for m in each])

        if by_row:
            found = self.each_row(of_tile, len(trial.places), trial.width)
        else:
            found = reduce_tiles(self.rows, self._grid(trial.width), of_tile)[:, None, :]
        return found * (units.y / y_scale * units.w) ** 2


def _blank_scores(problem: Problem) -> Scores:
    """Return a record with only the units of y."""
    bk, rows = problem.rows.bk, problem.rows._replace(progress=None)
    check_finite(rows)
    spread = column_spread(rows._replace(unit_weights=True))
    deviation = bk.xp.sqrt(spread.squares / bk.floats(spread.n_obs)) * spread.scaling.units(bk).y
    y_scale = power_of_two_above(bk.xp.maximum(deviation, bk.eps * bk.xp.abs(spread.mean)), bk)
    return Scores(bk, None, None, y_scale, (deviation / y_scale) ** 2, [])


def _scored(
    problem: Problem, grid: Grid, tested: _Tested, blank: Scores, *, loo: bool, by_row: bool = False
) -> Scores:
    """Fit every candidate to a problem's rows, and test it. Each fold weighs what its rows do."""
    bk, xp, count = blank.bk, blank.bk.xp, problem.rows.n_problems
    training = Training(problem, grid, has_empty_levels=tested.has_empty_levels, loo=loo)
    places, parts = [], []
    for trial in training.trials():
        found = tested.squares(trial, blank.y_scale, by_row=by_row)
        places.append(trial.places)
        parts.append(xp.broadcast_to(found, (*found.shape[:-1], count)))
    weights, n_unscored = tested.totals()
    weights = weights[None, :]
    if by_row:
        width = problem.rows.x.operand.n_features + 4
        weights = tested.each_row(tested.weights, 1, width)[0, ...]
    errors = bk.take(xp.concat(parts), as_slice(np.argsort(np.concatenate(places)))) / weights
    return blank._replace(
        errors=xp.reshape(errors, (*grid.shape, -1, count)),
        fold_weights=xp.broadcast_to(weights, errors.shape[1:]),
        statuses=training.statuses,
        n_unscored=n_unscored,
        whole=training.of_degree if loo and problem.rows.n_rows > grid.basis.size else None,
    )


def _fold_by_fold(problem: Problem, grid: Grid, split: Folds) -> Scores:
    """Fit each fold from its own rows, which serves any batch and any penalty."""
    blank, rows, folds = _blank_scores(problem), problem.rows, []
    for fold, pieces in enumerate(split.test):
        train, test = (rows.only(np.sort(split.rows_of(p))) for p in (split.training(fold), pieces))
        tested = _Tested(problem, train, test, 0)
        folds.append(_scored(problem._replace(rows=train), grid, tested, blank, loo=False))
    scores = tree_reduce(folds, Scores.followed_by)
    return scores._replace(fold_weights=blank.bk.floats(scores.fold_weights > 0))


def score_folds(problem: Problem, grid: Grid, split: Folds) -> Scores:
    """Fit and test on each fold. Call this inside the backend's scope."""
    # Only ridges have a form that spares a wide problem its matrix of terms by terms.
    is_narrow = not (grid.ridges.any() and is_wide(problem.rows.n_rows, grid.basis, ridged=True))
    if is_narrow and not problem.batch and len(grid.lassos) == 1 and not grid.lassos.any():
        return _in_one_pass(problem, grid, split)
    return _fold_by_fold(problem, grid, split)


def _one_by_one(problem: Problem, grid: Grid, in_use: Indices, places: Indices) -> Scores:
    """Refit without each of some rows in use. Each then counts by its weight."""
    rows = problem.rows
    if len(places) == len(in_use):
        split = k_folds(len(in_use), in_use, shuffle=False, seed=None)
    else:
        split = given_folds(
            ((np.delete(in_use, k), in_use[k : k + 1]) for k in places), rows.n_rows
        )
    scores = score_folds(problem, grid, split)
    w = rows.only(in_use[places]).read(range(rows.n_problems), range(len(places))).w
    return scores if w is None else scores._replace(fold_weights=scores.fold_weights * w.T)


def leave_one_out(problem: Problem, grid: Grid) -> Scores:
    """Leave out each row in turn. A row's leverage says what a fit without it would predict."""
    bk, xp, in_use = problem.rows.bk, problem.rows.bk.xp, row_numbers_in_use(problem.rows)
    if len(in_use) < 2 or grid.is_standardized or grid.lassos.any():
        # A lasso has no such formula, and standardizing gives each fold a penalty of its own.
        return _one_by_one(problem, grid, in_use, np.arange(len(in_use)))
    rows, blank = problem.rows, _blank_scores(problem)
    tested = _Tested(problem, rows, rows.only(in_use) if len(in_use) < rows.n_rows else rows, 1)
    if problem.batch and math.prod(grid.shape) * len(in_use) * rows.n_problems > MOST_FOLD_ERRORS:
        scores = _scored(problem, grid, tested, blank, loo=True)
        if not bk.any_true(xp.isnan(scores.errors) & (scores.fold_weights > 0)):
            return scores._replace(is_pooled=True)
    scores = _scored(problem, grid, tested, blank, loo=True, by_row=True)
    in_doubt = xp.any(xp.isnan(scores.errors) & (scores.fold_weights > 0), axis=(0, 1, 2, 4))
    if not len(doubtful := np.flatnonzero(bk.to_numpy(in_doubt))):
        return scores
    again = _one_by_one(problem, grid, in_use, doubtful)._replace(n_unscored=0)
    order = np.arange(len(in_use))
    order[doubtful] = len(in_use) + np.arange(len(doubtful))
    return scores.followed_by(again).reordered(order)
