"""Each kind of standard error, and the statistics that follow from it, against statsmodels."""

import dask.array as da
import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.stats.outliers_influence import OLSInfluence
from support.oracle import sample, terms

import gramfit as gf
from gramfit import to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
KINDS = ["classic", "known", "HC0", "HC1", "HC2", "HC3", "cluster", "lags"]


def errors_of(kind, labels):
    return {"cluster": gf.Cluster(labels), "lags": gf.NeweyWest(4)}.get(kind, kind)


def peer(kind, design, y, w, labels):
    """Fit the rows that count. For lags, the others stay as rows of zeros."""
    w = np.ones(len(y)) if w is None else w
    seen = (w > 0) & ~np.isnan(y + design.sum(axis=1))
    # Unit columns keep statsmodels' own rounding small.
    norms = np.linalg.norm(design[seen], axis=0)
    model = sm.WLS(y[seen], design[seen] / norms, w[seen])
    if kind == "cluster":
        groups = {"groups": pd.factorize(labels[seen])[0]}
        fit = model.fit(cov_type="cluster", cov_kwds=groups, use_t=True)
    elif kind == "lags":
        rows = np.where(seen[:, None], np.c_[y, design / norms] * np.sqrt(w)[:, None], 0)
        padded = sm.OLS(rows[:, 0], rows[:, 1:])
        padded.df_resid = model.df_resid
        fit = padded.fit(cov_type="HAC", cov_kwds={"maxlags": 4}, use_t=True)
    else:
        name = {"classic": "nonrobust", "known": "fixed scale"}.get(kind, kind)
        fit = model.fit(cov_type=name, use_t=kind != "known")
    return fit, model.fit(), norms, seen


def assert_agrees(model, kind, design, y, w, labels):
    fit, plain, norms, _ = peer(kind, design, y, w, labels)
    kept = np.r_[True, ~to_numpy(model.dropped)]
    cov, expected = to_numpy(model.cov), fit.cov_params() / np.outer(norms, norms)
    assert np.isnan(cov[~kept]).all()
    sizes = np.outer(fit.bse / norms, fit.bse / norms)
    assert_allclose(cov[np.ix_(kept, kept)] / sizes, expected / sizes, atol=1e-8)
    found = np.r_[to_numpy(model.intercept_stderr), to_numpy(model.stderr)][kept]
    assert_allclose(found, fit.bse / norms, rtol=1e-8)
    found = np.r_[to_numpy(model.intercept_pvalue), to_numpy(model.pvalues)][kept]
    assert_allclose(found, fit.pvalues, rtol=1e-6, atol=1e-12)
    assert_allclose(
        to_numpy(model.conf_int())[kept[1:]], (fit.conf_int() / norms[:, None])[1:], rtol=1e-7
    )
    for name, value in (
        ("rss", plain.ssr),
        ("dof", plain.df_resid),
        ("aic", plain.aic),
        ("bic", plain.bic),
    ):
        assert_allclose(to_numpy(getattr(model, name)), value, rtol=1e-9)
    joint = fit.f_test(np.eye(len(norms))[1:3])
    statistic, pvalue = model.test([(name,) for name in np.array(model.terms)[kept[1:]][:2]])
    assert_allclose(to_numpy(statistic), joint.fvalue, rtol=1e-8)
    if kind == "known":
        joint = fit.wald_test(np.eye(len(norms))[1:3], use_f=False, scalar=True)
    assert_allclose(to_numpy(pvalue), joint.pvalue, rtol=1e-6, atol=1e-12)


def uneven(n_rows=150, batch=()):
    X, y = sample(n_rows, 2, batch, noise=1.0)
    rng = np.random.default_rng(1)
    y[rng.random(y.shape) < 0.1] = np.nan
    return X, y, rng.integers(0, 5, y.shape) / 2, rng.integers(0, 12, n_rows) * 3


@pytest.mark.many_shapes
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_with_weights_gaps_and_a_dropped_term(xp, kind):
    X, y, w, labels = uneven()
    given = map(xp.asarray, (np.c_[X, X[:, 0] > 9], y))
    errors = errors_of(kind, xp.asarray(labels))
    model = gf.fit(*given, 2, linear=[2], weights=xp.asarray(w), missing="omit", errors=errors)
    assert xp.host(model.cov).shape == (7, 7)
    assert_agrees(model, kind, terms(X, 2), y, w, labels)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("small_tiles")
def test_batches_groups_dask_and_files(kind, tmp_path):
    X, y, w, labels = uneven(900, (3,))
    options = {"missing": "omit", "errors": errors_of(kind, labels)}
    stack, shared = gf.fit(X, y, 2, weights=w, **options), gf.fit(X[0], y, 2, weights=w, **options)
    lazy = gf.fit(X, da.from_array(y, (2, 400)), 2, weights=w, **options)
    groups = np.random.default_rng(0).choice(["a", "b", "c"], 900, p=[0.8, 0.13, 0.07])
    gf.fit(X[0], y, 2, weights=w, groups=groups, **options).save(tmp_path / "model.npz")
    grouped = gf.load(tmp_path / "model.npz")
    for k, label in enumerate("abc"):
        for model, x in ((stack, X[k]), (shared, X[0]), (lazy, X[k])):
            assert_agrees(model[k], kind, terms(x, 2), y[k], w[k], labels)
        own = groups == label
        assert_agrees(
            grouped[k, label], kind, terms(X[0, own], 2), y[k, own], w[k, own], labels[own]
        )


