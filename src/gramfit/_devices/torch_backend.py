"""PyTorch, on any of its devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as xp
from torch.overrides import has_torch_function

from gramfit._devices.base import HOSTED_FROM_A_GPU, IndexedBackend, no_gradient
from gramfit._devices.layout import PINNED_BUFFERS, in_memory_order, pieces_to_upload
from gramfit._devices.memory import tile_elements_for
from gramfit._devices.namespace import Namespace
from gramfit._devices.threads import copy_in_threads
from gramfit._types import Array, Indices


class _TorchNamespace(Namespace):
    def written(self, array: Array, key: Any, values: Array) -> Array:
        # Autograd may have kept the array for its backward pass.
        return super().written(array.clone() if array.requires_grad else array, key, values)

    @staticmethod
    def solve_stack(matrices: Array, targets: Array) -> Array:
        # PyTorch would read a stack of one dimension fewer as vectors.
        targets = targets[(None,) * (matrices.ndim - targets.ndim)]
        solved, failed = torch.linalg.solve_ex(matrices, targets)
        return torch.where(failed[..., None, None] != 0, float("nan"), solved)

    def _cholesky(self, matrices: Array) -> Array:
        lower, failed = torch.linalg.cholesky_ex(matrices)
        return torch.where(failed[:, None, None] != 0, float("nan"), lower)

    def _inv(self, matrices: Array) -> Array:
        return torch.linalg.inv_ex(matrices).inverse

    def _qr_r(self, matrices: Array) -> Array:
        return torch.linalg.qr(matrices, mode="r").R


NAMESPACE = _TorchNamespace(xp)


# PyTorch cannot select from these types, but can from the same bits read as signed.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def _is_watched(array: Array = None) -> bool:
    """Tell whether something may be recording operations, which would miss those of NumPy."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return bool(is_traced or has_torch_function((array,)))


def _upload(source: Any, target: Array) -> None:
    """Copy through pinned memory, from which an upload overlaps the device's work.

    PyTorch rounds a pinned buffer up to a power of two and keeps it. It reuses the buffer once its
    copy has ended, so the host waits whenever a few pieces are on their way.
    """
    for number, (piece, place) in enumerate(pieces_to_upload(source, target), start=1):
        staged = torch.empty(piece.shape, dtype=place.dtype, device="cpu", pin_memory=True)
        copy_in_threads(staged.numpy(), piece)
        place.copy_(staged, non_blocking=bool(number % PINNED_BUFFERS))


class _OnlyDerivative(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(array: Array) -> Array:
        return torch.zeros_like(array)

    @staticmethod
    def setup_context(*_: Any, **__: Any) -> None:
        pass

    @staticmethod
    def backward(_: Any, gradient: Array) -> Array:
        if torch.is_grad_enabled():
            raise no_gradient("a fit's own gradient, as `create_graph` and `torch.func` ask")
        return gradient

    @staticmethod
    def jvp(_: Any, tangent: Array) -> Array:
        return tangent


class TorchBackend(IndexedBackend):
    """PyTorch."""

    def __init__(self, device: Any) -> None:
        self.on_host = device.type == "cpu"
        super().__init__("torch", NAMESPACE, device, tile_elements=2**21)
        if device.type == "cuda":
            self.tile_elements = tile_elements_for(torch.cuda.mem_get_info(device)[0])
            self.most_hosted = HOSTED_FROM_A_GPU

    @staticmethod
    def find_device(name: str | None) -> Any:
        """Return the named or default device, having checked that it works."""
        return torch.empty(1, device=name).device

    def _has(self, dtype: Any) -> bool:
        return not (dtype == torch.float64 and self.device.type == "mps")

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.cuda.OutOfMemoryError)

    def from_numpy(self, array: Any) -> Array:
        # PyTorch takes neither read-only memory nor negative strides, so this copies the array.
        is_wide = array.dtype.kind == "f" and array.dtype != np.float32
        kind = self.limits.dtype if is_wide else array.dtype
        source, back = in_memory_order(np.asarray(array))
        if self.device.type == "cuda" and not _is_watched():
            target = torch.empty(source.shape, dtype=getattr(torch, kind.name), device=self.device)
            _upload(source, target)
        else:
            copy_in_threads(copy := np.empty(source.shape, kind.name), source)
            target = torch.from_numpy(copy).to(self.device)
        return target.permute(back)

    def to_numpy(self, array: Array) -> Any:
        if torch.func.debug_unwrap(array := array.detach(), recurse=False) is not array:
            raise no_gradient("a call that reads values, under `torch.func`")
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def adopted(self, array: Array) -> Array:
        if array.layout != torch.strided:
            raise TypeError("Sparse tensors are not supported. Pass `tensor.to_dense()`.")
        return array

    def lent(self, array: Array) -> Any:
        if self.tracks_gradient or not self.on_host or _is_watched(array):
            return None
        try:
            has_memory = array.untyped_storage().data_ptr() != 0
            # Unlike `.numpy()`, this leaves the tensor resizable.
            return np.from_dlpack(array.detach().resolve_neg()) if has_memory else None
        except BufferError, RuntimeError:
            # NumPy lacks the type, or the tensor is a wrapper, as under `torch.func`.
            return None

    def given_back(self, array: Any) -> Array:
        can_share = array.flags.writeable and min(array.strides, default=0) >= 0
        return torch.from_numpy(array if can_share else array.copy())

    def gathered(self, array: Array) -> Array:
        return array if self.tracks_gradient else array.detach()

    @staticmethod
    def is_tracked(array: Array) -> bool:
        """Tell whether autograd, in either direction, follows a tensor."""
        in_reverse = array.requires_grad and torch.is_grad_enabled()
        return in_reverse or torch.autograd.forward_ad.unpack_dual(array).tangent is not None

    @contextmanager
    def scope(self, size: int | None = None) -> Iterator[None]:
        # A model computes its results late, and keeps them. They must not depend on the mode then.
        with super().scope(), torch.set_grad_enabled(self.tracks_gradient):
            yield

    def only_derivative(self, array: Array) -> Array:
        return _OnlyDerivative.apply(array)

    def take(self, array: Array, index: slice | Indices, axis: int = 0) -> Array:
        if isinstance(index, slice):
            return super().take(array, index, axis)
        if array.dtype in _SIGNED:
            return self.take(array.view(_SIGNED[array.dtype]), index, axis).view(array.dtype)
        return torch.index_select(array, axis, self.indices(index))

    def compute_into(self, out: Array, key: Any, operation: str, a: Array, b: Array) -> Array:
        if not self.mutable:
            return super().compute_into(out, key, operation, a, b)
        # `out=` would resize the view, rather than broadcast into it.
        view = out[key]
        getattr(torch, operation)(a.expand(view.shape), b, out=view)
        return out
