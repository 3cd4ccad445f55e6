"""The moments of every window, about a row that it holds."""

import math
from typing import NamedTuple

import numpy as np

from gramfit._basis.gram_plan import ProductPlan, gram_plan
from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._fusing.launch import fused_on_tile
from gramfit._passes.records import map_fields, padded
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.windows import Blocks, flattened
from gramfit._sums.columns import log_powers
from gramfit._sums.design import design_of
from gramfit._sums.moments import Moments
from gramfit._sums.rounding import SummationError, sequential_error
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import finite_or_zero

RUN = 16


class Sums(NamedTuple):
    """Sums over windows, which are their last axis."""

    center: Array
    y_center: Array
    totals: Array
    """Each term times y, then y times y, the count of rows, and the Gram matrix's distinct entries.

    With weights, the two sums of their `log_powers` come last.
    """


def _plan(basis: Basis) -> ProductPlan:
    return gram_plan(basis, monomials=basis.intercept and not basis.booleans)[1]


def running_error(length: int) -> SummationError:
    """Return the rounding of running totals over windows of this length."""
    return SummationError(sequential_error(RUN * (2 + length.bit_length())), may_repeat=0.0)


def running_totals(values: Array, bk: Backend) -> Array:
    """Return running totals along the last axis. `values` may be overwritten.

    Each short run is one product with a triangle of ones. That is quicker than a library's
    cumulative sum, and rounds far less.
    """
    xp, (*lead, length) = bk.xp, values.shape
    if length <= xp.longest_running_total:
        return xp.running_totals(values)
    runs = xp.reshape(padded(values, length + -length % RUN, -1, bk), (-1, RUN))
    before = running_totals(xp.reshape(xp.sum(runs, axis=-1), (math.prod(lead), -1)), bk)
    runs, key = xp.reshape(runs, (*before.shape, RUN)), (slice(None), slice(1, None), 0)
    runs = bk.add_into(runs, key, before[:, :-1])
    totals = xp.matmul(xp.reshape(runs, (-1, RUN)), bk.constant(np.tri(RUN).T))
    return xp.reshape(totals, (*lead, -1))[..., :length]


def first_present(values: Array, w: Array | None, basis: Basis, bk: Backend) -> Array:
    """Return each block's centre: its first row that counts, which all its windows hold."""
    xp = bk.xp
    if not basis.centred:
        return bk.full(np.broadcast_shapes(values.shape, () if w is None else w.shape)[:-1], 0.0)
    if w is None:
        return values[..., 0]
    shape = np.broadcast_shapes(values.shape, w.shape)
    at = xp.broadcast_to(xp.argmax(bk.floats(w != 0), axis=-1)[..., None], (*shape[:-1], 1))
    return finite_or_zero(
        xp.take_along_axis(xp.broadcast_to(values, shape), at, axis=-1)[..., 0], xp
    )


def _blocks_as_problems(tile: Tile, scaling: Scaling, bk: Backend) -> tuple[Tile, Scaling]:
    """Join the axes (problems, blocks) of a tile, and of the centres of its blocks."""
    parts = [part for part in tile if part is not None]
    shape = np.broadcast_shapes(*(part.shape[-3:-1] for part in parts))

    def flat(part: Array) -> Array:
        *lead, _, _, length = part.shape
        whole = bk.xp.broadcast_to(part, (*lead, *shape, length))
        return bk.xp.reshape(whole, (*lead, math.prod(shape), length))

    return map_fields(flat, tile), map_fields(lambda a: flat(a[..., None])[..., 0], scaling)


def terms_in_blocks(tile: Tile, center: Array, basis: Basis, bk: Backend) -> Array:
    """Return weighted terms (p, problems, blocks, rows), about each block's centre."""
    features = Tile(tile.x[: basis.n_features, ...], None, tile.w)
    design = design_of(*_blocks_as_problems(features, Scaling(center, None), bk), basis, bk)
    return bk.xp.reshape(design.columns, (basis.size, -1, *tile.x.shape[-2:]))


def target_in_blocks(tile: Tile, center: Array, bk: Backend) -> Array:
    """Return the weighted y (problems, blocks, rows), about each block's centre."""
    y = tile.y - center[..., None]
    return y if tile.w is None else bk.keep_where(tile.w != 0, y) * bk.xp.sqrt(tile.w)


