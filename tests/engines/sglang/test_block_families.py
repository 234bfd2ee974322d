"""The fused block in each further family as SGLang builds it, against that model unfused."""

import sys
from unittest import mock

import pytest
import torch

from rocm_moe_plugin.engines import skipped_code
from rocm_moe_plugin.engines.block_site import block_sites
from rocm_moe_plugin.models.families import served_family
from testing import expert_formats
from testing.checkpoints import write_config
from testing.families import randomize_blocks, small_blocks, small_k3
from testing.launches import triton_launches, triton_runs
from testing.machines import MI300X, MI355X
from testing.oracles import random_input, worst_row
from testing.sglang.runner import RELEASE, fuse_shared_experts

from .test_experts import REQUANTIZED_ERROR

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="the configs follow the newest SGLang")
GPT_OSS = "GptOssForCausalLM", expert_formats.GPT_OSS_MXFP4
CASES = {  # the config, and a GPU to run aiter on
    "Qwen3": (small_blocks("Qwen3MoeForCausalLM"), None),
    "Qwen3-Next": (small_blocks("Qwen3NextForCausalLM"), None),
    "Qwen3.5, stacked": (small_blocks("Qwen3_5MoeForConditionalGeneration"), MI300X),
    "gpt-oss": (small_blocks(*GPT_OSS), None),
    "gpt-oss, padded": (small_blocks(*GPT_OSS, hidden_size=192, intermediate_size=96), MI355X),
    "DeepSeek-V4": (small_blocks("DeepseekV4ForCausalLM"), None),
    "MiniMax-M3": (small_blocks("MiniMaxM3SparseForConditionalGeneration"), None),
    "Gemma 4": (small_blocks("Gemma4ForCausalLM", None, hidden_size_per_layer_input=0), None),
    "GLM-4.7-Flash": (small_blocks("Glm4MoeLiteForCausalLM"), None),
    "Mixtral": (small_blocks("MixtralForCausalLM", None), None),
}


def clamped_swiglu(gate_up, out, limit):
    gate, up = gate_up.chunk(2, 1)
    out.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


@pytest.fixture
def load(start, tmp_path, monkeypatch):
    """Return a function that gives the engine, and the last block of a model of random weights."""
    from sglang.srt.model_loader import loader
    from sglang.srt.models import qwen2_moe
    from sglang.srt.utils.device import get_device

    build = loader._initialize_model

    def filled(*args, **kwargs):
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.") and vars(module).get("get_device") is get_device:
                monkeypatch.setattr(module, "get_device", lambda *_: "cpu")
        model = build(*args, **kwargs)
        torch.manual_seed(0)
        randomize_blocks(model)
        model.load_weights = lambda weights: None
        return model

    monkeypatch.setattr(loader, "_initialize_model", filled)
    monkeypatch.setattr(loader.DefaultModelLoader, "_get_all_weights", lambda *_: iter(()))
    monkeypatch.setattr(
        "sglang.srt.layers.moe.fused_moe_triton.layer.get_global_expert_location_metadata",
        lambda: None,
    )
    monkeypatch.setattr("sglang.srt.models.deepseek_v2.silu_and_mul_clamp", clamped_swiglu)
    monkeypatch.setenv("SGLANG_OPT_USE_BF16_ROUTER_GEMM", "0")  # a CPU has no such GEMM
    for name in "Stream", "Event":
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())

    def run(config, gpu, block, **more):
        layers = {"ROCM_MOE_ROUTER": "torch"} | ({} if gpu else {"ROCM_MOE_EXPERTS": "torch"})
        how = {"gpu": gpu, "options": {"chunked_prefill_size": 2}, "compare": block != "off"}
        engine = start("router", "experts", "block", ROCM_MOE_BLOCK=block, **how | layers | more)
        monkeypatch.setattr(engine.planner, "run_check", lambda *_: None)  # tests/block has that
        if gpu:
            fuse_shared_experts(monkeypatch, gpu)
            monkeypatch.setattr(qwen2_moe, "_qwen_fuses_on_this_platform", lambda _: True)
        model = engine.load(write_config(tmp_path / block, config))
        text = engine.runner.model_config.hf_text_config
        family = served_family(config["architectures"][0], text).built_by("sglang")
        return engine, list(block_sites(model, family, text.model_type))[-1]

    return run


