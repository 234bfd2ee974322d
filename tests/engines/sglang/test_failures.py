"""A name that SGLang has changed, or an exception, leaves layers to SGLang and no rank waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import sglang
import torch

from rocm_moe_plugin.engines.planner import Planner, StrictModeError
from rocm_moe_plugin.settings import Settings
from testing import oracles
from testing.checkpoints import TINY
from testing.expert_formats import FP4_EXPERTS, INT4
from testing.machines import MI355X
from testing.sglang.runner import RELEASE, is_untouched

from .test_linear import O_PROJ, is_right
from .test_refusals import EVERY, SIZE, refused

newest = pytest.mark.skipif(RELEASE < (1, 0), reason="older releases lack it")
RAISED = "engine; not the plugin: planning it raised KeyError('planted')"
ENDINGS = {
    "router": "topk",
    "linear": "o_proj",
    "experts": ".experts",
    "block": "block_sparse_moe",
    "norm_quant": "input_layernorm",
}


class Without:
    """One of SGLang's objects, after a release has renamed an attribute."""

    def __init__(self, original, name):
        vars(self).update(_original=original, _renamed=name)

    def __getattr__(self, name):
        if name == self._renamed:
            raise AttributeError(name)
        return getattr(self._original, name)


@pytest.fixture
def rename_option(monkeypatch):
    """Hide a server option from all but SGLang, which would know its new name."""
    from rocm_moe_plugin.engines.sglang import server_facts

    def rename(name):
        options = server_facts._options
        monkeypatch.setattr(server_facts, "_options", lambda r: Without(options(r), name))

    return rename


def raise_once(monkeypatch, owner, name, when=lambda *_: True):
    right, raised = getattr(owner, name), []

    def call(*args, **kwargs):
        if not raised and when(*args):
            raised.append(True)
            raise KeyError("planted")
        return right(*args, **kwargs)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("enable_deterministic_inference", EVERY),
        ("elastic_ep_backend", EVERY),
        ("enable_lora", ("experts", "block")),
        ("fp8_gemm_runner_backend", ("linear",)),
        ("chunked_prefill_size", ("router", "linear", "experts", "norm_quant")),
    ],
)
def test_a_renamed_option_is_not_taken_for_off(
    name, operators, start, checkpoint, rename_option, caplog
):
    rename_option(name)
    engine, folder = start(*EVERY), checkpoint("minimax", size=SIZE)
    engine.load(folder)
    reason = f"SGLang {sglang.__version__} has no {name}"
    assert [each for each in EVERY if refused(engine, each, reason)] == list(operators)
    assert reason in caplog.text
    with pytest.raises(StrictModeError, match=f"has no {name}"):
        start(*EVERY, ROCM_MOE_STRICT="1").load(folder)


@newest
@pytest.mark.parametrize(("stated", "backend"), [("0.5.22", "triton"), ("0.5.23", "engine")])
def test_only_a_release_that_predates_an_option_may_lack_it(
    stated, backend, start, checkpoint, rename_option
):
    rename_option("enable_amd_monokernel")
    engine = start("linear", ROCM_MOE_ENGINE_VERSION=stated)
    engine.load(checkpoint("minimax", size=SIZE))
    assert engine.entry("o_proj").backend == backend


def test_this_release_has_each_name_that_it_is_said_to_have():
    from rocm_moe_plugin.engines.sglang import compat

    missing = {name for first, names in compat._ADDED.items() if first <= RELEASE for name in names}
    for path in Path(sglang.__path__[0], "srt").rglob("*.py"):
        source = path.read_text()
        missing = {name for name in missing if name not in source}
    assert not missing


