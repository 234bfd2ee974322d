"""`rocm(...)` puts the plugin into real vLLM layers on a pretended AMD GPU, for one test."""

import logging
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from testing import oracles, rocm_platform
from testing.checkpoints import FP8, model_config, write_config
from testing.machines import MI355X
from testing.vllm_layers import AITER


class Vllm:
    """A configuration to build layers under. `planner` is None until `plug_in`."""

    def __init__(self, config, aiter):
        self.config, self.aiter, self.planner = config, aiter, None

    @property
    def release(self):
        import vllm

        return vllm.__version_tuple__[:2]

    @property
    def is_older(self):
        return self.release < (0, 35)

    def plug_in(self):
        from rocm_moe_plugin.engines.vllm import install, register

        register()
        self.planner = install.planner
        return self

    def linear(self, name="self_attn.o_proj", n=256, k=384, weights=None, bias=False, process=True):
        """A real vLLM layer, loaded and processed. `layer.checkpoint` is what it was given."""
        from vllm.model_executor.layers.linear import ReplicatedLinear

        from testing.oracles import random_weight

        prefix = name if "layers." in name else f"model.layers.0.{name}"
        layer = ReplicatedLinear(
            k, n, bias=bias, quant_config=self.config.quant_config, prefix=prefix
        )
        layer.checkpoint = weight, scale = weights or random_weight(n, k)
        layer.weight.data.copy_(weight)
        scales = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
        scales.data.copy_(scale.view(scales.shape))
        if process:
            layer.quant_method.process_weights_after_loading(layer)
        return layer

    def entry(self, layer):
        return self.planner.report.layers[layer.prefix]


@pytest.fixture
def workspace(monkeypatch):
    """vLLM keeps the experts' output in a workspace, which the harness has on the meta device."""

    def on_the_cpu():
        from vllm.v1.worker import workspace

        monkeypatch.setattr(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))

    return on_the_cpu


@pytest.fixture
def host_times(monkeypatch):
    """Return the benchmark of layers' host times, cut to a few calls on the CPU."""
    from benchmarks import overheads

    for name, value in {"STEPS": 2, "WARM_STEPS": 0, "ROUNDS": 1, "TOKENS": 1}.items():
        monkeypatch.setattr(overheads, name, value)
    monkeypatch.setattr(overheads, "host_us", lambda sides: [0.0] * len(sides))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return lambda entrants: overheads.served_host_times(entrants, 3, torch.device("cpu"))


class _CudaOnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        on_cpu = {"device": "cpu"} if (kwargs or {}).get("device") == "cuda" else {}
        return function(*args, **(kwargs or {}) | on_cpu)


@pytest.fixture
def shared_buffer(monkeypatch):
    """vLLM fills a buffer for its fused shared experts once a process, and on a GPU."""

    def afresh_on_the_cpu():
        from vllm.model_executor.layers.fused_moe import expert_map_manager
        from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe

        def fill(**options):
            with _CudaOnTheCpu():
                rocm_aiter_moe.init_aiter_topK_meta_data(**options)

        rocm_aiter_moe.init_aiter_topK_meta_data.cache_clear()
        monkeypatch.setattr(rocm_aiter_moe, "aiter_topK_meta_data", None)
        monkeypatch.setattr(expert_map_manager, "init_aiter_topK_meta_data", fill)

    return afresh_on_the_cpu


@pytest.fixture
def aiter_experts(monkeypatch):
    """Call it to stand in for aiter's experts. It returns the batch sizes that they are given."""
    batches = []

    def run(hidden_states, w1, w2, topk_weights, topk_ids, *, quant_config, **options):
        from aiter.gemm import unshuffled

        expert_mask = options.get("expert_mask", options.get("expert_map"))  # its older name
        batches.append(len(hidden_states))
        if expert_mask is not None:
            topk_ids = (expert_mask.cumsum(0) * expert_mask - 1)[topk_ids]
        scales = quant_config.w1_scale, quant_config.w2_scale
        weights = [([unshuffled(w) for w in ws], s) for ws, s in zip((w1, w2), scales, strict=True)]
        y = oracles.experts(hidden_states, *weights, topk_weights, topk_ids, w1.dtype)
        return y.to(hidden_states.dtype)

    def stand_in():
        module = "vllm.model_executor.layers.fused_moe.experts.rocm_aiter_moe"
        monkeypatch.setattr(f"{module}.rocm_aiter_fused_experts", run)
        return batches

    return stand_in


@pytest.fixture
def rocm(pretend, tables, monkeypatch, tmp_path):
    def start(
        gpu=MI355X,
        env=AITER,
        *,
        model=None,
        quantization=FP8,
        online=None,
        tp=1,
        rank=0,
        ranks=None,
        double=None,
        plug_in=True,
        **options,
    ):
        aiter = pretend(gpu, **double or {})
        rocm_platform.start()
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.utils.torch_utils import set_default_torch_dtype

        for name, value in env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path.parent / "vllm_cache"))
        monkeypatch.setattr("vllm.plugins.plugins_loaded", True)  # `plug_in` decides when
        rocm_platform.switch_to(gpu)
        from rocm_moe_plugin.engines.vllm.install import uninstall

        uninstall()
        stack.callback(uninstall)
        ours, vllms = logging.getLogger("rocm_moe_plugin"), logging.getLogger("vllm")
        monkeypatch.setattr(ours, "parent", ours.parent)
        monkeypatch.setattr(vllms, "propagate", True)  # to pytest's caplog
        monkeypatch.setattr(vllms, "handlers", [])  # and only once
        folder = write_config(
            tmp_path / "model", model or model_config("deepseek", quantization=quantization)
        )
        # It is one of these groups' ranks, and must not communicate.
        for name, size in ({"tp": tp, "ep": tp} | (ranks or {})).items():
            group = getattr(distributed, f"get_{name}_group")()
            if size > 1:
                monkeypatch.setattr(group, "world_size", size)
                monkeypatch.setattr(group, "rank_in_group", rank)
                monkeypatch.setattr(group, "rank", rank)
                if ranks:  # vLLM asks it how tokens are exchanged
                    monkeypatch.setattr(group, "device_communicator", mock.Mock())
                options |= {"tensor_parallel_size": tp, "distributed_executor_backend": "uni"}
        defaults = {
            "max_model_len": 32,
            "max_num_batched_tokens": 32,
            "max_num_seqs": 1,
            "enforce_eager": True,
        }
        text = model and model.get("text_config", model)
        if text and not {"kv_lora_rank", "o_lora_rank"} & text.keys():
            defaults["attention_backend"] = "TRITON_ATTN"  # aiter's double has no attention
        config = EngineArgs(
            str(folder), skip_tokenizer_init=True, quantization=online, **defaults | options
        ).create_engine_config()
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(set_default_torch_dtype(config.model_config.dtype))
        stack.enter_context(torch.no_grad())
        vllm = Vllm(config, aiter)
        return vllm.plug_in() if plug_in else vllm

    with ExitStack() as stack:
        yield start
