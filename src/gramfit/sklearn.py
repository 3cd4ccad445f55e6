"""A scikit-learn estimator. It needs the `sklearn` extra."""

from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np
from array_api_compat import is_array_api_obj

from gramfit._api.fitting import fit_partial, fit_problem
from gramfit._api.transfer import asarray, to_numpy
from gramfit._devices import HOST, Backend, backend_of
from gramfit._inputs.arrays import is_labelled, knows_more
from gramfit._inputs.features import UnseenLevelError
from gramfit._inputs.frames import as_frame, is_series
from gramfit._inputs.options import ModelOptions
from gramfit._inputs.problem import Known, read_problem
from gramfit._model.model import Model, model_with_warnings, plain_coefficients
from gramfit._model.predictor import predict_as_first, score_as_first
from gramfit._solvers.wide import is_wide
from gramfit._streams.partial import SufficientStats
from gramfit._types import Array, Data

try:
    from sklearn import get_config
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("gramfit.sklearn needs scikit-learn. Install the `sklearn` extra.") from error

__all__ = ["PolynomialRegression"]


def _backend(X: Data) -> Backend:
    return backend_of(X) if is_array_api_obj(X) else HOST


def _is_on_a_gpu(data: Data) -> bool:
    return is_array_api_obj(data) and not backend_of(data).on_host


