"""Certified and published values."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from support.oracle import answer, assert_close, exact_fit

import gramfit as gf
from gramfit.sklearn import PolynomialRegression

NIST = [
    "Filip",
    "Longley",
    "NoInt1",
    "NoInt2",
    "Norris",
    "Pontius",
    *(f"Wampler{k}" for k in range(1, 6)),
]
HDB = "articles/hdb_resale_2017-01_2021-04.csv"


@pytest.mark.parametrize("name", NIST)
def test_nist_regression(xp, data, name):
    case = json.loads((data / "nist" / f"{name}.json").read_text())
    form, certified = case["model"], case["certified"]
    X, y = np.array(case["x"], dtype=float), np.array(case["y"], dtype=float)
    model = gf.fit(xp.asarray(X), xp.asarray(y), form["degree"], intercept=form["intercept"])
    first = int(not form["intercept"])
    expected = np.array(certified["coefficients"], dtype=float)
    assert_allclose(answer(model)[first:], expected, rtol=1e-12 if name == "Filip" else 1e-9)

    floor = 1e-12 if name in ("Wampler1", "Wampler2") else 0
    errors = np.r_[float(model.intercept_stderr), xp.host(model.stderr)][first:]
    assert_allclose(
        errors, np.array(certified["standard_errors"], dtype=float), rtol=1e-9, atol=floor
    )
    assert_allclose(
        float(model.residual_std), float(certified["residual_sd"]), rtol=1e-9, atol=floor
    )
    assert_allclose(float(model.r2), float(certified["r_squared"]), rtol=1e-9)


@pytest.mark.parametrize("times", [1, 3, 20, 150, 1000, 12_345])
@pytest.mark.parametrize("name", NIST)
def test_nist_with_its_rows_repeated(data, name, times):
    case = json.loads((data / "nist" / f"{name}.json").read_text())
    X, y = np.array(case["x"], dtype=float), np.array(case["y"], dtype=float)
    form = {key: case["model"][key] for key in ("degree", "intercept")}
    expected = np.array(case["certified"]["coefficients"], dtype=float)
    for rows in (np.repeat(np.arange(len(y)), times), np.tile(np.arange(len(y)), times)):
        data = X[rows].reshape(len(rows), -1), y[rows]
        for model in (gf.fit(*data, **form), PolynomialRegression(**form).fit(*data).model_):
            assert_allclose(answer(model)[-len(expected) :], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "digits"),
    [
        *((name, 13) for name in ("Lew", "Lottery", "NumAcc1", "NumAcc2", "PiDigits")),
        ("Mavro", 12.1),
        ("Michelso", 12.8),
        ("NumAcc3", 8.5),
        ("NumAcc4", 7.3),
    ],
)
def test_nist_mean_and_deviation(data, name, digits):
    case = json.loads((data / "nist-univariate" / f"{name}.json").read_text())
    y = np.array(case["y"], dtype=float)
    scaler = gf.fit_scaler(y, "z")
    assert_allclose(scaler.center, float(case["certified"]["mean"]), rtol=1e-14)
    assert_allclose(scaler.scale, float(case["certified"]["sd"]), rtol=10.0**-digits)
    assert_allclose(scaler.scale, exact_fit(y, y, 0).residual_std, rtol=2e-15)


def test_tampines_flats(data):
    flats = pd.read_csv(data / HDB).query("town == 'TAMPINES'")
    model = gf.fit(flats["floor_area_sqm"], flats["resale_price"])
    assert (round(model.intercept, 2), round(model.coef[0], 3)) == (57313.02, 4015.954)


def test_flats_by_town_equal_separate_fits(data):
    flats = pd.read_csv(data / HDB)
    model = gf.fit(flats["floor_area_sqm"], flats["resale_price"], 2, groups=flats["town"])
    assert len(model.groups) == 26
    for found, (town, part) in zip(answer(model), flats.groupby("town"), strict=True):
        assert_allclose(
            found,
            np.polyfit(part["floor_area_sqm"], part["resale_price"], 2)[::-1],
            rtol=1e-8,
            err_msg=town,
        )


def test_a_frame_equals_the_statsmodels_formula(data):
    flats = pd.read_csv(data / HDB)
    X = flats[["town", "floor_area_sqm", "lease_commence_date"]]
    model = gf.fit(X, flats["resale_price"], 2, linear=["lease_commence_date"])
    peer = smf.ols(
        "resale_price ~ town + floor_area_sqm + lease_commence_date + I(floor_area_sqm**2)", flats
    ).fit()
    assert model.terms[0] == "town[BEDOK]"
    assert_allclose(answer(model), peer.params, rtol=1e-7)
    assert_allclose(model.stderr, peer.bse[1:], rtol=1e-7)
    assert_close(model.predict(flats), peer.fittedvalues, 1e-9)


def test_california_housing_as_pandas_reads_it(data):
    houses = pd.read_csv(data / "tables/california_housing.csv")
    X, y = houses.drop(columns="median_house_value"), houses["median_house_value"]
    first_gap = X["total_bedrooms"].isna().argmax()
    with pytest.raises(ValueError, match=f"NaN at row {first_gap}, column 'total_bedrooms'"):
        gf.fit(X, y)
    model = gf.fit(X, y, missing="omit")
    peer = smf.ols(f"median_house_value ~ {' + '.join(X.columns)}", houses).fit()
    assert model.n_obs == len(houses) - 207
    assert_close(model.predict(houses.dropna()), peer.fittedvalues, 1e-9)


def test_a_question_mark_in_a_number_column(data):
    cars = pd.read_csv(data / "tables/Auto.csv")
    with pytest.raises(ValueError, match=r"'horsepower'.*'\?'"):
        gf.fit(cars[["horsepower", "weight"]], cars["mpg"])


@pytest.mark.parametrize("weighted", [False, True])
def test_inference_on_a_real_table(data, weighted):
    homes = pd.read_csv(data / "articles/housing_processed.csv")
    w = homes["DIS"] if weighted else pd.Series(1.0, homes.index)
    model = gf.fit(homes[["RM", "INDUS"]], homes["MEDV"], 2, weights=w if weighted else None)
    peer = smf.wls("MEDV ~ RM + INDUS + I(RM**2) + RM:INDUS + I(INDUS**2)", homes, weights=w).fit()
    assert_allclose(model.stderr, peer.bse[1:], rtol=1e-7)
    assert_allclose(model.pvalues, peer.pvalues[1:], rtol=1e-7)
    assert_allclose(model.conf_int(), peer.conf_int()[1:], rtol=1e-7)
    bands = peer.get_prediction(homes, weights=1.0)
    assert_allclose(
        np.stack(model.predict_interval(homes, weights=1), 1), bands.conf_int(obs=True), rtol=1e-7
    )


@pytest.mark.parametrize("degree", range(1, 9))
def test_co2_in_the_decimal_year(data, degree):
    table = pd.read_csv(data / "tables/co2_mm_mlo.csv", comment="#")
    year, co2 = table["decimal date"].to_numpy(), table["average"].to_numpy()
    assert_allclose(
        gf.fit(year, co2, degree).predict(year), exact_fit(year, co2, degree).fitted, rtol=1e-10
    )


def test_student_scores(xp, data):
    expected = json.loads((data / "articles/student_scores.expected.json").read_text())
    hours, scores = map(xp.asarray, pd.read_csv(data / "articles/student_scores.csv").to_numpy().T)
    x_train, x_test, y_train, y_test = gf.split_data(hours, scores, test_size=0.4, shuffle=False)
    b0, b1 = gf.coefficients(x_train, y_train)
    found = {"b0": b0, "b1": b1}
    for name, x, y in (("train", x_train, y_train), ("test", x_test, y_test)):
        found[f"{name}_rmse"] = gf.root_mean_squared_error(y, b0 + b1 * x)
        numerator, denominator = map(int, expected["exact"][f"{name}_mse"].split("/"))
        assert_allclose(
            float(gf.mean_squared_error(y, b0 + b1 * x)), numerator / denominator, rtol=1e-13
        )
    for name, value in found.items():
        assert_allclose(float(value), float(expected[name]), rtol=1e-13)
    whole = [float(expected["all_25_rows"][name]) for name in ("b0", "b1")]
    assert_allclose([float(b) for b in gf.coefficients(hours, scores)], whole, rtol=1e-13)


def course_values(X, y):
    """Follow the course's notebooks step by step."""
    size = X.shape[1] + 1
    design = gf.add_intercept(gf.normalize_z(X))
    starts = {
        "zeros": np.zeros(size),
        "ones": np.ones(size),
        "mixed": np.array([-1.0, 2, 1, 2])[:size],
    }
    found = {f"cost_{name}": gf.compute_cost(design, y, beta) for name, beta in starts.items()}
    found["beta"], _ = gf.gradient_descent(design, y, np.zeros(size), 0.01, 1500)
    found["ols_beta"] = gf.normal_equation(design, y)
    found |= {
        "pred_mean": (design @ found["beta"]).mean(),
        "pred_std": (design @ found["beta"]).std(),
    }

    X_train, X_test, y_train, y_test = gf.split_data(X, y, seed=100)
    scaler = gf.fit_scaler(X_train)
    design = gf.add_intercept(scaler.transform(X_train))
    found["split_beta"], _ = gf.gradient_descent(design, y_train, np.zeros(size), 0.01, 1500)
    found["split_ols_beta"] = gf.normal_equation(design, y_train)
    for name, scaled, beta in (
        ("split", gf.normalize_z(X_test), "split_beta"),
        ("trainstats", scaler.transform(X_test), "split_beta"),
        ("trainstats_ols", scaler.transform(X_test), "split_ols_beta"),
    ):
        pred = gf.add_intercept(scaled) @ found[beta]
        found |= {f"{name}_pred_mean": pred.mean(), f"{name}_pred_std": pred.std()}
        found |= {
            f"{name}_mse": gf.mean_squared_error(y_test, pred),
            f"{name}_r2": gf.r2_score(y_test, pred),
        }
    return found


