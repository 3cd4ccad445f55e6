"""The `.npz` container of a model file. Nothing is allocated that the file does not hold."""

import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def write_archive(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Write arrays, so that `path` holds either its old content or the whole of the new."""
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def read_array(archive: zipfile.ZipFile, name: str, most_bytes: int) -> Any:
    """Read one entry, having checked the size that it declares."""
    info = archive.getinfo(f"{name}.npy")
    with archive.open(info) as entry:
        is_short = np.lib.format.read_magic(entry) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(entry)
        size = math.prod(shape) * max(dtype.itemsize, 1)
        if size > most_bytes or math.prod(shape) * dtype.itemsize != info.file_size - entry.tell():
            raise ValueError(f"{name} declares the shape {shape}, which it does not hold")
        entry.seek(0)
        return np.lib.format.read_array(entry, allow_pickle=False)
