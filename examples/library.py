"""The API on its own, with no engine: `python examples/library.py`."""

import logging

import torch

from rocm_moe_plugin import (
    Activation,
    blockscale_linear,
    fused_experts,
    fused_moe,
    grouped_gemm,
    prepare_int4_weight,
    prepare_weight,
    quantize,
    select_experts,
)

# At INFO, the package says once for each shape which kernel runs, and why not a better one.
logging.basicConfig(format="%(message)s")
logging.getLogger("rocm_moe_plugin").setLevel(logging.INFO)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")

# DeepSeek-V3's router: 8 of 256 experts, from the best 4 of 8 groups.
logits, bias = torch.randn(4, 256, dtype=torch.bfloat16), torch.randn(256) / 10
weights, ids = select_experts(logits, bias, 8, num_groups=8, topk_groups=4, scale=2.5)
print("experts of the first token:", ids[0].tolist())

# Its fused_qkv_a_proj, as a checkpoint stores it: FP8, and a scale for each 128 x 128 block.
weight = prepare_weight(torch.randn(2112, 7168).to(torch.float8_e4m3fn), torch.rand(17, 56) / 50)
x = torch.randn(4, 7168, dtype=torch.bfloat16)
y = blockscale_linear(x, weight)
print("y:", tuple(y.shape), y.dtype, "from a", weight.layout, "weight")

# An input that several layers read is quantised once.
q, x_scale = quantize(x)
again = blockscale_linear(q, weight, x_scale=x_scale)
exact = x.float() @ weight.dequantize().T
print(f"error from quantising x: {(again - exact).norm() / exact.norm():.1%}")

# Small experts behind that router: 256 of them, each 128 wide, on a hidden size of 256.
w13, w2 = (
    prepare_weight(
        torch.randn(256, n, k).to(torch.float8_e4m3fn), torch.rand(256, n // 128, k // 128) / 8
    )
    for n, k in ((2 * 128, 256), (256, 128))
)
print("experts' sum:", tuple(fused_experts(x[:, :256], w13, w2, weights, ids).shape))

# Four-bit experts stay packed. These are INT4: eight values to an int32, and a scale for each 32.
int4 = [
    prepare_int4_weight(
        torch.randint(-(2**31), 2**31, (256, n, k // 8), dtype=torch.int32),
        torch.rand(256, n, k // 32, dtype=torch.bfloat16) / 50,
    )
    for n, k in ((2 * 128, 256), (256, 128))
]
y = fused_experts(x[:, :256], *int4, weights, ids, activation=Activation(limit=10))
print("from INT4, with a clamped SiLU:", tuple(y.shape), y.dtype)

# The whole block in one call: the gate, the router, the routed experts and a shared one.
gate, shared = torch.randn(256, 256, dtype=torch.bfloat16) / 16, (w13.expert(0), w2.expert(0))
y = fused_moe(x[:, :256], gate, bias, w13, w2, 8, shared=shared, num_groups=8, topk_groups=4)
print("the block's output:", tuple(y.shape))

# For training: rows sorted by group, times each group's own bf16 weight, with gradients.
stack = torch.randn(3, 64, 7168, dtype=torch.bfloat16, requires_grad=True)
grouped_gemm(x, stack, torch.tensor([3, 0, 1])).sum().backward()
print("groups with a gradient:", stack.grad.flatten(1).any(1).tolist())
