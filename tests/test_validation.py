"""`cross_validate`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from support.oracle import assert_close, assert_same_fit, sample

import gramfit as gf

X, y = sample(203)
BOOTSTRAP = [
    (np.random.default_rng(k).integers(0, 150, 150), np.arange(150, 203)) for k in range(2)
]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, KFold(5, shuffle=True, random_state=0)),
        ({"folds": 3, "shuffle": False}, KFold(3)),
        ({"folds": list(TimeSeriesSplit(4, gap=5).split(X))}, TimeSeriesSplit(4, gap=5)),
        ({"folds": ShuffleSplit(8, random_state=1)}, ShuffleSplit(8, random_state=1)),
        ({"folds": BOOTSTRAP}, BOOTSTRAP),
    ],
)
def test_gives_the_scores_of_a_grid_search(either_path, ours, theirs):
    degrees, ridges = [3, 1, 2], [0.0, 5.0]
    pipeline = make_pipeline(PolynomialFeatures(include_bias=False), Ridge())
    grid = {"polynomialfeatures__degree": degrees, "ridge__alpha": ridges}
    search = GridSearchCV(pipeline, grid, scoring="neg_mean_squared_error", cv=theirs).fit(X, y)
    cv = gf.cross_validate(X, y, degrees, ridges, **ours)
    assert_allclose(cv.mse.ravel(), -search.cv_results_["mean_test_score"], rtol=1e-9)
    assert_allclose(
        cv.fold_mse[..., 1].ravel(), -search.cv_results_["split1_test_score"], rtol=1e-9
    )
    assert [cv.degree, cv.ridge] == list(search.best_params_.values())
    assert_same_fit(cv.model, gf.fit(X, y, cv.degree, ridge=cv.ridge))


def test_on_every_backend(xp):
    cv = gf.cross_validate(xp.asarray(X), xp.asarray(y), [1, 2], [0.0, 1.0], folds=2)
    assert_close(
        xp.host(cv.fold_mse), gf.cross_validate(X, y, [1, 2], [0.0, 1.0], folds=2).fold_mse
    )


@pytest.mark.parametrize("intercept", [True, False])
def test_the_keywords_of_fit(intercept):
    table = pd.DataFrame({"a": X[:, 0], "kind": np.resize(list("pqr"), 203), "b": X[:, 1]})
    w, gappy = 1 + np.arange(203) % 3, np.where(np.arange(203) % 10, y, np.nan)
    options = {"intercept": intercept, "linear": "b", "missing": "omit"}
    train, test = np.arange(140), np.arange(140, 203)
    cv = gf.cross_validate(table, gappy, [1, 3], folds=[(train, test)], weights=w, **options)
    for degree, mse in zip(cv.degrees, cv.mse[:, 0], strict=True):
        errors = (
            gf.fit(table.iloc[train], gappy[train], degree, weights=w[train], **options).predict(
                table
            )
            - gappy
        )
        seen = test[~np.isnan(gappy[test])]
        assert_close(mse, np.average(errors[seen] ** 2, weights=w[seen]))


def test_absent_rows_do_not_move_the_folds():
    kept = np.arange(203) % 4 > 0
    gappy = gf.cross_validate(X, np.where(kept, y, np.nan), [0, 2], missing="omit")
    assert_close(gappy.fold_mse, gf.cross_validate(X[kept], y[kept], [0, 2]).fold_mse)


def test_errors_near_a_perfect_fit_do_not_cancel(either_path):
    noise = 1e-9 * np.random.default_rng(1).normal(size=203)
    cv = gf.cross_validate(X, 1 + X[:, 0] * X[:, 1] + noise, [2, 3])
    assert_allclose(cv.mse, gf.cross_validate(X, noise, [2, 3]).mse, rtol=1e-5)


def test_trouble_in_the_folds_warns_once():
    with pytest.warns(gf.FitWarning, match="5 of 11 fits ended RANK_DEFICIENT") as caught:
        gf.cross_validate(np.arange(40) % 2, np.arange(40) % 2, [1, 2])
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "`folds`"),
        ({"folds": 2.5}, "`folds`"),
        ({"folds": []}, "no splits"),
        ({"folds": [([0, 1], [500])]}, "test set of fold 0"),
        ({"folds": [([], [5])]}, "training set of fold 0"),
        ({"degrees": []}, "`degrees` is empty"),
        ({"ridges": [-1]}, "`ridges`"),
        ({"lassos": [-1]}, "`lassos`"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        gf.cross_validate(**{"X": X, "y": y} | options)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_the_choice_does_not_depend_on_the_units_of_y(unit):
    assert (
        gf.cross_validate(X, y * unit, range(5)).degree == gf.cross_validate(X, y, range(5)).degree
    )


def test_a_constant_can_win():
    noise = np.random.default_rng(0).normal(size=203)
    cv = gf.cross_validate(X, noise, [0, 6])
    assert_close(cv.model.predict(X[:2]), [noise.mean()] * 2)
