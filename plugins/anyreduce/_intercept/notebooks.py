"""Serves Accelerate's notebook_launcher(), which has torch's elastic launcher fork the ranks."""

import multiprocessing
from typing import Any

from anyreduce._log import add_advice, announce
from anyreduce._patch import Stock


def launch_agent(
    stock: Stock, config: Any, entrypoint: Any, args: list[Any], **options: Any
) -> Any:
    import torch

    from anyreduce._launch.api import launch

    if not (config.start_method == "fork" and callable(entrypoint) and config.max_nodes == 1):
        return stock(config, entrypoint, args, **options)
    if "fork" not in multiprocessing.get_all_start_methods():
        announce(
            "anyreduce: this system cannot fork, so anyreduce.launch() starts the ranks, once. "
            "They get what the cells define, but not changes made inside imported modules."
        )
        return dict(enumerate(launch(entrypoint, config.nproc_per_node, args)))
    try:
        return stock(config, entrypoint, args, **options)
    except Exception as error:
        if torch.cuda.is_initialized():
            add_advice(
                error,
                "This process has used CUDA, so the ranks that it forks cannot. "
                f"anyreduce.launch(function, {config.nproc_per_node}) needs no fork.",
            )
        raise
