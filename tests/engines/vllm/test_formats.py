"""Experts in each on-disk format, through vLLM's own models and loaders on the ROCm platform.

The right answers come from compressed-tensors' and transformers' decoders.
"""

from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from testing import expert_formats as formats
from testing.checkpoints import FP8, TINY, model_config, write_checkpoint
from testing.machines import MI250X, MI300X, MI355X, R9700
from testing.oracles import aligned, random_input, random_picks, worst_row
from testing.racing import set_speeds
from testing.vllm_layers import AITER, NO_AITER, said

SIZE = replace(TINY, layers=1, width=128, experts=4, top_k=2)
OTHER_KINDS = "GPTQ", "ASYMMETRIC_INT4", "UNQUANTIZED", "TENSOR_FP8", "MXFP8", "NVFP4"
OURS = NO_AITER | {"ROCM_MOE_EXPERTS": "triton"}  # or vLLM's Triton kernels keep gpt-oss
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
def build(rocm, workspace, tmp_path, monkeypatch):
    def run(quantization, gpu=MI300X, env=NO_AITER, size=SIZE, declared=None, **options):
        if quantization in (formats.AUTO_ROUND, formats.ASYMMETRIC_INT4, formats.QUARK_MXFP8):
            skip_before((0, 36), "may not load such a checkpoint on ROCm")
        family = "gpt-oss" if quantization is formats.GPT_OSS_MXFP4 else "qwen"
        if not (folder := tmp_path / "checkpoint").exists():
            write_checkpoint(folder, family, size, quantization)
        if quantization is formats.FP4_EXPERTS:  # vLLM's spellings, outside DeepSeek-V4 itself
            declared = quantization | dict.fromkeys(("expert_dtype", "store_dtype"), "mxfp4")
        config = model_config(family, size, declared or quantization)
        vllm = rocm(gpu, env, model=config, **FEW_TOKENS, **options)
        workspace()
        from vllm.distributed import get_tp_group

        monkeypatch.setattr(get_tp_group(), "device", "cpu")  # where AWQ's loader repacks
        fp8 = getattr(torch, gpu.fp8)  # vLLM's GPU op brings gate and up to one scale
        monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", lambda x, s: ((x / s).to(fp8), s))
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
        (formats.GPT_OSS_MXFP4, R9700, OURS, "MXFP4, swigluoai (clamped at 7.0"),
        (formats.QUARK_MXFP4, MI300X, NO_AITER, "MXFP4"),
        (formats.PACKED_MXFP4, MI355X, NO_AITER, "MXFP4"),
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


NAMED = AITER | {"ROCM_MOE_EXPERTS": "triton"}


