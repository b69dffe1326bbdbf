"""Draws the README's charts from the saved results of two benchmarks. Needs matplotlib."""

import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

HERE = Path(__file__).parent
BARS = {
    "no overlap": ("anyreduce, overlap off", "#a9bfdc"),
    "Gloo": ("Stock DDP over Gloo", "#b5b5b5"),
    "anyreduce": ("anyreduce", "#1f5fb0"),
    "limit": ("No communication", "#e0e0e0"),
}
LINES = {"anyreduce": ("With anyreduce", "#1f5fb0"), "stock": ("Stock RLlib", "#808080")}


def draw_bars(axes: Any, results: dict[str, Any]) -> None:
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


def overlap() -> Any:
    saved = sorted((HERE / "results").glob("overlap-*.json"))
    figure = plt.figure(figsize=(8, 1.8), layout="constrained")
    (panels,) = figure.subplots(1, len(saved), sharey=True, squeeze=False)
    for axes, path in zip(panels, saved, strict=True):
        draw_bars(axes, json.loads(path.read_text("utf-8")))
    return figure


def learning_curve() -> Any:
    curves = json.loads((HERE / "results" / "learning-curve.json").read_text("utf-8"))
    figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
    for name, (label, colour) in LINES.items():
        for points in curves[name]:
            axes.plot(*np.transpose(points), color=colour, alpha=0.2, linewidth=0.8)
        axes.plot(*np.median(curves[name], axis=0).T, color=colour, linewidth=2.2, label=label)
    axes.set(xlabel="Seconds of training", ylabel="Mean return", xlim=0, ylim=0)
    axes.set_title("PPO on CartPole, on one CPU core", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    for file, figure in {"overlap": overlap(), "learning-curve": learning_curve()}.items():
        figure.savefig(HERE.parent / "docs" / f"{file}.svg", metadata={"Date": None})
