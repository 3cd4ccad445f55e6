"""The textbook steps. They take the design matrix as it is given, and add no column to it."""

from typing import Any, NamedTuple

import numpy as np

from gramfit._api.fitting import fit_problem
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, run_within_memory
from gramfit._inputs.arrays import Values, is_labelled
from gramfit._inputs.batches import flat_over
from gramfit._inputs.coordinates import check_coordinates
from gramfit._inputs.features import Features, read_features
from gramfit._inputs.frames import as_frame, check_indexes
from gramfit._inputs.limits import check_result
from gramfit._inputs.options import ModelOptions, check_integer, check_non_negative, check_seed
from gramfit._inputs.problem import Problem, read_numbers, read_problem
from gramfit._inputs.schema import Schema
from gramfit._model.model import model_with_warnings, plain_coefficients
from gramfit._model.outcomes import warn
from gramfit._model.publishing import per_problem
from gramfit._passes.operand import broadcast_ids
from gramfit._passes.records import pick
from gramfit._passes.tiling import count_present
from gramfit._solvers.descent.textbook import History, run_textbook
from gramfit._solvers.task import Task
from gramfit._sums.finite import check_if_spoilt
from gramfit._sums.residuals import residual_squares
from gramfit._sums.scaling import no_scaling
from gramfit._types import Array, Data

_AS_GIVEN = ModelOptions(degree=1, intercept=False, ridge=None, omit=False, linear=())


class _Start(NamedTuple):
    """A design with coefficients to try on it."""

    problem: Problem
    basis: Basis
    beta: Values
    """(..., terms)"""
    is_column: bool

    def flat_beta(self, bk: Backend) -> Array:
        """Return the coefficients as the engine takes them: (terms, 1 or B)."""
        beta = bk.floats(bk.receive(self.beta.array, self.beta.source))
        if self.beta.mask is not None or not bk.to_numpy(bk.xp.all(bk.xp.isfinite(beta))):
            raise ValueError("`beta` must be finite, but it holds NaN, infinity or a masked value.")
        flat = bk.xp.reshape(beta, (-1, self.basis.size)).T
        return pick(flat, broadcast_ids(self.beta.shape[:-1], self.problem.batch), bk)


def _read_start(
    X: Data,
    y: Data,
    beta: Data,
    axis: int | None,
    alpha_shape: tuple[int, ...] = (),
    backend: str | None = None,
) -> _Start:
    check_coordinates({"X": X, "y": y, "beta": beta if is_labelled(beta) else None})
    features = read_features(X, numbers_only=True)
    labels = getattr(beta, "index", None)
    if hasattr(beta, "loc") and set(map(str, labels)) == set(features.schema.names):  # type: ignore[arg-type]
        # A pandas series that names the columns is matched to them by name.
        beta = beta.rename(index=str).loc[features.schema.names]
    given = read_numbers("beta", beta, as_frame("beta", beta))
    n_terms = features.values.shape[-1]
    is_column = given.shape[-2:] == (n_terms, 1) and (n_terms > 1 or len(given.shape) == 2)
    values = given.indexed((..., 0)) if is_column else given
    if values.shape[-1:] != (n_terms,):
        raise ValueError(
            f"`beta` has shape {given.shape}, but `X` has shape {features.given_shape}, so it must "
            f"be (..., {n_terms}) or ({n_terms}, 1). For a column of ones, use `add_intercept`."
        )
    batches = {f"`beta` of shape {given.shape}": values.shape[:-1], "`alpha`": alpha_shape}
    problem = read_problem(
        features, y, axis=axis, backend=backend, other_batches=batches, also_placed=values
    )
    return _Start(problem, _AS_GIVEN.basis(problem.schema), values, is_column)


def compute_cost(X: Data, y: Data, beta: Data, *, axis: int | None = None) -> Array:
    """Return ``sum((X @ beta - y)**2) / (2 * rows)``.

    Parameters
    ----------
    X : array, shape (..., rows, terms)
    y : array, shape (..., rows) or (rows, 1)
    beta : array, shape (..., terms) or (terms, 1)
    axis : int, optional
        The rows axis of `y`, if it is not the last.

    Returns
    -------
    array, shape (...)

    Examples
    --------
    >>> import gramfit as gf
    >>> print(gf.compute_cost([[1, 0], [1, 1]], [1, 3], beta=[1, 0]))
    1.0
    """
    start = _read_start(X, y, beta, axis)

    def job(bk: Backend) -> Array:
        rows, basis = start.problem.rows._replace(bk=bk), start.basis
        rss = residual_squares(rows, no_scaling(basis, bk), start.flat_beta(bk), basis)
        check_if_spoilt(rows, rss)
        return rss / (2 * bk.floats(count_present(rows)))

    bk = start.problem.rows.bk
    return per_problem(run_within_memory(bk, job), start.problem.batch, bk)


def _warn_if_diverged(history: History, alpha: Any, count: int, bk: Backend, *, mini: bool) -> None:
    diverged = np.broadcast_to(bk.to_numpy(history.diverged), count)
    if not diverged.any():
        return
    stable = np.broadcast_to(bk.to_numpy(history.stable_rate), count)[diverged].min()
    where = "" if count == 1 else f" in {diverged.sum():,} of {count:,} problems"
    rate = np.broadcast_to(alpha, count)[diverged].min()
    warn(
        f"Gradient descent diverges{where} at alpha={rate:g}. The largest stable rate is "
        f"{stable:.6g}{' for full batches, and less for mini-batches' * mini}. "
        "Lower `alpha`, or normalize the features."
    )


