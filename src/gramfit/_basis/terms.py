"""The terms of a polynomial: their order, their powers and how they relate.

Terms are numbered with the constant as 0, then the features, then higher degrees in
scikit-learn's order. The terms of a lower degree are therefore a prefix.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit._types import Indices


class Level(NamedTuple):
    """The terms of one degree. Each is a term of the degree below, times a feature."""

    start: int
    sources: Indices
    """Places among the terms of the degree below."""
    places: Indices
    """Places among the crossed features."""


class Product(NamedTuple):
    """One step of an expansion: `terms[target] = terms[source] * crossed[place]`."""

    target: slice
    source: slice | Indices
    place: int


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
    """The columns of a design: terms among which are the divisors of each.

    Make one with `basis_for`, which shares the tables.
    """

    n_features: int
    degree: int
    crossed: tuple[int, ...]
    """The features that have powers and products. The others enter once."""
    intercept: bool
    centred: bool
    """Whether the model has an intercept. A factor has a constant even if its model has none."""
    booleans: tuple[int, ...] = ()
    """The crossed features that are booleans. They have products, but no powers."""
    chosen: tuple[tuple[int, ...], ...] = ()
    """The features of each term above degree 1, if the polynomial is not a complete one."""
    level_runs: tuple[range, ...] = ()
    """The indicators of categories whose baseline a ridge penalizes too. They enter once."""

    @functools.cached_property
    def n_terms(self) -> int:
        """The number of terms, without the constant."""
        if self.chosen:
            return self.n_features + len(self.chosen)
        n_booleans, n_numbers = len(self.booleans), len(self.crossed) - len(self.booleans)
        products = sum(
            math.comb(n_booleans, k) * math.comb(n_numbers + self.degree - k, n_numbers)
            for k in range(min(n_booleans, self.degree) + 1)
        )
        return products - 1 + self.n_features - len(self.crossed)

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
    def crossed_index(self) -> slice | Indices:
        """The crossed features, as an index."""
        return as_slice(np.array(self.crossed, dtype=np.intp))

    @functools.cached_property
    def of_crossed(self) -> Basis:
        """The basis of the crossed features alone, with a constant. The terms keep their order."""
        places = {feature: place for place, feature in enumerate(self.crossed)}
        booleans = tuple(map(places.__getitem__, self.booleans))
        chosen = tuple(tuple(map(places.__getitem__, term)) for term in self.chosen)
        return Basis(len(places), self.degree, tuple(places.values()), True, True, booleans, chosen)

    @functools.cached_property
    def levels(self) -> tuple[Level, ...]:
        """How each degree from two up follows from the one below."""
        if self.chosen:
            return tuple(self._chosen_levels())
        below = np.array(self.crossed, dtype=np.intp)
        # A term is built from its first feature, so it takes terms that hold no earlier one.
        firsts, start, levels = np.arange(len(below)), 1 + self.n_features, []
        cuts = firsts + np.isin(self.crossed, self.booleans)
        for _ in range(1, self.degree):
            runs = [below[first:] for first in np.searchsorted(firsts, cuts)]
            firsts = np.repeat(np.arange(len(runs)), [len(run) for run in runs])
            levels.append(Level(start, np.concatenate(runs), firsts))
            below, start = np.arange(len(firsts)), start + len(firsts)
        return tuple(levels)

    def _chosen_levels(self) -> Iterator[Level]:
        below: dict[tuple[int, ...], int] = {(j,): j for j in range(self.n_features)}
        start = 1 + self.n_features
        for _, same_degree in itertools.groupby(self.chosen, len):
            terms = list(same_degree)
            places = np.searchsorted(self.crossed, [term[0] for term in terms])
            yield Level(start, np.array([below[term[1:]] for term in terms]), places)
            below, start = {term: k for k, term in enumerate(terms)}, start + len(terms)

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def products(self, shift: int = 0) -> tuple[list[Product], ...]:
        """Return each level as steps in place, in a buffer that lacks `shift` leading rows."""
        levels, below = [], 1 - shift
        for start, sources, places in self.levels:
            ends = [*np.flatnonzero(np.diff(places, prepend=-1)).tolist(), len(places)]
            levels.append(
                [
                    Product(
                        slice(start - shift + a, start - shift + b),
                        as_slice(below + sources[a:b]),
                        int(places[a]),
                    )
                    for a, b in itertools.pairwise(ends)
                ]
            )
            below = start - shift
        return tuple(levels)

    @functools.cached_property
    def factors(self) -> Indices:
        """Each term's features from last to first, padded with -1: (1 + terms, degree)."""
        factors, below = np.full((1 + self.n_terms, max(self.degree, 1)), -1, dtype=np.intp), 1
        factors[1 : 1 + self.n_features, 0] = np.arange(self.n_features)
        for k, (start, sources, places) in enumerate(self.levels, start=1):
            factors[start : start + len(places)] = factors[below + sources]
            factors[start : start + len(places), k] = np.take(self.crossed, places)
            below = start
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
        by_factor = np.append(random, np.uint64(0))[self.factors]
        return np.asarray(by_factor.sum(axis=1), np.uint64)

    @functools.cached_property
    def occurrences(self) -> tuple[Occurrences, ...]:
        """Where each crossed feature occurs."""
        terms, columns = np.nonzero(np.isin(self.factors, self.crossed))
        pairs = self.factors[terms, columns] * len(self.factors) + terms
        pairs, powers = np.unique(pairs, return_counts=True)
        features, terms = np.divmod(pairs, len(self.factors))
        lowered = self._numbered(self.keys[terms] - self.keys[1 + features])
        cuts = np.searchsorted(features, self.crossed[1:])
        parts = zip(
            self.crossed, *(np.split(a, cuts) for a in (terms, powers, lowered)), strict=False
        )
        return tuple(itertools.starmap(Occurrences, parts))

    @functools.cached_property
    def _by_key(self) -> Indices:
        return np.argsort(self.keys)

    def _numbered(self, keys: NDArray[np.uint64]) -> Indices:
        return self._by_key[np.searchsorted(self.keys[self._by_key], keys)]

    def places_of(self, terms: Iterable[tuple[int, ...]]) -> Indices:
        """Return the number of each term, given its features."""
        return self._numbered(np.array([self.keys[1:][list(t)].sum() for t in terms], np.uint64))

    def divisors(self, term: int) -> list[tuple[int, int]]:
        """Return each feature of a product, and the term that is left without it."""
        factors = self.factors[term][self.factors[term] >= 0]
        features = np.unique(factors) if len(factors) > 1 else factors[:0]
        lowered = self._numbered(self.keys[term] - self.keys[1 + features])
        return list(zip(features.tolist(), lowered.tolist(), strict=True))

    def __reduce__(self) -> tuple[type[Basis], tuple[object, ...]]:
        return Basis, astuple(self)

    @functools.cached_property
    def with_constant(self) -> Basis:
        """These terms with a constant, which a factor needs to change its units."""
        return self if self.intercept else replace(self, intercept=True)

    @functools.cached_property
    def complete(self) -> tuple[Basis, slice | Indices]:
        """The basis with a constant and every power, and where these coefficients lie in it."""
        first = int(not self.intercept)
        if not self.booleans:
            return self.with_constant, slice(first, 1 + self.n_terms)
        whole = replace(self, intercept=True, booleans=())
        return whole, whole._numbered(self.keys[first:])


