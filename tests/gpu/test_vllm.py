"""Real vLLM on the GPU, with torch.compile and CUDA graphs, on shards of the target models."""

import dataclasses
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from testing.checkpoints import SHARD, Size, write_checkpoint
from testing.engine import ON, gap, run_engine
from testing.expert_formats import GPT_OSS_MXFP4, INT4
from testing.server import serve_one_request

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.xdist_group("gpu_engines")]
STEPS = 40
TRITON = ON | {f"ROCM_MOE_{name}": "triton" for name in ("ROUTER", "LINEAR", "EXPERTS", "BLOCK")}
TRITON["ROCM_MOE_STRICT"] = "1"
SMALL = Size(layers=3, hidden=1024, heads=16, q_rank=1536, width=256, experts=32, top_k=4)
FOUR_BIT = {  # on the Triton kernels that ROCm has. NVIDIA's default for INT4 is Marlin
    "int4": ("minimax", INT4, {"moe_backend": "triton"}),
    "mxfp4": ("gpt-oss", GPT_OSS_MXFP4, {}),
}
UNFUSED_NORMS = {"compilation_config": {"pass_config": {"fuse_norm_quant": False}}}
DECODE_GRAPHS = {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
ROUNDING = 0.1  # no activation is quantised, but a last bit can tip a router's near-tie
REQUEST = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Start every engine in parallel, since they spend their time compiling on the CPU."""
    pytest.importorskip("vllm")
    root = tmp_path_factory.mktemp("engines")
    # vLLM's two backends differ on MiniMax only by rare roundings. It takes 12 layers for those
    # to spread, so that the gap between the backends is a steady yardstick.
    minimax = dataclasses.replace(SHARD, hidden=3072, heads=12, layers=12)
    models = {
        "deepseek": write_checkpoint(root / "deepseek", "deepseek", SHARD),
        "minimax": write_checkpoint(root / "minimax", "minimax", minimax),
    }
    noting = {"worker_cls": "testing.gpu_worker.MemoryNotingWorker"}
    variants = {
        "off": {},
        "off, other backend": {"options": noting | {"linear_backend": "triton"}},
        "on": {"switches": TRITON, "options": noting},
        "shuffled": {"switches": TRITON, "options": noting, "scenario": {"shuffle": True}},
        "norms": {"switches": TRITON, "options": UNFUSED_NORMS},
        "mixed": {"switches": TRITON, "scenario": {"blocks_up_to": 2}},
        "decode graphs": {
            "switches": TRITON,
            "scenario": {"blocks_up_to": 1},
            "options": DECODE_GRAPHS,
        },
        "guest": {"switches": TRITON | {"ROCM_MOE_ENGINE_VERSION": "0.99"}},
        "sabotaged": {"switches": TRITON, "scenario": {"shuffle": True, "shuffle_kv_b_proj": True}},
    }
    with ThreadPoolExecutor(20) as pool:
        futures = {
            (family, name): pool.submit(
                run_engine, root / f"{family}{i}", model, steps=STEPS, **how
            )
            for family, model in models.items()
            for i, (name, how) in enumerate(variants.items())
            if (family, name) != ("minimax", "sabotaged")
        }
        racing = ON | {"ROCM_MOE_STRICT": "1", "ROCM_MOE_CACHE": str(root / "races")}
        for family, model in models.items():
            futures[family, "race"] = pool.submit(
                run_engine, root / f"{family}-race", model, steps=STEPS, switches=racing
            )
        for name, (family, quantization, options) in FOUR_BIT.items():
            model = write_checkpoint(root / name, family, SMALL, quantization)
            for mode, switches in ("off", {}), ("on", TRITON):
                how = {"steps": STEPS, "switches": switches, "options": options}
                futures[name, mode] = pool.submit(run_engine, root / f"{name}-{mode}", model, **how)
        futures["serve", "on"] = pool.submit(
            serve_one_request, root / "serve", models["deepseek"], REQUEST, TRITON
        )
    return lambda family, name: futures[family, name].result()


def agrees(runs, family, name):
    """Return whether a run is within twice the gap between two of vLLM's own linear backends."""
    off, other, ours = (
        runs(family, n).result["logprobs"] for n in ("off", "off, other backend", name)
    )
    print(
        f"\n{family}, {name}: gap {gap(ours, off):.4f}; between vLLM's own, {gap(other, off):.4f}"
    )
    return gap(ours, off) <= 2 * gap(other, off)


families = pytest.mark.parametrize("family", ["deepseek", "minimax"])


@families
@pytest.mark.parametrize("name", ["on", "shuffled", "norms", "mixed", "decode graphs", "guest"])
def test_log_probabilities_agree_with_the_plugin_off(runs, family, name):
    assert agrees(runs, family, name)


@families
@pytest.mark.parametrize(("name", "longest"), [("mixed", 2), ("decode graphs", 1)])
def test_a_blocks_lost_batches_never_enter_our_op(runs, family, name, longest):
    serving = runs(family, name).log.rpartition("harness: the race is over")[2]
    calls = set(re.findall(r"harness: (\d+) tokens in our op, capturing: (\w+)", serving))
    assert (str(longest), "True") in calls and max(int(tokens) for tokens, _ in calls) == longest


@families
def test_they_agree_after_a_race_on_vllms_own_layers(runs, family):
    """In strict mode, an error or a disagreement in a race would have stopped the engine."""
    report = runs(family, "race").report()
    print("\n", report["race"], *(entry["notes"] for entry in report["entries"]), sep="\n")
    assert report["race"] and agrees(runs, family, "race")


@pytest.mark.parametrize("name", FOUR_BIT)
def test_four_bit_experts_agree_with_vllms(runs, name):
    off, on = runs(name, "off"), runs(name, "on")
    assert on.entries("experts")["routed_experts"]["backend"] == "triton"
    print(f"\n{name}: gap {(apart := gap(on.result['logprobs'], off.result['logprobs'])):.4f}")
    assert apart < ROUNDING and on.result["compiled_while_serving"] == 0


def test_log_probabilities_disagree_if_kv_b_proj_is_shuffled(runs):
    assert runs("deepseek", "sabotaged").entries("linear")["kv_b_proj"]["layout"] == "bpreshuffle"
    assert not agrees(runs, "deepseek", "sabotaged")


@families
def test_our_kernels_ran_compiled_and_captured(runs, family):
    run = runs(family, "shuffled")
    assert {entry["backend"] for entry in run.report()["entries"]} == {"triton"}
    assert run.entries("router") and run.entries("experts") and run.entries("block")
    plain = {name for name, entry in run.entries("linear").items() if entry["layout"] == "plain"}
    assert plain == ({"kv_b_proj"} if family == "deepseek" else set())
    assert "torch.compile" in run.log and "Graph capturing finished" in run.log


@families
@pytest.mark.parametrize("name", ["on", "shuffled", "norms"])
def test_nothing_compiles_while_serving(runs, family, name):
    assert runs(family, name).result["compiled_while_serving"] == 0


@families
@pytest.mark.parametrize("name", ["on", "shuffled"])
def test_the_self_checks_memory_is_back_before_the_kv_cache_is_sized(runs, family, name):
    off, ours = (
        json.loads((runs(family, n).folder / "memory.json").read_text())
        for n in ("off, other backend", name)
    )
    extra = {kind: (ours[kind] - off[kind]) / 2**20 for kind in off}
    print(f"\n{family}, {name}: MiB more than with the plugin off: {extra}")
    assert runs(family, name).report()["self_check"]["kernels"] > 0
    assert extra["allocated"] < 8  # the split-K counters stay
    assert extra["reserved"] < 64  # a few of the allocator's 20 MiB segments, partly used


@families
def test_fusions_match_as_often_as_with_the_plugin_off(runs, family):
    fusions = runs(family, "off, other backend").result["fusions"]
    print(f"\n{family}: {fusions}")
    assert sum(fusions.values()) > 0
    ours = runs(family, "on").result["fusions"]
    assert ours.pop("QuantizePass") > 0
    assert ours.pop("NormQuantPass") > 0
    assert ours == fusions


@families
@pytest.mark.parametrize("name", ["norms", "guest"])
def test_the_norms_are_ours_if_vllm_leaves_them_unfused_and_in_a_guest(runs, family, name):
    run = runs(family, name)
    assert {entry["backend"] for entry in run.entries("norm_quant").values()} == {"triton"}
    assert run.result["fusions"]["NormQuantPass"] > 0


def test_vllm_serve_answers_over_http(runs):
    answer, run = runs("serve", "on")
    assert answer["usage"]["completion_tokens"] == 8
    assert "router: triton" in run.log and "linear: triton" in run.log
