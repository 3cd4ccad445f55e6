"""A device: its scope, threads, transfers and buffers, in their portable form."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np

from gramfit._devices.layout import is_row_major
from gramfit._devices.namespace import Namespace
from gramfit._types import Array, Indices

# An array of up to this many values crosses to or from a device as fast as one value does.
_SMALL_TRANSFER = 4096


def no_gradient(what: str) -> TypeError:
    """Word the error for something that would lose a gradient."""
    return TypeError(
        f"No gradient can flow through {what}. Call `.detach()` on tensors first, call it outside "
        "torch.func, jax.jit, jax.vmap and jax.grad, or use `gramfit.kernels`."
    )


class Fusing(NamedTuple):
    """When a backend compiles kernels, and how it shares out their rows."""

    least_values: int
    """A job with fewer terms in all its rows is not worth a kernel."""
    lane_rows: int
    """The most rows that one thread, or one team of threads, sums alone."""


HOSTED_FROM_A_GPU = 2**13
"""NumPy solves a system of this many entries in the time that a GPU takes to launch its steps."""


class Card(NamedTuple):
    """What a GPU offers to a kernel."""

    shared_bytes: int
    """The most shared memory that one block of threads may have."""
    n_multiprocessors: int


class Backend:
    """An array library on one device.

    This class serves any library that follows the standard. A subclass replaces a primitive
    only where its library has a faster or a safer way.
    """

    mutable = True
    """Whether arrays can be written in place."""

    on_host = False
    """Whether a call costs so little that blocks should be sized for the cache."""

    tracks_gradient = False
    """Whether autograd or a JAX transformation is following the arrays."""
    fusing: Any = None
    """A `Fusing`, if there is a compiler."""
    most_hosted = 0
    """A step of many small operations runs on the host, if it is given at most this many values."""
    uploaded_types: tuple[Any, ...] = (np.float32, np.bool_)
    """Data of other types is widened on the host. Some devices would truncate 64-bit integers."""
    keeps_groups = False
    """Whether group labels are sorted on the device."""
    tracer: Any = None
    """The backend itself if its arrays are symbols, from which a kernel will be made."""

    def __init__(self, name: str, xp: Namespace, device: Any, *, tile_elements: int = 2**22):
        self.name = name
        self._untracked: Backend | None = None
        self.xp = xp
        self.device = device
        self.tile_elements = tile_elements
        with self.scope():
            self.dtype = xp.float64 if self._has(xp.float64) else xp.float32
            self.int_dtype = xp.int64 if self._has(xp.int64) else xp.int32
        self.limits = np.finfo(np.float64 if self.dtype == xp.float64 else np.float32)
        self.eps = float(self.limits.eps)
        largest = -self.limits.minexp - 1
        with self.scope():
            self.powers_of_two = self.constant(np.ldexp(1.0, np.arange(-largest, largest + 1)))

    def _has(self, dtype: Any) -> bool:
        return dtype in self.xp.__array_namespace_info__().dtypes(device=self.device).values()

    @property
    def spec(self) -> str:
        """The value of `backend=` that asks for this backend."""
        return f"{self.name}:{self.device}"

    @property
    def owner(self) -> Backend:
        """The backend whose arrays the user holds."""
        return self

    @property
    def place(self) -> str:
        """The library and device, for messages."""
        return f"{self.name} ({self.device})"

    def same_place(self, other: Backend) -> bool:
        """Tell whether this backend can use the arrays of `other` as they are."""
        return self is other or (self.xp is other.xp and bool(self.device == other.device))

    # Running

    def scope(self, size: int | None = None) -> AbstractContextManager[Any]:
        """Set the library up for our arithmetic, in which inf and NaN are tested for later.

        Work that passes over rows gives the `size` of its matrices.
        """
        return np.errstate(all="ignore")

    def call[Result](
        self, function: Callable[..., Result], args: Any, static: dict[str, Any]
    ) -> Result:
        """Run a pure function. `args` hold its arrays and `static` its hashable settings."""
        return function(*args, **static)

    def compiles(self, n_values: int) -> bool:
        """Tell whether a job of this size should be compiled."""
        return self.fusing is not None and n_values >= self.fusing.least_values

    def compilation_target(self) -> Any:
        """Return a `Card` or a `Processor`. Raises `RuntimeError` if nothing can be compiled."""
        raise NotImplementedError

    def launch(
        self,
        source: str,
        arguments: Sequence[Any],
        n_blocks: int,
        n_threads: int,
        shared_bytes: int,
    ) -> None:
        """Compile CUDA source, once, and run it on blocks of threads."""
        raise NotImplementedError

    def thread_count(self) -> int:
        """Return the number of blocks that may be worked on at once."""
        return 1

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Apply `function` to independent blocks of work."""
        return [function(item) for item in items]

    def is_out_of_memory(self, error: Exception) -> bool:
        """Tell whether an error means that the device is full."""
        return False

    def shrunk(self) -> Self:
        """Return this backend with smaller blocks, after the device ran out of memory."""
        smaller = copy.copy(self)
        vars(smaller).pop("tracking", None)
        smaller.tile_elements = self.tile_elements // 8
        return smaller

    # Gradients

    @functools.cached_property
    def tracking(self) -> Self:
        """The same device, for arrays that carry a gradient. Writing in place would lose it."""
        twin = copy.copy(self)
        twin.tracks_gradient, twin.mutable, twin._untracked = True, False, self
        return twin

    @property
    def untracked(self) -> Backend:
        """The same device, for plain values."""
        return self._untracked or self

    def differentiably[Result](self, function: Callable[[Array], Result], array: Array) -> Result:
        """Call `function`, such that a backward pass through it has the working precision too."""
        return function(array)

    def only_derivative(self, array: Array) -> Array:
        """Return zeros that have the first derivative of `array`, and refuse a second."""
        raise no_gradient("a fit")

    # Moving data

    def from_numpy(self, array: Any) -> Array:
        """Copy a host array to the device, in a type that the device has."""
        if array.dtype.kind == "f" and array.dtype != np.float32:
            array = array.astype(self.limits.dtype, copy=False)
        elif array.dtype.kind in "iu" and self.int_dtype != self.xp.int64:
            array = array.astype(np.int32)
        return self.xp.asarray(array, device=self.device)

    def indices(self, index: Indices | Array) -> Array:
        """Put positions on the device, unless they are there. They must not be written to."""
        if not isinstance(index, np.ndarray):
            return index
        if self.on_host or self.tracer or not self.mutable or index.size > _SMALL_TRANSFER:
            return self.from_numpy(index)
        return self._kept_indices(index.tobytes(), index.dtype, index.shape)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def _kept_indices(self, content: bytes, dtype: Any, shape: tuple[int, ...]) -> Array:
        return self.from_numpy(np.frombuffer(content, dtype).reshape(shape).copy())

    def to_numpy(self, array: Array) -> Any:
        """Read an array back to the host. This is the only place where we wait for a device."""
        home = self.xp.__array_namespace_info__().default_device()
        return np.from_dlpack(self.xp.asarray(array, device=home, copy=True))

    def any_true(self, array: Array) -> bool:
        """Tell whether any value is nonzero. A large array is reduced on the device."""
        is_large = math.prod(array.shape) > _SMALL_TRANSFER and not self.on_host
        return bool(self.to_numpy(self.xp.any(array) if is_large else array).any())

    def read_nonzero(self, values: Array) -> tuple[Indices, Any]:
        """Read back the positions and the values of a vector's nonzero entries, which are few."""
        if values.shape[0] <= _SMALL_TRANSFER or self.on_host or not self.mutable:
            whole = self.to_numpy(values)
            return (positions := np.flatnonzero(whole)), whole[positions]
        if not self.any_true(values):
            return np.empty(0, np.intp), np.empty(0, np.int8)
        (positions,) = self.xp.nonzero(values)
        return self.to_numpy(positions), self.to_numpy(self.take(values, positions))

    def receive(self, array: Array, source: Backend) -> Array:
        """Bring an array over from `source`, if it is not here already."""
        if self.same_place(source):
            return self.gathered(array)
        return self.from_numpy(source.to_numpy(array))

    def gathered(self, array: Array) -> Array:
        """Bring a part of an array that spans several devices onto this one."""
        return array

    def adopted(self, array: Array) -> Array:
        """Return a user's array in a form that blocks can be read from."""
        return array

    def lent(self, array: Array) -> Any:
        """Return a NumPy view of a user's array, or None if the work must stay in this library."""
        return None

    def given_back(self, array: Any) -> Array:
        """Publish a host array that nothing else will write to."""
        raise NotImplementedError

    def publish(self, array: Array) -> Array:
        """Return a result in the form that the library's users expect. Call outside `scope`."""
        return array

    def narrows_results(self) -> bool:
        """Tell whether `publish` turns float64 into float32. Call outside `scope`."""
        return False

    # Making arrays

    def floats(self, array: Array) -> Array:
        """Convert to the working precision."""
        return self.xp.astype(array, self.dtype, copy=False)

    def operand(self, array: Array) -> Array:
        """Make an array fit for arithmetic with one of the working precision."""
        return self.floats(array)

    def constant(self, values: Any) -> Array:
        """Put host numbers on the device, in the working precision."""
        return self.from_numpy(np.asarray(values, dtype=self.limits.dtype))

    def shared_constant(self, values: Any) -> Array:
        """Do what `constant` does, but upload small values only once. They are read-only."""
        return self.indices(np.asarray(values, dtype=self.limits.dtype))

    def full(self, shape: tuple[int, ...], value: float, dtype: Any = None) -> Array:
        """Make an array of one value, in the working precision unless told otherwise."""
        return self.xp.full(
            shape, value, dtype=self.dtype if dtype is None else dtype, device=self.device
        )

    def empty(self, shape: tuple[int, ...], dtype: Any = None) -> Array:
        """Make an array to be filled by `put`."""
        return self.xp.empty(
            shape, dtype=self.dtype if dtype is None else dtype, device=self.device
        )

    def scratch(self, shape: tuple[int, ...], purpose: str, dtype: Any = None) -> Array:
        """Make a buffer that stays valid until this thread next asks with the same purpose."""
        return self.empty(shape, dtype)

    def scratch_like(
        self, block: Array, shape: tuple[int, ...], purpose: str, dtype: Any = None
    ) -> Array:
        """Make a `scratch` buffer (columns, ..., rows) that suits the layout of `block`."""
        if not (self.mutable and is_row_major(block)):
            return self.scratch(shape, purpose, dtype)
        turned = self.scratch((*shape[1:], shape[0]), purpose, dtype)
        return self.xp.permute_dims(turned, (len(shape) - 1, *range(len(shape) - 1)))

    def eye(self, size: int) -> Array:
        """Make an identity matrix."""
        return self.xp.eye(size, dtype=self.dtype, device=self.device)

    # Reading and writing parts. A write returns the array, which may be a new one.

    def take(self, array: Array, index: slice | Indices, axis: int = 0) -> Array:
        """Select along one axis."""
        if isinstance(index, slice):
            return array[..., index] if axis == -1 else array[(*[slice(None)] * axis, index, ...)]
        return self.xp.take(array, self.indices(index), axis=axis)

    def gather(self, array: Array, index: tuple[Indices, ...]) -> Array:
        """Index the leading axes with arrays that broadcast together."""
        lead, rest = array.shape[: len(index)], array.shape[len(index) :]
        flat = np.ravel_multi_index(index, lead)
        rows = self.take(self.xp.reshape(array, (int(np.prod(lead)), *rest)), flat.ravel())
        return self.xp.reshape(rows, (*flat.shape, *rest))

    def put(self, array: Array, key: Any, values: Array) -> Array:
        """Write at a basic index."""
        return self.xp.written(array, key, values)

    def put_along(self, array: Array, index: slice | Indices, values: Array, axis: int) -> Array:
        """Write at distinct positions along one axis, which is 0 or -1."""
        if isinstance(index, slice):
            return self.put(array, (index, ...) if axis == 0 else (..., index), values)
        return self._scatter(array, index, values, axis)

    def _scatter(self, array: Array, index: Indices, values: Array, axis: int) -> Array:
        # The standard cannot assign through an index array.
        shape = list(array.shape)
        source = np.arange(shape[axis])
        source[index] = shape[axis] + np.arange(len(index))
        shape[axis] = len(index)
        both = self.xp.concat([array, self.xp.broadcast_to(values, tuple(shape))], axis=axis)
        return self.take(both, source, axis)

    def compute_into(self, out: Array, key: Any, operation: str, a: Array, b: Array) -> Array:
        """Write the elementwise `operation` of `a` and `b` to `out[key]`."""
        return self.put(out, key, getattr(self.xp, operation)(a, b))

    def add_into(self, out: Array, key: Any, values: Array) -> Array:
        """Add values to `out[key]`."""
        return self.compute_into(out, key, "add", out[key], values)

    def by_column(self, out: Array, operation: str, block: Array, values: Array) -> Array:
        """Write the `operation` of a block (..., rows) and one value per column (...) to `out`."""
        block, values = (self.xp.astype(a, out.dtype, copy=False) for a in (block, values))
        if not is_row_major(out):
            return self.compute_into(out, ..., operation, block, values[..., None])
        # CuPy's threads follow the order of the axes, not of memory, and should read neighbours.
        stored, *others = (self.xp.moveaxis(a, 0, -1) for a in (out, block, values[..., None]))
        self.compute_into(stored, ..., operation, stored if block is out else others[0], others[1])
        return out

    def order_by_code(self, codes: Array, n_codes: int) -> tuple[Array, Indices]:
        """Sort rows by their codes, stably. Also returns how many have each code from -1 up."""
        order = self.xp.argsort(codes, stable=True)
        ends = self.xp.searchsorted(self.take(codes, order), self.indices(np.arange(n_codes + 1)))
        return order, np.diff(self.to_numpy(ends), prepend=0)

    def keep_where(self, keep: Array, values: Array) -> Array:
        """Return `values` where `keep` is true and 0 elsewhere, whatever was there."""
        return self.xp.where(keep, values, 0.0)


