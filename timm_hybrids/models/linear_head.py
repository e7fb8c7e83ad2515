"""timm's classifier interface, for a model whose features are one vector."""

import torch
from torch import Tensor, nn

from .builder import Loadable


class UnderLinearHead(Loadable):
    def forward_features(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def add_head(self, image: Tensor, num_classes: int, drop_rate: float) -> None:
        """`image` is any input, from which the width of the features is found."""
        with torch.no_grad():
            width = self.eval().forward_features(image).shape[1]
        self.num_features = width
        self.head_hidden_size = width
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(num_classes)
        self.train()

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        self.head: nn.Module = head.to(next(self.buffers())).train(self.training)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return x if pre_logits else self.head(self.head_drop(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))
