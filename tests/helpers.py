import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.version import Version
from PIL import Image
from torch import nn

NANOS = ["edgevit_nano_24", "ceit_nano_24", "hybrid_vit_nano_24"]


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def quick_for(chosen):
    """The nano models for a long test, which runs for the others only under `-m large`."""
    return [name if name == chosen else large(name) for name in NANOS]


def is_older(package, release):
    return Version(version(package)) < Version(release)


def python(code, *options, **kwargs):
    # The collector takes a third of an import of torch, and more at exit.
    command = [
        sys.executable,
        *options,
        "-c",
        f"import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n{code}",
    ]
    return subprocess.run(command, capture_output=True, text=True, **kwargs)


# A fork has these loaded already. None of them imports timm or huggingface_hub, which reads its settings on import.
START_METHOD = "spawn" if sys.platform == "win32" else "forkserver"
PRELOADED = [
    "torchvision",
    "sklearn.linear_model",
    "sklearn.metrics",
    "scipy.stats",
    "matplotlib.figure",
    "helpers",
]
multiprocessing.set_forkserver_preload(PRELOADED)


def _run_forked(code, cwd, env, logs):
    assert not {"timm", "huggingface_hub"} & set(sys.modules)
    gc.disable()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number in (1, 2):
        os.dup2(os.open(Path(logs, str(number)), os.O_WRONLY | os.O_CREAT), number)
    exec(code, {"__name__": "__main__"})


def forked_python(code, cwd=".", env=None):
    """As `python`, without importing torch again."""
    with tempfile.TemporaryDirectory() as logs:
        given = code, Path(cwd).resolve(), dict(env or os.environ), logs
        process = multiprocessing.get_context(START_METHOD).Process(target=_run_forked, args=given)
        process.start()
        process.join()
        return subprocess.CompletedProcess(
            code, process.exitcode, *(Path(logs, name).read_text() for name in "12")
        )


def python_with_own_hub(code, folder, **variables):
    """With an empty cache, for code that uses a stand-in: huggingface_hub reads its address on import."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith("HF_")
    } | variables
    env |= {"HF_HOME": str(folder / "hf"), "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return forked_python(code, folder, env)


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
    rows = np.concatenate(
        [np.flatnonzero(digits[1] == digit)[:count] for digit, count in enumerate(counts)]
    )
    return digits[0][rows], digits[1][rows]


def write_folders(root, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"{index:04d}.png")
    return root


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def holds(read, stored):
    """Whether every stored value is still there, beside any newer fields."""
    if isinstance(stored, dict):
        return all(holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(read, stored, strict=True))
    return read == stored
