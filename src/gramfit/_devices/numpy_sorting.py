"""Sorting rows by small codes. Packing the row into the key allows NumPy's quickest sort."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._types import Indices

_BLOCK_BITS = 17
# With more codes than this, the blocks' runs are too short to be worth joining.
_FEW_CODES = 256


def _sorted(codes: Indices, n_codes: int, dtype: Any, first: int = 0) -> tuple[Indices, Indices]:
    """Return the order, and where each code from -1 up starts and ends in it."""
    bits, keys = len(codes).bit_length(), codes.astype(dtype)
    keys <<= bits
    keys |= np.arange(len(codes), dtype=dtype)
    keys.sort()
    ends = keys.searchsorted(np.arange(-1, n_codes + 1, dtype=dtype) << bits)
    keys &= (1 << bits) - 1
    return np.add(keys, first, dtype=np.intp), ends


def order_by_code(codes: Indices, n_codes: int, each: Callable[..., Any]) -> tuple[Any, Indices]:
    """Sort rows by code, stably, and count those of each code. `each` maps over blocks."""
    size = 2**_BLOCK_BITS
    if n_codes > _FEW_CODES or len(codes) <= size:
        order, ends = _sorted(codes, n_codes, np.int64)
        return order, np.diff(ends)
    blocks = each(
        lambda first: _sorted(codes[first : first + size], n_codes, np.int32, first),
        range(0, len(codes), size),
    )
    runs = [order[ends[k] : ends[k + 1]] for k in range(n_codes + 1) for order, ends in blocks]
    return np.concatenate(runs), np.diff(sum(ends for _, ends in blocks))
