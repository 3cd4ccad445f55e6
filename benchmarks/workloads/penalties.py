"""One design with many targets: ridge paths, non-negative fits and the lasso."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.optimize import nnls

import gramfit as gf
from benchmarks import reference
from benchmarks.devices import installed, place
from benchmarks.peers import on_each_library
from benchmarks.work import Extrapolated, Work, require

_CHECKED = 20


def _ours(setting, call, *arrays):
    return setting.ours(lambda way: partial(call, *(place(array, way) for array in arrays)))


def _encoding_model(shape):
    """Correlated features, and targets (rows, targets) that range from noise to clear signal."""
    rng, n_targets = np.random.default_rng(0), shape.batch or 1
    X = rng.normal(size=(shape.rows, shape.features)) + rng.normal(size=(shape.rows, 1)) / 2
    effects = rng.normal(size=(shape.features, n_targets)) * np.geomspace(3e-3, 1, n_targets)
    return X, X @ effects + rng.normal(size=(shape.rows, n_targets))


def _best_ridges(X, Y, ridges, folds):
    """Choose each target's ridge from explicit decompositions, and return its coefficients."""

    def decomposed(rows):
        return np.linalg.svd(X[rows] - X[rows].mean(0), full_matrices=False)

    def coef(parts, rows, ridge):
        u, s, vt = parts
        return vt.T @ (s[:, None] / (s[:, None] ** 2 + ridge) * (u.T @ (Y[rows] - Y[rows].mean(0))))

    every, errors = np.arange(len(X)), np.zeros((len(ridges), Y.shape[1]))
    whole = decomposed(every)
    if folds == "loo":
        u, s = (part[..., : len(X) - 1] for part in whole[:2])
        is_wide = len(X) <= X.shape[1]
        for k, ridge in enumerate(ridges):
            lost, centred = ridge / (s * s + ridge), Y - Y.mean(0)
            missed, rest = (u * lost) @ (u.T @ centred), u**2 @ lost
            if not is_wide:
                missed += centred - u @ (u.T @ centred)
                rest += 1 - 1 / len(X) - (u**2).sum(1)
            errors[k] = ((missed / rest[:, None]) ** 2).mean(0)
    for test in np.array_split(every, folds) if folds != "loo" else ():
        parts = decomposed(train := np.delete(every, test))
        for k, ridge in enumerate(ridges):
            fitted = (X[test] - X[train].mean(0)) @ coef(parts, train, ridge) + Y[train].mean(0)
            errors[k] += ((Y[test] - fitted) ** 2).mean(0)
    return coef(whole, every, ridges[errors.argmin(0)]).T


def ridge_choice(shape, setting, *, folds, ridges):
    """Each target gets its own ridge. Equal coefficients show that the choices are the same."""
    (X, Y), peers = _encoding_model(shape), {}
    some = slice(None, None, 1 + Y.shape[1] // _CHECKED)
    if setting.cpu_peers and folds == "loo" and installed("sklearn"):
        from sklearn.linear_model import RidgeCV

        peers["RidgeCV"] = lambda: RidgeCV(ridges, alpha_per_target=True).fit(X, Y).coef_
    if setting.cpu_peers and folds != "loo" and installed("himalaya"):
        from himalaya.ridge import RidgeCV

        peers["himalaya"] = lambda: RidgeCV(ridges, True, cv=folds).fit(X, Y).coef_.T

    def ours(X, Y):
        return gf.cross_validate(X, Y, [1], ridges, folds, shuffle=False, axis=0).model.coef

    targets = f", {shape.batch:,} targets" if shape.batch else ""
    how = "leave-one-out" if folds == "loo" else f"{folds} folds"
    return Work(
        f"{how} on {replace(shape, batch=None)}{targets}, {len(ridges)} ridges",
        _best_ridges(X, Y[:, some], ridges, folds),
        _ours(setting, ours, X, Y),
        peers,
        lambda coef: gf.to_numpy(coef.reshape(-1, shape.features)[some]),
    )


def non_negative(shape, setting, *, n_looped=20_000):
    """Spectral unmixing, in which each pixel is a mixture of a few known spectra."""
    rng = np.random.default_rng(0)
    spectra = rng.uniform(size=(shape.rows, shape.features))
    pixels = rng.normal(0.2, 0.5, (shape.batch, shape.features)).clip(0) @ spectra.T
    pixels += rng.normal(0, 0.05, pixels.shape)

    def loop():
        return np.array([nnls(spectra, pixel)[0] for pixel in pixels[:n_looped]])

    def ours(spectra, pixels):
        return gf.fit(spectra, pixels, intercept=False, bounds=(0, None), axis=-1).coef

    factor = max(1, shape.batch / n_looped)
    return Work(
        f"non-negative fit of {shape}",
        loop(),
        _ours(setting, ours, spectra, pixels),
        {"scipy.optimize.nnls loop": Extrapolated(loop, factor)} if setting.cpu_peers else {},
        lambda coef: gf.to_numpy(coef[:n_looped]),
        bytes=pixels.nbytes,
    )


def lasso_path(shape, setting, *, n_true, n_lassos=100):
    """Choose a lasso from scikit-learn's default grid, for a polynomial of so many true terms."""
    require("sklearn")
    from sklearn.linear_model import Lasso, LassoCV
    from sklearn.preprocessing import PolynomialFeatures

    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (shape.rows, shape.features))
    terms = reference.monomials(X, shape.degree)[:, 1:]
    y = terms[:, rng.permutation(terms.shape[1])[:n_true]] @ rng.normal(size=n_true)
    y += rng.normal(size=len(y))
    lassos = np.abs((y - y.mean()) @ terms).max() / len(y) * np.geomspace(1, 1e-3, n_lassos)

    def peer():
        expanded = PolynomialFeatures(shape.degree, include_bias=False).fit_transform(X)
        return LassoCV(alphas=lassos, cv=5, precompute=True, copy_X=False).fit(expanded, y).coef_

    def ours(X, y):
        return gf.cross_validate(X, y, [shape.degree], shuffle=False, lassos=lassos).model.coef

    exact = {"precompute": True, "tol": 1e-10, "max_iter": 10**5}
    chosen = LassoCV(alphas=lassos, cv=5, **exact).fit(terms, y).alpha_
    return Work(
        f"lasso path on {shape}, degree {shape.degree}, {n_true} true terms, 5 folds",
        Lasso(chosen, **exact | {"tol": 1e-13}).fit(terms, y).coef_,
        _ours(setting, ours, X, y),
        {"PolynomialFeatures + LassoCV": peer} if setting.cpu_peers else {},
        tolerance=1e-6,
    )


