import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

NANOS = ["edgevit_nano_24", "ceit_nano_24", "hybrid_vit_nano_24"]


def python(code, *options, **kwargs):
    return subprocess.run([sys.executable, *options, "-c", code], capture_output=True, text=True, **kwargs)


def python_with_own_hub(code, folder, **variables):
    """With an empty cache, for code that starts a stand-in: huggingface_hub reads its address on import."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | variables
    env |= {"HF_HOME": str(folder / "hf"), "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *filter(None, [env.get("PYTHONPATH")])])
    return python(code, cwd=folder, env=env)


def scrambled(model):
    """Weights and statistics under which a wrong fold or a skipped tensor would show."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.5, 1.5)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def some_digits(digits, *counts):
    rows = np.concatenate([np.flatnonzero(digits[1] == digit)[:count] for digit, count in enumerate(counts)])
    return digits[0][rows], digits[1][rows]


def write_folders(root, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"{index:04d}.png")
    return root


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
