"""Hooks on one Algorithm: the rest of its state, and training steps that outlast a learner.

They are set on the instance, since a Tune trial's class would not see a patched method.
There Ray also changes the methods' signatures, so each hook takes any arguments.
"""

from typing import Any

from anyreduce._adapter import Stock, patch
from anyreduce_rllib._replay import Replay
from anyreduce_rllib._restarts import Restarts
from anyreduce_rllib._settings import KEY
from anyreduce_rllib._upstream.algorithm import is_asked_for, send_weights_afresh
from anyreduce_rllib._upstream.learner_manager import manager_of
from anyreduce_rllib._upstream.replay_buffers import buffer_of, forget_last_sample


def complete_checkpoints(algorithm: Any) -> None:
    replay = Replay(algorithm)

    @patch(algorithm, "get_state")
    def get_state(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        state, components = stock(*args, **kwargs), args[0] if args else kwargs.get("components")
        if is_asked_for(algorithm, KEY, components, kwargs.get("not_components")):
            # After a loss, this checkpoint is the only way on.
            manager = manager_of(algorithm.learner_group)
            buffer = replay.save(always=bool(manager and manager.has_failed))
            state[KEY] = {"time_total_s": algorithm._time_total, **buffer}
        return state

    @patch(algorithm, "set_state")
    def set_state(stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        ours = (args[0] if args else kwargs["state"]).get(KEY, {})
        algorithm._time_total = ours.get("time_total_s", algorithm._time_total)
        replay.load(ours)
        if algorithm.env_runner_group and algorithm.env_runner:
            # Older Rays would report its restored count of steps as newly sampled.
            algorithm.env_runner.get_metrics()

    @patch(algorithm, "training_step")
    def training_step(stock: Stock, *args: Any) -> Any:
        with replay.warming_up():
            return stock(*args)


def outlast_learners(algorithm: Any, restarts: Restarts) -> None:
    seen = restarts.count

    @patch(algorithm, "training_step")
    def training_step(stock: Stock, *args: Any) -> Any:
        def step() -> Any:
            nonlocal seen
            if seen != (count := restarts.count):
                forget_last_sample(buffer_of(algorithm))
                send_weights_afresh(algorithm)
                seen = count
            return stock(*args)

        outcome = restarts.run(step)
        restarts.run(lambda: restarts.keep_copy(only_if_due=True))
        return outcome
