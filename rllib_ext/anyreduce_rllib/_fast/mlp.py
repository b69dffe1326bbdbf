"""RLlib's default PPO module as plain layers, with no `nn.Module` calls and no autograd.

For networks this small, those take longer than the arithmetic.
"""

from collections.abc import Sequence
from typing import Any

import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.columns import Columns
from torch import Tensor, nn

from anyreduce._adapter import Stock
from anyreduce_rllib._fast.known import hooks_of, is_stock, is_stock_layer
from anyreduce_rllib._fast.paths import ACTIVE, FastPaths, require_alike

Gradients = dict[Any, Tensor | None]
_LAYERS = nn.Linear, nn.Tanh, nn.ReLU
_NARROW = 16  # On a CPU, a product with fewer columns is several times faster when transposed.
_CONTAINERS = {"TorchActorCriticEncoder", "TorchMLPEncoder", "TorchMLP", "Sequential"}
_CONTAINERS |= {"TorchMLPHead", "TorchFreeLogStdMLPHead"}
_METHODS = "forward_exploration _forward_exploration forward_train _forward_train _forward"


class Chain:
    """Linear layers, and their activations."""

    def __init__(self, part: nn.Module | None) -> None:
        self._layers: list[Any] = [
            each for each in (part.modules() if part else ()) if type(each) in _LAYERS
        ]

    def forward(self, rows: Tensor) -> list[Tensor]:
        """Return each layer's input, and last the output. An activation overwrites its input."""
        kept = [rows]
        for layer in self._layers:
            if type(layer) is nn.Linear:
                own: Any = layer._parameters
                rows = nn.functional.linear(rows, own["weight"], own["bias"])
            else:
                rows = rows.tanh_() if type(layer) is nn.Tanh else rows.relu_()
            kept.append(rows)
        return kept

    def backward(
        self, kept: Sequence[Tensor], gradient: Tensor, into: Gradients, *, is_first: bool = False
    ) -> Tensor:
        """Put the parameters' gradients `into` the dict, and return the input's unless `is_first`.

        The output's `gradient` may be overwritten.
        """
        for position, layer in reversed(list(enumerate(self._layers))):
            output = kept[position + 1]
            if type(layer) is nn.Tanh:
                torch.ops.aten.tanh_backward.grad_input(gradient, output, grad_input=gradient)
            elif type(layer) is nn.ReLU:
                torch.ops.aten.threshold_backward.grad_input(
                    gradient, output, 0, grad_input=gradient
                )
            else:
                weight, bias = layer._parameters["weight"], layer._parameters["bias"]
                if weight.requires_grad:
                    into[weight] = _of_weight(gradient, kept[position])
                if bias is not None and bias.requires_grad:
                    into[bias] = gradient.sum(0)
                if position or not is_first:
                    gradient = gradient.mm(weight)
        return gradient


