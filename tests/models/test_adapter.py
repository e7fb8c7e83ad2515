import copy
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import same_weights, scrambled
from torch.testing import assert_close

from timm_hybrids import DomainShiftWarning, HybridsError, adapt, contract, save
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.studies.costs import count_macs

X = torch.rand(3, 1, 24, 24, generator=torch.Generator().manual_seed(0))


def as_rgb(model, size):
    known = contract(model).preprocessing
    rgb = F.interpolate(X, size, mode="bicubic").repeat(1, known.channels, 1, 1)
    return (rgb - torch.tensor(known.mean).view(-1, 1, 1)) / torch.tensor(known.std).view(-1, 1, 1)


def test_output_is_the_backbones_on_the_grey_image_shown_as_rgb(resnet18):
    assert_close(
        adapt(resnet18, size=224, pool="model")(X),
        resnet18.forward_head(resnet18.forward_features(as_rgb(resnet18, 224)), True),
        atol=1e-5,
        rtol=0,
    )
    stride8 = resnet18.forward_intermediates(as_rgb(resnet18, 48), [2], intermediates_only=True)[0]
    adapter = adapt("resnet18.a1_in1k")
    assert_close(adapter(X), F.avg_pool2d(stride8, 2).flatten(1), atol=1e-5, rtol=0)
    assert not [key for key in adapter.state_dict() if "layer3" in key]
    assert 10 * count_macs(adapter, (1, 24, 24)) < count_macs(resnet18, (3, 224, 224))


BACKBONES = [
    *(
        "edgevit_xxs",
        "ceit_tiny_patch16_224",
        "hybrid_vit_r18_224",
        "ceit_nano_24",
        "edgevit_nano_24",
    ),
    *("convnext_atto", "mobilenetv3_small_050", "densenet121", "vit_tiny_patch16_224"),
]


@pytest.mark.parametrize("name", BACKBONES)
def test_any_backbone_adapts_saves_and_stays_unchanged(name, tmp_path):
    backbone = scrambled(timm.create_model(name)).train()
    before, adapter = copy.deepcopy(backbone), adapt(backbone, num_classes=4)
    assert same_weights(backbone, before) and backbone.training
    assert [type(part) for part in backbone.modules()] == [type(part) for part in before.modules()]
    assert all(parameter.requires_grad for parameter in backbone.parameters())
    folder = save(adapter, tmp_path / "out")
    assert_close(timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(X), adapter(X))
    own_size = contract(backbone).preprocessing.size
    backbone.eval().reset_classifier(0)
    assert_close(
        adapt(backbone, size=own_size, pool="model")(X),
        backbone(as_rgb(backbone, own_size)),
        atol=1e-5,
        rtol=0,
    )


def test_dinov2_is_transformers_dinov2(need_hub):
    need_hub("facebook/dinov2-small")
    from transformers import AutoModel

    backbone = open_model("hf-hub:facebook/dinov2-small")
    with torch.no_grad():
        x = torch.randn(1, 3, 518, 518)
        assert_close(
            backbone(x),
            AutoModel.from_pretrained("facebook/dinov2-small")(x).pooler_output,
            atol=1e-3,
            rtol=0,
        )
    token, grid = adapt(backbone, size=56, depth=-1, pool="token"), adapt(backbone, pool=2)
    backbone.set_input_size((56, 56))
    assert_close(token(X), backbone(as_rgb(backbone, 56)), atol=1e-5, rtol=0)
    assert grid(X).shape == (3, 4 * 384)


@pytest.mark.parametrize("frozen", [True, False])
def test_frozen_means_batch_norm_too(frozen):
    adapter = adapt("edgevit_nano_24", num_classes=2, frozen=frozen).train()
    trunk, head = copy.deepcopy(adapter.trunk), copy.deepcopy(adapter.head)
    adapter(X).sum().backward()
    torch.optim.SGD(adapter.parameters(), 0.1).step()
    assert same_weights(trunk, adapter.trunk) == frozen and not same_weights(head, adapter.head)


def test_bad_settings_are_named(resnet18):
    for settings, named in [
        ({"depth": 9}, "0 to 4"),
        ({"pool": "token"}, "class token"),
        ({"pool": 0}, "grid size"),
    ]:
        with pytest.raises(HybridsError, match=named):
            adapt(resnet18, **settings)
    assert adapt(resnet18, img_size=(16, 32))(torch.rand(1, 1, 16, 32)).shape == (1, 1152)


def test_warnings_come_once_for_each_cause(resnet18):
    with pytest.warns(DomainShiftWarning) as caught:
        adapter = adapt(resnet18)
        adapter(X * 255)
        adapter(X * 255)
    assert [str(warning.message).partition(":")[0] for warning in caught] == [
        "channels",
        "scale",
        "domain",
        "range",
    ]
    assert "255" in str(caught[-1].message)
    with pytest.warns(DomainShiftWarning, match="already normalised"):
        adapt("ceit_nano_24")(X * 2 - 1)
    with warnings.catch_warnings(action="error", category=DomainShiftWarning):
        adapt("ceit_nano_24")(X)
        timm.create_model("ceit_nano_24", pretrained=True)(X * 2 - 1)
        with pytest.raises(DomainShiftWarning, match="0..255"):
            timm.create_model("ceit_nano_24", pretrained=True)(X * 255)
        adapter = adapt("edgevit_nano_24")
        torch.compile(adapter, fullgraph=True, backend="eager")(X * 255)
        torch.export.export(adapter, (X * 255,))
