"""Covariances from the residuals, with the small-sample factors of statsmodels."""

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.solution import RobustErrors, Solution
from gramfit._sums.clusters import Cells, clustered_products
from gramfit._sums.scores import ScoredFit, ScoreSums, independent_products, nearby_products
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import apply_transposed, batch_first, batch_last, diagonal, product
from gramfit.kernels._cholesky import invert_cholesky

_LEVERAGE_POWERS = {"HC2": 1, "HC3": 2}


def score_products(
    rows: Rows, solution: Solution, basis: Basis, kind: str | int | Cells
) -> ScoreSums:
    """Read the rows again, for a kind such as "HC1", for some lags, or for clusters."""
    probe = np.random.default_rng(0).normal(size=(solution.inv_cholesky.shape[0], 1))
    bk, variance = rows.bk, solution.rss / rows.bk.floats(solution.n_obs)
    variance = bk.xp.where(solution.rss <= bk.eps**0.5 * solution.tss, 0.0, variance)
    fit = ScoredFit(
        solution.scaling, solution.coef, solution.inv_cholesky, variance, bk.constant(probe)
    )

    def slab(ids: Selection) -> ScoreSums:
        part, own = rows.select(ids), pick(fit, ids, bk)
        if isinstance(kind, str):
            return independent_products(part, own, power=_LEVERAGE_POWERS.get(kind, 0), basis=basis)
        if isinstance(kind, int):
            return nearby_products(part, own, lags=kind, basis=basis)
        return clustered_products(part, own, kind.select(ids), basis)

    return map_slabs(slab, rows.classes(roughly=False), basis.size**2, bk)


def _unestimable(solution: Solution, direction: Array, bk: Backend) -> Array | None:
    """Turn a whitened direction (r, B) into `Solution.unestimable`."""
    xp = bk.xp
    has_residuals = (solution.n_obs > solution.rank) & (solution.rss >= 0)
    is_live = xp.any(solution.inv_cholesky != 0, axis=1) & has_residuals
    # A contrast may lean this far towards the direction through rounding alone.
    direction = xp.where(is_live, direction, 0.0) / bk.eps ** (3 / 8)
    if not bk.any_true(xp.abs(direction) > 1):
        return None
    return apply_transposed(solution.inv_cholesky, direction, xp)


def with_sandwich(solution: Solution, sums: ScoreSums, errors: str, bk: Backend) -> Solution:
    """Give a solution the covariance W' middle W."""
    middle, n_clusters = sums.middle, sums.n_clusters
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
    sandwich = product(root, solution.inv_cholesky, xp) * xp.where(
        freedom > 0, xp.sqrt(factor), float("nan")
    )
    unestimable = _unestimable(solution, sums.unestimable, bk)
    return solution._replace(
        robust=RobustErrors(sandwich=sandwich, n_clusters=n_clusters, unestimable=unestimable)
    )
