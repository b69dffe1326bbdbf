"""Turns a requested device into a real one, or raises an error that says why it cannot."""

import re
import socket
from collections.abc import Sequence
from numbers import Integral

import torch

from anyreduce._devices.discovery import Machine, built_with, host_id, this_machine, uuid_of
from anyreduce._devices.masks import CUDA_MASK, first_accident, vendor_tool
from anyreduce._errors import OptionError, PlacementError
from anyreduce._facts import RankFacts, ranks_sharing_a_gpu
from anyreduce._log import INSTALL_CUDA_WHEEL, announce, count, name_ranks, summarize

DeviceLike = str | int | torch.device
_LATE_MASK = f"{CUDA_MASK} was changed after CUDA had read it, which has no effect"


def parse_device(value: object) -> str:
    """Normalize to "auto", "gpu", "cpu", "mps", "cuda", "cuda:1", "xpu" or "xpu:1"."""
    text = ""
    if isinstance(value, str | torch.device | Integral):
        text = re.sub(r"\s*:\s*", ":", str(value).strip().lower())
    if match := re.fullmatch(r"(?:(?:cuda|gpu):)?([0-9]{1,9})", text):
        return f"cuda:{int(match[1])}"
    if match := re.fullmatch(r"(cpu|mps)(?::0)?", text):
        return match[1]
    if re.fullmatch(r"auto|gpu|cuda|xpu|xpu:(0|[1-9][0-9]{0,8})", text):
        return text
    raise OptionError(
        f"device={value!r} is not a device. "
        'Use "auto", "cpu", "cuda", one GPU such as "cuda:1", "mps" or "xpu".'
    )


def resolve(device: str, machine: Machine, local_rank: int = 0, asked: str = "") -> torch.device:
    """Return the device that the normalized string `device` means for a rank.

    `asked` is the request in the words of the framework that the user wrote it in.
    """
    asked = asked or f'device="{device}"'
    kind, _, index = device.partition(":")
    if kind in ("auto", "gpu"):
        kind = best_kind(machine) or ("cpu" if device == "auto" else "cuda")
    if kind == "cuda" or device == "auto":
        _refuse_accidental_mask(machine)
    if kind == "cpu":
        return torch.device("cpu")

    present = {"cuda": machine.gpu_count, "xpu": machine.xpu_count, "mps": int(machine.has_mps)}
    if not present[kind]:
        raise PlacementError(f"{asked} was asked for, but {_absence(kind, machine)}.")
    if index:
        number = int(index)
    elif device == "auto" or present[kind] == 1:
        # A launcher may have shown each rank only its own GPU. See require_distinct_gpus.
        number = local_rank % present[kind]
    else:
        number = local_rank
    if number >= present[kind]:
        raise PlacementError(
            f"{asked} was asked for, but this process sees {count(present[kind], 'GPU')}.\n"
            + _valid_indices(kind, number if index else None, present[kind], machine)
        )
    return torch.device(kind, number)


def one_rank_per_gpu() -> int:
    """Return the number of ranks that "auto" means."""
    machine = this_machine()
    _refuse_accidental_mask(machine)
    if best_kind(machine) is None:
        announce(f"anyreduce: starting one rank, since {why_no_gpu(machine)}.")
    return machine.gpu_count or machine.xpu_count or 1


def place(asked: str, local_rank: int) -> RankFacts:
    """Return the facts of a rank that has asked for the normalized device `asked`."""
    device = resolve(asked, machine := this_machine(), local_rank)
    if device.type == "cuda":  # Only once CUDA has started is it known which mask it has read.
        device = resolve(asked, machine := _start_cuda(device), local_rank)
    return locate(device, machine, asked)


def locate(device: torch.device, machine: Machine, asked: str) -> RankFacts:
    """Return the facts of a rank that `resolve` has put on `device` for the request `asked`."""
    name = uuid = physical = note = None
    if device.type == "cuda":
        machine = _start_cuda(device)
        properties = torch.cuda.get_device_properties(resolve(str(device), machine))
        name, uuid = properties.name, uuid_of(properties)
        physical = machine.physical_gpu(device.index)
        note = _LATE_MASK if machine.mask_is_late else None
    elif device.type == "cpu" and asked == "auto":
        note = why_no_gpu(machine)
    return RankFacts(
        host=socket.gethostname(),
        device=str(device),
        physical_gpu=physical,
        gpu_name=name,
        gpu_uuid=uuid,
        note=note,
        host_id=host_id(),
        built_with=built_with(),
    )


def facts_of(device: torch.device) -> RankFacts:
    """Return the facts of a rank that a framework has put on `device`."""
    machine = this_machine()
    if device.type == "cuda":
        device = resolve(f"cuda:{device.index or 0}", machine)
    return locate(device, machine, asked=str(device) if machine.gpu_count else "auto")


