"""The library as a guest: the caller's modes, random numbers and live models."""

import threading
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from timm_hybrids import HybridsError, contract, optimize
from timm_hybrids.hub.choice import LiveModel, ModelChoice
from timm_hybrids.hub.resolve import open_model
from timm_hybrids.inference.process import torch_defaults
from timm_hybrids.inference.run import eval_view, logits, pick_device, sample_images
from timm_hybrids.models.seeding import seeded, written_out_attention
from timm_hybrids.training.batches import Labelled
from timm_hybrids.training.loop import train
from timm_hybrids.training.recipe import Recipe

DROPS = {"drop_rate": 0.1, "drop_path_rate": 0.2, "attn_drop_rate": 0.1}


@pytest.fixture
def untouched_generator():
    before = torch.get_rng_state()
    yield
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def no_tf32():
    before, torch.backends.cudnn.conv.fp32_precision = (
        torch.backends.cudnn.conv.fp32_precision,
        "ieee",
    )
    yield
    torch.backends.cudnn.conv.fp32_precision = before


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_the_callers_modes_stop_at_the_door_and_hold_afterwards():
    def modes():
        product = torch.ones(1, 1) @ torch.ones(1, 1)
        return (
            product.device.type,
            product.is_inference(),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
        )

    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        with torch_defaults():
            assert modes() == ("cpu", False, True, False)
        assert modes() == ("meta", True, False, True)


@pytest.mark.parametrize(
    "name", ["edgevit_nano_24", "ceit_nano_24", "test_vit", "test_resnet", "test_convnext"]
)
def test_a_seed_builds_what_torchs_own_seed_would(name):
    torch.manual_seed(3)
    wanted, before = timm.create_model(name), torch.get_rng_state()
    with seeded(np.int64(3)):
        assert same_weights(open_model(name, False), wanted)
    assert not same_weights(open_model(name, False), wanted)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "draw", [F.dropout, F.dropout2d, torch.rand_like, torch.randn_like, torch.bernoulli]
)
def test_random_layers_give_torchs_own_values(draw):
    x = torch.full((4, 6, 3, 3), 0.5)
    torch.manual_seed(1)
    wanted = draw(x)
    with seeded(1):
        assert torch.equal(draw(x), wanted) and not torch.equal(draw(x), wanted)


def test_folding_a_foreign_model_leaves_other_threads_modules_alone():
    model, seen, usual = timm.create_model("test_resnet").eval(), [], torch.nn.Module.__call__
    model.layer1.register_forward_hook(lambda *_: seen.append(torch.nn.Module.__call__))
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in optimize(model).modules())
    assert set(seen) == {usual}


def test_another_thread_keeps_the_global_generator():
    torch.manual_seed(5)
    drawn = []
    with seeded(6):
        worker = threading.Thread(target=lambda: drawn.append(torch.rand(3)))
        worker.start()
        worker.join()
    assert torch.equal(drawn[0], torch.rand(3, generator=torch.Generator().manual_seed(5)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 0.1},
        {"attn_mask": torch.eye(5)},
        {"attn_mask": torch.eye(5).bool()},
    ],
)
def test_written_out_attention_is_torchs(options):
    parts = torch.randn(3, 2, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    wanted = F.scaled_dot_product_attention(*parts, **options)
    torch.testing.assert_close(written_out_attention(*parts, **options), wanted)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_training_repeats_from_its_seed_under_either_tf32_setting(
    precision, untouched_generator, no_tf32
):
    choice = ModelChoice("test_vit", False, DROPS, size=(32, 32))
    known, start = choice.preprocessing(), choice.build(("a", "b"), 0)[0]
    data, models = (
        (sample_images(known, 4), torch.arange(4) % 2),
        [deepcopy(start) for _ in range(3)],
    )
    for model, seed in zip(models, (1, np.int64(1), 2), strict=True):
        train(
            model,
            Labelled(*data),
            None,
            known,
            Recipe(1, 4, 0.01, precision=precision),
            seed,
            device="cpu",
        )
    assert same_weights(models[0], models[1]) and not same_weights(models[0], models[2])


def test_a_live_model_stays_in_its_mode_even_while_it_runs(untouched_generator):
    model, seen = open_model("ceit_nano_24").train(), []
    model.register_forward_hook(
        lambda *_: seen.append(all(part.training for part in model.modules()))
    )
    known, before = contract(model).preprocessing, open_model("ceit_nano_24")
    images = sample_images(known)
    assert torch.equal(logits(model, images, known), logits(before, images, known))
    assert seen == [True] and same_weights(model, before)
    LiveModel(model).build(("a", "b"), 0)
    assert same_weights(model, before)


def test_a_view_shares_the_weights_and_not_the_hooks():
    model = open_model("plain_cnn_24", False)
    view = eval_view(model)
    view.register_forward_hook(lambda *_: pytest.fail("the view's hook ran on the model"))
    model(torch.zeros(1, 1, 24, 24))
    assert all(
        mine is theirs for mine, theirs in zip(view.parameters(), model.parameters(), strict=True)
    )


def test_auto_passes_over_a_gpu_that_cannot_run(monkeypatch):
    def ones(*shape, device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert pick_device("auto") == torch.device("cpu")
    with pytest.raises(HybridsError, match="no kernel image"):
        pick_device("cuda")


@pytest.mark.parametrize(
    ("name", "pretrained", "loaded"),
    [
        ("hybrid_vit_micro_24.synthetic", None, True),
        ("ceit_nano_24", None, True),
        ("ceit_nano_24", False, False),
        ("plain_cnn_24", None, False),
    ],
)
def test_a_named_model_starts_from_its_weights_if_it_has_any(
    name, pretrained, loaded, untouched_generator
):
    model, parent = ModelChoice(name, pretrained).build(("a", "b"), 0)
    assert (parent is not None, model.num_classes) == (loaded, 2)
    if name != "plain_cnn_24":
        assert torch.equal(next(model.parameters()), next(open_model(name).parameters())) == loaded


def test_weights_that_cannot_be_had_are_an_error_that_names_the_way_out():
    with pytest.raises(HybridsError, match="pretrained=False"):
        ModelChoice("ceit_nano_24", args={"depth": 1}).build(("a", "b"), 0)
