"""Solving a factor: as it is, or by elimination where terms may be dependent."""

from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, compiled
from gramfit._passes.records import map_fields
from gramfit._solvers.elimination import Elimination, alias_map_of, eliminate
from gramfit._solvers.estimates import inflation, lacks_digits, ridge_coefficients_cancel
from gramfit._solvers.noise import TYPICAL, Noise, fitted_error, noise_of
from gramfit._solvers.ridge import solve_ridge
from gramfit._solvers.solution import (
    Collinearity,
    Solution,
    Stage,
    UserCoefficients,
    all_ok,
    code,
    mark_empty,
    recode,
    with_dropped,
)
from gramfit._solvers.tolerances import (
    DIGITS,
    HARMLESS_ALIAS_MAP,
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
from gramfit.kernels._cholesky import inv_cholesky_of

_CORRECTIONS = 3


def with_penalty(factor: Factor, ridge: Array | None, basis: Basis, bk: Backend) -> Factor:
    """Stack the ridge as rows. They go first, as QR is more accurate with heavy rows on top."""
    if ridge is None:
        return factor
    return stacked_under(penalty_root(factor.scaling, ridge, basis, bk), factor, bk)


def stacked_under(root: Array, factor: Factor, bk: Backend) -> Factor:
    """Return the factor of a penalty's rows (k, p, B), whose target is 0, and these."""
    qty = stack_rows([bk.full((root.shape[0], 1), 0.0), factor.qty], bk.xp)
    return with_columns(factor._replace(qty=qty), stack_rows([root, factor.upper], bk.xp), bk)


def back_substituted(system: Factor, xp: Namespace) -> tuple[Array, Array]:
    """Return the coefficients and the inverse Cholesky factor of a triangular system."""
    inv_cholesky = inv_cholesky_of(system.upper, xp)
    coef = apply_transposed(inv_cholesky, system.qty, xp)
    # One correction makes a product with the inverse as accurate as back substitution.
    rest = system.qty - apply(system.upper, coef, xp)
    return coef + apply_transposed(inv_cholesky, rest, xp), inv_cholesky


def _shift(
    coef: Array, inv_cholesky: Array, rss: Array, n_obs: Array, own: Array, bk: Backend
) -> Array:
    """Return how far noise E in the columns moves the fit: |E coef| + |W E'r|, for residuals r."""
    xp = bk.xp
    leak = xp.sum(inflation(inv_cholesky, own * own, xp), axis=0) * rss / bk.floats(n_obs)
    return (xp.sqrt(sum_squares(coef * own, xp)) + xp.sqrt(leak)) * TYPICAL


def solution_for(
    factor: Factor, coef: Array, inv_cholesky: Array, basis: Basis, bk: Backend
) -> Solution:
    """Complete a full-rank answer to a factor."""
    rss, tss = factor.error_of(coef, bk.xp), factor.total(basis, bk.xp)
    rank = bk.full((1,), basis.size, bk.int_dtype)
    codes = (code(Method.QR, bk), code(Stage.DONE, bk))
    return Solution(
        factor.scaling, coef, inv_cholesky, rss, tss, factor.n_obs, rank, all_ok(bk), *codes
    )


def _judged(
    solution: Solution,
    error: Array,
    noise: Noise,
    ridge: Array | None,
    has_rows: bool,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Flag a large error, and note a smaller one that the rows could mend, given `has_rows`."""
    xp, scaling, coef = bk.xp, solution.scaling, solution.coef
    mendable = ~(error <= Goal.usual(bk).coef)
    if scaling.shape.mixing is None:
        errors = 16 * bk.eps * inflation(solution.inv_cholesky, noise.norms**2, xp) * xp.abs(coef)
        mendable = mendable | lacks_digits(coef, errors, scaling, DIGITS, basis, bk)
    pending = recode(solution.pending, mendable, Stage.EXTEND, bk)
    wrong = ~(error <= flagged_past(bk))
    if has_rows:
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
    has_rows: bool,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Solve by the triangular factor, and pass on to elimination whatever is in doubt."""
    xp, system = bk.xp, with_penalty(factor, ridge, basis, bk)
    coef, inv_cholesky = back_substituted(system, xp)
    noise, own = noise_of(factor, rounding, floor, basis, bk), floor * system.lengths(xp)
    own = xp.maximum(own, noise.roundoff)
    shift = _shift(coef, inv_cholesky, system.rss, factor.n_obs, own, bk)
    unsolved = safe_norm(system.qty - apply(system.upper, coef, xp), xp)
    error = fitted_error(factor, inv_cholesky, xp.maximum(shift, unsolved), basis, bk)
    total = own + (
        noise.input_error if ridge is None else xp.where(ridge > 0, 0.0, noise.input_error)
    )
    closeness = xp.sum(inflation(inv_cholesky, total * total, xp), axis=0)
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
        solution_for(factor, coef, inv_cholesky, basis, bk),
        error,
        noise,
        ridge,
        has_rows,
        basis,
        bk,
    )
    return mark_empty(
        solution._replace(pending=recode(solution.pending, doubtful, Stage.ELIMINATE, bk)), bk
    )


def _fit_of(
    polynomials: Array, factor: Factor, noise: Noise, basis: Basis, bk: Backend
) -> tuple[Array, Array]:
    """Fit polynomials (p, p, B) that are orthonormal on the rows. Also returns the error."""
    xp, rest, coef = bk.xp, factor.qty, 0.0
    units = product(polynomials, transposed(factor.upper, xp), xp)
    # The polynomials may be far larger than their sum, which then needs correcting.
    for _ in range(_CORRECTIONS):
        coef = coef + apply_transposed(polynomials, apply(units, rest, xp), xp)
        rest = factor.qty - apply(factor.upper, coef, xp)
    rss = factor.rss + sum_squares(rest, xp)
    shift = _shift(coef, polynomials, rss, factor.n_obs, noise.roundoff, bk)
    shift = xp.maximum(shift, safe_norm(apply(units, rest, xp), xp))
    return coef, fitted_error(factor, polynomials, shift, basis, bk)


def _in_order(
    factor: Factor, found: Elimination, noise: Noise, basis: Basis, bk: Backend
) -> tuple[Solution, Array]:
    """Fit the terms that an elimination kept. Also returns the error."""
    xp = bk.xp
    inv_cholesky = xp.where(found.dropped[:, None, :], 0.0, found.polynomials)
    coef, error = _fit_of(inv_cholesky, factor, noise, basis, bk)

    alias_map = None
    if (
        factor.scaling.shape.mixing is not None
        or basis.chosen
        or (basis.crossed and len(basis.uncrossed))
    ):
        # The user's kept terms give another fit only as far as the relations are inexact.
        alias_map = alias_map_of(found.polynomials, found.dropped, factor.scaling, basis, bk)
        in_kept_terms = inv_cholesky + product(inv_cholesky, transposed(alias_map, xp), xp)
        spare = xp.where(found.dropped, bk.eye(basis.size)[..., None], 0.0)
        columns = stack_rows([product(factor.upper, transposed(in_kept_terms, xp), xp), spare], xp)
        in_kept_terms = product(
            inv_cholesky_of(upper_factor(batch_last(columns, xp), bk), xp), in_kept_terms, xp
        )
        other, other_error = _fit_of(in_kept_terms, factor, noise, basis, bk)
        gap = safe_norm(apply(factor.upper, other - coef, xp), xp)
        is_real = fitted_error(factor, inv_cholesky, gap, basis, bk) > 10 * other_error
        closer = factor.error_of(other, xp) < factor.error_of(coef, xp)
        better = (other_error <= HARMLESS_ALIAS_MAP) | (is_real & closer)
        coef, inv_cholesky = (
            xp.where(better, other, coef),
            xp.where(better, in_kept_terms, inv_cholesky),
        )
        error = xp.where(better, other_error, error)
    error = xp.where(found.lost, xp.inf, error)
    solution = solution_for(factor, coef, inv_cholesky, basis, bk)._replace(
        collinear=Collinearity(alias_map=alias_map)
    )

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
    has_rows: bool,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Solve a factor of any rank."""
    noise = noise_of(factor, rounding, floor, basis, bk)
    solution, error = _in_order(factor, eliminate(factor, noise, basis, bk), noise, basis, bk)
    if ridge is not None:
        coef, inv_cholesky, user_coef, ridge_error = solve_ridge(factor, noise, ridge, basis, bk)
        ridged = solution_for(factor, coef, inv_cholesky, basis, bk)._replace(
            exact=UserCoefficients(user_coef=user_coef)
        )
        solution = map_fields(lambda a, b: bk.xp.where(ridge > 0, a, b), ridged, solution)._replace(
            scaling=factor.scaling
        )
        error = bk.xp.where(ridge > 0, ridge_error, error)
    return mark_empty(_judged(solution, error, noise, ridge, has_rows, basis, bk), bk)
