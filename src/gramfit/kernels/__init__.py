"""Normalization, the normal equations and gradient descent, as plain Array API functions.

They run unchanged on NumPy, CuPy, PyTorch and JAX, under `jax.jit`, `vmap` and `grad`, and under
torch autograd. Leading axes are a batch. They check nothing, never wait for a device, and work in
the type that they are given. `gramfit.fit` and its companions call the steps that these are made
of, on sums taken a tile at a time, and add the checks and the error estimates.
"""

from gramfit.kernels.gradient_descent import descend
from gramfit.kernels.normal_equations import solve_normal_equations
from gramfit.kernels.normalize import standardize

__all__ = ["descend", "solve_normal_equations", "standardize"]
