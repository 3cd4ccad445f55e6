"""Timing, memory, answers and tables, for every benchmark."""

import contextlib
import functools
import gc
import importlib.metadata
import os
import platform
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

import gramfit as gf

RESULTS = Path(__file__).parent / "results"
OURS = "gramfit"


@dataclass
class Work:
    """One job, and everyone who does it. Each contestant returns what `reference` should equal."""

    label: str
    rows: int
    reference: np.ndarray
    ours: Callable
    peers: dict[str, Callable]
    check: Callable = np.asarray
    """Turns an answer on the host into the form of `reference`. It is not timed."""
    tolerance: float = 1e-9
    flops: float = 0
    """The least arithmetic that the job needs."""
    bytes: float = 0
    """The least memory traffic that it needs."""
    also: dict[str, Callable] = field(default_factory=dict)
    """Shown beside the others, but not counted as the fastest peer."""

    @property
    def contestants(self):
        return {OURS: self.ours, **self.peers, **self.also}

    def error(self, answer):
        parts = answer if isinstance(answer, tuple) else (answer,)
        found = self.check(*map(gf.to_numpy, parts))
        return float(np.abs(found - self.reference).max() / np.abs(self.reference).max())

    def verify(self, name, answer):
        """Return the error of an answer. A peer may be less exact, but must do the same job."""
        error = self.error(answer)
        allowed = self.tolerance if name.startswith(OURS) else 0.05
        if not error <= allowed:
            raise AssertionError(f"{name} on {self.label}: error {error:.1e} is over {allowed:.0e}")
        return error


@dataclass
class Timing:
    seconds: float
    error: float
    megabytes: float | None = None


def synchronized(function):
    """Wrap a contestant so that it returns only once its device has finished."""

    def run():
        answer = function()
        if "jax" in sys.modules:
            for part in answer if isinstance(answer, tuple) else (answer,):
                if hasattr(part, "block_until_ready"):
                    part.block_until_ready()
        for wait in _device_waits("cupy" in sys.modules, "torch" in sys.modules):
            wait()
        return answer

    return run


@functools.cache
def _device_waits(has_cupy, has_torch):
    waits = []
    if has_cupy and sys.modules["cupy"].is_available():
        waits.append(sys.modules["cupy"].cuda.runtime.deviceSynchronize)
    if has_torch and sys.modules["torch"].cuda.is_available():
        waits.append(sys.modules["torch"].cuda.synchronize)
    return waits


def warm_up(function):
    """Run once, after other libraries' threads have stopped spinning. Returns the time too."""
    gc.collect()
    time.sleep(0.15)
    start = time.perf_counter()
    answer = function()
    return answer, time.perf_counter() - start


def rounds_for(seconds, budget=1.0):
    return int(min(200, max(1 if seconds > 3 else 3, budget / seconds)))


def best_time(function, budget=1.0):
    """Return an answer and the least time of several runs."""
    function = synchronized(function)
    answer, seconds = warm_up(function)
    best = np.inf
    for _ in range(rounds_for(seconds, budget)):
        answer = None
        start = time.perf_counter()
        answer = function()
        best = min(best, time.perf_counter() - start)
    return answer, best


def peak_megabytes(function):
    """Return the host memory that a call adds: NumPy's own count, or the resident set if larger."""
    import psutil

    process, done = psutil.Process(), threading.Event()
    gc.collect()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    tracemalloc.start()
    try:
        function()
        return max(tracemalloc.get_traced_memory()[1], max(seen) - seen[0]) / 1e6
    finally:
        tracemalloc.stop()
        done.set()
        watcher.join()


def race(work, budget=1.0):
    timings = {}
    for name, function in work.contestants.items():
        answer, seconds = best_time(function, budget)
        timings[name] = Timing(seconds, work.verify(name, answer))
    return timings


def fastest(timings, names):
    return min(
        ((name, timings[name]) for name in names if name in timings),
        key=lambda pair: pair[1].seconds,
    )


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def table(header, rows):
    """Return a Markdown table that also reads well in a terminal."""
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def machine():
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    blas = next((lib for lib in threadpool_info() if lib["user_api"] == "blas"), {})
    versions = []
    for package in ("numpy", "scikit-learn", "scikit-learn-intelex", "torch", "jax"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    kernels = f"{blas.get('internal_api')} {blas.get('architecture', '')}".strip()
    return f"{name}, {os.cpu_count()} cores, {kernels}; {', '.join(versions)}"


def save(name, text):
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / name).write_text(text + "\n", encoding="utf-8")
    return RESULTS / name