@pytest.mark.parametrize(
    ("name", "gpu", "env", "dtype", "named"),
    [
        ("AWQ", R9700, NO_AITER, "float16", "INT4 (groups of 128, zero points)"),
        ("GPTQ", MI300X, AITER, "bfloat16", "INT4 (groups of 64)"),
        ("AUTO_ROUND", MI250X, NO_AITER, "bfloat16", "INT4 (groups of 32)"),
        ("ASYMMETRIC_INT4", MI300X, AITER, "bfloat16", "INT4 (groups of 32, zero points)"),
        ("UNQUANTIZED", R9700, NO_AITER, "float16", "16-bit"),
        ("UNQUANTIZED", MI300X, NAMED, "bfloat16", "16-bit"),
        ("TENSOR_FP8", MI250X, NO_AITER, "bfloat16", "per-tensor FP8"),
        ("DYNAMIC_TENSOR_FP8", MI355X, NO_AITER, "bfloat16", "per-tensor FP8"),
        ("QUARK_TENSOR_FP8", MI300X, NO_AITER, "bfloat16", "per-tensor FP8"),
        ("MODELOPT_FP8", MI355X, NO_AITER, "bfloat16", "per-tensor FP8"),
        ("MXFP8", MI355X, NO_AITER, "bfloat16", "MXFP8"),
        ("QUARK_MXFP8", R9700, NO_AITER, "bfloat16", "MXFP8"),
        (
            "MODELOPT_MXFP8",
            MI300X,
            NO_AITER | {"VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD": "0"},
            "bfloat16",
            "MXFP8",
        ),
        ("NVFP4", MI355X, AITER, "bfloat16", "NVFP4"),
        ("WEIGHT_ONLY_NVFP4", R9700, NO_AITER, "bfloat16", "NVFP4"),
        ("MODELOPT_NVFP4", MI300X, NO_AITER, "bfloat16", "NVFP4"),
    ],
)
def test_each_kind_of_checkpoint_is_served_as_it_is_stored(name, gpu, env, dtype, named, build):
    served = build(getattr(formats, name), gpu, env, dtype=dtype).load()
    (x, *picks), routed = inputs(), served.routed
    call = x.to(getattr(torch, dtype)), *picks
    assert served.entry.backend == "triton" and named in served.entry.shape, said(served.entry)
    assert (served.entry.layout == "bpreshuffle") == (env is NAMED)
    bound = FP8_INPUTS if "FP8" in named else SIXTEEN_BIT
    assert worst_row(served(*call), served.expected(*call)) < bound
    on_disk = sum(tensor.nbytes for key, tensor in served.tensors.items() if ".experts." in key)
    assert sum(p.nbytes for p in routed.parameters()) < 1.01 * on_disk

    last_part = "qzeros", "weight_zero_point", "weight_scale_2", "scales", "weight_scale", "weight"
    held = (getattr(routed, f"w2_{part}", torch.empty(0)).data for part in last_part)
    control = next(part for part in held if part.numel())  # each expert takes another's
    control = control.view(torch.uint8) if control.itemsize == 1 else control
    control.copy_(control.roll(1, 0))
    assert worst_row(served(*call), served.expected(*call)) > bound


def test_mxfp8_that_vllm_expands_to_bf16_stays_with_it(build):
    served = build(formats.MODELOPT_MXFP8, MI300X, NO_AITER).load()
    assert served.entry.backend == "engine" and "expands them to bf16" in said(served.entry)
    assert served.routed.w2_weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("quantization", "width", "ep", "shape"),
    [
        (formats.GPT_OSS_MXFP4, 96, False, "4 experts of 256x64"),  # ranks get 2 groups and 1
        (formats.GPT_OSS_MXFP4, 96, True, "2 of 4 experts of 256x96"),
        (formats.INT4, 64, False, "4 experts of 256x32"),
        (FP8, 384, False, "4 experts of 256x192, top-2, block FP8 (64x64)"),
        (formats.AWQ, 128, False, "4 experts of 256x64, top-2, INT4 (groups of 64, zero"),
        (formats.AWQ, 128, True, "2 of 4 experts of 256x128, top-2, INT4 (groups of 128, zero"),
        *(
            pytest.param(getattr(formats, name), 128, ep, shape, marks=pytest.mark.slow)
            for name in OTHER_KINDS
            for ep, shape in ((False, "4 experts of 256x64"), (True, "2 of 4 experts of 256x128"))
        ),
    ],
    ids=[
        "gpt-oss",
        "gpt-oss-ep",
        "int4",
        "cut-blocks",
        "awq",
        "awq-ep",
        *(name + ep for name in OTHER_KINDS for ep in ("", "-ep")),
    ],
)
def test_two_ranks_add_up_to_the_whole(quantization, width, ep, shape, build):
    if quantization is FP8:
        skip_before((0, 30), "refuses to cut a scale block")
    call, total = inputs(), 0
    for rank in 0, 1:
        size = replace(SIZE, width=width)
        env = OURS if quantization is formats.GPT_OSS_MXFP4 else NO_AITER
        options = {"size": size, "tp": 2, "rank": rank, "enable_expert_parallel": ep}
        served = build(quantization, env=env, **options).load()
        assert served.entry.backend == "triton" and served.entry.shape.startswith(shape)
        total += served(*call)
    bound = FP8_INPUTS if "FP8" in served.entry.shape else SIXTEEN_BIT
    assert worst_row(total, served.expected(*call)) < bound


