"""NumPy: cache-sized blocks, reused buffers and threads."""

import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from gramfit._devices import numpy_packed, numpy_sorting, threads
from gramfit._devices.base import IndexedBackend
from gramfit._devices.numpy_namespace import SMALL_ARRAY, NumpyNamespace, ones_row
from gramfit._types import Array, Indices

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORTH_BLAS_THREADS = 1200
_NAMESPACE = NumpyNamespace()

_buffers: contextvars.ContextVar[dict[tuple[int, str], Array] | None] = contextvars.ContextVar(
    "buffers", default=None
)


class NumpyBackend(IndexedBackend):
    """NumPy on the host."""

    on_host = True

    def __init__(self, name: str = "numpy") -> None:
        super().__init__(name, _NAMESPACE, "cpu", tile_elements=2**20)

    def scope(self, size: int | None = None) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore") if size is None else self._passes_scope(size)

    @contextmanager
    def _passes_scope(self, size: int) -> Iterator[None]:
        token = _buffers.set({})
        # BLAS's threads spin for a while after any call that wakes them, on the cores of ours.
        quiet = size <= _WORTH_BLAS_THREADS
        try:
            with np.errstate(all="ignore"), threads.one_blas_thread() if quiet else nullcontext():
                yield
        finally:
            _buffers.reset(token)

    def thread_count(self) -> int:
        return threads.thread_count()

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        if len(items) < 2 or (count := min(len(items), self.thread_count())) < 2:
            return [function(item) for item in items]
        return threads.map_in_threads(function, items, count)

    def from_numpy(self, array: Any) -> Array:
        return array

    def to_numpy(self, array: Array) -> Any:
        return np.asarray(array)

    def publish(self, array: Array) -> Array:
        return array[()] if array.ndim == 0 else array

    def floats(self, array: Array) -> Array:
        return array.astype(np.float64, copy=False)

    def operand(self, array: Array) -> Array:
        # NumPy converts on the fly, which saves a copy.
        return array if array.itemsize <= 8 else self.floats(array)

    def scratch(self, shape: tuple[int, ...], purpose: str, dtype: Any = None) -> Array:
        size, buffers = math.prod(shape), _buffers.get()
        if size < SMALL_ARRAY or buffers is None:
            return np.empty(shape, dtype)
        key = (get_ident(), purpose)
        if key not in buffers or buffers[key].size < size:
            buffers[key] = np.empty(size)
        return buffers[key].view(np.dtype(dtype))[:size].reshape(shape)

    def ones_row(self, length: int) -> Array:
        return ones_row(length)

    def by_column(self, out: Array, operation: str, block: Array, values: Array) -> Array:
        ufunc, values = getattr(np, operation), values.astype(out.dtype, copy=False)
        if out.size < SMALL_ARRAY:
            return ufunc(block, values[..., None], out=out)
        if block.dtype != out.dtype:
            # A plain conversion and a second pass are quicker than converting on the fly.
            out[...] = block
            block = out
        if (
            block.shape == out.shape
            and numpy_packed.is_packed(block)
            and numpy_packed.is_packed(out)
        ):
            numpy_packed.apply_by_column(ufunc, block, values, out)
            return out
        return ufunc(block, values[..., None], out=out)

    def take(self, array: Array, index: slice | Indices, axis: int = 0) -> Array:
        # `take` would first copy the whole of a strided array.
        if isinstance(index, slice) or not array.flags.c_contiguous:
            return array[..., index] if axis == -1 else array[(*[slice(None)] * axis, index)]
        return array.take(index, axis)

    def take_to_scratch(self, array: Array, index: slice | Indices, purpose: str) -> Array:
        if isinstance(index, slice):
            return array[index]
        out = self.scratch((len(index), *array.shape[1:]), purpose, array.dtype)
        return array.take(index, 0, out, mode="clip")

    def gather(self, array: Array, index: tuple[Indices, ...]) -> Array:
        return self.take(array, index[0]) if len(index) == 1 else array[index]

    def order_by_code(self, codes: Array, n_codes: int) -> tuple[Array, Indices]:
        return numpy_sorting.order_by_code(codes, n_codes, self.map)

    def keep_where(self, keep: Array, values: Array) -> Array:
        # `where` branches on each element, which is slow on scattered gaps.
        return (self.floats(values).view(np.int64) * keep).view(np.float64)
