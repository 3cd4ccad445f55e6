"""The other ways to do each job, at their best settings. Only those installed are offered."""

import functools
import importlib

from benchmarks.devices import place
from benchmarks.work import Skipped


def lazily(backend, *arrays):
    """Move a peer's inputs in its untimed first run, so that a skipped peer costs nothing."""
    return functools.cache(lambda: [place(array, backend) for array in arrays])


def on_each_library(name, function, card, *arrays):
    """Return `function(*arrays, xp=library)` as a peer in each of a card's array libraries."""

    def using(backend):
        inputs, xp = lazily(backend, *arrays), importlib.import_module(backend.split(":")[0])
        return lambda: function(*inputs(), xp=xp)

    libraries = {card.library: card.arrays, "torch": card.torch}
    return {
        card.named(f"{library} {name}"): using(way) for library, way in libraries.items() if way
    }


def if_room(peers, device, n_bytes):
    """Skip peers whose arrays would take over half of the free memory."""
    if n_bytes <= device.free_bytes() / 2:
        return peers
    return dict.fromkeys(peers, Skipped(f"it would need {n_bytes / 1e9:,.1f} GB"))
