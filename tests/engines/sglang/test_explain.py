"""`rocm-moe explain` against the start-up report of SGLang's own models, on dummy weights."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from rocm_moe_plugin.cli import main
from testing import expert_formats as formats
from testing.checkpoints import COMPRESSED_TENSORS, FP8, TINY, model_config, write_config
from testing.families import small_k3
from testing.machines import MI250X, MI300X, MI355X, R9700, write_table
from testing.sglang.runner import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="`explain` follows the newest SGLang")
SIZE = replace(TINY, width=128)
ONE_GROUP = {"n_group": 1, "topk_group": 1}
GLM = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "head_dim": 128}
GLM |= {"n_routed_experts": 32, "n_shared_experts": 1, "first_k_dense_replace": 1}
FAMILIES = {
    "deepseek-v3": ("deepseek", {"n_routed_experts": 256}),  # SGLang fuses its shared expert
    "kimi-k2": ("deepseek", ONE_GROUP),
    "glm-4.5": ("qwen", ONE_GROUP | GLM | {"attention_bias": True, "routed_scaling_factor": 2.5}),
    "minimax-m2": ("minimax", {}),
    "qwen3": ("qwen", {}),
    "gpt-oss": ("gpt-oss", {}),
    "qwen3, 192 wide": ("qwen", {"moe_intermediate_size": 192}),
}
MACHINES = {
    "MI355X": (MI355X, "1"),
    "MI300X": (MI300X, "1"),
    "MI300X without aiter": (MI300X, ""),
    "MI250X": (MI250X, ""),
    "R9700": (R9700, ""),
}
TUNED = [(704, 256), (256, 256), (768, 256), (384, 128)]
# Remarks on SGLang itself, which only a loaded model shows.
ON_SGLANG = ("repaired: ", "not repaired: ", "SGLang stores the correction bias")


@pytest.fixture
def compare(start, tables, tmp_path, monkeypatch, capsys):
    def run(family, machine, quantization=FP8, **switches):
        gpu, aiter = MACHINES[machine]
        if family == "kimi-k3":
            config = small_k3(quantization)
        else:
            base, changes = FAMILIES[family]
            config = model_config(base, SIZE, quantization) | changes
        write_table(tables["bpreshuffle"], MI355X, TUNED, ms=(16, 32), us=10.0)
        folder = write_config(tmp_path / family, config)
        switches |= {"SGLANG_USE_AITER": aiter, "ROCM_MOE_AUTOTUNE": "0"}
        engine = start("router", "linear", "experts", "block", "norm_quant", gpu=gpu, **switches)
        served = by_layer(engine.report_on_dummy_weights(folder, gpu, monkeypatch))

        capsys.readouterr()
        for name, value in switches.items():
            monkeypatch.setenv(name, value or "0")
        command = [str(folder), f"--device={gpu.name.split()[-1]}", "--engine=sglang"]
        assert main(["explain", *command, "--max-tokens=8", "--json"]) == 0
        explained = by_layer(json.loads(capsys.readouterr().out))
        for layer in explained | served:
            assert explained.get(layer) == served.get(layer), layer
        assert {"router", "experts"} <= {operator for operator, _ in served}
        return served

    return run


def by_layer(report):
    """Each layer's entry. MoE layers go by their number, as the engines name them differently."""
    return {
        (entry["operator"], layer_name(entry["operator"], name)): {
            **{key: entry[key] for key in ("backend", "layout", "passed_over")},
            "shape": "the plugin" in entry["passed_over"] or entry["shape"],  # else it is not read
            "notes": [note for note in entry["notes"] if not note.startswith(ON_SGLANG)],
        }
        for entry in report["entries"]
        for name in entry["layers"]
    }


def layer_name(operator, name):
    by_name = operator in ("linear", "norm_quant")
    return name.removesuffix("_with_mqa") if by_name else name.split("layers.")[1].split(".")[0]


@pytest.mark.parametrize("machine", list(MACHINES)[:4])
@pytest.mark.parametrize("family", list(FAMILIES)[:5])
def test_families(family, machine, compare):
    compare(family, machine)


@pytest.mark.parametrize("machine", ["MI355X", "MI300X", "R9700"])
@pytest.mark.parametrize(
    "name",
    ["INT4", "PACKED_MXFP4", "QUARK_MXFP4", "FP4_EXPERTS", "CHANNEL_FP8", "QUARK_CHANNEL_FP8"],
)
def test_formats(name, machine, compare, triton_kernels):
    compare("kimi-k2", machine, getattr(formats, name))


@pytest.mark.parametrize("machine", ["MI355X", "R9700"])
@pytest.mark.parametrize(
    "name",
    [
        *("AWQ", "AUTO_ROUND", "ASYMMETRIC_INT4", "UNQUANTIZED", "TENSOR_FP8"),
        *("DYNAMIC_TENSOR_FP8", "QUARK_TENSOR_FP8", "NVFP4"),
    ],
)
def test_each_kind_of_checkpoint(name, machine, compare, loaders_gpu_ops):
    compare("qwen3, 192 wide", machine, getattr(formats, name))


@pytest.mark.parametrize("machine", ["MI355X", "MI300X"])
@pytest.mark.parametrize("mode", ["auto", "triton"])
def test_kimi_k3s_block_starts_at_the_router(mode, machine, compare, monkeypatch):
    monkeypatch.setattr("torch.cuda.Stream", mock.MagicMock())
    switches = {f"ROCM_MOE_{operator}": mode for operator in ("ROUTER", "EXPERTS", "BLOCK")}
    served = compare("kimi-k3", machine, formats.PACKED_MXFP4, **switches)
    assert mode == "auto" or served["block", "2"]["shape"].startswith("router, 8 experts")


def test_modelopts_mxfp8_is_sglangs_mxfp8(compare, loaders_gpu_ops, moe_runner):
    moe_runner("triton")
    by_name = [pattern.strip("*") for pattern in formats.MODELOPT_MXFP8["ignore"]]
    compare("qwen3", "MI355X", formats.MODELOPT_MXFP8 | {"ignore": by_name})


def test_modelopts_fp8_is_not_padded_for_aiter(compare, loaders_gpu_ops):
    compare("qwen3, 192 wide", "MI355X", formats.MODELOPT_FP8)


@pytest.mark.parametrize("name", ["UNQUANTIZED", "PLAIN_MXFP8"])
def test_widths_that_aiter_takes(name, compare, loaders_gpu_ops, moe_runner):
    if name == "PLAIN_MXFP8":
        moe_runner("triton")  # as SGLang resolves its options for such a checkpoint
    compare("qwen3", "MI355X", getattr(formats, name))


@pytest.mark.parametrize("machine", ["MI355X", "MI300X", "R9700"])
def test_gpt_oss_and_compressed_block_fp8(machine, compare):
    compare("minimax-m2", machine, COMPRESSED_TENSORS)
    compare("gpt-oss", machine, formats.GPT_OSS_MXFP4)


@pytest.mark.parametrize(
    "switches",
    [
        *(
            {f"ROCM_MOE_{operator}": mode for operator in ("ROUTER", "LINEAR", "EXPERTS")}
            for mode in ("off", "triton", "aiter")
        ),
        {"SGLANG_OPT_USE_JIT_KERNEL_GROUPED_TOPK": "yes"},
        {"SGLANG_AITER_GFX942_BLOCKSCALE_USE_CK": "0"},
    ],
    ids=lambda switches: "=".join(next(iter(switches.items()))),
)
def test_switches(switches, compare):
    compare("deepseek-v3", "MI300X", **switches)
