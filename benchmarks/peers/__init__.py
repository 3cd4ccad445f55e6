"""The other ways to do each job, at their best settings. Only those installed are offered."""

import functools

from benchmarks.devices import place
from benchmarks.work import Skipped


def lazily(backend, *arrays):
    """Move a peer's inputs in its untimed first run, so that a skipped peer costs nothing."""
    return functools.cache(lambda: [place(array, backend) for array in arrays])


def if_room(peers, device, n_bytes):
    """Skip peers whose arrays would take over half of the free memory."""
    if n_bytes <= device.free_bytes() / 2:
        return peers
    return dict.fromkeys(peers, Skipped(f"it would need {n_bytes / 1e9:,.1f} GB"))