def test_every_backend_makes_the_second_pass(xp):
    X, y, *_ = uneven(40)
    model = gf.fit(xp.asarray(X), xp.asarray(np.nan_to_num(y)), errors=gf.NeweyWest(4))
    assert_allclose(
        xp.host(model.stderr), gf.fit(X, np.nan_to_num(y), errors=gf.NeweyWest(4)).stderr
    )


def _hdb(data):
    flats = pd.read_csv(data / "articles/hdb_resale_2017-01_2021-04.csv")
    X = flats[["floor_area_sqm", "lease_commence_date", "town"]].copy()
    X["lease_commence_date"] -= 1990
    return X, flats["resale_price"], 1, flats["month"]


def _co2(data):
    table = pd.read_csv(data / "tables/co2_mm_mlo.csv", comment="#")
    angle = 2 * np.pi * table["decimal date"]
    X = pd.DataFrame({"t": table["decimal date"] - 1990, "sin": np.sin(angle)})
    return X, table["average"], 2, table["year"]


def _california(data):
    houses = pd.read_csv(data / "tables/california_housing.csv")
    X = houses[["median_income", "total_bedrooms", "housing_median_age", "ocean_proximity"]]
    return X, houses["median_house_value"], 2, houses["latitude"].round(1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("table", [_hdb, _co2, _california])
def test_real_tables(data, table, kind):
    X, y, degree, labels = table(data)
    w = 1.0 + np.arange(len(y)) % 3
    model = gf.fit(
        X.assign(again=2 * X.iloc[:, 0]),
        y,
        degree,
        linear=["again"],
        weights=w,
        missing="omit",
        errors=errors_of(kind, labels),
    )
    features = pd.get_dummies(X, drop_first=True, dtype=float).assign(again=0.0).to_numpy()
    columns = [np.prod(features**powers, axis=1) for powers in model.powers[~model.dropped]]
    design = np.column_stack([np.ones(len(y)), *columns])
    assert_agrees(model, kind, design, y.to_numpy(float), w, labels.to_numpy())
    if kind == "classic":
        _, _, norms, seen = peer(kind, design, y.to_numpy(float), w, labels)
        root = np.sqrt(w[seen])
        expected = OLSInfluence(sm.OLS(y[seen] * root, design[seen] / norms * root[:, None]).fit())
        leverage, _, cooks = model.influence(X.assign(again=2 * X.iloc[:, 0]), y, weights=w)
        assert_allclose(leverage[seen], expected.hat_matrix_diag, rtol=1e-8)
        assert_allclose(cooks[seen], expected.cooks_distance[0], rtol=1e-8, atol=1e-14)


def test_known_errors_are_polyfit_s_unscaled_ones_even_with_no_freedom():
    x, y, sigma = np.array([1.0, 2, 4, 7]), np.array([3.0, 1, 4, 1]), np.array([0.1, 0.2, 3, 40])
    for degree in (1, 3):
        model = gf.fit(x, y, degree, weights=sigma**-2, errors="known")
        stream = gf.Accumulator(degree, errors="known").update(
            x[:1], y[:1], weights=sigma[:1] ** -2
        )
        stream = stream.update(x[1:], y[1:], weights=sigma[1:] ** -2).fit()
        expected = np.polyfit(x, y, degree, w=1 / sigma, cov="unscaled")[1][::-1, ::-1]
        assert_allclose([model.cov, stream.cov], [expected] * 2, rtol=1e-8)
        assert degree == 3 or np.isclose(stream.aic, model.aic, rtol=1e-12)


@pytest.mark.parametrize("kind", ["classic", "known", "HC3"])
def test_intervals_slopes_and_influence(xp, kind):
    X, y, w, labels = uneven(60)
    model = gf.fit(xp.asarray(X), xp.asarray(y), weights=xp.asarray(w), missing="omit", errors=kind)
    fit, _, norms, seen = peer(kind, terms(X, 1), y, w, labels)
    expected = fit.get_prediction(terms(X, 1)[seen] / norms, weights=w[seen])
    for name, obs in (("observation", True), ("mean", False)):
        ends = model.predict_interval(xp.asarray(X), kind=name, weights=xp.asarray(w))
        assert_allclose(np.stack([*map(xp.host, ends)], 1)[seen], expected.conf_int(obs), rtol=1e-8)
    assert_allclose(xp.host(model.slope(xp.asarray(X))[1])[0], (fit.bse / norms)[1:], rtol=1e-8)
    found = [*map(xp.host, model.influence(xp.asarray(X), xp.asarray(y), weights=xp.asarray(w)))]
    assert np.isnan(found)[:, ~seen].all()
    if kind != "known":
        root = np.sqrt(w[seen])
        theirs = OLSInfluence(sm.OLS(y[seen] * root, terms(X, 1)[seen] * root[:, None]).fit())
        wanted = theirs.hat_matrix_diag, theirs.resid_studentized_external, theirs.cooks_distance[0]
        assert_allclose(np.array(found)[:, seen], wanted, rtol=1e-8)


@pytest.mark.parametrize("errors", ["classic", "HC1"])
def test_a_joint_test_does_not_depend_on_the_origin(errors):
    X, y = sample(300, 2)
    X = np.round(X * 64) / 64
    near, far = (gf.fit(X + shift, y, 4, errors=errors) for shift in (0, [2000, 0]))
    assert_allclose(far.test("x0")[0], near.test("x0")[0], rtol=1e-8)
    assert_allclose(far.test("x1")[0], near.test("x1")[0], rtol=1e-6)
    assert_allclose(
        far.test("intercept")[0], (far.intercept / far.intercept_stderr) ** 2, rtol=1e-6
    )


def test_more_lags_than_rows():
    X, y = sample(9)
    expected = sm.OLS(y, terms(X, 1)).fit(cov_type="HAC", cov_kwds={"maxlags": 30}).bse[1:]
    assert_allclose(gf.fit(X, y, errors=gf.NeweyWest(np.int64(30))).stderr, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda X, y: gf.fit(X, y, errors="HC4"), "`errors` must be"),
        (lambda X, y: gf.NeweyWest(-1), "`lags`"),
        (lambda X, y: gf.fit(X, y, errors=gf.Cluster([1, 2])), "`Cluster` must give one label"),
        (lambda X, y: gf.fit(X, y, errors=gf.Cluster(y * np.nan)), "no label at row 0"),
        (lambda X, y: gf.Accumulator(errors="HC1"), "stream"),
        (lambda X, y: gf.fit(X, da.from_array(y, 50), errors=gf.NeweyWest(1)), "one chunk"),
        (lambda X, y: gf.fit(X, y).test(["x7"]), "no term"),
        (lambda X, y: gf.fit(X, y).predict_interval(X, weights=-(y**2)), "negative"),
    ],
)
def test_what_is_refused(call, problem):
    with pytest.raises(ValueError, match=problem):
        call(*sample())


