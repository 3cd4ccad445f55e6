"""Fitting part of a factor's terms, and a ridge on standardized features.

Terms that lack some of their divisors are not closed under a change of origin. But each is a sum
of the centred terms of the basis that holds them, so its column follows from that basis's factor.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gramfit._basis.origin import shift_terms
from gramfit._basis.polynomials import per_term
from gramfit._basis.terms import Basis, basis_for
from gramfit._devices import Backend
from gramfit._passes.records import copied, padded, pick
from gramfit._solvers.baselines import with_next_baselines
from gramfit._solvers.constant import centred_by_factor
from gramfit._solvers.driver import reduce_to_factor, solve
from gramfit._solvers.noise import noise_of
from gramfit._solvers.solution import Solution, mark_unrepresentable
from gramfit._solvers.task import Task
from gramfit._sums.centering import feature_shares
from gramfit._sums.columns import Range
from gramfit._sums.factor import Factor, restrict, with_columns
from gramfit._sums.merging import factor_deviations, factor_means
from gramfit._sums.scaling import Scaling
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import (
    apply,
    apply_transposed,
    finite_or_zero,
    product,
    safe_norm,
    transposed,
)


class Restriction(NamedTuple):
    """How a model differs from the plain fit of its basis."""

    chosen: Indices | None = None
    """The numbers of its terms, rising, if they are not all."""
    standardized: bool = False
    has_constant: bool = False
    """Whether a category's levels stand in for the intercept."""
    categories: tuple[range, ...] = ()
    """The indicators of each category for which any level could serve as the baseline."""

    @property
    def is_plain(self) -> bool:
        """Whether it does not differ."""
        return self.chosen is None and not self.standardized


def _movable(basis: Basis, chosen: Indices | None, bk: Backend) -> Array:
    """Tell which features (features, 1) span the same polynomials about any origin."""
    movable = np.full(basis.n_features, basis.intercept)
    if chosen is not None:
        for feature, terms, _, lowered in basis.occurrences:
            movable[feature] &= np.isin(lowered[np.isin(terms, chosen)], [0, *chosen]).all()
    return bk.from_numpy(movable[:, None])


def _in_units(factor: Factor, origin: Array, unit: Array, bk: Backend) -> Factor:
    """Return the same factor, as if the user's features had been (x - origin) / unit."""
    scaling, fine = factor.scaling, factor.resolution
    assert fine is not None
    extent = Range(*((end - origin) / unit for end in fine.x))
    center, scale = (scaling.center - origin) / unit, scaling.units(bk).x / unit
    return factor._replace(
        scaling=scaling._replace(center=center, scale=scale),
        resolution=fine._replace(x=extent, detail=fine.detail / unit),
    )


def _solve_plain(task: Task, whole: Factor, restriction: Restriction) -> Solution:
    task = task.on_factor(restrict(whole, task.basis, task.bk))
    return centred_by_factor(solve(task), task, whole, known=restriction.has_constant)


def _as_features(task: Task, whole: Factor, columns: Array, chosen: Indices) -> Factor:
    """Return the linear factor of some terms, given their centred `columns` (p, 1 + chosen, B)."""
    bk, xp, basis, scaling, fine = task.bk, task.bk.xp, task.basis, whole.scaling, whole.resolution
    assert fine is not None
    units, (low, high) = scaling.units(bk), fine.x
    reach = finite_or_zero(xp.maximum(high - scaling.center, scaling.center - low) / units.x, xp)
    edge = apply_transposed(xp.abs(columns), per_term(reach, basis, bk), xp)[1:, :]
    detail = 4 * bk.take(per_term(fine.detail / units.x / 4, basis, bk), chosen)
    # Only a ridge needs the terms' own units, which may overflow.
    scale = per_term(xp.ones_like(units.x) if task.ridge is None else units.x, basis, bk)
    center, scale = (
        bk.take(a, chosen) for a in (per_term(scaling.offset, basis, bk) * scale, scale)
    )
    return with_columns(whole, product(whole.upper, columns, xp), bk)._replace(
        scaling=Scaling(center, scaling.y_center, scale, units.y, units.w),
        sizes=apply_transposed(xp.abs(columns), whole.lengths(xp), xp),
        resolution=fine._replace(
            x=Range(center - edge * scale, center + edge * scale), detail=detail * scale
        ),
    )


