"""`terms`, `standardize` and `min_obs`, through every way in."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from support.oracle import answer, assert_close, assert_same_fit, exact_fit, exactly, sample

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

CHOICES = {
    "powers": ["x1^3", "x0", "x0^2", "x1", "x1^2"],
    "no divisors": ["x2^2", "x0 x2"],
    "some divisors": ["x0", "x0^2", "x0^3", "x1 x2"],
    "a product": ["x0", "x1", "x0 x1"],
    "a column": ["x1"],
}


def design_for(names, X):
    exact = exactly(X)[0]
    factors = [[part.partition("^") for part in name.split()] for name in names]
    return np.column_stack(
        [np.prod([exact[:, int(x[1])] ** int(k or 1) for x, _, k in f], 0) for f in factors]
    )


@pytest.mark.many_shapes
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"ridge": 3.0}], ids=str)
@pytest.mark.parametrize("names", CHOICES.values(), ids=CHOICES)
def test_any_choice_is_the_exact_fit_of_its_columns(xp, names, options):
    X, y = sample(40, 3)
    X = X * [1, 30, 0.01] + [5, 0, 0]
    model = gf.fit(xp.asarray(X), xp.asarray(y), terms=names, **options)
    exact, first = exact_fit(design_for(names, X), y, **options), int("intercept" in options)
    assert model.terms == names
    assert_allclose(answer(model)[first:], exact.coef[-len(names) - 1 + first :], rtol=1e-8)
    assert_close(model.predict(xp.asarray(X)), exact.fitted)
    if "ridge" not in options:
        assert_allclose(xp.host(model.stderr), exact.stderr[-len(names) :], rtol=1e-7)


@pytest.mark.parametrize("names", CHOICES.values(), ids=CHOICES)
def test_every_way_in_and_the_file(names, tmp_path):
    X, y = sample(90, 3)
    model = gf.fit(X, y, terms=names)
    model.save(tmp_path / "model.npz")
    stream = gf.Accumulator(terms=names).update(X[:7], y[:7]).update(X[7:], y[7:])
    others = [
        stream.fit(),
        gf.load(tmp_path / "model.npz"),
        PolynomialRegression(terms=names).fit(X, y).model_,
    ]
    others += [
        gf.fit(da.from_array(X, 30), y, terms=names),
        gf.cross_validate(X, y, terms=names).model,
    ]
    others += [
        gf.fit(X, np.stack([y * y, y]), terms=names)[1],
        gf.fit(np.r_[X, -X], np.r_[y, y], terms=names, groups=np.repeat([5, 6], 90))[5],
    ]
    for other in others:
        assert other.terms == names
        assert_same_fit(other, model)
        assert_close(other.predict(X), model.predict(X))
    assert_close(model.predict(da.from_array(X, 30)).compute(), model.predict(X))
    columns = design_for(names, X).astype(float)
    for folds in (4, "loo"):
        ours, plain = (
            gf.cross_validate(*given, ridges=[0, 2], folds=folds, **o)
            for given, o in (((X, y), {"terms": names}), ((columns, y, [1]), {}))
        )
        assert_close(ours.fold_mse, plain.fold_mse, 1e-9)
    assert_close(gf.fit(X, y, terms=names, errors="HC3").cov, gf.fit(columns, y, errors="HC3").cov)


def test_powers_of_a_far_feature_keep_their_digits_beside_a_lone_product():
    X, y = sample(60, 3)
    X[:, 0] += 1e5
    names = ["x0", "x0^2", "x0^3", "x0^4", "x1 x2"]
    exact = exact_fit(design_for(names, X), y)
    assert_close(gf.fit(X, y, terms=names).predict(X), exact.fitted, 1e-9)


@pytest.mark.parametrize("names", [["x0", "x1", "x2", "x1^2"], ["x0", "x1", "x1^2", "x0 x2"]])
def test_a_multiple_of_a_dropped_term_may_be_kept(names):
    X, y = sample(50, 3)
    X[:, 1] = 2 * X[:, 0]
    with pytest.warns(gf.FitWarning, match="NaN in `coef`: x1\\."):
        model = gf.fit(X, y, terms=names)
    exact = exact_fit(design_for([n for n in names if n != "x1"], X), y)
    assert_close(answer(model), np.insert(exact.coef, 2, np.nan), 1e-9)


@pytest.fixture
def flats():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"floor area": rng.uniform(30, 150, 300), "town": rng.choice(["b] c", "a", "d"], 300)}
    )
    table["note"], table["side"] = [f"row {k}" for k in range(300)], rng.choice(["n", "s"], 300)
    return table.assign(y=table["floor area"] * (1 + (table.town == "d")) + rng.normal(size=300))


@pytest.mark.parametrize(
    ("terms", "formula"),
    [
        (["town", "floor area", ("town", "floor area")], "town * Q('floor area')"),
        (["town", ("town", "floor area")], "town + town:Q('floor area')"),
        ([("town", "floor area")], "town:Q('floor area')"),
        (["town", "side", "town side"], "town * side"),
        (
            ["floor area town[b] c]", "town[d]"],
            "I((town == 'b] c') * Q('floor area')) + I(1.0 * (town == 'd'))",
        ),
    ],
)
def test_a_category_times_a_number(flats, terms, formula):
    model, peer = gf.fit(flats, flats.y, terms=terms), smf.ols(f"y ~ {formula}", flats).fit()
    assert_close(model.predict(flats), peer.fittedvalues)
    assert model.dof == peer.df_resid
    assert_same_fit(gf.fit(flats, flats.y, terms=model.terms), model)
    stream = gf.Accumulator(terms=terms)
    for _, part in reversed(list(flats.groupby("town"))):
        stream.update(part, part.y)
    assert_same_fit(stream.fit(), model)


def test_a_group_that_lacks_levels_gives_what_it_gives_alone(flats):
    labels = np.where(flats.town == "a", 0, np.arange(300) % 2)
    terms = ["town", "floor area", ("town", "floor area")]
    part = gf.fit(flats, flats.y, terms=terms, groups=labels)[1]
    alone = gf.fit(flats[labels == 1], flats.y[labels == 1], terms=terms)
    assert part.status == gf.Status.OK
    assert_close(part.coef[[part.terms.index(name) for name in alone.terms]], alone.coef, 1e-9)
    assert_close(part.test("town")[0], alone.test("town")[0], 1e-8)


def test_keeping_the_significant_terms():
    X, y = sample(400, 4)
    model = gf.fit(X, y, 3)
    kept = [t for t, p in zip(model.terms, model.pvalues, strict=True) if p < 0.05]
    assert_close(answer(gf.fit(X, y, terms=kept)), exact_fit(design_for(kept, X), y).coef)
    assert_close(gf.fit(X, y, terms=[]).predict(X), np.full(400, y.mean()))


@pytest.mark.parametrize(
    ("terms", "problem"),
    [
        (["area"], "no term of the columns"),
        (["town^2"], "has none"),
        (["town[a]"], "baseline"),
        (["town[z]"], "not one of its levels"),
        (["y^999"], "limit"),
        ([1.5], "must hold names"),
    ],
)
def test_terms_that_are_refused(flats, terms, problem):
    with pytest.raises((ValueError, TypeError), match=problem):
        gf.fit(flats, flats.y, terms=terms)


def test_a_degree_that_the_terms_do_not_reach_is_pointed_out():
    with pytest.warns(gf.FitWarning, match="degree=3 was not used"):
        assert gf.fit(*sample(), 3, terms=["x0"]).terms == ["x0"]


def test_a_name_with_two_readings_is_refused():
    X = pd.DataFrame(sample(20, 3)[0], columns=["a", "b", "a b"])
    with pytest.raises(ValueError, match="two ways"):
        gf.fit(X, X.a, terms=["a b"])
    assert_close(gf.fit(X, 2 * X["a b"], terms=[("a b",)]).coef, [2])


def pipeline(degree, ridge):
    return make_pipeline(
        StandardScaler(), PolynomialFeatures(degree, include_bias=False), Ridge(ridge)
    )


def test_a_standardized_ridge_is_scikit_learn_s(xp):
    X, y = sample(80, 3)
    X = X * [1, 1e4, 0] + [7, 0, 0.1]
    model = gf.fit(xp.asarray(X), xp.asarray(y), 2, ridge=[0.5, 40], standardize=True)
    expected = np.stack([pipeline(2, ridge).fit(X, y).predict(X) for ridge in (0.5, 40)])
    assert_close(model.predict(xp.asarray(X)), expected)
    assert_close(answer(model) @ PolynomialFeatures(2).fit_transform(X).T, expected, 1e-9)


@pytest.mark.parametrize(
    ("folds", "splitter"), [(4, KFold(4, shuffle=True, random_state=0)), ("loo", LeaveOneOut())]
)
def test_each_fold_is_standardized_by_its_own_rows(folds, splitter):
    X, y = sample(30, 2)
    found = gf.cross_validate(X * [1, 50], y, [1, 2], [5.0], folds, standardize=True).fold_mse
    for errors, degree in zip(found, (1, 2), strict=True):
        scores = cross_val_score(
            pipeline(degree, 5.0), X * [1, 50], y, cv=splitter, scoring="neg_mean_squared_error"
        )
        assert_close(errors[0], -scores)


def test_a_best_ridge_at_the_edge_is_said():
    X, y = sample(40, 6, noise=9)
    with pytest.warns(gf.FitWarning, match="edge of its grid"):
        cv = gf.cross_validate(X, y, [2], [0.01, 0.1, 1])
    assert cv.at_edge
    assert "edge" in repr(cv)
    assert not gf.cross_validate(*sample(), [2], [0, 1e3, 1e4]).at_edge


def test_leave_one_out_gives_the_scores_of_ridge_cv(xp):
    X, y = sample(200, 3)
    ridges = [0.01, 1.0, 1e3]
    cv = gf.cross_validate(xp.asarray(X), xp.asarray(y), [1], ridges, "loo")
    assert_close(
        cv.fold_mse[0, ...], RidgeCV(ridges, store_cv_results=True).fit(X, y).cv_results_.T
    )


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("intercept", [True, False])
def test_leave_one_out_is_a_fold_for_each_row_that_counts(intercept):
    X, y = sample(30, 2)
    X[3, 0], y[5] = 1e4, np.nan
    options = {"weights": np.arange(30) % 4, "missing": "omit", "intercept": intercept}
    ours, folds = (
        gf.cross_validate(X + 9, y, [1, 2], [0, 1], f, False, **options) for f in ("loo", 21)
    )
    assert_allclose(ours.fold_mse, folds.fold_mse, rtol=1e-6)


def test_too_few_rows_are_no_data(xp):
    X, y = sample(10, 1, (3,))
    y[0, 4:], y[1, 5:] = np.nan, np.nan
    model = gf.fit(xp.asarray(X), xp.asarray(y), missing="omit", min_obs=5)
    assert xp.host(model.status).tolist() == [gf.Status.NO_DATA, 0, 0]
    for values in (model.coef, model.stderr, model.r2, model.predict(xp.asarray(X))):
        assert np.isnan(xp.host(values)).reshape(3, -1).all(axis=1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("terms", "formula"),
    [
        (["side", ("floor area", "town")], "side + Q('floor area'):town"),
        (["floor area", ("floor area", "town")], "Q('floor area'):town"),
        (["town", "floor area", ("floor area", "town")], "town * Q('floor area')"),
    ],
)
def test_a_category_by_itself_takes_the_intercept_s_place(flats, terms, formula):
    model, peer = (
        gf.fit(flats, flats.y, terms=terms, intercept=False),
        smf.ols(f"y ~ 0 + {formula}", flats).fit(),
    )
    assert_close(model.predict(flats), peer.fittedvalues)
    assert_close(model.r2, peer.rsquared)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_group_without_the_first_level_takes_the_next_one_s_slope(intercept):
    X, y = sample(90, 1)
    frame = pd.DataFrame({"x": X[:, 0], "c": np.array([*"abc"] * 30)})
    groups = (np.arange(90) >= 45) & (frame.c != "a")
    options = {"terms": ["x", "c", ("c", "x")], "intercept": intercept}
    part = gf.fit(frame, y, groups=1 * groups, **options)[1]
    alone = gf.fit(frame[groups], y[groups], **options)
    places = [part.terms.index(term) for term in alone.terms]
    assert part.status == gf.Status.OK
    assert_close([part.coef[places], part.stderr[places]], [alone.coef, alone.stderr])


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("mean", [0, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("width", [500, 1e3, 1e4, 1e6, 1e8])
def test_a_large_mean_hides_no_error_where_levels_stand_for_the_intercept(mean, width):
    rng, chosen = np.random.default_rng(10), ["t", "t^2", "c", ("c", "t"), ("c", "t", "t")]
    t = rng.uniform(-1, 1, 50)
    frame = pd.DataFrame({"t": 1.7e9 + width * t, "c": rng.choice([*"abc"], 50)})
    y = mean + t + rng.normal(size=50)
    model, expected = (gf.fit(frame, y, terms=chosen, intercept=i) for i in (False, True))
    if model.status != gf.Status.INACCURATE or width == 1e8:
        assert model.status == gf.Status.OK
        assert_allclose(model.predict(frame), expected.predict(frame), rtol=1e-11, atol=1e-3)
        assert_allclose(model.r2, expected.r2, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("route", ["groups", "stream", "windows"])
@pytest.mark.parametrize(
    "options",
    [{"terms": ["x", "c", ("c", "x")]}, {"terms": ["d", "c", "x"], "intercept": False}, {}],
)
@pytest.mark.parametrize("lone", "bc")
def test_the_next_level_is_the_baseline_beside_other_dependent_terms(route, options, lone):
    X, y = sample(60, 1)
    levels = np.array([*"abcde" * 6, lone, *"bc".replace(lone, "") * 9, *"de" * 10])
    frame = pd.DataFrame({"x": X[:, 0], "d": np.where(levels == "d", "p", "q"), "c": levels})
    groups = np.arange(60) // 30
    stream = gf.Accumulator(**options).update(frame, y, groups=groups)
    part = {
        "groups": lambda: gf.fit(frame, y, groups=groups, **options)[1],
        "stream": lambda: (stream.fit(), stream.fit())[1][1],
        "windows": lambda: gf.rolling(frame, y, 30, **options)[59],
    }[route]()
    alone, points = gf.fit(frame[30:], y[30:], **options), frame[30:]
    places = [part.terms.index(term) for term in alone.terms]
    assert_allclose([part.coef[places], part.stderr[places]], [alone.coef, alone.stderr], 1e-8)
    assert_allclose(part.predict_interval(points), alone.predict_interval(points), 1e-8)


@pytest.mark.parametrize("light", "az")
def test_a_light_level_is_not_lacking(light):
    X, y = sample(400, 1)
    frame = pd.DataFrame({"x": X[:, 0], "c": [light] * 30 + [*"bc" * 185]})
    w = 0.92 ** np.arange(400)[::-1]
    expected = gf.fit(frame, y, weights=w).predict(frame)
    assert_close(gf.fit(frame, np.stack([y, y]), weights=w).predict(frame)[0], expected, 1e-6)
    assert_close(
        gf.rolling(frame, y, 400, weights=w, min_obs=400)[-1].predict(frame), expected, 1e-6
    )


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("solver", [None, gf.GradientDescent()])
def test_a_baseline_s_slope_is_not_moved_onto_a_dropped_term(solver):
    (X, y), groups = sample(120, 2), np.arange(120) // 60
    X[60:, 0] = 2 * X[60:, 1]
    frame = pd.DataFrame({"z": X[:, 0], "x": X[:, 1], "c": [*"abc" * 20, *"bc" * 30]})
    chosen = ["z", "x", "c", ("c", "x")]
    part = gf.fit(frame, y, terms=chosen, groups=groups, solver=solver)[1]
    levels = pd.get_dummies(frame.c).to_numpy(float)[:, 1:]
    design = np.c_[X, levels, levels * X[:, 1:]][60:]
    alone = gf.fit(frame[60:], y[60:], terms=chosen)
    by_hand = part.intercept + design @ np.nan_to_num(part.coef)
    assert_close(by_hand, alone.predict(frame[60:]), 1e-6)
    if solver is None:
        assert_allclose(part.coef[[*map(part.terms.index, alone.terms)]], alone.coef)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize(
    "chosen", [[("a", "b")], ["x", ("a", "b")], ["x", "b", "a", ("a", "b")], ["b", "a", "x"]]
)
def test_a_group_s_coefficients_give_its_rows_with_no_intercept(chosen):
    frame = pd.DataFrame(
        {
            "x": [*np.sin(range(12)), *[2] * 4],
            "a": [*"ABC" * 4, *"BBCC"],
            "b": [*"pppqqq" * 2, *"qqqq"],
        }
    )
    y, groups = np.r_[np.arange(12.0), 10, 10, 15, 15], np.arange(16) // 12
    part = gf.fit(frame, y, terms=chosen, intercept=False, groups=groups)[1]
    for level, expected in ("B", 10), ("C", 15):
        row = {"x": 2, f"a[{level}]": 1, "b[q]": 1}
        values = [np.prod([row.get(name, 0) for name in term.split()]) for term in part.terms]
        assert_allclose(np.nan_to_num(part.coef) @ values, expected)


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_a_term_of_zeros_does_not_span_a_constant():
    terms = [(0,), (2,), (3,), (1, 2)]
    for seed in range(20):
        rng = np.random.default_rng(seed)
        codes = rng.integers(0, 3, 20)
        X = np.c_[rng.normal(size=20), np.eye(3)[codes]]
        y, w = 10 + X[:, 0] + rng.normal(size=20), 10 ** rng.uniform(-3, 3, 20)
        root = np.sqrt(w)
        rss = np.linalg.lstsq(X[:, [0, 2, 3]] * root[:, None], y * root)[1][0]
        model = gf.fit(X, y, weights=w, terms=terms, intercept=False)
        assert_allclose(model.r2, 1 - rss / (w @ y**2), rtol=1e-9)
