"""A stand-in for CuPy, backed by NumPy, on which the real `CupyBackend` runs with no GPU.

It has CuPy's restrictions and counts what a device would do. It is no GPU: it says nothing of
times, nor of how CUDA's libraries round.
"""

import contextlib
import importlib.machinery
import sys
import types

import numpy as np

from support.stand_in import arrays, cuda, kernels, linalg
from support.stand_in.arrays import counts

__all__ = ["counts", "installed"]


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __all__=list(members), __path__=[])
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    return module


def _absent(*args, **options):
    raise NotImplementedError("The stand-in lacks this. Add it, if CuPy has it.")


_linalg = _module("cupy.linalg", **linalg.FUNCTIONS, inv=_absent, lstsq=_absent)
_cuda = _module("cupy.cuda", **cuda.MEMBERS, device=_module("cupy.cuda.device", Device=cuda.Device))
_cupy = _module(
    "cupy",
    **arrays.FUNCTIONS,
    **{name: getattr(np, name) for name in arrays.CONSTANTS},
    ndarray=arrays.ndarray,
    ElementwiseKernel=kernels.ElementwiseKernel,
    RawKernel=kernels.RawKernel,
    linalg=_linalg,
    cuda=_cuda,
    fft=_module("cupy.fft"),
    get_default_memory_pool=cuda.MemoryPool,
    # array-api-compat and Dask refer to these as they load.
    **dict.fromkeys(
        ["arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh"], _absent
    ),
    **dict.fromkeys(["left_shift", "right_shift", "tensordot", "einsum"], _absent),
)
_cupyx = _module("cupyx", errstate=lambda linalg: contextlib.nullcontext(), empty_pinned=np.empty)
_MODULES = {m.__name__: m for m in (_cupy, _linalg, _cuda, _cuda.device, _cupy.fft, _cupyx)}


@contextlib.contextmanager
def installed():
    """Let `import cupy` find the stand-in. Outside, other libraries must not take it for a GPU."""
    hidden = {name: sys.modules.get(name) for name in _MODULES}
    sys.modules.update(_MODULES)
    try:
        yield _cupy
    finally:
        for name, module in hidden.items():
            if module is None:
                del sys.modules[name]
            else:
                sys.modules[name] = module
