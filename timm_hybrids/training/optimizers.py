"""The optimisers of a recipe: AdamW, or Muon for the weight matrices."""

import math
from typing import Any

import torch
from timm.optim import create_optimizer_v2, param_groups_weight_decay
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .recipe import Recipe

_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)]


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024), for weight matrices and kernels only.

    Updates are as large as AdamW's, so one learning rate serves both. timm's and PyTorch's
    orthogonalise in bfloat16, which takes many times as long as float32 where it is not native.
    """

    def __init__(
        self, params: ParamsT, lr: float, weight_decay: float = 0.0, momentum: float = 0.95
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not self.state[weight]:
            self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocity = self.state[weight]["velocity"].lerp_(gradient, 1 - group["momentum"])
        matrix = gradient.lerp(velocity, group["momentum"]).flatten(1)
        dtype = torch.bfloat16 if weight.is_cuda else torch.float32
        update = zeropower_via_newtonschulz(matrix, 5, _NEWTON_SCHULZ, dtype=dtype)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        step_size = 0.2 * max(matrix.shape) ** 0.5 * group["lr"]
        weight.add_(update.reshape(weight.shape), alpha=-step_size)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) > 1


def make_optimizers(model: Any, recipe: Recipe) -> list[torch.optim.Optimizer]:
    if recipe.optimizer == "adamw":
        decay = recipe.weight_decay
        return [create_optimizer_v2(model, "adamw", lr=recipe.lr, weight_decay=decay, fused=True)]
    exempt = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
    groups = param_groups_weight_decay(model, recipe.weight_decay, no_weight_decay_list=exempt)
    matrices = []
    for group in groups:
        for weight in filter(_is_matrix, group["params"]):
            # A kernel's step shrinks with its area, as in timm's Muon, so one rate suits both.
            lr = recipe.lr / math.prod(weight.shape[2:]) ** 0.5
            matrices.append({**group, "params": [weight], "lr": lr})
        group["params"] = [weight for weight in group["params"] if not _is_matrix(weight)]
    others = torch.optim.AdamW(groups, recipe.lr, betas=(0.9, 0.95), fused=True)
    return [Muon(matrices, recipe.lr), others] if matrices else [others]
