"""The GPU's tests and benchmarks, within eight minutes, from a plain checkout.

python -m benchmarks.gpu             needs a GPU, and fails without one
python -m benchmarks.gpu --rehearse  runs the same benchmark code, small, on the CPU
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS_IN_ALL = 470
SECONDS_FOR_TESTS = 240


def run_tests(backends):
    """Run the tests that take a backend, leaving out files whose packages are absent."""
    files = []
    for path in sorted((ROOT / "tests").glob("test_*.py")):
        imports = set(re.findall(r"^(?:import|from) (\w+)", path.read_text("utf-8"), re.MULTILINE))
        if absent := [name for name in imports - {"support"} if not importlib.util.find_spec(name)]:
            print(f"Leaving out {path.name}, which needs {', '.join(absent)}")
        else:
            files.append(str(path))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--backends",
        ",".join(backends),
        "-k",
        "cupy or cuda",
    ]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(4, os.cpu_count()))]
    path = os.pathsep.join([str(ROOT / "src"), *sys.path])
    try:
        done = subprocess.run(
            [*command, *files],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path},
            timeout=SECONDS_FOR_TESTS,
        )
    except subprocess.TimeoutExpired:
        print(f"The tests did not finish in {SECONDS_FOR_TESTS} s.")
        return False
    return done.returncode == 0


def main():
    deadline = time.monotonic() + SECONDS_IN_ALL
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    sys.path.insert(0, str(ROOT / "src"))
    # JAX would otherwise take most of the card's memory for itself.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    from benchmarks.gpu_workloads import Card, report
    from gramfit._backends import can_run

    if not (rehearse or can_run("cupy")):
        sys.exit(
            "CuPy finds no GPU. Install the `cuda12` or `cuda13` extra on a machine that has one."
        )
    card = Card(rehearse)
    tests_pass = rehearse or run_tests(["cupy", *["torch:cuda"] * (card.torch_device == "cuda")])
    sys.exit(0 if report(card, deadline) and tests_pass else 1)


if __name__ == "__main__":
    main()
