import cases
import pytest
import timm
import torch


@pytest.mark.parametrize("name", cases.NAMES)
def test_published_numbers(name, tmp_path):
    case, file = cases.case(name), cases.publish(name, tmp_path / "weights.pth")
    model = timm.create_model(case["model"], pretrained=True, pretrained_cfg_overlay={"file": str(file)})
    file.unlink()
    filled_bias = 371 if name.startswith("birder") else 0
    assert sum(parameter.numel() for parameter in model.parameters()) == case["parameters"] + filled_bias
    assert cases.error(model, name) < 1e-4
    model.to(torch.float64)
    tolerance = 1e-5 if name.startswith("easycv") else 1e-8
    assert cases.error(model, name, "eval") < tolerance
    assert cases.error(model, name, "train") < tolerance
