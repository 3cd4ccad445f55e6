"""Bringing the contents of older model files up to the present format."""

from typing import Any

import numpy as np

from gramfit._devices import HOST
from gramfit._inputs.kinds import UNKNOWN
from gramfit._model.fitted import Fitted
from gramfit._solvers.design import Design, empty_features, terms_holding, with_baseline
from gramfit._status import Method


def add_version_2_entries(header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Version 1 recorded neither its columns' kinds, nor the method, nor the weights."""
    header.update(flags=[], kinds=None, origins=[], y_kind=UNKNOWN, y_bits=32, dims=None)
    header["columns"] = header["columns"] and [
        c | {"has_baseline": True} for c in header["columns"]
    ]
    arrays["method"] = np.array([Method.UNKNOWN], dtype=np.int8)
    arrays["log_weights"] = np.array([np.nan])


def add_version_3_entries(arrays: dict[str, Any]) -> None:
    """Version 2 did not record whether weights were equal. Any but ones count as unequal."""
    if "lacking" in arrays:
        arrays["empty_levels"] = arrays.pop("lacking")
    if (logs := arrays.get("log_weights")) is not None:
        arrays["log_weights"] = np.stack([logs, np.where(np.abs(logs) > 0, np.inf, logs)])


def with_own_baselines(fitted: Fitted) -> Fitted:
    """Move the baselines of a version 2 file, as that release did whenever it read a result.

    A problem with no rows of a first level had its last level's terms dropped as dependent.
    """
    solution, basis, empty = fitted.solution, fitted.basis, fitted.solution.empty_levels
    if empty is None or solution.collinear.dropped is None:
        return fitted
    design, first = (
        Design(basis, fitted.term_indices, fitted.schema.categories),
        int(not basis.intercept),
    )
    shape = (1 + basis.n_terms, max(empty.shape[-1], solution.collinear.dropped.shape[-1]))
    as_solved = np.broadcast_to(np.pad(solution.collinear.dropped, [(first, 0), (0, 0)]), shape)
    empty, dropped = np.broadcast_to(empty, (len(empty), shape[1])), as_solved.copy()
    absent = terms_holding(empty_features(empty, design.categories, basis.n_features), basis)
    for category in design.categories:
        present, own = ~category.indicated(empty), category.own_baseline(empty)
        lacks_first = empty[category.levels.start]
        families, has_moved = list(design.families(category)), np.zeros(shape[1], bool)
        for k, family in enumerate(families):
            terms, total = family.terms, family.total
            if not category.has_baseline and (k == 0 or design.fitted[terms[0]]):
                continue
            reported = terms[int(not category.has_baseline) :]
            if not (len(total) and design.fitted[[*reported, *total]].all()):
                continue
            is_done = (as_solved[terms] & own).any(axis=0) & lacks_first
            dropped[terms] &= ~(own & is_done)
            moved = lacks_first & ((dropped[terms] & present).sum(axis=0) == 1) & ~is_done
            moved &= ~(as_solved[total] & ~absent[total]).any(axis=0)
            if moved.any():
                solution = with_baseline(solution, family, own & moved, present, basis, HOST)
                dropped[terms] &= ~moved
                has_moved |= moved
        # About a centre, the terms that were not chosen have coefficients, which move as well.
        for family in families if has_moved.any() else ():
            if not design.fitted[family.terms].any():
                solution = with_baseline(solution, family, own & has_moved, present, basis, HOST)
    return fitted._replace(
        solution=solution._replace(
            collinear=solution.collinear._replace(dropped=(dropped & ~absent)[first:])
        )
    )
