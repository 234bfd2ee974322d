"""What the docs leave to SGLang, under the real option, variable or checkpoint that causes it."""

from dataclasses import replace

import pytest
import torch

from rocm_moe_plugin.engines.sglang.policy import HARMLESS_OPTIONS
from testing import expert_formats as formats
from testing.checkpoints import FP8, TINY, model_config, write_config
from testing.machines import MI300X
from testing.oracles import random_input
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE, fuse_shared_experts, is_untouched

from .test_experts import BLOCKS

newest = pytest.mark.skipif(RELEASE < (1, 0), reason="older releases have refused it already")
SIZE = replace(TINY, experts=8, top_k=2, width=128)
EVERY = ("router", "linear", "experts", "block", "norm_quant")
OFFLOADING = {"cpu_offload_gb": 4, "offload_group_size": 2}
COPYING = {
    "modelexpress_config": "{}",
    "remote_instance_weight_loader_start_seed_via_transfer_engine": True,
    "startup_weight_load_mode": "overlap",
    "weight_cache_mode": "client",
}
REFUSALS = {
    EVERY: {
        "enable_amd_monokernel": True,
        "enable_deterministic_inference": True,
        "enable_nvidia_megakernel": True,
        "enable_symm_mem": True,
        **OFFLOADING,
    },
    ("linear",): {
        "dcp_replicate_q_proj": True,
        "dense_dwdp_size": 2,
        "enable_cp_decode_attn_tp": True,
        "load_format": "remote",
        "shared_experts_dwdp_size": 2,
        **COPYING,
    },
    ("linear", "experts"): {"moe_a2a_backend": "megamoe"},
    ("experts",): {"dwdp_size": 2, "enable_paged_experts": True, "moe_a2a_backend": "deepep"},
    ("experts", "block"): {"enable_lora": True},
    ("block",): {
        "enable_eplb": True,
        "enable_return_routed_experts": True,
        "enable_waterfill": True,
        "ep_dispatch_algorithm": "static",
        "ep_num_redundant_experts": 2,
        "expert_distribution_recorder_mode": "stat",
        "init_expert_location": "placement.json",
    },
    ("norm_quant",): {"enable_aiter_allreduce_fusion": True},
}
CASES = [(name, value, ops) for ops, options in REFUSALS.items() for name, value in options.items()]


def flag(option):
    return "--" + option.replace("_", "-")


def refused(engine, operator, reason):
    said = engine.reasons(operator)
    return bool(said) and all(each.startswith("engine; ") and reason in each for each in said)


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    """Load a model from its config alone."""

    def load(engine, family, quantization=FP8, size=SIZE, **changes):
        from sglang.srt.model_loader.loader import DefaultModelLoader

        monkeypatch.setattr(DefaultModelLoader, "_get_all_weights", lambda *_: iter(()))
        config = model_config(family, size, quantization) | changes
        return engine.load(write_config(tmp_path / "model", config))

    return load


@pytest.mark.parametrize(("option", "value", "operators"), CASES, ids=[case[0] for case in CASES])
def test_an_option_leaves_these_operators_to_sglang(option, value, operators, start, checkpoint):
    if RELEASE < (1, 0) and option in ("load_format", *COPYING):
        pytest.skip("an older runner would act on it")
    engine = start(*EVERY, options={option: value})
    model = engine.load(checkpoint("minimax", size=SIZE))
    assert [each for each in EVERY if refused(engine, each, flag(option))] == list(operators)
    assert is_untouched(model) == (operators == EVERY)


def test_no_watched_option_lacks_a_case():
    watched = {(name, operator) for operator in EVERY for name in HARMLESS_OPTIONS[operator]}
    assert watched <= {(name, operator) for name, _, operators in CASES for operator in operators}


@newest
def test_an_option_counts_when_sglang_derives_it_from_another(start, checkpoint, monkeypatch):
    from sglang.srt.arg_groups.lora_hook import check_lora_server_args

    engine = start("experts", options={"lora_paths": "adapter=adapter"})
    check_lora_server_args(engine.runner.server_args)
    engine.load(checkpoint("minimax", size=SIZE))
    assert refused(engine, "experts", "--enable-lora")


@pytest.mark.parametrize("option", ["enable_symm_mem", "cpu_offload_gb"])
def test_no_rank_races_on_symmetric_or_host_memory(option, start, checkpoint, monkeypatch):
    timed = set_speeds(monkeypatch, {"engine": lambda tokens: 10.0, "triton": lambda tokens: 5.0})
    engine = start(*EVERY, gpu=MI300X, options={option: REFUSALS[EVERY][option]})
    assert is_untouched(engine.load(checkpoint("minimax", size=SIZE))) and timed == []


