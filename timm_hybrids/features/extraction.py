"""Running one branch over images. Only the table of features calls this."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.preprocess import batch_size, to_floats
from ..errors import HybridsError
from ..models.backbone import Trunk
from ..models.packed import pack
from .views import View, assemble, stored_views


class Extractor:
    """Computes some views of one branch, for decoded images of one C×H×W shape."""

    def __init__(self, views: Sequence[View], shape: Sequence[int], device: torch.device) -> None:
        self.views = stored_views(views)
        self.device = device
        self.model = assemble(views, shape).requires_grad_(False)
        for module in list(self.model.modules()):
            if isinstance(module, Trunk):
                module.fuse()
        self.model.to(device, memory_format=torch.channels_last)
        pack(self.model)
        backbone = views[0].backbone
        self.batch_size = batch_size((1, *backbone.size) if backbone else shape)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> dict[View, Tensor]:
        """The features, on the CPU."""
        parts = [
            self.model.forward_views(to_floats(batch).to(self.device), list(self.views))
            for batch in pixels.split(self.batch_size)
        ]
        features = {
            view: torch.cat([part[stored] for part in parts]).cpu().contiguous()
            for stored, view in self.views.items()
        }
        if not all(values.sum().isfinite() for values in features.values()):
            raise HybridsError("A backbone's features are not finite; its weights are damaged.")
        return features
