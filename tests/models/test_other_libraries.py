"""The models in other people's tools, and `optimize` on models that others built or altered."""

import copy

import pytest
import timm
import torch
from helpers import NANOS, is_older, scrambled
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from timm_hybrids import HybridsError, adapt, contract, optimize
from timm_hybrids.models.packed import PackedConv, PackedLinear

X = torch.rand(2, 1, 24, 24, generator=torch.Generator().manual_seed(0))
SHALLOW = {
    "edgevit_nano_24": {"depths": (1, 1, 1)},
    "ceit_nano_24": {"depth": 1},
    "hybrid_vit_nano_24": {"depth": 1},
}


def assert_same(model, original, x=X):
    with torch.no_grad():
        expected = original(x)
        assert_close(model(x), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def with_lora(model, **config):
    """Unmerged, and far enough from zero that dropping it would show."""
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **config)).eval()


def with_group_norm(model):
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, nn.GroupNorm(2, module.num_features))
    return model


@pytest.mark.filterwarnings("ignore:LoRA adapter")
@pytest.mark.parametrize(
    ("name", "targets", "rank"),
    [
        ("edgevit_nano_24", ["qkv", "proj"], 2),
        ("edgevit_nano_24", ["conv1", "fc1"], 2),
        ("edgevit_nano_24", r"stages\.0\..*\.pos_embed", 32),
        ("ceit_nano_24", ["conv", "conv1", "conv3", "qkv"], 2),
        ("hybrid_vit_nano_24", ["conv", "fc1"], 2),
    ],
)
def test_lora_trains_and_survives_optimize(name, targets, rank):
    tuned = with_lora(scrambled(timm.create_model(name)), r=rank, target_modules=targets)
    tuned(X).square().sum().backward()
    assert all(
        parameter.grad is not None for parameter in tuned.parameters() if parameter.requires_grad
    )
    assert_same(optimize(tuned), tuned)
    if rank == 2:  # peft merges no depthwise layer.
        assert_same(copy.deepcopy(tuned).merge_and_unload(), tuned)


@pytest.mark.parametrize("name", NANOS)
def test_optimize_keeps_other_norms_and_pruning(name):
    model = with_group_norm(scrambled(timm.create_model(name)))
    assert_same(optimize(model), model)
    model = scrambled(timm.create_model(name))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            prune.l1_unstructured(layer, "weight", 0.3)
    assert_same(optimize(model), model)


@pytest.mark.parametrize("name", ["efficientvit_m0", "shvit_s1", "mobileone_s0"])
def test_reparameterisable_models_are_optimized(name):
    size = {"img_size": 64} if name == "efficientvit_m0" else {}
    model = scrambled(
        timm.create_model(
            name, num_classes=3, pretrained_cfg_overlay={"input_size": (3, 64, 64)}, **size
        )
    )
    x = torch.rand(1, 3, 64, 64)
    model(x)  # Some cache tensors that autograd made.
    fast = optimize(model)
    assert_same(fast, model, x)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.modules())
    assert fast.get_classifier().out_features == contract(fast).num_classes == 3


@pytest.mark.parametrize(
    "alter", [with_group_norm, lambda model: with_lora(model, r=2, target_modules=r"stem.*\.c")]
)
def test_timms_rewrites_are_left_out_where_they_would_be_wrong(alter):
    model = alter(
        timm.create_model(
            "repvit_m0_9", depth=(1, 1, 1, 1), pretrained_cfg_overlay={"input_size": (3, 32, 32)}
        )
    )
    assert_same(optimize(model), model.eval(), torch.rand(2, 3, 32, 32))


def test_an_adapted_reparameterisable_model_is_optimized():
    adapter = adapt(
        scrambled(timm.create_model("repvit_m0_9", depth=(1, 1, 1, 1))), 3, size=32, depth=1
    )
    assert_same(optimize(adapter), adapter)


@pytest.mark.parametrize(
    "operators", [object(), type("Changed", (), {"__getattr__": lambda *_: lambda: None})()]
)
def test_optimize_without_onednns_private_operators(operators, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    model = scrambled(timm.create_model("edgevit_nano_24"))
    state = torch.get_rng_state()
    fast = optimize(model)
    assert torch.equal(state, torch.get_rng_state())
    assert not any(isinstance(module, PackedConv | PackedLinear) for module in fast.modules())
    assert_same(fast, model)


@pytest.mark.parametrize("stride", [16, 8])
def test_edgevit_is_an_encoder_for_deeplab(stride):
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = smp.DeepLabV3Plus(
        "tu-edgevit_xxs", encoder_weights=None, encoder_output_stride=stride, classes=2
    ).eval()
    assert model(torch.rand(1, 3, 64, 48)).shape == (1, 2, 64, 48)
    assert model.encoder.model.feature_info.reduction() == [4, 8, stride, stride]


@pytest.mark.parametrize("size", [(48, 48), (37, 29)])
def test_a_dilated_stage_holds_the_strided_one(size):
    model = scrambled(timm.create_model("edgevit_nano_24"))
    dilated = timm.create_model("edgevit_nano_24", output_stride=2).eval()
    dilated.load_state_dict(model.state_dict())
    x = torch.rand(1, 1, *size)
    coarse, fine = (
        one.forward_intermediates(x, intermediates_only=True) for one in (model, dilated)
    )
    assert fine[0].shape[2:] == fine[1].shape[2:] == fine[2].shape[2:]
    assert_close(fine[1][:, :, ::2, ::2], coarse[1], atol=1e-4, rtol=0)
    assert_same(optimize(dilated), dilated, x)
    with pytest.raises(HybridsError, match=r"output_stride must be one of \[2, 4, 8\]"):
        timm.create_model("edgevit_nano_24", output_stride=3)


@pytest.mark.parametrize("name", [*NANOS, "plain_cnn_24", "hybrid_vit_lab_24"])
def test_a_model_from_the_meta_device_is_initialised_whole(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    with pytest.raises(HybridsError, match="meta device"):
        optimize(model)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(12345)
    model.init_weights()
    assert not [key for key, tensor in model.state_dict().items() if (tensor == 12345).any()]


@pytest.mark.parametrize("name", ["edgevit_nano_24", "ceit_nano_24"])
def test_torch_export_with_dynamic_sizes(name):
    if name.startswith("ceit") and is_older("torch", "2.14"):
        pytest.skip("An older torch.export ties CeiT's pooling to even sides.")
    resizable = {} if name.startswith("edgevit") else {"dynamic_img_size": True}
    model = scrambled(timm.create_model(name, **SHALLOW[name], **resizable))
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(
        model, (torch.rand(2, 1, 48, 48),), dynamic_shapes=(free,)
    ).module()
    for shape in [(1, 1, 24, 24), (3, 1, 37, 53), (2, 1, 64, 41)]:
        assert_same(exported, model, torch.rand(shape))


@pytest.mark.parametrize("name", NANOS)
def test_core_ml_converts(name):
    coremltools = pytest.importorskip("coremltools")
    program = torch.export.export(
        timm.create_model(name, **SHALLOW[name]).eval(), (X[:1],)
    ).run_decompositions({})
    converted = coremltools.convert(program, convert_to="milinternal")
    assert converted.functions["main"].outputs[0].shape == (1, 10)
