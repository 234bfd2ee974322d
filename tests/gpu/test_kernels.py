"""What only a GPU can show: real shapes, streams, graphs, and tensors past 2 GiB."""

import pytest
import torch

from rocm_moe_plugin import blockscale_linear, prepare_weight, quantize, select_experts
from testing import oracles
from testing.oracles import assert_routes, random_input, random_weight, worst_row

pytestmark = pytest.mark.gpu
layouts = pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])


@layouts
@pytest.mark.parametrize(
    "shape", [(2112, 7168), (7168, 2048), (3072, 1536), (512, 7168), (7168, 256)]
)
def test_model_shapes(shape, layout):
    weight, scale = random_weight(*shape)
    prepared = prepare_weight(weight, scale, layout=layout)
    for m in (1, 13, 31, 64, 100, 255, 1000, 2049):
        x = random_input(m, shape[1])
        expected = oracles.linear(x, weight, scale, fp8=prepared.data.dtype)
        assert worst_row(blockscale_linear(x, prepared, backend="triton"), expected) < 0.003


def test_split_k_under_concurrent_streams_and_graph_replays():
    weight = prepare_weight(*random_weight(512, 7168))
    inputs = [random_input(7, 7168) for _ in range(8)]
    expected = [blockscale_linear(x, weight, backend="triton") for x in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    graphs, captured = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, x in zip(graphs, inputs, strict=True):  # all captured on one stream
        with torch.cuda.graph(graph):
            captured.append([blockscale_linear(x, weight, backend="triton") for _ in range(50)])
    for _ in range(20):
        eager = []
        for stream, graph, x, outputs in zip(streams, graphs, inputs, captured, strict=True):
            with torch.cuda.stream(stream):
                torch._foreach_zero_(outputs)
                graph.replay()
                eager.append(blockscale_linear(x, weight, backend="triton"))
        torch.cuda.synchronize()
        for right, one, many in zip(expected, eager, captured, strict=True):
            assert (torch.stack([one, *many]) == right).all()


def test_nothing_waits_for_the_gpu():
    weight, x = prepare_weight(*random_weight(512, 1024)), random_input(300, 1024)
    calls = [lambda m=m: blockscale_linear(x[:m], weight) for m in (1, 300)]
    calls += [
        lambda b=b: select_experts(x, x[0], 8, num_groups=8, topk_groups=4, backend=b)[0]
        for b in (None, "torch")
    ]
    first = [call() for call in calls]
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = [call() for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, again))


@layouts
@pytest.mark.parametrize(("m", "n", "k"), [(524_416, 4112, 4096), (3, 300_032, 7168)])
def test_offsets_past_2_to_the_31(m, n, k, layout):
    """With the input, output or weight past 2 GiB, the last rows and columns are still right."""
    tail, (weight, scale) = random_input(3, k), random_weight(n % 128 + 128, k)
    big = torch.zeros(n, k, dtype=weight.dtype, device="cuda")
    big_scale = torch.ones(-(-n // 128), k // 128, device="cuda")
    x = torch.zeros(m, k, dtype=tail.dtype, device="cuda")
    x[-3:], big[-len(weight) :], big_scale[-len(scale) :] = tail, weight, scale
    prepared = prepare_weight(big, big_scale, layout=layout)
    y = blockscale_linear(x, prepared, backend="triton")
    expected = oracles.linear(tail, weight, scale, fp8=prepared.data.dtype)
    assert worst_row(y[-3:, -len(weight) :], expected) < 0.003
    assert not y[:-3].any() and not y[:, : -len(weight)].any()


def test_router_offsets_past_2_to_the_31():
    logits = torch.zeros(2_100_000, 1024, dtype=torch.bfloat16, device="cuda")
    logits[-4:], bias = torch.randn(4, 1024), torch.randn(1024, device="cuda") / 10
    weights, ids = select_experts(logits, bias, 8, backend="triton")
    assert_routes((weights[-4:], ids[-4:]), logits[-4:], bias, 8)


def test_quantize_gives_the_bytes_that_vllm_does():
    fp8_utils = pytest.importorskip("vllm.model_executor.layers.quantization.utils.fp8_utils")
    x = random_input(2048, 7168)
    for ours, theirs in zip(
        quantize(x), fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False), strict=True
    ):
        assert torch.equal(ours.float(), theirs.float())


def require_sgl_kernel(op):
    """Skip only if sgl_kernel lacks the op. Where it has it, a refusal by our guards fails."""
    pytest.importorskip("sgl_kernel", exc_type=ModuleNotFoundError)
    if not hasattr(torch.ops.sgl_kernel, op):
        pytest.skip(f"this build of sgl_kernel has no {op}")


@pytest.mark.parametrize(
    ("experts", "groups", "kept"), [(256, 1, 1), (384, 1, 1), (256, 8, 4), (64, 4, 2)]
)
def test_sgl_kernel_router(experts, groups, kept):
    require_sgl_kernel("topk_sigmoid" if groups == 1 else "moe_fused_gate")
    logits, bias = (
        torch.randn(99, experts, device="cuda").bfloat16(),
        torch.randn(experts, device="cuda") / 10,
    )
    options = {"num_groups": groups, "topk_groups": kept, "scale": 2.5}
    routes = select_experts(logits, bias, 8, **options, backend="sgl_kernel")
    assert_routes(routes, logits, bias, 8, **options)


@pytest.mark.parametrize("m", [1, 7, 64, 300])
def test_sgl_kernel_linear(m):
    require_sgl_kernel("fp8_blockwise_scaled_mm")
    if torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("sgl_kernel's block-scale GEMM needs an NVIDIA GPU of sm_90 or later")
    x, (weight, scale) = random_input(m, 1536), random_weight(3072, 1536)
    y = blockscale_linear(x, prepare_weight(weight, scale, layout="plain"), backend="sgl_kernel")
    assert worst_row(y, oracles.linear(x, weight, scale)) < 0.003
