"""A real `sglang serve`, with the plugin installed from its wheel."""

import pytest
import torch

from testing.checkpoints import Size
from testing.engine import ON, gap
from testing.expert_formats import FP4_EXPERTS
from testing.sglang.reference import FP8_NOISE, GARBAGE, STEPS, in_a_wrong_layout, logprobs_along
from testing.sglang.server import serve

pytestmark = pytest.mark.engine
SMALL = Size(layers=2, hidden=128, heads=2, q_rank=128, width=128, experts=32, top_k=2)
PROMPT = [11, 300, 47, 152, 509]
STRICT = ON | {"ROCM_MOE_STRICT": "1"}


def assert_matches(server, model):
    """Holds on any CPU: a token may differ from the reference's only where two nearly tie."""
    answer = server.answer(PROMPT)
    right = logprobs_along(model, answer)
    regret = right.amax(1) - right.gather(1, torch.tensor(answer.tokens)[:, None])[:, 0]
    distance = gap(answer.logprobs, right.tolist())
    print(f"off by {distance:.3f}; {(regret == 0).sum()} of {STEPS} tokens match")  # ARGS=-rP
    assert distance < FP8_NOISE and regret.max() < 3 * FP8_NOISE
    return answer


@pytest.mark.parametrize(
    ("family", "moe_layers", "linears", "norms"), [("minimax", 2, 4, 2), ("deepseek", 1, 10, 5)]
)
def test_it_generates_the_references_tokens_with_our_kernels(
    family, moe_layers, linears, norms, checkpoint, tmp_path
):
    """One test, since a server takes longer to start than to do all this."""
    model = checkpoint(family, size=SMALL)
    with serve(tmp_path / "server", model, STRICT, show_calls=True) as server:
        assert server.started()
        at_start, fp8_at_start = server.calls("triton"), server.log.count("harness: FP8 input")
        answer = assert_matches(server, model)

        assert "is on in SGLang" in server.log and "  router: triton: top-2 of 32" in server.log
        assert server.backends("router") == {"topk": ("triton", None)}
        assert server.backends("experts")["experts"][0] == "triton"
        served = server.backends("linear")
        if family == "deepseek":
            assert served.pop("kv_b_proj") == ("triton", "plain")
        assert set(served.values()) == {("triton", "bpreshuffle")}
        layers = {"router": 0, "experts": 0, "moe": moe_layers, "linear": linears}
        served_calls = {name: at_start[name] + STEPS * count for name, count in layers.items()}
        assert server.calls("triton") == served_calls
        assert set(server.backends("norm_quant").values()) == {("triton", None)}
        assert server.log.count("harness: FP8 input") == fp8_at_start + STEPS * norms

        server.update(in_a_wrong_layout(model, tmp_path / "wrong"))
        wrong = server.answer(PROMPT)
        distance = gap(wrong.logprobs, logprobs_along(model, wrong).tolist())
        print(f"with a wrong layout, off by {distance:.3f}")
        assert wrong.tokens != answer.tokens and distance > GARBAGE

        server.update(model)
        assert server.answer(PROMPT) == answer


def test_a_switch_that_cannot_be_honoured_stops_the_launcher(checkpoint, tmp_path):
    with serve(tmp_path / "server", checkpoint("minimax"), ON | {"ROCM_MOE_ROUTER": "x"}) as server:
        assert not server.started() and server.process.returncode == 1
        assert "rocm-moe-plugin: ROCM_MOE_ROUTER='x' is not valid" in server.log


@pytest.mark.slow
def test_strict_a_failed_self_check_stops_the_server(checkpoint, tmp_path):
    model = checkpoint("minimax", size=SMALL)
    with serve(tmp_path / "server", model, STRICT, break_triton={"linear": [0]}) as server:
        assert not server.started() and server.process.returncode
        assert "StrictModeError: passing over triton for linear" in server.log


@pytest.mark.slow
def test_two_ranks_share_mxfp4_experts_and_agree_on_the_router(checkpoint, tmp_path):
    """Linears are cut by TP and experts dealt by EP. The router fails its check on one rank.

    Planning the first router raises on the other.
    """
    model = checkpoint("minimax", size=SMALL, quantization=FP4_EXPERTS)
    switches = ON | {
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # or it wants a NUMA node for each rank
        "SGLANG_NCCL_SO_PATH": str(tmp_path / "absent.so"),  # so that it falls back on Gloo
    }
    options = ["--tp-size=2", "--ep-size=2"]
    broken = {"break_triton": {"router": [1]}, "break_planning": [0]}
    with serve(tmp_path / "server", model, switches, options, **broken) as server:
        assert_matches(server, model)
        for rank in (0, 1):
            assert server.backends("router", rank) == {"topk": ("engine", None)}
            report = (server.folder / f"report{'.rank1' * rank}.json").read_text()
            assert f"{'on another rank, ' * rank}planning it raised KeyError('planted')" in report
            assert set(server.backends("block", rank).values()) == {("engine", None)}
            experts = server.entries("experts", rank)["experts"]
            assert experts["backend"] == "triton" and experts["shape"].startswith("16 of 32")
        assert "on another rank" in server.entries("router")["topk"]["passed_over"]["triton"]


@pytest.mark.slow
def test_off_a_server_is_the_same_as_one_without_the_plugin(checkpoint, tmp_path):
    model, answers = checkpoint("minimax", size=SMALL), []
    for name, switches in {"off": {}, "absent": {"SGLANG_PLUGINS": "harness"}}.items():
        with serve(tmp_path / name, model, switches) as server:
            answers.append(answer := server.answer(PROMPT))
            assert gap(answer.logprobs, logprobs_along(model, answer).tolist()) < GARBAGE
            assert "rocm-moe-plugin" not in server.log
            assert not (server.folder / "report.json").exists()
    assert answers[0] == answers[1]
