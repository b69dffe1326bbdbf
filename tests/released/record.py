"""Stores what a release writes: `python -m tests.released.record FOLDER`, through the public API.

Run it once for a release, with that release installed, behind loopback-only and
`simgpu --gpus 2 --nccl absent`. The files name the host and the folders that they were made in.
"""

import contextlib
import functools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import lightning as L
import ray
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.tune.execution.tune_controller import TuneController

import anyreduce
import anyreduce_lightning
import anyreduce_rllib
from anyreduce_rllib.train import AnyReduceConfig
from tests.released import api
from tests.released.stored import buffer_state, learner_state, learner_states, plain

ERRORS = ("AnyReduceError", "BackendError", "CollectiveError", "OptionError", "PlacementError")
WITHOUT_RAY = """
import pickle, sys
sys.modules["ray"] = None
try:
    import anyreduce_rllib
except ImportError as error:
    sys.stdout.buffer.write(pickle.dumps(error))
"""


def tiny_ppo(learners):
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.learners(num_learners=learners).rl_module(model_config={"fcnet_hiddens": [4]})
    config.training(train_batch_size_per_learner=64, minibatch_size=32, num_epochs=1)
    return anyreduce_rllib.configure(config, "cpu", "shm", "first_gpu", timeout=77)


def train_and_save(config, name):
    trained = config.build_algo()
    trained.train()
    trained.save_to_path(os.path.abspath(name))
    state = learner_states(trained)[0]
    trained.stop()
    return state


def algorithm():
    return train_and_save(tiny_ppo(learners=2), "algorithm")


def remote_learner():
    return train_and_save(tiny_ppo(learners=1), "remote_learner")


def replay():
    """With a schedule, a scheduler, a replay buffer and max_restarts."""
    config = DQNConfig().environment("CartPole-v1").learners(num_learners=1)
    config.env_runners(num_env_runners=0, rollout_fragment_length=8)
    config.rl_module(model_config={"fcnet_hiddens": [4], "head_fcnet_hiddens": []})
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=64)
    config.training(train_batch_size_per_learner=16, num_steps_sampled_before_learning_starts=32)
    config.training(store_buffer_in_checkpoints=True, replay_buffer_config={"capacity": 100})
    config.training(target_network_update_freq=20, epsilon=[[0, 1.0], [1000, 0.1]])
    cosine = functools.partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=50)
    config.experimental(_torch_lr_scheduler_classes=[cosine])
    trained = anyreduce_rllib.configure(config, "cpu", max_restarts=3).build_algo()
    trained.train()
    trained.save_to_path(os.path.abspath("replay"))
    state = {"learner": learner_states(trained)[0], "buffer": buffer_state(trained)}
    trained.stop()
    return state


def unedited():
    script = Path(__file__).with_name("unedited.py")
    subprocess.run([sys.executable, "-m", "anyreduce", "run", sys.executable, script], check=True)
    return json.loads(Path("expected.json").read_text())


def hook():
    """What `anyreduce enable` leaves in an environment."""
    subprocess.run([sys.executable, "-m", "anyreduce", "enable"], check=True)
    os.mkdir("hook")
    for file in Path(sysconfig.get_path("purelib")).glob("_anyreduce_hook.*"):
        shutil.copy(file, "hook")
    subprocess.run([sys.executable, "-m", "anyreduce", "disable"], check=True)


def learner():
    trained = tiny_ppo(learners=0).build_algo()
    trained.train()
    (own,) = (each.get() for each in trained.learner_group.foreach_learner(lambda own: own))
    own.save_to_path(os.path.abspath("learner"))
    return learner_state(own)


def experiment():
    """Interrupted after the first of its two iterations."""
    step = TuneController.step

    def step_or_interrupt(controller):
        step(controller)
        if any(trial.has_checkpoint() for trial in controller.get_trials()):
            signal.raise_signal(signal.SIGUSR1)

    TuneController.step = step_or_interrupt
    run = tune.RunConfig(
        name="experiment",
        storage_path=os.getcwd(),
        stop={"training_iteration": 2},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    )
    (result,) = tune.Tuner(PPO, param_space=tiny_ppo(learners=0), run_config=run).fit()
    assert result.metrics["training_iteration"] == 1
    return {"anyreduce": result.metrics["anyreduce"], "trial_id": result.metrics["trial_id"]}


def fit_and_save(path):
    strategy = anyreduce_lightning.AnyReduceStrategy("shm")
    trainer = L.Trainer(devices=2, strategy=strategy, max_epochs=1, barebones=True)
    trainer.fit(model := BoringModel())
    trainer.save_checkpoint(path)
    return {"step": trainer.global_step, "weights": plain(model.cpu().state_dict())}


def lightning():
    os.mkdir("lightning")
    return anyreduce.launch(fit_and_save, 2, args=("lightning/last.ckpt",))[0]


def pickles():
    plan = anyreduce.launch(lambda: anyreduce.init().plan, 2)[0]
    objects = {
        "plan": plan,
        "train_config": AnyReduceConfig("gloo", "cpu", timeout=77),
        "rllib_config": tiny_ppo(learners=2),
        "errors": [getattr(anyreduce, name)(f"a {name}") for name in ERRORS],
        "import_error": pickle.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_RAY])),
    }
    trained = tiny_ppo(learners=0).build_algo()
    trained.train()
    (own,) = (each.get() for each in trained.learner_group.foreach_learner(lambda own: own))
    os.mkdir("pickles")
    with anyreduce.init(device="cpu") as group:
        objects |= {"learner": own, "group": group, "functions": (anyreduce.init, anyreduce.launch)}
        objects["wrapped"] = group.wrap(torch.nn.Linear(2, 1))
        for name, value in objects.items():
            Path("pickles", name).write_bytes(ray.cloudpickle.dumps(value))
    return {"ranks": [vars(rank) for rank in plan.ranks], "learner": learner_state(own)}


def record(store, folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("expected.json").write_text(json.dumps(store()))
        shutil.make_archive(str(folder / store.__name__), "zip")


def main(folder):
    folder.mkdir()
    (folder / "api.txt").write_text("".join(f"{line}\n" for line in api.describe()))
    for command in ("doctor", "bench", "test"):
        report = subprocess.check_output([sys.executable, "-m", "anyreduce", command, "--json"])
        (folder / f"{command}.json").write_text(json.dumps(json.loads(report)) + "\n")
    for store in (hook, unedited):
        record(store, folder)
    ray.init(num_cpus=4, num_gpus=torch.cuda.device_count(), include_dashboard=False)
    for store in (pickles, lightning, learner, remote_learner, algorithm, replay, experiment):
        record(store, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
