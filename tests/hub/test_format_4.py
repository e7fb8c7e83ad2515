"""Folders that release 0.4.0 wrote, one for each task, give the answers that they gave then."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import holds

import timm_hybrids as th

FIXTURES = Path(__file__).parents[1] / "fixtures/format4"
TASKS = ["classes", "numbers", "tags", "detector"]


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("task", TASKS)
def test_the_answers_stay(task):
    expected = read_json(FIXTURES / task / "expected.json")
    is_detector = task == "detector"
    images = np.load(FIXTURES / ("frames.npy" if is_detector else "digits.npy"))
    found = th.predict(FIXTURES / task, images, maps=is_detector)
    for field, values in expected.items():
        actual = found.maps[:, ::16, ::16] if field == "maps" else getattr(found, field)
        if np.asarray(values).dtype.kind == "f":
            assert actual == pytest.approx(np.array(values), rel=1e-3, abs=0.01), field
        else:
            assert np.asarray(actual).tolist() == values, field


@pytest.mark.parametrize("task", TASKS)
def test_the_contract_opens_whole(task):
    stored = read_json(FIXTURES / task / "contract.json")
    opened = json.loads(json.dumps(th.contract(FIXTURES / task).to_dict()))
    assert stored["format_version"] == 4
    assert holds(opened | {"format_version": 4}, stored)
