"""TorchTrainer with our config, in plain PyTorch and with Lightning, against one process."""

import os
import pickle
from pathlib import Path

import pytest
import ray.train
import torch

import anyreduce
from tests.lightning.models import assert_matches_one_process, train
from tests.rllib.runs import OLD_RAY
from tests.support.clusters import cluster
from tests.support.machines import Host, weights
from tests.support.processes import Job, caught, run


def descend(model, points):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model(points) - 1).square().mean().backward()
        optimizer.step()
    return weights(model)


def linear(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(3, 1, dtype=torch.float64)


POINTS = torch.arange(24.0, dtype=torch.float64).sin().view(8, 3)


def train_loop(config):
    from ray.train.lightning import RayLightningEnvironment, RayTrainReportCallback, prepare_trainer
    from ray.train.torch import get_device, prepare_model

    from anyreduce_lightning.ray import AnyReduceStrategy

    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    result = train(
        strategy=AnyReduceStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback()],
        enable_checkpointing=False,
        prepare=prepare_trainer,
    )
    result["plain"] = descend(prepare_model(linear(rank)), POINTS[rank::workers].to(get_device()))
    Path(config["folder"], f"worker-{rank}").write_bytes(pickle.dumps(result))


def fit(storage, workers, use_gpu=True, **options):
    from ray.train.torch import TorchTrainer

    from anyreduce_rllib.train import AnyReduceConfig

    reported = TorchTrainer(
        train_loop,
        train_loop_config={"folder": os.getcwd()},
        torch_config=AnyReduceConfig(**options),
        scaling_config=ray.train.ScalingConfig(num_workers=workers, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(storage_path=storage),
    ).fit()
    assert reported.metrics["step"] == 8
    return [pickle.loads(Path(f"worker-{rank}").read_bytes()) for rank in range(workers)]


def fit_in_a_cluster(storage, workers):
    with cluster(num_cpus=4):
        return fit(storage, workers)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("host", "backend"),
    [
        pytest.param(
            Host(2, nccl="broken", gloo="no-transport"),
            "shm",
            marks=pytest.mark.exhaustive,
        ),
        (Host(2, distributed=False), "shm"),
        pytest.param(Host(2, nccl="working"), "nccl", marks=pytest.mark.exhaustive),
        (Host(1, distributed=False), "none"),
    ],
    ids=str,
)
def test_workers_on_gpus(host, backend, tmp_path):
    if OLD_RAY and not host.distributed:
        pytest.skip("this Ray cannot import TorchTrainer without torch.distributed")
    variables = {"PYTHONIOENCODING": "utf-8"}  # Tune prints its folder.
    with Job(fit_in_a_cluster, str(tmp_path), host.gpus, host=host, env=variables) as job:
        job.start()
        (results,) = job.results(1)
        assert job.output().count(f", backend {backend}") == 1
    assert sorted(gpu for r in results for gpu in r["seen_on"]) == ["GPU 0", "GPU 1"][: host.gpus]
    assert results[0]["plan"].backend == backend
    assert_matches_one_process(results)
    for result in results:
        torch.testing.assert_close(result["plain"], descend(linear(0), POINTS), rtol=0, atol=1e-10)


def ask_for_the_impossible(storage):
    with cluster(num_cpus=4, num_gpus=2):
        no_gpu = caught(fit, storage, 2)
        return str(no_gpu), str(caught(fit, storage, 2, use_gpu=False, backend="nccl"))


@pytest.mark.exhaustive
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_or_backend_is_an_error(tmp_path):
    no_gpu, no_nccl = run(ask_for_the_impossible, str(tmp_path), env={"CUDA_VISIBLE_DEVICES": None})
    assert "use_gpu=True was asked for" in no_gpu
    assert 'backend="nccl" was asked for' in no_nccl


def test_bad_options():
    from anyreduce_rllib.train import AnyReduceConfig

    with pytest.raises(anyreduce.OptionError, match="Did you mean 'timeout'"):
        AnyReduceConfig(timeout_s=5)
    with pytest.raises(anyreduce.OptionError, match="Did you mean 'gloo'"):
        AnyReduceConfig("glo")
