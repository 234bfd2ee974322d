"""Random weights of every format with their float64 values, and expert layers made of them.

The values are decoded here, apart from the package.
"""

import torch

from rocm_moe_plugin import (
    Activation,
    BlockScaleWeight,
    ChannelScaleWeight,
    fused_experts,
    prepare_channel_weight,
    prepare_fp4_weight,
    prepare_int4_weight,
    prepare_mxfp8_weight,
    prepare_weight,
)
from rocm_moe_plugin.experts.dispatch import run_experts
from rocm_moe_plugin.formats.weight import UnquantizedWeight, view_weight

from . import oracles
from .doubles.aiter.ops import shuffle as aiters
from .oracles import DEVICE, FN

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
FOUR_BIT = ("int4_g32", "int4_g64", "int4_g128", "mxfp4", "nvfp4")
# The first two are block FP8 in its layouts.
FP8 = ("plain", "bpreshuffle", "fp8_block64", "fp8_block32", "fp8_channel", "fp8_channel_shuffled")
MX_LAYOUTS = {"shuffled": "bpreshuffle", "gate-up": "gate_up_panels"}  # as in "mxfp4_gate-up"
GELU, GELU_TANH, RELU2 = map(Activation, ("gelu", "gelu_tanh", "relu2"))
GPT_OSS = Activation("swigluoai", limit=1.5, interleaved=True)


