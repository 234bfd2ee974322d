"""`rocm-moe explain` against the start-up report of vLLM's own models, built in this process.

The self-check is left out, as it is from `explain`, so no kernel runs.
"""

import json
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from rocm_moe_plugin.cli import main
from rocm_moe_plugin.engines.vllm.policy import POLICY
from testing import expert_formats as formats
from testing.checkpoints import COMPRESSED_TENSORS, FP8, MODELOPT, QUARK, TINY, model_config
from testing.families import (
    as_one_of_three_copies,
    family_config,
    local_name,
    small_blocks,
    small_k3,
)
from testing.machines import MI250X, MI300X, MI355X, R9700, write_table
from testing.vllm_layers import AITER, FUSED_SHARED, NO_AITER, start_up

SPARSE = {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
ONE_GROUP = {"n_group": 1, "topk_group": 1}
GATES = [f"model.layers.{index}.mlp.gate" for index in range(TINY.layers)]
PLAIN_GATES = {"quantization_config": FP8 | {"modules_to_not_convert": GATES}}  # as Qwen's are
V2 = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "scoring_func": "softmax",
    "topk_method": "group_limited_greedy",
}
MIXED_BLOCK_FP8 = MODELOPT | {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        f"model.layers.{index}.{name}": {"quant_algo": "FP8_PB_WO"}
        for index in range(TINY.layers)
        for name in ("mlp.experts", "self_attn.o_proj")
    },
}
FAMILIES = {
    "deepseek-v3": ("deepseek", {}),
    "kimi-k2": ("deepseek", ONE_GROUP),
    "deepseek-v2": ("deepseek", V2),
    "deepseek-v2-lite": ("deepseek", V2 | ONE_GROUP | {"routed_scaling_factor": 1.0}),
    "glm-5": (
        "deepseek",
        SPARSE
        | ONE_GROUP
        | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"},
    ),
    "minimax-m2": ("minimax", {}),
    "gpt-oss": ("gpt-oss", {"quantization_config": formats.GPT_OSS_MXFP4}),
    "qwen3": ("qwen", PLAIN_GATES),
    "qwen3, 384 wide": ("qwen", PLAIN_GATES | {"num_experts": 128, "moe_intermediate_size": 384}),
}
MACHINES = {
    "MI355X": (MI355X, AITER),
    "MI300X": (MI300X, AITER),
    "MI300X without aiter": (MI300X, NO_AITER),
    "MI250X": (MI250X, NO_AITER),
    "R9700": (R9700, AITER),
}
NAMED = {f"ROCM_MOE_{operator}": "triton" for operator in ("ROUTER", "EXPERTS", "BLOCK")}
BY_NAME = ("linear", "norm_quant")
# Some of the tiny models' shapes, whole and at TP2. The shuffled GEMM is half a microsecond ahead.
TUNED = [(704, 256), (256, 256), (512, 256), (768, 256), (384, 256), (256, 128)]


@pytest.fixture
def compare(rocm, tables, shared_buffer, monkeypatch, capsys):
    def run(family, gpu=MI355X, env=AITER, quantization=FP8, tp=1, ep=False, before=None, dp=1):
        write_table(tables["bpreshuffle"], MI355X, TUNED, ms=(16, 32), us=10.0)
        write_table(tables["plain"], MI355X, TUNED, ms=(16, 32), us=10.5)
        if isinstance(family, str) and family in FAMILIES:
            base, changes = FAMILIES[family]
            config = model_config(base, replace(TINY, heads=2 * tp), quantization) | changes
        else:
            config = family_config(family) if isinstance(family, str) else family
        options = {"tp": tp, "enable_expert_parallel": ep, "enforce_eager": False}
        options |= {"language_model_only": True} if "text_config" in config else {}
        if POLICY.release({}) < (0, 35) and (family, quantization) != ("minimax-m2", FP8):
            pytest.skip("of an older vLLM, `explain` knows only the names of its kernels")
        vllm = rocm(gpu, env | {"ROCM_MOE_AUTOTUNE": "0"}, model=config, **options)
        if vllm.is_older and (gpu is R9700 or "VLLM_BATCH_INVARIANT" in env):
            pytest.skip("this vLLM has no aiter kernel for that")
        if before:
            before(vllm)
        shared_buffer()
        served = by_layer(start_up(vllm, monkeypatch).as_json())

        capsys.readouterr()
        monkeypatch.setenv("VLLM_ROCM_USE_AITER", env.get("VLLM_ROCM_USE_AITER", "0"))
        device = gpu.name.split()[-1]
        command = [vllm.config.model_config.model, f"--device={device}", f"--tp={tp}"]
        command += ["--engine=vllm", "--max-tokens=32", "--json", *[f"--ep={tp * dp}"] * ep]
        assert main(["explain", *command]) == 0
        explained = by_layer(json.loads(capsys.readouterr().out))
        for layer in explained | served:
            assert explained.get(layer) == served.get(layer), layer
        assert served
        return served

    return run


