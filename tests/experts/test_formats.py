"""`fused_experts` on every weight format, with activations and biases, against float64."""

import dataclasses

import pytest
import torch

from rocm_moe_plugin import Activation, BackendUnavailableError, fused_experts
from rocm_moe_plugin.experts.case import ExpertsCheck
from rocm_moe_plugin.experts.operator import EXPERTS
from rocm_moe_plugin.experts.problem import ExpertsProblem
from rocm_moe_plugin.formats.spec import FORMATS
from rocm_moe_plugin.planning.selection import Host
from testing.formats import FOUR_BIT, FP8, GELU, GELU_TANH, GPT_OSS, RELU2, Layer, make_weight
from testing.machines import AMD, MI300X
from testing.moe import Block
from testing.oracles import DEVICE

SITU = Activation("situ", beta=1.5, linear_beta=2)


def problem(spec, **fields):
    sizes = {"experts": 3, "hidden": 256, "width": 128, "top_k": 2} | fields
    return ExpertsProblem(**sizes, fp8="float8_e4m3fn", format=spec)


@pytest.mark.parametrize(
    ("kind", "hidden", "width", "activation", "tokens"),
    [
        ("int4_g32", 544, 96, None, 2),
        ("int4_g64", 192, 64, SITU, 70),
        ("int4_g128", 256, 128, Activation(limit=1), 3),
        ("mxfp4", 288, 160, GPT_OSS, 2),
        ("mxfp4", 96, 160, GPT_OSS, 70),
        ("nvfp4", 144, 48, Activation("situ", beta=1.5), 2),
        ("plain", 384, 192, None, 2),  # the up rows start inside a scale block
        ("plain", 192, 128, GPT_OSS, 40),
        ("bpreshuffle", 256, 128, Activation(limit=1), 2),
        ("fp8_block64", 256, 192, None, 2),
        ("fp8_block32", 288, 96, None, 2),
        ("fp8_block32", 256, 160, None, 70),
        ("fp8_channel", 200, 72, Activation("swigluoai", alpha=1.3), 2),
        ("fp8_channel_shuffled", 384, 192, None, 2),
        ("fp8_channel_shuffled", 160, 96, GPT_OSS, 40),
        ("fp8_tensor", 200, 72, GELU, 2),
        ("mxfp8", 352, 96, GELU_TANH, 2),
        ("mxfp8", 256, 160, RELU2, 70),
        ("int4_g32_zero", 544, 96, GPT_OSS, 2),
        ("int4_g128_zero", 256, 128, GELU, 70),
        ("int4_g64_zero", 1024, 64, RELU2, 2),
        ("plain", 768, 192, RELU2, 2),
        ("16-bit", 300, 75, RELU2, 70),
        ("16-bit_padded", 1024, 72, GELU_TANH, 2),
        ("16-bit_shuffled", 288, 160, GPT_OSS, 2),
    ],
    ids=str,
)
def test_formats_sizes_and_activations(kind, hidden, width, activation, tokens):
    layer = Layer(kind, 3, hidden, width, activation, bias=activation in (GPT_OSS, RELU2))
    layer.check(tokens)
    layer.check(tokens, backend="torch")


@pytest.mark.parametrize("kind", ["int4_g32", "int4_g32_zero", "mxfp4", "16-bit"])
def test_fp16(kind):
    Layer(kind, dtype=torch.float16).check(2)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("int4_g128", "mxfp4"),
        ("plain", "int4_g32"),
        ("mxfp4", "fp8_channel"),
        ("16-bit", "mxfp8"),
        ("plain", "16-bit"),
    ],
)
def test_the_two_weights_may_differ_in_format(first, second):
    layer = Layer(first)
    layer.w2 = make_weight(second, 4, 256, 128)[0]
    inputs = layer.inputs(2)
    y, right = layer(*inputs).float(), layer(*inputs, backend="torch").float()
    assert ((y - right).norm(dim=1) < 0.012 * right.norm(dim=1)).all()


