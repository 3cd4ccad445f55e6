"""From checked data to the state of a model. Every way to fit ends here."""

from collections.abc import Callable
from typing import Any

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, no_gradient, run_within_memory
from gramfit._inputs.error_kinds import PLAIN_ERRORS, Errors, describe_errors
from gramfit._inputs.limits import check_matrices
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Problem
from gramfit._inputs.shapes import broadcast_batches
from gramfit._model.fitted import Fitted, flat_over
from gramfit._model.levels import find_lacking
from gramfit._model.outcomes import warn
from gramfit._passes.operand import broadcast_ids
from gramfit._passes.progress import progress_bar
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows
from gramfit._solvers.constant import centred_by_rows
from gramfit._solvers.descent.solver import LARGEST_FACTOR, GradientDescent, solve_by_descent
from gramfit._solvers.gradients import with_gradient
from gramfit._solvers.losses import Clip, Loss
from gramfit._solvers.restricted import solve_rows
from gramfit._solvers.robust import solve_robustly
from gramfit._solvers.sandwich import with_sandwich
from gramfit._solvers.solution import Solution, mark_empty, mark_unrepresentable
from gramfit._solvers.task import Task
from gramfit._streams.partial import Partial
from gramfit._sums.centering import feature_shares
from gramfit._sums.columns import sum_log_weights
from gramfit._sums.merging import factor_means
from gramfit._types import Array

# Work on fewer values than this needs neither buffers nor a say in threads.
_TINY = 2**12


def fit_problem(
    problem: Problem,
    options: ModelOptions,
    solver: GradientDescent | None = None,
    *,
    loss: Loss | None = None,
    progress: bool = False,
    needs_r2: bool = True,
) -> Fitted:
    """Fit rows that are at hand."""
    rows, basis = problem.rows, options.basis(problem.schema)
    restriction = options.restriction(problem.schema, basis)
    if not restriction.is_plain or loss is not None:
        what = "`loss`, `standardize` or `terms` that lack some of their divisors"
        if solver is not None:
            raise ValueError(f"Descent does not take {what}. Leave `solver` unset.")
        if rows.bk.tracks_gradient:
            raise no_gradient(f"a fit with {what}")
    ridge = flat_over(options.ridge, problem.batch)
    if solver is None or basis.size <= LARGEST_FACTOR:
        one_matrix = rows.shares_design and (ridge is None or ridge.size == 1)
        check_matrices(basis, min(basis.size, rows.n_rows), 1 if one_matrix else rows.n_problems)

    with progress_bar(progress, 0) as bar:

        def direct(task: Task) -> Solution:
            return with_r2(solve_rows(task, restriction), task)

        def with_r2(solution: Solution, task: Task) -> Solution:
            if not (needs_r2 and restriction.is_plain):
                return solution
            return centred_by_rows(solution, task, known=restriction.has_constant)

        def shares(rows: Rows) -> Array:
            may_lack = may_lack_levels(problem, basis, loses_rows=isinstance(loss, Clip))
            return feature_shares(rows) if may_lack else None

        def job(bk: Backend) -> tuple[Solution, dict[str, Any], Array]:
            strength = None if ridge is None else bk.constant(ridge)
            here, extras = rows._replace(bk=bk, progress=bar), {}
            task = Task.on_rows(here, basis, strength, problem.rounding(bk))
            if loss is not None:
                solution, means, extras["strays"] = solve_robustly(task, loss, direct, shares)
                return solution, extras, means
            if solver is not None:
                solution, extras["costs"] = solve_by_descent(task, solver)
                solution = with_r2(solution, task)
            else:
                solution = direct(task)
            if rows.w is not None:
                solution = solution._replace(log_weights=sum_log_weights(here))
            return solution, extras, shares(here)

        is_tiny = rows.n_problems * max(rows.n_rows, basis.size) * basis.size < _TINY
        solution, extras, means = run_within_memory(
            rows.bk.untracked, job, None if is_tiny else basis.size
        )
    if rows.bk.tracks_gradient:
        with rows.bk.scope():
            solution = with_gradient(solution, rows, basis)
    return as_fitted(problem, rows.bk, solution, basis, options, means)._replace(**extras)


def fit_partial(part: Partial, options: ModelOptions, at_hand: Problem | None = None) -> Fitted:
    """Fit rows by their factor. If that loses digits and the rows are `at_hand`, fit those."""
    bk, basis = part.bk, options.basis(part.schema)
    batch = broadcast_batches({"the data": part.batch, "`ridge`": options.batch})
    part.check_dates_differ()
    restriction = options.restriction(part.schema, basis)
    with bk.scope(basis.size):
        solution = part.solve(basis, restriction, flat_over(options.ridge, batch), batch)
    if at_hand is not None and restriction.is_plain and bk.any_true(solution.pending):
        return fit_problem(at_hand, options)
    with bk.scope(basis.size):
        whole = pick(part.factor, broadcast_ids(part.batch, batch), bk)
        means = factor_means(whole, part.basis, bk) if may_lack_levels(part, basis) else None
    solution = solution._replace(pending=None)
    return as_fitted(part._replace(batch=batch), bk, solution, basis, options, means)


def with_errors(
    fitted: Fitted, errors: Errors, products: Callable[[Backend], tuple[Array, Array | None]]
) -> Fitted:
    """Give a fit its kind of errors. `products` makes the second pass, if they need one."""
    kind, solution = describe_errors(errors), fitted.solution
    if kind not in PLAIN_ERRORS and not fitted.bk.tracks_gradient:
        solution = run_within_memory(
            fitted.bk,
            lambda bk: with_sandwich(solution, *products(bk), kind, bk),
            fitted.basis.size,
        )
    return fitted._replace(solution=solution, errors=kind)


def may_lack_levels(data: Problem | Partial, basis: Basis, *, loses_rows: bool = False) -> bool:
    """Tell whether some problem could have no rows of a category's level."""
    return bool((data.batch or loses_rows) and basis.n_features) and data.schema.has_categories


def as_fitted(
    data: Problem | Partial,
    bk: Backend,
    solution: Solution,
    basis: Basis,
    options: ModelOptions,
    means: Array,
) -> Fitted:
    """Join a solution to its labels. `means` are the features', if `may_lack_levels`."""
    if data.groups is not None and len(data.groups) != data.batch[-1]:
        raise ValueError(
            f"The last axis of `ridge`, of shape {options.batch}, runs over the groups, but there "
            f"is {len(data.groups)} group. To try several ridges, pass `ridge[:, None]`."
        )
    if bk.narrows_results():
        with bk.scope():
            solution = mark_unrepresentable(solution, basis, bk, narrow=True)
    if options.terms is not None and options.degree not in (1, basis.degree):
        warn(f"`terms` lists every term, so degree={options.degree} was not used.")
    if options.min_obs > 1:
        with bk.scope():
            solution = mark_empty(solution, bk, options.min_obs)
    ridge = flat_over(options.ridge, data.batch)
    fitted = Fitted(
        bk,
        solution,
        basis,
        data.schema,
        data.batch,
        data.layout,
        options.omit,
        ridge,
        data.groups,
        data.targets,
        response=data.response,
        places=options.places(data.schema, basis),
        naming=data.naming,
    )
    return (
        fitted
        if means is None
        else fitted.with_lacking(find_lacking(bk.to_numpy(means), data.schema))
    )
