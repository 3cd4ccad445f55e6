"""The `xp` that gramfit computes with: a library's Array API, with a few functions replaced."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from gramfit._types import Array


class Namespace:
    """Any library that follows the standard. A subclass replaces what its library does better.

    Each replacement means what the standard says, except that no factorization raises.
    """

    many_matrices = 48
    """From this many small matrices, whole-array steps outrun a library's loop over them."""
    factors_small_stacks = False
    """Whether `cholesky` and `inv` outrun those steps, however many the matrices are."""
    largest_inverse = 48
    """A larger triangle is inverted faster by halves, with matrix products."""
    longest_running_total = 32
    """Past this length, `running_totals` is too slow or rounds too much."""
    solve_stack: Callable[[Array, Array], Array] | None = None
    """Solves (..., p, p) for (..., p, k), if a library differentiates that far faster."""

    def __init__(self, library: ModuleType) -> None:
        self.library = library
        self.linalg = SimpleNamespace(
            cholesky=self._cholesky,
            inv=self._inv,
            qr_r=self._qr_r,
            qr=library.linalg.qr,
            diagonal=library.linalg.diagonal,
        )

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(self.library, name))

    def vecdot(self, a: Array, b: Array, axis: int = -1) -> Array:
        """Sum `a * b` along one axis. Libraries make this a stack of tiny matrix products."""
        return self.sum(a * b, axis=axis)

    def matvec(self, matrices: Array, vectors: Array) -> Array:
        """Multiply stacks: (..., r, c), (..., c) -> (..., r)."""
        return self.vecdot(matrices, vectors[..., None, :])

    def sum_in_blocks(self, sums: Callable[..., Any], A: Array, y: Array, *rest: Array) -> Any:
        """Return `sums(A, y, *rest)`, a tuple of sums over the rows, perhaps a block at a time.

        A is (..., rows, terms), y is (..., rows), and each of the rest is (..., terms).
        """
        return sums(A, y, *rest)

    def running_totals(self, values: Array) -> Array:
        """Return the cumulative sums along the last axis. `values` may be overwritten."""
        return self.cumulative_sum(values, axis=-1)

    def written(self, array: Array, key: Any, values: Array) -> Array:
        """Write at a basic index and return the array, which may be a new one."""
        array[key] = values
        return array

    def _or_nan(self, function: Callable[[Array], Array], matrices: Array) -> Array:
        """Apply a function to a stack (B, p, p), with NaN for each matrix that makes it raise."""
        try:
            return function(matrices)
        except ValueError:
            if matrices.shape[0] == 1:
                return self.full_like(matrices, float("nan"))
        middle = matrices.shape[0] // 2
        halves = [matrices[:middle, ...], matrices[middle:, ...]]
        return self.concat([self._or_nan(function, half) for half in halves])

    def _cholesky(self, matrices: Array) -> Array:
        """Return the lower factors of a stack (B, p, p). One that failed holds NaN."""
        return self._or_nan(self.library.linalg.cholesky, matrices)

    def _inv(self, matrices: Array) -> Array:
        """Invert upper triangular matrices with no 0 on the diagonal. NaN spreads."""
        return self._or_nan(self.library.linalg.inv, matrices)

    def _qr_r(self, matrices: Array) -> Array:
        """Return the triangular factors of reduced QR factorizations."""
        return self.library.linalg.qr(matrices)[1]
