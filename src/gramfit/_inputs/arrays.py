"""Turning an argument into an array of real numbers, in the library that it came from."""

import datetime
import sys
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from gramfit._basis.terms import as_slice
from gramfit._devices import (
    HOST,
    Backend,
    backend_for_state,
    backend_named,
    backend_of,
    borrower_of,
    no_gradient,
    strides_of,
)
from gramfit._inputs.kinds import (
    DURATIONS,
    NUMBERS,
    UNKNOWN,
    Response,
    as_moment,
    check_kinds,
    is_moment,
    kind_of_array,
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
    kind: str = NUMBERS

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return tuple(self.array.shape)

    @property
    def float_type(self) -> Any:
        """The type of results that follow this argument."""
        dtype, xp = self.array.dtype, self.source.xp
        if self.source.same_place(HOST):
            return dtype.newbyteorder("=") if dtype.kind == "f" else np.float64
        return dtype if xp.isdtype(dtype, "real floating") else self.source.dtype

    @property
    def rounding(self) -> float:
        """The relative precision of the values."""
        return float(self.source.xp.finfo(self.float_type).eps)

    @property
    def response(self) -> Response:
        """What a model remembers of this argument, if it is y."""
        return Response(self.kind, max(32, min(64, self.source.xp.finfo(self.float_type).bits)))

    def for_work_on(self, bk: Backend) -> Values:
        """Give a borrowed array back if `bk` carries a gradient, which NumPy would lose."""
        if not bk.tracks_gradient or (owner := self.source.owner) is self.source:
            return self
        return self._replace(array=owner.given_back(self.array), source=owner)

    def indexed(self, key: Any) -> Values:
        """Apply a basic index."""
        mask = None if self.mask is None else self.mask[key]
        return self._replace(array=self.array[key], mask=mask)

    def with_columns(self, picked: tuple[int, ...]) -> Values:
        """Keep some positions of the last axis."""
        is_repeated = (strides_of(self.array) or [1])[-1] == 0
        index = slice(len(picked)) if is_repeated else as_slice(np.array(picked))
        mask = None if self.mask is None else self.mask[..., picked]
        return self._replace(array=self.source.take(self.array, index, -1), mask=mask)

    def with_last(self, axis: int) -> Values:
        """Move an axis to the end."""
        if axis in (-1, self.array.ndim - 1):
            return self
        mask = None if self.mask is None else np.moveaxis(self.mask, axis, -1)
        array = compat.array_namespace(self.array).moveaxis(self.array, axis, -1)
        return self._replace(array=array, mask=mask)


def is_dask(data: Data) -> bool:
    """Tell whether an argument is a Dask array."""
    return not isinstance(data, np.ndarray) and bool(compat.is_dask_array(data))


def is_labelled(data: Data) -> bool:
    """Tell whether an argument is an xarray DataArray or Dataset."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(data, xarray.DataArray | xarray.Dataset)


def is_dataset(data: Data) -> bool:
    """Tell whether an argument is an xarray Dataset."""
    return data is not None and is_labelled(data) and hasattr(type(data), "data_vars")


def refuse_dataset(name: str, data: Data) -> None:
    """Raise if an argument that must be one array is a Dataset."""
    if is_dataset(data):
        raise TypeError(f"`{name}` is an xarray Dataset. Pass one of its variables, or a frame.")


def from_objects(name: str, objects: Any) -> tuple[Any, str]:
    """Convert Python objects to floats or to dates, and name their kind. None becomes a gap."""
    types = set(map(type, objects.flat))
    if any(issubclass(one, str | bytes) for one in types):
        raise _text_error(name, next(v for v in objects.flat if isinstance(v, str | bytes)))
    gaps = np.fromiter(map(is_missing, objects.flat), bool, objects.size).reshape(objects.shape)
    try:
        if gaps.all():
            return np.full(objects.shape, np.nan), UNKNOWN
        if any(issubclass(one, datetime.timedelta | np.timedelta64) for one in types):
            return np.where(gaps, _NONE, objects).astype("m8[us]"), DURATIONS
        if not any(map(is_moment, types)):
            return np.where(gaps, np.nan, objects).astype(np.float64), NUMBERS
        moments, kinds = zip(*map(as_moment, objects[~gaps]), strict=True)
        if len(set(kinds)) > 1:
            raise TypeError(f"it mixes {' and '.join(sorted(set(kinds)))}")
        known = np.array(moments, dtype="M8")
        dates = np.full(objects.shape, "NaT", known.dtype)
        dates[~gaps] = known
        return dates, kinds[0]
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"`{name}` must hold real numbers or dates ({error}). Convert it first."
        ) from None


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


def mask_of(*containers: Any) -> Any:
    """Return the first `mask` that hides a value, as NumPy's and astropy's arrays have."""
    for container in containers:
        mask = getattr(container, "mask", None)
        if isinstance(mask, np.ndarray | np.bool_) and mask.any():
            return np.broadcast_to(mask.astype(bool, copy=False), np.shape(container))
    return None


def is_stored(data: Data) -> bool:
    """Tell whether an argument is an array in a file, as those of zarr, h5py and netCDF4 are."""
    if data is None or type(data) is np.ndarray:
        return False
    is_chunked = hasattr(type(data), "chunks") or hasattr(type(data), "chunking")
    return is_chunked and hasattr(data, "shape") and not (is_dask(data) or is_labelled(data))


def as_host_array(data: Data) -> Any:
    """Return a NumPy array or a subclass. Only by indexing does a file's array bring its mask."""
    return np.asanyarray(data[...] if is_stored(data) else data)


def knows_more(data: Data) -> bool:
    """Tell whether converting an argument to a plain array might lose what it knows."""
    is_wrapper = is_labelled(data) or is_stored(data) or _holds_containers(data)
    return is_wrapper or mask_of(data) is not None or kind_of_array(data) != NUMBERS


def _holds_containers(data: Any) -> bool:
    """Tell whether a list holds arrays that may know more than their values."""
    return isinstance(data, list | tuple) and any(
        hasattr(one, "mask") or hasattr(one, "to") or hasattr(one, "chunking")
        or (issubclass(one, list | tuple) and any(map(_holds_containers, data)))
        for one in set(map(type, data))
    )  # fmt: skip


def _stacked(name: str, parts: list[Values]) -> Values:
    known = [part for part in parts if part.mask is None or not part.mask.all()] or parts
    kinds = [part.kind for part in known]
    check_kinds(
        [f"An item of `{name}`"] * len(kinds), kinds, kinds[:1] * len(kinds), "in the first"
    )
    masks = [np.zeros(part.shape, bool) if part.mask is None else part.mask for part in parts]
    plain = _host_values(name, [part.array for part in parts])
    return plain._replace(mask=mask_of(np.ma.array(plain.array, mask=masks)), kind=kinds[0])


def _host_values(name: str, data: Data) -> Values:
    if type(data) is np.ndarray and data.dtype.kind in "fiub":
        return Values(name, data, HOST)
    if _holds_containers(data):
        return _stacked(name, [_host_values(name, item) for item in data])
    try:
        converted = as_host_array(getattr(data, "magnitude", data))
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"`{name}` is not a rectangular array ({error}) For problems of different lengths, "
            "join the rows and pass `groups=`."
        ) from None
    array, mask = np.asarray(converted), mask_of(converted, data)
    kind, letter = kind_of_array(data, array.dtype), array.dtype.kind
    if letter == "O":
        array, kind = from_objects(name, array if mask is None else np.where(mask, _NONE, array))
    elif letter in "UST":
        raise _text_error(name, array.item(0) if array.size else "")
    elif array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32):
        array = array.astype(np.float32)
    elif letter not in "fiubmM":
        raise _not_real(name, array.dtype)
    return Values(name, array, HOST, mask, kind)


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
    if is_labelled(data):
        refuse_dataset(name, data)
        return as_values(name, data.compute().data)
    if hasattr(data, "toarray") or hasattr(data, "todense"):
        raise TypeError(f"`{name}` is sparse, which is not supported. Convert it to a dense array.")
    if not compat.is_array_api_obj(data):
        return _host_values(name, data)
    source = backend_of(data)
    if source.xp.isdtype(data.dtype, "complex floating"):
        raise _not_real(name, data.dtype)
    data = source.adopted(data)
    if (view := source.lent(data)) is not None:
        return Values(name, view, borrower_of(source))
    return Values(name, data, source)