def by_layer(report):
    """Each layer's entry, but for a remark on vLLM itself. MoE layers go by their number."""
    return {
        (entry["operator"], layer_name(entry["operator"], name)): {
            **{key: entry[key] for key in ("shape", "backend", "layout", "passed_over")},
            "notes": [note for note in entry["notes"] if "rounds the correction bias" not in note],
        }
        for entry in report["entries"]
        for name in entry["layers"]
        if local_name(name)
    }


def layer_name(operator, name):
    name = local_name(name)
    return f"model.layers.{name}" if operator in BY_NAME else name.split(".")[0]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, machine, compare):
    compare(family, *MACHINES[machine])


@pytest.mark.parametrize(
    "architecture",
    [
        "Glm4MoeLiteForCausalLM",
        "Glm4vMoeForConditionalGeneration",
        "GraniteMoeForCausalLM",
        "KimiVLForConditionalGeneration",
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "MixtralForCausalLM",
        "OlmoeForCausalLM",
        "Qwen2MoeForCausalLM",
        "Qwen3ForCausalLM",
        "Qwen3MoeForCausalLM",
        "Qwen3NextForCausalLM",
        "Qwen3VLMoeForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
    ],
)
def test_other_architectures(architecture, compare):
    is_mla = "Lite" in architecture or "Kimi" in architecture  # for which aiter's double is needed
    compare(architecture, MI300X, AITER if is_mla else NO_AITER)


@pytest.mark.parametrize("machine", ["MI300X", "MI250X"])
def test_the_last_of_six_ranks_that_hold_unequal_numbers_of_experts(machine, compare, monkeypatch):
    def as_the_last(vllm):
        as_one_of_three_copies(vllm.config, 5, monkeypatch)

    served = compare("minimax-m2", *MACHINES[machine], tp=2, ep=True, dp=3, before=as_the_last)
    assert served["experts", "0"]["shape"].startswith("5 of 32 experts")


FORMATS = {
    "MXFP4, under vLLM's name": ("gpt-oss", {"quant_method": "gpt_oss_mxfp4"}),
    "block FP8, ModelOpt's mixture": ("minimax-m2", MIXED_BLOCK_FP8),
    "block FP8, compressed-tensors": ("deepseek-v3", COMPRESSED_TENSORS),
    "block FP8, Quark": ("deepseek-v3", QUARK),
    "INT4": ("kimi-k2", formats.INT4),
    "MXFP4, gpt-oss": ("gpt-oss", formats.GPT_OSS_MXFP4),
    "MXFP4, Quark": ("deepseek-v3", formats.QUARK_MXFP4),
    "MXFP4, Quark, no groups": ("minimax-m2", formats.QUARK_MXFP4),
    "MXFP4, compressed-tensors": ("kimi-k2", formats.PACKED_MXFP4),
    "per-channel FP8": ("deepseek-v3", formats.CHANNEL_FP8),
}


@pytest.mark.parametrize("machine", ["MI355X", "MI300X", "MI300X without aiter"])
@pytest.mark.parametrize(("family", "quantization"), FORMATS.values(), ids=FORMATS)
def test_formats(family, quantization, machine, compare):
    compare(family, *MACHINES[machine], quantization)


