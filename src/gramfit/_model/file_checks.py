"""What a model file must satisfy before anything is built from it."""

import math
import re
from typing import Any

import numpy as np

from gramfit._inputs.frames import LIBRARIES
from gramfit._inputs.limits import MAX_DEGREE, MAX_TERMS
from gramfit._model.fitted import Fitted
from gramfit._passes.records import as_array
from gramfit._status import Method, Status

_LETTERS = dict.fromkeys(("n_obs", "rank", "status", "method", "places"), "iu")
_LETTERS |= dict.fromkeys(("dropped", "aliased", "centred", "empty_levels"), "b")
_MOST_PROBLEMS = 2**32


def require(holds: Any, what: str) -> None:
    """Raise unless something holds."""
    if not holds:
        raise ValueError(f"{what} is not valid")


def _is_count(value: Any, low: float, high: float) -> bool:
    return type(value) is int and low <= value <= high


def _is_list(values: Any, kind: type) -> bool:
    return isinstance(values, list) and all(type(value) is kind for value in values)


def check_header(header: dict[str, Any]) -> None:
    """Check each entry's type and range."""
    n, columns, batch = header["n_columns"], header["columns"], header["batch"]
    require(_is_count(n, 1, MAX_TERMS), "n_columns")
    require(_is_count(header["degree"], 0, MAX_DEGREE), "degree")
    require(_is_list([header["intercept"], header["column"]], bool), "intercept or column")
    require(header["missing"] in ("raise", "omit"), "missing")
    require(_is_list(batch, int) and len(batch) < 32 and min(batch, default=1) > 0, "batch")
    require(
        header["axis"] is None or _is_count(header["axis"], -len(batch) - 1, len(batch)), "axis"
    )
    require(_is_count(header["target_axes"], 0, len(batch)), "target_axes")
    require(all(_is_list(key[:3], str) and len(key) > 2 for key in header["row_keys"]), "row_keys")
    require(header["targets"] is None or _is_list(header["targets"], str), "targets")
    require(_is_list(header["linear"], int), "linear")
    require(all(_is_count(j, 0, n - 1) for j in header["flags"]), "flags")
    require(
        header["kinds"] is None or (_is_list(header["kinds"], str) and len(header["kinds"]) == n),
        "kinds",
    )
    require(_is_list(header["origins"], int) and len(header["origins"]) in (0, n), "origins")
    require(all(abs(day) < 2**40 for day in header["origins"]), "origins")
    require(type(header["y_kind"]) is str and header["y_bits"] in (32, 64), "y_kind or y_bits")
    given, picked, (response, library, keys) = header["given"], header["picked"], header["naming"]
    require(_is_list(given, str) and len(picked) == n * bool(given), "given")
    require(all(_is_count(j, 0, len(given) - 1) for j in picked), "picked")
    require(
        re.fullmatch(
            r"classic|known|Huber|clustered|HC[0-3]|Newey-West, \d+ lags?", header["errors"]
        ),
        "errors",
    )
    require(type(response) is str and library in ("", *LIBRARIES), "naming")
    require(all(_is_list(key[:2], str) and len(key) > 1 for key in keys), "naming")
    require(columns is None or (_is_list(columns, dict) and len(columns) == n), "columns")
    for column in columns or ():
        require(type(column["name"]) is str and type(column["has_baseline"]) is bool, "a column")
        require(column["levels"] is None or _is_list(column["levels"], str), "a column's levels")


def check_products(products: list[tuple[int, ...]], n_features: int) -> None:
    """Check that chosen terms are distinct, and hold their divisors."""
    known = {*products, *((j,) for j in range(n_features))}
    require(len(known) == len(products) + n_features, "products")
    for term in products:
        require(
            1 < len(term) <= MAX_DEGREE
            and _is_list(list(term), int)
            and list(term) == sorted(term),
            "a product",
        )
        require(all(term[:k] + term[k + 1 :] in known for k in range(len(term))), "a product")


