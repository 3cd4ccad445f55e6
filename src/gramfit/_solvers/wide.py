"""Problems with more terms than rows, solved through rows x rows matrices."""

from gramfit._basis.polynomials import per_term
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, compiled
from gramfit._passes.rows import Tile, count_rows
from gramfit._solvers.deficient import UserTerms, blind_direction, with_intercept, without_noise
from gramfit._solvers.solution import (
    Solution,
    Stage,
    all_ok,
    code,
    inverse_trace,
    near_rounding,
    recode,
    solve_with,
)
from gramfit._solvers.task import Task
from gramfit._solvers.triangular import decompose, rounding_floor, solution_for
from gramfit._status import Method, Status
from gramfit._sums.centering import measure_scaling
from gramfit._sums.design import design_of
from gramfit._sums.factor import Factor
from gramfit._sums.qr import padded, upper_factor
from gramfit._sums.scaling import Scaling
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_first,
    batch_last,
    diagonal,
    dot_over_rows,
    dot_over_terms,
    nonzero,
    outer_over_rows,
    stack_rows,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import invert_cholesky, whitener_of

# Up to this many coefficients a terms x terms matrix is small, and its solvers are more exact.
_NEVER_WIDE = 256
_CORRECTIONS = 3


def is_wide(n_rows: int, basis: Basis) -> bool:
    """Tell whether a problem is solved through its rows."""
    return basis.size > max(n_rows, _NEVER_WIDE)


@compiled
def _rows_as_summary(
    tile: Tile, scaling: Scaling, *, height: int, basis: Basis, bk: Backend
) -> Factor:
    """Keep the rows as their own summary, with the constant reflected into the first."""
    xp = bk.xp
    terms, y, _ = design_of(tile, scaling, basis, bk)
    if basis.intercept:
        ones = (
            terms[0, ...] / nonzero(xp.sqrt(xp.vecdot(terms[0, ...], terms[0, ...])), xp)[:, None]
        )
        mirror = bk.put(ones, (..., 0), ones[..., 0] + 1)
        along = mirror / mirror[:, :1]
        terms = terms - dot_over_rows(terms, mirror, xp)[..., None] * along
        y = y - xp.vecdot(y, mirror)[:, None] * along
    factor, projected = padded(terms, height, -1, bk), padded(y, height, -1, bk).T
    rss = xp.zeros_like(projected[0, :])
    return Factor(scaling, xp.permute_dims(factor, (2, 0, 1)), projected, rss, count_rows(tile, bk))


@compiled
def _solve_dual(
    summary: Factor,
    ridge: Array,
    rounding: Array,
    floor: Array,
    *,
    by_qr: bool,
    all_ridged: bool,
    basis: Basis,
    bk: Backend,
) -> Solution:
    """Write the coefficients as a combination of the rows, and check that it solves the system."""
    xp = bk.xp
    first, scaling = int(basis.intercept), summary.scaling
    ridge = bk.full((1,), 0.0) if ridge is None else ridge
    if by_qr:
        summary, _ = without_noise(summary, floor, basis, bk)
    user = UserTerms(summary, floor, basis, bk)
    terms = user.terms(user.centred)
    user_units = per_term(scaling.scale, basis, bk)[1:, :] * scaling.w_scale
    weights = (
        user_units if all_ridged else xp.where(ridge > 0, user_units, user.unit_weights(terms))
    )
    design = terms * weights[:, None, :]
    identity = bk.eye(design.shape[1])[..., None]
    if by_qr:
        stacked = stack_rows([design, identity * xp.sqrt(ridge)], xp)
        whitener = whitener_of(upper_factor(bk.xp.permute_dims(stacked, (1, 2, 0)), bk), xp)
        norms = sum_squares(stacked, xp)
    else:
        rows = xp.permute_dims(design, (1, 2, 0))
        products = outer_over_rows(rows, rows, xp) + identity * ridge
        whitener, norms = (
            batch_last(invert_cholesky(batch_first(products, xp), xp), xp),
            diagonal(products, xp),
        )

    target = summary.projected[first:, :]
    coef, gap = 0.0, target
    for _ in range(_CORRECTIONS):
        dual, _ = solve_with(whitener, gap, bk.xp)
        step = user.scaled_coefficients(apply(design, dual, xp) * weights)
        coef = coef + step
        gap = gap - apply_transposed(user.centred, step, xp) - ridge * dual
    solved = sum_squares(gap, xp) <= max(1e-10, 64 * bk.eps) ** 2 * sum_squares(target, xp)

    # With no ridge, the rows must also be independent beyond doubt.
    trace = inverse_trace(whitener, xp.max(norms, axis=0) + xp.zeros_like(norms), bk)
    lengths = sum_squares(summary.upper, xp)
    doubtful = near_rounding(trace / basis.size, lengths, scaling, rounding, basis, bk)
    status = recode(all_ok(bk), ridge == 0, Status.RANK_DEFICIENT, bk)
    if not by_qr:
        # With nearly dependent rows, the check above cannot see an error along their difference.
        solved = solved & (bk.eps * trace < 1e-9)
    status = recode(status, ~solved, Status.INACCURATE if by_qr else -Stage.QR, bk)
    status = recode(status, (ridge == 0) & (~solved | doubtful), -Stage.DECOMPOSE, bk)

    if basis.intercept:
        rest = summary.projected[0, :] - dot_over_terms(summary.upper[0, 1:, :], coef, xp)
        coef = xp.concat([(rest / summary.upper[0, 0, :])[None, :], coef])
    rank = recode(bk.full((1,), basis.size, bk.int_dtype), ridge == 0, summary.upper.shape[0], bk)
    if all_ridged:
        # A ridge has no standard errors, which are most of the work.
        unknown = bk.full((1, basis.size, 1), float("nan"))
        return solution_for(summary, coef, unknown, rank, status, basis, bk)

    row_space = batch_first(whitener, xp) @ xp.permute_dims(design, (2, 1, 0))
    inverse = xp.permute_dims(batch_first(whitener, xp).mT @ row_space, (2, 1, 0))
    inverse = transposed(user.scaled_coefficients(inverse * weights[:, None, :]), xp)
    inverse = with_intercept(summary, inverse, basis, bk)
    solution = solution_for(summary, coef, inverse, rank, status, basis, bk)
    aliased = ~user.determined(batch_last(row_space, xp), weights)
    return solution._replace(aliased=aliased, blind=blind_direction(summary, inverse, bk))


def fit_wide(
    task: Task, _: Solution | None, *, stage: Stage, height: int, all_ridged: bool
) -> Solution:
    """Fit a slab at one stage. No problem has over `height` rows."""
    rows, basis, bk = task.rows, task.basis, task.bk
    scaling = measure_scaling(rows, basis)
    tile = rows.read(range(rows.n_problems), range(rows.n_rows))
    summary = _rows_as_summary(tile, scaling, height=max(height, 2), basis=basis, bk=bk)
    floor = rounding_floor(summary.n_obs, 0, basis, bk)
    if stage is Stage.DECOMPOSE:
        solution = decompose(summary, None, task.rounding, floor, basis=basis, bk=bk)
    else:
        solution = _solve_dual(
            summary,
            task.ridge,
            task.rounding,
            floor,
            by_qr=stage is Stage.QR,
            all_ridged=all_ridged,
            basis=basis,
            bk=bk,
        )
    return solution._replace(method=code(Method.WIDE, bk))
