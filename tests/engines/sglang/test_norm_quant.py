"""`norm_quant` on SGLang's own loaded layers: the norm, and the linear that reads it."""

import pytest
import torch

from rocm_moe_plugin.engines.plans import PLANS
from rocm_moe_plugin.norm_quant import triton_backend
from testing.machines import MI300X, MI355X
from testing.oracles import quantized, random_input, worst_row
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE

LAYER, INPUT, QUERY = "model.layers.0", ".0.input_layernorm", ".0.self_attn.q_a_layernorm"
SAME_ARITHMETIC = 0.005  # FP8 inputs that were rounded afresh would give 0.04
UP_TO_8 = {"engine": lambda tokens: 10.0, "triton": lambda tokens: 5.0 if tokens <= 8 else 20.0}


@pytest.fixture
def load(start, checkpoint):
    """`load(...)` gives the engine and its first decoder layer, whose norms have random weights."""

    def run(family="deepseek", *, compressed=False, options=None, **how):
        options = {"chunked_prefill_size": 16} | (options or {})
        engine = start("linear", "norm_quant", options=options, **how)
        layer = engine.load(checkpoint(family, compressed)).get_submodule(LAYER)
        for name, weight in layer.named_parameters():
            if "layernorm" in name:
                weight.data.uniform_(0.5, 1.5)
        return engine, layer

    return run


@pytest.fixture
def fp8_inputs(monkeypatch):
    """For each call of a served linear, the strides of its input's scales, or False for bf16."""
    from rocm_moe_plugin.engines.sglang import linear_op

    seen, run = [], linear_op._linear
    monkeypatch.setattr(
        linear_op, "_linear", lambda *a: seen.append(a[1] is not None and a[1].stride()) or run(*a)
    )
    return seen


def errors(norm, linear, x, residual=None):
    """The worst rows of the norm's outputs, and of the linear's, against SGLang's torch norm."""
    given = (x,) if residual is None else (x, residual)
    ours, right = norm(*given), norm.forward_native(*given)
    ours, right = ([out] if residual is None else list(out) for out in (ours, right))
    pairs = [*zip(ours, right, strict=True), (linear(ours[0])[0], linear(right[0])[0])]
    return [worst_row(*pair) for pair in pairs]


@pytest.mark.parametrize("compressed", [False, True], ids=["fp8", "compressed-tensors"])
def test_each_linear_reads_the_fp8_that_its_norm_made(compressed, load, fp8_inputs, monkeypatch):
    engine, layer = load(compressed=compressed)
    attention, x, residual = layer.self_attn, random_input(5, 256), random_input(5, 256)
    cases = [
        (layer.input_layernorm, attention.fused_qkv_a_proj_with_mqa, x),
        (attention.q_a_layernorm, attention.q_b_proj, x[:, :128]),
        (layer.post_attention_layernorm, layer.mlp.gate_up_proj, x, residual),
    ]
    for case in cases:
        assert max(errors(*case)) < SAME_ARITHMETIC
    assert list(map(bool, fp8_inputs)) == [True, False] * 3
    assert engine.why(INPUT) == engine.why(QUERY) == "triton"

    right = triton_backend.norm_quant  # the control: only the scales are wrong
    monkeypatch.setattr(triton_backend, "norm_quant", lambda *a: (right(*a), a[-1].scale.mul_(2)))
    *norms, linear = errors(*cases[2])
    assert max(norms) < SAME_ARITHMETIC and linear > 0.9


def test_what_it_does_not_know_goes_to_sglang_and_a_copy_is_quantised_afresh(load, fp8_inputs):
    _, layer = load("minimax")
    norm, linear, x = layer.input_layernorm, layer.self_attn.qkv_proj, random_input(4, 256)
    linear(norm(x, x, None)[0])
    assert fp8_inputs.pop()
    for normed in (
        norm(x, x, x)[0],  # one more addend
        norm(x[None]),
        norm(x, x.float())[0],
        norm(x)[:2],
        norm(x) * 2,
        torch.compile(norm, backend="eager", fullgraph=True)(x),
    ):
        linear(normed)
        assert not fp8_inputs.pop()
    assert norm(x[:0]).shape == (0, 256)


