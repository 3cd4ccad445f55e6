"""The lasso and bounds on a factor whose columns are the coefficients that they apply to."""

from typing import Any

import numpy as np

from gramfit._devices import Backend
from gramfit._passes.records import join_classes, patch, pick
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.active_set import (
    Iterate,
    NewtonOnSome,
    Quadratic,
    at_breakpoint,
    damping,
    is_dependence,
    minimize,
)
from gramfit._solvers.noise import rounding_floor
from gramfit._solvers.solution import Solution, UserCoefficients, all_ok, code, mark_empty, recode
from gramfit._solvers.task import Task
from gramfit._solvers.triangular import solution_for
from gramfit._status import Method, Status
from gramfit._sums.factor import Factor
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import (
    dot_over_terms,
    finite_or_zero,
    nonzero,
    product,
    safe_norm,
    stack_rows,
    transposed,
)
from gramfit.kernels._cholesky import SMALL_MATRIX


def _in_unit_columns(
    task: Task, factor: Factor, total_weight: Array, bounds: Array
) -> tuple[Quadratic, Array, Array]:
    """State the problem with the intercept eliminated and each column of length 1.

    Also returns the columns' former lengths (k, B), and their relative rounding.
    """
    bk, xp, first = task.bk, task.bk.xp, int(task.basis.intercept)
    units, columns = factor.scaling.units(bk), factor.upper[first:, first:, :]
    floor = rounding_floor(factor.n_obs, task.n_merges, task.basis, bk)
    noise, norms = floor * factor.lengths(xp)[first:, :], safe_norm(columns, xp)
    is_zero, zero = norms <= noise, bk.full((1,), 0.0)
    root = xp.sqrt(zero if task.ridge is None else task.ridge) / units.w / units.x
    lengths = nonzero(xp.hypot(xp.where(is_zero, 0.0, norms), root), xp)
    columns, ridge = xp.where(is_zero, 0.0, columns / lengths), (root / lengths) ** 2
    gram = product(transposed(columns, xp), columns, xp)
    gram = gram + ridge * bk.eye(gram.shape[0])[..., None]

    lasso = (
        (zero if task.lasso is None else task.lasso) * total_weight / units.y / units.x / lengths
    )
    lower, upper = (bounds[k, ...] * (units.x * lengths) / units.y for k in (0, 1))
    # A column of zeros takes the allowed value that is nearest to 0.
    nearest = xp.minimum(xp.maximum(zero, lower), upper)
    lower, upper = (xp.where(is_zero, nearest, end) for end in (lower, upper))
    target = finite_or_zero(factor.qty[first:, :], xp)
    return Quadratic(columns, gram, target, ridge, lasso, lower, upper), lengths, noise / lengths


def _along_the_path(task: Task, problem: Quadratic) -> Iterate:
    """Solve one target for many lassos, each from the answer to the next stronger one."""
    assert task.lasso is not None
    bk, x, parts = task.bk, task.bk.full((task.basis.n_terms, 1), 0.0), []
    order = [range(k, k + 1) for k in np.argsort(-bk.to_numpy(task.lasso), kind="stable")]
    newton = NewtonOnSome(problem.gram, bk) if problem.gram.shape[-1] == 1 else None
    for ids in order:
        parts.append(found := minimize(pick(problem, ids, bk), x, bk, newton))
        x = found.x
    return join_classes(parts, order, bk)


def _is_a_path(task: Task) -> bool:
    assert task.factor is not None
    has_one_target = task.factor.qty.shape[-1] == task.factor.upper.shape[-1] == 1
    has_several = task.lasso is not None and task.lasso.shape[0] > 1
    return has_one_target and has_several and task.basis.n_terms > SMALL_MATRIX


def solve_constrained(task: Task, total_weight: Array, bounds: Array) -> Solution:
    """Fit a linear basis by its factor. `bounds` (2, terms, B) are in the user's units."""
    assert task.factor is not None
    bk, size = task.bk, task.basis.size

    def slab(ids: Selection) -> Solution:
        solution = _solved(task.select(ids), *pick((total_weight, bounds), ids, bk))
        return solution._replace(scaling=None, inv_cholesky=None)  # type: ignore[arg-type]

    each = 0 if _is_a_path(task) else size**2 if size > SMALL_MATRIX else 2 * size
    solution = map_slabs(slab, [range(task.n_problems)], each, bk)
    return solution._replace(
        scaling=task.factor.scaling, inv_cholesky=bk.full((1, size, 1), float("nan"))
    )


def _solved(task: Task, total_weight: Array, bounds: Array) -> Solution:
    assert task.factor is not None
    bk, xp, basis, factor, count = task.bk, task.bk.xp, task.basis, task.factor, task.n_problems
    problem, lengths, noise = _in_unit_columns(task, factor, total_weight, bounds)
    if _is_a_path(task):
        x, _, is_optimal, trace, moves = _along_the_path(task, problem)
    else:
        x, _, is_optimal, trace, moves = minimize(problem, bk.full((basis.n_terms, count), 0.0), bk)

    # Each direction that is weaker than the damping adds about 1 to this.
    n_weak = xp.round(trace * damping(basis.n_terms, bk))
    status = recode(all_ok(bk), n_weak > 0, Status.INACCURATE, bk)
    if len(ids := np.flatnonzero(bk.to_numpy(n_weak > 0))):
        is_exact = is_dependence(*pick((problem, moves, noise), ids, bk), bk)
        own = recode(pick(status, ids, bk), is_exact, Status.RANK_DEFICIENT, bk)
        status = patch(status, ids, own, count, bk)
    is_idle = ~xp.any(problem.gram != 0, axis=0) & (problem.lasso == 0)
    n_idle = xp.sum(bk.floats(is_idle), axis=0) - (0.0 if task.n_masked is None else task.n_masked)
    status = recode(status, (n_idle > 0) & (status == int(Status.OK)), Status.RANK_DEFICIENT, bk)
    is_stuck = ~is_optimal & (status != int(Status.INACCURATE))
    status = recode(status, is_stuck, Status.NOT_CONVERGED, bk)

    coef = slopes = x / lengths
    if basis.intercept:
        rest = factor.qty[0, :] - dot_over_terms(factor.upper[0, 1:, :], slopes, xp)
        coef = stack_rows([(rest / factor.upper[0, 0, :])[None, :], slopes], xp)
    n_free, n_moved = (xp.sum(bk.floats(a), axis=0) for a in (~at_breakpoint(x, problem), moves))
    rank = xp.where(n_weak > 0, xp.minimum(n_free, n_moved - n_weak), n_free) + int(basis.intercept)
    units = factor.scaling.units(bk)
    solution = solution_for(factor, coef, None, basis, bk)._replace(
        rank=xp.astype(finite_or_zero(rank, xp), bk.int_dtype),
        status=status,
        method=code(Method.ACTIVE_SET, bk),
        exact=UserCoefficients(constrained_coef=slopes * units.y / units.x),
    )
    return mark_empty(solution, bk)


def on_bounds(coef: Array, bounds: Any, bk: Backend) -> Array:
    """Undo the rounding that a change of units leaves in coefficients that lie at a bound.

    `bounds` (2, terms) are on the host. A bound of 0 or infinity is the same in any unit.
    """
    for side in (side for side in bounds if side[np.isfinite(side)].any()):
        end = bk.constant(side[:, None])
        coef = bk.xp.where(bk.xp.abs(coef - end) < 16 * bk.eps * bk.xp.abs(end), end, coef)
    return coef
