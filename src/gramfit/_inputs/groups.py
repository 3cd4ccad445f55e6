"""The argument `groups`: a label for each row."""

from typing import Any

import array_api_compat as compat
import numpy as np

from gramfit._devices import HOST, Backend, backend_of, run_within_memory
from gramfit._inputs.arrays import as_host_array, is_dask, mask_of
from gramfit._inputs.frames import (
    code_series,
    column_names,
    declared_levels,
    is_series,
    series_to_numpy,
)
from gramfit._inputs.labels import (
    Coded,
    code_array,
    declared_order,
    places_among,
    plain_array,
    sorted_labels,
)
from gramfit._passes.rows import Subsets
from gramfit._types import Data


def on_host(labels: Data) -> Any:
    """Return labels as a NumPy array, with their values as they are."""
    if isinstance(labels, list | tuple):
        return np.fromiter(labels, object, len(labels))
    if is_dask(labels):
        labels = labels.compute()
    if compat.is_array_api_obj(labels) and not isinstance(labels, np.ndarray):
        return backend_of(labels).to_numpy(labels)
    return as_host_array(labels)


def check_one_label_each(shape: tuple[int, ...], x_shape: tuple[int, ...]) -> None:
    """Raise unless the labels match the rows of an unbatched X."""
    if len(x_shape) > 2 or shape != x_shape[:1]:
        raise ValueError(
            f"`groups` must give one label to each row of an unbatched `X`, but it has shape "
            f"{shape} and `X` has shape {x_shape}."
        )


def _code_vector(vector: Any, mask: Any = None) -> Coded:
    if mask is None:
        return code_array(np.asarray(vector))
    labels, seen, _ = code_array(np.asarray(vector)[~mask])
    codes = np.full(len(vector), -1, dtype=np.intp)
    codes[~mask] = seen
    return Coded(labels, codes)


def _code_key(series: Any) -> Coded:
    # Integers with a gap would arrive in an array as floats, and lose digits.
    if series.dtype.is_temporal() or (series.dtype.is_numeric() and not series.null_count()):
        coded = _code_vector(series_to_numpy(series))
    else:
        coded = sorted_labels(code_series(series))
    declared = declared_levels(series)
    return coded._replace(orders=(plain_array(declared) if declared else None,))


def _code_keys(frame: Any) -> Coded:
    """Code each combination of several keys that occurs. The labels are a structured array."""
    keys = [_code_key(series) for series in frame.iter_columns()]
    labelled = np.logical_and.reduce([key.codes >= 0 for key in keys])
    codes = np.zeros(len(frame), dtype=np.intp)
    for key in keys:
        codes = _code_vector(codes * len(key.labels) + key.codes, ~labelled).codes
    a_row_each = np.empty(codes.max(initial=-1) + 1, dtype=np.intp)
    a_row_each[codes[labelled]] = np.flatnonzero(labelled)
    named = list(zip(column_names(frame), keys, strict=True))
    labels = np.empty(len(a_row_each), [(name, key.labels.dtype) for name, key in named])
    for name, key in named:
        labels[name] = key.labels[key.codes[a_row_each]]
    return Coded(labels, codes, tuple(key.orders[0] for key in keys))


def _is_kept_on(bk: Backend, groups: Data) -> bool:
    return bk.keeps_groups and compat.is_cupy_array(groups) and bk.same_place(backend_of(groups))


def _code_on_device(groups: Data, bk: Backend) -> Coded | None:
    """Code labels where they are. Only the distinct ones come to the host."""

    def job(bk: Backend) -> Coded | None:
        distinct = bk.xp.unique_values(groups)
        labels = bk.to_numpy(distinct)
        if np.isnan(labels).any():
            return None
        return Coded(labels, bk.xp.searchsorted(distinct, groups))

    return run_within_memory(bk, job) if _is_kept_on(bk, groups) else None


