"""Checks the devices that a Trainer or Fabric asks for. Lightning still assigns them."""

from anyreduce import PlacementError
from anyreduce._adapter import count, resolve, this_machine


def check_request(accelerator: object, devices: object) -> None:
    """Raise with the cause. Lightning's errors have none, and a mistyped mask gets it the CPU."""
    if accelerator not in ("auto", "gpu", "cuda"):
        return
    machine, wanted = this_machine(), _read_devices(devices)
    if isinstance(wanted, list):
        if not machine.has_mps:
            for index in wanted:
                resolve(f"cuda:{index}", machine, asked=f"devices={devices!r}")
        return
    best = resolve(str(accelerator), machine, asked=f'accelerator="{accelerator}"')
    if best.type == "cuda" and wanted > machine.gpu_count:
        masks = "".join(f" under {mask}" for mask in machine.masks)
        raise PlacementError(
            f"devices={devices!r} was asked for, but this process sees "
            f"{count(machine.gpu_count, 'GPU')}{masks}.\nUse devices={machine.gpu_count}."
        )


def _read_devices(devices: object) -> list[int] | int:
    """Return indices, or a number of devices. Anything else gives 0, and is left to Lightning."""
    if isinstance(devices, str):
        entries = [entry.strip() for entry in devices.split(",") if entry.strip()]
        if not entries or not all(entry.isdecimal() for entry in entries):
            return 0
        return [int(entry) for entry in entries] if "," in devices else int(entries[0])
    if isinstance(devices, list | tuple):
        return list(devices) if all(type(i) is int and i >= 0 for i in devices) else 0
    return devices if isinstance(devices, int) else 0
