"""`fit`."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from gramfit._api.fitting import fit_partial, fit_problem, with_errors
from gramfit._devices import HOST, Backend
from gramfit._inputs.coordinates import check_aligned
from gramfit._inputs.error_kinds import PLAIN_ERRORS, Cluster, Errors, describe_errors, score_kind
from gramfit._inputs.named import arranged
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Problem, read_problem
from gramfit._inputs.stored import in_blocks, is_lazy
from gramfit._model.fitted import Fitted
from gramfit._model.model import Model, model_with_warnings
from gramfit._passes.records import join_classes
from gramfit._solvers.descent.solver import GradientDescent
from gramfit._solvers.losses import Clip, Huber, Loss
from gramfit._solvers.sandwich import score_products
from gramfit._streams.partitions import Partitions
from gramfit._sums.scores import ScoreSums
from gramfit._types import Data, Indices


def _check_loss(loss: Any, errors: str, options: ModelOptions) -> None:
    if isinstance(loss, Huber) and options.lasso is not None:
        raise ValueError("Huber's loss does not take a lasso. Use a ridge, or `loss=gf.Clip()`.")
    if loss is not None and not isinstance(loss, Huber | Clip):
        raise TypeError(f"`loss` must be None, `gf.Huber()` or `gf.Clip()`, but it is {loss!r}.")
    if loss is not None and errors not in (PLAIN_ERRORS if isinstance(loss, Clip) else ["classic"]):
        raise ValueError(
            f"This kind of errors ({errors}) is not offered with this loss. Leave `errors` unset, "
            f"or refit with "
            "`weights=~model.outliers(X, y)` and no loss."
        )


def _errors_under(loss: Loss, errors: Errors) -> str:
    return "Huber" if isinstance(loss, Huber) else describe_errors(errors)


def _robustly(problem: Problem, options: ModelOptions, numbers: Indices, *, loss: Loss) -> Fitted:
    return fit_problem(problem, options, loss=loss, numbers=numbers).on(HOST)


def _robustly_by_blocks(parts: Partitions, loss: Loss, *, progress: bool) -> Fitted:
    """Fit each block of whole problems on its own, and put the results side by side."""
    fits: Sequence[Fitted]
    fits, numbers, labels = parts.map_problems(partial(_robustly, loss=loss), progress=progress)
    with HOST.scope():
        solution = join_classes([fitted.solution for fitted in fits], numbers, HOST)
    clipped_row_hashes = [
        fitted.clipped_row_hashes for fitted in fits if fitted.clipped_row_hashes is not None
    ]
    return fits[0]._replace(
        solution=solution,
        clipped_row_hashes=np.unique(np.concatenate(clipped_row_hashes))
        if clipped_row_hashes
        else None,
        **labels,
    )


def fit(
    X: Data,
    y: Data,
    degree: int = 1,
    *,
    intercept: bool = True,
    weights: Data = None,
    ridge: Data = 0.0,
    lasso: Data = 0.0,
    bounds: tuple[Data, Data] | None = None,
    missing: Literal["raise", "omit"] = "raise",
    axis: int | str | None = None,
    groups: Data = None,
    linear: Iterable[str | int] | str | int = (),
    terms: Iterable[Any] | None = None,
    standardize: bool = False,
    min_obs: int | None = None,
    errors: Errors = "classic",
    loss: Loss | None = None,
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
    lasso : float or array, default 0
        An L1 penalty, as scikit-learn's `Lasso(alpha)`. It adds
        ``2 * sum(weights) * lasso * sum(abs(coef))``, and broadcasts as `ridge` does.
    bounds : (lower, upper), optional
        Limits on `coef`. Each is None, a number, or one value for each term. ``(0, None)`` gives
        non-negative least squares. The intercept is always free.
    missing : {"raise", "omit"}
        Whether NaN is an error, or drops its row from the problems that it touches.
    axis : int or str, optional
        The rows axis of `y` if it is not the last, as 0 for (rows, targets). xarray arguments
        broadcast by name, and then this may name their dimension.
    groups : array or frame, shape (rows,) or (rows, keys), optional
        A label for each row of an unbatched `X`. Each label gets a fit of its own.
    linear : names or positions
        Features that enter once, with no powers or products. Booleans have only products.
    terms : sequence, optional
        The terms, in place of `degree`: names as in `Model.terms`, or tuples of columns, as in
        ``["area", "area^2", "town", ("town", "area")]``. Other columns are not read.
    standardize : bool, default False
        Put the penalties on the polynomial in z-scored features. `coef` stays in the user's units.
    min_obs : int, optional
        A problem with fewer rows is `Status.NO_DATA`.
    errors : {"classic", "known", "HC0", "HC1", "HC2", "HC3"}, Cluster or NeweyWest
        The kind of standard errors. "known" takes the weights as true inverse variances.
    loss : Huber or Clip, optional
        Resist outliers. Each problem is refitted with new weights until it has converged.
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
        Once, if any problem's `status` is not `Status.OK`. A batch may be partly `NO_DATA`.

    Examples
    --------
    >>> import gramfit as gf
    >>> model = gf.fit([0, 1, 2, 3], [1, 2, 5, 10], degree=2)
    >>> model.terms, model.predict([4]).round(9)
    (['x0', 'x0^2'], array([17.]))
    """
    options = ModelOptions.checked(
        degree, intercept, ridge, missing, linear, terms, standardize, min_obs, lasso, bounds
    )
    _check_loss(loss, describe_errors(errors), options)
    if solver is not None and not isinstance(solver, GradientDescent):
        raise TypeError(
            f"`solver` must be None or `gf.GradientDescent(...)`, but it is {solver!r}."
        )
    given_y = y
    X, y, weights, groups, axis, dims = arranged(X, y, weights, groups, axis)
    if solver is None and loss is None and isinstance(errors, str):
        X, y, weights = map(in_blocks, (X, y, weights))
    if any(map(is_lazy, (X, y, weights, groups))):
        if solver is not None:
            raise ValueError(
                "Dask arrays are read once and solved directly. Leave `solver` unset, or call "
                "`.compute()` on them."
            )
        whole_rows = loss is not None or not isinstance(errors, str)
        parts = Partitions(X, y, weights, groups, axis, options, backend, whole_rows=whole_rows)
        if loss is not None:
            fitted = _robustly_by_blocks(parts, loss, progress=progress)
            return model_with_warnings(
                fitted._replace(errors=_errors_under(loss, errors)).with_dims(dims)
            )
        fitted = fit_partial(parts.factor(progress=progress), options)
        again = partial(parts.score_products, fitted.solution, fitted.basis, fitted.groups, errors)
        return model_with_warnings(with_errors(fitted, errors, again).with_dims(dims))
    problem = read_problem(
        X,
        y,
        weights=weights,
        groups=groups,
        axis=axis,
        omit=options.omit,
        intercept=options.intercept,
        fixed_origin=options.fixes_origin,
        terms=options.terms,
        backend=backend,
        other_batches=options.batches,
    )
    if isinstance(errors, Cluster) and dims:
        check_aligned({"y": given_y, "labels": errors.labels}, dims.rows, None)
    kind = score_kind(errors, problem)
    is_plain = describe_errors(errors) in PLAIN_ERRORS
    fitted = fit_problem(
        problem, options, solver, loss=loss, progress=progress, may_absorb=is_plain
    )
    if loss is not None:
        return model_with_warnings(
            fitted._replace(errors=_errors_under(loss, errors)).with_dims(dims)
        )

    def products(bk: Backend) -> ScoreSums:
        return score_products(problem.rows._replace(bk=bk), fitted.solution, fitted.basis, kind)

    return model_with_warnings(with_errors(fitted, errors, products).with_dims(dims))
