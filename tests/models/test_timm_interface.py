"""Code that was written for timm's ViT or ConvNeXt runs on our models."""

import inspect
import json
import pickle

import pytest
import timm
import torch
from helpers import scrambled
from timm.layers import Attention, LayerScale, RmsNorm, SwiGLU
from timm.models import ConvNeXt, VisionTransformer
from timm.models.vision_transformer import ResPostBlock
from torch import nn
from torch.testing import assert_close

from timm_hybrids import HybridsError, save
from timm_hybrids.models.tokens import GridEmbed

CEIT = "ceit_nano_24"
HYBRIDS = ["hybrid_vit_nano_24", "hybrid_vit_micro_24"]
TOKENS = [CEIT, *HYBRIDS]
STAGED = ["edgevit_nano_24", "plain_cnn_24"]
X = torch.randn(2, 1, 24, 24, generator=torch.Generator().manual_seed(0))
# Each known gap, with its reason. Constructors are left out: they describe the architecture.
EXCEPTIONS = {
    "LayerAttention.forward": "it reads one token of each layer, so no mask over positions applies",
    "LastTokenAttention.forward": "likewise",
    "UnprojectedAttention.forward": "a staged model takes no mask",
    "GridEmbed.set_input_size": "it measures the CNN's map, so it is not told that map's size",
    "StagedEmbed.set_input_size": "likewise",
}


def gaps(ours, theirs):
    """timm's public methods that we lack, or that take other arguments or defaults here."""

    def arguments(method):
        return [(one.name, one.default) for one in inspect.signature(method).parameters.values()]

    for name, method in inspect.getmembers(theirs, inspect.isfunction):
        if not name.startswith("_"):
            own = getattr(ours, name, None)
            if own is None or arguments(own)[: len(arguments(method))] != arguments(method):
                yield f"{ours.__name__}.{name}"


def test_every_public_method_of_timms_is_ours_too():
    found = set()
    for name in [*TOKENS, *STAGED]:
        model = timm.create_model(name)
        found.update(gaps(type(model), ConvNeXt if name in STAGED else VisionTransformer))
        for kind in {type(part) for part in model.modules()}:
            for base in kind.__mro__[1:]:
                if base.__module__.startswith("timm.") and kind.__module__.startswith(
                    "timm_hybrids."
                ):
                    found.update(gaps(kind, base))
    assert found == set(EXCEPTIONS)


def test_a_new_method_or_argument_of_timms_would_show():
    class Later(ConvNeXt):
        def forward(self, x, mask=None): ...

        def unfreeze(self): ...

    assert set(gaps(type(timm.create_model("plain_cnn_24")), Later)) == {
        "PlainCNN.forward",
        "PlainCNN.unfreeze",
    }


@pytest.mark.parametrize("name", HYBRIDS)
@pytest.mark.parametrize(
    "options",
    [
        {"output_dict": True, "return_prefix_tokens": True},
        {"is_causal": True, "norm": True},
        {"output_fmt": "NLC"},
    ],
    ids=str,
)
def test_intermediates_are_those_of_timms_own_method(name, options):
    model = scrambled(timm.create_model(name))
    assert_close(
        model.forward_intermediates(X, 2, **options),
        VisionTransformer.forward_intermediates(model, X, 2, **options),
    )


@pytest.mark.parametrize("name", TOKENS)
def test_masks_reach_every_block(name):
    model = scrambled(timm.create_model(name))
    causal = model.forward_features(X, is_causal=True)
    lower = torch.ones(causal.shape[1], causal.shape[1], dtype=torch.bool).tril()
    assert not torch.allclose(causal, model.forward_features(X))
    assert_close(model(X, attn_mask=lower), model.forward_head(causal))
    final, levels = model.forward_intermediates(X, 1, output_fmt="NLC", is_causal=True)
    assert_close((final, levels), (causal, model.get_intermediate_layers(X, attn_mask=lower)))


@pytest.mark.parametrize("name", HYBRIDS)
def test_patch_dropout_reaches_the_intermediates(name):
    model = timm.create_model(name, patch_drop_rate=0.5)
    assert model.get_intermediate_layers(X)[0].shape[1] == 4
    assert model.eval().get_intermediate_layers(X)[0].shape[1] == 9


@pytest.mark.parametrize("name", TOKENS)
def test_the_parts_of_a_token_model_run_alone_and_take_hooks(name):
    model = scrambled(timm.create_model(name))
    seen = []
    model.set_input_size((24, 40))
    model.patch_embed.register_forward_hook(lambda module, inputs, tokens: seen.append(tokens))
    x = torch.randn(2, 1, 24, 40)
    (last,) = model.get_intermediate_layers(x)
    model(x)
    assert len(seen) == 2
    assert_close(model.blocks(model._pos_embed(seen[0]))[:, model.num_prefix_tokens :], last)


@pytest.mark.parametrize("name", [*TOKENS, *STAGED])
@pytest.mark.parametrize("pool", ["avg", "max"])
def test_the_head_comes_last_and_every_weight_learns(name, pool):
    default = timm.create_model(name, num_classes=3)
    assert list(default.parameters())[-1] is default.get_classifier().bias
    default.reset_classifier(3, pool)
    for model in (default, timm.create_model(name, num_classes=3, global_pool=pool)):
        model(X).square().sum().backward()
        assert all(
            parameter.grad is not None and parameter.grad.any() for parameter in model.parameters()
        )


