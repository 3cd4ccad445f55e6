"""Joint tests that several coefficients are 0. They are small, and are worked on the host."""

from typing import Any

import numpy as np

from gramfit._devices import HOST
from gramfit._inputs.terms import ChosenTerms, as_terms, parsed
from gramfit._model import inference
from gramfit._model.fitted import Fitted, dropped_terms
from gramfit._solvers.solution import LevelInverse
from gramfit._sums.qr import upper_factor
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import (
    apply,
    batch_first,
    batch_last,
    nonzero,
    product,
    safe_norm,
    stack_rows,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import inv_cholesky_of

# A combination whose robust error is this far below its classic one has none: it is rounding.
_SINGULAR = 1e5
# Shares of the sizes that went into an entry: below one it is 0, and below the other, in doubt.
_ROUNDING, _LEAST_PIVOT = 1e-14, 1e-10
# F is kept while a test at this level rejects no more than this share of true hypotheses.
_LEVEL, _MOST_REJECTIONS = 0.05, 0.09


def terms_named(fitted: Fitted, names: Any) -> Indices:
    """Return places among the intercept and the terms. A column stands for all that hold it."""
    schema, terms, found = fitted.schema, fitted.terms, set()
    factors = fitted.basis.factors[
        slice(1, None) if fitted.term_indices is None else fitted.term_indices
    ]
    columns = dict(zip(schema.names, schema.features_of(), strict=True))
    places = {name: 1 + k for k, name in enumerate(terms)}
    for item in as_terms(names):
        name = (
            item
            if isinstance(item, str | tuple)
            else parsed([item], schema.given or schema.names)[0][0].column
        )
        # A column named like a term, such as "a^2", has backticks in the names of its own terms.
        is_other_term = f"`{name}`" in places and (name in places or name == "intercept")
        if name in columns and not is_other_term:
            holds = np.isin(factors, columns[name]).any(axis=1)
            own = (1 + np.flatnonzero(holds)).tolist()
        elif name in places:
            own = [places[name]]
        elif name == "intercept":
            own = [0] * fitted.basis.intercept
        else:
            held = {tuple(sorted(row[row >= 0].tolist())): 1 + k for k, row in enumerate(factors)}
            own = [held[term] for term in ChosenTerms([name], schema).products() if term in held]
        if not own:
            raise ValueError(f"The model has no term {name!r}. Its terms are {terms[:20]}.")
        found.update(own)
    if not found:
        raise ValueError("There is nothing to test. Name some terms or columns.")
    return np.array(sorted(found))


def _pulled_apart(rows: Array, scales: Array) -> Array:
    """Reduce constraints (B, k, p + 1) by the earlier ones, each on its largest entry.

    Far from the origin they are nearly parallel, but graded, so elimination keeps their digits.
    `scales` (B, p) are those of the unknowns. A constraint that it cannot keep becomes NaN.
    """
    sizes, each = np.abs(rows), np.arange(len(rows))
    for k in range(rows.shape[1]):
        at = np.argmax(np.abs(rows[:, k, :-1]) * scales, axis=-1)
        pivot = np.where(scales[each, at] > 0, rows[each, k, at], 0.0)[:, None]
        is_lost = (pivot != 0) & (_LEAST_PIVOT * sizes[each, k, at, None] > np.abs(pivot))
        shares = np.where(pivot != 0, rows[each, k + 1 :, at] / pivot, 0.0)
        touched = np.flatnonzero(shares.any(axis=0))
        shares, later = shares[:, touched, None], k + 1 + touched
        sizes[:, later] += np.abs(shares) * sizes[:, k, None]
        rest = rows[:, later] - shares * rows[:, k, None]
        is_zero = np.abs(rest) <= _ROUNDING * sizes[:, later]
        rows[:, later] = np.where(is_zero, 0.0, rest)
        sizes[:, later] *= ~is_zero
        rows[:, k] = np.where(is_lost, np.nan, rows[:, k] / nonzero(pivot, HOST.xp))
    return rows


def _constraints(fitted: Fitted, tested: Indices, live: Array) -> Array:
    """Return the hypothesis (tested, p + 1, B), on the scaled coefficients and the centre of y."""
    xp, basis, solution = HOST.xp, fitted.basis, fitted.solution
    reported, dropped = fitted.reported(np.arange(1 + basis.n_terms)), dropped_terms(fitted)
    # The terms that a fit leaves out are 0 already, and the tested ones must add to that.
    is_out = np.ones((1 + basis.n_terms, dropped.shape[-1]), bool)
    is_out[0], is_out[reported[1:]] = False, dropped
    out = np.flatnonzero(is_out.any(axis=-1))[::-1]
    numbers = np.r_[out, reported[tested]]

    user = batch_first(inference.in_user_units(np.eye(basis.size)[..., None], fitted)[numbers], xp)
    user = np.concatenate([user, np.zeros_like(user[..., :1]) + (numbers == 0)[:, None]], axis=-1)
    scales = safe_norm(
        transposed(solution.without_aliases(transposed(solution.inv_cholesky, xp), xp), xp), xp
    )
    count = max(len(user), len(live), scales.shape[-1], is_out.shape[-1])
    counts = np.hstack([np.broadcast_to(a, (count, a.shape[1])) for a in (is_out[out].T, live)])
    rows = _pulled_apart(
        np.where(counts[..., None], user, 0.0),
        np.broadcast_to(scales.T, (count, basis.size)),
    )
    return batch_last(rows[:, len(out) :], xp)


def needs_hotelling(n_tested: Any, freedom: Any) -> Any:
    """Tell where clusters are too few for F to describe a joint test.

    A covariance from few clusters is noisy, so Wald's statistic follows Hotelling's T² instead.
    For one term the two are the same.
    """
    from scipy.special import fdtrc, fdtri

    fewer = freedom - n_tested + 1
    critical = fdtri(n_tested, freedom, 1 - _LEVEL)
    return fdtrc(n_tested, fewer, critical * fewer / freedom) > _MOST_REJECTIONS


def _p_value(statistic: Any, n_tested: Any, freedom: Any, fitted: Fitted) -> Any:
    from scipy.special import chdtrc, fdtrc

    if np.isinf(freedom).all():
        return chdtrc(n_tested, statistic * n_tested)
    lower = freedom
    if fitted.solution.robust.n_clusters is not None:
        lower = np.where(needs_hotelling(n_tested, freedom), freedom - n_tested + 1, freedom)
    return fdtrc(n_tested, lower, statistic * (lower / freedom))


def _test_of_levels(fitted: Fitted, numbers: Indices) -> tuple[Any, Any, Any, Any]:
    """Test fixed effects b, whose covariance is a diagonal D² plus U'U for a few rows U.

    Wald's b' inverse(D² + U'U) b is the least |t|² + |(b - U't) / D|² over all t.
    """
    rows, diagonal = fitted.solution.inv_cholesky
    design = np.vstack([rows[:, numbers, 0].T / diagonal[numbers], np.eye(len(rows))])
    target = np.pad(fitted.solution.coef[numbers] / diagonal[numbers], ((0, len(rows)), (0, 0)))
    span = np.linalg.qr(design)[0]
    least = sum_squares(target - span @ (span.T @ target), HOST.xp)
    statistic = least / inference.scaled_noise(fitted) ** 2 / len(numbers)
    count, freedom = np.array([len(numbers)]), inference.reference_freedom(fitted)
    return statistic, _p_value(statistic, count, freedom, fitted), count, freedom


def wald_test(fitted: Fitted, tested: Indices) -> tuple[Any, Any, Any, Any]:
    """Return F, its p-value and its two degrees of freedom, each (B,)."""
    numbers = fitted.reported(np.arange(1 + fitted.basis.n_terms))[tested]
    if isinstance(compact := fitted.solution.inv_cholesky, LevelInverse):
        if compact.diagonal[numbers].all():
            return _test_of_levels(fitted, numbers)
        fitted = fitted.dense()
    # The highest terms go first, as their constraints hold the fewest unknowns.
    tested = tested[np.argsort(-numbers)]
    xp, solution, (root, noise) = HOST.xp, fitted.solution, inference.covariance_root(fitted)
    live = ~np.isnan(inference.standard_errors(fitted)[tested].T)
    n_live, identity = live.sum(axis=-1), np.eye(len(tested))[~live.all(axis=0)]
    constraints = _constraints(fitted, tested, live)
    coef = stack_rows(
        [solution.without_aliases(solution.coef, xp), solution.scaling.y_center[None, :]], xp
    )

    def spread_by(root: Array) -> Array:
        return product(constraints[:, :-1], solution.without_aliases(transposed(root, xp), xp), xp)

    def inv_cholesky_for(spread: Array) -> Array:
        columns = np.concatenate([transposed(spread, xp), identity[..., None] * ~live.T])
        return inv_cholesky_of(upper_factor(batch_last(columns, xp), HOST), xp)

    inv_cholesky = inv_cholesky_for(spread_by(root))
    statistic = (
        sum_squares(apply(inv_cholesky, apply(constraints, coef, xp), xp) / noise, xp) / n_live
    )
    if solution.robust.sandwich is not None:
        classic = product(
            inv_cholesky, spread_by(solution.inv_cholesky), xp
        ) * inference.scaled_noise(fitted)
        statistic = np.where(np.abs(classic).max(axis=(0, 1)) < _SINGULAR, statistic, np.nan)
    is_unestimable = inference.unestimable_terms(fitted)[tested].any(axis=0)
    freedom = inference.reference_freedom(fitted)
    is_defined = ~is_unestimable & ((n_live <= freedom) | (solution.robust.n_clusters is None))
    statistic = np.where(is_defined, statistic, np.nan)
    return statistic, _p_value(statistic, n_live, freedom, fitted), n_live, freedom
