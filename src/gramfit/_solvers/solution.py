"""What every solver returns, and the accuracy that it aims for."""

import enum
from typing import NamedTuple

import numpy as np

from gramfit._basis.polynomials import per_term
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace, compiled
from gramfit._passes.rows import Rows
from gramfit._status import Status
from gramfit._sums.factor import Factor
from gramfit._sums.scaling import Scaling, about_user_origin, unscale
from gramfit._types import Array
from gramfit.kernels._algebra import (
    apply,
    batch_first,
    dot_over_terms,
    finite_or_zero,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import whitener_of
from gramfit.kernels.normal_equations import solve_whitened

# A call with so few values in its designs takes about a millisecond by any method.
_SMALL_CALL = 2**14


class Stage(enum.IntEnum):
    """The work that a problem still needs. The driver takes the lowest first."""

    DONE = 0
    GUESSED = 1
    CHECK = 2
    """Its sums are not finite: the input is invalid, or it overflowed."""
    MEASURED = 3
    QR = 4
    DENOISE = 5
    DECOMPOSE = 6
    REFINE = 7


class Solution(NamedTuple):
    """The fits of B problems with p coefficients each, in their scaled units."""

    scaling: Scaling
    coef: Array
    """(p, B)"""
    whitener: Array
    """(r, p, B): W such that W'W is the covariance of `coef` for unit noise."""
    rss: Array
    tss: Array
    """The sum of squares of y, about its mean if there is an intercept."""
    n_obs: Array
    rank: Array
    status: Array
    method: Array
    pending: Array | None = None
    """The `Stage` that each problem waits for. None once all are done."""
    aliased: Array = None
    """(p, B): whether the data leave each coefficient, in the user's units, undetermined."""
    blind: Array = None
    """(p, B): a polynomial that is below 1 on rows like the fitted ones, and huge on others."""


class Goal(NamedTuple):
    """The largest estimated relative errors that let a problem stop climbing."""

    coef: float
    rss: float | None
    refinable: float
    """Past this error in the inverse Gram matrix, standard errors would suffer too."""
    thorough: bool

    @classmethod
    def usual(cls, bk: Backend) -> "Goal":
        """Aim for the contract."""
        return cls(max(1e-10, 64 * bk.eps), max(1e-8, 1e3 * bk.eps), 1e-7, thorough=False)

    @classmethod
    def for_call(cls, rows: Rows, basis: Basis) -> "Goal":
        """Aim for the contract, or higher where more digits cost no time worth saving."""
        eps = rows.bk.eps
        if rows.n_problems * rows.n_rows * basis.size <= _SMALL_CALL:
            return cls(max(1e-13, 64 * eps), max(1e-10, 1e3 * eps), 0.0, thorough=True)
        return cls.usual(rows.bk)


def recode(status: Array, condition: Array, value: int, bk: Backend) -> Array:
    """Set a code where `condition` holds."""
    return bk.xp.where(condition, int(value), status)


def code(value: int, bk: Backend) -> Array:
    """Return a method or a stage that every problem shares."""
    return bk.full((1,), int(value), bk.xp.int8)


def all_ok(bk: Backend) -> Array:
    """Return a status that every problem shares."""
    return bk.full((1,), int(Status.OK), bk.int_dtype)


def mark_empty(solution: Solution, bk: Backend) -> Solution:
    """Give problems with no rows their status, and NaN for an answer."""
    empty, nan, pending = solution.n_obs == 0, float("nan"), solution.pending
    return solution._replace(
        coef=bk.xp.where(empty, nan, solution.coef),
        rss=bk.xp.where(empty, nan, solution.rss),
        rank=recode(solution.rank, empty, 0, bk),
        status=recode(solution.status, empty, Status.NO_DATA, bk),
        pending=None if pending is None else recode(pending, empty, Stage.DONE, bk),
    )


@compiled
def user_coefficients(solution: Solution, *, basis: Basis, bk: Backend) -> Array:
    """Return the intercept and coefficients in the user's units: (1 + terms, B)."""
    scaling = solution.scaling
    shifted = about_user_origin(solution.coef, scaling, basis, bk)
    coef = unscale(shifted, scaling, scaling.y_scale, basis, bk)
    return bk.xp.concat([coef[:1, :] + scaling.y_center, coef[1:, :]])


@compiled
def _out_of_range(solution: Solution, *, narrow: bool, basis: Basis, bk: Backend) -> Array:
    xp, limits = bk.xp, np.finfo(np.float32) if narrow else bk.limits
    size = xp.abs(user_coefficients(solution, basis=basis, bk=bk))
    scaled = xp.abs(about_user_origin(solution.coef, solution.scaling, basis, bk))
    matters = scaled > 1e3 * bk.eps * xp.max(scaled, axis=0)
    vanished = xp.any((matters & (size < float(limits.tiny)))[1:, :], axis=0)
    return (vanished | ~xp.all(size <= float(limits.max), axis=0)) & (solution.n_obs > 0)


def mark_unrepresentable(
    solution: Solution, basis: Basis, bk: Backend, *, narrow: bool = False
) -> Solution:
    """Flag fits whose coefficients overflow or underflow in the user's units, or in float32."""
    # Unscaled sums were checked to be well within range.
    if solution.scaling.scale is None and not narrow:
        return solution
    lost = _out_of_range(solution, narrow=narrow, basis=basis, bk=bk)
    return solution._replace(status=recode(solution.status, lost, Status.INACCURATE, bk))


def penalty_weights(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    """Return the root of the ridge on each term about the user's origin: (1 + terms, B)."""
    xp = bk.xp
    weights = xp.sqrt(ridge)[None, :]
    if scaling.scale is not None:
        weights = weights / scaling.w_scale * per_term(1 / scaling.scale, basis, bk)
    is_term = bk.from_numpy(np.arange(1 + basis.n_terms) > 0)
    return xp.where(is_term[:, None] & (ridge > 0), weights, 0.0)


def penalty_root(scaling: Scaling, ridge: Array, basis: Basis, bk: Backend) -> Array:
    """Return P (p, p, B) such that |P coef|^2 is the ridge penalty in scaled units."""
    shift = about_user_origin(bk.eye(basis.size)[..., None], scaling, basis, bk)
    root = penalty_weights(scaling, ridge, basis, bk)[:, None, :] * shift
    return root[int(not basis.intercept) :, ...]


def inverse_trace(whitener: Array, squared_norms: Array, bk: Backend) -> Array:
    """Return the trace of the inverse Gram matrix of unit columns: (B,).

    It bounds the reciprocal of the smallest eigenvalue, and is close to it when that is small.
    """
    return dot_over_terms(sum_squares(whitener, bk.xp), squared_norms, bk.xp)


def near_rounding(
    trace: Array, squared_norms: Array, scaling: Scaling, rounding: Array, basis: Basis, bk: Backend
) -> Array:
    """Tell which designs might be dependent to within their input's rounding: (B,).

    This errs on the safe side: the decomposition that follows makes the ruling.
    """
    xp = bk.xp
    relative = rounding[: basis.n_features, None] ** 2
    if basis.intercept:
        spread = squared_norms[1 : 1 + basis.n_features, :] / squared_norms[0, :]
        relative = relative * (1 + scaling.offset**2 / spread)
    return ~(xp.sum(relative, axis=0) * trace * (16.0 * basis.degree**2) < 1)


def solve_with(whitener: Array, gradient: Array, xp: Namespace) -> tuple[Array, Array]:
    """Return W'W g (p, B) and |W g|^2 (B,)."""
    step, explained = solve_whitened(batch_first(whitener, xp), gradient.T, xp)
    return step.T, explained


@compiled
def factor_of(solution: Solution, *, bk: Backend) -> Factor:
    """Return the summary that an accurate full-rank fit with no ridge stands for."""
    factor = finite_or_zero(
        transposed(whitener_of(transposed(solution.whitener, bk.xp), bk.xp), bk.xp), bk.xp
    )
    coef, rss = finite_or_zero(solution.coef, bk.xp), finite_or_zero(solution.rss, bk.xp)
    return Factor(solution.scaling, factor, apply(factor, coef, bk.xp), rss, solution.n_obs)
