"""The strategy: stock DDP over a backend that works, and no DDP at all where none is needed."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from typing_extensions import override

from anyreduce import AnyReduceError, BackendError, Group, OptionError, Plan
from anyreduce._group import collectives_of
from anyreduce._launcher_variables import TOKEN_VARIABLE, invite, job_token
from anyreduce._messages import announce
from anyreduce._net.invitation import new_token
from anyreduce._objects import broadcast_object
from anyreduce._options import DEFAULT_TIMEOUT, Options, TimeoutLike, refuse_unknown
from anyreduce._replica import DDP_OPTIONS, Replica, synchronize_state
from anyreduce._startup import open_alone, open_together
from anyreduce._versions import LIGHTNING, warn_if_untested
from anyreduce_lightning import _live_group
from anyreduce_lightning._devices import facts_of
from anyreduce_lightning._gather import gather_with_gradients
from anyreduce_lightning._upstream import HookedDDPStrategy

T = TypeVar("T")

_STRATEGY_OPTIONS = [
    name
    for name in inspect.signature(DDPStrategy).parameters
    if name not in ("process_group_backend", "timeout", "kwargs")
]


class AnyReduceStrategy(HookedDDPStrategy):
    """DDP over whichever collective backend works here. On one device, a plain single-device run.

    Args:
        backend: "auto", "nccl", "shm" or "gloo". Only "auto" falls back.
        reduction: "auto", or "cpu" to sum in host memory.
        timeout: How long to wait for another rank, in seconds or as a timedelta.
        **kwargs: As for DDPStrategy, and so for DistributedDataParallel.
    """

    def __init__(
        self,
        backend: str = "auto",
        reduction: str = "auto",
        timeout: TimeoutLike = DEFAULT_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        if "process_group_backend" in kwargs:
            raise OptionError(
                "AnyReduceStrategy has no option 'process_group_backend'. "
                f"Use backend={kwargs['process_group_backend']!r}."
            )
        known = ("backend", "reduction", "timeout", *_STRATEGY_OPTIONS, *DDP_OPTIONS)
        refuse_unknown(kwargs, known, "AnyReduceStrategy")
        self._options = Options.parse(backend, reduction, timeout)
        warn_if_untested(LIGHTNING)
        super().__init__(**kwargs)

    @property
    def plan(self) -> Plan:
        """Where each rank runs, which backend was chosen, and why."""
        if self._plan is None and self._alone:
            return open_alone(self._options, facts_of(self.root_device)).plan
        if self._plan is None:
            raise AnyReduceError(
                "There is no plan yet: the ranks make it when they start. Read it in a setup() "
                "hook, or after fit(), validate(), test() or predict()."
            )
        return self._plan

    # One device is rank 0 of 1, whatever variables a launcher has left in the environment.

    @property
    @override
    def global_rank(self) -> int:
        return 0 if self._alone else super().global_rank

    @property
    @override
    def local_rank(self) -> int:
        return 0 if self._alone else super().local_rank

    @property
    @override
    def world_size(self) -> int:
        return 1 if self._alone else super().world_size

    @override
    def set_world_ranks(self) -> None:
        if not self._alone:
            super().set_world_ranks()

    @override
    def setup_environment(self) -> None:
        # The reverse of stock's order: the probe should come before this process's CUDA context.
        self.setup_distributed()
        Strategy.setup_environment(self)

    @override
    def setup_distributed(self) -> None:
        if self._alone:
            plan = self.plan
        else:
            reset_seed()
            self.set_world_ranks()
            request = (self._options, self.world_size, self.parallel_devices)
            plan = _live_group.reuse_or_open(request, self._open_group).plan
        if self.is_global_zero and plan != self._plan:
            announce(plan)
        self._plan = plan

    @override
    def setup(self, trainer: Trainer) -> None:
        if self._uses_ddp:
            super().setup(trainer)
            return
        if not self._alone and (self._syncs_batch_norm or self._has_comm_hook):
            option = "sync_batchnorm=True" if self._syncs_batch_norm else "ddp_comm_hook"
            raise BackendError(
                f"{option} needs torch.distributed, which this torch was built without. "
                "Leave it out."
            )
        Strategy.setup(self, trainer)

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        assert self.lightning_module
        if isinstance(self.model, Replica) and not self.lightning_module.automatic_optimization:
            self.model.prepare_for_backward(closure_loss)
        super().pre_backward(closure_loss)

    @override
    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        replica = self.model if isinstance(self.model, Replica) else None
        with replica.no_sync() if replica else super().block_backward_sync():
            yield

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._uses_ddp:
            super().barrier(*args, **kwargs)
        elif group := self._own_group:
            group.barrier()

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        if group := self._own_group:
            return broadcast_object(collectives_of(group), obj, src)
        return super().broadcast(obj, src) if self._uses_ddp else obj

    @override
    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if (own := self._own_group) and isinstance(tensor, Tensor):
            op = str(reduce_op or "sum").lower()
            return own.all_reduce(tensor, "mean" if op == "avg" else op)
        return super().reduce(tensor, group, reduce_op) if self._uses_ddp else tensor

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if own := self._own_group:
            return gather_with_gradients(tensor, own) if sync_grads else own.all_gather(tensor)
        return super().all_gather(tensor, group, sync_grads) if self._uses_ddp else tensor

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if group := self._own_group:
            vote = torch.tensor(bool(decision), device="cpu")
            return bool(group.all_reduce(vote, "min" if all else "max"))
        return super().reduce_boolean_decision(decision, all) if self._uses_ddp else decision

    @override
    def teardown(self) -> None:
        if isinstance(self.model, Replica):
            self.model = self.lightning_module
        if self._alone:
            Strategy.teardown(self)
        else:
            super().teardown()

    @property
    @override
    def _alone(self) -> bool:
        return self.num_nodes * self.num_processes == 1

    @property
    def _uses_ddp(self) -> bool:
        return dist.is_available() and not self._alone

    @property
    def _own_group(self) -> Group | None:
        """The group, where Lightning cannot reach it through torch.distributed."""
        return None if self._alone or dist.is_available() else _live_group.current()

    @override
    def _prepare_launch(self) -> None:
        # Ranks inherit it. Those of other nodes, or of another launcher, would not.
        assert self.cluster_environment
        if self.num_nodes == 1 and not self.cluster_environment.creates_processes_externally:
            os.environ[TOKEN_VARIABLE] = job_token() or new_token()

    @override
    def _wrap_without_ddp(self, model: nn.Module) -> nn.Module | None:
        if (group := self._own_group) is None:
            return model if self._alone else None
        assert self.lightning_module
        if self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
            return group.wrap(model, **self._ddp_options)
        synchronize_state(model, collectives_of(group))
        return model

    def _open_group(self) -> Group:
        assert self.cluster_environment
        address, port = self.cluster_environment.main_address, self.cluster_environment.main_port
        invitation = invite(
            self.global_rank,
            self.world_size,
            address,
            port,
            local_world_size=self.num_processes,
            timeout=self._options.timeout,
        )
        return open_together(self._options, lambda: facts_of(self.root_device), invitation)
