"""The fused block in each further family, as vLLM builds its model, against that model unfused."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rocm_moe_plugin import fused_experts
from rocm_moe_plugin.engines import skipped_code
from rocm_moe_plugin.engines.planner import alone
from rocm_moe_plugin.engines.plans import PLANS
from rocm_moe_plugin.formats.spec import INT4_BY_GROUP
from rocm_moe_plugin.formats.weight import view_weight
from rocm_moe_plugin.models.families import family_of
from rocm_moe_plugin.planning.report import Report
from rocm_moe_plugin.planning.selection import ANY_SIZE, ENGINE, Step
from testing import expert_formats
from testing.families import randomize_blocks, small_blocks, small_k3
from testing.launches import triton_launches, triton_runs
from testing.machines import MI300X, MI355X
from testing.oracles import random_input, worst_row
from testing.racing import set_speeds
from testing.vllm_compiler import compile_layers
from testing.vllm_layers import AITER, FUSED_SHARED, NO_AITER, allow_mla, said, survey

from .test_block import ROUNDING

pytestmark = pytest.mark.slow
LAYERS = {f"ROCM_MOE_{name}": "torch" for name in ("ROUTER", "EXPERTS", "LINEAR")}
NAMED = LAYERS | {"ROCM_MOE_BLOCK": "triton", "ROCM_MOE_NORM_QUANT": "off"}
GATING_ROUTER = "vllm.model_executor.layers.fused_moe.router.aiter_shared_routed_fused_moe_router"
FLYDSL_MOE = "vllm.model_executor.layers.fused_moe.fused_flydsl_moe"
K25 = small_blocks("KimiK25ForConditionalGeneration", expert_formats.INT4)
CASES = {  # the config, the environment, and whether the block takes the shared expert
    "Qwen3": (small_blocks("Qwen3MoeForCausalLM"), NO_AITER, False),
    "Qwen3.5": (small_blocks("Qwen3_5MoeForCausalLM"), NO_AITER, True),
    "Qwen3-Next, bf16": (small_blocks("Qwen3NextForCausalLM", None), NO_AITER, False),
    "Qwen3-Next, stacked": (small_blocks("Qwen3NextForCausalLM"), FUSED_SHARED, False),
    "gpt-oss": (small_blocks("GptOssForCausalLM", expert_formats.GPT_OSS_MXFP4), NO_AITER, False),
    "DeepSeek-V4": (small_blocks("DeepseekV4ForCausalLM"), AITER, False),
    "Kimi-K2.5": (K25, AITER, False),
    "MiniMax-M3": (small_blocks("MiniMaxM3SparseForCausalLM"), NO_AITER, False),
    "Gemma 4": (
        small_blocks("Gemma4ForCausalLM", None, hidden_size_per_layer_input=0),
        NO_AITER,
        False,
    ),
    "GLM-4.7-Flash": (small_blocks("Glm4MoeLiteForCausalLM"), AITER, True),
    "Mixtral": (small_blocks("MixtralForCausalLM"), NO_AITER, False),
}


def topk_softmax(weights, ids, _, logits, renormalize):
    best, picks = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(best / best.sum(1, keepdim=True) if renormalize else best)
    return weights, ids.copy_(picks)


@pytest.fixture
def start(rocm, workspace, shared_buffer, aiter_experts, monkeypatch):
    """Return a function that gives a model's last block, its entry, and a call of its module."""

    def run(config, env, gpu=MI300X, **given):
        if rocm(plug_in=False).release < (0, 36):
            pytest.skip("the configs follow the newest vLLM")
        options = {"language_model_only": True} if "text_config" in config else {}
        options |= {"max_num_batched_tokens": 2, "max_model_len": 2, "max_num_seqs": 1}
        vllm = rocm(gpu, NAMED | env, model=config, **options | given)
        from vllm.forward_context import set_forward_context
        from vllm.model_executor.model_loader.utils import initialize_model

        from rocm_moe_plugin.engines.vllm.worker import race

        workspace()
        shared_buffer()
        if gpu is MI300X:  # aiter's double has the MX experts of an MI355X itself
            aiter_experts()
            monkeypatch.setattr("vllm._aiter_ops.rocm_aiter_ops.get_aiter_activation_type", {}.get)
        allow_mla(vllm, monkeypatch)
        monkeypatch.setattr(f"{GATING_ROUTER}.dispatch_topk_softmax_func", lambda **_: topk_softmax)
        for name in "silu_and_mul_with_clamp", "gelu_tanh_and_mul", "situ_and_mul":
            monkeypatch.setattr(torch.ops._C, name, mock.Mock(), raising=False)
        for name in "Stream", "Event":
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(vllm.planner, "run_check", lambda *_: None)  # tests/block has that
        monkeypatch.setattr("vllm.envs.VLLM_DISABLE_SHARED_EXPERTS_STREAM", True)
        monkeypatch.setattr("vllm.envs.VLLM_ROCM_USE_SKINNY_GEMM", False)  # compiled for a GPU

        model = initialize_model(vllm.config)
        randomize_blocks(model)
        for name, module in model.named_modules():
            if hasattr(module, "act_fn"):
                module.act_fn.forward = module.act_fn.forward_native  # vLLM's own needs a GPU
            if hasattr(module, "allow_cublas_router_gemm"):
                module.allow_cublas_router_gemm = False
            if "expert" in name and (method := getattr(module, "quant_method", None)):
                method.process_weights_after_loading(module)
            if hasattr(module, "_combined_gate_weight"):
                module.process_weights_after_loading()
        blocks = survey(vllm, model)
        entries = vllm.planner.report.layers
        assert blocks, {said(entry) for entry in entries.values() if entry.operator == "block"}
        for key in [key for key in vllm.planner._entrants if not key.startswith("block")]:
            del vllm.planner._entrants[key]  # vLLM's own kernels do not run here
        race(vllm.planner, alone)
        module = blocks[-1].site.module

        def forward(x):
            with set_forward_context(None, vllm.config):
                if blocks[-1].problem.has_gate_input:
                    return module.experts(x.roll(1, 1), module.router(x))
                return module(x)

        return blocks[-1], entries[blocks[-1].site.name], forward

    return run


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_unfused_models_result_and_skips_only_code_that_we_have_read(name, start):
    config, env, takes_shared = CASES[name]
    block, entry, forward = start(config, env)
    from rocm_moe_plugin.engines.vllm.block import skipped
    from rocm_moe_plugin.engines.vllm.release import READ_CODE

    found = dict(skipped_code.digests(skipped(block.site, takes_shared=takes_shared)))
    is_compiled = family_of(config["architectures"][0]).vllm_compiles
    if is_compiled and block.site.record.norm_offset is not None:
        from rocm_moe_plugin.engines.vllm import guest_norm

        code = guest_norm.skipped(block.site.find(".post_attention_layernorm"))
        found.update(skipped_code.digests([guest_norm.caller(block.site), *code]))
    x = random_input(2, 256)
    unfused = forward(x)
    block.attach()
    with triton_launches() as launched:
        forward(x)
    assert entry.backend == "triton" and "gate_logits" in launched, said(entry)
    assert unfused.any() and worst_row(forward(x), unfused) < ROUNDING
    assert ("shared expert" in entry.shape) == takes_shared
    assert not (new := dict(found.items() - READ_CODE.items())), str(new)


