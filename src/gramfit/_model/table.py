"""The coefficients as a data frame."""

import importlib.util
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gramfit._devices import HOST
from gramfit._inputs.frames import LIBRARIES
from gramfit._inputs.naming import KEY_TYPES
from gramfit._model import inference
from gramfit._model.fitted import Fitted
from gramfit._model.indexing import axis_labels
from gramfit._types import Data


def _keys(fitted: Fitted) -> Iterator[tuple[str, Any, Sequence[Any]]]:
    """Yield each key's name, its value for each problem, and the type that it was given in."""
    batch = fitted.batch
    places = np.indices(fitted.batch).reshape(len(fitted.batch), -1 if fitted.batch else 1)
    varied = {name: each for name, each in fitted.penalties.items() if each.size > 1}
    penalties = np.stack([*varied.values()], axis=-1).reshape(*batch, -1) if varied else None
    for axis, (labels, at) in enumerate(zip(axis_labels(fitted), places, strict=True)):
        is_groups = fitted.groups is not None and axis == len(batch) - 1
        given = fitted.naming.keys if is_groups else ()
        types = {name: kind for name, *kind in given}
        if labels is not None and labels.dtype.names:
            yield from (
                (name, labels[name][at], types.get(name, ())) for name in labels.dtype.names
            )
        elif is_groups:
            name = given[0][0] if given else ""
            yield name or "group", labels[at], types.get(name, ())
        elif labels is not None:
            yield fitted.dims.batch[axis] if fitted.dims else "target", labels[at], ()
        elif penalties is None or np.unique(penalties, axis=axis).shape[axis] < batch[axis]:
            n_plain = len(batch) - (fitted.groups is not None or fitted.previous is not None)
            plain = "row" if axis == n_plain else "problem" if n_plain == 1 else f"axis_{axis}"
            yield fitted.dims.batch[axis] if fitted.dims else plain, at, ()
    yield from ((name, each, ()) for name, each in varied.items())


def _row_keys(fitted: Fitted) -> Iterator[tuple[str, Any, Sequence[Any]]]:
    """Yield the same for the rows that rolling windows end on. A gap is masked."""
    for key in fitted.row_keys:
        is_objects = key.codes is None and key.labels.dtype == object
        labels, codes = (
            (key.labels.to_numpy(), np.arange(len(key.labels))) if is_objects else key.coded()
        )
        codes = np.resize(codes, math.prod(fitted.batch))
        yield (
            key.kind[1],
            np.ma.array(labels[codes], mask=codes < 0),
            () if is_objects else key.kind[2:],
        )


def _baselines(fitted: Fitted) -> Iterator[tuple[str, Any]]:
    """Yield each problem's baseline level, for the categories in which some problem has its own."""
    if (empty := fitted.empty_levels) is None:
        return
    columns = (column for column in fitted.schema.spelled_out() if column.levels)
    for column, category in zip(columns, fitted.schema.categories, strict=True):
        if column.has_baseline and (firsts := np.argmin(empty[category.levels], axis=0)).any():
            yield f"baseline_{column.name}", np.array(column.levels)[firsts]


def _as_objects(labels: Any, kind: Sequence[Any]) -> Any:
    """Rebuild pandas' periods, dates and intervals of numbers, which are kept as text or times."""
    pandas = sys.modules["pandas"]
    if kind[0] != "Interval":
        return labels.astype(pandas.PeriodDtype(kind[1])) if kind[0] == "Period" else labels.dt.date
    ends = labels.str[1:-1].str.split(", ", expand=True).apply(pandas.to_numeric, errors="coerce")
    closed = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}[
        labels[0][0] + labels[0][-1]
    ]
    if ends.isna().any(axis=None):
        return labels
    return pandas.Series(
        pandas.IntervalIndex.from_arrays(ends[0], ends[1], closed), name=labels.name
    )


def _as_given(series: Any, kind: Sequence[Any]) -> Any:
    """Give a key its type again, as some libraries join only equal types."""
    import narwhals as nw

    if len(kind) > 3:
        return _as_given(series, kind[:3]).cast(nw.Categorical)
    if kind and kind[0] in ("Period", "Interval", "date"):
        return nw.from_native(_as_objects(series.to_native(), kind), series_only=True)
    if (
        not kind
        or kind[0] not in KEY_TYPES
        or (kind[0] == "Date" and series.implementation.is_pandas())
    ):
        return series
    if kind[0] == "Datetime" and kind[2]:
        return (
            series.cast(nw.Datetime(kind[1]))
            .dt.replace_time_zone("UTC")
            .dt.convert_time_zone(kind[2])
        )
    return series.cast(getattr(nw, kind[0])(*kind[1:]))


def make_table(fitted: Fitted, level: float) -> Data:
    """Return a row for each coefficient of each problem."""
    import narwhals as nw

    library = next(
        filter(importlib.util.find_spec, filter(None, (fitted.naming.library, *LIBRARIES))), None
    )
    if library is None:
        raise ImportError("`table` needs pandas, Polars or pyarrow. Install one of them.")
    fitted, first, count = fitted.on(HOST), int(not fitted.basis.intercept), math.prod(fitted.batch)
    names = ["intercept", *fitted.terms][first:]
    with HOST.scope():
        coef, stderr = inference.reported_coefficients(fitted), inference.standard_errors(fitted)
        half, t = inference.quantile(fitted, level) * stderr, coef / stderr
        numbers = {"coef": coef, "stderr": stderr, "t": t, "pvalue": inference.p_values(fitted)}
        numbers |= {"lower": coef - half, "upper": coef + half}
    columns = {"term": np.tile(names, count)}
    columns |= {
        name: np.broadcast_to(a[first:], (len(names), count)).T.ravel()
        for name, a in numbers.items()
    }
    columns |= {
        name: np.repeat(np.resize(levels, count), len(names)) for name, levels in _baselines(fitted)
    }
    keys, kinds, gaps = {}, {}, {}
    for name, values, kind in (*_keys(fitted), *_row_keys(fitted)):
        while name in keys or name in columns:
            name += "_"
        values = np.repeat(values, len(names))
        keys[name], kinds[name] = np.asarray(values), kind
        if np.ma.is_masked(values):
            gaps[name] = nw.new_series(name, np.ma.getmaskarray(values), backend=library)  # type: ignore[arg-type]
    frame = nw.from_dict(keys | columns, backend=library)  # type: ignore[arg-type]
    if library == fitted.naming.library:
        frame = frame.with_columns(*(_as_given(frame[name], kind) for name, kind in kinds.items()))
    known = (nw.when(~gap).then(nw.col(name)).alias(name) for name, gap in gaps.items())
    return frame.with_columns(*known).to_native()
