"""NumPy's algebra: products that release the GIL, and no wrappers to outweigh small work."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._devices import threads
from gramfit._devices.blas_threads import blas_is_held
from gramfit._devices.namespace import Namespace
from gramfit._types import Array

# Below this many values, the plainest call is the quickest.
SMALL_ARRAY = 2**13
# BLAS packs both operands of a matrix product, which does not pay for so few rows.
_FEW_ROWS = 4
# `@` and `vecdot` hold the GIL unless they have more outputs than this, however long the sums are.
_OUTPUTS_THAT_FREE_THE_GIL = 500
_SHORTEST_BLAS_DOT = 8
# With more columns than this, BLAS keeps its own threads busy.
_MOST_BLOCKED_COLUMNS = 256
_BLOCK_VALUES = 2**20
_MOST_COLUMNS_BY_BATCH = 16
# A product of this many multiply-adds takes a millisecond, which pays for starting threads.
_WORTH_THREADS, _SHORTEST_SHARE = 2**24, 128


def _joined(parts: tuple[Array, ...]) -> Array:
    """Join batches. With the batch innermost, later steps on small matrices are long loops."""
    order: Any = "F" if parts[0].shape[-1] <= _MOST_COLUMNS_BY_BATCH else "C"
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    return np.concatenate(parts, out=np.empty(shape, parts[0].dtype, order))


def _product_in_threads(a: Array, b: Array) -> Array:
    """Share a large matrix product among our threads, while BLAS is held to one."""
    shape = a.shape[0], b.shape[1]
    count = min(threads.thread_count(), max(shape) // _SHORTEST_SHARE)
    # BLAS computes only half of a matrix times its own transpose, if it is given the whole.
    if count < 2 or np.may_share_memory(a, b):
        return a @ b
    out, axis = np.empty(shape, np.result_type(a, b)), int(shape[1] > shape[0])
    lefts = [a] * count if axis else np.array_split(a, count)
    rights = np.array_split(b, count, axis=1) if axis else [b] * count
    shares = list(zip(lefts, rights, np.array_split(out, count, axis), strict=True))
    threads.map_in_threads(lambda share: np.matmul(*share), shares, count)
    return out


class NumpyNamespace(Namespace):
    """NumPy."""

    permute_dims = staticmethod(np.ndarray.transpose)

    def __init__(self) -> None:
        super().__init__(np)
        self.linalg.diagonal = operator.methodcaller("diagonal", 0, -2, -1)

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        return array.reshape(shape)

    def astype(self, array: Array, dtype: Any, copy: bool = True) -> Array:
        return array.astype(dtype, copy=copy)

    def broadcast_to(self, array: Array, shape: tuple[int, ...]) -> Array:
        return array if array.shape == shape else np.broadcast_to(array, shape)

    def full(self, shape: Any, value: Any, dtype: Any, device: Any = None) -> Array:
        array = np.empty(shape, dtype)
        array.fill(value)
        return array

    def take_along_axis(self, array: Array, indices: Array, axis: int) -> Array:
        if axis == -1 and indices.size == 1:
            return array[..., indices.ravel()]
        return np.take_along_axis(array, indices, axis)

    def all(self, array: Array, axis: Any = None) -> Array:
        return np.logical_and.reduce(array, axis)

    def any(self, array: Array, axis: Any = None) -> Array:
        return np.logical_or.reduce(array, axis)

    def min(self, array: Array, axis: Any = None, **options: Any) -> Array:
        return np.minimum.reduce(array, axis, **options)

    def max(self, array: Array, axis: Any = None, **options: Any) -> Array:
        return np.maximum.reduce(array, axis, **options)

    def sum(self, array: Array, axis: Any = None, **options: Any) -> Array:
        if axis != -1 or options or array.size < SMALL_ARRAY or array.dtype != np.float64:
            return np.add.reduce(array, axis, **options)
        # NumPy's own sum is slow along a short or a strided axis.
        return array @ np.ones(array.shape[-1])

    def vecdot(self, a: Array, b: Array, axis: int = -1) -> Array:
        if axis == -a.ndim == -b.ndim:
            return np.einsum("i...,i...->...", a, b) if a.ndim > 1 else np.dot(a, b)
        if axis != -1:
            a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
        if a.strides[-1] == b.strides[-1] == 8 and a.shape[-1] >= _SHORTEST_BLAS_DOT:
            if a.size < SMALL_ARRAY or a.size > _OUTPUTS_THAT_FREE_THE_GIL * a.shape[-1]:
                return np.vecdot(a, b)
            if a.size == b.size == a.shape[-1]:
                return np.dot(a.ravel(), b.ravel()).reshape(a.shape[:-1])
        return np.einsum("...i,...i->...", a, b)

    def matvec(self, matrices: Array, vectors: Array) -> Array:
        if matrices.itemsize not in matrices.strides[-2:]:
            # The batch is innermost in memory. That makes a long loop if the vectors agree.
            return super().matvec(matrices, np.asfortranarray(vectors))
        return (matrices @ vectors[..., None])[..., 0]

    def sum_in_blocks(self, sums: Callable[..., Any], A: Array, y: Array, *rest: Array) -> Any:
        """BLAS shares out only the columns of one product, so threads share rows or problems."""
        # Each block writes a Gram matrix, which must cost little beside reading its rows.
        n_blocks = min(len(A), A.size // max(_BLOCK_VALUES, 24 * A.shape[-1] ** 2))
        if n_blocks > 1:
            n_blocks -= n_blocks % threads.thread_count()
        if (
            n_blocks < 2
            or A.shape[-1] > _MOST_BLOCKED_COLUMNS
            or any(vector.shape[:-1] != A.shape[:-2] for vector in (y, *rest))
        ):
            return sums(A, y, *rest)
        is_batch = A.ndim > 2
        blocks = [np.array_split(a, n_blocks) for a in (A, y)]
        blocks += [np.array_split(a, n_blocks) if is_batch else [a] * n_blocks for a in rest]
        found = threads.map_in_threads(
            lambda block: sums(*block), list(zip(*blocks, strict=True)), threads.thread_count()
        )
        return [_joined(parts) if is_batch else sum(parts) for parts in zip(*found, strict=True)]

    def matmul(self, a: Array, b: Array) -> Array:
        if a.ndim + b.ndim > 4:
            return self._stacked_product(a, b)
        if a.shape[1] == 1:
            return a * b
        if a.size * b.shape[1] >= _WORTH_THREADS and blas_is_held():
            return _product_in_threads(a, b)
        if a.shape[0] * b.shape[1] > _OUTPUTS_THAT_FREE_THE_GIL or not (
            a.flags.forc and b.flags.forc
        ):
            return a @ b
        if 1 < a.shape[0] < _FEW_ROWS and a.shape[1] > 1000:
            return np.stack([np.dot(row, b) for row in a])
        return np.dot(a, b)

    def _stacked_product(self, a: Array, b: Array) -> Array:
        is_tiny = a.ndim == b.ndim == 3 and a.shape[1] * b.shape[2] <= _FEW_ROWS**2
        if not (is_tiny and a.strides[2] == b.strides[1] == 8):
            return a @ b
        # A few long dots cost less than a call of BLAS's product. The batch ends up innermost.
        return np.vecdot(a.transpose(1, 0, 2)[:, None], b.transpose(2, 0, 1)).transpose(2, 0, 1)

    def _qr_r(self, matrices: Array) -> Array:
        return np.linalg.qr(matrices, mode="r")
