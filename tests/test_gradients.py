"""Gradients flow, or the call raises."""

import numpy as np
import pytest
from support.oracle import assert_close, sample

import gramfit as gf

torch = pytest.importorskip("torch")

X, y = sample(14, 2)
W = np.linspace(0.5, 2, 14)
FIXED = torch.tensor(X)
GAPS = torch.where(torch.arange(14) % 5 == 0, torch.nan, 0.0).double()


def tracked(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def results(model):
    return model.coef, model.intercept


FLOWS = {
    "line": lambda X, y, w: results(gf.fit(X, y)),
    "weighted ridge": lambda X, y, w: results(gf.fit(X, y, 2, weights=w, ridge=0.3)),
    "no intercept": lambda X, y, w: gf.fit(X, y, 2, intercept=False).coef,
    "high degree": lambda X, y, w: gf.fit(X[:, 0], y, 5).predict(X[:, 1] / 3),
    "correlated": lambda X, y, w: gf.fit(Z := X[:, :1] + X / 300, y, 2).predict(Z),
    "batch": lambda X, y, w: results(gf.fit(X.T[..., None], torch.stack([y, w]), 2)),
    "targets": lambda X, y, w: gf.fit(FIXED, torch.stack([y, w])).predict(FIXED),
    "groups": lambda X, y, w: gf.fit(X, y, groups=(g := np.arange(14) % 2)).predict(X, groups=g),
    "gaps": lambda X, y, w: gf.fit(X + GAPS[:, None], y, 2, missing="omit").predict(X),
    "an empty problem": lambda X, y, w: gf.fit(
        X, torch.stack([y, y + torch.nan]), missing="omit"
    ).coef[0],
    "predict alone": lambda X, y, w: gf.fit(*sample(), 3).predict(X),
    "score": lambda X, y, w: gf.fit(X, y).score(X, y * y, weights=w),
    "normal_equation": lambda X, y, w: gf.normal_equation(X, y),
    "coefficients": lambda X, y, w: gf.coefficients(w, y),
    "z": lambda X, y, w: gf.normalize_z(X),
    "z with gaps": lambda X, y, w: gf.fit_scaler(y + GAPS).transform(w),
    "minmax": lambda X, y, w: gf.normalize_minmax(X),
    "inverse": lambda X, y, w: gf.fit_scaler(y).inverse_transform(FIXED[:, 0]),
    "features": lambda X, y, w: gf.polynomial_features(X, 3, bias=True),
    "cost": lambda X, y, w: gf.compute_cost(X, y, w[:2]),
    "split": lambda X, y, w: gf.split_data(X, y, seed=0),
    "mse": lambda X, y, w: gf.mean_squared_error(y, w),
    "rmse": lambda X, y, w: gf.root_mean_squared_error(y, w),
    "mae": lambda X, y, w: gf.mean_absolute_error(y, w),
    "r2": lambda X, y, w: gf.r2_score(y, w),
}


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize("name", FLOWS)
def test_gradcheck(name):
    inputs = tracked(X, y, W)
    found = FLOWS[name](*inputs)
    assert all(part.requires_grad for part in (found if isinstance(found, tuple) else [found]))
    assert torch.autograd.gradcheck(
        FLOWS[name], inputs, eps=1e-7, atol=1e-6, rtol=1e-4, fast_mode=True
    )


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_mode_flows_too():
    assert torch.autograd.gradcheck(
        FLOWS["weighted ridge"], tracked(X, y, W), check_forward_ad=True, fast_mode=True
    )


def test_a_loss_through_a_fit_is_learnt():
    x = torch.linspace(-1, 1, 40, dtype=torch.float64)
    (rate,) = tracked(0.5)
    optimizer = torch.optim.Adam([rate], 0.1)
    for _ in range(120):
        optimizer.zero_grad()
        h, target = torch.exp(rate * x), 1 + 3 * torch.exp(1.5 * x)
        gf.mean_squared_error(target, gf.fit(h, target).predict(h)).backward()
        optimizer.step()
    assert abs(rate.item() - 1.5) < 0.01


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda X, y: gf.fit(X, y).stderr,
        lambda X, y: gf.fit(X, y).r2,
        lambda X, y: gf.fit(X, y).conf_int(),
        lambda X, y: gf.fit(X, y).predict(sample()[0]),
        lambda X, y: gf.fit(X, y).slope(X.detach()),
        lambda X, y: gf.fit(*sample()).predict_interval(X),
        lambda X, y: gf.fit(X, y, backend="numpy"),
        lambda X, y: gf.fit(X, y, 25),
        lambda X, y: gf.fit(X, y, solver=gf.GradientDescent()),
        lambda X, y: gf.fit(X.detach(), y.detach(), ridge=y[0] ** 2),
        lambda X, y: gf.Accumulator().update(X, y),
        lambda X, y: gf.cross_validate(X, y),
        lambda X, y: gf.gradient_descent(X, y, [0, 0], 0.1, 5),
        lambda X, y: gf.fit_scaler(X).transform(sample()[0]),
        lambda X, y: gf.asarray(X, "numpy"),
        lambda X, y: torch.autograd.grad(gf.fit(X, y).coef.sum(), X, create_graph=True),
    ],
)
def test_what_cannot_carry_a_gradient_raises(call):
    with pytest.raises(TypeError, match=r"\.detach\(\).*gramfit\.kernels"):
        call(*tracked(X, y))


