"""Cutting a plan of products into blocks, whose sums fit in a thread's registers.

A block multiplies a few columns of a tile by a few others. With 4 by 6 of them, 10 loads feed 24
multiply-adds, so arithmetic is the limit and memory is not. One small loop serves every block, and
a table says which columns each reads.
"""

from typing import NamedTuple

import numpy as np

from gramfit._fusing.program import ProductOutput
from gramfit._types import Indices


class BlockTable(NamedTuple):
    """The blocks of one output."""

    shape: tuple[int, int]
    columns: Indices
    """(blocks, shape[0] + shape[1]): the tile's columns on each side of each block."""
    places: Indices
    """Where each entry of the result lies among the blocks' sums, which are each in C order."""

    @property
    def n_sums(self) -> int:
        """The number of sums in all blocks, padding included."""
        return len(self.columns) * self.shape[0] * self.shape[1]


def _runs(columns: Indices, size: int) -> Indices:
    """Cut into runs (count, size). The last is padded with a column that it already has."""
    return np.pad(columns, (0, -len(columns) % size), "edge").reshape(-1, size)


def block_table(output: ProductOutput, shape: tuple[int, int]) -> BlockTable:
    """Cover each rectangle of a plan with blocks, and keep those that hold a needed product."""
    (height, width), plan, tables, places, n_blocks = shape, output.sums.plan, [], [], 0
    for left, right in plan.rectangles:
        sides = [np.take(output.left, left), np.take(output.right, right)]
        options = [(_runs(a, height), _runs(b, width)) for a, b in (sides, sides[::-1])]
        turn = int(np.argmin([len(a) * len(b) for a, b in options]))
        rows, columns = options[turn]
        i, j = np.indices((len(left), len(right)), sparse=True)[:: 1 - 2 * turn]
        # Neighbouring blocks share their wider side, which then stays in the nearest cache.
        block = n_blocks + j // width * len(rows) + i // height
        places.append(((block * height + i % height) * width + j % width).ravel())
        tables.append(np.c_[np.tile(rows, (len(columns), 1)), np.repeat(columns, len(rows), 0)])
        n_blocks += len(tables[-1])
    block, within = np.divmod(np.concatenate(places), height * width)
    is_needed = np.zeros(n_blocks, bool)
    is_needed[block[plan.distinct]] = True
    renumbered = (np.cumsum(is_needed) - 1)[block] * height * width + within
    return BlockTable(shape, np.concatenate(tables)[is_needed], renumbered[plan.layout])