def gradient_descent(
    X: Data,
    y: Data,
    beta: Data,
    alpha: Data,
    num_iters: int,
    batch_size: int | None = None,
    seed: int | None = None,
    *,
    axis: int | None = None,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Repeat ``beta -= alpha / rows * X.T @ (X @ beta - y)``.

    Full-batch descent gives that loop's results to rounding, but reads the rows only once
    wherever that is cheaper.

    Parameters
    ----------
    X : array, shape (..., rows, terms)
    y : array, shape (..., rows) or (rows, 1)
    beta : array, shape (..., terms) or (terms, 1)
        Where to start. It is not changed.
    alpha : float or array, shape (...)
        The learning rate. An array broadcasts against the batch, to compare several.
    num_iters : int
        The number of steps, or of epochs if there are mini-batches.
    batch_size : int, optional
        Rows per step. Each epoch shuffles them afresh.
    seed : int, optional
        Makes the shuffling repeatable, and the same on every backend.
    axis : int, optional
        The rows axis of `y`, if it is not the last.
    backend : str, optional
        Where to work, as for `fit`.

    Returns
    -------
    beta : array, shape (..., terms), or (..., terms, 1) if a column was given
    costs : array, shape (..., num_iters)
        `compute_cost` after each step or epoch.

    Warns
    -----
    FitWarning
        If a rate diverges. It names the largest stable rate.

    Examples
    --------
    >>> import gramfit as gf
    >>> beta, costs = gf.gradient_descent([[1, -1], [1, 1]], [1, 5], [0, 0], 0.5, 60)
    >>> beta.round(9), costs.shape
    (array([3., 2.]), (60,))
    """
    rates = check_non_negative("alpha", alpha)
    n_steps, seed = check_integer("num_iters", num_iters, 0), check_seed(seed)
    if batch_size is not None:
        batch_size = check_integer("batch_size", batch_size, 1)
    start = _read_start(X, y, beta, axis, rates.shape, backend)
    problem, batch = start.problem, start.problem.batch
    count, rates = problem.rows.n_problems, flat_over(rates, batch)
    check_result(start.basis, 8 * count * n_steps, f"the costs of {n_steps:,} steps")

    def job(bk: Backend) -> History:
        task = Task.on_rows(problem.rows._replace(bk=bk), start.basis, None, problem.rounding(bk))
        return run_textbook(
            task, start.flat_beta(bk), bk.constant(rates), n_steps, batch_size, seed
        )

    bk = problem.rows.bk
    history = run_within_memory(bk, job, start.basis.size, refuse_gradient="`gradient_descent`")
    _warn_if_diverged(history, rates, count, bk, mini=batch_size is not None)
    final = per_problem(history.beta, batch, bk)
    return final[..., None] if start.is_column else final, per_problem(history.costs, batch, bk)


def normal_equation(
    X: Data, y: Data, *, axis: int | None = None, backend: str | None = None
) -> Array:
    """Return the `beta` that minimizes ``sum((X @ beta - y)**2)``, as accurately as `fit` does.

    Parameters
    ----------
    X : array, shape (..., rows, terms)
    y : array, shape (..., rows) or (rows, 1)
    axis : int, optional
        The rows axis of `y`, if it is not the last.
    backend : str, optional
        Where to work, as for `fit`.

    Returns
    -------
    array, shape (..., terms), or (..., terms, 1) if `y` is a column
        It holds 0 for a column that the earlier ones already give.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.normal_equation([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).round(9)
    array([1., 2.])
    """
    check_coordinates({"X": X, "y": y})
    problem = read_problem(read_features(X, numbers_only=True), y, axis=axis, backend=backend)
    beta = plain_coefficients(model_with_warnings(fit_problem(problem, _AS_GIVEN, needs_r2=False)))
    return beta[..., None] if problem.layout.column else beta


def coefficients(x: Data, y: Data) -> tuple[Array, Array]:
    """Return the line's ``b0 = mean(y) - b1 * mean(x)`` and ``b1 = Sxy / Sxx``.

    Parameters
    ----------
    x, y : array, shape (..., rows), or both (rows, 1)
        Leading axes broadcast.

    Returns
    -------
    b0, b1 : array, shape (...)

    Examples
    --------
    >>> import gramfit as gf
    >>> b0, b1 = gf.coefficients([0, 1, 2], [1, 3, 5])
    >>> print(f"{b0:g} + {b1:g} x")
    1 + 2 x
    """
    frames = {"x": as_frame("x", x), "y": as_frame("y", y)}
    check_indexes(frames)
    check_coordinates({"x": x, "y": y})
    xs, ys = read_numbers("x", x, frames["x"]), read_numbers("y", y, frames["y"])
    # The rows of a frame are on its first axis.
    xs, ys = (
        v.with_last(0) if frames[v.name] is not None and v.shape[1:] > (1,) else v for v in (xs, ys)
    )
    if xs.shape == ys.shape and xs.shape[1:] == (1,):
        xs, ys = xs.indexed((..., 0)), ys.indexed((..., 0))
    if not xs.shape or xs.shape[-1:] != ys.shape[-1:]:
        raise ValueError(
            f"`x` has shape {xs.shape} and `y` has shape {ys.shape}, but their last axes must hold "
            "the same rows. `a[:, 0]` makes a column a vector."
        )
    features = Features(xs.indexed((..., None)), Schema(1), (*xs.shape, 1))
    line = model_with_warnings(
        fit_problem(read_problem(features, ys, axis=-1), _AS_GIVEN._replace(intercept=True))
    )
    slope = line.coef[..., 0]
    return line.intercept, slope if slope.ndim else slope[()]
