"""SGLang's own kernels and state are as they would be without us, in the race and after it."""

from dataclasses import replace

import pytest
import torch

from testing import oracles
from testing.checkpoints import TINY, model_config, write_checkpoint, write_config
from testing.expert_formats import INT4
from testing.machines import MI300X, MI355X
from testing.racing import set_speeds
from testing.sglang.runner import RELEASE, is_untouched

from .test_linear import O_PROJ, is_right
from .test_refusals import EVERY

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="older ones do not mark what they shuffle")
SIZE = replace(TINY, experts=8, top_k=2, width=128)
UP_TO_1 = {"engine": lambda tokens: 10.0, "triton": lambda tokens: 5.0 if tokens == 1 else 20.0}
NEVER = {"engine": lambda tokens: 1.0, "triton": lambda tokens: 20.0}


@pytest.fixture
def racing(start, monkeypatch):
    def restart(speeds, *operators, tokens=1, options=None, **how):
        set_speeds(monkeypatch, speeds)
        options = {"chunked_prefill_size": tokens} | (options or {})
        return start(*operators, options=options, ROCM_MOE_STRICT="1", **how)

    return restart


def test_sglangs_decode_gemm_sees_the_parameter_and_its_mark(racing, checkpoint, monkeypatch):
    from sglang.kernels.ops.gemm import smallm_fp8_blockscale_gfx950 as smallm

    weights = []  # returning None declines the call, as the real one does on a CPU
    monkeypatch.setattr(smallm, "try_smallm_fp8_bs_linear", lambda x, w, _: weights.append(w))
    engine, folder = racing(UP_TO_1, "linear", tokens=4, gpu=MI355X), checkpoint("minimax")
    model = engine.load(folder)
    assert weights and all(getattr(weight, "is_shuffled", False) for weight in weights)

    weights.clear()
    assert "triton beat" in engine.why("o_proj") and is_right(model, folder)  # on 3 tokens
    assert len(weights) == 1 and weights[0] is model.get_submodule(O_PROJ).weight


def test_sglangs_triton_gemm_keeps_its_bound_arguments(racing, checkpoint, monkeypatch):
    from functools import partial, wraps

    from sglang.srt.layers.quantization import fp8, fp8_utils

    @wraps(right := fp8_utils.triton_w8a8_block_fp8_linear)
    def kernel(input, weight, *rest, act_scale_ue8m0=False, **named):
        calls.append((act_scale_ue8m0, isinstance(weight, torch.nn.Parameter)))
        return right(input, weight, *rest, **named)

    calls, bound = [], partial(kernel, act_scale_ue8m0=True)
    monkeypatch.setattr(fp8, "dispatch_w8a8_block_fp8_linear", lambda *_, **__: bound)
    engine, folder = racing(UP_TO_1, "linear", tokens=4), checkpoint("minimax")
    model, raced = engine.load(folder), len(calls)
    assert is_right(model, folder) and len(calls) == raced + 1 > 1
    assert set(calls) == {(True, True)}


@pytest.mark.parametrize("gpu", [MI300X, MI355X], ids=lambda gpu: gpu.name)
def test_no_wrapper_is_left_where_sglang_wins_every_batch(gpu, racing, checkpoint):
    engine, folder = racing(NEVER, *EVERY, gpu=gpu), checkpoint("deepseek")
    model = engine.load(folder)
    assert {entry.backend for entry in engine.planner.report.layers.values()} == {"engine"}
    assert engine.planner.report.race and is_untouched(model) and is_right(model, folder)


def test_nor_a_mark_or_layout_without_aiter(racing, sglangs_triton, checkpoint, tmp_path):
    folder = checkpoint("minimax", size=SIZE)
    engine = racing(NEVER, "linear")
    model = engine.load(folder)
    assert is_untouched(model) and is_right(model, folder), engine.reasons("linear")
    engine.exporter.save_sharded_model(str(tmp_path))

    folder = write_checkpoint(tmp_path / "model", "qwen", SIZE, INT4)
    # Triton's interpreter has no bf16 product, which SGLang's kernel would ask for.
    write_config(folder, model_config("qwen", SIZE, INT4) | {"torch_dtype": "float16"})
    model = racing(NEVER, "experts", gpu=MI300X).load(folder)
    assert is_untouched(model) and all(each.is_contiguous() for each in model.parameters())


def test_a_linear_that_loses_still_reads_the_fp8_of_a_norm_that_wins(racing, checkpoint):
    engine = racing(NEVER, "linear", "norm_quant", gpu=MI300X, ROCM_MOE_NORM_QUANT="triton")
    layer = engine.load(checkpoint("minimax", size=SIZE)).get_submodule("model.layers.0")
    assert engine.entry("qkv_proj").backend == "engine"
    engine.aiter.calls.clear()
    layer.self_attn.qkv_proj(layer.input_layernorm(oracles.random_input(1, 256)))
    assert engine.aiter.calls == ["gemm_a8w8_blockscale_bpreshuffle"]  # and no quantiser


def test_eplb_records_nothing_of_the_race(racing, acts_on, checkpoint, monkeypatch):
    from sglang.srt.eplb import expert_distribution as eplb
    from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
    from sglang.srt.runtime_context import get_resources

    options = {"expert_distribution_recorder_mode": "stat"}
    options["expert_distribution_recorder_buffer_size"] = 2
    engine = racing(UP_TO_1, "router", gpu=MI300X, options=options)
    acts_on(*options)
    monkeypatch.setattr(eplb, "get_device", lambda: "cpu")
    recorder = eplb.ExpertDistributionRecorder.init_new(get_global_expert_location_metadata(), 0)
    monkeypatch.setattr(get_resources(), "expert_distribution_recorder", recorder)
    recorder.start_record()  # as --enable-eplb does, before the model loads
    model = engine.load(checkpoint("minimax"))
    counts = recorder.get_current_pass_count_buffer()
    assert "triton beat" in engine.why("topk") and counts.sum() == 0

    with recorder.with_current_layer(1):
        model.get_submodule("model.layers.1.block_sparse_moe.topk")(*[torch.randn(3, 32)] * 2)
    assert counts.sum() == 3 * TINY.top_k
