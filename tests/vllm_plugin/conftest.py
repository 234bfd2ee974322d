"""`rocm(...)` puts the plugin into real vLLM layers on a pretended AMD GPU, for one test."""

import logging
import os
from contextlib import ExitStack
from importlib import import_module

import pytest
import torch

from harness import rocm_platform
from harness.checkpoints import FP8, model_config, write_config
from harness.machines import MI355X

AITER_ON = {"VLLM_ROCM_USE_AITER": "1"}


def _restore_afterwards(monkeypatch):
    """Everything in vLLM that the plugin changes."""
    import vllm.model_executor.kernels.linear as kernels
    from vllm import envs
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.model_executor.layers.fused_moe.router import (
        fused_topk_bias_router,
        fused_topk_router,
        grouped_topk_router,
    )
    from vllm.platforms import PlatformEnum
    from vllm.v1.worker.worker_base import WorkerBase

    from rocm_moe_plugin.engines.vllm.experts import SELECTORS

    for table, key in (
        (kernels._POSSIBLE_FP8_BLOCK_KERNELS, PlatformEnum.ROCM),
        (kernels._LINEAR_BACKEND_KERNEL_MAP, "aiter"),
    ):
        monkeypatch.setitem(table, key, table[key].copy())
    monkeypatch.setattr(envs, "environment_variables", envs.environment_variables.copy())
    for owner, name in (
        (PostGradPassManager, "configure"),
        (WorkerBase, "__init__"),
        (grouped_topk_router.GroupedTopKRouter, "_compute_routing"),
        (fused_topk_bias_router.FusedTopKBiasRouter, "_compute_routing"),
        (fused_topk_router.FusedTopKRouter, "_compute_routing"),
        (logging.getLogger("rocm_moe_plugin"), "parent"),
        *((import_module(module), "select_fp8_moe_backend") for module in SELECTORS),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)  # to pytest's caplog
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [])  # and only once
    monkeypatch.setattr("rocm_moe_plugin.engines.vllm.cache_key.traced", {})
    monkeypatch.setattr("rocm_moe_plugin.engines.vllm.transposed_producers._trusted", set())


class Vllm:
    """A configuration to build layers under. `planner` is None until `plug_in`."""

    def __init__(self, config, aiter):
        self.config, self.aiter, self.planner = config, aiter, None

    @property
    def is_older(self):
        import vllm

        return vllm.__version_tuple__[:2] < (0, 35)

    def plug_in(self):
        from rocm_moe_plugin.engines.vllm import install, register
        from rocm_moe_plugin.settings import Settings

        register()
        if install.install.cache_info().currsize:
            self.planner = install.install(Settings.read(os.environ))
        return self

    def linear(self, name="self_attn.o_proj", n=256, k=384, weights=None, bias=False):
        """A real vLLM layer, loaded and processed. `layer.checkpoint` is what it was given."""
        from vllm.model_executor.layers.linear import ReplicatedLinear

        from harness.oracles import random_weight

        prefix = name if "layers." in name else f"model.layers.0.{name}"
        layer = ReplicatedLinear(
            k, n, bias=bias, quant_config=self.config.quant_config, prefix=prefix
        )
        layer.checkpoint = weight, scale = weights or random_weight(n, k)
        layer.weight.data.copy_(weight)
        scales = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
        scales.data.copy_(scale)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    def entry(self, layer):
        return self.planner.report.layers[layer.prefix]


@pytest.fixture
def rocm(pretend, tables, monkeypatch, tmp_path):
    def start(
        gpu=MI355X,
        env=AITER_ON,
        *,
        model=None,
        quantization=FP8,
        double=None,
        plug_in=True,
        **options,
    ):
        aiter = pretend(gpu, **double or {})
        rocm_platform.start()
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.utils.torch_utils import set_default_torch_dtype

        for name, value in env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path.parent / "vllm_cache"))
        monkeypatch.setattr("vllm.plugins.plugins_loaded", True)  # `plug_in` decides when
        rocm_platform.switch_to(gpu)
        _restore_afterwards(monkeypatch)
        folder = write_config(
            tmp_path / "model", model or model_config("deepseek", quantization=quantization)
        )
        defaults = {
            "max_model_len": 32,
            "max_num_batched_tokens": 32,
            "max_num_seqs": 1,
            "enforce_eager": True,
        }
        config = EngineArgs(
            str(folder), skip_tokenizer_init=True, **defaults | options
        ).create_engine_config()
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        stack.enter_context(torch.no_grad())
        vllm = Vllm(config, aiter)
        return vllm.plug_in() if plug_in else vllm

    with ExitStack() as stack:
        yield start