def flydsl_moe(x, w13, w2, experts, width, weights, ids, *, w1_scale, w2_scale, **_):
    """Our reference stands in: `test_flydsl` compares its reading with the checkpoint."""
    stacks = []
    for data, scale, rows in (w13, w1_scale, 2 * width), (w2, w2_scale, x.shape[1]):
        parts = {"data": data.view(experts, rows, -1), "scale": scale.view(experts, rows, -1)}
        stacks.append(view_weight(INT4_BY_GROUP[32], parts, "flydsl"))
    return fused_experts(x, *stacks, weights, ids, backend="torch")


@pytest.mark.parametrize("experts_won", [True, False], ids=["experts raced", "experts unwrapped"])
def test_it_reads_int4_as_vllm_lays_it_out_for_flydsl(experts_won, start, monkeypatch):
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    monkeypatch.setitem(sys.modules, FLYDSL_MOE, SimpleNamespace(fused_flydsl_moe=flydsl_moe))
    raced = AITER | {"ROCM_MOE_EXPERTS": "auto", "ROCM_MOE_BLOCK": "auto"}
    block, entry, forward = start(
        K25, raced | {"ROCM_MOE_ROUTER": "triton"}, MI355X, moe_backend="flydsl"
    )
    assert entry.layout == "flydsl", said(entry)
    routed = block.runner.routed_experts
    if not experts_won:
        routed.quant_method.__class__ = routed.quant_method.stock
    x = random_input(2, 256)
    unfused = forward(x)
    block.attach()
    for tokens in 1, 2:
        with triton_runs() as launched:
            y = forward(x[:tokens])
        assert ("gate_logits" in launched) == (tokens == 1), said(entry)
        assert worst_row(y, unfused[:tokens]) < ROUNDING
    routed.w2_weight_scale.data.neg_()  # the control, and proof that no copy is read
    assert worst_row(forward(x[:1]), unfused[:1]) > ROUNDING


