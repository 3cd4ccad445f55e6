"""Checks on the arguments that are not data."""

import datetime
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit._basis.terms import Basis, basis_for, with_level_runs
from gramfit._inputs.arrays import as_host_floats, is_labelled
from gramfit._inputs.batches import broadcast_batches, flat_over
from gramfit._inputs.bounds import Bounds, bounds_by_term, check_bounds
from gramfit._inputs.limits import MAX_DEGREE, check_terms
from gramfit._inputs.schema import Schema
from gramfit._inputs.terms import ChosenTerms, as_terms
from gramfit._solvers.design import Design
from gramfit._types import Data, Indices


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return `value` if it is an integer in the range."""
    if isinstance(value, np.timedelta64 | datetime.timedelta):
        # NumPy counts a duration as an integer.
        raise TypeError(
            f"`{name}` is a count, but it is the duration {value!r}. Resample the rows to equal "
            "steps, and pass the number of steps."
        )
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if is_integer and low <= value and (high is None or value <= high):
        return int(value)
    span = f"of {low} or more" if high is None else f"from {low} to {high}"
    error = ValueError if isinstance(value, numbers.Real) else TypeError
    raise error(f"`{name}` must be an integer {span}, but it is {value!r}.")


def check_flag(name: str, value: Any) -> bool:
    """Return `value` if it is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, but it is {value!r}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Return `value` if it is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"`{name}` must be {' or '.join(map(repr, choices))}, but it is {value!r}."
        )
    return value


def check_non_negative(name: str, value: Data) -> Any:
    """Return one or many numbers, each finite and at least 0, as a NumPy array."""
    array = as_host_floats(name, value)
    if (array < 0).any():
        raise ValueError(f"`{name}` must be 0 or more, but it holds {array.min()}.")
    return array


def check_penalty(name: str, value: Data) -> Any:
    """Return the strengths of a penalty as a NumPy array, or None for a single 0."""
    if isinstance(value, int | float) and value == 0:
        return None
    if is_labelled(value) and np.ndim(value):
        raise TypeError(f"`{name}` broadcasts by position, so pass its `.values`.")
    strengths = check_non_negative(name, value)
    return strengths if strengths.ndim or strengths else None


