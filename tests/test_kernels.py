"""The public kernels, on every backend and under its transformations."""

import numpy as np
import pytest
from support.oracle import assert_close, exact_fit, sample

from gramfit import kernels

BATCHES = [(), (3,), (5, 12)]


@pytest.mark.parametrize("batch", BATCHES)
def test_standardize(xp, batch):
    X = sample(20, 3, batch)[0]
    expected = (X - X.mean(-2, keepdims=True)) / X.std(-2, keepdims=True)
    X[..., 1], expected[..., 1] = 0.1, 0
    assert_close(xp.host(kernels.standardize(xp.asarray(X), ddof=0)), expected, 1e-14)


def test_standardize_far_from_the_origin(xp):
    assert_close(kernels.standardize(xp.asarray(1e15 + np.c_[:3.0])), [[-1], [0], [1]], 0)


@pytest.mark.parametrize("batch", BATCHES)
def test_solve_normal_equations(xp, batch):
    A, y = sample(20, 3, batch)
    beta, last = (
        xp.host(kernels.solve_normal_equations(*map(xp.asarray, (A, y)))),
        (-1,) * len(batch),
    )
    assert beta.shape == (*batch, 3)
    assert_close(beta[last], exact_fit(A[last], y[last], intercept=False).coef[1:], 1e-13)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("count", [3, 60])
def test_a_singular_problem_spoils_no_other(xp, count):
    A, y = sample(20, 3, (count,))
    A[1, :, 2] = 0
    beta = xp.host(kernels.solve_normal_equations(xp.asarray(A), xp.asarray(y)))
    assert np.flatnonzero(~np.isfinite(beta).all(axis=1)).tolist() == [1]


@pytest.mark.parametrize("batch", BATCHES)
def test_descend(xp, batch):
    A, y = sample(20, 3, batch)
    beta, rates, costs = np.ones(3), np.linspace(0.01, 0.1, 2).reshape(2, *[1] * len(batch)), []
    found = kernels.descend(*map(xp.asarray, (A, y, beta, rates)), 9)
    for _ in range(9):
        beta = beta - rates[..., None] / 20 * np.matvec(A.mT, np.matvec(A, beta) - y)
        costs.append(np.mean((np.matvec(A, beta) - y) ** 2, axis=-1) / 2)
    assert_close(xp.host(found[0]), beta, 1e-13)
    assert_close(xp.host(found[1]), np.stack(costs, axis=-1), 1e-13)


JOBS = {
    "standardize": lambda A, y: kernels.standardize(A)[..., 0] * y,
    "solve": kernels.solve_normal_equations,
    "descend": lambda A, y: kernels.descend(A, y, A[..., 0, :], 0.1, 4)[1],
}


@pytest.mark.parametrize("name", JOBS)
def test_float32_stays_float32(xp, name):
    A, y = sample(20, 3)
    found = xp.host(JOBS[name](*(xp.asarray(a.astype(np.float32)) for a in (A, y))))
    assert found.dtype == np.float32
    assert_close(found, JOBS[name](A, y), 1e-5)


@pytest.mark.parametrize("count", [2, 50])
@pytest.mark.parametrize("name", JOBS)
def test_under_torch_autograd(name, count):
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(a, requires_grad=True) for a in sample(8, 2, (count,))]
    assert torch.autograd.gradcheck(JOBS[name], inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(JOBS[name], inputs, fast_mode=True)


@pytest.mark.parametrize("count", [2, 50])
@pytest.mark.parametrize("name", JOBS)
def test_under_jax_transformations(name, count):
    jax = pytest.importorskip("jax")
    job, (A, y), nudge = JOBS[name], sample(8, 2, (count,)), sample(8, 2, (count,), seed=1)[0]
    with jax.enable_x64(True):
        assert_close(jax.jit(job)(A, y), job(A, y))
        assert_close(jax.jit(jax.vmap(job))(A, y), job(A, y))
        gradient = np.asarray(jax.jit(jax.grad(lambda A, y: job(A, y).sum()))(A, y))
    difference = (job(A + 1e-6 * nudge, y) - job(A - 1e-6 * nudge, y)).sum() / 2e-6
    assert_close(np.sum(gradient * nudge), difference, 1e-6)


@pytest.mark.parametrize("shape", [(300_000, 15), (3000, 150, 10), (30, 40, 180, 20)])
def test_large_gram_matrices_are_summed_in_blocks(shape):
    A = np.random.default_rng(0).integers(-9, 10, shape).astype(float)
    beta = np.arange(shape[-1], dtype=float)
    found = kernels.solve_normal_equations(A, A @ beta)
    assert_close(found, np.broadcast_to(beta, found.shape), 1e-13)
