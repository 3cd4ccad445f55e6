"""With no intercept, the features may still add up to a constant. R² is then about the mean."""

from gramfit._basis.terms import Basis, basis_for
from gramfit._devices import Backend, Namespace
from gramfit._passes.records import pick
from gramfit._solvers.driver import solve
from gramfit._solvers.solution import Solution
from gramfit._solvers.task import Task
from gramfit._solvers.tolerances import COEFFICIENTS
from gramfit._sums.columns import column_spread
from gramfit._sums.factor import Factor, restrict
from gramfit._sums.scaling import Scaling
from gramfit._types import Array

_MOST_FEATURES = 2048


def is_exact(ones: Solution, rounding: Array, xp: Namespace) -> Array:
    """Tell where a y of 1 was fitted to within the features' rounding."""
    if ones.collinear.dropped is not None:
        # A column that is 0 apart from its rounding has no relative precision, and plays no part.
        rounding = xp.where(ones.collinear.dropped, 0.0, rounding)
    return ~(ones.rss > (COEFFICIENTS + 4 * xp.max(rounding, axis=0)) ** 2 * ones.tss)


def _fits_ones(task: Task) -> Array:
    ones = solve(task._replace(basis=_features_of(task.basis), ridge=None, lasso=None))
    return is_exact(ones, task.rounding, task.bk.xp)


def _features_of(basis: Basis) -> Basis:
    return basis_for(basis.n_features, 1, (), False)


def centred_where(
    solution: Solution, spans: Array, squares: Array, scaling: Scaling, bk: Backend
) -> Solution:
    """Take `squares`, which are in the units of `scaling`, as the total where `spans` holds."""
    ours, theirs = solution.scaling.units(bk), scaling.units(bk)
    tss = squares * (theirs.y / ours.y * theirs.w / ours.w) ** 2
    return solution._replace(tss=bk.xp.where(spans, tss, solution.tss), centred=spans)


def spans_constant(task: Task) -> Array:
    """Tell which problems' features add up to a constant on their rows."""
    bk, rows, n_features = task.bk, task.rows, task.basis.n_features
    if n_features > _MOST_FEATURES:
        return bk.full((1,), False, bk.xp.bool)
    # What holds on all rows holds on a sample, which spares most fits a pass.
    ones = rows._replace(fits_ones=True)
    sample = ones.sample(n_features + 8) if rows.subsets is None else ones
    spans = _fits_ones(task._replace(given_rows=sample))
    if bk.any_true(spans) and sample.n_rows < rows.n_rows:
        spans = _fits_ones(task._replace(given_rows=ones))
    return spans


def centred_by_rows(solution: Solution, task: Task, *, known: bool) -> Solution:
    """Measure y about its mean wherever the features span a constant, as may be `known`."""
    if task.basis.intercept:
        return solution
    bk = task.bk
    spans = bk.full((1,), True, bk.xp.bool) if known else spans_constant(task)
    if not bk.any_true(spans):
        return solution
    spread = column_spread(task.rows)
    return centred_where(solution, spans, spread.squares, spread.scaling, bk)


def _factor_spans_constant(task: Task, whole: Factor) -> Array:
    bk, xp, one = task.bk, task.bk.xp, task.bk.full((1,), 1.0)
    if whole.upper.shape[-1] == 1:
        # Targets on one design have one answer.
        task, whole = task.select(range(1)), pick(whole, range(1), bk)
    ones = whole._replace(
        scaling=whole.scaling._replace(
            y_center=one, y_scale=None if whole.scaling.y_scale is None else one
        ),
        qty=xp.zeros_like(whole.qty),
        rss=xp.zeros_like(whole.rss),
    )
    return _fits_ones(task.on_factor(restrict(ones, _features_of(task.basis), bk)))


def centred_by_factor(solution: Solution, task: Task, whole: Factor, *, known: bool) -> Solution:
    """Do what `centred_by_rows` does, from a factor that has a constant."""
    bk, xp, basis = task.bk, task.bk.xp, task.basis
    if basis.intercept:
        return solution
    spans = bk.full((1,), True, xp.bool) if known else _factor_spans_constant(task, whole)
    return centred_where(solution, spans, whole.total(basis.with_constant, xp), whole.scaling, bk)
