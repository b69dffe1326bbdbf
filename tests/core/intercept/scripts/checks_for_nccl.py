"""Asks whether there is NCCL, in each of the ways that libraries do."""

import json

import imports_nccls_api
import needs_nccls_api
import torch.distributed as dist

from anyreduce._devices.discovery import built_with


def insists():
    if not dist.is_nccl_available():
        raise RuntimeError("There is no NCCL. Use gloo.")
    return True


def chooses():
    if dist.is_nccl_available():
        return dist.Backend.NCCL
    else:
        return dist.Backend.GLOO


chosen = "nccl" if dist.is_nccl_available() else "gloo"
answers = {
    "lists": [name for name in ("nccl", "gloo") if getattr(dist, f"is_{name}_available")()],
    "by name": dist.is_backend_available("NCCL"),
    "chooses": [chooses(), chosen],
    "version": needs_nccls_api.has_bfloat16() or imports_nccls_api.nccl_version(),
    "torch": dist.distributed_c10d.is_nccl_available(),
    "doctor": "nccl" in built_with(),
}
if answers["by name"]:
    answers["insists"] = insists()
    dist.init_process_group("nccl")
    dist.destroy_process_group()
with open("answers.json", "w") as file:
    json.dump(answers, file)