@pytest.mark.parametrize(("name", "width"), [("TENSOR_FP8", 128), ("UNQUANTIZED", 96)])
def test_beside_aiter_ours_read_its_shuffled_and_padded_bytes(name, width, build, monkeypatch):
    from rocm_moe_plugin.engines.planner import PLANS

    skip_before((0, 36), "may not pad for aiter")
    set_speeds(monkeypatch, {})
    served = build(getattr(formats, name), MI300X, AITER, replace(SIZE, width=width)).load()
    key, call = served.routed.moe_config.rocm_moe_decision.key, inputs()
    assert served.entry.backend == "engine" and "256x128" in served.entry.shape
    assert (PLANS[key].layout, PLANS[key].contenders) == ("bpreshuffle", ("triton",))
    PLANS[key] = replace(PLANS[key], backend="triton", steps=())  # as if it had won
    bound = FP8_INPUTS if "FP8" in name else SIXTEEN_BIT
    assert worst_row(served(*call), served.expected(*call)) < bound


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


def test_other_int4_stays_with_vllm(build):
    served = build(formats.INT4, declared=formats.int4(16))
    assert served.entry.backend == "engine" and "not 16" in said(served.entry)
    assert type(served.routed.quant_method).__module__.startswith("vllm.")


def test_where_vllm_has_no_kernel_a_refusal_gives_both_reasons(build):
    skip_before((0, 28), "falls back to an unfused kernel")
    with pytest.raises(NotImplementedError, match=r"No MXFP4.*Nor does.*LoRA"):
        build(formats.GPT_OSS_MXFP4, MI250X, enable_lora=True)


@pytest.mark.parametrize(
    "name",
    [
        "INT4",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("AWQ", "ASYMMETRIC_INT4", "UNQUANTIZED")
        ),
    ],
)
def test_it_races_vllms_tuned_kernel_on_the_same_weights(name, build, monkeypatch):
    """vLLM's own Triton GEMM runs, in the interpreter, which has no bf16."""
    set_speeds(monkeypatch, {"engine": lambda tokens: 10, "triton": lambda tokens: 6 * tokens})
    choice = "rocm_moe_plugin.engines.vllm.experts_choice"
    build(quantization := getattr(formats, name))  # the platform comes before vLLM's layers
    from vllm.model_executor.layers.fused_moe import fused_moe
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    from rocm_moe_plugin.engines.vllm import install
    from rocm_moe_plugin.engines.vllm.loaded_experts import enter

    def silu_and_mul(_, kind, out, both):
        gate, up = both.float().chunk(2, 1)
        out.copy_(gate * gate.sigmoid() * up)
        calls.append(len(out))

    calls, stock = [], triton_moe.TritonWNA16Experts if quantization else triton_moe.TritonExperts
    monkeypatch.setattr(f"{choice}.get_moe_configs", lambda *_: {})
    monkeypatch.setattr(triton_moe, "moe_align_block_size", aligned)
    monkeypatch.setattr(fused_moe, "moe_align_block_size", aligned)
    monkeypatch.setattr(stock, "activation", silu_and_mul)
    monkeypatch.setattr(stock, "moe_sum", lambda _, picks, out, *ids: out.copy_(picks.sum(1)))
    served = build(quantization, env=NO_AITER | {"ROCM_MOE_STRICT": "1"}, dtype="float16").load()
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


@pytest.mark.parametrize("exponent", [-80, 40])
def test_mxfp4_scales_of_any_size_give_the_right_answer(exponent, build):
    served, call = build(formats.PACKED_MXFP4), inputs()
    for name, scale in served.tensors.items():
        if name.endswith("down_proj.weight_scale"):
            scale.copy_(scale.int() + exponent)
    assert worst_row(served.load()(*call), served.expected(*call)) < SIXTEEN_BIT


def test_a_reload_that_the_captured_decoder_would_misread_is_refused(build):
    from rocm_moe_plugin.engines.vllm import install

    served = build(formats.PACKED_MXFP4).load()
    install.planner.publish(log=False)
    served.routed.w2_weight_scale.data[1, 2, 0] = 127 + 40
    with pytest.raises(ValueError, match="w2_weight_scale now has a scale outside"):
        served.routed.quant_method.process_weights_after_loading(served.routed)


def test_compressed_tensors_mxfp4_goes_to_aiter_where_vllm_gives_it_that(build):
    skip_before((0, 36), "emulates it")
    assert "runs Aiter" in said(build(formats.PACKED_MXFP4, MI355X, AITER).entry)


