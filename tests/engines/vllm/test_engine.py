"""The real vLLM engine on the CPU test platform, finding the plugin as it is installed."""

import filecmp
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rocm_moe_plugin
from examples import demo
from testing.checkpoints import COMPRESSED_TENSORS, write_checkpoint
from testing.engine import ON, gap, run_engine
from testing.machines import MI355X, write_table
from testing.server import serve_one_request

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the GPU's engine tests"),
]
deepseek_runs = pytest.mark.xdist_group("deepseek")
minimax_runs = pytest.mark.xdist_group("minimax")

# Mean differences of log-probabilities. One last bit in an early layer tips an FP8 rounding, and
# then every later input is rounded afresh, which comes to about 0.1. So runs are held to
# SAME_ARITHMETIC only where their linears agree bit for bit on any CPU (see `cpu_kernels`), and
# anything else that differs, such as `exp` in the router and the experts, is in the last layer.
# A misread weight gives over 1.
SAME_ARITHMETIC, FP8_NOISE, GARBAGE = 0.03, 0.2, 0.5


def on_the_aiter_double(folder, shapes, **double):
    table = write_table(folder / "tuned.csv", MI355X, shapes, ms=(16, 32, 64))
    switches = {
        "VLLM_ROCM_USE_AITER": "1",
        "AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE": str(table),
        "AITER_DOUBLE": json.dumps(double),
    }
    return {"switches": ON | switches, "scenario": {"pretend": "MI355X"}, "doubles": ["aiter"]}


