"""`norm_quant` in graphs that vLLM's real passes and Inductor compile, with aiter off.

vLLM then traces the same IR norms and the same `_C` quantiser on ROCm as on CUDA.
"""

import pytest
import torch

from rocm_moe_plugin.engines.plans import PLANS
from rocm_moe_plugin.norm_quant import triton_backend
from testing.machines import MI300X, MI355X, write_table
from testing.oracles import random_input, worst_row
from testing.racing import set_speeds
from testing.vllm_compiler import compile_layers
from testing.vllm_layers import AITER, NO_AITER, said, survey, warnings

SAME_ARITHMETIC = 0.005  # FP8 inputs that were rounded afresh would give 0.06
INPUT, QUERY, POST = (
    f"layers.0.{name}_layernorm" for name in ("input", "self_attn.q_a", "post_attention")
)


class Layer(torch.nn.Module):
    """A dense DeepSeek layer with the attention left out. The indexer only reads its inputs."""

    def __init__(self, vllm, sparse, epsilon):
        from vllm.model_executor.layers.layernorm import RMSNorm

        def norm(width):
            module = RMSNorm(width, epsilon)
            module.weight.data.uniform_(0.5, 1.5)
            return module

        super().__init__()
        torch.manual_seed(0)
        self.input_layernorm, self.post_attention_layernorm = norm(256), norm(256)
        self.self_attn, self.mlp = attention, mlp = torch.nn.Module(), torch.nn.Module()
        attention.fused_qkv_a_proj = vllm.linear("self_attn.fused_qkv_a_proj", 448, 256)
        attention.q_a_layernorm = norm(384)
        attention.q_b_proj = vllm.linear("self_attn.q_b_proj", 256, 384)
        attention.indexer = torch.nn.Identity() if sparse else None
        mlp.gate_up_proj = vllm.linear("mlp.gate_up_proj", 128, 256)

    def forward(self, x):
        attention, normed = self.self_attn, self.input_layernorm(x)
        query = attention.q_a_layernorm(attention.fused_qkv_a_proj(normed)[0][:, :384])
        hidden, residual = self.post_attention_layernorm(attention.q_b_proj(query)[0], x.clone())
        indexed = () if attention.indexer is None else (normed, query * 2)
        return self.mlp.gate_up_proj(hidden)[0], residual, *indexed


@pytest.fixture
def load(rocm, monkeypatch):
    """`load(...)` gives the engine, and a layer that the plugin has surveyed as a worker would."""

    def start(gpu=MI300X, env=NO_AITER, *, fuses=False, sparse=False, epsilon=1e-6, ops="+"):
        compilation = {
            "custom_ops": [f"{ops}quant_fp8"],
            "cudagraph_mode": "NONE",
            "pass_config": {"fuse_norm_quant": fuses, "fuse_act_quant": False},
        }
        vllm = rocm(gpu, env, enforce_eager=False, compilation_config=compilation)
        if vllm.is_older:
            pytest.skip("the stand-ins for vLLM's compiled ops follow the newest release")
        monkeypatch.setattr("vllm.compilation.counter.compilation_counter.num_models_seen", 1)
        monkeypatch.setattr("vllm.ir.op._ENABLE_TORCH_WRAP", True)

        model = torch.nn.Module()
        model.layers = torch.nn.ModuleList([Layer(vllm, sparse, epsilon)])
        survey(vllm, model)
        return vllm, model.layers[0]

    return start


@pytest.fixture
def launched(monkeypatch):
    """The outputs of each launch of our kernel."""
    seen, run = [], triton_backend.norm_quant
    monkeypatch.setattr(triton_backend, "norm_quant", lambda *a: seen.append(a[-1]) or run(*a))
    return seen


def gap(compiled, layer, tokens=19):
    """The error of the worst token but one, against the layer run eagerly on vLLM's own norms.

    With fp32 weights those round once, as Inductor's build of them does. One token is spared,
    since the order of a sum can tip a last bit.
    """
    x = random_input(tokens, 256)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = compiled(x)
    weights = {name: w.float() for name, w in layer.named_parameters() if "layernorm" in name}
    pairs = list(zip(actual, torch.func.functional_call(layer, weights, x), strict=True))
    return sorted(max(worst_row(a[t], b[t]) for a, b in pairs) for t in range(tokens))[-2]


def backends(vllm):
    return [vllm.planner.report.layers[name].backend for name in (INPUT, QUERY, POST)]


def test_each_unfused_norm_is_one_launch_that_hands_fp8_to_its_linear(load, launched, monkeypatch):
    vllm, layer = load()
    compiled, matches = compile_layers(vllm, layer)
    assert matches["NormQuantPass"] == 3 and backends(vllm) == ["triton"] * 3
    from rocm_moe_plugin.engines.vllm import linear_op

    inputs, run = [], linear_op.run_linear
    monkeypatch.setattr(linear_op, "run_linear", lambda *a: inputs.append(a[1]) or run(*a))
    launched.clear()
    assert gap(compiled, layer) < SAME_ARITHMETIC
    assert [x.data_ptr() for x in inputs[:3]] == [out.q.data_ptr() for out in launched]
    assert [out.residual is not None for out in launched] == [False, False, True]
    assert [out.normed for out in launched] == [None] * 3

    right = triton_backend.norm_quant  # the control: a kernel that ignores the weight
    monkeypatch.setattr(
        triton_backend, "norm_quant", lambda x, r, w, *rest: right(x, r, w * 0 + 1, *rest)
    )
    assert gap(compiled, layer) > 0.2


