"""NumPy: cache-sized blocks, reused buffers and threads."""

import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from gramfit._backends import folding, numpy_namespace, threads
from gramfit._backends.base import IndexedBackend
from gramfit._types import Array, Indices

Item = TypeVar("Item")
Result = TypeVar("Result")

# Below this size the allocator is quicker than a look-up.
_SMALL_BUFFER = 2**13
# BLAS packs both operands of a matrix product, which does not pay for so few rows.
_FEW_ROWS = 4
_WORTH_BLAS_THREADS = 1200

_buffers: contextvars.ContextVar[dict[tuple[int, str], Array] | None] = contextvars.ContextVar(
    "buffers", default=None
)


@functools.cache
def _ones(length: int) -> Array:
    ones = np.ones((1, length))
    ones.flags.writeable = False
    return ones


class NumpyBackend(IndexedBackend):
    """NumPy on the host."""

    on_host = True

    def __init__(self) -> None:
        super().__init__("numpy", numpy_namespace, "cpu", tile_elements=2**20)

    @contextmanager
    def scope(self, size: int | None = None) -> Iterator[None]:
        token = _buffers.set({})
        # BLAS's threads spin for a while after any call that wakes them, on the cores of ours.
        quiet = size is not None and size <= _WORTH_BLAS_THREADS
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

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.strides)

    def floats(self, array: Array) -> Array:
        return array.astype(np.float64, copy=False)

    def operand(self, array: Array) -> Array:
        # NumPy converts on the fly, which saves a copy.
        return array if array.itemsize <= 8 else self.floats(array)

    def scratch(self, shape: tuple[int, ...], purpose: str, dtype: Any = None) -> Array:
        size, buffers = math.prod(shape), _buffers.get()
        if size < _SMALL_BUFFER or buffers is None:
            return np.empty(shape, dtype)
        key = (get_ident(), purpose)
        if key not in buffers or buffers[key].size < size:
            buffers[key] = np.empty(size)
        return buffers[key].view(np.dtype(dtype))[:size].reshape(shape)

    def ones_row(self, length: int) -> Array:
        return _ones(1 << length.bit_length())[:, :length]

    def by_column(self, out: Array, operation: str, block: Array, values: Array) -> Array:
        ufunc, values = getattr(np, operation), values.astype(out.dtype, copy=False)
        if out.size < _SMALL_BUFFER:
            return ufunc(block, values[..., None], out=out)
        if block.dtype != out.dtype:
            # A plain conversion and a second pass are quicker than converting on the fly.
            out[...] = block
            block = out
        if block.shape == out.shape and folding.is_packed(block) and folding.is_packed(out):
            folding.apply_by_column(ufunc, block, values, out)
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

    def keep_where(self, keep: Array, values: Array) -> Array:
        # `where` branches on each element, which is slow on scattered gaps.
        return (self.floats(values).view(np.int64) * keep).view(np.float64)

    def reduce_rows(self, operation: str, array: Array) -> Array:
        if array.ndim == 3 and array.shape[1] == 1:
            return self.reduce_rows(operation, array[:, 0])[:, None]
        if operation == "sum":
            ones = self.ones_row(array.shape[-1])
            if array.ndim == 2:
                return self.matmul(array, ones.T)[:, 0]
            return self.project(array, ones) if self.is_row_major(array) else array @ ones[0]
        if array.ndim == 2 and folding.is_packed(array):
            return folding.reduce_by_column(
                lambda a: getattr(a, operation)(axis=0), operation, array
            )
        return getattr(array, operation)(axis=-1)

    def dot_rows(self, a: Array, b: Array) -> Array:
        if a.strides[-1] == b.strides[-1] == 8:
            if a.size == b.size == a.shape[-1]:
                return np.dot(a.ravel(), b.ravel()).reshape(a.shape[:-1])
            # `vecdot` is the quickest, but holds the GIL unless it has many outputs.
            if a.size > 500 * a.shape[-1] or a.size < _SMALL_BUFFER:
                return np.vecdot(a, b)
        elif a.ndim == 2 and a.shape == b.shape and folding.is_packed(a) and folding.is_packed(b):
            return folding.reduce_by_column(self.sum_products, "sum", a, b)
        return np.einsum("...i,...i->...", a, b)

    def sum_products(self, a: Array, b: Array) -> Array:
        return np.einsum("i...,i...->...", a, b)

    def matmul(self, a: Array, b: Array) -> Array:
        if a.shape[1] == 1:
            return a * b
        # `@` holds the GIL when its result is small, however long the sums are.
        if a.shape[0] * b.shape[1] > 500 or not (a.flags.forc and b.flags.forc):
            return a @ b
        if 1 < a.shape[0] < _FEW_ROWS and a.shape[1] > 1000:
            return np.stack([np.dot(row, b) for row in a])
        return np.dot(a, b)

    def cross(self, left: Array, right: Array) -> Array:
        if left.shape[1] > 1 and left.shape[0] * right.shape[0] <= 16 and left.strides[-1] == 8:
            return np.vecdot(left[:, None], right[None])
        return super().cross(left, right)

    def combine(self, weights: Array, rows: Array) -> Array:
        if rows.shape[-1] == 1:
            return super().combine(weights, rows)
        return np.einsum("kb,kjb->jb", weights, rows)

    def qr_r(self, matrices: Array) -> Array:
        return np.linalg.qr(matrices, mode="r")
