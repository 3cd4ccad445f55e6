"""Model files: a versioned `.npz` of plain arrays. `docs/file-format.md` gives the format."""

import functools
import json
import os
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gramfit._basis.fitted import BasisTransform
from gramfit._basis.terms import basis_for, basis_of
from gramfit._devices import HOST
from gramfit._inputs.coordinates import Dims
from gramfit._inputs.kinds import Response
from gramfit._inputs.naming import Naming
from gramfit._inputs.row_keys import RowKey
from gramfit._inputs.schema import Column, Schema
from gramfit._inputs.shapes import Layout
from gramfit._model.archive import read_array, write_archive
from gramfit._model.file_checks import check_arrays, check_header, check_products, require
from gramfit._model.fitted import Fitted
from gramfit._model.migrations import (
    add_version_2_entries,
    add_version_3_entries,
    with_own_baselines,
)
from gramfit._passes.records import as_array
from gramfit._solvers.solution import (
    Collinearity,
    Outliers,
    RobustErrors,
    Solution,
    UserCoefficients,
)
from gramfit._sums.scaling import Scaling

FORMAT = "gramfit-model"
VERSION = 3

# These names are the format. They stay as they are if the engine's fields are renamed.
_SCALING = ("center", "y_center", "scale", "y_scale", "w_scale")
_SHAPE = ("mixing", "nodes", "stretch")
_SOLUTION: tuple[str, ...] = ("coef", "whitener", "rss", "tss", "n_obs", "rank", "status", "method")
_SOLUTION += ("centred", "log_weights", "empty_levels")
_COLLINEAR = ("dropped", "fold", "blind", "aliased")
_ROBUST = ("sandwich", "unestimable", "n_clusters")
_OUTLIERS = ("robust_scale", "bounds", "tags")
_EXACT = ("user_coef", "constrained_coef")
_EXTRAS = ("ridge", "lasso", "groups", "costs", "places", "previous", "strays")
_FIELDS = {
    "whitener": "inv_cholesky",
    "fold": "alias_map",
    "blind": "null_vector",
    "tags": "problem_ids",
    "places": "term_indices",
    "strays": "clipped_row_hashes",
}
"""The fields whose names differ from those of their entries."""
# A file that was compressed afterwards may hold this many times its size.
_MOST_COMPRESSION = 1100
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError)
_DAMAGE_TO_VALUES = (LookupError, TypeError, ValueError, SyntaxError)


_DEFAULTS: dict[str, Any] = {
    "products": [],
    "given": [],
    "picked": [],
    "errors": "classic",
    "naming": ["", "", []],
}
_DEFAULTS |= {"target_axes": 0, "row_keys": []}
"""Entries that a header may leave out."""


def _dims_entries(dims: Dims | None) -> tuple[Any, dict[str, Any]]:
    if dims is None:
        return None, {}
    coords = {str(name): along for name, (along, _) in dims.coords.items()}
    arrays = {
        f"coord_{k}": values.astype(str) if values.dtype.hasobject else values
        for k, values in enumerate(np.asarray(values) for _, values in dims.coords.values())
    }
    return dims._asdict() | {"coords": coords}, arrays


