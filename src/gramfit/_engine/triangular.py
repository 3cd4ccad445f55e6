"""Solving a summary: by its triangular factor, or by a decomposition where that is singular."""

import math
from collections.abc import Callable

import numpy as np

from gramfit._backends import Backend, kernel
from gramfit._engine.deficient import blind_direction, solve_deficient, without_noise
from gramfit._engine.records import patch, pick
from gramfit._engine.slabs import map_slabs
from gramfit._engine.solution import (
    Pending,
    Solution,
    all_ok,
    inverse_trace,
    mark_empty,
    mark_unrepresentable,
    near_rounding,
    penalty_root,
    recode,
)
from gramfit._engine.summary import Summary, with_columns
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import apply, nonzero, qr_run, safe_norm, stack_rows, whitener_of
from gramfit._status import Status
from gramfit._types import Array, Selection

# Past this error in the inverse, the residual could leak into directions that only the ridge holds.
_WEAK_RIDGE = 1e-10
_DROPPED_SHARE = 1e-6


def rounding_floor(n_obs: Array, n_merges: int, basis: Basis, bk: Backend) -> Array:
    """Return the relative error that our own arithmetic leaves in a factor's columns: (B,)."""
    longest_sum = bk.xp.minimum(bk.floats(n_obs), bk.constant(qr_run(basis.size))) + basis.size
    return bk.eps * (8 + 2 * math.sqrt(n_merges) + longest_sum / 4)


def with_penalty(summary: Summary, ridge: Array, basis: Basis, bk: Backend) -> Summary:
    """Stack the ridge as rows. They go first, as QR is more accurate with heavy rows on top."""
    if ridge is None:
        return summary
    root = penalty_root(summary.scaling, ridge, basis, bk)
    zeros = bk.full((basis.size, 1), 0.0)
    padded = summary._replace(projected=stack_rows([zeros, summary.projected], bk))
    return with_columns(padded, stack_rows([root, summary.factor], bk), bk)


def solution_for(
    summary: Summary,
    coef: Array,
    whitener: Array,
    rank: Array,
    status: Array,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Complete the answer to a summary with its sums of squares."""
    rss, tss = summary.error_of(coef, bk), summary.total(basis, bk)
    solution = Solution(summary.scaling, coef, whitener, rss, tss, summary.n_obs, rank, status)
    return mark_unrepresentable(mark_empty(solution, bk), basis, bk)


def _solve_full_rank(
    summary: Summary, ridge: Array, rounding: Array, floor: Array, basis: Basis, bk: Backend
) -> tuple[Solution, Array]:
    """Solve by the triangular factor. Also returns the trace that measures its condition."""
    system = with_penalty(summary, ridge, basis, bk)
    whitener = whitener_of(system.factor, bk)
    coef = bk.combine(system.projected, whitener)
    # One correction makes a product with the inverse as accurate as back substitution.
    coef = coef + bk.combine(system.projected - apply(system.factor, coef, bk), whitener)

    norms = safe_norm(system.factor, bk)
    trace = inverse_trace(whitener * system.lengths(bk), bk.xp.ones_like(norms), bk)
    doubtful = near_rounding(trace, nonzero(norms, bk) ** 2, summary.scaling, rounding, basis, bk)
    if ridge is not None:
        doubtful = doubtful & (ridge == 0)
    doubtful = doubtful | ~(trace * floor**2 * basis.size < 1)
    status = recode(all_ok(bk), doubtful, Pending.DECOMPOSE, bk)
    rank = bk.full((1,), basis.size, bk.int_dtype)
    return solution_for(summary, coef, whitener, rank, status, basis, bk), trace


def _flagged(solution: Solution, condition: Array, code: int, bk: Backend) -> Solution:
    ok = solution.status == int(Status.OK)
    return solution._replace(status=recode(solution.status, ok & condition, code, bk))


@kernel
def _solve_as_given(
    summary: Summary, ridge: Array, rounding: Array, floor: Array, *, basis: Basis, bk: Backend
) -> Solution:
    solution, trace = _solve_full_rank(summary, ridge, rounding, floor, basis, bk)
    if ridge is None:
        return solution
    return _flagged(solution, (ridge > 0) & (bk.eps * trace > _WEAK_RIDGE), Pending.DENOISE, bk)


@kernel
def _solve_denoised(
    summary: Summary, ridge: Array, rounding: Array, floor: Array, *, basis: Basis, bk: Backend
) -> Solution:
    summary, independent = without_noise(summary, floor, basis, bk)
    solution, trace = _solve_full_rank(summary, ridge, rounding, floor, basis, bk)
    # What was dropped as noise may have been real, and then this is its share of the fit.
    return _flagged(
        solution, ~independent & (floor**2 * trace > _DROPPED_SHARE), Status.INACCURATE, bk
    )


@kernel
def decompose(
    summary: Summary, ridge: Array, rounding: Array, floor: Array, *, basis: Basis, bk: Backend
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


def solve_summary(
    summary: Summary, ridge: Array, rounding: Array, basis: Basis, bk: Backend, n_merges: int = 0
) -> Solution:
    """Solve each problem of a summary. `rounding` (features,) is the input's relative precision."""
    count = max(summary.rss.shape[0], 1 if ridge is None else ridge.shape[0])
    floor = rounding_floor(summary.n_obs, n_merges, basis, bk)
    one_matrix = summary.factor.shape[-1] == 1 and (ridge is None or ridge.shape[0] == 1)

    def run(solver: Callable[..., Solution], ids: Selection) -> Solution:
        def slab(chosen: Selection) -> Solution:
            part, strength, noise = pick((summary, ridge, floor), chosen, bk)
            return solver(part, strength, rounding, noise, basis=basis, bk=bk)

        return map_slabs(slab, [ids], 0 if one_matrix else basis.size**2, bk)

    solution = run(_solve_as_given, range(count))
    status = np.broadcast_to(bk.to_numpy(solution.status), count)
    for stage, solver in ((Pending.DENOISE, _solve_denoised), (Pending.DECOMPOSE, decompose)):
        if len(ids := np.flatnonzero(status == stage)):
            solution = patch(solution, ids, run(solver, ids), count, bk)
            status = np.broadcast_to(bk.to_numpy(solution.status), count)
    return solution