@pytest.mark.parametrize(
    "machine",
    [
        "MI300X",
        pytest.param("MI355X", marks=pytest.mark.slow),
        pytest.param("R9700", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "name",
    [
        *("AWQ", "GPTQ", "AUTO_ROUND", "ASYMMETRIC_INT4", "UNQUANTIZED", "TENSOR_FP8"),
        *("MODELOPT_FP8", "MXFP8", "MODELOPT_MXFP8", "NVFP4", "MODELOPT_NVFP4"),
    ],
)
def test_each_kind_of_checkpoint_at_tp2(name, machine, compare):
    compare("minimax-m2", *MACHINES[machine], getattr(formats, name), tp=2)


@pytest.mark.parametrize("how", ["by the rules", "named", "EP"])
@pytest.mark.parametrize("family", ["deepseek-v3", "kimi-k2", "deepseek-v2", "deepseek-v2-lite"])
def test_fused_shared_experts(family, how, compare):
    env = FUSED_SHARED | (NAMED if how == "named" else {})
    served = compare(family, MI300X, env, tp=2, ep=how == "EP")
    ours = how == "named" and family != "deepseek-v2-lite"
    assert served["router", "1"]["shape"].endswith("plus 1 shared")
    assert {served[name, "1"]["backend"] for name in ("router", "block")} == {
        "triton" if ours else "engine"
    }


@pytest.mark.parametrize(
    ("env", "shape"),
    [
        (NO_AITER, "gate, 8 experts of 256x128, top-3, shared expert"),
        (FUSED_SHARED, "gate, 9 experts of 256x128, top-4"),
    ],
    ids=["apart", "stacked"],
)
def test_a_gated_shared_expert_is_one_more_pick(env, shape, compare):
    served = compare(small_blocks("Qwen3NextForCausalLM"), MI300X, env | NAMED)
    assert served["block", "0"]["shape"] == shape


@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=["MI300X", "MI355X"])
@pytest.mark.parametrize("env", [AITER, AITER | NAMED], ids=["auto", "named"])
def test_kimi_k3s_block_starts_at_the_router(gpu, env, compare, monkeypatch):
    def with_its_kernels(vllm):
        monkeypatch.setattr(torch.ops._C, "situ_and_mul", mock.Mock(), raising=False)

    for name in "AITER_SITUV2_A8W4", "AITER_SITUV2_A4W4":  # vLLM sets them
        monkeypatch.setenv(name, "")
    served = compare(small_k3(formats.PACKED_MXFP4), gpu, env, before=with_its_kernels)
    assert env is AITER or served["block", "2"]["shape"].startswith("router, 8 experts")


def test_a_width_that_cuts_scale_blocks(compare):
    served = compare("qwen3, 384 wide", tp=2)
    assert served["experts", "0"]["backend"] == "triton"


@pytest.mark.parametrize(
    "switches",
    [
        {"ROCM_MOE_ROUTER": "off", "ROCM_MOE_LINEAR": "off", "ROCM_MOE_EXPERTS": "off"},
        {"ROCM_MOE_ROUTER": "triton", "ROCM_MOE_LINEAR": "triton", "ROCM_MOE_EXPERTS": "triton"},
        {"ROCM_MOE_ROUTER": "aiter", "ROCM_MOE_LINEAR": "aiter", "ROCM_MOE_EXPERTS": "aiter"},
        {"VLLM_ROCM_USE_AITER_LINEAR": "0", "VLLM_ROCM_USE_AITER_MOE": "false"},
        {"VLLM_ROCM_USE_AITER_LINEAR": "0", "ROCM_MOE_LINEAR": "aiter"},
        {"VLLM_ROCM_USE_AITER_MOE": "0", "ROCM_MOE_EXPERTS": "triton"},
        {"VLLM_BATCH_INVARIANT": "1"},
    ],
    ids=lambda switches: " ".join(map("=".join, switches.items())),
)
def test_switches(switches, compare):
    compare("minimax-m2", env=AITER | switches)


@pytest.mark.parametrize(("family", "backend"), [("deepseek-v3", "engine"), ("glm-5", "aiter")])
def test_tensor_parallel_ranks_pay_for_a_copy_only_when_compiled(family, backend, compare):
    served = compare(family, tp=2)
    assert served["linear", "model.layers.0.self_attn.fused_qkv_a_proj"]["backend"] == backend


def test_on_radeon_vllm_keeps_aiters_triton_gemm_for_tuned_shapes(compare, monkeypatch, tmp_path):
    def with_a_tuned_shape(_):
        configs = tmp_path / "aiter/ops/triton/configs/gemm"
        configs.mkdir(parents=True)
        (configs / "gfx1201-GEMM-A8W8_BLOCKSCALE-N=768-K=256.json").write_text("{}")
        monkeypatch.setattr(find_spec("aiter"), "origin", str(tmp_path / "aiter/__init__.py"))
        monkeypatch.setattr(
            "vllm._aiter_ops.rocm_aiter_ops.is_triton_gemm_w8a8_tuned",
            lambda n, k: (n, k) == (768, 256),
        )

    served = compare(
        "minimax-m2", R9700, AITER | {"ROCM_MOE_STRICT": "1"}, before=with_a_tuned_shape
    )
    qkv, out = (served["linear", f"model.layers.0.self_attn.{n}_proj"] for n in ("qkv", "o"))
    assert (qkv["backend"], out["backend"]) == ("engine", "triton")
