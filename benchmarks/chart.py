"""Draw the README's chart from the last run of the targets.

python -m benchmarks.chart
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.measure import RESULTS

SHOWN = [
    "poly-8-4",
    "poly-3-6",
    "poly-30-2",
    "linear-c",
    "linear-wide",
    "batch-cubics",
    "groups",
    "cube-whole",
]


def main():
    jobs = [json.loads((RESULTS / "targets.json").read_text("utf-8"))[key] for key in SHOWN]
    figure, ax = plt.subplots(figsize=(9, 3.3), layout="constrained")
    bars = ax.barh([job["label"] for job in jobs], [job["ratio"] for job in jobs], color="#2a6f97")
    ax.bar_label(
        bars, [f"{job['ratio']:.1f}x  {job['fastest peer']}" for job in jobs], padding=4, fontsize=9
    )
    ax.axvline(1, color="gray", linewidth=1, zorder=0)
    ax.set(
        xlabel="speed over the fastest peer, on 2 CPU cores", xlim=(0, 1.55 * max(bars.datavalues))
    )
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "speed.png", dpi=100, facecolor="white")


if __name__ == "__main__":
    main()
