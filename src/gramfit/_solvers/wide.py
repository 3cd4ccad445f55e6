"""Problems with more terms than rows, solved through matrices of rows by rows.

The order of the terms means nothing there, so with no ridge the answer is the one of least norm.
That norm is of the terms of the centred features, each centred and scaled to unit length.
"""

import numpy as np

from gramfit._basis.origin import shift_coefficients, shift_terms
from gramfit._basis.polynomials import per_term
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._passes.hashing import row_keys
from gramfit._passes.records import padded
from gramfit._passes.rows import Rows, Tile, count_rows
from gramfit._passes.tiling import tile_grid
from gramfit._solvers.estimates import inflation
from gramfit._solvers.noise import TYPICAL, Noise, noise_of
from gramfit._solvers.solution import Solution, Stage, all_ok, code, mark_empty, recode, solve_with
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import (
    CLEAR_OF_NOISE,
    COEFFICIENTS,
    FEWEST_WIDE_TERMS,
    Goal,
    flagged_past,
)
from gramfit._solvers.triangular import back_substituted, solution_for, stacked_under
from gramfit._status import Method, Status
from gramfit._sums.centering import measure_units
from gramfit._sums.design import design_of
from gramfit._sums.factor import Factor
from gramfit._sums.qr import orthonormalize
from gramfit._sums.resolution import resolution_of
from gramfit._sums.scaling import Scaling, across_levels
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_first,
    batch_last,
    diagonal,
    dot_over_rows,
    dot_over_terms,
    finite_or_zero,
    nonzero,
    outer_over_rows,
    product,
    safe_norm,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import invert_cholesky

# Up to this many coefficients a ridge's terms x terms matrix is small, and its solvers more exact.
_FEWEST_WIDE_RIDGE_TERMS = 256
_CORRECTIONS = 3


def is_wide(n_rows: int, basis: Basis, *, ridged: bool) -> bool:
    """Tell whether a problem is solved through its rows."""
    return basis.size > max(n_rows, _FEWEST_WIDE_RIDGE_TERMS if ridged else FEWEST_WIDE_TERMS)


def wide_ones_passed_on(solution: Solution, task: Task) -> Solution:
    """Ask for the least norm where there is no ridge, and fewer rows than a large model's terms."""
    bk, size = task.bk, task.basis.size
    if size <= FEWEST_WIDE_TERMS:
        return solution
    size = size if task.n_masked is None else size - task.n_masked
    wide = (solution.n_obs > 0) & (bk.floats(solution.n_obs) < size) & (size > FEWEST_WIDE_TERMS)
    wide = wide if task.ridge is None else wide & (task.ridge == 0)
    return solution._replace(pending=recode(solution.pending, wide, Stage.LEAST_NORM, bk))


def may_repeat_few_rows(solution: Solution, basis: Basis, bk: Backend) -> Indices:
    """Return a large model's exact fits that dropped terms, as those of few distinct rows do."""
    if basis.size <= FEWEST_WIDE_TERMS or solution.collinear.dropped is None:
        return np.empty(0, np.intp)
    is_exact = solution.rss <= COEFFICIENTS * solution.tss
    return bk.read_nonzero(bk.xp.any(solution.collinear.dropped, axis=0) & is_exact)[0]


def few_distinct_rows(task: Task) -> Rows | None:
    """Return one problem's distinct rows, or None unless they are fewer than a large model's terms.

    A row that is given twice must count as one of twice the weight, so such a problem is wide.
    """
    bk, rows, distinct, keys, weights = task.bk, task.rows, np.empty(0, np.uint64), [], []
    size = task.basis.size - (0 if task.n_masked is None else bk.to_numpy(task.n_masked)[0])
    if size <= FEWEST_WIDE_TERMS:
        return None
    for run in tile_grid(rows, 8 * rows.x.operand.n_features)[1]:
        tile = rows.read(range(1), run)
        keys.append(row_keys(tile._replace(w=None), bk.full((1,), 0.0), bk).ravel())
        weights.append(np.ones(len(run)) if tile.w is None else bk.to_numpy(tile.w).ravel())
        if len(distinct := np.union1d(distinct, keys[-1][weights[-1] != 0])) >= size:
            return None
    if rows.subsets is not None or rows.shuffle is not None or rows.step != 1:
        return rows
    in_use = np.flatnonzero(w := np.concatenate(weights))
    _, firsts, which = np.unique(np.concatenate(keys)[in_use], True, True)
    tile = rows.only(in_use[firsts]).read(range(1), range(len(firsts)))
    return Rows.of_tile(tile._replace(w=bk.constant(np.bincount(which, w[in_use])[None])), bk)


