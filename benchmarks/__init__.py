"""Benchmarks. `docs/benchmarks.md` says how to run them."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# A plain checkout runs without being installed.
sys.path.insert(0, str(ROOT / "src"))
# JAX would otherwise take most of a card's memory for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
