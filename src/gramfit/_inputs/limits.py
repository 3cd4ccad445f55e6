"""The stated limits. Each is checked before any work is done."""

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._inputs.schema import Column

MAX_DEGREE = 100
MAX_TERMS = 1_000_000
MAX_CHOSEN_TERMS = 100_000
MAX_LEVELS = 10_000
MAX_MATRIX_BYTES = 1_200_000_000
"""For one problem's matrix. A direct solve holds about ten of them at its peak."""
MAX_RESULT_BYTES = 64_000_000_000
_MATRICES_AT_PEAK = 8
_SURELY_GRANTED = 2**28


def _size(n_bytes: int) -> str:
    return f"{n_bytes:,} bytes" if n_bytes < 10**21 else f"about 1e{len(str(n_bytes)) - 1} bytes"


def _request(basis: Basis) -> str:
    return f"{basis.n_features:,} features at degree {basis.degree} make {basis.n_terms:,} terms"


def check_terms(basis: Basis) -> None:
    """Refuse a basis that is too large for any method."""
    if basis.n_terms > MAX_TERMS:
        raise ValueError(
            f"{_request(basis)}, which is {_size(8 * basis.n_terms)} for each row and "
            f"{_size(8 * basis.size**2)} for a Gram matrix. The limit is {MAX_TERMS:,} terms. "
            "Lower `degree`, or name some features in `linear`."
        )


def check_matrices(basis: Basis, height: int, count: int) -> None:
    """Refuse `count` factors of `height` rows if one, or all together, would be too large."""
    each = 8 * basis.size * height
    if each > MAX_MATRIX_BYTES:
        raise ValueError(
            f"{_request(basis)}, whose matrix takes {_size(each)}. The limit is "
            f"{_size(MAX_MATRIX_BYTES)}. Lower `degree`, name some features in `linear`, or fit "
            "with `solver=gf.GradientDescent()`, which needs no such matrix."
        )
    check_result(basis, each * count, f"the factors of {count:,} problems")
    check_memory(basis, each * (_MATRICES_AT_PEAK + count))


def is_granted(n_bytes: int) -> bool:
    """Tell whether the system would grant this much memory. Asking for it touches none of it."""
    try:
        np.empty(n_bytes * (n_bytes >= _SURELY_GRANTED), np.uint8)
    except MemoryError:
        return False
    return True


def check_memory(basis: Basis, n_bytes: int) -> None:
    """Refuse work whose memory the system would not grant."""
    if not is_granted(n_bytes):
        raise MemoryError(
            f"{_request(basis)}, for which this call needs about {_size(n_bytes)}. That is more "
            "than the system grants. Lower `degree`, or name some features in `linear`."
        )


def check_result(basis: Basis, n_bytes: int, what: str) -> None:
    """Refuse a result that is too large."""
    if n_bytes > MAX_RESULT_BYTES:
        raise ValueError(
            f"{_request(basis)}, so {what} would take {_size(n_bytes)}. The limit is "
            f"{_size(MAX_RESULT_BYTES)}. Lower `degree`, or work on part of the data in each call."
        )


def check_levels(column: Column) -> None:
    """Refuse a category that is more likely an identifier."""
    if len(column.levels or ()) > MAX_LEVELS:
        raise ValueError(
            f"Column {column.name!r} of `X` has {len(column.levels or ()):,} levels, and the limit "
            f"is {MAX_LEVELS:,}. Drop it if it is an identifier, or pass it as `groups=`."
        )