def test_weights_with_lca_load_under_average_pooling(tmp_path):
    whole = timm.create_model(CEIT, pretrained=True).eval()
    expected = whole.head(whole.forward_features(X)[:, 1:].mean(1))
    assert_close(timm.create_model(CEIT, pretrained=True, global_pool="avg").eval()(X), expected)
    timm.create_model(CEIT, global_pool="avg").load_state_dict(whole.state_dict())
    whole.reset_classifier(2, "avg")
    whole.reset_classifier(2, "token")
    assert (
        timm.create_model(f"local-dir:{save(whole, tmp_path / 'out')}", pretrained=True).lca is None
    )


def test_layer_arguments_reach_leff_and_lca():
    arguments = dict(
        act_layer="relu", norm_layer="rmsnorm", qkv_bias=False, proj_bias=False, qk_norm=True
    )
    model = timm.create_model(CEIT, init_values=0.1, scale_attn_norm=True, **arguments)
    assert not any(isinstance(part, nn.GELU | nn.LayerNorm) for part in model.modules())
    for block in (*model.blocks, model.lca):
        assert isinstance(block.ls2, LayerScale) and isinstance(block.attn.q_norm, RmsNorm)
        assert not [key for key in block.state_dict() if key.endswith("bias") and ".bn" not in key]
    model(X).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


class OtherAttention(Attention): ...


@pytest.mark.parametrize(
    ("argument", "value", "without"),
    [
        ("mlp_layer", SwiGLU, "leff"),
        ("fix_init", True, "leff"),
        ("scale_mlp_norm", True, "leff"),
        ("attn_layer", OtherAttention, "lca"),
        ("patch_drop_rate", 0.1, None),
        ("reg_tokens", 1, None),
        ("class_token", False, None),
        ("block_fn", ResPostBlock, None),
        ("embed_norm_layer", "layernorm", None),
    ],
)
def test_an_argument_that_ceit_cannot_follow_is_refused_by_name(argument, value, without):
    with pytest.raises(HybridsError, match=argument):
        timm.create_model(CEIT, **{argument: value})
    if without:
        assert timm.create_model(CEIT, **{argument: value, without: False})(X).shape == (2, 10)


def test_in_a_format_2_folder_layer_arguments_stop_at_leff_and_lca(tmp_path):
    model = scrambled(
        timm.create_model(CEIT, act_layer="relu", qkv_bias=False, published_layers=True)
    )
    assert isinstance(model.blocks[0].mlp.act1, nn.GELU) and model.lca.attn.qkv.bias is not None
    folder = save(model, tmp_path / "old")
    config, contract = (
        json.loads((folder / name).read_bytes()) for name in ("config.json", "contract.json")
    )
    del config["model_args"]["published_layers"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "contract.json").write_text(json.dumps(contract | {"format_version": 2}))
    for place in (folder, save(folder, tmp_path / "new")):
        assert_close(timm.create_model(f"local-dir:{place}", pretrained=True).eval()(X), model(X))


def test_modules_as_release_0_2_pickled_them_still_run():
    ceit, micro = (scrambled(timm.create_model(name)) for name in (CEIT, "hybrid_vit_micro_24"))
    expected = [model.forward_intermediates(X) for model in (ceit, micro)]
    del ceit.lca.ls1, ceit.lca.ls2
    for block in ceit.blocks:
        del block.grid_size
    micro.patch_embed.__class__ = GridEmbed
    assert_close(
        [model.forward_intermediates(X) for model in pickle.loads(pickle.dumps([ceit, micro]))],
        expected,
    )


@pytest.mark.parametrize("name", STAGED)
@pytest.mark.parametrize("wrapper", ["getter", "dict", "list", "hook", "fx"])
def test_every_wrapper_gives_the_same_pyramid(name, wrapper):
    expected = timm.create_model(name).forward_intermediates(X, intermediates_only=True)
    torch.manual_seed(0)
    encoder = timm.create_model(name, features_only=True, feature_cls=wrapper)
    if wrapper != "fx":
        encoder.set_grad_checkpointing()
    levels = list(encoder(X).values() if wrapper == "dict" else encoder(X))
    assert_close(levels, expected, atol=1e-4, rtol=0)
    sum(level.square().sum() for level in levels).backward()
    assert next(encoder.parameters()).grad.any()


@pytest.mark.parametrize("name", STAGED)
def test_stages_take_hooks_and_a_shortened_model_loses_its_head(name):
    model = timm.create_model(name).eval()
    seen = []
    second = model.forward_intermediates(X, [1], intermediates_only=True)
    model.prune_intermediate_layers([1], prune_head=False)
    model.stages.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert_close([model(X)], second)
    assert_close(seen, second)
    assert model.num_classes == 0


def test_a_resnet_hybrid_trains_with_checkpointing_under_the_timm_of_train_py(
    timm_script, tmp_path
):
    program = """import timm, timm_hybrids, torch
model = timm.create_model("hybrid_vit_r18_224", img_size=64)
model.set_grad_checkpointing()
model(torch.rand(2, 3, 64, 64)).sum().backward()
print(all(parameter.grad is not None for parameter in model.parameters()))"""
    assert "True" in timm_script("-c", program, cwd=tmp_path)
