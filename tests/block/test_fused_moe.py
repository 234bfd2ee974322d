"""The MoE block, against float64."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin import BackendUnavailableError, fused_moe
from rocm_moe_plugin.block.dispatch import MoeWeights, run_moe
from rocm_moe_plugin.block.launch import launch_settings
from rocm_moe_plugin.block.triton_backend import Gate
from rocm_moe_plugin.formats.spec import BLOCK_FP8
from rocm_moe_plugin.kernels.launch import Launch
from rocm_moe_plugin.runtime.device import describe
from rocm_moe_plugin.topk.problem import Routing
from testing.formats import FOUR_BIT, FP8, GELU, GELU_TANH, GPT_OSS, RELU2
from testing.moe import Block, EngineBlock
from testing.oracles import DEVICE

GROUPED = {"num_groups": 4, "topk_groups": 2, "scale": 2.5}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def launched(monkeypatch):
    """The names of our kernels, as they are launched."""
    from triton.runtime import KernelInterface

    names, with_grid = [], KernelInterface.__getitem__

    def record(kernel, grid):
        names.append(kernel.fn.__name__.removesuffix("_kernel"))
        return with_grid(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    return names


@pytest.mark.parametrize("kind", FP8 + FOUR_BIT)
def test_a_token_takes_three_launches_in_every_format(kind, launched):
    Block(kind, kind, routing=GROUPED).check(1)
    assert launched == ["gate_logits", "gate_up_gemv", "down_gemv"]


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_routing_inside_gives_the_bits_of_the_routers_own_launch(scoring, launched):
    block = Block("plain", "plain", experts=4, expert_map=torch.arange(-2, 6, device=DEVICE))
    x, (positional, keywords) = block.inputs(3), block.arguments()
    weights = MoeWeights(*positional[:4], keywords["shared"], block.expert_map)
    routing, padding = Routing(8, 2, 4, 2, scoring=scoring), x.new_tensor([0, 1, 0]).bool()
    launch = launch_settings(describe(x.device), (4, 5, 9, 256, 128, 3), BLOCK_FP8, BLOCK_FP8)
    inside, apart = (
        run_moe("triton", x, weights, routing, padding, replace(launch, routes_inside=each))
        for each in (True, False)
    )
    assert torch.equal(inside, apart) and inside.any(1).tolist() == [True, False, True]
    assert launched.count("select_experts") == 1


@pytest.mark.parametrize(
    ("kind", "tokens", "offset", "options"),
    [
        ("plain", 1, 0.0, {"gate_dtype": FP32}),
        ("int4_g32", 3, 1.0, {"dtype": FP16}),
        ("mxfp8", 2, 0.0, {}),
    ],
)
def test_the_norm_before_the_block_takes_the_gates_launch(kind, tokens, offset, options, launched):
    block = Block(kind, kind, experts=5, hidden=384, **options)
    row = torch.randn_like(block.gate[:1], dtype=block.routed.dtype) / 16
    block.check_behind_a_norm(tokens, offset, gate_bias=block.gate[:, 0] * 16, shared_gate=row)
    assert launched.count("gate_logits") == 1  # of the block alone


@pytest.mark.parametrize("tokens", [2, 17], ids=["decode", "batch"])
@pytest.mark.parametrize(
    ("kind", "shared"), [("plain", "bpreshuffle"), ("bpreshuffle", "plain"), ("nvfp4", "nvfp4")]
)
def test_the_shared_expert_is_one_more_pick_in_any_layout(kind, shared, tokens, launched):
    Block(kind, shared, experts=3).check(tokens)
    assert sum(name.startswith("gate_up") for name in launched) == 1


@pytest.mark.parametrize("tokens", [2, 17], ids=["decode", "batch"])
@pytest.mark.parametrize(
    ("kind", "shared", "activation"),
    [
        ("int4_g32_zero", "int4_g32_zero", RELU2),
        ("mxfp8", "mxfp8", GELU),
        ("fp8_tensor", "fp8_tensor", RELU2),
        ("16-bit_shuffled", "16-bit_padded", GELU_TANH),
        ("16-bit", "16-bit", RELU2),
    ],
    ids=str,
)
def test_each_format_and_activation_has_it_as_a_pick(kind, shared, activation, tokens, launched):
    Block(kind, shared, experts=3, width=96, activation=activation, bias=True).check(tokens)
    assert sum(name.startswith("gate_up") for name in launched) == 1


@pytest.mark.parametrize("tokens", [1, 17], ids=["decode", "batch"])
def test_a_shared_expert_with_padded_rows(tokens, launched):
    block = Block("plain", "plain", experts=2)
    x, pair = block.inputs(tokens), block.arguments()[1]["shared"]
    wide = [torch.cat([w.data.view(torch.uint8)] * 2, 1).view(w.data.dtype) for w in pair]
    views = [replace(w, data=d[:, : w.shape[1]]) for w, d in zip(pair, wide, strict=True)]
    block.assert_right(block(x, shared=views), x)
    assert sum(name.startswith("gate_up") for name in launched) == 1


@pytest.mark.parametrize(("kind", "width"), [("mxfp4", 128), ("plain", 256)])
def test_a_shared_expert_of_another_format_or_width(kind, width):
    Block(kind, "plain", shared_width=width).check(2)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("kind", "hidden", "width"), [("mxfp4", 288, 96), ("fp8_channel", 200, 72)]
)
def test_biases_interleaved_rows_and_ragged_sizes(kind, hidden, width, backend):
    block = Block(kind, kind, hidden=hidden, width=width, activation=GPT_OSS, bias=True, experts=3)
    block.check(2, backend=backend)


@pytest.mark.parametrize("tokens", [3, 17], ids=["decode", "batch"])
def test_an_expert_map_never_reaches_the_shared_expert(tokens):
    expert_map = torch.tensor([1, -1, 2, 0, 7], device=DEVICE)  # 2 and 7 are out of range
    Block("plain", "plain", experts=2, expert_map=expert_map, bias=True).check(tokens)


@pytest.mark.parametrize(
    ("tokens", "width", "backend"),
    [(1, 128, "triton"), (17, 128, "triton"), (3, 256, "triton"), (3, 128, "torch")],
    ids=["decode", "batch", "shared expert on its own", "reference"],
)
def test_a_biased_gate_on_its_own_input_with_scaled_and_gated_experts(tokens, width, backend):
    EngineBlock("plain", "plain", experts=5, shared_width=width).check(tokens, backend=backend)


@pytest.mark.parametrize("lost", ["gate_bias", "shared_gate", "expert_scale"])
def test_each_of_those_changes_the_result(lost):
    with pytest.raises(AssertionError):
        EngineBlock("plain", "plain", experts=5).check(3, backend="torch", **{lost: None})


@pytest.mark.parametrize("kind", ["mxfp4", "plain"])
@pytest.mark.parametrize(
    ("tokens", "backend"),
    [(1, "triton"), (3, "triton"), (17, "triton"), (70, "triton"), (3, "torch")],
)
def test_an_engines_logits_take_the_place_of_the_gate(kind, tokens, backend):
    Block(kind, experts=5).check_on_logits(tokens, backend)


def test_logits_of_another_stride_or_type_are_bound_afresh():
    block = Block("mxfp4", experts=5)
    for dtype, before in (FP32, 4), (FP32, 8), (BF16, 8):
        block.check_on_logits(2, dtype=dtype, before=before)


def test_logits_are_cut_with_a_batch_that_runs_in_chunks(monkeypatch):
    monkeypatch.setattr("rocm_moe_plugin.block.triton_backend.chunk_tokens", lambda *_: 16)
    Block("mxfp4", experts=5).check_on_logits(19)


def test_softmax_with_no_shared_expert_in_fp16():
    routing = {"scoring": "softmax", "renormalize": False}
    block = Block("int4_g32", routing=routing, dtype=FP16, gate_dtype=FP32, top_k=3)
    block.bias = None
    block.check(2)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("width", [128, 256], ids=["as a pick", "on its own"])
def test_padding_rows_are_zero_and_spoil_no_other(backend, width):
    block = Block("plain", "plain", experts=3, shared_width=width)
    x, (positional, keywords) = block.inputs(2), block.arguments()
    x[1] = torch.nan
    weights, routing = MoeWeights(*positional[:4], keywords["shared"]), Routing(3, 2, scale=2.5)
    y = run_moe(backend, x, weights, routing, torch.tensor([False, True], device=DEVICE))
    block.assert_right(y[:1], x[:1])
    assert not y[1].any()


@pytest.mark.parametrize(
    ("dtype", "gate_dtype"), [(BF16, BF16), (BF16, FP32), (FP16, BF16), (FP16, FP16), (FP32, FP32)]
)
@pytest.mark.parametrize(
    "tile", [Launch(1, 32, block_k=256), Launch(16, 16, splits=2)], ids=["vector", "matrix"]
)
def test_logits_have_the_precision_of_fp32(dtype, gate_dtype, tile):
    x = torch.randn(3, 328, device=DEVICE).to(dtype)
    gate = torch.randn(20, 400, device=DEVICE).to(gate_dtype)[:, :328]
    right = x.double() @ gate.double().T
    parts = x.new_empty((len(x), tile.splits, len(gate)), dtype=torch.float32)
    Gate(gate, tile, None, 328)(x, x, parts, None, None)
    assert (parts.sum(1) - right).norm() < 3e-6 * right.norm()


def test_no_tokens():
    block = Block("plain", "plain")
    assert block(block.inputs(0)).shape == (0, 256)


def test_it_compiles_to_one_op():
    block = Block("plain", "bpreshuffle", experts=3)
    x, (positional, keywords) = block.inputs(2), block.arguments()
    compiled = torch.compile(fused_moe, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x, *positional, **keywords, backend="triton"), block(x))


def test_bad_arguments_are_named_before_any_launch(launched):
    block = Block("plain", "plain")
    positional, keywords = block.arguments()
    good = dict(zip(("gate", "bias", "w13", "w2", "top_k"), positional, strict=True)) | keywords
    (w13, w2), x = keywords["shared"], block.inputs(1)
    for change, error, said in [
        ({"gate": block.gate.T}, ValueError, r"gate must have shape \(8, 256\); got \(256, 8\)"),
        ({"gate": block.gate.double()}, TypeError, "gate.dtype .*float64"),
        ({"bias": block.bias[:3]}, ValueError, r"bias must have shape \(8,\)"),
        ({"top_k": 9}, ValueError, "top_k=9"),
        ({"top_k": [2]}, TypeError, r"top_k must be an int; got \[2\]"),
        ({"scoring": "relu"}, ValueError, "relu"),
        ({"shared": w13}, TypeError, "shared must be None or a pair"),
        ({"shared": (w13.data, w2)}, TypeError, r"shared\[0\] must come from"),
        ({"shared": (good["w13"], w2)}, ValueError, r"shared\[0\] .*\(8, 256, 256\)"),
        ({"shared": (w13, w13)}, ValueError, r"shared\[1\] must have shape \(256, 128\)"),
        ({"backend": "aiter"}, BackendUnavailableError, "has no fused_moe"),
    ]:
        with pytest.raises(error, match=said):
            fused_moe(x, **{"backend": "triton"} | good | change)
    assert launched == []