AFTER_THE_GATE = ["gate_up_gemv", "down_gemv"]
K3 = small_k3(expert_formats.PACKED_MXFP4)
KIMI_LINEAR = small_blocks("KimiLinearForCausalLM", None, num_shared_experts=None)


@pytest.mark.parametrize("config", [K3, KIMI_LINEAR], ids=["K3", "Linear, no shared expert"])
def test_kimi_routes_inside_its_experts_on_vllms_logits(config, start):
    block, entry, forward = start(config, AITER)
    from rocm_moe_plugin.engines.vllm.block import skipped
    from rocm_moe_plugin.engines.vllm.release import READ_CODE

    found = dict(skipped_code.digests(skipped(block.site, takes_shared=False)))
    x = random_input(2, block.site.gate.weight.shape[1])
    unfused = forward(x)
    block.attach()
    with triton_runs() as launched:
        fused = forward(x)
    assert entry.backend == "triton" and launched == AFTER_THE_GATE, said(entry)
    assert unfused.any() and worst_row(fused, unfused) < ROUNDING
    assert not (new := dict(found.items() - READ_CODE.items())), str(new)


def test_kimi_k3_takes_the_logits_of_vllms_merged_gemm(start, monkeypatch):
    """vLLM merges only K3's real sizes at TP8, so the weight is merged here."""
    block, *_ = start(K3, AITER)
    from vllm.forward_context import set_forward_context

    module, x = block.site.module, random_input(2, 512)
    shared = module.shared_experts
    layers = shared.gate_up_proj, module.gate, module.routed_expert_down_proj
    module.merged_front_weight = torch.cat([layer.weight for layer in layers])

    def epilogue(merged, **_):
        gate_up, logits, latent = merged.split([len(layer.weight) for layer in layers], 1)
        return shared.act_fn(gate_up).to(x.dtype), logits, latent.to(x.dtype)

    double = SimpleNamespace(moe_situ_epilogue=epilogue)
    monkeypatch.setitem(sys.modules, "aiter.ops.triton.moe.moe_situ_epilogue", double)
    monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
    with set_forward_context(None, block.vllm_config):
        unfused = module._merged_front_core(x)
        block.attach()
        with triton_runs() as launched:
            fused = module._merged_front_core(x)
    assert launched == AFTER_THE_GATE and torch.equal(fused[0], unfused[0])
    assert unfused[1].any() and worst_row(fused[1], unfused[1]) < ROUNDING


