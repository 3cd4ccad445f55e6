"""Ends a benchmark run with one table of ratios."""

import json

import pytest

from benchmarks import measure
from benchmarks.measure import OURS, duration

_RESULTS = pytest.StashKey[dict]()
_HEADER = [
    "Work",
    "gramfit (error)",
    "M rows/s",
    "Peak MB, ours / peer",
    "Fastest peer (error)",
    "Ratio",
    "Target",
]


@pytest.fixture(scope="session")
def results(pytestconfig):
    return pytestconfig.stash.setdefault(_RESULTS, {})


def _row(job):
    ours, peer = job["timings"][OURS], job["timings"][job["fastest peer"]]
    ratio, target = job["ratio"], job["target"]
    return [
        job["label"],
        f"{duration(ours['seconds'])} ({ours['error']:.0e})",
        f"{job['rows per second'] / 1e6:.3g}",
        " / ".join(
            "-" if t["megabytes"] is None else f"{t['megabytes']:.0f}" for t in (ours, peer)
        ),
        f"{job['fastest peer']}: {duration(peer['seconds'])} ({peer['error']:.0e})",
        f"{ratio:.3g}x",
        "" if target is None else f"{target}x" + " **missed**" * (ratio < target),
    ]


def pytest_terminal_summary(terminalreporter, config):
    if not (jobs := config.stash.get(_RESULTS, {})):
        return
    others = [
        [
            job["label"],
            name,
            duration(t["seconds"]),
            f"{t['error']:.0e}",
            f"{t['seconds'] / job['timings'][OURS]['seconds']:.3g}x",
        ]
        for job in jobs.values()
        for name, t in job["timings"].items()
        if name not in (OURS, job["fastest peer"])
    ]
    text = "\n\n".join(
        [
            measure.table(["Work", "Other contestant", "Time", "Error", "Over ours"], others),
            measure.machine(),
            measure.table(_HEADER, [_row(job) for job in jobs.values()]),
        ]
    )
    measure.save("targets.json", json.dumps(jobs, indent=1))
    terminalreporter.section(f"ratios, also in {measure.save('targets.md', text)}")
    terminalreporter.write_line(text)