@compiled
def _as_factor(tile: Tile, scaling: Scaling, *, basis: Basis, bk: Backend) -> Factor:
    """Keep the rows as their own factor, with the constant reflected into the first."""
    xp, design = bk.xp, design_of(tile, scaling, basis, bk)
    terms, y = design.columns, design.y
    if basis.intercept:
        ones = (
            terms[0, ...] / nonzero(xp.sqrt(xp.vecdot(terms[0, ...], terms[0, ...])), xp)[:, None]
        )
        mirror = bk.put(ones, (..., 0), ones[..., 0] + 1)
        along = mirror / mirror[:, :1]
        terms = terms - dot_over_rows(terms, mirror, xp)[..., None] * along
        # A change of origin would multiply the rounding that is left of the constant.
        terms = bk.put(terms, (0, ..., slice(1, None)), 0.0)
        y = y - xp.vecdot(y, mirror)[:, None] * along
    height = max(2, terms.shape[-1])
    upper, qty = batch_first(padded(terms, height, -1, bk), xp), padded(y, height, -1, bk).T
    return Factor(scaling, upper, qty, xp.zeros_like(qty[0, :]), count_rows(tile, bk))


def rows_as_factor(task: Task, *, with_resolution: bool = True) -> Factor:
    """Read a slab's rows whole."""
    rows, basis = task.rows, task.basis
    tile = rows.read(range(rows.n_problems), range(rows.n_rows))
    factor = _as_factor(tile, measure_units(rows, basis), basis=basis, bk=task.bk)
    return (
        factor._replace(resolution=resolution_of(rows, task.rounding))
        if with_resolution
        else factor
    )


class Dual:
    """The system `design @ amounts = target`, whose `amounts` have the norm to keep low."""

    def __init__(
        self, factor: Factor, ridge: Array, noise: Noise | None, basis: Basis, bk: Backend
    ) -> None:
        xp, first, scaling = bk.xp, int(basis.intercept), factor.scaling
        self._factor, self._basis, self._bk = factor, basis, bk
        self.target, terms = factor.qty[first:, :], transposed(factor.upper[first:, ...], xp)
        self._offset = None
        if basis.intercept and basis.crossed:
            # A ridge is on the user's terms. Otherwise the centre must be the mean itself.
            means = factor.upper[0, 1 : 1 + basis.n_features, :] / nonzero(
                factor.upper[0, 0, :], xp
            )
            self._offset = xp.where(ridge > 0, scaling.offset, -means)
            terms = shift_terms(terms, self._offset, basis=basis, bk=bk)
        terms, units = terms[first:, ...], scaling.units(bk)
        self.weights = per_term(units.x, basis, bk)[1:, :] * units.w
        # Only problems with no ridge need the noise.
        if noise is not None:
            norms = safe_norm(transposed(terms, xp), xp)
            unit = xp.where(
                norms > 4 * (noise.roundoff + noise.input_error)[first:, :], 1 / norms, 0.0
            )
            self.weights = xp.where(ridge > 0, self.weights, unit)
        self._ridge = ridge
        self.design = self._penalized(terms * self.weights[:, None, :])
        """(terms, r, B)"""

    def _penalized(self, values: Array) -> Array:
        """Change between amounts whose plain norm is a ridge's penalty, and those of the terms."""
        if not self._basis.level_runs:
            return values
        changed = across_levels(values, self._basis, self._bk, -0.5)
        return self._bk.xp.where(self._ridge > 0, changed, values)

    def coefficients(self, amounts: Array, mean: Array) -> Array:
        """Return coefficients (p, B) for amounts (terms, B), and a part along the constant."""
        upper, basis, bk, xp = self._factor.upper, self._basis, self._bk, self._bk.xp
        coef = self._penalized(amounts) * self.weights
        if not basis.intercept:
            return coef
        coef = xp.concat([xp.zeros_like(coef[:1, :]), coef])
        if self._offset is not None:
            coef = shift_coefficients(coef, self._offset, basis=basis, bk=bk)
        rest = mean - dot_over_terms(upper[0, 1:, :], coef[1:, :], xp)
        return bk.put(coef, (0, ...), rest / upper[0, 0, :])

    def solution(self, amounts: Array, rank: Array, ridge: Array) -> Solution:
        """Return the solution for amounts (terms, B). It has no standard errors."""
        factor, basis, bk = self._factor, self._basis, self._bk
        coef = self.coefficients(amounts, factor.qty[0, :])
        unknown = bk.full((1, basis.size, 1), float("nan"))
        return solution_for(factor, coef, unknown, basis, bk)._replace(
            rank=recode(rank + int(basis.intercept), ridge > 0, basis.size, bk),
            status=recode(all_ok(bk), ridge == 0, Status.RANK_DEFICIENT, bk),
            method=code(Method.WIDE, bk),
        )


