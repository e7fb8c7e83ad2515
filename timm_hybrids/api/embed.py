"""`embed`: a vector for each image."""

import numpy as np

from ..data.dataset import require_memory, select_rows
from ..data.feed import batches
from ..data.memory import Images
from ..data.reader import as_dataset
from ..errors import HybridsError
from ..hub.resolve import ModelLike, as_model, require_weights
from ..inference.features import embeddings
from ..inference.process import torch_defaults
from ..inference.run import Device, on_device
from .running import fast_for, with_background


def embed(
    model: ModelLike,
    images: Images,
    *,
    split: str | None = None,
    background: str | None = None,
    device: Device = None,
    progress: bool = True,
) -> np.ndarray:
    """N×D floats: the model's pre-logits, or the levels that its contract names in `embedding`.

    Args:
        model: A registry name, a Hub folder, `hf-hub:REPO` or a live model, which is left as it is.
        images: Whatever DATA may be, an array or tensor, a Pillow image, or a list of images or
            paths.
        split: Only this split of the data.
        background: The colour behind transparency; by default the model's.
        device: Such as "cuda", "mps" or "auto". By default a live model's own, and otherwise the
            CPU.
        progress: False hides the progress bar.

    Example:
        >>> import torch
        >>> embed("ceit_nano_24", torch.rand(5, 24, 24)).shape
        (5, 64)
    """
    with torch_defaults(progress):
        data = as_dataset(images)
        rows = select_rows(data, split)
        net = as_model(model)
        contract = require_weights(net)
        preprocessing = with_background(contract, background)
        net = fast_for(on_device(net, device), len(rows))
        vectors = np.empty((0, 0), np.float32)
        with batches("embedding", data, rows, preprocessing, refuse_clipped=True) as decoded:
            for place, pixels in decoded:
                part = embeddings(net, pixels, preprocessing, contract.embedding).numpy()
                if not np.isfinite(part).all():
                    raise HybridsError(
                        "The model's features are not finite; its weights are damaged."
                    )
                if not len(vectors):
                    require_memory(len(rows) * part[0].nbytes, f"{len(rows)} embeddings")
                    vectors = np.empty((len(rows), part.shape[1]), np.float32)
                vectors[place] = part
        return vectors
