"""CuPy's algebra. It reduces a long axis with one thread block, so that is cut into runs first."""

import functools
from typing import Any

import cupy
import numpy as np
from array_api_compat import cupy as standard

from gramfit._devices.cuda_source import (
    CHOLESKY,
    FLOAT32_CONVERSIONS,
    INVERSE_OF_UPPER,
    RUNNING_TOTALS,
)
from gramfit._devices.layout import is_row_major
from gramfit._devices.namespace import Namespace
from gramfit._types import Array

_RUN = 256
_WARP, _THREADS = 32, 128
_CONVERSIONS = {
    (np.dtype(source), np.dtype(target)): cupy.ElementwiseKernel(
        f"{source} x", f"{target} y", f"y = to_{target}(x)", preamble=FLOAT32_CONVERSIONS
    )
    for source, target in (("float32", "float64"), ("float64", "float32"))
}


@functools.cache
def _compiled(template: str, dtype: Any, team: int) -> Any:
    real = "double" if dtype == np.float64 else "float"
    return cupy.RawKernel(template.format(real=real, team=team), "kernel")


def _of_each(template: str, matrices: Array, n_items: int, team: int, n_threads: int) -> Array:
    """Run a kernel on a stack (B, p, p), with a team of threads for each of some items."""
    result = cupy.empty(matrices.shape, matrices.dtype)
    strides = (np.int64(stride // matrices.itemsize) for stride in matrices.strides)
    given = matrices, *strides, result, *map(np.int64, matrices.shape[:2])
    if n_blocks := -(-n_items * team // n_threads):
        _compiled(template, matrices.dtype, team)((n_blocks,), (n_threads,), given)
    return result


class CupyNamespace(Namespace):
    """CuPy."""

    factors_small_stacks = True
    largest_inverse = 512
    longest_running_total = 4096

    def astype(self, array: Array, dtype: Any, copy: bool = True) -> Array:
        if convert := _CONVERSIONS.get((array.dtype, np.dtype(dtype))):
            return convert(array, cupy.empty_like(array, dtype=dtype))
        return array.astype(dtype, copy=copy)

    def _reduce(self, operation: str, array: Array, axis: Any, **options: Any) -> Array:
        reduce = getattr(self.library, operation)
        if axis in (-1, array.ndim - 1) and array.ndim > 1 and array.shape[-1] < _THREADS:
            # CUB gives a whole block to each contiguous row, however short. It declines this view.
            array = array[..., ::-1]
        if axis != -1 or options or array.shape[-1] < 4 * _RUN:
            return reduce(array, axis=axis, **options)
        *lead, length = array.shape
        whole = length - length % _RUN
        if is_row_major(array):
            shape = (*lead[1:], _RUN, whole // _RUN, lead[0])
            runs = self.reshape(self.moveaxis(array[..., :whole], 0, -1), shape)
            results = self.moveaxis(reduce(runs, axis=-3), -1, 0)
        else:
            runs = self.reshape(array[..., :whole], (*lead, whole // _RUN, _RUN))
            results = reduce(runs, axis=-1)
        return self._reduce(operation, self.concat([results, array[..., whole:]], axis=-1), -1)

    def sum(self, array: Array, axis: Any = None, **options: Any) -> Array:
        return self._reduce("sum", array, axis, **options)

    def min(self, array: Array, axis: Any = None, **options: Any) -> Array:
        return self._reduce("min", array, axis, **options)

    def max(self, array: Array, axis: Any = None, **options: Any) -> Array:
        return self._reduce("max", array, axis, **options)

    def vecdot(self, a: Array, b: Array, axis: int = -1) -> Array:
        if a.shape != b.shape or not is_row_major(a):
            return super().vecdot(a, b, axis)
        # Threads follow the order of the axes, not of memory, and should read neighbours.
        products = self.moveaxis(a, 0, -1) * self.moveaxis(b, 0, -1)
        return self.sum(self.moveaxis(products, -1, 0), axis=axis)

    def matvec(self, matrices: Array, vectors: Array) -> Array:
        # CuPy's stacked product reads a matrix where it lies only if that is in C order.
        if matrices.flags.c_contiguous:
            return (matrices @ vectors[..., None])[..., 0]
        if matrices.mT.flags.c_contiguous:
            return (vectors[..., None, :] @ matrices.mT)[..., 0, :]
        return super().matvec(matrices, vectors)

    def running_totals(self, values: Array) -> Array:
        values = values if values.flags.c_contiguous else values.copy()
        shape = values.size // values.shape[-1], values.shape[-1]
        grid, given = (-(-shape[0] * _WARP // _THREADS),), (values, *map(np.int64, shape))
        _compiled(RUNNING_TOTALS, values.dtype, _WARP)(grid, (_THREADS,), given)
        return values

    def _inv(self, matrices: Array) -> Array:
        count, size, _ = matrices.shape
        team = 1 if size <= _WARP else _WARP
        return _of_each(INVERSE_OF_UPPER, matrices, count * size, team, _THREADS).mT

    def _cholesky(self, matrices: Array) -> Array:
        if matrices.shape[-1] <= _WARP:
            return _of_each(CHOLESKY, matrices, matrices.shape[0], _WARP, _WARP)
        factor = self.library.linalg.cholesky
        lower = factor(matrices[0])[None] if matrices.shape[0] == 1 else factor(matrices)
        # cuSOLVER gives up part way, and leaves numbers that do not rebuild the diagonal.
        wanted = self.linalg.diagonal(matrices)
        slack = 8 * matrices.shape[-1] * float(self.finfo(lower.dtype).eps)
        rebuilt = self.abs(self.sum(lower * lower, axis=-1) - wanted) <= slack * wanted
        sound = self.all(rebuilt & (self.linalg.diagonal(lower) > 0), axis=-1)
        return self.where(sound[:, None, None], lower, float("nan"))


NAMESPACE = CupyNamespace(standard)
