"""NumPy operations on narrow row-major blocks.

NumPy runs its inner loop along a row, and pays for each loop that it starts. Viewing several
rows as one long row makes that cost vanish.
"""

from typing import Any

import numpy as np

_LONG_ROW = 512


def is_packed(block: Any) -> bool:
    """Tell whether a block (columns, ..., rows) holds its rows whole, one after another."""
    size = block.itemsize
    return bool(
        block.shape[0] > 1
        and block.strides[0] == size
        and block.strides[-1] == size * block.shape[0]
    )


def _rows_per_fold(block: Any) -> int:
    return int(max(1, min(_LONG_ROW // block.shape[0], block.shape[-1] // 8)))


def _fold(block: Any, k: int) -> tuple[Any, Any]:
    """Return views (..., rows / k, k columns) of most rows and (..., few, columns) of the rest."""
    rows = np.moveaxis(block, 0, -1)
    n_long = rows.shape[-2] // k
    long = rows[..., : n_long * k, :].reshape(*rows.shape[:-2], n_long, k * block.shape[0])
    return long, rows[..., n_long * k :, :]


def apply_by_column(operation: Any, block: Any, values: Any, out: Any) -> None:
    """Write `operation(block, values[..., None])` to `out`. Both blocks are packed."""
    k = _rows_per_fold(block)
    per_row = np.moveaxis(np.broadcast_to(values, block.shape[:-1]), 0, -1)[..., None, :]
    for part, other, target in zip(
        _fold(block, k), (np.tile(per_row, k), per_row), _fold(out, k), strict=True
    ):
        if part.size:
            operation(part, other, out=target)


def reduce_by_column(reduce: Any, finish: np.ufunc, *blocks: Any) -> Any:
    """Reduce the rows of packed blocks (columns, [1,] rows), and the results with `finish`."""
    *lead, n_rows = blocks[0].shape
    k = _rows_per_fold(blocks[0])
    parts = zip(*(_fold(block.reshape(-1, n_rows), k) for block in blocks), strict=True)
    results = [reduce(*part).reshape(-1, lead[0]) for part in parts if part[0].size]
    return finish.reduce(np.concatenate(results)).reshape(lead)
