"""What a model knows of its columns, and the names that follow from it."""

import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._inputs.kinds import DATES
from gramfit._solvers.design import Categorical
from gramfit._types import Array


class Column(NamedTuple):
    """One column of X."""

    name: str
    levels: tuple[str, ...] | None = None
    """For a category, its levels."""
    declared: tuple[str, ...] = ()
    """The order that the category's type gives its levels, seen or not. Otherwise they sort."""
    has_baseline: bool = True
    """False if the first level has an indicator too, as it does in place of an intercept."""

    @property
    def indicated(self) -> tuple[str, ...]:
        """The levels that have an indicator."""
        return (self.levels or ())[int(self.has_baseline) :]

    @property
    def width(self) -> int:
        """The number of features that the column becomes."""
        return 1 if self.levels is None else len(self.indicated)

    def united(self, other: Column) -> Column:
        """Return the column with the levels of both."""
        if self.levels is None or other.levels is None:
            return self
        declared = tuple(dict.fromkeys(self.declared + other.declared))
        return self._replace(
            levels=ordered({*self.levels, *other.levels}, declared), declared=declared
        )


def ordered(levels: set[str], declared: tuple[str, ...]) -> tuple[str, ...]:
    """Put levels in their declared order, and sort those that have none."""
    return (*(level for level in declared if level in levels), *sorted(levels - set(declared)))


class Schema(NamedTuple):
    """The columns of X."""

    n_columns: int
    columns: tuple[Column, ...] | None = None
    """None if X was an array, whose columns are known by position."""
    booleans: tuple[int, ...] = ()
    """The boolean columns."""
    kinds: tuple[str, ...] | None = None
    """What each column's numbers stand for, if that is known."""
    origins: tuple[int, ...] = ()
    """The day from which each column is read, if some dates lie too close for days since 1970."""
    given: tuple[str, ...] = ()
    """The names of all the columns of X, if the terms use only some."""
    picked: tuple[int, ...] = ()
    """The positions of those."""

    @property
    def boolean_features(self) -> tuple[int, ...]:
        """The features of the boolean columns."""
        features = self.features_of() if self.booleans else []
        return tuple(features[j].start for j in self.booleans)

    @property
    def time_column(self) -> int | None:
        """The position of the column of dates, if there is exactly one."""
        found = [j for j, kind in enumerate(self.kinds or ()) if kind.startswith(DATES)]
        return found[0] if len(found) == 1 else None

    @property
    def has_categories(self) -> bool:
        """Whether any column becomes indicators."""
        return any(column.levels is not None for column in self.columns or ())

    @property
    def categories(self) -> tuple[Categorical, ...]:
        """The categorical columns with levels, as features and levels."""
        if not self.has_categories:
            return ()
        found, start = [], 0
        for column, features in zip(self.spelled_out(), self.features_of(), strict=True):
            if column.levels:
                levels = slice(start, start := start + len(column.levels))
                found.append(Categorical(features, levels, column.has_baseline))
        return tuple(found)

    @property
    def n_features(self) -> int:
        """The number of features, indicators included."""
        return self.n_columns if self.columns is None else sum(c.width for c in self.columns)

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return [column.name for column in self.spelled_out()]

    def spelled_out(self) -> tuple[Column, ...]:
        """Return the columns, giving an array's the names x0, x1 and so on."""
        return self.columns or tuple(Column(f"x{j}") for j in self.picked or range(self.n_columns))

    def narrowed(self, picked: tuple[int, ...]) -> Schema:
        """Return the schema of some columns, or of all if none is picked."""
        if not picked:
            return self
        columns, kinds = (a and tuple(a[j] for j in picked) for a in (self.columns, self.kinds))
        booleans = tuple(k for k, j in enumerate(picked) if j in self.booleans)
        return Schema(len(picked), columns, booleans, kinds, (), tuple(self.names), picked)  # type: ignore[arg-type]

    def features_of(self) -> list[range]:
        """Return the features that each column becomes."""
        ends = itertools.accumulate((column.width for column in self.spelled_out()), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def rounding(self, precision: Any, bk: Backend) -> Array:
        """Return each feature's relative precision (features, 1), given each column's."""
        if self.has_categories:
            precision = np.repeat(precision, [column.width for column in self.spelled_out()])
        return bk.shared_constant(np.maximum(precision, bk.eps)[:, None])

    def feature_names(self, *, quoted: bool = False) -> list[str]:
        """Return the name of each feature. Names that read as other terms can be `quoted`."""
        names = []
        for column in self.spelled_out():
            is_misleading = quoted and re.search(r"[ ^\[]|^intercept$", column.name)
            name = f"`{column.name}`" if is_misleading else column.name
            own = [f"{name}[{level}]" for level in column.indicated]
            names += [name] if column.levels is None else own
        return names

    def term_names(self, basis: Basis) -> list[str]:
        """Return a distinct name for each term, in scikit-learn's style."""
        names = _term_names(self.feature_names(), basis)
        if len({*names, "intercept" * basis.intercept}) > len(names):
            return names
        return _term_names(self.feature_names(quoted=True), basis)


def _term_names(features: list[str], basis: Basis) -> list[str]:
    names = []
    for factors in basis.factors[1:, ::-1].tolist():
        powers = [(features[j], len(list(run))) for j, run in itertools.groupby(factors) if j >= 0]
        names.append(" ".join(name if k == 1 else f"{name}^{k}" for name, k in powers))
    return names