@newest
@pytest.mark.parametrize(
    ("operator", "module", "function", "name"),
    [
        ("experts", "expert_formats", "activation_of", "swiglu_limit"),
        ("experts", "expert_formats", "activation_of", "no_combine"),
        ("experts", "expert_formats", "activation_of", "gemm1_beta"),
        ("router", "compat", "shared_slots", "num_shared_topk_slots"),
    ],
)
def test_nor_is_a_renamed_setting_of_a_layer(
    operator, module, function, name, start, checkpoint, monkeypatch
):
    from rocm_moe_plugin.engines import sglang as adapter

    engine, owner = start(operator), getattr(adapter, module)
    right = getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda config: right(Without(config, name)))
    assert is_untouched(engine.load(checkpoint("minimax", size=SIZE)))
    assert refused(engine, operator, f"has no {name}")


@newest
@pytest.mark.parametrize(
    "target",
    [
        "sglang.srt.environ.Envs.SGLANG_OPT_USE_JIT_KERNEL_GROUPED_TOPK",
        "sglang.srt.layers.moe.topk.has_per_rank_fused_shared_slots",
    ],
)
def test_nor_a_renamed_variable_or_function(target, start, checkpoint, monkeypatch):
    engine = start("router")
    monkeypatch.delattr(target)
    engine.load(checkpoint("minimax", size=SIZE))
    assert refused(engine, "router", f"has no {target.rpartition('.')[2]}")


def test_nor_a_parameter_of_the_experts_that_we_do_not_know(start, checkpoint, monkeypatch):
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod

    def with_a_renamed_bias(method, layer):
        layer.w13_bias = torch.nn.Parameter(torch.ones(8, 256), requires_grad=False)

    monkeypatch.setattr(Fp8MoEMethod, "process_weights_after_loading", with_a_renamed_bias)
    engine = start("experts")
    engine.load(checkpoint("minimax", size=SIZE))
    assert refused(engine, "experts", "they have a w13_bias, which the plugin does not read")


@newest
def test_nor_a_mark_on_a_weight_that_we_do_not_know(start, checkpoint, monkeypatch):
    from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod

    def mark(method, layer):
        layer.weight.scale_for_another_kernel = 1

    monkeypatch.setattr(Fp8LinearMethod, "_maybe_prepare_dense_mxscale", mark)
    engine = start("linear", gpu=MI355X, ROCM_MOE_LINEAR="triton")
    assert is_untouched(engine.load(checkpoint("qwen", size=SIZE)))
    assert refused(engine, "linear", "in a form that the plugin does not know")


@pytest.mark.parametrize("operator", EVERY)
def test_an_exception_in_planning_costs_one_layer(operator, start, checkpoint, monkeypatch, caplog):
    if RELEASE < (1, 0) and operator in ("block", "norm_quant"):
        pytest.skip("older releases have neither")
    folder = checkpoint("minimax", size=SIZE)

    def load(**switches):
        engine = start(*EVERY, **switches)
        raise_once(monkeypatch, Planner, "plan", lambda _, kind, *rest: kind.name == operator)
        engine.load(folder)
        return engine

    engine = load()
    assert RAISED in engine.reasons(operator) and "planted" in caplog.text
    assert engine.entry(ENDINGS[operator]).backend == "triton"  # of the last layer
    with pytest.raises(StrictModeError, match="planted"):
        load(ROCM_MOE_STRICT="1")


def test_a_failed_router_is_not_served_for_having_anothers_shape(start, checkpoint, monkeypatch):
    from rocm_moe_plugin.engines.sglang import router

    engine = start("router", gpu=MI355X, ROCM_MOE_ROUTER="torch")
    raise_once(monkeypatch, Planner, "plan")
    model = engine.load(checkpoint("minimax", size=SIZE))
    logits = torch.randn(3, 8)
    for number, calls in (0, 0), (1, 1):
        layer = model.get_submodule(f"model.layers.{number}.block_sparse_moe.topk")
        with mock.patch.object(router, "run_router", wraps=router.run_router) as ours:
            routed = layer(logits, logits)
        ids = oracles.route(logits, layer.topk_config.correction_bias.data, 2)[1]
        assert routed.topk_ids.sort().values.tolist() == ids.sort().values.tolist()
        assert ours.call_count == calls