def test_plain_values_are_still_to_be_had(tmp_path):
    model, plain = gf.fit(*tracked(X, y)), gf.fit(X, y)
    assert (repr(model), model.summary()) == (repr(plain), plain.summary())
    assert_close(gf.to_numpy(model.coef), plain.coef)
    model.save(tmp_path / "model.npz")
    with torch.no_grad():
        assert_close(gf.fit(*tracked(X, y)).stderr, plain.stderr)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("degree", [1, 3])
def test_predict_under_jax_transformations(x64, degree):
    jax = pytest.importorskip("jax")
    model, tolerance = gf.fit(*sample(), degree), 1e-12 if x64 else 1e-6
    with jax.enable_x64(x64):
        points = jax.numpy.asarray(X)
        gradient = jax.grad(lambda X: model.predict(X).sum())
        for _ in range(2):
            assert_close(jax.jit(model.predict)(points), model.predict(X), tolerance)
        assert_close(jax.vmap(model.predict)(points[:, None])[:, 0], model.predict(X), tolerance)
        assert_close(gradient(points), model.slope(X)[0], tolerance)
        assert_close(jax.jit(gradient)(points), model.slope(X)[0], tolerance)
        with pytest.raises(TypeError, match=r"gramfit\.kernels"):
            jax.grad(lambda X: gf.fit(X, y).coef.sum())(points)


@pytest.mark.parametrize("degree", [1, 2])
def test_the_gradient_by_the_weights_alone_and_at_zero(degree):
    x, w = np.linspace(0, 1, 20), np.where(np.arange(20) == 3, 0, 1.0)
    (weights,) = tracked(w)
    gf.fit(x, x**3, degree, weights=weights).coef.sum().backward()
    A = np.vander(x, degree + 1, increasing=True)
    inverse = np.linalg.inv(A.T * w @ A)
    residuals = x**3 - A @ inverse @ (A.T * w) @ x**3
    assert_close(weights.grad, (inverse @ A.T)[1:].sum(axis=0) * residuals)
    gf.fit(x, x, degree).score(x, x**3, weights=weights + 1).backward()


def test_a_gap_in_new_rows_has_a_gradient_of_zero():
    x, (target,) = FIXED[:, 0] + GAPS, tracked(y)
    is_known = ~x.isnan()
    gf.fit(x, target, 2, missing="omit").predict(x)[is_known].sum().backward()
    assert_close(target.grad.numpy(), is_known.double().numpy())


def test_a_problem_with_no_rows_spoils_no_gradient():
    (x,) = tracked(X[:, 0])
    targets = torch.stack([torch.tensor(y), torch.full((14,), torch.nan)])
    model = gf.fit(FIXED[:, 0], targets, missing="omit")
    model.predict(x)[0].sum().backward()
    assert_close(x.grad.numpy(), np.full(14, float(model.coef[0, 0])))


def test_a_gap_spoils_no_gradient_of_a_scaler():
    (values,) = tracked(X)
    gf.fit_scaler(values).transform(FIXED + GAPS[:, None])[GAPS == 0].sum().backward()
    assert values.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("transform", ["grad", "vmap", "jacrev", "jacfwd"])
def test_torch_func_is_refused_with_the_way_out(transform):
    targets = torch.tensor(y[None] if transform == "vmap" else y)
    with pytest.raises(TypeError, match=r"torch\.func.*`gramfit.kernels`"):
        getattr(torch.func, transform)(lambda b: gf.fit(FIXED, b).coef.sum())(targets)
    found = getattr(torch.func, transform)(
        lambda b: gf.kernels.solve_normal_equations(FIXED, b).sum()
    )
    row = np.linalg.pinv(X).sum(axis=0)
    assert_close(found(targets).numpy(), row @ y[:, None] if transform == "vmap" else row)


def test_the_kernel_is_differentiable_in_its_ridge():
    given = tracked(X[None, None], np.stack([y, W])[None], np.array([[0.5]]))
    assert torch.autograd.gradcheck(gf.kernels.solve_normal_equations, given)
    assert torch.autograd.gradgradcheck(gf.kernels.solve_normal_equations, given)
