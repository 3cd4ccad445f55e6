"""The test suite's GPU cases, run from a plain checkout."""

import os
import re
import subprocess
import sys

from benchmarks import ROOT
from benchmarks.devices import installed


def _runnable_files():
    for path in sorted((ROOT / "tests").rglob("test_*.py")):
        imports = set(re.findall(r"^(?:import|from) (\w+)", path.read_text("utf-8"), re.MULTILINE))
        if absent := [name for name in imports - {"support"} if not installed(name)]:
            print(f"Leaving out {path.name}, which needs {', '.join(absent)}")
        else:
            yield str(path)


def gpu_tests_pass(backends, seconds):
    command = [sys.executable, "-m", "pytest", "-q", "--backends", ",".join(backends)]
    command += ["-k", "cupy or cuda", *_runnable_files()]
    if installed("xdist"):
        command += ["-n", str(min(4, os.cpu_count()))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        return subprocess.run(command, cwd=ROOT, env=environment, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests did not finish in {seconds} s.")
        return False
