"""Under default settings, noise gives no small p-value, and intervals cover what they claim to."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.regression.tests.results.results_grunfeld_ols_robust_cluster import results_cluster

import gramfit as gf

i = np.arange(40.0)
x = np.cos(i)
y = 1 + 2 * x + np.sin(3 * i) / 4
t = pd.date_range("2020", periods=40)
ROBUST = ["HC0", "HC1", "HC2", "HC3", gf.NeweyWest(2), gf.Cluster(i % 8)]
quiet = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")


def grunfeld():
    return sm.datasets.grunfeld.load_pandas().data[:200]


def test_clustered_results_equal_stata_s():
    firms = grunfeld()
    model = gf.fit(firms[["value", "capital"]], firms.invest, errors=gf.Cluster(firms.firm))
    table = model.table().iloc[[1, 2, 0], 1:].to_numpy()
    # Stata held these data in float32.
    assert_allclose(table, results_cluster.params_table[:, :6], rtol=2e-6)
    statistic, pvalue = model.test(["value", "capital"])
    assert_allclose(statistic, results_cluster.F, rtol=1e-6)
    assert_allclose(pvalue, stats.f.sf(results_cluster.F, 2, results_cluster.df_r), rtol=1e-5)


def test_clustered_results_equal_pyfixest_s():
    pyfixest = pytest.importorskip("pyfixest")
    firms = grunfeld()
    theirs = pyfixest.feols("invest ~ value + capital", firms, vcov={"CRV1": "firm"}).tidy()
    model = gf.fit(firms[["value", "capital"]], firms.invest, errors=gf.Cluster(firms.firm))
    assert_allclose(model.table().iloc[:, 1:].to_numpy(), theirs.to_numpy(), rtol=1e-8)


@pytest.mark.parametrize(
    "options", [{"errors": kind} for kind in ("classic", "known", *ROBUST)] + [{"loss": gf.Huber()}]
)
def test_one_hypothesis_has_one_p_value(options):
    model = gf.fit(x, np.sin(i * i) + x / 3, **options)
    pvalue = model.pvalues[0]
    assert_allclose(model.test("x0")[1], pvalue, rtol=1e-9)
    assert f"p {pvalue:.3g}" in model.summary()
    assert_allclose(model.conf_int(1 - pvalue)[0, 0], 0, atol=1e-9)
    lower, _ = model.predict_interval([0], 1 - model.intercept_pvalue, "mean")
    assert_allclose(min(abs(lower[0]), abs(2 * model.intercept - lower[0])), 0, atol=1e-9)


def test_the_changelog_s_line_gives_statsmodels_p_values():
    model, theirs = gf.fit(x, y / 9 + np.sin(i * i), errors="HC3"), sm.add_constant(x)
    expected = sm.OLS(y / 9 + np.sin(i * i), theirs).fit(cov_type="HC3").pvalues[1:]
    assert_allclose(2 * stats.norm.sf(abs(model.coef / model.stderr)), expected)


@pytest.mark.many_shapes
@pytest.mark.parametrize("errors", ROBUST, ids=str)
def test_an_indicator_of_one_row_has_no_robust_error(xp, errors):
    X = xp.asarray(np.c_[x, i == 5])
    with pytest.warns(gf.FitWarning, match="cannot estimate.*NaN: x1\\. ") as caught:
        model = gf.fit(X, xp.asarray(y), errors=errors)
    assert len(caught) == 1
    assert np.isnan(xp.host(model.stderr)).tolist() == [False, True]
    assert np.isfinite(xp.host(model.intercept_pvalue))
    assert np.isnan(xp.host(model.cov)).sum() == 5
    assert np.isnan(xp.host(model.test(["x0", "x1"])[1]))
    assert np.isfinite(xp.host(model.test("x0")[1]))
    assert_array_equal(np.isnan(xp.host(model.predict_interval(X, kind="mean")[0])), i == 5)
    assert np.isfinite(xp.host(model.predict_interval(X)[0])).all()
    assert (np.isnan(xp.host(model.slope(X)[1])) == [False, True]).all()


@quiet
@pytest.mark.parametrize("errors", ROBUST, ids=str)
def test_every_route_finds_what_the_residuals_cannot_estimate(errors, tmp_path):
    X = np.c_[x + 2000, i == 5]
    both = np.stack([X, np.c_[x, i % 3]])
    expected = [[False, True, False], [False] * 3]
    options = {"terms": ["x0", "x1", "x0^2"], "errors": errors}
    rows = 10 if isinstance(errors, str) else -1
    gf.fit(both, y, **options).save(tmp_path / "model.npz")
    assert_array_equal(np.isnan(gf.load(tmp_path / "model.npz").stderr), expected)
    lazy = gf.fit(da.from_array(X, (rows, -1)), y, **options)
    assert_array_equal(np.isnan(lazy.stderr), expected[0])
    assert_array_equal(np.isnan(lazy.slope(X[:1])[1]), [[False, True]])
    if isinstance(errors, gf.Cluster):
        options["errors"] = gf.Cluster(np.tile(errors.labels, 2))
    else:
        assert_array_equal(np.isnan(gf.rolling(X, y, 30, **options).stderr[30]), expected[0])
    grouped = gf.fit(both.reshape(80, 2), np.tile(y, 2), groups=np.arange(80) // 40, **options)
    assert_array_equal(np.isnan(grouped.stderr), expected)


@quiet
@pytest.mark.parametrize(("lone", "n_unknown"), [("a", 3), ("z", 1)])
def test_a_baseline_of_one_row_affects_every_level(lone, n_unknown):
    X = pd.DataFrame({"x": x, "g": [lone, *"bcd" * 13]})
    model = gf.fit(X, y, errors="HC3")
    assert np.isnan(model.stderr).sum() == n_unknown
    assert np.isnan(model.intercept_stderr) == (lone == "a")
    assert_allclose(model.stderr[0], gf.fit(X[1:], y[1:], errors="HC3").stderr[0])
    assert "The residuals cannot estimate" in model.summary()


@quiet
@pytest.mark.parametrize("n_numbers", [0, 1, 3, 6])
@pytest.mark.parametrize("n_clusters", [2, 4, 10])
@pytest.mark.parametrize("noise", [1e-3, 1])
def test_a_category_that_is_also_the_clusters(n_numbers, n_clusters, noise):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, n_numbers))).add_prefix("x")
    X["g"] = pd.Categorical(np.arange(200) % n_clusters)
    target = X.g.cat.codes + noise * rng.normal(size=200)
    model = gf.fit(X, target, errors=gf.Cluster(X.g))
    assert np.isnan(model.stderr[n_numbers:]).all()
    assert np.isnan(model.test("g")).all()
    design = sm.add_constant(pd.get_dummies(X, drop_first=True, dtype=float))
    theirs = sm.OLS(target, design).fit(cov_type="cluster", cov_kwds={"groups": X.g.cat.codes})
    assert_allclose(model.stderr[:n_numbers] ** 2, np.diag(theirs.cov_params())[1 : 1 + n_numbers])


def test_more_terms_than_clusters_keep_their_errors():
    X, labels = np.random.default_rng(0).normal(size=(40, 7)), i % 4
    theirs = sm.OLS(y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": labels})
    assert_allclose(gf.fit(X, y, errors=gf.Cluster(labels)).stderr, theirs.bse[1:])


def _designs():
    rng = np.random.default_rng(1)
    numbers = pd.DataFrame(rng.normal(size=(120, 3)), columns=list("uvw"))
    four, ten = (pd.Categorical(np.arange(120) % count) for count in (4, 10))
    for errors in ("classic", "HC0", "HC1", "HC2", "HC3", gf.Cluster(four), gf.Cluster(ten)):
        yield numbers, errors
        for lone in "az":
            yield numbers.assign(g=[lone, "y", *rng.choice(list("bc"), 118)]), errors
    for labels in (four, ten):
        yield numbers.assign(g=labels), gf.Cluster(labels)


@quiet
@pytest.mark.parametrize(("X", "errors"), list(_designs()))
def test_noise_is_seldom_significant(X, errors):
    model = gf.fit(X, np.random.default_rng(2).normal(size=(3000, 120)), errors=errors)
    joint = [model.test(names)[1] for names in (["u", "v"], ["u", "v", "w"], [X.columns[-1]])]
    pvalues = np.column_stack([model.intercept_pvalue, model.pvalues, *joint])
    assert np.isfinite(pvalues[:, 1:4]).all()
    assert (pvalues < 0.05).mean(axis=0).max() <= 0.09


def test_an_interval_uses_the_fit_s_equal_weight(xp):
    target, X = xp.asarray(5e4 * x + 1000 * np.sin(i * i)), xp.asarray(x)
    expected = xp.host(gf.fit(X, target).predict_interval(X)[0])
    models = [
        gf.fit(X, target, weights=1e-6),
        gf.fit(X, target, weights=xp.asarray(np.outer([1e-6, 7], np.ones(40)))),
        gf.Accumulator().update(X, target, weights=3.0).fit(),
        gf.rolling(X, target, 40, weights=1e9)[-1],
    ]
    for model in models:
        assert_allclose(*np.broadcast_arrays(xp.host(model.predict_interval(X)[0]), expected))


def test_an_interval_needs_weights_after_unequal_ones(tmp_path):
    # Their logarithms add up to 0, as those of ones do.
    w = 2.0 ** (-1) ** i
    gf.fit(x, y, weights=w).save(tmp_path / "model.npz")
    models = [
        gf.load(tmp_path / "model.npz"),
        gf.fit(x, y, weights=w, errors="known"),
        gf.fit(x, y, weights=w, loss=gf.Huber()),
        gf.fit(x, y, weights=w, loss=gf.Clip()),
        gf.fit(da.from_array(x, 10), y, weights=w),
        gf.Accumulator().update(x, y).update(x, y, weights=2).fit(),
        gf.rolling(x, y, 10, weights=w),
        gf.cross_validate(x, y, [1, 2], weights=w).model,
    ]
    for model in models:
        with pytest.raises(ValueError, match="unequal weights"):
            model.predict_interval(x)
        assert np.isfinite(model.predict_interval(x, kind="mean")[0]).any()
        assert np.isfinite(model.predict_interval(x, weights=w)[0]).any()
    kept = i > 3
    expected = gf.fit(x[kept], y[kept]).predict_interval(x)
    assert_allclose(gf.fit(x, y, weights=5 * kept).predict_interval(x), expected)


def test_dates_out_of_order_are_refused():
    order, wave, errors = np.arange(40) * 17 % 40, np.sin(i / 3), gf.NeweyWest(6)
    expected = gf.fit(t, wave, errors=errors).pvalues
    shuffled = t[order].to_numpy()
    for X in (shuffled, pd.DataFrame({"t": shuffled, "x": x}), da.from_array(shuffled)):
        with pytest.raises(ValueError, match="go back at row 3"):
            gf.fit(X, wave[order], errors=errors)
    for X in (shuffled, t[::-1], np.stack([t, shuffled])[..., None]):
        with pytest.raises(ValueError, match="Sort the rows by date"):
            gf.rolling(X, wave, 5)
    assert_allclose(gf.fit(t[::-1], wave[::-1], errors=errors).pvalues, expected)

    twice, waves, groups = np.tile(t, 2), np.tile(wave, 2), np.arange(80) // 40
    with pytest.raises(ValueError, match="`groups=`"):
        gf.fit(twice, waves, errors=errors)
    assert_allclose(gf.fit(twice, waves, errors=errors, groups=groups).pvalues, [expected] * 2)
    assert_allclose(
        gf.rolling(twice, waves, 40, errors=errors, groups=groups).pvalues[-1], expected
    )
    assert_allclose(gf.fit(twice, waves, errors=errors, weights=groups).pvalues, expected)


@pytest.mark.parametrize("degree", [1, 2])
def test_a_warning_names_every_column_of_a_dependence(degree):
    X = pd.DataFrame({"x": x, "size": i % 4 * 1e3 + 7, "town": list("abcd") * 10, "z": i})
    with pytest.warns(gf.FitWarning, match=r"terms to drop: size, town\.$"):
        gf.fit(X, y, degree)
    with pytest.warns(gf.FitWarning, match=r"terms to drop: x0, x2, x3\.$"):
        gf.fit(np.c_[x, np.sin(i * i), i + 1e4, 3 * x - i], y)


def test_clipping_that_leaves_nothing_to_fit_is_flagged():
    rng = np.random.default_rng(0)
    for target, loss in (np.arange(200) % 23 == 0, gf.Clip()), (rng.normal(size=500), gf.Clip(1.5)):
        with pytest.warns(gf.FitWarning, match="larger `sigma`") as caught:
            model = gf.fit(rng.normal(size=len(target)), target, loss=loss)
        assert model.status == gf.Status.NOT_CONVERGED
        assert "max_iter" not in str(caught[0].message)


def test_a_p_value_that_underflows_is_shown_as_a_bound():
    many = np.arange(2000.0)
    summary = gf.fit(many, many + np.cos(many)).summary()
    assert summary.count("<1e-300") == 2


def test_a_level_whose_residuals_are_all_zero_keeps_its_clustered_error():
    k = np.arange(200)
    treated = 1.0 * (k % 3 > 0)
    events = treated * (k * k % 7 < 2)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": k // 10}}
    expected = sm.OLS(events, sm.add_constant(treated)).fit(**options).bse[1:]
    assert_allclose(gf.fit(treated, events, errors=gf.Cluster(k // 10)).stderr, expected)


@quiet
@pytest.mark.parametrize("noise", [0, 1e-11, 1e-7, 1e-3])
def test_a_nearly_exact_fit_hides_no_lone_cluster(noise):
    k = np.arange(200)
    X, target = np.c_[np.cos(k), k % 20 == 0], 1 + 2 * np.cos(k) + noise * np.sin(k * k)
    assert np.isnan(gf.fit(X, target, errors=gf.Cluster(k % 20)).stderr).tolist() == [False, True]


def test_dates_in_a_chunked_dataset_are_checked_too():
    dataset = pd.DataFrame({"t": t[np.arange(40) * 17 % 40], "x": x}).to_xarray().chunk(40)
    with pytest.raises(ValueError, match="go back"):
        gf.fit(dataset, y, errors=gf.NeweyWest(3))
    assert_allclose(*(gf.fit(dataset, y, errors=e).stderr for e in (gf.NeweyWest(0), "HC0")))
