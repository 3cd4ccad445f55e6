"""Data frames and series, read through narwhals."""

import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from gramfit._inputs.arrays import as_values, mask_of
from gramfit._inputs.coordinates import check_coordinates
from gramfit._inputs.kinds import NUMBERS, UNKNOWN, ZONED_DATES, kind_of_array
from gramfit._inputs.labels import Coded, code_objects
from gramfit._inputs.text import refuse_unparsed
from gramfit._passes.operand import Columns, as_days
from gramfit._types import Data

LIBRARIES = ("pandas", "polars", "pyarrow")
# With fewer rows, copying the columns together costs less than reading them one by one.
WORTH_KEEPING_APART = 2**16


class Categories(NamedTuple):
    """The labels that a column's codes stand for."""

    labels: tuple[str, ...]
    declared: tuple[str, ...]
    is_text: bool
    """Whether its type leaves open that it is a category."""


class Table(NamedTuple):
    """Columns of a frame as numbers. A category is its codes, and a missing value is NaN."""

    array: Any
    """(rows, columns): a NumPy array, or `Columns` if they are not one block of memory."""
    names: tuple[str, ...]
    categories: tuple[Categories | None, ...]
    rounding: tuple[float, ...]
    kinds: tuple[str, ...]
    booleans: tuple[int, ...] = ()
    """The boolean columns."""
    dates: tuple[tuple[int, Any], ...] = ()
    """The place and the exact values of each column of dates."""


def _in_usual_types(data: Data) -> Data:
    """Convert what narwhals, or the library itself, cannot work on."""
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if pandas and isinstance(data, pandas.Series | pandas.DataFrame):
        types = [data.dtype] if data.ndim == 1 else data.dtypes.tolist()
        swapped = [isinstance(dtype, np.dtype) and not dtype.isnative for dtype in types]
        if not any(swapped):
            return data
        native = [t.newbyteorder("=") if s else t for t, s in zip(types, swapped, strict=True)]
        return data.astype(native[0] if data.ndim == 1 else dict(zip(data, native, strict=True)))
    if arrow and isinstance(data, arrow.Array | arrow.ChunkedArray):
        data = arrow.chunked_array([data]) if isinstance(data, arrow.Array) else data
        return data.cast(arrow.large_string()) if data.type == arrow.string_view() else data
    if arrow and isinstance(data, arrow.RecordBatch | arrow.Table):
        return arrow.table([*map(_in_usual_types, data.columns)], names=data.column_names)
    return data


def rows_as_frame(data: Data, names: Sequence[str]) -> Data:
    """Turn a dict of columns or of one row's values, or a row of a pandas frame, into a frame."""
    is_row = hasattr(data, "to_frame") and hasattr(data, "loc") and len(data) < 10_000
    if is_row and set(names) <= set(map(str, data.index)) and str(data.name) not in names:
        data = data.to_dict()
    if not isinstance(data, dict):
        return data
    library = next(filter(find_spec, LIBRARIES), None)
    if library is None:
        raise TypeError("A dict of columns needs pandas, Polars or pyarrow. Install one of them.")
    import narwhals as nw

    check_indexes({name: as_frame(name, value) for name, value in data.items() if np.ndim(value)})
    check_coordinates(data)
    length = max((len(value) for value in data.values() if np.ndim(value)), default=1)
    columns = {str(k): value if np.ndim(value) else [value] * length for k, value in data.items()}
    if any(
        mask_of(value) is not None or kind_of_array(value) != NUMBERS for value in data.values()
    ):
        raise TypeError("A dict of columns cannot keep masks or units. Pass one array instead.")
    return nw.from_dict(columns, backend=library).to_native()  # type: ignore[arg-type]


def as_frame(name: str, data: Data) -> Any:
    """Return a narwhals frame or series, or None if `data` is neither."""
    if data is None or isinstance(data, np.ndarray | list | tuple | int | float):
        return None
    if compat.is_array_api_obj(data):
        return None
    import narwhals as nw

    wrapped = nw.from_native(_in_usual_types(data), allow_series=True, pass_through=True)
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


def subject_of(name: str, column: str) -> str:
    """Name a column in a message."""
    return f"Column {column!r} of `{name}`" if column else f"`{name}`"


def label_text(value: Any) -> str:
    """Return the text by which a level is known."""
    # A category of whole numbers arrives as floats once it has a gap.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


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


