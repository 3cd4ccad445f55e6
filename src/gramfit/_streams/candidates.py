"""The candidates of a cross-validation, and the record of their errors."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis
from gramfit._devices import Backend
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.schema import Schema
from gramfit._inputs.terms import parsed
from gramfit._solvers.design import Design
from gramfit._streams.partial import SufficientStats
from gramfit._types import Array


class Grid(NamedTuple):
    """Every combination of some degrees, ridges and lassos."""

    each: list[ModelOptions]
    """The model of each degree, with all the ridges and no lasso."""
    highest: ModelOptions
    """Has the terms of them all."""
    ridges: Any
    lassos: Any
    schema: Schema

    @classmethod
    def of(
        cls,
        options: ModelOptions,
        degrees: Iterable[int] | None,
        ridges: Any,
        lassos: Any,
        schema: Schema,
    ) -> Grid:
        """List the models for some degrees. With chosen terms, None stands for all of them."""
        options = options._replace(ridge=ridges if ridges.any() else None)
        if options.terms is None:
            each = [options._replace(degree=degree) for degree in degrees or ()]
            return cls(each, max(each, key=lambda own: own.degree), ridges, lassos, schema)
        sizes = [*map(len, parsed(options.terms, schema.given or schema.names))]
        each = [
            options._replace(
                degree=d,
                terms=tuple(t for t, n in zip(options.terms, sizes, strict=True) if n <= d),
            )
            for d in degrees or [max(sizes, default=0)]
        ]
        return cls(each, options, ridges, lassos, schema)

    @property
    def basis(self) -> Basis:
        """The terms of all the candidates."""
        return self.highest.basis(self.schema)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of degrees, ridges and lassos."""
        return len(self.each), len(self.ridges), len(self.lassos)

    @property
    def is_standardized(self) -> bool:
        """Whether a penalty depends on the means and deviations of each fold."""
        return self.highest.standardize and bool(self.ridges.any() or self.lassos.any())

    def design(self, options: ModelOptions) -> Design:
        """Return one candidate's design. Chosen terms are all part of one basis."""
        return options.design(self.schema, self.basis if options.terms else None)


class Scores(NamedTuple):
    """What validation found. Errors are in units of `y_scale` squared."""

    bk: Backend
    errors: Array
    """(degrees, ridges, lassos, folds, B)"""
    fold_weights: Array
    """(folds, B): what each counts for in the mean. It is 0 for one with no row to score."""
    y_scale: Array
    variance: Array
    """(B,): that of y, in the same units."""
    statuses: list[tuple[Array, int]]
    """Each with its number of fits."""
    n_unscored: int = 0
    """The test rows whose level has no training row."""
    whole: Callable[[int], SufficientStats] | None = None
    """Gives the factor of all the rows for a degree, if that is at hand."""
    is_pooled: bool = False
    """Whether the folds were too many to keep, so that their mean stands as one fold."""

    def mean(self) -> Array:
        """Return the mean error (degrees, ridges, lassos, B) over the folds."""
        xp = self.bk.xp
        shares = self.fold_weights / xp.sum(self.fold_weights, axis=0)
        return xp.sum(xp.where(shares > 0, self.errors, 0.0) * shares, axis=-2)

    def at_folds(self, places: Any, n_folds: int) -> Scores:
        """Put these folds at some places among more, of which the others have no score."""
        if len(places) == n_folds:
            return self
        sources = np.full(n_folds, len(places))
        sources[places] = np.arange(len(places))
        return self.followed_by(None).reordered(sources)

    def followed_by(self, other: Scores | None) -> Scores:
        """Append the folds of another record, or else one fold that has no score."""
        xp = self.bk.xp
        if other is None:
            blank = xp.full_like(self.errors[..., :1, :], float("nan"))
            weights = xp.zeros_like(self.fold_weights[:1, :])
            other = self._replace(errors=blank, fold_weights=weights, statuses=[], n_unscored=0)
        count = self.errors.shape[-1]
        weights = [
            xp.broadcast_to(s.fold_weights, (s.errors.shape[-2], count)) for s in (self, other)
        ]
        errors = [self.errors, other.errors * (other.y_scale / self.y_scale) ** 2]
        return self._replace(
            errors=xp.concat(errors, axis=-2),
            fold_weights=xp.concat(weights),
            statuses=self.statuses + other.statuses,
            n_unscored=self.n_unscored + other.n_unscored,
        )

    def reordered(self, folds: Any) -> Scores:
        """Return some folds, in that order."""
        errors, weights = (
            self.bk.take(self.errors, folds, 3),
            self.bk.take(self.fold_weights, folds),
        )
        return self._replace(errors=errors, fold_weights=weights)