def make_current(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def require_distinct_gpus(ranks: Sequence[RankFacts]) -> None:
    if sharing := ranks_sharing_a_gpu(ranks):
        notes = dict.fromkeys(f" {ranks[rank].note}." for rank in sharing if ranks[rank].note)
        raise PlacementError(
            f'device="cuda" means one GPU for each rank, but {name_ranks(sharing)} see only '
            f"physical GPU {ranks[sharing[0]].physical_gpu}.{''.join(notes)}\n"
            'Start fewer ranks, or use device="cuda:0" to share that GPU.'
        )


def require_consistent_numbers(ranks: Sequence[RankFacts]) -> None:
    """Raise if ranks that were given different GPUs are on the same one."""
    first_on: dict[object, int] = {}
    for rank, facts in enumerate(ranks):
        other = first_on.setdefault(facts.gpu_identity, rank) if facts.physical_gpu else rank
        if ranks[other].device != facts.device:
            raise PlacementError(
                f"Rank {other} has {ranks[other].device} and rank {rank} has {facts.device}, but "
                f"both are physical GPU {facts.physical_gpu}: the two count the GPUs differently.\n"
                f"Give all ranks the same {CUDA_MASK} and CUDA_DEVICE_ORDER, and set them before "
                "anything uses CUDA."
            )


def require_on_device(module: torch.nn.Module, device: torch.device, owner: str, fix: str) -> None:
    """Raise unless every parameter of `module` is on `device`."""
    for name, parameter in module.named_parameters():
        if parameter.device != device:
            raise PlacementError(
                f"{owner} should be on {device}, but its parameter {name!r} is on "
                f"{parameter.device}.\n{fix}"
            )


def why_no_gpu(machine: Machine) -> str:
    if not machine.cuda_build:
        return f"torch {machine.torch_version} is a CPU-only build"
    if hiding := next((mask for mask in machine.masks if not mask.ids), None):
        return f"{hiding} hides every GPU"
    return "torch finds no GPU"


def best_kind(machine: Machine) -> str | None:
    present = {"cuda": machine.gpu_count, "mps": machine.has_mps, "xpu": machine.xpu_count}
    return next((kind for kind, there in present.items() if there), None)


def _start_cuda(device: torch.device) -> Machine:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        raise PlacementError(
            f"{device} is present, but CUDA does not start: {summarize(error)}\n"
            "Update the GPU driver, install a torch built for this one, or ask for the CPU."
        ) from error
    return this_machine()


def _refuse_accidental_mask(machine: Machine) -> None:
    if machine.cuda_build and (
        found := first_accident(machine.masks, machine.gpu_count, rocm=machine.rocm)
    ):
        mask, accident = found
        raise PlacementError(
            f"{mask} hides GPUs by accident, and leaves {count(machine.gpu_count, 'GPU')}: "
            f"{accident}."
        )


def _absence(kind: str, machine: Machine) -> str:
    if kind != "cuda":
        return (
            f"torch {machine.torch_version} finds no {kind.upper()} device.\n"
            'Use device="auto" for the best one present'
        )
    tool = vendor_tool(machine.rocm)
    if not machine.cuda_build:
        fix = INSTALL_CUDA_WHEEL
    elif machine.masks:
        variables = " and ".join(mask.variable for mask in machine.masks)
        fix = f"Unset {variables}, or list there a GPU that {tool} shows"
    else:
        docker = "--device /dev/kfd --device /dev/dri" if machine.rocm else "--gpus all"
        fix = f"Check that {tool} shows one (Docker needs {docker})"
    return f"{why_no_gpu(machine)}.\n{fix}, or ask for the CPU"


def _valid_indices(kind: str, index: int | None, present: int, machine: Machine) -> str:
    if index is None:
        return (
            f'Start at most {count(present, "rank")} on this host, or use device="auto" to share.'
        )
    last = f"{kind}:{present - 1}"
    choices = f'Use "{last}".' if present == 1 else f'Use "{kind}:0" to "{last}".'
    if kind != "cuda" or not machine.masks:
        return choices
    physical = [machine.physical_gpu(i) for i in range(present)]
    renumbers = f"{' within '.join(map(str, reversed(machine.masks)))} renumbers them: "
    if machine.mask_is_late:
        renumbers = f"{_LATE_MASK}: "
    if str(index) in physical:
        meant = f"cuda:{physical.index(str(index))}"
        return f'{renumbers}physical GPU {index} is {meant} here. Use "{meant}".'
    pairs = (f"physical GPU {id_} is cuda:{i}" for i, id_ in enumerate(physical))
    return f"{renumbers}{', '.join(pairs)}. {choices}"