def declared_levels(series: Any) -> list[Any]:
    """Return a category's levels in the order that its type gives them, if it gives one."""
    import narwhals as nw

    # Only pandas lets users order plain categories. Elsewhere the order is one of arrival.
    if series.implementation.is_pandas():
        return list(getattr(series.to_native().dtype, "categories", ()))
    return list(series.dtype.categories) if series.dtype == nw.Enum else []


def _read_categories(name: str, column: str, series: Any, *, known: bool) -> tuple[Any, Categories]:
    import narwhals as nw

    values, codes, _ = code_series(series)
    labels = tuple(map(label_text, values))
    declared = declared_levels(series)
    is_text = series.dtype not in (nw.Enum, nw.Categorical)
    if is_text and not known:
        refuse_unparsed(subject_of(name, column), labels, codes)
    found = Categories(labels, tuple(map(label_text, declared)), is_text)
    return np.where(codes < 0, np.nan, codes), found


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


def _read_numbers(column: str, series: Any) -> tuple[Any, str]:
    import narwhals as nw

    if not series.dtype.is_float() and series.is_null().all():
        return np.full(len(series), np.nan), UNKNOWN
    if series.dtype.is_nested():
        raise TypeError(f"`{column}` holds {series.dtype}. Split it into columns of numbers.")
    if series.dtype in (nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    values = as_values(column, series_to_numpy(series))
    kind = ZONED_DATES if getattr(series.dtype, "time_zone", None) else values.kind
    return values.array, kind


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
    """Return (rows, columns) if all are one type of float, and joining them is free or cheap."""
    import narwhals as nw

    if not frame.implementation.is_pandas():
        types = {frame.dtype} if is_series(frame) else set(frame.schema.dtypes())
        if types not in ({nw.Float64()}, {nw.Float32()}) or len(frame) >= WORTH_KEEPING_APART:
            return None
        return frame.to_numpy()[:, None] if is_series(frame) else frame.to_numpy()
    native = frame.to_native()
    types = {native.dtype} if is_series(frame) else set(native.dtypes)
    if types not in ({np.dtype(np.float64)}, {np.dtype(np.float32)}):
        return None
    # One row shows whether pandas would have to copy the columns together.
    is_one_block = is_series(frame) or np.may_share_memory(
        *(native.iloc[:1].to_numpy() for _ in range(2))
    )
    if not is_one_block and len(native) >= WORTH_KEEPING_APART:
        return None
    block = native.to_numpy()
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
            each = (None, float(np.finfo(block.dtype).eps), NUMBERS)
            return Table(block, tuple(names), *((fact,) * len(names) for fact in each))  # type: ignore[arg-type]

    all_series = [frame] if is_series(frame) else list(frame.iter_columns())
    arrays, categories, kinds = [], [], []
    for j, column, wanted_labels in zip(places, names, categorical, strict=True):
        series, found, kind = all_series[j], None, UNKNOWN
        if wanted_labels or _holds_labels(series):
            array, found = _read_categories(name, column, series, known=wanted_labels is not None)
            if wanted_labels is False:
                raise TypeError(
                    f"{subject_of(name, column)} must hold numbers or dates, but it holds labels "
                    f"such as {found.labels[0]!r}. Parse it if it is text that stands for them."
                )
        else:
            array, kind = _read_numbers(f"{name}[{column!r}]" if column else name, series)
        arrays.append(array)
        categories.append(found)
        kinds.append(kind)

    types = [array.dtype if array.dtype.kind == "f" else np.dtype(np.float64) for array in arrays]
    numbers = [as_days(array) if array.dtype.kind in "mM" else array for array in arrays]
    table = Columns(tuple(numbers), len(frame), np.result_type(np.float16, *set(types)))
    dates = tuple((j, array) for j, array in enumerate(arrays) if array.dtype.kind == "M")
    rounding = tuple(float(np.finfo(dtype).eps) for dtype in types)
    booleans = tuple(k for k, j in enumerate(places) if _holds_booleans(all_series[j]))
    return Table(table, tuple(names), tuple(categories), rounding, tuple(kinds), booleans, dates)


def is_category(series: Any) -> bool:
    """Tell whether a column of a frame holds labels. Unparsed text is an error."""
    if labels := _holds_labels(series):
        _read_categories("X", str(series.name), series, known=False)
    return labels
