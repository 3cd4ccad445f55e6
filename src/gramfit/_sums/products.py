"""The one primitive of every pass: sums over a tile's rows, of products of its columns."""

from gramfit._basis.gram_plan import ProductPlan, all_products
from gramfit._basis.terms import as_slice
from gramfit._devices import Backend
from gramfit._types import Array
from gramfit.kernels._algebra import dot_over_rows, outer_over_rows


def sum_products(left: Array, right: Array, bk: Backend, plan: ProductPlan | None = None) -> Array:
    """Sum the products of each pair of columns: (l, B, m), (r, B, m) -> (l, r, B).

    A `plan` lists fewer products, from which the result follows.
    """
    xp = bk.xp
    if bk.tracer:
        return bk.tracer.sum_products(left, right, plan)
    if plan is None:
        return outer_over_rows(left, right, xp)
    parts = [
        outer_over_rows(bk.take(left, as_slice(a)), bk.take(right, as_slice(b)), xp)
        for a, b in plan.rectangles
    ]
    listed = xp.concat([xp.reshape(part, (-1, part.shape[-1])) for part in parts])
    return xp.reshape(bk.take(listed, plan.layout.ravel()), (*plan.layout.shape, -1))


def sum_times(columns: Array, values: Array, bk: Backend) -> Array:
    """Sum each column times each problem's values: (p, 1 or B, m), (B, m) -> (p, B)."""
    if bk.tracer:
        return bk.tracer.sum_products(columns, values[None, ...], all_products(columns.shape[0]))
    return dot_over_rows(columns, values, bk.xp)
