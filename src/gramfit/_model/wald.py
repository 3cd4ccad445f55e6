"""Joint tests that several coefficients are 0. They are small, and are worked on the host."""

from typing import Any

import numpy as np

from gramfit._devices import HOST
from gramfit._inputs.terms import ChosenTerms, as_terms, parsed
from gramfit._model import inference
from gramfit._model.fitted import Fitted
from gramfit._sums.qr import upper_factor
from gramfit._types import Array, Indices
from gramfit.kernels._algebra import (
    apply,
    batch_first,
    batch_last,
    product,
    stack_rows,
    sum_squares,
    transposed,
)
from gramfit.kernels._cholesky import whitener_of

# A combination whose robust error is this far below its classic one has none: it is rounding.
_SINGULAR = 1e5


def terms_named(fitted: Fitted, names: Any) -> Indices:
    """Return places among the intercept and the terms. A column stands for all that hold it."""
    schema, terms, found = fitted.schema, fitted.terms, set()
    factors = fitted.basis.factors[slice(1, None) if fitted.places is None else fitted.places]
    columns = dict(zip(schema.names, schema.features_of(), strict=True))
    places = {name: 1 + k for k, name in enumerate(terms)}
    for item in as_terms(names):
        name = (
            item
            if isinstance(item, str | tuple)
            else parsed([item], schema.given or schema.names)[0][0].column
        )
        if name in columns:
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


def wald_test(fitted: Fitted, tested: Indices) -> tuple[Any, Any, Any, Any]:
    """Return F, its p-value and its two degrees of freedom, each (B,)."""
    from scipy.special import fdtrc

    xp, basis, solution = HOST.xp, fitted.basis, fitted.solution
    numbers = fitted.reported(np.arange(1 + basis.n_terms))[tested]
    (root, noise), first = inference.covariance_root(fitted), int(not basis.intercept)
    live = ~np.isnan(inference.standard_errors(fitted)[tested].T)
    n_live, identity = live.sum(axis=-1), np.eye(len(tested))
    user = batch_first(inference.in_user_units(np.eye(basis.size)[..., None], fitted)[numbers], xp)
    user = np.concatenate([user, np.zeros_like(user[..., :1]) + (numbers == 0)[:, None]], axis=-1)
    # Far from the origin these rows are nearly parallel. Reducing them gives the same hypothesis.
    user = np.where(live[..., None], user, np.eye(basis.size + 1)[numbers - first])
    inverse = xp.linalg.inv(np.where(live[:, None, :], user[..., numbers - first], identity))
    constraints = inverse @ user
    constraints[..., numbers - first] = np.where(
        live[:, None, :], identity, constraints[..., numbers - first]
    )
    constraints = batch_last(np.where(live[..., None], constraints, 0.0), xp)

    coef = stack_rows([solution.folded(solution.coef, xp), solution.scaling.y_center[None, :]], xp)

    def spread_by(root: Array) -> Array:
        return product(constraints[:, :-1], solution.folded(transposed(root, xp), xp), xp)

    def whitener_for(spread: Array) -> Array:
        columns = np.concatenate([transposed(spread, xp), identity[..., None] * ~live.T])
        return whitener_of(upper_factor(batch_last(columns, xp), HOST), xp)

    whitener = whitener_for(spread_by(root))
    statistic = sum_squares(apply(whitener, apply(constraints, coef, xp), xp) / noise, xp) / n_live
    if solution.sandwich is not None:
        classic = product(whitener, spread_by(solution.whitener), xp) * inference.scaled_noise(
            fitted
        )
        statistic = np.where(np.abs(classic).max(axis=(0, 1)) < _SINGULAR, statistic, np.nan)
    freedom = inference.degrees_of_freedom(fitted)
    if solution.n_clusters is not None:
        freedom = solution.n_clusters - 1
        statistic = np.where(n_live <= freedom, statistic, np.nan)
    if fitted.errors == "known":
        # Nothing was estimated, so F is a chi-square over its degrees of freedom.
        from scipy.special import chdtrc

        return statistic, chdtrc(n_live, statistic * n_live), n_live, np.full(1, np.inf)
    return statistic, fdtrc(n_live, freedom, statistic), n_live, freedom
