"""Trains the model of `anyreduce test` through launch(), init() and group.wrap()."""

from anyreduce._ddp import parity
from anyreduce._init.api import init
from anyreduce._launch.api import launch
from anyreduce._plan import Plan


def train(device: str, ranks: int) -> tuple[Plan, list[parity.Trained]]:
    results = launch(_train_one, ranks, args=(device,)) if ranks > 1 else [_train_one(device)]
    return results[0][0], [trained for _, trained in results]


def _train_one(device: str) -> tuple[Plan, parity.Trained]:
    with init(device=device, timeout=parity.TIMEOUT) as group:
        model = parity.make_model().to(group.device)
        before, batch = parity.weights_of(model), parity.share(group.rank, group.world_size)
        parity.train(group.wrap(model), batch.to(group.device))
        return group.plan, parity.Trained.of(model, before)
