import copy
import math
import os
import random
import sys

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import NANOS, START_METHOD, scrambled
from timm.layers import set_fused_attn
from timm.models import create_feature_extractor, get_graph_node_names
from timm.optim import param_groups_layer_decay
from torch.testing import assert_close

from timm_hybrids.models import ARCHITECTURES

SMALL = [
    *NANOS,
    "hybrid_vit_micro_24",
    "hybrid_vit_lab_24",
    "hybrid_vit_lab_patch8_24",
    "plain_cnn_24",
]
TOKEN_MODELS = [
    "ceit_nano_24",
    "hybrid_vit_nano_24",
    "hybrid_vit_lab_24",
    "hybrid_vit_lab_patch8_24",
]
X = torch.randn(2, 1, 24, 24, generator=torch.Generator().manual_seed(0))


def count(name, **kwargs):
    return sum(parameter.numel() for parameter in timm.create_model(name, **kwargs).parameters())


def test_sixteen_models_and_the_control():
    assert (
        len(timm.list_models(["edgevit_*", "ceit_*", "hybrid_vit_*"]))
        == 16
        == len(ARCHITECTURES) - 1
    )


def test_budgets():
    assert (count("hybrid_vit_lab_24"), count("hybrid_vit_lab_patch8_24")) == (15_914, 11_274)
    assert all(count(name) <= 300_000 for name in NANOS)


@pytest.mark.parametrize("channels", [1, 3])
def test_patch_embedding_is_a_linear_layer(channels):
    embed = timm.create_model("hybrid_vit_lab_patch8_24", in_chans=channels).patch_embed.double()
    x = torch.rand(2, channels, 24, 24).double()
    patches = x.view(2, channels, 3, 8, 3, 8).permute(0, 2, 4, 1, 3, 5).reshape(2, 9, channels * 64)
    assert_close(
        embed(x),
        F.linear(patches, embed.proj.weight.flatten(1), embed.proj.bias),
        atol=1e-6,
        rtol=0,
    )


@pytest.mark.parametrize(("pos_embed", "equivariant"), [("none", True), ("learn", False)])
def test_token_order_matters_only_through_the_position_embedding(pos_embed, equivariant):
    model = scrambled(timm.create_model("hybrid_vit_lab_24", pos_embed=pos_embed))
    plain = model.forward_features(X)
    order = torch.randperm(36)
    model.patch_embed.register_forward_hook(lambda module, inputs, tokens: tokens[:, order])
    shuffled = model.forward_features(X)
    assert torch.allclose(shuffled[:, 1:], plain[:, 1:][:, order], atol=1e-5) == equivariant


@pytest.mark.parametrize(
    "name", [*SMALL, "edgevit_xxs", "ceit_tiny_patch16_224", "hybrid_vit_r18_224"]
)
def test_any_size_and_channel_count_and_no_pixel_dropped(name):
    draw = random.Random(name)
    for _ in range(4):
        channels = draw.randint(1, 5)
        size = (draw.randint(24, 70), draw.randint(24, 70))
        model = scrambled(timm.create_model(name, in_chans=channels, img_size=size, num_classes=7))
        x = torch.randn(2, channels, *size, requires_grad=True)
        final, maps = model.forward_intermediates(x)
        for grid, level in zip(maps, model.feature_info, strict=True):
            assert grid.shape[1:] == (
                level["num_chs"],
                *(math.ceil(side / level["reduction"]) for side in size),
            )
        assert_close(model.forward_head(final), model(x))
        model(x).square().sum().backward()
        assert x.grad[:, :, -1].abs().sum() > 0 and x.grad[:, :, :, -1].abs().sum() > 0


@pytest.mark.parametrize("name", TOKEN_MODELS)
@pytest.mark.parametrize("size", [(25, 25), (30, 30), (100, 100), (16, 36)])
def test_set_input_size_agrees_with_dynamic_size(name, size):
    fixed = timm.create_model(name).eval()
    dynamic = timm.create_model(name, dynamic_img_size=True).eval()
    dynamic.load_state_dict(fixed.state_dict())
    fixed.set_input_size(size)
    x = torch.randn(1, 1, *size)
    assert_close(fixed(x), dynamic(x))
    assert fixed.patch_embed.grid_size == dynamic.forward_intermediates(x)[1][0].shape[2:]
    assert dynamic.patch_embed.dynamic_feat_size(size) == fixed.patch_embed.grid_size


@pytest.mark.parametrize("name", SMALL)
def test_bad_input_is_named(name):
    model = timm.create_model(name)
    with pytest.raises(ValueError, match="1 input channel.*got 3"):
        model(torch.zeros(2, 3, 24, 24))
    with pytest.raises(ValueError, match="too small"):
        model(torch.zeros(2, 1, 3, 24))
    with pytest.raises(ValueError, match="N×C×H×W"):
        model(torch.zeros(1, 24, 24))


@pytest.mark.parametrize("name", SMALL)
def test_head_follows_the_model(name):
    model = timm.create_model(name, num_classes=0, dtype=torch.float64).eval()
    features = model(X.double())
    model.reset_classifier(4)
    assert model.get_classifier().weight.dtype == torch.float64
    assert features.shape == (2, model.head_hidden_size)
    assert_close(model.forward_head(model.forward_features(X.double()), pre_logits=True), features)


