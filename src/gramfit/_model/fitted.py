"""Everything that a model holds, and how per-problem results reach the user."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.polynomials import with_constant
from gramfit._basis.terms import Basis
from gramfit._devices import HOST, Backend, backend_of, pickled_by_host
from gramfit._inputs.coordinates import Dims, with_labels
from gramfit._inputs.kinds import Response
from gramfit._inputs.naming import Naming
from gramfit._inputs.schema import Schema
from gramfit._inputs.shapes import Layout
from gramfit._model.levels import Rebased, rebased
from gramfit._passes.records import as_index, copied, moved, pick, pick_repeating
from gramfit._solvers.solution import Solution, recode
from gramfit._status import FitWarning, Status
from gramfit._types import Array, Data, Indices, Selection

_PACKAGE = str(Path(__file__).parents[1])
_MOST_NAMES = 8
_SLAB_PROBLEMS = 4096
_FEW_TERMS = 8
_MEANING = {
    Status.NO_DATA: "no rows, or fewer than `min_obs`, so the coefficients are NaN",
    Status.NOT_CONVERGED: (
        "descent missed `tol` (raise `max_iter` or leave `learning_rate` unset), or a robust fit "
        "did not settle"
    ),
    Status.INACCURATE: (
        "float arithmetic cannot hold this answer; lower the degree, rescale the data, or remove "
        "wild values. A stream may fit better in memory"
    ),
}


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
    previous: Indices | None = None
    """For rolling windows, which are the last axis of the batch: the row before each, or -1."""
    strays: Any = None
    """The keys of rows that were clipped, though they lie within the final bounds."""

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


def _by_slabs(
    part: Callable[[range], Array], step: int, batch: tuple[int, ...], bk: Backend
) -> Array:
    """Store `part(ids)`, which is (..., problems), for each slab of the batch: (*batch, ...)."""
    count = math.prod(batch)
    with bk.scope(0):
        like = part(range(1))
        out = bk.empty((count, *like.shape[:-1]), like.dtype)

        def store(first: int) -> None:
            values = part(ids := range(first, min(first + step, count)))
            if like.ndim != 2 or like.shape[0] > _FEW_TERMS:
                bk.put(out, (as_index(ids), ...), bk.xp.moveaxis(values, -1, 0))
                return
            # A transposing copy is slow when its inner loop is so short.
            for k in range(like.shape[0]):
                bk.put(out, (as_index(ids), k), values[k, :])

        bk.map(store, range(0, count, step))
        return bk.xp.reshape(out, (*batch, *like.shape[:-1]))


def _slab_size(width: int, bk: Backend) -> int:
    return (
        max(_SLAB_PROBLEMS, bk.tile_elements // (8 * max(1, width))) if bk.mutable else sys.maxsize
    )


def per_problem(values: Array, batch: tuple[int, ...], bk: Backend) -> Array:
    """Return the engine's (..., 1 or B) as the user's (*batch, ...), in memory of its own."""
    xp, rest = bk.xp, tuple(values.shape[:-1])
    if batch and values.shape[-1] > (step := _slab_size(math.prod(rest), bk)):
        return _by_slabs(lambda ids: pick(values, ids, bk), step, batch, bk)
    with bk.scope():
        if batch:
            values = xp.broadcast_to(values, (*rest, math.prod(batch)))
            values = xp.permute_dims(values, (len(rest), *range(len(rest))))
        values = xp.reshape(copied(values, bk), (*batch, *rest))
    return bk.publish(values)


def in_slabs(compute: Callable[[Fitted], Array], fitted: Fitted) -> Array:
    """Compute a statistic as the user's (*batch, ...). A large batch is worked a slab at a time."""
    bk, step = fitted.bk, _slab_size(fitted.basis.size, fitted.bk)
    if math.prod(fitted.batch) > step and fitted.lacking is None:
        return _by_slabs(lambda ids: compute(fitted.select(ids)), step, fitted.batch, bk)
    with bk.scope():
        values = compute(fitted.whole())
    return per_problem(values, fitted.batch, bk)


def labelled(values: Array, fitted: Fitted, dims: Dims | None, *trailing: str) -> Data:
    """Name the axes of results (*batch, *trailing), if y was a DataArray."""
    if dims is None or fitted.bk.tracks_gradient:
        return values
    own = {} if fitted.groups is None else {"group": fitted.groups}
    every = ["intercept"] * fitted.basis.intercept + fitted.terms if trailing else []
    names = {"term": every[int(fitted.basis.intercept) :], "row": every, "column": every}
    own |= {name: names.get(name) for name in trailing}
    return with_labels(backend_of(values).to_numpy(values), dims.batch, dims.coords, own)


def warn(message: str) -> None:
    """Issue a `FitWarning` that points at the user's own call."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def count_statuses(status: Array, count: int, bk: Backend = HOST) -> dict[Status, int]:
    """Count the problems of each status that occurs."""
    codes = bk.to_numpy(status).ravel()
    if not codes.any():
        return {Status.OK: count}
    counts = np.bincount(codes) * (count // codes.size)
    return {Status(code): int(n) for code, n in enumerate(counts) if n}


def printable(text: str) -> str:
    """Keep a name from moving the cursor or breaking a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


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


def why_deficient(fitted: Fitted) -> str:
    """Say what became of dependent terms, and name those that some problem dropped."""
    with fitted.bk.scope():
        dropped = np.flatnonzero(
            fitted.bk.to_numpy(fitted.bk.xp.any(dropped_terms(fitted, absent=False), axis=-1))
        )
    if not len(dropped):
        return "the rows do not determine all the coefficients"
    names = fitted.terms
    listed = ", ".join(printable(names[k]) for k in dropped[:_MOST_NAMES])
    more = f" and {len(dropped) - _MOST_NAMES:,} more" * (len(dropped) > _MOST_NAMES)
    return (
        f"terms that earlier ones already give were dropped, and are NaN in `coef`: {listed}{more}"
    )


def warn_about(counts: dict[Status, int], fitted: Fitted, what: str = "problems") -> None:
    """Warn once for all the problems of a call that did not end well."""
    total = sum(counts.values())
    subject = "The fit is" if total == 1 else f"{{:,}} of {total:,} {what} ended"
    found = [
        f"{subject.format(n)} {status.name}: {_MEANING.get(status) or why_deficient(fitted)}."
        for status, n in counts.items()
        # Empty problems are usual in a batch, as the sea is on a map of the land.
        if status != Status.OK and (status != Status.NO_DATA or n == total or what != "problems")
    ]
    if found:
        warn(" ".join(found))
