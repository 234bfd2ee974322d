"""Real `sglang serve` on the GPU, with prefill and decode graphs, with the plugin off and on."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.checkpoints import Size, write_checkpoint
from harness.engine import ON, gap
from sglang_harness.reference import FP8_NOISE, GARBAGE, in_a_wrong_layout
from sglang_harness.server import serve

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.xdist_group("gpu_engines")]
FAMILIES = ("deepseek", "minimax", "qwen")
SIZE = Size(layers=3, hidden=1024, heads=16, q_rank=1536, width=256, experts=32, top_k=4)
TRITON = ON | {f"ROCM_MOE_{name}": "triton" for name in ("ROUTER", "LINEAR", "EXPERTS")}
TRITON["ROCM_MOE_STRICT"] = "1"
STEPS = 24
# Full and partial decode batches; prompts that fit a prefill graph, and one that takes two chunks.
BATCHES = [
    [[(5 + 7 * row + length + i * i) % 500 + 2 for i in range(length)] for row in range(rows)]
    for rows, length in [(4, 9), (3, 4), (1, 13), (1, 100), (4, 21)]
]
families = pytest.mark.parametrize("family", FAMILIES)


def answers(server):
    return [answer for batch in BATCHES for answer in server.answers(batch, STEPS)]


def run_off(folder, model, cpu=False):
    with serve(folder, model, {"ROCM_MOE_PLUGIN": "0"}, cpu=cpu) as server:
        return answers(server)


def run_on(folder, model, cpu=False):
    """Shuffles as on CDNA, whatever the GPU. The control's weights replace the right ones live."""
    with serve(folder, model, TRITON, cpu=cpu, shuffle=True, show_calls=True) as server:
        run = SimpleNamespace(server=server, right=answers(server))
        prompt = BATCHES[2][0]
        run.calls = [server.calls("triton")]
        for steps in (2, STEPS):
            run.before = server.answer(prompt, steps)
            run.calls.append(server.calls("triton"))
        server.update(in_a_wrong_layout(model, folder / "wrong"))
        run.wrong = answers(server)
        server.update(model)
        run.after = server.answer(prompt, STEPS)
        return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every server, started side by side: they spend their time importing and compiling."""
    pytest.importorskip("sglang")
    root = tmp_path_factory.mktemp("servers")
    models = {family: write_checkpoint(root / family, family, SIZE) for family in FAMILIES}
    with ThreadPoolExecutor(2 * len(models)) as pool:
        futures = {
            (family, name): pool.submit(run, root / f"{family}-{name}", model)
            for family, model in models.items()
            for name, run in {"off": run_off, "on": run_on}.items()
        }
    return lambda family, name: futures[family, name].result()


def distance(ours, theirs):
    """The mean gap between log-probabilities, and the number of steps that it is taken over.

    Each answer counts up to the first token that differs: later steps have different inputs.
    """
    left, right = [], []
    for a, b in zip(ours, theirs, strict=True):
        steps = sum(a.tokens[:step] == b.tokens[:step] for step in range(STEPS))
        left += a.logprobs[:steps]
        right += b.logprobs[:steps]
    return gap(left, right), len(left)


@families
def test_log_probabilities_agree_with_the_plugin_off(runs, family):
    theirs = runs(family, "off")
    mean, steps = distance(runs(family, "on").right, theirs)
    print(f"\n{family}: gap {mean:.3f} over {steps} steps of {len(theirs)} answers")
    assert mean < FP8_NOISE
    assert steps > 2 * len(theirs)  # so most are decode steps


@families
def test_they_do_not_with_one_projection_in_the_wrong_layout(runs, family):
    mean, _ = distance(runs(family, "on").wrong, runs(family, "off"))
    print(f"\n{family}, wrong layout: gap {mean:.3f}")
    assert mean > GARBAGE


@families
def test_captured_graphs_see_a_live_weight_update(runs, family):
    run = runs(family, "on")
    assert run.after == run.before


@families
def test_every_layer_is_ours_and_shuffled_if_allowed(runs, family):
    server = runs(family, "on").server
    assert {entry["backend"] for entry in server.report()["entries"]} == {"triton"}
    assert server.entries("router") and server.entries("experts")
    linears = server.backends("linear")
    plain = {name for name, (_, layout) in linears.items() if layout == "plain"}
    assert plain == {"deepseek": {"kv_b_proj"}, "minimax": set(), "qwen": set(linears)}[family]
    assert "leaves a call" not in server.log


@families
def test_decode_replays_graphs_that_hold_our_kernels(runs, family):
    """Python launches every operator during capture, and no more for a longer answer."""
    start, short, long = runs(family, "on").calls
    for operator in start:
        assert start[operator] > 0
        assert long[operator] - short[operator] == short[operator] - start[operator]
