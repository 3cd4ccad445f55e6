"""Public tables, with their categories one-hot encoded as users do. Each gives (X, y).

Wide tables keep about ten columns, so that other libraries can hold their terms at degree 4.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.work import Skipped, require


def _bundled(name, **options):
    require("sklearn")
    from sklearn import datasets

    return getattr(datasets, f"load_{name}")(return_X_y=True, **options)


def _csv(name, **options):
    require("pandas")
    import pandas as pd

    if not (folder := os.environ.get("GRAMFIT_REFERENCE_DATA")):
        raise Skipped("GRAMFIT_REFERENCE_DATA is not set")
    if not (path := Path(folder) / name).is_file():
        raise Skipped(f"{path} is not there")
    return pd.read_csv(path, **options).dropna()


def _with_one_hot(numbers, labels):
    labels = np.asarray(labels)
    return np.c_[numbers, labels[:, None] == np.unique(labels)]


def _california():
    table = _csv("tables/california_housing.csv")
    return table.iloc[:, :8], table["median_house_value"]


def _california_by_coast():
    table = _csv("tables/california_housing.csv")
    numbers = table[["longitude", "latitude", "housing_median_age", "population", "median_income"]]
    return _with_one_hot(numbers, table["ocean_proximity"]), table["median_house_value"]


def _cars():
    table = _csv("tables/Auto.csv", na_values="?")
    return _with_one_hot(table.iloc[:, 1:7], table["origin"]), table["mpg"]


def _flats():
    table = _csv("articles/hdb_resale_2017-01_2021-04.csv")
    largest = table["town"].where(table["town"].isin(table["town"].value_counts().index[:5]), "")
    months = np.array(table["month"], "M8[M]").astype(float)
    numbers = np.c_[months, table[["floor_area_sqm", "lease_commence_date"]]]
    return _with_one_hot(numbers, largest), table["resale_price"]


def _boston():
    table = _csv("articles/housing_processed.csv")
    return table.iloc[:, :3], table["MEDV"]


def _iris():
    X, species = _bundled("iris")
    return _with_one_hot(X[:, 1:], species), X[:, 0]


def _wine():
    X, cultivar = _bundled("wine")
    return _with_one_hot(X[:, 1:7], cultivar), X[:, 0]


def _breast_cancer():
    X, is_benign = _bundled("breast_cancer")
    return X[:, :10], is_benign


def _digits():
    pixels, digit = _bundled("digits")
    return pixels[:, 24:32], digit


class Table(NamedTuple):
    n_features: int
    read: Callable
    is_held_back: bool = False
    """Whether it was left unseen while the solver was tuned."""


TABLES = {
    "diabetes": Table(10, lambda: _bundled("diabetes", scaled=False)),
    "california": Table(8, _california),
    "cars": Table(9, _cars),
    "breast-cancer": Table(10, _breast_cancer),
    "iris": Table(6, _iris),
    "california-by-coast": Table(10, _california_by_coast, is_held_back=True),
    "flats": Table(9, _flats, is_held_back=True),
    "wine": Table(9, _wine, is_held_back=True),
    "digits": Table(8, _digits, is_held_back=True),
    "boston": Table(3, _boston, is_held_back=True),
}


def load(name):
    return tuple(np.asarray(part, float) for part in TABLES[name].read())
