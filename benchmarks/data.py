"""Inputs. A large one is a sample repeated, so the sample, weighted, has the same exact answer."""

from dataclasses import dataclass

import numpy as np

from benchmarks import tables
from benchmarks.devices import free_host_bytes
from benchmarks.reference import monomials
from benchmarks.work import Setting, Shape

_SAMPLE_VALUES = 2**24
# A prime, so that no tile of problems is a whole number of samples.
_SAMPLE_PROBLEMS = 101


def _independent(rng, shape):
    return rng.uniform(-1, 1, shape)


def _correlated(rng, shape):
    """Every pair of features has a correlation of 0.99."""
    return 0.99**0.5 * rng.normal(size=(*shape[:-1], 1)) + 0.1 * rng.normal(size=shape)


def _with_levels(n_levels):
    def draw(rng, shape):
        X = _independent(rng, shape)
        X[..., -1] = rng.integers(n_levels, size=shape[:-1])
        return X

    return draw


FEATURES = {
    "independent": _independent,
    "correlated": _correlated,
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "one 0/1 column": _with_levels(2),
    "one column of 3 values": _with_levels(3),
}


@dataclass
class Sample:
    """The distinct rows and problems, in float64, with values that the setting's type holds."""

    X: np.ndarray
    y: np.ndarray
    shape: Shape
    setting: Setting

    def __post_init__(self):
        self.X, self.y = (a.astype(self.setting.dtype).astype(float) for a in (self.X, self.y))

    @property
    def counts(self):
        """How often each row occurs in the whole input."""
        times, rest = divmod(self.shape.rows, n_rows := self.y.shape[-1])
        return times + (np.arange(n_rows) < rest)

    def for_each_problem(self, array):
        if not self.shape.batch:
            return array
        return array[np.arange(self.shape.batch) % len(array)]

    def whole(self, array):
        """Repeat `X`, `y` or the like to the full size."""
        array, axis = array.astype(self.setting.dtype), self.y.ndim - 1
        needed = array.nbytes / self.y.size * self.shape.all_rows
        if needed > (free := free_host_bytes()):
            raise MemoryError(
                f"the input takes {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free"
            )
        array = array.take(np.arange(self.shape.rows) % array.shape[axis], axis)
        return np.asarray(self.for_each_problem(array), order=self.setting.order)


def draw(shape, setting):
    """Return a real table, or features of the setting's kind and a noisy polynomial of them."""
    rng = np.random.default_rng(shape.rows + shape.features)
    if setting.data in tables.TABLES:
        X, y = tables.load(setting.data)
        rows = rng.permutation(len(y))[: shape.rows]
        return Sample(X[rows], y[rows], shape, setting)
    n_rows = min(shape.rows, max(4 * shape.terms, _SAMPLE_VALUES // (shape.terms + 8)))
    most_problems = min(_SAMPLE_PROBLEMS, max(1, _SAMPLE_VALUES // (n_rows * shape.terms)))
    batch = (min(shape.batch, most_problems),) if shape.batch else ()
    X = FEATURES[setting.data](rng, (*batch, n_rows, shape.features))
    design = monomials(X, shape.degree)
    # Every term counts alike, however large its values.
    true = rng.normal(size=(*batch, shape.terms)) / np.abs(design).mean(-2).clip(1)
    return Sample(X, np.matvec(design, true) + rng.normal(0, 0.1, X.shape[:-1]), shape, setting)
