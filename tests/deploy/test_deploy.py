import copy
import json

import cases
import cv2
import numpy as np
import onnx
import pytest
import timm
import torch
from helpers import NANOS, large, quick_for, same_weights, scrambled
from parity import synthetic
from timm.utils import reparameterize_model
from torch import nn
from torch.testing import assert_close

from timm_hybrids import HybridsError, adapt, contract, export, optimize, save
from timm_hybrids.cli.main import main
from timm_hybrids.deploy import export as exporting
from timm_hybrids.deploy import onnx_file
from timm_hybrids.deploy.backend import Conversion
from timm_hybrids.deploy.child import Child
from timm_hybrids.deploy.equalize import equalize
from timm_hybrids.deploy.fuse import fused_copy
from timm_hybrids.deploy.graph import capture, nodes_of
from timm_hybrids.deploy.int8 import candidates, graph_of, quantize
from timm_hybrids.deploy.int8_layer import Int8Layer
from timm_hybrids.deploy.onnx_file import Runtime
from timm_hybrids.deploy.result import ExportResult, warn_of_costs
from timm_hybrids.deploy.rounding import InputMoments, round_ahead, round_weights
from timm_hybrids.deploy.skips import Int8Skip

X = torch.rand(3, 1, 24, 24, generator=torch.Generator().manual_seed(0))


def batch_norms(model):
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


@pytest.mark.parametrize("name", cases.BY_SIZE)
def test_optimized_parity(name):
    model = timm.create_model(
        cases.case(name)["model"],
        pretrained=True,
        pretrained_cfg_overlay={"state_dict": cases.tensors(name)},
    )
    assert cases.error(optimize(model), name) < 1e-4


