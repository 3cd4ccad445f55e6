"""The argument `groups`: a label for each row."""

from typing import Any

import array_api_compat as compat
import numpy as np

from gramfit._backends import backend_of
from gramfit._inputs.frames import is_series, series_to_numpy
from gramfit._inputs.labels import Coded, code_array
from gramfit._types import Data


def labels_on_host(groups: Data, frame: Any) -> Any:
    """Return labels as a NumPy array. `frame` is their narwhals form, if they have one."""
    if frame is not None and (is_series(frame) or frame.shape[1] == 1):
        series = frame if is_series(frame) else frame[:, 0]
        # Integers with a gap would otherwise arrive as floats, and lose digits.
        if series.dtype.is_temporal() or (series.dtype.is_numeric() and not series.null_count()):
            return series_to_numpy(series)
        return np.fromiter(series.to_list(), object, len(series))
    if isinstance(groups, list | tuple):
        return np.fromiter(groups, object, len(groups))
    if isinstance(groups, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(groups), np.array(None), groups.data)
    return (
        backend_of(groups).to_numpy(groups)
        if compat.is_array_api_obj(groups)
        else np.asarray(groups)
    )


def check_one_label_each(shape: tuple[int, ...], x_shape: tuple[int, ...]) -> None:
    """Raise unless the labels match the rows of an unbatched X."""
    if len(x_shape) > 2 or shape != x_shape[:1]:
        raise ValueError(
            f"`groups` must give one label to each row of an unbatched `X`, but it has shape "
            f"{shape} and `X` has shape {x_shape}."
        )


def read_groups(
    groups: Data, frame: Any, x_shape: tuple[int, ...], *, allow_gaps: bool, known: Any = None
) -> Coded:
    """Code the label of each row, among the `known` labels of a model if there is one."""
    vector = labels_on_host(groups, frame)
    check_one_label_each(vector.shape, x_shape)
    labels, codes = code_array("groups", vector)
    if not allow_gaps and (codes < 0).any():
        raise ValueError(
            f"`groups` has no label at row {np.argmin(codes)}. Give it one, or fit with "
            'missing="omit" to drop such rows.'
        )
    if known is None:
        return Coded(labels, codes)
    same_kind = labels.dtype.kind == known.dtype.kind or {
        labels.dtype.kind,
        known.dtype.kind,
    } <= set("fiub")
    seen = np.isin(labels, known) if same_kind else np.zeros(len(labels), dtype=bool)
    if not seen.all():
        unseen = ", ".join(map(repr, labels[~seen][:5].tolist()))
        raise ValueError(
            f"`groups` holds labels that the model was not fitted on, such as {unseen}. "
            "It knows those in `model.groups`."
        )
    places = np.searchsorted(known, labels) if len(labels) else np.zeros(0, np.intp)
    return Coded(known, np.append(places, -1)[codes])
