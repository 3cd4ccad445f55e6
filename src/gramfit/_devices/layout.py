"""How an array lies in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gramfit._types import Array

# With fewer columns than this, turning a block costs less than working it as it lies.
_ROW_MAJOR_COLUMNS = 24
# An upload goes through this many pinned buffers, each of this size.
PINNED_BUFFERS, PINNED_BYTES = 4, 2**25


def strides_of(array: Array) -> tuple[int, ...] | None:
    """Return an array's strides, if its library shows them."""
    strides: tuple[int, ...] | None = getattr(array, "strides", None)
    return array.stride() if strides is None and hasattr(array, "stride") else strides


def is_row_major(block: Array) -> bool:
    """Tell whether a block (columns, ..., rows) is best worked with its columns innermost."""
    if block.shape[0] < _ROW_MAJOR_COLUMNS or not (strides := strides_of(block)):
        return False
    return 0 < abs(strides[0]) < abs(strides[-1])


def in_memory_order(array: Any) -> tuple[Any, tuple[int, ...]]:
    """Return a host array's view that copies with no transposing, and the axes that undo it."""
    order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
    return array.transpose(order), tuple(np.argsort(order).tolist())


def pieces_to_upload(source: Any, target: Array) -> Iterator[tuple[Any, Array]]:
    """Cut a host array and its copy on a device into matching pieces that fit a pinned buffer."""
    if source.nbytes <= PINNED_BYTES:
        yield source, target
        return
    step = PINNED_BYTES // (source.nbytes // len(source))
    for start in range(0, len(source), step or 1):
        part = slice(start, start + step) if step else start
        yield from pieces_to_upload(source[part], target[part])