@compiled
def solve_dual(
    factor: Factor, ridge: Array | None, rounding: Array, floor: Array, *, basis: Basis, bk: Backend
) -> Solution:
    """Write the coefficients as a combination of the rows, if those are clearly independent."""
    xp, noise = bk.xp, noise_of(factor, rounding, floor, basis, bk)
    ridge = bk.full((1,), 0.0) if ridge is None else ridge
    dual = Dual(factor, ridge, noise, basis, bk)
    rows, height = batch_last(dual.design, xp), dual.design.shape[1]
    products = outer_over_rows(rows, rows, xp) + bk.eye(height)[..., None] * ridge
    inv_cholesky = batch_last(invert_cholesky(batch_first(products, xp), xp), xp)
    amounts, gap = 0.0, dual.target
    for _ in range(_CORRECTIONS):
        multipliers, _ = solve_with(inv_cholesky, gap, xp)
        step = apply(dual.design, multipliers, xp)
        amounts = amounts + step
        gap = gap - apply_transposed(dual.design, step, xp) - ridge * multipliers

    largest = xp.max(diagonal(products, xp), axis=0)
    trace = xp.sum(inflation(inv_cholesky, largest, xp), axis=0)
    given = xp.max(noise.input_error[int(basis.intercept) :, :] * dual.weights, axis=0)
    # With nearly dependent rows, the gap cannot show an error along their difference.
    sound = (bk.eps * trace < 10 * COEFFICIENTS) & ((ridge > 0) | (16 * given**2 * trace < 1))
    solved = sum_squares(gap, xp) <= Goal.usual(bk).coef ** 2 * sum_squares(dual.target, xp)
    solution = dual.solution(amounts, bk.full((1,), height, bk.int_dtype), ridge)
    pending = recode(solution.pending, ~(sound & solved), Stage.LEAST_NORM, bk)
    return mark_empty(solution._replace(pending=pending), bk)


@compiled
def solve_least_norm(
    factor: Factor,
    ridge: Array | None,
    rounding: Array,
    floor: Array,
    *,
    most_rows: int,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Solve within the span of the rows, which may be dependent. None has over `most_rows`."""
    xp, first = bk.xp, int(basis.intercept)
    noise = noise_of(factor, rounding, floor, basis, bk)
    ridge = bk.full((1,), 0.0) if ridge is None else ridge
    dual = Dual(factor, ridge, noise, basis, bk)
    sizes = safe_norm(transposed(dual.design, xp), xp)
    own = safe_norm(xp.maximum(noise.roundoff[first:, :] * dual.weights, floor * sizes), xp)
    given = xp.where(ridge > 0, 0.0, safe_norm(noise.input_error[first:, :] * dual.weights, xp))
    least = finite_or_zero(noise.min_pivot[first:, :] * dual.weights, xp)
    shares = xp.where(least > 0, least, xp.inf)
    least = xp.min(shares, axis=0)
    given = xp.where(given * CLEAR_OF_NOISE < least, given, least / CLEAR_OF_NOISE)
    n_steps = max(1, min(most_rows - first, dual.design.shape[1]))
    span, lengths = orthonormalize(dual.design, own + given, n_steps, bk)

    # Directions that were not needed get a row of their own, which keeps them at zero.
    penalty = xp.where(lengths > 0, xp.sqrt(ridge), 1.0) * bk.eye(n_steps)[..., None]
    columns = transposed(product(span, dual.design, xp), xp)
    reduced = factor._replace(upper=columns, qty=dual.target, sizes=None)
    amounts, inv_cholesky = back_substituted(stacked_under(penalty, reduced, bk), xp)
    rank = xp.sum(xp.astype(lengths > 0, bk.int_dtype), axis=0, dtype=bk.int_dtype)
    solution = dual.solution(apply_transposed(span, amounts, xp), rank, ridge)

    condition = own * xp.sqrt(
        xp.sum(xp.where(lengths > 0, sum_squares(inv_cholesky, xp), 0.0), axis=0)
    )
    # Rows that were set aside as noise may have been real.
    margin = CLEAR_OF_NOISE
    if not basis.intercept:
        # A constant that other features bring is known only as well as they differ from a far one.
        margin = margin / xp.clip(xp.min(shares[: basis.n_features, :], axis=0), max=1.0) ** 2
    hidden = xp.where(ridge > 0, own**2 * TYPICAL / ridge > flagged_past(bk), own * margin > least)
    wrong = ~(condition <= flagged_past(bk)) | (hidden & (rank + first < factor.n_obs))
    return mark_empty(
        solution._replace(status=recode(solution.status, wrong, Status.INACCURATE, bk)), bk
    )