def test_sglangs_choice_of_gemm_is_replaced_only_by_a_race(start, checkpoint, monkeypatch):
    options, folder = {"fp8_gemm_backend": "triton"}, checkpoint("minimax", size=SIZE)
    (engine := start("linear", options=options)).load(folder)
    assert "--fp8-gemm-backend triton names the baseline" in engine.why("o_proj")
    assert engine.entry("o_proj").backend == "engine"
    set_speeds(monkeypatch, {"engine": lambda tokens: 10.0, "triton": lambda tokens: 5.0})
    (engine := start("linear", options=options | {"chunked_prefill_size": 2})).load(folder)
    assert engine.entry("o_proj").swaps


def test_a_named_backend_overrides_sglangs_choice_of_gemm(start, checkpoint):
    engine = start("linear", options={"fp8_gemm_backend": "triton"}, ROCM_MOE_LINEAR="triton")
    engine.load(checkpoint("minimax", size=SIZE))
    assert engine.entry("o_proj").backend == "triton"


def test_an_unlisted_model_keeps_a_gemm_that_we_do_not_know(start, checkpoint, monkeypatch):
    from sglang.srt.layers.quantization import fp8, fp8_utils

    kernel = fp8_utils.cutlass_w8a8_block_fp8_linear_with_fallback  # SGLang's default on some GPUs
    monkeypatch.setattr(fp8, "dispatch_w8a8_block_fp8_linear", lambda *_, **__: kernel)
    engine = start("linear")
    engine.load(checkpoint("qwen", size=SIZE))
    assert refused(engine, "linear", "is not on the allow-list, and may count on cutlass")


@newest
def test_marlin_keeps_its_linears(start, checkpoint, monkeypatch):
    from sglang.srt.layers.quantization import fp8

    monkeypatch.setattr(fp8, "_is_cuda", True)
    monkeypatch.setattr(fp8, "can_auto_enable_marlin_fp8", lambda: False)
    monkeypatch.setattr(fp8, "prepare_fp8_layer_for_marlin", lambda *_, **__: None)  # a GPU's work
    engine = start("linear", SGLANG_FORCE_FP8_MARLIN="1")
    engine.load(checkpoint("minimax", size=SIZE))
    assert refused(engine, "linear", "SGLang runs it as marlin")


@newest
@pytest.mark.parametrize("option", [*COPYING, "enable_elastic_expert_backup", "load_format"])
@pytest.mark.parametrize("name", ["INT4", "FP4_EXPERTS"])
def test_four_bit_experts_whose_bytes_are_copied_keep_sglangs_layout(
    name, option, start, checkpoint, monkeypatch
):
    engine = start(
        "experts", options={option: (COPYING | {"load_format": "remote"}).get(option, True)}
    )
    engine.skip_preparing_experts(monkeypatch)
    model = engine.load(checkpoint("qwen", size=SIZE, quantization=getattr(formats, name)))
    assert refused(engine, "experts", flag(option)) and is_untouched(model)
    assert all(parameter.is_contiguous() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("runner", "quantization", "operator", "reason"),
    [
        ("flashinfer_trtllm", FP8, "experts", "SGLang runs them on flashinfer_trtllm"),
        ("flashinfer_trtllm", FP8, "router", "the experts' kernel does its own routing"),
        ("gluon", formats.QUARK_MXFP4, "experts", "SGLang runs them on gluon"),
    ],
    ids=["experts", "router", "called with no runner"],
)
def test_another_moe_runner(
    runner, quantization, operator, reason, start, acts_on, load_config, monkeypatch
):
    from sglang.srt.layers.moe import MoeRunnerBackend
    from sglang.srt.runtime_context import get_flags

    engine = start(operator, options={"moe_runner_backend": runner})
    engine.skip_preparing_experts(monkeypatch)
    acts_on("moe_runner_backend")
    monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend(runner))  # its copy
    load_config(engine, "qwen", quantization)
    assert refused(engine, operator, reason), engine.reasons(operator)


