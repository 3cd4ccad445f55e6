"""Descent that needs no tuning: conjugate gradients, and variance-reduced mini-batches."""

import itertools
import numbers
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gramfit._passes.records import as_index, join_classes
from gramfit._passes.tiling import count_present
from gramfit._solvers.descent.directions import Epochs, Steps
from gramfit._solvers.descent.objectives import FactorObjective, Objective, RowsObjective, Slope
from gramfit._solvers.descent.steps import STEPS_PER_CHECK
from gramfit._solvers.solution import (
    Solution,
    code,
    mark_empty,
    mark_unrepresentable,
    recode,
    solve_with,
)
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import COEFFICIENTS, FEWEST_WIDE_TERMS, Goal
from gramfit._status import Method, Status
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import finite_or_zero, sum_squares
from gramfit.kernels.gradient_descent import iterate

LARGEST_FACTOR = 2048
"""With more coefficients than this, descent works on the rows alone."""

_EPOCHS_PER_CHECK = 4
_PROBE_SHRINKS_TO = 1e-6
# The flattest direction seen so far is steeper than the flattest there is.
_UNSEEN_FLATNESS = 100.0


@dataclass(frozen=True)
class GradientDescent:
    """Settings for `fit(..., solver=GradientDescent())`.

    Parameters
    ----------
    learning_rate : float, optional
        A fixed rate on standardized terms, as in the textbook. By default each step is
        conjugate to the earlier ones, and its length is chosen exactly.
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

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.fit([0, 100, 500], [1, 201, 1001], solver=gf.GradientDescent()).coef.round(9)
    array([2.])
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


def _has_converged(
    objective: Objective, coef: Array, gradient: Array, flattest: Array, tol: float | None
) -> Array:
    """Estimate the error of the coefficients: exactly by a factor, or by the curvature met."""
    bk, xp = objective.bk, objective.bk.xp
    if objective.inv_cholesky is None:
        error = objective.standardized(gradient) * (_UNSEEN_FLATNESS / flattest)
    else:
        error, _ = solve_with(objective.inv_cholesky, gradient, xp)
    bound = tol or Goal.usual(bk).coef + objective.attainable
    size = sum_squares(coef * objective.norms, xp)
    # Coefficients of zero have no relative error, so the rounding of y is allowed too.
    allowed = bound**2 * size + (32 * bk.eps) ** 2 * objective.tss
    return (sum_squares(error * objective.norms, xp) <= allowed) & xp.isfinite(size)


def _has_flat_direction(objective: Objective, n_steps: int) -> Array:
    """Tell where descent on a target of zero cannot bring a random polynomial back to zero.

    Descent on the data never enters a direction that is flat, or nearly so, and so cannot know
    of it. A random start has a part along every direction.
    """
    bk, xp = objective.bk, objective.bk.xp
    random = np.random.default_rng(0).normal(size=(objective.basis.size, 1))
    start = finite_or_zero(bk.constant(random) / objective.norms, xp)
    start = start + bk.full((1, objective.rows.n_problems), 0.0)
    small = _PROBE_SHRINKS_TO**2 * sum_squares(start * objective.norms, xp)
    steps, flat = Steps(objective, objective.standardized, conjugate=True), small >= 0
    path = iterate(lambda probe: Slope(objective.curvature(probe), None), steps, start)
    for count, (probe, _) in zip(range(1, n_steps + 1), path, strict=False):
        flat = flat & (sum_squares(probe * objective.norms, xp) > small)
        if count % STEPS_PER_CHECK == 0 and not bk.any_true(flat):
            break
    return flat


def _probed(objective: Objective, solution: Solution, converged: Array, n_steps: int) -> Solution:
    """Look for dependent terms where no factor has ruled on the rank."""
    bk, size = objective.bk, objective.basis.size
    flat = (solution.rank == size) & converged
    if objective.inv_cholesky is not None or not bk.any_true(flat):
        return solution
    flat = flat & _has_flat_direction(objective, 100 + 4 * n_steps)
    unpenalized = flat if objective.ridge is None else flat & (objective.ridge == 0)
    status = recode(solution.status, flat, Status.NOT_CONVERGED, bk)
    return solution._replace(
        rank=recode(solution.rank, unpenalized, size - 1, bk),
        status=recode(status, unpenalized, Status.RANK_DEFICIENT, bk),
    )


def _minimize(objective: Objective, settings: GradientDescent) -> tuple[Solution, list[Array]]:
    bk, xp, rate = objective.bk, objective.bk.xp, settings.learning_rate
    direction_for: Callable[[Array], Array]
    if settings.batch_size is not None and settings.batch_size < objective.rows.n_rows:
        direction_for = Epochs(objective, int(settings.batch_size), rate, settings.seed)
        period = _EPOCHS_PER_CHECK
    else:
        direction_for, period = lambda g: (rate or 1.0) * objective.standardized(g), STEPS_PER_CHECK
    steps = Steps(objective, direction_for, conjugate=rate is None)

    coef = bk.full((objective.basis.size, objective.rows.n_problems), 0.0)
    done, costs = bk.full((1,), False, xp.bool), []
    path = iterate(objective.at, lambda here: xp.where(done, 0.0, steps(here)), coef)
    for coef, here in itertools.islice(path, settings.max_iter):
        costs.append(here.value)
        done = done | _has_converged(objective, coef, here.gradient, steps.flattest, settings.tol)
        if len(costs) % period == 0 and bk.to_numpy(done | ~xp.isfinite(here.value)).all():
            break

    n_steps = len(costs) * STEPS_PER_CHECK // period
    solution = _probed(
        objective, objective.solution(coef, settings.tol or COEFFICIENTS), done, n_steps
    )
    solution = mark_unrepresentable(solution, objective.basis, bk)
    status = recode(solution.status, ~done, Status.NOT_CONVERGED, bk)
    solution = mark_empty(solution._replace(status=status, method=code(Method.DESCENT, bk)), bk)
    units = solution.scaling.units(bk)
    unit = (units.y * units.w) ** 2 / (2 * bk.floats(solution.n_obs))
    return solution, [cost * unit for cost in costs]


def solve_by_descent(task: Task, settings: GradientDescent) -> tuple[Solution, Array]:
    """Fit every problem, and return the cost after each step or epoch too: (steps, B)."""
    bk, size, classes = task.bk, task.basis.size, task.rows.classes(roughly=False)
    # With more terms than rows, descent from zero finds the least norm with no factor's help.
    on_rows = np.full(task.n_problems, size > LARGEST_FACTOR)
    if FEWEST_WIDE_TERMS < size <= LARGEST_FACTOR:
        for ids in classes:
            on_rows[as_index(ids)] = bk.to_numpy(count_present(task.rows.select(ids))) < size
        on_rows &= True if task.ridge is None else bk.to_numpy(task.ridge) == 0
    if on_rows.any() != on_rows.all():
        parts = (
            np.asarray(ids)[on_rows[as_index(ids)] == kind]
            for ids in classes
            for kind in (False, True)
        )
        classes = [ids for ids in parts if len(ids)]

    def objective(ids: Selection) -> Objective:
        if on_rows[ids[0]]:
            return RowsObjective(task.select(ids), size if size <= LARGEST_FACTOR else 1)
        return FactorObjective(task.select(ids), monomials=settings.learning_rate is not None)

    results = [_minimize(objective(ids), settings) for ids in classes]
    n_steps = max(len(costs) for _, costs in results)
    whole = [(s, bk.xp.stack(costs + costs[-1:] * (n_steps - len(costs)))) for s, costs in results]
    return join_classes(whole, classes, bk)