@pytest.mark.parametrize(
    ("name", "shallow"),
    [("edgevit_xxs", {"depths": (1, 1, 0, 1)}), ("ceit_tiny_patch16_224", {"depth": 2})],
)
@pytest.mark.parametrize("size", [large((224, 224)), (57, 101)])
@pytest.mark.slow
def test_onnx_parity_and_odd_sizes(name, shallow, size, tmp_path):
    # At the odd size without the blocks that repeat others, since the exporter's time grows with each.
    model = timm.create_model(name, img_size=size, **({} if size == (224, 224) else shallow)).eval()
    model.load_state_dict(
        synthetic.state_dict({key: value.shape for key, value in model.state_dict().items()}, 0)
    )
    x = cases.images(name)[..., : size[0], : size[1]].contiguous()
    export(model, tmp_path / "model.onnx", untrained=True)
    with torch.no_grad():
        for actual in (optimize(model)(x), Runtime(tmp_path / "model.onnx")(x)[0]):
            assert_close(actual, model(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    [*NANOS, large("hybrid_vit_r18_224"), "plain_cnn_24", "mobilenetv3_small_050", "densenet121"],
)
def test_optimize_is_exact_and_leaves_the_model_alone(name):
    size = {} if "net" in name else {"img_size": (37, 45)}
    model, x = scrambled(timm.create_model(name, in_chans=1, **size)), torch.randn(3, 1, 37, 45)
    before, state, fast = copy.deepcopy(model), torch.get_rng_state(), optimize(model.train())
    assert torch.equal(torch.get_rng_state(), state)
    assert same_weights(model, before) and model.training and batch_norms(fast) < batch_norms(model)
    for candidate in (fast, copy.deepcopy(fast), optimize(fast)):
        for batch in (x, x[:1], x.clone().requires_grad_()):
            assert_close(candidate(batch), before(batch), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NANOS)
def test_reparameterize_model_fuses_and_fused_models_are_not_saved(name, tmp_path):
    model = timm.create_model(name, pretrained=True).eval()
    fused = reparameterize_model(reparameterize_model(model))
    assert batch_norms(fused) <= 1
    assert_close(fused(X), model(X), atol=1e-4, rtol=0)
    assert contract(optimize(model)) == contract(model)
    for refused in (fused, optimize(model)):
        with pytest.raises(HybridsError, match="fused"):
            save(refused, tmp_path / "out")
    rough = optimize(model, precision="bf16")(X)
    assert rough.dtype == torch.float32 and 0 < (rough - model(X)).abs().max() < 0.5
    assert_close(
        torch.compile(optimize(model), fullgraph=True, backend="eager")(X),
        model(X),
        atol=1e-4,
        rtol=0,
    )


def test_the_adapter_optimizes_and_exports_without_local_paths(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.fx.config.do_not_emit_stack_traces", False)
    adapter = adapt(scrambled(timm.create_model("resnet18")), 3, size=56)
    fast = optimize(adapter)
    assert batch_norms(fast) == 0
    assert_close(fast(X), adapter(X), atol=1e-4, rtol=0)
    assert export(adapter, tmp_path / "adapter.onnx", untrained=True).max_error < 1e-4
    assert b"site-packages" not in (tmp_path / "adapter.onnx").read_bytes()


@pytest.fixture(scope="module", params=quick_for("ceit_nano_24"))
def shipped_file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    assert main(["export", request.param, "--out", str(path), "--normalize"]) == 0
    return timm.create_model(request.param, pretrained=True).eval(), path


def test_export_carries_the_contract_and_can_normalise(shipped_file):
    model, path = shipped_file
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(metadata["labels"])[1] == "Trouser" and json.loads(metadata["input"])[
        "mean"
    ] == [0]
    assert json.loads(metadata["contract"])["license"] == "apache-2.0"
    assert b"site-packages" not in path.read_bytes()
    assert_close(Runtime(path)(X)[0], model(2 * X - 1), atol=1e-4, rtol=0)


def test_older_runtimes_open_the_file(shipped_file):
    model, path = shipped_file
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).ir_version == 9
    net = cv2.dnn.readNetFromONNX(str(path))
    net.setInput(X[:1].numpy())
    assert_close(torch.tensor(net.forward("output")), model(2 * X[:1] - 1), atol=1e-4, rtol=0)


def test_a_child_that_fails_gives_its_last_line_and_is_not_left_running():
    child = Child("child.py")
    with pytest.raises(RuntimeError, match="KeyError: 'absent'"):
        child("absent")
    process = Child("child.py").process
    assert process.poll() is not None


def test_a_file_that_disagrees_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(
        exporting, "fused_copy", lambda model: timm.create_model("plain_cnn_24").eval()
    )
    with pytest.raises(HybridsError, match="Nothing was written"):
        export(timm.create_model("plain_cnn_24"), tmp_path / "model.onnx", untrained=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", quick_for("edgevit_nano_24"))
@pytest.mark.slow
def test_int8_costs_a_shipped_model_under_a_point(name, fashion, tmp_path, cli):
    rows = range(60_000, 62_500)
    images = np.stack([fashion.image(row, "white") for row in rows])
    np.savez(tmp_path / "data.npz", images=images, labels=[fashion.labels[row] for row in rows])
    report = cli.json(
        "export",
        name,
        "--out",
        tmp_path / "a.onnx",
        "--precision",
        "int8",
        "--data",
        tmp_path / "data.npz",
    )
    assert (
        report["accuracy_change"] >= -0.01
        and report["agreement"] >= 0.98
        and report["images"] == 2500 - 1024
    )
    assert report["int8_layers"] >= report["layers"] / 2
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node}


@pytest.mark.parametrize("name", NANOS)
def test_the_layout_for_int8_is_exact(name):
    model = scrambled(timm.create_model(name))
    graph = graph_of(Conversion(fused_copy(model), X, calibration=X))
    assert_close(graph(X)[0], model(X), atol=1e-4, rtol=1e-4)


class Ending(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.layer, self.between = nn.Linear(1, 1), between

    def forward(self, x):
        tokens = x.permute(0, 2, 3, 1)
        return nn.functional.adaptive_avg_pool2d(
            self.between(self.layer(tokens), tokens).permute(0, -1, 1, 2), 1
        )


@pytest.mark.parametrize(
    ("between", "cells"),
    [
        (torch.add, 1),
        (lambda y, x: y.relu() + x, 576),
        (lambda y, x: y + y.square(), 576),
        (torch.mul, 576),
    ],
)
def test_a_map_is_averaged_early_only_through_what_is_linear(between, cells):
    graph, seen = graph_of(Conversion(model := Ending(between), X)), []
    graph.linear.register_forward_hook(lambda _, __, y: seen.append(y[0].numel()))
    assert_close(graph(X)[0], model(X))
    assert seen == [cells]


def test_a_costly_int8_warns():
    result = ExportResult(
        "a.onnx", "ONNX Runtime", "int8", 0.1, 9, 9, accuracy=0.9, accuracy_change=-0.02
    )
    with pytest.warns(UserWarning, match="costs 2.0 points"):
        warn_of_costs(result)


def test_a_tighter_budget_keeps_more_layers_in_float(digits):
    x = torch.tensor(digits[0][:64, None]) / 127.5 - 1
    graph = capture(fused_copy(timm.create_model("ceit_nano_24", pretrained=True)), x[:2])
    equalize(graph, x)

    def int8_layers(budget):
        quantized = quantize(copy.deepcopy(graph), x, budget, for_onnx=True)
        return sum(layer.active for _, layer in nodes_of(quantized, Int8Layer))

    assert int8_layers(1e-6) < int8_layers(1) == len(candidates(graph))


@pytest.mark.parametrize(("budget", "skips"), [(None, 0), (0.1, 0), (1, 2)])
def test_a_residual_sum_is_in_bytes_only_within_a_budget(budget, skips):
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), Residual(), Residual(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 9, 1)
    )
    for parameter in model[-1].parameters():  # A tie, which any noise may change.
        nn.init.zeros_(parameter)
    graph = quantize(capture(model.append(nn.Flatten()), X), X, budget, for_onnx=True)
    assert sum(skip.active for _, skip in nodes_of(graph, Int8Skip)) == skips