def as_host_floats(name: str, data: Data) -> Any:
    """Return a small argument as a NumPy array of finite floats."""
    values = as_values(name, data)
    if values.source.tracks_gradient:
        raise no_gradient(f"`{name}`")
    array = values.source.to_numpy(values.array).astype(np.float64)
    if values.mask is not None or not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite, but it holds NaN, infinity or a masked value.")
    return array


def choose_backend(backend: str | None, *arguments: Values | None) -> Backend:
    """Return the backend asked for, or else the one that holds the arguments."""
    placed = [a for a in arguments if a is not None and a.source is not HOST]
    # One argument with a gradient makes the whole call carry it.
    placed.sort(key=lambda argument: not argument.source.tracks_gradient)
    if backend is not None:
        # A bare library name leaves arrays of that library on their own device.
        own = next((a.source.owner for a in placed if a.source.owner.name == backend), None)
        bk = own or backend_named(backend)
        for argument in placed:
            bk = backend_for_state(bk, argument.source)
        return bk
    for other in placed[1:]:
        if not (theirs := other.source.owner).same_place(first := placed[0].source.owner):
            raise TypeError(
                f"`{placed[0].name}` is on {first.place} but `{other.name}` is on "
                f"{theirs.place}. Move one of them with `gf.asarray`, or pass `backend=`."
            )
    return placed[0].source if placed else HOST
