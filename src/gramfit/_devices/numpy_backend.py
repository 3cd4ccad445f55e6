"""NumPy: cache-sized blocks, reused buffers, threads, and compiled loops for large calls."""

import contextvars
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from threading import get_ident
from typing import Any

import numpy as np

from gramfit._devices import llvm, threads
from gramfit._devices.base import Fusing, IndexedBackend
from gramfit._devices.blas_threads import one_blas_thread
from gramfit._devices.counting_sort import order_by_code
from gramfit._devices.numpy_namespace import SMALL_ARRAY, NumpyNamespace
from gramfit._types import Array, Indices

_WORTH_BLAS_THREADS = 1200
_NAMESPACE = NumpyNamespace()

_buffers: contextvars.ContextVar[dict[tuple[int, str], Array] | None] = contextvars.ContextVar(
    "buffers", default=None
)


class NumpyBackend(IndexedBackend):
    """NumPy on the host."""

    on_host = True
    # The first call with a signature takes 0.1 s to compile. Smaller jobs take about 0.5 ms.
    fusing = Fusing(least_values=2**17, lane_rows=2048)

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
            with np.errstate(all="ignore"), one_blas_thread() if quiet else nullcontext():
                yield
        finally:
            _buffers.reset(token)

    def compilation_target(self) -> llvm.Processor:
        if os.environ.get("GRAMFIT_DISABLE_JIT") == "1":
            raise RuntimeError("GRAMFIT_DISABLE_JIT is set")
        return llvm.host_processor()

    def thread_count(self) -> int:
        return threads.thread_count()

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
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

    def by_column(self, out: Array, operation: str, block: Array, values: Array) -> Array:
        return getattr(np, operation)(block, values[..., None], out=out, dtype=out.dtype)

    def take(self, array: Array, index: slice | Indices, axis: int = 0) -> Array:
        # `take` would first copy the whole of a strided array.
        if isinstance(index, slice) or not array.flags.c_contiguous:
            return array[..., index] if axis == -1 else array[(*[slice(None)] * axis, index)]
        return array.take(index, axis)

    def gather(self, array: Array, index: tuple[Indices, ...]) -> Array:
        return self.take(array, index[0]) if len(index) == 1 else array[index]

    def order_by_code(self, codes: Array, n_codes: int) -> tuple[Array, Indices]:
        if self.compiles(2 * len(codes)) and len(codes):
            with suppress(RuntimeError):
                processor = self.compilation_target()
                return order_by_code(codes, n_codes, processor, self.thread_count(), self.map)
        # NumPy sorts integers of up to 16 bits by radix, in linear time.
        narrow = codes.astype(np.min_scalar_type(-1 - n_codes))
        return np.argsort(narrow, kind="stable"), np.bincount(codes + 1, minlength=1 + n_codes)

    def keep_where(self, keep: Array, values: Array) -> Array:
        # `where` branches on each element, which is slow on scattered gaps.
        return (self.floats(values).view(np.int64) * keep).view(np.float64)