@pytest.mark.slow  # vLLM traces each of its patterns
@pytest.mark.parametrize(
    ("options", "generic"),
    [({}, 3), ({"sparse": True}, 1), ({"epsilon": 1e-4}, 0)],
    ids=["vLLM fuses all", "other readers", "no pattern"],
)
def test_it_takes_the_unfused_norms_and_those_of_vllms_generic_kernel(
    load, launched, options, generic
):
    vllm, layer = load(MI355X, fuses=True, **options)  # vLLM was imported for its FP8 type
    compiled, matches = compile_layers(vllm, layer)
    assert (matches["RMSNormQuantFusionPass"], matches["NormQuantPass"]) == (generic, 3)
    assert backends(vllm) == ["triton"] * 3
    launched.clear()
    assert gap(compiled, layer) < SAME_ARITHMETIC
    assert [out.normed is not None for out in launched] == ["sparse" in options] * 2 + [False]


def test_a_failed_check_changes_neither_the_graph_nor_the_answer(load, monkeypatch, caplog):
    load()
    from rocm_moe_plugin.engines.vllm import cache_key, norm_quant_pass

    keys = cache_key.fingerprint(""), norm_quant_pass.NormQuantPass().uuid()
    monkeypatch.setattr(triton_backend, "norm_quant", lambda *a: [t.zero_() for t in a[-1][:2]])
    vllm, layer = load()
    assert keys == (cache_key.fingerprint(""), norm_quant_pass.NormQuantPass().uuid())
    assert "passing over triton for norm_quant 256" in warnings(caplog)[0]
    assert backends(vllm) == ["engine"] * 3
    assert "torch reference" in said(vllm.planner.report.layers[INPUT])
    compiled, matches = compile_layers(vllm, layer)
    assert matches["NormQuantPass"] == 3 and gap(compiled, layer) < SAME_ARITHMETIC

    load(ops="-")  # the control: no norm is fused, so the graph is another
    assert cache_key.fingerprint("") != keys[0]
    assert norm_quant_pass.NormQuantPass().uuid() != keys[1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"env": NO_AITER | {"ROCM_MOE_NORM_QUANT": "off"}}, "ROCM_MOE_NORM_QUANT=off"),
        ({"env": NO_AITER | {"ROCM_MOE_LINEAR": "off"}}, "the linear that it feeds"),
        ({"ops": "-"}, "Inductor compiles"),
        ({"env": AITER | {"ROCM_MOE_LINEAR": "triton"}}, "the engine's aiter kernel"),
        pytest.param(
            {"env": AITER | {"ROCM_MOE_LINEAR": "triton"}, "fuses": True},
            "fuses it with aiter's quantiser",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_stands_aside_with_a_reason(load, options, reason):
    vllm, layer = load(MI355X, **options)
    assert reason in said(vllm.planner.report.layers[POST])
    assert backends(vllm) == ["engine"] * 3
    assert not compile_layers(vllm, layer)[1].get("NormQuantPass")


def test_by_name_it_replaces_aiters_and_writes_the_shuffled_gemms_scales(load, launched, tables):
    write_table(tables["bpreshuffle"], MI355X, [(448, 256), (256, 384), (128, 256)], ms=(16, 32))
    _, without_aiter = load(MI355X)  # whose quantiser rounds ties as ours does
    compiled, _ = compile_layers(*load(MI355X, AITER | {"ROCM_MOE_NORM_QUANT": "triton"}))
    launched.clear()
    assert gap(compiled, without_aiter) < SAME_ARITHMETIC
    assert [out.scale.stride() for out in launched] == [(1, 19)] * 3


def test_the_linear_follows_its_race_on_fp8_input(load, monkeypatch):
    slow, fast = (lambda tokens: 20.0), (lambda tokens: 5.0)
    set_speeds(
        monkeypatch, {"engine": lambda tokens: 10.0, "triton": fast, ("triton", "FP8"): slow}
    )
    vllm, layer = load()
    vllm.planner.race()
    plan = PLANS[layer.mlp.gate_up_proj.quant_method.fp8_linear.plan]
    assert (plan.at(19).backend, plan.at(19, quantized=True).backend) == ("triton", "engine")
    compiled, _ = compile_layers(vllm, layer)
    assert gap(compiled, layer) < SAME_ARITHMETIC
    monkeypatch.delattr("rocm_moe_plugin.gemm.linear.triton_backend.blockscale_linear")
    compiled(random_input(19, 256))


@pytest.mark.parametrize("column_major", [False, True])
def test_the_custom_op_passes_torchs_own_checks(load, column_major):
    _, layer = load()
    from rocm_moe_plugin.engines.vllm.norm_quant_pass import feeds

    x, plan = random_input(5, 256), next(iter(feeds.values())).plan
    operands = x, x if column_major else None, layer.input_layernorm.weight.data, 1e-6
    checks = torch.library.opcheck(
        torch.ops.rocm_moe.vllm_norm_quant,
        (*operands, torch.float8_e4m3fnuz, column_major, not column_major, plan),
        test_utils=("test_faketensor",),
    )
    assert set(checks.values()) == {"SUCCESS"}
