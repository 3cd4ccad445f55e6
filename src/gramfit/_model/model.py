"""The result of a fit."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gramfit._devices import Backend, no_gradient
from gramfit._inputs.arrays import is_dask, is_labelled
from gramfit._inputs.coordinates import with_labels
from gramfit._inputs.features import UnseenLevelError, read_features
from gramfit._inputs.limits import check_memory
from gramfit._inputs.named import arranged, arranged_points
from gramfit._inputs.options import check_choice
from gramfit._inputs.shapes import Layout
from gramfit._inputs.stored import in_blocks, is_lazy
from gramfit._model import inference, on_dask, prediction
from gramfit._model.curves import Curves, intervals_at, slopes_at
from gramfit._model.fitted import (
    Fitted,
    count_statuses,
    dropped_terms,
    labelled,
    per_problem,
    printable,
    warn,
    warn_about,
)
from gramfit._model.report import Report, make_report
from gramfit._model.storage import read_model, write_model
from gramfit._types import Array, Data

_TERMS_IN_REPR = 6


class Model:
    """One fitted polynomial, or a batch of them.

    Get one from `fit`, `Accumulator.fit`, `cross_validate` or `load`. It holds no rows, and each
    statistic is computed when it is first asked for. Shapes below write the batch as `...`,
    which is empty for a single problem.

    Examples
    --------
    >>> import gramfit as gf
    >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
    >>> model
    <Model: y = 0.7 + 2.2 x0; 4 rows, R² 0.930769, OK>
    """

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted
        self._prediction_curves: dict[str, Curves] = {}

    def __reduce__(self) -> tuple[type["Model"], tuple[Fitted]]:
        return Model, (self._fitted,)

    def _statistic(self, compute: Callable[[Fitted], Array], *trailing: str) -> Array:
        if self._fitted.bk.tracks_gradient:
            raise no_gradient("a model's statistics")
        return self._result(compute, *trailing)

    def _result(self, compute: Callable[[Fitted], Array], *trailing: str) -> Array:
        fitted = self._fitted
        with fitted.bk.scope():
            values = compute(fitted)
        return labelled(
            per_problem(values, fitted.batch, fitted.bk), fitted, fitted.dims, *trailing
        )

    @functools.cached_property
    def _coefficients(self) -> Array:
        fitted = self._fitted
        with fitted.bk.scope():
            return inference.reported_coefficients(fitted)

    @functools.cached_property
    def _errors(self) -> Array:
        with self._fitted.bk.scope():
            return inference.standard_errors(self._fitted)

    @property
    def degree(self) -> int:
        """The highest degree among the terms."""
        return self._fitted.basis.degree

    @property
    def terms(self) -> list[str]:
        """The name of each term, such as "x0^2" or "area age". The constant is not among them."""
        return self._fitted.schema.term_names(self._fitted.basis)

    @property
    def features(self) -> list[str]:
        """The name of each feature. A category has one for each level but its first."""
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
        return basis.powers.reshape(basis.n_terms, self._fitted.schema.n_features)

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
        return self._result(lambda _: self._coefficients[1:, :], "term")

    @functools.cached_property
    def dropped(self) -> Array:
        """Whether each term was left out, as earlier ones already give it: (..., terms)."""
        return self._result(dropped_terms, "term")

    @functools.cached_property
    def intercept(self) -> Array:
        """The constant, which is 0 if none was fitted: (...)."""
        return self._result(lambda _: self._coefficients[0, :])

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
    def r2(self) -> Array:
        """Weighted R² on the fitted rows: (...). With no intercept it is measured about 0."""
        return self._statistic(
            lambda f: inference.explained_share(f.solution.rss, f.solution.tss, f.bk)
        )

    @functools.cached_property
    def residual_std(self) -> Array:
        """The noise of a row of weight 1, as sqrt(RSS / (n_obs - rank)): (...)."""
        return self._statistic(inference.residual_std)

    @functools.cached_property
    def costs(self) -> Array:
        """(RSS + penalty) / (2 n_obs) after each step of descent: (..., steps). Else None."""
        return (
            None
            if self._fitted.costs is None
            else self._result(lambda fitted: fitted.costs, "step")
        )

    @functools.cached_property
    def stderr(self) -> Array:
        """The standard error of each coefficient, or NaN where it has none: (..., terms)."""
        return self._statistic(lambda _: self._errors[1:, :], "term")

    @functools.cached_property
    def intercept_stderr(self) -> Array:
        """The standard error of the intercept, or NaN where it has none: (...)."""
        return self._statistic(lambda _: self._errors[0, :])

    @functools.cached_property
    def pvalues(self) -> Array:
        """The two-sided p-value of each coefficient, from Student's t: (..., terms)."""
        return self._statistic(lambda fitted: inference.p_values(fitted)[1:, :], "term")

    def conf_int(self, level: float = 0.95) -> Array:
        """Return a confidence interval for each coefficient.

        Parameters
        ----------
        level : float, default 0.95
            The coverage, between 0 and 1.

        Returns
        -------
        array, shape (..., terms, 2)
            The lower and upper ends.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.conf_int(0.9).round(2)
        array([[0.96, 3.44]])
        """

        def ends(fitted: Fitted) -> Array:
            coef = self._coefficients[1:, :]
            half = inference.quantile(fitted, level) * self._errors[1:, :]
            return fitted.bk.xp.stack([coef - half, coef + half], axis=1)

        return self._statistic(ends, "term", "end")

    def summary(self) -> Report:
        """Return a table of the coefficients and their statistics.

        Returns
        -------
        str
            Text for a terminal, which a notebook shows as HTML. For more than four problems it
            gives the spread across them.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.summary().splitlines()[0]
        'Least squares of degree 1'
        """
        return make_report(self._fitted)

    def predict(
        self, X: Data, *, groups: Data = None, unseen: Literal["raise", "nan"] = "raise"
    ) -> Array:
        """Return the fitted polynomials at new rows.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features)
            Its leading axes broadcast against the model's. A frame's columns are matched by
            name. A dict or a vector may give one row. A row with NaN gives NaN, and a Dask
            array gives a lazy result.
        groups : array, shape (rows,), optional
            Each row's label, for a model that was fitted by groups.
        unseen : {"raise", "nan"}
            What to do with a level or a group that the model was not fitted on.

        Returns
        -------
        array, shape (..., rows)
            In the library of `X`, with the rows where `y` had them. The type is the widest of
            float32 and those of `X` and the fitted `y`.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.predict([10]).round(9)
        array([22.7])
        """
        return self._predict(X, groups, check_choice("unseen", unseen, ("raise", "nan")))

    def _predict(self, X: Data, groups: Data, unseen: str) -> Array:
        fitted = self._fitted
        X, groups, finish = _points(fitted, X, groups)
        if is_dask(blocks := in_blocks(X)):
            values = on_dask.predict(fitted, blocks, groups, unseen)
            return finish(values if blocks is X else values.compute())

        def cached_curves(bk: Backend) -> Curves:
            if bk.tracks_gradient:
                return prediction.plain_curves(fitted, bk)
            if bk.place not in self._prediction_curves:
                self._prediction_curves[bk.place] = prediction.plain_curves(fitted, bk)
            return self._prediction_curves[bk.place]

        return finish(prediction.predict(fitted, X, groups, cached_curves, unseen))

    def predict_interval(
        self,
        X: Data,
        level: float = 0.95,
        kind: Literal["observation", "mean"] = "observation",
        *,
        groups: Data = None,
    ) -> tuple[Array, Array]:
        """Return intervals around the predictions.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features)
            As for `predict`.
        level : float, default 0.95
            The coverage, between 0 and 1.
        kind : {"observation", "mean"}
            Whether to cover a new row of weight 1, or the true curve.
        groups : array, shape (rows,), optional
            As for `predict`.

        Returns
        -------
        lower, upper : array, shape (..., rows)
            NaN where the model has no standard errors.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> [end.round(1) for end in model.predict_interval([1.5], kind="mean")]
        [array([2.]), array([6.])]
        """
        fitted = self._fitted
        observation = check_choice("kind", kind, ("observation", "mean")) == "observation"
        X, groups, finish = _points(fitted, X, groups)
        lower, upper = prediction.evaluate(
            fitted,
            X,
            groups,
            lambda bk: prediction.curves_with_errors(fitted, bk, level),
            lambda points, c: intervals_at(points, c, fitted.basis, observation=observation),
            lambda out, _: [fitted.layout.arrange(out[end, ...]) for end in (0, 1)],
            "`predict_interval`",
        )
        return finish(lower), finish(upper)

    def slope(self, X: Data, *, groups: Data = None) -> tuple[Array, Array]:
        """Return the derivative with respect to each feature, and its standard error.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features)
            As for `predict`.
        groups : array, shape (rows,), optional
            As for `predict`.

        Returns
        -------
        value, stderr : array, shape (..., rows, features)
            In the order of `features`. An indicator's slope is its step from the first level,
            and a date's is per day.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> [part.round(2) for part in model.slope([10])]
        [array([[2.2]]), array([[0.42]])]
        """
        fitted, n = self._fitted, self._fitted.basis.n_features
        if self.degree == 0:
            raise ValueError("A model of degree 0 is a constant, so it has no slopes.")

        def halves(out: Array, bk: Backend) -> list[Array]:
            parts = (bk.xp.moveaxis(out[start : start + n, ...], 0, -1) for start in (0, n))
            return [fitted.layout.arrange(part, n_trailing=1) for part in parts]

        X, groups, finish = _points(fitted, X, groups)
        value, stderr = prediction.evaluate(
            fitted,
            X,
            groups,
            functools.partial(prediction.curves_with_errors, fitted),
            lambda points, curves: slopes_at(points, curves, fitted.basis),
            halves,
            "`slope`",
        )
        return finish(value, "feature"), finish(stderr, "feature")

    def score(self, X: Data, y: Data, *, weights: Data = None, groups: Data = None) -> Array:
        """Return R² on some rows, measured about their own mean.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features)
        y : array or frame, shape (..., rows)
            Laid out as in the fit. Gaps are dropped if the fit had `missing="omit"`.
        weights, groups : array, optional
            As for `fit`.

        Returns
        -------
        array, shape (...)

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> print(model.score([0, 10], [0.7, 22.7]).round(9))
        1.0
        """
        fitted = self._fitted
        axis = (
            None
            if fitted.dims or not is_labelled(y) or y.ndim == 1
            else prediction.axis_for_new_y(fitted)
        )
        *given, _, dims = arranged(X, y, weights, groups, axis, fitted.dims, fitted.schema)
        fitted, given = (
            fitted._replace(layout=Layout()) if dims else fitted,
            [*map(in_blocks, given)],
        )
        values = (on_dask if any(map(is_lazy, given)) else prediction).score(fitted, *given)
        dims = dims or fitted.dims
        return labelled(
            values, fitted, dims and dims.widened(values.ndim - (fitted.groups is not None), "dim")
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `load` and every later release can read.

        Parameters
        ----------
        path : path
            Used as given; `.npz` is the usual suffix. It is replaced atomically.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.save("line.npz")
        """
        write_model(self._fitted, path)

    def __repr__(self) -> str:
        fitted = self._fitted
        count, n_terms = math.prod(fitted.batch), fitted.basis.n_terms
        counts = count_statuses(fitted.solution.status, count, fitted.bk)
        if fitted.batch:
            statuses = ", ".join(f"{n:,} {status.name}" for status, n in counts.items())
            form = f"degree {self.degree}, {n_terms:,} terms"
            return f"<Model: {form}, batch {fitted.batch}, {statuses}>"
        intercept, *coef = fitted.bk.to_numpy(self._coefficients)[:, 0]
        dropped = np.asarray(self.dropped) if fitted.dims else fitted.bk.to_numpy(self.dropped)
        kept = [
            (c, name) for c, name, out in zip(coef, self.terms, dropped, strict=True) if not out
        ]
        formula = f"{intercept:.7g}" + "".join(
            f" {'-' if value < 0 else '+'} {abs(value):.7g} {printable(name)}"
            for value, name in kept[:_TERMS_IN_REPR]
        )
        rest = f" + {len(kept) - _TERMS_IN_REPR:,} more terms" * (len(kept) > _TERMS_IN_REPR)
        with fitted.bk.scope():
            r2 = inference.explained_share(fitted.solution.rss, fitted.solution.tss, fitted.bk)
        facts = f"{int(self.n_obs):,} rows, R² {float(r2[0]):.6g}, {next(iter(counts)).name}"
        return f"<Model: y = {formula}{rest}; {facts}>"


def _points(fitted: Fitted, X: Data, groups: Data) -> tuple[Data, Data, Callable[..., Data]]:
    """Arrange new rows by name. Also returns a function that names the axes of a result."""
    X, groups, dims = arranged_points(X, groups, fitted.dims, fitted.schema)

    def finish(values: Array, *trailing: str) -> Data:
        if dims is None or not (isinstance(values, np.ndarray) or is_dask(values)):
            return values
        n_axes = values.ndim - len(trailing) - 1
        if n_axes > len(dims.batch) and fitted.dims is None:
            return values
        own = {name: fitted.schema.feature_names() for name in trailing}
        return with_labels(values, dims.widened(n_axes, "dim").order, dims.coords, own)

    return X, groups, finish


def predict_as_first(model: Model, X: Data) -> Array:
    """Predict, with a warning, a level that the model has not seen as its category's first."""
    try:
        return model.predict(X)
    except UnseenLevelError as error:
        warn(f"{error.found} They are predicted as the first level.")
    return model._predict(X, None, "first")


def score_as_first(model: Model, X: Data, y: Data, weights: Data) -> Array:
    """Score the predictions of `predict_as_first`."""
    predict_as_first(model, X)
    features = read_features(X, model._fitted.schema).without_unseen(as_first=True)
    return prediction.score(model._fitted, features, y, weights, None)


def predict_at_days(model: Model, x: Any) -> Any:
    """Predict at plain numbers (rows,), whatever the kind of the one feature."""
    fitted = model._fitted
    plain = fitted._replace(schema=fitted.schema._replace(kinds=None, origins=()), dims=None)
    return Model(plain).predict(x - sum(fitted.schema.origins)).ravel()


def announced(fitted: Fitted) -> Model:
    """Return the model of a new fit, having warned about the problems that did not end well."""
    warn_about(count_statuses(fitted.solution.status, math.prod(fitted.batch), fitted.bk), fitted)
    return Model(fitted)


def plain_coefficients(model: Model) -> Array:
    """Return `coef` with 0 for dropped terms, so that it can multiply a design."""
    return model._result(lambda fitted: inference.finite_coefficients(fitted)[1:, :], "term")


def load(path: str | os.PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote.

    Parameters
    ----------
    path : path
        The file. It holds no pickle, so reading it runs no code.

    Returns
    -------
    Model
        With NumPy arrays, wherever it was fitted. It predicts on any backend.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or comes from a newer format.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.fit([0, 1, 2], [1, 3, 5]).save("line.npz")
    >>> gf.load("line.npz").predict([3]).round(9)
    array([7.])
    """
    return Model(read_model(path))
