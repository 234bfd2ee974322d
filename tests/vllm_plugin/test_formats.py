"""Experts in each on-disk format, through vLLM's own models and loaders on the ROCm platform.

The right answers come from compressed-tensors' and transformers' decoders.
"""

from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file

from harness import expert_formats as formats
from harness.checkpoints import FP8, TINY, model_config, write_checkpoint
from harness.machines import MI250X, MI300X, MI355X, R9700
from harness.oracles import aligned, random_input, random_picks, worst_row
from harness.racing import set_speeds
from harness.vllm_layers import AITER, NO_AITER, said, warnings

SIZE = replace(TINY, layers=1, width=128, experts=4, top_k=2)
FEW_TOKENS = {"max_num_batched_tokens": 2, "max_model_len": 2}
# Worst rows. Four-bit experts only round to bf16; FP8 ones quantise their inputs twice.
SIXTEEN_BIT, FP8_INPUTS, GARBAGE = 0.015, 0.09, 0.3


class Served:
    """One rank's experts, loaded from a checkpoint."""

    def __init__(self, vllm, folder):
        from vllm.model_executor.model_loader.utils import initialize_model

        self.tensors = load_file(folder / "model.safetensors")
        self.model = initialize_model(vllm.config)
        (self.routed,) = (m for m in self.model.modules() if hasattr(m, "forward_modular"))

    def load(self):
        self.model.load_weights(self._as_loaded(*item) for item in self.tensors.items())
        self.routed.quant_method.process_weights_after_loading(self.routed)
        return self

    def _as_loaded(self, name, tensor):
        # DeepSeek-V4's own loader renames the experts' scales, and reads them as bytes.
        if ".experts." in name and not hasattr(self.routed, "w2_weight_scale_inv"):
            name = name.replace("scale_inv", "scale")
        if tensor.dtype == torch.float8_e8m0fnu and ".experts." in name:
            tensor = tensor.view(torch.uint8)
        return name, tensor.clone()  # older loaders zero gpt-oss's bias in place

    @property
    def entry(self):
        from rocm_moe_plugin.engines.vllm.experts_choice import report_entry

        return report_entry(self.routed)

    def __call__(self, x, weights, ids):
        return self.routed.forward_modular(x, weights, ids).double()

    def expected(self, x, weights, ids):
        rows = [
            sum(w * self._expert(e, row.double()) for w, e in zip(ws, es.tolist(), strict=True))
            for row, ws, es in zip(x, weights, ids, strict=True)
        ]
        return torch.stack(rows)

    def _expert(self, expert, x):
        prefix = "model.layers.0.mlp.experts"

        def linear(name, x):
            if f"{prefix}.{name}_blocks" not in self.tensors:
                return formats.decode(self.tensors, f"{prefix}.{expert}.{name}").double() @ x
            parts = (self.tensors[f"{prefix}.{name}_{p}"] for p in ("blocks", "scales", "bias"))
            blocks, scales, bias = (part[expert] for part in parts)
            return formats.decode_mxfp4(blocks, scales).double() @ x + bias

        if f"{prefix}.gate_up_proj_blocks" not in self.tensors:
            gate, up = linear("gate_proj", x), linear("up_proj", x)
            return linear("down_proj", gate * gate.sigmoid() * up)
        gate, up = linear("gate_up_proj", x).view(-1, 2).unbind(1)
        gate, up = gate.clamp(max=7), up.clamp(-7, 7)
        return linear("down_proj", gate * (1.702 * gate).sigmoid() * (up + 1))


@pytest.fixture
def build(rocm, workspace, tmp_path):
    def run(quantization, gpu=MI300X, env=NO_AITER, size=SIZE, declared=None, **options):
        family = "gpt-oss" if quantization is formats.GPT_OSS_MXFP4 else "qwen"
        if not (folder := tmp_path / "checkpoint").exists():
            write_checkpoint(folder, family, size, quantization)
        if quantization is formats.FP4_EXPERTS:  # vLLM's spellings, outside DeepSeek-V4 itself
            declared = quantization | dict.fromkeys(("expert_dtype", "store_dtype"), "mxfp4")
        config = model_config(family, size, declared or quantization)
        vllm = rocm(gpu, env, model=config, **FEW_TOKENS, **options)
        workspace()
        return Served(vllm, folder)

    return run


