"""Each of vLLM's compile ranges goes to one side, so that vLLM's batches run its own graph."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from rocm_moe_plugin.engines.planner import alone
from rocm_moe_plugin.engines.plans import PLANS, capture_phase
from rocm_moe_plugin.engines.vllm.range_ends import MAX_ENDS, Graphs, Layers, best_ends
from rocm_moe_plugin.planning.selection import ANY_SIZE, ENGINE, Plan, Step
from testing import oracles
from testing.racing import set_speeds
from testing.vllm_compiler import compile_layers
from testing.vllm_layers import said, survey

CAPTURED_WIN = {
    "triton": lambda m: 5 if m <= 8 else 20,
    ("triton", "host"): 90,
    ("engine", "host"): 30,
}
PIECEWISE, DECODE_ONLY = Graphs((4096,), 512, True), Graphs((4096,), 512, False)


def winning(*changes):
    """A plan that is ours up to the first size, vLLM's up to the second, and so on."""
    sides = ("triton", ENGINE) * (len(changes) + 1)
    steps = map(Step, (*changes, ANY_SIZE), sides)
    return Plan("triton", steps=tuple(step for step in steps if step.tokens))


def layers(captured, eager=(0,), count=30, is_block=False):
    return Layers(winning(*captured).with_eager(winning(*eager)), count, is_block)


@pytest.mark.parametrize(
    ("graphs", "offered", "ends"),
    [
        (PIECEWISE, [layers([16]), layers([32, 64, 256])], (256,)),
        (PIECEWISE, [layers([0, 1024])], ()),
        (PIECEWISE, [layers([], [])], ()),
        (PIECEWISE, [layers([4, 8, 16], is_block=True)], (4, 8, 16)),
        (PIECEWISE, [layers([1], is_block=True)], (1,)),
        (PIECEWISE, [layers([4], [2048], is_block=True), layers([128])], (4, 512, 2048)),
        (DECODE_ONLY, [layers([16])], (16,)),
        (Graphs((4096,), 0, False), [layers([], [64, 256, 1024])], (64, 256, 1024)),
        (Graphs((17, 4096), 0, False), [layers([], [16])], (16,)),
        (Graphs((256, 4096), 512, False), [layers([512])], (255, 512)),
    ],
)
def test_the_fewest_ends_are_added_that_keep_our_wins(graphs, offered, ends):
    assert best_ends(graphs, offered) == ends


def test_when_ends_run_out_the_fewest_layers_lose_a_win():
    offered = [layers([], [4**power], count=1 if power == 3 else 30) for power in range(1, 6)]
    assert best_ends(Graphs((4096,), 0, False), offered) == (4, 16, 256, 1024)


@pytest.mark.parametrize("seed", range(30))
def test_no_batch_that_vllm_won_pays_for_our_op(seed):
    rng = random.Random(seed)

    def changes():
        return sorted(rng.sample([0, *(2**power for power in range(7))], rng.randint(0, 4)))

    longest = rng.choice([0, 12, 32, 64])
    graphs = Graphs((48, 128), longest, rng.choice([False, True]))
    offered = [layers(changes(), changes(), is_block=is_block) for is_block in (True, False, False)]
    ranges = list(graphs.ranges(added := best_ends(graphs, offered)))
    assert len(added) <= MAX_ENDS
    assert [m for r in ranges for m in r.captured] == [*range(1, longest + 1)]
    shortest_eager = longest + 1 if graphs.captures_prefills else 1
    assert [m for r in ranges for m in r.eager] == [*range(shortest_eager, 129)]
    assert all((m <= 48) == (r.sizes[-1] <= 48) for r in ranges for m in r.eager)
    for each in offered:
        for kept in filter(each.gain, ranges):
            steps = [each.plan.in_mode(eager=True).at(m) for m in kept.eager]
            steps += [each.plan.at(m) for m in kept.captured if each.is_block]
            assert ENGINE not in {step.backend for step in steps}


@pytest.mark.parametrize("sizes", [range(1, 3), range(3, 5), range(4, 12), range(17, 40), range(0)])
def test_a_plan_gives_up_those_sizes_and_no_other(sizes):
    before = Plan("triton", steps=winning(4, 8, 16).steps, fp8_steps=winning(2, 16).steps)
    after = before.giving_up(sizes)
    for m in range(1, 50):
        for quantized in False, True:
            right = ENGINE if m in sizes else before.at(m, quantized).backend
            assert after.at(m, quantized).backend == right


@pytest.fixture
def raced(rocm, monkeypatch):
    """Return a function that races one traced linear, and gives vLLM, it and its report entry."""

    def run(speeds, limit, mode="NONE", captured=0, **settings):
        set_speeds(monkeypatch, {"engine": lambda m: 10} | speeds)
        options = {"custom_ops": ["+quant_fp8"], "cudagraph_mode": "NONE"}
        lengths = {"max_num_batched_tokens": limit, "max_model_len": limit}
        vllm = rocm(enforce_eager=False, compilation_config=options, **lengths)
        from vllm.config import CUDAGraphMode

        from rocm_moe_plugin.engines.vllm import compile_ranges, worker

        monkeypatch.setattr("vllm.compilation.counter.compilation_counter.num_models_seen", 1)
        compilation = vllm.config.compilation_config
        compilation.pass_config = type(compilation.pass_config)()
        compilation.cudagraph_mode = CUDAGraphMode[mode]
        compilation.max_cudagraph_capture_size = captured
        compilation.max_prefill_cudagraph_capture_tokens = captured
        for name, value in settings.items():
            setattr(compilation, name, value)
        survey(vllm, layer := vllm.linear(k=256))
        worker.race(vllm.planner, alone)
        compile_ranges.split(vllm.config, vllm.planner.report)
        return vllm, layer, vllm.planner.report.layers[layer.prefix]

    return run


