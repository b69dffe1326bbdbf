"""split(), and what a framework's strategy needs beside it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anyreduce._devices.placement import DeviceLike
from anyreduce._devices.spills import watch_for_spills
from anyreduce._errors import OptionError
from anyreduce._log import note_once
from anyreduce._split.call import Call, Site, notice_replaced_tensors
from anyreduce._split.layers import Layer, find_branches, tensors_of
from anyreduce._split.methods import Apply, Conversion, Forward, Split
from anyreduce._split.options import SplitOptions, choose_cards
from anyreduce._split.patches import patch_autograd
from anyreduce._split.peer_copies import ensure_sound_copies
from anyreduce._split.planner import Planner
from anyreduce._split.structures import moved

Model = TypeVar("Model", bound=nn.Module)


def split(
    model: Model,
    devices: Sequence[DeviceLike] | int | None = None,
    *,
    shares: Sequence[float] | None = None,
    chunks: int = 1,
) -> Model:
    """Put a model's layers on several GPUs, and return that same model. It runs in this process.

    Inputs may be on the host or the first GPU, and outputs come back on the first GPU.

    Args:
        model: Best given while it is still on the host, since it need not fit on one GPU.
        devices: The GPUs, in order, or their number. By default, all that are visible.
        shares: Each GPU's part of the model, such as (2, 1). By default they follow free memory,
            or speed with `chunks`, and layers may move once a training step has been measured.
        chunks: Cut each batch into this many pieces, so that the GPUs work at once. BatchNorm,
            and anything else that mixes rows, then sees one piece at a time.

    Raises:
        OptionError: An argument cannot be used.
        PlacementError: There is no such GPU, or the model does not fit.
    """
    options = SplitOptions.parse(shares, chunks)
    _require_splittable(model)
    cards = choose_cards(devices)
    options.require_a_share_each(len(cards))
    ensure_sound_copies(cards)
    watch_for_spills()
    patch_autograd()
    notice_replaced_tensors()

    branches, shared = find_branches(model), Split(cards[0], options.chunks)
    sites = {Site(None, cards[0], branch.own): branch.layers for branch in branches}
    move = functools.partial(_move, weakref.ref(model), sites, cards[0])
    shared.planner = Planner(model, branches[-1].layers, cards, options, move)

    def install() -> None:
        unsplit(model)
        for branch, site in zip(branches, sites, strict=True):
            Forward(branch.module, site, shared, branch.has_successor).install()
            Apply(branch.module, site).install()

    shared.planner.start(install)
    return model


def unsplit(model: nn.Module) -> None:
    """Give the modules their own methods back. Their tensors stay where they are."""
    for module in model.modules():
        for method in list(vars(module).values()):
            if isinstance(method, Forward | Apply):
                method.remove()
                vars(module).pop("hf_device_map", None)


def run_step(model: nn.Module, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call code that uses a split model's parts, such as a training_step(), as the model's own."""
    forward = vars(model)["forward"]
    first = forward.split.first
    measuring = forward.split.measuring(forward.site, (args, kwargs))
    with measuring as measurement, Call(first, measurement).running():
        output = step(*args, **kwargs)
    if measurement and forward.split.chunks > 1 and not forward.split.has_cut:
        note_once(
            "`chunks` has had no effect. It cuts a batch that the step passes to one module which "
            "is on several GPUs, as in self(x) or self.model(x)."
        )
    return moved(output, first)


def run_beside(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call code that may mix a model's weights, such as a callback. The model need not be split."""
    if not isinstance(forward := vars(model).get("forward"), Forward):
        return function(*args, **kwargs)
    with Call(forward.split.first).running():
        return function(*args, **kwargs)


def _require_splittable(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"split() takes a torch.nn.Module, and not a {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, tensors_of(model))):
        raise OptionError(
            "The model has lazy layers, whose sizes are not known yet.\n"
            "Call it once on a small batch, and then split it."
        )
    for module in model.modules():
        if hasattr(module, "_hf_hook"):
            raise OptionError(
                "Accelerate has placed this model, and would go on moving its inputs.\n"
                "Load it without `device_map`, and then split it."
            )
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise OptionError(
                f"{type(module).__name__} copies the model to each GPU, and split() is used in "
                "its place.\nSplit the model without that wrapper."
            )


def _move(
    reference: weakref.ref[nn.Module],
    sites: dict[Site, Sequence[Layer]],
    first: torch.device,
    homes: WeakIdKeyDictionary,
) -> None:
    """Bring the sites and the tensors into line with the layers' cards."""
    for site, layers in sites.items():
        cards = {layer.card for layer in layers}
        site.card = cards.pop() if len(cards) == 1 else None
        site.own_card = (site.layer and site.layer.card) or site.card or first

    def place(tensor: Tensor, card: torch.device) -> Tensor:
        card = homes.get(tensor, card)
        homes[result := tensor if tensor.is_meta else tensor.to(card)] = card  # It may be shared.
        return result

    if (model := reference()) is not None:
        model._apply(Conversion(place, first))
        if hasattr(model, "_no_split_modules"):
            # Without this, Transformers' Trainer would wrap the model in DataParallel.
            layers = next(reversed(sites.values()))
            vars(model)["hf_device_map"] = {
                each.name: each.card and each.card.index for each in layers
            }