@pytest.mark.parametrize("name", SMALL)
def test_script_fx_and_compile(name):
    model = scrambled(timm.create_model(name))
    expected = model(X)
    assert_close(torch.jit.script(model)(X), expected)
    last = get_graph_node_names(model)[1][-1]
    assert_close(create_feature_extractor(model, [last])(X)[last], expected)
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(X), expected)


@pytest.mark.parametrize("name", SMALL)
def test_features_only_uses_every_parameter(name):
    model = timm.create_model(name, features_only=True)
    maps = model(X)
    assert [grid.shape[1] for grid in maps] == model.feature_info.channels()
    assert len(maps) == (1 if "lab" in name else 5 if "micro" in name else 3)
    sum(grid.sum() for grid in maps).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert_close(torch.jit.script(model.eval())(X), model(X))


@pytest.mark.parametrize("name", NANOS)
def test_checkpointing_and_unfused_attention_change_nothing(name):
    model = timm.create_model(name)
    set_fused_attn(False)
    try:
        other = timm.create_model(name)
    finally:
        set_fused_attn(True)
    other.load_state_dict(model.state_dict())
    other.set_grad_checkpointing()
    for one in (model, other):
        one(X).square().sum().backward()
    for first, second in zip(model.parameters(), other.parameters(), strict=True):
        assert_close(first.grad, second.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", NANOS)
@pytest.mark.parametrize(
    "rate", ["drop_rate", "drop_path_rate", "proj_drop_rate", "attn_drop_rate"]
)
def test_drop_rates_act(name, rate):
    model = timm.create_model(name, **{rate: 0.5})
    x = X.repeat(4, 1, 1, 1)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


@pytest.mark.parametrize("name", NANOS)
def test_layer_decay_rises_from_stem_to_head(name):
    model = timm.create_model(name)
    groups = param_groups_layer_decay(
        model, no_weight_decay_list=model.no_weight_decay(), layer_decay=0.5
    )
    scale = {id(parameter): group["lr_scale"] for group in groups for parameter in group["params"]}
    first = model.get_submodule(model.pretrained_cfg["first_conv"]).weight
    assert scale[id(first)] == min(scale.values()) <= 0.125
    assert scale[id(model.get_classifier().weight)] == 1


@pytest.mark.parametrize(
    "switch",
    [
        {"i2t": False},
        {"leff": False},
        {"lca": False},
        {"stem_chs": 16},
        {"stem_kernel": 5},
        {"stem_pool": False},
        {"stem_norm": False},
        {"leff_kernel": 1},
        {"leff_norm": False},
        {"leff_last_act": True},
    ],
    ids=str,
)
def test_ceit_switches_keep_the_grid_and_change_the_model(switch):
    base = timm.create_model("ceit_nano_24").eval()
    model = timm.create_model("ceit_nano_24", **switch).eval()
    assert torch.jit.script(model).forward(X).shape == (2, 10)
    assert model.forward_features(X).shape == (2, 37, 64)
    assert repr(model) != repr(base)


def test_ceit_pruning_and_early_stop_leave_out_lca():
    model = timm.create_model("ceit_nano_24").eval()
    pruned = copy.deepcopy(model)
    pruned.prune_intermediate_layers([1], prune_head=False)
    assert not [key for key in pruned.state_dict() if "lca" in key or "pos_layer" in key]
    assert_close(
        model.forward_intermediates(X, [1], stop_early=True)[0], pruned.forward_features(X)
    )


@pytest.mark.parametrize("backbone", ["mobilenetv3_small_050", "convnext_atto", "regnetx_002"])
def test_any_cnn_is_a_backbone(backbone):
    args = {
        "backbone": backbone,
        "backbone_stage": -2,
        "img_size": 64,
        "embed_dim": 64,
        "in_chans": 1,
    }
    model = timm.create_model("hybrid_vit_r18_224", **args)
    assert model.forward_features(torch.randn(2, 1, 64, 64)).shape == (2, 16, 64)
    assert model.get_submodule(model.pretrained_cfg["first_conv"]).in_channels == 1


@pytest.mark.parametrize("name", SMALL)
def test_every_timm_resolver_gives_one_channel(name):
    model = timm.create_model(name)
    configs = [
        timm.data.resolve_data_config(model=model),
        timm.data.resolve_model_data_config(model),
    ]
    for config in [*configs, timm.data.resolve_input_data_config(model)]:
        assert config["input_size"] == (1, 24, 24)
        assert len(config["mean"]) == 1
        assert config["crop_pct"] == 1.0


@pytest.mark.parametrize("name", NANOS)
def test_timms_own_save_for_hf(name, tmp_path):
    model = timm.create_model(name, num_classes=3, img_size=(32, 24)).eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    x = torch.randn(1, 1, 32, 24)
    assert_close(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(x), model(x))


def _distributed_steps(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    for name in NANOS:
        model = torch.nn.parallel.DistributedDataParallel(timm.create_model(name))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        x = torch.randn(8, 1, 24, 24)
        y = torch.arange(8)
        losses = []
        for _ in range(6):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(x), y))
            losses[-1].backward()
            assert all(parameter.grad is not None for parameter in model.parameters())
            optimizer.step()
        own = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        first = own.clone()
        torch.distributed.broadcast(first, 0)
        assert torch.equal(own, first) and losses[-1] < losses[0]
    torch.distributed.destroy_process_group()


def test_two_process_distributed_training(tmp_path):
    torch.multiprocessing.start_processes(
        _distributed_steps, (tmp_path / "rendezvous",), 2, start_method=START_METHOD
    )