def by_window(part: Array, blocks: Blocks, bk: Backend) -> Array:
    """Turn the axes (blocks, rows or 1) into one of windows, with no padding."""
    lead, shape = part.shape[:-2], (len(blocks.starts), blocks.length)
    part = bk.xp.reshape(bk.xp.broadcast_to(part, (*lead, *shape)), (*lead, math.prod(shape)))
    return bk.take(part, blocks.real, -1)


def _summands(tile: Tile, scaling: Scaling, *, basis: Basis, logs: bool, bk: Backend) -> Array:
    """Return what each row adds to `Sums.totals`: (sums, B, m)."""
    (terms, y), (left, right) = design_of(tile, scaling, basis, bk), _plan(basis).distinct_pairs
    first = basis.size + 2
    values = bk.scratch((first + len(left) + 2 * logs, *y.shape), "left terms")
    values = bk.compute_into(values, (slice(0, basis.size), ...), "multiply", terms, y)
    values = bk.compute_into(values, (basis.size, ...), "multiply", y, y)
    values = bk.put(values, (first - 1, ...), 1.0 if tile.w is None else bk.floats(tile.w != 0))
    for k, (i, j) in enumerate(zip(left.tolist(), right.tolist(), strict=True), start=first):
        values = bk.compute_into(values, (k, ...), "multiply", terms[i, ...], terms[j, ...])
    for k, powers in enumerate(log_powers(tile.w, bk.xp) if logs else (), start=first + len(left)):
        values = bk.put(values, (k, ...), powers)
    return values


def _totals(tile: Tile, scaling: Scaling, basis: Basis, bk: Backend, *, logs: bool) -> Array:
    """Return running totals within blocks: (sums, problems, blocks, rows)."""
    xp, (n_blocks, length) = bk.xp, tile.y.shape[-2:]
    if length > xp.longest_running_total:
        # Padding to whole runs costs less here than once the values have multiplied.
        tile = map_fields(lambda a: padded(a, length + -length % RUN, -1, bk), tile)
    flat = _blocks_as_problems(tile._replace(x=tile.x[: basis.n_features, ...]), scaling, bk)
    totals = running_totals(fused_on_tile(_summands, *flat, basis=basis, logs=logs, bk=bk), bk)
    return xp.reshape(totals, (totals.shape[0], -1, n_blocks, totals.shape[-1]))[..., :length]


def window_sums(rows: Rows, problems: range, blocks: Blocks, basis: Basis) -> Sums:
    """Sum every window that ends in some blocks."""
    bk, xp, tile, logs = rows.bk, rows.bk.xp, blocks.read(rows, problems), rows.w is not None
    centers = [
        first_present(a, tile.w, basis, bk) for a in (tile.x[: basis.n_features, ...], tile.y)
    ]
    totals = _totals(tile, Scaling(*centers), basis, bk, logs=logs)
    if blocks.follows.any() and blocks.length > 1:
        before = map_fields(
            lambda a: xp.flip(a[..., 1:], axis=-1), blocks.before().read(rows, problems)
        )
        later = Scaling(*(bk.take(a, blocks.later, -1) for a in centers))
        ends = _totals(before, later, basis, bk, logs=logs)
        totals = blocks.added_to_later(totals, xp.flip(ends, axis=-1), bk)
    sums = Sums(centers[0][..., None], centers[1][..., None], totals)
    return flattened(map_fields(lambda part: by_window(part, blocks, bk), sums), len(problems), bk)


def as_moments(sums: Sums, basis: Basis, bk: Backend) -> tuple[Moments, Scaling, Array | None]:
    """Unpack sums. Also returns the weights' logarithms."""
    xp, plan, size, totals = bk.xp, _plan(basis), basis.size, sums.totals
    gram = xp.reshape(bk.take(totals, size + 2 + plan.among_distinct), (size, size, -1))
    n_obs = xp.astype(totals[size + 1, :], bk.int_dtype)
    logs = totals[-2:, :] if totals.shape[0] > size + 2 + len(plan.distinct) else None
    moments = Moments(gram, totals[:size, :], totals[size, :], n_obs)
    return moments, Scaling(sums.center, sums.y_center), logs
