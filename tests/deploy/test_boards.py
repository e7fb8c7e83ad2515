"""The rules of the kernels on boards, their memory, and the header's functions.

The files here are built by hand, so no converter runs.
"""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from timm_hybrids import contract
from timm_hybrids.deploy.backend import InputScaling
from timm_hybrids.deploy.header import Arenas, Header, KnownAnswer, KnownOutput
from timm_hybrids.deploy.tflite_file import Port

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
interpreter = pytest.importorskip("ai_edge_litert.interpreter")

from timm_hybrids.deploy import arena, kernel_rules  # noqa: E402
from timm_hybrids.deploy.tflite_graph import LiteGraph  # noqa: E402


def empty_graph():
    subgraph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
    return LiteGraph(schema.ModelT(3, [], [subgraph], buffers=[schema.BufferT()]))


def add_tensor(graph, shape, *, step=0.05, zero=0, values=None):
    grid = schema.QuantizationParametersT(scale=[step], zeroPoint=[zero])
    tensor = schema.TensorT(shape=shape, type=schema.TensorType.INT8, quantization=grid)
    if values is not None:
        graph.model.buffers.append(schema.BufferT(data=np.int8(values).ravel().view(np.uint8)))
        tensor.buffer = len(graph.model.buffers) - 1
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def with_one_step(graph, name, inputs, output, options=None):
    graph.steps = [graph.new_step(name, inputs, output, options)]
    computed = [tensor for tensor in inputs if tensor >= 0 and graph.content(tensor) is None]
    graph.subgraph.inputs = computed
    graph.subgraph.outputs = [output]
    return graph


def output_of(graph):
    """On random bytes, which are the same at each call."""
    runner = interpreter.Interpreter(
        model_content=graph.to_bytes(),
        experimental_op_resolver_type=interpreter.OpResolverType.BUILTIN_REF,
    )
    runner.allocate_tensors()
    draw = np.random.RandomState(0)
    for details in runner.get_input_details():
        runner.set_tensor(details["index"], draw.randint(-30, 30, details["shape"], np.int8))
    runner.invoke()
    return runner.get_tensor(runner.get_output_details()[0]["index"]).astype(int)


def assert_mended(graph, fault, tolerance=0):
    assert fault in kernel_rules.faults(graph)[0]
    expected = output_of(graph)
    kernel_rules.mend(graph)
    assert kernel_rules.faults(graph) == []
    actual = output_of(graph)
    assert expected.std() > 1 and actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance


@pytest.mark.parametrize("seed", range(20))
def test_a_transpose_of_many_axes_becomes_transposes_of_four(seed):
    draw = np.random.RandomState(seed)
    shape = [3, *draw.randint(1, 5, draw.randint(4, 6)).tolist()]
    order = draw.permutation(len(shape)).tolist()
    graph = empty_graph()
    inputs = [add_tensor(graph, shape), graph.add_integers(order)]
    output = add_tensor(graph, [shape[axis] for axis in order])
    assert_mended(with_one_step(graph, "TRANSPOSE", inputs, output), "over four axes")


def test_a_dense_layer_with_computed_weights_becomes_a_product():
    graph = empty_graph()
    inputs = [add_tensor(graph, [1, 5, 8], zero=3), add_tensor(graph, [6, 8], zero=-7), -1]
    output = add_tensor(graph, [1, 5, 6], step=0.1)
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    with_one_step(graph, "FULLY_CONNECTED", inputs, output, options)
    assert_mended(graph, "no zero point", tolerance=1)
    assert "FULLY_CONNECTED" not in graph.operator_names()


def test_a_dense_layer_with_one_scale_gives_a_matrix():
    graph = empty_graph()
    inputs = [add_tensor(graph, [1, 3, 3, 8]), add_tensor(graph, [1, 8], values=range(8)), -1]
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    with_one_step(graph, "FULLY_CONNECTED", inputs, add_tensor(graph, [1, 3, 3, 1]), options)
    assert_mended(graph, "one scale")


def test_a_softmax_for_one_query_runs_on_a_matrix():
    graph = empty_graph()
    scores = add_tensor(graph, [2, 1, 6])
    shares = add_tensor(graph, [2, 1, 6], step=1 / 256, zero=-128)
    with_one_step(graph, "SOFTMAX", [scores], shares, schema.SoftmaxOptionsT(beta=1))
    assert_mended(graph, "softmax")


def convolution(given, weights, made, stride=1):
    graph = empty_graph()
    inputs = [add_tensor(graph, given), add_tensor(graph, weights, values=np.ones(weights))]
    options = schema.Conv2DOptionsT(strideH=stride, strideW=stride)
    return with_one_step(graph, "CONV_2D", inputs, add_tensor(graph, made), options)


def test_what_cannot_be_mended_is_named():
    grouped = convolution([1, 6, 6, 8], [8, 3, 3, 4], [1, 6, 6, 8])
    uneven = convolution([1, 6, 6, 8], [8, 5, 5, 8], [1, 3, 3, 8], stride=2)
    for graph, fault in ((grouped, "grouped"), (uneven, "unevenly")):
        kernel_rules.mend(graph)
        assert fault in kernel_rules.faults(graph)[0]


