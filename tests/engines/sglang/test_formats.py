"""Experts in each on-disk format, as SGLang's model runner loads them, against other decoders."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from rocm_moe_plugin import Activation
from testing import expert_formats, oracles
from testing.checkpoints import TINY
from testing.expert_formats import (
    CHANNEL_FP8,
    FP4_EXPERTS,
    GPT_OSS_MXFP4,
    INT4,
    PACKED_MXFP4,
    QUARK_CHANNEL_FP8,
    QUARK_MXFP4,
    int4,
)
from testing.formats import activated
from testing.machines import MI250X, MI300X, MI355X, R9700
from testing.sglang.runner import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (1, 0), reason="most are served from SGLang 1.0 on")
SIZE = replace(TINY, experts=8, top_k=2, width=128)
MOE = "model.layers.1.mlp.experts"
SILU, GPT_OSS = Activation(), Activation("swigluoai", 7.0, interleaved=True)
# Of the worst row: roundings to bf16, or to FP8 before each of the two GEMMs.
FOUR_BIT_ERROR, FP8_ERROR = 0.015, 0.08
NO_AITER = {"SGLANG_USE_AITER": ""}


@pytest.fixture
def model(checkpoint, tmp_path):
    def write(quantization, size=SIZE):
        family = "gpt-oss" if quantization is GPT_OSS_MXFP4 else "qwen"
        folder = checkpoint(family, size=size, quantization=quantization)
        if quantization is not PACKED_MXFP4:
            return folder
        tensors = load_file(folder / "model.safetensors")  # only Kimi-K3's loader renames these
        renamed = {name.removesuffix("_packed"): tensor for name, tensor in tensors.items()}
        save_file(renamed, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text((folder / "config.json").read_text())
        return tmp_path

    return write


def stored_experts(folder, count):
    """Each expert's w13, w2 and their biases, in float64."""
    tensors = load_file(folder / "model.safetensors")
    if f"{MOE}.down_proj_blocks" in tensors:
        names = [f"{MOE}.{gemm}_proj" for gemm in ("gate_up", "down")]
        decode = expert_formats.decode_mxfp4
        stacks = [decode(tensors[f"{n}_blocks"], tensors[f"{n}_scales"]) for n in names]
        stacks += [tensors[f"{name}_bias"] for name in names]
        return [[stack[expert].double() for stack in stacks] for expert in range(count)]

    def part(expert, name):
        return expert_formats.decode(tensors, f"{MOE}.{expert}.{name}_proj").double()

    return [
        (torch.cat([part(e, "gate"), part(e, "up")]), part(e, "down"), 0, 0) for e in range(count)
    ]


def expected(experts, x, weights, ids, activation, held=None):
    y = torch.zeros(x.shape, dtype=torch.float64)
    for token, slot in ((t, s) for t in range(len(x)) for s in range(2)):
        if held is None or ids[token, slot] in held:
            w13, w2, w13_bias, w2_bias = experts[ids[token, slot]]
            h = activated(x[token, None].double() @ w13.T + w13_bias, activation)
            y[token] += weights[token, slot] * (h @ w2.T + w2_bias)[0]
    return y


def error(layer, folder, activation=SILU, held=None, dtype=torch.bfloat16):
    """Of the worst row of the layer's output. `held` has the ids of this rank's experts."""
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    experts = stored_experts(folder, SIZE.experts)
    x = torch.randn(5, SIZE.hidden).to(dtype)
    weights, ids = torch.rand(5, 2), torch.tensor([[0, 5], [7, 2], [4, 1], [3, 6], [5, 4]]).int()
    right = expected(experts, x, weights, ids, activation, held)
    return oracles.worst_row(layer(x, StandardTopKOutput(weights, ids, None)), right)


