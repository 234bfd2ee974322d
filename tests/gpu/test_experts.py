"""The experts and the grouped GEMM at real sizes, in graphs, and past 2 GiB."""

import pytest
import torch

from rocm_moe_plugin import fused_experts, grouped_gemm, prepare_weight
from testing import oracles
from testing.formats import make_weight
from testing.grouped import assert_gradients, assert_right
from testing.oracles import random_input, worst_row
from tests.experts.test_fused_experts import Layer
from tests.gemm.grouped.test_grouped_gemm import kinds

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("hidden", "width", "layout"), [(7168, 256, "plain"), (3072, 384, "bpreshuffle")]
)
def test_expert_shards(hidden, width, layout):
    layer = Layer(256, hidden, width, layout)
    for tokens in (1, 13, 61, 1000, 10_000):  # the last in two chunks
        inputs = layer.inputs(tokens, top_k=8)
        y = layer(*inputs)
        assert torch.equal(y, layer(*inputs))
        rows = torch.arange(tokens - 1, -1, -(tokens // 64 | 1))
        layer.assert_right(y[rows], *(tensor[rows] for tensor in inputs))


@kinds
@pytest.mark.parametrize("most", [30, 600])
def test_grouped_model_shapes(most, kind):
    assert_right(kind, torch.randint(most, (9,)).tolist(), 2048, 7168, rows=9 * most)


def test_gradients_at_model_shapes():
    assert_gradients(torch.randint(500, (9,)).tolist(), 4500, 2048, 7168, backend="triton")


def test_a_graph_follows_new_picks_and_sizes():
    """Capture would fail if anything read them on the host."""
    layer, weight = Layer(16, 1024, 128), make_weight("16-bit", 3, 64, 64)[0]
    batches, rows = [layer.inputs(tokens) for tokens in (2, 300)], random_input(40, 64)
    sizes = torch.tensor([10, 10, 20], device="cuda")

    def run():
        return [*(layer(*inputs) for inputs in batches), grouped_gemm(rows, weight, sizes)]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    for step in range(20):
        sizes.copy_(torch.tensor([step, 0, 17]))
        for _, _, ids in batches:
            ids.random_(-1, 16)
        graph.replay()
        assert all(map(torch.equal, captured, run()))


@pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])
def test_an_expert_that_starts_past_2_to_the_31(layout):
    data = torch.zeros(75, 4096, 7168, dtype=oracles.FN, device="cuda")
    data[74] = torch.ones((), device="cuda")
    weight = prepare_weight(data, torch.ones(75, 32, 56, device="cuda"), layout=layout)
    x, sizes = torch.ones(1, 7168, device="cuda").bfloat16(), torch.arange(75).cuda() // 74
    assert (grouped_gemm(x, weight, sizes) == 7168).all()

    w2 = prepare_weight(data.view(-1, 7168, 2048)[-75:], torch.full((75, 56, 16), 2.0**-11).cuda())
    y = fused_experts(
        x, weight, w2, x[:, :1], torch.tensor([[74]], device="cuda"), backend="triton"
    )
    assert (y == 7168**2).all()


@pytest.mark.parametrize("kind", ["16-bit", "plain", "mxfp4"])
def test_rows_past_2_to_the_31(kind):
    weight = make_weight(kind, 2, 128, 4096)[0]
    x = torch.zeros(524_416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-1:] = random_input(1, 4096)
    y = grouped_gemm(x, weight, torch.tensor([524_000, 416], device="cuda"))
    alone = grouped_gemm(x[-1:], weight, torch.tensor([0, 1], device="cuda"), backend="torch")
    assert worst_row(y[-1:], alone) < 0.004 and not y[:-1].any()
