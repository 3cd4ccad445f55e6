"""Hashes of rows. Model files hold them, so changing them would change the format."""

from typing import Any

import numpy as np

from gramfit._devices import Backend
from gramfit._passes.rows import Tile
from gramfit._types import Array


def row_keys(tile: Tile, problem_ids: Array, bk: Backend) -> Any:
    """Hash each row's values and weight with its problem's tag (B,): (B, m), on the host."""
    weights = np.ones(1) if tile.w is None else bk.to_numpy(tile.w)
    parts = [*bk.to_numpy(tile.x), bk.to_numpy(tile.y), weights, bk.to_numpy(problem_ids)[:, None]]
    keys = np.zeros(1, np.uint64)
    for part in parts:
        keys = (keys ^ (keys >> 29) ^ (part.astype(np.float64) + 0).view(np.uint64)) * np.uint64(
            0x9E3779B97F4A7C15
        )
    return keys
