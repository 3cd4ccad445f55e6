"""Peers for one fit. Each returns (intercept, coef), or an estimator that can predict."""

import functools
import importlib
import logging

import numpy as np

from benchmarks.devices import cpu, installed
from benchmarks.peers import if_room, lazily
from benchmarks.reference import monomials


def split(beta):
    return beta[..., 0], beta[..., 1:]


def _coefficients(estimator):
    return np.asarray(estimator.intercept_), estimator.coef_


def expansion(degree, order="F"):
    from sklearn.preprocessing import PolynomialFeatures

    return PolynomialFeatures(degree, include_bias=False, order=order)


def default_pipeline(X, y, degree):
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(expansion(degree, "C"), LinearRegression())
    return _coefficients(pipeline.fit(X, y)[-1])


def _ridge(X, y, degree):
    from sklearn.linear_model import Ridge

    return _coefficients(Ridge(1e-10, copy_X=False).fit(expansion(degree).fit_transform(X), y))


def _standardized_ridge(X, y, degree):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), expansion(degree), Ridge(1e-3, copy_X=False)).fit(X, y)


def _linear(X, y):
    from sklearn.linear_model import LinearRegression, Ridge

    # `copy_X=False` would centre the caller's own X, so it is not the same job.
    makers = {"Ridge": lambda: Ridge(1e-10)}
    if X.size < 1e6:
        makers["LinearRegression"] = LinearRegression
    if installed("sklearnex"):
        from sklearnex import linear_model as intel

        # Importing pyfixest turns on every library's notes, and writing them would be timed.
        logging.getLogger("sklearnex").setLevel(logging.WARNING)

        makers["intelex LinearRegression"] = intel.LinearRegression
        makers["intelex Ridge"] = lambda: intel.Ridge(1e-10)
    return {
        name: lambda make=make: _coefficients(make().fit(X, y)) for name, make in makers.items()
    }


def normal_equations(design, y, xp=np):
    transposed = design.swapaxes(-1, -2)
    return split(xp.linalg.solve(transposed @ design, transposed @ y[..., None])[..., 0])


def on_cpu(X, y, shape, *, well_conditioned):
    degree, copies = shape.degree, 1.2
    if degree > 1 and shape.features == 1:
        copies, fit = 3, np.polynomial.Polynomial.fit
        peers = {"Polynomial.fit": lambda: fit(X[:, 0], y, degree)}
    elif not installed("sklearn"):
        copies = 2
        peers = {"NumPy normal equations": lambda: normal_equations(monomials(X, degree), y)}
    elif degree == 1:
        peers = _linear(X, y)
    elif well_conditioned:
        peers = {"PolynomialFeatures + Ridge": lambda: _ridge(X, y, degree)}
    else:
        peers = {"scaler + PolynomialFeatures + Ridge": lambda: _standardized_ridge(X, y, degree)}
    return if_room(peers, cpu(), copies * y.nbytes * shape.terms)


def _cuml_algorithm(terms, y, xp):
    """cuML's default steps: check, copy, centre, multiply, and invert by eigenvectors."""
    if not xp.isfinite(terms.sum()):
        raise ValueError("not finite")
    centred = xp.array(terms, order="F")
    # Means by a product, as a reduction over rows would handicap this peer on CuPy.
    means, y_mean = xp.ones_like(y) @ centred / len(y), y.mean()
    centred -= means
    values, vectors = xp.linalg.eigh(centred.T @ centred)
    inverse = (vectors * xp.where(values > 1e-10, 1 / values, 0)) @ vectors.T
    coef = inverse @ (centred.T @ (y - y_mean))
    return y_mean - means @ coef, coef


def on_card(X, y, shape, card):
    """These peers are handed the expanded matrix for free."""
    backend, peers = card.arrays or card.torch, {}
    inputs = lazily(backend, X, y)

    @functools.cache
    def expanded():
        X, y = inputs()
        return monomials(X, shape.degree, importlib.import_module(card.arrays or "torch")), y

    def cuml():
        from cuml import LinearRegression

        design, y = expanded()
        regression = LinearRegression().fit(design[:, 1:], y)
        return regression.intercept_, regression.coef_

    def torch_lstsq():
        import torch

        design, y = map(torch.from_dlpack, expanded())
        return split(torch.linalg.lstsq(design, y[:, None], driver="gels").solution[:, 0])

    if card.arrays:
        xp = card.xp
        peers["bare solve(F.T @ F, F.T @ y)"] = lambda: normal_equations(*expanded(), xp)
        peers["cuML's algorithm"] = lambda: _cuml_algorithm(expanded()[0][:, 1:], expanded()[1], xp)
    if card.is_gpu and installed("cuml"):
        peers["cuML"] = cuml
    if card.torch:
        peers["torch.linalg.lstsq"] = torch_lstsq
    if card.arrays:
        # The slowest goes last, where a deadline costs least.
        peers[f"{backend}.linalg.lstsq"] = lambda: split(xp.linalg.lstsq(*expanded(), None)[0])
    named = {card.named(name): peer for name, peer in peers.items()}
    return if_room(named, card, 1.5 * y.nbytes * shape.terms)


def grid_search(X, y, degrees, ridges, folds):
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV, KFold
    from sklearn.pipeline import make_pipeline

    search = GridSearchCV(
        make_pipeline(expansion(1), Ridge(copy_X=False)),
        {"polynomialfeatures__degree": degrees, "ridge__alpha": ridges},
        scoring="neg_mean_squared_error",
        cv=KFold(folds, shuffle=True, random_state=0),
        n_jobs=-1,
    )
    return -search.fit(X, y).cv_results_["mean_test_score"].reshape(len(degrees), -1)
