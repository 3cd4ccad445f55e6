"""`rolling`."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from gramfit._api.fitting import as_fitted, with_errors
from gramfit._devices import HOST, Backend, run_within_memory
from gramfit._inputs.coordinates import coords_of
from gramfit._inputs.error_kinds import PLAIN_ERRORS, NeweyWest, describe_errors, score_kind
from gramfit._inputs.frames import as_frame, check_indexes
from gramfit._inputs.groups import check_labelled, code_groups
from gramfit._inputs.labels import subsets_by_code
from gramfit._inputs.limits import check_matrices
from gramfit._inputs.named import arranged
from gramfit._inputs.options import ModelOptions, check_integer
from gramfit._inputs.problem import Problem, read_problem, rows_in_use
from gramfit._inputs.row_keys import RowKey, group_keys, index_keys
from gramfit._inputs.time_order import check_time_order
from gramfit._model.model import Model, model_with_warnings
from gramfit._passes.operand import Operand, View
from gramfit._passes.records import pick_repeating
from gramfit._passes.rows import Rows, Subsets
from gramfit._passes.windows import Windows, in_windows
from gramfit._solvers.rolling import solve_windows
from gramfit._solvers.sandwich import score_products
from gramfit._solvers.solution import Solution
from gramfit._solvers.task import Task
from gramfit._sums.scores import ScoreSums
from gramfit._types import Data


def _in_groups(problem: Problem, groups: Data, *, omit: bool) -> tuple[Rows, Subsets, list[RowKey]]:
    """Return the rows, their groups and the groups' keys. Rows with no label are absent."""
    rows, n_rows = problem.rows, problem.rows.n_rows
    if groups is None:
        return rows, Subsets(None, np.zeros(1, np.intp), np.array([n_rows])), []
    frame = as_frame("groups", groups)
    check_indexes({**(problem.frames or {}), "groups": frame})
    coded = code_groups(groups, frame, (n_rows,))
    if coded.has_gaps:
        if not omit:
            check_labelled(coded, rows_in_use(rows, None))
        unlabelled = View(Operand("groups", coded.codes < 0, HOST), range(1))
        rows = rows._replace(masks=(*rows.masks, unlabelled))
    count = len(coded.labels) + coded.has_gaps
    return rows, subsets_by_code(coded.codes % count, count), group_keys(coded, frame)


def rolling(
    X: Data,
    y: Data,
    window: int | None,
    degree: int = 1,
    *,
    min_obs: int | None = None,
    intercept: bool = True,
    weights: Data = None,
    ridge: float = 0.0,
    lasso: float = 0.0,
    bounds: tuple[Data, Data] | None = None,
    missing: Literal["raise", "omit"] = "raise",
    axis: int | str | None = None,
    groups: Data = None,
    linear: Iterable[str | int] | str | int = (),
    terms: Iterable[Any] | None = None,
    standardize: bool = False,
    errors: str | NeweyWest = "classic",
    backend: str | None = None,
) -> Model:
    """Fit each window of consecutive rows, in time that does not grow with the window.

    Each fit is that of `fit` on the window's rows. Rows outside it leave no trace.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features)
    y : array or frame, shape (..., rows)
    window : int or None
        The number of rows, including those with missing values. It cannot be a duration. None
        gives an expanding window of all the rows so far.
    degree : int, default 1
    min_obs : int, optional
        A window with fewer rows that count is `Status.NO_DATA`, with no warning. The default is
        the whole window, or the number of coefficients if `window` is None.
    groups : array or frame, shape (rows,) or (rows, keys), optional
        Each window then holds the latest rows of its own last row's group.
    errors : str or NeweyWest
        As for `fit`. Kinds other than "classic" and "known" read each window's rows again, so
        their time does grow with the window.
    intercept, weights, ridge, lasso, bounds, missing, axis, linear, terms, standardize, backend
        As for `fit`. Each penalty is one number.

    Returns
    -------
    Model
        Of batch shape (..., rows), whose last axis is the row that each window ends on.
        `forecast` predicts each row from the window before it.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.rolling([0, 1, 2, 3], [0, 1, 4, 9], window=2).coef[:, 0].round(9)
    array([nan,  1.,  3.,  5.])
    """
    options = ModelOptions.checked(
        degree, intercept, ridge, missing, linear, terms, standardize, min_obs, lasso, bounds
    )
    if window is not None:
        window = check_integer("window", window, 1)
        check_integer("min_obs", options.min_obs, 1, window)
    if options.batch or describe_errors(errors) == "clustered":
        raise ValueError("`rolling` takes neither an array of penalties nor clustered errors.")
    given_y = y
    X, y, weights, groups, axis, dims = arranged(X, y, weights, groups, axis)
    problem = read_problem(
        X,
        y,
        weights=weights,
        axis=axis,
        omit=options.omit,
        intercept=options.intercept,
        fixed_origin=options.fixes_origin,
        terms=options.terms,
        backend=backend,
    )
    rows, segments, keys = _in_groups(problem, groups, omit=options.omit)
    check_time_order(problem._replace(rows=rows), segments, "`rolling`", may_fall=False)
    design = options.design(problem.schema)
    basis, count = design.basis, rows.n_problems * rows.n_rows
    windows = Windows(segments, min(window or count, rows.n_rows))
    check_matrices(
        basis, basis.size, max(rows.n_rows, count // basis.size) if rows.shares_design else count
    )
    least = (window or int(design.fitted.sum())) if min_obs is None else options.min_obs
    problem = problem._replace(batch=(*problem.batch, rows.n_rows))
    stays_compact = rows.bk.mutable and not rows.bk.narrows_results()

    def job(bk: Backend) -> Solution:
        task = Task.on_rows(rows._replace(bk=bk), basis, None, problem.rounding(bk))
        task = task.with_penalties(*options.penalties(()))
        solution = solve_windows(task, windows, design, least)
        return solution if stays_compact else pick_repeating(solution, range(count), bk)

    solution = run_within_memory(rows.bk, job, basis.size, refuse_gradient="`rolling`")
    fitted = as_fitted(problem, rows.bk, solution, basis, options._replace(min_obs=1))
    keys = index_keys(problem.frames or {}) + keys
    fitted = fitted._replace(previous=windows.previous(), row_keys=tuple(keys))
    fitted = fitted if errors in PLAIN_ERRORS else fitted.whole()

    def products(bk: Backend) -> ScoreSums:
        each = in_windows(rows._replace(bk=bk), windows, np.arange(count))
        return score_products(
            each, fitted.solution, basis, score_kind(errors, problem._replace(times=None))
        )

    dims = dims and dims.rolling(coords_of(given_y, [dims.rows]))
    return model_with_warnings(with_errors(fitted, errors, products).with_dims(dims))
