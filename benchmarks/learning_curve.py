"""Return against wall-clock time, for stock RLlib and for anyreduce, on the example's settings."""

import json
import logging
import time
from pathlib import Path
from typing import Any

import ray
import torch

import anyreduce_rllib
from benchmarks.rllib_jobs import example

SEEDS, ITERATIONS = range(5), 24
RESULTS = Path(__file__).parent / "results" / "learning-curve.json"


def curve(config: Any) -> list[tuple[float, float]]:
    """Return the seconds since the first iteration began, and the mean return, after each."""
    algorithm = config.reporting(metrics_num_episodes_for_smoothing=20).build_algo()
    points, started = [], time.perf_counter()
    for _ in range(ITERATIONS):
        mean_return = float(algorithm.train()["env_runners"]["episode_return_mean"])
        points.append((round(time.perf_counter() - started, 2), round(mean_return, 1)))
    algorithm.stop()
    return points


if __name__ == "__main__":
    torch.set_num_threads(1)
    ray.init("local", num_cpus=1, include_dashboard=False, logging_level=logging.ERROR)
    curves: dict[str, list[Any]] = {"stock": [], "anyreduce": []}
    for seed in SEEDS:
        curves["stock"].append(curve(example().debugging(seed=seed)))
        ours = anyreduce_rllib.configure(example().debugging(seed=seed), device="cpu")
        curves["anyreduce"].append(curve(ours))
    RESULTS.write_text(json.dumps(curves) + "\n", "utf-8")
