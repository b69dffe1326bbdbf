"""The class that a checkpoint names."""

import types
from typing import Any, cast

from ray.rllib.utils import checkpoints
from ray.train._internal.worker_group import RayTrainWorker

from anyreduce._adapter import replace


def without_actor_wrappers(cls: type) -> type:
    """Return the class that Ray and Ray Train subclassed to make `cls`, an actor's class."""
    cls = cast(type, vars(cls).get("__ray_actor_class__", cls))
    return cls.__bases__[0] if RayTrainWorker in cls.__bases__ else cls


def store_classes_without_actor_wrappers() -> None:
    """Stock stores an actor's class by value, with the names or bytecode of all of its methods.

    Ours are among them, whether or not the config has opted in. This replaces the module's
    `pickle`, since a Tune trial's class would not see a patched save_to_path().
    """
    stock = vars(checkpoints)["pickle"]

    def dump(value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, dict) and "ctor_args_and_kwargs" in value:
            value = value | {"class": without_actor_wrappers(value["class"])}
        stock.dump(value, *args, **kwargs)

    replace(checkpoints, "pickle", types.SimpleNamespace(**vars(stock) | {"dump": dump}))
