"""NumPy: cache-sized blocks, reused buffers and threads."""

import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from gramfit._backends import threads
from gramfit._backends.base import IndexedBackend
from gramfit._types import Array, Indices

Item = TypeVar("Item")
Result = TypeVar("Result")

# Below this size the allocator is quicker than a look-up.
_SMALL_BUFFER = 2**13
# BLAS packs both operands of a matrix product, which does not pay for so few rows.
_FEW_ROWS = 4

_buffers: contextvars.ContextVar[dict[tuple[int, str], Array] | None] = contextvars.ContextVar(
    "buffers", default=None
)


class NumpyBackend(IndexedBackend):
    """NumPy on the host."""

    on_host = True

    def __init__(self) -> None:
        super().__init__("numpy", np, "cpu", tile_elements=2**19)

    @contextmanager
    def scope(self) -> Iterator[None]:
        token = _buffers.set({})
        try:
            with np.errstate(all="ignore"):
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

    def scratch(self, shape: tuple[int, ...], purpose: str) -> Array:
        size, buffers = math.prod(shape), _buffers.get()
        if size < _SMALL_BUFFER or buffers is None:
            return np.empty(shape)
        key = (get_ident(), purpose)
        if key not in buffers or buffers[key].size < size:
            buffers[key] = np.empty(size)
        return buffers[key][:size].reshape(shape)

    def take(self, array: Array, index: slice | Indices, axis: int = 0) -> Array:
        # `take` would first copy the whole of a strided array.
        if isinstance(index, slice) or not array.flags.c_contiguous:
            return array[..., index] if axis == -1 else array[(*[slice(None)] * axis, index)]
        return array.take(index, axis)

    def take_to_scratch(self, array: Array, index: slice | Indices, purpose: str) -> Array:
        if isinstance(index, slice):
            return array[index]
        out = self.scratch((len(index), *array.shape[1:]), purpose)
        return array.take(index, 0, out, mode="clip")

    def gather(self, array: Array, index: tuple[Indices, ...]) -> Array:
        return self.take(array, index[0]) if len(index) == 1 else array[index]

    def keep_where(self, keep: Array, values: Array) -> Array:
        # `where` branches on each element, which is slow on scattered gaps.
        return (self.floats(values).view(np.int64) * keep).view(np.float64)

    def reduce_rows(self, operation: str, array: Array) -> Array:
        if operation == "sum":
            return array @ np.ones(array.shape[-1])
        return getattr(array, operation)(axis=-1)

    def dot_rows(self, a: Array, b: Array) -> Array:
        # `vecdot` is quicker on unit strides, but holds the GIL unless it has many outputs.
        if a.strides[-1] == b.strides[-1] == 8:
            if a.size == b.size == a.shape[-1]:
                return np.dot(a.ravel(), b.ravel()).reshape(a.shape[:-1])
            if a.size > 500 * a.shape[-1]:
                return np.vecdot(a, b)
        return np.einsum("...i,...i->...", a, b)

    def sum_products(self, a: Array, b: Array) -> Array:
        return np.einsum("i...,i...->...", a, b)

    def matmul(self, a: Array, b: Array) -> Array:
        # `@` holds the GIL when its result is small, however long the sums are.
        if a.shape[0] * b.shape[1] > 500 or not (a.flags.forc and b.flags.forc):
            return a @ b
        if 1 < a.shape[0] < _FEW_ROWS and a.shape[1] > 1000:
            return np.stack([np.dot(row, b) for row in a])
        return np.dot(a, b)

    def cross(self, left: Array, right: Array) -> Array:
        if left.shape[1] > 1 and left.shape[0] * right.shape[0] <= 16:
            return np.vecdot(left[:, None], right[None])
        return super().cross(left, right)

    def combine(self, weights: Array, rows: Array) -> Array:
        if rows.shape[-1] == 1:
            return super().combine(weights, rows)
        return np.einsum("kb,kjb->jb", weights, rows)

    def evaluate(self, coef: Array, terms: Array) -> Array:
        if terms.shape[1] == 1:
            return super().evaluate(coef, terms)
        return np.einsum("pb,pbm->bm", coef, terms)

    def qr_r(self, matrices: Array) -> Array:
        return np.linalg.qr(matrices, mode="r")
