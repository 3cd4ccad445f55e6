"""CuPy on one GPU, with uploads that overlap the work on earlier blocks."""

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import cupy
import cupyx
import numpy as np

from gramfit._devices.base import HOSTED_FROM_A_GPU, Card, Fusing, IndexedBackend
from gramfit._devices.cupy_namespace import NAMESPACE
from gramfit._devices.layout import PINNED_BUFFERS, PINNED_BYTES, in_memory_order, pieces_to_upload
from gramfit._devices.memory import tile_elements_for
from gramfit._devices.threads import copy_in_threads
from gramfit._types import Array

_SMALL_UPLOAD_BYTES = 2**16
# Every card from compute capability 7.5 on gives a block this much without being asked.
_USUAL_SHARED_BYTES = 48 * 1024


@functools.cache
def _compiled(source: str, shared_bytes: int, device_id: int) -> Any:
    kernel = cupy.RawKernel(source, "kernel")
    if shared_bytes > _USUAL_SHARED_BYTES:
        # This permission holds for the current device only.
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel


class _Uploader:
    """A ring of pinned buffers, each with a twin on the device.

    The host fills one slot while others cross the bus on their own stream, and while the
    working stream is busy with earlier blocks. That stream copies each slot out, so no array
    that a kernel reads is ever written from another stream.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # The pool may hand out memory that queued work still uses, so a slot starts as busy.
        self._slots = itertools.cycle([self._make_slot() for _ in range(PINNED_BUFFERS)])

    @staticmethod
    def _make_slot() -> tuple[Any, Array, Any]:
        landing = cupy.empty(PINNED_BYTES, dtype=np.uint8)
        free = cupy.cuda.Event(disable_timing=True)
        free.record(cupy.cuda.get_current_stream())
        return cupyx.empty_pinned(PINNED_BYTES, dtype=np.uint8), landing, free

    def upload(self, array: Any) -> Array:
        source, back = in_memory_order(array)
        result = cupy.empty(source.shape, dtype=array.dtype)
        with self._lock:
            for piece, place in pieces_to_upload(source, result):
                self._send(piece, place)
        return result.transpose(back)

    def _send(self, source: Any, target: Array) -> None:
        pinned, landing, free = next(self._slots)
        working = cupy.cuda.get_current_stream()
        free.synchronize()
        staged, landed = (
            buffer[: source.nbytes].view(source.dtype).reshape(source.shape)
            for buffer in (pinned, landing)
        )
        copy_in_threads(staged, source)
        landed.set(staged, stream=self._stream)
        working.wait_event(self._stream.record())
        target[...] = landed
        free.record(working)


class CupyBackend(IndexedBackend):
    """CuPy."""

    fusing = Fusing(least_values=0, lane_rows=2048)
    most_hosted = HOSTED_FROM_A_GPU
    uploaded_types = tuple(map(np.dtype, "?bhiqBHIQf"))
    keeps_groups = True

    def __init__(self, device_id: int) -> None:
        self._uploader: _Uploader | None = None
        super().__init__("cupy", NAMESPACE, cupy.cuda.Device(device_id))
        with self.device:
            free = self.device.mem_info[0] + cupy.get_default_memory_pool().free_bytes()
        self.tile_elements = tile_elements_for(free)
        offers = self.device.attributes
        shared_bytes = max(_USUAL_SHARED_BYTES, offers["MaxSharedMemoryPerBlockOptin"])
        self._card = Card(shared_bytes, offers["MultiProcessorCount"])

    @staticmethod
    def find_device(number: str | None) -> int:
        """Return the numbered or current GPU, having checked that it works."""
        with cupy.cuda.Device(None if number is None else int(number)) as device:
            cupy.empty(1)
            return int(device.id)

    def _has(self, dtype: Any) -> bool:
        return True

    @property
    def spec(self) -> str:
        # With no device number, each process of a cluster uses its own GPU.
        return "cupy"

    @contextmanager
    def scope(self, size: int | None = None) -> Iterator[None]:
        # A Device object remembers what it replaced, so threads cannot share one.
        with (
            cupy.cuda.Device(self.device.id),
            cupyx.errstate(linalg="ignore"),
            np.errstate(all="ignore"),
        ):
            yield

    def compilation_target(self) -> Card:
        return self._card

    def launch(
        self,
        source: str,
        arguments: Sequence[Any],
        n_blocks: int,
        n_threads: int,
        shared_bytes: int,
    ) -> None:
        # CuPy passes a scalar's bytes as they are, so its type must be the parameter's.
        given = tuple(np.int64(a) if isinstance(a, int) else a for a in arguments)
        kernel = _compiled(source, shared_bytes, self.device.id)
        kernel((n_blocks,), (n_threads,), given, shared_mem=shared_bytes)

    def is_out_of_memory(self, error: Exception) -> bool:
        # Thrust, which sorts for CuPy, raises a plain MemoryError. NumPy raises a subclass.
        return isinstance(error, cupy.cuda.memory.OutOfMemoryError) or type(error) is MemoryError

    def shrunk(self) -> Self:
        with self.scope():
            cupy.get_default_memory_pool().free_all_blocks()
        return super().shrunk()

    def from_numpy(self, array: Any) -> Array:
        if array.dtype == np.longdouble:
            array = array.astype(np.float64)
        with cupy.cuda.Device(self.device.id):
            if array.nbytes < _SMALL_UPLOAD_BYTES:
                return cupy.asarray(array)
            if self._uploader is None:
                self._uploader = _Uploader()
            return self._uploader.upload(array)

    def to_numpy(self, array: Array) -> Any:
        return cupy.asnumpy(array)

    def operand(self, array: Array) -> Array:
        # CuPy converts other types on the fly, but would flush subnormal float32 values to zero.
        return self.floats(array) if array.dtype == np.float32 else array