@pytest.mark.parametrize("kind", ["int4_g32_zero", "mxfp4", "fp8_channel", "16-bit"])
def test_it_compiles_as_one_graph_with_parameters_as_inputs(kind):
    layer = Layer(kind, 2, 128, 64, GPT_OSS, bias=True)
    layer.options["w2_bias"] = torch.nn.Parameter(layer.options["w2_bias"])
    x, weights, ids = layer.inputs(1)
    inputs = x.requires_grad_(), weights.requires_grad_(), ids
    torch.compiler.reset()
    compiled = torch.compile(layer.__call__, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), layer(*inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": lambda x: x.float()}, TypeError, "got torch.float32"),
        ({"activation": lambda _: "silu"}, TypeError, "an Activation; got 'silu'"),
        ({"w13_bias": lambda b: b[:, :8]}, ValueError, r"\(4, 256\); got \(4, 8\)"),
        ({"w2_bias": lambda b: b.int()}, TypeError, "w2_bias.*got torch.int32"),
        ({"w2": lambda w: w.expert(0)}, ValueError, r"\(4, 256, 128\); got \(256, 128\)"),
    ],
)
def test_bad_arguments(change, error, message):
    layer = Layer("mxfp4", bias=True)
    arguments = dict(zip(("x", "topk_weights", "topk_ids"), layer.inputs(1), strict=True))
    arguments |= layer.options | {"w13": layer.w13, "w2": layer.w2}
    with pytest.raises(error, match=message):
        fused_experts(**arguments | {name: f(arguments[name]) for name, f in change.items()})


@pytest.mark.parametrize("kind", [*FOUR_BIT, *FP8])
def test_a_hand_built_weight_whose_scales_do_not_fit_is_refused(kind):
    layer = Layer(kind)
    layer.w2 = dataclasses.replace(layer.w2, scale=layer.w2.scale[:3])
    with pytest.raises(ValueError, match=r"w2.scale must have shape \(4, .*got \(3, "):
        layer(*layer.inputs(1))


@pytest.mark.parametrize("tokens", [1, 17], ids=["GEMV", "tiles"])
def test_gate_and_up_may_have_a_global_scale_each(tokens):
    block = Block("nvfp4", experts=3, width=48, activation=Activation(limit=1))
    layer, ratio = block.routed, torch.tensor([1, 3], device=DEVICE)
    layer.w13 = dataclasses.replace(layer.w13, global_scale=layer.w13.global_scale[:, None] * ratio)
    layer._w13[:, 48:] *= 3
    block.check(tokens)
    block.check(tokens, backend="torch")
    layer.w2 = dataclasses.replace(layer.w2, global_scale=layer.w13.global_scale)
    with pytest.raises(ValueError, match="w2 has no gate and up rows"):
        block.check(tokens)


def test_16_bit_weights_must_have_the_type_of_x():
    layer = Layer("16-bit", dtype=torch.float16)
    x, *picks = layer.inputs(1)
    with pytest.raises(TypeError, match=r"one of torch.float16; got torch.bfloat16"):
        layer(x.bfloat16(), *picks)


def test_an_ungated_activation_takes_no_gate():
    layer = Layer("16-bit")
    with pytest.raises(ValueError, match=r"w2 must have shape \(4, 256, 256\); got \(4, 256, 128"):
        layer(*layer.inputs(1), activation=RELU2)
    with pytest.raises(ValueError, match="interleaved=True needs a gate, which kind='relu2'"):
        Activation("relu2", interleaved=True)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(("activation", "right"), [(GELU, -0.00405), (GELU_TANH, -0.00364)])
def test_the_two_gelus_are_told_apart(activation, right, backend):
    one = torch.ones(1, 1, 1, dtype=torch.float16, device=DEVICE)
    w13, ids = one.new_tensor([[[-3], [1]]]), torch.zeros(1, 1, dtype=torch.int32, device=DEVICE)
    y = fused_experts(one[0], w13, one, one[0], ids, activation=activation, backend=backend)
    assert y.item() == pytest.approx(right, abs=1e-5)


