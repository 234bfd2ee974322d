"""The plugin as a guest in real vLLM under another number, as it is and with planted changes."""

import copy
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from rocm_moe_plugin.engines import skipped_code
from rocm_moe_plugin.engines.block_site import BlockSite
from rocm_moe_plugin.engines.planner import alone
from rocm_moe_plugin.models.families import family_of
from testing.launches import triton_runs
from testing.machines import MI300X, MI355X
from testing.oracles import random_input, worst_row
from testing.racing import set_speeds
from testing.vllm_compiler import compile_layers
from testing.vllm_layers import AITER, NO_AITER, assert_answers, said, survey

from .test_block import MODELS, NAME, ROUNDING, build
from .test_norm_quant import INPUT, POST, QUERY, SAME_ARITHMETIC, Layer, gap

GUEST = AITER | {"ROCM_MOE_ENGINE_VERSION": "0.99"}
OPERATORS = "ROUTER", "LINEAR", "EXPERTS", "BLOCK"
ON_REFERENCES = GUEST | {f"ROCM_MOE_{name}": "torch" for name in OPERATORS}  # quick on a CPU
OURS_WIN = {"engine": lambda tokens: 10, "triton": lambda tokens: 5}
EXPERTS, ROUTER = f"{NAME}.experts.routed_experts", f"{NAME}.experts"


@pytest.fixture
def guest(rocm, workspace, shared_buffer, aiter_experts, monkeypatch):
    def start(
        family="minimax", speeds=OURS_WIN, newest_only=True, gpu=MI300X, env=GUEST, **options
    ):
        set_speeds(monkeypatch, speeds)
        tokens = {"max_num_batched_tokens": 1, "max_model_len": 1}
        vllm = rocm(gpu, env, model=MODELS[family], **tokens | options)
        if newest_only and vllm.release < (0, 36):
            pytest.skip("a guest lacks the workarounds for this vLLM")
        workspace()
        shared_buffer()
        aiter_experts()
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(vllm.planner, "run_check", lambda *_: None)  # tests/block has that
        monkeypatch.setattr("vllm.envs.VLLM_ROCM_USE_SKINNY_GEMM", False)  # compiled for a GPU
        return vllm

    return start


def start_up(vllm, module, gather=alone, name="mlp"):
    from rocm_moe_plugin.engines.vllm.worker import race

    blocks = survey(vllm, torch.nn.ModuleDict({name: module}), gather)
    race(vllm.planner, alone)
    for block in blocks:
        block.attach()
    return vllm.planner.report.layers


def stored(module):
    return [(p.data_ptr(), p.shape, p.stride(), p.float().tolist()) for p in module.parameters()]


def visit(vllm, module, gather=alone):
    """Start up, and return the report's layers and our launches, if the answer has not changed."""
    from vllm.forward_context import set_forward_context

    def forward():
        with set_forward_context(None, vllm.config):
            return module(x.clone())

    x, before = random_input(1, 256), stored(module)
    expected, layers = forward(), start_up(vllm, module, gather)
    with triton_runs() as launched:
        assert worst_row(forward(), expected) < ROUNDING
    assert stored(module) == before
    return layers, launched


def rename(instance):
    cls = type(instance)
    instance.__class__ = type(f"New{cls.__name__}", (cls,), {"__module__": cls.__module__})


def experts_class(module):
    return type(module.experts.routed_experts.quant_method.moe_kernel.fused_experts)


@pytest.mark.parametrize("family", ["minimax", "deepseek"])
def test_it_changes_no_parameter_and_is_right_in_any_release(family, guest):
    vllm = guest(family, newest_only=False)
    layers, launched = visit(vllm, build(vllm, family))
    assert "shuffles and repacks no weight" in vllm.planner.report.as_json()["guest"]
    if vllm.release >= (0, 36):
        assert layers[EXPERTS].layout == "bpreshuffle"
        assert layers["mlp"].backend == "triton", said(layers["mlp"])
        assert launched == ["gate_logits", "gate_up_gemv", "down_gemv"]


def test_it_patches_nothing_that_builds_or_loads_a_model(guest):
    guest()
    from rocm_moe_plugin.engines.vllm.install import applied

    targets = {patch.target for patch in applied if "environment_variables" not in patch.target}
    for_the_compiler = {"PostGradPassManager.configure", "CompilationConfig.get_compile_ranges"}
    assert targets == {"WorkerBase.__init__", *for_the_compiler}