def _solve_chosen(task: Task, whole: Factor, given: Array, restriction: Restriction) -> Solution:
    """Fit some terms as plain features. `given` (p, B) is the input's rounding in each column."""
    bk, xp, basis, chosen = task.bk, task.bk.xp, task.basis, restriction.chosen
    assert chosen is not None
    kept = slice(int(not basis.intercept), None)
    picked = bk.constant(np.arange(1 + basis.n_terms)[:, None] == np.r_[0, chosen])[..., None]
    shifted = shift_terms(
        bk.eye(1 + basis.n_terms)[..., None], whole.scaling.offset, basis=basis, bk=bk
    )
    raw = bk.take(transposed(shifted, xp), np.r_[0, chosen], 1)
    columns = bk.put(copied(raw, bk), (0, slice(1, None), ...), 0.0)
    sizes = safe_norm(product(whole.upper, raw, xp), xp)
    rounding = finite_or_zero(apply_transposed(xp.abs(columns), given, xp) / sizes, xp)[1:, :]
    linear = task._replace(basis=basis_for(len(chosen), 1, (), basis.intercept), rounding=rounding)
    found = _solve_plain(linear, _as_features(task, whole, columns, chosen), restriction)

    picked, scaling = picked[kept, kept, :], whole.scaling._replace(scale=whole.scaling.units(bk).x)
    back = columns if basis.intercept else picked
    center = scaling.center if basis.intercept else xp.zeros_like(scaling.center)
    dropped, user_coef = found.dropped, found.user_coef
    slopes = picked[int(basis.intercept) :, int(basis.intercept) :, :]
    return found._replace(
        scaling=found.scaling._replace(center=center, scale=scaling.scale),
        coef=apply(back, found.coef, xp),
        whitener=padded(product(found.whitener, transposed(back, xp), xp), basis.size, 0, bk),
        dropped=None if dropped is None else apply(picked, bk.floats(dropped), xp) > 0,
        blind=None if found.blind is None else apply(back, found.blind, xp),
        user_coef=None if user_coef is None else apply(slopes, user_coef, xp),
    )


def _standard_units(task: Task, whole: Factor) -> tuple[Array, Array]:
    """Return the features' means and deviations (features, B). A constant one keeps its unit."""
    bk, xp, basis = task.bk, task.bk.xp, task.basis
    if task.standard_rows is not None:
        basis = basis_for(basis.n_features, 1, (), True)
        plain = task._replace(given_rows=task.standard_rows, basis=basis)
        whole = reduce_to_factor(plain, for_merging=True)
    origin = finite_or_zero(factor_means(whole, basis, bk), xp)
    spread = factor_deviations(whole, basis, bk)
    return origin, xp.where(spread > 8 * bk.eps * xp.abs(origin), spread, 1.0)


def _solve_restricted(task: Task, whole: Factor, restriction: Restriction) -> Solution:
    bk, xp, basis, scaling = task.bk, task.bk.xp, task.basis, whole.scaling
    if restriction.is_plain:
        return _solve_plain(task, whole, restriction)
    full, movable = basis.with_constant, _movable(basis, restriction.chosen, bk)
    ridged = bk.full((1,), False, xp.bool) if task.ridge is None else task.ridge > 0
    origin, unit = xp.where(ridged, 0.0, scaling.center), bk.full((1, 1), 1.0)
    if restriction.standardized:
        origin, unit = _standard_units(task, whole)
    given = noise_of(whole, task.rounding, bk.full((1,), 0.0), full, bk).given

    def about(origin: Array) -> Solution:
        moved = _in_units(whole, xp.where(movable, origin, 0.0), unit, bk)
        if restriction.chosen is None:
            found = _solve_plain(task, moved, restriction)
        else:
            found = _solve_chosen(task, moved, given, restriction)
        center = scaling.center if basis.intercept else found.scaling.center
        units = found.scaling._replace(center=center, scale=scaling.units(bk).x)
        # A standardized ridge's own coefficients are not the user's.
        user_coef = None if restriction.standardized else found.user_coef
        return found._replace(scaling=units, user_coef=user_coef)

    solution = about(origin)
    if solution.dropped is not None and bk.any_true(lacks := xp.any(solution.dropped, axis=0)):
        # About another origin, the terms that are kept would hold some of the dropped ones.
        solution = about(xp.where(lacks, 0.0, origin))
    return mark_unrepresentable(solution, basis, bk)


def solve_whole(task: Task, whole: Factor, restriction: Restriction) -> Solution:
    """Fit a task by the factor of its basis and a constant."""
    return with_next_baselines(
        task,
        _solve_restricted(task, whole, restriction),
        restriction.categories,
        lambda: factor_means(whole, task.basis, task.bk),
        lambda ids: pick(whole, ids, task.bk),
        partial(_solve_restricted, restriction=restriction),
    )


def _whole_factor(task: Task) -> Factor:
    return reduce_to_factor(task._replace(basis=task.basis.with_constant), for_merging=True)


def solve_rows(task: Task, restriction: Restriction) -> Solution:
    """Fit rows that are at hand."""
    if not restriction.is_plain:
        return solve_whole(task, _whole_factor(task), restriction)._replace(pending=None)
    return with_next_baselines(
        task,
        solve(task),
        restriction.categories,
        lambda: feature_shares(task.rows),
        lambda ids: _whole_factor(task.select(ids)),
        partial(_solve_restricted, restriction=restriction),
    )
