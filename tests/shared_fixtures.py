"""The fixtures that all tests share."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.fx.config
from PIL import Image

from timm_hybrids.cli.main import main
from timm_hybrids.data.reader import read_data
from timm_hybrids.errors import HybridsError
from timm_hybrids.weights.fetch import hub_file

torch.set_num_threads(1)
torch.fx.config.do_not_emit_stack_traces = True  # They take a fifth of an export's time.


@pytest.fixture(autouse=True)
def private_store(tmp_path, monkeypatch):
    monkeypatch.setenv("TIMM_HYBRIDS_HOME", str(tmp_path / "store"))
    torch.manual_seed(0)


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Cli:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *argv):
        self.capsys.readouterr()
        with (
            warnings.catch_warnings()
        ):  # As in a new process, a warning that was shown before is shown again.
            status = main([str(word) for word in argv])
        return Outcome(status, *self.capsys.readouterr())

    def json(self, *argv):
        outcome = self(*argv, "--json")
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    def refuses(self, *argv):
        """The one line of a user's mistake."""
        outcome = self(*argv)
        errors = [line for line in outcome.err.splitlines() if line.startswith("error: ")]
        assert (outcome.status, len(errors)) == (2, 1), outcome
        assert outcome.err.splitlines()[-1] == errors[0]
        return errors[0]


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture(scope="session")
def digits():
    """600 real digits as 24×24 bytes, and their labels."""
    data = read_data("digits")
    images = [
        np.asarray(data.image(row, "white").resize((24, 24), Image.BICUBIC)) for row in range(600)
    ]
    return np.stack(images), np.array(data.labels[:600], int)


@pytest.fixture
def digits_npz(digits, tmp_path):
    np.savez(tmp_path / "digits.npz", images=digits[0], labels=digits[1])
    return tmp_path / "digits.npz"


@pytest.fixture(scope="session")
def fashion():
    try:
        return read_data("fashion-mnist")
    except HybridsError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def need_hub():
    def need(repo):
        try:
            assert hub_file(repo, "config.json") and hub_file(repo, "model.safetensors")
        except HybridsError as error:
            pytest.skip(str(error))

    return need


@pytest.fixture
def resnet18(need_hub):
    need_hub("timm/resnet18.a1_in1k")
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


@pytest.fixture
def timm_script():
    """Runs a script of timm's repository, unmodified, and returns what it printed."""
    checkout = os.environ.get("TIMM_CHECKOUT")
    if not checkout:
        pytest.skip("set TIMM_CHECKOUT to a clone of huggingface/pytorch-image-models")

    def run(*argv, cwd):
        script = [] if argv[0] == "-c" else [str(Path(checkout, argv[0]))]
        command = [sys.executable, *script, *map(str, argv[len(script) :])]
        done = subprocess.run(
            command,
            cwd=cwd,
            env=os.environ | {"PYTHONPATH": checkout},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout + done.stderr

    return run
