"""Covariances from the residuals, with the small-sample factors of statsmodels."""

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import as_index, pick
from gramfit._passes.rows import Rows
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.solution import Solution
from gramfit._sums.scores import (
    Cells,
    ScoredFit,
    clustered_products,
    independent_products,
    nearby_products,
)
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import batch_first, batch_last, diagonal, product
from gramfit.kernels._cholesky import invert_cholesky

_LEVERAGE_POWERS = {"HC2": 1, "HC3": 2}


def score_products(
    rows: Rows, solution: Solution, basis: Basis, kind: str | int | Cells
) -> tuple[Array, Array | None]:
    """Read the rows once, for a kind such as "HC1", for some lags, or for clusters.

    Returns the middle of the sandwich (r, r, B), and the number of clusters if there are any.
    """
    bk, fit = rows.bk, ScoredFit(solution.scaling, solution.coef, solution.whitener)

    def slab(ids: Selection) -> tuple[Array, Array | None]:
        part, own = rows.select(ids), pick(fit, ids, bk)
        if isinstance(kind, str):
            return independent_products(
                part, own, power=_LEVERAGE_POWERS.get(kind, 0), basis=basis
            ), None
        if isinstance(kind, int):
            return nearby_products(part, own, lags=kind, basis=basis), None
        firsts, counts = (a[as_index(ids)] for a in kind[1:])
        return clustered_products(part, own, Cells(kind.subsets, firsts, counts), basis)

    return map_slabs(slab, rows.classes(roughly=False), basis.size**2, bk)


def with_sandwich(
    solution: Solution, middle: Array, n_clusters: Array | None, errors: str, bk: Backend
) -> Solution:
    """Give a solution the covariance W' middle W."""
    xp, size, n_obs = bk.xp, middle.shape[0], bk.floats(solution.n_obs)
    freedom = n_obs - bk.floats(solution.rank)
    factor = n_obs / freedom if errors == "HC1" else xp.ones_like(freedom)
    if n_clusters is not None:
        factor = xp.where(n_clusters > 1, n_clusters / (n_clusters - 1), float("nan"))
        factor = factor * (n_obs - 1) / freedom
    # Dropped terms and few clusters make it singular. This lift is no more than its rounding.
    squares = diagonal(middle, xp)
    lift = xp.where(squares == 0, 1.0, 8 * size * bk.eps * squares) * bk.eye(size)[..., None]
    root = product(batch_last(invert_cholesky(batch_first(middle + lift, xp), xp), xp), middle, xp)
    sandwich = product(root, solution.whitener, xp) * xp.where(
        freedom > 0, xp.sqrt(factor), float("nan")
    )
    return solution._replace(sandwich=sandwich, n_clusters=n_clusters)
