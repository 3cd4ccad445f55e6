"""Threads over blocks of work, with BLAS held to one thread meanwhile."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gramfit._devices.blas_threads import allowed_threads, one_blas_thread

_COPYING_THREADS = 4
_BYTES_PER_THREAD = 2**22

_inside_worker = contextvars.ContextVar("inside_worker", default=False)


_stop: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)


class _AbandonedError(Exception):
    """Ends a worker whose result is no longer wanted."""


def thread_count() -> int:
    """Return how many threads a map may use here. Inside another map that is one."""
    return 1 if _inside_worker.get() else allowed_threads()


def stop_if_abandoned() -> None:
    """Leave a long task early if another thread of the same map failed or was interrupted."""
    stop = _stop.get()
    if stop is not None and stop.is_set():
        raise _AbandonedError


def map_in_threads[Item, Result](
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
            with one_blas_thread():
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
    with one_blas_thread():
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
