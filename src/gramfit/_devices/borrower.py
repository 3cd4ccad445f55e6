"""NumPy at work on another library's arrays.

On a CPU, PyTorch and JAX lack cache-sized blocks and cheap calls, and JAX compiles each shape.
NumPy reads their memory as it lies, so only the results need to be theirs.
"""

import numpy as np

from gramfit._devices.base import Backend
from gramfit._devices.numpy_backend import NumpyBackend
from gramfit._types import Array


class Borrower(NumpyBackend):
    """NumPy, whose results go to the `owner` of its input."""

    def __init__(self, owner: Backend) -> None:
        super().__init__()
        self._owner = owner

    @property
    def owner(self) -> Backend:
        return self._owner

    @property
    def spec(self) -> str:
        return self._owner.spec

    def publish(self, array: Array) -> Array:
        return self._owner.given_back(np.asarray(array))

    def narrows_results(self) -> bool:
        return self._owner.narrows_results()
