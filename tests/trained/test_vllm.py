"""The trained model in real vLLM on the CPU, with the plugin off and on.

With the plugin off, the harness's torch stand-ins run in place of vLLM's CUDA kernels. Two right
FP8 runs may differ, since one tipped rounding changes those after it. The bound on that is the
cost of quantising: the plugin must move the model less than quantising it did. That cost varies
a hundredfold from token to token, so both are measured on the same tokens.
"""

import functools

import pytest

from testing.engine import ON
from testing.trained.checkpoint import FORMATS, quantized_checkpoint
from testing.trained.engine import serve
from testing.trained.original import last_hidden_states, original_run
from testing.trained.scores import kl, log_probabilities, perplexity

pytestmark = pytest.mark.engine
LAYERS = 24
QUESTION = "Which planet is the largest in the solar system? Answer in one sentence."
# Each gets one token from its prefill and one from a decode step, which Triton runs.
OPENINGS = ("Monday, Tuesday, Wednesday, Thursday", "Ice melts and turns")


def switches(backend, fused=True):
    operators = {f"ROCM_MOE_{name}": backend for name in ("ROUTER", "LINEAR", "EXPERTS")}
    return ON | operators | {"ROCM_MOE_BLOCK": backend if fused else "off", "ROCM_MOE_STRICT": "1"}


@pytest.fixture(scope="module", params=FORMATS)
def weight_format(request):
    return request.param


@pytest.fixture(scope="module")
def original(tokenizer):
    run = original_run()
    return run["tokens"], log_probabilities(run["hidden"])


@pytest.fixture(scope="module")
def start(tokenizer, original, weight_format, tmp_path_factory):
    """`start(names)` serves those requests in a new engine."""
    chat = [
        {"role": "system", "content": "You are a helpful assistant."},
        {"role": "user", "content": QUESTION},
    ]
    question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    text = {"prompts": [original[0].tolist()], "max_tokens": 1}
    requests = {
        "text": text,
        "control": text | {"wrong_scales": True},
        "question": {"prompts": [tokenizer.encode(question)], "max_tokens": 20},
        "openings": {"prompts": [tokenizer.encode(words) for words in OPENINGS], "max_tokens": 2},
    }
    model = quantized_checkpoint(weight_format)
    return lambda names, **how: serve(
        tmp_path_factory.mktemp("engine"),
        model,
        {name: requests[name] for name in names},
        **how,
    )


@pytest.fixture(scope="module")
def off(start):
    return start(["text", "openings"])


@pytest.fixture(scope="module")
def reference(start):
    return start(["text", "question", "control"], switches=switches("torch"))


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def fused(request):
    return request.param


@pytest.fixture(scope="module")
def triton_runs(start):
    run = functools.partial(start, ["openings"], triton_rows=len(OPENINGS))
    return functools.cache(lambda fused: run(switches=switches("triton", fused)))


@pytest.fixture
def triton(triton_runs, fused):
    return triton_runs(fused)


def scored(engine, request):
    """Return the log-probabilities of a request's last forward pass."""
    return log_probabilities(engine[1][request]["hidden"][-1])


@pytest.fixture(scope="module")
def cost_of_quantizing(original, off):
    return kl(original[1], scored(off, "text"))


@pytest.fixture(scope="module")
def cost_on_openings(off, tokenizer):
    answers = zip(OPENINGS, off[1]["openings"]["tokens"], strict=True)
    hidden = last_hidden_states([*tokenizer.encode(words), first] for words, (first, _) in answers)
    return kl(log_probabilities(hidden), scored(off, "openings"))