@pytest.mark.parametrize("name", ["housing_RM", "housing_RM_DIS_INDUS", "cancer_quadratic"])
def test_course_regressions(data, name):
    case = json.loads((data / "articles/course.expected.json").read_text())["cases"][name]
    table = pd.read_csv(data / "articles" / case["file"])
    X = (
        gf.polynomial_features(table["radius_mean"], 2)
        if "cancer" in name
        else table[case["features"]].to_numpy()
    )
    found = course_values(X, table[case["target"]].to_numpy())
    for kind, tolerance in (
        ("recomputed", 1e-10),
        ("course_printed", 2e-8),
        ("course_asserted", 1e-5),
    ):
        for key, expected in case[kind].items():
            assert_allclose(found[key], expected, rtol=tolerance, err_msg=f"{kind} {key}")


def test_course_preprocessing(data):
    course = json.loads((data / "articles/course.expected.json").read_text())
    homes = pd.read_csv(data / "articles/housing_processed.csv")
    cells = gf.normalize_minmax(
        pd.read_csv(data / "articles/breast_cancer_data.csv")[course["minmax_columns"]]
    )
    train, test, _, _ = gf.split_data(homes, homes["MEDV"], seed=100)
    cells_train, cells_test, _, _ = gf.split_data(cells, cells["area_mean"], seed=100)
    assert sorted(test.index) == course["test_rows"]["506"]
    found = {
        f"housing z median {name}": value for name, value in gf.normalize_z(homes).median().items()
    }
    found |= {f"cancer minmax {name} mean": value for name, value in cells.mean().items()}
    found |= {
        "housing train RM mean": train["RM"].mean(),
        "housing test DIS sd": test["DIS"].std(),
        "housing train MEDV median": train["MEDV"].median(),
        "housing test MEDV median": test["MEDV"].median(),
        "cancer minmax train grand mean": cells_train.mean().mean(),
        "cancer minmax test grand mean": cells_test.mean().mean(),
    }
    for key, expected in course["preprocessing"].items():
        assert_allclose(found[key], expected["recomputed"], rtol=1e-12, err_msg=key)