@functools.lru_cache(maxsize=64)
def basis_for(
    n_features: int,
    degree: int,
    linear: tuple[int, ...] = (),
    intercept: bool = True,
    booleans: tuple[int, ...] = (),
) -> Basis:
    """Return the basis in which `linear` features enter once and `booleans` have no powers."""
    if degree == 0:
        return Basis(0, 0, (), intercept, intercept)
    crossed = tuple(sorted(set(range(n_features)) - set(linear)))
    booleans = tuple(sorted(set(booleans) - set(linear)))
    if crossed == booleans:
        degree = min(degree, len(booleans))
    if degree < 2:
        return Basis(n_features, 1, (), intercept, intercept)
    return Basis(n_features, degree, crossed, intercept, intercept, booleans)


def basis_of(n_features: int, products: Iterable[tuple[int, ...]], intercept: bool) -> Basis:
    """Return the basis of the features and some products, which hold the divisors of each."""
    chosen = tuple(sorted(products, key=lambda term: (len(term), term)))
    crossed, degree = {j for term in chosen for j in term}, max(map(len, chosen), default=1)
    complete = basis_for(
        n_features, degree, tuple(sorted({*range(n_features)} - crossed)), intercept
    )
    return (
        complete
        if complete.n_terms == n_features + len(chosen)
        else replace(complete, chosen=chosen)
    )


@functools.lru_cache(maxsize=64)
def with_level_runs(basis: Basis, runs: tuple[range, ...]) -> Basis:
    """Return the basis under whose ridge no level of these categories is special."""
    return replace(basis, level_runs=runs)
