"""The scikit-learn estimator."""

import importlib.util

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator
from support.oracle import assert_close, assert_same_fit, sample

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

X, y = sample()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"degree": 1, "ridge": 0.01, "missing": "omit"}])
def test_check_estimator(options, monkeypatch):
    if importlib.util.find_spec("torch"):
        # scikit-learn takes a CUDA build of PyTorch as a sign that there is a GPU.
        cuda = importlib.import_module("torch").cuda
        monkeypatch.setattr("torch.backends.cuda.is_built", cuda.is_available)
    results = check_estimator(PolynomialRegression(**options), on_fail=None)
    assert [
        (r["check_name"], r["exception"])
        for r in results
        if r["status"] not in ("passed", "skipped")
    ] == []
    check_dataframe_column_names_consistency(
        "PolynomialRegression", PolynomialRegression(**options)
    )


def test_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(StandardScaler(), PolynomialRegression())
    search = GridSearchCV(
        pipeline, {"polynomialregression__degree": [1, 2, 3]}, scoring="neg_mean_squared_error"
    )
    expected = gf.cross_validate(X, y, shuffle=False)
    assert_close(-search.fit(X, y).cv_results_["mean_test_score"], expected.mse[:, 0])


def test_several_outputs_weights_and_partial_fit():
    Y, w = np.c_[y, y**2], np.arange(200) % 3
    regression = PolynomialRegression(3, ridge=[0, 1]).fit(X[:50], Y[:50], w[:50])
    with pytest.raises(ValueError, match="NaN"):
        regression.partial_fit(X, Y * np.nan)
    regression.partial_fit(X[50:], Y[50:], w[50:])
    assert_same_fit(regression.model_, gf.fit(X, Y, 3, axis=0, weights=w, ridge=[0, 1]))
    assert (regression.coef_.shape, regression.predict(X).shape) == ((2, 9), (200, 2))


def test_frames_keep_their_names_and_categories():
    table = pd.DataFrame({"a": X[:, 0], "kind": list("pq") * 100, "b": X[:, 1]})
    regression = PolynomialRegression(linear=["b"]).fit(table, pd.Series(y))
    assert regression.model_.terms == ["a", "kind[q]", "b", "a^2"]
    assert_close(regression.score(table, y), regression.model_.r2)


def test_array_api_input(xp):
    with sklearn.config_context(array_api_dispatch=True):
        regression = PolynomialRegression().fit(xp.asarray(X), xp.asarray(y))
        assert_close(xp.host(regression.predict(xp.asarray(X))), gf.fit(X, y, 2).predict(X))


def test_masks_are_kept():
    masked = np.ma.masked_equal(np.r_[-9999, y[1:]], -9999)
    assert_same_fit(PolynomialRegression().fit(X, masked).model_, gf.fit(X[1:], y[1:], 2))


@pytest.mark.parametrize("change", [{"linear": [1]}, {"degree": 3}, {"intercept": False}])
def test_partial_fit_refuses_other_terms(change):
    regression = PolynomialRegression(linear=[0]).fit(X, y).set_params(**change)
    with pytest.raises(ValueError, match="must be the same in every chunk"):
        regression.partial_fit(X, y)


class AsLinearRegression(PolynomialRegression):
    def __init__(self, fit_intercept=True, tol=None):
        self.fit_intercept, self.tol = fit_intercept, tol
        super().__init__(1, intercept=fit_intercept)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("shape", [(10, 5), (10, 20), (100, 100)])
def test_scikit_learn_s_own_tests_of_weights(shape, intercept, monkeypatch):
    theirs = pytest.importorskip("sklearn.linear_model.tests.test_base")
    monkeypatch.setattr(theirs, "LinearRegression", AsLinearRegression)
    theirs.test_linear_regression_sample_weight_consistency(shape, None, intercept, 42)
    theirs.test_linear_regression_sample_weights(None, intercept, 42)
    theirs.test_raises_value_error_if_sample_weights_greater_than_1d(*shape)
