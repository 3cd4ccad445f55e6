"""Arrays that live in a file, as zarr's, h5py's and netCDF4's do, and those that Dask holds."""

import math
from importlib.util import find_spec

import numpy as np

from gramfit._inputs.arrays import is_dask, is_dataset, is_labelled, is_stored
from gramfit._types import Data

_BLOCK_BYTES = 2**23
# An array of a few blocks is read whole, which is quicker and allows more passes.
_MOST_READ_WHOLE = 4 * _BLOCK_BYTES


def is_lazy(data: Data) -> bool:
    """Tell whether an argument is a Dask array, bare or in a DataArray."""
    if is_labelled(data):
        return not is_dataset(data) and data.chunks is not None and is_dask(data.data)
    return data is not None and is_dask(data)


def in_blocks(data: Data) -> Data:
    """Return a large array in a file as a Dask array, if Dask is installed. Others pass through."""
    if (
        not is_stored(data)
        or math.prod(data.shape) * 8 <= _MOST_READ_WHOLE
        or not find_spec("dask")
    ):
        return data
    import dask.array as da

    stored = data.chunking() if hasattr(data, "chunking") else data.chunks
    previous = tuple(stored) if isinstance(stored, list | tuple) else (1, *data.shape[1:])
    # The type of a block may differ from that in the file, which a reader can unpack.
    first = data[(slice(0, 1),) * len(data.shape)]
    chunks = da.core.normalize_chunks("auto", data.shape, _BLOCK_BYTES, np.float64, previous)
    return da.from_array(data, chunks, name=False, lock=True, asarray=False, meta=np.asarray(first))
