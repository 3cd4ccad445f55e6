"""Statistics of a fit.

Results have the batch flattened on their last axis. Call these inside the backend's scope.
"""

import math
import numbers
from typing import Any

import numpy as np

from gramfit._basis.origin import shift_coefficients
from gramfit._basis.polynomials import with_constant
from gramfit._devices import Backend
from gramfit._model.fitted import Fitted, dropped_terms
from gramfit._solvers.solution import LevelInverse, user_coefficients
from gramfit._status import Method
from gramfit._sums.scaling import about_user_origin, unscale
from gramfit._types import Array
from gramfit.kernels._algebra import nonzero, product, safe_norm, stack_rows, transposed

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
    if (scale := fitted.solution.outliers.robust_scale) is not None:
        return fitted.bk.xp.where(
            (degrees_of_freedom(fitted) > 0) & (fitted.solution.rss >= 0), scale, _NAN
        )
    units = fitted.solution.scaling.units(fitted.bk)
    variance = fitted.solution.rss / degrees_of_freedom(fitted)
    return fitted.bk.xp.sqrt(variance) * units.w * units.y


def residual_squares_of(fitted: Fitted) -> Array:
    """Return the weighted residual sum of squares, in the user's units."""
    units = fitted.solution.scaling.units(fitted.bk)
    return fitted.solution.rss * (units.w * units.y) * (units.w * units.y)


def _unless_biased(values: Array, fitted: Fitted) -> Array:
    """Give NaN where a penalty or a bound leaves standard errors and likelihoods undefined."""
    if fitted.solution.exact.constrained_coef is not None:
        values = fitted.bk.xp.where(fitted.solution.method == int(Method.ACTIVE_SET), _NAN, values)
    if fitted.ridge is None:
        return values
    return fitted.bk.xp.where(fitted.bk.from_numpy(fitted.ridge > 0), _NAN, values)


def information_criterion(fitted: Fitted, *, bayesian: bool) -> Array:
    """Return -2 log-likelihood, plus 2 or log(rows) for each coefficient."""
    bk, xp, solution = fitted.bk, fitted.bk.xp, fitted.solution
    units, n_obs = solution.scaling.units(bk), bk.floats(solution.n_obs)
    log_variance = xp.log(solution.rss / n_obs) + 2 * (xp.log(units.w) + xp.log(units.y))
    if solution.outliers.robust_scale is not None:
        return xp.full_like(solution.rss, _NAN)
    deviance = n_obs * (log_variance + 1 + math.log(2 * math.pi))
    deviance = deviance if solution.log_weights is None else deviance - solution.log_weights[0, :]
    return _unless_biased(
        deviance + (xp.log(n_obs) if bayesian else 2) * bk.floats(solution.rank), fitted
    )


def scaled_noise(fitted: Fitted) -> Array:
    """Return the scaled deviation of a row whose scaled weight is 1."""
    bk, solution = fitted.bk, fitted.solution
    noise = bk.xp.sqrt(solution.rss / degrees_of_freedom(fitted))
    units = solution.scaling.units(bk)
    if solution.outliers.robust_scale is not None:
        noise = residual_std(fitted) / units.w / units.y
    if fitted.errors == "known":
        noise = bk.xp.where(bk.xp.isnan(solution.rss), _NAN, 1 / units.w / units.y)
    return _unless_biased(noise, fitted)


def covariance_root(fitted: Fitted) -> tuple[Array, Array]:
    """Return S (r, p, B) and s (B,), such that the scaled coefficients' covariance is s² S'S."""
    solution = fitted.solution
    if solution.robust.sandwich is None:
        return solution.inv_cholesky, scaled_noise(fitted)
    return solution.robust.sandwich, _unless_biased(
        fitted.bk.xp.where(fitted.bk.xp.isnan(solution.rss), _NAN, fitted.bk.constant(1.0)), fitted
    )


def reference_freedom(fitted: Fitted) -> Array:
    """Return the degrees of freedom (B,) of every t and F test. Infinity gives the normal."""
    bk, n_clusters = fitted.bk, fitted.solution.robust.n_clusters
    if fitted.errors in ("known", "Huber"):
        return bk.full((1,), math.inf)
    if n_clusters is None:
        return degrees_of_freedom(fitted)
    return bk.xp.where(n_clusters > 1, n_clusters - 1, _NAN)


