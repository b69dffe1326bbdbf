"""Ray Train's TorchTrainer with its default config, and a worker on each GPU."""

import os

import ray
import ray.train.torch
import regression
import torch


def train(config):
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    model = ray.train.torch.prepare_model(regression.make_model(rank))
    batch = regression.samples()[rank::world_size].to(ray.train.torch.get_device())
    regression.train(model, batch)
    os.chdir(config["folder"])
    regression.save(model, rank)


gpus = torch.cuda.device_count()
ray.init(num_cpus=4, num_gpus=gpus, include_dashboard=False, object_store_memory=100 << 20)
ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"folder": os.getcwd()},
    scaling_config=ray.train.ScalingConfig(num_workers=gpus, use_gpu=True),
).fit()
