"""Statistics of a fit, for independent normal noise whose variance is inverse to the weight.

Results have the batch flattened on their last axis. Call these inside the backend's scope.
"""

import numbers
from typing import Any

import numpy as np

from gramfit._basis.origin import shift_coefficients
from gramfit._basis.polynomials import with_constant
from gramfit._devices import Backend
from gramfit._model.fitted import Fitted, dropped_terms
from gramfit._solvers.solution import user_coefficients
from gramfit._sums.scaling import about_user_origin, unscale
from gramfit._types import Array
from gramfit.kernels._algebra import safe_norm, stack_rows, transposed

_NAN = float("nan")


def explained_share(rss: Array, tss: Array, bk: Backend) -> Array:
    """Return R². A constant y gives 1 if it is fitted exactly and 0 if not."""
    return bk.xp.where((tss == 0) & (rss >= 0), bk.floats(rss == 0), 1 - rss / tss)


def degrees_of_freedom(fitted: Fitted) -> Array:
    """Return the residual degrees of freedom, or NaN where there are none."""
    left = fitted.bk.floats(fitted.solution.n_obs - fitted.solution.rank)
    return fitted.bk.xp.where(left > 0, left, _NAN)


def residual_std(fitted: Fitted) -> Array:
    """Return the deviation of a row of weight 1, in the user's units."""
    units = fitted.solution.scaling.units(fitted.bk)
    variance = fitted.solution.rss / degrees_of_freedom(fitted)
    return fitted.bk.xp.sqrt(variance) * units.w * units.y


def scaled_noise(fitted: Fitted) -> Array:
    """Return the scaled deviation behind standard errors. A ridge's bias leaves them undefined."""
    bk = fitted.bk
    noise = bk.xp.sqrt(fitted.solution.rss / degrees_of_freedom(fitted))
    if fitted.ridge is None:
        return noise
    return bk.xp.where(bk.from_numpy(fitted.ridge > 0), _NAN, noise)


def _in_user_terms(values: Array, fitted: Fitted) -> Array:
    """Move polynomials (1 + terms, k, B) to each problem's own baselines, and dates to 1970."""
    bk, schema = fitted.bk, fitted.schema
    for pair in change.moves if (change := fitted.rebased) else ():
        first, direction = (bk.constant(part)[:, None, :] for part in pair)
        values = values - direction * bk.xp.sum(first * values, axis=0)
    if schema.origins and fitted.basis.n_features:
        origins = np.repeat(schema.origins, [column.width for column in schema.spelled_out()])
        values = shift_coefficients(
            values, bk.constant(-origins[:, None]), basis=fitted.basis, bk=bk
        )
    return values


def finite_coefficients(fitted: Fitted) -> Array:
    """Return the intercept and the coefficients (1 + terms, B), with 0 for dropped terms."""
    coef = user_coefficients(fitted.solution, basis=fitted.basis, bk=fitted.bk)
    is_final = fitted.lacking is None and not fitted.schema.origins
    return coef if is_final else _in_user_terms(coef[:, None, :], fitted)[:, 0, :]


def _unless_dropped(values: Array, fitted: Fitted) -> Array:
    if fitted.solution.dropped is None and fitted.lacking is None:
        return values
    terms = fitted.bk.xp.where(dropped_terms(fitted), _NAN, values[1:, :])
    return stack_rows([values[:1, :], terms], fitted.bk.xp)


def reported_coefficients(fitted: Fitted) -> Array:
    """Return the intercept and the coefficients (1 + terms, B), with NaN for dropped terms."""
    return _unless_dropped(finite_coefficients(fitted), fitted)


def standard_errors(fitted: Fitted) -> Array:
    """Return the standard errors of the intercept and the coefficients: (1 + terms, B)."""
    bk, xp, basis, solution = fitted.bk, fitted.bk.xp, fitted.basis, fitted.solution
    scaling = solution.scaling
    rows = about_user_origin(
        solution.folded(transposed(solution.whitener, xp), xp), scaling, basis, bk
    )
    if fitted.lacking is None and not fitted.schema.origins:
        errors = unscale(
            safe_norm(transposed(rows, xp), xp) * scaled_noise(fitted), scaling, basis, bk
        )
    else:
        units = unscale(bk.full((1 + basis.n_terms, 1), 1.0), scaling, basis, bk)
        rows = _in_user_terms(rows * units[:, None, :], fitted)
        norms = safe_norm(transposed(rows, xp), xp)
        errors = xp.where(norms == 0, _NAN, norms) * scaled_noise(fitted)
    if solution.aliased is not None:
        errors = xp.where(with_constant(solution.aliased, basis, bk), _NAN, errors)
    errors = _unless_dropped(errors, fitted)
    return errors if basis.intercept else bk.put(errors, (0, ...), _NAN)


def two_sided_p(t_values: Any, freedom: Any) -> Any:
    """Return the p-values of t statistics, on the host."""
    from scipy.special import stdtr

    return 2 * stdtr(freedom, -np.abs(t_values))


def p_values(fitted: Fitted) -> Array:
    """Return the p-values of the intercept and the coefficients: (1 + terms, B)."""
    bk = fitted.bk
    t = finite_coefficients(fitted) / standard_errors(fitted)
    return bk.constant(two_sided_p(bk.to_numpy(t), bk.to_numpy(degrees_of_freedom(fitted))))


def quantile(fitted: Fitted, level: float) -> Array:
    """Return how many standard errors each side an interval of this level spans: (B,)."""
    if not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, as 0.95 does, but it is {level!r}.")
    from scipy.special import stdtrit

    # The quantile is slow, and a batch has few distinct degrees of freedom.
    distinct, places = np.unique(
        fitted.bk.to_numpy(degrees_of_freedom(fitted)), return_inverse=True
    )
    return fitted.bk.constant(-stdtrit(distinct, (1 - level) / 2)[places])
