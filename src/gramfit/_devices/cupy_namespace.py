"""CuPy's algebra. It reduces a long axis with one thread block, so that is cut into runs first."""

from typing import Any

import cupy
import numpy as np
from array_api_compat import cupy as standard

from gramfit._devices.cuda_source import FLOAT32_CONVERSIONS
from gramfit._devices.layout import is_row_major
from gramfit._devices.namespace import Namespace
from gramfit._types import Array

_RUN = 256
_CONVERSIONS = {
    (np.dtype(source), np.dtype(target)): cupy.ElementwiseKernel(
        f"{source} x", f"{target} y", f"y = to_{target}(x)", preamble=FLOAT32_CONVERSIONS
    )
    for source, target in (("float32", "float64"), ("float64", "float32"))
}


class CupyNamespace(Namespace):
    """CuPy."""

    def astype(self, array: Array, dtype: Any, copy: bool = True) -> Array:
        if convert := _CONVERSIONS.get((array.dtype, np.dtype(dtype))):
            return convert(array, cupy.empty_like(array, dtype=dtype))
        return array.astype(dtype, copy=copy)

    def _reduce(self, operation: str, array: Array, axis: Any, **options: Any) -> Array:
        reduce = getattr(self.library, operation)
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

    def _cholesky(self, matrices: Array) -> Array:
        factor = self.library.linalg.cholesky
        lower = factor(matrices[0])[None] if matrices.shape[0] == 1 else factor(matrices)
        # cuSOLVER gives up part way, and leaves numbers that do not rebuild the diagonal.
        wanted = self.linalg.diagonal(matrices)
        slack = 8 * matrices.shape[-1] * float(self.finfo(lower.dtype).eps)
        rebuilt = self.abs(self.sum(lower * lower, axis=-1) - wanted) <= slack * wanted
        sound = self.all(rebuilt & (self.linalg.diagonal(lower) > 0), axis=-1)
        return self.where(sound[:, None, None], lower, float("nan"))


NAMESPACE = CupyNamespace(standard)
