"""RLlib's two common action distributions, in few operators and without torch.distributions.

Each one's `backward` returns the gradient of its logits, given those of each row's `logp`, of its
`entropy`, and of the `kl` of an earlier distribution from it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from anyreduce_rllib._fast.known import is_stock

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


class Categorical:
    def __init__(self, logits: Tensor) -> None:
        self._log_probs = logits.log_softmax(-1)
        self._probs = self._log_probs.exp()

    def sample(self) -> Tensor:
        """Draw as torch.multinomial() does, without its checks. NaN shows in logp()."""
        return (self._probs / torch.empty_like(self._probs).exponential_()).argmax(-1)

    def logp(self, actions: Tensor) -> Tensor:
        return self._log_probs.gather(-1, actions.long().unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self._finite_log_probs() * self._probs).sum(-1)

    def kl(self, other: "Categorical") -> Tensor:
        terms = self._probs * (self._log_probs - other._log_probs)
        terms = terms.masked_fill(other._probs.logical_not(), math.inf)
        return terms.masked_fill(self._probs.logical_not(), 0).sum(-1)

    def backward(
        self, actions: Tensor, earlier: Any, logp: Tensor, entropy: Tensor | None, kl: Tensor | None
    ) -> Tensor:
        of_log_probs = torch.zeros_like(self._probs)
        of_log_probs.scatter_(-1, actions.long().unsqueeze(-1), logp)
        if entropy is not None:
            of_log_probs -= entropy * self._probs * (self._finite_log_probs() + 1)
        if kl is not None:
            of_log_probs -= kl * earlier._probs.masked_fill(self._probs.logical_not(), 0)
        return of_log_probs - self._probs * of_log_probs.sum(-1, keepdim=True)

    def _finite_log_probs(self) -> Tensor:
        return self._log_probs.clamp(min=torch.finfo(self._log_probs.dtype).min)


class DiagGaussian:
    def __init__(self, logits: Tensor) -> None:
        self._mean, self._log_std = logits.chunk(2, dim=-1)
        self._std = self._log_std.exp()

    def sample(self) -> Tensor:
        """Draw as torch.normal() does, without its check, which is a wait. NaN shows in logp()."""
        return self._std.new_empty(self._std.shape).normal_().mul_(self._std).add_(self._mean)

    def logp(self, actions: Tensor) -> Tensor:
        squares = ((actions - self._mean) / self._std).square()
        return (-_LOG_SQRT_2PI - torch.add(self._log_std, squares, alpha=0.5)).sum(-1)

    def entropy(self) -> Tensor:
        return (self._log_std + (0.5 + _LOG_SQRT_2PI)).sum(-1)

    def kl(self, other: "DiagGaussian") -> Tensor:
        variance_ratio = (self._std / other._std).square()
        squares = ((self._mean - other._mean) / other._std).square()
        return 0.5 * (variance_ratio + squares - 1 - variance_ratio.log()).sum(-1)

    def backward(
        self, actions: Tensor, earlier: Any, logp: Tensor, entropy: Tensor | None, kl: Tensor | None
    ) -> Tensor:
        scores = (actions - self._mean) / self._std
        of_mean, of_log_std = logp * scores, logp * (scores.square() - 1)
        if entropy is not None:
            of_log_std += entropy
        if kl is not None:
            shift = (self._mean - earlier._mean) / self._std
            of_mean += kl * shift
            of_log_std += kl * (1 - (earlier._std / self._std).square() - shift.square())
        return torch.cat([of_mean / self._std, of_log_std], dim=-1)


_IN_PLACE_OF = {"TorchCategorical": Categorical, "TorchDiagGaussian": DiagGaussian}


def in_place_of(stock_class: Any, logits: object) -> Any:
    """Return our class, or None. In half precision, its rounding would change the actions."""
    is_precise = isinstance(logits, Tensor) and logits.dtype in (torch.float32, torch.float64)
    return _IN_PLACE_OF.get(stock_class.__name__) if is_precise and is_stock(stock_class) else None
