"""From checked data to the state of a model. Every way to fit ends here."""

from collections.abc import Callable
from typing import Any

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, no_gradient, run_within_memory
from gramfit._inputs.batches import broadcast_batches
from gramfit._inputs.error_kinds import PLAIN_ERRORS, Errors, describe_errors
from gramfit._inputs.limits import check_matrices
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Problem
from gramfit._model.fitted import Fitted
from gramfit._model.outcomes import warn
from gramfit._passes.progress import progress_bar
from gramfit._solvers.constant import centred_by_rows
from gramfit._solvers.descent.solver import LARGEST_FACTOR, GradientDescent, solve_by_descent
from gramfit._solvers.driver import solve
from gramfit._solvers.gradients import with_gradient
from gramfit._solvers.losses import Clip, Loss
from gramfit._solvers.pipeline import solve_rows
from gramfit._solvers.ridge_path import solve_sharing
from gramfit._solvers.robust import solve_robustly
from gramfit._solvers.sandwich import with_sandwich
from gramfit._solvers.solution import Solution, mark_empty, mark_unrepresentable
from gramfit._solvers.task import Task
from gramfit._solvers.wide import may_repeat_few_rows
from gramfit._streams.partial import SufficientStats
from gramfit._sums.columns import sum_log_weights
from gramfit._sums.scores import ScoreSums
from gramfit._types import Indices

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
    may_absorb: bool = False,
    within: Basis | None = None,
    numbers: Indices | None = None,
) -> Fitted:
    """Fit rows that are at hand.

    Chosen terms may lie `within` a larger basis. If these problems are part of a batch, `numbers`
    are their places in it. With `may_absorb`, fixed effects get a `LevelInverse`.
    """
    rows, design = problem.rows, options.design(problem.schema, within)
    design = design._replace(may_have_empty_levels=isinstance(loss, Clip) or not rows.shares_design)
    basis = design.basis
    if not design.is_plain or loss is not None:
        what = (
            "`loss`, `lasso`, `bounds`, `standardize`, `terms` that lack some of their "
            "lower-order terms, or a ridge "
            "on a category in a product or on two categories with no intercept"
        )
        if solver is not None:
            raise ValueError(f"Descent does not take {what}. Leave `solver` unset.")
        if rows.bk.tracks_gradient:
            raise no_gradient(f"a fit with {what}")
    ridge, lasso = options.penalties(problem.batch)
    # A gradient and a robust fit need each problem's own matrix.
    may_share = solver is None and loss is None and not rows.bk.tracks_gradient
    direct = solve_sharing if may_share else solve
    may_absorb &= may_share and design.is_plain and ridge is None and rows.shares_design
    if solver is None or basis.size <= LARGEST_FACTOR:
        one_matrix = rows.shares_design and (may_share or ridge is None or ridge.size == 1)
        check_matrices(basis, min(basis.size, rows.n_rows), 1 if one_matrix else rows.n_problems)

    with progress_bar(progress, 0) as bar:
        extras: dict[str, Any] = {}

        def descended(task: Task) -> Solution:
            assert solver is not None
            solution, extras["costs"] = solve_by_descent(task, solver)
            return solution

        def solved(task: Task) -> Solution:
            solution = solve_rows(task, design, direct if solver is None else descended)
            if not (needs_r2 and design.is_plain):
                return solution
            return centred_by_rows(solution, task, known=bool(len(design.constant)))

        def job(bk: Backend) -> Solution:
            here = rows._replace(bk=bk, progress=bar)
            task = Task.on_rows(here, basis, None, problem.rounding(bk)).with_penalties(
                ridge, lasso
            )
            if loss is not None:
                solution, extras["clipped_row_hashes"] = solve_robustly(task, loss, solved, numbers)
                return solution
            solution = solved(task._replace(may_absorb=may_absorb))
            return (
                solution if rows.w is None else solution._replace(log_weights=sum_log_weights(here))
            )

        is_tiny = rows.n_problems * max(rows.n_rows, basis.size) * basis.size < _TINY
        solution = run_within_memory(rows.bk.untracked, job, None if is_tiny else basis.size)
    if rows.bk.tracks_gradient:
        with rows.bk.scope():
            solution = with_gradient(solution, rows, basis)
    return as_fitted(problem, rows.bk, solution, basis, options)._replace(**extras)


def fit_partial(
    part: SufficientStats, options: ModelOptions, at_hand: Problem | None = None
) -> Fitted:
    """Fit rows by their factor. If that loses digits and the rows are `at_hand`, fit those."""
    bk, design = part.bk, options.design(part.schema)
    batch = broadcast_batches({"the data": part.batch, **options.batches})
    part.check_dates_differ()
    with bk.scope(design.basis.size):
        solution = part.solve(design, batch, *options.penalties(batch))
        needs_rows = at_hand is not None and (
            len(may_repeat_few_rows(solution, design.basis, bk)) or bk.any_true(solution.pending)
        )
    if at_hand is not None and design.is_plain and needs_rows:
        return fit_problem(at_hand, options)
    solution = solution._replace(pending=None)
    return as_fitted(part._replace(batch=batch), bk, solution, design.basis, options)


def with_errors(fitted: Fitted, errors: Errors, products: Callable[[Backend], ScoreSums]) -> Fitted:
    """Give a fit its kind of errors. `products` makes the second pass, if they need one."""
    kind, solution = describe_errors(errors), fitted.solution
    has_errors = solution.exact.constrained_coef is None
    if kind not in PLAIN_ERRORS and has_errors and not fitted.bk.tracks_gradient:
        solution = run_within_memory(
            fitted.bk,
            lambda bk: with_sandwich(solution, products(bk), kind, bk),
            fitted.basis.size,
        )
    return fitted._replace(solution=solution, errors=kind)


def as_fitted(
    data: Problem | SufficientStats,
    bk: Backend,
    solution: Solution,
    basis: Basis,
    options: ModelOptions,
) -> Fitted:
    """Join a solution to its labels."""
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
    ridge, lasso = options.penalties(data.batch)
    return Fitted(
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
        term_indices=options.places(data.schema, basis),
        naming=data.naming,
        lasso=lasso,
    )
