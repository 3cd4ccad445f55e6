"""The tolerances by which solvers judge an answer. Errors are relative, and are estimates."""

from typing import NamedTuple

from gramfit._devices import Backend

COEFFICIENTS = 1e-10
"""The scaled coefficients, as a whole. This is the contract of `Status.OK`."""
RSS = 1e-8
INVERSE = 1e-7
"""The inverse Gram matrix, and so the standard errors. Refinement cannot mend it."""
DIGITS = 2e-12
"""One coefficient in the user's units, where a pass over the rows can bring it closer."""
INACCURATE = 1e-5
"""Fitted values, and a ridge's coefficients, once no method is left. Past it a fit is flagged."""
INHERENT = 1e-3
"""The same for fitted values, where rounding the input differently would move them as far."""
LARGEST_STEP = 1e-4
"""A correction that moves the fit by more than this share of y shows that an estimate failed."""
WORTH_EXTENDING = 1e-12
"""Extended precision pays if rounding the scaled coefficients leaves this much in the user's."""
HARMLESS_ALIAS_MAP = 1e-11
"""If an alias map rounds this little, predictions at new rows use only the user's kept terms."""
WORTH_A_TRIAL = 1e-8
"""An estimate from bounds is this much above one from a trial, so the trial settles it."""

OFF_CENTRE = 1e3
"""Past this ratio of a sum of squares to its centred one, the centre was a poor guess."""
CLEAR_OF_NOISE = 1e3
"""How far below what a real term would add the input's rounding must lie, to count as noise."""
CLEAR_OF_LOSS = 10
"""The same for the bound on our own rounding, if a dropped term is to be called dependent."""
IN_RANGE = 0.6
"""Unscaled sums of squares must lie within this power of the largest float."""
FEWEST_WIDE_TERMS = 32
"""With more coefficients than this and than rows, their order means nothing."""


class Goal(NamedTuple):
    """The largest estimated errors that let a problem stop."""

    coef: float
    rss: float | None
    inverse: float
    for_factor: bool = False
    """Whether the triangular factor is wanted, rather than the coefficients."""
    for_merging: bool = False
    """Whether that factor must be one of monomials."""

    @classmethod
    def usual(cls, bk: Backend) -> Goal:
        """Aim for the contract, as far as the device's floats allow."""
        coef = max(COEFFICIENTS, 64 * bk.eps)
        return cls(coef, max(RSS, 1e3 * bk.eps), max(INVERSE, coef))


def flagged_past(bk: Backend) -> float:
    """Return the error past which a fit is `INACCURATE`. A float32 device is allowed more."""
    return max(INACCURATE, 1e5 * bk.eps)