class PolynomialRegression(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Polynomial least squares, in place of `PolynomialFeatures` followed by `Ridge` or `Lasso`.

    Parameters
    ----------
    degree : int, default 2
    intercept, ridge, lasso, bounds, missing, linear, terms, standardize, backend
        As for `gramfit.fit`. Each penalty is one number, or one for each output.

    Attributes
    ----------
    model_ : gramfit.Model
        The fit, with its statistics.
    coef_ : array, shape (terms,) or (outputs, terms)
    intercept_ : float or array, shape (outputs,)
    n_features_in_ : int
    feature_names_in_ : array of str
        Present if `X` was a frame with text column names.

    Examples
    --------
    >>> from gramfit.sklearn import PolynomialRegression
    >>> regression = PolynomialRegression(degree=2).fit([[0], [1], [2], [3]], [1, 2, 5, 10])
    >>> regression.predict([[4]]).round(9)
    array([17.])
    """

    model_: Model
    _rows_so_far: SufficientStats | None

    def __init__(
        self,
        degree: int = 2,
        *,
        intercept: bool = True,
        ridge: Data = 0.0,
        lasso: Data = 0.0,
        bounds: tuple[Data, Data] | None = None,
        missing: Literal["raise", "omit"] = "raise",
        linear: Iterable[str | int] = (),
        terms: Iterable[Any] | None = None,
        standardize: bool = False,
        backend: str | None = None,
    ) -> None:
        self.degree = degree
        self.intercept = intercept
        self.ridge = ridge
        self.lasso = lasso
        self.bounds = bounds
        self.missing = missing
        self.linear = linear
        self.terms = terms
        self.standardize = standardize
        self.backend = backend

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.array_api_support = True
        tags.input_tags.allow_nan = self.missing == "omit"
        return tags

    def _checked_array(self, name: str, data: Data) -> Data:
        if not get_config()["array_api_dispatch"] and _is_on_a_gpu(data):
            # scikit-learn would convert it to NumPy, which its library refuses.
            return data
        if knows_more(data):
            # `check_array` would drop what these know.
            if name == "X" and np.ndim(data) != 2:
                raise ValueError(
                    f"`X` must be (rows, features), but it has shape {np.shape(data)}."
                )
            return data
        # gramfit finds NaN and infinity at no cost, and names the row.
        options = {"ensure_2d": name == "X", "ensure_all_finite": False}
        return check_array(data, estimator=self, input_name=name, **options)

    def _checked_features(self, X: Data, *, reset: bool, y: Data = "no_validation") -> Data:
        # A frame goes through whole, so that its names and categories reach the model.
        frame = as_frame("X", X)
        if frame is None or is_series(frame):
            X = self._checked_array("X", X)
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        return X

    def _checked(self, X: Data, y: Data, weights: Data, *, reset: bool) -> tuple[Data, Data, Data]:
        X = self._checked_features(X, reset=reset, y=y)
        place = _backend(X).spec

        def following_x(name: str, data: Data) -> Data:
            if (
                data is None
                or (name != "y" and np.isscalar(data))
                or as_frame(name, data) is not None
            ):
                return data
            data = self._checked_array(name, data)
            return (
                asarray(data, place)
                if is_array_api_obj(data) and not isinstance(data, np.ndarray)
                else data
            )

        y, weights = following_x("y", y), following_x("sample_weight", weights)
        if weights is not None and getattr(weights, "ndim", 1) > 1:
            raise ValueError(f"`sample_weight` must be a vector, but it has shape {weights.shape}.")
        return X, y, weights

    def _check_same_library(self, X: Data) -> None:
        if not get_config()["array_api_dispatch"] or self.backend is not None:
            return
        fitted, given = backend_of(self.coef_), _backend(X)
        if not fitted.same_place(given):
            raise ValueError(
                f"Inputs to {type(self).__name__}.predict() must use the same namespace and device "
                f"as in `fit`, {fitted.place}, but `X` is on {given.place}."
            )

    def _fit(self, X: Data, y: Data, weights: Data, *, afresh: bool, may_be_wide: bool) -> Self:
        X, y, weights = self._checked(X, y, weights, reset=afresh)
        earlier = None if afresh else self._rows_so_far
        if earlier is None and not afresh:
            raise ValueError(
                "`fit` had more terms than rows, so it kept no factor to add to. "
                "Use `partial_fit` for the first rows too."
            )
        options = ModelOptions.checked(
            self.degree if self.terms is None else 1,
            self.intercept,
            self.ridge,
            self.missing,
            self.linear,
            self.terms,
            self.standardize,
            lasso=self.lasso,
            bounds=self.bounds,
        )
        problem = read_problem(
            X,
            y,
            weights=weights,
            axis=0,
            omit=options.omit,
            intercept=options.intercept,
            fixed_origin=options.ridge is not None or options.fixes_origin,
            terms=options.terms,
            backend=self.backend,
            known=Known(earlier and earlier.schema, levels_may_grow=True),
        )
        if options.batch not in ((), problem.batch):
            raise ValueError(
                f"A penalty must be one number or one for each output, "
                f"but its shape is {options.batch}."
            )
        if may_be_wide and is_wide(problem.rows.n_rows, options.basis(problem.schema), ridged=True):
            part, fitted = None, fit_problem(problem, options)
        else:
            part = SufficientStats.of(problem, options)
            part = part if earlier is None else earlier.merged(part)
            fitted = fit_partial(part, options, problem if earlier is None else None)
        if not fitted.bk.to_numpy(fitted.solution.n_obs).any():
            raise ValueError(
                "No rows are left to fit: every sample weight is zero, or every row has NaN."
            )
        self.model_, self._rows_so_far = model_with_warnings(fitted), part
        return self

    @property
    def coef_(self) -> Array:
        """The model's coefficients, with 0 for dropped terms."""
        return plain_coefficients(self.model_)

    @property
    def intercept_(self) -> Array:
        """The model's intercept."""
        return self.model_.intercept

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit the model afresh.

        Parameters
        ----------
        X : array or frame, shape (rows, features)
        y : array, shape (rows,) or (rows, outputs)
        sample_weight : array, shape (rows,), optional

        Returns
        -------
        PolynomialRegression

        Examples
        --------
        >>> from gramfit.sklearn import PolynomialRegression
        >>> regression = PolynomialRegression(degree=1).fit([[0], [1]], [1, 3])
        >>> regression.coef_.round(9)
        array([2.])
        """
        return self._fit(X, y, sample_weight, afresh=True, may_be_wide=True)

    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Add rows to the fit, which stays exact. The arguments are those of `fit`.

        Returns
        -------
        PolynomialRegression

        Examples
        --------
        >>> from gramfit.sklearn import PolynomialRegression
        >>> regression = PolynomialRegression(degree=1).fit([[0], [1]], [1, 3])
        >>> regression.partial_fit([[2]], [8]).coef_.round(9)
        array([3.5])
        """
        return self._fit(X, y, sample_weight, afresh=not hasattr(self, "model_"), may_be_wide=False)

    def predict(self, X: Data) -> Array:
        """Predict new rows.

        Parameters
        ----------
        X : array or frame, shape (rows, features)

        Returns
        -------
        array, shape (rows,) or (rows, outputs)

        Examples
        --------
        >>> from gramfit.sklearn import PolynomialRegression
        >>> regression = PolynomialRegression(degree=1).fit([[0], [1]], [1, 3])
        >>> regression.predict([[2]]).round(9)
        array([5.])
        """
        check_is_fitted(self, "model_")
        X = self._checked_features(X, reset=False)
        self._check_same_library(X)
        values = predict_as_first(self.model_, X)
        values = values.to_numpy() if is_labelled(values) else values
        # scikit-learn expects an error here, where `Model.predict` passes NaN through.
        bk = backend_of(values)
        if self.missing != "omit" and not bk.to_numpy(bk.xp.all(bk.xp.isfinite(values))):
            check_array(bk.to_numpy(values), ensure_2d=False, input_name="X", estimator=self)
        return values

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return R², averaged over the outputs. The arguments are those of `fit`.

        Returns
        -------
        float

        Examples
        --------
        >>> from gramfit.sklearn import PolynomialRegression
        >>> regression = PolynomialRegression(degree=1).fit([[0], [1]], [1, 3])
        >>> round(regression.score([[2], [3]], [5, 7]), 9)
        1.0
        """
        check_is_fitted(self, "model_")
        X, y, weights = self._checked(X, y, sample_weight, reset=False)
        try:
            scores = self.model_.score(X, y, weights=weights)
        except UnseenLevelError:
            # A fold may hold all the rows of a rare level.
            scores = score_as_first(self.model_, X, y, weights)
        return float(to_numpy(scores).mean())
