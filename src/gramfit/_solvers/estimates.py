"""Error estimates that several methods share."""

import numpy as np

from gramfit._basis.polynomials import per_term, with_crossed
from gramfit._basis.terms import Basis
from gramfit._devices import Backend, Namespace
from gramfit._passes.records import copied, pick
from gramfit._solvers.tolerances import COEFFICIENTS, DIGITS, Goal
from gramfit._sums.rounding import RANDOM_ROUNDING, SummationError
from gramfit._sums.scaling import Scaling, about_user_origin, penalty_weights
from gramfit._sums.whitening import unmixing
from gramfit._types import Array, Selection
from gramfit.kernels._algebra import apply, finite_or_zero, safe_norm, sum_squares

# A refinement can win a digit only where sums and condition together cost this many units of eps.
_WORTH_REFINING = 16
# A coefficient with a larger relative error is zero, and has no digits to keep.
_ZERO = 1e-3


def inflation(inv_cholesky: Array, squared_norms: Array, xp: Namespace) -> Array:
    """Return the diagonal (p, B) of the inverse Gram matrix of unit columns.

    Its sum bounds the reciprocal of the smallest eigenvalue, and is close to it when that is small.
    """
    return sum_squares(inv_cholesky, xp) * squared_norms


def feature_noise(
    scaling: Scaling, squares: Array, rounding: Array, basis: Basis, bk: Backend, floor: Array = 0.0
) -> Array:
    """Return the input's rounding (features, B), relative to each term of degree 1.

    `squares` (p, B) are the columns' squared norms, and `floor` is the least spread of a feature.
    """
    xp, shape, index = bk.xp, scaling.shape, basis.crossed_index
    first = int(basis.intercept)
    terms = squares[first : first + basis.n_features, :]
    own, origin = terms, scaling.offset
    if shape.is_plain:
        farness = (
            origin * origin / (terms / squares[0, :] + floor**2) if basis.intercept else 0.0 * terms
        )
        return rounding * xp.sqrt(1 + xp.where(terms > 0, farness, 0.0))
    if shape.nodes is not None and shape.stretch is not None:
        own = with_crossed(terms, bk.take(terms, index) / shape.stretch[0, ...] ** 2, basis, bk)
        origin = with_crossed(origin, bk.take(origin, index) + shape.nodes[0, ...], basis, bk)
    spread = own
    if shape.mixing is not None:
        unmixed = apply(unmixing(shape, basis, bk) ** 2, bk.take(own, index), xp)
        spread = with_crossed(own, unmixed, basis, bk)
    noise = rounding**2 * spread
    if basis.intercept:
        noise = noise * (1 + origin**2 / (spread / squares[0, :] + floor**2))
    if shape.mixing is not None:
        whitening = shape.whitening(len(basis.crossed), bk)
        mixed = apply(whitening**2, finite_or_zero(bk.take(noise, index), xp), xp)
        noise = with_crossed(noise, mixed, basis, bk)
    return xp.sqrt(finite_or_zero(noise / own, xp))


def may_be_dependent(trace: Array, noise: Array, basis: Basis, xp: Namespace) -> Array:
    """Tell which designs might be dependent to within their input's rounding: (B,).

    This errs on the safe side. Elimination makes the ruling.
    """
    return ~(sum_squares(noise, xp) * trace * (16.0 * basis.degree**2) < 1)


def lacks_digits(
    coef: Array, errors: Array, scaling: Scaling, tolerance: float, basis: Basis, bk: Backend
) -> Array:
    """Tell where a quarter of the user's coefficients miss `tolerance`: (B,).

    `errors` (p, B) are those of the scaled coefficients. The move to the user's origin adds them
    up, while the coefficients themselves may cancel.
    """
    xp, opposed = bk.xp, scaling.without_cancellation(bk.xp)
    user = about_user_origin(coef, scaling, basis, bk)
    constant = scaling.y_center if scaling.y_scale is None else scaling.y_center / scaling.y_scale
    user = xp.concat([user[:1, :] + constant, user[1:, :]])
    relative = about_user_origin(errors, opposed, basis, bk) / xp.abs(user)
    missed = xp.sum(bk.floats((relative > tolerance) & (relative < _ZERO)), axis=0)
    return 4 * missed >= basis.size


def gains_by_refining(
    coef: Array,
    inflated: Array,
    summation: SummationError,
    scaling: Scaling,
    basis: Basis,
    bk: Backend,
) -> Array:
    """Tell where the user's coefficients lack digits that a pass over the rows would give."""
    xp, entry_error = bk.xp, summation.likely
    costly = entry_error * xp.sum(inflated, axis=0) > _WORTH_REFINING * basis.size
    if scaling.shape.nodes is not None:
        # A Newton basis is as well conditioned as any, which leaves only the sums to blame.
        costly = costly & (entry_error > RANDOM_ROUNDING)
    # Correlated features pass their errors to each other, which this estimate leaves out.
    tolerance = DIGITS / 8 if basis.is_linear else DIGITS

    # On few values the last digits are often exact, and so worth a pass. Elsewhere the contract is.
    ease = summation.may_repeat + (1 - summation.may_repeat) * (DIGITS / COEFFICIENTS)

    def misses_digits(ids: Selection) -> Array:
        own, factors, units = pick((coef, entry_error * bk.eps * ease * inflated, scaling), ids, bk)
        return lacks_digits(own, factors * xp.abs(own), units, tolerance, basis, bk)

    if not (bk.on_host and bk.mutable):
        return costly & misses_digits(range(coef.shape[-1]))
    # On the host it costs nothing to look, and to work on those few problems alone.
    if not xp.any(costly):
        return costly
    if coef.shape[-1] == 1:
        return misses_digits(range(1))
    costly = copied(xp.broadcast_to(costly, coef.shape[-1:]), bk)
    ids = np.flatnonzero(bk.to_numpy(costly))
    return bk.put_along(costly, ids, misses_digits(ids), -1)


def ridge_coefficients_cancel(coef: Array, scaling: Scaling, basis: Basis, bk: Backend) -> Array:
    """Tell where rounding the scaled coefficients spoils the user's, in a ridge's own norm."""
    xp = bk.xp
    if not basis.crossed:
        return bk.full((1,), False, xp.bool)
    weights = penalty_weights(scaling, bk.full((1,), 1.0), basis, bk)
    user, reach = (
        sum_squares(weights * about_user_origin(values, units, basis, bk), xp)
        for values, units in ((coef, scaling), (xp.abs(coef), scaling.without_cancellation(xp)))
    )
    return bk.eps**2 * reach > Goal.usual(bk).coef ** 2 * user


def relative_change(
    coef: Array, other: Array, scaling: Scaling, basis: Basis, bk: Backend
) -> Array:
    """Compare two sets of scaled coefficients as the user's, each weighed by its term's size."""
    xp = bk.xp
    weights = per_term(xp.abs(scaling.offset) + 1, basis, bk)
    user, change = (
        about_user_origin(c, scaling, basis, bk) * weights for c in (coef, other - coef)
    )
    return finite_or_zero(safe_norm(change, xp) / safe_norm(user, xp), xp)