def fp4_values(packed, scale, kind):
    table = torch.tensor(E2M1, dtype=torch.float64, device=packed.device)
    values = torch.stack([table[packed.long() % 16], table[packed.long() // 16]], -1).flatten(-2)
    if kind == "nvfp4":
        return values * scale.view(FN).float().repeat_interleave(16, -1)
    return values * (scale.double() - 127).exp2().repeat_interleave(32, -1)


def int4_values(packed, scale, zero=None):
    codes = torch.stack([(packed.long() >> shift) % 16 for shift in range(0, 32, 4)], -1)
    group = 8 * packed.shape[-1] // scale.shape[-1]
    zero = 8 if zero is None else zero.repeat_interleave(group, -1)
    return (codes.flatten(-2) - zero) * scale.double().repeat_interleave(group, -1)


def aiter_shuffle(data):
    """aiter's (16, 16) layout, by the offset at which it stores each byte."""
    rows, columns = data.view(torch.uint8).shape[-2:]
    n, k = torch.arange(rows)[:, None], torch.arange(columns)
    offsets = n // 16 * 16 * columns + k // 16 * 256 + n % 16 * 16 + k % 16
    flat = data.view(torch.uint8).flatten(-2)
    return flat[..., offsets.flatten().argsort()].view(data.dtype).view(data.shape)


def as_aiter_has_it(weight, layout):
    """A plain MXFP4 or MXFP8 stack, shuffled by the double as the engines call it."""
    how = dict.fromkeys(("is_guinterleave", "gate_up"), layout == "gate_up_panels")
    parts = weight.parts() | {"data": aiters.shuffle_weight(weight.data, **how)}
    parts["scale"] = aiters.shuffle_scale(weight.scale.flatten(0, 1), len(weight.data), **how)
    return view_weight(weight.spec, parts, layout)


def as_flydsl_has_it(weight):
    """A plain INT4 stack in groups of 32, with each code and scale put where the double says."""
    count, n, k = weight.shape
    signed = torch.stack([(weight.data >> shift) + 8 & 15 for shift in range(0, 32, 4)], -1)
    codes = signed.flatten(1)[:, aiters.int4_places(n, k).flatten().argsort()]
    data = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(count, n, -1)
    scale = weight.scale.flatten(1)[:, aiters.int4_scale_places(n, k // 32).flatten().argsort()]
    return view_weight(weight.spec, {"data": data, "scale": scale.view(count, n, -1)}, "flydsl")


def choose(values, *shape, device=DEVICE):
    return torch.tensor(values, device=device)[torch.randint(len(values), shape, device=device)]


def make_weight(kind, count, n, k, dtype=torch.bfloat16, device=DEVICE, few_bits=False):
    """Return a weight and its float64 values. With `few_bits`, an FP8 one's sums are exact."""
    if kind.startswith(("mxfp4_", "mxfp8_")):
        weight, values = make_weight(kind[:5], count, n, k, dtype, device, few_bits)
        return as_aiter_has_it(weight, MX_LAYOUTS[kind[6:]]), values
    if kind == "int4_flydsl":
        weight, values = make_weight("int4_g32", count, n, k, dtype, device)
        return as_flydsl_has_it(weight), values
    if kind.startswith("16-bit"):
        weight = values = torch.randn(count, n, k, device=device, dtype=dtype) * k**-0.5
        if kind.endswith("padded"):  # as vLLM pads rows on ROCm
            weight = torch.nn.functional.pad(values, (0, 128), value=torch.nan)[..., :k]
        elif kind.endswith("shuffled"):
            weight = UnquantizedWeight(aiter_shuffle(values), "bpreshuffle")
        return weight, values.double()
    if kind in (*FP8, "fp8_tensor", "mxfp8"):
        return _fp8_weight(kind, count, n, k, device, few_bits)
    packed = torch.randint(256, (count, n, k // 2), dtype=torch.uint8, device=device)
    if kind.startswith("int4"):
        packed, groups = packed.view(torch.int32), k // int(kind.split("_")[1][1:])
        scale = (torch.randn(count, n, groups, device=device) * k**-0.5 / 4).to(dtype)
        zero = torch.randint(16, scale.shape, device=device) if kind.endswith("zero") else None
        return prepare_int4_weight(packed, scale, zero=zero), int4_values(packed, scale, zero)
    group, low, high = (16, 1, 127) if kind == "nvfp4" else (32, 120, 131)
    scale = torch.randint(low, high, (count, n, k // group), dtype=torch.uint8, device=device)
    values = fp4_values(packed, scale, kind)
    each = ((torch.rand(count, device=device) + 0.5) / values.std() * k**-0.5).float()
    weight = prepare_fp4_weight(packed, scale, format=kind, global_scale=each)
    return weight, values * each[:, None, None]


def _fp8_weight(kind, count, n, k, device, few_bits):
    block = {"fp8_block64": 64, "fp8_block32": 32}.get(kind, 128)
    rows, columns = (1, k) if "channel" in kind else (block, block)
    rows, columns = {"fp8_tensor": (n, k), "mxfp8": (1, 32)}.get(kind, (rows, columns))
    grid = count, -(-n // rows), -(-k // columns)
    if few_bits:
        data = choose([-1.5, -1, -0.5, 0, 0.5, 1, 1.5], count, n, k, device=device).to(FN)
        scale = choose([1 / 8, 1 / 16, 1 / 32], *grid, device=device)
    else:
        data = oracles.random_weights(count, n, k, device=device)[0]
        scale = (torch.rand(grid, device=device) + 0.1) / (20 * k**0.5)
    if kind == "mxfp8":
        scale = scale.log2().round().exp2()
    spread = scale.double().repeat_interleave(rows, 1).repeat_interleave(columns, 2)[:, :n, :k]
    if kind == "mxfp8":
        weight = prepare_mxfp8_weight(data, (scale.log2().round() + 127).to(torch.uint8))
    elif kind == "fp8_tensor":
        weight = prepare_channel_weight(data, scale.flatten())
    elif "channel" in kind:
        weight = prepare_channel_weight(data, scale)
        if "shuffled" in kind and n % 16 == 0 and k % 32 == 0:
            weight = ChannelScaleWeight(aiter_shuffle(weight.data), weight.scale, "bpreshuffle")
    elif block < 128:
        weight = BlockScaleWeight(data, scale, "plain", block=block).to(device)
    else:
        fits = n % 16 == 0 and k % 128 == 0
        weight = prepare_weight(data, scale, layout=kind if fits else "plain")
    return weight, data.float().double() * spread


def activated(both, a):
    if a.kind == "relu2":
        return both.clamp(0, a.limit) ** 2
    gate, up = (both[:, 0::2], both[:, 1::2]) if a.interleaved else both.chunk(2, 1)
    if a.limit:
        gate, up = gate.clamp(max=a.limit), up.clamp(-a.limit, a.limit)
    if a.kind == "situ":
        up = a.linear_beta * (up / a.linear_beta).tanh() if a.linear_beta else up
        return a.beta * (gate / a.beta).tanh() / (1 + (-gate).exp()) * up
    if a.kind == "gelu":
        return gate * torch.special.ndtr(gate) * up
    if a.kind == "gelu_tanh":
        return gate / 2 * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) * up
    if a.kind == "swigluoai":
        return gate / (1 + (-a.alpha * gate).exp()) * (up + 1)
    return gate / (1 + (-gate).exp()) * up


class Layer:
    """Experts of one format. With FP8 weights, gate and up are exact in any order of summation,
    so that the FP8 rounding of the activation, which magnifies a last bit, is the oracle's."""

    def __init__(
        self, kind, experts=4, hidden=256, width=128, activation=None, bias=False,
        dtype=torch.bfloat16, device=DEVICE,
    ):  # fmt: skip
        self.experts, self.hidden, self.dtype, self.device = experts, hidden, dtype, device
        self.is_fp8 = kind in FP8 or "fp8" in kind
        rows = width if activation and activation.kind == "relu2" else 2 * width
        self.w13, self._w13 = make_weight(kind, experts, rows, hidden, dtype, device, True)
        kind = kind.replace("gate-up", "shuffled")  # w2 has no gate
        self.w2, self._w2 = make_weight(kind, experts, hidden, width, dtype, device)
        self.options = {"activation": activation}
        for name, n in (("w13_bias", rows), ("w2_bias", hidden)) if bias else ():
            self.options[name] = choose([-1, -0.25, 0.5, 2], experts, n, device=device).to(dtype)

    def inputs(self, tokens, top_k=2):
        x = torch.randn(tokens, self.hidden, device=self.device)
        if self.is_fp8:
            x = choose([-1.75, -0.875, 0.875, 1.75], *x.shape, device=self.device)
        return x.to(self.dtype), *oracles.random_picks(tokens, self.experts, top_k, self.device)

    def __call__(self, x, weights, ids, **options):
        options = {"backend": "triton"} | self.options | options
        return fused_experts(x, self.w13, self.w2, weights, ids, **options)

    def oracle(self, x, weights, ids, nudge=0):
        y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
        first, second = (self.options.get(name) for name in ("w13_bias", "w2_bias"))
        for expert in range(self.experts):
            tokens, slots = torch.where(ids == expert)
            both = x[tokens].double() @ self._w13[expert].T + (
                0 if first is None else first[expert]
            )
            if self.is_fp8:
                both = both.to(x.dtype).double()
            h = activated(both, self.options["activation"] or Activation())
            if self.is_fp8:
                h = oracles.dequantized(*oracles.quantized(h, self.w2.data.dtype, nudge))
            result = h @ self._w2[expert].T + (0 if second is None else second[expert])
            y.index_add_(0, tokens, result * weights[tokens, slots, None].double())
        return y

    def assert_right(self, y, x, weights, ids):
        """FP8: two roundings to 16 bits, and a tie in the FP8 rounding, which may tip either way.
        Four-bit: up to seven roundings of 0.0017 each in bf16, two of which the activation doubles.
        """
        low, high = (self.oracle(x, weights, ids, nudge) for nudge in (-2e-6, 2e-6))
        limit = 0.006 if self.is_fp8 else {torch.bfloat16: 0.012}.get(x.dtype, 0.002)
        excess = (y - low).norm(dim=1) - limit * low.norm(dim=1) - (high - low).norm(dim=1)
        assert y.dtype == x.dtype and (excess <= 0).all(), oracles.worst_row(y, low)

    def check_launch(self, launch, tokens, top_k=2):
        """With these launch settings, in place of the rule's."""
        x, *picks = self.inputs(tokens, top_k)
        y = run_experts("triton", x, None, self.w13, self.w2, *picks, None, None, launch)
        self.assert_right(y, x, *picks)

    def check(self, tokens, top_k=2, **options):
        inputs = self.inputs(tokens, top_k)
        self.assert_right(self(*inputs, **options), *inputs)
