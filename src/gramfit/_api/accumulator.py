"""`Accumulator`."""

import copy
import threading
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from gramfit._api.fitting import fit_partial
from gramfit._devices import backend_named
from gramfit._inputs.arrays import is_labelled
from gramfit._inputs.bounds import check_bounds
from gramfit._inputs.coordinates import Dims, check_same_dims
from gramfit._inputs.error_kinds import PLAIN_ERRORS, describe_errors
from gramfit._inputs.frames import as_frame
from gramfit._inputs.named import arranged
from gramfit._inputs.options import ModelOptions, check_penalty
from gramfit._inputs.problem import Known, NoGroupsError, read_problem
from gramfit._inputs.shapes import Layout
from gramfit._model.model import Model, model_with_warnings
from gramfit._streams.backlog import Backlog
from gramfit._streams.partial import SufficientStats, merge_parts
from gramfit._types import Data


class Accumulator:
    """A fit that takes its rows in chunks, in memory that does not grow with them.

    The answer is that of `fit` on all the rows, in whatever order and sizes they come. An
    accumulator pickles, so a long job can keep a checkpoint, and threads may share it.

    Parameters
    ----------
    degree, intercept, missing, axis, linear, terms, standardize, min_obs, backend
        As for `fit`.
    ridge, lasso, bounds
        As for `fit`. The method `fit` can replace them once the rows have been read.
    errors : {"classic", "known"}
        The other kinds need a second pass over the rows, which a stream cannot make.

    Examples
    --------
    >>> import gramfit as gf
    >>> acc = gf.Accumulator(degree=1)
    >>> for x, y in [([0, 1], [1, 3]), ([2], [5])]:
    ...     acc = acc.update(x, y)
    >>> acc.fit().coef.round(9)
    array([2.])
    """

    def __init__(
        self,
        degree: int = 1,
        *,
        intercept: bool = True,
        ridge: Data = 0.0,
        lasso: Data = 0.0,
        bounds: tuple[Data, Data] | None = None,
        missing: Literal["raise", "omit"] = "raise",
        axis: int | str | None = None,
        linear: Iterable[str | int] | str | int = (),
        terms: Iterable[Any] | None = None,
        standardize: bool = False,
        min_obs: int | None = None,
        errors: Literal["classic", "known"] = "classic",
        backend: str | None = None,
    ) -> None:
        self._options = ModelOptions.checked(
            degree, intercept, ridge, missing, linear, terms, standardize, min_obs, lasso, bounds
        )
        if describe_errors(errors) not in PLAIN_ERRORS:
            raise ValueError(
                f"This kind of errors ({describe_errors(errors)}) needs the residuals of every "
                f"row, which a stream "
                f"no longer has. Use `fit`, on Dask arrays if the rows do not fit in memory."
            )
        self._errors = errors
        if backend is not None:
            backend_named(backend)
        self._axis, self._backend = axis, backend
        self._part: SufficientStats | None = None
        self._backlog = Backlog()
        self._dims: Dims | None = None
        self._lock = threading.Lock()

    def update(self, X: Data, y: Data, *, weights: Data = None, groups: Data = None) -> Self:
        """Add a chunk of rows. If the chunk is refused, the accumulator is unchanged.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features)
        y : array or frame, shape (..., rows)
        weights, groups : array, optional
            As for `fit`. Each chunk needs the same columns and leading axes, and may bring new
            groups and new levels of a category.

        Returns
        -------
        Accumulator
            This one.

        Examples
        --------
        >>> import gramfit as gf
        >>> gf.Accumulator().update([0, 1], [1, 3]).update([2], [5])
        <Accumulator: degree 1, 3 rows>
        """
        with self._lock:
            if self._part is None or self._part.is_empty:
                # The first rows settle the columns, which other threads must then follow.
                self._add(*self._read(X, y, weights, groups))
                return self
        chunk = self._read(X, y, weights, groups)
        with self._lock:
            self._add(*chunk)
        return self

    def _add(self, chunk: SufficientStats | Backlog | None, dims: Dims | None) -> None:
        if not isinstance(chunk, Backlog):
            self._part = merge_parts(self._part, chunk)
        elif (backlog := self._backlog.joined(chunk)).is_full(self._part):
            self._part, self._backlog = backlog.merged_into(self._part), Backlog()
        else:
            self._backlog = backlog
        self._dims = self._dims or dims

    def _all_rows(self) -> SufficientStats | None:
        """Return the factor of all the rows so far, including those that were held back."""
        with self._lock:
            self._part, self._backlog = self._backlog.merged_into(self._part), Backlog()
            return self._part

    def _read(
        self, X: Data, y: Data, weights: Data, groups: Data
    ) -> tuple[SufficientStats | Backlog | None, Dims | None]:
        part, axis, known = self._part, self._axis, Known()
        if part is not None:
            # A frame may still bring names to columns that had none, and types to empty ones.
            is_open = as_frame("X", X) is not None and (not part.schema.columns or part.is_empty)
            schema = None if is_open else part.schema
            known = Known(schema, True, part.groups, part.targets, part.response)
            # Earlier chunks have shown where the rows are, should this one be square.
            is_batch = len(part.batch) > (part.groups is not None)
            if axis is None and is_batch and part.layout == Layout() and not is_labelled(y):
                axis = (self._dims and self._dims.layout.axis) or -1
        X, y, weights, groups, axis, dims = arranged(
            X, y, weights, groups, axis, self._dims, known.schema
        )
        try:
            problem = read_problem(
                X,
                y,
                weights=weights,
                groups=groups,
                axis=axis,
                omit=self._options.omit,
                intercept=self._options.intercept,
                terms=self._options.terms,
                backend=self._backend,
                known=known,
                allow_empty=True,
            )
        except NoGroupsError:
            return None, dims
        return Backlog.of(problem, part) or SufficientStats.of(problem, self._options), dims

    def __getstate__(self) -> dict[str, Any]:
        self._all_rows()
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def _settings(self) -> dict[str, Any]:
        """Return the settings that bear on the final fit, as opposed to the reading of chunks."""
        settings = self._options._asdict() | {"errors": self._errors}
        del settings["omit"]
        return settings | {"linear": set(self._options.linear)}

    def merge(self, other: Accumulator) -> Accumulator:
        """Return an accumulator with the rows of both. Neither of them changes.

        Parameters
        ----------
        other : Accumulator
            One with the same settings, on any backend.

        Returns
        -------
        Accumulator

        Examples
        --------
        >>> import gramfit as gf
        >>> a, b = gf.Accumulator().update([0, 1], [1, 3]), gf.Accumulator().update([2], [5])
        >>> a.merge(b)
        <Accumulator: degree 1, 3 rows>
        """
        if not isinstance(other, Accumulator):
            raise TypeError(f"`other` must be an Accumulator, but it is a {type(other).__name__}.")
        for (name, ours), theirs in zip(
            self._settings().items(), other._settings().values(), strict=True
        ):
            if not (np.array_equal(ours, theirs) if name in ("ridge", "lasso") else ours == theirs):
                raise ValueError(
                    f"Accumulators merge only if their `{name}` is the same, but one has {ours} "
                    f"and the other {theirs}."
                )
        both = copy.copy(self)
        check_same_dims(self._dims, other._dims)
        both._add(other._all_rows(), other._dims)
        return both

    def fit(
        self, *, ridge: Data = None, lasso: Data = None, bounds: tuple[Data, Data] | None = None
    ) -> Model:
        """Fit the rows so far. More may be added afterwards.

        Parameters
        ----------
        ridge, lasso, bounds : optional
            As for `gramfit.fit`. Each replaces the accumulator's own for this fit only.

        Returns
        -------
        Model

        Examples
        --------
        >>> import gramfit as gf
        >>> gf.Accumulator().update([0, 1, 2], [1, 3, 5]).fit().coef.round(9)
        array([2.])
        """
        if (part := self._all_rows()) is None:
            raise ValueError("The accumulator has no rows yet. Call `update(X, y)` first.")
        own = self._options
        options = own._replace(
            ridge=own.ridge if ridge is None else check_penalty("ridge", ridge),
            lasso=own.lasso if lasso is None else check_penalty("lasso", lasso),
            bounds=own.bounds if bounds is None else check_bounds(bounds),
        )
        fitted = fit_partial(part, options)._replace(errors=self._errors)
        return model_with_warnings(fitted.with_dims(self._dims))

    def __repr__(self) -> str:
        part = self._all_rows()
        n_rows = 0 if part is None else int(part.bk.to_numpy(part.factor.n_obs).max())
        batch = f"batch {part.batch}, up to " if part is not None and part.batch else ""
        return f"<Accumulator: degree {self._options.degree}, {batch}{n_rows:,} rows>"
