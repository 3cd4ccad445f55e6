"""Solving a summary: by its triangular factor, or by a decomposition where that is singular."""

import math

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._solvers.deficient import blind_direction, solve_deficient, without_noise
from gramfit._solvers.solution import (
    Solution,
    Stage,
    all_ok,
    code,
    inverse_trace,
    mark_empty,
    mark_unrepresentable,
    near_rounding,
    penalty_root,
    recode,
)
from gramfit._status import Method, Status
from gramfit._sums.factor import Factor, with_columns
from gramfit._sums.qr import qr_run
from gramfit._types import Array
from gramfit.kernels._algebra import apply, apply_transposed, nonzero, safe_norm, stack_rows
from gramfit.kernels._cholesky import whitener_of

# Past this error in the inverse, the residual could leak into directions that only the ridge holds.
_WEAK_RIDGE = 1e-10
_DROPPED_SHARE = 1e-6


def rounding_floor(n_obs: Array, n_merges: int, basis: Basis, bk: Backend) -> Array:
    """Return the relative error that our own arithmetic leaves in a factor's columns: (B,)."""
    longest_sum = bk.xp.minimum(bk.floats(n_obs), bk.constant(qr_run(basis.size))) + basis.size
    return bk.eps * (8 + 2 * math.sqrt(n_merges) + longest_sum / 4)


def with_penalty(summary: Factor, ridge: Array, basis: Basis, bk: Backend) -> Factor:
    """Stack the ridge as rows. They go first, as QR is more accurate with heavy rows on top."""
    if ridge is None:
        return summary
    root = penalty_root(summary.scaling, ridge, basis, bk)
    zeros = bk.full((basis.size, 1), 0.0)
    padded = summary._replace(projected=stack_rows([zeros, summary.projected], bk.xp))
    return with_columns(padded, stack_rows([root, summary.upper], bk.xp), bk)


def solution_for(
    summary: Factor,
    coef: Array,
    whitener: Array,
    rank: Array,
    status: Array,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Complete the answer to a summary with its sums of squares."""
    rss, tss = summary.error_of(coef, bk.xp), summary.total(basis, bk.xp)
    pending = bk.xp.astype(bk.xp.where(status < 0, -status, 0), bk.xp.int8)
    status = bk.xp.where(status < 0, 0, status)
    solution = Solution(
        summary.scaling,
        coef,
        whitener,
        rss,
        tss,
        summary.n_obs,
        rank,
        status,
        code(Method.QR, bk),
        pending,
    )
    return mark_unrepresentable(mark_empty(solution, bk), basis, bk)


def _solve_full_rank(
    summary: Factor, ridge: Array, rounding: Array, floor: Array, basis: Basis, bk: Backend
) -> tuple[Solution, Array]:
    """Solve by the triangular factor. Also returns the trace that measures its condition."""
    system = with_penalty(summary, ridge, basis, bk)
    whitener = whitener_of(system.upper, bk.xp)
    coef = apply_transposed(whitener, system.projected, bk.xp)
    # One correction makes a product with the inverse as accurate as back substitution.
    coef = coef + apply_transposed(
        whitener, system.projected - apply(system.upper, coef, bk.xp), bk.xp
    )

    norms = safe_norm(system.upper, bk.xp)
    trace = inverse_trace(whitener * system.lengths(bk.xp), bk.xp.ones_like(norms), bk)
    doubtful = near_rounding(
        trace, nonzero(norms, bk.xp) ** 2, summary.scaling, rounding, basis, bk
    )
    if ridge is not None:
        doubtful = doubtful & (ridge == 0)
    doubtful = doubtful | ~(trace * floor**2 * basis.size < 1)
    status = recode(all_ok(bk), doubtful, -Stage.DECOMPOSE, bk)
    rank = bk.full((1,), basis.size, bk.int_dtype)
    return solution_for(summary, coef, whitener, rank, status, basis, bk), trace


def _flagged(solution: Solution, condition: Array, value: int, bk: Backend) -> Solution:
    ok = solution.status == int(Status.OK)
    return solution._replace(status=recode(solution.status, ok & condition, value, bk))


@compiled
def solve_as_given(
    summary: Factor, ridge: Array, rounding: Array, floor: Array, *, basis: Basis, bk: Backend
) -> Solution:
    solution, trace = _solve_full_rank(summary, ridge, rounding, floor, basis, bk)
    if ridge is None:
        return solution
    weak = (ridge > 0) & (bk.eps * trace > _WEAK_RIDGE) & (solution.pending == 0)
    return solution._replace(
        pending=recode(solution.pending, weak & (summary.n_obs > 0), Stage.DENOISE, bk)
    )


@compiled
def solve_denoised(
    summary: Factor, ridge: Array, rounding: Array, floor: Array, *, basis: Basis, bk: Backend
) -> Solution:
    summary, independent = without_noise(summary, floor, basis, bk)
    solution, trace = _solve_full_rank(summary, ridge, rounding, floor, basis, bk)
    # What was dropped as noise may have been real, and then this is its share of the fit.
    return _flagged(
        solution, ~independent & (floor**2 * trace > _DROPPED_SHARE), Status.INACCURATE, bk
    )


@compiled
def decompose(
    summary: Factor, ridge: Array, rounding: Array, floor: Array, *, basis: Basis, bk: Backend
) -> Solution:
    """Rule on the rank, and return the minimum-norm answer where it falls short."""
    system = with_penalty(summary, ridge, basis, bk)
    rounding = rounding[: basis.n_features, None] * (
        1.0 if ridge is None else bk.floats(ridge == 0)
    )
    coef, whitener, rank, aliased = solve_deficient(system, rounding, floor, basis, bk)
    status = recode(all_ok(bk), rank < basis.size, Status.RANK_DEFICIENT, bk)
    if ridge is not None:
        # A ridge has one answer. If rounding hides it, that is no property of the data.
        status = recode(status, (rank < basis.size) & (ridge > 0), Status.INACCURATE, bk)
    blind = bk.xp.where(rank < basis.size, blind_direction(system, whitener, bk), 0.0)
    solution = solution_for(summary, coef, whitener, rank, status, basis, bk)
    return solution._replace(aliased=aliased, blind=blind)
