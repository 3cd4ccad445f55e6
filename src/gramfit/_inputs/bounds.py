"""The argument `bounds`."""

from typing import Any

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import no_gradient
from gramfit._inputs.arrays import as_values
from gramfit._types import Indices

Bounds = tuple[tuple[float, ...] | float, ...]
"""The lower and the upper bounds. Each is one number, or one for each term."""


def _one_side(name: str, given: Any, unbounded: float) -> Any:
    if isinstance(given, list | tuple):
        given = [unbounded if value is None else value for value in given]
    values = as_values("bounds", unbounded if given is None else given)
    if values.source.tracks_gradient:
        raise no_gradient("`bounds`")
    side = values.source.to_numpy(values.array).astype(np.float64)
    if side.ndim > 1:
        raise ValueError(
            f"The {name} bound must be one number or one for each term, but its shape is "
            f"{side.shape}."
        )
    if values.mask is not None or np.isnan(side).any() or (side == -unbounded).any():
        raise ValueError(
            f"The {name} bound holds NaN or {-unbounded}. For no bound, pass None or {unbounded}."
        )
    return side


def check_bounds(bounds: Any) -> Bounds | None:
    """Check the argument as users give it. Return None if it bounds nothing."""
    if bounds is None:
        return None
    if not isinstance(bounds, list | tuple | np.ndarray) or len(bounds) != 2:
        raise TypeError(
            f"`bounds` must be a pair (lower, upper), such as (0, None), but it is {bounds!r:.80}."
        )
    lower, upper = _one_side("lower", bounds[0], -np.inf), _one_side("upper", bounds[1], np.inf)
    if lower.ndim and upper.ndim and len(lower) != len(upper):
        raise ValueError(f"`bounds` has {len(lower)} lower bounds but {len(upper)} upper ones.")
    if (crossed := np.atleast_1d(lower > upper)).any():
        low, high = (np.broadcast_to(a, crossed.shape)[crossed][0] for a in (lower, upper))
        raise ValueError(f"`bounds` are crossed: the lower bound {low} is above the upper {high}.")
    if np.isinf(lower).all() and np.isinf(upper).all():
        return None
    return tuple(tuple(side.tolist()) if side.ndim else float(side) for side in (lower, upper))


def bounds_by_term(bounds: Bounds | None, basis: Basis, places: Indices | None) -> Any:
    """Return the bounds (2, 1 + terms) on a basis, whose `places` hold the model's terms."""
    found = np.repeat([[-np.inf], [np.inf]], 1 + basis.n_terms, axis=1)
    places = np.arange(1, 1 + basis.n_terms) if places is None else places
    for row, side in zip(found, bounds or (), strict=False):
        if isinstance(side, tuple) and len(side) != len(places):
            raise ValueError(
                f"`bounds` has {len(side)} values, but the model has {len(places)} terms. Give one "
                "for each of `model.terms`. The intercept is always free."
            )
        row[places] = side
    return found
