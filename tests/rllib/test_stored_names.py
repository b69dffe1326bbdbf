"""A new checkpoint holds data and a few names, and opens where anyreduce is not installed."""

import io
import os
import pickle
import pickletools
import re
import shutil
import sys

import pytest
from ray import tune

from anyreduce_rllib import configure
from tests.core.intercept.test_serving import WINDOWS_PC
from tests.released.stored import pickles_in
from tests.rllib.algorithms import CONFIGS
from tests.rllib.driver.test_resuming import COSINE
from tests.rllib.driver.test_unedited import UTF8
from tests.rllib.runs import running, small_ppo
from tests.support.clusters import cluster
from tests.support.machines import CPU, Host
from tests.support.processes import ROOT, Job, run

# Every later release must keep these.
NAMES = {
    "anyreduce_rllib._settings.MARKER",  # In any config. It opens as None without anyreduce.
    "anyreduce_rllib._learner.AnyReduceLearner",  # These two only in a Learner's own class.
    "anyreduce_rllib._stepping.SteppingLearner",
}
WITHOUT_US = """
import pickle, sys
import numpy, ray, torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModule

gpus = torch.cuda.device_count()
ray.init(num_cpus=4, num_gpus=gpus, include_dashboard=False, object_store_memory=100 << 20)
for path in sys.argv[1:]:
    folder = f"{path}/learner_group/learner/rl_module/default_policy"
    with open(f"{folder}/module_state.pkl", "rb") as file:
        saved = pickle.load(file)
    # Only a learner's copy has target networks.
    own = {name: each for name, each in saved.items() if "target" not in name}
    numpy.testing.assert_equal(RLModule.from_checkpoint(folder).get_state(), own)
    algorithm = Algorithm.from_checkpoint(path)
    numpy.testing.assert_equal(algorithm.learner_group.get_weights()["default_policy"], saved)
    assert algorithm.config.learner_config_dict["anyreduce"]["plugin"] is None
    print("Iteration", algorithm.train()["training_iteration"], flush=True)
    algorithm.stop()
"""


def ours_in(folder):
    """The names of ours in its pickles, and the source files of any bytecode of ours."""
    found = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    for _, data in pickles_in(folder):
        Noting(io.BytesIO(data)).load()
        found |= {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    ours = {name for name in found if re.search(r"^anyreduce\w*\.|anyreduce\w*[/\\]_.*\.py$", name)}
    return ours - {name.rpartition(".")[0] for name in NAMES}


def save_every_way(folder):
    sys.stdout.reconfigure(errors="replace")  # Tune prints paths.
    dqn = CONFIGS["DQN"]().update_from_dict(COSINE).training(store_buffer_in_checkpoints=True)
    with running(configure(dqn).build_algo()) as algorithm:
        algorithm.train()
        algorithm.save_to_path(str(folder / "plain"))
    once = tune.RunConfig(
        name="experiment",
        storage_path=str(folder),
        stop={"training_iteration": 1},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
    )
    config = configure(small_ppo(num_learners=1), max_restarts=1)
    try:
        assert not tune.Tuner("PPO", param_space=config, run_config=once).fit().errors
    finally:
        sys.stdout.reconfigure(errors="strict")
    return ours_in(folder)


def assert_stock_trains_on(folder, host):
    checkpoints = [file.parent for file in folder.rglob("rllib_checkpoint.json")]
    (hiding := folder / "not installed").mkdir()
    for package in ("anyreduce", "anyreduce_rllib"):
        (hiding / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    path = os.pathsep.join([str(hiding), os.environ["PYTHONPATH"]])
    with Job(host=host, env={"PYTHONPATH": path}) as job:
        process = job.start("-c", WITHOUT_US, *checkpoints)
        job.wait()
        assert process.returncode == 0
        assert re.findall(r"Iteration (\d+)", job.output()) == ["2", "2"]


@pytest.mark.old_releases
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_the_names_of_ours_in_a_new_checkpoint(in_cluster, tmp_path):
    assert in_cluster(save_every_way, tmp_path) == NAMES


def save_in_a_cluster(folder):
    with cluster(num_cpus=4):
        save_every_way(folder)


@pytest.mark.slow
def test_stock_opens_it_where_we_are_not_installed(tmp_path):
    run(save_in_a_cluster, tmp_path)
    assert_stock_trains_on(tmp_path, CPU)


@pytest.mark.exhaustive
def test_both_hold_for_an_unedited_script_under_run(tmp_path):
    with Job(host=WINDOWS_PC, env=UTF8) as job:
        process = job.start("-m", "anyreduce", "run", ROOT / "tests" / "released" / "unedited.py")
        job.wait()
        assert process.returncode == 0
        folder = shutil.copytree(job.folder / "unedited", tmp_path / "unedited")
    assert run(ours_in, folder) == NAMES
    assert_stock_trains_on(folder, Host(2, nccl="working"))