def test_merged_rows_with_no_weights():
    X, y = sample(900)
    for errors in ("HC0", "HC3"):
        lazy = gf.fit(da.from_array(X, 200), y, errors=errors)
        assert_allclose(lazy.cov, gf.fit(X, y, errors=errors).cov, rtol=1e-9)
    assert_allclose(lazy.influence(X, y), gf.fit(X, y).influence(X, y), rtol=1e-8)


def test_a_singular_covariance_gives_no_test():
    X, y = sample(300, 1)
    frame = pd.DataFrame({"a": X[:, 0], "c": ["s", "t", "u", "v", *["p", "q"] * 148]})
    for errors in ("HC1", "HC2", gf.Cluster(frame.c)):
        model = gf.fit(frame, y, errors=errors)
        assert np.isnan(model.test("c")).all()
        assert "The residuals cannot estimate" in model.summary()
        assert_allclose(model.test(0)[0], (model.coef[0] / model.stderr[0]) ** 2)


@pytest.mark.parametrize("origin", [0, 2000, 2_460_000, 1.7e9])
@pytest.mark.parametrize(
    ("powers", "tested"), [([1, 2, 3], [0, 1, 2]), ([1, 3], [0, 1]), ([1, 2, 3, 4, 5], [1, 2, 3])]
)
def test_lower_powers_are_tested_together_at_any_origin(origin, powers, tested):
    t = origin + np.arange(30.0)
    y = np.sin(np.arange(30) / 5) + np.random.default_rng(0).normal(0, 0.3, 30)

    def rss(kept):
        design = mpmath.matrix([[mpmath.mpf(value) ** k for k in kept] for value in t])
        coef = mpmath.lu_solve(design.T * design, design.T * mpmath.matrix(y))
        return mpmath.norm(design * coef - mpmath.matrix(y)) ** 2

    with mpmath.workdps(400):
        whole, rest = rss([0, *powers]), rss([k for k in [0, *powers] if k not in tested])
        expected = float((rest / whole - 1) * (29 - len(powers)) / len(tested))
    for model in gf.fit(t, y, terms=[(0,) * k for k in powers]), gf.fit(t, y, len(powers)):
        if model.degree == max(powers):
            found = model.test([(0,) * k or "intercept" for k in tested])[0]
            assert_allclose(found, expected, rtol=1e-7)


@pytest.mark.parametrize("setting", [{"errors": "known"}, {"min_obs": 5}])
def test_accumulators_of_other_settings_do_not_merge(setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}` is the same"):
        gf.Accumulator().merge(gf.Accumulator(**setting))
