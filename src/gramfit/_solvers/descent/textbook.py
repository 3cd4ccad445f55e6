"""The textbook iteration, beta -= alpha / m * X'(X beta - y), on the design as it is given."""

import itertools
import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit._devices import Backend, Namespace, compiled, stop_if_abandoned
from gramfit._fusing.launch import fused_steps
from gramfit._passes.records import copied, pick
from gramfit._passes.slabs import map_slabs
from gramfit._passes.tiling import count_present
from gramfit._solvers.descent.steps import Epoch, largest_eigenvalue
from gramfit._solvers.driver import bare_factor
from gramfit._solvers.task import Task
from gramfit._sums.factor import Factor
from gramfit._sums.finite import check_if_spoilt
from gramfit._sums.residuals import residual_squares, sum_residuals
from gramfit._sums.scaling import no_scaling
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_first,
    dot_over_terms,
    product,
    sum_squares,
    transposed,
)
from gramfit.kernels.gradient_descent import gram_gradient, iterate

# A pass over the rows costs about as much as this many columns of a Gram product.
_COLUMNS_PER_PASS = 40
_POWER_STEPS = 60
# Mini-batch costs wander, so only this much growth counts as divergence.
_GROWTH = 4.0
# The costs of this many steps are found by one product.
_STEPS_AT_ONCE = 100


class History(NamedTuple):
    """The outcome of descent on B problems."""

    beta: Array
    """(p, B)"""
    costs: Array
    """(iterations, B)"""
    diverged: Array
    stable_rate: Array
    """The rate past which full-batch descent diverges. Known only if some problem did."""


class _Path(NamedTuple):
    beta: Array
    rss: Array
    """(1 + iterations, B): at the start, and after each step."""


@compiled
def _some_steps(
    gram: Array, xty: Array, rate: Array, beta: Array, *, n_steps: int, bk: Backend
) -> Array:
    """Return the iterates (p, steps, B). The arguments have their batch in front."""
    xp, (count, size) = bk.xp, beta.shape
    if count == 1:
        # Each operation on a plain vector takes half the time.
        gram, xty, rate, beta = gram[0, ...], xty[0, :], rate[0, 0], beta[0, :]
    path = iterate(gram_gradient(gram, xty, xp), partial(operator.mul, rate), beta)
    betas = [beta if count == 1 else beta.T for beta, _ in itertools.islice(path, n_steps)]
    return transposed(xp.reshape(xp.concat(betas), (n_steps, size, count)), xp)


class _Costs(NamedTuple):
    """A factor in the user's units. From the Gram matrix, costs would cancel near an exact fit."""

    upper: Array
    qty: Array
    outside: Array

    @classmethod
    def of(cls, factor: Factor, bk: Backend) -> _Costs:
        units = factor.scaling.units(bk)
        y_unit = units.y * units.w
        return cls(
            factor.upper * (units.x * units.w),
            factor.qty * y_unit,
            factor.rss * y_unit * y_unit,
        )


def _one_step(costs: _Costs, rate: Array, beta: Array, *, bk: Backend) -> tuple[Array, Array]:
    """Return the next beta, and the residual sum of squares before the step.

    A kernel takes the gradient from the triangle, which is half as much to keep on the chip.
    """
    xp, upper, terms = bk.xp, costs.upper, range(beta.shape[0])
    fitted = xp.stack([dot_over_terms(upper[k, k:, :], beta[k:, :], xp) for k in terms])
    excess = fitted - costs.qty
    gradient = xp.stack(
        [dot_over_terms(upper[: k + 1, k, :], excess[: k + 1, :], xp) for k in terms]
    )
    return _plain_step(beta, gradient, 1.0, (rate,), xp), sum_squares(excess, xp) + costs.outside


def _on_the_gram_matrix(
    factor: Factor, beta: Array, rate: Array, n_steps: int, bk: Backend
) -> _Path:
    xp, costs = bk.xp, _Costs.of(factor, bk)
    upper, qty, outside = costs
    if taken := fused_steps(_one_step, costs, rate, beta, n_steps=n_steps, bk=bk):
        beta, earlier = taken
        last = sum_squares(apply(upper, beta, xp) - qty, xp) + outside
        return _Path(beta, xp.concat([earlier, last[None, :]]))
    gram = batch_first(copied(product(transposed(upper, xp), upper, xp), bk), xp)
    start = xp.zeros_like(beta.T)
    residual = qty - apply(upper, beta, xp)
    rss = [(sum_squares(residual, xp) + outside)[None, :]]
    for done in range(0, n_steps, _STEPS_AT_ONCE):
        # Descent runs on the move from here, whose rounding shrinks as the steps do.
        xty, count = apply_transposed(upper, residual, xp).T, min(_STEPS_AT_ONCE, n_steps - done)
        moves = _some_steps(gram, xty, rate[:, None], start, n_steps=count, bk=bk)
        rss.append(sum_squares(product(upper, moves, xp) - residual[:, None, :], xp) + outside)
        beta = beta + moves[:, -1, :]
        residual = qty - apply(upper, beta, xp)
    return _Path(beta, xp.concat(rss))


def _plain_step(beta: Array, gradient: Array, n_rows: Array, given: Any, _: Namespace) -> Array:
    (alpha,) = given
    return beta - alpha / n_rows * gradient


