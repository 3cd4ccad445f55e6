"""Problems with more terms than rows, solved through rows x rows matrices."""

from gramfit._backends import Backend, kernel
from gramfit._engine.centering import measure_scaling
from gramfit._engine.deficient import UserTerms, blind_direction, with_intercept, without_noise
from gramfit._engine.design import weighted_system
from gramfit._engine.rows import Rows, Tile, count_rows
from gramfit._engine.scaling import Scaling
from gramfit._engine.solution import (
    Pending,
    Solution,
    all_ok,
    inverse_trace,
    near_rounding,
    recode,
    solve_with,
)
from gramfit._engine.summary import Summary
from gramfit._engine.triangular import decompose, rounding_floor, solution_for
from gramfit._kernels.basis import Basis
from gramfit._kernels.linalg import (
    apply,
    batch_first,
    batch_last,
    cholesky,
    diagonal,
    nonzero,
    padded,
    stack_rows,
    sum_squares,
    transposed,
    upper_factor,
    whitener_of,
)
from gramfit._kernels.polynomials import per_term
from gramfit._status import Status
from gramfit._types import Array

# Up to this many coefficients a terms x terms matrix is small, and its solvers are more exact.
_NEVER_WIDE = 256
_CORRECTIONS = 3


def is_wide(n_rows: int, basis: Basis) -> bool:
    """Tell whether a problem is solved through its rows."""
    return basis.size > max(n_rows, _NEVER_WIDE)


@kernel
def _rows_as_summary(
    tile: Tile, scaling: Scaling, *, height: int, basis: Basis, bk: Backend
) -> Summary:
    """Keep the rows as their own summary, with the constant reflected into the first."""
    xp = bk.xp
    terms, y = weighted_system(tile, scaling, basis, bk)
    terms = terms[int(not basis.intercept) :, ...]
    if basis.intercept:
        ones = (
            terms[0, ...] / nonzero(xp.sqrt(bk.dot_rows(terms[0, ...], terms[0, ...])), bk)[:, None]
        )
        mirror = bk.put(ones, (..., 0), ones[..., 0] + 1)
        along = mirror / mirror[:, :1]
        terms = terms - bk.project(terms, mirror)[..., None] * along
        y = y - bk.dot_rows(y, mirror)[:, None] * along
    factor, projected = padded(terms, height, -1, bk), padded(y, height, -1, bk).T
    rss = xp.zeros_like(projected[0, :])
    return Summary(
        scaling, xp.permute_dims(factor, (2, 0, 1)), projected, rss, count_rows(tile, bk)
    )


@kernel
def _solve_dual(
    summary: Summary,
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
        stacked = stack_rows([design, identity * xp.sqrt(ridge)], bk)
        whitener = whitener_of(upper_factor(bk.xp.permute_dims(stacked, (1, 2, 0)), bk), bk)
        norms = sum_squares(stacked, bk)
    else:
        rows = xp.permute_dims(design, (1, 2, 0))
        products = bk.cross(rows, rows) + identity * ridge
        whitener, norms = cholesky(products, bk), diagonal(products, bk)

    target = summary.projected[first:, :]
    coef, gap = 0.0, target
    for _ in range(_CORRECTIONS):
        dual, _ = solve_with(whitener, gap, bk)
        step = user.scaled_coefficients(apply(design, dual, bk) * weights)
        coef = coef + step
        gap = gap - bk.combine(step, user.centred) - ridge * dual
    solved = sum_squares(gap, bk) <= max(1e-10, 64 * bk.eps) ** 2 * sum_squares(target, bk)

    # With no ridge, the rows must also be independent beyond doubt.
    trace = inverse_trace(whitener, xp.max(norms, axis=0) + xp.zeros_like(norms), bk)
    lengths = sum_squares(summary.factor, bk)
    doubtful = near_rounding(trace / basis.size, lengths, scaling, rounding, basis, bk)
    status = recode(all_ok(bk), ridge == 0, Status.RANK_DEFICIENT, bk)
    if not by_qr:
        # With nearly dependent rows, the check above cannot see an error along their difference.
        solved = solved & (bk.eps * trace < 1e-9)
    status = recode(status, ~solved, Status.INACCURATE if by_qr else Pending.FACTOR, bk)
    status = recode(status, (ridge == 0) & (~solved | doubtful), Pending.DECOMPOSE, bk)

    if basis.intercept:
        rest = summary.projected[0, :] - bk.sum_products(summary.factor[0, 1:, :], coef)
        coef = xp.concat([(rest / summary.factor[0, 0, :])[None, :], coef])
    rank = recode(bk.full((1,), basis.size, bk.int_dtype), ridge == 0, summary.factor.shape[0], bk)
    if all_ridged:
        # A ridge has no standard errors, which are most of the work.
        unknown = bk.full((1, basis.size, 1), float("nan"))
        return solution_for(summary, coef, unknown, rank, status, basis, bk)

    row_space = batch_first(whitener, bk) @ xp.permute_dims(design, (2, 1, 0))
    inverse = xp.permute_dims(batch_first(whitener, bk).mT @ row_space, (2, 1, 0))
    inverse = transposed(user.scaled_coefficients(inverse * weights[:, None, :]), bk)
    inverse = with_intercept(summary, inverse, basis, bk)
    solution = solution_for(summary, coef, inverse, rank, status, basis, bk)
    aliased = ~user.determined(batch_last(row_space, bk), weights)
    return solution._replace(aliased=aliased, blind=blind_direction(summary, inverse, bk))


def fit_wide(
    rows: Rows,
    ridge: Array,
    rounding: Array,
    basis: Basis,
    height: int,
    stage: Pending | None,
    *,
    all_ridged: bool,
) -> Solution:
    """Fit a slab, at first or at the stage that it asked for. No problem has over `height` rows."""
    bk = rows.bk
    scaling = measure_scaling(rows, basis)
    tile = rows.read(range(rows.n_problems), range(rows.n_rows))
    summary = _rows_as_summary(tile, scaling, height=max(height, 2), basis=basis, bk=bk)
    floor = rounding_floor(summary.n_obs, 0, basis, bk)
    if stage is Pending.DECOMPOSE:
        return decompose(summary, None, rounding, floor, basis=basis, bk=bk)
    by_qr = stage is Pending.FACTOR
    return _solve_dual(
        summary, ridge, rounding, floor, by_qr=by_qr, all_ridged=all_ridged, basis=basis, bk=bk
    )
