"""Results as Markdown tables and as CSV."""

import csv
import statistics
from pathlib import Path

from benchmarks.tables import TABLES

RESULTS = Path(__file__).parent / "results"
_LEGEND = """\
A speedup is a peer's time over gramfit's, so above 1 gramfit is faster. On one of gramfit's own
rows, the peer is the fastest one."""


def duration(seconds):
    if seconds is None:
        return ""
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def _shown(value, form, unit=""):
    return "" if value is None else f"{value:{form}}{unit}"


def _figure(value, unit=""):
    """Three digits, with no exponent for large values."""
    return _shown(value, ",.0f" if value and value >= 100 else ".3g", unit)


def rows_per_second(result, timing):
    return timing.seconds and result.job.shape.all_rows / timing.seconds


def _millions_of_rows(result, timing):
    return _figure(timing.seconds and rows_per_second(result, timing) / 1e6)


def _gigaflops(result, timing):
    return result.flops / timing.seconds / 1e9 if result.flops and timing.seconds else None


def _against(target, value, text):
    return "" if target is None else text + " **missed**" * (value is not None and value < target)


def _time_and_error(timing):
    return f"{duration(timing.seconds)} ({timing.error:.0e})" if timing.seconds else timing.note


def _summary_row(result, rates):
    name, ours, target = result.fastest_peer, result.ours, result.job.target
    peer, ratio = result.timings.get(name), result.ratio(name)
    floor = rates and max(result.flops / rates["matrix"], result.bytes / rates["read"])
    return {
        "Work": result.label,
        "gramfit (error)": _time_and_error(ours)
        + " **wrong**" * bool(ours.failed and ours.seconds),
        "M rows/s": _millions_of_rows(result, ours),
        "Peak MB, ours / peer": " / ".join(
            _shown(timing.megabytes, ".0f") or "-" for timing in filter(None, (ours, peer))
        ),
        "Fastest peer (error)": f"{name}: {_time_and_error(peer)}" if peer else "",
        "Speedup": _figure(ratio, "x"),
        "Target": _against(target, ratio, f"{target}x"),
        "Floor": duration(floor or None),
    }


def _notes(result, name, rates):
    job, timing = result.job, result.timings[name]
    yield timing.note
    for start, target in job.peer_targets.items():
        if name.startswith(start):
            yield _against(target, result.ratio(name), f"target {target}x")
    if timing is not result.ours or not timing.seconds:
        return
    if job.rate_target and (rate := job.rate_target[0]) in rates:
        share, target = result.bytes / timing.seconds / rates[rate], job.rate_target[1]
        yield _against(target, share, f"{share:.0%} of the {rate} rate, target {target:.0%}")
    if most := job.megabytes_target:
        yield _against(timing.megabytes, most, f"target {most:,} MB")


def _contestant_rows(result, rates):
    for name, timing in result.timings.items():
        yield {
            "Work": result.label,
            "By": name,
            "Time": duration(timing.seconds),
            "M rows/s": _millions_of_rows(result, timing),
            "Gflop/s": _figure(_gigaflops(result, timing)),
            "Peak MB": _shown(timing.megabytes, ".0f"),
            "Error": _shown(timing.error, ".0e"),
            "Speedup": _figure(result.ratio(name), "x"),
            "Note": "; ".join(filter(None, _notes(result, name, rates))),
        }


def table(rows):
    """Return Markdown that also reads well in a terminal. Empty columns are left out."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    cells = [header, *([row[name].replace("|", "/") for name in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in cells
    )


def _real_table_rows(results):
    for label, halves in (("Tuned on", [False]), ("Held back", [True]), ("All", [False, True])):
        speedups = [
            result.ratio(result.fastest_peer)
            for result in results
            if result.job.setting.data in TABLES
            and TABLES[result.job.setting.data].is_held_back in halves
        ]
        if speedups := [*filter(None, speedups)]:
            yield {
                "Real tables": label,
                "Fits": str(len(speedups)),
                "Median speedup": _figure(statistics.median(speedups), "x"),
                "Worst": _figure(min(speedups), "x"),
                "Under 2x": str(sum(speedup < 2 for speedup in speedups)),
            }


def markdown(title, results, rates):
    """Return a table of every contestant, then one with a row for each job that has a peer."""
    parts = [
        title,
        _LEGEND,
        table([row for result in results for row in _contestant_rows(result, rates)]),
    ]
    if raced := [result for result in results if result.fastest_peer]:
        parts.append(table([_summary_row(result, rates) for result in raced]))
    if len(halves := list(_real_table_rows(raced))) == 3:
        parts.append(table(halves))
    return "\n\n".join(parts)


def save(name, text):
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.md"
    path.write_text(text + "\n", encoding="utf-8")
    return path


def records(result):
    for name, timing in result.timings.items():
        yield {
            "job": result.job.name,
            "work": result.label,
            **vars(result.job.shape),
            "dtype": result.job.setting.dtype,
            "data": result.job.setting.data,
            "by": name,
            "rows_per_second": rows_per_second(result, timing),
            "gflops": _gigaflops(result, timing),
            "speedup": result.ratio(name),
            **vars(timing),
        }


def write_csv(path, results):
    rows = [record for result in results for record in records(result)]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
