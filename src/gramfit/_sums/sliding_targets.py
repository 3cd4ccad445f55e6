"""Many targets' sums over the windows of one design, as matrix products.

A block is cut into short runs. A window that ends in a run holds some rows of it, the other rows
of the matching run in the block before, and the whole runs between. One matrix for each run adds
these up, and whitens the result.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import copied, padded
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.windows import Blocks
from gramfit._sums.sliding import (
    RUN,
    by_window,
    first_present,
    running_totals,
    target_in_blocks,
    terms_in_blocks,
)
from gramfit._types import Array
from gramfit.kernels._algebra import transposed

# Those that divide a block leave no padding to copy around.
_RUNS = (16, 15, 14, 18, 12, 20, 21, 25, 10, 13, 17, 19, 11)


def _between(ours: Array, before: Array, bk: Backend) -> Array:
    """Sum, for each run, the earlier of `ours` and the later of `before`: (blocks, runs, k)."""
    xp, count = bk.xp, ours.shape[1]
    if count <= 4 * RUN:
        earlier = np.tri(count, k=-1)
        return bk.constant(np.c_[earlier, earlier.T]) @ xp.concat([ours, before], axis=1)
    both = xp.stack([ours[:, :-1, :].mT, xp.flip(before[:, 1:, :], axis=1).mT])
    both = running_totals(xp.concat([xp.zeros_like(both[..., :1]), both], axis=-1), bk)
    return (both[0, ...] + xp.flip(both[1, ...], axis=-1)).mT


class SharedWindows:
    """What all the targets share, for the windows that end in some blocks."""

    def __init__(self, rows: Rows, blocks: Blocks, basis: Basis, inv_cholesky: Array) -> None:
        """Take the windows' inverse Cholesky factors (p, p, windows), which must be finite."""
        self._rows, self._blocks, self._basis = rows, blocks, basis
        self._run = run = next((n for n in _RUNS if not blocks.length % n), RUN)
        self._length = blocks.length + -blocks.length % run
        bk, xp, size, tile = rows.bk, rows.bk.xp, basis.size, blocks.read(rows, range(1))
        center = first_present(tile.x[: basis.n_features, ...], tile.w, basis, bk)
        terms = self._in_runs(
            tile,
            range(1),
            center,
            lambda t, c: copied(terms_in_blocks(t, c, basis, bk)[:, 0, ...], bk),
        )
        self._terms = [part.mT for part in terms]
        held = bk.constant(np.r_[np.tri(run).T, np.tri(run, k=-1)])
        self._adding_squares = xp.concat([held, bk.full((1, run), 1.0)])

        every = bk.full((size, size, len(blocks.starts) * blocks.length), 0.0)
        every = xp.reshape(
            bk.put_along(every, blocks.real, inv_cholesky, -1), (size, size, -1, blocks.length)
        )
        every = xp.reshape(padded(every, self._length, -1, bk), (size, size, -1, run))
        passed = xp.reshape(xp.permute_dims(every, (2, 1, 0, 3)), (-1, size, size * run))
        own = (
            xp.reshape(xp.concat(self._terms, axis=1) @ passed, (-1, 2 * run, size, run))
            * held[:, None, :]
        )
        self._adding = xp.concat([xp.reshape(own, (-1, 2 * run, size * run)), passed], axis=1)

    def _in_runs(
        self, tile: Tile, problems: range, center: Array, values: Callable[[Tile, Array], Array]
    ) -> list[Array]:
        """Return values for the blocks, and for those before them: each (runs, k, run)."""
        bk, xp, blocks = self._rows.bk, self._rows.bk.xp, self._blocks
        ours = padded(values(tile, center), self._length, -1, bk)
        before = xp.zeros_like(ours)
        if blocks.follows.any():
            earlier = blocks.before().read(self._rows, problems)
            before = blocks.added_to_later(
                before, values(earlier, bk.take(center, blocks.later, -1)), bk
            )
        return [transposed(xp.reshape(a, (a.shape[0], -1, self._run)), xp) for a in (ours, before)]

    def _summed(self, runs: list[Array], totals: list[Array], adding: Array) -> Array:
        """Return sums (k, problems, windows), given each run's values and their totals."""
        bk, xp, blocks, count = self._rows.bk, self._rows.bk.xp, self._blocks, runs[0].shape[1]
        shape = (len(blocks.starts), self._length // self._run)
        ours, before = (xp.reshape(total, (*shape, -1)) for total in totals)
        whole = xp.reshape(_between(ours, before, bk), totals[0].shape)
        sums = xp.reshape(
            xp.concat([*runs, whole], axis=-1) @ adding, (*shape, count, -1, self._run)
        )
        sums = xp.reshape(
            xp.permute_dims(sums, (3, 2, 0, 1, 4)), (-1, count, shape[0], self._length)
        )
        return by_window(sums[..., : blocks.length], blocks, bk)

    def sums(self, problems: range) -> tuple[Array, Array, Array]:
        """Return y's centre and y times y (problems, windows), and the whitened terms times y."""
        bk, tile = self._rows.bk, self._blocks.read(self._rows, problems)
        center = first_present(tile.y, tile.w, self._basis, bk)
        runs = self._in_runs(tile, problems, center, partial(target_in_blocks, bk=bk))
        totals = [y @ terms for y, terms in zip(runs, self._terms, strict=True)]
        squares, ones = [y * y for y in runs], self._adding_squares[-1:, :].T
        yy = self._summed(squares, [part @ ones for part in squares], self._adding_squares)
        whitened = self._summed(runs, totals, self._adding)
        return by_window(center[..., None], self._blocks, bk), yy[0, ...], whitened