def _by_pseudo_inverse(t, series, *, xp, degree):
    design = xp.stack([t**k for k in range(degree + 1)], 1)
    return (xp.linalg.pinv(design) @ xp.asarray(series, dtype=xp.float64))[1:].T


def image_stack(shape, setting):
    """A polynomial in time at each pixel of a camera's 16-bit images."""
    side, t = math.isqrt(shape.batch), np.arange(float(shape.rows))
    images = np.random.default_rng(0).integers(1000, 1100, (len(t), side, side), np.uint16)
    images += (20 * t + t * t).astype(np.uint16)[:, None, None]
    series, some = images.reshape(len(t), -1), slice(None, None, 1 + side**2 // 2000)
    peer = partial(_by_pseudo_inverse, degree=shape.degree)
    peers = {"pinv @ Y": lambda: peer(t, series, xp=np)} if setting.cpu_peers else {}
    if setting.card:
        peers |= on_each_library("pinv @ Y", peer, setting.card, t, series)
    return Work(
        f"uint16 stack {len(t)} × {side} × {side}, degree {shape.degree}",
        np.polynomial.polynomial.polyfit(t, series[:, some], shape.degree)[1:].T,
        _ours(setting, lambda t, Y: gf.fit(t, Y, shape.degree, axis=0).coef, t, images),
        peers,
        lambda coef: gf.to_numpy(coef.reshape(side**2, -1)[some]),
        bytes=images.nbytes,
    )


def wide_stream(shape, setting, *, chunk_rows=512):
    X, Y = _encoding_model(shape)
    y, starts = Y[:, 0], range(0, len(X), chunk_rows)
    X, y = X - X.mean(0), y - y.mean()

    def summed(X, y, *, xp):
        gram = cross = 0
        for part, target in ((X[k : k + chunk_rows], y[k : k + chunk_rows]) for k in starts):
            gram += part.T @ part
            cross += target @ part
        return xp.linalg.solve(gram, cross)

    def ours(X, y):
        stream = gf.Accumulator()
        for k in starts:
            stream.update(X[k : k + chunk_rows], y[k : k + chunk_rows])
        return stream.fit().coef

    peers = {"sum of X.T @ X": lambda: summed(X, y, xp=np)} if setting.cpu_peers else {}
    if setting.card:
        peers |= on_each_library("sum of X.T @ X", summed, setting.card, X, y)
    return Work(
        f"stream of {shape} in chunks of {chunk_rows}",
        summed(X, y, xp=np),
        _ours(setting, ours, X, y),
        peers,
        flops=X.size * shape.features,
    )


def ridge_layer(shape, setting, *, n_outputs=10):
    """The forward and the backward pass through a batch of ridge problems."""
    require("torch")
    import torch

    rng, way = np.random.default_rng(0), (setting.card and setting.card.torch) or "torch"
    sizes = (shape.batch, shape.rows, shape.features), (shape.batch, n_outputs, shape.rows)
    A, Y, ridge = (
        place(a, way).requires_grad_() for a in (*(rng.normal(size=s) for s in sizes), np.ones(1))
    )
    identity = torch.eye(shape.features, dtype=A.dtype, device=A.device)

    def gradient(solve):
        return lambda: torch.autograd.grad(solve().square().sum(), (A, Y, ridge))[0]

    peer = gradient(lambda: torch.linalg.solve(A.mT @ A + ridge * identity, A.mT @ Y.mT))
    ours = gradient(lambda: gf.kernels.solve_normal_equations(A[:, None], Y, ridge))
    return Work(
        f"ridge layer, {shape} with {n_outputs} outputs, forward and backward",
        gf.to_numpy(peer()),
        {f"gramfit on {way}": ours},
        {"torch.linalg.solve": peer},
    )