def sort_on_device(
    groups: Data, x_shape: tuple[int, ...], bk: Backend
) -> tuple[Any, Subsets] | None:
    """Return the distinct labels and the rows of each by one sort, if all are there on a device."""
    if not (_is_kept_on(bk, groups) and groups.size):
        return None
    check_one_label_each(groups.shape, x_shape)

    def job(bk: Backend) -> tuple[Any, Subsets] | None:
        xp, keys = bk.xp, groups
        if groups.dtype == np.int64:
            # A radix sort takes time in line with the width of its keys.
            low, high = bk.to_numpy(xp.stack([xp.min(groups), xp.max(groups)])).tolist()
            keys = xp.astype(groups, np.int32) if max(-low, high) < 2**31 else groups
        order = xp.argsort(keys, stable=True)
        ordered = bk.take(keys, order)
        is_first = xp.concat([bk.full((1,), True, xp.bool), ordered[1:] != ordered[:-1]])
        (starts,) = xp.nonzero(is_first)
        labels = bk.to_numpy(xp.astype(bk.take(ordered, starts), groups.dtype, copy=False))
        # NaN sorts last.
        if np.isnan(labels[-1]):
            return None
        starts = bk.to_numpy(starts)
        return labels, Subsets(order, starts, np.diff(starts, append=len(groups)))

    return run_within_memory(bk, job)


def code_groups(
    groups: Data, frame: Any, x_shape: tuple[int, ...], known: Any = None, bk: Backend = HOST
) -> Coded:
    """Code each row's label. `frame` is the narwhals form of `groups`, if it has one.

    Several keys are matched by name to those of the `known` labels. The rows are all on `bk`.
    """
    if isinstance(groups, str):
        raise TypeError(
            f"`groups` must hold a label for each row, but it is the text {groups!r}. "
            f"Pass the column itself, as in `groups=table[{groups!r}]`, and leave it out of `X`."
        )
    if coded := _code_on_device(groups, bk):
        check_one_label_each(groups.shape, x_shape)
        return coded
    if frame is None:
        vector = on_host(groups)
        check_one_label_each(vector.shape, x_shape)
        return _code_vector(vector, mask_of(vector, groups))
    check_one_label_each(frame.shape[:1], x_shape)
    if known is not None and set(known.dtype.names or "?") <= set(names := column_names(frame)):
        frame = frame[:, [names.index(name) for name in known.dtype.names]]
    if is_series(frame) or frame.shape[1] == 1:
        coded = _code_key(frame if is_series(frame) else frame[:, 0])
    else:
        coded = _code_keys(frame)
    order = declared_order(coded.labels, coded.orders)
    if (np.diff(order) > 0).all():
        return coded
    return Coded(coded.labels[order], np.append(np.argsort(order), -1)[coded.codes], coded.orders)


def check_labelled(coded: Coded, in_use: Any = None) -> None:
    """Raise if a row in use, which by default is any, has no label."""
    if not coded.has_gaps:
        return
    unlabelled = coded.codes < 0 if in_use is None else (coded.codes < 0) & in_use
    if unlabelled.any():
        raise ValueError(
            f"`groups` has no label at row {np.argmax(unlabelled)}. Give it one or drop that row, "
            'as missing="omit" does in a fit.'
        )


def among_known(coded: Coded, known: Any, *, strict: bool = True) -> Coded:
    """Recode labels as those of a model. If `strict`, it must have seen them all."""
    places = places_among(coded.labels, known)
    if strict and (places < 0).any():
        unseen = ", ".join(map(repr, coded.labels[places < 0][:5].tolist()))
        raise ValueError(
            f"`groups` holds labels that the model was not fitted on, such as {unseen}. "
            "It knows those in `model.groups`."
        )
    if isinstance(coded.codes, np.ndarray) or (places < 0).any():
        return Coded(known, np.append(places, -1)[on_host(coded.codes)])
    bk = backend_of(coded.codes)
    with bk.scope():
        return Coded(known, bk.take(bk.from_numpy(places), coded.codes))
