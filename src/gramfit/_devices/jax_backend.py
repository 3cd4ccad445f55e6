"""JAX: immutable arrays, compiled steps, and float64 inside whatever its settings."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gramfit._devices import threads
from gramfit._devices.base import IndexedBackend, no_gradient
from gramfit._devices.namespace import Namespace
from gramfit._types import Array, Indices

_ALIGNMENT, _BYTES_PER_COPY = 64, 2**21


def _shareable(array: Any) -> Any:
    """Return a large host array in C order and aligned, which JAX takes over with no copy.

    JAX's own copy runs in one thread, and takes several times as long as this one.
    """
    is_shareable = array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0
    if is_shareable or array.nbytes < _BYTES_PER_COPY:
        return array
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    out = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    n_parts = min(len(array), array.nbytes // _BYTES_PER_COPY)
    parts = list(zip(np.array_split(out, n_parts), np.array_split(array, n_parts), strict=True))
    threads.map_in_threads(lambda part: np.copyto(*part), parts, threads.thread_count())
    return out


@functools.cache
def _compiled(function: Callable[..., Any], static_names: tuple[str, ...]) -> Any:
    return jax.jit(function, static_argnames=static_names)


class _JaxNamespace(Namespace):
    def written(self, array: Array, key: Any, values: Array) -> Array:
        return array.at[key].set(values)

    def _qr_r(self, matrices: Array) -> Array:
        return jnp.linalg.qr(matrices, mode="r")


NAMESPACE = _JaxNamespace(jnp)


class JaxBackend(IndexedBackend):
    """JAX on one device."""

    mutable = False

    def __init__(self, device: Any) -> None:
        self.on_host = device.platform == "cpu"
        # The first use may come under `jax.jit`, whose values would not outlive it.
        with jax.ensure_compile_time_eval():
            super().__init__(
                "jax", NAMESPACE, device, tile_elements=2**21 if self.on_host else 2**26
            )

    @staticmethod
    def is_tracked(array: Array) -> bool:
        """Tell whether `jit`, `vmap` or `grad` stands in for an array."""
        return isinstance(array, jax.core.Tracer)

    @staticmethod
    def find_device(platform: str | None) -> Any:
        """Return the first device of the named or default platform."""
        return jax.devices(platform)[0]

    @property
    def spec(self) -> str:
        return f"jax:{self.device.platform}"

    @contextmanager
    def scope(self, size: int | None = None) -> Iterator[None]:
        with (
            jax.enable_x64(True),
            jax.default_matmul_precision("highest"),
            np.errstate(all="ignore"),
        ):
            yield

    def call[Result](
        self, function: Callable[..., Result], args: Any, static: dict[str, Any]
    ) -> Result:
        result: Result = _compiled(function, tuple(static))(*args, **static)
        return result

    def differentiably[Result](self, function: Callable[[Array], Result], array: Array) -> Result:
        if not (self.tracks_gradient and self.narrows_results()):
            return function(array)

        def backward(pull_back: Any, gradient: Any) -> Any:
            with self.scope():
                return pull_back(gradient)

        wrapped = jax.custom_vjp(function)
        wrapped.defvjp(functools.partial(jax.vjp, function), backward)
        result: Result = wrapped(array)
        return result

    def is_out_of_memory(self, error: Exception) -> bool:
        # JAX has no class for this, and raises a ValueError from a call that it has cached.
        return str(error).startswith("RESOURCE_EXHAUSTED")

    def adopted(self, array: Array) -> Array:
        if self.tracks_gradient or not isinstance(
            sharding := array.sharding, jax.sharding.NamedSharding
        ):
            return array
        # Explicit mesh axes refuse slices that they do not divide. This moves no data.
        mesh = jax.sharding.Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        return jax.device_put(array, jax.sharding.NamedSharding(mesh, sharding.spec))

    def lent(self, array: Array) -> Any:
        is_here = self.on_host and not self.tracks_gradient and len(array.devices()) == 1
        return np.asarray(array) if is_here and getattr(array.dtype, "isbuiltin", 0) == 1 else None

    def given_back(self, array: Any) -> Array:
        # A model keeps its results, so one that is first read under `jit` must not be a tracer.
        with np.errstate(over="ignore"), jax.ensure_compile_time_eval():
            return jax.device_put(_shareable(array), self.device)

    def gathered(self, array: Array) -> Array:
        is_here = self.is_tracked(array) or array.device == self.device
        return array if is_here else jax.device_put(array, self.device)

    def to_numpy(self, array: Array) -> Any:
        if self.is_tracked(array):
            raise no_gradient("a function that reads values to choose its method")
        return np.asarray(array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array)

    def publish(self, array: Array) -> Array:
        usual = jax.dtypes.canonicalize_dtype(array.dtype)
        with self.scope():
            return array.astype(usual)

    def narrows_results(self) -> bool:
        return not jax.config.jax_enable_x64

    def take(self, array: Array, index: slice | Indices, axis: int = 0) -> Array:
        if isinstance(index, slice):
            return super().take(array, index, axis)
        # The default checks each position, which stops the compiler from vectorizing.
        # A backward pass under `jax.jit` may have no 64-bit integers.
        index = index.astype(np.int32) if array.shape[axis] < 2**31 else index
        return jnp.take(array, index, axis=axis, mode="clip")

    def gather(self, array: Array, index: tuple[Indices, ...]) -> Array:
        return array[index]