def skip_before(release, lack):
    if tuple(map(int, version("vllm").split(".")[:2])) < release:
        pytest.skip(f"this vLLM {lack}")


def inputs():
    return random_input(2, SIZE.hidden), *random_picks(2, SIZE.experts, SIZE.top_k)


@pytest.mark.parametrize(
    ("quantization", "gpu", "env", "named"),
    [
        (formats.INT4, MI300X, AITER, "INT4 (groups of 32)"),
        (formats.int4(128), MI250X, NO_AITER, "INT4 (groups of 128)"),
        (formats.GPT_OSS_MXFP4, R9700, NO_AITER, "MXFP4, swigluoai (clamped at 7.0"),
        (formats.QUARK_MXFP4, MI300X, NO_AITER, "MXFP4"),
        (formats.PACKED_MXFP4, MI355X, AITER, "MXFP4"),
        (formats.FP4_EXPERTS, MI300X, AITER, "MXFP4"),
        (formats.CHANNEL_FP8, MI300X, NO_AITER, "per-channel FP8"),
        (formats.QUARK_CHANNEL_FP8, MI355X, NO_AITER, "per-channel FP8"),
    ],
    ids=["int4", "int4-128", "gpt-oss", "quark", "packed", "v4", "channel", "quark-channel"],
)
def test_each_format_is_served_from_its_one_copy(quantization, gpu, env, named, build):
    served, call = build(quantization, gpu, env), inputs()
    created = sum(p.untyped_storage().nbytes() for p in served.routed.parameters())
    served.load()
    assert served.entry.backend == "triton" and named in served.entry.shape, said(served.entry)
    bound = FP8_INPUTS if "FP8" in named else SIXTEEN_BIT
    assert worst_row(served(*call), served.expected(*call)) < bound
    assert sum(p.untyped_storage().nbytes() for p in served.routed.parameters()) == created

    scale = served.routed.w2_weight_scale.data  # the control, and proof that no copy is read
    scale.copy_(scale.flip(1))
    assert worst_row(served(*call), served.expected(*call)) > bound


@pytest.mark.parametrize(
    ("quantization", "width", "ep", "shape"),
    [
        (formats.GPT_OSS_MXFP4, 96, False, "4 experts of 256x64"),  # ranks get 2 groups and 1
        (formats.GPT_OSS_MXFP4, 96, True, "2 of 4 experts of 256x96"),
        (formats.INT4, 64, False, "4 experts of 256x32"),
        (FP8, 384, False, "4 experts of 256x192, top-2, block FP8 (64x64)"),
    ],
    ids=["gpt-oss", "gpt-oss-ep", "int4", "cut-blocks"],
)
def test_two_ranks_add_up_to_the_whole(quantization, width, ep, shape, build):
    if quantization is FP8:
        skip_before((0, 30), "refuses to cut a scale block")
    call, total = inputs(), 0
    for rank in 0, 1:
        size = replace(SIZE, width=width)
        served = build(quantization, size=size, tp=2, rank=rank, enable_expert_parallel=ep).load()
        assert served.entry.backend == "triton" and served.entry.shape.startswith(shape)
        total += served(*call)
    bound = FP8_INPUTS if quantization is FP8 else SIXTEEN_BIT
    assert worst_row(total, served.expected(*call)) < bound


def test_exports_and_repeated_hooks_leave_four_bit_scales_right(build):
    from rocm_moe_plugin.engines.vllm.weights import unshuffled

    served, call = build(formats.INT4).load(), inputs()
    before, scale = served(*call), served.routed.w13_weight_scale
    values, where = scale.clone(), (scale.data_ptr(), scale.stride())
    assert scale.stride(1) == 1
    with unshuffled(served.model):
        assert scale.is_contiguous() and torch.equal(scale, values)
    assert (scale.data_ptr(), scale.stride()) == where  # captured graphs hold both
    served.routed.quant_method.process_weights_after_loading(served.routed)
    assert torch.equal(served(*call), before)