def test_strix_halo_keeps_vllms_hip_kernel(build, monkeypatch):
    skip_before((0, 36), "has no such kernel")
    build(formats.INT4)  # the platform must be in place before vLLM's layers are imported
    module = "vllm.model_executor.layers.fused_moe.experts.rdna_hybrid_w4a16_moe"
    monkeypatch.setattr(f"{module}.rdna_hybrid_w4a16_moe_kernel_available", lambda: True)
    entry = build(formats.int4(128), replace(R9700, arch="gfx1151")).entry
    assert entry.backend == "engine" and "runs RDNAHybridW4A16Experts" in said(entry)


def test_a_model_that_wants_each_picks_result_gets_it_from_mxfp4_experts(build):
    skip_before((0, 36), "has no route-major output")
    served, call = build(formats.PACKED_MXFP4).load(), inputs()

    def weigh_twice(results, out):
        rows = results.gemm2_permuted[results.expanded_idx_to_permuted_idx]
        out.copy_((2 * rows * results.expert_weights[..., None]).sum(1))

    served.routed.quant_method.moe_kernel.fused_experts.post_gemm2_hook = weigh_twice
    assert worst_row(served(*call), 2 * served.expected(*call)) < SIXTEEN_BIT


@pytest.mark.parametrize("linear", ["auto", "off"])
def test_a_direct_reload_may_leave_four_bit_experts_out(linear, build):
    skip_before((0, 36), "reloads directly only from a weight transfer")
    env = NO_AITER | {"VLLM_RELOAD_MODE": "direct", "ROCM_MOE_LINEAR": linear}
    served, call = build(formats.INT4, env=env), inputs()
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader import reload, utils

    holder, rest = torch.nn.Sequential(served.routed), (torch.device("cpu"),)
    config = get_current_vllm_config().model_config
    served.model.load_weights(served._as_loaded(*item) for item in served.tensors.items())
    utils.process_weights_after_loading(holder, config, *rest)
    reload.start_reload(holder)
    reload.finish_reload(holder, config, *rest)
    assert worst_row(served(*call), served.expected(*call)) < SIXTEEN_BIT


def exporter(served, action, write):
    from rocm_moe_plugin.engines.vllm.worker import _on_plain_weights

    write.__name__ = action
    return _on_plain_weights(SimpleNamespace(get_model=lambda: served.model), write)


@pytest.mark.parametrize("plugin", ["auto", "off"])
def test_exported_int4_experts_load_again_as_the_checkpoint_does(plugin, build, tmp_path):
    skip_before((0, 31), "loads them transposed, so the export is refused")
    served = build(formats.INT4).load()
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    def save():
        get_model_loader(replace(config.load_config, load_format="sharded_state")).save_model(
            served.model, config.model_config.model
        )

    config = get_current_vllm_config()
    exporter(served, "save_sharded_state", save)()
    original = build(formats.INT4, env=NO_AITER | {"ROCM_MOE_EXPERTS": "off"}).load()
    env = NO_AITER | {"ROCM_MOE_EXPERTS": plugin}
    again, config = (
        build(formats.INT4, env=env, load_format="sharded_state"),
        get_current_vllm_config(),
    )
    get_model_loader(config.load_config).load_weights(again.model, config.model_config)
    again.routed.quant_method.process_weights_after_loading(again.routed)
    torch.testing.assert_close(
        again.routed.state_dict(), original.routed.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("quantization", "action"),
    [
        (formats.GPT_OSS_MXFP4, "save_sharded_state"),
        (formats.GPT_OSS_MXFP4, "save_tensorized_model"),
        (formats.INT4, "save_tensorized_model"),
        (formats.INT4, "reload_weights"),
    ],
)
def test_a_copy_that_vllm_would_misread_is_refused_before_it_starts(quantization, action, build):
    written = []
    copy = exporter(build(quantization, env=OURS).load(), action, lambda **_: written.append(1))
    with pytest.raises(RuntimeError, match=f"refuses {action}.*ROCM_MOE_EXPERTS=off"):
        copy(is_checkpoint_format=False)
    assert not written