def check_arrays(fitted: Fitted, arrays: dict[str, Any]) -> None:
    """Check the arrays' types, shapes and codes against what the header describes."""
    basis, count, schema = fitted.basis, math.prod(fitted.batch), fitted.schema
    size, n_crossed = (basis.size,), len(basis.crossed)
    leads: dict[str, tuple[int, ...]] = dict.fromkeys(("center", "scale"), (basis.n_features,))
    leads |= dict.fromkeys(("coef", "dropped", "aliased", "blind", "unestimable"), size)
    leads |= dict.fromkeys(("nodes", "stretch"), (basis.degree, n_crossed))
    leads |= {"mixing": (n_crossed, n_crossed), "fold": size * 2}
    leads["empty_levels"] = (sum(len(column.levels or ()) for column in schema.columns or ()),)
    leads["whitener"] = (max((*arrays["whitener"].shape[:1], 1)), *size)
    leads["sandwich"] = leads["whitener"]
    if (places := fitted.term_indices) is not None:
        require(places.ndim == 1 and places.dtype.kind == "i", "places")
        require(len(set(places) & set(range(1, 1 + basis.n_terms))) == len(places), "places")
    leads["user_coef"] = leads["constrained_coef"] = (basis.n_terms,)
    leads["bounds"] = leads["log_weights"] = (2,)
    if fitted.previous is not None:
        previous = as_array(fitted.previous)
        require(
            previous.shape == fitted.batch[-1:]
            and previous.dtype.kind == "i"
            and fitted.groups is None,
            "previous",
        )
        require(((previous >= -1) & (previous < len(previous))).all(), "previous")
    require(
        fitted.clipped_row_hashes is None
        or (fitted.clipped_row_hashes.ndim, fitted.clipped_row_hashes.dtype) == (1, np.uint64),
        "strays",
    )
    for _, labels, codes in fitted.row_keys:
        require(fitted.previous is not None and codes.shape == fitted.batch[-1:], "row_keys")
        require(codes.dtype.kind == "i" and labels.ndim == 1, "row_keys")
        require(codes.min() >= -1 and codes.max() < len(labels), "row_keys")
    leads["costs"] = np.shape(fitted.costs)[:1]
    for name, array in arrays.items():
        if name not in ("groups", "places", "previous", "strays") and not name.startswith(
            ("coord_", "row_")
        ):
            shapes = [(*leads.get(name, ()), n) for n in (1, count)]
            require(array.shape in shapes, f"{name} has shape {array.shape}, which")
            require(array.dtype.kind in _LETTERS.get(name, "f"), f"the type of {name}")
    require(
        basis.size
        and (arrays["coef"].shape[-1] == count or (not basis.degree and count < _MOST_PROBLEMS)),
        "batch",
    )
    require(np.isin(arrays["status"], list(Status)).all(), "status")
    require(np.isin(arrays["method"], list(Method)).all(), "method")
    require(
        arrays["n_obs"].min() >= 0
        and 0 <= arrays["rank"].min() <= arrays["rank"].max() <= basis.size,
        "n_obs or rank",
    )

    batch = fitted.batch
    if fitted.groups is not None:
        require(batch and fitted.groups.shape == batch[-1:], "groups")
        batch = batch[:-1]
    axis = fitted.layout.axis
    require(axis is None or -len(batch) - 1 <= axis <= len(batch), "axis")
    require(fitted.targets is None or len(fitted.targets) in (1, *batch), "targets")
    if dims := fitted.dims:
        require(
            dims.rows in dims.order and len(set(dims.order)) == len(dims.order) == len(batch) + 1,
            "dims",
        )
        require(dims.layout == fitted.layout, "axis")
        lengths = dict(zip(dims.batch, batch, strict=True))
        for along, values in dims.coords.values():
            require(values.shape == tuple(lengths[dim] for dim in along), "a coordinate")
