"""What both kinds of descent share: mini-batches, and the curvature that limits a rate."""

from collections.abc import Callable, Iterator

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.rows import Rows
from gramfit._sums.design import design_of
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import nonzero, safe_norm

STEPS_PER_CHECK = 16
"""How often the host waits for the device, to see whether descent can stop."""


def mini_batches(
    rows: Rows, scaling: Scaling, basis: Basis, batch_size: int, rng: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """Yield one shuffled epoch as terms (p, B, m) and y (B, m). Each is valid until the next."""
    bk = rows.bk
    shuffled = rows._replace(shuffle=rng.permutation(rows.n_rows), progress=None)
    # Rows are gathered and expanded a tile at a time, which leaves a step only its arithmetic.
    per_row = (basis.size + 1) * (1 if rows.shares_design else rows.n_problems) + rows.n_problems
    tile_rows = batch_size * max(1, bk.tile_elements // 4 // (per_row * batch_size))
    for first in range(0, rows.n_rows, tile_rows):
        run = range(first, min(first + tile_rows, rows.n_rows))
        tile = shuffled.read(range(rows.n_problems), run)
        design = design_of(tile, scaling, basis, bk)
        terms, y = design.columns, design.y
        assert y is not None
        for start in range(0, len(run), batch_size):
            part = slice(start, min(start + batch_size, len(run)))
            yield terms[..., part], y[..., part]


def largest_eigenvalue(
    operator: Callable[[Array], Array], size: int, n_steps: int, bk: Backend
) -> Array:
    """Estimate by power iteration the largest eigenvalue (B,) of a map on vectors (size, B)."""
    vector = bk.constant(np.random.default_rng(0).normal(1.0, 1.0, (size, 1)))
    value = safe_norm(vector, bk.xp)
    for _ in range(n_steps):
        vector = operator(vector / nonzero(value, bk.xp))
        value = safe_norm(vector, bk.xp)
    return value
