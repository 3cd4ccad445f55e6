"""The primitives that kernels need beyond the Array API, in their portable form."""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, ParamSpec, Self, TypeVar

import numpy as np

from gramfit._types import Array, Indices

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# A device reduces a long last axis with one thread block, so it is cut into runs first.
_REDUCTION_RUN = 256
# With fewer columns than this, turning a block costs less than working it as it lies.
_ROW_MAJOR_COLUMNS = 4


class Backend:
    """An array library on one device.

    This class serves any library that follows the standard. A subclass replaces a primitive
    only where its library has a faster or a safer way.
    """

    mutable = True
    """Whether arrays can be written in place."""

    on_host = False
    """Whether a call costs so little that blocks should be sized for the cache."""

    def __init__(self, name: str, xp: ModuleType, device: Any, *, tile_elements: int = 2**22):
        self.name = name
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
    def place(self) -> str:
        """The library and device, for messages."""
        return f"{self.name} ({self.device})"

    def same_place(self, other: "Backend") -> bool:
        """Tell whether this backend can use the arrays of `other` as they are."""
        return self is other or (self.xp is other.xp and bool(self.device == other.device))

    # Running

    def scope(self, size: int | None = None) -> AbstractContextManager[Any]:
        """Set the library up for our arithmetic, in which inf and NaN are tested for later.

        Work that passes over rows gives the `size` of its matrices.
        """
        return np.errstate(all="ignore")

    def call(self, kernel: Callable[..., Result], args: Any, static: dict[str, Any]) -> Result:
        """Run a pure kernel. `args` hold its arrays and `static` its hashable settings."""
        return kernel(*args, **static)

    def thread_count(self) -> int:
        """Return the number of blocks that may be worked on at once."""
        return 1

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to independent blocks of work."""
        return [function(item) for item in items]

    def is_out_of_memory(self, error: Exception) -> bool:
        """Tell whether an error means that the device is full."""
        return False

    def shrunk(self) -> Self:
        """Return this backend with smaller blocks, after the device ran out of memory."""
        smaller = copy.copy(self)
        smaller.tile_elements = self.tile_elements // 8
        return smaller

    # Moving data

    def from_numpy(self, array: Any) -> Array:
        """Copy a host array to the device, in a type that the device has."""
        if array.dtype.kind == "f" and array.dtype != np.float32:
            array = array.astype(self.limits.dtype, copy=False)
        elif array.dtype.kind in "iu" and self.int_dtype != self.xp.int64:
            array = array.astype(np.int32)
        return self.xp.asarray(array, device=self.device)

    def to_numpy(self, array: Array) -> Any:
        """Read an array back to the host. This is the only place where we wait for a device."""
        home = self.xp.__array_namespace_info__().default_device()
        return np.from_dlpack(self.xp.asarray(array, device=home, copy=True))

    def receive(self, array: Array, source: "Backend") -> Array:
        """Bring an array over from `source`, if it is not here already."""
        if self.same_place(source):
            return self.gathered(array)
        return self.from_numpy(source.to_numpy(array))

    def gathered(self, array: Array) -> Array:
        """Bring a part of an array that spans several devices onto this one."""
        return array

    def detached(self, array: Array) -> Array:
        """Return a user's array as plain values."""
        return array

    def publish(self, array: Array) -> Array:
        """Return a result in the form that the library's users expect. Call outside `scope`."""
        return array

    def narrows_results(self) -> bool:
        """Tell whether `publish` turns float64 into float32. Call outside `scope`."""
        return False

    def strides(self, array: Array) -> tuple[int, ...] | None:
        """Return an array's strides, if the library shows them."""
        return None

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

    def is_row_major(self, block: Array) -> bool:
        """Tell whether a block (columns, ..., rows) is best worked with its columns innermost."""
        strides = self.strides(block)
        wide = block.shape[0] >= _ROW_MAJOR_COLUMNS
        return bool(wide and strides and 0 < abs(strides[0]) < abs(strides[-1]))

    def _as_stored(self, block: Array) -> Array:
        # CuPy's threads follow the order of the axes, not of memory, and should read neighbours.
        return self.xp.moveaxis(block, 0, -1)

    def scratch_like(
        self, block: Array, shape: tuple[int, ...], purpose: str, dtype: Any = None
    ) -> Array:
        """Make a `scratch` buffer (columns, ..., rows) that suits the layout of `block`."""
        if not self.is_row_major(block):
            return self.scratch(shape, purpose, dtype)
        turned = self.scratch((*shape[1:], shape[0]), purpose, dtype)
        return self.xp.permute_dims(turned, (len(shape) - 1, *range(len(shape) - 1)))

    def ones_row(self, length: int) -> Array:
        """Return ones of shape (1, length), which must not be written to."""
        return self.full((1, length), 1.0)

    def eye(self, size: int) -> Array:
        """Make an identity matrix."""
        return self.xp.eye(size, dtype=self.dtype, device=self.device)

    # Reading and writing parts. A write returns the array, which may be a new one.

    def take(self, array: Array, index: slice | Indices, axis: int = 0) -> Array:
        """Select along one axis."""
        if isinstance(index, slice):
            return array[..., index] if axis == -1 else array[(*[slice(None)] * axis, index, ...)]
        return self.xp.take(array, self.from_numpy(index), axis=axis)

    def take_to_scratch(self, array: Array, index: slice | Indices, purpose: str) -> Array:
        """Select along the first axis, into a `scratch` buffer if that saves time."""
        return self.take(array, index)

    def gather(self, array: Array, index: tuple[Indices, ...]) -> Array:
        """Index the leading axes with arrays that broadcast together."""
        lead, rest = array.shape[: len(index)], array.shape[len(index) :]
        flat = np.ravel_multi_index(index, lead)
        rows = self.take(self.xp.reshape(array, (int(np.prod(lead)), *rest)), flat.ravel())
        return self.xp.reshape(rows, (*flat.shape, *rest))

    def put(self, array: Array, key: Any, values: Array) -> Array:
        """Write at a basic index."""
        array[key] = values
        return array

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

    def by_column(self, out: Array, operation: str, block: Array, values: Array) -> Array:
        """Write the `operation` of a block (..., rows) and one value per column (...) to `out`."""
        block, values = (self.xp.astype(a, out.dtype, copy=False) for a in (block, values))
        if not self.is_row_major(out):
            return self.compute_into(out, ..., operation, block, values[..., None])
        stored = self._as_stored(out)
        block = stored if block is out else self._as_stored(block)
        self.compute_into(stored, ..., operation, block, self._as_stored(values[..., None]))
        return out

    def keep_where(self, keep: Array, values: Array) -> Array:
        """Return `values` where `keep` is true and 0 elsewhere, whatever was there."""
        return self.xp.where(keep, values, 0.0)

    # Products. Rows of data lie along the last axis.

    def reduce_rows(self, operation: str, array: Array) -> Array:
        """Apply "sum", "min" or "max" along the last axis."""
        xp, reduce = self.xp, getattr(self.xp, operation)
        *lead, length = array.shape
        whole = length - length % _REDUCTION_RUN
        if self.on_host or whole < 4 * _REDUCTION_RUN:
            return reduce(array, axis=-1)
        if self.is_row_major(array):
            shape = (*lead[1:], _REDUCTION_RUN, whole // _REDUCTION_RUN, lead[0])
            runs = xp.reshape(self._as_stored(array[..., :whole]), shape)
            partial = xp.moveaxis(reduce(runs, axis=-3), -1, 0)
        else:
            shape = (*lead, whole // _REDUCTION_RUN, _REDUCTION_RUN)
            partial = reduce(xp.reshape(array[..., :whole], shape), axis=-1)
        return self.reduce_rows(operation, xp.concat([partial, array[..., whole:]], axis=-1))

    def dot_rows(self, a: Array, b: Array) -> Array:
        """Sum `a * b` along the last axis."""
        if a.shape == b.shape and self.is_row_major(a):
            return self.reduce_rows(
                "sum", self.xp.moveaxis(self._as_stored(a) * self._as_stored(b), -1, 0)
            )
        return self.reduce_rows("sum", a * b)

    def sum_products(self, a: Array, b: Array) -> Array:
        """Sum `a * b` along the first axis."""
        return self.xp.sum(a * b, axis=0)

    def matmul(self, a: Array, b: Array) -> Array:
        """Multiply two matrices."""
        return a @ b

    def cross(self, left: Array, right: Array) -> Array:
        """Multiply each pair of rows: (l, B, m), (r, B, m) -> (l, r, B)."""
        xp = self.xp
        if left.shape[1] == 1:
            # A single problem stays 2-D, where a device takes the transpose for free.
            return self.matmul(left[:, 0, :], right[:, 0, :].T)[..., None]
        product = xp.permute_dims(left, (1, 0, 2)) @ xp.permute_dims(right, (1, 2, 0))
        return xp.permute_dims(product, (1, 2, 0))

    def project(self, terms: Array, values: Array) -> Array:
        """Multiply each term by each problem's values: (p, 1 or B, m), (1 or B, m) -> (p, B)."""
        if terms.shape[1] == 1:
            return self.matmul(terms[:, 0, :], values.T)
        if self.is_row_major(terms):
            return (values[:, None, :] @ self.xp.permute_dims(terms, (1, 2, 0)))[:, 0, :].T
        return self.dot_rows(terms, values[None, ...])

    def combine(self, weights: Array, rows: Array) -> Array:
        """Sum rows with weights: (k, 1 or B), (k, j, 1 or B) -> (j, B)."""
        if rows.shape[-1] == 1:
            return self.matmul(rows[..., 0].T, weights)
        return self.xp.sum(weights[:, None, :] * rows, axis=0)

    def evaluate(self, coef: Array, terms: Array) -> Array:
        """Sum terms with coefficients: (p, 1 or B), (p, 1 or B, m) -> (B, m)."""
        if terms.shape[1] == 1:
            return self.matmul(coef.T, terms[:, 0, :])
        if self.is_row_major(terms):
            return (self.xp.permute_dims(terms, (1, 2, 0)) @ coef.T[..., None])[..., 0]
        return self.sum_products(coef[..., None], terms)

    # Factorizations, on stacks (B, m, p)

    def cholesky(self, matrices: Array) -> Array:
        """Return lower factors. This never raises: a factor that failed holds any values."""
        try:
            return self.xp.linalg.cholesky(matrices)
        except ValueError:
            if matrices.shape[0] == 1:
                return self.full(matrices.shape, float("nan"))
        middle = matrices.shape[0] // 2
        halves = [matrices[:middle, ...], matrices[middle:, ...]]
        return self.xp.concat([self.cholesky(half) for half in halves])

    def invert(self, matrices: Array) -> Array:
        """Invert matrices that are known not to be singular."""
        return self.xp.linalg.inv(matrices)

    def svd(self, matrices: Array) -> tuple[Array, Array, Array]:
        """Return the thin singular value decompositions of finite matrices."""
        if matrices.shape[-2] < matrices.shape[-1]:
            # LAPACK is quicker on a tall matrix, and cuSOLVER takes no other.
            v, s, ut = self.svd(matrices.mT)
            return ut.mT, s, v.mT
        u, s, vt = self.xp.linalg.svd(matrices, full_matrices=False)
        return u, s, vt

    def qr_r(self, matrices: Array) -> Array:
        """Return the triangular factors of reduced QR factorizations."""
        return self.xp.linalg.qr(matrices)[1]


class IndexedBackend(Backend):
    """A library with NumPy's index arrays, `out=` arguments and R-only QR."""

    def gather(self, array: Array, index: tuple[Indices, ...]) -> Array:
        return array[tuple(self.from_numpy(part) for part in index)]

    def _scatter(self, array: Array, index: Indices, values: Array, axis: int) -> Array:
        positions = self.from_numpy(index)
        return self.put(array, positions if axis == 0 else (..., positions), values)

    def compute_into(self, out: Array, key: Any, operation: str, a: Array, b: Array) -> Array:
        # CuPy copies an operand that overlaps the output, unless it is the very same object.
        getattr(self.xp, operation)(a, b, out=out if key is ... else out[key])
        return out


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a pure function that a compiling backend may treat as one operation.

    Arrays, and tuples of them, go by position. Settings go by keyword, `bk` among them.
    """

    @functools.wraps(function)
    def run(*args: Arguments.args, **static: Arguments.kwargs) -> Result:
        bk: Any = static["bk"]
        result: Result = bk.call(function, args, static)
        return result

    return run
