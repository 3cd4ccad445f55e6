"""Results as frames of the kind that the user gave."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit._inputs.frames import column_names, is_series
from gramfit._types import Data


def new_frame(frame: Any, array: Any, names: Sequence[Any]) -> Any:
    """Return named columns (rows, columns) as a frame of the kind and index of `frame`."""
    import narwhals as nw

    if frame.implementation.is_pandas_like():
        library, index = nw.get_native_namespace(frame), frame.to_native().index
        return nw.from_native(library.DataFrame(array, index=index, columns=names, copy=False))
    result = nw.from_dict(dict(zip(names, array.T, strict=True)), backend=frame.implementation)
    return result.with_columns(nw.all().fill_nan(None)) if np.isnan(array).any() else result


def frame_like(frame: Any, array: Any, names: Sequence[str]) -> Data:
    """Return `frame` with these named columns (rows, columns) in place of its own."""
    if is_series(frame):
        native = new_frame(frame, array, [""])[:, 0].alias(frame.name)
        return native.to_native()
    own = dict(zip(column_names(frame), frame.columns, strict=True))
    keys = frame.columns if len(own) == 1 else [own[name] for name in names]
    result = new_frame(frame, array, keys)
    if list(keys) == frame.columns:
        return result.to_native()
    scaled = dict(zip(keys, result.iter_columns(), strict=True))
    if frame.implementation.is_pandas_like():
        native = frame.to_native().copy(deep=False)
        for key, series in scaled.items():
            native[key] = series.to_native().array
        return native
    return frame.with_columns(*scaled.values()).to_native()