class Residual(nn.Conv2d):
    def __init__(self):
        super().__init__(8, 8, 1)

    def forward(self, x):
        return x + super().forward(x)


def test_compensated_rounding_beats_the_nearest_step():
    x = torch.randn(512, 8) @ torch.randn(8, 200) + 3
    layer = nn.Linear(200, 16).requires_grad_(False)
    moments = InputMoments(layer)
    moments.add(x)
    rounded = round_weights(layer, 64, moments, 0.1)
    levels, steps, bias = rounded.integers, rounded.steps, rounded.bias
    assert levels.dtype == torch.int8 and levels.abs().max() == 64
    error = nn.functional.linear(x, levels * steps[:, None], bias) - layer(x)
    nearest = (layer.weight / steps[:, None]).round() * steps[:, None]
    assert error.std() < (x @ (nearest - layer.weight).T).std() / 2
    assert error.mean(0).abs().max() < 1e-4


def test_weights_rounded_ahead_survive_a_plain_quantiser():
    x, model = (
        torch.randn(256, 8) @ torch.randn(8, 200) + 3,
        nn.Sequential(nn.Linear(200, 16)).requires_grad_(False),
    )
    round_ahead(graph := capture(model, x[:2]), x)
    weight = next(graph.parameters())
    levels = 127 * weight / weight.abs().amax(1, keepdim=True)
    assert_close(levels, levels.round(), atol=1e-3, rtol=0)
    assert (graph(x)[0] - model(x)).mean(0).abs().max() < 1e-4


def int8_runtime(model, x, path):
    written = onnx_file.write(
        Conversion(model.requires_grad_(False).eval(), x, calibration=x), path
    )
    return Runtime(path), written.int8_layers


def test_int8_does_not_saturate_on_cpus_without_vnni(tmp_path):
    model = (
        nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(3)))
        .requires_grad_(False)
        .eval()
    )
    for layer in model:
        layer.weight.uniform_(
            0.9, 1
        )  # Large weights on large inputs: the worst case for a 16-bit sum.
    x = torch.rand(16, 4, 32)
    expected = model(x)
    runtime, count = int8_runtime(model, x, tmp_path / "model.onnx")
    assert count == 1
    assert_close(runtime(x)[0], expected, atol=0, rtol=0.02)


def test_int8_keeps_the_narrow_channels_of_a_residual_block(tmp_path):
    block = scrambled(timm.models.resnet.BasicBlock(8, 8))
    model = (
        nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), block, nn.Conv2d(8, 4, 1))
        .requires_grad_(False)
        .eval()
    )
    block.bn1.weight[0] *= 50  # A wide channel inside the branch, which weighs little afterwards.
    block.conv2.weight[:, 0] /= 50
    x = torch.randn(32, 1, 12, 12)
    expected = model(x)
    runtime, count = int8_runtime(model, x, tmp_path / "model.onnx")
    assert count == 2 and (runtime(x)[0] - expected).std() < 0.05 * expected.std()


def small_edgevit():
    stages = dict(embed_dims=(8, 16), depths=(1, 1), num_heads=(1, 2), sample_rates=(2, 1))
    model = timm.create_model("edgevit_xxs", num_classes=5, strides=(4, 2), **stages)
    return scrambled(model).requires_grad_(False)


@pytest.mark.slow
def test_with_room_in_the_budget_edgevit_stays_in_bytes(tmp_path):
    model = small_edgevit()
    x = torch.randn(16, 3, 24, 32)
    conversion = Conversion(fused_copy(model), x[:2], calibration=x, budget=1)
    written = onnx_file.write(conversion, tmp_path / "a.onnx")
    nodes = onnx.load(tmp_path / "a.onnx").graph.node
    operators = [node.op_type for node in nodes]
    assert operators.count("Clip") == 3 and "Sigmoid" not in operators
    assert operators.count("Slice") == operators.count("Concat") == 1
    # The patch embedding is int8 too, so only the classifier is not.
    assert operators.count("Conv") == written.int8_layers
    expected = model(x)
    assert (Runtime(tmp_path / "a.onnx")(x)[0] - expected).std() < 0.1 * expected.std()


def test_without_room_in_the_budget_no_rough_operator_is_used():
    x = torch.randn(16, 3, 24, 32)
    conversion = Conversion(fused_copy(small_edgevit()), x[:2], calibration=x)
    graph = quantize(graph_of(conversion), x, -1, for_onnx=True)
    layers = [layer for _, layer in nodes_of(graph, Int8Layer)]
    assert not any(layer.active or layer.ramp_bytes or layer.embeds_patches for layer in layers)
