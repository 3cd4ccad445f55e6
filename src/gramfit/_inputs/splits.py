"""The splits of a cross-validation, as pieces of the rows that are each read once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gramfit._inputs.groups import on_host
from gramfit._inputs.labels import subsets_by_code
from gramfit._inputs.options import check_integer, shuffled_rows
from gramfit._passes.rows import Subsets
from gramfit._types import Indices


class Folds(NamedTuple):
    """Sets of rows, each named by the pieces that make it up."""

    pieces: Subsets
    train: list[Indices] | None
    """None if each fold tests on the piece of its own number, and trains on all the others."""
    test: list[Indices]
    everything: Indices

    def rows_of(self, pieces: Indices) -> Indices:
        """Return the row numbers of some pieces."""
        order, starts, lengths = self.pieces
        return np.concatenate([order[starts[k] : starts[k] + lengths[k]] for k in pieces])

    def training(self, fold: int) -> Indices:
        """Return the pieces that one fold trains on."""
        return np.delete(self.everything, fold) if self.train is None else self.train[fold]


def k_folds(n_folds: Any, in_use: Indices, *, shuffle: bool, seed: int | None) -> Folds:
    """Split as scikit-learn's `KFold` does."""
    n_rows = len(in_use)
    if n_rows < 2:
        raise ValueError(f"Cross-validation needs 2 rows or more, but there are {n_rows}.")
    n_folds = check_integer("folds", n_folds, 2, n_rows)
    pieces = np.arange(n_folds)
    codes = np.repeat(pieces, n_rows // n_folds + (pieces < n_rows % n_folds))
    if shuffle:
        codes[shuffled_rows(n_rows, seed)] = codes.copy()
    order, starts, lengths = subsets_by_code(codes, n_folds)
    return Folds(Subsets(in_use[order], starts, lengths), None, list(pieces[:, None]), pieces)


def _row_numbers(rows: Any, n_rows: int, what: str) -> Indices:
    rows = np.asarray(rows) if isinstance(rows, list | tuple) else on_host(rows)
    if rows.dtype == bool and rows.shape == (n_rows,):
        rows = np.flatnonzero(rows)
    if rows.ndim != 1 or not rows.size or rows.dtype.kind not in "iu":
        raise ValueError(
            f"{what} must be a vector of row numbers, and not empty, but it is {rows!r}."
        )
    if rows.min() < 0 or rows.max() >= n_rows:
        raise ValueError(
            f"{what} runs from row {rows.min()} to {rows.max()}, but there are {n_rows} rows."
        )
    return np.asarray(rows, dtype=np.intp)


def given_folds(splits: Iterable[Any], n_rows: int) -> Folds:
    """Take (train, test) pairs. Rows that all the sets treat alike form one piece."""
    sets = []
    for k, split in enumerate(splits):
        if not isinstance(split, Iterable) or len(pair := list(split)) != 2:
            raise ValueError(
                f"`folds` must be a number or (train, test) pairs, but item {k} is no pair."
            )
        names = (f"The training set of fold {k}", f"The test set of fold {k}")
        sets += [_row_numbers(rows, n_rows, name) for rows, name in zip(pair, names, strict=True)]
    if not sets:
        raise ValueError("`folds` holds no splits. A generator can be used only once.")

    codes, n_pieces = np.zeros(n_rows, dtype=np.intp), 1
    for rows in sets:
        times = np.bincount(rows, minlength=n_rows)
        keys = 2 * codes + (times > 0)
        seen = np.bincount(keys) > 0
        codes, n_pieces = (np.cumsum(seen) - 1)[keys], int(seen.sum())
        if times.max() > 1 or n_pieces > 4 * len(sets):
            # Sets that repeat rows, or overlap at random, are cheaper to read one by one.
            lengths = np.array([*map(len, sets), n_rows])
            pieces = Subsets(
                np.concatenate([*sets, np.arange(n_rows)]), np.cumsum(lengths) - lengths, lengths
            )
            own = list(np.arange(len(lengths))[:, None])
            return Folds(pieces, own[:-1:2], own[1::2], own[-1])
    members = [np.flatnonzero(np.bincount(codes[rows])) for rows in sets]
    return Folds(subsets_by_code(codes, n_pieces), members[::2], members[1::2], np.arange(n_pieces))


def without_unseen_levels(
    folds: Folds, codes: list[Indices], in_use: Indices
) -> tuple[Folds, Indices, int]:
    """Take out of each test set the rows whose level has no row in its training set.

    `codes` number each category's levels, for every row. Also returns the folds that still have a
    test row, and the number of rows taken out.
    """
    counts = np.zeros(len(codes[0]), bool)
    counts[in_use] = True
    splits, scored, n_unseen = [], [], 0
    for fold, pieces in enumerate(folds.test):
        train, test = folds.rows_of(folds.training(fold)), folds.rows_of(pieces)
        seen, trained = np.ones(len(test), bool), train[counts[train]]
        for own in codes:
            seen &= np.bincount(own[trained], minlength=own.max() + 1)[own[test]] > 0
        n_unseen += int(np.count_nonzero(counts[test] & ~seen))
        if (seen & counts[test]).any() or not counts[test].any():
            splits.append((train, test[seen | ~counts[test]]))
            scored.append(fold)
    if not splits:
        raise ValueError(
            "No test row can be scored, as each has a level that its training rows lack. "
            "Drop that categorical column, or shuffle the rows."
        )
    return given_folds(splits, len(counts)) if n_unseen else folds, np.array(scored), n_unseen
