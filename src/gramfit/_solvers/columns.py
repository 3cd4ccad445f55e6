"""Fitting other columns than a basis's own: chosen terms, z-scored features, or every level.

Terms that lack some of their lower-order terms are not closed under a change of origin. But each is
a sum of the centred terms of the basis that holds them, so its column follows from that factor.
"""

from typing import Any

import numpy as np

from gramfit._basis.origin import shift_coefficients, shift_terms
from gramfit._basis.polynomials import per_term
from gramfit._basis.terms import Basis, basis_for
from gramfit._devices import HOST, Backend
from gramfit._passes.records import copied, map_fields, padded, patch, pick
from gramfit._solvers.constant import centred_by_factor
from gramfit._solvers.constrained import on_bounds, solve_constrained
from gramfit._solvers.design import Design
from gramfit._solvers.driver import reduce_to_factor
from gramfit._solvers.noise import noise_of
from gramfit._solvers.one_hot import Columns, FirstLevel, one_hot_columns
from gramfit._solvers.ridge_path import solve_sharing
from gramfit._solvers.solution import (
    Solution,
    UserCoefficients,
    code,
    mark_unrepresentable,
    user_coefficients,
)
from gramfit._solvers.task import Task
from gramfit._status import Method, Status
from gramfit._sums.columns import Range
from gramfit._sums.factor import Factor, restrict, with_columns
from gramfit._sums.merging import factor_deviations, factor_means
from gramfit._sums.qr import upper_factor
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    batch_last,
    finite_or_zero,
    product,
    safe_norm,
    stack_rows,
    transposed,
)


def _movable(basis: Basis, chosen: Indices | None) -> Any:
    """Tell which features (features, 1) span the same polynomials about any origin."""
    movable = np.full(basis.n_features, basis.intercept)
    if chosen is not None:
        for feature, terms, _, lowered in basis.occurrences:
            movable[feature] &= np.isin(lowered[np.isin(terms, chosen)], [0, *chosen]).all()
    return movable[:, None]


def in_units(factor: Factor, origin: Array, unit: Array, bk: Backend) -> Factor:
    """Return the same factor, as if the user's features had been (x - origin) / unit."""
    scaling, fine = factor.scaling, factor.resolution
    assert fine is not None
    extent = Range(*((end - origin) / unit for end in fine.x))
    center, scale = (scaling.center - origin) / unit, scaling.units(bk).x / unit
    return factor._replace(
        scaling=scaling._replace(center=center, scale=scale),
        resolution=fine._replace(x=extent, detail=fine.detail / unit),
    )


def _solve_plain(task: Task, whole: Factor, design: Design, bounds: Array = None) -> Solution:
    task = task.on_factor(restrict(whole, task.basis, task.bk))
    if bounds is None:
        solution = solve_sharing(task)
    else:
        solution = solve_constrained(task, whole.upper[0, 0, :] ** 2, bounds)
    return centred_by_factor(solution, task, whole, known=bool(len(design.constant)))


def _as_features(
    task: Task, whole: Factor, columns: Array, means: Array, alike: Indices, *, in_own_units: bool
) -> Factor:
    """Return the linear factor of `columns` (p, 1 + k, B), which lack their constants `means`."""
    bk, xp, basis, scaling, fine = task.bk, task.bk.xp, task.basis, whole.scaling, whole.resolution
    assert fine is not None
    units, (low, high) = scaling.units(bk), fine.x
    reach = finite_or_zero(xp.maximum(high - scaling.center, scaling.center - low) / units.x, xp)
    edge = apply_transposed(xp.abs(columns), per_term(reach, basis, bk), xp)[1:, :]
    detail = 4 * bk.take(per_term(fine.detail / units.x / 4, basis, bk), alike)
    scale = per_term(units.x if in_own_units else xp.ones_like(units.x), basis, bk)
    scale = bk.take(scale, alike)
    center = means * scale
    return with_columns(whole, product(whole.upper, columns, xp), bk)._replace(
        scaling=Scaling(center, scaling.y_center, scale, units.y, units.w),
        sizes=apply_transposed(xp.abs(columns), whole.lengths(xp), xp),
        resolution=fine._replace(
            x=Range(center - edge * scale, center + edge * scale), detail=detail * scale
        ),
    )


