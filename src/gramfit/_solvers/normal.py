"""The normal equations: a Cholesky solve of the moments, and the tests that it must pass."""

from typing import NamedTuple

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, compiled
from gramfit._fusing.launch import fusable
from gramfit._passes.hosted import hosted
from gramfit._solvers.estimates import (
    feature_noise,
    gains_by_refining,
    inflation,
    may_be_dependent,
    ridge_coefficients_cancel,
)
from gramfit._solvers.solution import Solution, Stage, all_ok, code, recode, with_dropped
from gramfit._solvers.tolerances import IN_RANGE, OFF_CENTRE, Goal
from gramfit._status import Method
from gramfit._sums.centering import Preconditioner
from gramfit._sums.factor import Factor
from gramfit._sums.moments import Moments
from gramfit._sums.rounding import SummationError
from gramfit._sums.scaling import Scaling, across_levels, weighted_terms
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    batch_first,
    batch_last,
    diagonal,
    dot_over_terms,
    finite_or_zero,
    product,
    sum_squares,
    transposed,
)
from gramfit.kernels.normal_equations import solve_moments


class _Estimate(NamedTuple):
    """What the tests below share. Rounding in the sums acts as noise on the right-hand side."""

    entry: Array
    """The error of a moment, relative to the norms of its two columns."""
    inverse: Array
    """The error of the inverse Gram matrix: `entry` times its trace, for unit columns."""
    size: Array
    """|y|^2 + sum(|column|^2 coef^2). The noise is `entry` times its root."""
    yardstick: Array
    """`size` without the constant, which only makes up for the centre of y."""


def _coefficients_are_accurate(error: _Estimate, goal: Goal) -> Array:
    """inverse * sqrt(size) <= tolerance * sqrt(yardstick)."""  # noqa: D403
    return error.inverse**2 * error.size <= goal.coef**2 * error.yardstick


def _rss_is_accurate(error: _Estimate, rss: Array, tolerance: float) -> Array:
    """entry * size <= tolerance * rss, which a negative sum never meets."""  # noqa: D403
    return error.entry * error.size <= tolerance * rss


def y_is_centred(yy: Array, tss: Array) -> Array:
    """|y|^2 <= 1000 |y - mean|^2."""
    return yy <= OFF_CENTRE * tss


def _columns_are_centred(totals: Array, squares: Array, xp: Namespace) -> Array:
    """Apply the same test to each column. A ridge hides a constant one from the trace."""
    along_ones = totals[1:, :] ** 2 / totals[0, :]
    return xp.all(along_ones <= (1 - 1 / OFF_CENTRE) * squares[1:, :], axis=0)


def sums_are_in_range(yy: Array, squares: Array, scaling: Scaling, bk: Backend) -> Array:
    """Tell where unscaled sums kept clear of overflow and underflow."""
    large = float(bk.limits.max) ** IN_RANGE
    terms_fit = bk.xp.all((squares < large) & (squares > 1 / large), axis=0)
    # A y that equals its centre is truly constant, unless it is so small that squares vanish.
    y_size = yy + scaling.y_center**2 * squares[0, :]
    return terms_fit & (yy < large) & (y_size > 1 / large)


