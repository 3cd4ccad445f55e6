"""The argument `groups`: a label for each row."""

from typing import Any

import array_api_compat as compat
import numpy as np

from gramfit._devices import backend_of
from gramfit._inputs.arrays import is_dask
from gramfit._inputs.frames import code_series, is_series, series_to_numpy
from gramfit._inputs.labels import Coded, code_array, places_among, sorted_labels
from gramfit._types import Data


def on_host(labels: Data) -> Any:
    """Return labels as a NumPy array, with their values as they are."""
    if isinstance(labels, list | tuple):
        return np.fromiter(labels, object, len(labels))
    if is_dask(labels):
        labels = labels.compute()
    if compat.is_array_api_obj(labels) and not isinstance(labels, np.ndarray):
        return backend_of(labels).to_numpy(labels)
    return np.asanyarray(labels)


def check_one_label_each(shape: tuple[int, ...], x_shape: tuple[int, ...]) -> None:
    """Raise unless the labels match the rows of an unbatched X."""
    if len(x_shape) > 2 or shape != x_shape[:1]:
        raise ValueError(
            f"`groups` must give one label to each row of an unbatched `X`, but it has shape "
            f"{shape} and `X` has shape {x_shape}."
        )


def code_groups(groups: Data, frame: Any, x_shape: tuple[int, ...]) -> Coded:
    """Code each row's label. `frame` is the narwhals form of `groups`, if it has one."""
    if frame is not None and (is_series(frame) or frame.shape[1] == 1):
        series = frame if is_series(frame) else frame[:, 0]
        check_one_label_each(series.shape, x_shape)
        # Integers with a gap would arrive in an array as floats, and lose digits.
        if not (
            series.dtype.is_temporal() or (series.dtype.is_numeric() and not series.null_count())
        ):
            return sorted_labels(code_series(series))
        groups = series_to_numpy(series)
    vector = on_host(groups)
    check_one_label_each(vector.shape, x_shape)
    if not np.ma.is_masked(vector):
        return code_array(np.asarray(vector))
    labels, seen = code_array(vector.compressed())
    codes = np.full(len(vector), -1, dtype=np.intp)
    codes[~vector.mask] = seen
    return Coded(labels, codes)


def check_labelled(coded: Coded, in_use: Any = None) -> None:
    """Raise if a row in use, which by default is any, has no label."""
    unlabelled = coded.codes < 0 if in_use is None else (coded.codes < 0) & in_use
    if unlabelled.any():
        raise ValueError(
            f"`groups` has no label at row {np.argmax(unlabelled)}. Give it one or drop that row, "
            'as missing="omit" does in a fit.'
        )


def among_known(coded: Coded, known: Any) -> Coded:
    """Recode labels as those of a model, which must have seen them all."""
    places = places_among(coded.labels, known)
    if (places < 0).any():
        unseen = ", ".join(map(repr, coded.labels[places < 0][:5].tolist()))
        raise ValueError(
            f"`groups` holds labels that the model was not fitted on, such as {unseen}. "
            "It knows those in `model.groups`."
        )
    return Coded(known, np.append(places, -1)[coded.codes])
