"""How a fit was made, how it ended, and the warning that reports it."""

from enum import IntEnum


class Status(IntEnum):
    """The outcome of one problem, as held in `Model.status`.

    Attributes
    ----------
    OK
        The fitted values are right. The scaled coefficients are good to about 1e-10, or as good
        as QR gives.
    RANK_DEFICIENT
        Terms are collinear to within the input's rounding. The later ones are dropped, and
        the fitted values are right.
    NO_DATA
        No rows were left. The coefficients are NaN.
    NOT_CONVERGED
        An iterative method missed its tolerance, or clipping left too little to fit.
    INACCURATE
        Rounding may have changed the fitted values, or a ridge's coefficients.
    """

    OK = 0
    RANK_DEFICIENT = 1
    NO_DATA = 2
    NOT_CONVERGED = 3
    INACCURATE = 4


class FitWarning(RuntimeWarning):
    """Some problems in a call did not end as `Status.OK`, or a descent diverged."""


class Method(IntEnum):
    """How one problem was solved, as held in `Model.method`.

    Attributes
    ----------
    UNKNOWN
        The model comes from a file of format version 1, which does not say.
    NORMAL
        The normal equations.
    REFINED
        The normal equations, corrected against the rows.
    QR
        A triangular factor of the rows. Streams and Dask arrays are always solved so.
    WIDE
        Through matrices of rows by rows, as there are more terms than rows.
    DESCENT
        Gradient descent.
    ACTIVE_SET
        The active-set method, which serves a lasso or bounds.
    SHARED
        One of very many ridges on one design. It keeps no matrix, and so has no leverages.
    """

    UNKNOWN = 0
    NORMAL = 1
    REFINED = 2
    QR = 3
    WIDE = 4
    DESCENT = 5
    ACTIVE_SET = 6
    SHARED = 7
