"""Solving a factor: as it is, or by elimination where terms may be dependent."""

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, compiled
from gramfit._passes.records import map_fields
from gramfit._solvers.elimination import Elimination, eliminate, folding
from gramfit._solvers.estimates import inflation, lacks_digits, ridge_coefficients_cancel
from gramfit._solvers.noise import TYPICAL, Noise, fitted_error, noise_of
from gramfit._solvers.ridge import solve_ridge
from gramfit._solvers.solution import (
    Solution,
    Stage,
    all_ok,
    code,
    mark_empty,
    recode,
    with_dropped,
)
from gramfit._solvers.tolerances import (
    DIGITS,
    HARMLESS_FOLD,
    INHERENT,
    WORTH_A_TRIAL,
    Goal,
    flagged_past,
)
from gramfit._status import Method, Status
from gramfit._sums.factor import Factor, with_columns
from gramfit._sums.qr import upper_factor
from gramfit._sums.scaling import penalty_root
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_last,
    product,
    safe_norm,
    stack_rows,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import whitener_of

_CORRECTIONS = 3


def with_penalty(factor: Factor, ridge: Array | None, basis: Basis, bk: Backend) -> Factor:
    """Stack the ridge as rows. They go first, as QR is more accurate with heavy rows on top."""
    if ridge is None:
        return factor
    return stacked_under(penalty_root(factor.scaling, ridge, basis, bk), factor, bk)


def stacked_under(root: Array, factor: Factor, bk: Backend) -> Factor:
    """Return the factor of a penalty's rows (k, p, B), whose target is 0, and these."""
    projected = stack_rows([bk.full((root.shape[0], 1), 0.0), factor.projected], bk.xp)
    return with_columns(
        factor._replace(projected=projected), stack_rows([root, factor.upper], bk.xp), bk
    )


def back_substituted(system: Factor, xp: Namespace) -> tuple[Array, Array]:
    """Return the coefficients and the whitener of a triangular system."""
    whitener = whitener_of(system.upper, xp)
    coef = apply_transposed(whitener, system.projected, xp)
    # One correction makes a product with the inverse as accurate as back substitution.
    rest = system.projected - apply(system.upper, coef, xp)
    return coef + apply_transposed(whitener, rest, xp), whitener


def _shift(
    coef: Array, whitener: Array, rss: Array, n_obs: Array, own: Array, bk: Backend
) -> Array:
    """Return how far noise E in the columns moves the fit: |E coef| + |W E'r|, for residuals r."""
    xp = bk.xp
    leak = xp.sum(inflation(whitener, own * own, xp), axis=0) * rss / bk.floats(n_obs)
    return (xp.sqrt(sum_squares(coef * own, xp)) + xp.sqrt(leak)) * TYPICAL


def solution_for(
    factor: Factor, coef: Array, whitener: Array, basis: Basis, bk: Backend
) -> Solution:
    """Complete a full-rank answer to a factor."""
    rss, tss = factor.error_of(coef, bk.xp), factor.total(basis, bk.xp)
    rank = bk.full((1,), basis.size, bk.int_dtype)
    codes = (code(Method.QR, bk), code(Stage.DONE, bk))
    return Solution(
        factor.scaling, coef, whitener, rss, tss, factor.n_obs, rank, all_ok(bk), *codes
    )


