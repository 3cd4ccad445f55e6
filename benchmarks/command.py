"""`python -m benchmarks`: choose the jobs, race them, and report."""

import math
import sys
import time

from benchmarks import devices, measure, report, selections
from benchmarks.arguments import make_parser, parse
from benchmarks.gpu_tests import gpu_tests_pass
from benchmarks.race import race
from benchmarks.work import Setting

# The GPU's jobs start no contestant after the first limit, and its tests end by the second.
_GPU_JOB_SECONDS, _GPU_SECONDS = 330, 540


def _find_card(parser, arguments):
    if arguments.selection == "gpu" and not (arguments.rehearse or arguments.list):
        card = devices.gpu()
        if not (card and card.arrays):
            parser.error(
                "CuPy finds no GPU. Install the `cuda12` or `cuda13` extra on a machine that has "
                "one, or pass --rehearse."
            )
        return card
    if any(map(devices.is_on_gpu, arguments.backends)):
        return devices.gpu()
    return None


def _choose_jobs(parser, arguments, card):
    if arguments.selection:
        jobs = selections.selected(arguments.selection, arguments.seed, card, arguments.backends)
    else:
        on_cpu = not all(map(devices.is_on_gpu, arguments.backends))
        setting = Setting(arguments.backends, arguments.data, arguments.dtype, "C", on_cpu, card)
        jobs = selections.own_sizes(arguments.shapes, setting)
    if not (chosen := [job.shrunk(arguments.shrink) for job in jobs if arguments.word in job.name]):
        parser.error(f"no job has {arguments.word!r} in its name. They are: {_names(jobs)}")
    return chosen


def _names(jobs):
    return ", ".join(dict.fromkeys(job.name for job in jobs))


def _measure_rates(arguments, card):
    if arguments.selection not in ("sweep", "gpu"):
        return {}
    if arguments.once:
        return devices.cpu().rates(200, budget=0)
    return card.rates(8192) if card else devices.cpu().rates(3000)


def _title(arguments, card, rates):
    lines = [f"{devices.card_name(card)}; {devices.machine()}" if card else devices.machine()]
    if arguments.rehearse:
        lines.append("A rehearsal on the CPU, which says nothing of a GPU")
    elif arguments.once:
        lines.append("One cold run of each, so only the errors count")
    units = {name: "Gflop/s" if name == "matrix" else "GB/s" for name in rates}
    lines.append(", ".join(f"{name} {rates[name] / 1e9:,.0f} {units[name]}" for name in rates))
    if arguments.selection == "sweep":
        lines.append(f"Seed {arguments.seed}, worst first")
    return "\n".join(filter(None, lines))


def _file_name(arguments):
    """Keep a trial from overwriting a whole run's table."""
    if arguments.rehearse:
        return "gpu-rehearsal"
    is_trial = arguments.selection and (arguments.shrink > 1 or arguments.once or arguments.word)
    return (arguments.selection or "own-sizes") + "-partial" * bool(is_trial)


def _draw(arguments, results):
    from benchmarks import chart

    if arguments.selection == "targets":
        chart.draw_ratios(arguments.chart, results, selections.HEADLINES)
    else:
        chart.draw_speeds(arguments.chart, results)


def main(words=None):
    start, parser = time.monotonic(), make_parser()
    arguments = parse(parser, words)
    if not (arguments.selection or arguments.rows):
        for name, text in selections.SELECTIONS.items():
            print(f"{name}: {text}\n  {_names(selections.selected(name))}")
        return 0
    card = _find_card(parser, arguments)
    jobs = _choose_jobs(parser, arguments, card)
    if arguments.list:
        print(_names(jobs))
        return 0

    on_card = arguments.selection == "gpu" and card
    deadline = start + _GPU_JOB_SECONDS if on_card else math.inf
    rates, results, failures = _measure_rates(arguments, card), [], []
    title, is_sweep = _title(arguments, card, rates), arguments.selection == "sweep"

    def save(so_far):
        text = report.markdown(title, so_far, rates)
        if arguments.csv:
            report.write_csv(arguments.csv, so_far)
        return text, report.save(_file_name(arguments), text)

    for number, job in enumerate(jobs, 1):
        print(f"{number}/{len(jobs)} {job.name}", file=sys.stderr, flush=True)
        budget = 0 if arguments.once else 0.2 if is_sweep else 0.5
        # Each row is saved as soon as it is measured, so that a stopped run loses none.
        results.append(race(job, budget, deadline, on_row=lambda part: save([*results, part])))
        # A peer may run out of memory. In a rehearsal, though, its code is what is on trial.
        failures += results[-1].failures(of_peers=arguments.rehearse)
        if is_sweep:
            results.sort(key=lambda result: result.ratio(result.fastest_peer) or 0)
    print("{}\n\nWritten to {}".format(*save(results)), flush=True)
    if on_card and not arguments.word:
        backends = filter(None, ("cupy", "cupy:small-tiles", card.torch))
        measure.empty_gpu_pools()
        if not gpu_tests_pass(backends, max(1, start + _GPU_SECONDS - time.monotonic())):
            failures.append("The GPU's tests did not pass.")
    if arguments.chart:
        _draw(arguments, results)
    for failure in failures:
        print(failure, file=sys.stderr)
    return int(bool(failures))
