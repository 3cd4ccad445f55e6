"""Short chunks of a wide stream, held back until they are worth factoring together.

Factoring and merging cost the cube of the number of terms, however few rows a chunk has.
"""

from typing import NamedTuple

import numpy as np

from gramfit._inputs.problem import Problem
from gramfit._passes.records import map_fields
from gramfit._passes.rows import Rows, Tile
from gramfit._streams.partial import SufficientStats
from gramfit._sums.finite import check_finite

_FEWEST_TERMS = 128
_ROWS_PER_TERM = 24
_MOST_VALUES = 2**27


class Backlog(NamedTuple):
    """Copies of some chunks, whose labels are all those of the stream."""

    problem: Problem | None = None
    tiles: tuple[Tile, ...] = ()

    @classmethod
    def of(cls, problem: Problem, part: SufficientStats | None) -> Backlog | None:
        """Check and copy a chunk, or return None if it should be factored at once."""
        rows = problem.rows
        if (
            part is None
            or part.schema.has_categories
            or part.basis.size < _FEWEST_TERMS
            or not rows.shares_design
        ):
            return None
        names = ("schema", "batch", "targets", "response")
        is_alike = all(getattr(problem, name) == getattr(part, name) for name in names)
        is_alike = is_alike and np.array_equal(problem.precision, part.precision)
        is_plain = problem.groups is None and part.groups is None and rows.bk is part.bk
        if not (is_alike and is_plain and 0 < rows.n_rows < _ROWS_PER_TERM * part.basis.size / 2):
            return None
        with (bk := rows.bk).scope():
            check_finite(rows)
            tile = rows.read(range(rows.n_problems), range(rows.n_rows))
            tile = map_fields(lambda values: bk.xp.asarray(bk.floats(values), copy=True), tile)
        return cls(problem._replace(rows=None, frames=None, times=None), (tile,))  # type: ignore[arg-type]

    def joined(self, other: Backlog) -> Backlog:
        """Return the chunks of both."""
        return Backlog(other.problem, self.tiles + other.tiles)

    def is_full(self, part: SufficientStats | None) -> bool:
        """Tell whether these rows outweigh the cost of a merge, or take too much memory."""
        assert part is not None
        n_rows, first = sum(tile.x.shape[-1] for tile in self.tiles), self.tiles[0]
        n_values = n_rows * (first.x.shape[0] + first.y.shape[0])
        return n_rows >= _ROWS_PER_TERM * part.basis.size or n_values >= _MOST_VALUES

    def merged_into(self, part: SufficientStats | None) -> SufficientStats | None:
        """Return the factor of a stream's earlier rows and of these."""
        if self.problem is None or part is None:
            return part
        bk, tiles = part.bk, self.tiles
        with bk.scope():
            x, y = (bk.xp.concat([tile[k] for tile in tiles], axis=-1) for k in (0, 1))
            w = None
            if any(tile.w is not None for tile in tiles):
                each = [bk.full((1, t.x.shape[-1]), 1.0) if t.w is None else t.w for t in tiles]
                w = bk.xp.concat(each, axis=-1)
        rows = Rows.of_tile(Tile(x, y, w), bk)
        return part.merged(SufficientStats.of(self.problem._replace(rows=rows), part.options))