class IndexedBackend(Backend):
    """A library with NumPy's index arrays and `out=` arguments."""

    def gather(self, array: Array, index: tuple[Indices, ...]) -> Array:
        return array[tuple(map(self.indices, index))]

    def _scatter(self, array: Array, index: Indices, values: Array, axis: int) -> Array:
        positions = self.indices(index)
        return self.put(array, positions if axis == 0 else (..., positions), values)

    def compute_into(self, out: Array, key: Any, operation: str, a: Array, b: Array) -> Array:
        if not self.mutable:
            return super().compute_into(out, key, operation, a, b)
        # CuPy copies an operand that overlaps the output, unless it is the very same object.
        getattr(self.xp, operation)(a, b, out=out if key is ... else out[key])
        return out

    def add_into(self, out: Array, key: Any, values: Array) -> Array:
        if not self.mutable:
            return super().add_into(out, key, values)
        self.compute_into(view := out[key], ..., "add", view, values)
        return out


def compiled[Result, **Signature](
    function: Callable[Signature, Result],
) -> Callable[Signature, Result]:
    """Mark a pure function that a compiling backend may treat as one operation.

    Arrays, and tuples of them, go by position. Settings go by keyword, `bk` among them.
    """

    @functools.wraps(function)
    def run(*args: Signature.args, **static: Signature.kwargs) -> Result:
        bk: Any = static["bk"]
        result: Result = bk.call(function, args, static)
        return result

    return run
