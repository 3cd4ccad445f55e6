"""Peers for gradient descent. The full-batch ones return (beta, costs)."""

import importlib

from benchmarks.devices import installed, jax_in_float64
from benchmarks.peers import lazily
from benchmarks.work import Skipped

# A loop that reads more values than this takes minutes.
_MOST_READS_ON_CPU, _MOST_READS_ON_GPU = 5e9, 1e12


def _row_loop(X, y, beta, alpha, n_steps, xp):
    """The textbook loop, with one product for the cost and the next gradient."""
    residual, costs = (X @ beta[..., None])[..., 0] - y, []
    for _ in range(n_steps):
        beta = beta - alpha / y.shape[-1] * (residual[..., None, :] @ X)[..., 0, :]
        residual = (X @ beta[..., None])[..., 0] - y
        costs.append((residual * residual).sum(-1) / (2 * y.shape[-1]))
    return beta, xp.stack(costs, -1)


def gram_loop(X, y, beta, alpha, n_steps, xp):
    """Read the rows once, and step on their Gram matrix."""
    n_rows, transposed = y.shape[-1], X.swapaxes(-1, -2)
    gram, moments = transposed @ X / n_rows, transposed @ y[..., None] / n_rows
    squares = y[..., None, :] @ y[..., None] / n_rows
    beta, costs = beta[..., None], []
    gradient = gram @ beta - moments
    for _ in range(n_steps):
        beta = beta - alpha * gradient
        gradient = gram @ beta - moments
        costs.append(beta.swapaxes(-1, -2) @ (gradient - moments))
    return beta[..., 0], ((xp.concatenate(costs, axis=-1) + squares) / 2)[..., 0, :]


def _jax_scan(inputs, alpha, n_steps, *, batched):
    jax = jax_in_float64()

    def run(X, y, start):
        def step(state, _):
            beta, residual = state
            beta = beta - alpha / len(y) * (residual @ X)
            residual = X @ beta - y
            return (beta, residual), residual @ residual / (2 * len(y))

        (beta, _), costs = jax.lax.scan(step, (start, X @ start - y), length=n_steps)
        return beta, costs

    compiled = jax.jit(jax.vmap(run) if batched else run)
    return lambda: compiled(*inputs())


def full_batch(X, y, start, alpha, n_steps, setting):
    def looping(loop, backend):
        inputs, xp = lazily(backend, X, y, start), importlib.import_module(backend.split(":")[0])
        return lambda: loop(*inputs(), alpha, n_steps, xp)

    peers = {}
    for device in setting.devices:
        on_rows = {}
        if device.arrays:
            peers[f"{device.library} loop on the Gram matrix"] = looping(gram_loop, device.arrays)
        if device is not setting.card:
            on_rows["NumPy loop on the rows"] = looping(_row_loop, "numpy")
            if device.jax:
                inputs = lazily(device.jax, X, y, start)
                on_rows["jax.jit + lax.scan"] = _jax_scan(
                    inputs, alpha, n_steps, batched=y.ndim > 1
                )
        elif device.torch:
            peers[device.named("torch loop on the Gram matrix")] = looping(gram_loop, device.torch)
            on_rows[device.named("torch loop on the rows")] = looping(_row_loop, device.torch)
        if X.size * n_steps > (_MOST_READS_ON_GPU if device.is_gpu else _MOST_READS_ON_CPU):
            on_rows = dict.fromkeys(on_rows, Skipped("it would take too long"))
        peers |= on_rows
    return peers


def _torch_mini_batches(X, y, alpha, batch_size):
    import torch

    X, y = torch.from_numpy(X), torch.from_numpy(y)
    beta = torch.zeros(X.shape[1], dtype=X.dtype)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    for rows, targets in zip(X[order].split(batch_size), y[order].split(batch_size), strict=True):
        beta.addmv_(rows.T, torch.addmv(targets, rows, beta, alpha=-1), alpha=alpha / len(rows))
    return beta


def _sgd_regressor(X, y, rate):
    from sklearn.linear_model import SGDRegressor

    settings = {"penalty": None, "fit_intercept": False, "learning_rate": "constant", "tol": None}
    return SGDRegressor(eta0=rate, max_iter=1, random_state=0, **settings).fit(X, y).coef_


def one_epoch(X, y, rate_per_row, batch_size):
    peers = {}
    if installed("sklearn"):
        peers["SGDRegressor"] = lambda: _sgd_regressor(X, y, rate_per_row)
    if installed("torch"):
        alpha = rate_per_row * batch_size
        peers["torch loop"] = lambda: _torch_mini_batches(X, y, alpha, batch_size)
    return peers