def forward(site, x):
    if site.record.has_gate_input:
        return site.module(x.roll(1, 1), site.find(".router")(x))
    takes_a_batch = type(site.module).__name__ == "MiniMaxM3MoE"
    return site.module(x.clone(), *[None] * takes_a_batch)


def assert_fused(load, config, gpu):
    x = random_input(2, config.get("text_config", config)["hidden_size"])
    unfused = forward(load(config, gpu, "off")[1], x)
    engine, site = load(config, gpu, "triton")
    with triton_launches() as launched:
        forward(site, x)
    assert "gate_logits" in launched, engine.why(site.name)
    assert unfused.any() and worst_row(forward(site, x), unfused) < REQUANTIZED_ERROR
    return engine.entry(site.name).shape


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_unfused_models_result(name, load):
    shape = assert_fused(load, *CASES[name])
    assert ("9 experts" in shape) == ("stacked" in name) and "of 256x" in shape


K3 = small_k3(expert_formats.PACKED_MXFP4)
AFTER_THE_GATE = ["gate_up_gemv", "down_gemv"]


@pytest.fixture
def merged(load, monkeypatch):
    """Return a function that gives Kimi-K3's last block, with its gate merged as on any GPU."""
    from sglang.srt.models import kimi_k3
    from sglang.srt.models.kimi_k3_amd.moe import KimiK3MoEHip

    def with_gfx950s_paths(module, *args, build=kimi_k3.KimiK3MoE.__init__, **kwargs):
        build(module, *args, **kwargs)
        module._hip = KimiK3MoEHip(module)

    def gemm(x, weight, out=None, out_dtype=None):  # a CPU has none with an `out_dtype`
        product = (x.float() @ weight.float().T).to(out_dtype or x.dtype)
        return product if out is None else out.copy_(product)

    monkeypatch.setattr(kimi_k3, "_k3_bf16_gemm", gemm)

    def run(gpu, block):
        monkeypatch.setattr(kimi_k3, "_is_gfx95", False)  # its attention would need a GPU
        if gpu is MI355X:
            monkeypatch.setattr(kimi_k3.KimiK3MoE, "__init__", with_gfx950s_paths)
        site = load(K3, gpu, block)[1]
        monkeypatch.setattr(kimi_k3, "_is_gfx95", gpu is MI355X)
        with mock.patch.object(kimi_k3, "get_platform"):
            site.module._merge_front_weights()
        assert site.module._eligible_for_fused_front
        return site

    return run


def assert_routes_inside(unfused, fused):
    x = random_input(2, fused.gate.weight.shape[1])
    right = forward(unfused, x)
    with triton_runs() as launched:
        ours = forward(fused, x)
    assert launched == AFTER_THE_GATE
    assert right.any() and worst_row(ours, right) < REQUANTIZED_ERROR


@pytest.mark.parametrize(
    "config", [K3, small_blocks("KimiLinearForCausalLM", None)], ids=["K3", "Linear"]
)
def test_kimi_routes_inside_its_experts_on_sglangs_logits(config, load):
    from rocm_moe_plugin.engines.sglang import block, release

    unfused, fused = (load(config, None, mode)[1] for mode in ("off", "triton"))
    assert_routes_inside(unfused, fused)
    found = dict(skipped_code.digests(block.skipped(unfused)))
    assert not (new := dict(found.items() - release.READ_CODE.items())), str(new)


def test_kimi_k3_takes_the_logits_of_the_merged_gemm_and_fills_the_models_buffer(merged):
    unfused, fused = (merged(None, mode) for mode in ("off", "triton"))
    assert_routes_inside(unfused, fused)
    with triton_launches() as launched:
        forward(fused, random_input(2, 512))
    assert "copy_" not in launched[launched.index("down_gemv") :]


