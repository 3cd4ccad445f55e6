"""How large a block may be on a GPU, and what happens when one does not fit."""

from collections.abc import Callable

from gramfit._devices.base import Backend, no_gradient

# 512 MB of float64: launches cost under 1% of a pass, and 32-bit indices cannot overflow.
_LARGEST_TILE = 2**26
_SMALLEST_TILE = 2**14
# A block, its copies inside products, and room for the results.
_TILES_IN_FREE_MEMORY = 12


def tile_elements_for(free_bytes: int) -> int:
    """Return the number of float64 values in a block, given the device's free memory."""
    return max(_SMALLEST_TILE, min(_LARGEST_TILE, free_bytes // 8 // _TILES_IN_FREE_MEMORY))


def run_within_memory[Result](
    bk: Backend,
    job: Callable[[Backend], Result],
    size: int | None = 0,
    *,
    refuse_gradient: str = "",
) -> Result:
    """Run `job` in the backend's scope, again with smaller blocks each time memory runs out.

    `size` is that of the matrices that it factors. A job that cannot carry a gradient gives its
    name as `refuse_gradient`.
    """
    if refuse_gradient and bk.tracks_gradient:
        raise no_gradient(refuse_gradient)
    while True:
        try:
            with bk.scope(size):
                return job(bk)
        except Exception as error:
            if not bk.is_out_of_memory(error):
                raise
            if bk.tile_elements <= _SMALLEST_TILE:
                raise MemoryError(
                    f"{bk.place} is out of memory, even with blocks of "
                    f"{bk.tile_elements:,} values. Free some of it, fit fewer problems or terms "
                    "in one call, or keep the data on the host and pass `backend=`."
                ) from error
        # Outside the handler, whose traceback would keep the failed blocks alive.
        bk = bk.shrunk()