def test_a_weight_that_aiter_shuffled_is_not_read_as_plain():
    layer = Layer("fp8_channel")
    layer.w13.data.is_shuffled = True
    with pytest.raises(ValueError, match=r"w13.data.is_shuffled is True"):
        layer(*layer.inputs(1))


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("mxfp4", {}, "not MXFP4"),
        ("bpreshuffle", {"activation": Activation(limit=7)}, r"not silu \(clamped at 7.0\)"),
        ("bpreshuffle", {"bias": True}, "not biases"),
    ],
)
def test_aiter_is_not_given_what_its_call_would_ignore(kind, options, reason, pretend):
    pretend(MI300X)
    layer = Layer(kind, **options)
    with pytest.raises(BackendUnavailableError, match=reason):
        layer(*layer.inputs(80), backend="aiter")


@pytest.mark.parametrize("spec", FORMATS.values(), ids=str)
def test_the_self_check_passes_the_kernel_and_fails_one_with_no_clamp_or_bias(spec):
    p = problem(spec, activation=Activation(limit=10), has_bias=True)
    check = ExpertsCheck(p, torch.device(DEVICE), spec.layouts[-1])
    assert check.fault("triton", 2) is None
    for options in check.biases, {"activation": p.activation}:

        def run(x, *picks, options=options):
            return fused_experts(x, *check.weights, *picks, **options, backend="torch")

        assert "off by" in check.judge(run, 13)


@pytest.mark.parametrize("name", ["16-bit", "fp8_block", "int4_g32_zero"])
def test_the_self_check_knows_an_expert_with_no_gate(name):
    check = ExpertsCheck(
        problem(FORMATS[name], activation=RELU2, has_bias=True), torch.device(DEVICE)
    )
    assert check.weights[0].shape == (3, 128, 256) and check.fault("triton", 2) is None


@pytest.mark.parametrize("spec", FORMATS.values(), ids=str)
def test_the_rule_gives_launches_that_tuning_accepts(spec):
    for gpu in AMD.values():
        for hidden, width in (7168, 256), (2944, 2944):
            p = problem(spec, experts=128, hidden=hidden, width=width, top_k=8)
            for tokens in (span[-1] for span in EXPERTS.checks.spans(p)):
                (launch,) = EXPERTS.checks.rule_launches(p, "plain", tokens, gpu)
                assert EXPERTS.search.fits(launch, tokens, p), (gpu, tokens, launch)
                assert EXPERTS.search.nearby_launches(launch, tokens, p, gpu)


@pytest.mark.parametrize("name", ["fp8_block", "mxfp4", "16-bit"])
@pytest.mark.parametrize("gpu", AMD.values(), ids=str)
def test_a_rank_with_few_of_the_experts_starts_no_programs_for_other_ranks_picks(gpu, name):
    def tiles(experts):
        p = problem(FORMATS[name], experts=experts, global_experts=256, width=2048, top_k=8)
        (launch,) = EXPERTS.checks.rule_launches(p, "plain", 16, gpu)
        assert EXPERTS.search.fits(launch, 16, p)
        return launch.tiles(16 * 8, experts)

    assert tiles(256) == 16 * 8 and tiles(16) <= 2 * 16


def test_sizes_that_the_format_cannot_have_are_refused_with_the_value():
    host = Host.assumed(MI300X)
    cut = problem(FORMATS["int4_g128"], width=192)
    assert "192 cuts a scale group" in EXPERTS.refusal("triton", cut, "plain", host)
    cut = problem(FORMATS["fp8_block"], width=192)
    assert EXPERTS.refusal("triton", cut, "plain", host) is None
    assert "192 cannot be shuffled" in EXPERTS.refusal("triton", cut, "bpreshuffle", host)
