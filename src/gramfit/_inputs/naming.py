"""What a model remembers of its arguments only to present itself."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gramfit._inputs.frames import LIBRARIES, column_names, is_series

KEY_TYPES = {"Date", "Datetime", "Duration", "Categorical", "Enum", "Float32"}
KEY_TYPES |= {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}


class Naming(NamedTuple):
    """Plain values, which a file's header can hold."""

    response: str = ""
    library: str = ""
    """That of the first frame among the arguments."""
    keys: Sequence[Sequence[Any]] = ()
    """For each key of the groups: its name, that of its narwhals type, and the type's details."""


def _details(label: Any) -> list[Any]:
    if hasattr(label, "tz"):
        return [label.unit, label.tz and str(label.tz), "category"]
    return [label.freqstr] if hasattr(label, "freqstr") else []


def _key(name: str, series: Any) -> list[Any]:
    kind = type(series.dtype).__name__
    details = [
        getattr(series.dtype, d) for d in ("time_unit", "time_zone") if hasattr(series.dtype, d)
    ]
    if series.implementation.is_pandas() and kind not in KEY_TYPES - {"Categorical", "Enum"}:
        # pandas joins a category with its plain labels, but those must be of their own class.
        first = (
            (native := series.to_native()).iloc[int(native.notna().to_numpy().argmax())]
            if len(series)
            else None
        )
        return [name, type(first).__name__.replace("Timestamp", "Datetime"), *_details(first)]
    return [name, kind, *([list(series.dtype.categories)] if kind == "Enum" else details)]


def describe_keys(frame: Any) -> list[list[Any]]:
    """Return the name and type of each column of a narwhals frame or series."""
    each = [frame] if is_series(frame) else frame.iter_columns()
    return list(map(_key, column_names(frame), each, strict=True))


def naming_of(frames: Mapping[str, Any]) -> Naming:
    """Read the names from narwhals frames, which are None for other arguments."""
    if not (present := [frame for frame in frames.values() if frame is not None]):
        return Naming()
    y, groups, library = frames["y"], frames["groups"], str(present[0].implementation.value)
    keys = [] if groups is None else describe_keys(groups)
    response = column_names(y)[0] if y is not None and is_series(y) else ""
    return Naming(response, library if library in LIBRARIES else "", keys)