def nbytes(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize(
    ("quantization", "gpu", "switches"),
    [
        pytest.param(INT4, MI300X, {}, id="Kimi-K2.5"),
        pytest.param(int4(128, actorder="weight"), R9700, NO_AITER, id="INT4 in groups of 128"),
        pytest.param(GPT_OSS_MXFP4, MI300X, {}, id="gpt-oss"),
        pytest.param(GPT_OSS_MXFP4, MI355X, {"ROCM_MOE_EXPERTS": "triton"}, id="gpt-oss, named"),
        pytest.param(FP4_EXPERTS, MI300X, {}, id="DeepSeek-V4"),
        pytest.param(FP4_EXPERTS, MI250X, NO_AITER, id="DeepSeek-V4 without aiter"),
        pytest.param(PACKED_MXFP4, R9700, NO_AITER | {"ROCM_MOE_EXPERTS": "triton"}, id="Kimi-K3"),
        pytest.param(QUARK_MXFP4, MI250X, NO_AITER, id="Quark MXFP4"),
        pytest.param(CHANNEL_FP8, MI250X, NO_AITER, id="per-channel"),
        pytest.param(QUARK_CHANNEL_FP8, MI300X, {"ROCM_MOE_EXPERTS": "triton"}, id="shuffled"),
    ],
)
def test_each_format_is_served_from_one_copy(quantization, gpu, switches, start, model):
    engine, folder = start("experts", gpu=gpu, **switches), model(quantization)
    layer = engine.load(folder).get_submodule(MOE)
    assert engine.entry(".experts").backend == "triton", engine.why(".experts")
    activation = GPT_OSS if quantization is GPT_OSS_MXFP4 else SILU
    is_fp8 = quantization in (CHANNEL_FP8, QUARK_CHANNEL_FP8)
    assert error(layer, folder, activation) < (FP8_ERROR if is_fp8 else FOUR_BIT_ERROR)
    says_16_bits = "asks for FP4 activations" in engine.why(".experts")
    assert says_16_bits == (quantization is QUARK_MXFP4)

    stored = [t for name, t in load_file(folder / "model.safetensors").items() if MOE in name]
    on_disk = sum(tensor.nbytes for tensor in stored)
    assert nbytes(layer.parameters()) < 1.1 * on_disk  # SGLang adds indices and unused biases

    scale = next(p for name, p in layer.named_parameters() if name.startswith("w2_weight_scale"))
    scale = scale.data.view(torch.uint8) if scale.element_size() == 1 else scale.data
    scale.copy_(scale.roll(1, 1))  # the control: each row takes its neighbour's scales
    assert error(layer, folder, activation) > 2 * FP8_ERROR


NAMED = {"ROCM_MOE_EXPERTS": "triton"}
KINDS = "AWQ", "ASYMMETRIC_INT4", "UNQUANTIZED", "TENSOR_FP8", "PLAIN_MXFP8", "NVFP4"


@pytest.mark.parametrize(
    ("name", "gpu", "switches", "named"),
    [
        ("AWQ", R9700, NO_AITER, "INT4 (groups of 128, zero points)"),
        ("AUTO_ROUND", MI250X, NO_AITER, "INT4 (groups of 32)"),
        ("ASYMMETRIC_INT4", MI300X, {}, "INT4 (groups of 32, zero points)"),
        ("UNQUANTIZED", R9700, NO_AITER, "16-bit"),
        ("UNQUANTIZED", MI300X, NAMED, "16-bit"),
        ("TENSOR_FP8", MI250X, NO_AITER, "per-tensor FP8"),
        ("DYNAMIC_TENSOR_FP8", MI355X, NAMED, "per-tensor FP8"),
        ("DYNAMIC_TENSOR_FP8", R9700, NO_AITER | {"SGLANG_MOE_PADDING": "1"}, "per-tensor FP8"),
        ("QUARK_TENSOR_FP8", MI355X, NO_AITER, "per-tensor FP8"),
        ("MODELOPT_FP8", MI355X, {}, "per-tensor FP8"),
        ("PLAIN_MXFP8", MI355X, NO_AITER, "MXFP8"),
        ("MODELOPT_MXFP8", MI355X, NO_AITER, "MXFP8"),
        ("NVFP4", MI355X, {}, "NVFP4"),
        ("WEIGHT_ONLY_NVFP4", R9700, NO_AITER, "NVFP4"),
    ],
)
@pytest.mark.usefixtures("loaders_gpu_ops")
def test_each_kind_of_checkpoint_is_served_as_it_is_stored(
    name, gpu, switches, named, start, model
):
    engine, folder = start("experts", gpu=gpu, **switches), model(getattr(expert_formats, name))
    layer, entry = engine.load(folder).get_submodule(MOE), engine.entry(".experts")
    assert entry.backend == "triton" and named in entry.shape, engine.why(".experts")
    assert (entry.layout == "bpreshuffle") == (switches is NAMED)
    if "SGLANG_MOE_PADDING" in switches:
        assert layer.w13_weight.shape[2] == SIZE.hidden + 128
    bound = FP8_ERROR if "FP8" in named else FOUR_BIT_ERROR
    dtype = engine.runner.model_config.dtype
    assert error(layer, folder, dtype=dtype) < bound

    last_part = (
        "qzeros",
        "weight_scale_2",
        "weight_zero_point",
        "scales",
        "weight_scale_inv",
        "weight_scale",
        "weight",
    )
    held = (getattr(layer, f"w2_{part}", torch.empty(0)).data for part in last_part)
    control = next(part for part in held if part.numel())  # each expert takes another's
    control.copy_(control.roll(1, 0))
    assert error(layer, folder, dtype=dtype) > bound


@pytest.mark.parametrize("cut", ["tp", "ep"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.usefixtures("loaders_gpu_ops")
def test_two_ranks_add_up_to_the_whole(name, cut, start, model, monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton import layer as fused
    from sglang.srt.layers.moe.token_dispatcher import standard

    parallel, folder, layers = fused.get_parallel(), model(getattr(expert_formats, name)), []
    monkeypatch.setattr(standard, "get_device", lambda: "cpu")
    for rank in range(2):
        fields = {f"moe_{cut}_size": 2, f"moe_{cut}_rank": rank}
        half = type("Half", (), fields | {"__getattr__": lambda _, name: getattr(parallel, name)})
        for module in (fused, standard):
            monkeypatch.setattr(module, "get_parallel", half)
        engine = start("experts", ROCM_MOE_EXPERTS="torch")
        layers.append(engine.load(folder).get_submodule(MOE))
        shape = {"tp": "8 experts of 256x64", "ep": "4 of 8 experts of 256x128"}[cut]
        assert engine.entry(".experts").shape.startswith(shape), engine.why(".experts")
    bound = FP8_ERROR if "FP8" in name else FOUR_BIT_ERROR
    both = lambda *inputs: sum(layer(*inputs) for layer in layers)  # noqa: E731
    assert error(both, folder, dtype=engine.runner.model_config.dtype) < bound


@pytest.mark.parametrize("name", ["AWQ", "ASYMMETRIC_INT4", "UNQUANTIZED"])
@pytest.mark.usefixtures("loaders_gpu_ops")
def test_sglangs_own_kernel_reads_the_same_bytes(name, start, model, sglangs_triton, monkeypatch):
    """In fp16, since the interpreter has no bf16."""
    folder = model(getattr(expert_formats, name))
    engine = start("experts", options={"dtype": "float16"}, ROCM_MOE_EXPERTS="torch")
    layer = engine.load(folder).get_submodule(MOE)
    monkeypatch.setattr(layer.quant_method, "apply", layer.quant_method.apply.stock)
    assert error(layer, folder, dtype=torch.float16) < FOUR_BIT_ERROR


@pytest.mark.parametrize(("name", "kind"), [("UNQUANTIZED", "gelu_tanh"), ("AUTO_ROUND", "gelu")])
def test_gelu(name, kind, start, model, experts_with):
    experts_with(activation=kind)
    engine, folder = start("experts"), model(getattr(expert_formats, name))
    layer = engine.load(folder).get_submodule(MOE)
    assert engine.entry(".experts").backend == "triton" and kind in engine.entry(".experts").shape
    assert error(layer, folder, Activation(kind)) < FOUR_BIT_ERROR < 0.05 < error(layer, folder)


def test_experts_with_no_gate(start, model, experts_with):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    experts_with(activation="relu2", is_gated=False)
    engine, folder = start("experts"), model(expert_formats.UNQUANTIZED)
    layer = engine.load(folder).get_submodule(MOE)
    assert engine.entry(".experts").backend == "triton"
    x, ids = torch.randn(1, SIZE.hidden).bfloat16(), torch.tensor([[3, -1]]).int()
    h = (x.double() @ layer.w13_weight[3].double().T).relu() ** 2
    y = layer(x, StandardTopKOutput(torch.ones(1, 2), ids, None))
    assert oracles.worst_row(y, h @ layer.w2_weight[3].double().T) < FOUR_BIT_ERROR


@pytest.mark.parametrize(
    ("arguments", "activation"),
    [
        ({"swiglu_limit": 0.5}, Activation(limit=0.5)),
        (
            {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False},
            Activation("swigluoai", limit=0.5, alpha=1.5),
        ),
        (
            {"activation": "situ", "gemm1_alpha": 0.5, "gemm1_clamp_limit": 0.75},
            Activation("situ", beta=0.5, linear_beta=0.75),
        ),
    ],
    ids=["DeepSeek-V4", "MiniMax-M3", "Kimi-K3"],
)
def test_each_models_activation(arguments, activation, start, model, experts_with):
    experts_with(**arguments)
    folder = model(PACKED_MXFP4)
    layer = start("experts", ROCM_MOE_EXPERTS="torch").load(folder).get_submodule(MOE)
    assert error(layer, folder, activation) < FOUR_BIT_ERROR < 0.3 < error(layer, folder)


@pytest.mark.parametrize("quantization", [INT4, QUARK_MXFP4], ids=["local ids", "global ids"])
def test_one_rank_of_two_under_expert_parallelism(quantization, start, model, monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton import layer as fused
    from sglang.srt.layers.moe.token_dispatcher import standard

    parallel = fused.get_parallel()

    class SecondRank:
        moe_ep_size, moe_ep_rank = 2, 1

        def __getattr__(self, name):
            return getattr(parallel, name)

    for module in (fused, standard):
        monkeypatch.setattr(module, "get_parallel", SecondRank)
    monkeypatch.setattr(standard, "get_device", lambda: "cpu")
    engine, folder = start("experts", ROCM_MOE_EXPERTS="torch"), model(quantization)
    layer = engine.load(folder).get_submodule(MOE)
    layer.dispatcher.expert_mask_gpu = torch.ones(8)  # or SGLang makes one on a GPU
    assert engine.entry(".experts").shape.startswith("4 of 8 experts")
    assert error(layer, folder, held=range(4, 8)) < FOUR_BIT_ERROR


def test_a_width_that_cuts_a_scale_block(start, checkpoint, monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton import layer as fused

    parallel, folder = fused.get_parallel(), checkpoint("qwen", size=replace(SIZE, width=384))
    layers = []
    for rank in range(2):
        half = type("Half", (), {"__getattr__": lambda _, name: getattr(parallel, name)})
        half.moe_tp_size, half.moe_tp_rank = 2, rank
        monkeypatch.setattr(fused, "get_parallel", half)
        engine = start("experts")
        layers.append(engine.load(folder).get_submodule(MOE))
        assert engine.entry(".experts").backend == "triton"
        assert "256x192" in engine.entry(".experts").shape
    assert error(lambda *inputs: sum(layer(*inputs) for layer in layers), folder) < FP8_ERROR


def test_gpt_oss_adds_its_bias_once_over_ranks_of_unequal_width(start, model, monkeypatch):
    from sglang.srt.layers.moe.fused_moe_triton import layer as fused

    parallel, folder = fused.get_parallel(), model(GPT_OSS_MXFP4, replace(SIZE, width=160))
    layers = []
    for rank in range(2):
        half = type("Half", (), {"__getattr__": lambda _, name: getattr(parallel, name)})
        half.moe_tp_size, half.moe_tp_rank = 2, rank
        monkeypatch.setattr(fused, "get_parallel", half)
        layers.append(start("experts", ROCM_MOE_EXPERTS="torch").load(folder).get_submodule(MOE))
    both = lambda *inputs: sum(layer(*inputs) for layer in layers)  # noqa: E731
    assert error(both, folder, GPT_OSS) < FOUR_BIT_ERROR


@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        (int4(16), "their INT4 groups are 16, not 32, 64 or 128"),
        (int4(actorder="group"), "their weights are in activation order"),
    ],
)
def test_other_int4_is_left_to_sglang_with_the_reason(quantization, reason, start, model):
    engine = start("experts")
    layer = engine.load(model(quantization)).get_submodule(MOE)
    assert engine.why(".experts") == f"engine; not the plugin: {reason}"
    assert layer.w2_weight_scale.is_contiguous() and "apply" not in vars(layer.quant_method)


def test_gpt_oss_loads_where_sglang_alone_refuses_it(start, model, monkeypatch):
    from sglang.srt.layers import quantization
    from sglang.srt.layers.quantization import mxfp4

    monkeypatch.setattr(mxfp4, "_is_hip", True)
    gfx942 = type("Properties", (), {"gcnArchName": "gfx942"})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gfx942)
    engine, folder = start("experts", gpu=MI300X), model(GPT_OSS_MXFP4)
    assert engine.load(folder) and engine.entry(".experts").backend == "triton"

    for hook in engine.hooks("experts"):
        monkeypatch.setattr(hook, "active", False)
    with pytest.raises(ValueError, match="gfx942 not support mxfp4"):
        engine.load(folder)
    assert "mxfp4" not in quantization.BASE_QUANTIZATION_METHODS  # the name is ours too


def test_mxfp4_is_reloaded_in_place(start, checkpoint):
    old, new = (checkpoint("qwen", seed=s, size=SIZE, quantization=FP4_EXPERTS) for s in (0, 1))
    engine = start("experts", ROCM_MOE_EXPERTS="torch")
    layer = engine.load(old).get_submodule(MOE)
    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    assert engine.updater.update_weights_from_disk(str(new), "auto")[0]
    assert error(layer, new) < FOUR_BIT_ERROR
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses


def with_scales_moved(folder, exponent, to):
    """Copy an MXFP4 checkpoint, with its down projections times a power of two."""
    tensors = load_file(folder / "model.safetensors")
    for name, scale in tensors.items():
        if ".experts." in name and "down_proj.weight_scale" in name:
            scale.view(torch.uint8).copy_(scale.view(torch.uint8).int() + exponent)
    to.mkdir()
    save_file(tensors, to / "model.safetensors")
    (to / "config.json").write_text((folder / "config.json").read_text())
    return to


@pytest.mark.parametrize("exponent", [-80, 40])
def test_mxfp4_scales_of_any_size_give_the_right_answer(exponent, start, model, tmp_path):
    folder = with_scales_moved(model(QUARK_MXFP4), exponent, tmp_path / "moved")
    engine = start("experts", gpu=MI250X, **NO_AITER)
    layer = engine.load(folder).get_submodule(MOE)
    assert engine.entry(".experts").backend == "triton"
    assert error(layer, folder) < FOUR_BIT_ERROR


def test_an_update_that_the_captured_decoder_would_misread_is_refused(start, model, tmp_path):
    engine, folder = start("experts", gpu=MI250X, **NO_AITER), model(QUARK_MXFP4)
    engine.load(folder)
    moved = with_scales_moved(folder, 40, tmp_path / "moved")
    with pytest.raises(ValueError, match="now has a scale outside"):
        engine.updater.update_weights_from_disk(str(moved), "auto")
