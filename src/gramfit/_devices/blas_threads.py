"""Holding BLAS to one thread while our own threads work, and restoring the user's limit."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _has_a_limit_for_each_thread(library: Any) -> bool:
    return bool(
        library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"
    )


def _set_limit(library: Any, count: int) -> None:
    # threadpoolctl 3.8 obeys only the thread that set the last limit, until that is cleared.
    clear = getattr(library, "clear_controlling_thread", lambda force: None)
    clear(force=True)
    library.set_num_threads(count)
    clear(force=True)


class _BlasLimit:
    """Most libraries have one limit for the process, so the last thread to finish restores it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders: dict[object, int] = {}
        """The thread of each call that is holding the limit."""
        self._saved: list[int] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._lock.acquire,
                after_in_parent=self._lock.release,
                after_in_child=self._forget_other_threads,
            )

    def _forget_other_threads(self) -> None:
        """Release the holds of threads that a forked child does not have."""
        here = threading.get_ident()
        self._holders = {call: thread for call, thread in self._holders.items() if thread == here}
        self._restore()
        self._lock.release()

    def _restore(self) -> None:
        if not self._saved or threading.get_ident() in self._holders.values():
            return
        for library, count in zip(_libraries(), self._saved, strict=True):
            if not self._holders or _has_a_limit_for_each_thread(library):
                _set_limit(library, count)
        self._saved = self._saved if self._holders else []

    def allowance(self) -> int:
        """Return the number of threads that the user allows BLAS."""
        with self._lock:
            counts = self._saved or [library.num_threads for library in _libraries()]
        return min(counts) if counts else os.cpu_count() or 1

    def is_held(self) -> bool:
        """Tell whether some call is holding the limit."""
        return bool(self._holders)

    @contextmanager
    def held(self) -> Iterator[None]:
        call, here = object(), threading.get_ident()
        try:
            with self._lock:
                is_first, is_new_thread = not self._saved, here not in self._holders.values()
                self._holders[call] = here
                if is_first:
                    self._saved = [library.num_threads for library in _libraries()]
                for library in _libraries() if is_new_thread else ():
                    if is_first or _has_a_limit_for_each_thread(library):
                        _set_limit(library, 1)
            yield
        finally:
            with self._lock:
                self._holders.pop(call, None)
                self._restore()


_limit = _BlasLimit()
one_blas_thread, allowed_threads, blas_is_held = _limit.held, _limit.allowance, _limit.is_held
