"""`fit`."""

from collections.abc import Iterable
from typing import Literal

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, run_within_memory
from gramfit._inputs.limits import check_matrices
from gramfit._inputs.named import arranged
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Problem, read_problem
from gramfit._inputs.shapes import broadcast_batches
from gramfit._inputs.stored import in_blocks, is_lazy
from gramfit._model.fitted import Fitted, flat_over
from gramfit._model.levels import find_lacking
from gramfit._model.model import Model, announced
from gramfit._passes.operand import broadcast_ids
from gramfit._passes.progress import progress_bar
from gramfit._passes.records import pick
from gramfit._solvers.constant import centred_by_factor, centred_by_rows
from gramfit._solvers.descent.solver import LARGEST_FACTOR, GradientDescent, solve_by_descent
from gramfit._solvers.driver import solve
from gramfit._solvers.gradients import with_gradient
from gramfit._solvers.solution import Solution, mark_unrepresentable
from gramfit._solvers.task import Task
from gramfit._streams.partial import Partial
from gramfit._streams.partitions import factor_dask
from gramfit._sums.centering import feature_means
from gramfit._sums.merging import factor_means
from gramfit._types import Array, Data

# Work on fewer values than this needs neither buffers nor a say in threads.
_TINY = 2**12


def fit(
    X: Data,
    y: Data,
    degree: int = 1,
    *,
    intercept: bool = True,
    weights: Data = None,
    ridge: Data = 0.0,
    missing: Literal["raise", "omit"] = "raise",
    axis: int | str | None = None,
    groups: Data = None,
    linear: Iterable[str | int] | str | int = (),
    solver: GradientDescent | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Model:
    """Fit a polynomial by least squares, to one problem or to a batch.

    Minimizes ``sum(weights * (y - intercept - terms(X) @ coef)**2) + ridge * sum(coef**2)``.
    The matrix of terms is never built, and the inputs are never changed.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features)
        Leading axes are independent problems, and broadcast. A vector is one feature. Text and
        categorical columns of a frame become indicators, and dates become days since 1970.
    y : array or frame, shape (..., rows)
        Many targets on one `X` are a batch. Each column of a frame is a target.
    degree : int, default 1
        The highest degree of a term.
    intercept : bool, default True
        Whether to fit a constant.
    weights : array, shaped like `y` or (rows,), optional
        Inverse variances. A row of weight 0, or a masked one, is left out whatever it holds.
    ridge : float or array, default 0
        The penalty, as scikit-learn's `Ridge(alpha)`. An array broadcasts against the batch.
    missing : {"raise", "omit"}
        Whether NaN is an error, or drops its row from the problems that it touches.
    axis : int or str, optional
        The rows axis of `y` if it is not the last, as 0 for (rows, targets). xarray arguments
        broadcast by name, and then this may name their dimension.
    groups : array or frame, shape (rows,) or (rows, keys), optional
        A label for each row of an unbatched `X`. Each label gets a fit of its own.
    linear : names or positions
        Features that enter once, with no powers or products. Booleans have only products.
    solver : GradientDescent, optional
        Fit by descent. The default solves the normal equations, and moves on to refinement or
        QR for the problems whose error estimate calls for it.
    backend : {"numpy", "numba", "cupy", "torch", "jax"}, optional
        Where to work, with a device after a colon if needed. Data is moved there block by block.
        The default is where the inputs are.
    progress : bool, default False
        Show a progress bar.

    Returns
    -------
    Model

    Warns
    -----
    FitWarning
        Once, if any problem's `status` is not `Status.OK`.

    Examples
    --------
    >>> import gramfit as gf
    >>> model = gf.fit([0, 1, 2, 3], [1, 2, 5, 10], degree=2)
    >>> model.terms, model.predict([4]).round(9)
    (['x0', 'x0^2'], array([17.]))
    """
    options = ModelOptions.checked(degree, intercept, ridge, missing, linear)
    if solver is not None and not isinstance(solver, GradientDescent):
        raise TypeError(
            f"`solver` must be None or `gf.GradientDescent(...)`, but it is {solver!r}."
        )
    X, y, weights, groups, axis, dims = arranged(X, y, weights, groups, axis)
    if solver is None:
        X, y, weights = map(in_blocks, (X, y, weights))
    if any(map(is_lazy, (X, y, weights, groups))):
        if solver is not None:
            raise ValueError("Dask arrays are read once and solved directly. Leave `solver` unset.")
        part = factor_dask(X, y, weights, groups, axis, options, backend, progress=progress)
        return announced(fit_partial(part, options).with_dims(dims))
    problem = read_problem(
        X,
        y,
        weights=weights,
        groups=groups,
        axis=axis,
        omit=options.omit,
        intercept=options.intercept,
        ridged=options.ridge is not None and options.degree > 1,
        backend=backend,
        other_batches={"`ridge`": options.batch},
    )
    return announced(fit_problem(problem, options, solver, progress=progress).with_dims(dims))


def fit_problem(
    problem: Problem,
    options: ModelOptions,
    solver: GradientDescent | None = None,
    *,
    progress: bool = False,
    needs_r2: bool = True,
) -> Fitted:
    """Fit rows that are at hand."""
    rows, basis = problem.rows, options.basis(problem.schema)
    ridge = flat_over(options.ridge, problem.batch)
    if solver is None or basis.size <= LARGEST_FACTOR:
        one_matrix = rows.shares_design and (ridge is None or ridge.size == 1)
        check_matrices(basis, min(basis.size, rows.n_rows), 1 if one_matrix else rows.n_problems)

    with progress_bar(progress, 0) as bar:

        def job(bk: Backend) -> tuple[Solution, Array, Array]:
            strength = None if ridge is None else bk.constant(ridge)
            here = rows._replace(bk=bk, progress=bar)
            task = Task.on_rows(here, basis, strength, problem.rounding(bk))
            solution, costs = (
                (solve(task), None) if solver is None else solve_by_descent(task, solver)
            )
            if needs_r2:
                solution = centred_by_rows(solution, task, known=problem.schema.has_categories)
            return solution, costs, feature_means(here) if _may_lack_levels(problem) else None

        is_tiny = rows.n_problems * max(rows.n_rows, basis.size) * basis.size < _TINY
        solution, costs, means = run_within_memory(
            rows.bk.untracked, job, None if is_tiny else basis.size
        )
    if rows.bk.tracks_gradient:
        with rows.bk.scope():
            solution = with_gradient(solution, rows, basis)
    return _labelled(problem, rows.bk, solution, basis, options, means)._replace(costs=costs)


def fit_partial(part: Partial, options: ModelOptions, at_hand: Problem | None = None) -> Fitted:
    """Fit rows by their factor. If that loses digits and the rows are `at_hand`, fit those."""
    bk, basis = part.bk, options.basis(part.schema)
    batch = broadcast_batches({"the data": part.batch, "`ridge`": options.batch})
    part.check_dates_differ()
    with bk.scope(basis.size):
        task = part.task(basis, flat_over(options.ridge, batch), batch)
        solution = solve(task)
    if at_hand is not None and bk.to_numpy(solution.pending).any():
        return fit_problem(at_hand, options)
    with bk.scope(basis.size):
        whole = pick(part.factor, broadcast_ids(part.batch, batch), bk)
        solution = centred_by_factor(solution._replace(pending=None), task, whole)
        means = factor_means(whole, part.basis, bk) if _may_lack_levels(part) else None
    return _labelled(part._replace(batch=batch), bk, solution, basis, options, means)


def _may_lack_levels(data: Problem | Partial) -> bool:
    return bool(data.batch) and data.schema.has_categories


def _labelled(
    data: Problem | Partial,
    bk: Backend,
    solution: Solution,
    basis: Basis,
    options: ModelOptions,
    means: Array,
) -> Fitted:
    if data.groups is not None and len(data.groups) != data.batch[-1]:
        raise ValueError(
            f"The last axis of `ridge`, of shape {options.batch}, runs over the groups, but there "
            f"is {len(data.groups)} group. To try several ridges, pass `ridge[:, None]`."
        )
    if bk.narrows_results():
        with bk.scope():
            solution = mark_unrepresentable(solution, basis, bk, narrow=True)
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
    )
    return (
        fitted
        if means is None
        else fitted.with_lacking(find_lacking(bk.to_numpy(means), data.schema))
    )
