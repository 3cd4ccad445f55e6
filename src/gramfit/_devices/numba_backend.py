"""NumPy arrays, with loops that Numba compiles.

Kernels run on our own threads. Numba's would not all survive a fork, nor obey threadpoolctl.
"""

import functools
import hashlib
import inspect
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np

from gramfit._devices import numba_primitives
from gramfit._devices.base import Fusing
from gramfit._devices.numpy_backend import NumpyBackend
from gramfit._types import Array, Indices

_SHARES_PER_THREAD = 4


def _cached_file(name: str, source: str) -> Path | None:
    """Give a kernel the file that Numba's cache needs, unless the disk refuses."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path = Path(numba.config.CACHE_DIR or home, "gramfit", f"{name}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_text(source, "utf-8")
    except (OSError, RuntimeError):
        return None
    return path if os.access(path.parent, os.W_OK) else None


@functools.cache
def _compiled(source: str) -> Any:
    digest = hashlib.sha256((inspect.getsource(numba_primitives) + source).encode()).hexdigest()
    name = f"kernel_{digest[:32]}"
    source = source.replace("kernel", name, 1)
    scope = {"__name__": __name__, **numba_primitives.PRIMITIVES}
    path = _cached_file(name, source)
    exec(compile(source, str(path), "exec"), scope)
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    return numba.njit("void(int64[::1], int64, int64)", cache=bool(path), **options)(scope[name])


def _count(codes: Indices, counts: Indices) -> None:
    for code in codes:
        counts[code + 1] += 1


def _deal(codes: Indices, first: int, places: Indices, order: Indices) -> None:
    for row, code in enumerate(codes):
        order[places[code + 1]] = first + row
        places[code + 1] += 1


@functools.cache
def _counting_sort() -> list[Any]:
    cache = _cached_file("__init__", "") is not None
    return [numba.njit(step, nogil=True, cache=cache) for step in (_count, _deal)]


class NumbaBackend(NumpyBackend):
    """Numba on the host."""

    # A small job is over sooner than a kernel is found, let alone compiled.
    fusing = Fusing("python", least_rows=2**13, lane_rows=2048)

    def __init__(self, _: str) -> None:
        super().__init__("numba")

    @staticmethod
    def find_device(name: str | None) -> str:
        """Return the one device that there is."""
        if name not in (None, "cpu"):
            raise RuntimeError("it runs on the CPU alone")
        return "cpu"

    def thread_count(self) -> int:
        return int(min(super().thread_count(), numba.config.NUMBA_NUM_THREADS))

    def order_by_code(self, codes: Array, n_codes: int) -> tuple[Array, Indices]:
        if len(codes) < self.fusing.least_rows:
            return super().order_by_code(codes, n_codes)
        (count, deal), shares = _counting_sort(), range(self.thread_count())
        ends = [len(codes) * k // len(shares) for k in range(len(shares) + 1)]
        # The spare columns keep threads off each other's cache lines.
        counts = np.zeros((len(shares), n_codes + 17), np.intp)
        self.map(lambda k: count(codes[ends[k] : ends[k + 1]], counts[k]), shares)
        places = np.ascontiguousarray(counts.T.cumsum().reshape(counts.T.shape).T - counts)
        order = np.empty(len(codes), np.intp)
        self.map(lambda k: deal(codes[ends[k] : ends[k + 1]], ends[k], places[k], order), shares)
        return order, counts.sum(axis=0)[: n_codes + 1]

    def launch(self, source: str, arguments: Sequence[Any], n_items: int) -> None:
        kernel = _compiled(source)
        given = np.array(
            [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments], np.int64
        )
        # Starting a thread costs about as much as a dozen items.
        n_threads = self.thread_count()
        n_shares = min(n_items // (12 * n_threads), _SHARES_PER_THREAD) * n_threads or 1
        ends = [n_items * share // n_shares for share in range(n_shares + 1)]
        self.map(lambda items: kernel(given, *items), list(itertools.pairwise(ends)))
