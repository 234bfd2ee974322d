"""Real `sglang serve` on the GPU, with prefill and decode graphs, with the plugin off and on."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from testing.checkpoints import Size, write_checkpoint
from testing.engine import ON, assert_same_within_rounding, gap
from testing.expert_formats import GPT_OSS_MXFP4, INT4
from testing.sglang.reference import FP8_NOISE, GARBAGE, in_a_wrong_layout
from testing.sglang.server import serve

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.xdist_group("gpu_engines")]
FAMILIES = ("deepseek", "minimax")
FOUR_BIT = {"int4": ("minimax", INT4), "mxfp4": ("gpt-oss", GPT_OSS_MXFP4)}
ON_TRITON = ["--moe-runner-backend=triton"]  # as on ROCm. NVIDIA's default for four bits is Marlin
SIZE = Size(layers=3, hidden=1024, heads=16, q_rank=1536, width=256, experts=32, top_k=4)
TRITON = ON | {f"ROCM_MOE_{name}": "triton" for name in ("ROUTER", "LINEAR", "EXPERTS", "BLOCK")}
TRITON["ROCM_MOE_STRICT"] = "1"
OFF = {"ROCM_MOE_PLUGIN": "0"}
MTP = [
    *("--speculative-algorithm=EAGLE", "--speculative-num-steps=1"),
    *("--speculative-eagle-topk=1", "--speculative-num-draft-tokens=2"),
]
STEPS = 24
# Full and partial decode batches; prompts that fit a prefill graph, and one that takes two chunks.
BATCHES = [
    [[(5 + 7 * row + length + i * i) % 500 + 2 for i in range(length)] for row in range(rows)]
    for rows, length in [(4, 9), (3, 4), (1, 13), (1, 100), (4, 21)]
]
families = pytest.mark.parametrize("family", FAMILIES)


def answers(server):
    return [answer for batch in BATCHES for answer in server.answers(batch, STEPS)]


def run(folder, model, switches, options=()):
    with serve(folder, model, switches, options, cpu=False) as server:
        return SimpleNamespace(server=server, right=answers(server))


def run_and_update(folder, model):
    """Shuffles as on CDNA, whatever the GPU. The control's weights replace the right ones live."""
    with serve(folder, model, TRITON, cpu=False, shuffle=True, show_calls=True) as server:
        seen = SimpleNamespace(server=server, right=answers(server))
        prompt = BATCHES[2][0]
        seen.calls = [server.calls("triton")]
        for steps in (2, STEPS):
            seen.before = server.answer(prompt, steps)
            seen.calls.append(server.calls("triton"))
        server.update(in_a_wrong_layout(model, folder / "wrong"))
        seen.wrong = answers(server)
        server.update(model)
        seen.after = server.answer(prompt, STEPS)
        return seen


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every server, started side by side: they spend their time importing and compiling."""
    pytest.importorskip("sglang")
    root = tmp_path_factory.mktemp("servers")
    models = {family: write_checkpoint(root / family, family, SIZE) for family in FAMILIES}
    jobs = {(name, "on"): (run_and_update, model) for name, model in models.items()}
    jobs |= {(name, "off"): (run, model, OFF) for name, model in models.items()}
    racing = ON | {"ROCM_MOE_STRICT": "1", "ROCM_MOE_CACHE": str(root / "races")}
    jobs["minimax", "race"] = run, models["minimax"], racing
    for name, (family, quantization) in FOUR_BIT.items():
        model = write_checkpoint(root / name, family, SIZE, quantization)
        jobs[name, "on"] = run, model, TRITON, ON_TRITON
        jobs[name, "off"] = run, model, OFF, ON_TRITON
    drafting = write_checkpoint(root / "mtp", "deepseek", SIZE, mtp=True)
    jobs["mtp", "on"], jobs["mtp", "off"] = ((run, drafting, each, MTP) for each in (TRITON, OFF))
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = {
            key: pool.submit(job, root / "-".join(key), *arguments)
            for key, (job, *arguments) in jobs.items()
        }
    return lambda *key: futures[key].result()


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


@pytest.mark.parametrize(
    ("family", "mode"), [*((name, "on") for name in (*FAMILIES, *FOUR_BIT)), ("minimax", "race")]
)
def test_log_probabilities_agree_with_the_plugin_off(runs, family, mode):
    theirs = runs(family, "off").right
    mean, steps = distance(runs(family, mode).right, theirs)
    print(f"\n{family}, {mode}: gap {mean:.3f} over {steps} steps of {len(theirs)} answers")
    assert mean < FP8_NOISE
    assert steps > 2 * len(theirs)  # so most are decode steps


@families
def test_they_do_not_with_one_projection_in_the_wrong_layout(runs, family):
    mean, _ = distance(runs(family, "on").wrong, runs(family, "off").right)
    print(f"\n{family}, wrong layout: gap {mean:.3f}")
    assert mean > GARBAGE


@families
def test_captured_graphs_see_a_live_weight_update(runs, family):
    updated = runs(family, "on")
    assert updated.after == updated.before


@families
def test_every_layer_is_ours_and_shuffled_if_allowed(runs, family):
    server = runs(family, "on").server
    assert {entry["backend"] for entry in server.report()["entries"]} == {"triton"}
    assert server.entries("router") and server.entries("experts") and server.entries("block")
    linears = server.backends("linear")
    plain = {name for name, (_, layout) in linears.items() if layout == "plain"}
    assert plain == ({"kv_b_proj"} if family == "deepseek" else set())
    assert "leaves a call" not in server.log


@pytest.mark.parametrize("name", FOUR_BIT)
def test_four_bit_experts_are_ours(runs, name):
    server = runs(name, "on").server
    assert server.backends("experts") == {"experts": ("triton", None)}
    assert "leaves a call" not in server.log


def test_the_race_runs_on_sglangs_own_layers(runs):
    """In strict mode, an error or a disagreement in a race would have stopped the server."""
    report = runs("minimax", "race").server.report()
    print("\n", report["race"], *(entry["notes"] for entry in report["entries"]), sep="\n")
    assert report["race"]


@families
def test_decode_replays_graphs_that_hold_our_kernels(runs, family):
    """Python launches every operator during capture, and no more for a longer answer."""
    start, short, long = runs(family, "on").calls
    for operator in "linear", "moe":
        assert start[operator] > 0
        assert long[operator] - short[operator] == short[operator] - start[operator]


def test_with_mtp_the_tokens_stay_the_same_and_the_drafts_layers_are_ours(runs):
    on, off = runs("mtp", "on"), runs("mtp", "off")
    assert_same_within_rounding(vars(on.right[0]), vars(off.right[0]), FP8_NOISE)
    assert distance(on.right, off.right)[0] < FP8_NOISE
    drafts = {
        (entry["operator"], entry["backend"])
        for entry in on.server.report()["entries"]
        if any(name.startswith("draft.") for name in entry["layers"])
    }
    assert drafts == {("router", "triton"), ("linear", "triton"), ("experts", "triton")}
