"""One trained layer, on its real activations, through the compiled kernels."""

import pytest
import torch

from rocm_moe_plugin import blockscale_linear, fused_experts, prepare_weight, select_experts
from testing import oracles
from testing.oracles import assert_routes, worst_row
from testing.trained.layer import TOP_K

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
layouts = pytest.mark.parametrize("layout", ["plain", "bpreshuffle"])
# The first token has the text's largest activations. The sizes take each kind of launch.
BATCHES = [slice(0, 1), slice(100, 101), slice(200, 213), slice(300, 361), slice(None)]
# What FP8 costs a row here, against the unquantised layer, is at most 0.08.
QUANTIZATION_ERROR = 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_router(layer, dtype):
    """Every layer's logits. In bf16, as vLLM passes them, many rows have exact ties."""
    logits = layer.all_layers_logits.to(dtype)
    weights, ids = select_experts(logits, None, TOP_K, scoring="softmax", backend="triton")
    assert_routes((weights, ids), logits, None, TOP_K, scoring="softmax")
    spread = (weights.amax(1) > 4 * weights.amin(1)).float().mean().item()
    print(f"\n{spread:.1%} of {len(logits)} rows have picks over 4x apart")
    assert 0.1 < spread < 0.9  # so both of the kernel's paths ran


@layouts
@pytest.mark.parametrize("name", ["q_proj", "o_proj"])
def test_linear(layer, name, layout):
    weight = prepare_weight(*layer.weight(name), layout=layout)
    for rows in BATCHES:
        x = layer.input(name)[rows]
        y = blockscale_linear(x, weight, backend="triton")
        expected = oracles.linear(x, *layer.weight(name), fp8=weight.data.dtype)
        assert worst_row(y, expected) < oracles.ROW_ERROR[y.dtype]
        assert worst_row(y, layer.output(name)[rows]) < QUANTIZATION_ERROR


@layouts
def test_router_and_experts(layer, layout):
    w13, w2 = (prepare_weight(*layer.weight(name), layout=layout) for name in ("w13", "w2"))
    for rows in BATCHES:
        x, unquantized = layer.input("moe")[rows], layer.output("moe")[rows]
        picks = select_experts(layer.logits[rows], None, TOP_K, scoring="softmax", backend="triton")
        y = fused_experts(x, w13, w2, *picks, backend="triton")
        exact = oracles.experts(x, layer.weight("w13"), layer.weight("w2"), *picks, w13.data.dtype)
        error, cost = worst_row(y, exact), worst_row(exact, unquantized)
        print(
            f"\n{len(x)} tokens: worst row off by {error:.4f}; FP8 itself costs {cost:.4f}", end=""
        )
        assert error < cost / 2  # gate and up that round the other way can tip an FP8 activation
        assert worst_row(y, unquantized) < QUANTIZATION_ERROR
