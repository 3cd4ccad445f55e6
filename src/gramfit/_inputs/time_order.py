"""The check that rows are in time order, for the methods that take their order as time."""

import numpy as np

from gramfit._inputs.groups import on_host
from gramfit._inputs.problem import Problem, rows_in_use
from gramfit._passes.operand import as_days
from gramfit._passes.rows import Subsets


def check_time_order(
    problem: Problem, groups: Subsets | None, what: str, *, may_fall: bool
) -> None:
    """Raise if X has one column of dates, and they are out of order within a series."""
    if problem.times is None:
        return
    name, times = problem.times
    times = (as_days(times) if times.dtype.kind == "M" else times).reshape(
        -1, n_rows := times.shape[-1]
    )
    in_use = rows_in_use(problem.rows._replace(subsets=None, n_rows=n_rows), None)
    order, series = np.arange(n_rows), np.zeros(n_rows, np.intp)
    if groups is not None and groups.order is not None:
        order, series = (
            on_host(groups.order),
            np.searchsorted(np.unique(groups.starts), order, "right"),
        )
        order, series = order[series > 0], series[series > 0]
    # Each row of a batch is a series too.
    problems, places = np.nonzero(~np.isnan(times[:, order]) & (in_use is None or in_use[order]))
    series, rows = problems * (n_rows + 1) + series[places], order[places]
    steps = np.where(np.diff(series) == 0, np.diff(times[problems, rows]), 0)
    falls = np.flatnonzero(steps < 0)
    if may_fall:
        falls = falls[np.isin(series[falls], series[:-1][steps > 0])]
    if len(falls):
        raise ValueError(
            f"{what} takes the rows to be in time order, but the dates in column {name!r} of `X` "
            f"go back at row {rows[falls[0] + 1]}. Sort the rows by date, or pass `groups=` if "
            "they hold several series. If this column is not the time, convert it to numbers."
        )
