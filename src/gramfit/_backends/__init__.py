"""Everything that differs from one array library to another."""

from gramfit._backends.base import Backend, kernel
from gramfit._backends.device_memory import run_within_memory
from gramfit._backends.registry import (
    HOST,
    NAMES,
    backend_named,
    backend_of,
    can_run,
    pickled_by_host,
)
from gramfit._backends.threads import stop_if_abandoned

__all__ = [
    "HOST",
    "NAMES",
    "Backend",
    "backend_named",
    "backend_of",
    "can_run",
    "kernel",
    "pickled_by_host",
    "run_within_memory",
    "stop_if_abandoned",
]
