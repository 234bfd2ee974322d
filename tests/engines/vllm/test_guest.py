"""The plugin as a guest in real vLLM under another number, as it is and with planted changes."""

import sys

import pytest
import torch

from rocm_moe_plugin.engines import skipped_code
from rocm_moe_plugin.engines.block_site import BlockSite
from rocm_moe_plugin.engines.planner import alone
from rocm_moe_plugin.models.families import family_of
from testing.launches import triton_runs
from testing.machines import MI300X
from testing.oracles import random_input, worst_row
from testing.racing import set_speeds
from testing.vllm_layers import AITER, assert_answers, said, survey

from .test_block import MODELS, NAME, ROUNDING, build

GUEST = AITER | {"ROCM_MOE_ENGINE_VERSION": "0.99"}
OURS_WIN = {"engine": lambda tokens: 10, "triton": lambda tokens: 5}
EXPERTS, ROUTER = f"{NAME}.experts.routed_experts", f"{NAME}.experts"


@pytest.fixture
def guest(rocm, workspace, shared_buffer, aiter_experts, monkeypatch):
    def start(family="minimax", speeds=OURS_WIN, newest_only=True):
        set_speeds(monkeypatch, speeds)
        tokens = {"max_num_batched_tokens": 1, "max_model_len": 1}
        vllm = rocm(MI300X, GUEST, model=MODELS[family], **tokens)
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


def start_up(vllm, module, gather=alone):
    from rocm_moe_plugin.engines.vllm.worker import race

    blocks = survey(vllm, torch.nn.ModuleDict({"mlp": module}), gather)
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
    assert targets == {"WorkerBase.__init__", "PostGradPassManager.configure"}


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
