"""What every solver returns."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, compiled
from gramfit._fusing.launch import fusable
from gramfit._passes.hosted import hosted
from gramfit._solvers.tolerances import IN_RANGE
from gramfit._status import Status
from gramfit._sums.factor import Factor
from gramfit._sums.scaling import Scaling, about_user_origin, unscale
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    batch_first,
    dot_over_terms,
    finite_or_zero,
    nonzero,
    product,
    stack_rows,
    sum_squares,
)
from gramfit.kernels.normal_equations import solve_whitened


class Stage(enum.IntEnum):
    """The work that a problem still needs."""

    DONE = 0
    GUESSED = enum.auto()
    """The normal equations, in a basis guessed from a sample."""
    CHECK = enum.auto()
    """A search of the rows, as the sums are not finite: the input is invalid, or it overflowed."""
    MEASURED = enum.auto()
    """The normal equations, in a basis fitted to all the rows."""
    REFINE = enum.auto()
    RECOUNT = enum.auto()
    """The residual sum of squares from the rows, as a formula for it cancelled."""
    EXTEND = enum.auto()
    """Refinement in extended precision."""
    QR = enum.auto()
    ELIMINATE = enum.auto()
    """A ruling on which terms are dependent."""
    UNWEIGHTED = enum.auto()
    """The same ruling without the weights, which cannot change it but can obscure it."""
    DUAL = enum.auto()
    """The normal equations of the rows, which are fewer than the terms."""
    LEAST_NORM = enum.auto()
    """The same problem, if its rows may be dependent."""


class LevelInverse(NamedTuple):
    """The inverse Cholesky factor of a design with fixed effects. A level's row has one entry."""

    rows: Array
    """(k, p, 1): a row for each of the other terms."""
    diagonal: Array
    """(p, 1): the entry of each level's row, and 0 for the other terms."""

    def spelled_out(self, bk: Backend) -> Array:
        """Return the whole matrix (p, p, 1)."""
        whole = bk.eye(self.diagonal.shape[0])[..., None] * self.diagonal
        others = np.flatnonzero(bk.to_numpy(self.diagonal[:, 0]) == 0)
        return bk.put_along(whole, others, self.rows, 0)


class Collinearity(NamedTuple):
    """The terms that depend on earlier ones. Every field is None if there are none."""

    dropped: Array | None = None
    """(p, B)"""
    alias_map: Array | None = None
    """(p, p, B): F such that `coef + F coef` contains none of the user's dropped terms."""
    null_vector: Array | None = None
    """(p, B): a polynomial that is below 1 on rows like the fitted ones, and huge on others."""
    aliased: Array | None = None
    """(p, B): coefficients with a value but no standard error, as in files of format version 1."""


class RobustErrors(NamedTuple):
    """A covariance that does not assume independent noise of constant variance."""

    sandwich: Array | None = None
    """(r, p, B): S such that S'S is the covariance of `coef`."""
    unestimable: Array | None = None
    """(p, B): a polynomial u. The residuals say nothing of c'coef if |c'u| exceeds |W c|."""
    n_clusters: Array | None = None


class Outliers(NamedTuple):
    """What a robust loss found."""

    robust_scale: Array | None = None
    """The deviation of the noise in the user's units, where `rss` does not give it."""
    bounds: Array | None = None
    """(2, B): the least and greatest weighted residuals that are no outliers."""
    problem_ids: Array | None = None
    """Each problem's place in the fit, by which the rows that it clipped are known."""


class UserCoefficients(NamedTuple):
    """Coefficients (terms, B) in the user's units, where converting `coef` would lose digits."""

    user_coef: Array | None = None
    """A ridge's coefficients, or 0 where `coef` gives them well."""
    constrained_coef: Array | None = None
    """Those under a lasso or bounds, whose zeros and active bounds are exact."""


