"""What a model says of rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from gramfit._devices import Backend
from gramfit._inputs.arrays import is_dask, is_labelled
from gramfit._inputs.coordinates import with_labels
from gramfit._inputs.features import UnseenLevelError, read_features
from gramfit._inputs.frames import as_frame
from gramfit._inputs.named import arranged, arranged_points, laid_out
from gramfit._inputs.options import check_choice, check_flag, check_integer
from gramfit._inputs.row_keys import check_same_order
from gramfit._inputs.shapes import Layout
from gramfit._inputs.stored import in_blocks, is_lazy
from gramfit._model import on_dask, prediction
from gramfit._model.curves import Curves, influence_at, intervals_at, outliers_at, slopes_at
from gramfit._model.fitted import Fitted
from gramfit._model.outcomes import warn
from gramfit._model.publishing import labelled
from gramfit._model.results import Results
from gramfit._passes.records import as_array
from gramfit._types import Array, Data


class Predictor(Results):
    """The part of `Model` that takes rows."""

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
        X, groups, finish, _ = _points(fitted, X, groups)
        if is_lazy(blocks := in_blocks(X)):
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
        weights: Data = None,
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
            Whether to cover a new row, or the true curve.
        weights : array, shaped like the predictions or (rows,), optional
            Those of the new rows. They are required if the fit had unequal weights. Otherwise the
            default is the weight of the fitted rows. A weight of 0 gives NaN.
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
        if observation and weights is None and fitted.had_weights:
            prediction.check_weights_were_equal(fitted)
        X, groups, finish, given = _points(
            fitted, X, groups, weights=weights if observation else None
        )
        lower, upper = prediction.evaluate(
            fitted,
            X,
            groups,
            lambda bk: prediction.curves_with_errors(fitted, bk, level),
            lambda points, c: intervals_at(points, c, fitted.basis, observation=observation),
            lambda out, _: [fitted.layout.arrange(out[end, ...]) for end in (0, 1)],
            "`predict_interval`",
            **given,
        )
        return finish(lower), finish(upper)

    def slope(self, X: Data, *, groups: Data = None, stderr: bool = True) -> Any:
        """Return the derivative with respect to each feature, and its standard error.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features)
            As for `predict`.
        groups : array, shape (rows,), optional
            As for `predict`.
        stderr : bool, default True
            If False, return the values alone, which costs far less.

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
            parts = (
                bk.xp.moveaxis(out[start : start + n, ...], 0, -1)
                for start in range(0, out.shape[0], n)
            )
            return [fitted.layout.arrange(part, n_trailing=1) for part in parts]

        def curves_for(bk: Backend) -> Curves:
            if check_flag("stderr", stderr):
                return prediction.curves_with_errors(fitted, bk)
            return prediction.curves_with_dropped(fitted, bk)

        X, groups, finish, _ = _points(fitted, X, groups)
        value, *errors = prediction.evaluate(
            fitted,
            X,
            groups,
            curves_for,
            lambda points, curves: slopes_at(points, curves, fitted.basis),
            halves,
            "`slope`",
        )
        value = finish(value, "feature")
        return (value, finish(errors[0], "feature")) if errors else value

    def influence(
        self, X: Data, y: Data, *, weights: Data = None, groups: Data = None
    ) -> tuple[Array, Array, Array]:
        """Return how much each of the fitted rows moves the fit.

        Parameters
        ----------
        X, y, weights, groups
            Rows of the fit, as it was given them. A row that it left out gives NaN.

        Returns
        -------
        leverage, studentized, cooks : array, shape (..., rows)
            A residual is studentized by the deviation of the fit without its own row.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.influence([0, 1, 2, 3], [1, 3, 4, 8])[0].round(9)
        array([0.7, 0.3, 0.3, 0.7])
        """
        fitted = self._fitted
        X, groups, finish, given = _points(fitted, X, groups, y=y, weights=weights)
        leverage, studentized, cooks = prediction.evaluate(
            fitted,
            X,
            groups,
            partial(prediction.curves_with_errors, fitted),
            partial(influence_at, basis=fitted.basis, clipped_row_hashes=fitted.clipped_row_hashes),
            lambda out, _: [fitted.layout.arrange(out[k, ...]) for k in range(3)],
            "`influence`",
            **given,
        )
        return finish(leverage), finish(studentized), finish(cooks)

    def outliers(self, X: Data, y: Data, *, weights: Data = None, groups: Data = None) -> Array:
        """Mark the rows that a robust fit clipped, or that lie past Huber's threshold.

        Parameters
        ----------
        X, y, weights, groups
            As the fit was given them. New rows are judged by its final bounds.

        Returns
        -------
        array of bool, shape (..., rows)
            A row with a missing value is not an outlier.

        Examples
        --------
        >>> import gramfit as gf
        >>> x, y = range(5), [0, 1, 90, 3, 4]
        >>> gf.fit(x, y, loss=gf.Huber()).outliers(x, y)
        array([False, False,  True, False, False])
        """
        fitted = self._fitted
        if fitted.solution.outliers.bounds is None:
            raise ValueError("The fit had no loss. Pass `loss=gf.Huber()` or `gf.Clip()` to `fit`.")
        X, groups, finish, given = _points(fitted, X, groups, y=y, weights=weights)
        (found,) = prediction.evaluate(
            fitted,
            X,
            groups,
            partial(prediction.plain_curves, fitted),
            partial(outliers_at, basis=fitted.basis, clipped_row_hashes=fitted.clipped_row_hashes),
            lambda out, _: [fitted.layout.arrange(out[0, ...])],
            "`outliers`",
            **given,
        )
        return finish(found)

    def forecast(self, X: Data, lag: int = 1) -> Array:
        """Predict each row from a rolling window that ended before it.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features)
            The rows that `rolling` was given, in the same order.
        lag : int, default 1
            How many rows of its group earlier the window ended. With 0, it holds the row itself.

        Returns
        -------
        array, shape (..., rows)
            NaN where that window has no fit.

        Examples
        --------
        >>> import gramfit as gf
        >>> gf.rolling(range(4), [0, 1, 4, 9], 2).forecast(range(4)).round(9)
        array([nan, nan,  2.,  7.])
        """
        fitted, lag = self._fitted, check_integer("lag", lag, 0)
        if fitted.previous is None:
            raise ValueError("Only a model from `rolling` has earlier windows. Use `predict`.")
        labels, step = np.arange(len(fitted.previous)), np.append(as_array(fitted.previous), -1)
        earlier = labels
        for bit in reversed(f"{lag:b}"):
            earlier, step = step[earlier] if bit == "1" else earlier, step[step]
        # Each window answers for one row, as a group would.
        fitted = fitted._replace(groups=labels).with_dims(
            fitted.dims and fitted.dims.before_rolling()
        )
        points = _points(fitted, X, None)[0]
        if (n_rows := read_features(points, fitted.schema).values.shape[-2]) != len(labels):
            raise ValueError(
                f"`X` must hold the {len(labels):,} rows that `rolling` was given, but it has "
                f"{n_rows:,}."
            )
        check_same_order(fitted.row_keys, as_frame("X", X))
        return Predictor(fitted)._predict(X, np.ma.masked_less(earlier, 0), "nan")

    def score(self, X: Data, y: Data, *, weights: Data = None, groups: Data = None) -> Array:
        """Return R² on some rows, measured about their own mean.

        Parameters
        ----------
        X : array or frame, shape (..., rows, features)
        y : array or frame, shape (..., rows)
            Laid out as in the fit. Rows with NaN are dropped if the fit had `missing="omit"`.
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
        fitted = fitted._replace(layout=Layout()) if dims else fitted
        given = [*map(in_blocks, given)]
        values = (on_dask if any(map(is_lazy, given)) else prediction).score(fitted, *given)
        dims = dims or fitted.dims
        return labelled(
            values, fitted, dims and dims.widened(values.ndim - (fitted.groups is not None), "dim")
        )


def _points(
    fitted: Fitted, X: Data, groups: Data, **others: Data
) -> tuple[Data, Data, Callable[..., Data], Any]:
    """Arrange new rows by name. Also returns a function that names the axes of a result."""
    if others.get("y", 0) is None:
        raise TypeError("`y` is None. Pass an array.")
    given, (X, groups, dims) = X, arranged_points(X, groups, fitted.dims, fitted.schema)
    others = {name: laid_out(name, data, given, dims) for name, data in others.items()}

    def finish(values: Array, *trailing: str) -> Data:
        if dims is None or not (isinstance(values, np.ndarray) or is_dask(values)):
            return values
        n_axes = values.ndim - len(trailing) - 1
        if n_axes > len(dims.batch) and fitted.dims is None:
            return values
        own = {name: fitted.schema.feature_names() for name in trailing}
        return with_labels(values, dims.widened(n_axes, "dim").order, dims.coords, own)

    return X, groups, finish, others


def predict_as_first(model: Predictor, X: Data) -> Array:
    """Predict, with a warning, a level that the model has not seen as its category's first."""
    try:
        return model.predict(X)
    except UnseenLevelError as error:
        warn(f"{error.found} They are predicted as the first level.")
    return model._predict(X, None, "first")


def score_as_first(model: Predictor, X: Data, y: Data, weights: Data) -> Array:
    """Score the predictions of `predict_as_first`."""
    predict_as_first(model, X)
    features = read_features(X, model._fitted.schema).without_unseen(as_first=True)
    return prediction.score(model._fitted, features, y, weights, None)


def predict_at_days(model: Predictor, x: Any) -> Any:
    """Predict at plain numbers (rows,), whatever the kind of the one feature."""
    fitted = model._fitted
    plain = fitted._replace(schema=fitted.schema._replace(kinds=None, origins=()), dims=None)
    return Predictor(plain).predict(x - sum(fitted.schema.origins)).ravel()