@pytest.mark.parametrize(
    ("quantization", "gpu"),
    [
        (formats.GPT_OSS_MXFP4, MI355X),
        (formats.GPT_OSS_MXFP4, MI300X),
        (formats.QUARK_MXFP4, MI355X),
        (formats.CHANNEL_FP8, MI300X),
    ],
)
def test_aiters_own_kernels_stay(quantization, gpu, build):
    if (quantization, gpu) == (formats.GPT_OSS_MXFP4, MI300X):
        skip_before((0, 30), "has no aiter kernel for that")
    served = build(quantization, gpu, AITER)
    assert served.entry.backend == "engine" and "runs Aiter" in said(served.entry)
    assert served.routed.quant_method.experts_cls.__name__.startswith("Aiter")


@pytest.mark.parametrize(
    ("declared", "reason"),
    [(formats.int4(16), "not 16"), (formats.int4(symmetric=False), "zero points")],
)
def test_other_int4_stays_with_vllm(declared, reason, build):
    if reason == "zero points":
        skip_before((0, 30), "refuses zero points")
    served = build(formats.INT4, declared=declared)
    assert served.entry.backend == "engine" and reason in said(served.entry)
    assert type(served.routed.quant_method).__module__.startswith("vllm.")


def test_where_vllm_has_no_kernel_a_refusal_gives_both_reasons(build):
    skip_before((0, 28), "falls back to an unfused kernel")
    with pytest.raises(NotImplementedError, match=r"No MXFP4.*Nor does.*LoRA"):
        build(formats.GPT_OSS_MXFP4, MI250X, enable_lora=True)


def test_int4_races_vllms_tuned_kernel_on_the_same_weights(build, monkeypatch):
    """vLLM's own Triton GEMM runs, in the interpreter, which has no bf16."""
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    choice = "rocm_moe_plugin.engines.vllm.experts_choice"
    build(formats.INT4)  # the platform must be in place before vLLM's layers are imported
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    from rocm_moe_plugin.engines.vllm import install
    from rocm_moe_plugin.engines.vllm.experts_choice import enter

    def silu_and_mul(_, kind, out, both):
        gate, up = both.float().chunk(2, 1)
        out.copy_(gate * gate.sigmoid() * up)
        calls.append(len(out))

    calls, stock = [], triton_moe.TritonWNA16Experts
    monkeypatch.setattr(f"{choice}.get_moe_configs", lambda *_: {})
    monkeypatch.setattr(triton_moe, "moe_align_block_size", aligned)
    monkeypatch.setattr(stock, "activation", silu_and_mul)
    monkeypatch.setattr(stock, "moe_sum", lambda _, picks, out: out.copy_(picks.sum(1)))
    served = build(formats.INT4, env=NO_AITER | {"ROCM_MOE_STRICT": "1"}, dtype="float16").load()
    assert served.entry.backend == "engine"
    enter(install.planner, "experts", served.routed)
    install.planner.race()

    x, weights, ids = inputs()
    for tokens in 1, 2:
        calls.clear()
        call = x[:tokens].half(), weights[:tokens], ids[:tokens]
        assert worst_row(served(*call), served.expected(*call)) < SIXTEEN_BIT
        assert bool(calls) == (tokens == 2)


def test_the_report_says_when_fp4_activations_stay_in_16_bits(build):
    assert "they stay in 16 bits" in said(build(formats.QUARK_MXFP4).entry)


def test_four_bit_weights_that_may_be_processed_already_stay_with_vllm(build):
    served = build(formats.INT4, load_format="sharded_state")
    assert served.entry.backend == "engine" and "--load-format sharded_state" in said(served.entry)


def test_a_scale_that_would_be_misread_is_warned_of(build, caplog):
    served = build(formats.GPT_OSS_MXFP4).load()
    assert not warnings(caplog)
    served.routed.w2_weight_scale.data[1, 2, 0] = 0xFF
    served.routed.quant_method.process_weights_after_loading(served.routed)
    assert "w2_weight_scale has a scale of NaN" in warnings(caplog)[0]