class Solution(NamedTuple):
    """The fits of B problems with p coefficients each, in their scaled units."""

    scaling: Scaling
    coef: Array
    """(p, B)"""
    inv_cholesky: Array
    """(r, p, B): W such that W'W is the covariance of `coef` for unit noise.

    It is a `LevelInverse` only if the task has `may_absorb` set.
    """
    rss: Array
    tss: Array
    """The sum of squares of y, about its mean if there is an intercept."""
    n_obs: Array
    rank: Array
    status: Array
    method: Array
    pending: Array | None = None
    """The `Stage` that each problem waits for, or `DONE`. A finished fit has None."""
    factor: Factor | None = None
    centred: Array | None = None
    """Where `tss` is about the mean even with no intercept."""
    log_weights: Array | None = None
    """(2, B): the sums of the logarithms of the weights, and of their squares."""
    empty_levels: Array | None = None
    """(levels of all categories, B): those that a problem has no rows of."""
    collinear: Collinearity = Collinearity()
    robust: RobustErrors = RobustErrors()
    outliers: Outliers = Outliers()
    exact: UserCoefficients = UserCoefficients()

    @property
    def undetermined(self) -> Array | None:
        """(p, B): the coefficients that have no standard error."""
        return self.collinear.dropped if self.collinear.aliased is None else self.collinear.aliased

    def without_aliases(self, coef: Array, xp: Namespace) -> Array:
        """Apply the alias map to coefficients (p, [k,] B)."""
        if self.collinear.alias_map is None:
            return coef
        return coef + (apply if coef.ndim == 2 else product)(self.collinear.alias_map, coef, xp)


def recode(status: Array, condition: Array, value: int, bk: Backend) -> Array:
    """Set a code where `condition` holds."""
    return bk.xp.where(condition, int(value), status)


def code(value: int, bk: Backend) -> Array:
    """Return a method or a stage that every problem shares."""
    return bk.full((1,), int(value), bk.xp.int8)


def all_ok(bk: Backend) -> Array:
    """Return a status that every problem shares."""
    return bk.full((1,), int(Status.OK), bk.int_dtype)


def mark_empty(solution: Solution, bk: Backend, min_obs: Array = 1) -> Solution:
    """Give problems with too few rows their status, and NaN for an answer."""
    empty, nan, pending = solution.n_obs < min_obs, float("nan"), solution.pending
    return solution._replace(
        coef=bk.xp.where(empty, nan, solution.coef),
        rss=bk.xp.where(empty, nan, solution.rss),
        rank=recode(solution.rank, empty, 0, bk),
        status=recode(solution.status, empty, Status.NO_DATA, bk),
        pending=None if pending is None else recode(pending, empty, Stage.DONE, bk),
        collinear=solution.collinear._replace(
            dropped=None
            if solution.collinear.dropped is None
            else solution.collinear.dropped & ~empty
        ),
    )


def with_dropped(
    solution: Solution,
    dropped: Array,
    squares: Array,
    gram_times: Callable[[Array], Array],
    bk: Backend,
) -> Solution:
    """Record the dropped terms, given the columns' squared norms and their Gram matrix."""
    xp = bk.xp
    rank = solution.rank - xp.sum(xp.astype(dropped, bk.int_dtype), axis=0, dtype=bk.int_dtype)
    # A random sum of the dropped terms, less what the others explain, vanishes on the rows.
    lengths = xp.sqrt(nonzero(squares, xp))
    random = bk.constant(np.random.default_rng(0).uniform(0.5, 1.5, (dropped.shape[0], 1)))
    null_vector = xp.where(dropped, random / lengths, 0.0)
    for _ in range(2):
        null_vector = (
            null_vector - solve_with(solution.inv_cholesky, gram_times(null_vector), xp)[0]
        )
    left = xp.abs(dot_over_terms(null_vector, gram_times(null_vector), xp))
    noise = xp.sqrt(left + 16 * bk.eps * sum_squares(null_vector * lengths, xp))
    return solution._replace(
        rank=rank,
        status=recode(solution.status, xp.any(dropped, axis=0), Status.RANK_DEFICIENT, bk),
        collinear=solution.collinear._replace(
            dropped=dropped, null_vector=finite_or_zero(null_vector / noise, xp)
        ),
    )


def user_coefficients(solution: Solution, *, basis: Basis, bk: Backend) -> Array:
    """Return the intercept and coefficients in the user's units: (1 + terms, B).

    Those of dropped terms are 0.
    """
    # Without the matrices, what is left of a few problems is small enough for the host.
    bare = solution._replace(
        inv_cholesky=None,
        factor=None,
        rss=None,
        tss=None,
        robust=solution.robust._replace(sandwich=None),
    )
    return _user_coefficients(bare, basis=basis, bk=bk)


