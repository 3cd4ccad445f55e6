"""The argument `terms`: names and tuples become products of features."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis, basis_for, basis_of
from gramfit._inputs.limits import MAX_CHOSEN_TERMS, MAX_DEGREE
from gramfit._inputs.schema import Schema
from gramfit._types import Indices


class Part(NamedTuple):
    """One factor of a term."""

    column: str
    level: str | None = None


Term = tuple[Part, ...]
_END_OF_NAME = re.compile(r"[ ^\[]|\Z")
_END_OF_LEVEL = re.compile(r"\](?= |\Z)")
_POWER = re.compile(r"(?:\^([1-9]\d{0,2}))?(?= |\Z)")


def as_terms(terms: Any) -> tuple[Any, ...]:
    """Return the argument as a tuple of names, positions and tuples of those."""
    listed = [terms] if isinstance(terms, str) or not isinstance(terms, Iterable) else terms
    found = tuple(tuple(term) if isinstance(term, list | tuple) else term for term in listed)
    for term in found:
        items = term if isinstance(term, tuple) else (term,)
        if not items or not all(
            isinstance(i, str | int | np.integer) and not isinstance(i, bool) for i in items
        ):
            raise TypeError(
                f"`terms` must hold names such as 'x0^2', or tuples of columns, but it holds "
                f"{term!r}."
            )
    return found


def _readings(text: str, columns: Mapping[str, int]) -> Iterator[Term]:
    """Yield each way to read a name. Columns and levels may hold spaces and brackets themselves."""
    for cut in _END_OF_NAME.finditer(text):
        column, rest = text[: cut.start()], text[cut.start() :]
        if column not in columns and column[:1] == column[-1:] == "`":
            column = column[1:-1]
        heads: list[tuple[Term, int]] = []
        if column in columns and rest.startswith("["):
            heads = [
                ((Part(column, rest[1 : end.start()]),), end.end())
                for end in _END_OF_LEVEL.finditer(rest)
            ]
        elif column in columns and (power := _POWER.match(rest)):
            heads = [((Part(column),) * int(power[1] or 1), power.end())]
        for head, end in heads:
            for tail in _readings(rest[end + 1 :], columns) if rest[end:] else [()]:
                yield head + tail


def _read(item: Any, columns: Mapping[str, int], *, in_tuple: bool) -> Term:
    if str(item) in columns and (in_tuple or not isinstance(item, str)):
        return (Part(str(item)),)
    if not isinstance(item, str) and -len(columns) <= item < len(columns):
        return (Part(list(columns)[item]),)
    # A level runs to the first bracket that lets the rest be read.
    found = [*itertools.islice(_readings(str(item), columns), 16)]
    if not found:
        raise ValueError(
            f"{item!r} is no term of the columns {list(columns)[:20]}. Write it as `model.terms` "
            f"does, as in 'a^2 b'."
        )
    if any(term != found[0] and not any(part.level for part in term) for term in found):
        raise ValueError(f"The term {item!r} can be read in two ways. Pass a tuple of its columns.")
    return found[0]


def parsed(terms: Iterable[Any], names: Sequence[str]) -> list[Term]:
    """Read each term as factors, in the order of the columns."""
    columns, found = {name: j for j, name in enumerate(names)}, []
    for term in terms:
        items = term if isinstance(term, tuple) else (term,)
        parts = [
            p for item in items for p in _read(item, columns, in_tuple=isinstance(term, tuple))
        ]
        if len(parts) > MAX_DEGREE:
            raise ValueError(f"The term {term!r} has a degree above the limit of {MAX_DEGREE}.")
        found.append(tuple(sorted(parts, key=lambda part: columns[part.column])))
    return found


def columns_used(terms: Iterable[Any] | None, names: Sequence[str]) -> tuple[int, ...]:
    """Return the columns that some terms hold, or nothing if that is all of them or none."""
    used = {part.column for term in parsed(terms or (), names) for part in term} if terms else ()
    return () if len(used) == len(names) else tuple(j for j, n in enumerate(names) if n in used)


class ChosenTerms:
    """Terms on the columns of one schema."""

    def __init__(self, terms: Iterable[Any], schema: Schema) -> None:
        self._schema, self._terms = schema, parsed(terms, schema.given or schema.names)
        if unread := {part.column for term in self._terms for part in term} - {*schema.names}:
            raise ValueError(f"The model has no term that holds {min(unread)!r}.")
        self._columns = dict(zip(schema.names, schema.spelled_out(), strict=True))
        self._features = dict(zip(schema.names, schema.features_of(), strict=True))
        booleans = {schema.names[j] for j in schema.booleans}
        for name in {
            a.column for t in self._terms for a, b in itertools.pairwise(t) if a.column == b.column
        }:
            if name in booleans or self._columns[name].levels is not None:
                raise ValueError(
                    f"`terms` holds a power of {name!r}, which is a category or a boolean and has "
                    f"none."
                )

    def _features_of(self, part: Part) -> Sequence[int]:
        column, features = self._columns[part.column], self._features[part.column]
        if part.level is None:
            return features
        if part.level not in column.indicated:
            why = (
                "the baseline, which has no term"
                if part.level in (column.levels or ())
                else "not one of its levels"
            )
            raise ValueError(f"A term names {part.level!r} of {part.column!r}, but that is {why}.")
        return [features[column.indicated.index(part.level)]]

    def closure(self, intercept: bool) -> Basis:
        """Return the least basis that holds the terms, with every level of their categories."""
        found: set[tuple[str, ...]] = set()
        pending, count = {tuple(part.column for part in term) for term in self._terms}, 0
        while pending := {term for term in pending if len(term) > 1} - found:
            found |= pending
            count += sum(math.prod(len(self._features[name]) for name in term) for term in pending)
            if count > MAX_CHOSEN_TERMS:
                raise ValueError(
                    f"`terms` and their lower-order terms exceed the limit of {MAX_CHOSEN_TERMS:,}."
                )
            pending = {term[:k] + term[k + 1 :] for term in pending for k in range(len(term))}
        products = (
            p for term in found for p in itertools.product(*map(self._features.__getitem__, term))
        )
        n_features = self._schema.n_features
        return (
            basis_of(n_features, products, intercept)
            if self._terms and n_features
            else basis_for(0, 0, (), intercept)
        )

    def _with_baselines(self, term: Term) -> Iterator[Term]:
        """Yield a term, after what stands in for its categories' first levels: the rest of it."""
        for k, part in enumerate(term):
            column = self._columns[part.column]
            if (
                part.level is None
                and column.levels is not None
                and column.has_baseline
                and len(term) > 1
            ):
                yield from self._with_baselines(term[:k] + term[k + 1 :])
        yield term

    def places(self, basis: Basis) -> Indices:
        """Return the terms' numbers in their closure, in the order given."""
        named = set(self._terms)
        terms = [
            t
            for term in self._terms
            for t in self._with_baselines(term)
            if t == term or t not in named
        ]
        return basis.places_of(dict.fromkeys(self.products(terms)))

    def products(self, terms: Iterable[Term] | None = None) -> Iterator[tuple[int, ...]]:
        """Yield the features of each term, and of each level where it holds a whole category."""
        named = set(self._terms)
        for term in self._terms if terms is None else terms:
            features = [*map(self._features_of, term)]
            for k, part in enumerate(term):
                has_every_level = part.level is None and not self._columns[part.column].has_baseline
                # Beside the rest of the term, a category needs no slope for its first level.
                if has_every_level and term[:k] + term[k + 1 :] in named:
                    features[k] = features[k][1:]
            yield from itertools.product(*features)