def _solve_columns(
    task: Task, whole: Factor, given: Array, design: Design, wanted: Columns, bounds: Array
) -> Solution:
    """Fit columns as plain features. `given` (p, B) is the input's rounding in each term."""
    bk, xp, basis, (combinations, alike) = task.bk, task.bk.xp, task.basis, wanted
    kept, terms = slice(int(not basis.intercept), None), np.arange(1 + basis.n_terms)[:, None]
    picked = in_user_units = bk.constant(np.pad(combinations, [(0, 0), (1, 0), (0, 0)]))
    picked = bk.put(copied(picked, bk), (0, 0, ...), 1.0)
    if design.penalizes_columns:
        units = per_term(whole.scaling.units(bk).x, basis, bk)
        ratios = units[:, None, :] / bk.take(units, np.r_[0, alike])
        picked = xp.where(picked == 0, 0.0, picked * ratios)
    shifted = shift_terms(bk.eye(len(terms))[..., None], whole.scaling.offset, basis=basis, bk=bk)
    raw = product(transposed(shifted, xp), picked, xp)
    columns = bk.put(copied(raw, bk), (0, slice(1, None), ...), 0.0)
    sizes = safe_norm(product(whole.upper, raw, xp), xp)
    rounding = finite_or_zero(apply_transposed(xp.abs(columns), given, xp) / sizes, xp)[1:, :]
    n_masked = (~combinations.any(axis=0)).sum(axis=0)
    linear = task._replace(
        basis=basis_for(len(alike), 1, (), basis.intercept),
        rounding=rounding,
        n_masked=bk.constant(n_masked) if n_masked.any() else None,
    )
    # Only penalties and bounds need the terms' own units, which may overflow.
    in_own_units = task.ridge is not None or bounds is not None
    factor = _as_features(task, whole, columns, raw[0, 1:, :], alike, in_own_units=in_own_units)
    found = _solve_plain(linear, factor, design, bounds)

    scaling = whole.scaling._replace(scale=whole.scaling.units(bk).x)
    back = columns if basis.intercept else picked[kept, kept, :]
    center = scaling.center if basis.intercept else xp.zeros_like(scaling.center)
    inv_cholesky = product(found.inv_cholesky, transposed(back, xp), xp)
    if inv_cholesky.shape[0] > basis.size:
        inv_cholesky = upper_factor(batch_last(inv_cholesky, xp), bk)
    dropped = found.collinear.dropped
    null_vector = map_fields(lambda vector: apply(back, vector, xp), found.collinear.null_vector)
    if dropped is not None:
        is_own = (terms == np.r_[0, alike]) & (np.arange(1 + len(alike)) <= design.fitted[1:].sum())
        dropped = apply(bk.constant(is_own[kept, kept, None]), bk.floats(dropped), xp) > 0
    return found._replace(
        scaling=found.scaling._replace(center=center, scale=scaling.scale),
        coef=apply(back, found.coef, xp),
        inv_cholesky=padded(inv_cholesky, basis.size, 0, bk),
        collinear=found.collinear._replace(dropped=dropped, null_vector=null_vector),
        exact=map_fields(lambda coef: apply(in_user_units[1:, 1:, :], coef, xp), found.exact),
    )


def standard_units(task: Task, whole: Factor) -> tuple[Array, Array]:
    """Return the features' means and deviations (features, B). A constant one keeps its unit."""
    bk, xp, basis = task.bk, task.bk.xp, task.basis
    if task.standard_rows is not None:
        basis = basis_for(basis.n_features, 1, (), True)
        plain = task._replace(given_rows=task.standard_rows, basis=basis)
        whole = reduce_to_factor(plain, for_merging=True)
    origin = finite_or_zero(factor_means(whole, basis, bk), xp)
    spread = factor_deviations(whole, basis, bk)
    return origin, xp.where(spread > 8 * bk.eps * xp.abs(origin), spread, 1.0)


def _first_levels(design: Design, means: Any, units: Any, movable: Any) -> list[FirstLevel]:
    """Express each first level's feature by the others', which may all be z-scored."""
    found = []
    for category in design.categories:
        if not (design.standardized and category.features):
            found.append(FirstLevel(1.0, -np.ones((len(category.features), 1))))
            continue
        others = means[category.features].sum(axis=0)
        unit = np.sqrt(np.maximum(others * (1 - others), 0))
        unit = np.where(unit > 0, unit, 1.0)
        constant = 0.0 if movable[category.features.start, 0] else 1 / unit
        found.append(FirstLevel(constant, -units[category.features] / unit))
    return found


def _columns_of(task: Task, design: Design, empty: Any, first_levels: list[FirstLevel]) -> Columns:
    """Return each problem's own terms. Those with a ridge get a column for every level."""
    own = np.flatnonzero(design.fitted[1:]) + 1
    plain = (np.arange(1 + task.basis.n_terms)[:, None] == own)[..., None]
    if empty is not None:
        plain = plain & ~design.masked_terms(empty)[own]
    if not design.penalizes_columns:
        return Columns(plain, own)
    every, alike = one_hot_columns(
        design, first_levels, design.no_empty_levels() if empty is None else empty
    )
    plain = np.pad(plain, [(0, 0), (0, len(alike) - len(own)), (0, 0)])
    return Columns(np.where(task.is_penalized, every, plain), alike)


