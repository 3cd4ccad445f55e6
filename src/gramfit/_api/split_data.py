"""`split_data`."""

import math
import numbers
from typing import Any

import array_api_compat as compat
import numpy as np

from gramfit._devices import backend_of
from gramfit._inputs.arrays import as_host_array, is_dask, is_labelled, refuse_dataset
from gramfit._inputs.coordinates import check_coordinates
from gramfit._inputs.frames import as_frame, check_indexes
from gramfit._inputs.options import check_flag, check_integer, shuffled_rows
from gramfit._types import Data, Indices


def _splittable(name: str, data: Data) -> tuple[Any, Any]:
    """Return an argument with its values as they are, and its frame if it is one."""
    refuse_dataset(name, data)
    frame = as_frame(name, data)
    if frame is not None:
        return frame, frame
    if is_dask(data):
        raise TypeError(f"`{name}` is a Dask array. Slice it, or call `.compute()` on it first.")
    is_own = compat.is_array_api_obj(data) or is_labelled(data) or hasattr(data, "magnitude")
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        data = np.ma.stack(data)
    array = data if is_own else as_host_array(data)
    if not array.ndim:
        raise ValueError(f"`{name}` must have rows, but it is {data!r}.")
    return array, None


def _take(data: Any, frame: Any, rows: Indices, axis: int) -> Data:
    if frame is not None:
        if axis:
            raise ValueError(f"The rows of a frame are on axis 0, but `axis` puts them on {axis}.")
        return frame[rows].to_native()
    if isinstance(data, np.ndarray) or not compat.is_array_api_obj(data):
        # Indexing keeps whatever the container knows.
        return data[(*[slice(None)] * axis, rows)]
    bk = backend_of(data)
    with bk.scope():
        return bk.take(data if bk.mutable else bk.adopted(data), rows, axis)


def _test_count(test_size: Any, n_rows: int) -> int:
    if isinstance(test_size, numbers.Integral):
        count = int(test_size)
    elif isinstance(test_size, numbers.Real) and 0 < float(test_size) < 1:
        # 0.29 * 100 is a hair under 29.
        count = math.floor(float(test_size) * n_rows * (1 + 1e-12))
    else:
        raise ValueError(
            f"`test_size` must be a share between 0 and 1, or a number of rows, "
            f"but it is {test_size!r}."
        )
    if not 0 < count < n_rows:
        raise ValueError(
            f"test_size={test_size} gives {count} test rows of {n_rows}, but both parts need some. "
            "Change `test_size`, or pass more rows."
        )
    return count


def split_data(
    X: Data,
    y: Data,
    test_size: float = 0.3,
    shuffle: bool = True,
    seed: int | None = None,
    axis: int = 0,
) -> tuple[Data, Data, Data, Data]:
    """Split rows into a training and a test set. Split again for a validation set.

    Parameters
    ----------
    X : array or frame, shape (..., rows, features) or (rows,)
    y : array or frame
    test_size : float or int, default 0.3
        The share of the rows to test on, rounded down, or their number.
    shuffle : bool, default True
        If False, the last rows are the test set.
    seed : int, optional
        Makes the split repeatable, and the same on every backend.
    axis : int, default 0
        The axis of `y` to split, as -1 for a batch (..., rows). `X` is split along the same axis
        if it has the axes of `y`, and otherwise along its rows.

    Returns
    -------
    X_train, X_test, y_train, y_test
        Copies, of the kinds and types that were given.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.split_data([1, 2, 3, 4], [5, 6, 7, 8], test_size=1, shuffle=False)
    (array([1, 2, 3]), array([4]), array([5, 6, 7]), array([8]))
    """
    (X, x_frame), (y, y_frame) = _splittable("X", X), _splittable("y", y)
    check_indexes({"X": x_frame, "y": y_frame})
    check_coordinates({"X": X, "y": y})
    x_shape, y_shape = tuple(X.shape), tuple(y.shape)
    y_axis = check_integer("axis", axis, -len(y_shape), len(y_shape) - 1) % len(y_shape)
    x_axis = y_axis if y_shape in (x_shape, x_shape[:-1]) else max(len(x_shape) - 2, 0)
    n_rows = y_shape[y_axis]
    if x_shape[x_axis] != n_rows:
        raise ValueError(
            f"`X` has shape {x_shape}, so {x_shape[x_axis]} rows, but axis {axis} of `y`, of shape "
            f"{y_shape}, has {n_rows}. Give both the same rows, and name those of `y` with `axis`."
        )
    n_test = _test_count(test_size, n_rows)
    if check_flag("shuffle", shuffle):
        test, train = np.split(shuffled_rows(n_rows, seed), [n_test])
    else:
        train, test = np.split(np.arange(n_rows), [n_rows - n_test])
    return (
        _take(X, x_frame, train, x_axis),
        _take(X, x_frame, test, x_axis),
        _take(y, y_frame, train, y_axis),
        _take(y, y_frame, test, y_axis),
    )