class ModelOptions(NamedTuple):
    """The keywords that say which model to fit."""

    degree: int
    intercept: bool
    ridge: Any
    """A NumPy array, or None for no ridge."""
    omit: bool
    linear: tuple[str | int, ...]
    terms: tuple[Any, ...] | None = None
    standardize: bool = False
    min_obs: int = 1
    lasso: Any = None
    """Like `ridge`."""
    bounds: Bounds | None = None

    @classmethod
    def checked(
        cls,
        degree: Any,
        intercept: Any,
        ridge: Any,
        missing: Any,
        linear: Any,
        terms: Any = None,
        standardize: Any = False,
        min_obs: Any = None,
        lasso: Any = 0.0,
        bounds: Any = None,
    ) -> ModelOptions:
        """Check the keywords as users give them."""
        one_name = isinstance(linear, str) or not isinstance(linear, Iterable)
        linear = (linear,) if one_name else tuple(linear)
        if terms is not None and linear:
            raise ValueError("`terms` lists every term, so `linear` has nothing to add. Drop it.")
        if check_flag("standardize", standardize) and not intercept:
            raise ValueError("standardize=True centres the features, which needs an intercept.")
        return cls(
            check_integer("degree", degree, 0, MAX_DEGREE),
            check_flag("intercept", intercept),
            check_penalty("ridge", ridge),
            check_choice("missing", missing, ("raise", "omit")) == "omit",
            linear,
            None if terms is None else as_terms(terms),
            bool(standardize),
            1 if min_obs is None else max(1, check_integer("min_obs", min_obs, 0)),
            check_penalty("lasso", lasso),
            check_bounds(bounds),
        )

    @property
    def batch(self) -> tuple[int, ...]:
        """The batch axes that the penalties bring."""
        return broadcast_batches(self.batches)

    @property
    def batches(self) -> dict[str, tuple[int, ...]]:
        """The same, for each penalty by name."""
        return {"`ridge`": np.shape(self.ridge), "`lasso`": np.shape(self.lasso)}

    @property
    def is_constrained(self) -> bool:
        """Whether there is a lasso or a bound, which the active-set method must solve."""
        return self.bounds is not None or (self.lasso is not None and bool(self.lasso.any()))

    @property
    def fixes_origin(self) -> bool:
        """Whether moving a feature's origin could change the fit."""
        needs_origin = self.ridge is not None or self.is_constrained
        return self.terms is not None or (needs_origin and self.degree > 1)

    def penalties(self, batch: tuple[int, ...]) -> tuple[Any, Any]:
        """Return the ridge and the lasso of each problem of a batch, as (1 or B,) or None."""
        return flat_over(self.ridge, batch), flat_over(self.lasso, batch)

    def places(self, schema: Schema, basis: Basis) -> Indices | None:
        """Return the numbers in `basis` of the terms, if the user chose them."""
        return None if self.terms is None else ChosenTerms(self.terms, schema).places(basis)

    def design(self, schema: Schema, basis: Basis | None = None) -> Design:
        """Return the model on these columns. Its terms may be part of a larger `basis`."""
        basis = basis or self.basis(schema)
        places, is_constrained = self.places(schema, basis), self.is_constrained and basis.n_terms
        penalized = self.ridge is not None or (self.is_constrained and self.lasso is not None)
        # Only a complete polynomial has a well-conditioned basis through the origin.
        is_whole = places is None or (
            len(places) == basis.n_terms and (basis.intercept or not basis.chosen)
        )
        standardized = self.standardize and penalized and basis.n_features > 0
        chosen = None if places is None or is_whole else np.sort(places)
        categories = schema.categories if basis.n_features else ()
        design = Design(basis, chosen, categories, standardized, penalized)
        if is_constrained:
            design = design._replace(bounds=bounds_by_term(self.bounds, basis, places))
        if self.bounds is not None and standardized and basis.crossed:
            raise ValueError(
                "`bounds` apply to the coefficients in your units, and standardize=True mixes "
                "those of a polynomial. Scale the features with `gf.normalize_z` first instead."
            )
        runs = tuple(c.features for c in categories if c.has_baseline and c.features)
        if penalized and runs and design.is_plain:
            design = design._replace(basis=with_level_runs(basis, runs))
        return design

    def basis(self, schema: Schema) -> Basis:
        """Return the terms of the model on these columns, and the divisors that they lack."""
        if self.terms is None:
            basis = self._complete(schema)
        else:
            basis = ChosenTerms(self.terms, schema).closure(self.intercept)
        if basis.size == 0:
            raise ValueError(
                "There are no terms and no intercept to fit. Raise `degree`, or keep the intercept."
            )
        check_terms(basis)
        return basis

    def _complete(self, schema: Schema) -> Basis:
        once: set[int] = set()
        if self.linear or schema.has_categories:
            features = schema.features_of()
            named = self.positions(schema)
            for j, column in enumerate(schema.spelled_out()):
                if j in named or column.levels is not None:
                    once.update(features[j])
        if self.degree == 0 and once:
            raise ValueError(
                "degree=0 fits a constant, so it cannot take `linear` or categorical columns. "
                "Use degree=1 on those columns alone."
            )
        return basis_for(
            schema.n_features,
            self.degree,
            tuple(sorted(once)),
            self.intercept,
            schema.boolean_features,
        )

    def by_position(self, schema: Schema) -> ModelOptions:
        """Return the same options, for plain arrays of a schema's columns, none a category."""
        terms = self.terms and tuple(ChosenTerms(self.terms, schema).products())
        return self._replace(linear=tuple(self.positions(schema)), terms=terms)

    def positions(self, schema: Schema) -> set[int]:
        """Return the columns that `linear` names."""
        return {self._position(entry, schema) for entry in self.linear}

    @staticmethod
    def _position(entry: Any, schema: Schema) -> int:
        names = schema.names
        is_position = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        is_position = is_position and -len(names) <= entry < len(names)
        if str(entry) in names:
            if is_position and names[entry] != str(entry):
                raise ValueError(
                    f"`linear` holds {entry}, which is both the name of a column and the position "
                    f"of column {names[entry]!r}. Pass the name as text, as in {str(entry)!r}."
                )
            return names.index(str(entry))
        if is_position:
            return int(entry) % len(names)
        raise ValueError(
            f"`linear` names {entry!r}, which is not a column of `X`. Give positions from 0 to "
            f"{len(names) - 1}, or names from {names[:20]}."
        )


def check_seed(seed: Any) -> int | None:
    """Return `seed` if it is None or an integer that NumPy takes."""
    return None if seed is None else check_integer("seed", seed, 0, 2**32 - 1)


def shuffled_rows(n_rows: int, seed: Any) -> Any:
    """Return a random order. NumPy never changes this generator, and scikit-learn uses it too."""
    return np.random.RandomState(check_seed(seed)).permutation(n_rows)
