"""Everything that differs from one array library to another.

A `Backend` holds a device: its scope, buffers, transfers and threads. Its `Namespace` holds the
algebra: the standard's functions, a few of them tuned.
"""

from gramfit._devices.base import Backend, Card, compiled, no_gradient
from gramfit._devices.layout import is_row_major, strides_of
from gramfit._devices.memory import run_within_memory
from gramfit._devices.namespace import Namespace
from gramfit._devices.registry import (
    HOST,
    NAMES,
    backend_for_state,
    backend_named,
    backend_of,
    borrower_of,
    can_run,
    namespace_of,
    pickled_by_host,
)
from gramfit._devices.threads import stop_if_abandoned

__all__ = [
    "HOST",
    "NAMES",
    "Backend",
    "Card",
    "Namespace",
    "backend_for_state",
    "backend_named",
    "backend_of",
    "borrower_of",
    "can_run",
    "compiled",
    "is_row_major",
    "namespace_of",
    "no_gradient",
    "pickled_by_host",
    "run_within_memory",
    "stop_if_abandoned",
    "strides_of",
]
