"""The moments of every window, about a row that it holds."""

import math
from typing import NamedTuple

import numpy as np

from gramfit._basis.gram_plan import ProductPlan, gram_plan
from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import map_fields, padded
from gramfit._passes.rows import Rows, Tile
from gramfit._passes.windows import Blocks, flattened
from gramfit._sums.design import design_of
from gramfit._sums.moments import Moments
from gramfit._sums.rounding import SummationError, sequential_error
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import finite_or_zero, nonzero

RUN = 16


class Sums(NamedTuple):
    """Sums over windows, which are their last axis."""

    center: Array
    y_center: Array
    products: Array
    """The distinct entries of the Gram matrix, the count of rows, and the weights' logarithms."""
    targets: Array
    """Each term times y, then y times y."""


def _plan(basis: Basis) -> ProductPlan:
    return gram_plan(basis, monomials=basis.intercept and not basis.flags)[1]


def running_error(length: int) -> SummationError:
    """Return the rounding of running totals over windows of this length."""
    return SummationError(sequential_error(RUN * (2 + length.bit_length())), may_repeat=0.0)


def running_totals(values: Array, bk: Backend) -> Array:
    """Return running totals along the last axis. `values` may be overwritten.

    Each short run is one product with a triangle of ones. That is quicker than a library's
    cumulative sum, and rounds far less.
    """
    xp, (*lead, length) = bk.xp, values.shape
    if length <= 2 * RUN:
        return xp.cumulative_sum(values, axis=-1)
    runs = xp.reshape(padded(values, length + -length % RUN, -1, bk), (-1, RUN))
    before = running_totals(xp.reshape(xp.sum(runs, axis=-1), (math.prod(lead), -1)), bk)
    runs, key = xp.reshape(runs, (*before.shape, RUN)), (slice(None), slice(1, None), 0)
    runs = bk.compute_into(runs, key, "add", runs[key], before[:, :-1])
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


def terms_in_blocks(tile: Tile, center: Array, basis: Basis, bk: Backend) -> Array:
    """Return weighted terms (p, problems, blocks, rows), about each block's centre."""
    xp, shape = bk.xp, (*center.shape[1:], tile.x.shape[-1])

    def flat(part: Array) -> Array:
        lead = part.shape[:-3]
        return xp.reshape(
            xp.broadcast_to(part, (*lead, *shape)), (*lead, shape[0] * shape[1], shape[2])
        )

    rows = map_fields(flat, Tile(tile.x[: basis.n_features, ...], None, tile.w))
    scaling = Scaling(xp.reshape(center, (center.shape[0], shape[0] * shape[1])), None)
    return xp.reshape(design_of(rows, scaling, basis, bk).columns, (basis.size, *shape))


def target_in_blocks(tile: Tile, center: Array, bk: Backend) -> Array:
    """Return the weighted y (problems, blocks, rows), about each block's centre."""
    y = tile.y - center[..., None]
    return y if tile.w is None else bk.keep_where(tile.w != 0, y) * bk.xp.sqrt(tile.w)


def by_window(part: Array, blocks: Blocks, bk: Backend) -> Array:
    """Turn the axes (blocks, rows or 1) into one of windows, with no padding."""
    lead, shape = part.shape[:-2], (len(blocks.starts), blocks.length)
    part = bk.xp.reshape(bk.xp.broadcast_to(part, (*lead, *shape)), (*lead, math.prod(shape)))
    return bk.take(part, blocks.real, -1)


def _totals(
    tile: Tile, center: Array, y_center: Array, basis: Basis, bk: Backend, *, logs: bool
) -> list[Array]:
    """Return running totals within blocks, of `Sums.products` and `Sums.targets`."""
    xp, length, (left, right) = bk.xp, tile.y.shape[-1], _plan(basis).distinct_pairs
    # Padding to whole runs costs less here than once the values have multiplied.
    tile = map_fields(
        lambda a: padded(a, length + -length % RUN * (length > 2 * RUN), -1, bk), tile
    )
    terms, y = terms_in_blocks(tile, center, basis, bk), target_in_blocks(tile, y_center, bk)
    targets = bk.scratch((basis.size + 1, *y.shape), "target")
    targets = bk.compute_into(targets, (slice(0, -1), ...), "multiply", terms, y)
    targets = bk.compute_into(targets, (-1, ...), "multiply", y, y)
    products = bk.scratch((len(left) + 1 + logs, *terms.shape[1:]), "left terms")
    for k, (i, j) in enumerate(zip(left.tolist(), right.tolist(), strict=True)):
        products = bk.compute_into(products, (k, ...), "multiply", terms[i, ...], terms[j, ...])
    products = bk.put(products, (len(left), ...), 1.0 if tile.w is None else bk.floats(tile.w != 0))
    if logs:
        products = bk.put(products, (-1, ...), xp.log(nonzero(tile.w, xp)))
    return [running_totals(values, bk)[..., :length] for values in (products, targets)]


def window_sums(rows: Rows, problems: range, blocks: Blocks, basis: Basis) -> Sums:
    """Sum every window that ends in some blocks."""
    bk, xp, tile, logs = rows.bk, rows.bk.xp, blocks.read(rows, problems), rows.w is not None
    centers = [
        first_present(a, tile.w, basis, bk) for a in (tile.x[: basis.n_features, ...], tile.y)
    ]
    totals = _totals(tile, centers[0], centers[1], basis, bk, logs=logs)
    if blocks.follows.any() and blocks.length > 1:
        before = map_fields(
            lambda a: xp.flip(a[..., 1:], axis=-1), blocks.before().read(rows, problems)
        )
        center, y_center = (bk.take(a, blocks.later, -1) for a in centers)
        for k, end in enumerate(_totals(before, center, y_center, basis, bk, logs=logs)):
            totals[k] = blocks.added_to_later(totals[k], xp.flip(end, axis=-1), bk)
    sums = Sums(centers[0][..., None], centers[1][..., None], *totals)
    return flattened(map_fields(lambda part: by_window(part, blocks, bk), sums), len(problems), bk)


def as_moments(sums: Sums, basis: Basis, bk: Backend) -> tuple[Moments, Scaling, Array | None]:
    """Unpack sums. Also returns the weights' logarithms."""
    xp, plan = bk.xp, _plan(basis)
    left, layout = plan.distinct, plan.among_distinct
    gram = xp.reshape(bk.take(sums.products, layout), (basis.size, basis.size, -1))
    n_obs = xp.astype(sums.products[len(left), :], bk.int_dtype)
    logs = sums.products[-1, :] if sums.products.shape[0] > len(left) + 1 else None
    return (
        Moments(gram, sums.targets[:-1, :], sums.targets[-1, :], n_obs),
        Scaling(sums.center, sums.y_center),
        logs,
    )