def test_a_linear_that_fails_once_it_is_shuffled_still_gives_the_product(
    start, checkpoint, monkeypatch
):
    from rocm_moe_plugin.engines.sglang import linear_op, stock

    engine, folder = start("linear", gpu=MI355X, ROCM_MOE_LINEAR="aiter"), checkpoint("minimax")
    raise_once(monkeypatch, Planner, "enter", lambda _, decision, name, *rest: name == O_PROJ)
    model = engine.load(folder)
    assert engine.why("o_proj") == RAISED and engine.entry("qkv_proj").backend == "aiter"
    with mock.patch.object(stock, "plain_linear", wraps=stock.plain_linear) as sglangs:
        assert is_right(model, folder) and sglangs.called
    assert model.get_submodule(O_PROJ).quant_method.w8a8_block_fp8_linear is linear_op.REPAIRED


@newest
@pytest.mark.parametrize("quantization", [INT4, FP4_EXPERTS], ids=["INT4", "MXFP4"])
def test_experts_that_fail_once_they_are_laid_out_end_as_without_us(
    quantization, start, checkpoint, monkeypatch
):
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod

    def prepare(method, layer):  # SGLang's own needs a GPU
        layer.w2_weight_scale_inv.data *= 2

    monkeypatch.setattr(Fp8MoEMethod, "process_weights_after_loading_block_quant", prepare)
    folder = checkpoint("qwen", size=replace(TINY, layers=1, experts=8), quantization=quantization)
    right = dict(start().load(folder).named_parameters())
    engine = start("experts")
    raise_once(monkeypatch, Planner, "enter")
    model = engine.load(folder)
    assert engine.why(".experts") == RAISED and is_untouched(model)
    for name, scale in model.named_parameters():
        if "experts" in name and "scale" in name:
            assert scale.is_contiguous() and scale.dtype == right[name].dtype
            assert torch.equal(scale, right[name])


def test_sglangs_fault_is_repaired_even_if_planning_raises(start, checkpoint, monkeypatch):
    engine = start("experts")
    raise_once(monkeypatch, Planner, "plan")
    layer = engine.load(checkpoint("deepseek")).get_submodule("model.layers.1.mlp.experts")
    assert engine.why(".experts").startswith(f"{RAISED}; repaired: ")
    assert layer.moe_runner_config.routed_scaling_factor is None


@pytest.mark.parametrize("gathers", [0, 1, 2])
@pytest.mark.parametrize("ending", [KeyError("planted"), "refused"], ids=["raises", "refuses"])
def test_ranks_stay_in_step_wherever_one_of_them_stops(ending, gathers):
    """Rank 1 stops the first layer after this many of its two gathers. The second is sound."""
    from rocm_moe_plugin.engines.discovery import attempt

    barrier, sent = threading.Barrier(3, timeout=60), [None] * 3

    def rank(number):
        def gather(own):
            sent[number] = own
            barrier.wait()
            heard = list(sent)
            barrier.wait()
            return heard

        def plan(layer, gather):
            stops = (number, layer) == (1, 0)
            heard = [gather((layer, turn)) for turn in range(gathers if stops else 2)]
            if stops and isinstance(ending, Exception):
                raise ending
            return ending if stops else heard

        planner = Planner(Settings.read({}), "SGLang", None)
        return [attempt(planner, "it", lambda g: plan(layer, g), gather) for layer in (0, 1)]  # noqa: B023

    with ThreadPoolExecutor(3) as ranks:
        first, second = zip(*ranks.map(rank, range(3)), strict=True)
    reason = "refused" if ending == "refused" else "planning it raised KeyError('planted')"
    assert first == (f"on another rank, {reason}", reason, f"on another rank, {reason}")
    assert second == ([[(1, 0)] * 3, [(1, 1)] * 3],) * 3