def assert_served_by(backend, run, weight_format, fused=True):
    layers = {}
    for entry in run.report()["entries"]:
        print(f"\n{entry['operator']}: {entry['backend']}: {entry['shape']}", end="")
        if entry["operator"] == "norm_quant":  # these engines do not compile the model
            assert entry["backend"] == "engine", entry
            continue
        is_off = entry["operator"] == "block" and not fused
        assert entry["backend"] == ("engine" if is_off else backend), entry
        layers.setdefault(entry["operator"], []).extend(entry["layers"])
    expected = {"router": LAYERS, "linear": 2 * LAYERS, "experts": LAYERS, "block": LAYERS}
    assert {operator: len(names) for operator, names in layers.items()} == {
        operator: expected[operator] for operator in ("block", *FORMATS[weight_format].operators)
    }


def test_the_report_shows_every_layer_as_ours(off, reference, weight_format):
    assert not (off[0].folder / "report.json").exists()
    assert_served_by("torch", reference[0], weight_format)


def test_perplexity(original, off, reference, weight_format):
    tokens, logprobs = original
    before = perplexity(logprobs, tokens)
    plugin_off, plugin_on = (perplexity(scored(run, "text"), tokens) for run in (off, reference))
    print(
        f"\nperplexity of {len(tokens)} tokens: {before:.2f} unquantised; in {weight_format}, "
        f"{plugin_off:.2f} with the plugin off and {plugin_on:.2f} with it on"
    )
    assert before < 20  # a model that guesses would score 49,155
    assert max(plugin_off, plugin_on) < FORMATS[weight_format].max_perplexity_ratio * before
    assert plugin_on == pytest.approx(plugin_off, rel=0.03)


def test_the_plugin_moves_the_model_less_than_quantizing_did(
    off, reference, cost_of_quantizing, weight_format
):
    moved = kl(scored(off, "text"), scored(reference, "text"))
    print(f"\nKL from the plugin-off run: {moved:.2g}; quantising costs {cost_of_quantizing:.4f}")
    assert moved < FORMATS[weight_format].max_move * cost_of_quantizing


def test_wrong_scales_move_it_more(off, reference, cost_of_quantizing):
    moved = kl(scored(off, "text"), scored(reference, "control"))
    print(f"\nKL with each expert reading its neighbour's scales: {moved:.4f}")
    assert moved > 2 * cost_of_quantizing


def test_the_answer_is_readable(reference, tokenizer):
    (tokens,) = reference[1]["question"]["tokens"]
    answer = tokenizer.decode(tokens, skip_special_tokens=True)
    print(f"\n> {QUESTION}\n{answer}")
    assert "Jupiter" in answer


def test_a_decode_step_runs_on_the_triton_kernels(triton, weight_format, fused):
    run, results = triton
    assert_served_by("triton", run, weight_format, fused)
    launches = results["openings"]["launches"]
    print(f"\nlaunches: {launches}")
    if fused:
        for kernel in "gate_logits", "gate_up_gemv", "down_gemv":
            assert launches[f"{kernel}_kernel"] == LAYERS
        assert "select_experts_kernel" not in launches  # two tokens are routed in gate_up_gemv
    else:
        assert launches["select_experts_kernel"] == 2 * LAYERS  # the prefill's too
        assert launches["gate_up_kernel"] == launches["down_kernel"] == LAYERS
    if "linear" in FORMATS[weight_format].operators:
        assert launches["blockscale_linear_kernel"] == 2 * LAYERS


def test_the_triton_kernels_decode_what_vllm_does(
    off, triton, tokenizer, cost_on_openings, weight_format
):
    tokens = triton[1]["openings"]["tokens"]
    for words, (first, second) in zip(OPENINGS, tokens, strict=True):
        print(f"\n{words}{tokenizer.decode(first)}[{tokenizer.decode(second)}]", end="")
    ours = scored(triton, "openings")
    moved = kl(scored(off, "openings"), ours)
    print(f"\nKL of [these] from plugin off: {moved:.2g}; quantising costs {cost_on_openings:.2g}")
    assert tokens == off[1]["openings"]["tokens"]
    assert ours.argmax(1).tolist() == [second for _, second in tokens]  # rows follow the prompts
    assert moved < FORMATS[weight_format].max_move * cost_on_openings
