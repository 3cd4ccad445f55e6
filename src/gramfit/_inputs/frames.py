"""Data frames and series, read through narwhals."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from gramfit._inputs.arrays import as_values
from gramfit._inputs.labels import Coded, code_objects
from gramfit._passes.operand import as_days
from gramfit._types import Data

_LOOKS_LIKE_A_NUMBER = re.compile(
    r"[\s$€£¥+\-\u2212(]*[.,]?\d[\d\s.,'_]*([eE][+-]?\d+)?[\s%$€£¥)]*"
)


class Categories(NamedTuple):
    """The labels that a column's codes stand for."""

    labels: tuple[str, ...]
    declared: tuple[str, ...]


class Table(NamedTuple):
    """Columns of a frame as one array, in which a category is its codes and a gap is NaN."""

    array: Any
    """(rows, columns)"""
    names: tuple[str, ...]
    categories: tuple[Categories | None, ...]
    rounding: tuple[float, ...]
    flags: tuple[int, ...] = ()
    """The boolean columns."""


def as_frame(name: str, data: Data) -> Any:
    """Return a narwhals frame or series, or None if `data` is neither."""
    if data is None or isinstance(data, np.ndarray | list | tuple | int | float):
        return None
    if compat.is_array_api_obj(data):
        return None
    import narwhals as nw

    if (arrow := sys.modules.get("pyarrow")) and isinstance(data, arrow.RecordBatch | arrow.Array):
        data = (
            arrow.table(data)
            if isinstance(data, arrow.RecordBatch)
            else arrow.chunked_array([data])
        )
    wrapped = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(
            f"`{name}` is a lazy frame. Collect it first, or feed it to an `Accumulator` in chunks."
        )
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def is_series(frame: Any) -> bool:
    """Tell a narwhals series from a frame."""
    return not hasattr(frame, "columns")


def column_names(frame: Any) -> list[str]:
    """Return the names of a frame's columns. That of an unnamed series is empty."""
    if is_series(frame):
        return ["" if frame.name is None else str(frame.name)]
    names = [str(column) for column in frame.columns]
    if len(set(names)) < len(names):
        raise ValueError(f"A frame's columns must have different names, but they are {names[:20]}.")
    return names


def check_indexes(frames: Mapping[str, Any]) -> None:
    """Refuse pandas arguments whose rows would be paired wrongly by position."""
    present = {name: frame for name, frame in frames.items() if frame is not None}
    if len(present) < 2:
        return
    import narwhals as nw

    indexes = [(name, nw.maybe_get_index(frame)) for name, frame in present.items()]
    labelled = [(name, index) for name, index in indexes if index is not None]
    for name, index in labelled[1:]:
        first_name, first = labelled[0]
        if len(index) == len(first) and not index.equals(first):
            raise ValueError(
                f"`{first_name}` and `{name}` have different pandas indexes, so their rows may not "
                f"match. Align them, as in `{name}.loc[{first_name}.index]`, or pass "
                f"`{name}.to_numpy()` to pair rows by position."
            )


def _subject(name: str, column: str) -> str:
    return f"Column {column!r} of `{name}`" if column else f"`{name}`"


def _label(value: Any) -> str:
    # A category of whole numbers arrives as floats once it has a gap.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _refuse_numbers_as_text(name: str, column: str, labels: Sequence[str], codes: Any) -> None:
    numeric = np.array([bool(_LOOKS_LIKE_A_NUMBER.fullmatch(label)) for label in labels])
    if not numeric.any() or max(numeric.mean(), numeric[codes[codes >= 0]].mean()) < 0.5:
        return
    sample = labels[int(np.argmax(numeric))]
    for label in labels:
        try:
            float(label)
        except ValueError:
            sample = label
            break
    raise ValueError(
        f"{_subject(name, column)} looks like numbers but is text, such as {sample!r}. "
        "Read it as numbers (see your reader's options for missing values and decimal marks), "
        "or give it a categorical type if its values are labels."
    )


def code_series(series: Any) -> Coded:
    """Code a series. The labels are a list, in order of first appearance."""
    import narwhals as nw

    if series.implementation.is_pandas():
        codes, labels = series.to_native().factorize()
        return Coded(labels.tolist(), codes.astype(np.intp, copy=False))
    if series.implementation.is_polars() and series.dtype in (nw.String, nw.Categorical, nw.Enum):
        labels = series.drop_nulls().unique(maintain_order=True).cast(nw.String).to_list()
        codes = series.cast(nw.String).cast(nw.Enum(labels)).to_native().to_physical()
        return Coded(labels, codes.cast(int).fill_null(-1).to_numpy())
    return code_objects(series.to_list())


def _read_categories(name: str, column: str, series: Any, *, known: bool) -> tuple[Any, Categories]:
    import narwhals as nw

    values, codes = code_series(series)
    labels = tuple(map(_label, values))
    declared: Sequence[Any] = ()
    if series.dtype == nw.Enum:
        declared = series.dtype.categories
    elif series.dtype == nw.Categorical:
        # Only pandas lets users order plain categories. Elsewhere the order is one of arrival.
        if series.implementation.is_pandas():
            declared = getattr(series.to_native().dtype, "categories", ())
    elif not known:
        _refuse_numbers_as_text(name, column, labels, codes)
    return np.where(codes < 0, np.nan, codes), Categories(labels, tuple(map(_label, declared)))


