"""A categorical column with many levels, against statsmodels on explicit dummy columns."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import gramfit as gf


def panel(n_rows, n_levels, *, seed=0):
    """Two correlated features and y all differ by level, and the baseline has a single row."""
    rng = np.random.default_rng(seed)
    codes = np.r_[0, 1 + np.arange(n_rows - 1) % (n_levels - 1)]
    effects = rng.normal(size=n_levels)[codes]
    a = 3 + effects + rng.normal(size=n_rows)
    frame = pd.DataFrame({"a": a, "firm": pd.Categorical(codes), "b": a + rng.random(n_rows)})
    return frame, 5 * effects + a * frame["b"].to_numpy() + rng.normal(size=n_rows)


def dummy_matrix(frame, degree):
    a, b, dummies = frame["a"], frame["b"], pd.get_dummies(frame["firm"], drop_first=True)
    products = [a * a, a * b, b * b] if degree == 2 else []
    return np.column_stack([np.ones(len(a)), a, dummies, b, *products]).astype(float)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("n_rows", "degree"), [(500, 1), (500, 2), (40_000, 2)])
def test_every_statistic_equals_that_of_dummy_columns(n_rows, degree, is_weighted, tmp_path):
    frame, y = panel(n_rows, 60)
    w = 0.5 + np.arange(n_rows) % 7 if is_weighted else None
    design = dummy_matrix(frame, degree)
    expected = sm.WLS(y, design, 1.0 if w is None else w).fit(method="qr")
    fitted = gf.fit(frame, y, degree, weights=w)
    fitted.save(tmp_path / "model.npz")
    hypotheses = {"firm": range(2, 61), fitted.terms[7]: [8], "intercept": [0]}
    for model in (fitted, gf.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(fitted))):
        assert_allclose(np.r_[model.intercept, model.coef], expected.params, atol=1e-9)
        assert_allclose(np.r_[model.intercept_stderr, model.stderr], expected.bse, rtol=1e-8)
        assert_allclose(model.cov, expected.cov_params(), rtol=1e-7, atol=1e-12)
        for name, numbers in hypotheses.items():
            test = expected.f_test(np.eye(design.shape[1])[numbers])
            assert_allclose(model.test([name]), [test.fvalue, test.pvalue], rtol=1e-6, atol=1e-200)
        ends = expected.get_prediction(design[:9], weights=1.0).conf_int().T
        assert_allclose(model.predict_interval(frame[:9], kind="mean"), ends, rtol=1e-8)
        assert f"F {model.test(['firm'])[0]:.4g}" in model.summary()


def test_each_of_several_targets_gets_its_own_statistics(xp):
    frame, y = panel(500, 60)
    targets = np.stack([y, 1e6 + np.sin(y), 1e-9 * np.cos(y) + frame["a"]])
    model = gf.fit(frame, xp.asarray(targets))
    for k, target in enumerate(targets):
        offset = (0, 1e6, frame["a"].to_numpy())[k]
        expected = sm.OLS(target - offset, dummy_matrix(frame, 1)).fit(method="qr")
        test = expected.f_test(np.eye(62)[2:61])
        assert_allclose(xp.host(model.stderr)[k], expected.bse[1:], rtol=1e-6)
        assert_allclose(xp.host(model.test(["firm"])[0])[k], test.fvalue, rtol=1e-5)
        assert_allclose(xp.host(model[k].stderr), expected.bse[1:], rtol=1e-6)


@pytest.mark.parametrize("n_levels", [40, 800])
@pytest.mark.parametrize("lost_level", [0, None])
def test_targets_with_weights_of_their_own(n_levels, lost_level):
    frame, y = panel(5 * n_levels, n_levels)
    weights = np.stack([frame["firm"] != lost_level, 1 + np.arange(len(y)) % 3])
    model = gf.fit(frame, y, weights=weights)
    for k, w in enumerate(weights):
        alone = gf.fit(frame[w > 0], y[w > 0], weights=w[w > 0])
        assert_allclose(model.stderr[k, [0, -1]], alone.stderr[[0, -1]], rtol=1e-8)
        assert_allclose(model.cov[k, 1, -1], alone.cov[1, -1], rtol=1e-8)


def test_a_feature_that_is_constant_within_levels_is_found_collinear():
    frame, y = panel(500, 60)
    frame["size"] = np.sqrt(frame["firm"].astype(float))
    with pytest.warns(gf.FitWarning, match="firm, size"):
        assert gf.fit(frame, y).rank == 62


@pytest.mark.parametrize("degree", [1, 3])
def test_memory_does_not_grow_with_the_square_of_the_levels(degree, monkeypatch):
    # The size check reserves memory that it never touches, and tracemalloc would count that.
    monkeypatch.setattr("gramfit._inputs.limits.is_granted", lambda n_bytes: True)
    frame, y = panel(50_000, n_levels := 5000)
    tracemalloc.start()
    model = gf.fit(frame, y, degree)
    assert np.isfinite(model.stderr).all()
    assert "firm (4,999 terms)" in model.summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n_levels**2 / 2


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("weight", [1e-12, 1e-30])
def test_a_light_baseline_that_a_sample_misses_is_right_or_flagged(weight):
    frame, y = (part[::-1] for part in panel(1000, 200))
    model = gf.fit(frame, y, weights=np.where(frame["firm"] == 0, weight, 1.0))
    # The baseline has one row, so the fit passes through it whatever its weight is.
    assert model.status == gf.Status.INACCURATE or abs(model.predict(frame)[-1] - y[-1]) < 1e-6
