"""Threads over blocks of work, with BLAS held to one thread meanwhile."""

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

_COPYING_THREADS = 4
_BYTES_PER_THREAD = 2**22

_inside_worker = contextvars.ContextVar("inside_worker", default=False)


@functools.cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _BlasLimit:
    """BLAS's thread count is process-wide, so the last holder out restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._saved: list[int] = []

    def allowance(self) -> int:
        """Return the number of threads that the user allows BLAS."""
        with self._lock:
            counts = self._saved or [lib.num_threads for lib in _blas_libraries()]
        return min(counts) if counts else os.cpu_count() or 1

    @contextmanager
    def held(self) -> Iterator[None]:
        token = object()
        try:
            with self._lock:
                self._holders.add(token)
                if not self._saved:
                    self._saved = [lib.num_threads for lib in _blas_libraries()]
                    for lib in _blas_libraries():
                        lib.set_num_threads(1)
            yield
        finally:
            with self._lock:
                self._holders.discard(token)
                if not self._holders:
                    for lib, count in zip(_blas_libraries(), self._saved, strict=False):
                        lib.set_num_threads(count)
                    self._saved = []


_blas = _BlasLimit()
one_blas_thread = _blas.held
_stop: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)


class _AbandonedError(Exception):
    """Ends a worker whose result is no longer wanted."""


def thread_count() -> int:
    """Return how many threads a map may use here. Inside another map that is one."""
    return 1 if _inside_worker.get() else _blas.allowance()


def stop_if_abandoned() -> None:
    """Leave a long task early if another thread of the same map failed or was interrupted."""
    stop = _stop.get()
    if stop is not None and stop.is_set():
        raise _AbandonedError


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result]:
    """Apply `function` to each item and return the results in order."""
    results: list[Any] = [None] * len(items)
    failures: list[BaseException] = []
    positions = iter(range(len(items)))
    stop = threading.Event()

    def work() -> None:
        _inside_worker.set(True)
        _stop.set(stop)
        try:
            for position in positions:
                stop_if_abandoned()
                results[position] = function(items[position])
        except BaseException as error:
            failures.append(error)
            stop.set()

    # A copied context carries NumPy's error state. A standing pool would not survive a fork.
    helpers = [
        threading.Thread(target=contextvars.copy_context().run, args=(work,))
        for _ in range(n_threads - 1)
    ]
    with _blas.held():
        try:
            for helper in helpers:
                helper.start()
            contextvars.copy_context().run(work)
            for helper in helpers:
                helper.join()
        finally:
            stop.set()
    if failures:
        raise failures[0]
    return results


def copy_in_threads(target: Any, source: Any) -> None:
    """Copy a NumPy array. One thread alone fills about half of the bus to a GPU."""
    n_threads = min(thread_count(), _COPYING_THREADS, 1 + source.nbytes // _BYTES_PER_THREAD)
    if n_threads == 1:
        target[...] = source
        return
    long_axes = [axis for axis in range(source.ndim) if source.shape[axis] >= 4 * n_threads]
    axis = max(long_axes or range(source.ndim), key=lambda axis: abs(target.strides[axis]))
    pairs = zip(*(np.array_split(a, n_threads, axis) for a in (target, source)), strict=True)
    map_in_threads(lambda pair: np.copyto(*pair), list(pairs), n_threads)
