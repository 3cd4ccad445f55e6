"""The terms of a polynomial: their order, their powers and how they relate.

Terms are numbered with the constant as 0, then the features, then higher degrees in
scikit-learn's order. The terms of a lower degree are therefore a prefix.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit._types import Indices


class Level(NamedTuple):
    """The terms of one degree. Each is a term of the degree below, times a feature."""

    start: int
    sources: Indices
    """Places among the terms of the degree below."""
    features: Indices


class Product(NamedTuple):
    """One step of an expansion: `terms[target] = terms[source] * features[feature]`."""

    target: slice
    source: slice | Indices
    feature: int


class Occurrences(NamedTuple):
    """The terms that hold one feature, its power in each, and each with that power lowered."""

    feature: int
    terms: Indices
    powers: Indices
    lowered: Indices


def as_slice(index: Indices) -> slice | Indices:
    """Return an equal slice if the positions are consecutive, since a slice copies nothing."""
    if len(index) and np.array_equal(index, np.arange(index[0], index[0] + len(index))):
        return slice(int(index[0]), int(index[0]) + len(index))
    return index


@dataclass(frozen=True)
class Basis:
    """The columns of a design. Make one with `basis_for`, which shares the tables."""

    n_features: int
    degree: int
    crossed: tuple[int, ...]
    """The features that have powers and products. The others enter once."""
    intercept: bool
    centred: bool
    """Whether work may move to another origin, which only a model with an intercept allows."""

    @functools.cached_property
    def n_terms(self) -> int:
        """The number of terms, without the constant."""
        products = math.comb(len(self.crossed) + self.degree, self.degree) - 1
        return products + self.n_features - len(self.crossed)

    @functools.cached_property
    def size(self) -> int:
        """The number of coefficients."""
        return self.n_terms + self.intercept

    @property
    def is_linear(self) -> bool:
        """Whether the terms are just the features."""
        return self.n_features > 0 and not self.crossed

    @functools.cached_property
    def uncrossed(self) -> Indices:
        """The features that enter once."""
        return np.delete(np.arange(self.n_features), list(self.crossed))

    @functools.cached_property
    def levels(self) -> tuple[Level, ...]:
        """How each degree from two up follows from the one below."""
        below = np.array(self.crossed, dtype=np.intp)
        # A term is built from its first feature, so it takes terms that hold no earlier one.
        first_features, start, levels = below, 1 + self.n_features, []
        for _ in range(1, self.degree):
            runs = [below[first_features >= feature] for feature in self.crossed]
            first_features = np.repeat(self.crossed, [len(run) for run in runs])
            levels.append(Level(start, np.concatenate(runs), first_features))
            below, start = np.arange(len(first_features)), start + len(first_features)
        return tuple(levels)

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def products(self, shift: int = 0) -> tuple[Product, ...]:
        """Return the levels as steps in place, in a buffer that lacks `shift` leading rows."""
        steps, below = [], 1 - shift
        for start, sources, features in self.levels:
            ends = [*np.flatnonzero(np.diff(features, prepend=-1)).tolist(), len(features)]
            for first, stop in itertools.pairwise(ends):
                target = slice(start - shift + first, start - shift + stop)
                source = as_slice(below + sources[first:stop])
                steps.append(Product(target, source, int(features[first])))
            below = start - shift
        return tuple(steps)

    @functools.cached_property
    def factors(self) -> Indices:
        """Each term's features from last to first, padded with -1: (1 + terms, degree)."""
        factors = np.full((1 + self.n_terms, max(self.degree, 1)), -1, dtype=np.intp)
        factors[1 : 1 + self.n_features, 0] = np.arange(self.n_features)
        for target, source, feature in self.products():
            factors[target] = factors[source]
            factors[target, np.count_nonzero(factors[target.start] >= 0)] = feature
        return factors

    @property
    def powers(self) -> NDArray[np.int64]:
        """The power of each feature in each term: (terms, features)."""
        powers = np.zeros((self.n_terms, self.n_features), dtype=np.int64)
        for features in self.factors[1:].T:
            (terms,) = np.nonzero(features >= 0)
            powers[terms, features[terms]] += 1
        return powers

    @functools.cached_property
    def keys(self) -> NDArray[np.uint64]:
        """A hash of each term, such that the key of a product is the sum of its factors' keys."""
        random = np.random.default_rng(0).integers(2**64, size=self.n_features, dtype=np.uint64)
        keys: NDArray[np.uint64] = np.append(random, np.uint64(0))[self.factors].sum(axis=1)
        return keys

    @functools.cached_property
    def occurrences(self) -> tuple[Occurrences, ...]:
        """Where each crossed feature occurs."""
        order = np.argsort(self.keys)
        found = []
        for feature in self.crossed:
            powers = np.count_nonzero(self.factors == feature, axis=1)
            (terms,) = np.nonzero(powers)
            lowered = self.keys[terms] - self.keys[1 + feature]
            position = np.searchsorted(self.keys, lowered, sorter=order)
            found.append(Occurrences(feature, terms, powers[terms], order[position]))
        return tuple(found)

    def __reduce__(self) -> tuple[type["Basis"], tuple[object, ...]]:
        return Basis, (self.n_features, self.degree, self.crossed, self.intercept, self.centred)

    @functools.cached_property
    def with_constant(self) -> "Basis":
        """These terms with a constant, which a factor needs to change its units."""
        return self if self.intercept else replace(self, intercept=True)


@functools.lru_cache(maxsize=64)
def basis_for(
    n_features: int, degree: int, linear: tuple[int, ...] = (), intercept: bool = True
) -> Basis:
    """Return the basis in which the features in `linear` enter once. Degree 0 uses none."""
    if degree == 0:
        return Basis(0, 0, (), intercept, intercept)
    crossed = tuple(sorted(set(range(n_features)) - set(linear))) if degree > 1 else ()
    return Basis(n_features, degree if crossed else 1, crossed, intercept, intercept)
