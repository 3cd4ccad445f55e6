"""Where the peers run, and what that hardware can do."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

import gramfit as gf
from benchmarks.measure import best_time

_VERSIONED = [
    "numpy",
    "scikit-learn",
    "scikit-learn-intelex",
    "torch",
    "jax",
    "numba",
    "polars-ds",
    "polars-ols",
    "statsmodels",
    "pyfixest",
]


def installed(package):
    return importlib.util.find_spec(package) is not None


@functools.cache
def jax_in_float64():
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    return jax


def place(array, backend):
    if backend.startswith("jax"):
        jax_in_float64()
    return gf.asarray(array, backend)


def asking_for(way):
    """Return the keywords that choose a backend which has no arrays of its own."""
    return {"backend": way} if way == "numba" else {}


def is_on_gpu(backend):
    device = str(place(np.zeros(1), backend).device).lower()
    return backend.startswith("cupy") or "cuda" in device or "gpu" in device


@dataclass(frozen=True)
class Device:
    """The CPU or a GPU, with the backend that puts each library's arrays on it, or None."""

    is_gpu: bool
    arrays: str | None
    torch: str | None
    jax: str | None

    @property
    def xp(self):
        return importlib.import_module(self.arrays)

    def named(self, peer):
        return f"{peer}, GPU" if self.is_gpu else peer

    @property
    def library(self):
        return "CuPy" if self.is_gpu else "NumPy"

    def free_bytes(self):
        if not self.is_gpu:
            return free_host_bytes()
        if self.arrays:
            return self.xp.cuda.runtime.memGetInfo()[0]
        return importlib.import_module("torch").cuda.mem_get_info()[0]

    def rates(self, side, budget=0.5):
        """Return the float64 matrix rate in flop/s, and memory's rates in bytes/s."""
        xp = self.xp
        square, (tall, copy) = xp.ones((side, side)), xp.ones((2, 8 * side, side))
        rates = {
            "matrix": 2 * side**3 / best_time(lambda: square @ square, budget)[1],
            "read": tall.nbytes / best_time(lambda: tall @ tall[0], budget)[1],
            "copy": 2 * tall.nbytes / best_time(lambda: xp.copyto(copy, tall), budget)[1],
        }
        if self.is_gpu:
            pinned = importlib.import_module("cupyx").zeros_pinned(square.shape)
            rates["upload"] = square.nbytes / best_time(lambda: square.set(pinned), budget)[1]
        return rates


def cpu():
    return Device(
        False,
        "numpy",
        "torch:cpu" if installed("torch") else None,
        "jax:cpu" if installed("jax") else None,
    )


def gpu():
    """Return the GPU, or None if neither CuPy nor PyTorch finds one."""
    has_cupy = "cupy" in gf.available_backends()
    has_torch = installed("torch") and importlib.import_module("torch").cuda.is_available()
    if not (has_cupy or has_torch):
        return None
    has_jax = installed("jax") and jax_in_float64().default_backend() == "gpu"
    return Device(
        True,
        "cupy" if has_cupy else None,
        "torch:cuda" if has_torch else None,
        "jax" if has_jax else None,
    )


def free_host_bytes():
    if installed("psutil"):
        return importlib.import_module("psutil").virtual_memory().available
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return 4 * 10**9


def card_name(device):
    if not device.arrays:
        return importlib.import_module("torch").cuda.get_device_name()
    cuda = device.xp.cuda
    return cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()


def machine():
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    blas = next((lib for lib in threadpool_info() if lib["user_api"] == "blas"), {})
    versions = []
    for package in _VERSIONED:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    kernels = f"{blas.get('internal_api')} {blas.get('architecture', '')}".strip()
    return f"{name}, {os.cpu_count()} cores, {kernels}; {', '.join(versions)}"
