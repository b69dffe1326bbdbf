"""A learner's place in its group: joining it, each update, and leaving it when a peer is lost."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from ray.rllib.algorithms.impala.impala_learner import IMPALALearner
from ray.rllib.core import COMPONENT_METRICS_LOGGER
from torch import Tensor

from anyreduce import CollectiveError, Group
from anyreduce._adapter import (
    backend_of,
    broadcast_all,
    init_group,
    init_single_rank,
    replace,
    synchronize_state,
    this_machine,
)
from anyreduce_rllib._compat import QUEUEING_METHODS
from anyreduce_rllib._fast.metrics import speed_up
from anyreduce_rllib._fast.paths import paths_of
from anyreduce_rllib._learner.impala import BackgroundUpdates
from anyreduce_rllib._learner.modules import (
    Modes,
    optimizers_in_order,
    parameters_of,
    require_trainable,
    torch_modules,
)
from anyreduce_rllib._learner.schedules import Schedules
from anyreduce_rllib._learner.update import UpdateSync, no_sync
from anyreduce_rllib._placement import place_learner
from anyreduce_rllib._rendezvous import own_rendezvous_config
from anyreduce_rllib._settings import Settings, calling_as_opted_in

_UPDATES_BETWEEN_CHECKS = 10
# Of a parameter's norm. Unlike GPUs round the same step differently, by far less than this.
_TOLERANCE = 1e-5

State = dict[str, Any]


class Snapshot(NamedTuple):
    """All that it takes to make a learner again."""

    arguments: dict[str, Any]  # For its constructor.
    state: State
    unsaved_buffers: dict[str, Tensor]
    removed_modules: set[str]


class LearnerSync:
    """One learner's group and sync state, kept off the Learner so that no names can clash.

    Attributes:
        update: For the update that is under way, or else the next.
        removed_modules: Batches in a queue, and replay buffers, can still have their data.
    """

    _before_failed_update: State | None = None

    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self.removed_modules: set[str] = set()
        self.schedules, self.modes = Schedules(learner), Modes(learner)
        self._background: BackgroundUpdates | None = None
        self._timings = (0.0, 0.0)
        self._use(_open_group(learner.config))

    def build(self, stock_build: Callable[[], None]) -> None:
        with self.reporting_errors():
            with calling_as_opted_in():
                stock_build()
            if isinstance(self._learner, IMPALALearner):
                self._background = BackgroundUpdates(self._learner, self._backend, self._one_update)
            require_trainable(self._learner, self.group)
        self.modes.on_build()

    def share_modules(self, only: str | None = None) -> None:
        require_trainable(self._learner, self.group)
        if not self.has_peers or self._learner._anyreduce_is_replacement:
            return  # A replacement's peers are not building.
        for module_id, module in torch_modules(self._learner):
            if only in (None, module_id):
                synchronize_state(module, self._backend)
                # RLlib calls this on what it takes to be a DDP wrapper.
                replace(module, "no_sync", no_sync, must_exist=False)
        broadcast_all(self._backend, self._outside_modules())

    def on_update_request(self, method: str, update: Callable[[], Any]) -> Any:
        if self._background and method in QUEUEING_METHODS:
            return self._background.submit(update)
        with self._one_update():
            return update()

    def take_timings(self) -> tuple[float, float]:
        """Return the seconds of the updates since the last call: in collectives, and in all."""
        timings, self._timings = self._timings, (0.0, 0.0)
        return timings

    def reporting_errors(self) -> AbstractContextManager[None]:
        """Report an error in the block to the other learners, which may be waiting for this one."""
        return self._backend.guarded() if self.has_peers else contextlib.nullcontext()

    def between_updates(self) -> AbstractContextManager[None]:
        return self._background.paused() if self._background else contextlib.nullcontext()

    def at_rest(self) -> AbstractContextManager[object]:
        """Keep this learner's thread out of its updates. No other learner is needed."""
        return self._background.updating if self._background else contextlib.nullcontext()

    def snapshot(self) -> Snapshot:
        """Return the learner as it was between two updates. No other learner is needed."""
        _, arguments = self._learner.get_ctor_args_and_kwargs()
        if self.removed_modules:  # Stock leaves them in its argument.
            arguments["module_spec"] = self._learner.config.rl_module_spec
        with self.at_rest():
            # On the CPU, a state shares its memory with the weights.
            state = self._before_failed_update or copy.deepcopy(self._learner.get_state())
            buffers = {name: each.to("cpu", copy=True) for name, each in self._unsaved_buffers()}
        return Snapshot(arguments, state, buffers, self.removed_modules)

    def leave(self) -> None:
        """Close a group that has lost a learner, and undo the update that this cut short."""
        self._backend.abort()
        if self._background:
            self._background.stop()
        self.group.close()
        if state := self._before_failed_update:
            self._overwrite_state(state)
            self._before_failed_update = None

    def rejoin(self) -> None:
        self._use(_open_group(self._learner.config))

    def resume(self, snapshot: Snapshot) -> None:
        """Go on from `snapshot`, in a new group. All learners call this at once."""
        if self._background:
            self._background.stop()
        self.removed_modules = snapshot.removed_modules
        with self.reporting_errors():
            self._overwrite_state(snapshot.state)
            for name, buffer in self._unsaved_buffers():
                buffer.copy_(snapshot.unsaved_buffers.get(name, buffer))
            self.share_modules()
        if self._background:
            self._background.restart(self._backend)

    def _use(self, group: Group) -> None:
        self.group, self._backend = group, backend_of(group)
        self.has_peers = self._backend.world_size > 1
        self.update = UpdateSync(self._learner, self._backend)
        self._updates_so_far = 0

    @contextlib.contextmanager
    def _one_update(self) -> Iterator[None]:
        before = self._backend.seconds, time.perf_counter()
        with self.reporting_errors():
            if self.has_peers and Settings.of(self._learner.config).max_restarts:
                state = self._learner.get_state(not_components=COMPONENT_METRICS_LOGGER)
                self._before_failed_update = copy.deepcopy(state)
            try:
                with self._taking_fast_paths():
                    yield
            finally:
                ended, self.update = self.update, UpdateSync(self._learner, self._backend)
            ended.uneven_shards.end_update()
            if self.has_peers and self._updates_so_far % _UPDATES_BETWEEN_CHECKS == 0:
                _require_one_model(self.group, self._named_parameters())
        self._before_failed_update = None
        self._updates_so_far += 1
        communicating, busy = self._backend.seconds - before[0], time.perf_counter() - before[1]
        self._timings = self._timings[0] + communicating, self._timings[1] + busy

    def _taking_fast_paths(self) -> AbstractContextManager[None]:
        if not Settings.of(self._learner.config).fast_paths:
            return contextlib.nullcontext()
        speed_up(paths := paths_of(self._learner), self._learner.metrics)
        return paths.active()

    def _overwrite_state(self, state: State) -> None:
        self._learner._weights_seq_no = 0  # So that it takes the state's own sequence number.
        self._learner.set_state(state)

    def _unsaved_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yield those that were registered with persistent=False."""
        for module_id, module in torch_modules(self._learner):
            saved = module.state_dict()
            for name, buffer in module.named_buffers():
                if name not in saved:
                    yield f"{module_id}/{name}", buffer

    def _outside_modules(self) -> list[Tensor]:
        modules = torch_modules(self._learner)
        inside = {each for _, module in modules for each in module.parameters()}
        trained = parameters_of(optimizers_in_order(self._learner).values())
        return [parameter for parameter in trained if parameter not in inside]

    def _named_parameters(self) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {
            f"parameter {name!r} of RLModule {module_id!r}": parameter
            for module_id, module in torch_modules(self._learner)
            for name, parameter in module.named_parameters()
        }
        own = enumerate(self._outside_modules())
        return named | {f"the Learner's own parameter {number}": each for number, each in own}


def _open_group(config: Any) -> Group:
    options = Settings.of(config).options
    place = functools.partial(place_learner, config, this_machine())
    if config.num_learners > 1:
        group = init_group(options, place, own_rendezvous_config(), monitored=True)
        backend_of(group).monitor_calls()
        return group
    return init_single_rank(options, place())


@torch.no_grad()
def _require_one_model(group: Group, parameters: Mapping[str, Tensor]) -> None:
    """Check that the learners are still one model, from two numbers for each parameter."""
    if not parameters:
        return
    own = torch.stack([_fingerprint(parameter) for parameter in parameters.values()])
    everyone = group.all_gather(own).cpu().nan_to_num()
    differences = (everyone - everyone[0]).abs().amax(dim=2)
    for learner, position in (differences > _TOLERANCE * everyone[0, :, 1]).nonzero().tolist():
        raise CollectiveError(
            f"The learners are no longer one model: {list(parameters)[position]} differs between "
            f"learner 0 and learner {learner}.\nChange parameters only through optimizers given "
            "to register_optimizer(), or else in the same way on every learner."
        )
    if differences.any():  # Rounding would add up over a long run.
        broadcast_all(backend_of(group), list(parameters.values()))


def _fingerprint(parameter: Tensor) -> Tensor:
    total = parameter.sum(dtype=torch.float64)
    return torch.stack([total, torch.linalg.vector_norm(parameter, dtype=torch.float64)])
