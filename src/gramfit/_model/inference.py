"""Statistics of a fit, for independent normal noise whose variance is inverse to the weight.

Results have the batch flattened on their last axis. Call these inside the backend's scope.
"""

import numbers
from typing import Any

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._devices import Backend
from gramfit._model.fitted import Fitted
from gramfit._solvers.solution import user_coefficients
from gramfit._sums.scaling import about_user_origin, unscale
from gramfit._types import Array
from gramfit.kernels._algebra import safe_norm, transposed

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


def reported_coefficients(fitted: Fitted) -> Array:
    """Return the intercept and the coefficients (1 + terms, B), with NaN for dropped terms."""
    bk, basis, dropped = fitted.bk, fitted.basis, fitted.solution.dropped
    coef = user_coefficients(fitted.solution, basis=basis, bk=bk)
    return coef if dropped is None else bk.xp.where(with_constant(dropped, basis, bk), _NAN, coef)


def standard_errors(fitted: Fitted) -> Array:
    """Return the standard errors of the intercept and the coefficients: (1 + terms, B)."""
    bk, basis, solution = fitted.bk, fitted.basis, fitted.solution
    scaling = solution.scaling
    rows = about_user_origin(
        solution.folded(transposed(solution.whitener, bk.xp), bk.xp), scaling, basis, bk
    )
    scaled = safe_norm(transposed(rows, bk.xp), bk.xp) * scaled_noise(fitted)
    errors = unscale(scaled, scaling, basis, bk)
    if solution.undetermined is not None:
        errors = bk.xp.where(with_constant(solution.undetermined, basis, bk), _NAN, errors)
    return errors if basis.intercept else bk.put(errors, (0, ...), _NAN)


def two_sided_p(t_values: Any, freedom: Any) -> Any:
    """Return the p-values of t statistics, on the host."""
    from scipy.special import stdtr

    return 2 * stdtr(freedom, -np.abs(t_values))


def p_values(fitted: Fitted) -> Array:
    """Return the p-values of the intercept and the coefficients: (1 + terms, B)."""
    bk = fitted.bk
    t = user_coefficients(fitted.solution, basis=fitted.basis, bk=bk) / standard_errors(fitted)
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