@fusable
@hosted
@compiled
def _user_coefficients(solution: Solution, *, basis: Basis, bk: Backend) -> Array:
    scaling = solution.scaling
    shifted = about_user_origin(solution.without_aliases(solution.coef, bk.xp), scaling, basis, bk)
    coef = unscale(shifted, scaling, basis, bk)
    if solution.collinear.dropped is not None:
        coef = bk.xp.where(with_constant(solution.collinear.dropped, basis, bk), 0.0, coef)
    first = coef[:1, :] + scaling.y_center if basis.intercept else bk.xp.zeros_like(coef[:1, :])
    slopes = coef[1:, :]
    if solution.exact.user_coef is not None:
        known = (solution.exact.user_coef != 0) & bk.xp.isfinite(slopes)
        change = bk.only_derivative(slopes) if bk.tracks_gradient else 0.0
        slopes = bk.xp.where(known, solution.exact.user_coef + change, slopes)
    if solution.exact.constrained_coef is not None:
        slopes = bk.xp.where(
            bk.xp.isnan(solution.coef[0, :]), slopes, solution.exact.constrained_coef
        )
    return stack_rows([first, slopes], bk.xp)


@compiled
def _may_leave_range(solution: Solution, *, basis: Basis, bk: Backend) -> Array:
    """Tell whether going to the user's units could move some coefficient by very many bits."""
    xp, scaling, units = bk.xp, solution.scaling, solution.scaling.units(bk)
    sizes = [
        units.x,
        1 / units.x,
        scaling.offset,
        *(part for part in scaling.shape if part is not None),
    ]
    bits = sum(xp.log2(2 + xp.max(xp.abs(size))) for size in sizes if math.prod(size.shape))
    bits = bits * basis.degree + xp.max(xp.abs(xp.log2(units.y)))
    spoilt = ~xp.all(xp.isfinite(solution.coef), axis=0) & (solution.n_obs > 0)
    return ~(bits < (1 - IN_RANGE) * bk.limits.maxexp) | xp.any(spoilt)


@compiled
def _out_of_range(solution: Solution, *, narrow: bool, basis: Basis, bk: Backend) -> Array:
    xp, limits = bk.xp, np.finfo(np.float32) if narrow else bk.limits
    size = xp.abs(user_coefficients(solution, basis=basis, bk=bk))
    scaled = xp.abs(about_user_origin(solution.coef, solution.scaling, basis, bk))
    matters = scaled > 1e3 * bk.eps * xp.max(scaled, axis=0)
    if solution.collinear.dropped is not None:
        matters = matters & ~with_constant(solution.collinear.dropped, basis, bk)
    vanished = xp.any((matters & (size < float(limits.tiny)))[1:, :], axis=0)
    has_fit = (solution.n_obs > 0) & (solution.status != int(Status.NO_DATA))
    return (vanished | ~xp.all(size <= float(limits.max), axis=0)) & has_fit


def mark_unrepresentable(
    solution: Solution, basis: Basis, bk: Backend, *, narrow: bool = False
) -> Solution:
    """Flag fits whose coefficients overflow or underflow in the user's units, or in float32."""
    # Unscaled sums of the normal equations were checked to be well within range.
    unscaled = solution.scaling.scale is None
    if not narrow and (unscaled or not bk.to_numpy(_may_leave_range(solution, basis=basis, bk=bk))):
        return solution
    lost = _out_of_range(solution, narrow=narrow, basis=basis, bk=bk)
    return solution._replace(status=recode(solution.status, lost, Status.INACCURATE, bk))


def solve_with(inv_cholesky: Array, gradient: Array, xp: Namespace) -> tuple[Array, Array]:
    """Return W'W g (p, B) and |W g|^2 (B,)."""
    if isinstance(inv_cholesky, LevelInverse):
        step, explained = solve_with(inv_cholesky.rows, gradient, xp)
        by_level = inv_cholesky.diagonal * gradient
        return step + inv_cholesky.diagonal * by_level, explained + sum_squares(by_level, xp)
    step, explained = solve_whitened(batch_first(inv_cholesky, xp), gradient.T, xp)
    return step.T, explained


@compiled
def factor_of(solution: Solution, *, bk: Backend) -> Factor:
    """Return the factor that an accurate fit with no ridge stands for."""
    assert solution.factor is not None
    xp, factor = bk.xp, solution.factor
    return factor._replace(
        qty=apply(factor.upper, finite_or_zero(solution.coef, xp), xp),
        rss=finite_or_zero(solution.rss, xp),
        dependent=solution.collinear.dropped,
    )