def _bounds_on(columns: Columns, design: Design, unit: Array, bk: Backend) -> Array:
    """Return the bounds (2, columns, B) on the coefficients of features in this unit."""
    n_own, is_bounded = design.fitted[1:].sum(), np.isfinite(design.bounds).any(axis=0)
    families = [family for category in design.categories for family in design.families(category)]
    is_mixed = columns.combinations[is_bounded, n_own:].any() or any(
        is_bounded[[*family.terms, *family.total]].any() for family in families
    )
    if is_mixed and len(columns.alike) > n_own:
        raise ValueError(
            "A penalty gives the baseline of a category a coefficient too, so that category's "
            "terms cannot have `bounds`, and nor can the terms that it multiplies. Give those "
            "infinite bounds."
        )
    bounds = design.bounds[:, columns.alike]
    bounds[:, n_own:] = [[-np.inf], [np.inf]]
    units = per_term(unit, design.basis, bk) if design.standardized else None
    return bk.constant(bounds[..., None]) * (
        1.0 if units is None else bk.take(units, columns.alike)
    )


def _in_user_units(coef: Array, origin: Array, unit: Array, design: Design, bk: Backend) -> Array:
    """Convert exact coefficients (terms, B) of the terms of (x - origin) / unit."""
    if design.standardized:
        coef = stack_rows([bk.full((1, 1), 0.0), coef], bk.xp)
        coef = shift_coefficients(coef, -origin / unit, basis=design.basis, bk=bk)
        coef = (coef / per_term(unit, design.basis, bk))[1:, :]
    return on_bounds(coef, design.bounds[:, 1:], bk)


def _unless_unbounded_is_better(
    solution: Solution, task: Task, whole: Factor, design: Design, empty: Any
) -> Solution:
    """Replace inaccurate fits by those with no bounds, wherever those lie within the bounds.

    Bounds tie a fit to the user's origin, about which powers can be nearly parallel.
    """
    bk, xp, count = task.bk, task.bk.xp, task.n_problems
    status = np.broadcast_to(bk.to_numpy(solution.status), count)
    if not len(ids := np.flatnonzero(status == Status.INACCURATE)):
        return solution
    own = task.select(ids), pick(whole, ids, bk), design._replace(bounds=None)
    free = solve_factor(*own, pick(empty, ids, HOST))
    coef = user_coefficients(free, basis=task.basis, bk=bk)[1:, :]
    low, high = (bk.constant(side[1:, None]) for side in design.bounds)
    is_better = xp.all((low <= coef) & (coef <= high), axis=0) & (free.status == int(Status.OK))
    if not len(better := np.flatnonzero(np.broadcast_to(bk.to_numpy(is_better), len(ids)))):
        return solution
    free = free._replace(
        inv_cholesky=None,
        method=code(Method.ACTIVE_SET, bk),
        exact=free.exact._replace(constrained_coef=coef),
    )
    patched = patch(
        solution._replace(inv_cholesky=None), ids[better], pick(free, better, bk), count, bk
    )
    return patched._replace(inv_cholesky=solution.inv_cholesky)


def solve_factor(task: Task, whole: Factor, design: Design, empty: Any) -> Solution:
    """Fit a design, by the factor of its basis and a constant."""
    bk, xp, basis, scaling = task.bk, task.bk.xp, task.basis, whole.scaling
    if design.is_plain:
        return _solve_plain(task, whole, design)
    full, movable = basis.with_constant, _movable(basis, design.chosen)
    has_fixed_origin = bk.from_numpy(task.is_penalized | (design.bounds is not None))
    origin, unit = xp.where(has_fixed_origin, 0.0, scaling.center), bk.full((1, 1), 1.0)
    if design.standardized:
        origin, unit = standard_units(task, whole)
    given = noise_of(whole, task.rounding, bk.full((1,), 0.0), full, bk).input_error
    columns = bounds = None
    if not design.is_direct:
        first_levels = _first_levels(design, bk.to_numpy(origin), bk.to_numpy(unit), movable)
        columns = _columns_of(task, design, empty, first_levels)
        bounds = None if design.bounds is None else _bounds_on(columns, design, unit, bk)

    def about(origin: Array) -> Solution:
        origin = xp.where(bk.from_numpy(movable), origin, 0.0)
        moved = in_units(whole, origin, unit, bk)
        if columns is None:
            found = _solve_plain(task, moved, design)
        else:
            found = _solve_columns(task, moved, given, design, columns, bounds)
        user_coef, constrained = found.exact
        if constrained is not None:
            constrained = _in_user_units(constrained, origin, unit, design, bk)
        center = scaling.center if basis.intercept else found.scaling.center
        units = found.scaling._replace(center=center, scale=scaling.units(bk).x)
        # A standardized ridge's own coefficients are not the user's.
        exact = UserCoefficients(None if design.standardized else user_coef, constrained)
        return found._replace(scaling=units, exact=exact)

    solution = about(origin)
    if (dropped := solution.collinear.dropped) is not None and empty is not None:
        dropped = dropped & ~bk.from_numpy(design.masked_terms(empty)[-basis.size :])
    if dropped is not None and bk.any_true(lacks := xp.any(dropped, axis=0)):
        # About another origin, the terms that are kept would hold some of the dropped ones.
        solution = about(xp.where(lacks, 0.0, origin))
    if design.bounds is not None and not design.penalized:
        solution = _unless_unbounded_is_better(solution, task, whole, design, empty)
    return mark_unrepresentable(solution, basis, bk)
