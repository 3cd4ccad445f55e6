"""Standard errors, intervals, slopes and the summary."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from support.oracle import assert_close, sample, terms

import gramfit as gf


@pytest.mark.parametrize("intercept", [True, False])
def test_agrees_with_statsmodels(xp, intercept):
    X, y = sample(60, 2, batch=(2,))
    w = np.random.default_rng(1).uniform(0.5, 30, (2, 60))
    model = gf.fit(xp.asarray(X), xp.asarray(y), 2, weights=xp.asarray(w), intercept=intercept)
    new = xp.asarray(X[0, :7])
    bands = {
        kind: model.predict_interval(new, 0.9, kind, weights=1) for kind in ("observation", "mean")
    }
    for i in range(2):
        peer = sm.WLS(y[i], terms(X[i], 2)[:, int(not intercept) :], weights=w[i]).fit()
        assert_allclose(xp.host(model.stderr)[i], peer.bse[-5:], rtol=1e-9)
        assert_allclose(xp.host(model.pvalues)[i], peer.pvalues[-5:], rtol=1e-8)
        assert_allclose(xp.host(model.conf_int(0.9))[i], peer.conf_int(0.1)[-5:], rtol=1e-9)
        assert_allclose(
            xp.host(model.intercept_stderr)[i], peer.bse[0] if intercept else np.nan, rtol=1e-9
        )
        expected = peer.get_prediction(terms(X[0, :7], 2)[:, int(not intercept) :], weights=1.0)
        for kind, ends in bands.items():
            found = np.stack([xp.host(end)[i] for end in ends], axis=1)
            assert_allclose(
                found, expected.conf_int(obs=kind == "observation", alpha=0.1), rtol=1e-9
            )
        text = model.summary()
        assert f"Adjusted R² {peer.rsquared_adj:.6f}" in text
        assert f"{peer.fvalue:.6g}" in text


def test_intervals_cover_95_percent():
    rng, n_trials = np.random.default_rng(2), 40_000
    x = np.linspace(0, 3, 9)
    truth = lambda x: 1 + 2 * x - x**2  # noqa: E731
    model = gf.fit(x, truth(x) + rng.normal(size=(n_trials, 9)), 2)
    ends = model.conf_int()
    covered = [((ends[..., 0] < [2, -1]) & (ends[..., 1] > [2, -1])).mean(axis=0)]
    for kind, value in (
        ("mean", truth(3.5)),
        ("observation", truth(3.5) + rng.normal(size=(n_trials, 1))),
    ):
        lower, upper = model.predict_interval([3.5], kind=kind)
        covered.append(((lower < value) & (value < upper)).mean(axis=0))
    assert_allclose(np.concatenate(covered), 0.95, atol=0.004)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("unit", [1.0, 1e90])
def test_slopes(xp, intercept, unit):
    X, y = sample(60, 3)
    model = gf.fit(xp.asarray(X * unit), xp.asarray(y), 3, linear=[1], intercept=intercept)
    peer = sm.OLS(y, terms(X, 3, (1,))[:, int(not intercept) :]).fit()
    value, stderr = map(xp.host, model.slope(xp.asarray(X[:5] * unit)))
    for j in range(3):
        # A tiny imaginary step gives the derivative with no cancellation.
        rows = terms(X[:5] + 1e-30j * np.eye(3)[j], 3, (1,)).imag[:, int(not intercept) :] * 1e30
        assert_close(value[:, j] * unit, rows @ peer.params)
        assert_close(stderr[:, j] * unit, np.sqrt(np.diag(rows @ peer.cov_params() @ rows.T)))


def test_intervals_and_slopes_by_group():
    X, y = sample(90)
    labels = np.arange(90) % 3
    model, own = gf.fit(X, y, 2, groups=labels), labels == 1
    alone = gf.fit(X[own], y[own], 2)
    for method in ("predict_interval", "slope"):
        pairs = zip(
            getattr(model, method)(X, groups=labels), getattr(alone, method)(X[own]), strict=True
        )
        for found, expected in pairs:
            assert_close(found[own], expected)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize(
    ("columns", "options", "reason"),
    [
        ([0, 1], {"ridge": 1}, "ridge"),
        ([0, 1], {"weights": np.arange(30) < 3}, "no degrees of freedom"),
    ],
)
def test_undefined_errors_are_nan_and_the_summary_says_why(columns, options, reason):
    X, y = sample(30)
    model = gf.fit(X[:, columns], y, **options)
    for values in (model.stderr, model.pvalues, model.conf_int(), model.slope(X)[1]):
        assert np.isnan(values).all()
    assert reason in " ".join(model.summary().split())


def test_the_summary_keeps_names_as_text():
    X, y = sample(30)
    names = ["<script>alert(1)</script>", "a\x1b[2J\nb & c"]
    report = gf.fit(pd.DataFrame(X, columns=names), y, groups=["<i>", "<u>"] * 15).summary()
    page = report._repr_html_()
    assert "&lt;script&gt;" in page
    assert not any(markup in page for markup in ("<script", "<i>", "<u>", "& c"))
    assert "\x1b" not in report
    assert names[0] in repr(report)
    assert "independent, normal noise" in report


def test_the_summary_of_a_large_batch_or_model_is_short():
    assert len(gf.fit(*sample(10, 1, (5000,)), 2).summary().splitlines()) < 20
    assert "and 150 more terms" in gf.fit(*sample(900, 6), 4).summary()


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_intervals_are_nan_where_the_data_determine_nothing(either_path):
    x = np.repeat([0.0, 1, 2], 10)
    y = x + np.random.default_rng(3).normal(size=30)
    lower, _ = gf.fit(x, y, 3).predict_interval([0, 0.5, 2])
    assert_close(lower, gf.fit(x, y, 2).predict_interval([0, 0.5, 2])[0] * [1, np.nan, 1])

    celsius = np.linspace(-5, 30, 30, dtype=np.float32)
    X = np.c_[celsius, celsius * np.float32(1.8) + np.float32(32), np.zeros(30, np.float32)]
    new = np.float32([[100.1, 212.18, 0], [20, 70, 0], [20, 68, 1]])
    model = gf.fit(np.stack([X, sample(30, 3)[0].astype(np.float32)]), y)
    assert np.isnan(model.predict_interval(new)[0]).tolist() == [[False, True, True], [False] * 3]
    assert np.isfinite(model.predict_interval(X)).all()
