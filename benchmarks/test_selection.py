"""Times each job beside its peers. Only the answers are asserted, never the times."""

import pytest

from benchmarks import measure, report
from benchmarks.race import race


def test_job(benchmark, results, job):
    def our_timer(function):
        if benchmark.disabled:
            return benchmark(measure.best_time, function, 0)
        run = measure.synchronized(function)
        answer = benchmark.pedantic(run, rounds=measure.warm_up(run, 0.5))
        return answer, benchmark.stats.stats.min

    result = race(job, our_timer=our_timer)
    results.append(result)
    benchmark.extra_info["contestants"] = list(report.records(result))
    assert result.failures(of_peers=True) == []
    if not result.ours.seconds:
        pytest.skip(result.ours.note)
