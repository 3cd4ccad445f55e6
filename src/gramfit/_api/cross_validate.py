"""`cross_validate`."""

import numbers
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gramfit._api.fit import fit_partial
from gramfit._inputs.limits import check_memory
from gramfit._inputs.named import arranged
from gramfit._inputs.options import ModelOptions, check_flag, check_non_negative
from gramfit._inputs.problem import Problem, read_problem, rows_in_use
from gramfit._inputs.splits import Folds, given_folds, k_folds
from gramfit._model.fitted import count_statuses, warn_about
from gramfit._model.model import Model
from gramfit._passes.progress import progress_bar
from gramfit._streams.fold_fits import FoldFitter
from gramfit._streams.partial import Partial
from gramfit._types import Array, Data

# Errors this close, relative to the variance of y, differ only by rounding.
_MATRICES_PER_PIECE = 8
_TIE = 1e-24


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of `cross_validate`.

    Attributes
    ----------
    degrees : tuple of int
    ridges : tuple of float
        The candidates, as they were given.
    mse : array, shape (degrees, ridges)
        The mean over the folds of `fold_mse`.
    fold_mse : array, shape (degrees, ridges, folds)
        The weighted mean squared error on each fold's test rows.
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

    def __repr__(self) -> str:
        best = f"degree {self.degree}, ridge {self.ridge:g}"
        return f"<CrossValidation: {best}, best of {len(self.degrees) * len(self.ridges)}>"


def _split(problem: Problem, folds: Any, *, shuffle: bool, seed: int | None) -> Folds:
    n_rows = problem.rows.n_rows
    if isinstance(folds, numbers.Number | str) or not (
        isinstance(folds, Iterable) or hasattr(folds, "split")
    ):
        in_use = rows_in_use(problem.rows, None)
        rows = np.arange(n_rows) if in_use is None else np.flatnonzero(in_use)
        return k_folds(folds, rows, shuffle=shuffle, seed=seed)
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
    degrees: Iterable[int] = (1, 2, 3),
    ridges: Iterable[float] = (0.0,),
    folds: int | Iterable[tuple[Data, Data]] | Any = 5,
    shuffle: bool = True,
    seed: int | None = 0,
    *,
    intercept: bool = True,
    weights: Data = None,
    missing: Literal["raise", "omit"] = "raise",
    linear: Iterable[str | int] | str | int = (),
    backend: str | None = None,
    progress: bool = False,
) -> CrossValidation:
    """Choose the degree and the ridge by cross-validation, from one pass over the rows.

    Parameters
    ----------
    X : array or frame, shape (rows, features)
    y : array, shape (rows,)
    degrees : sequence of int
    ridges : sequence of float
        Every pair of these is tried.
    folds : int, or (train, test) pairs of row numbers, or a scikit-learn splitter
        For a splitter that needs labels, pass `splitter.split(X, y, labels)`.
        A number gives the folds of `KFold(folds, shuffle=shuffle, random_state=seed)`,
        on the rows that count.
    shuffle : bool, default True
    seed : int or None, default 0
        Used only if `folds` is a number.
    intercept, weights, missing, linear, backend, progress
        As for `fit`.

    Returns
    -------
    CrossValidation

    Examples
    --------
    >>> import gramfit as gf
    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 50)
    >>> gf.cross_validate(x, 1 - x**2, degrees=[1, 2, 3]).degree
    2
    """
    each = [
        ModelOptions.checked(d, intercept, 0.0, missing, linear)
        for d in _candidates("degrees", degrees)
    ]
    strengths = check_non_negative("ridges", _candidates("ridges", ridges)).ravel()
    highest = max(each, key=lambda options: options.degree)
    X, y, weights, _, axis, dims = arranged(X, y, weights, None, None)
    problem = read_problem(
        X,
        y,
        weights=weights,
        axis=axis,
        omit=highest.omit,
        intercept=highest.intercept,
        ridged=strengths.any(),
        backend=backend,
    )
    if problem.batch:
        raise ValueError(
            f"`cross_validate` takes one problem, but `X` and `y` hold a batch of shape "
            f"{problem.batch}. Call it for each."
        )
    basis = highest.basis(problem.schema)
    split = _split(problem, folds, shuffle=check_flag("shuffle", shuffle), seed=seed)
    n_pieces = len(split.pieces.lengths)
    check_memory(basis, 8 * basis.with_constant.size**2 * _MATRICES_PER_PIECE * n_pieces)
    with progress_bar(progress, 0) as bar:
        rows = problem.rows._replace(n_problems=n_pieces, progress=bar).in_subsets(split.pieces)
        pieces = Partial.of(problem._replace(rows=rows, batch=(n_pieces,)), highest)

    bk = pieces.bk
    with bk.scope(pieces.basis.size):
        fitter = FoldFitter(pieces, split, problem.rows)
        results = [fitter.errors(options.basis(problem.schema), strengths) for options in each]
        fold_mse = bk.xp.stack([errors for errors, _ in results])
        mse = bk.xp.mean(fold_mse, axis=-1)
        tie = _TIE * bk.to_numpy(fitter.variance)[0]
        row, column = _best(bk.to_numpy(mse), [options.degree for options in each], tie)
        mse, fold_mse = (errors * fitter.y_scale * fitter.y_scale for errors in (mse, fold_mse))
        whole = fitter.whole(each[row].degree)

    ridge = float(strengths[column])
    best = fit_partial(whole, each[row]._replace(ridge=np.array(ridge) if ridge else None), problem)
    counts = Counter(count_statuses(best.solution.status, 1, bk))
    for _, status in results:
        counts.update(count_statuses(status, len(split.test) * len(strengths), bk))
    warn_about(counts, best, "fits")
    return CrossValidation(
        tuple(options.degree for options in each),
        tuple(strengths.tolist()),
        bk.publish(mse),
        bk.publish(fold_mse),
        each[row].degree,
        ridge,
        Model(best.with_dims(dims)),
    )
