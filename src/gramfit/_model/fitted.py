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
from gramfit._inputs.schema import Schema
from gramfit._inputs.shapes import Layout
from gramfit._model.levels import Rebased, rebased
from gramfit._passes.records import moved, pick, pick_repeating
from gramfit._solvers.solution import Solution, recode
from gramfit._status import Status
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
    lacking: Any = None
    """(levels, B) on the host: the levels that each problem has no rows of, if any."""
    places: Indices | None = None
    """The numbers in `basis` of the model's terms, in the user's order, if the user chose them."""
    errors: str = "classic"
    naming: Naming = Naming()
    previous: Selection | None = None
    """For rolling windows, which are the last axis of the batch: the row before each, or -1."""
    strays: Any = None
    """The keys of rows that were clipped, though they lie within the final bounds."""

    @property
    def had_weights(self) -> bool:
        """Whether the fit is known to have had weights other than 1."""
        logs = self.solution.log_weights
        return logs is not None and bool(np.nan_to_num(self.bk.to_numpy(logs)).any())

    def whole(self) -> "Fitted":
        """Return the state with no field that repeats, as those of windows on one X do."""
        if self.previous is None or self.solution.n_obs.shape[-1] == (
            count := math.prod(self.batch)
        ):
            return self
        return self.select(range(count))._replace(batch=self.batch)

    @property
    def terms(self) -> list[str]:
        """The names of the model's terms."""
        names = self.schema.term_names(self.basis)
        return names if self.places is None else [names[k - 1] for k in self.places]

    def reported(self, values: Array) -> Array:
        """Cut values (1 + terms, ...) for the basis down to the constant and the model's terms."""
        return values if self.places is None else self.bk.take(values, np.r_[0, self.places])

    def select(self, ids: Selection) -> "Fitted":
        """Return the state of some problems, as a flat batch."""
        with self.bk.scope():
            solution, costs = pick_repeating((self.solution, self.costs), ids, self.bk)
        ridge, lacking = pick((self.ridge, self.lacking), ids, HOST)
        return self._replace(
            solution=solution, costs=costs, ridge=ridge, lacking=lacking, batch=(len(ids),)
        )

    def with_dims(self, dims: Dims | None) -> "Fitted":
        """Return the state of a fit whose y had these dimensions."""
        if dims is None:
            return self
        dims = dims.widened(len(self.batch) - (self.groups is not None), "ridge")
        return self._replace(dims=dims, layout=dims.layout)

    def with_lacking(self, lacking: Any) -> "Fitted":
        """Return the state with these levels lacking, which is no deficiency."""
        fitted, bk, status = self._replace(lacking=lacking), self.bk, self.solution.status
        if (change := fitted.rebased) is None:
            return fitted
        with bk.scope():
            is_whole = bk.from_numpy(
                ~change.dropped.any(axis=0) & (change.absent.any(axis=0) | lacking.any(axis=0))
            )
            is_whole = (
                is_whole
                & (status == int(Status.RANK_DEFICIENT))
                & (self.solution.dropped is not None)
            )
            return fitted._replace(
                solution=self.solution._replace(status=recode(status, is_whole, Status.OK, bk))
            )

    @property
    def rebased(self) -> Rebased | None:
        """How lacking levels change the terms."""
        if self.lacking is None:
            return None
        dropped = (
            np.zeros((self.basis.size, 1), bool)
            if self.solution.dropped is None
            else self.bk.to_numpy(self.solution.dropped)
        )
        padded = np.pad(dropped, [(int(not self.basis.intercept), 0), (0, 0)])
        return rebased(self.lacking, padded, self.schema, self.basis, self.places)

    def on(self, bk: Backend) -> "Fitted":
        """Return the same state on another backend."""
        with bk.scope():
            solution, costs = moved((self.whole().solution, self.costs), self.bk, bk)
        return self._replace(bk=bk, solution=solution, costs=costs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_by_host(self)


def flat_over(values: Any, batch: tuple[int, ...]) -> Any:
    """Flatten host values that broadcast to `batch`: (1 or B,). None stays None."""
    if values is None:
        return None
    return values.ravel() if values.size == 1 else np.broadcast_to(values, batch).flatten()


def dropped_terms(fitted: Fitted, *, absent: bool = True) -> Array:
    """Tell which terms (terms, B) each problem left out, with or without its `absent` levels."""
    bk, dropped = fitted.bk, fitted.solution.dropped
    if change := fitted.rebased:
        dropped = bk.from_numpy(change.dropped | (change.absent & absent))
    elif dropped is None:
        dropped = bk.full((1 + fitted.basis.n_terms, 1), False, bk.xp.bool)
    else:
        dropped = with_constant(dropped, fitted.basis, bk)
    return fitted.reported(dropped)[1:, :]
