"""The array libraries that the `xp` fixture stands for."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import array_api_compat as compat
import numpy as np
import pytest

import gramfit as gf
from gramfit._devices import HOST, backend_named
from support import stand_in

LIBRARIES = {
    "numpy": "numpy",
    "strict": "array_api_strict",
    "strict:device1": "array_api_strict",
    "torch": "torch",
    "torch:borrowed": "torch",
    "torch:cuda": "torch",
    "jax": "jax",
    "jax:borrowed": "jax",
    "cupy": "cupy",
    "cupy:small-tiles": "cupy",
    "stand-in": "numpy",
    "stand-in:small-tiles": "numpy",
}


@dataclass(frozen=True)
class Library:
    name: str
    convert: Callable
    backend: str
    """The matching value of `backend=`."""
    compiles: bool = False
    """Whether each new shape costs a compilation."""
    active: Callable = contextlib.nullcontext
    """Makes the context in which the library can be used."""

    def asarray(self, values):
        return self.convert(np.array(values, order="K"))

    @property
    def namespace(self):
        return compat.array_namespace(self.asarray([0.0]))

    def host(self, array):
        """Return a result as NumPy, having checked that it came back in this library and device."""
        probe = self.asarray([0.0])
        assert compat.array_namespace(array) is self.namespace
        assert compat.device(array) == compat.device(probe)
        return gf.to_numpy(array)


@contextlib.contextmanager
def lending_nothing(backend):
    """Keep the work on CPU arrays in their own library, as it is on other devices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(backend_named(backend)), "lent", lambda *_: None)
        yield


@contextlib.contextmanager
def compiling_everything():
    """Compile every call on NumPy arrays, however small."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HOST, "fusing", HOST.fusing._replace(least_values=0))
        yield


def load_library(name):
    if name == "numpy":
        return Library(name, np.asarray, "numpy")
    if name.startswith("strict"):
        import array_api_strict as strict

        device = strict.Device("device1") if ":" in name else None
        backend = f"array_api_strict:{device or ''}"
        return Library(name, lambda array: strict.asarray(array, device=device), backend)
    if name.startswith("stand-in"):
        if not stand_in.kernels.COMPILER:
            raise RuntimeError("The stand-in needs a C compiler for its kernels.")
        return Library(name, partial(gf.asarray, backend="cupy"), "cupy", active=stand_in.installed)
    if name.startswith("jax"):
        import jax

        jax.config.update("jax_enable_x64", True)
        # The tests spend their time compiling, not running.
        jax.config.update("jax_disable_most_optimizations", True)
    backend = name.removesuffix(":small-tiles").removesuffix(":borrowed")
    gf.asarray([0.0], backend)
    active = partial(lending_nothing, name) if name in ("torch", "jax") else contextlib.nullcontext
    return Library(name, partial(gf.asarray, backend=backend), backend, name == "jax", active)