def test_kimi_k3_on_gfx950_with_aiter(merged):
    from rocm_moe_plugin.engines.sglang import block, release

    unfused, fused = (merged(MI355X, mode) for mode in ("off", "triton"))
    assert_routes_inside(unfused, fused)
    found = dict(skipped_code.digests(block.skipped(unfused)))
    assert not (new := dict(found.items() - release.READ_CODE.items())), str(new)


def test_kimi_k3s_own_gemms_get_the_picks_of_their_batches(merged, monkeypatch):
    paths = "sglang.srt.models.kimi_k3_amd.moe.KimiK3MoEHip"
    monkeypatch.setattr(f"{paths}._a8w4_moe_min_tokens", 2)
    monkeypatch.setattr(f"{paths}._run_a8w4", gemms := mock.Mock())
    site = merged(MI355X, "triton")
    for tokens in 1, 2:
        with triton_runs() as launched:
            forward(site, random_input(tokens, 512))
        assert launched == AFTER_THE_GATE * (tokens == 1)
    assert gemms.call_count == 1 and gemms.call_args.args[1].shape == (2, 3)


def test_kimi_k3_stays_unfused_if_it_does_not_say_which_batches_those_are(merged, monkeypatch):
    monkeypatch.delattr("sglang.srt.models.kimi_k3_amd.moe.KimiK3MoEHip._a8w4_moe_min_tokens")
    assert "forward" not in vars(merged(MI355X, "triton").module.topk)


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3-Next", "Kimi-K3"])
def test_one_rank_of_two_under_expert_parallelism(name, load, monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.token_dispatcher import standard

    parallel = layer.get_parallel()
    fields = {"moe_ep_size": 2, "moe_ep_rank": 1, "__getattr__": lambda _, n: getattr(parallel, n)}
    for module in layer, standard:
        monkeypatch.setattr(module, "get_parallel", type("SecondRank", (), fields))
    if name == "Kimi-K3":
        (_, unfused), (engine, fused) = (load(K3, None, mode) for mode in ("off", "triton"))
        assert_routes_inside(unfused, fused)
        assert "4 of 8 experts" in engine.entry(fused.name).shape
    else:
        assert "4 of 8 experts" in assert_fused(load, *CASES[name])


@pytest.mark.parametrize("name", [name for name, (_, gpu) in CASES.items() if not gpu])
def test_it_skips_only_code_that_we_have_read(name, load):
    from rocm_moe_plugin.engines.sglang import block, release

    found = dict(skipped_code.digests(block.skipped(load(*CASES[name], "off")[1])))
    assert not (new := dict(found.items() - release.READ_CODE.items())), str(new)


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3-Next"])
def test_the_norm_before_it_takes_the_gates_launch(name, load):
    def layer(site, between=lambda normed: normed):
        normed, residual = site.find(".post_attention_layernorm")(*inputs.clone())
        return torch.stack([site.module(between(normed)), residual])

    inputs = random_input(4, 256).view(2, 2, 256)
    unfused, fused = (
        load(*CASES[name], mode, ROCM_MOE_NORM_QUANT="auto")[1] for mode in ("off", "triton")
    )
    with triton_launches() as launched:
        layer(fused)
    assert "norm_gate" in launched and "gate_logits" not in launched
    assert worst_row(layer(fused), layer(unfused)) < REQUANTIZED_ERROR
    # A model that gives the block another tensor does not get the logits of this one.
    assert worst_row(layer(fused, torch.neg), layer(unfused, torch.neg)) < REQUANTIZED_ERROR


def test_dummy_weights_leave_the_padding_zero(load, monkeypatch):
    method = "sglang.srt.layers.quantization.mxfp4.Mxfp4MoEMethod"
    monkeypatch.setattr(f"{method}.process_weights_after_loading", lambda *_: None)
    layer = load(*CASES["gpt-oss, padded"], "off")[1].module.experts
    w2, skipped = layer.w2_weight, layer.quant_method.intermediate_pad // 2  # bytes, by aiter
    assert w2.shape[1:] == (256, 128) and w2[:, 191, -skipped - 1].any()
    assert skipped and not (w2[:, 192:].any() or w2[:, :, -skipped:].any())
