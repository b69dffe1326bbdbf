"""What is true of a process and its host: plain, frozen data that JSON can carry."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from anyreduce._devices.masks import Mask


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices that this process can see."""

    torch_version: str
    cuda_build: bool  # ROCm builds too: torch calls their GPUs "cuda".
    gpu_count: int
    masks: tuple[Mask, ...] = ()  # In the order in which they are applied.
    xpu_count: int = 0
    has_mps: bool = False

    def physical_gpu(self, index: int) -> str:
        """What the driver's own tools call the GPU that is `cuda:index` here."""
        id_ = str(index)
        for mask in reversed(self.masks):
            id_ = {str(position): inner for position, inner in enumerate(mask.ids)}.get(id_, id_)
        return id_


@dataclasses.dataclass(frozen=True)
class RankFacts:
    """Where one rank runs, and what its torch was built with."""

    host: str
    device: str
    physical_gpu: str | None = None
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    note: str | None = None  # Why "auto" took the CPU.
    host_id: str = ""  # Equal for ranks that can share memory and local sockets.
    built_with: tuple[str, ...] = ()  # Of "distributed", "nccl" and "gloo".

    @property
    def gpu_identity(self) -> tuple[str, str | None]:
        return self.host_id, self.gpu_uuid or self.physical_gpu


def ranks_sharing_a_gpu(ranks: Sequence[RankFacts]) -> list[int]:
    """The first set of ranks that are on the same physical GPU, if there is one."""
    users = defaultdict(list)
    for rank, facts in enumerate(ranks):
        if facts.physical_gpu is not None:
            users[facts.gpu_identity].append(rank)
    return next((sharing for sharing in users.values() if len(sharing) > 1), [])
