"""Jobs that between them reach every kind of kernel. Each takes `put`, which places an array."""

import numpy as np

import gramfit as gf


def draw(*shape):
    rng = np.random.default_rng(len(shape))
    X = rng.normal(3, 1, shape)
    return X, np.sin(X).sum(axis=-1) + rng.normal(size=shape[:-1])


def gappy(put):
    X, y = draw(301, 70, 1)
    y[::3, ::7], y[5] = np.nan, np.nan
    return gf.fit(put(X), put(y), 3, weights=put(np.arange(70) % 5), missing="omit")


def strided(put):
    X, y = draw(4, 90, 80, 4)
    X, y = put(X.astype(np.float32))[:, :80, ::-2, 1::2], put(y > 0)[:, :80, ::-2]
    return gf.fit(X, y, ridge=np.arange(80.0))


def far_and_long(put):
    X, y = draw(20_011, 2)
    return gf.fit(put(X + 1e8), put(y + 1e9), 2)


def many_terms(put):
    X, y = draw(3003, 5)
    y[::50] = np.nan
    return gf.fit(put(X), put(y), 3, weights=put(X[:, 0] ** 2), missing="omit", errors="HC3")


def many_features(put):
    X, _ = draw(3, 613, 23)
    X = np.asarray(100 * X, np.int16)
    return gf.fit(put(X), put(X @ np.arange(23.0) + np.arange(613) % 2 / 8))


def time_first(put):
    cube = draw(37, 13, 41, 1)[1].astype(np.float32)
    cube[::3, ::2] = np.nan
    return gf.fit(put(np.arange(37.0)), put(cube), 2, axis=0, missing="omit")


def shared_design(put):
    X, y = draw(19, 101, 2)
    return gf.fit(put(X[0]), put(y))


def short(put):
    X, y = draw(1003, 5, 2)
    return gf.fit(put(X), put(y)).predict(put(X))


def grouped(put):
    X, y = draw(20_000, 3)
    labels = np.random.default_rng(0).geometric(0.3, len(y)).clip(max=18) * 7 - 20
    return gf.fit(put(X), put(y), groups=put(labels))


def grouped_with_many_terms(put):
    X, y = draw(2000, 4)
    return gf.fit(put(X), put(y), 3, groups=put(np.arange(2000) % 7 // 2))


def exact(put):
    X, _ = draw(1000, 9, 1)
    return gf.fit(put(X), put(2 * X[..., 0] + 1))


def predicted(put):
    X, y = draw(9001, 5)
    return gf.fit(put(X[:999]), put(y[:999]), 4).predict(put(X))


def scaled(put):
    X = draw(9001, 11)[0]
    X[::9, 1] = np.nan
    return gf.normalize_minmax(gf.normalize_z(put(X)))


def robust(put):
    X, y = draw(21, 50, 1)
    return gf.fit(put(X[0]), put(y), 2, loss=gf.Huber()).predict(put(X[0]))


def descended(put):
    X, y = map(put, draw(30, 20, 2))
    return gf.gradient_descent(X, y, [0, 0], 0.01, 130)[1]


def in_mini_batches(put):
    X, y = map(put, draw(9001, 2))
    return gf.gradient_descent(X, y, [0, 0], 0.01, 2, 100, seed=1)[0]


def by_the_solver(put):
    solver = gf.GradientDescent(batch_size=np.uint8(200), seed=1)
    return gf.fit(*map(put, draw(9001, 1)), ridge=9.0, solver=solver).coef


def weighted(put):
    X, y = draw(9000, 1)
    return gf.fit(put(X), put(y), weights=put(10.0 ** np.linspace(-310, 3, 9000))).aic


JOBS = [gappy, strided, far_and_long, many_terms, many_features, time_first, shared_design, short]
JOBS += [grouped, grouped_with_many_terms, exact, predicted, scaled, robust, descended]
JOBS += [in_mini_batches, by_the_solver, weighted]


def results_of(answer):
    if not isinstance(answer, gf.Model):
        return {"values": gf.to_numpy(answer)}
    names = ("status", "n_obs", "rank", "coef", "intercept", "stderr", "r2")
    return {name: gf.to_numpy(getattr(answer, name)) for name in names}


def assert_same_results(found, expected):
    for name, values in expected.items():
        rtol, atol = (1e-10, 1e-12) if name == "values" else (1e-8, 1e-11)
        np.testing.assert_allclose(found[name], values, rtol=rtol, atol=atol, err_msg=name)
