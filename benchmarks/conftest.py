"""Ends a benchmark run with one table of ratios."""

import json

import pytest

from benchmarks import measure
from benchmarks.measure import OURS, duration, fastest, table

_RESULTS = pytest.StashKey[dict]()


@pytest.fixture(scope="session")
def results(pytestconfig):
    """Maps each job's label to its rows, its target, its peers and everyone's timings."""
    return pytestconfig.stash.setdefault(_RESULTS, {})


def _ratio_row(label, job):
    ours, (name, peer) = job["timings"][OURS], fastest(job["timings"], job["peers"])
    ratio, target = peer.seconds / ours.seconds, job["target"]
    return [
        label,
        f"{duration(ours.seconds)} ({ours.error:.0e})",
        f"{job['rows'] / ours.seconds / 1e6:.3g}",
        " / ".join("-" if t.megabytes is None else f"{t.megabytes:.0f}" for t in (ours, peer)),
        f"{name}: {duration(peer.seconds)} ({peer.error:.0e})",
        f"{ratio:.3g}x",
        "" if target is None else f"{target}x" + " **missed**" * (ratio < target),
    ]


def pytest_terminal_summary(terminalreporter, config):
    jobs = {
        label: job
        for label, job in config.stash.get(_RESULTS, {}).items()
        if OURS in job["timings"] and set(job["peers"]) & set(job["timings"])
    }
    if not jobs:
        return
    header = [
        "Work",
        "gramfit (error)",
        "M rows/s",
        "Peak MB, ours / peer",
        "Fastest peer (error)",
        "Ratio",
        "Target",
    ]
    text = f"{measure.machine()}\n\n{table(header, [_ratio_row(*item) for item in jobs.items()])}"
    path = measure.save("targets.md", text)
    everything = {
        label: {name: vars(t) for name, t in job["timings"].items()} for label, job in jobs.items()
    }
    measure.save("targets.json", json.dumps(everything, indent=1))
    terminalreporter.section(f"ratios, also in {path}")
    terminalreporter.write_line(text)