def _judged(
    solution: Solution,
    error: Array,
    noise: Noise,
    ridge: Array | None,
    at_hand: bool,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Flag a large error, and note a smaller one that the rows could mend if they are `at_hand`."""
    xp, scaling, coef = bk.xp, solution.scaling, solution.coef
    mendable = ~(error <= Goal.usual(bk).coef)
    if scaling.shape.mixing is None:
        errors = 16 * bk.eps * inflation(solution.whitener, noise.norms**2, xp) * xp.abs(coef)
        mendable = mendable | lacks_digits(coef, errors, scaling, DIGITS, basis, bk)
    pending = recode(solution.pending, mendable, Stage.EXTEND, bk)
    wrong = ~(error <= flagged_past(bk))
    if at_hand:
        inherent = wrong & noise.inherent & (error <= INHERENT)
        inherent = inherent if ridge is None else inherent & (ridge == 0)
        wrong, pending = wrong & ~inherent, recode(pending, inherent, Stage.RECOUNT, bk)
    status = recode(solution.status, wrong, Status.INACCURATE, bk)
    return solution._replace(status=status, pending=pending)


@compiled
def solve_as_given(
    factor: Factor,
    ridge: Array | None,
    rounding: Array,
    floor: Array,
    *,
    at_hand: bool,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Solve by the triangular factor, and pass on to elimination whatever is in doubt."""
    xp, system = bk.xp, with_penalty(factor, ridge, basis, bk)
    coef, whitener = back_substituted(system, xp)
    noise, own = noise_of(factor, rounding, floor, basis, bk), floor * system.lengths(xp)
    own = xp.maximum(own, noise.own)
    shift = _shift(coef, whitener, system.rss, factor.n_obs, own, bk)
    unsolved = safe_norm(system.projected - apply(system.upper, coef, xp), xp)
    error = fitted_error(factor, whitener, xp.maximum(shift, unsolved), basis, bk)
    total = own + (noise.given if ridge is None else xp.where(ridge > 0, 0.0, noise.given))
    closeness = xp.sum(inflation(whitener, total * total, xp), axis=0)
    doubtful = ~(4 * closeness < 1) | ((unsolved > shift) & (error > Goal.usual(bk).coef))
    if factor.dependent is not None:
        doubtful = doubtful | xp.any(factor.dependent, axis=0)
    if ridge is not None:
        # A ridge's coefficients are promised too, and they move by the condition number more.
        spoilt = shift * xp.sqrt(closeness) / floor > WORTH_A_TRIAL * xp.sqrt(
            factor.total(basis, xp)
        )
        spoilt = spoilt | ridge_coefficients_cancel(coef, factor.scaling, basis, bk)
        doubtful = doubtful | ((ridge > 0) & (spoilt | (error > WORTH_A_TRIAL)))
    solution = _judged(
        solution_for(factor, coef, whitener, basis, bk), error, noise, ridge, at_hand, basis, bk
    )
    return mark_empty(
        solution._replace(pending=recode(solution.pending, doubtful, Stage.ELIMINATE, bk)), bk
    )


def _fit_of(
    polynomials: Array, factor: Factor, noise: Noise, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Fit polynomials (p, p, B) that are orthonormal on the rows. Also returns the error."""
    xp, rest, coef = bk.xp, factor.projected, 0.0
    units = product(polynomials, transposed(factor.upper, xp), xp)
    # The polynomials may be far larger than their sum, which then needs correcting.
    for _ in range(_CORRECTIONS):
        coef = coef + apply_transposed(polynomials, apply(units, rest, xp), xp)
        rest = factor.projected - apply(factor.upper, coef, xp)
    rss = factor.rss + sum_squares(rest, xp)
    shift = _shift(coef, polynomials, rss, factor.n_obs, noise.own, bk)
    shift = xp.maximum(shift, safe_norm(apply(units, rest, xp), xp))
    return coef, fitted_error(factor, polynomials, shift, basis, bk)


def _in_order(
    factor: Factor, found: Elimination, noise: Noise, basis: Basis, bk: Backend
) -> tuple[Solution, Array]:
    """Fit the terms that an elimination kept. Also returns the error."""
    xp = bk.xp
    whitener = xp.where(found.dropped[:, None, :], 0.0, found.polynomials)
    coef, error = _fit_of(whitener, factor, noise, basis, bk)

    fold = None
    if (
        factor.scaling.shape.mixing is not None
        or basis.chosen
        or (basis.crossed and len(basis.uncrossed))
    ):
        # The user's kept terms give another fit only as far as the relations are inexact.
        fold = folding(found.polynomials, found.dropped, factor.scaling, basis, bk)
        folded = whitener + product(whitener, transposed(fold, xp), xp)
        spare = xp.where(found.dropped, bk.eye(basis.size)[..., None], 0.0)
        columns = stack_rows([product(factor.upper, transposed(folded, xp), xp), spare], xp)
        folded = product(whitener_of(upper_factor(batch_last(columns, xp), bk), xp), folded, xp)
        other, other_error = _fit_of(folded, factor, noise, basis, bk)
        gap = safe_norm(apply(factor.upper, other - coef, xp), xp)
        is_real = fitted_error(factor, whitener, gap, basis, bk) > 10 * other_error
        closer = factor.error_of(other, xp) < factor.error_of(coef, xp)
        better = (other_error <= HARMLESS_FOLD) | (is_real & closer)
        coef, whitener = xp.where(better, other, coef), xp.where(better, folded, whitener)
        error = xp.where(better, other_error, error)
    error = xp.where(found.lost, xp.inf, error)
    solution = solution_for(factor, coef, whitener, basis, bk)._replace(fold=fold)

    def gram_times(values: Array) -> Array:
        return apply_transposed(factor.upper, apply(factor.upper, values, xp), xp)

    return with_dropped(solution, found.dropped, factor.lengths(xp) ** 2, gram_times, bk), error


def solve_eliminated(
    factor: Factor, found: Elimination, noise: Noise, *, basis: Basis, bk: Backend
) -> Solution:
    """Solve a factor whose dependent terms are known, with no ridge and with the rows at hand."""
    return _judged(*_in_order(factor, found, noise, basis, bk), noise, None, True, basis, bk)


@compiled
def solve_by_elimination(
    factor: Factor,
    ridge: Array | None,
    rounding: Array,
    floor: Array,
    *,
    at_hand: bool,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Solve a factor of any rank."""
    noise = noise_of(factor, rounding, floor, basis, bk)
    solution, error = _in_order(factor, eliminate(factor, noise, basis, bk), noise, basis, bk)
    if ridge is not None:
        coef, whitener, user_coef, ridge_error = solve_ridge(factor, noise, ridge, basis, bk)
        ridged = solution_for(factor, coef, whitener, basis, bk)._replace(user_coef=user_coef)
        solution = map_fields(lambda a, b: bk.xp.where(ridge > 0, a, b), ridged, solution)._replace(
            scaling=factor.scaling
        )
        error = bk.xp.where(ridge > 0, ridge_error, error)
    return mark_empty(_judged(solution, error, noise, ridge, at_hand, basis, bk), bk)
