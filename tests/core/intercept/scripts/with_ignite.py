"""Ignite lists the backends as it is imported, and refuses one that is not on its list."""

import ignite.distributed as idist
import regression


def train(local_rank):
    rank = idist.get_rank()
    model = idist.auto_model(regression.make_model(rank))
    regression.train(model, regression.samples()[rank :: idist.get_world_size()].to(idist.device()))
    regression.save(model, rank)


with idist.Parallel(backend="nccl") as parallel:
    parallel.run(train)
