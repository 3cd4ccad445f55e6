"""The result of a fit."""

import math
import os
from typing import Any

import numpy as np

from gramfit._model import inference
from gramfit._model.fitted import Fitted
from gramfit._model.indexing import By, indexed
from gramfit._model.outcomes import count_statuses, printable, warn_about
from gramfit._model.predictor import Predictor
from gramfit._model.statistics import Statistics
from gramfit._model.storage import read_model, write_model
from gramfit._types import Array

_TERMS_IN_REPR = 6


class Model(Statistics, Predictor):
    """One fitted polynomial, or a batch of them.

    Get one from `fit`, `rolling`, `Accumulator.fit`, `cross_validate` or `load`. It holds no
    rows, and each statistic is computed when it is first asked for. Shapes below write the batch
    as `...`, which is empty for a single problem.

    Examples
    --------
    >>> import gramfit as gf
    >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
    >>> model
    <Model: y = 0.7 + 2.2 x0; 4 rows, R² 0.930769, OK>
    """

    def __reduce__(self) -> tuple[type[Model], tuple[Fitted]]:
        return Model, (self._fitted,)

    # A batch can be indexed, but its labels would make looping over it by position wrong.
    __iter__ = None

    def __getitem__(self, key: Any) -> Model:
        """Return the model of some problems.

        Parameters
        ----------
        key : int, slice, label or a tuple of those
            One for each of the first axes of the batch. A lone label finds its own axis.
            Slices and integers are positions, except that integers label groups that are numbers.
            An integer that is one group's label and another's position is refused: use `loc` or
            `iloc`.

        Returns
        -------
        Model

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 0, 1], [1, 3, 5, 4], groups=["a", "a", "b", "b"])
        >>> model["b"].coef.round(9)
        array([-1.])
        """
        return Model(indexed(self._fitted, key))

    @property
    def loc(self) -> Indexer:
        """Select problems by label, as in `model.loc[2]` for the group labelled 2."""
        return Indexer(self._fitted, "label")

    @property
    def iloc(self) -> Indexer:
        """Select problems by position, as in `model.iloc[2]` for the third group."""
        return Indexer(self._fitted, "position")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `load` and every later release can read.

        Parameters
        ----------
        path : path
            Used as given; `.npz` is the usual suffix. It is replaced atomically.

        Examples
        --------
        >>> import gramfit as gf
        >>> model = gf.fit([0, 1, 2, 3], [1, 3, 4, 8])
        >>> model.save("line.npz")
        """
        write_model(self._fitted.dense(), path)

    def __repr__(self) -> str:
        fitted = self._fitted
        count, n_terms = math.prod(fitted.batch), len(self.terms)
        counts = count_statuses(fitted.solution.status, count, fitted.bk)
        if fitted.batch:
            statuses = ", ".join(f"{n:,} {status.name}" for status, n in counts.items())
            form = f"degree {self.degree}, {n_terms:,} term{'s' * (n_terms != 1)}"
            return f"<Model: {form}, batch {fitted.batch}, {statuses}>"
        with fitted.bk.scope():
            intercept, *coef = fitted.bk.to_numpy(inference.reported_coefficients(fitted))[:, 0]
        dropped = np.asarray(self.dropped) if fitted.dims else fitted.bk.to_numpy(self.dropped)
        kept = [
            (c, name) for c, name, out in zip(coef, self.terms, dropped, strict=True) if not out
        ]
        formula = f"{intercept:.7g}" + "".join(
            f" {'-' if value < 0 else '+'} {abs(value):.7g} {printable(name)}"
            for value, name in kept[:_TERMS_IN_REPR]
        )
        rest = f" + {len(kept) - _TERMS_IN_REPR:,} more terms" * (len(kept) > _TERMS_IN_REPR)
        with fitted.bk.scope():
            r2 = inference.explained_share(fitted.solution.rss, fitted.solution.tss, fitted.bk)
        facts = f"{int(self.n_obs):,} rows, R² {float(r2[0]):.6g}, {next(iter(counts)).name}"
        return f"<Model: y = {formula}{rest}; {facts}>"


class Indexer:
    """What `Model.loc` and `Model.iloc` return."""

    __iter__ = None

    def __init__(self, fitted: Fitted, by: By) -> None:
        self._fitted, self._by = fitted, by

    def __getitem__(self, key: Any) -> Model:
        return Model(indexed(self._fitted, key, self._by))


def model_with_warnings(fitted: Fitted) -> Model:
    """Return the model of a new fit, having warned about the problems that did not end well."""
    warn_about(count_statuses(fitted.solution.status, math.prod(fitted.batch), fitted.bk), fitted)
    return Model(fitted)


def plain_coefficients(model: Model) -> Array:
    """Return `coef` with 0 for dropped terms, so that it can multiply a design."""
    return model._result(lambda fitted: inference.finite_coefficients(fitted)[1:, :], "term")


def load(path: str | os.PathLike[str]) -> Model:
    """Read a model that `Model.save` wrote.

    Parameters
    ----------
    path : path
        The file. It holds no pickle, so reading it runs no code.

    Returns
    -------
    Model
        With NumPy arrays, wherever it was fitted. It predicts on any backend.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model, or comes from a newer format.

    Examples
    --------
    >>> import gramfit as gf
    >>> gf.fit([0, 1, 2], [1, 3, 5]).save("line.npz")
    >>> gf.load("line.npz").predict([3]).round(9)
    array([7.])
    """
    return Model(read_model(path))
