"""The one driver. Each problem goes from stage to stage only as far as its error estimate asks.

A step solves some problems, and says in `pending` which stage each needs next. A table gives the
step for each stage. The host reads the codes once a stage, whatever the number of problems.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._fusing.launch import fused
from gramfit._passes.records import patch, pick
from gramfit._passes.rows import Rows
from gramfit._passes.tiling import over_uploads
from gramfit._solvers.fixed_effects import solve_fixed_effects
from gramfit._solvers.noise import rounding_floor
from gramfit._solvers.normal import solve_normal
from gramfit._solvers.refinement import extend, recount, refine
from gramfit._solvers.reorthogonalized import solve_by_span
from gramfit._solvers.solution import (
    Solution,
    Stage,
    code,
    factor_of,
    mark_empty,
    mark_unrepresentable,
    recode,
)
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import Goal
from gramfit._solvers.triangular import solve_as_given, solve_by_elimination
from gramfit._solvers.wide import (
    few_distinct_rows,
    is_wide,
    may_repeat_few_rows,
    rows_as_factor,
    solve_dual,
    solve_least_norm,
    wide_ones_passed_on,
)
from gramfit._status import Method, Status
from gramfit._sums.centering import (
    Preconditioner,
    at_means,
    centring_sample,
    guess_scaling,
    is_one_large_design,
    measure_scaling,
    measure_units,
    pools_targets,
    takes_newton_basis,
)
from gramfit._sums.factor import Factor, factor_rows, in_monomial_columns
from gramfit._sums.finite import check_finite
from gramfit._sums.moments import sum_moments
from gramfit._sums.resolution import resolution_of
from gramfit._sums.rounding import (
    SHORT_SUM,
    SummationError,
    error_of_short_sums,
    sequential_error,
    summation_error,
)
from gramfit._types import Array
from gramfit.kernels._cholesky import SMALL_MATRIX

Step = Callable[[Task, Any], Solution]
"""Takes some problems, and their solutions so far if there are any."""

# Targets on one design with more terms than this go together, and keep sharing their matrices.
_SHARED_MATRIX = 6
_PER_TARGET = (Stage.REFINE, Stage.RECOUNT)


def escalate(task: Task, steps: Mapping[Stage, Step], *, to_the_end: bool = False) -> Solution:
    """Take the first of the steps, then each that some problem asks for.

    Problems that ask for a stage which is not in the table keep it in `pending`, unless all must go
    `to_the_end`. Of several stages that are asked for, the earliest in the table runs first.
    """
    bk, count = task.bk, task.n_problems
    solution = next(iter(steps.values()))(task, None)
    while True:
        assert solution.pending is not None
        places, pending = bk.read_nonzero(solution.pending)
        if not len(places):
            break
        stage = next((stage for stage in steps if (pending == stage).any()), None)
        if stage is None:
            assert not to_the_end, f"no step for {Stage(pending.max()).name}"
            break
        ids = places[pending == stage] if solution.pending.shape[0] > 1 else np.arange(count)
        if task.has_one_matrix and task.basis.size > _SHARED_MATRIX and stage not in _PER_TARGET:
            ids = np.arange(count)
        so_far = solution if len(ids) == count else pick(solution, ids, bk)
        solution = patch(solution, ids, steps[stage](task.select(ids), so_far), count, bk)
    return solution


def _slabbed(step: Step) -> Step:
    return lambda task, so_far: task.in_slabs(step, so_far)


def _measure(task: Task) -> Preconditioner:
    return measure_scaling(task.rows, task.rounding, task.basis, nodes=not task.goal.for_merging)


def _normal(task: Task, choice: Preconditioner, *, guessed: bool) -> Solution:
    rows, basis, bk = task.rows, task.basis, task.bk
    # This comes first, as it may wait for the device, which would be busy with the moments.
    error = summation_error(rows, choice.scaling, basis)
    if guessed and task.may_absorb and (absorbed := solve_fixed_effects(task, choice, error)):
        return mark_empty(absorbed, bk)
    moments = sum_moments(rows, choice.scaling, basis, pooled=guessed and pools_targets(rows))
    solution = solve_normal(
        moments,
        choice,
        task.ridge,
        task.rounding,
        error,
        guessed=guessed,
        basis=basis,
        goal=task.goal,
        bk=bk,
    )
    unsound = int(Stage.MEASURED if guessed else Stage.QR)
    if is_one_large_design(rows, basis) and bk.any_true(solution.pending == unsound):
        solution = _by_span(task, choice.scaling, moments, error.bound, guessed=guessed) or solution
    return mark_empty(solution, bk) if rows.weighted else solution


def _by_span(task: Task, *sums: Any, guessed: bool) -> Solution | None:
    """Solve one large design without QR, or return None if that leaves the fit in doubt."""
    solution = solve_by_span(task, *sums, guessed=guessed)
    if solution is None or solution.factor is None or task.goal.for_factor:
        return (
            solution
            if solution is None or task.goal.for_factor
            else wide_ones_passed_on(solution, task)
        )
    solution = _by_factor(task, factor_of(solution, bk=task.bk), Method.REFINED)
    return None if task.bk.any_true(solution.status == int(Status.INACCURATE)) else solution


def _guess(task: Task) -> Preconditioner:
    return guess_scaling(task.rows, task.rounding, task.basis, nodes=not task.goal.for_merging)


def _from_sample(
    sample: Rows,
    rows: Rows,
    ridge: Array,
    rounding: Array,
    error: SummationError | None,
    *,
    basis: Basis,
    goal: Goal,
) -> Solution:
    """Chain the steps that `_guess` and `_normal` take on plain problems, to fuse them."""
    choice, bk = Preconditioner(at_means(sample, basis)), rows.bk
    moments = sum_moments(rows, choice.scaling, basis)
    # Groups differ in length, and each answers only for the sums of its own rows.
    given = ridge, rounding, error or SummationError(sequential_error(bk.floats(moments.n_obs)))
    solution = solve_normal(moments, choice, *given, guessed=True, basis=basis, goal=goal, bk=bk)
    return mark_empty(solution, bk) if rows.weighted else solution


def _in_one_kernel(task: Task) -> Solution | None:
    rows, basis, bk = task.rows, task.basis, task.bk
    if not bk.compiles(rows.n_values * (basis.n_terms + 2)) or takes_newton_basis(basis):
        return None
    if basis.size > SMALL_MATRIX:
        return None
    if rows.n_rows > SHORT_SUM:
        return _short_groups_first(task) if rows.subsets else None
    error = None if rows.subsets and rows.n_problems > 1 else error_of_short_sums(rows, basis)
    given = task.ridge, task.rounding, error
    return fused(
        _from_sample, centring_sample(rows, basis), rows, *given, basis=basis, goal=task.goal
    )


def _short_groups_first(task: Task) -> Solution | None:
    """Solve all groups in one kernel, with the few long ones cut to a row. Then replace those."""
    rows, count = task.rows, task.n_problems
    assert rows.subsets is not None
    lengths = rows.subsets.lengths.copy()
    if 2 * len(long := np.flatnonzero(lengths > SHORT_SUM)) > count:
        return None
    lengths[long] = 1
    short = rows.in_subsets(rows.subsets._replace(lengths=lengths))
    solution = _in_one_kernel(task._replace(given_rows=short))
    return solution and patch(solution, long, _guessed(task.select(long), None), count, task.bk)


def _guessed(task: Task, _: None) -> Solution:
    rows = task.rows
    if rows.needs_uploads and not (rows.shares_x or rows.subsets) and rows.n_rows <= SHORT_SUM:
        # Each tile holds whole problems, so it crosses the bus once for their centres and sums.
        return over_uploads(
            rows,
            lambda own, ids: _guessed(task.select(ids)._replace(given_rows=own), None),
            min_rows=SHORT_SUM,
        )
    if not (pools_targets(rows) and takes_newton_basis(task.basis)):
        return _in_one_kernel(task) or task.in_slabs(
            lambda part: _in_one_kernel(part) or _normal(part, _guess(part), guessed=True)
        )
    choice = _guess(task)
    return task.in_slabs(partial(_normal, guessed=True), choice)._replace(scaling=choice.scaling)


@_slabbed
def _measured(task: Task, _: Solution) -> Solution:
    return _normal(task, _measure(task), guessed=False)


def _checked(task: Task, so_far: Solution) -> Solution:
    check_finite(task.rows)
    return _measured(task, so_far)


def _factored(task: Task) -> Factor:
    """Factor a slab by QR."""
    rows, basis = task.rows, task.basis
    choice = Preconditioner(measure_units(rows, basis)) if task.goal.for_merging else _measure(task)
    return factor_rows(rows, choice.scaling, basis)._replace(dependent=choice.dependent)


def _with_resolution(task: Task, factor: Factor) -> Factor:
    return factor._replace(resolution=task.in_slabs(lambda t: resolution_of(t.rows, t.rounding)))


def _qr_factor(task: Task) -> Factor:
    return _with_resolution(task, task.in_slabs(_factored))


def _by_factor(task: Task, factor: Factor, method: Method) -> Solution:
    solution = escalate(task.on_factor(factor), _on_triangle(has_rows=True))
    # Refinement needs a well-determined factor, and a ridge's has been checked by a trial.
    mendable = (solution.status != int(Status.INACCURATE)) & (
        task.ridge is None and method == Method.QR
    )
    stuck = (solution.pending == int(Stage.EXTEND)) & ~mendable
    pending = recode(solution.pending, stuck, Stage.DONE, task.bk)
    return solution._replace(method=code(method, task.bk), pending=pending)


def _by_qr(task: Task, _: Solution) -> Solution:
    """Reduce the rows to a triangular factor, and solve by that."""
    if task.ridge is not None:
        # A penalty on the user's terms can be badly conditioned in the scaled ones. The normal
        # equations without it may still give a factor. A large design tried that in `_by_span`.
        is_large = is_one_large_design(task.rows, task.basis)
        return _by_factor(task, (_qr_factor if is_large else reduce_to_factor)(task), Method.QR)
    solution = _by_factor(task, _qr_factor(task), Method.QR)
    # Extreme weights can hide the rank, so it is judged again without them.
    obscured = (solution.status == int(Status.INACCURATE)) & (task.rows.w is not None)
    return solution._replace(pending=recode(solution.pending, obscured, Stage.UNWEIGHTED, task.bk))


def _ruled_unweighted(task: Task, _: Solution) -> Solution:
    even, factor = task._replace(given_rows=task.rows._replace(unit_weights=True)), _qr_factor(task)
    ruling = _by_factor(even, _qr_factor(even), Method.QR)
    if ruling.collinear.dropped is not None:
        sure = ruling.status != int(Status.INACCURATE)
        factor = factor._replace(
            dependent=task.bk.xp.where(sure, ruling.collinear.dropped, factor.dependent)
        )
    return _by_factor(task, factor, Method.QR)


def _extended(task: Task, so_far: Solution) -> Solution:
    # A guessed centre has too many bits for the coefficients about it to be exact.
    bk = task.bk
    ids = np.flatnonzero(np.broadcast_to(bk.to_numpy(so_far.method), task.n_problems) != Method.QR)
    if len(ids):
        again = _measured(task.select(ids), so_far)._replace(method=code(Method.REFINED, bk))
        so_far = patch(so_far, ids, again, task.n_problems, bk)
    return task.in_slabs(extend, so_far)


def _on_factor(solver: Callable[..., Solution], task: Task, _: Solution | None) -> Solution:
    factor = task.factor or rows_as_factor(task)
    floor = rounding_floor(factor.n_obs, task.n_merges, task.basis, task.bk)
    return solver(factor, task.ridge, task.rounding, floor, basis=task.basis, bk=task.bk)


def _on_triangle(*, has_rows: bool) -> dict[Stage, Step]:
    solvers = {Stage.QR: solve_as_given, Stage.ELIMINATE: solve_by_elimination}

    def step(solver: Callable[..., Solution], task: Task, _: Solution | None) -> Solution:
        solution = _on_factor(partial(solver, has_rows=has_rows), task, None)
        return wide_ones_passed_on(solution, task)

    return {stage: _slabbed(partial(step, solver)) for stage, solver in solvers.items()}


def _least_norm(task: Task, so_far: Solution) -> Solution:
    basis, bk = task.basis, task.bk
    most_rows = int(bk.to_numpy(so_far.n_obs).max())
    is_one = task.factor is None and task.n_problems == 1 and task.ridge is None
    if is_one and min(most_rows, task.rows.n_rows) >= basis.size:
        task = task._replace(given_rows=few_distinct_rows(task) or task.rows)
    if task.factor is None and task.rows.n_rows >= basis.size:
        monomials = task._replace(goal=task.goal._replace(for_merging=True))
        task = task.on_factor(_qr_factor(monomials))
    solver = partial(solve_least_norm, most_rows=most_rows)
    return task.in_slabs(partial(_on_factor, solver), None)._replace(n_obs=so_far.n_obs)


ON_ROWS: dict[Stage, Step] = {
    Stage.GUESSED: _guessed,
    Stage.CHECK: _checked,
    Stage.MEASURED: _measured,
    Stage.REFINE: _slabbed(refine),
    Stage.QR: _by_qr,
    Stage.UNWEIGHTED: _ruled_unweighted,
    Stage.LEAST_NORM: _least_norm,
    Stage.RECOUNT: _slabbed(recount),
    Stage.EXTEND: _extended,
}
ON_FEW_ROWS: dict[Stage, Step] = {
    Stage.DUAL: _slabbed(partial(_on_factor, solve_dual)),
    Stage.LEAST_NORM: _least_norm,
}
ON_FACTOR: dict[Stage, Step] = {
    **_on_triangle(has_rows=False),
    Stage.LEAST_NORM: _least_norm,
}


def solve(task: Task) -> Solution:
    """Fit every problem. With only a factor, `pending` then says which the rows could improve."""
    if task.factor is not None:
        return mark_unrepresentable(escalate(task, ON_FACTOR), task.basis, task.bk)
    wide = is_wide(task.rows.n_rows, task.basis, ridged=task.ridge is not None)
    wide = wide and task.n_masked is None
    if wide or task.basis.n_features < task.rows.x.operand.n_features:
        # Neither these solvers nor a constant's sums would show NaN in the features.
        check_finite(task.rows)
    solution = escalate(task, ON_FEW_ROWS if wide else ON_ROWS, to_the_end=not wide)
    for ids in may_repeat_few_rows(solution, task.basis, task.bk)[:, None]:
        own, so_far = task.select(range(ids[0], ids[0] + 1)), pick(solution, ids, task.bk)
        if (rows := few_distinct_rows(own)) is not None:
            again = _least_norm(own._replace(given_rows=rows), so_far)
            solution = patch(solution, ids, again, task.n_problems, task.bk)
    return mark_unrepresentable(solution._replace(pending=None), task.basis, task.bk)


def bare_factor(task: Task, *, for_merging: bool) -> Factor:
    """Reduce the rows to a factor, by the normal equations wherever that loses nothing."""
    bk, basis, count = task.bk, task.basis, task.n_problems
    # Refinement mends the coefficients but not the factor, so its inverse must be as good.
    goal = task.goal._replace(inverse=task.goal.coef, for_factor=True, for_merging=for_merging)
    task = task._replace(ridge=None, goal=goal)
    if task.rows.n_rows <= basis.size or basis.n_features < task.rows.x.operand.n_features:
        check_finite(task.rows)
        return task.in_slabs(_factored)
    solution = escalate(task, {stage: step for stage, step in ON_ROWS.items() if stage != Stage.QR})
    factor = factor_of(solution, bk=bk)
    if for_merging and factor.scaling.shape.mixing is not None:
        factor = in_monomial_columns(factor, basis=basis, bk=bk)
    if len(ids := np.flatnonzero(np.broadcast_to(bk.to_numpy(solution.pending), count))):
        ids = np.arange(count) if task.has_one_matrix else ids
        factor = patch(factor, ids, task.select(ids).in_slabs(_factored), count, bk)
    return factor._replace(dependent=None) if for_merging else factor


def reduce_to_factor(task: Task, *, for_merging: bool = False) -> Factor:
    """Return the factor, with the resolution of its rows that a solver needs."""
    return _with_resolution(task._replace(ridge=None), bare_factor(task, for_merging=for_merging))


def distinct_factor(task: Task) -> Factor:
    """Return a factor in monomials. Problems that differ only in their penalty are read once."""
    task = task._replace(ridge=None, lasso=None)
    if (repeats := task.rows.distinct()) is None:
        return reduce_to_factor(task, for_merging=True)
    return pick(reduce_to_factor(task.select(repeats[0]), for_merging=True), repeats[1], task.bk)
