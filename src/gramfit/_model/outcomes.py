"""How a fit ended, in words."""

import inspect
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gramfit._devices import HOST, Backend
from gramfit._model.fitted import Fitted, dropped_terms
from gramfit._model.inference import in_user_units, unestimable_terms
from gramfit._status import FitWarning, Status
from gramfit._types import Array
from gramfit.kernels._algebra import product, safe_norm, stack_rows, transposed

_PACKAGE = str(Path(__file__).parents[1])
_MOST_NAMES = 8
_ABOVE_ROUNDING = 100
_MEANING = {
    Status.NO_DATA: "no rows, or fewer than `min_obs`, so the coefficients are NaN",
    Status.INACCURATE: (
        "rounding may have changed the answer. Lower the degree, rescale the data, or remove "
        "extreme values. For a stream, try fitting the rows in memory"
    ),
}


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the user's own call."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def count_statuses(status: Array, count: int, bk: Backend = HOST) -> dict[Status, int]:
    """Count the problems of each status that occurs."""
    with bk.scope():
        codes = bk.read_nonzero(status)[1]
    if not len(codes):
        return {Status.OK: count}
    counts = np.bincount(codes) * (count // status.shape[0])
    counts[Status.OK] = count - counts.sum()
    return {Status(code): int(n) for code, n in enumerate(counts) if n}


def printable(text: str) -> str:
    """Keep a name from moving the cursor or breaking a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _listed(names: Sequence[str], marked: Array, bk: Backend) -> str:
    """List the names that some problem marks: (names, B)."""
    found = np.flatnonzero(bk.to_numpy(bk.xp.any(marked, axis=-1))).tolist()
    more = f" and {len(found) - _MOST_NAMES:,} more" * (len(found) > _MOST_NAMES)
    return ", ".join(printable(names[k]) for k in found[:_MOST_NAMES]) + more


def _dependent_columns(fitted: Fitted) -> str:
    """List every column that takes part in a dependence among the terms."""
    bk, xp, schema = fitted.bk, fitted.bk.xp, fitted.schema
    if fitted.solution.collinear.null_vector is None:
        return ""
    ids = np.flatnonzero(bk.to_numpy(xp.any(fitted.solution.collinear.dropped, axis=0)))
    solution = fitted.select(ids).solution
    assert solution.collinear.null_vector is not None
    # A few random sums of the rows of `inv_cholesky` give each standard error closely enough.
    random = np.random.default_rng(0).normal(size=(solution.inv_cholesky.shape[0], 4, 1))
    sketch = product(transposed(solution.inv_cholesky, xp), bk.constant(random), xp)
    both = stack_rows([solution.collinear.null_vector[None, ...], transposed(sketch, xp)], xp)
    both = transposed(in_user_units(transposed(both, xp), fitted._replace(solution=solution)), xp)
    null, errors = xp.abs(both[0, ...]), safe_norm(both[1:, ...], xp)
    is_involved = bk.to_numpy(xp.any(null > _ABOVE_ROUNDING * errors, axis=-1))
    features = fitted.basis.factors[is_involved]
    marked = [[np.isin(features, own).any()] for own in schema.features_of()]
    return _listed(schema.names, np.array(marked), HOST)


def why_deficient(fitted: Fitted) -> str:
    """Name the terms that some problem dropped, and the columns that depend on each other."""
    # With a size, the scope keeps BLAS from starting threads that would spin into the next call.
    with fitted.bk.scope(fitted.basis.size):
        terms = _listed(fitted.terms, dropped_terms(fitted, absent=False), fitted.bk)
        if not terms:
            return "the rows do not determine all the coefficients"
        columns = _dependent_columns(fitted)
    found = (
        f"terms that are collinear with earlier ones were dropped, and are NaN in `coef`: {terms}"
    )
    if not columns:
        return found
    return (
        f"{found}. The dependence involves these columns, whose coefficients change with the "
        f"choice of terms to drop: {columns}"
    )


def why_unestimable(fitted: Fitted) -> str:
    """Name the terms whose robust standard errors are NaN, or return nothing if none is."""
    if fitted.solution.robust.unestimable is None:
        return ""
    with fitted.bk.scope():
        terms = _listed(["intercept", *fitted.terms], unestimable_terms(fitted), fitted.bk)
    unit = "row" if fitted.solution.robust.n_clusters is None else "cluster"
    return terms and (
        f"The residuals cannot estimate the standard errors of some terms, so those are NaN: "
        f"{terms}. Each of them depends on a {unit} that has a parameter of its own."
    )


def _why_unconverged(fitted: Fitted) -> str:
    if (
        fitted.solution.exact.constrained_coef is not None
        and fitted.solution.outliers.bounds is None
    ):
        return "the optimality conditions were not met. Centre and scale the features"
    if fitted.solution.outliers.robust_scale is not None:
        return "the weights of Huber's loss kept changing. Try a larger `threshold`"
    if fitted.solution.outliers.bounds is not None:
        return (
            "clipping removed most of the rows, or all the variation in `y`. Use a larger `sigma`, "
            "or no loss if `y` has few distinct values"
        )
    return "descent missed `tol`. Raise `max_iter`, or leave `learning_rate` unset"


def _meaning(status: Status, fitted: Fitted) -> str:
    if status == Status.NOT_CONVERGED:
        return _why_unconverged(fitted)
    return _MEANING.get(status) or why_deficient(fitted)


def warn_about(counts: dict[Status, int], fitted: Fitted, what: str = "problems") -> None:
    """Warn once for all the problems of a call that did not end well."""
    total = sum(counts.values())
    subject = "The fit is" if total == 1 else f"{{:,}} of {total:,} {what} ended"
    found = [
        f"{subject.format(n)} {status.name}: {_meaning(status, fitted)}."
        for status, n in counts.items()
        # Empty problems are usual in a batch, as the sea is on a map of the land.
        if status != Status.OK and (status != Status.NO_DATA or n == total or what != "problems")
    ]
    if message := " ".join(filter(None, [*found, why_unestimable(fitted)])):
        warn(message)
