"""Model files: a versioned `.npz` of plain arrays. `docs/saved-models.md` gives the format."""

import json
import math
import os
import secrets
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from gramfit._basis.fitted import Shape
from gramfit._basis.terms import basis_for
from gramfit._devices import HOST
from gramfit._inputs.limits import check_terms
from gramfit._inputs.schema import Column, Schema
from gramfit._inputs.shapes import Layout
from gramfit._model.fitted import Fitted
from gramfit._solvers.solution import Solution
from gramfit._status import Method
from gramfit._sums.scaling import Scaling

FORMAT = "gramfit-model"
VERSION = 2

# These names are the format. They stay as they are if the engine's fields are renamed.
_SCALING = ("center", "y_center", "scale", "y_scale", "w_scale")
_SHAPE = ("mixing", "nodes", "stretch")
_SOLUTION: tuple[str, ...] = ("coef", "whitener", "rss", "tss", "n_obs", "rank", "status", "method")
_SOLUTION += ("dropped", "fold", "aliased", "blind")
_EXTRAS = ("ridge", "groups", "costs")


def _owners(solution: Solution) -> list[tuple[Any, tuple[str, ...]]]:
    return [(solution.scaling, _SCALING), (solution.scaling.shape, _SHAPE), (solution, _SOLUTION)]


def _from_version_1(header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Version 1 had no boolean columns, and did not record the method."""
    header["flags"], arrays["method"] = [], np.array([Method.UNKNOWN], dtype=np.int8)


# Each brings a file of its version up to the next.
_MIGRATIONS = {1: _from_version_1}


def write_model(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    """Write a model, so that `path` holds either its old content or the whole of the new."""
    fitted = fitted.on(HOST)
    basis, solution = fitted.basis, fitted.solution
    owners = (*_owners(solution), (fitted, _EXTRAS))
    arrays = {name: getattr(owner, name) for owner, names in owners for name in names}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "arrays": list(arrays),
        "degree": basis.degree,
        "intercept": basis.intercept,
        "linear": basis.uncrossed.tolist(),
        "flags": fitted.schema.flags,
        "n_columns": fitted.schema.n_columns,
        "columns": fitted.schema.columns
        and [{"name": column.name, "levels": column.levels} for column in fitted.schema.columns],
        "batch": fitted.batch,
        "axis": fitted.layout.axis,
        "column": fitted.layout.column,
        "missing": "omit" if fitted.omit else "raise",
        "targets": fitted.targets,
    }
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, header=json.dumps(header), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _check_shapes(fitted: Fitted) -> None:
    solution, count = fitted.solution, math.prod(fitted.batch)
    features, size = (fitted.basis.n_features,), (fitted.basis.size,)
    leads: dict[str, tuple[int, ...]] = dict.fromkeys(("center", "scale"), features)
    leads |= dict.fromkeys(("coef", "dropped", "aliased", "blind"), size)
    n_crossed = len(fitted.basis.crossed)
    leads |= dict.fromkeys(("nodes", "stretch"), (fitted.basis.degree, n_crossed))
    leads |= {"mixing": (n_crossed, n_crossed), "fold": size * 2}
    leads["whitener"] = (solution.whitener.shape[0], *size)
    for owner, names in _owners(solution):
        for name in names:
            array = getattr(owner, name)
            if array is not None and array.shape not in [
                (*leads.get(name, ()), n) for n in (1, count)
            ]:
                raise ValueError(f"{name} has shape {array.shape}")


def _rebuild(header: dict[str, Any], arrays: dict[str, Any]) -> Fitted:
    for version in range(header["version"], VERSION):
        _MIGRATIONS[version](header, arrays)

    def optional(names: Any) -> Any:
        return None if names is None else tuple(names)

    columns = header["columns"] and tuple(
        Column(column["name"], optional(column["levels"])) for column in header["columns"]
    )
    schema = Schema(header["n_columns"], columns, tuple(header["flags"]))
    basis = basis_for(
        schema.n_features,
        header["degree"],
        tuple(header["linear"]),
        header["intercept"],
        schema.flag_features,
    )
    check_terms(basis)

    def fields(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: arrays[name] for name in names if name in arrays}

    solution = Solution(
        Scaling(**fields(_SCALING), shape=Shape(**fields(_SHAPE))), **fields(_SOLUTION)
    )
    fitted = Fitted(
        HOST,
        solution,
        basis,
        schema,
        tuple(header["batch"]),
        Layout(header["axis"], header["column"]),
        header["missing"] == "omit",
        targets=optional(header["targets"]),
        **{name: arrays.get(name) for name in _EXTRAS},
    )
    _check_shapes(fitted)
    return fitted


def read_model(path: str | os.PathLike[str]) -> Fitted:
    """Read a model onto the host."""
    foreign = f"{path} is not a gramfit model file. `gf.load` reads what `model.save` wrote."
    with Path(path).open("rb") as file:
        try:
            if file.read(2) != b"PK":
                raise ValueError("it is no zip archive")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item()) if "header" in archive else None
                if not isinstance(header, dict) or header.get("format") != FORMAT:
                    problem = foreign
                elif header["version"] > VERSION:
                    problem = (
                        f"{path} has format version {header['version']}, which is newer than "
                        f"this gramfit's {VERSION}. Upgrade gramfit to read it."
                    )
                else:
                    return _rebuild(header, {name: archive[name] for name in header["arrays"]})
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError, OSError) as error:
            problem = f"{path} is truncated, damaged or not a gramfit model file ({error})."
    raise ValueError(problem)