def _holds_labels(series: Any) -> bool:
    import narwhals as nw

    if series.dtype == nw.Object:
        return any(isinstance(value, str) for value in series.to_list())
    return series.dtype in (nw.String, nw.Categorical, nw.Enum) and not series.is_null().all()


def _holds_booleans(series: Any) -> bool:
    import narwhals as nw

    if series.dtype != nw.Object:
        return bool(series.dtype == nw.Boolean)
    values = series.drop_nulls().to_list()
    return bool(values) and all(isinstance(value, bool | np.bool_) for value in values)


def series_to_numpy(series: Any) -> Any:
    """Return a series as an array, with dates as datetime64 in UTC."""
    import narwhals as nw

    if series.dtype == nw.Datetime and series.dtype.time_zone is not None:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return series.to_numpy()


def _read_numbers(column: str, series: Any) -> Any:
    import narwhals as nw

    if series.is_null().all() and not series.dtype.is_float():
        return np.full(len(series), np.nan)
    if series.dtype.is_nested():
        raise TypeError(f"`{column}` holds {series.dtype}. Split it into columns of numbers.")
    if series.dtype in (nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    array = as_values(column, series_to_numpy(series)).array
    return as_days(array) if array.dtype.kind in "mM" else array


def _matching(name: str, frame: Any, wanted: Sequence[str]) -> list[int]:
    names = column_names(frame)
    if is_series(frame) and names == [""] and len(wanted) == 1:
        return [0]
    if absent := [column for column in wanted if column not in names]:
        raise ValueError(
            f"`{name}` lacks the column{'s' * (len(absent) > 1)} {', '.join(map(repr, absent))}. "
            f"It has {names[:20]}{' and more' * (len(names) > 20)}."
        )
    place = {column: j for j, column in enumerate(names)}
    return [place[column] for column in wanted]


def _float_block(frame: Any) -> Any:
    """Return (rows, columns) if all are one type of float, with no copy where that can be done."""
    import narwhals as nw

    if frame.implementation.is_pandas():
        native = frame.to_native()
        types = {native.dtype} if is_series(frame) else set(native.dtypes)
        if types not in ({np.dtype(np.float64)}, {np.dtype(np.float32)}):
            return None
        block = native.to_numpy()
    else:
        types = {frame.dtype} if is_series(frame) else set(frame.schema.dtypes())
        if types not in ({nw.Float64()}, {nw.Float32()}):
            return None
        block = frame.to_numpy()
    return block[:, None] if block.ndim == 1 else block


def read_table(
    name: str,
    frame: Any,
    wanted: Sequence[str] | None = None,
    categorical: Sequence[bool] | bool | None = None,
) -> Table:
    """Read the `wanted` columns, or all. `categorical` says which are, or None to go by type."""
    names = column_names(frame)
    places = range(len(names)) if wanted is None else _matching(name, frame, wanted)
    if categorical is None or isinstance(categorical, bool):
        categorical = [categorical] * len(places)  # type: ignore[list-item]
    names = [names[j] for j in places]

    if not any(categorical) and list(places) == list(range(len(column_names(frame)))):
        block = _float_block(frame)
        if block is not None:
            eps = float(np.finfo(block.dtype).eps)
            return Table(block, tuple(names), (None,) * len(names), (eps,) * len(names))

    all_series = [frame] if is_series(frame) else list(frame.iter_columns())
    arrays, categories = [], []
    for j, column, is_category in zip(places, names, categorical, strict=True):
        series, found = all_series[j], None
        if is_category or _holds_labels(series):
            array, found = _read_categories(name, column, series, known=bool(is_category))
            if is_category is False:
                raise TypeError(
                    f"{_subject(name, column)} must hold numbers, but it holds labels "
                    f"such as {found.labels[0]!r}."
                )
        else:
            array = _read_numbers(f"{name}[{column!r}]" if column else name, series)
        arrays.append(array)
        categories.append(found)

    types = [array.dtype if array.dtype.kind == "f" else np.dtype(np.float64) for array in arrays]
    table = np.empty((len(arrays), len(frame)), np.result_type(np.float16, *set(types)))
    for j, array in enumerate(arrays):
        table[j] = array
    rounding = tuple(float(np.finfo(dtype).eps) for dtype in types)
    flags = tuple(k for k, j in enumerate(places) if _holds_booleans(all_series[j]))
    return Table(table.T, tuple(names), tuple(categories), rounding, flags)


def frame_like(frame: Any, array: Any, names: Sequence[str]) -> Data:
    """Return named columns (rows, columns) in the kind, column order and index of `frame`."""
    import narwhals as nw

    if not is_series(frame) and list(names) != column_names(frame):
        array = array[:, [names.index(name) for name in column_names(frame)]]
    if frame.implementation.is_pandas_like():
        native, library = frame.to_native(), nw.get_native_namespace(frame)
        if is_series(frame):
            return library.Series(array[:, 0], index=native.index, name=native.name, copy=False)
        return library.DataFrame(array, index=native.index, columns=native.columns, copy=False)
    columns = dict(zip(column_names(frame), array.T, strict=True))
    result = nw.from_dict(columns, backend=frame.implementation)
    if np.isnan(array).any():
        result = result.with_columns(nw.all().fill_nan(None))
    return (result[:, 0] if is_series(frame) else result).to_native()
