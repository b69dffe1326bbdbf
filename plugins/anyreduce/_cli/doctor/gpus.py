"""Matches the driver's GPUs with torch's, and explains each that cannot be used."""

import dataclasses
from collections.abc import Sequence

from anyreduce._cli.doctor.findings import Device, DriverGpu, Findings
from anyreduce._devices.masks import Mask, first_accident, masks_in, vendor_tool, visible_under
from anyreduce._log import INSTALL_CUDA_WHEEL

USABLE, HIDDEN, UNUSABLE = "usable", "hidden", "unusable"
_WHEELS = "https://pytorch.org/get-started/locally/"
# The oldest NVIDIA driver for each major release of CUDA.
_OLDEST_DRIVERS = {"11": 450, "12": 525, "13": 580}


@dataclasses.dataclass(frozen=True)
class Problem:
    cause: str
    fix: str


@dataclasses.dataclass(frozen=True)
class Gpu:
    physical_gpu: str
    device: str | None  # None where torch does not see it.
    name: str
    state: str
    reason: str | None = None


def match_gpus(findings: Findings) -> tuple[list[Gpu], list[Problem]]:
    torch, driver = findings.torch, findings.driver
    devices, unseen = list(torch.devices if torch else ()), list(driver.gpus if driver else ())
    rocm = bool(torch and torch.rocm) or bool(driver and driver.vendor == "AMD")
    masks = masks_in(findings.variables, rocm=rocm)
    shown = [unseen[gpu] for gpu in visible_under(masks, [gpu.uuid for gpu in unseen])]
    problems = [] if torch else [_no_torch(findings)]
    accident = _accident(masks, findings, max(len(devices), len(shown)), rocm)
    problems += [accident] if accident else []

    gpus = []
    for device in devices:
        match = _matching_gpu(device, unseen)
        unseen = [gpu for gpu in unseen if gpu is not match]
        name = device.name or (match.name if match else device.device)
        gpu = Gpu(match.id if match else device.physical_gpu, device.device, name, USABLE)
        if device.error:
            problems.append(_fault(device, findings))
            gpu = dataclasses.replace(gpu, state=UNUSABLE, reason="fails a small computation")
        gpus.append(gpu)

    for missing in unseen:
        # CUDA can number GPUs in another order than the driver's tools, so the counts decide.
        if masks and (missing not in shown or len(devices) >= len(shown)):
            state = UNUSABLE if accident else HIDDEN
            reason = f"hidden by {masks[-1].variable}{', by accident' if accident else ''}"
        else:
            state, reason = UNUSABLE, "torch does not see it"
            problems += [_gpu_not_seen(findings)] if torch else []
        gpus.append(Gpu(missing.id, None, missing.name, state, reason))

    all_hidden = any(not mask.ids for mask in masks)
    if driver and driver.error and not (devices or all_hidden):
        fix = "Restart the machine. If that does not help, install the GPU driver again."
        problems.append(Problem(f"The GPU driver does not answer: {driver.error}", fix))
    elif torch and _is_a_fault(torch.cuda_error) and not (gpus or all_hidden):
        problems.append(_gpu_not_seen(findings))
    gpus.sort(key=lambda gpu: (len(gpu.physical_gpu), gpu.physical_gpu))
    return gpus, list(dict.fromkeys(problems))


def _matching_gpu(device: Device, gpus: Sequence[DriverGpu]) -> DriverGpu | None:
    prefix = device.uuid or device.physical_gpu
    by_uuid = [gpu for gpu in gpus if prefix and gpu.uuid and gpu.uuid.startswith(prefix)]
    by_number = [gpu for gpu in gpus if gpu.id == device.physical_gpu]
    return next(iter(by_uuid + by_number), None) if device.device.startswith("cuda") else None


def _accident(masks: Sequence[Mask], findings: Findings, shown: int, rocm: bool) -> Problem | None:
    torch, driver = findings.torch, findings.driver
    may_hide_one = (driver and driver.gpus) or (torch and (torch.cuda or torch.rocm))
    if may_hide_one and (found := first_accident(masks, shown, rocm=rocm)):
        cause, _, fix = found[1].rpartition(". ")
        return Problem(f"{found[0]} hides GPUs by accident: {cause}.", fix)
    return None


def _no_torch(findings: Findings) -> Problem:
    error = findings.torch_error or ""
    fix = f"Install torch again, as {_WHEELS} says."
    if "DLL" in error or ".dll" in error:
        fix += " It also needs Microsoft's Visual C++ Redistributable."
    return Problem(f"torch cannot be imported: {error}", fix)


def _is_a_fault(cuda_error: str | None) -> bool:
    no_gpu = ("Found no NVIDIA driver", "GPUs are available", "no CUDA-capable device")
    return cuda_error is not None and not any(phrase in cuda_error for phrase in no_gpu)


def _gpu_not_seen(findings: Findings) -> Problem:
    torch, driver = findings.torch, findings.driver
    assert torch
    amd = bool(driver and driver.vendor == "AMD")
    if not (torch.rocm if amd else torch.cuda):
        kind = "CUDA" if torch.cuda else "ROCm" if torch.rocm else "CPU-only"
        fix = f"Install a ROCm build from {_WHEELS}" if amd else INSTALL_CUDA_WHEEL
        if findings.system.jetson:
            fix = "Install NVIDIA's own build of torch for this release of JetPack"
        return Problem(f"torch {torch.version} is a {kind} build.", f"{fix}.")
    error = torch.cuda_error or "it counts fewer GPUs than the driver does"
    fix = "Restart the machine. If that does not help, update the GPU driver."
    return _old_driver(error, findings) or Problem(f"CUDA does not start: {error}", fix)


def _fault(device: Device, findings: Findings) -> Problem:
    error = device.error or ""
    if "no kernel image" in error:
        fix = f"This torch was not built for this model of GPU. Choose another from {_WHEELS}."
    elif "out of memory" in error or "busy" in error:
        tool = vendor_tool(bool(findings.torch and findings.torch.rocm))
        fix = f"Stop the programs that are using it. {tool} lists them."
    else:
        fix = "Restart the machine, update the GPU driver, or hide it with CUDA_VISIBLE_DEVICES."
    return _old_driver(error, findings) or Problem(f"{device.device} fails: {error}", fix)


def _old_driver(error: str, findings: Findings) -> Problem | None:
    cuda = findings.torch and findings.torch.cuda
    version = (findings.driver and findings.driver.version) or ""
    needed = _OLDEST_DRIVERS.get(str(cuda).partition(".")[0])
    major = version.partition(".")[0]
    below = needed and major.isdecimal() and int(major) < needed
    if not (below or "too old" in error or "driver version is insufficient" in error):
        return None
    where = " Under WSL, that is the driver on Windows." if findings.system.wsl else ""
    return Problem(
        f"The NVIDIA driver{f', {version},' if version else ''} is too old for CUDA {cuda}.",
        f"Update it{f' to {needed} or newer' if needed else ''}, or install a torch built for an "
        f"older CUDA.{where}",
    )
