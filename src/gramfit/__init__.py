"""Linear and polynomial least squares on NumPy, CuPy, PyTorch and JAX.

`fit` is the place to start. `gramfit.plot` and `gramfit.sklearn` are optional extras.
"""

import importlib
from typing import Any

from gramfit import kernels
from gramfit._api.accumulator import Accumulator
from gramfit._api.cross_validate import CrossValidation, cross_validate
from gramfit._api.fit import fit
from gramfit._api.metrics import (
    mean_absolute_error,
    mean_squared_error,
    r2_score,
    root_mean_squared_error,
)
from gramfit._api.polynomial_features import add_intercept, polynomial_features
from gramfit._api.rolling import rolling
from gramfit._api.scalers import Scaler, fit_scaler, normalize_minmax, normalize_z
from gramfit._api.split_data import split_data
from gramfit._api.textbook import coefficients, compute_cost, gradient_descent, normal_equation
from gramfit._api.transfer import asarray, available_backends, to_numpy
from gramfit._inputs.error_kinds import Cluster, NeweyWest
from gramfit._model.model import Model, load
from gramfit._solvers.descent.solver import GradientDescent
from gramfit._solvers.losses import Clip, Huber
from gramfit._status import FitWarning, Method, Status

__version__ = "0.3.0"

__all__ = [
    "Accumulator",
    "Clip",
    "Cluster",
    "CrossValidation",
    "FitWarning",
    "GradientDescent",
    "Huber",
    "Method",
    "Model",
    "NeweyWest",
    "Scaler",
    "Status",
    "add_intercept",
    "asarray",
    "available_backends",
    "coefficients",
    "compute_cost",
    "cross_validate",
    "fit",
    "fit_scaler",
    "gradient_descent",
    "kernels",
    "load",
    "mean_absolute_error",
    "mean_squared_error",
    "normal_equation",
    "normalize_minmax",
    "normalize_z",
    "polynomial_features",
    "r2_score",
    "rolling",
    "root_mean_squared_error",
    "split_data",
    "to_numpy",
]


def __getattr__(name: str) -> Any:
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
