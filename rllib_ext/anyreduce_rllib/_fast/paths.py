"""FastPaths, which proves each fast path against stock's and records which are in use."""

import contextlib
import random
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, get_args

import numpy as np
import torch

from anyreduce._adapter import log, setting

# These names are in users' results.
Path = Literal[
    "observations",
    "action_sampling",
    "actions",
    "copies",
    "unbatching",
    "modes",
    "mlp_inference",
    "metrics",
    "weights",
    "transitions",
    "value_pass",
    "minibatches",
    "ppo_loss",
    "mlp_training",
    "fused_adam",
]
PATHS: tuple[Path, ...] = get_args(Path)


class FastPaths:
    """The fast paths of one env runner, group of runners or learner.

    Attributes:
        owner: A weak proxy of it.
        pipelines: What runs in place of each connector pipeline, by its id.
        plans: What has been worked out about its other parts, for the present sample() or update().
    """

    def __init__(self, owner: Any) -> None:
        self.owner = weakref.proxy(owner)
        self.pipelines: dict[int, Any] = {}
        self.plans: dict[object, Any] = {}
        self._verdicts: dict[Path, dict[Hashable, bool]] = {path: {} for path in PATHS}
        self._used: set[Path] = set()

    @property
    def device(self) -> torch.device:
        return self.owner._device  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        try:
            with setting(ACTIVE, self):
                yield
        finally:
            self.plans.clear()

    def allows(self, path: Path, cases: Collection[Hashable], prove: Callable[[], None]) -> bool:
        """Whether `path` may serve a call.

        Args:
            path: The one that asks.
            cases: What sets this call apart from others. `prove` is run if any case is new.
            prove: Raises unless the path gives stock's result. It must leave no trace.
        """
        verdicts = self._verdicts[path]
        for case in cases:
            if case not in verdicts:
                verdicts |= dict.fromkeys(set(cases) - verdicts.keys(), _holds(path, prove))
            if not verdicts[case]:
                return False
        self._used.add(path)
        return True

    def take_used(self) -> set[Path]:
        """Return the paths that have served since the last call."""
        used, self._used = self._used, set()
        return used


# Those of the env runner that is sampling, or of the learner that is updating, on this thread.
ACTIVE: ContextVar[FastPaths | None] = ContextVar("fast_paths", default=None)
# Kept off their owners, so that no copy or pickle of those has them.
_BY_OWNER: weakref.WeakKeyDictionary[object, FastPaths] = weakref.WeakKeyDictionary()


def paths_of(owner: object) -> FastPaths:
    if owner not in _BY_OWNER:
        _BY_OWNER[owner] = FastPaths(owner)
    return _BY_OWNER[owner]


def require_alike(
    fast: Callable[[], Any],
    stock: Callable[[], Any],
    *,
    draws_on: torch.device | None = None,
    rtol: float = 1e-4,
) -> None:
    """Raise unless both give the same, to rounding.

    With `draws_on`, they must also draw the same random numbers, which are then put back.
    """
    if draws_on:
        (found, our_states), (expected, states) = (_undrawn(f, draws_on) for f in (fast, stock))
        np.testing.assert_equal(our_states, states, "They drew other random numbers.")
    else:
        found, expected = fast(), stock()
    torch.testing.assert_close(found, expected, rtol=rtol, atol=rtol / 10, equal_nan=True)


def _holds(path: Path, prove: Callable[[], None]) -> bool:
    try:
        with setting(ACTIVE, None):  # So that stock's side of the proof is all stock's.
            prove()
    except Exception as error:  # If stock raised it, stock is about to raise it again.
        log.info("The fast path %r steps aside, since its proof has failed: %r", path, error)
        return False
    return True


def _undrawn(compute: Callable[[], Any], device: torch.device) -> tuple[Any, list[Any]]:
    """Return the result and the random states that it left, and put the earlier states back."""
    gpus = [] if device.type == "cpu" else [device]
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
            result = compute()
            of_gpus = [torch.get_device_module(each).get_rng_state(each) for each in gpus]
            of_torch = [each.numpy() for each in (torch.get_rng_state(), *of_gpus)]
            return result, [random.getstate(), np.random.get_state(), *of_torch]
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
