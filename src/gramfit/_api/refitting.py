"""The model of a cross-validation, in which each problem has the candidate that it chose."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gramfit._api.fitting import as_fitted, fit_partial, fit_problem
from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._inputs.problem import Problem
from gramfit._model.fitted import Fitted
from gramfit._passes.records import join_classes, map_fields
from gramfit._passes.rows import by_label
from gramfit._solvers.solution import Collinearity, Solution, user_coefficients
from gramfit._streams.candidates import Grid
from gramfit._streams.partial import SufficientStats
from gramfit._types import Array, Indices

# Past this many values in all, the problems do not each keep a matrix for standard errors.
_MOST_MATRIX_VALUES = 2**28


def _in_larger_basis(solution: Solution, basis: Basis, bk: Backend) -> Solution:
    """Give coefficients of 0 to the terms of a higher degree, which come last."""
    xp, (center, _, scale, *_, shape) = bk.xp, solution.scaling

    def longer(values: Array, length: int, *axes: int, fill: float = 0.0) -> Array:
        for axis in axes if values is not None else ():
            extra = list(values.shape)
            extra[axis] = length - extra[axis]
            values = xp.concat([values, bk.full(tuple(extra), fill, values.dtype)], axis=axis)
        return values

    shape = shape._replace(
        nodes=longer(shape.nodes, basis.degree, 0),
        stretch=longer(shape.stretch, basis.degree, 0, fill=1.0),
    )
    scaling = solution.scaling._replace(
        center=longer(center, basis.n_features, 0),
        scale=longer(scale, basis.n_features, 0, fill=1.0),
        shape=shape,
    )
    dropped, alias_map, null_vector, _ = solution.collinear
    collinear = Collinearity(
        longer(dropped, basis.size, 0),
        longer(alias_map, basis.size, 0, 1),
        longer(null_vector, basis.size, 0),
    )
    return solution._replace(
        scaling=scaling,
        coef=longer(solution.coef, basis.size, 0),
        inv_cholesky=longer(solution.inv_cholesky, basis.size, 0, 1),
        collinear=collinear,
        exact=map_fields(lambda coef: longer(coef, basis.n_terms, 0), solution.exact),
    )


def _strengths(values: Any) -> Any:
    """Return a penalty for each problem in the form that `ModelOptions` holds."""
    return None if not values.any() else values if np.ptp(values) else np.array(values.flat[0])


def refit(
    problem: Problem,
    grid: Grid,
    choices: tuple[Indices, ...],
    whole: Callable[[int], SufficientStats] | None,
) -> Fitted:
    """Fit all the rows, given each problem's places (B,) among the degrees, ridges and lassos.

    `whole` gives the factor of all the rows for a degree, if validation has made that.
    """
    bk, (rows, ridges, lassos) = problem.rows.bk, choices
    ridges, lassos = grid.ridges[ridges], grid.lassos[lassos]
    top = max((grid.each[k] for k in np.unique(rows)), key=lambda options: options.degree)
    basis, classes = top.basis(problem.schema), by_label(2 * rows + (lassos > 0))
    within = None if top.terms is None else basis
    top = top._replace(degree=top.degree if within is None else 1)

    def solved(ids: Any) -> Solution:
        options = grid.each[rows[ids[0]]]._replace(
            ridge=_strengths(ridges[ids]), lasso=_strengths(lassos[ids])
        )
        own = problem._replace(
            rows=problem.rows.select(ids if len(classes) > 1 else range(len(ids))),
            batch=(len(ids),),
        )
        if whole is not None and len(classes) == 1:
            with bk.scope(basis.size):
                part = whole(options.degree)._replace(batch=own.batch)
            return fit_partial(part, options, own).solution
        options = options if within is None else options._replace(degree=1)
        return fit_problem(own, options, within=within).solution

    parts = [solved(ids) for ids in classes]
    if len(parts) > 1:
        with bk.scope():
            parts = [_in_larger_basis(part, basis, bk) for part in parts]
            for k, part in enumerate(parts):
                if lassos.any() and part.exact.constrained_coef is None:
                    exact = user_coefficients(part, basis=basis, bk=bk)[1:, :]
                    part = part._replace(exact=part.exact._replace(constrained_coef=exact))
                if basis.size**2 * len(rows) > _MOST_MATRIX_VALUES and problem.rows.shares_design:
                    part = part._replace(inv_cholesky=bk.full((1, basis.size, 1), float("nan")))
                parts[k] = part
            parts = [join_classes(parts, classes, bk)]
    shape = problem.batch
    top = top._replace(
        ridge=_strengths(ridges.reshape(shape)), lasso=_strengths(lassos.reshape(shape))
    )
    return as_fitted(problem, bk, parts[0], basis, top)
