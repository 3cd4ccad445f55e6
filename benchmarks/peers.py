"""The other ways to do each job, at their best settings. Fits return (intercept, coef)."""

import functools
import importlib.util

import numpy as np


def installed(package):
    return importlib.util.find_spec(package) is not None


@functools.cache
def jax_in_float64():
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    return jax


def _coefficients(estimator):
    return np.asarray(estimator.intercept_), estimator.coef_


def sklearn_ridge(X, y, degree):
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import PolynomialFeatures

    terms = PolynomialFeatures(degree, include_bias=False, order="F").fit_transform(X)
    return _coefficients(Ridge(1e-10, copy_X=False).fit(terms, y))


def sklearn_pipeline(X, y, degree):
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PolynomialFeatures

    return make_pipeline(PolynomialFeatures(degree, include_bias=False), LinearRegression()).fit(
        X, y
    )


def sklearn_default(X, y, degree):
    return _coefficients(sklearn_pipeline(X, y, degree)[-1])


def polynomial_fit(x, y, degree):
    coef = np.polynomial.Polynomial.fit(x, y, degree).convert().coef
    return coef[0], coef[1:]


def polyfit(x, y, degree):
    coef = np.polyfit(x, y, degree)[::-1].T
    return coef[..., 0], coef[..., 1:]


def linear(X, y):
    from sklearn.linear_model import LinearRegression, Ridge

    # `copy_X=False` would centre the caller's own X, so it is not the same job.
    makers = {"Ridge": lambda: Ridge(1e-10)}
    if X.shape[0] * X.shape[1] < 1e6:
        makers["LinearRegression"] = LinearRegression
    if installed("sklearnex"):
        from sklearnex import linear_model as intel

        makers["intelex LinearRegression"] = intel.LinearRegression
        makers["intelex Ridge"] = lambda: intel.Ridge(1e-10)
    return {
        name: lambda make=make: _coefficients(make().fit(X, y)) for name, make in makers.items()
    }


def _split(beta):
    return beta[..., 0], beta[..., 1:]


def design_of(X, degree, xp):
    """Return [1, terms] for one feature, or for degree 1: (..., rows, 1 + terms)."""
    if X.shape[-1] > 1:
        return xp.concat([xp.ones_like(X[..., :1]), X], axis=-1)
    if xp is np:
        return np.polynomial.polynomial.polyvander(X[..., 0], degree)
    powers = [xp.ones_like(X[..., 0])]
    for _ in range(degree):
        powers.append(powers[-1] * X[..., 0])
    return xp.stack(powers, axis=-2).swapaxes(-1, -2)


def batched_solve(X, y, degree, xp=np):
    transposed = (design := design_of(X, degree, xp)).swapaxes(-1, -2)
    return _split(xp.linalg.solve(transposed @ design, transposed @ y[..., None])[..., 0])


def batched_torch(X, y, degree, device="cpu"):
    import torch
    from array_api_compat import torch as xp

    X, y = torch.as_tensor(X, device=device), torch.as_tensor(y, device=device)[..., None]

    def cholesky():
        design = design_of(X, degree, xp)
        factor = torch.linalg.cholesky_ex(design.mT @ design).L
        return _split(torch.cholesky_solve(design.mT @ y, factor)[..., 0])

    def lstsq():
        return _split(
            torch.linalg.lstsq(design_of(X, degree, xp), y, driver="gels").solution[..., 0]
        )

    return {"torch cholesky_ex": cholesky, "torch.linalg.lstsq": lstsq}


def batched_jax(X, y, degree):
    jax = jax_in_float64()

    def one(X, y):
        design = design_of(X, degree, jax.numpy)
        factor = jax.scipy.linalg.cho_factor(design.T @ design)
        return _split(jax.scipy.linalg.cho_solve(factor, design.T @ y))

    compiled, X, y = jax.jit(jax.vmap(one)), jax.numpy.asarray(X), jax.numpy.asarray(y)
    return {"jax.jit(vmap)": lambda: compiled(X, y)}


def batched(X, y, degree):
    found = {"NumPy batched solve": lambda: batched_solve(X, y, degree)}
    if installed("torch"):
        found |= batched_torch(X, y, degree)
    if installed("jax"):
        found |= batched_jax(X, y, degree)
    return found


