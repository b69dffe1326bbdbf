"""Draws docs/overlap.svg from the saved results of benchmarks.overlap. Needs matplotlib."""

import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
BARS = {
    "no overlap": ("anyreduce, overlap off", "#a9bfdc"),
    "Gloo": ("Stock DDP over Gloo", "#b5b5b5"),
    "anyreduce": ("anyreduce", "#1f5fb0"),
    "limit": ("No communication", "#e0e0e0"),
}


def draw(axes: Any, results: dict[str, Any]) -> None:
    steps, (device, gpu_name) = results["steps"], results["ranks"][0]
    for name, (label, colour) in reversed(BARS.items()):
        ratios = [own / limit for own, limit in zip(steps[name], steps["limit"], strict=True)]
        bar = axes.barh(label, milliseconds := 1000 * statistics.median(steps[name]), color=colour)
        axes.bar_label(bar, [f"{milliseconds:.0f} ms ({statistics.median(ratios):.2f})"], padding=4)
    shared = device == results["ranks"][1][0]
    where = f"{'one' if shared else 'two'} {gpu_name}" if gpu_name else "CPUs"
    axes.set_title(f"Two ranks on {where}", loc="left", fontsize=10)
    axes.set_xticks([])
    axes.margins(x=0.4)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    saved = sorted((HERE / "results").glob("overlap-*.json"))
    figure = plt.figure(figsize=(8, 1.8), layout="constrained")
    (panels,) = figure.subplots(1, len(saved), sharey=True, squeeze=False)
    for axes, path in zip(panels, saved, strict=True):
        draw(axes, json.loads(path.read_text("utf-8")))
    figure.savefig(HERE.parent / "docs" / "overlap.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
