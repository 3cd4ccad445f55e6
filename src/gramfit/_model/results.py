"""What a model says of its terms, its coefficients and how its fit ended."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit._devices import no_gradient
from gramfit._inputs.limits import check_memory
from gramfit._model import inference
from gramfit._model.curves import Curves
from gramfit._model.fitted import Fitted, dropped_terms
from gramfit._model.publishing import in_slabs, labelled, per_problem
from gramfit._types import Array


class Results:
    """A `Model`'s names, coefficients and statuses."""

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted
        self._prediction_curves: dict[str, Curves] = {}

    def _statistic(self, compute: Callable[[Fitted], Array], *trailing: str) -> Array:
        if self._fitted.bk.tracks_gradient:
            raise no_gradient("a model's statistics")
        return labelled(in_slabs(compute, self._fitted), self._fitted, self._fitted.dims, *trailing)

    def _result(self, compute: Callable[[Fitted], Array], *trailing: str) -> Array:
        """Compute what needs no covariance, and so may carry a gradient."""
        fitted = self._fitted._replace(
            solution=self._fitted.solution._replace(
                inv_cholesky=None, robust=self._fitted.solution.robust._replace(sandwich=None)
            )
        )
        return labelled(in_slabs(compute, fitted), fitted, fitted.dims, *trailing)

    @property
    def degree(self) -> int:
        """The highest degree among the terms."""
        return self._fitted.basis.degree

    @property
    def terms(self) -> list[str]:
        """The name of each term, such as "x0^2" or "area age". The constant is not among them."""
        return self._fitted.terms

    @property
    def features(self) -> list[str]:
        """The name of each feature. A category has one for each level but its baseline."""
        return self._fitted.schema.feature_names()

    @property
    def levels(self) -> dict[str, list[str]]:
        """The levels of each category. The first has no term, unless it is the intercept."""
        columns = self._fitted.schema.spelled_out()
        return {column.name: list(column.levels) for column in columns if column.levels is not None}

    @property
    def powers(self) -> NDArray[np.int64]:
        """The power of each feature in each term, as a NumPy array: (terms, features)."""
        basis = self._fitted.basis
        check_memory(basis, 8 * basis.n_terms * basis.n_features)
        powers = basis.powers.reshape(basis.n_terms, self._fitted.schema.n_features)
        return (
            powers if self._fitted.term_indices is None else powers[self._fitted.term_indices - 1]
        )

    @property
    def groups(self) -> NDArray[Any] | None:
        """The labels, which run along the last axis of the batch. None without groups."""
        return None if self._fitted.groups is None else self._fitted.groups.copy()

    @property
    def targets(self) -> list[str] | None:
        """The names of the columns of y, if it was a frame."""
        return None if self._fitted.targets is None else list(self._fitted.targets)

    @functools.cached_property
    def coef(self) -> Array:
        """Each term's coefficient in the user's units, or NaN if it is dropped: (..., terms)."""
        fitted = self._fitted
        if (slopes := inference.slopes_as_solved(fitted)) is not None:
            return labelled(
                per_problem(slopes, fitted.batch, fitted.bk), fitted, fitted.dims, "term"
            )
        return self._result(lambda f: inference.reported_coefficients(f)[1:, :], "term")

    @functools.cached_property
    def dropped(self) -> Array:
        """Whether each term was dropped as collinear with earlier ones: (..., terms)."""
        return self._result(dropped_terms, "term")

    @functools.cached_property
    def intercept(self) -> Array:
        """The constant, which is 0 if none was fitted: (...)."""
        return self._result(lambda f: inference.reported_coefficients(f)[0, :])

    @functools.cached_property
    def status(self) -> Array:
        """The `Status` code of each problem: (...)."""
        return self._result(lambda fitted: fitted.solution.status)

    @functools.cached_property
    def method(self) -> Array:
        """The `Method` code of each problem: (...)."""
        return self._result(lambda fitted: fitted.solution.method)

    @functools.cached_property
    def rank(self) -> Array:
        """The number of independent terms, the intercept among them: (...)."""
        return self._result(lambda fitted: fitted.solution.rank)

    @functools.cached_property
    def n_obs(self) -> Array:
        """The number of rows that counted: (...)."""
        return self._result(lambda fitted: fitted.solution.n_obs)

    @functools.cached_property
    def costs(self) -> Array:
        """(RSS + penalty) / (2 n_obs) after each step of descent: (..., steps). Else None."""
        return (
            None
            if self._fitted.costs is None
            else self._result(lambda fitted: fitted.costs, "step")
        )