def _on_the_rows(
    task: Task, beta: Array, rate: Array, n_steps: int, batch_size: int | None, seed: int | None
) -> _Path:
    bk, xp, rows, basis = task.bk, task.bk.xp, task.rows, task.basis
    scaling, rng = no_scaling(basis, bk), np.random.default_rng(seed)
    rss: list[Array] = []

    def gradient_at(beta: Array) -> tuple[Array, Array]:
        if batch_size is None:
            sums = sum_residuals(rows, scaling, beta, basis)
            rss.append(sums.rss)
            return beta, -sums.xtr
        # With mini-batches, the cost at the start is only a bound. Part of it usually serves.
        part = rows if rss else rows.sample(max(batch_size, rows.n_rows // 64))
        rss.append(residual_squares(part, scaling, beta, basis))
        return beta, None

    def step_for(here: tuple[Array, Array]) -> Array:
        start, gradient = here
        if batch_size is None:
            return rate * gradient
        epoch = Epoch(rows, None, basis, batch_size, rng)
        return start - epoch.run(_plain_step, (rate * rows.n_rows,), start, with_y=True)

    if not n_steps:
        rss.append(residual_squares(rows, scaling, beta, basis))
    for beta, _ in itertools.islice(iterate(gradient_at, step_for, beta), n_steps):  # noqa: B007, B020
        pass
    check_if_spoilt(rows, rss[-1])
    return _Path(beta, xp.stack(rss))


def _beside_the_factor(
    task: Task, beta: Array, rate: Array, n_steps: int, batch_size: int, seed: int | None
) -> _Path:
    """Take mini-batches in one thread, while another makes the factor that gives their costs."""
    bk, xp, rows = task.bk, task.bk.xp, task.rows
    epoch = Epoch(rows, None, task.basis, batch_size, np.random.default_rng(seed))

    def epochs() -> Array:
        betas = [beta]
        for _ in range(n_steps):
            stop_if_abandoned()
            betas.append(epoch.run(_plain_step, (rate * rows.n_rows,), betas[-1], with_y=True))
        return xp.stack(betas, axis=1)

    jobs: list[Any] = [epochs, partial(bare_factor, task, for_merging=True)]
    path, factor = bk.map(lambda job: job(), jobs)
    upper, qty, outside = _Costs.of(factor, bk)
    missed = product(upper, path, xp) - qty[:, None, :]
    return _Path(path[:, -1, :], sum_squares(missed, xp) + outside)


def _judged(task: Task, path: _Path, start: Array, m: Array, *, mini: bool) -> History:
    """Tell where the cost is rising, and find the rate at which it would not."""
    bk, xp, rows, basis = task.bk, task.bk.xp, task.rows, task.basis
    final, stable_rate = path.rss[-1, :], bk.full((1,), float("nan"))
    ceiling = _GROWTH * path.rss[0, :] if mini else path.rss[max(path.rss.shape[0] - 2, 0), :]
    diverged = (~(final <= ceiling * (1 + 1e3 * bk.eps)) | xp.isinf(final)) & (m > 0)
    if bk.any_true(diverged):
        scaling = no_scaling(basis, bk)
        # Near an exact fit the cost is rounding, or the noise of the batches, and may well rise.
        at_zero = residual_squares(rows, scaling, xp.zeros_like(path.beta), basis)
        floor = bk.eps * at_zero + ceiling * (1 + bk.eps**0.5)
        if mini:
            floor = _GROWTH * xp.maximum(at_zero, residual_squares(rows, scaling, start, basis))
        diverged = diverged & ~((final <= floor) & xp.isfinite(final))
    if bk.any_true(diverged):
        steepest = largest_eigenvalue(
            lambda v: sum_residuals(rows, scaling, v, basis, with_y=False).xtr,
            basis.size,
            _POWER_STEPS,
            bk,
        )
        stable_rate = 2 * m / steepest
    return History(path.beta, path.rss[1:, :] / (2 * m), diverged, stable_rate)


def run_textbook(
    task: Task, beta: Array, alpha: Array, n_steps: int, batch_size: int | None, seed: int | None
) -> History:
    """Take `n_steps` steps, or epochs of mini-batches, from `beta` (p, B) at rates `alpha` (B,)."""
    bk, rows, size = task.bk, task.rows, task.basis.size
    if batch_size is not None and batch_size >= rows.n_rows:
        batch_size = None
    m = bk.floats(count_present(rows))
    beta, rate = beta + bk.full((1, task.n_problems), 0.0), alpha / m
    gram_cost = size * (1 + 3 * size / rows.n_rows)
    n_held = size * (1 if batch_size is None else n_steps)
    if n_held > rows.n_rows or gram_cost > _COLUMNS_PER_PASS * n_steps:
        path = _on_the_rows(task, beta, rate, n_steps, batch_size, seed)
    elif batch_size is not None:
        path = _beside_the_factor(task, beta, rate, n_steps, batch_size, seed)
    else:
        everything = (bare_factor(task, for_merging=True), beta, rate)
        path = map_slabs(
            lambda ids: _on_the_gram_matrix(*pick(everything, ids, bk), n_steps, bk),
            [range(task.n_problems)],
            size * (size + _STEPS_AT_ONCE // 16),
            bk,
        )
    return _judged(task, path, beta, m, mini=batch_size is not None)