def polyfit_with_gaps(t, cube, degree):
    series = cube.reshape(len(t), -1).T.copy()
    coef = np.stack([np.polyfit(t[seen := ~np.isnan(y)], y[seen], degree) for y in series])
    return _split(coef[:, ::-1].reshape(*cube.shape[1:], -1))


def polyfit_by_group(x, y, labels, degree):
    order = np.argsort(labels)
    cuts = np.flatnonzero(np.diff(labels[order])) + 1
    pairs = zip(np.split(x[order], cuts), np.split(y[order], cuts), strict=True)
    return _split(np.stack([np.polyfit(a, b, degree) for a, b in pairs])[:, ::-1])


def descent_loop(X, y, beta, alpha, n_steps, xp=np):
    """The textbook loop, batched, with one product for the cost and the next gradient."""
    residual = (X @ beta[..., None])[..., 0] - y
    costs = []
    for _ in range(n_steps):
        beta = beta - alpha / y.shape[-1] * (residual[..., None, :] @ X)[..., 0, :]
        residual = (X @ beta[..., None])[..., 0] - y
        costs.append((residual * residual).sum(-1) / (2 * y.shape[-1]))
    return beta, xp.stack(costs, -1)


def descent_scan(X, y, alpha, n_steps):
    jax = jax_in_float64()

    @jax.jit
    def run(X, y):
        def step(state, _):
            beta, residual = state
            beta = beta - alpha / len(y) * (residual @ X)
            residual = X @ beta - y
            return (beta, residual), residual @ residual / (2 * len(y))

        (beta, _), costs = jax.lax.scan(step, (jax.numpy.zeros(X.shape[1]), -y), length=n_steps)
        return beta, costs

    X, y = jax.numpy.asarray(X), jax.numpy.asarray(y)
    return lambda: run(X, y)


def torch_mini_batches(X, y, alpha, batch_size, n_epochs):
    import torch

    X, y = torch.from_numpy(X), torch.from_numpy(y)
    beta, random = torch.zeros(X.shape[1], dtype=X.dtype), torch.Generator().manual_seed(0)
    for _ in range(n_epochs):
        order = torch.randperm(len(y), generator=random)
        for rows, targets in zip(
            X[order].split(batch_size), y[order].split(batch_size), strict=True
        ):
            beta.addmv_(rows.T, torch.addmv(targets, rows, beta, alpha=-1), alpha=alpha / len(rows))
    return beta


def sgd_regressor(X, y, rate, n_epochs):
    from sklearn.linear_model import SGDRegressor

    settings = {"penalty": None, "fit_intercept": False, "learning_rate": "constant", "tol": None}
    return SGDRegressor(eta0=rate, max_iter=n_epochs, random_state=0, **settings).fit(X, y).coef_


def normalize_plainly(X, method):
    """Works on NumPy and CuPy."""
    if method == "z":
        out = X - X.mean(0)
        out /= X.std(0, ddof=1)
    else:
        out = X - (low := X.min(0))
        out /= X.max(0) - low
    return out


def normalizers(X, method):
    from sklearn.preprocessing import MinMaxScaler, StandardScaler

    scaler = StandardScaler if method == "z" else MinMaxScaler
    found = {
        "NumPy": lambda: normalize_plainly(X, method),
        scaler.__name__: lambda: scaler().fit_transform(X),
    }
    if installed("torch"):
        import torch

        tensor = torch.from_numpy(X)

        def by_torch():
            if method == "z":
                mean = tensor.mean(0)
                return (tensor - mean).div_(tensor.std(0))
            low = tensor.amin(0)
            return (tensor - low).div_(tensor.amax(0) - low)

        found["torch"] = by_torch
    return found


def grid_search(X, y, degrees, ridges, folds):
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV, KFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PolynomialFeatures

    search = GridSearchCV(
        make_pipeline(PolynomialFeatures(include_bias=False, order="F"), Ridge(copy_X=False)),
        {"polynomialfeatures__degree": degrees, "ridge__alpha": ridges},
        scoring="neg_mean_squared_error",
        cv=KFold(folds, shuffle=True, random_state=0),
        n_jobs=-1,
    )
    return -search.fit(X, y).cv_results_["mean_test_score"].reshape(len(degrees), -1)
