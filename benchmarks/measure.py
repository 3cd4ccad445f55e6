"""The time and memory that one call takes."""

import functools
import gc
import math
import sys
import threading
import time
import tracemalloc


@functools.cache
def _with_a_gpu(library):
    module = sys.modules[library]
    return (module.cuda if library == "torch" else module).is_available()


def _gpu_library(name):
    """Return CuPy or PyTorch, if it is in use and has a GPU."""
    return sys.modules[name] if sys.modules.get(name) and _with_a_gpu(name) else None


def synchronized(function):
    """Wrap a contestant so that it returns only once its device has finished."""
    cupy, torch = _gpu_library("cupy"), _gpu_library("torch")

    def run():
        answer = function()
        for part in answer if isinstance(answer, tuple) else (answer,):
            if hasattr(part, "block_until_ready"):
                part.block_until_ready()
        if cupy:
            cupy.cuda.runtime.deviceSynchronize()
        if torch:
            torch.cuda.synchronize()
        return answer

    return run


def empty_gpu_pools():
    if cupy := _gpu_library("cupy"):
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
    if torch := _gpu_library("torch"):
        torch.cuda.empty_cache()


def _timed(function):
    start = time.perf_counter()
    answer = function()
    return answer, time.perf_counter() - start


def warm_up(function, budget):
    """Run once, and return how many more runs fit the budget of seconds."""
    gc.collect()
    # Another library's threads may still be spinning.
    time.sleep(0.15)
    seconds = _timed(function)[1]
    return int(min(200, max(1 if seconds > 1.5 else 3, budget / seconds)))


def best_time(function, budget=0.5):
    """Return an answer and the least time of several warm runs. A budget of 0 runs once, cold."""
    function, best = synchronized(function), math.inf
    for _ in range(warm_up(function, budget) if budget else 1):
        answer = None  # Frees the last one first.
        answer, seconds = _timed(function)
        best = min(best, seconds)
    return answer, best


def _resident_bytes():
    try:
        import psutil
    except ImportError:
        return lambda: 0
    process = psutil.Process()
    return lambda: process.memory_info().rss


def _peak_host_bytes(function):
    """NumPy's own count, or the resident set's growth if that is larger."""
    resident, done = _resident_bytes(), threading.Event()
    seen = [resident()]

    def watch():
        while not done.wait(0.002):
            seen.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    tracemalloc.start()
    try:
        function()
        return max(tracemalloc.get_traced_memory()[1], max(seen) - seen[0])
    finally:
        tracemalloc.stop()
        done.set()
        watcher.join()


def _pooled_gpu_bytes():
    cupy, torch = _gpu_library("cupy"), _gpu_library("torch")
    in_cupy = cupy.get_default_memory_pool().total_bytes() if cupy else 0
    return in_cupy + (torch.cuda.memory_reserved() if torch else 0)


def peak_megabytes(function):
    """Return the memory that a call adds: on the GPU if it takes any there, else on the host."""
    empty_gpu_pools()
    before = _pooled_gpu_bytes()
    on_host = _peak_host_bytes(synchronized(function))
    on_gpu = _pooled_gpu_bytes() - before
    return (on_gpu if on_gpu > 0 else on_host) / 1e6
