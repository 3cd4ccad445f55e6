"""What a solver is asked to do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._passes.records import pick
from gramfit._passes.rows import Rows
from gramfit._passes.slabs import map_slabs
from gramfit._solvers.tolerances import Goal
from gramfit._sums.factor import Factor
from gramfit._types import Array, Selection


class Task(NamedTuple):
    """A flat batch of problems, known by their rows or else by their factor."""

    bk: Backend
    n_problems: int
    basis: Basis
    ridge: Array | None
    """(1 or B,)"""
    rounding: Array
    """(features, 1 or B): the input's relative precision."""
    goal: Goal
    given_rows: Rows | None = None
    factor: Factor | None = None
    n_merges: int = 0
    """How many merges in a row have rounded the factor."""
    standard_rows: Rows | None = None
    """The rows whose means and deviations `standardize` takes, if they have other weights."""
    n_masked: Array | None = None
    """(B,): how many columns are 0 because they are no terms of a problem's own model."""
    lasso: Array | None = None
    """(1 or B,)"""
    may_absorb: bool = False
    """Whether there is one design with no ridge, and the caller can read a `LevelInverse`."""

    @classmethod
    def on_rows(cls, rows: Rows, basis: Basis, ridge: Array | None, rounding: Array) -> Task:
        """Describe a fit of rows that are at hand."""
        used = rounding[: basis.n_features, :]
        return cls(rows.bk, rows.n_problems, basis, ridge, used, Goal.usual(rows.bk), rows)

    def on_factor(self, factor: Factor) -> Task:
        """Return the same task, with the rows reduced to their factor."""
        return self._replace(given_rows=None, factor=factor)

    @property
    def rows(self) -> Rows:
        """The rows, for a method that reads them."""
        assert self.given_rows is not None
        return self.given_rows

    def with_penalties(self, ridge: Any, lasso: Any) -> Task:
        """Set penalties (1 or B,) that are on the host, or None."""
        ridge, lasso = (None if a is None else self.bk.constant(a) for a in (ridge, lasso))
        return self._replace(ridge=ridge, lasso=lasso)

    @property
    def penalty(self) -> Array | None:
        """(1 or B,): a number that is above 0 for the problems that have a ridge or a lasso."""
        given = [strength for strength in (self.ridge, self.lasso) if strength is not None]
        return sum(given[1:], given[0]) if given else None

    @property
    def is_penalized(self) -> Any:
        """Which problems (1 or B,) have a penalty, on the host."""
        found = np.zeros(1, bool) if self.penalty is None else self.bk.to_numpy(self.penalty) > 0
        return found[:1] if found.all() else found

    @property
    def has_one_matrix(self) -> bool:
        """Whether the problems differ only in their targets."""
        if self.ridge is not None and self.ridge.shape[0] > 1:
            return False
        if self.given_rows is not None:
            return self.given_rows.shares_design
        return self.factor is not None and self.factor.upper.shape[-1] == 1

    def select(self, ids: Selection) -> Task:
        """Return the task of some problems, in rising order."""
        if len(ids) == self.n_problems:
            return self
        names = ("ridge", "lasso", "factor", "rounding", "n_masked")
        own = {name: pick(getattr(self, name), ids, self.bk) for name in names}
        rows = self.given_rows and self.given_rows.select(ids)
        return self._replace(n_problems=len(ids), given_rows=rows, **own)

    def in_slabs[Record](self, function: Callable[..., Record], *records: Any) -> Record:
        """Call `function(task, *records)` on each slab of problems, and join the results."""
        if self.has_one_matrix:
            # All else is no larger than the answer.
            return function(self, *records)
        size, rows = self.basis.size, self.given_rows
        return map_slabs(
            lambda ids: function(self.select(ids), *pick(records, ids, self.bk)),
            [range(self.n_problems)] if rows is None else rows.classes(),
            size * (size if rows is None else min(size, max(rows.n_rows, 32))),
            self.bk,
        )
