"""The terms of a polynomial: their order, their powers and how they relate.

Terms are numbered with the constant as 0, then the features, then higher degrees in
scikit-learn's order. The terms of a lower degree are therefore a prefix.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit._types import Indices


class Product(NamedTuple):
    """One step of an expansion: `terms[target] = terms[source] * terms[feature]`."""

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

    @functools.cached_property
    def uncrossed(self) -> Indices:
        """The features that enter once."""
        return np.delete(np.arange(self.n_features), list(self.crossed))

    @functools.cached_property
    def products(self) -> tuple[Product, ...]:
        """The steps that build every term of degree two and up from earlier ones."""
        previous = 1 + np.array(self.crossed, dtype=np.intp)
        starts = list(range(len(self.crossed)))
        steps, end = [], 1 + self.n_features
        for _ in range(1, self.degree):
            first = end
            for position, feature in enumerate(self.crossed):
                source = previous[starts[position] :]
                starts[position] = end - first
                steps.append(Product(slice(end, end + len(source)), as_slice(source), 1 + feature))
                end += len(source)
            previous = np.arange(first, end)
        return tuple(steps)

    @functools.cached_property
    def products_without_constant(self) -> tuple[Product, ...]:
        """The same steps, for a buffer that has no row for the constant."""
        every = np.arange(-1, self.n_terms)
        return tuple(
            Product(slice(target.start - 1, target.stop - 1), as_slice(every[source]), feature - 1)
            for target, source, feature in self.products
        )

    @functools.cached_property
    def factors(self) -> Indices:
        """Each term's features from last to first, padded with -1: (1 + terms, degree)."""
        factors = np.full((1 + self.n_terms, max(self.degree, 1)), -1, dtype=np.intp)
        factors[1 : 1 + self.n_features, 0] = np.arange(self.n_features)
        for target, source, feature in self.products:
            factors[target] = factors[source]
            factors[target, np.count_nonzero(factors[target.start] >= 0)] = feature - 1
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
    def for_merging(self) -> "Basis":
        """These terms with a constant, which a summary needs to change its units."""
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
