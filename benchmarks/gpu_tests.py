"""The test suite's GPU cases, run from a plain checkout."""

import os
import subprocess
import sys

from benchmarks import ROOT
from benchmarks.devices import installed


def gpu_tests_pass(backends, seconds):
    """Run the tests. A file that needs an absent package is skipped, and pytest names it."""
    command = [sys.executable, "-m", "pytest", "-q", "--backends", ",".join(backends)]
    command += ["-k", "cupy or cuda", "--skip-uninstalled", "--every-case"]
    if installed("xdist"):
        command += ["-n", str(min(8, os.cpu_count()))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        return subprocess.run(command, cwd=ROOT, env=environment, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests did not finish in {seconds:.0f} s.")
        return False
