"""The losses: how residuals become the weights of the next fit."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from gramfit._devices import Backend
from gramfit._types import Array
from gramfit.kernels._algebra import nonzero

# The median of |z|, for a standard normal z.
_NORMAL_MEDIAN = 0.6744897501960817
_CLIPS_PER_FIT = 5


def _check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"`{name}` must be a number above 0, but it is {value!r}.")


@dataclass(frozen=True)
class Huber:
    """A loss that is square for small residuals and linear for large ones, as in statsmodels' RLM.

    The scale is the median absolute residual over 0.6745, and is estimated with the coefficients.

    Parameters
    ----------
    threshold : float, default 1.345
        Where the loss turns linear, in units of the scale.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.fit(range(7), [0, 1, 2, 90, 4, 5, 6], loss=gf.Huber()).coef.round(6)
    array([1.])
    """

    threshold: float = 1.345

    def __post_init__(self) -> None:
        _check_positive("threshold", self.threshold)


@dataclass(frozen=True)
class Clip:
    """Fit, set aside the rows far from the curve, and repeat until there are none.

    Distances are from the median residual, in standard deviations of the rows that remain, as in
    astropy's `FittingWithOutlierRemoval` with `sigma_clip`. A row that is set aside stays so.

    Parameters
    ----------
    sigma : float or None, default 3
        The greatest distance. None sets no limit.
    below, above : float, optional
        The same for one side. For a baseline under peaks, use ``Clip(None, above=2)``.

    Examples
    --------
    >>> import gramfit as gf
    >>> y = [k + 90 * (k == 9) for k in range(20)]
    >>> print(gf.fit(range(20), y, loss=gf.Clip()).n_obs)
    19
    """

    sigma: float | None = 3.0
    below: float | None = None
    above: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                _check_positive(name, value)


Loss = Huber | Clip


def _middle(ordered: Array, first: Array, count: Array, bk: Backend) -> Array:
    """Return the medians (B, 1) of `count` sorted values from `first` on."""
    xp = bk.xp
    places = xp.floor(xp.concat([first + (count - 1) / 2, first + count / 2], axis=-1))
    places = xp.astype(xp.where(count > 0, places, 0.0), bk.int_dtype)
    ends = xp.take_along_axis(ordered, xp.broadcast_to(places, (ordered.shape[0], 2)), axis=-1)
    return ends[:, :1] / 2 + ends[:, 1:] / 2


def _count(holds: Array, bk: Backend) -> Array:
    return bk.xp.sum(bk.floats(holds), axis=-1)[:, None]


def median_size(values: Array, present: Array | None, bk: Backend) -> Array:
    """Return the median (B, 1) of the absolute values (B, m) that are present."""
    xp, sizes, count = bk.xp, bk.xp.abs(values), bk.full((1, 1), float(values.shape[-1]))
    if present is not None:
        sizes, count = xp.where(present, sizes, xp.inf), _count(present, bk)
    return _middle(xp.sort(sizes, axis=-1, stable=False), xp.zeros_like(count), count, bk)


def huber_scale(residuals: Array, present: Array | None, bk: Backend) -> Array:
    """Return the deviation (B, 1) of normal noise that has the same median size."""
    return median_size(residuals, present, bk) / _NORMAL_MEDIAN


def clip_bounds(
    residuals: Array, kept: Array, loss: Clip, floor: Array, bk: Backend
) -> tuple[Array, Array]:
    """Return the least and greatest residuals (B, 1) to keep. Within `floor` they are rounding."""
    xp, inside = bk.xp, bk.xp.sort(bk.xp.where(kept, residuals, bk.xp.inf), axis=-1, stable=False)
    count = _count(kept, bk)
    sides = [float(s or loss.sigma or math.inf) for s in (loss.below, loss.above)]
    first, places = xp.zeros_like(count), bk.constant(np.arange(inside.shape[-1]))
    for _ in range(_CLIPS_PER_FIT):
        held = (places >= first) & (places < first + count)
        middle = _middle(inside, first, count, bk)
        gaps = bk.keep_where(held, inside - middle)
        # In units of the largest, the squares cannot overflow.
        unit = nonzero(xp.max(xp.abs(gaps), axis=-1)[:, None], xp)
        gaps = gaps / unit
        mean = xp.sum(gaps, axis=-1)[:, None] / count
        spread = xp.maximum(
            unit * xp.sqrt(xp.abs(xp.vecdot(gaps, gaps)[:, None] / count - mean * mean)), floor
        )
        low, high = middle - sides[0] * spread, middle + sides[1] * spread
        fewer = _count(held & (inside >= low) & (inside <= high), bk)
        if not bk.any_true(fewer < count):
            break
        first, count = first + _count(held & (inside < low), bk), fewer
    return low, high