def test_a_range_that_is_all_vllms_compiles_to_its_own_graph(raced, monkeypatch):
    vllm, layer, _ = raced({"triton": lambda m: 5 if m == 1 else 20}, 8)
    from rocm_moe_plugin.engines.vllm import linear_op

    ranges = [(r.start, r.end) for r in vllm.config.compilation_config.get_compile_ranges()]
    assert ranges == [(1, 1), (2, 8)]

    calls, step_now, x = [], linear_op.step_now, oracles.random_input(5, 256)
    expected = layer(x)[0]
    monkeypatch.setattr(linear_op, "step_now", lambda *call: calls.append(call) or step_now(*call))
    for batches, goes_through_us in zip(ranges, (True, False), strict=True):
        compiled, _ = compile_layers(vllm, layer, batches)
        calls.clear()
        assert torch.equal(compiled(x)[0], expected) and bool(calls) == goes_through_us


@pytest.mark.parametrize("compile_sizes", [[], [1]])
def test_a_range_of_one_size_is_autotuned_only_if_the_user_asks(compile_sizes, raced):
    vllm, *_ = raced({"triton": lambda m: 5 if m == 1 else 20}, 8, compile_sizes=compile_sizes)
    first, _ = vllm.config.compilation_config.get_compile_ranges()
    assert 1 in first and 2 not in first and first.is_single_size() == bool(compile_sizes)


def test_a_win_that_gets_no_range_goes_to_vllm_and_the_report_says_so(raced, monkeypatch):
    monkeypatch.setattr("rocm_moe_plugin.engines.vllm.range_ends.MAX_ENDS", 1)
    vllm, layer, entry = raced({"triton": lambda m: 20 if 8 < m <= 16 else 5}, 32)
    from rocm_moe_plugin.engines.vllm.served_linear import served_linear

    assert vllm.config.compilation_config.compile_ranges_endpoints == [8, 32]
    assert "in eager calls, vLLM also keeps M=17-32: a compile range is all ours" in said(entry)
    runs = {(b.first, b.last, b.backend) for b in entry.eager_batches}
    assert runs == {(1, 8, "triton"), (9, 32, ENGINE)}
    assert PLANS[served_linear(layer).plan].in_mode(eager=True).at(20).backend == ENGINE
    compile_layers(vllm, layer, (9, 32), ops := [])
    assert ops and not [op for op in ops if "rocm_moe" in op]


@pytest.mark.parametrize(
    ("mode", "settings", "captured_ends", "eager_ends"),
    [
        ("PIECEWISE", {}, [8, 32], [8, 32]),
        ("FULL_DECODE_ONLY", {}, [8, 32], [32, 32]),
        ("FULL", {"splitting_ops": []}, [8, 32], [32, 32]),
        ("FULL_DECODE_ONLY", {"compile_ranges_endpoints": [10, 32]}, [8, 32], [10, 32]),
    ],
    ids=["captured", "not captured", "vLLM may change its mode", "vLLM's own end"],
)
def test_a_short_prefill_that_no_graph_replays_passes_over_the_captured_range(
    mode, settings, captured_ends, eager_ends, raced
):
    vllm, *_ = raced(CAPTURED_WIN, 32, mode, captured=16, **settings)
    from rocm_moe_plugin.engines.vllm import compile_ranges

    ranges = vllm.config.compilation_config.get_compile_ranges()
    longer = ["(9, 10)", "(11, 32)"] if "compile_ranges_endpoints" in settings else ["(9, 32)"]
    assert [str(each) for each in ranges] == ["(1, 8)", *longer]  # the keys of vLLM's cache
    assert list(compile_ranges.ours.values()) == [[1, 8]]
    for phase, ends in (capture_phase, captured_ends), (nullcontext, eager_ends):
        with phase():
            assert [next(r.end for r in ranges if m in r) for m in (4, 12)] == ends


@pytest.mark.parametrize("is_encoder", [False, True])
def test_every_size_has_a_graph_beside_a_compiled_encoder(is_encoder, raced, monkeypatch):
    vllm, *_ = raced(CAPTURED_WIN, 32, "FULL_DECODE_ONLY", captured=16, compile_mm_encoder=True)
    from vllm.compilation.piecewise_backend import PiecewiseBackend

    monkeypatch.setattr(PiecewiseBackend, "load_all_ranges", lambda _: None)
    owner = SimpleNamespace(is_encoder=is_encoder)
    piece = PiecewiseBackend(None, vllm.config, 0, 1, [0], owner, False, {"cached": None})
    for phase, starts in (capture_phase, [1, 9]), (nullcontext, [9, 9]):
        with phase():
            assert [piece._find_range_for_shape(m).compile_range.start for m in (4, 32)] == starts


def test_a_release_that_renames_the_encoders_option_still_gets_its_ranges(raced):
    vllm, *_ = raced(CAPTURED_WIN, 32, "FULL_DECODE_ONLY", captured=16)
    config = vllm.config.compilation_config
    renamed = SimpleNamespace(compile_ranges_endpoints=config.compile_ranges_endpoints)
    *kept, _ = type(config).get_compile_ranges(renamed)
    assert any(4 in each for each in kept)
