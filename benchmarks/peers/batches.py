"""Peers for many fits at once: stacks, series with gaps, and groups."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.devices import installed, jax_in_float64
from benchmarks.peers import if_room, lazily, on_each_library
from benchmarks.peers.fits import normal_equations, split
from benchmarks.reference import monomials


def _array_solve(X, y, degree, device):
    xp, inputs = device.xp, lazily(device.arrays, X, y)

    def solve():
        X, y = inputs()
        if xp is np and X.shape[-1] == 1:
            return normal_equations(np.polynomial.polynomial.polyvander(X[..., 0], degree), y)
        return normal_equations(monomials(X, degree, xp), y, xp)

    return {f"{device.library} batched solve": solve}


def _torch(X, y, degree, device):
    import torch

    inputs = lazily(device.torch, X, y[..., None])

    def cholesky():
        X, y = inputs()
        design = monomials(X, degree, torch)
        factor = torch.linalg.cholesky_ex(design.mT @ design).L
        return split(torch.cholesky_solve(design.mT @ y, factor)[..., 0])

    def lstsq():
        X, y = inputs()
        design = monomials(X, degree, torch)
        return split(torch.linalg.lstsq(design, y, driver="gels").solution[..., 0])

    return {device.named("torch cholesky_ex"): cholesky, device.named("torch.linalg.lstsq"): lstsq}


def _jax(X, y, degree, device):
    jax, inputs = jax_in_float64(), lazily(device.jax, X, y)

    def one(X, y):
        design = monomials(X, degree, jax.numpy)
        factor = jax.scipy.linalg.cho_factor(design.T @ design)
        return split(jax.scipy.linalg.cho_solve(factor, design.T @ y))

    compiled = jax.jit(jax.vmap(one))
    return {device.named("jax.jit(vmap)"): lambda: compiled(*inputs())}


def stacked(X, y, shape, setting):
    peers, degree = {}, shape.degree
    for device in setting.devices:
        makers = {_array_solve: device.arrays, _jax: device.jax, _torch: device.torch}
        n_values = shape.batch * shape.terms * (shape.rows + shape.terms)
        for make in filter(makers.get, makers):
            peers |= if_room(make(X, y, degree, device), device, 2 * n_values * y.itemsize)
    if setting.cpu_peers and installed("numba"):
        from benchmarks.peers.numba_loop import compiled_loop

        loop = compiled_loop(shape.features, degree)
        peers["Numba loop"] = lambda: split(loop(X, y))
    return peers


def weighted(x, y, w, degree):
    design = np.polynomial.polynomial.polyvander(x, degree)
    left = (design * w[..., None]).mT
    return split(np.linalg.solve(left @ design, left @ np.where(w, y, 0)[..., None])[..., 0])


def polyfit(x, y, degree):
    return split(np.polyfit(x, y, degree)[::-1].T)


def polyfit_with_gaps(x, y, degree):
    """Fit each column of `y`."""
    coef = np.stack([np.polyfit(x[seen := ~np.isnan(a)], a[seen], degree) for a in y.T.copy()])
    return split(coef[:, ::-1])


def masked_solve(x, y, degree, xp=np):
    """Fit each column of `y`. One product with the mask makes every Gram matrix."""
    powers, seen = xp.stack([x**k for k in range(2 * degree + 1)], -1), ~xp.isnan(y)
    sums = xp.asarray(seen.T, dtype=x.dtype) @ powers
    gram = xp.stack([sums[:, k : k + degree + 1] for k in range(degree + 1)], -1)
    moments = xp.asarray(xp.where(seen, y, 0).T, dtype=x.dtype) @ powers[:, : degree + 1]
    return split(xp.linalg.solve(gram, moments[..., None])[..., 0])


def masked_legendre(x, y, degree):
    """Return Legendre coefficients. One product with the mask makes every Gram matrix."""
    design, seen = np.polynomial.legendre.legvander(x, degree), ~np.isnan(y)
    upper = np.triu_indices(degree + 1)
    packed = seen.astype(float) @ (design[:, upper[0]] * design[:, upper[1]])
    position = np.empty((degree + 1, degree + 1), int)
    position[upper] = position[upper[::-1]] = np.arange(len(upper[0]))
    moments = np.where(seen, y, 0) @ design
    return np.linalg.solve(packed.take(position, axis=1), moments[..., None])[..., 0]


def polyfit_by_group(x, y, labels, degree):
    order = np.argsort(labels)
    cuts = np.flatnonzero(np.diff(labels[order])) + 1
    pairs = zip(np.split(x[order], cuts), np.split(y[order], cuts), strict=True)
    return split(np.stack([np.polyfit(a, b, degree) for a, b in pairs])[:, ::-1])


def polars_by_group(frame, names):
    import polars_ds

    regression = polars_ds.lin_reg(*names, target="y", add_bias=True)
    fits = frame.group_by("label").agg(coef=regression).sort("label").collect()
    coef = fits["coef"].list.to_array(len(names) + 1).to_numpy()
    return coef[:, -1], coef[:, :-1]


def _polars_ds(x, y, labels, degree):
    import polars as pl

    frame = pl.DataFrame({"x": x, "y": y, "label": labels})
    powers = {f"x{power}": pl.col("x") ** power for power in range(1, degree + 1)}
    return {"polars-ds": lambda: polars_by_group(frame.lazy().with_columns(**powers), powers)}


def _torch_index_add(x, y, labels, degree, n_groups, card):
    import torch

    inputs = lazily(card.torch, x, y, labels)

    def fit():
        x, y, labels = inputs()
        sums, power = x.new_zeros((3 * degree + 2, n_groups)), torch.ones_like(x)
        for exponent in range(2 * degree + 1):
            sums[exponent].index_add_(0, labels, power)
            if exponent <= degree:
                sums[2 * degree + 1 + exponent].index_add_(0, labels, power * y)
            power *= x
        gram = sums[: 2 * degree + 1].T.unfold(1, degree + 1, 1)
        factor = torch.linalg.cholesky_ex(gram).L
        return split(torch.cholesky_solve(sums[2 * degree + 1 :].T[..., None], factor)[..., 0])

    return {card.named("torch index_add_"): fit}


def _by_bincount(x, y, labels, *, degree, xp):
    sums, moments, power = [], [], xp.ones_like(x)
    for exponent in range(2 * degree + 1):
        sums.append(xp.bincount(labels, power))
        if exponent <= degree:
            moments.append(xp.bincount(labels, power * y))
        power *= x
    gram = xp.stack([xp.stack(sums[k : k + degree + 1], -1) for k in range(degree + 1)], -1)
    return split(xp.linalg.solve(gram, xp.stack(moments, -1)[..., None])[..., 0])


def grouped(x, y, labels, degree, n_groups, setting):
    peers = {}
    if setting.cpu_peers:
        peers["sort and np.polyfit loop"] = lambda: polyfit_by_group(x, y, labels, degree)
        if installed("polars_ds"):
            peers |= _polars_ds(x, y, labels, degree)
    if setting.card:
        by_bincount, card = partial(_by_bincount, degree=degree), replace(setting.card, torch=None)
        peers |= on_each_library("bincount", by_bincount, card, x, y, labels)
    if setting.card and setting.card.torch:
        peers |= _torch_index_add(x, y, labels, degree, n_groups, setting.card)
    return peers