class Mlp:
    """The actor and the critic of one module, which must pass `_is_known`.

    Attributes:
        case: What a proof must have covered.
    """

    def __init__(self, module: Any) -> None:
        self.case = hash((module.pi.clip_log_std, *map(type, module.modules())))
        encoder = module.encoder
        self._is_shared, self._head = encoder.config.shared, module.pi
        self._has_free_std = hasattr(module.pi, "log_std")
        self._actor = Chain(encoder.encoder if self._is_shared else encoder.actor_encoder)
        self._critic = Chain(getattr(encoder, "critic_encoder", None))
        self._pi, self._vf = Chain(module.pi), Chain(getattr(module, "vf", None))

    def logits(self, observations: Tensor) -> Tensor:
        outputs = self._pi.forward(self._actor.forward(observations)[-1])[-1]
        return self._limited(self._joined(outputs))

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor, list[list[Tensor]]]:
        """Return the logits, the values, and what `backward` needs."""
        actor = self._actor.forward(observations)
        critic = actor if self._is_shared else self._critic.forward(observations)
        pi, vf = self._pi.forward(actor[-1]), self._vf.forward(critic[-1])
        return self._limited(self._joined(pi[-1])), vf[-1].squeeze(-1), [actor, critic, pi, vf]

    def backward(
        self, kept: list[list[Tensor]], logits: Tensor, values: Tensor | None
    ) -> Gradients:
        """Return the parameters' gradients, given those of the logits and of the values."""
        found: Gradients = {}
        actor, critic, pi, vf = kept
        if self._head.clip_log_std:
            logits = logits * (self._limited(raw := self._joined(pi[-1])) == raw)
        if self._has_free_std:
            logits, of_log_std = logits.chunk(2, dim=-1)
            if self._head.log_std.requires_grad:
                found[self._head.log_std] = of_log_std.sum(0)
        of_actor = self._pi.backward(pi, logits, found)
        if values is not None:
            of_critic = self._vf.backward(vf, values, found)
            if self._is_shared:
                of_actor = of_actor + of_critic
            else:
                self._critic.backward(critic, of_critic, found, is_first=True)
        self._actor.backward(actor, of_actor, found, is_first=True)
        return found

    def _joined(self, outputs: Tensor) -> Tensor:
        if not self._has_free_std:
            return outputs
        return torch.cat([outputs, self._head.log_std.expand_as(outputs)], dim=-1)

    def _limited(self, logits: Tensor) -> Tensor:
        if not self._head.clip_log_std:
            return logits
        (means, log_stds), limit = logits.chunk(2, dim=-1), self._head.log_std_clip_param_const
        return torch.cat([means, log_stds.clamp(-limit, limit)], dim=-1)


def mlp_of(paths: FastPaths, module: Any) -> Mlp | None:
    """Return None unless the module is an Mlp, with no code of the user's in it right now."""
    if type(module) is not DefaultPPOTorchRLModule:
        return None
    if (kind := paths.device.type) not in ("cpu", "cuda") or torch.is_autocast_enabled(kind):
        return None
    if (known := paths.plans.get(module)) is None or known[0] != known[1]:
        # A callback may add a hook, or replace a layer or a method, in the middle of a call.
        tables = [*hooks_of(module), *(layer._modules for layer in module.modules())]
        names = [vars(layer).keys() for layer in module.modules()]
        as_now = [*(each.copy() for each in tables), *map(set, names)]
        mlp = Mlp(module) if _is_known(module) else None
        known = paths.plans[module] = [*tables, *names], as_now, mlp
    return known[2]


def forward_exploration(stock: Stock, module: Any, batch: Any, **options: Any) -> Any:
    inherited = super(DefaultPPOTorchRLModule, module).forward_exploration  # It may not be `stock`.
    if (paths := ACTIVE.get()) and (mlp := mlp_of(paths, module)):

        def outputs() -> Any:
            with torch.no_grad():
                return {Columns.ACTION_DIST_INPUTS: mlp.logits(batch[Columns.OBS])}

        def prove() -> None:
            require_alike(outputs, lambda: inherited(batch, **options))

        if paths.allows("mlp_inference", [mlp.case], prove):
            return outputs()
    return inherited(batch, **options)


def _of_weight(gradient: Tensor, inputs: Tensor) -> Tensor:
    if inputs.is_cpu and inputs.shape[1] < _NARROW:
        return inputs.t().mm(gradient).t().contiguous()
    return gradient.t().mm(inputs)


def _is_known(module: Any) -> bool:
    _, *layers = module.modules()
    if not is_stock(module, "compute_values", *_METHODS.split()) or any(hooks_of(module)):
        return False
    parameters = list(module.named_parameters(remove_duplicate=False))
    return len(parameters) == len(list(module.parameters())) and all(
        (type(layer) in _LAYERS or type(layer).__name__ in _CONTAINERS) and is_stock_layer(layer)
        for layer in layers
    )