def test_kimi_k3_leaves_an_input_that_vllms_experts_are_to_project(start):
    block, *_ = start(K3, AITER)
    block.attach()
    block.stock, inputs = mock.Mock(), (random_input(2, 512), torch.zeros(2, 8), None, None)
    with triton_runs() as launched:
        assert block.runner._forward_impl(*inputs) is block.stock.return_value
    assert not launched


def test_kimi_k3_stays_unfused_if_its_runner_has_an_op_of_its_own(start, rocm, monkeypatch):
    rocm(plug_in=False)
    runner = pytest.importorskip("vllm.models.kimi_k3.amd.latent_moe_runner").ROCmLatentMoERunner
    monkeypatch.setattr(runner, "_apply_quant_method", mock.Mock(), raising=False)
    with pytest.raises(AssertionError, match="through its own ROCmLatentMoERunner"):
        start(K3, AITER)


PADDED = small_blocks(
    "GptOssForCausalLM", expert_formats.GPT_OSS_MXFP4, hidden_size=192, intermediate_size=96
)
RACED = AITER | dict.fromkeys(("ROCM_MOE_EXPERTS", "ROCM_MOE_BLOCK"), "auto")
RACED |= {"ROCM_MOE_ROUTER": "triton", "ROCM_MOE_STRICT": "1"}
OURS_AT_ONE_TOKEN = {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens}


def test_padded_gpt_oss_gives_the_unfused_models_result_won_or_lost(start, monkeypatch):
    set_speeds(monkeypatch, OURS_AT_ONE_TOKEN)
    block, entry, forward = start(PADDED, RACED, MI355X)
    assert "of 256x256" in entry.shape and entry.layout == "gate_up_panels", said(entry)
    x = random_input(2, 192)
    unfused = forward(x)
    block.attach()
    import aiter

    for tokens in 2, 1:
        aiter.calls.clear()
        assert unfused.any() and worst_row(forward(x[:tokens]), unfused[:tokens]) < ROUNDING
        assert bool(aiter.calls) == (tokens == 2)
    with triton_launches() as launched:
        forward(x[:1])
    assert "gate_logits" in launched


def test_kimi_k3_gives_the_unfused_models_result_won_or_lost(start, monkeypatch):
    for name in "AITER_SITUV2_A8W4", "AITER_SITUV2_A4W4":  # vLLM sets them
        monkeypatch.setenv(name, "")
    set_speeds(monkeypatch, OURS_AT_ONE_TOKEN)
    env = RACED | {"VLLM_ROCM_USE_AITER_MOE_SITUV2": "0"}  # aiter on 16-bit activations
    block, entry, forward = start(K3, env, MI355X)
    x = random_input(2, 512)
    unfused = forward(x)
    block.attach()
    for tokens in 2, 1:
        with triton_runs() as launched:
            fused = forward(x[:tokens])
        assert unfused.any() and worst_row(fused, unfused[:tokens]) < ROUNDING
        assert (launched == AFTER_THE_GATE) == (tokens == 1), said(entry)


