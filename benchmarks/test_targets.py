"""Times each job beside its peers. Only the answers are asserted, never the times."""

import pytest

from benchmarks import measure
from benchmarks.measure import OURS, Timing
from benchmarks.targets import TARGETS


@pytest.mark.parametrize("key", TARGETS)
def test_job(benchmark, results, key):
    target, build = TARGETS[key]
    work, timings = build(), {}
    for name, function in work.contestants.items():
        run = measure.synchronized(function)
        if name == OURS:
            _, seconds = measure.warm_up(run)
            answer = benchmark.pedantic(run, rounds=measure.rounds_for(seconds))
            seconds = benchmark.stats.stats.min
        else:
            answer, seconds = measure.best_time(function)
        error, answer = work.verify(name, answer), None
        timings[name] = Timing(seconds, error, measure.peak_megabytes(run) if seconds < 3 else None)
    name, peer = measure.fastest(timings, work.peers)
    results[key] = {
        "label": work.label,
        "rows per second": work.rows / timings[OURS].seconds,
        "fastest peer": name,
        "ratio": peer.seconds / timings[OURS].seconds,
        "target": target,
        "timings": {name: vars(timing) for name, timing in timings.items()},
    }
    benchmark.extra_info.update(results[key])
