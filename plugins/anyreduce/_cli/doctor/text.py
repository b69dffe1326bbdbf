"""Formats doctor's report, in ASCII and without colour so that any console shows it."""

from collections.abc import Sequence

from tabulate import tabulate

from anyreduce._cli.doctor.diagnosis import Diagnosis
from anyreduce._cli.doctor.findings import Findings, System, Torch
from anyreduce._cli.doctor.gpus import USABLE
from anyreduce._cli.output import WIDTH, fill
from anyreduce._log import count

_ENABLED = {
    "on": "yes, for every Python of this environment",
    "off": "no, only under `anyreduce run`",
    "overridden": "yes, but ANYREDUCE_DISABLE switches it off",
}


def render(findings: Findings, diagnosis: Diagnosis) -> str:
    sections = [_machine(findings), _gpus(findings, diagnosis)]
    if findings.cards or findings.cards_error:
        sections.append(_cards(findings))
    if diagnosis.backends:
        sections.append(_backends(diagnosis))
    if findings.torch:
        sections.append(_lines_to_paste(diagnosis))
    for label, found in ("WARNING", diagnosis.risks), ("PROBLEM", diagnosis.problems):
        sections += (_pairs([(label, each.cause), ("Fix", each.fix)]) for each in found)
    return "\n\n".join([*sections, _verdict(diagnosis)])


def _machine(findings: Findings) -> str:
    driver, torch = findings.driver, findings.torch
    rows = [
        ("anyreduce", f"{findings.anyreduce}, on Python {findings.system.python}"),
        ("Platform", _platform(findings.system)),
        ("torch", _build(torch) if torch else "cannot be imported"),
    ]
    if driver:
        rows.append(("Driver", driver.error or f"{driver.vendor} {driver.version or ''}"))
    if findings.enabled:
        rows.append(("Enabled", _ENABLED[findings.enabled]))
    rows += (("Variable", f"{name}={value}") for name, value in findings.variables.items())
    return _pairs(rows)


def _platform(system: System) -> str:
    parts = [f"{system.os} {system.release}", system.architecture, system.jetson]
    parts.append(f"WSL{system.wsl}" if system.wsl else None)
    parts.append(system.container and f"in a container ({system.container})")
    if system.dev_shm_bytes is not None:
        parts.append(f"/dev/shm {system.dev_shm_bytes >> 20} MiB")
    return ", ".join(filter(None, parts))


def _build(torch: Torch) -> str:
    kind = f"ROCm {torch.rocm}" if torch.rocm else f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
    parts = {"distributed": "torch.distributed", "nccl": "NCCL", "gloo": "Gloo"}
    has = (name if part in torch.built_with else f"no {name}" for part, name in parts.items())
    return ", ".join([torch.version, kind, *has])


def _gpus(findings: Findings, diagnosis: Diagnosis) -> str:
    if not diagnosis.gpus:
        hint = "If there is one, install its driver."
        if findings.system.container:
            hint = "A container has none unless it is given them, as by Docker's --gpus all."
        elif findings.system.wsl:
            hint = "WSL2 gets them from the driver on Windows. WSL1 cannot use them."
        return f"No GPU was found.\n{hint}"
    rows = [(g.physical_gpu, g.device or "-", g.name, g.reason or g.state) for g in diagnosis.gpus]
    return tabulate(rows, ["Physical GPU", "Here", "Name", "State"], disable_numparse=True)


def _cards(findings: Findings) -> str:
    rows = [
        (
            card.device,
            f"{card.memory_bytes / 2**30:.3g} GiB",
            card.speed and f"{card.speed:.2f}",
            card.pcie_lanes and f"{card.pcie_generation or '?'}.0 x{card.pcie_lanes}",
            card.copy_bytes_per_second and f"{card.copy_bytes_per_second / 1e9:.3g} GB/s",
            card.copy_engines,
            card.driver_model,
        )
        for card in findings.cards
    ]
    headers = ["GPU", "Memory", "Speed", "PCIe", "Copy rate", "Copy engines", "Driver"]
    parts = [tabulate(rows, headers, missingval="-", disable_numparse=True)] if rows else []
    if findings.cards_error:
        parts.append(fill(f"The GPUs could not be measured: {findings.cards_error}."))
    if copies := findings.direct_copies:
        parts.append(fill(f"Direct copies between the GPUs: {copies.failure or 'they work'}."))
    return "\n".join(parts)


def _backends(diagnosis: Diagnosis) -> str:
    rows, label = [], "Fix" if diagnosis.problems and not diagnosis.auto else "Optional"
    for status in diagnosis.backends:
        rows.append((status.backend, ": ".join(filter(None, [status.state, status.cause]))))
        rows += [("", f"{label}: {status.fix}")] if status.fix else []
    ranks = describe_ranks(diagnosis.tried_on)
    lines = [f"Backends, for {ranks}:", _pairs(rows)]
    lines.append(f"For {ranks}, auto picks {diagnosis.auto or 'nothing'}.")
    if len(devices := set(diagnosis.tried_on)) == 1:
        lines.append(f"One rank runs on {devices.pop()}, and needs no backend.")
    return "\n".join(lines)


def _lines_to_paste(diagnosis: Diagnosis) -> str:
    devices = list(dict.fromkeys(diagnosis.tried_on))
    kind, ranks = devices[0].partition(":")[0], len(devices)
    config = f'config, device="{kind}"'
    if kind == "cuda":
        learners = ranks if ranks > 1 else 0
        config = f"config.learners(num_learners={learners}, num_gpus_per_learner=1)"
    indices = [int(device.partition(":")[2] or 0) for device in devices]
    choice = ranks if indices == list(range(ranks)) else indices
    lines = ["A trainer that starts its own processes:", "  anyreduce run COMMAND"]
    lines += ["RLlib:", "  import anyreduce_rllib"]
    lines.append(f"  config = anyreduce_rllib.configure({config})")
    if kind != "xpu":  # Lightning has no such accelerator.
        lines += ["Lightning:", "  import anyreduce_lightning"]
        lines.append(f'  Trainer(accelerator="{kind}", devices={choice}, strategy="anyreduce")')
    return "\n".join(lines)


def _verdict(diagnosis: Diagnosis) -> str:
    if not (verdict := diagnosis.verdict):
        has_gpu = any(gpu.state == USABLE for gpu in diagnosis.gpus)
        only_the_cpu = diagnosis.backends and not has_gpu
        meanwhile = " Until then, there is only the CPU." if only_the_cpu else ""
        return f"Fix that, and run doctor again.{meanwhile}"
    state = "Training works, but see the warning." if diagnosis.risks else "Nothing needs doing."
    return f"{fill(f'{state} {verdict.reason}')}\n  {verdict.line}"


def describe_ranks(devices: Sequence[str]) -> str:
    return f"{count(len(devices), 'rank')} on {', '.join(dict.fromkeys(devices))}"


def _pairs(rows: Sequence[tuple[str, str]]) -> str:
    width = WIDTH - max(len(label) for label, _ in rows) - 2
    wrapped = [(label, fill(text, width)) for label, text in rows]
    return tabulate(wrapped, tablefmt="plain", disable_numparse=True)
