"""Categories and groups."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import cross_val_score
from support.oracle import answer, assert_close, assert_same_fit, sample

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

X, y = sample(120)
TABLE = pd.DataFrame({"kind": list("pqrs") * 30, "a": X[:, 0], "side": list("uuv") * 40})
HDB = "articles/hdb_resale_2017-01_2021-04.csv"


def streamed(X, y, degree=1, groups=None, **options):
    stream = gf.Accumulator(degree, **options)
    for rows in np.split(np.arange(len(y)), [1, 3, 5]):
        own = None if groups is None else groups.iloc[rows]
        stream.update(X.iloc[rows], np.asarray(y)[rows], groups=own)
    return stream.fit()


WAYS = pytest.mark.parametrize("fit", [gf.fit, streamed])


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        *(
            ([text] * 6, "dates or times")
            for text in (
                "2020-01-01",
                "1/2/2020",
                "2015-01",
                "10:30",
                "3 Jan 2020",
                "2020-01-01T10:30:00Z",
            )
        ),
        ([f"id-{k}" for k in range(6)], "identifier"),
        (["north", "North", "north ", "south", "south", "south"], "'North', 'north', 'north '"),
        (["north", " "] * 3, "blank"),
    ],
)
def test_text_that_is_no_category_must_be_declared_one(labels, cause):
    for library in (pd, pl):
        with pytest.raises(ValueError, match=cause):
            gf.fit(library.DataFrame({"c": labels}), y[:6])
    model = gf.fit(pd.DataFrame({"c": pd.Categorical(labels)}), y[:6])
    assert model.levels == {"c": sorted(set(labels))}


def test_spellings_are_compared_across_chunks():
    stream = gf.Accumulator().update(pd.DataFrame({"c": ["north"] * 2}), y[:2])
    with pytest.raises(ValueError, match="case or spaces"):
        stream.update(pd.DataFrame({"c": ["North"] * 2}), y[:2])


@WAYS
def test_with_no_intercept_the_first_category_keeps_all_its_levels(fit, tmp_path):
    table = pd.DataFrame({"g": list("bbaacc")})
    model = fit(table, [19, 21, 9, 11, 29, 31], intercept=False)
    assert model.terms == ["g[a]", "g[b]", "g[c]"]
    assert_close(model.coef, [10, 20, 30])

    fit(TABLE, y, 2, intercept=False).save(tmp_path / "model.npz")
    model, usual = gf.load(tmp_path / "model.npz"), gf.fit(TABLE, y, 2)
    assert_close(model.predict(TABLE), usual.predict(TABLE))
    assert model.summary().splitlines()[2] == usual.summary().splitlines()[2]


@pytest.mark.parametrize("n_rows", [6, 600])
@pytest.mark.many_shapes
def test_r2_is_centred_where_the_features_span_a_constant(xp, n_rows):
    x, target = np.arange(n_rows) % 6, np.resize([100, 102, 99, 101, 100, 102.0], n_rows)
    almost = np.where(np.arange(n_rows) == 1, 2, 1)
    designs = np.stack([np.c_[np.ones(n_rows), x], np.c_[x / 5, 1 - x / 5], np.c_[almost, x]])
    about_zero = 1 - np.linalg.lstsq(designs[2], target)[1][0] / (target @ target)
    expected = [np.corrcoef(x, target)[0, 1] ** 2] * 2 + [about_zero]
    data = xp.asarray(designs), xp.asarray(target)
    assert_close(gf.fit(*data, intercept=False).r2, expected, 1e-9)
    assert_close(gf.Accumulator(intercept=False).update(*data).fit().r2, expected, 1e-9)


@WAYS
@pytest.mark.parametrize("intercept", [True, False])
def test_groups_give_what_each_gives_alone(fit, intercept, tmp_path):
    shop = pd.Series(np.repeat(list("abcd"), 30))
    lacks = {"a": "", "b": "p", "c": "prs", "d": "qu"}
    kept = [
        not {kind, side} & set(lacks[s])
        for kind, side, s in zip(TABLE.kind, TABLE.side, shop, strict=True)
    ]
    table, target, shop = TABLE[kept], y[kept], shop[kept]
    fit(table, target, 2, groups=shop, intercept=intercept).save(tmp_path / "model.npz")
    model = gf.load(tmp_path / "model.npz")
    assert not model.status.any()
    for k, label in enumerate(model.groups):
        alone = gf.fit(table[shop == label], target[shop == label], 2, intercept=intercept)
        places = [model.terms.index(term) for term in alone.terms]
        assert_close(answer(model)[k, np.r_[0, np.add(places, 1)]], answer(alone), 1e-9)
        assert_close(model.stderr[k, places], alone.stderr, 1e-8)
        assert_close(model.r2[k], alone.r2, 1e-9)
        lacking = ["[" in term and term[-2] in lacks[label] for term in model.terms]
        assert np.isnan(model.coef[k]).tolist() == model.dropped[k].tolist() == lacking
        expected, here = alone.predict(TABLE, unseen="nan"), [label] * len(TABLE)
        assert_close(model.predict(TABLE, groups=here), expected, 1e-9)
        assert np.isnan(model.score(TABLE, y, groups=here)[k]) == bool(lacks[label])


def test_kinds_of_flat_by_town(data):
    flats = pd.read_csv(data / HDB)
    flats["decade"] = pd.Categorical(flats.lease_commence_date // 10)
    columns = flats[["decade", "floor_area_sqm"]]
    model = gf.fit(columns, flats.resale_price, groups=flats.town)
    values = model.predict(columns, groups=flats.town)
    for _, town in flats.groupby("town"):
        alone = gf.fit(town[columns.columns], town.resale_price)
        assert_close(values[town.index], alone.predict(town), 1e-9)


@WAYS
def test_groups_keep_a_declared_order(fit):
    months = pd.Series(pd.Categorical(["Mar", "Jan", "Apr"] * 40, ["Jan", "Feb", "Mar", "Apr"]))
    slope = months.map({"Jan": 1, "Mar": 3, "Apr": 4}).astype(float)
    model = fit(TABLE.a, slope * TABLE.a, groups=months)
    assert model.groups.tolist() == ["Jan", "Mar", "Apr"]
    assert_close(model.coef[:, 0], [1, 3, 4])
    assert_close(model.predict(TABLE.a, groups=months.tolist()), slope * TABLE.a)
    bins = pd.cut(pd.Series(np.arange(120)), [-1, 5, 20, 100, 200])
    assert fit(TABLE.a, y, groups=bins).groups.tolist() == [*map(str, bins.cat.categories)]


@WAYS
def test_several_keys(fit, tmp_path):
    keys = pd.DataFrame(
        {"kind": pd.Categorical(TABLE.kind, list("srqp")), "year": [9, 10, 10] * 40}
    )
    fit(TABLE.a, y, groups=keys).save(tmp_path / "model.npz")
    model = gf.load(tmp_path / "model.npz")
    assert model.groups.tolist() == [(kind, year) for kind in "srqp" for year in (9, 10)]
    joined = gf.fit(TABLE.a, y, groups=(code := keys.kind.cat.codes * 100.0 + keys.year))
    assert_same_fit(model, joined)
    values = model.predict(TABLE.a, groups=keys[["year", "kind"]].astype({"kind": str}))
    assert_close(values, joined.predict(TABLE.a, groups=code))


def test_unseen_levels_and_groups():
    model = gf.fit(TABLE[["kind", "a"]], y, groups=TABLE.side)
    new = pd.DataFrame({"kind": ["q", "z", "q"], "a": 1.0})
    with pytest.raises(ValueError, match="unseen"):
        model.predict(new, groups=list("uuu"))
    expected = [model.predict(new[:1], groups=["v"])[0], np.nan, np.nan]
    assert_close(model.predict(new, groups=list("vvw"), unseen="nan"), expected)


@pytest.mark.parametrize("scoring", [None, "neg_mean_squared_error"])
def test_a_fold_may_hold_a_rare_level(scoring):
    rare, usual = (TABLE.assign(kind=[first, *TABLE.kind[1:]]) for first in "zp")
    with pytest.warns(gf.FitWarning, match="'z'.*first level"):
        scores = cross_val_score(PolynomialRegression(), rare, y, scoring=scoring)
    assert_close(scores[0], cross_val_score(PolynomialRegression(), usual, y, scoring=scoring)[0])


@pytest.mark.parametrize("library", [pd, pl])
def test_scalers_pass_categories_through_and_terms_keep_names(library):
    table = library.DataFrame({"kind": list("pqp"), "a": [1, 2, 3], "b": [30.0, 20, 10]})
    scaler = gf.fit_scaler(table)
    for scaled in (gf.normalize_z(table), scaler.transform(table[["b", "kind", "a"]])):
        assert [list(scaled[name]) for name in ("kind", "a", "b")] == [
            list("pqp"),
            [-1, 0, 1],
            [1, 0, -1],
        ]
    assert list(scaler.inverse_transform(scaled)["b"]) == [30, 20, 10]
    terms = gf.polynomial_features(table[["a", "b"]], 2, bias=True)
    assert list(terms.columns) == ["1", "a", "b", "a^2", "a b", "b^2"]
    assert list(terms["a b"]) == [30, 40, 30]


def test_a_gap_in_a_category_of_one_level_is_still_a_gap():
    table = TABLE.assign(kind=[None] + ["p"] * 119)
    with pytest.raises(ValueError, match="NaN at row 0, column 'kind'"):
        gf.fit(table, y)
    model = gf.fit(table, y, missing="omit")
    assert_same_fit(model, gf.fit(table[1:], y[1:]))
    assert np.isnan(model.predict(table[:2])).tolist() == [True, False]


def test_words_that_start_like_months_are_labels():
    table = pd.DataFrame({"fuel": ["Octane 87", "Decile 01", "Market 10"] * 40})
    assert len(gf.fit(table, y).terms) == 2
