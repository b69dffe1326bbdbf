"""The task in plain PyTorch, through launch(), init() and group.wrap()."""

from anyreduce._launch.api import launch
from anyreduce._plan import Plan
from anyreduce._startup import init
from anyreduce._verify import task


def train(device: str, ranks: int) -> tuple[Plan, list[task.Trained]]:
    results = launch(_train_one, ranks, args=(device,)) if ranks > 1 else [_train_one(device)]
    return results[0][0], [trained for _, trained in results]


def _train_one(device: str) -> tuple[Plan, task.Trained]:
    with init(device=device, timeout=task.TIMEOUT) as group:
        model = task.make_model().to(group.device)
        before, batch = task.weights_of(model), task.share(group.rank, group.world_size)
        task.train(group.wrap(model), batch.to(group.device))
        return group.plan, task.Trained.of(model, before)
