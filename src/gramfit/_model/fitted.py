"""Everything that a model holds."""

import math
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import HOST, Backend, pickled_by_host
from gramfit._inputs.coordinates import Dims
from gramfit._inputs.kinds import Response
from gramfit._inputs.naming import Naming
from gramfit._inputs.row_keys import RowKey
from gramfit._inputs.schema import Schema
from gramfit._inputs.shapes import Layout
from gramfit._passes.records import moved, pick, pick_repeating
from gramfit._solvers.design import empty_features, terms_holding
from gramfit._solvers.solution import LevelInverse, Solution
from gramfit._types import Array, Indices, Selection


class Fitted(NamedTuple):
    """The state of a model. Its arrays have the batch flattened on their last axis."""

    bk: Backend
    solution: Solution
    basis: Basis
    schema: Schema
    batch: tuple[int, ...]
    layout: Layout
    omit: bool
    ridge: Any = None
    """(1 or B,) on the host, or None."""
    groups: Any = None
    targets: tuple[str, ...] | None = None
    costs: Array = None
    response: Response = Response()
    dims: Dims | None = None
    term_indices: Indices | None = None
    """The numbers in `basis` of the model's terms, in the user's order, if the user chose them."""
    errors: str = "classic"
    naming: Naming = Naming()
    previous: Selection | None = None
    """For rolling windows, which are the last axis of the batch: the row before each, or -1."""
    row_keys: tuple[RowKey, ...] = ()
    """For rolling windows: the pandas index and the group of the row that each ends on."""
    lasso: Any = None
    """Like `ridge`."""
    clipped_row_hashes: Any = None
    """The keys of rows that were clipped, though they lie within the final bounds."""

    @property
    def had_weights(self) -> bool:
        """Whether the fit is known to have had weights other than 1."""
        logs = self.solution.log_weights
        return logs is not None and bool(np.nan_to_num(self.bk.to_numpy(logs)[1]).any())

    @property
    def penalties(self) -> dict[str, Any]:
        """The strengths (1 or B,) of the penalties that the fit had, by name."""
        given = {"ridge": self.ridge, "lasso": self.lasso}
        return {name: strengths for name, strengths in given.items() if strengths is not None}

    def whole(self) -> Fitted:
        """Return the state with no field that repeats, as those of windows on one X do."""
        if self.previous is None or self.solution.n_obs.shape[-1] == (
            count := math.prod(self.batch)
        ):
            return self
        return self.select(range(count))._replace(batch=self.batch)

    def dense(self) -> Fitted:
        """Return the state with `inv_cholesky` as one matrix, even if it has fixed effects."""
        if not isinstance(inv_cholesky := self.solution.inv_cholesky, LevelInverse):
            return self
        with self.bk.scope():
            inv_cholesky = inv_cholesky.spelled_out(self.bk)
        return self._replace(solution=self.solution._replace(inv_cholesky=inv_cholesky))

    @property
    def terms(self) -> list[str]:
        """The names of the model's terms."""
        names = self.schema.term_names(self.basis)
        return names if self.term_indices is None else [names[k - 1] for k in self.term_indices]

    def reported(self, values: Array) -> Array:
        """Cut values (1 + terms, ...) for the basis down to the constant and the model's terms."""
        return (
            values
            if self.term_indices is None
            else self.bk.take(values, np.r_[0, self.term_indices])
        )

    def select(self, ids: Selection) -> Fitted:
        """Return the state of some problems, as a flat batch."""
        with self.bk.scope():
            solution, costs = pick_repeating((self.solution, self.costs), ids, self.bk)
        ridge, lasso = pick((self.ridge, self.lasso), ids, HOST)
        return self._replace(
            solution=solution, costs=costs, ridge=ridge, lasso=lasso, batch=(len(ids),)
        )

    def with_dims(self, dims: Dims | None) -> Fitted:
        """Return the state of a fit whose y had these dimensions."""
        if dims is None:
            return self
        dims = dims.widened(
            len(self.batch) - (self.groups is not None), next(iter(self.penalties), "ridge")
        )
        return self._replace(dims=dims, layout=dims.layout)

    @property
    def empty_levels(self) -> Any:
        """(levels, B) on the host: the levels that each problem has no rows of, or None."""
        empty = self.solution.empty_levels
        return None if empty is None else self.bk.to_numpy(empty)

    def on(self, bk: Backend) -> Fitted:
        """Return the same state on another backend."""
        with bk.scope():
            solution, costs = moved((self.whole().solution, self.costs), self.bk, bk)
        return self._replace(bk=bk, solution=solution, costs=costs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_by_host(self)


def terms_without_value(fitted: Fitted, *, absent: bool = True) -> Array:
    """Mark the dropped terms of the basis (1 + terms, B), and those of `absent` levels if asked."""
    bk, basis, dropped = fitted.bk, fitted.basis, fitted.solution.collinear.dropped
    if dropped is None:
        dropped = bk.full((basis.size, 1), False, bk.xp.bool)
    dropped = with_constant(dropped, basis, bk)
    if not absent or (empty := fitted.empty_levels) is None:
        return dropped
    features = empty_features(empty, fitted.schema.categories, basis.n_features)
    return dropped | bk.from_numpy(terms_holding(features, basis))


def dropped_terms(fitted: Fitted, *, absent: bool = True) -> Array:
    """Tell which terms (terms, B) each problem left out, with or without its `absent` levels."""
    return fitted.reported(terms_without_value(fitted, absent=absent))[1:, :]