def write_model(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    """Write a model atomically."""
    fitted = fitted.on(HOST)
    basis, solution, schema = fitted.basis, fitted.solution, fitted.schema
    owners = [
        (solution.scaling, _SCALING),
        (solution.scaling.shape, _SHAPE),
        (solution, _SOLUTION),
        (solution.collinear, _COLLINEAR),
        (solution.robust, _ROBUST),
        (solution.outliers, _OUTLIERS),
        (solution.exact, _EXACT),
        (fitted, _EXTRAS),
    ]
    arrays = {
        name: getattr(owner, _FIELDS.get(name, name)) for owner, names in owners for name in names
    }
    arrays["previous"] = None if fitted.previous is None else as_array(fitted.previous)
    dims, coords = _dims_entries(fitted.dims)
    arrays = {name: array for name, array in arrays.items() if array is not None} | coords
    for k, key in enumerate(fitted.row_keys):
        arrays[f"row_labels_{k}"], arrays[f"row_codes_{k}"] = key.coded()
    header = {
        "format": FORMAT,
        "version": VERSION,
        "arrays": list(arrays),
        "degree": basis.degree,
        "intercept": basis.intercept,
        "linear": basis.uncrossed.tolist(),
        "flags": schema.booleans,
        "products": basis.chosen,
        "given": schema.given,
        "picked": schema.picked,
        "errors": fitted.errors,
        "naming": fitted.naming,
        "n_columns": schema.n_columns,
        "columns": schema.columns
        and [
            {"name": c.name, "levels": c.levels, "has_baseline": c.has_baseline}
            for c in schema.columns
        ],
        "kinds": schema.kinds,
        "origins": schema.origins,
        "y_kind": fitted.response.kind,
        "y_bits": fitted.response.bits,
        "batch": fitted.batch,
        "axis": fitted.layout.axis,
        "column": fitted.layout.column,
        "target_axes": fitted.layout.target_axes,
        "dims": dims,
        "row_keys": [key.kind for key in fitted.row_keys],
        "missing": "omit" if fitted.omit else "raise",
        "targets": fitted.targets,
    }
    write_archive(path, {"header": json.dumps(header), **arrays})


def _optional(names: Any) -> Any:
    return None if names is None else tuple(names)


def _read_dims(entry: Any, arrays: dict[str, Any]) -> Dims | None:
    if entry is None:
        return None
    coords = {
        name: (tuple(along), arrays[f"coord_{k}"])
        for k, (name, along) in enumerate(dict(entry["coords"]).items())
    }
    return Dims(tuple(entry["order"]), entry["rows"], coords, entry["features"])


def _rebuild(header: dict[str, Any], arrays: dict[str, Any]) -> Fitted:
    require(header["version"] in range(1, VERSION + 1), "version")
    if header["version"] < 2:
        add_version_2_entries(header, arrays)
    if header["version"] < 3:
        add_version_3_entries(arrays)
    header = _DEFAULTS | header
    check_header(header)
    columns = header["columns"] and tuple(
        Column(c["name"], _optional(c["levels"]), (), c["has_baseline"]) for c in header["columns"]
    )
    schema = Schema(
        header["n_columns"],
        columns,
        tuple(header["flags"]),
        _optional(header["kinds"]),
        tuple(header["origins"]),
        tuple(header["given"]),
        tuple(header["picked"]),
    )
    require(not header["degree"] or arrays["center"].shape[:1] == (schema.n_features,), "n_columns")
    require(set(header["linear"]) <= set(range(schema.n_features)), "linear")
    basis = basis_for(
        schema.n_features,
        header["degree"],
        tuple(header["linear"]),
        header["intercept"],
        schema.boolean_features,
    )
    if header["products"]:
        check_products(products := [*map(tuple, header["products"])], schema.n_features)
        basis = basis_of(schema.n_features, products, header["intercept"])

    def fields(names: tuple[str, ...]) -> dict[str, Any]:
        return {_FIELDS.get(name, name): arrays[name] for name in names if name in arrays}

    scaling = Scaling(**fields(_SCALING), shape=BasisTransform(**fields(_SHAPE)))
    solution = Solution(
        scaling,
        **fields(_SOLUTION),
        collinear=Collinearity(**fields(_COLLINEAR)),
        robust=RobustErrors(**fields(_ROBUST)),
        outliers=Outliers(**fields(_OUTLIERS)),
        exact=UserCoefficients(**fields(_EXACT)),
    )
    fitted = Fitted(
        HOST,
        solution,
        basis,
        schema,
        tuple(header["batch"]),
        Layout(header["axis"], header["column"], header["target_axes"]),
        header["missing"] == "omit",
        targets=_optional(header["targets"]),
        response=Response(header["y_kind"], header["y_bits"]),
        dims=_read_dims(header["dims"], arrays),
        errors=header["errors"],
        naming=Naming(*header["naming"]),
        row_keys=tuple(
            RowKey(kind, arrays[f"row_labels_{k}"], arrays[f"row_codes_{k}"])
            for k, kind in enumerate(header["row_keys"])
        ),
        **fields(_EXTRAS),
    )
    check_arrays(fitted, arrays)
    with HOST.scope():
        return with_own_baselines(fitted) if header["version"] < 3 else fitted


def read_model(path: str | os.PathLike[str]) -> Fitted:
    """Read a model onto the host."""
    problem = f"{path} is not a gramfit model file. `gf.load` reads what `model.save` wrote."
    with Path(path).open("rb") as file:
        most_bytes = _MOST_COMPRESSION * os.fstat(file.fileno()).st_size
        try:
            with zipfile.ZipFile(file) as archive:
                read = functools.partial(read_array, archive, most_bytes=most_bytes)
                header = (
                    json.loads(read("header").item())
                    if "header.npy" in archive.namelist()
                    else None
                )
                if isinstance(header, dict) and header.get("format") == FORMAT:
                    if header["version"] <= VERSION:
                        return _rebuild(
                            header, {name: read(name) for name in set(header["arrays"])}
                        )
                    problem = (
                        f"{path} has format version {header['version']}, which is newer than "
                        f"this gramfit's {VERSION}. Upgrade gramfit to read it."
                    )
        except (*_DAMAGE, *_DAMAGE_TO_VALUES) as error:
            problem = f"{path} is truncated, damaged or not a gramfit model file ({error})."
    raise ValueError(problem)
