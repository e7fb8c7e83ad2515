"""Muon (Jordan et al., 2024) that is quick on any CPU.

timm's and PyTorch's orthogonalise in bfloat16, which takes many times as long as float32 where it is not native.
"""

from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch.optim.optimizer import ParamsT


class Muon(torch.optim.Optimizer):
    """For weight matrices and kernels only. Updates are as large as AdamW's, so one learning rate serves both."""

    def __init__(
        self, params: ParamsT, lr: float, weight_decay: float = 0.0, momentum: float = 0.95
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                velocity = self.state[weight]["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                matrix = weight.grad.lerp(velocity, group["momentum"]).flatten(1)
                dtype = torch.bfloat16 if weight.is_cuda else torch.float32
                update = zeropower_via_newtonschulz(
                    matrix, 5, [(3.4445, -4.7750, 2.0315)], dtype=dtype
                )
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(
                    update.reshape(weight.shape),
                    alpha=-0.2 * max(matrix.shape) ** 0.5 * group["lr"],
                )
