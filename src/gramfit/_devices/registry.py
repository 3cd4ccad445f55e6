"""Finding the backend for an array or for a name."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

import array_api_compat as compat
import numpy as np

from gramfit._devices.base import Backend, no_gradient
from gramfit._devices.borrower import Borrower
from gramfit._devices.namespace import Namespace
from gramfit._devices.numpy_backend import NumpyBackend
from gramfit._types import Array

HOST = NumpyBackend()

# The best default first. Each library is imported only when it is asked for.
NAMES = ("cupy", "numpy", "numba", "torch", "jax")
_INSTALL = {
    "cupy": "Install the `cuda12` or `cuda13` extra on a machine with an NVIDIA GPU.",
    "numba": "Install `llvmlite`.",
    "torch": "Install `torch`.",
    "jax": "Install `jax`.",
}


def _module_for(name: str) -> Any:
    return importlib.import_module(f"gramfit._devices.{name}_backend")


@functools.cache
def _class_for(name: str) -> Any:
    return getattr(_module_for(name), f"{name.capitalize()}Backend")


@functools.cache
def _on_device(name: str, device: Any) -> Backend:
    backend: Backend = _class_for(name)(device)
    return backend


_standard_namespace = functools.cache(Namespace)


@functools.cache
def _portable(library: Any, device: Any) -> Backend:
    return Backend(library.__name__, _standard_namespace(library), device)


def namespace_of(array: Array) -> Namespace:
    """Return the algebra of an array's library. This asks nothing of its device."""
    if isinstance(array, np.ndarray):
        return HOST.xp
    for name in ("cupy", "torch", "jax"):
        if getattr(compat, f"is_{name}_array")(array):
            found: Namespace = _module_for(name).NAMESPACE
            return found
    return _standard_namespace(compat.array_namespace(array))


def backend_of(array: Array) -> Backend:
    """Return the backend that holds an array."""
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    if compat.is_cupy_array(array):
        return _on_device("cupy", array.device.id)
    if compat.is_torch_array(array):
        bk = _on_device("torch", array.device)
        return bk.tracking if _class_for("torch").is_tracked(array) else bk
    if compat.is_jax_array(array):
        if _class_for("jax").is_tracked(array):
            return backend_named("jax").tracking
        return _on_device("jax", min(array.devices(), key=lambda device: device.id))
    return _portable(compat.array_namespace(array), compat.device(array))


borrower_of = functools.cache(Borrower)


def backend_for_state(source: Backend, holder: Backend) -> Backend:
    """Return where to apply a fit that `holder` keeps to arrays of `source`, gradient and all."""
    if not holder.tracks_gradient:
        return holder if holder.name == "numba" and holder.same_place(source) else source
    if not holder.same_place(source.owner):
        raise no_gradient(f"a move from {holder.place} to {source.owner.place}")
    return holder


def _other_library(name: str, device: str) -> Backend:
    xp = importlib.import_module(name)
    info = xp.__array_namespace_info__()
    found = [d for d in info.devices() if str(d) == device] if device else [info.default_device()]
    if not found:
        raise RuntimeError("it has no such device")
    return _portable(xp, found[0])


def backend_named(spec: str) -> Backend:
    """Return the backend for a name such as "cupy" or "torch:cuda", or raise if it cannot run."""
    name, _, device = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    if name == "numpy" and device in ("", "cpu"):
        return HOST
    # Any library that follows the standard can be named, once the program has imported it.
    is_other = name != "numpy" and hasattr(sys.modules.get(name), "__array_namespace_info__")
    if name not in _INSTALL and not is_other:
        raise ValueError(
            f"backend={spec!r} is unknown. Pass one of {', '.join(map(repr, NAMES))}, "
            "with a device after a colon if needed, as in 'torch:cuda'."
        )
    try:
        if name not in _INSTALL:
            return _other_library(name, device)
        return _on_device(name, _class_for(name).find_device(device or None))
    except (ImportError, RuntimeError, AssertionError) as error:
        raise RuntimeError(
            f"backend={spec!r} cannot run here: {error}. {_INSTALL.get(name, '')}"
        ) from error


def can_run(name: str) -> bool:
    """Tell whether the named backend is installed and has a working device."""
    if importlib.util.find_spec("llvmlite" if name == "numba" else name) is None:
        return False
    try:
        backend_named(name)
    except RuntimeError:
        return False
    return True


def _restore(kind: Any, fields: tuple[Any, ...], spec: str) -> Any:
    state = kind(HOST, *fields)
    try:
        bk = backend_named(spec)
    except RuntimeError, ValueError:
        # What was fitted on a GPU is often used where there is none.
        return state
    return state.on(bk)


def pickled_by_host(state: Any) -> tuple[Any, ...]:
    """Pickle a named tuple whose first field is its backend, and whose `on` moves its arrays.

    Going by the host keeps JAX's float64, and lets a process use its own GPU.
    """
    return _restore, (type(state), state.on(HOST)[1:], state.bk.spec)