def common_weight(fitted: Fitted) -> Array:
    """Return the weight (B,) that all of a problem's rows had, or NaN if they differed."""
    bk, xp, logs = fitted.bk, fitted.bk.xp, fitted.solution.log_weights
    if logs is None:
        return bk.full((1,), 1.0)
    # A file of format version 1 does not record its weights.
    means = xp.where(xp.isnan(logs), 0.0, logs) / nonzero(bk.floats(fitted.solution.n_obs), xp)
    mean, square = means[0, :], means[1, :]
    is_equal = square - mean * mean <= bk.eps**0.75 * (1 + mean * mean)
    return xp.where(is_equal, xp.exp(mean), _NAN)


def _in_user_terms(values: Array, fitted: Fitted) -> Array:
    """Move the origin of the dates in polynomials (1 + terms, k, B) to 1970."""
    bk, schema = fitted.bk, fitted.schema
    if schema.origins and fitted.basis.n_features:
        origins = np.repeat(schema.origins, [column.width for column in schema.spelled_out()])
        values = shift_coefficients(
            values, bk.constant(-origins[:, None]), basis=fitted.basis, bk=bk
        )
    return values


def finite_coefficients(fitted: Fitted) -> Array:
    """Return the intercept and the coefficients (1 + terms, B), with 0 for dropped terms."""
    coef = user_coefficients(fitted.solution, basis=fitted.basis, bk=fitted.bk)
    is_final = not fitted.schema.origins
    return fitted.reported(coef if is_final else _in_user_terms(coef[:, None, :], fitted)[:, 0, :])


def _unless_dropped(values: Array, fitted: Fitted) -> Array:
    if fitted.solution.collinear.dropped is None and fitted.solution.empty_levels is None:
        return values
    terms = fitted.bk.xp.where(dropped_terms(fitted), _NAN, values[1:, :])
    return stack_rows([values[:1, :], terms], fitted.bk.xp)


def reported_coefficients(fitted: Fitted) -> Array:
    """Return the intercept and the coefficients (1 + terms, B), with NaN for dropped terms."""
    return _unless_dropped(finite_coefficients(fitted), fitted)


def slopes_as_solved(fitted: Fitted) -> Array | None:
    """Return the coefficients (terms, B) if they need no work. Centring leaves a plane's slopes."""
    solution = fitted.solution
    changes = [solution.scaling.scale, solution.collinear.dropped, solution.exact.user_coef]
    changes += [solution.exact.constrained_coef, solution.empty_levels, fitted.term_indices]
    if fitted.basis.crossed or not fitted.bk.mutable or any(part is not None for part in changes):
        return None
    return solution.coef[int(fitted.basis.intercept) :, :]


def in_user_units(polynomials: Array, fitted: Fitted) -> Array:
    """Return the user's coefficients (1 + terms, k, B) for scaled polynomials (p, k, B)."""
    bk, basis, scaling = fitted.bk, fitted.basis, fitted.solution.scaling
    units = unscale(bk.full((1 + basis.n_terms, 1), 1.0), scaling, basis, bk)
    return _in_user_terms(
        about_user_origin(polynomials, scaling, basis, bk) * units[:, None, :], fitted
    )


def sizes_in_user_terms(polynomials: Array, fitted: Fitted) -> Array:
    """Return each user's coefficient's norm (1 + terms, B) over scaled polynomials (p, k, B)."""
    xp = fitted.bk.xp
    return safe_norm(transposed(in_user_units(polynomials, fitted), xp), xp)


def unestimable_terms(fitted: Fitted) -> Array:
    """Mark the coefficients (1 + terms, B) whose variance the residuals cannot estimate."""
    bk, solution = fitted.bk, fitted.solution
    if solution.robust.unestimable is None:
        return fitted.reported(bk.full((1 + fitted.basis.n_terms, 1), False, bk.xp.bool))
    unseen, classic = (
        sizes_in_user_terms(solution.without_aliases(polynomials, bk.xp), fitted)
        for polynomials in (
            solution.robust.unestimable[:, None, :],
            transposed(solution.inv_cholesky, bk.xp),
        )
    )
    return _unless_dropped(fitted.reported(unseen), fitted) > fitted.reported(classic)


