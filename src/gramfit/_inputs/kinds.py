"""What a column's numbers stand for. Those of one kind mean nothing to a model of another."""

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

NUMBERS, DATES, ZONED_DATES, DURATIONS = "numbers", "dates", "dates with a zone", "durations"
UNKNOWN = ""
"""The kind of a column with no values, or of a model that did not record one."""
# Days since 1970 are good to 0.3 microseconds, which is 4e-6 of this many days.
_SHORTEST_SPAN = 1e-6
_USUAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


class Response(NamedTuple):
    """What a model remembers of y."""

    kind: str = UNKNOWN
    bits: int = 32
    """The least width of its predictions."""


def is_moment(kind: type) -> bool:
    """Tell whether a class holds dates, as Python's, NumPy's, cftime's and pandas' periods do."""
    return (
        issubclass(kind, datetime.date | np.datetime64)
        or hasattr(kind, "calendar")
        or hasattr(kind, "start_time")
    )


def as_moment(value: Any) -> tuple[Any, str]:
    """Return a date in a form that NumPy takes, in UTC if it has a zone, and its kind."""
    if not is_moment(type(value)):
        raise TypeError(f"{value!r} is among its dates")
    if calendar := getattr(value, "calendar", None):
        epoch = value.replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
        kind = DATES if calendar in _USUAL_CALENDARS else f"dates of the {calendar} calendar"
        return np.datetime64(0, "us") + np.timedelta64(value - epoch), kind
    value = getattr(value, "start_time", value)
    kind = DATES if getattr(value, "tzinfo", None) is None else ZONED_DATES
    if hasattr(value, "to_datetime64"):
        return value.to_datetime64(), kind
    return (value if kind == DATES else value.astimezone(datetime.UTC).replace(tzinfo=None)), kind


def kind_of_array(container: Any, dtype: Any = None) -> str:
    """Name the kind of an array by its type, or by the unit that its container has."""
    if dtype is not None and dtype.kind in "mM":
        return DATES if dtype.kind == "M" else DURATIONS
    unit = getattr(container, "unit", None) or getattr(container, "units", None)
    # Text under these names is only a note, as in a netCDF file.
    is_unit = (
        unit is not None and not isinstance(unit, str) and str(unit) not in ("", "dimensionless")
    )
    return f"quantities in {unit}" if is_unit else NUMBERS


def check_kinds(
    subjects: Sequence[str], found: Sequence[str], fitted: Sequence[str], where: str = "in the fit"
) -> None:
    """Raise unless each column is of the kind that it was before."""
    for subject, ours, theirs in zip(subjects, found, fitted, strict=True):
        if ours and theirs and ours != theirs:
            raise TypeError(
                f"{subject} holds {ours}, but there were {theirs} {where}. Convert it to {theirs}."
            )


def check_dates_differ(column: str, span: float) -> None:
    """Raise if dates, which lie within `span` days, are too close for days since 1970."""
    if 0 < span < _SHORTEST_SPAN:
        raise ValueError(
            f"The dates in column {column!r} of `X` span {span * 86_400:.3g} seconds, which is too "
            "fine to count from 1970, as this call must. Subtract the start, and pass durations."
        )