def test_the_flag_that_the_report_names_lets_us_route(start, acts_on, load_config, monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton import layer

    fuse_shared_experts(monkeypatch, MI300X)
    monkeypatch.setattr(layer, "get_global_expert_location_metadata", lambda: None)
    model = "deepseek", FP8, replace(SIZE, experts=256)
    for disable in False, True:
        options = {"disable_shared_experts_fusion": disable}
        engine = start("router", gpu=MI300X, SGLANG_USE_AITER="", options=options)
        acts_on(*options)
        load_config(engine, *model, norm_topk_prob=False)
        assert refused(engine, "router", "--disable-shared-experts-fusion") != disable
    assert engine.entry("topk").backend == "triton"


@newest
@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        (FP8 | {"weight_block_size": None}, "does not store them as per-tensor FP8"),  # [E, 2]
        (FP8 | {"weight_block_size": [16, 16]}, "their scale blocks are 16x16"),
    ],
    ids=["not requantised", "small blocks"],
)
def test_experts_in_another_format(quantization, reason, start, load_config, monkeypatch):
    from sglang.srt.layers.quantization import fp8

    for method in fp8.Fp8MoEMethod, fp8.Fp8LinearMethod:  # they would requantise, on a GPU
        monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)
    engine = start("experts")
    load_config(engine, "qwen", quantization)
    assert refused(engine, "experts", reason), engine.reasons("experts")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"apply_router_weight_on_input": True}, "the model sets apply_router_weight_on_input"),
        ({"is_gated": False}, "their activation is plain silu"),
        ({"with_bias": True}, "their biases are not a pair in bfloat16"),  # FP8 experts' are fp32
    ],
    ids=["weights on the input", "no gate", "biases"],
)
def test_experts_that_the_model_builds_otherwise(
    arguments, reason, start, load_config, experts_with
):
    experts_with(**arguments)
    engine = start("experts")
    load_config(engine, "qwen")
    assert refused(engine, "experts", reason), engine.reasons("experts")


@newest
def test_a_padded_hidden_size(start, load_config, monkeypatch):
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod

    create = Fp8MoEMethod.create_weights
    padded = lambda *args, **sizes: create(*args, **sizes | {"hidden_size": 384})  # noqa: E731
    monkeypatch.setattr(Fp8MoEMethod, "create_weights", padded)
    engine = start("experts")
    load_config(engine, "qwen")
    assert refused(engine, "experts", "SGLang has padded their hidden size")


@newest
@pytest.mark.parametrize(
    ("switches", "reason"),
    [
        ({"ROCM_MOE_ROUTER": "off"}, "its router is left to the engine"),
        ({"ROCM_MOE_EXPERTS": "off"}, "its experts are left to the engine"),
        ({"ROCM_MOE_EXPERTS": "torch"}, "ROCM_MOE_EXPERTS=torch"),
    ],
    ids=str,
)
def test_a_switch_that_leaves_the_block_unfused(switches, reason, start, checkpoint):
    engine = start(*EVERY, **switches)
    engine.load(checkpoint("minimax", size=SIZE))
    assert refused(engine, "block", reason)


@newest
def test_a_bias_for_image_tokens_leaves_the_block_unfused(start, load_config, monkeypatch):
    from sglang.srt.models.deepseek_v2 import MoEGate

    build = MoEGate.__init__
    with_bias = lambda *args, **given: build(*args, **given | {"vl_correction_bias": True})  # noqa: E731
    monkeypatch.setattr(MoEGate, "__init__", with_bias)
    engine = start(*EVERY)
    load_config(engine, "deepseek", size=replace(TINY, width=128))
    assert refused(engine, "block", "image tokens have a bias of their own")


@newest
def test_a_norm_that_feeds_two_linears(start, load_config):
    engine = start("linear", "norm_quant")
    load_config(engine, "deepseek", size=replace(TINY, width=128), q_lora_rank=None)
    assert "it feeds two linears" in engine.why(".0.input_layernorm")


@newest
def test_a_draft_model_has_no_fused_block_or_norm(start, checkpoint, monkeypatch):
    engine = start(*EVERY)
    monkeypatch.setattr(engine.runner, "is_draft_worker", True)
    engine.load(checkpoint("minimax", size=SIZE))
    assert engine.entry("draft.model.layers.1.block_sparse_moe.experts").backend == "triton"
    assert not engine.reasons("block") and not engine.reasons("norm_quant")


@newest
def test_a_traced_gate_gives_real_logits(start, checkpoint):
    from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import (
        context_manager as piecewise,
    )

    model = start(*EVERY).load(checkpoint("minimax", size=SIZE))
    gate = model.get_submodule(BLOCKS["minimax"]).gate
    x = random_input(3, 256).to(gate.weight.dtype)
    assert not isinstance(gate(x)[0], torch.Tensor)  # the fused block has the batch
    with piecewise.enable_tc_piecewise_cuda_graph():
        torch.testing.assert_close(gate(x)[0], x @ gate.weight.T)
    compiled = torch.compile(gate.forward, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x)[0], x @ gate.weight.T)
