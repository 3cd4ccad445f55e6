"""Moving arrays between libraries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit._devices import HOST, NAMES, can_run
from gramfit._inputs.arrays import Values, choose_backend, is_dask
from gramfit._inputs.frames import as_frame
from gramfit._inputs.problem import read_numbers
from gramfit._passes.operand import as_days
from gramfit._types import Array, Data


def available_backends() -> list[str]:
    """Return the names that `backend=` can take on this machine, the best default first.

    Each installed library is imported, and CuPy counts only if it finds a working GPU.

    Returns
    -------
    list of str

    Examples
    --------
    >>> import gramfit as gf
    >>> "numpy" in gf.available_backends()
    True
    """
    return [name for name in NAMES if can_run(name)]


def asarray(x: Data, backend: str | None = None) -> Array:
    """Return numbers as an array of some backend.

    Parameters
    ----------
    x : array, list or frame
        Masked values become NaN, and dates become days since 1970 if they leave the host.
    backend : {"numpy", "cupy", "torch", "jax"}, optional
        With a device after a colon if needed, as in "torch:cuda". By default `x` stays where it
        is. JAX narrows to 32 bits unless its `jax_enable_x64` is set.

    Returns
    -------
    array, of the shape of `x`
        It may share memory with `x`.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.asarray([1.0, 2.0], "numpy")
    array([1., 2.])
    """
    values = x if isinstance(x, Values) else read_numbers("x", x, as_frame("x", x))
    bk, array = choose_backend(backend, values).owner, values.array
    if values.source.owner is bk and values.source is not bk:
        return bk.given_back(array)
    if values.source is HOST and (not bk.same_place(HOST) or values.mask is not None):
        array = as_days(array) if array.dtype.kind in "mM" else array
        array = array if values.mask is None else np.where(values.mask, np.nan, array)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
    with bk.scope():
        array = bk.receive(array, values.source)
    if bk.same_place(HOST):
        return array
    result = bk.publish(array)
    if bk.xp.isdtype(result.dtype, "integral") and result.dtype != array.dtype:
        with bk.scope():
            if not bk.to_numpy(bk.xp.all(result == array)):
                raise OverflowError(
                    f"`x` holds integers that {result.dtype} cannot. Convert it to floats."
                )
    return result


def to_numpy(x: Data) -> NDArray[Any]:
    """Return an array of any backend as a NumPy array.

    Parameters
    ----------
    x : array, list or frame
        A Dask array is computed, and a tensor leaves its gradient behind.

    Returns
    -------
    numpy.ndarray, of the shape of `x`

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.to_numpy(gf.asarray([1.0, 2.0], gf.available_backends()[0]))
    array([1., 2.])
    """
    values = read_numbers("x", x := x.compute() if is_dask(x) else x, as_frame("x", x))
    return np.asarray(asarray(values._replace(source=values.source.untracked), "numpy"))