def test_the_scratch_of_a_wide_convolution_is_counted():
    graph = convolution([1, 14, 14, 64], [96, 3, 3, 64], [1, 6, 6, 96], stride=2)
    assert kernel_rules.faults(graph) == []
    # ESP-NN asks for two copies of the weights, a number for each output, and a margin.
    assert 0 <= arena.extra_on_esp32s3(graph) - (2 * 96 * 3 * 3 * 64 + 4 * 96 + 64) < 2048
    assert 0 <= arena.extra_on_cortex_m(graph) - 4 * 3 * 3 * 64 < 2048
    assert arena.estimate(graph) > 14 * 14 * 64 + 6 * 6 * 96


def test_a_map_is_pooled_before_the_next_is_made():
    graph = empty_graph()
    for size in (10, 900, 1000, 5, 5):
        add_tensor(graph, [size])
    wiring = [([0], 1), ([1], 2), ([1], 3), ([2, 3], 4)]
    graph.steps = [graph.new_step("ADD", inputs, output) for inputs, output in wiring]
    graph.order_for_memory()
    assert [step.outputs for step in graph.steps] == [[1], [3], [2], [4]]


# It gives its first three input bytes as the scores, and `novelty` as it is told.
STAND_IN = """
#include <stdio.h>
#include "parts.h"
struct Tensor { union { int8_t *int8; float *f; bool *b; } data; };
struct Net {
    int8_t image[PARTS_INPUT_SIZE];
    float scores[3], novelty;
    bool unfamiliar;
    Tensor in, out[3];
    Tensor *input(int) { in.data.int8 = image; return &in; }
    Tensor *output(int index) { return &out[index]; }
    int Invoke() {
        for (int i = 0; i < 3; i++) scores[i] = image[i];
        unfamiliar = novelty > 2;
        out[0].data.f = scores; out[1].data.f = &novelty; out[2].data.b = &unfamiliar;
        return 0;
    }
};
static uint8_t arena[PARTS_ARENA_BYTES];
"""


def run_with_header(folder, main, *flags, **changes):
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    known_outputs = [KnownOutput("output", [1, 2, 3], 0.5), KnownOutput("novelty", [1.5], 0.1)]
    header = Header(
        prefix="parts",
        content=b"model",
        operators=["CONV_2D"],
        input=Port("images", (1, 1, 2, 3), np.int8, step=1, zero=0),
        outputs=[
            Port("output", (1, 3), np.float32, step=0, zero=0),
            Port("novelty", (1,), np.float32, step=0, zero=0),
            Port("unfamiliar", (1,), np.bool_, step=0, zero=0),
        ],
        scaling=InputScaling(divisor=1, mean=(10, 20, 30), std=(1, 1, 2)),
        contract=contract("hybrid_vit_nano_24"),
        picks_a_class=True,
        arenas=Arenas(cortex_m=1024, esp32s3=2048, measured=False),
        known_answer=KnownAnswer(bytes([1, 2, 3, 4, 5, 255]), known_outputs),
    )
    (folder / "parts.h").write_text(replace(header, **changes).text())
    (folder / "main.cc").write_text(f"{STAND_IN}int main() {{ Net net; (void)arena; {main} }}")
    command = ["c++", "-std=c++11", "-Wall", "-Wextra", "-Werror", *flags, "main.cc", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.check_output(folder / "main", text=True).split()


def test_the_accessors_fill_every_colour_and_read_floats(tmp_path):
    main = """
        const parts_pixel image[] = {11, 29, 34, 12, 15, 50};
        parts_set_input(net, image);
        net.novelty = 2.5f;
        net.Invoke();
        for (int8_t byte : net.image) printf("%d ", byte);
        printf("%d %g %d %d", parts_best(net), parts_novelty(net), parts_unfamiliar(net),
               PARTS_ARENA_BYTES);
    """
    printed = run_with_header(tmp_path, main, "-DCONFIG_IDF_TARGET_ESP32S3")
    assert printed == ["1", "9", "2", "2", "-5", "10", "1", "2.5", "1", "2048"]


def test_the_self_test_tells_a_wrong_build(tmp_path):
    main = """
        const float novelties[] = {1.55f, 1.7f, 1.3f, __builtin_nanf("")};
        for (float novelty : novelties) {
            net.novelty = novelty;
            printf("%d ", parts_self_test(net));
        }
    """
    assert run_with_header(tmp_path, main) == ["1", "0", "0", "0"]


def test_each_tag_has_its_own_threshold(tmp_path):
    tagger = replace(
        contract("hybrid_vit_nano_24"),
        num_classes=3,
        labels=("a", "b", "c"),
        tag_thresholds=(0.5, 0.99, 0.1),
    )
    main = """
        const parts_pixel image[] = {9, 24, 26, 0, 0, 0};
        parts_set_input(net, image);
        net.novelty = 0;
        net.Invoke();
        for (int tag = 0; tag < PARTS_LABELS; tag++) printf("%d ", parts_has_tag(net, tag));
    """
    assert run_with_header(tmp_path, main, contract=tagger) == ["0", "0", "1"]