@pytest.mark.skipif(RELEASE < (1, 0), reason="older releases shuffle nothing on an MI300X")
def test_on_an_mi300x_it_takes_the_batches_that_it_wins_from_aiter(load, fp8_inputs, monkeypatch):
    """aiter's shuffled GEMM keeps the FP8 input, so the scales must be in its layout."""
    set_speeds(monkeypatch, UP_TO_8 | {("triton", "FP8"): lambda tokens: 20.0})
    engine, layer = load(gpu=MI300X, ROCM_MOE_STRICT="1")
    assert "beat SGLang's norm at M=1 (5 vs 10 us), 2-8 (5 vs 10 us);" in engine.why(INPUT)
    assert "aiter norms the query and the latent in one launch" in engine.why(QUERY)
    norm, linear = layer.input_layernorm, layer.self_attn.fused_qkv_a_proj_with_mqa
    plan = PLANS[linear.rocm_moe_decision.key]
    assert (plan.at(5).backend, plan.at(5, quantized=True).backend) == ("triton", "engine")

    for tokens, strides, quantizers in (5, (1, 5), []), (9, False, ["per_group_quant_hip"]):
        x, residual = random_input(tokens, 256), random_input(tokens, 256)
        engine.aiter.calls.clear()
        linear(norm(x, residual)[0])
        assert engine.aiter.calls == [*quantizers, "gemm_a8w8_blockscale_bpreshuffle"]
        assert fp8_inputs[-1] == strides
        assert max(errors(norm, linear, x, residual)) < SAME_ARITHMETIC


def test_aiters_plain_gemm_gets_its_scales_by_row(load, monkeypatch):
    """SGLang leaves the weight plain for aiter's Triton GEMM, which a stand-in plays here."""
    from sglang.srt.layers.quantization import fp8_utils

    from testing.oracles import linear as oracle

    def gemm(x, w, x_scale, w_scale, dtype):
        scales.append(x_scale)
        return oracle(x, w, w_scale, x_scale=x_scale).to(dtype)

    scales = []
    monkeypatch.setattr(fp8_utils, "triton_gemm_a8w8_blockscale", gemm, raising=False)
    set_speeds(monkeypatch, {"engine": lambda tokens: 1.0})
    switches = {"SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK": "0", "ROCM_MOE_NORM_QUANT": "triton"}
    _, layer = load("minimax", gpu=MI300X, **switches)
    layer.self_attn.qkv_proj(normed := layer.input_layernorm(random_input(5, 256)))
    assert scales[-1].is_contiguous()
    assert torch.equal(scales[-1], quantized(normed, torch.float8_e4m3fnuz)[1])


def test_a_race_that_it_loses_leaves_the_norm_untouched(load, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10.0, "triton": lambda tokens: 9.8})
    engine, layer = load("minimax", gpu=MI300X)
    assert "not 3% faster than SGLang's norm" in engine.why(INPUT)
    assert "forward" not in vars(layer.input_layernorm)


def test_a_kernel_that_fails_its_check_is_not_used(start, checkpoint, monkeypatch, caplog):
    engine = start("linear", "norm_quant", options={"chunked_prefill_size": 8})
    check, right = type(engine.planner).run_check, triton_backend.norm_quant
    engine.planner.run_check = lambda backend, what, find: (
        check(engine.planner, backend, what, find) if what.startswith("norm_quant") else None
    )
    monkeypatch.setattr(triton_backend, "norm_quant", lambda *a: (right(*a), a[-1].scale.mul_(2)))
    layer = engine.load(checkpoint("minimax")).get_submodule(LAYER)
    assert "failed the self-check" in engine.why(INPUT) and "passing over triton" in caplog.text
    assert "forward" not in vars(layer.input_layernorm)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"ROCM_MOE_NORM_QUANT": "off"}, "ROCM_MOE_NORM_QUANT=off"),
        ({"ROCM_MOE_LINEAR": "off"}, "the linear that it feeds"),
        ({"family": "qwen"}, "not on the allow-list"),
        ({"gpu": MI355X}, "fusing norms is left to SGLang"),
        ({"gpu": MI300X, "ROCM_MOE_LINEAR": "triton"}, "the engine's aiter kernel"),
        ({"options": {"enable_aiter_allreduce_fusion": True}}, "--enable-aiter-allreduce-fusion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_stands_aside_with_a_reason(how, reason, load):
    engine, layer = load(**{"family": "minimax"} | how)
    assert engine.why(INPUT).startswith("engine; ") and reason in engine.why(INPUT)
    assert "forward" not in vars(layer.input_layernorm)
