"""Results as a picture."""

import itertools
import os

from matplotlib.figure import Figure

from benchmarks.report import rows_per_second
from benchmarks.work import OURS

_WIN, _LOSS = "#2a6f97", "#c1462f"


def _axes(labels, width):
    figure = Figure(figsize=(width, 1 + 0.24 * len(labels)), layout="constrained")
    ax = figure.subplots()
    ax.set_yticks(range(len(labels)), labels, fontsize=9)
    ax.set(xscale="log", ylim=(max(1, len(labels)) - 0.4, -0.6))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def draw_ratios(path, results, headlines):
    """Draw a bar from 1x for each headline job, under the name of its kind."""
    raced = {r.job.name: r for r in results if r.ratio(r.fastest_peer)}
    kinds = {kind: [*filter(raced.__contains__, names)] for kind, names in headlines.items()}
    kinds = {kind: names for kind, names in kinds.items() if names} or {"Jobs": list(raced)}
    rows = [row for kind, names in kinds.items() for row in (kind, *map(raced.get, names))]
    ax, ratios = _axes([getattr(row, "label", row) for row in rows], 10), []
    for place, (row, label) in enumerate(zip(rows, ax.get_yticklabels(), strict=True)):
        if isinstance(row, str):
            label.set_fontweight("bold")
            continue
        ratios.append(ratio := row.ratio(row.fastest_peer))
        ax.barh(place, ratio - 1, left=1, color=_WIN if ratio >= 1 else _LOSS)
        text = f"{ratio:.{1 if ratio >= 1 else 2}f}x  against {row.fastest_peer}"
        ax.text(1.06 * max(1, ratio), place, text, va="center", fontsize=9)
    ax.tick_params(axis="y", length=0)
    ax.axvline(1, color="gray", linewidth=1)
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.tick_params(which="minor", labelbottom=False)
    ax.set(
        xlabel=f"speedup over the fastest other library, on {os.cpu_count()} CPU cores",
        xlim=(0.8 * min([1, *ratios]), max([100, *(40 * ratio for ratio in ratios)])),
    )
    ax.figure.savefig(path, dpi=100, facecolor="white", bbox_inches="tight")


def draw_speeds(path, results):
    """Draw every contestant's rows per second. gramfit's marks are the filled ones."""
    ax, points = _axes([result.label for result in results], 12), {}
    for row, result in enumerate(results):
        for name, timing in result.timings.items():
            if timing.seconds and not timing.failed:
                points.setdefault(name, []).append((rows_per_second(result, timing), row))
    for (name, pairs), marker in zip(points.items(), itertools.cycle("os^vD<>")):
        fill = "full" if name.startswith(OURS) else "none"
        ax.plot(*zip(*pairs, strict=True), marker, fillstyle=fill, label=name)
    ax.set_xlabel("rows per second")
    ax.grid(axis="y", alpha=0.3)
    if points:
        ax.figure.set_figheight(max(ax.figure.get_figheight(), 0.5 + 0.2 * len(points)))
        ax.figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    ax.figure.savefig(path, dpi=100, facecolor="white", bbox_inches="tight")
