"""The textbook iteration, beta -= alpha / m * X'(X beta - y), on the design as it is given."""

import math
from typing import NamedTuple

import numpy as np

from gramfit._backends import Backend, kernel
from gramfit._descent.steps import largest_eigenvalue, mini_batches
from gramfit._engine.ladder import summarize
from gramfit._engine.records import pick
from gramfit._engine.residuals import sum_residuals
from gramfit._engine.rows import Rows
from gramfit._engine.scaling import no_scaling
from gramfit._engine.slabs import map_slabs
from gramfit._engine.summary import Summary
from gramfit._engine.tiling import count_present
from gramfit._engine.validity import check_if_spoilt
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import apply, batch_first, batch_last, nonzero
from gramfit._types import Array

# A pass over the rows costs about as much as this many columns of a Gram product.
_COLUMNS_PER_PASS = 40
_POWER_STEPS = 60
# Mini-batch costs wander, so only this much growth counts as divergence.
_GROWTH = 4.0


class History(NamedTuple):
    """The outcome of descent on B problems."""

    beta: Array
    """(p, B)"""
    costs: Array
    """(iterations, B)"""
    diverged: Array
    stable_rate: Array
    """The rate past which full-batch descent diverges. Known at least if some problem did."""


@kernel
def _in_closed_form(
    summary: Summary, beta: Array, alpha: Array, *, n_steps: int, bk: Backend
) -> History:
    """Along each singular vector the residual shrinks by one factor a step, so take its powers."""
    xp = bk.xp
    scaling = summary.scaling.with_scales(bk)
    factor = summary.factor * (scaling.scale * scaling.w_scale)
    y_unit = scaling.y_scale * scaling.w_scale
    m = bk.floats(summary.n_obs)
    u, s, vt = bk.svd(batch_first(factor, bk))
    s = s.T
    residual = bk.combine(summary.projected * y_unit - apply(factor, beta, bk), batch_last(u, bk))

    rate = alpha * s**2 / m
    log_factor = xp.where(rate < 1, xp.log1p(-rate), xp.log(rate - 1))
    log_factor = xp.maximum(log_factor, bk.constant(-1e3))
    overshot = 1 - (-1.0) ** n_steps * xp.exp(n_steps * log_factor)
    covered = xp.where(rate < 1, -xp.expm1(n_steps * log_factor), overshot)
    beta = beta + bk.combine(covered / nonzero(s, bk) * residual, batch_last(vt, bk))

    def decay(steps: Array) -> Array:
        exponent = 2 * log_factor.T[..., None] * bk.constant(steps)
        # Subnormal numbers would slow the product below, and add nothing to it.
        return xp.where(exponent < 0.45 * math.log(bk.limits.tiny), 0.0, xp.exp(exponent))

    # The powers for all steps are products of a coarse and a fine table.
    stride = math.isqrt(n_steps) + 1
    coarse = decay(np.arange(0, n_steps + 1, stride)) * (residual**2 / (2 * m)).T[..., None]
    table = xp.reshape(coarse.mT @ decay(np.arange(1, stride + 1)), (coarse.shape[0], -1))
    costs = table[:, :n_steps].T + summary.rss * y_unit**2 / (2 * m)
    stable_rate = 2 * m / s[0, :] ** 2
    return History(beta, costs, alpha > stable_rate * (1 + 8 * bk.eps), stable_rate)


def _epoch(
    rows: Rows, basis: Basis, beta: Array, rate: Array, batch_size: int, rng: np.random.Generator
) -> Array:
    bk = rows.bk
    full_rate = rate / batch_size
    for terms, y in mini_batches(rows, no_scaling(basis, bk), basis, batch_size, rng):
        descent = bk.project(terms, y - bk.evaluate(beta, terms))
        beta = beta + (full_rate if y.shape[-1] == batch_size else rate / y.shape[-1]) * descent
    return beta


def _on_the_rows(
    rows: Rows,
    basis: Basis,
    start: Array,
    alpha: Array,
    n_steps: int,
    batch_size: int | None,
    seed: int | None,
) -> History:
    bk, xp = rows.bk, rows.bk.xp
    scaling, m = no_scaling(basis, bk), bk.floats(count_present(rows))
    beta = start + bk.full((1, rows.n_problems), 0.0)
    rng = np.random.default_rng(seed)
    descent, initial = sum_residuals(rows, scaling, beta, basis)
    check_if_spoilt(rows, initial)
    history = [initial]
    for _ in range(n_steps):
        if batch_size is None:
            beta = beta + alpha / m * descent
        else:
            beta = _epoch(rows, basis, beta, alpha * rows.n_rows / m, batch_size, rng)
        descent, rss = sum_residuals(rows, scaling, beta, basis)
        history.append(rss)

    final, stable_rate = history[-1], bk.full((1,), float("nan"))
    ceiling = history[max(n_steps - 1, 0)] if batch_size is None else _GROWTH * initial
    diverged = ~(final <= ceiling * (1 + 1e3 * bk.eps)) | xp.isinf(final)
    if bk.to_numpy(diverged).any():
        # Near an exact fit the cost is rounding, or the noise of the batches, and may well rise.
        _, at_zero = sum_residuals(rows, scaling, xp.zeros_like(beta), basis)
        diverged = diverged & ~(final <= at_zero * (bk.eps if batch_size is None else _GROWTH))
        steepest = largest_eigenvalue(
            lambda v: sum_residuals(rows, scaling, v, basis, with_y=False)[0],
            basis.size,
            _POWER_STEPS,
            bk,
        )
        stable_rate = 2 * m / steepest
    return History(beta, xp.stack(history)[1:, :] / (2 * m), diverged, stable_rate)


def descend(
    rows: Rows,
    rounding: Array,
    basis: Basis,
    beta: Array,
    alpha: Array,
    n_steps: int,
    batch_size: int | None,
    seed: int | None,
) -> History:
    """Take `n_steps` steps, or epochs of mini-batches, from `beta` (p, B) at rates `alpha` (B,)."""
    bk, size = rows.bk, basis.size
    if batch_size is not None and batch_size >= rows.n_rows:
        batch_size = None
    summary_cost = size * (1 + 20 * size / rows.n_rows)
    if batch_size is not None or size > rows.n_rows or summary_cost > _COLUMNS_PER_PASS * n_steps:
        return _on_the_rows(rows, basis, beta, alpha, n_steps, batch_size, seed)
    everything = (summarize(rows, rounding, basis), beta, alpha)
    return map_slabs(
        lambda ids: _in_closed_form(*pick(everything, ids, bk), n_steps=n_steps, bk=bk),
        [range(rows.n_problems)],
        size * (size + math.isqrt(n_steps)) + n_steps,
        bk,
    )
