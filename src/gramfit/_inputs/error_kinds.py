"""The argument `errors`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._inputs.frames import as_frame, check_indexes, is_series
from gramfit._inputs.groups import code_groups, on_host
from gramfit._inputs.labels import code_array, subsets_by_code
from gramfit._inputs.options import check_integer
from gramfit._inputs.problem import Problem, rows_in_use
from gramfit._inputs.time_order import check_time_order
from gramfit._sums.clusters import Cells
from gramfit._types import Data

PLAIN_ERRORS = ("classic", "known")
"""The kinds that need no second pass over the rows."""
_NAMED = (*PLAIN_ERRORS, "HC0", "HC1", "HC2", "HC3")


@dataclass(frozen=True, eq=False)
class Cluster:
    """Standard errors that allow any correlation among rows of one label.

    Parameters
    ----------
    labels : array or series, shape (rows,)
        Every problem of a batch shares them.

    Examples
    --------
    >>> import gramfit as gf
    >>> errors = gf.Cluster(["a", "a", "b", "b", "c", "c"])
    >>> gf.fit(range(6), [1, 2, 5, 7, 6, 8], errors=errors).stderr.round(3)
    array([0.232])
    """

    labels: Data


@dataclass(frozen=True)
class NeweyWest:
    """Standard errors that allow correlation among nearby rows, with Bartlett's weights.

    Parameters
    ----------
    lags : int
        How many rows apart the noise may be correlated. Rows with missing values count too. With
        groups, only the rows of each group count.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.fit(range(6), [1, 2, 5, 7, 6, 8], errors=gf.NeweyWest(1)).stderr.round(3)
    array([0.135])
    """

    lags: int

    def __post_init__(self) -> None:
        check_integer("lags", self.lags, 0)


Errors = str | Cluster | NeweyWest


def describe_errors(errors: Any) -> str:
    """Check the argument, and return the words by which a model knows it."""
    if isinstance(errors, NeweyWest):
        return f"Newey-West, {errors.lags} lag{'' if errors.lags == 1 else 's'}"
    if isinstance(errors, Cluster):
        return "clustered"
    if not isinstance(errors, str) or errors not in _NAMED:
        raise ValueError(
            f"`errors` must be {', '.join(map(repr, _NAMED))}, `gf.Cluster(labels)` or "
            f"`gf.NeweyWest(lags)`, but it is {errors!r:.80}."
        )
    return errors


def cluster_cells(cluster: Cluster, problem: Problem) -> Cells:
    """Sort each problem's rows into its clusters."""
    rows, labels, n_rows = problem.rows, cluster.labels, problem.rows.x.operand.n_rows
    frame = as_frame("labels", labels)
    check_indexes({**(problem.frames or {}), "labels": frame})
    if frame is not None and not is_series(frame) and frame.shape[1] > 1:
        raise ValueError("`Cluster` takes one column of labels. Two-way clustering is not offered.")
    if isinstance(labels, str) or (
        shape := np.shape(labels)[: 1 if frame is not None else None]
    ) != (n_rows,):
        found = f"the text {labels!r}" if isinstance(labels, str) else f"of shape {shape}"
        raise ValueError(
            f"`Cluster` must give one label to each of the {n_rows:,} rows, but its labels are "
            f"{found}."
        )
    coded = code_groups(labels, frame, (n_rows,))
    if coded.has_gaps and (unlabelled := (coded.codes < 0) & _in_some_fit(problem)).any():
        raise ValueError(
            f"`Cluster` has no label at row {np.argmax(unlabelled)}. Give it one, or drop that row."
        )
    n_labels = len(coded.labels)
    if rows.subsets is None:
        cells = subsets_by_code(coded.codes, n_labels)
        return Cells(cells, np.zeros(rows.n_problems, np.intp), np.full(rows.n_problems, n_labels))
    n_groups = len(problem.groups)
    order, lengths = on_host(rows.subsets.order)[rows.subsets.starts[0] :], rows.subsets.lengths
    pairs = np.repeat(np.arange(n_groups) * n_labels, lengths[:n_groups]) + coded.codes[order].clip(
        0
    )
    coded = code_array(pairs)
    cells = subsets_by_code(coded.codes, len(coded.labels))
    counts = np.bincount(coded.labels // n_labels, minlength=n_groups)
    firsts, counts = (np.resize(a, rows.n_problems) for a in (np.cumsum(counts) - counts, counts))
    return Cells(cells._replace(order=order[cells.order]), firsts, counts)


def _in_some_fit(problem: Problem) -> Any:
    rows, n_rows = problem.rows, problem.rows.x.operand.n_rows
    in_use = rows_in_use(rows._replace(subsets=None, n_rows=n_rows), None)
    in_use = np.ones(n_rows, bool) if in_use is None else in_use.copy()
    if rows.subsets is not None:
        in_use[on_host(rows.subsets.order)[: rows.subsets.starts[0]]] = False
    return in_use


def score_kind(errors: Errors, problem: Problem) -> str | int | Cells:
    """Return the argument in the form that the second pass takes."""
    if isinstance(errors, Cluster):
        return cluster_cells(errors, problem)
    if not isinstance(errors, NeweyWest):
        return errors
    if errors.lags:
        # The estimate is the same for a series that runs backwards.
        check_time_order(problem, problem.rows.subsets, "`NeweyWest`", may_fall=True)
    return int(errors.lags)