def _errors_and_directions(fitted: Fitted) -> tuple[Array, Array]:
    """Return standard errors, and vectors (1 + terms, r, B) whose cosines are the correlations."""
    bk, xp, basis, solution = fitted.bk, fitted.bk.xp, fitted.basis, fitted.solution
    root, noise = covariance_root(fitted)
    rows = solution.without_aliases(transposed(root, xp), xp)
    if solution.empty_levels is None and not fitted.schema.origins:
        rows = about_user_origin(rows, solution.scaling, basis, bk)
        norms = safe_norm(transposed(rows, xp), xp)
        # A term above a problem's own degree is no part of its fit.
        norms = xp.where(norms == 0, _NAN, norms) if solution.robust.sandwich is None else norms
        errors = unscale(norms * noise, solution.scaling, basis, bk)
    else:
        rows = in_user_units(rows, fitted)
        norms = safe_norm(transposed(rows, xp), xp)
        errors = xp.where(norms == 0, _NAN, norms) * noise
    if solution.collinear.aliased is not None:
        errors = xp.where(with_constant(solution.collinear.aliased, basis, bk), _NAN, errors)
    errors = _unless_dropped(fitted.reported(errors), fitted)
    if solution.robust.unestimable is not None:
        errors = xp.where(unestimable_terms(fitted), _NAN, errors)
    return errors if basis.intercept else bk.put(errors, (0, ...), _NAN), rows


def standard_errors(fitted: Fitted) -> Array:
    """Return the standard errors of the intercept and the coefficients: (1 + terms, B)."""
    bk, solution = fitted.bk, fitted.solution
    if not isinstance(inv_cholesky := solution.inv_cholesky, LevelInverse):
        return _errors_and_directions(fitted)[0]
    # An indicator that is not centred has the same coefficient in the user's terms.
    of_levels = unscale(inv_cholesky.diagonal, solution.scaling, fitted.basis, bk)
    of_others = sizes_in_user_terms(transposed(inv_cholesky.rows, bk.xp), fitted)
    return fitted.reported(bk.xp.hypot(of_levels, of_others)) * scaled_noise(fitted)


def covariance(fitted: Fitted) -> Array:
    """Return the covariance (p, p, B) of the intercept, if there is one, and the coefficients."""
    xp, (errors, rows) = fitted.bk.xp, _errors_and_directions(fitted.dense())
    rows, kept = fitted.reported(rows), (slice(int(not fitted.basis.intercept), None), ...)
    rows = (rows / nonzero(safe_norm(transposed(rows, xp), xp), xp)[:, None, :])[kept]
    return product(rows, transposed(rows, xp), xp) * errors[kept] * errors[kept][:, None, :]


def two_sided_p(t_values: Any, freedom: Any) -> Any:
    """Return the p-values of t statistics, on the host."""
    from scipy.special import stdtr

    return 2 * stdtr(freedom, -np.abs(t_values))


def p_values(fitted: Fitted) -> Array:
    """Return the p-values of the intercept and the coefficients: (1 + terms, B)."""
    bk = fitted.bk
    t = finite_coefficients(fitted) / standard_errors(fitted)
    return bk.constant(two_sided_p(bk.to_numpy(t), bk.to_numpy(reference_freedom(fitted))))


def quantile(fitted: Fitted, level: float) -> Array:
    """Return how many standard errors each side an interval of this level spans: (B,)."""
    if not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, as 0.95 does, but it is {level!r}.")
    from scipy.special import stdtrit

    # The quantile is slow, and a batch has few distinct degrees of freedom.
    distinct, places = np.unique(fitted.bk.to_numpy(reference_freedom(fitted)), return_inverse=True)
    return fitted.bk.constant(-stdtrit(distinct, (1 - level) / 2)[places])
