"""`cross_validate`."""

import numbers
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from gramfit._api.refitting import refit
from gramfit._devices import no_gradient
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
from gramfit._model.publishing import per_problem
from gramfit._passes.progress import progress_bar
from gramfit._streams.candidates import Grid, Scores
from gramfit._streams.validation import leave_one_out, score_folds
from gramfit._types import Array, Data, Indices

# Errors this close, relative to the variance of y, differ only by rounding.
_TIE = 1e-24
# A last step of the ridge that gains less than this share of the error has reached the floor.
_STILL_FALLING = 1e-3
# `mse` has an axis of lassos only if the caller passes another object than this one.
_NO_LASSO = (0.0,)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of `cross_validate`. Shapes write the batch as `...`.

    Attributes
    ----------
    degrees : tuple of int
    ridges, lassos : tuple of float
        The candidates, as they were given.
    mse : array, shape (..., degrees, ridges) or (..., degrees, ridges, lassos)
        The mean over the folds of `fold_mse`. For leave-one-out, the rows' weights apply. There is
        an axis of lassos only if `lassos` was given.
    fold_mse : array, with one more axis for the folds, or None
        The weighted mean squared error on each fold's test rows. A row whose level has no
        training row is not scored, and a fold with only such rows is NaN. Leave-one-out on a
        batch gives None in place of an array of over 2**25 values.
    degree : int, or a NumPy array of shape (...)
    ridge, lasso : float, or a NumPy array of shape (...)
        Each problem's candidate with the least `mse`. A tie goes to the lowest degree.
    model : Model
        Those candidates, fitted on all the rows. It has the terms of the highest degree that some
        problem chose. The other problems have coefficients of 0 for their extra terms.
    """

    degrees: tuple[int, ...]
    ridges: tuple[float, ...]
    mse: Array
    fold_mse: Array
    degree: Any
    ridge: Any
    model: Model
    lassos: tuple[float, ...] = _NO_LASSO
    lasso: Any = 0.0

    @property
    def at_edge(self) -> Any:
        """Whether a chosen penalty is the largest or the least of several, and is not 0: (...)."""
        found = _at_edge(self.ridge, self.ridges) | _at_edge(self.lasso, self.lassos)
        return found if np.ndim(found) else bool(found)

    def __repr__(self) -> str:
        count = len(self.degrees) * len(self.ridges) * len(self.lassos)
        if np.ndim(self.degree):
            return f"<CrossValidation: batch {self.degree.shape}, each the best of {count}>"
        best = f"degree {self.degree}, ridge {self.ridge:g}"
        best += f", lasso {self.lasso:g}" * any(self.lassos)
        best += " (at the edge of its grid)" * self.at_edge
        return f"<CrossValidation: {best}, best of {count}>"


def _at_edge(chosen: Any, tried: Any) -> Any:
    return (min(tried) < max(tried)) & (chosen > 0) & np.isin(chosen, [min(tried), max(tried)])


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


def _best(table: Any, degrees: Any, tie: Any) -> tuple[Indices, ...]:
    """Return the places (B,) of the least of the scores (degrees, ridges, lassos, B).

    A tie goes to the lowest degree.
    """
    if not np.isfinite(table).any():
        raise ValueError(
            "No candidate has a finite error. Each fold needs training and test rows that count, "
            "and a test row needs a training row with the same level of each categorical column."
        )
    scores = np.where(np.isnan(table), np.inf, table)
    is_near = scores <= scores.min(axis=(0, 1, 2)) + np.nan_to_num(tie)
    row = np.argmin(np.where(is_near.any(axis=(1, 2)), degrees[:, None], np.inf), axis=0)
    own = scores[row, ..., np.arange(len(row))].reshape(len(row), -1)
    return row, *np.unravel_index(np.argmin(own, axis=-1), table.shape[1:3])


def _warn_of_edges(table: Any, choices: tuple[Indices, ...], grid: Grid) -> None:
    """Warn where the error still falls at an end of three penalties or more."""
    (row, ridge, lasso), each = choices, np.arange(table.shape[-1])
    along = {"ridge": table[row, :, lasso, each], "lasso": table[row, ridge, :, each]}
    for (name, errors), tried, at in zip(along.items(), grid[2:4], choices[1:], strict=True):
        chosen = tried[at]
        others = np.where((tried != chosen[:, None]) & ~np.isnan(errors), errors, np.inf)
        is_falling = others.min(axis=-1) > (1 + _STILL_FALLING) * errors[each, at]
        if len(set(tried)) > 2 and (count := (_at_edge(chosen, tried) & is_falling).sum()):
            which = f", {chosen[0]:g}," if len(each) == 1 else f" of {count:,} problems"
            warn(f"The best {name}{which} is at the edge of its grid. Try some beyond it.")


def _published(errors: Array, scores: Scores, batch: tuple[int, ...], *, by_lasso: bool) -> Array:
    """Put errors (degrees, ridges, lassos, ..., B) in the units of y, with the batch in front."""
    with scores.bk.scope():
        errors = errors * scores.y_scale * scores.y_scale
        errors = errors if by_lasso else errors[:, :, 0, ...]
    return per_problem(errors, batch, scores.bk)


def cross_validate(
    X: Data,
    y: Data,
    degrees: Iterable[int] | None = None,
    ridges: Iterable[float] = (0.0,),
    folds: int | Iterable[tuple[Data, Data]] | Any = 5,
    shuffle: bool = True,
    seed: int | None = 0,
    *,
    lassos: Iterable[float] = _NO_LASSO,
    axis: int | str | None = None,
    intercept: bool = True,
    weights: Data = None,
    missing: Literal["raise", "omit"] = "raise",
    linear: Iterable[str | int] | str | int = (),
    terms: Iterable[Any] | None = None,
    standardize: bool = False,
    backend: str | None = None,
    progress: bool = False,
) -> CrossValidation:
    """Choose the degree and the penalties by cross-validation, for each problem of a batch.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features)
    y : array or frame, shape (..., rows)
        As for `fit`. All problems have the same folds.
    degrees : sequence of int, optional
        The default is 1, 2 and 3. With `terms`, a degree keeps the terms up to it, and the
        default is to keep them all.
    ridges, lassos : sequence of float
        Every combination of a degree, a ridge and a lasso is tried.
    folds : int, "loo", (train, test) pairs of row numbers, or a scikit-learn splitter
        For a splitter that needs labels, pass `splitter.split(X, y, labels)`.
        A number gives the folds of `KFold(folds, shuffle=shuffle, random_state=seed)`,
        on the rows that count. "loo" leaves out each of those in turn, by its leverage.
    shuffle : bool, default True
    seed : int or None, default 0
        Used only if `folds` is a number.
    axis, intercept, weights, missing, linear, terms, standardize, backend, progress
        As for `fit`. Each fold is standardized by its own training rows.

    Returns
    -------
    CrossValidation

    Warns
    -----
    FitWarning
        If a fit does not end well, or the error is still falling at an end of its grid.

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
    penalties = [
        check_non_negative(name, _candidates(name, values)).ravel()
        for name, values in (("ridges", ridges), ("lassos", lassos))
    ]
    X, y, weights, _, axis, dims = arranged(X, y, weights, None, axis)
    problem = read_problem(
        X,
        y,
        weights=weights,
        axis=axis,
        omit=options.omit,
        intercept=options.intercept,
        fixed_origin=any(each.any() for each in penalties) or options.fixes_origin,
        terms=options.terms,
        backend=backend,
    )
    grid, bk = (
        Grid.of(options, degrees, penalties[0], penalties[1], problem.schema),
        problem.rows.bk,
    )
    if bk.tracks_gradient:
        raise no_gradient("`cross_validate`")
    with progress_bar(progress, 0) as bar, bk.scope(grid.basis.size):
        watched = problem._replace(rows=problem.rows._replace(progress=bar))
        if isinstance(folds, str):
            check_choice("folds", folds, ["loo"])
            scores = leave_one_out(watched, grid)
        else:
            split = _split(problem, folds, shuffle=check_flag("shuffle", shuffle), seed=seed)
            scores = score_folds(watched, grid, split)
        mse, tried = scores.mean(), np.array([each.degree for each in grid.each])
        table = bk.to_numpy(mse)
        choices = _best(table, tried, _TIE * bk.to_numpy(scores.variance))
    chosen = [
        each[at].reshape(problem.batch)
        for each, at in zip((tried, *penalties), choices, strict=True)
    ]
    degree, ridge, lasso = (each if problem.batch else each.item() for each in chosen)

    best = refit(problem, grid, choices, scores.whole if terms is None else None)
    counts = Counter(count_statuses(best.solution.status, problem.rows.n_problems, bk))
    for status, count in scores.statuses:
        counts.update(count_statuses(status, count, bk))
    warn_about(counts, best, "problems" if problem.batch else "fits")
    if scores.n_unscored:
        warn(
            f"{scores.n_unscored:,} test row{' was' if scores.n_unscored == 1 else 's were'} not "
            "scored, because no training row has the same level of a categorical column."
        )
    _warn_of_edges(table, choices, grid)

    published = partial(
        _published, scores=scores, batch=problem.batch, by_lasso=lassos is not _NO_LASSO
    )
    return CrossValidation(
        tuple(tried.tolist()),
        tuple(grid.ridges.tolist()),
        published(mse),
        None if scores.is_pooled else published(scores.errors),
        degree,
        ridge,
        Model(best.with_dims(dims)),
        tuple(grid.lassos.tolist()),
        lasso,
    )
