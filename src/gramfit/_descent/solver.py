"""Descent that needs no tuning: conjugate gradients, and variance-reduced mini-batches."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gramfit._descent.objectives import Objective, RowsObjective, SummaryObjective
from gramfit._descent.steps import STEPS_PER_CHECK, largest_eigenvalue, mini_batches
from gramfit._engine.design import weighted_system
from gramfit._engine.records import join_classes, pick
from gramfit._engine.rows import Rows, Tile
from gramfit._engine.solution import Solution, recode, solve_with
from gramfit._engine.tiling import reduce_tiles, tile_grid
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import batch_first, finite_or_zero, nonzero, sum_squares, transposed
from gramfit._status import Status
from gramfit._types import Array

LARGEST_SUMMARY = 2048
"""With more coefficients than this, descent works on the rows alone."""

_DEFAULT_TOL = 1e-10
_EPOCHS_PER_CHECK = 4
_POWER_STEPS = 8
# The flattest direction seen so far is steeper than the flattest there is.
_UNSEEN_FLATNESS = 100.0
# An epoch whose rates add up to this leaves a whitened problem e ** -8 of its error.
_RATE_PER_EPOCH = 8.0


@dataclass(frozen=True)
class GradientDescent:
    """Settings for `fit(..., solver=GradientDescent())`.

    Parameters
    ----------
    learning_rate : float, optional
        A fixed rate on standardized terms, as in the textbook. By default each step's length
        and momentum are chosen exactly, and slow problems are preconditioned.
    max_iter : int, default 1000
        The most steps to take, or epochs if there are mini-batches.
    tol : float, optional
        The bound on the estimated relative error of the scaled coefficients. The default is
        1e-10, or what rounding allows on an ill-conditioned problem.
    batch_size : int, optional
        Rows per mini-batch. Each one is corrected by its epoch's full gradient, so descent
        converges on noisy data too.
    seed : int, optional
        Makes the shuffling of mini-batches repeatable, and the same on every backend.
    """

    learning_rate: float | None = None
    max_iter: int = 1000
    tol: float | None = None
    batch_size: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, kind, wanted in (
            ("learning_rate", numbers.Real, "a finite number above 0"),
            ("max_iter", numbers.Integral, "an integer of 1 or more"),
            ("tol", numbers.Real, "a finite number above 0"),
            ("batch_size", numbers.Integral, "an integer of 1 or more"),
        ):
            value = getattr(self, name)
            if value is None and name != "max_iter":
                continue
            if not isinstance(value, kind) or not 0 < float(value) < np.inf:
                raise ValueError(f"`{name}` must be {wanted}, but it is {value!r}.")


def _largest_row(objective: Objective, *, whitened: bool) -> Array:
    """Return the largest curvature (B,) that a single row adds, after preconditioning."""
    rows, basis, bk = objective.rows, objective.basis, objective.bk

    def largest(tile: Tile, ids: range) -> Array:
        scaling, whitener, norms = pick(
            (objective.scaling, objective.whitener, objective.norms), ids, bk
        )
        terms = weighted_system(tile, scaling, basis, bk)[0][int(not basis.intercept) :, ...]
        if whitened:
            terms = transposed(batch_first(whitener, bk) @ transposed(terms, bk), bk)
        else:
            terms = terms * finite_or_zero(1 / norms, bk)[..., None]
        return bk.reduce_rows("max", sum_squares(terms, bk))

    return reduce_tiles(rows, tile_grid(rows, 3 * basis.size), largest, bk.xp.maximum)


class _Directions:
    """Turns each gradient into a direction to move in."""

    def __init__(self, objective: Objective, settings: GradientDescent) -> None:
        self._objective, self._settings = objective, settings
        n_rows = objective.rows.n_rows
        self.batch_size = settings.batch_size if (settings.batch_size or n_rows) < n_rows else None
        self._may_whiten = settings.learning_rate is None and objective.whitener is not None
        self._whitened = self._may_whiten and self.batch_size is not None
        self._rng = np.random.default_rng(settings.seed)
        self._rate: Array = settings.learning_rate or (
            self._safe_rate() if self.batch_size else 1.0
        )

    def whiten(self) -> bool:
        """Precondition fully from now on, and tell whether that is a change."""
        change = self._may_whiten and not self._whitened
        self._whitened = self._may_whiten
        return change

    def _precondition(self, descent: Array) -> Array:
        if self._whitened:
            return solve_with(self._objective.whitener, descent, self._objective.bk)[0]
        return self._objective.standardized(descent)

    def _safe_rate(self) -> Array:
        objective, bk = self._objective, self._objective.bk
        assert self.batch_size is not None
        n_batches = objective.rows.n_rows / self.batch_size
        noise = n_batches * _largest_row(objective, whitened=self._whitened)
        if self._whitened:
            return bk.xp.minimum(1 / (1 + noise), bk.constant(_RATE_PER_EPOCH / n_batches))
        steepest = largest_eigenvalue(
            lambda v: self._precondition(objective.curvature(v)),
            objective.basis.size,
            _POWER_STEPS,
            bk,
        )
        return 1 / nonzero(steepest + noise, bk)

    def __call__(self, descent: Array) -> Array:
        if self.batch_size is None:
            return self._rate * self._precondition(descent)
        objective, bk = self._objective, self._objective.bk
        rows = objective.rows
        move = bk.xp.zeros_like(descent)
        for terms, _ in mini_batches(
            rows, objective.scaling, objective.basis, self.batch_size, self._rng
        ):
            # The batch estimates only how the gradient has changed, so its noise dies away.
            change = bk.project(terms, bk.evaluate(move, terms)) * (rows.n_rows / self.batch_size)
            share = terms.shape[-1] / self.batch_size
            if objective.ridge is not None:
                change = change + share * objective.penalty(move)[0]
            move = move + self._rate * self._precondition(share * descent - change)
        return move


def _convergence_test(
    objective: Objective, tol: float | None
) -> Callable[[Array, Array, Array], Array]:
    """Return a test of coefficients, their gradient, and the least curvature met so far."""
    bk, xp = objective.bk, objective.bk.xp
    bound: Array = tol or max(_DEFAULT_TOL, 64 * bk.eps)
    if tol is None and isinstance(objective, SummaryObjective):
        bound = xp.maximum(objective.attainable, bk.constant(bound))

    def converged(coef: Array, descent: Array, flattest: Array) -> Array:
        if objective.whitener is None:
            error = objective.standardized(descent) * (_UNSEEN_FLATNESS / flattest)
        else:
            error, _ = solve_with(objective.whitener, descent, bk)
        # Coefficients of zero have no relative error, so the rounding of y is allowed too.
        size = sum_squares(coef * objective.norms, bk)
        allowed = bound**2 * size + (32 * bk.eps) ** 2 * objective.tss
        return (sum_squares(error * objective.norms, bk) <= allowed) & xp.isfinite(size)

    return converged


def _minimize(objective: Objective, settings: GradientDescent) -> tuple[Solution, list[Array]]:
    bk, xp = objective.bk, objective.bk.xp
    directions = _Directions(objective, settings)
    converged = _convergence_test(objective, settings.tol)
    period = STEPS_PER_CHECK if directions.batch_size is None else _EPOCHS_PER_CHECK

    coef = bk.full((objective.basis.size, objective.rows.n_problems), 0.0)
    descent, _ = objective.descent(coef)
    flattest = bk.full((1,), 1.0)
    done = converged(coef, descent, flattest)
    last: tuple[Array, Array, Array] | None = None
    costs = []
    for step in range(1, settings.max_iter + 1):
        move = directions(descent)
        if settings.learning_rate is None and last is not None:
            previous, bent, steepness = last
            move = move - bk.sum_products(move, bent) / steepness * previous
        if settings.learning_rate is None or objective.whitener is None:
            bent = objective.curvature(move)
            steepness = nonzero(bk.sum_products(move, bent), bk)
            last = (move, bent, steepness)
            ratio = steepness / sum_squares(move * objective.norms, bk)
            flattest = xp.where(~done & (ratio < flattest), ratio, flattest)
            if settings.learning_rate is None:
                move = finite_or_zero(bk.sum_products(move, descent) / steepness * move, bk)
        coef = xp.where(done, coef, coef + move)
        descent, value = objective.descent(coef)
        costs.append(value)
        done = done | converged(coef, descent, flattest)
        if step % period == 0:
            if bk.to_numpy(done | ~xp.isfinite(value)).all():
                break
            if directions.whiten():
                last = None

    solution = objective.solution(coef, done, len(costs) * STEPS_PER_CHECK // period)
    status = recode(solution.status, ~done & (solution.n_obs > 0), Status.NOT_CONVERGED, bk)
    scaling = solution.scaling.with_scales(bk)
    unit = (scaling.y_scale * scaling.w_scale) ** 2 / (2 * bk.floats(solution.n_obs))
    return solution._replace(status=status), [cost * unit for cost in costs]


def solve_by_descent(
    rows: Rows, ridge: Array, rounding: Array, basis: Basis, settings: GradientDescent
) -> tuple[Solution, Array]:
    """Fit every problem, and return the cost after each step or epoch too: (steps, B)."""
    bk = rows.bk
    classes = rows.classes()
    results = []
    for ids in classes:
        part, strength = rows.select(ids), pick(ridge, ids, bk)
        if basis.size <= LARGEST_SUMMARY:
            objective: Objective = SummaryObjective(part, strength, rounding, basis)
        else:
            objective = RowsObjective(part, strength, basis)
        results.append(_minimize(objective, settings))

    n_steps = max(len(costs) for _, costs in results)
    padded = [(s, bk.xp.stack(costs + costs[-1:] * (n_steps - len(costs)))) for s, costs in results]
    return join_classes(padded, classes, bk)
