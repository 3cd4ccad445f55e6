"""Peers for normalizing and predicting."""

import importlib

from benchmarks.devices import cpu, installed
from benchmarks.peers import if_room, lazily
from benchmarks.peers.fits import expansion
from benchmarks.reference import monomials


def _normalize_plainly(X, method):
    if method == "z":
        out = X - X.mean(-2, keepdims=True)
        out /= X.std(-2, ddof=1, keepdims=True)
    else:
        out = X - (low := X.min(-2, keepdims=True))
        out /= X.max(-2, keepdims=True) - low
    return out


def _normalize_by_torch(X, method):
    import torch

    if method == "minmax":
        low = X.amin(-2, keepdim=True)
        return (X - low).div_(X.amax(-2, keepdim=True) - low)
    if X.is_cuda:
        # One pass for both is the faster on a GPU, and the slower on a CPU.
        std, mean = torch.std_mean(X, -2, keepdim=True)
    else:
        std, mean = X.std(-2, keepdim=True), X.mean(-2, keepdim=True)
    return (X - mean).div_(std)


def normalizers(X, method, setting):
    def using(normalize, backend):
        inputs = lazily(backend, X)
        return lambda: normalize(*inputs(), method)

    peers = {}
    for device in setting.devices:
        found = {}
        if device.arrays:
            found[f"plain {device.library}"] = using(_normalize_plainly, device.arrays)
        if device.torch:
            found[device.named("torch")] = using(_normalize_by_torch, device.torch)
        if device is not setting.card and X.ndim == 2 and installed("sklearn"):
            from sklearn.preprocessing import MinMaxScaler, StandardScaler

            scaler = StandardScaler if method == "z" else MinMaxScaler
            found[scaler.__name__] = lambda scaler=scaler: scaler().fit_transform(X)
        peers |= if_room(found, device, 2 * X.nbytes)
    return peers


def _sklearn_predictor(X, beta, degree):
    from sklearn.linear_model import LinearRegression

    regression, terms = LinearRegression(), expansion(degree).fit(X[:1])
    regression.intercept_, regression.coef_ = beta[0], beta[1:]
    return lambda: regression.predict(terms.transform(X) if degree > 1 else X)


def predictors(X, beta, shape, setting):
    def using(backend):
        inputs, xp = lazily(backend, X, beta), importlib.import_module(backend.split(":")[0])

        def predict():
            X, beta = inputs()
            if shape.features == 1:
                out = beta[..., -1:] * X[..., 0]
                for power in range(shape.degree - 1, 0, -1):
                    out += beta[..., power, None]
                    out *= X[..., 0]
                return out + beta[..., :1]
            if shape.degree == 1:
                return (X @ beta[..., 1:, None])[..., 0] + beta[..., :1]
            return (monomials(X, shape.degree, xp) @ beta[..., None])[..., 0]

        return predict

    peers, builds_terms = {}, shape.features > 1 and shape.degree > 1
    matrix_bytes = shape.all_rows * shape.terms * X.itemsize
    if setting.cpu_peers and not shape.batch and installed("sklearn"):
        found = {"scikit-learn": _sklearn_predictor(X, beta, shape.degree)}
        peers |= if_room(found, cpu(), matrix_bytes * (shape.degree > 1))
    for device in setting.devices:
        found = {f"plain {device.library}": using(device.arrays)} if device.arrays else {}
        if device is setting.card and device.torch:
            found[device.named("torch")] = using(device.torch)
        peers |= if_room(found, device, 1.5 * matrix_bytes * builds_terms)
    return peers