def test_it_leaves_nothing_behind_where_it_loses(guest):
    vllm = guest("deepseek", {"engine": lambda tokens: 5, "triton": lambda tokens: 10})
    module = build(vllm, "deepseek")
    stock = experts_class(module)
    assert not visit(vllm, module)[1] and experts_class(module) is stock
    assert "_compute_routing" not in vars(module.experts.router)
    kernel = module.shared_experts.down_proj.quant_method.fp8_linear
    assert "apply_block_scaled_mm" not in vars(kernel)


def test_a_linear_is_served_on_vllms_own_weight_in_a_compiled_graph_too(guest, monkeypatch):
    vllm = guest(newest_only=False)
    layer = vllm.linear(k=512)  # whose rows vLLM pads
    rename(layer.quant_method.fp8_linear)
    entry = start_up(vllm, layer)[layer.prefix]
    assert entry.layout == "plain" and "beat NewAiter" in said(entry)
    x = random_input(1, 512)
    with triton_runs() as launched:
        assert_answers(layer, 1)
        compiled = torch.compile(layer, backend="eager", fullgraph=True)(x)[0]
    assert len(launched) == 2 and torch.equal(compiled, layer(x)[0])


def renamed(module, monkeypatch):
    experts = module.experts.routed_experts.quant_method.moe_kernel.fused_experts
    for instance in module, module.experts.router, experts:
        rename(instance)


def with_a_new_argument(module, monkeypatch):
    stock = (cls := experts_class(module)).apply
    monkeypatch.setattr(cls, "apply", lambda self, stream=None, **call: stock(self, **call))


def laid_out_plain(module, monkeypatch):
    from aiter.gemm import unshuffled

    routed = module.experts.routed_experts
    for weight in routed.w13_weight, routed.w2_weight:
        weight.data = torch.stack([*map(unshuffled, weight.data)])
    monkeypatch.setattr("aiter.gemm.unshuffled", lambda weight: weight)


def laid_out_anew(module, monkeypatch):
    laid_out_plain(module, monkeypatch)
    monkeypatch.setattr("aiter.gemm.unshuffled", lambda weight: weight.roll(16, 0))


def with_a_counter(module, monkeypatch):
    moe = sys.modules[experts_class(module).__module__]
    stock = moe.rocm_aiter_fused_experts
    experts = module.experts.routed_experts.quant_method.moe_kernel.fused_experts
    experts.load = torch.zeros(1)
    counting = lambda *call, **options: (experts.load.add_(1), stock(*call, **options))[1]  # noqa: E731
    monkeypatch.setattr(moe, "rocm_aiter_fused_experts", counting)


def recording_its_picks(module, monkeypatch):
    stock = (cls := type(module.experts.router))._select_experts

    def select(self, *call, **options):
        return picks.append(routed := stock(self, *call, **options)) or routed

    picks = []
    monkeypatch.setattr(cls, "_select_experts", select)


def doing_one_thing_more(module, monkeypatch):
    stock = type(module).forward
    monkeypatch.setattr(type(module), "forward", lambda self, x: stock(self, x).clamp(-99, 99))


def with_more_in_its_op(module, monkeypatch):
    name = "vllm.model_executor.layers.fused_moe.runner.moe_runner._moe_forward"
    monkeypatch.setattr(name, lambda x, *_: x)