def _penalty(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    # Problems that share a scaling share the matrix for a ridge of 1.
    xp, root = bk.xp, weighted_terms(scaling, bk.full((1,), 1.0), basis, bk)
    if not basis.crossed or (scaling.shape.is_plain and not basis.intercept):
        # The triangle is a diagonal here.
        return diagonal(root, xp)[:, None, :] * across_levels(root, basis, bk, 1) * ridge
    root = across_levels(root, basis, bk)
    return batch_last(
        batch_first(product(transposed(root, xp), root, xp), xp) * ridge[:, None, None], xp
    )


class SolvedSystem(NamedTuple):
    """What the tests need of a solved system. Each is (p, B), and the sums of squares (B,)."""

    coef: Array
    inflated: Array
    own: Array
    """The columns' squared norms."""
    squares: Array
    """Those with the ridge."""
    first_row: Array
    """That of the Gram matrix."""
    yy: Array
    tss: Array
    rss: Array


@fusable
@hosted
def next_stage(
    solved: SolvedSystem,
    choice: Preconditioner,
    ridge: Array | None,
    rounding: Array,
    summation: SummationError,
    *,
    guessed: bool,
    basis: Basis,
    goal: Goal,
    bk: Backend,
) -> Array:
    """Test the accuracy of each problem, and return the stage (B,) that it needs next."""
    xp, (scaling, dropped), entry_error = bk.xp, choice, summation.bound
    coef, inflated, own, squares, first_row, yy, tss, rss = solved
    sizes = squares * coef * coef
    trace, size = xp.sum(inflated, axis=0), yy + xp.sum(sizes, axis=0)
    yardstick = size - (yy - tss + sizes[0, :]) if basis.intercept else size
    error = _Estimate(entry_error * bk.eps, entry_error * bk.eps * trace, size, yardstick)

    noise = feature_noise(scaling, own, rounding, basis, bk)
    if dropped is not None:
        first = int(basis.intercept)
        noise = xp.where(dropped[first : first + basis.n_features, :], 0.0, noise)
    doubtful = may_be_dependent(trace, noise, basis, xp)
    if ridge is not None:
        cancels = ridge_coefficients_cancel(coef, scaling, basis, bk)
        doubtful = xp.where(ridge == 0, doubtful, cancels)
    # A Newton basis costs little more than a refinement, and mends the inverse too.
    has_better_basis = guessed and len(basis.crossed) == 1 and scaling.shape.is_plain
    sound = error.inverse <= (goal.coef if has_better_basis else goal.inverse)
    sound = sound & ~doubtful & y_is_centred(yy, tss)
    if guessed:
        sound = sound & sums_are_in_range(yy, squares, scaling, bk)
    if guessed and ridge is not None and basis.intercept:
        sound = sound & _columns_are_centred(first_row, own, xp)

    accurate = _coefficients_are_accurate(error, goal)
    if goal.rss is not None:
        accurate = accurate & _rss_is_accurate(error, rss, goal.rss)
    if goal.rss is not None and not goal.for_factor and scaling.shape.mixing is None:
        accurate = accurate & ~gains_by_refining(coef, inflated, summation, scaling, basis, bk)

    pending = recode(code(Stage.DONE, bk), ~accurate, Stage.REFINE, bk)
    pending = recode(pending, ~sound, Stage.MEASURED if guessed else Stage.QR, bk)
    if guessed:
        pending = recode(pending, ~xp.isfinite(yy + xp.sum(own, axis=0)), Stage.CHECK, bk)
    return pending


@fusable
@hosted
@compiled
def solve_normal(
    moments: Moments,
    choice: Preconditioner,
    ridge: Array | None,
    rounding: Array,
    summation: SummationError,
    *,
    guessed: bool,
    basis: Basis,
    goal: Goal,
    bk: Backend,
) -> Solution:
    """Solve the normal equations, and say in `pending` what each problem still needs."""
    xp, scaling, dropped = bk.xp, choice.scaling, choice.dependent
    gram, xty, yy = moments.gram, moments.xty, moments.yy
    system = gram if ridge is None else gram + _penalty(scaling, ridge, basis, bk)
    if dropped is not None:
        dropped = dropped if ridge is None else dropped & (ridge == 0)
        system = xp.where(dropped[:, None, :] | dropped, bk.eye(basis.size)[..., None], system)
        xty = xp.where(dropped, 0.0, xty)
    coef, explained, inv_cholesky = solve_moments(batch_first(system, xp), xty.T, xp)
    coef, inv_cholesky = coef.T, batch_last(inv_cholesky, xp)
    if dropped is not None:
        inv_cholesky = xp.where(dropped, 0.0, inv_cholesky)
    if ridge is not None:
        explained = dot_over_terms(coef, 2 * xty - apply(gram, coef, xp), xp)
    rss, tss = yy - explained, yy - xty[0, :] ** 2 / gram[0, 0, :] if basis.intercept else yy

    own = diagonal(gram, xp)
    squares = own if system is gram else diagonal(system, xp)
    inflated = inflation(inv_cholesky, squares, xp)
    solved = SolvedSystem(coef, inflated, own, squares, gram[0, ...], yy, tss, rss)
    given = solved, Preconditioner(scaling, dropped), ridge, rounding, summation
    pending = next_stage(*given, guessed=guessed, basis=basis, goal=goal, bk=bk)
    rank, method = bk.full((1,), basis.size, bk.int_dtype), code(Method.NORMAL, bk)
    solution = Solution(
        scaling, coef, inv_cholesky, rss, tss, moments.n_obs, rank, all_ok(bk), method, pending
    )
    if dropped is not None:
        solution = with_dropped(solution, dropped, own, lambda v: apply(gram, v, xp), bk)
    if goal.for_factor:
        upper = finite_or_zero(xp.triu(batch_first(product(inv_cholesky, gram, xp), xp)), xp)
        # How a dropped column depends on the others is known only as well as the inverse is.
        sizes = None
        if dropped is not None:
            sizes = xp.sqrt(own) * summation.bound * xp.sum(inflated, axis=0)
            sizes = xp.where(dropped & (own > 0), sizes, 0.0)
        factor = Factor(scaling, batch_last(upper, xp), coef, rss, moments.n_obs, sizes)
        solution = solution._replace(factor=factor)
    return solution


def least_rss_share(trace: Array, entry_error: float, goal: Goal, bk: Backend) -> Array:
    """Return how much of |y|^2 a fit must leave, to be sure of passing the tests above: (B,).

    `size` is at most (1 + trace) |y|^2, and `yardstick` at least the residual sum of squares.
    """
    entry = entry_error * bk.eps
    return (1 + trace) * bk.xp.maximum(
        (entry * trace / goal.coef) ** 2, bk.constant(entry / (goal.rss or 1))
    )


def solve_more_targets(
    inv_cholesky: Array,
    least_share: Array,
    whitened: Array,
    yy: Array,
    *,
    basis: Basis,
    bk: Backend,
) -> tuple[Array, Array, Array, Array]:
    """Solve for T targets on each of B designs. Returns coef, rss, tss, and which to trust.

    inv_cholesky (p, p, B), least_share (B,), whitened W A'y (p, T, B), yy (T, B)
    """
    xp, large = bk.xp, float(bk.limits.max) ** IN_RANGE
    coef = dot_over_terms(inv_cholesky[:, :, None, :], whitened[:, None, ...], xp)
    rss, tss = yy - sum_squares(whitened, xp), yy - whitened[0, ...] ** 2 if basis.intercept else yy
    trusted = (rss >= least_share * yy) & y_is_centred(yy, tss) & (yy < large) & (yy > 1 / large)
    return coef, rss, tss, trusted
