import cases
import pytest
import timm
import torch


@pytest.mark.parametrize("name", cases.BY_SIZE)
def test_published_numbers(name, tmp_path):
    case = cases.case(name)
    file = cases.publish(name, tmp_path / "weights.pth")
    model = timm.create_model(
        case["model"], pretrained=True, pretrained_cfg_overlay={"file": str(file)}
    )
    file.unlink()
    filled_bias = 371 if name.startswith("birder") else 0
    assert (
        sum(parameter.numel() for parameter in model.parameters())
        == case["parameters"] + filled_bias
    )
    assert cases.error(model, name) < 1e-4
    for layer in model.to(torch.float64).modules():
        if (
            getattr(layer, "groups", 1) > 1
        ):  # In float64 these run channel by channel, which channels-last slows.
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    tolerance = 1e-5 if name.startswith("easycv") else 1e-8
    assert cases.error(model, name, "eval") < tolerance
    assert cases.error(model, name, "train") < tolerance
