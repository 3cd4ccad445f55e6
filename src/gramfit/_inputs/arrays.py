"""Turning an argument into an array of real numbers, in the library that it came from."""

import datetime
import sys
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from gramfit._devices import (
    HOST,
    Backend,
    backend_for_state,
    backend_named,
    backend_of,
    no_gradient,
)
from gramfit._types import Array, Data

_NONE = np.array(None)


class Values(NamedTuple):
    """One argument, not yet copied or converted."""

    name: str
    array: Array
    source: Backend
    mask: Array = None
    """True where a masked array has no value."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return tuple(self.array.shape)

    @property
    def float_type(self) -> Any:
        """The type of results that follow this argument."""
        dtype, xp = self.array.dtype, self.source.xp
        if self.source is HOST:
            return dtype.newbyteorder("=") if dtype.kind == "f" else np.float64
        return dtype if xp.isdtype(dtype, "real floating") else self.source.dtype

    @property
    def rounding(self) -> float:
        """The relative precision of the values."""
        return float(self.source.xp.finfo(self.float_type).eps)

    def indexed(self, key: Any) -> "Values":
        """Apply a basic index."""
        mask = None if self.mask is None else self.mask[key]
        return Values(self.name, self.array[key], self.source, mask)

    def with_last(self, axis: int) -> "Values":
        """Move an axis to the end."""
        if axis in (-1, self.array.ndim - 1):
            return self
        mask = None if self.mask is None else np.moveaxis(self.mask, axis, -1)
        array = compat.array_namespace(self.array).moveaxis(self.array, axis, -1)
        return Values(self.name, array, self.source, mask)


def is_dask(data: Data) -> bool:
    """Tell whether an argument is a Dask array."""
    return not isinstance(data, np.ndarray) and bool(compat.is_dask_array(data))


def from_objects(name: str, objects: Any) -> Any:
    """Convert an array of Python objects to floats or to dates. None becomes a gap."""
    kinds = set(map(type, objects.flat))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        raise _text_error(name, next(v for v in objects.flat if isinstance(v, str | bytes)))
    gaps = np.fromiter(map(is_missing, objects.flat), bool, objects.size).reshape(objects.shape)
    try:
        if any(issubclass(kind, datetime.date | np.datetime64) for kind in kinds):
            moments = [
                None if gap else _in_utc(v) for v, gap in zip(objects.flat, gaps.flat, strict=True)
            ]
            return np.array(moments, dtype="M8").reshape(objects.shape)
        if any(issubclass(kind, datetime.timedelta | np.timedelta64) for kind in kinds):
            return np.where(gaps, _NONE, objects).astype("m8[us]")
        return np.where(gaps, np.nan, objects).astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"`{name}` must hold real numbers or dates ({error}). Convert it first."
        ) from None


def _in_utc(moment: Any) -> Any:
    if not isinstance(moment, datetime.date | np.datetime64):
        raise TypeError(f"{moment!r} is among its dates")
    if hasattr(moment, "to_datetime64"):
        return moment.to_datetime64()
    if isinstance(moment, datetime.datetime) and moment.tzinfo is not None:
        return moment.astimezone(datetime.UTC).replace(tzinfo=None)
    return moment


def is_missing(value: Any) -> bool:
    """Tell whether a Python value is None, NaN, NaT or pandas' NA."""
    pandas = sys.modules.get("pandas")
    if value is None or (pandas is not None and value is pandas.NA):
        return True
    return isinstance(unequal := value != value, bool | np.bool_) and bool(unequal)


def _text_error(name: str, sample: Any) -> TypeError:
    return TypeError(
        f"`{name}` holds text, such as {sample!r}. Convert it to numbers, or pass features in a "
        "data frame, where text columns become indicators."
    )


def _host_values(name: str, data: Data) -> Values:
    mask = None
    if isinstance(data, list | tuple) and any(isinstance(row, np.ma.MaskedArray) for row in data):
        data = np.ma.stack(data)
    if isinstance(data, np.ma.MaskedArray) and data.mask.any():
        mask = data.mask
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"`{name}` is not a rectangular array ({error}) For problems of different lengths, "
            "join the rows and pass `groups=`."
        ) from None
    kind = array.dtype.kind
    if kind == "O":
        array = from_objects(name, array if mask is None else np.where(mask, _NONE, array))
    elif kind in "UST":
        raise _text_error(name, array.item(0) if array.size else "")
    elif kind not in "fiubmM":
        raise _not_real(name, array.dtype)
    return Values(name, array, HOST, mask)


def _not_real(name: str, dtype: Any) -> TypeError:
    mend = (
        "Fit its real and imaginary parts separately."
        if "complex" in str(dtype)
        else ("Pass a plain array of numbers, or a data frame.")
    )
    return TypeError(f"`{name}` must hold real numbers, but its type is {dtype}. {mend}")


def as_values(name: str, data: Data) -> Values:
    """Check that an argument holds real numbers or dates."""
    if isinstance(data, np.ndarray | np.generic | list | tuple | int | float):
        return _host_values(name, data)
    if data is None:
        raise TypeError(f"`{name}` is None. Pass an array.")
    if is_dask(data):
        raise TypeError(
            f"`{name}` is a Dask array, which only `fit`, `predict` and `score` take. "
            "Call `.compute()` on it first."
        )
    if hasattr(data, "toarray") or hasattr(data, "todense"):
        raise TypeError(f"`{name}` is sparse, which is not supported. Convert it to a dense array.")
    if not compat.is_array_api_obj(data):
        return _host_values(name, data)
    source = backend_of(data)
    if source.xp.isdtype(data.dtype, "complex floating"):
        raise _not_real(name, data.dtype)
    return Values(name, source.adopted(data), source)


def as_host_floats(name: str, data: Data) -> Any:
    """Return a small argument as a NumPy array of finite floats."""
    values = as_values(name, data)
    if values.source.tracks_gradient:
        raise no_gradient(f"`{name}`")
    array = values.source.to_numpy(values.array).astype(np.float64)
    if values.mask is not None or not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite, but it holds NaN, infinity or a gap.")
    return array


def choose_backend(backend: str | None, *arguments: Values | None) -> Backend:
    """Return the backend asked for, or else the one that holds the arguments."""
    placed = [a for a in arguments if a is not None and a.source is not HOST]
    # One argument with a gradient makes the whole call carry it.
    placed.sort(key=lambda argument: not argument.source.tracks_gradient)
    if backend is not None:
        # A bare library name leaves arrays of that library on their own device.
        own = next((a.source for a in placed if a.source.name == backend), None)
        bk = own or backend_named(backend)
        for argument in placed:
            bk = backend_for_state(bk, argument.source)
        return bk
    for other in placed[1:]:
        if not other.source.same_place(placed[0].source):
            raise TypeError(
                f"`{placed[0].name}` is on {placed[0].source.place} but `{other.name}` is on "
                f"{other.source.place}. Move one of them with `gf.asarray`, or pass `backend=`."
            )
    return placed[0].source if placed else HOST