def outcomes(run, operator, rank=0):
    return {name: (e["backend"], e["layout"]) for name, e in run.entries(operator, rank).items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture(scope="module")
def deepseek(root):
    return write_checkpoint(root / "deepseek", "deepseek")


@pytest.fixture(scope="module")
def minimax(root):
    return write_checkpoint(root / "minimax", "minimax")


@pytest.fixture(scope="module")
def off_and_on(root, deepseek):
    job = {"export": True, "reload": str(write_checkpoint(root / "retrained", "deepseek", seed=1))}
    return [
        run_engine(root / f"run{i}", deepseek, switches=s, **job) for i, s in enumerate([{}, ON])
    ]


@deepseek_runs
def test_the_plugin_that_ran_is_this_trees_wheel(off_and_on):
    installed = Path(off_and_on[1].result["plugin_file"]).parent
    tree = Path(rocm_moe_plugin.__file__).parent
    if installed == tree:
        pytest.skip("this is an editable install; `make test` installs the wheel")
    files = [str(path.relative_to(tree)) for path in tree.rglob("*.py")]
    assert filecmp.cmpfiles(tree, installed, files, shallow=False)[1:] == ([], [])


@deepseek_runs
def test_installed_and_off_it_does_nothing(off_and_on):
    off, _ = off_and_on
    loaded = {name.removeprefix("rocm_moe_plugin") for name in off.result["plugin_modules"]}
    assert loaded == {"", ".settings", ".engines", ".engines.vllm"}
    assert "rocm-moe-plugin" not in off.log and not (off.folder / "report.json").exists()


@deepseek_runs
def test_on_it_gives_the_same_answers_from_our_kernels(off_and_on):
    off, on = off_and_on
    assert gap(on.result["logprobs"], off.result["logprobs"]) < SAME_ARITHMETIC
    assert outcomes(on, "router") == {"experts": ("triton", None)}
    shuffled = ("fused_qkv_a_proj", "q_b_proj", "o_proj", "gate_up_proj", "down_proj")
    expected = dict.fromkeys(shuffled, ("triton", "bpreshuffle")) | {
        "kv_b_proj": ("triton", "plain")
    }
    assert outcomes(on, "linear") == expected
    assert outcomes(on, "experts") == {"routed_experts": ("triton", None)}
    assert "router: triton: top-4 of 32 experts in 4 of 8 groups" in on.log


@deepseek_runs
def test_reloaded_weights_are_shuffled_once_in_place(off_and_on):
    off, on = (run.result for run in off_and_on)
    assert gap(on["logprobs_reloaded"], on["logprobs"]) > GARBAGE
    assert gap(on["logprobs_reloaded"], off["logprobs_reloaded"]) < SAME_ARITHMETIC
    assert on["storage_kept"]


@deepseek_runs
def test_exported_weights_are_in_vllms_own_layout(off_and_on):
    off, on = (load_file(next(run.folder.glob("*.safetensors"))) for run in off_and_on)
    assert on.keys() == off.keys()
    assert [name for name in on if not torch.equal(on[name].float(), off[name].float())] == []


@deepseek_runs
def test_a_shuffled_kv_b_proj_would_be_right_for_the_first_token_only(root, deepseek, off_and_on):
    run = run_engine(
        root / "sabotaged", deepseek, switches=ON, scenario={"shuffle_kv_b_proj": True}
    )
    assert outcomes(run, "linear")["kv_b_proj"] == ("triton", "bpreshuffle")
    ours, right = run.result["logprobs"], off_and_on[0].result["logprobs"]
    assert gap(ours[:1], right[:1]) < SAME_ARITHMETIC
    assert gap(ours, right) > GARBAGE


@deepseek_runs
def test_compiled_norms_are_ours_and_a_warm_cache_survives_their_failed_check(
    root, deepseek, off_and_on, tmp_path
):
    def run(name, **scenario):
        switches = ON | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
        how = {"options": {"enforce_eager": False}, "switches": switches}
        return run_engine(root / name, deepseek, scenario={"gpu_graph": True} | scenario, **how)

    cold, warm = run("norms_cold"), run("norms_warm", break_triton={"norm_quant": [0]})
    norms = "input_layernorm", "q_a_layernorm", "post_attention_layernorm"
    assert outcomes(cold, "norm_quant") == dict.fromkeys(norms, ("triton", None))
    assert outcomes(warm, "norm_quant") == dict.fromkeys(norms, ("engine", None))
    entries = [entry for entry in cold.report()["entries"] if entry["operator"] == "norm_quant"]
    assert cold.result["fusions"]["NormQuantPass"] == sum(len(e["layers"]) for e in entries)
    assert "Compiling a graph" in cold.log and "Compiling a graph" not in warm.log
    for each in (cold, warm):  # run eagerly, vLLM's norm rounds once more
        assert gap(each.result["logprobs"], off_and_on[0].result["logprobs"]) < FP8_NOISE


@deepseek_runs
def test_compressed_tensors_on_the_aiter_double(root, off_and_on, tmp_path):
    model = write_checkpoint(root / "compressed", "deepseek", quantization=COMPRESSED_TENSORS)
    shapes = [(704, 256), (384, 128), (256, 256), (512, 256), (512, 512)]
    run = run_engine(root / "aiter", model, **on_the_aiter_double(tmp_path, shapes))
    assert gap(run.result["logprobs"], off_and_on[0].result["logprobs"]) < FP8_NOISE
    linears = outcomes(run, "linear")
    assert linears.pop("kv_b_proj")[1] == "plain"
    assert set(linears.values()) == {("aiter", "bpreshuffle")}
    # Off ROCm, vLLM would not call aiter's router, so the plugin does not bring it in.
    assert outcomes(run, "router") == {"experts": ("triton", None)}


@pytest.fixture(scope="module")
def minimax_off(root, minimax):
    return run_engine(
        root / "minimax_off",
        minimax,
        switches=ON
        | {"ROCM_MOE_ROUTER": "off", "ROCM_MOE_LINEAR": "off", "ROCM_MOE_EXPERTS": "off"},
        greedy=24,
    )


@minimax_runs
def test_what_is_switched_off_is_reported_as_the_engines(minimax_off):
    entries = minimax_off.report()["entries"]
    assert {(e["operator"], e["backend"], *e["passed_over"].values()) for e in entries} == {
        ("router", "engine", "ROCM_MOE_ROUTER=off"),
        ("linear", "engine", "ROCM_MOE_LINEAR=off"),
        ("experts", "engine", "ROCM_MOE_EXPERTS=off"),
        ("norm_quant", "engine", "vLLM does not compile this model"),
        ("block", "engine", "its experts are left to the engine"),
    }


@minimax_runs
def test_a_guest_gives_the_same_answers_from_a_compiled_graph(root, minimax, minimax_off):
    operators = "router", "linear", "experts", "block"
    switches = ON | {"ROCM_MOE_ENGINE_VERSION": "0.99", "ROCM_MOE_STRICT": "1"}
    switches |= {f"ROCM_MOE_{name.upper()}": "torch" for name in operators}  # a CPU has no race
    how = {"scenario": {"gpu_graph": True}, "options": {"enforce_eager": False}}
    run = run_engine(root / "guest", minimax, switches=switches, **how)
    assert "guest: the plugin knows vLLM" in run.log and run.result["fusions"]["QuantizePass"]
    served = {(entry["operator"], entry["backend"]) for entry in run.report()["entries"]}
    assert served == {(name, "torch") for name in operators} | {("norm_quant", "triton")}
    assert run.result["fusions"]["NormQuantPass"]
    assert gap(run.result["logprobs"], minimax_off.result["logprobs"]) < FP8_NOISE


@minimax_runs
def test_a_blocks_lost_batches_get_a_compile_range_that_a_warm_cache_follows(
    root, minimax, minimax_off, tmp_path
):
    switches = ON | {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "ROCM_MOE_STRICT": "1"}
    switches |= {f"ROCM_MOE_{name}": "torch" for name in ("ROUTER", "EXPERTS", "LINEAR")}
    how = {
        "switches": switches | {"ROCM_MOE_BLOCK": "triton"},
        "scenario": {"gpu_graph": True, "blocks_up_to": 1},
        "options": {"enforce_eager": False},
    }
    cold, warm = (run_engine(root / f"ranges_{name}", minimax, **how) for name in ("cold", "warm"))
    assert "compile range (1, 1)" in cold.log and "compile range (2, " in cold.log
    assert "Compiling a graph" not in warm.log
    for each in cold, warm:
        assert gap(each.result["logprobs"], minimax_off.result["logprobs"]) < FP8_NOISE


@minimax_runs
def test_one_ranks_failed_check_sends_both_ranks_to_vllms_router(root, minimax, minimax_off):
    run = run_engine(
        root / "tp2",
        minimax,
        switches=ON,
        scenario={"pretend": "MI250X", "break_triton": {"router": [1]}},
        doubles=["sgl_kernel.py"],
        options={"tensor_parallel_size": 2, "enable_expert_parallel": True},
    )
    routers = [run.entries("router", rank)["experts"] for rank in (0, 1)]
    assert [entry["backend"] for entry in routers] == ["engine"] * 2
    assert routers[0]["passed_over"]["triton"].startswith("on another rank, failed the self-check")
    assert routers[1]["passed_over"]["triton"].startswith("failed the self-check")
    experts = run.entries("experts", rank=1)["routed_experts"]
    assert experts["backend"] == "triton" and experts["shape"].startswith("16 of 32 experts")
    assert set(outcomes(run, "linear", rank=1).values()) == {("triton", "bpreshuffle")}
    assert gap(run.result["logprobs"], minimax_off.result["logprobs"]) < FP8_NOISE


@minimax_runs
def test_a_warm_compile_cache_is_right_after_the_self_check_changes(
    root, minimax, minimax_off, tmp_path
):
    how = on_the_aiter_double(tmp_path, [(768, 256), (256, 256)]) | {
        "options": {"enforce_eager": False}
    }
    how["switches"]["VLLM_CACHE_ROOT"] = str(tmp_path / "cache")
    cold = run_engine(root / "cold", minimax, **how)
    how["switches"]["AITER_DOUBLE"] = json.dumps({"wrong_from_m": 2})
    how["scenario"]["break_triton"] = {"linear": [0]}
    warm = run_engine(root / "warm", minimax, **how)

    assert set(outcomes(cold, "linear").values()) == {("aiter", "bpreshuffle")}
    assert set(outcomes(warm, "linear").values()) == {("engine", "plain")}
    assert "Compiling a graph" in cold.log and "Compiling a graph" not in warm.log
    assert "Directly load" in warm.log
    assert gap(warm.result["logprobs"], cold.result["logprobs"]) < SAME_ARITHMETIC
    assert gap(warm.result["logprobs"], minimax_off.result["logprobs"]) < FP8_NOISE


@minimax_runs
def test_vllm_serve_with_an_idle_data_parallel_rank(root, minimax, minimax_off):
    greedy = minimax_off.result["greedy"]
    assert greedy["margin"] > 2 * FP8_NOISE
    request = {
        "prompt": greedy["prompt"],
        "max_tokens": 4,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    answer, run = serve_one_request(root / "dp2", minimax, request, ON, {"data_parallel_size": 2})
    assert answer["choices"][0]["token_ids"] == greedy["tokens"]
    for rank in (0, 1):
        backends = {entry["operator"]: entry["backend"] for entry in run.report(rank)["entries"]}
        assert backends.pop("block") == backends.pop("norm_quant") == "engine"
        assert set(backends.values()) == {"triton"}


def test_the_demo_prints_the_report_and_both_runs_tokens(capsys):
    demo.main()
    said = capsys.readouterr().out
    off, on = (re.search(rf"plugin {name} +([\d ]+)\n", said)[1].split() for name in ("off", "on"))
    assert len(off) == len(on) == demo.STEPS and off[0] == on[0]
    assert "experts: triton" in said and "block: triton" in said
