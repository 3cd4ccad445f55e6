"""`backend="numba"`: NumPy arrays, with loops compiled for smaller calls too."""

from gramfit._devices import llvm
from gramfit._devices.numpy_backend import NumpyBackend


class NumbaBackend(NumpyBackend):
    """Suits many calls in a loop, which soon repay the time to compile. It does not use Numba."""

    # A smaller job is over sooner than its kernel is found.
    fusing = NumpyBackend.fusing._replace(least_values=2**12)

    def __init__(self, _: str) -> None:
        super().__init__("numba")

    @staticmethod
    def find_device(name: str | None) -> str:
        """Return the one device that there is, having checked that code can be compiled for it."""
        if name not in (None, "cpu"):
            raise RuntimeError("it runs on the CPU alone")
        llvm.host_processor()
        return "cpu"
