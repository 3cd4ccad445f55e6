"""Jobs that pass over the rows and solve nothing."""

import functools
import inspect
from dataclasses import replace

import numpy as np

import gramfit as gf
from benchmarks import data, reference
from benchmarks.devices import asking_for, place
from benchmarks.peers import fits, transforms
from benchmarks.work import Work, require


def _applying(function, setting, *arrays):
    def prepare(way):
        options = asking_for(way) if "backend" in inspect.signature(function).parameters else {}
        return functools.partial(function, *(place(a, way) for a in arrays), **options)

    return setting.ours(prepare)


def _spot_check(sample):
    """Return some rows of the sample, and a reader of the same rows at the end of an answer."""
    shape, n_distinct = sample.shape, sample.y.shape[-1]
    first = max(0, shape.rows - max(2, 1000 // (shape.batch or 1)))
    problems = (slice(None),) * bool(shape.batch)
    rows = (*problems, np.arange(first, shape.rows) % n_distinct)
    return rows, lambda answer: gf.to_numpy(answer[(*problems, slice(first, None))])


def normalization(shape, setting, *, method="z"):
    sample = data.draw(replace(shape, degree=1), setting)
    # Away from the origin, so that centring matters.
    sample = replace(sample, X=5 + 2 * sample.X)
    X, (rows, read) = sample.whole(sample.X), _spot_check(sample)
    return Work(
        setting.describe(f"normalize_{method} {shape}"),
        sample.for_each_problem(reference.normalized(sample.X, method, sample.counts)[rows]),
        _applying(getattr(gf, f"normalize_{method}"), setting, X),
        transforms.normalizers(X, method, setting),
        read,
        setting.tolerance(1e-11),
        bytes=3 * X.nbytes,
    )


def prediction(shape, setting):
    sample, degree = data.draw(shape, setting), shape.degree
    X, (rows, read) = sample.whole(sample.X), _spot_check(sample)
    # Any coefficients take as long to apply, so they come from a small, benign fit.
    taught = np.random.default_rng(0).uniform(-1, 1, (2 * shape.terms, shape.features))
    targets = sample.for_each_problem(np.resize(sample.y, (*sample.y.shape[:-1], len(taught))))

    def trained(way):
        return gf.fit(place(taught, way), place(targets, way), degree, ridge=1.0, **asking_for(way))

    def prepare(way):
        return functools.partial(trained(way).predict, place(X, way))

    model = trained("numpy")
    beta = np.concatenate([model.intercept[..., None], model.coef], axis=-1)
    distinct = beta[: len(sample.y)] if shape.batch else beta
    return Work(
        setting.describe(f"predict {shape}, degree {degree}"),
        sample.for_each_problem(np.matvec(reference.monomials(sample.X[rows], degree), distinct)),
        setting.ours(prepare),
        transforms.predictors(X, beta.astype(X.dtype), shape, setting),
        read,
        setting.tolerance(1e-9),
        flops=2 * shape.all_rows * shape.terms,
        bytes=X.nbytes + shape.all_rows * X.itemsize,
    )


def expansion(shape, setting):
    require("sklearn")
    sample, degree = data.draw(shape, setting), shape.degree
    X, (rows, read) = sample.whole(sample.X), _spot_check(sample)
    peer = fits.expansion(degree).fit(X)
    return Work(
        setting.describe(f"polynomial_features {shape}, degree {degree}"),
        reference.monomials(sample.X[rows], degree)[:, 1:],
        _applying(functools.partial(gf.polynomial_features, degree=degree), setting, X),
        {"PolynomialFeatures": lambda: peer.transform(X)},
        read,
        setting.tolerance(1e-14, 1e-6),
        bytes=X.nbytes + shape.rows * (shape.terms - 1) * X.itemsize,
    )


def metric(shape, setting, *, name):
    require("sklearn")
    from sklearn import metrics

    y, noise = np.random.default_rng(0).normal(size=(2, shape.rows)).astype(setting.dtype)
    pred, peer = y + noise / 2, getattr(metrics, name)
    return Work(
        setting.describe(f"{name} {shape.rows:,}"),
        np.array(peer(y.astype(float), pred.astype(float))),
        _applying(getattr(gf, name), setting, y, pred),
        {"scikit-learn": lambda: peer(y, pred)},
        bytes=2 * y.nbytes,
    )


def split(shape, setting):
    require("sklearn")
    from sklearn.model_selection import train_test_split

    X = np.random.default_rng(0).normal(size=(shape.rows, shape.features))
    y, n_test = X[:, 0].copy(), int(0.3 * shape.rows)

    def peer():
        return train_test_split(X, y, test_size=n_test, random_state=0)[1]

    return Work(
        f"split_data {shape}",
        peer(),
        _applying(lambda X, y: gf.split_data(X, y, n_test, seed=0)[1], setting, X, y),
        {"train_test_split": peer},
        bytes=2 * X.nbytes,
    )