@pytest.mark.parametrize(
    ("change", "layer", "outcome"),
    [
        (renamed, EXPERTS, "triton beat NewAiter"),
        (with_a_new_argument, EXPERTS, "takes stream"),
        (laid_out_plain, "mlp", "triton beat the unfused block"),
        (laid_out_anew, EXPERTS, "no layout that we read"),
        (with_a_counter, EXPERTS, "Experts.load, and ours would not"),
        (recording_its_picks, "mlp", "not code that we have read"),
        (doing_one_thing_more, "mlp", "not code that we have read"),
        (with_more_in_its_op, "mlp", "not code that we have read"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_change_ends_in_a_right_answer(change, layer, outcome, guest, monkeypatch):
    module = build(vllm := guest(), "minimax")
    change(module, monkeypatch)
    layers, _ = visit(vllm, module)
    assert outcome in said(layers[layer])


def test_a_missing_attribute_leaves_the_layer_to_vllm(guest, monkeypatch):
    module = build(vllm := guest(), "minimax")
    monkeypatch.delattr(module.experts.router, "_hash_indices_table")
    assert "_hash_indices_table" in said(start_up(vllm, module)[ROUTER])
    assert "_compute_routing" not in vars(module.experts.router)


def test_what_another_rank_refuses_is_left_to_vllm_here_too(guest):
    def with_a_rank_that_refuses(own):
        is_last = type(own).__name__ == "_Done" and EXPERTS in served_so_far()
        return [own, own._replace(refusal="planted") if is_last else own]

    def served_so_far():
        return [name for entrant in vllm.planner._entrants.values() for name in entrant.layers]

    module = build(vllm := guest(), "minimax")
    stock = experts_class(module)
    layers, launched = visit(vllm, module, with_a_rank_that_refuses)
    assert "on another rank, planted" in said(layers[EXPERTS])
    assert experts_class(module) is stock and launched == ["select_experts"]


@pytest.mark.parametrize("family", MODELS)
def test_the_newest_releases_blocks_are_the_code_that_we_have_read(family, guest):
    module = build(guest(family), family)
    from rocm_moe_plugin.engines.vllm import block, release

    site = BlockSite(None, "", module, family_of(MODELS[family]["architectures"][0]).block)
    has_shared = hasattr(module, "shared_experts")
    found = dict(skipped_code.digests(block.skipped(site, takes_shared=has_shared)))
    assert found == {name: release.READ_CODE.get(name) for name in found}


@pytest.fixture
def compiling(guest, monkeypatch):
    """`compiling(...)` is `guest(...)` for a model that vLLM compiles. It `fuses` norms itself."""

    def start(fuses=False, **how):
        passes = {"fuse_norm_quant": fuses, "fuse_act_quant": False}
        config = {"custom_ops": ["+quant_fp8"], "cudagraph_mode": "NONE", "pass_config": passes}
        vllm = guest(enforce_eager=False, compilation_config=config, **how)
        monkeypatch.setattr("vllm.compilation.counter.compilation_counter.num_models_seen", 1)
        monkeypatch.setattr("vllm.ir.op._ENABLE_TORCH_WRAP", True)
        return vllm

    return start


def with_a_norm_that_does_more(norm, monkeypatch):
    """Only to values larger than any in a trial."""
    stock = norm._forward_method

    def forward(x, residual):
        normed, total = stock(x, residual)
        return normed, total.clamp(-999, 999)

    norm._forward_method = forward


def with_a_new_argument_on_the_op(norm, monkeypatch):
    """An op cannot be defined twice, so it is our record that loses the argument."""
    from rocm_moe_plugin.engines.vllm.release import NORM_OPS

    name = "vllm_ir.fused_add_rms_norm.default"
    monkeypatch.setitem(NORM_OPS, name, NORM_OPS[name].replace(", SymInt? variance_size=None", ""))


def _with_epsilon_outside_the_root(x, x_residual, weight, epsilon, variance_size=None):
    total = x.float() + x_residual
    root = total.square().mean(-1, keepdim=True).sqrt()
    return (total / (root + epsilon) * weight).to(x.dtype), total.to(x.dtype)


def with_the_op_defined_anew(norm, monkeypatch):
    from vllm import ir

    native = ir.ops.fused_add_rms_norm.impls["native"]
    monkeypatch.setattr(native, "impl_fn", _with_epsilon_outside_the_root)


def with_another_epsilon_in_a_kernel(norm, monkeypatch):
    from vllm import ir

    kernel = copy.copy((op := ir.ops.fused_add_rms_norm).impls["native"])
    kernel.impl_fn = _with_epsilon_outside_the_root
    monkeypatch.setattr(op, "_priority_impls", [kernel])


def without_an_attribute(norm, monkeypatch):
    monkeypatch.delattr("vllm.ir.ops.rms_norm")


PLANTED_IN_NORMS = [
    (with_a_norm_that_does_more, "<locals>.forward, which is not code that we have read"),
    (with_a_new_argument_on_the_op, "does not know the signature vllm_ir::fused_add_rms_norm("),
    (with_the_op_defined_anew, "outside_the_root, which is not code that we have read"),
    (with_another_epsilon_in_a_kernel, "vLLM's RMSNorm gave another result"),
]


def decoder_layer(vllm):
    """Return MiniMax-M2's own layer, with no attention."""
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.models.minimax_m2 import MiniMaxM2DecoderLayer

    layer = MiniMaxM2DecoderLayer.__new__(MiniMaxM2DecoderLayer)
    torch.nn.Module.__init__(layer)
    layer.input_layernorm = lambda x, residual: (x, residual)
    layer.self_attn = lambda positions, hidden_states: hidden_states
    layer.post_attention_layernorm = RMSNorm(256)
    layer.post_attention_layernorm.weight.data.uniform_(0.5, 1.5)
    layer.block_sparse_moe = build(vllm, "minimax")
    return layer


def visit_layer(vllm, layer, gather=alone):
    """Start up, and return the block's entry and our launches, if the answers have not changed."""
    from vllm.forward_context import set_forward_context

    def forward():
        with set_forward_context(None, vllm.config):
            return layer(None, x.clone(), x.flip(1))

    x, before = random_input(1, 256) / 2048, stored(layer)  # so small that epsilon counts
    expected, layers = forward(), start_up(vllm, layer, gather, "layer")
    with triton_runs() as launched:
        assert max(map(worst_row, forward(), expected)) < ROUNDING
    assert stored(layer) == before
    assert layers["layer.block_sparse_moe"].backend == "torch" or vllm.release < (0, 36)
    return said(layers["layer.block_sparse_moe"]), launched


def test_the_norm_before_a_block_joins_its_gate_and_is_right_in_any_release(compiling):
    vllm = compiling(env=ON_REFERENCES, newest_only=False)
    outcome, launched = visit_layer(vllm, decoder_layer(vllm))
    if vllm.release >= (0, 36):
        assert "joins the gate's launch" in outcome and "vLLM keeps the norm" not in outcome
        assert launched == ["norm_gate"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [*PLANTED_IN_NORMS, (without_an_attribute, "has no attribute 'rms_norm'")],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_change_to_a_blocks_norm_costs_only_the_norm(change, reason, compiling, monkeypatch):
    layer = decoder_layer(vllm := compiling(env=ON_REFERENCES))
    change(layer.post_attention_layernorm, monkeypatch)
    outcome, launched = visit_layer(vllm, layer)
    assert "vLLM keeps the norm before it" in outcome and reason in outcome
    assert not launched


def test_a_layer_that_writes_to_its_norms_result_keeps_the_norm(compiling, monkeypatch):
    def forward(self, positions, x, residual):
        normed, residual = self.post_attention_layernorm(x, residual)
        return self.block_sparse_moe(normed.neg_()), residual

    layer = decoder_layer(vllm := compiling(env=ON_REFERENCES))
    monkeypatch.setattr(type(layer), "forward", forward)
    outcome, launched = visit_layer(vllm, layer)
    assert "not code that we have read" in outcome and not launched


def test_a_blocks_norm_that_another_rank_refuses_is_left_to_vllm_here_too(compiling):
    layer = decoder_layer(vllm := compiling(env=ON_REFERENCES))
    outcome, launched = visit_layer(vllm, layer, lambda v: [v, "planted" if v is True else v])
    assert "vLLM keeps the norm before it: on another rank, planted" in outcome
    assert not launched


@pytest.fixture
def dense(compiling):
    """`dense(...)` gives a guest with aiter off, and a layer whose three norms feed linears."""

    def start(**how):
        env = NO_AITER | {"ROCM_MOE_ENGINE_VERSION": "0.99"}
        vllm = compiling(gpu=MI355X, env=env, max_num_batched_tokens=4, **how)
        return vllm, Layer(vllm, sparse=False, epsilon=1e-6)

    return start


def fed_norms(vllm, layer, gather=alone):
    """Start up, and return what is said of each norm, and the widths of those the pass may take."""
    from rocm_moe_plugin.engines.vllm.norm_quant_pass import feeds

    before = stored(layer)
    entries = start_up(vllm, torch.nn.ModuleList([layer]), gather, "layers")
    assert stored(layer) == before
    outcomes = {name: said(entries[name]) for name in (INPUT, QUERY, POST)}
    return outcomes, sorted((feed.problem.n, feed.problem.hidden) for feed in feeds.values())


@pytest.mark.slow  # vLLM traces each of its patterns
def test_the_norms_before_linears_are_fused_in_place_of_vllms_generic_kernel(dense):
    vllm, layer = dense(fuses=True)
    outcomes, _ = fed_norms(vllm, layer)
    assert all(outcome.startswith("triton") for outcome in outcomes.values()), outcomes
    compiled, matches = compile_layers(vllm, layer)
    assert (matches["RMSNormQuantFusionPass"], matches["NormQuantPass"]) == (3, 3)
    assert gap(compiled, layer, tokens=4) < SAME_ARITHMETIC


@pytest.mark.parametrize(
    ("change", "reason"), PLANTED_IN_NORMS, ids=lambda value: getattr(value, "__name__", "")
)
def test_a_changed_norm_before_a_linear_is_left_to_vllm(change, reason, dense, monkeypatch):
    vllm, layer = dense()
    change(layer.post_attention_layernorm, monkeypatch)
    outcomes, fed = fed_norms(vllm, layer)
    assert outcomes[POST].startswith("engine") and reason in outcomes[POST]
    assert layer.mlp.gate_up_proj.weight.shape not in fed


def test_the_pass_leaves_an_op_with_a_new_argument_alone(dense, monkeypatch):
    def forward(x, norm_weight, weight, scale):
        normed, _ = torch.ops.vllm_ir.fused_add_rms_norm(x, x, norm_weight, 1e-6)
        plan = served_linear(linear).plan
        return torch.ops.rocm_moe.vllm_linear(normed, None, weight, scale, x.dtype, plan, False)

    def matches():
        traced = make_fx(forward, tracing_mode="fake")(*inputs)
        traced.graph.eliminate_dead_code()
        (fusion := NormQuantPass())(traced.graph)
        traced.recompile()
        assert worst_row(traced(*inputs), forward(*inputs)) < ROUNDING
        return fusion.matched_count

    vllm, layer = dense()
    from rocm_moe_plugin.engines.vllm.norm_quant_pass import NormQuantPass
    from rocm_moe_plugin.engines.vllm.served_linear import served_linear

    fed_norms(vllm, layer)
    linear = layer.mlp.gate_up_proj
    weights = layer.post_attention_layernorm.weight, linear.weight, linear.weight_scale_inv
    inputs = random_input(2, 256), *(weight.data for weight in weights)
    assert matches() == 1
    with_a_new_argument_on_the_op(None, monkeypatch)
    assert matches() == 0


def test_a_generic_kernel_with_another_epsilon_keeps_its_norms(dense):
    class WithoutEpsilon(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if str(op) == "_C.rms_norm_per_block_quant.default":
                args = *args[:4], 0.0, *args[5:]
            return op(*args, **kwargs or {})

    vllm, layer = dense(fuses=True)
    with WithoutEpsilon():
        outcomes, fed = fed_norms(vllm, layer)
    assert "rms_norm_per_block_quant.default gave another result" in outcomes[POST] and not fed


def test_our_norm_that_fails_its_check_is_left_to_vllm(dense, monkeypatch):
    vllm, layer = dense()
    fails = lambda backend, what, _: "planted" if what.startswith("norm_quant") else None  # noqa: E731
    monkeypatch.setattr(vllm.planner, "run_check", fails)
    outcomes, fed = fed_norms(vllm, layer)
    assert outcomes[POST].startswith("engine") and "planted" in outcomes[POST] and not fed


def test_a_norm_that_another_rank_refuses_takes_those_of_its_shape_along(dense):
    def with_a_rank_that_refuses(own):
        is_last = type(own).__name__ == "_Done" and QUERY in vllm.planner.report.layers
        return [own, own._replace(refusal="planted") if is_last else own]

    vllm, layer = dense()
    from rocm_moe_plugin.engines.vllm.norm_quant_pass import feeds

    second = {"mlp": layer.mlp, "post_attention_layernorm": type(layer.input_layernorm)(256)}
    model = torch.nn.ModuleList([layer, torch.nn.ModuleDict(second)])
    entries = start_up(vllm, model, with_a_rank_that_refuses, "layers")
    assert "on another rank, planted" in said(entries["layers.1.post_attention_layernorm"])
    assert "of the same shape is left to vLLM" in said(entries[POST])
    assert entries[INPUT].backend == "triton" and len(feeds) == 2
