"""How a fit ended, in words."""

import inspect
import warnings
from pathlib import Path

import numpy as np

from gramfit._devices import HOST, Backend
from gramfit._model.fitted import Fitted, dropped_terms
from gramfit._status import FitWarning, Status
from gramfit._types import Array

_PACKAGE = str(Path(__file__).parents[1])
_MOST_NAMES = 8
_MEANING = {
    Status.NO_DATA: "no rows, or fewer than `min_obs`, so the coefficients are NaN",
    Status.NOT_CONVERGED: (
        "descent missed `tol` (raise `max_iter` or leave `learning_rate` unset), or a robust fit "
        "did not settle"
    ),
    Status.INACCURATE: (
        "float arithmetic cannot hold this answer; lower the degree, rescale the data, or remove "
        "wild values. A stream may fit better in memory"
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


def why_deficient(fitted: Fitted) -> str:
    """Say what became of dependent terms, and name those that some problem dropped."""
    with fitted.bk.scope():
        dropped = np.flatnonzero(
            fitted.bk.to_numpy(fitted.bk.xp.any(dropped_terms(fitted, absent=False), axis=-1))
        )
    if not len(dropped):
        return "the rows do not determine all the coefficients"
    names = fitted.terms
    listed = ", ".join(printable(names[k]) for k in dropped[:_MOST_NAMES])
    more = f" and {len(dropped) - _MOST_NAMES:,} more" * (len(dropped) > _MOST_NAMES)
    return (
        f"terms that earlier ones already give were dropped, and are NaN in `coef`: {listed}{more}"
    )


def warn_about(counts: dict[Status, int], fitted: Fitted, what: str = "problems") -> None:
    """Warn once for all the problems of a call that did not end well."""
    total = sum(counts.values())
    subject = "The fit is" if total == 1 else f"{{:,}} of {total:,} {what} ended"
    found = [
        f"{subject.format(n)} {status.name}: {_MEANING.get(status) or why_deficient(fitted)}."
        for status, n in counts.items()
        # Empty problems are usual in a batch, as the sea is on a map of the land.
        if status != Status.OK and (status != Status.NO_DATA or n == total or what != "problems")
    ]
    if found:
        warn(" ".join(found))
