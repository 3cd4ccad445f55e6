"""No fitted value, score or choice depends on how a level is spelled."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from support.oracle import assert_close

import gramfit as gf
from gramfit.sklearn import PolynomialRegression


def table(n_rows, n_levels, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.arange(n_rows) % n_levels)
    frame = pd.DataFrame({"x": rng.normal(5, 1, n_rows), "g": pd.Categorical(codes)})
    return frame, codes % 4 + frame.x.to_numpy() + rng.normal(size=n_rows)


def one_hot_ridge(frame, y, alpha):
    design = pd.get_dummies(frame, dtype=float)
    return Ridge(alpha, solver="svd").fit(design, y), design


def test_the_cells_of_two_categories_need_no_intercept():
    cells = pd.DataFrame({"g": list("aabb") * 25, "h": list("uvuv") * 25})
    means = np.tile([10.0, 20, 30, 50], 25)
    assert_close(gf.fit(cells, means, terms=[("g", "h")], intercept=False).predict(cells), means)


@pytest.mark.parametrize(
    ("n_rows", "n_levels", "ridge", "solver"),
    [
        (60, 4, 5.0, None),
        (60, 4, 1e-9, None),
        (60, 4, 5.0, gf.GradientDescent()),
        (3000, 100, 5.0, None),
        (300, 300, 5.0, None),
    ],
    ids=["few levels", "weak", "descent", "summed by level", "wide"],
)
def test_a_ridge_equals_one_hot_encoding_before_ridge(xp, n_rows, n_levels, ridge, solver):
    frame, y = table(n_rows, n_levels)
    expected, _ = one_hot_ridge(frame, y, ridge)
    model = gf.fit(frame, xp.asarray(y), ridge=ridge, solver=solver)
    differences = np.r_[expected.coef_[0], expected.coef_[2:] - expected.coef_[1]]
    assert_close(xp.host(model.coef), differences, 1e-6)
    assert_close(xp.host(model.intercept), expected.intercept_ + expected.coef_[1], 1e-6)


def test_a_ridge_beside_a_repeated_column_penalizes_every_level():
    frame, y = table(60, 4)
    frame["copy"] = frame.x * 1e3
    expected, design = one_hot_ridge(frame, y, 1e-3)
    model = gf.fit(frame, y, ridge=1e-3)
    assert_close(model.predict(frame), expected.predict(design), 1e-9)
    assert_close(model.coef[1:4], expected.coef_[3:] - expected.coef_[2], 1e-7)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("options", [{}, {"terms": ["x", "g", ("g", "x")]}, {"standardize": True}])
def test_groups_with_their_own_levels_work_on_every_backend(xp, options):
    (frame, y), ridges = table(200, 4), np.array([[0.0], [2]])
    labels = np.where(frame.g == 0, 0, np.arange(200) % 2)
    model = gf.fit(frame, xp.asarray(y), groups=labels, ridge=ridges, **options)
    for k, ridge in enumerate(ridges[:, 0]):
        alone = gf.fit(frame[labels == 1], y[labels == 1], ridge=ridge, **options)
        places = [model.terms.index(term) for term in alone.terms]
        assert_close(xp.host(model.coef)[k, 1, places], alone.coef, 1e-8)
        assert xp.host(model.dof)[k, 1] == alone.dof
    rows = model.table().query("group == 1")
    assert set(rows.baseline_g) == {"1"}


def test_a_small_group_is_not_wide_for_the_levels_of_the_others():
    frame, y = table(600, 50)
    labels = (frame.g.astype(int) > 47).to_numpy()
    own, alone = gf.fit(frame, y, groups=labels)[True], gf.fit(frame[labels], y[labels])
    assert (own.status, own.dof) == (gf.Status.OK, alone.dof)
    assert_close(own.stderr[[0, -1]], alone.stderr, 1e-9)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_a_stream_counts_a_level_however_light():
    frame, y = table(90, 3)
    w, labels = np.where(frame.g == 0, 1e-14, 1), np.arange(90) % 2
    model = gf.Accumulator().update(frame, y, weights=w, groups=labels).fit()
    assert np.isfinite(model.predict(frame, groups=labels)).all()


@pytest.mark.parametrize("folds", [5, "loo"])
def test_cross_validation_leaves_out_a_level_that_it_could_not_learn(folds):
    x = np.linspace(0, 1, 41)
    y, found = x + np.sin(30 * x) / 10 + 80 * (x == 0), []
    for name in "az":
        frame = pd.DataFrame({"x": x, "g": [name, *"mn" * 20]})
        with pytest.warns(gf.FitWarning, match="1 test row was not scored"):
            found.append(gf.cross_validate(frame, y, [1], [0, 0.1], folds).mse)
    assert_allclose(*found, rtol=1e-9)
    assert found[0][0, 0] < 0.01


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_repeated_rows_count_as_their_weight_does():
    rng = np.random.default_rng(0)
    X, y, points = rng.normal(size=(10, 40)), rng.normal(size=10), rng.normal(size=(5, 40))
    repeated = np.repeat(X, 6, axis=0), np.repeat(y, 6)
    centred = X - X.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    slopes = np.linalg.pinv(centred / lengths) @ (y - y.mean()) / lengths
    expected = y.mean() + (points - X.mean(axis=0)) @ slopes
    for model in (gf.fit(*repeated), PolynomialRegression(1).fit(*repeated), gf.fit(X, y)):
        assert_close(model.predict(points), expected, 1e-9)
