"""Building and questioning real vLLM layers, under the `rocm` fixture of tests/vllm_plugin."""

from types import SimpleNamespace

import torch

from . import oracles
from .machines import MI355X, write_table
from .oracles import random_input, random_weights, worst_row

AITER = {"VLLM_ROCM_USE_AITER": "1"}
FUSED_SHARED = AITER | {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "1"}
NO_AITER = {"ROCM_MOE_PLUGIN": "1"}
SHAPE = (256, 384)
DEEPSEEK = {"num_groups": 8, "topk_groups": 4}


def tune(tables, gpu=MI355X, shape=SHAPE, **options):
    write_table(tables["bpreshuffle"], gpu, [shape], **{"ms": (16, 32)} | options)


def assert_answers(layer, m=5):
    """Inputs of +-1 times a power of two a block, which every quantiser keeps exactly."""
    weight, scale = layer.checkpoint
    x = random_input(m, weight.shape[1])
    x = x.sign() * x.abs().view(m, -1, 128).amax(2).log2().round().exp2().repeat_interleave(128, 1)
    expected = x.double() @ oracles.dequantized(weight, scale, 128).T
    assert worst_row(layer(x)[0], expected + (0 if layer.bias is None else layer.bias)) < 5e-3


def decision(vllm, layer):
    entry = vllm.entry(layer)
    return entry.backend, entry.layout


def is_ours(layer):
    return type(layer.quant_method.fp8_linear).__module__.startswith("rocm_moe_plugin.")


def make_router(num_groups=None, topk_groups=None, experts=256, **options):
    from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

    defaults = {
        "global_num_experts": experts,
        "scoring_func": "sigmoid",
        "e_score_correction_bias": torch.randn(experts, dtype=torch.float32) / 10,
        "use_grouped_topk": num_groups is not None,
    }
    return create_fused_moe_router(
        top_k=8, num_expert_group=num_groups, topk_group=topk_groups, **defaults | options
    )


def make_experts(vllm, experts=4, hidden=256, width=128, **options):
    from vllm.model_executor.layers.fused_moe import layer

    build = getattr(layer, "FusedMoEFactory", None) or layer.FusedMoE
    prefix = (
        f"model.layers.{len(vllm.config.compilation_config.static_forward_context)}.mlp.experts"
    )
    return build(
        num_experts=experts,
        top_k=2,
        hidden_size=hidden,
        intermediate_size=width,
        quant_config=vllm.config.quant_config,
        prefix=prefix,
        **options,
    )


def load_experts(layer):
    routed = layer.routed_experts
    raw = [random_weights(*weight.shape) for weight in (routed.w13_weight, routed.w2_weight)]
    for name, (values, scale) in zip(("w13", "w2"), raw, strict=True):
        getattr(routed, f"{name}_weight").data.copy_(values)
        names = f"{name}_weight_scale_inv", f"{name}_weight_scale"
        next(getattr(routed, n) for n in names if hasattr(routed, n)).data.copy_(scale)
    routed.quant_method.process_weights_after_loading(routed)
    return raw


def logits(tokens=5, dtype=torch.float32, experts=256):
    return torch.randn(tokens, experts, dtype=dtype)


def plan(router, experts=256):
    """Plan a router as a worker would, if the plugin hooks routers, but for the race."""
    from vllm.config import get_current_vllm_config

    from rocm_moe_plugin.engines.planner import alone
    from rocm_moe_plugin.engines.vllm import install
    from rocm_moe_plugin.engines.vllm.router import leave, plan_router

    where, config = torch.device("cpu"), get_current_vllm_config()
    entry = plan_router(install.planner, router, experts, where, config, alone)
    return leave(router, experts, entry) if isinstance(entry, str) else entry


def route(router, x, *index_type):
    from rocm_moe_plugin.engines.vllm import install

    if install.planner and not hasattr(router, "rocm_moe_plan"):
        plan(router, x.shape[1])
    return router.select_experts(torch.empty(len(x), 1), x, *index_type)


def backend(router):
    return router.rocm_moe_plan.entry.backend


def warnings(caplog):
    return [
        r.getMessage()
        for r in caplog.records
        if r.levelname == "WARNING" and r.name.startswith("rocm_moe")
    ]


def said(entry):
    """A report entry's reasons and notes, as one text."""
    return "; ".join([entry.backend, *entry.remarks()])


def survey(vllm, model, gather=None):
    """Plan a model's layers as a worker would, and return its fused blocks."""
    from rocm_moe_plugin.engines.discovery import plan_layers
    from rocm_moe_plugin.engines.planner import alone
    from rocm_moe_plugin.engines.vllm.discover import discover

    return plan_layers(vllm.planner, discover(vllm.planner, model, vllm.config), gather or alone)


def allow_mla(vllm, monkeypatch):
    """Let attention be built on any GPU. It is never run, and vLLM caches its choice of kernel."""
    from vllm.v1.attention.backends.mla.prefill.aiter_flash_attn import AiterFlashAttnPrefillBackend

    monkeypatch.setattr(AiterFlashAttnPrefillBackend, "validate_configuration", lambda *_: [])
    monkeypatch.setattr(vllm.aiter, "flash_attn_varlen_func", None, raising=False)


def start_up(vllm, monkeypatch):
    """Return the report on the configured model, built with no weights and no self-checks."""
    from vllm.model_executor.model_loader.utils import initialize_model

    from rocm_moe_plugin.engines.vllm.experts_kernel import ServedExperts
    from rocm_moe_plugin.engines.vllm.layer_facts import linear_kernel

    monkeypatch.setattr("vllm.compilation.counter.compilation_counter.num_models_seen", 0)
    allow_mla(vllm, monkeypatch)
    monkeypatch.setattr(vllm.planner, "run_check", lambda *_: None)
    model = initialize_model(vllm.config)
    for layer in filter(linear_kernel, model.modules()):
        layer.quant_method.process_weights_after_loading(layer)
    for layer in filter(lambda module: hasattr(module, "forward_modular"), model.modules()):
        cls = getattr(layer.quant_method, "experts_cls", None)
        if cls and issubclass(cls, ServedExperts):
            layer.quant_method.process_weights_after_loading(layer)
        elif cls and cls.is_monolithic():  # Quark's method tells so only once it has a kernel
            layer.quant_method.moe_kernel = SimpleNamespace(is_monolithic=True)
    survey(vllm, model)
    return vllm.planner.report