@pytest.mark.parametrize("read_again", [False, True], ids=["alone", "with another reader"])
def test_the_norm_before_padded_gpt_oss_stays_fused_with_the_padding(
    read_again, start, monkeypatch
):
    set_speeds(monkeypatch, OURS_AT_ONE_TOKEN)
    compilation = {"cudagraph_mode": "NONE", "pass_config": {"fuse_act_padding": True}}
    compilation["pass_config"] |= {"fuse_norm_quant": False, "fuse_act_quant": False}
    block, *_ = start(PADDED, RACED, MI355X, enforce_eager=False, compilation_config=compilation)
    import aiter
    from vllm.forward_context import set_forward_context
    from vllm.ir import enable_torch_wrap

    pattern = "vllm.compilation.passes.fusion.rocm_aiter_fusion.AddAiterRMSNormPadPattern"
    monkeypatch.setattr(f"{pattern}.register", lambda *_: None)  # it is traced on a GPU

    def layer(x):
        normed, residual = norm(x[:, :192] * 2, x[:, 64:] * 2)
        return block.site.module(normed), residual + normed if read_again else residual

    norm, x = block.site.find(".post_attention_layernorm"), random_input(2, 256)
    with set_forward_context(None, block.vllm_config), enable_torch_wrap(True):
        monkeypatch.setattr(norm, "forward", norm.forward_native)  # vLLM's own needs a GPU
        unfused = layer(x)
        block.attach()
        compiled, matches = compile_layers(SimpleNamespace(config=block.vllm_config), layer)
        aiter.calls.clear()
        for ours, right in zip(compiled(x), unfused, strict=True):
            assert worst_row(ours, right) < ROUNDING
    assert matches["NormPadPass"] == ("fused_add_rmsnorm_pad" in aiter.calls) == (not read_again)


NO_PASSES = {"fuse_norm_quant": False, "fuse_act_quant": False}  # they are traced on a GPU
COMPILED = {"enforce_eager": False}
COMPILED["compilation_config"] = {"cudagraph_mode": "NONE", "pass_config": NO_PASSES}
WITH_ITS_NORM = NO_AITER | {"ROCM_MOE_NORM_QUANT": "auto"}


def behind_its_norm(block):
    norm = block.site.find(".post_attention_layernorm")

    def layer(x):
        normed, residual = norm(x * 2, x.flip(1))
        return block.site.module(normed), residual

    return layer


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3-Next, bf16"])
def test_the_norm_before_it_takes_the_gates_launch_for_a_few_tokens(name, start, monkeypatch):
    monkeypatch.setattr("rocm_moe_plugin.block.launch.NORMED_VALUES_PER_CU", 20)  # two tokens
    block, entry, _ = start(CASES[name][0], WITH_ITS_NORM, **COMPILED, max_num_batched_tokens=3)
    from vllm.forward_context import set_forward_context

    assert "the norm before it joins the gate's launch up to M=2" in said(entry)
    layer, x = behind_its_norm(block), random_input(3, 256)
    with set_forward_context(None, block.vllm_config):
        unfused = layer(x)
        block.attach()
        compiled, _ = compile_layers(SimpleNamespace(config=block.vllm_config), layer)
        for tokens in 3, 2:
            with triton_runs() as launched:
                results = compiled(x[:tokens])
            for ours, right in zip(results, unfused, strict=True):
                assert worst_row(ours, right[:tokens]) < ROUNDING
            assert "norm_gate" in launched and ("gate_logits" in launched) == (tokens == 3)


BY_RANGE = {  # the config and the environment
    "shared expert and scale": (CASES["GLM-4.7-Flash"][0], AITER),
    "shared expert apart": (CASES["Qwen3-Next, bf16"][0], NO_AITER),
    "gate bypassed": (CASES["Mixtral"][0], NO_AITER),
    "forward replaced": (small_blocks("MiniMaxM2ForCausalLM"), NO_AITER),
}


