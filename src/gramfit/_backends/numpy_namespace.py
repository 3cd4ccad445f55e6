"""NumPy's namespace, less the Python wrappers that outweigh the work on small arrays."""

from typing import Any

import numpy as np

from gramfit._types import Array


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, getattr(np, name))


def permute_dims(array: Array, axes: tuple[int, ...]) -> Array:
    """Reorder axes."""
    return array.transpose(axes)


def reshape(array: Array, shape: tuple[int, ...]) -> Array:
    """Change the shape."""
    return array.reshape(shape)


def astype(array: Array, dtype: Any, copy: bool = True) -> Array:
    """Convert the type."""
    return array.astype(dtype, copy=copy)


def broadcast_to(array: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast. The result may be `array` itself."""
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _reduction(ufunc: np.ufunc) -> Any:
    return lambda array, axis=None, **options: ufunc.reduce(array, axis, **options)


globals().update(
    sum=_reduction(np.add),
    max=_reduction(np.maximum),
    all=_reduction(np.logical_and),
    any=_reduction(np.logical_or),
)
