"""`cross_validate`."""

import numbers
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gramfit._api.fitting import fit_partial, fit_problem
from gramfit._inputs.limits import MAX_DEGREE
from gramfit._inputs.named import arranged
from gramfit._inputs.options import (
    ModelOptions,
    check_choice,
    check_flag,
    check_integer,
    check_non_negative,
)
from gramfit._inputs.problem import Problem, read_problem, row_numbers_in_use
from gramfit._inputs.splits import Folds, given_folds, k_folds
from gramfit._model.model import Model
from gramfit._model.outcomes import count_statuses, warn, warn_about
from gramfit._passes.progress import progress_bar
from gramfit._streams.validation import Grid, leave_one_out, score_folds
from gramfit._types import Array, Data

# Errors this close, relative to the variance of y, differ only by rounding.
_TIE = 1e-24
# A last step of the ridge that gains less than this share of the error has reached the floor.
_STILL_FALLING = 1e-3


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of `cross_validate`.

    Attributes
    ----------
    degrees : tuple of int
    ridges : tuple of float
        The candidates, as they were given.
    mse : array, shape (degrees, ridges)
        The mean over the folds of `fold_mse`. For leave-one-out, the rows' weights apply.
    fold_mse : array, shape (degrees, ridges, folds)
        The weighted mean squared error on each fold's test rows. A row whose level has no
        training row is not scored, and a fold with only such rows is NaN.
    degree : int
    ridge : float
        The pair with the least `mse`. A tie goes to the lowest degree.
    model : Model
        That pair, fitted on all the rows.
    """

    degrees: tuple[int, ...]
    ridges: tuple[float, ...]
    mse: Array
    fold_mse: Array
    degree: int
    ridge: float
    model: Model

    @property
    def at_edge(self) -> bool:
        """Whether the best ridge is the largest or the least of several, and is not 0."""
        low, high = min(self.ridges), max(self.ridges)
        return low < high and self.ridge > 0 and self.ridge in (low, high)

    def __repr__(self) -> str:
        best = (
            f"degree {self.degree}, ridge {self.ridge:g}"
            + " (at the edge of its grid)" * self.at_edge
        )
        return f"<CrossValidation: {best}, best of {len(self.degrees) * len(self.ridges)}>"


def _split(problem: Problem, folds: Any, *, shuffle: bool, seed: int | None) -> Folds:
    n_rows = problem.rows.n_rows
    if isinstance(folds, numbers.Number | str) or not (
        isinstance(folds, Iterable) or hasattr(folds, "split")
    ):
        return k_folds(folds, row_numbers_in_use(problem.rows), shuffle=shuffle, seed=seed)
    return given_folds(
        folds.split(np.empty((n_rows, 1))) if hasattr(folds, "split") else folds, n_rows
    )


def _candidates(name: str, values: Any) -> list[Any]:
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise ValueError(f"`{name}` is empty. Give at least one value to try.")
    return listed


def _best(scores: Any, degrees: list[int], tie: float) -> tuple[int, int]:
    """Return the place of the least score. A tie goes to the lowest degree."""
    if not np.isfinite(scores).any():
        raise ValueError(
            "No candidate has a finite error. Each fold needs training and test rows that count."
        )
    near = np.argwhere(scores <= np.nanmin(scores) + tie).tolist()
    row, column = min(near, key=lambda at: (degrees[at[0]], scores[at[0], at[1]]))
    return row, column


def cross_validate(
    X: Data,
    y: Data,
    degrees: Iterable[int] | None = None,
    ridges: Iterable[float] = (0.0,),
    folds: int | Iterable[tuple[Data, Data]] | Any = 5,
    shuffle: bool = True,
    seed: int | None = 0,
    *,
    intercept: bool = True,
    weights: Data = None,
    missing: Literal["raise", "omit"] = "raise",
    linear: Iterable[str | int] | str | int = (),
    terms: Iterable[Any] | None = None,
    standardize: bool = False,
    backend: str | None = None,
    progress: bool = False,
) -> CrossValidation:
    """Choose the degree and the ridge by cross-validation, from one pass over the rows.

    Parameters
    ----------
    X : array or frame, shape (rows, features)
    y : array, shape (rows,)
    degrees : sequence of int, optional
        The default is 1, 2 and 3. With `terms`, a degree keeps the terms up to it, and the
        default is to keep them all.
    ridges : sequence of float
        Every pair of these is tried.
    folds : int, "loo", (train, test) pairs of row numbers, or a scikit-learn splitter
        For a splitter that needs labels, pass `splitter.split(X, y, labels)`.
        A number gives the folds of `KFold(folds, shuffle=shuffle, random_state=seed)`,
        on the rows that count. "loo" leaves out each of those in turn, by its leverage.
    shuffle : bool, default True
    seed : int or None, default 0
        Used only if `folds` is a number.
    intercept, weights, missing, linear, terms, standardize, backend, progress
        As for `fit`. Each fold is standardized by its own training rows.

    Returns
    -------
    CrossValidation

    Warns
    -----
    FitWarning
        If a fit does not end well, or the error is still falling at an end of three ridges or more.

    Examples
    --------
    >>> import gramfit as gf
    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 50)
    >>> gf.cross_validate(x, 1 - x**2, degrees=[1, 2, 3]).degree
    2
    """
    options = ModelOptions.checked(1, intercept, 0.0, missing, linear, terms, standardize)
    if degrees is not None or terms is None:
        listed = _candidates("degrees", (1, 2, 3) if degrees is None else degrees)
        degrees = [check_integer("degree", degree, 0, MAX_DEGREE) for degree in listed]
    strengths = check_non_negative("ridges", _candidates("ridges", ridges)).ravel()
    X, y, weights, _, axis, dims = arranged(X, y, weights, None, None)
    problem = read_problem(
        X,
        y,
        weights=weights,
        axis=axis,
        omit=options.omit,
        intercept=options.intercept,
        fixed_origin=strengths.any() or options.fixes_origin,
        terms=options.terms,
        backend=backend,
    )
    if problem.batch:
        raise ValueError(
            f"`cross_validate` takes one problem, but `X` and `y` hold a batch of shape "
            f"{problem.batch}. Call it for each."
        )
    grid = Grid.of(options, degrees, strengths, problem.schema)
    size = grid.highest.basis(problem.schema).size
    with progress_bar(progress, 0) as bar:
        watched = problem._replace(rows=problem.rows._replace(progress=bar))
        if isinstance(folds, str):
            check_choice("folds", folds, ["loo"])
            scores = leave_one_out(watched, grid)
        else:
            scores = score_folds(
                watched,
                grid,
                _split(problem, folds, shuffle=check_flag("shuffle", shuffle), seed=seed),
            )
    bk, degrees = scores.bk, [each.degree for each in grid.each]
    with bk.scope():
        shares = scores.fold_weights / bk.xp.sum(scores.fold_weights)
        mse = bk.xp.sum(bk.xp.where(shares > 0, scores.errors, 0.0) * shares, axis=-1)
        table = bk.to_numpy(mse)
        row, column = _best(table, degrees, _TIE * bk.to_numpy(scores.variance)[0])
        mse, fold_mse = (
            errors * scores.y_scale * scores.y_scale for errors in (mse, scores.errors)
        )
    ridge = float(strengths[column])
    winner = grid.each[row]._replace(ridge=np.array(ridge) if ridge else None)
    if terms is None:
        with bk.scope(size):
            whole = scores.whole(winner.degree)
        best = fit_partial(whole, winner, problem)
    else:
        best = fit_problem(problem, winner._replace(degree=1))
    counts = Counter(count_statuses(best.solution.status, 1, bk))
    for status, count in scores.statuses:
        counts.update(count_statuses(status, count, bk))
    warn_about(counts, best, "fits")
    if scores.n_unscored:
        warn(
            f"{scores.n_unscored:,} test row{' was' if scores.n_unscored == 1 else 's were'} not "
            "scored, because no training row has the same level of a categorical column."
        )
    result = CrossValidation(
        tuple(degrees),
        tuple(strengths.tolist()),
        bk.publish(mse),
        bk.publish(fold_mse),
        winner.degree,
        ridge,
        Model(best.with_dims(dims)),
    )
    others = table[row, strengths != ridge]
    if (
        result.at_edge
        and len(others) > 1
        and np.nanmin(others) > (1 + _STILL_FALLING) * table[row, column]
    ):
        warn(f"The best ridge, {ridge:g}, is at the edge of its grid. Try some beyond it.")
    return result