@pytest.mark.parametrize("name", BY_RANGE)
def test_a_range_with_no_batch_of_ours_compiles_to_vllms_own_graph(name, start):
    config, env = BY_RANGE[name]
    env = env | {"ROCM_MOE_NORM_QUANT": "auto"}
    block, *_ = start(config, env, **COMPILED, max_num_batched_tokens=8)
    from vllm.forward_context import set_forward_context
    from vllm.ir import enable_torch_wrap

    from rocm_moe_plugin.engines.vllm import cache_key, compile_ranges

    steps = Step(2, "triton"), Step(ANY_SIZE, ENGINE)
    PLANS[block.key] = replace(PLANS[block.key], steps=steps)
    vllm, x = SimpleNamespace(config=block.vllm_config), random_input(5, 256)
    layer, (stock_ops, long_ops, short_ops) = behind_its_norm(block), ([], [], [])
    # Inductor may otherwise skip the norm's rounding before an fp32 gate, in either graph.
    every_rounding = torch._inductor.config.patch(emulate_precision_casts=True)
    with set_forward_context(None, vllm.config), enable_torch_wrap(True), every_rounding:
        stock = compile_layers(vllm, layer, (3, 8), stock_ops)[0](x)
        block.offer()
        compile_ranges.split(vllm.config, Report("vLLM"))
        block.attach()
        long = compile_layers(vllm, layer, (3, 8), long_ops)[0](x)
        compiled, _ = compile_layers(vllm, layer, (1, 2), short_ops)
        with triton_runs() as launched:
            short = compiled(x[:2])
        between = compiled(x)  # the op still takes a batch of vLLM's

    assert vllm.config.compilation_config.compile_ranges_endpoints == [2, 8]
    assert "[1, 2]" in cache_key.traced[block.runner.layer_name]
    assert long_ops == stock_ops and all(map(torch.equal, long, stock))
    assert "norm_gate" in launched and "gate_logits" not in launched
    vllms_own = [op for op in short_ops if re.search("mm|linear|gemm|clone|rsqrt|vllm_ir", op)]
    assert not vllms_own
    for results in short, between:
        for ours, right in zip(results, stock, strict=True):
            assert worst_row(ours, right[: len(ours)]) < ROUNDING


def test_a_range_that_gemma_4s_block_loses_compiles_to_vllms_own_graph(start):
    block, *_ = start(*CASES["Gemma 4"][:2], **COMPILED, max_num_batched_tokens=8)
    from vllm.forward_context import set_forward_context

    from rocm_moe_plugin.engines.vllm import compile_ranges

    def compiled(batches):
        def layer(x):
            return block.runner(x.roll(1, 1), block.site.module.router(x))

        return compile_layers(vllm, layer, batches, ops := [])[0](x[: batches[0]]), ops

    PLANS[block.key] = replace(PLANS[block.key], steps=(Step(2, "triton"), Step(ANY_SIZE, ENGINE)))
    vllm, x = SimpleNamespace(config=block.vllm_config), random_input(3, 256)
    with set_forward_context(None, vllm.config):
        stock, stock_ops = compiled((3, 8))
        block.offer()
        compile_ranges.split(vllm.config, Report("vLLM"))
        block.attach()
        (long, long_ops), (short, short_ops) = compiled((3, 8)), compiled((2, 2))
    assert long_ops == stock_ops and torch.equal(long, stock)
    assert "rocm_moe.vllm_block.default" in short_ops and worst_row(short, stock[:2]) < ROUNDING
    assert not [op for op in short_ops if re.search("mm|linear", op)]


@pytest.mark.parametrize("why", ["switched off", "eager", "other arithmetic", "all-reduce"])
def test_the_norm_stays_vllms(why, start, monkeypatch):
    from vllm.model_executor.layers.layernorm import RMSNorm

    from rocm_moe_plugin.engines.vllm import block as hook

    if why == "other arithmetic":
        monkeypatch.setattr(RMSNorm, "forward", lambda _, x, residual: (x, x + residual))
    if why == "all-reduce":  # vLLM turns the pass off on one rank, so it is set afterwards

        def takes_norm(planner, site, config, stock=hook._takes_norm):
            config.compilation_config.pass_config.fuse_allreduce_rms = True
            return stock(planner, site, config)

        monkeypatch.setattr(hook, "_takes_norm", takes_norm)
    env, options = NO_AITER if why == "switched off" else WITH_ITS_NORM, COMPILED
    block, entry, _ = start(CASES["Qwen3"][0], env, **{} if why == "eager" else options)
    block.attach()
    assert entry.backend == "triton" and "norm" not in said(entry)
    assert "forward" not in vars(block.site.find(".post_attention_layernorm"))
