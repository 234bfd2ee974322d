"""`rocm-moe explain`."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import charset_normalizer
import packaging
import pytest

from rocm_moe_plugin.aiter_tables.families import BPRESHUFFLE, FMOE, GEMM
from rocm_moe_plugin.cli.engines import VLLM
from rocm_moe_plugin.formats.spec import Activation
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.measure.race.cache import RaceCache
from rocm_moe_plugin.models.builtin import BUILTIN_MODELS
from rocm_moe_plugin.planning.selection import Host
from rocm_moe_plugin.runtime.device import KNOWN_DEVICES
from testing.machines import MI250X, MI300X, MI355X, write_table
from tests.measure.examples import measured, write


@pytest.fixture
def configs(tmp_path):
    """aiter has tuned DeepSeek's 2112x7168 and 3072x1536 on an MI355X, at M = 16, 48 and 256."""
    (folder := tmp_path / "configs").mkdir()
    write_table(
        folder / f"{BPRESHUFFLE.stem}.csv", MI355X, [(2112, 7168), (3072, 1536)], ms=(16, 48, 256)
    )
    return folder


@pytest.fixture
def explain(rocm_moe, configs):
    def run(gpu, *flags, model="deepseek-v3"):
        flags = "--tp", 8, "--device", gpu, "--aiter-tables", configs, *flags
        result = rocm_moe("explain", model, *flags, "--engine", "vllm", "--json")
        assert result.status == 0
        by_shape = {
            entry["shape"] if entry["operator"] == "linear" else entry["operator"]: entry
            for entry in result.json["entries"]
        }
        return by_shape | {"notes": " ".join(result.json["notes"])}

    return run


@pytest.mark.parametrize(
    ("arguments", "backends", "why_not_aiter"),
    [
        (["mi355x"], ("aiter", "aiter", "engine"), None),
        (["MI300X"], ("aiter", "engine", "engine"), "no bpreshuffle rows"),
        (["mi355x", "--rocm", "7.0"], ("aiter", "triton", "engine"), "before 7.2"),
        (["mi355x", "--no-aiter"], ("triton",) * 3, "--no-aiter"),
        (["mi250"], ("triton",) * 3, "not gfx90a"),
    ],
)
def test_the_backends_on_a_gpu_that_is_not_here(arguments, backends, why_not_aiter, explain):
    found = explain(*arguments)
    assert tuple(found[name]["backend"] for name in ("router", "3072x1536", "experts")) == backends
    reason = found["3072x1536"]["passed_over"].get("aiter")
    assert why_not_aiter in reason if why_not_aiter else reason is None
    assert found["4096x512"]["layout"] == "plain"  # kv_b_proj


def test_tuned_ranges_follow_aiters_rounding_of_m(explain):
    tuned = explain("mi355x")["2112x7168"]["aiter_tuned"]
    assert tuned == {"bpreshuffle": [[1, 16], [33, 48], [129, 256]], "gemm": []}


def test_the_untuned_rows_once_tuned_leave_no_gap(explain, configs):
    explain("mi355x", "--untuned-csv", "todo.csv", "--max-tokens", 300)
    header, *lines = Path("todo.csv").read_text().splitlines()
    rows = [tuple(map(int, line.split(","))) for line in lines]
    assert header == "M,N,K" and [m for m, n, _ in rows if n == 2112] == [32, 64, 128, 512]
    assert not any(shape == [4096, 512] for _, *shape in rows)  # it is never shuffled
    for m, n, k in rows:
        write_table(configs / f"{BPRESHUFFLE.stem}.csv", MI355X, [(n, k)], ms=(m,))
    found = explain("mi355x", "--untuned-csv", "todo.csv", "--max-tokens", 300)
    assert found["7168x256"]["aiter_tuned"]["bpreshuffle"] == [[1, 300]]
    assert Path("todo.csv").read_text() == "M,N,K\n"


def test_untuned_experts_are_in_the_fmoe_tuners_format(explain, configs):
    flags = "--untuned-csv", "todo.csv", "--untuned-family", "fmoe", "--max-tokens", 4
    explain("mi300x", *flags)
    header, *rows = Path("todo.csv").read_text().splitlines()
    assert [row.split(",")[:5] for row in rows] == [[m, "7168", "256", "256", "8"] for m in "124"]
    (configs / f"{FMOE.stem}.csv").write_text(f"cu_num,{header},us\n304,{rows[2]},9.5\n")
    assert explain("mi300x", *flags)["experts"]["aiter_tuned"] == {"fmoe": [[3, 4]]}


def test_it_never_writes_over_a_table(rocm_moe, configs):
    table = configs / f"{BPRESHUFFLE.stem}.csv"
    flags = "--device", "mi355x", "--aiter-tables", configs, "--untuned-csv", table
    result = rocm_moe("explain", "glm-5", *flags)
    assert result.status == 2 and "one of the inputs" in result.err and "2112" in table.read_text()


@pytest.mark.parametrize(
    ("model", "unserved", "format"),
    [
        ("glm-4.7", "368 linears (per-channel FP8)", "fp8_channel"),
        ("kimi-k2.5", "366 linears (not quantised)", "int4_g32"),
        ("gpt-oss-120b", "72 linears (not quantised)", "mxfp4"),
    ],
)
def test_entries_name_their_format_and_notes_the_rest(model, unserved, format, explain):
    found = explain("mi300x", model=model)
    assert unserved in found.pop("notes") and set(found) == {"router", "experts", "block"}
    assert found["experts"]["format"] == format and "format" not in found["router"]
    assert explain("mi300x")["2112x7168"]["format"] == "fp8_block"


def test_the_experts_problem_has_the_activation_and_bias(explain):
    problem = explain("mi300x", model="gpt-oss-120b")["experts"]["problem"]
    assert problem["has_bias"] and problem["activation"]["kind"] == "swigluoai"
    assert explain("mi300x", model="deepseek-v4-flash")["experts"]["problem"][
        "activation"
    ] == asdict(Activation(limit=10))


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (["--device", "mi300x"], "changes 0 of 10 kernels here; to search for faster ones, run: "),
        (["--device", "mi355x"], "changes 1 of 10 kernels here (1 linear to aiter); "),
        (
            ["--device", "mi300x", "--no-aiter"],
            "changes 14 of 14 kernels here (the router to triton, 8 linears to triton, the experts",
        ),
    ],
)
def test_the_first_line_is_a_verdict(flags, verdict, rocm_moe, configs, monkeypatch):
    monkeypatch.setattr(type(VLLM), "folder", None)  # which holds its tuned Triton settings
    monkeypatch.setenv("ROCM_MOE_AUTOTUNE", "0")
    command = "explain", "deepseek-v3", "--tp=8", "--engine=vllm", "--aiter-tables", configs, *flags
    data = rocm_moe(*command, "--json").json
    assert verdict in data["verdict"]
    assert f"changes {sum(entry['changes'] for entry in data['entries'])} of" in verdict
    assert rocm_moe(*command, "--verbose").out.splitlines()[0] == f"verdict: {data['verdict']}"
    first, *_, last = rocm_moe(*command).out.splitlines()
    assert f"{first}; {last.removeprefix('next: ')}" == f"verdict: {data['verdict']}"
    monkeypatch.setenv("ROCM_MOE_PLUGIN", "0")
    assert rocm_moe(*command).out.startswith("verdict: ROCM_MOE_PLUGIN=0 keeps the plugin off")


def test_the_verdict_says_what_the_next_start_will_race(rocm_moe):
    data = rocm_moe("explain", "deepseek-v3", "--tp=8", "-ep", "--device=mi300x", "--json").json
    raced = [entry["contenders"] for entry in data["entries"] if entry["contenders"]]
    assert ["triton"] in raced and f"the next start times {len(raced)} on" in data["verdict"]
    command = "rocm-moe bench deepseek-v3 --dummy --tp 8 -- --enable-expert-parallel"
    assert data["verdict"].endswith(f"run: VLLM_ROCM_USE_AITER=1 {command}")


def test_a_remembered_race_is_followed_and_its_rest_is_still_to_come(explain, tmp_path):
    problem, gpu = LinearProblem(n=3072, k=1536, fp8=MI355X.fp8), KNOWN_DEVICES["mi355x"]
    rival = {"default": "aiter", "engine_kernel": "AiterFp8BlockScaledMMKernel"}
    won = measured(problem, {16: "triton"}, gpu, layout="bpreshuffle", **rival)
    RaceCache(tmp_path / "races", Host.assumed(gpu), "vllm").remember(won)
    entry = explain("mi355x")["3072x1536"]
    assert [(swap["last"], swap["backend"]) for swap in entry["swaps"]] == [(16, "triton")]
    assert entry["contenders"] == ["triton"]


def test_a_finished_race_is_not_announced_for_an_input_that_never_comes(explain, tmp_path):
    problem, gpu = LinearProblem(n=3072, k=1536, fp8=MI355X.fp8), KNOWN_DEVICES["mi355x"]
    rival = {"default": "aiter", "engine_kernel": "AiterFp8BlockScaledMMKernel"}
    won = measured(problem, {16: "triton"}, gpu, layout="bpreshuffle", **rival)
    RaceCache(tmp_path / "races", Host.assumed(gpu), "vllm").remember(won)
    assert explain("mi355x", "--max-tokens", 16)["3072x1536"]["contenders"] == []


def test_it_says_where_aiters_tables_show_a_choice_to_lose(explain, configs):
    for m, us in (16, 30.0), (256, 8.0):  # the shuffled GEMM takes 10 us
        write_table(configs / f"{GEMM.stem}.csv", MI355X, [(3072, 1536)], ms=(m,), us=us)
    entry = explain("mi355x")["3072x1536"]
    assert entry["backend"] == "aiter"
    assert entry["notes"][-1].endswith("slower than the plain GEMM at M=256 (10 vs 8 us)")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--tensor-parallel-size 8 --enable-expert-parallel", "--tp 8 --ep 8"),
        ("-ep -tp 4 --max-num-batched-tokens 64", "--tp 4 --ep 4 --max-tokens 64"),
        ("--tp-size 8 --ep-size 2 --chunked-prefill-size 64", "--tp 8 --ep 2 --max-tokens 64"),
        ("--device gfx942", "--device mi300x"),
        ("--device gfx950:sramecc+:xnack-", "--device mi355x"),
        ("--device 'AMD Instinct MI325X'", "--device mi325x"),
    ],
)
def test_the_engines_spellings_of_the_options(theirs, ours, rocm_moe):
    common = "explain", "qwen3-30b-a3b", "--device=r9700", "--max-tokens=8", "--json"
    first, second = (rocm_moe(*common, *shlex.split(flags)) for flags in (theirs, ours))
    assert first.status == 0 and first.json == second.json


FUSE = "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"


@pytest.mark.parametrize(
    ("arguments", "switch", "experts", "top_k", "shared_linears"),
    [
        ("deepseek-v3 --engine vllm", None, 256, 8, {"512x7168", "7168x256"}),
        ("deepseek-v3 --engine vllm", FUSE, 257, 9, set()),
        ("deepseek-v3 --engine vllm --ep 8", FUSE, 33, 9, set()),
        ("deepseek-v3 --engine vllm --no-aiter", FUSE, 256, 8, {"512x7168", "7168x256"}),
        ("deepseek-v3 --engine sglang", None, 257, 9, set()),
        (
            "deepseek-v3 --engine sglang --disable-shared-experts-fusion",
            *(None, 256, 8, {"512x7168", "7168x256"}),
        ),
        ("kimi-k2 --engine sglang", None, 384, 8, {"512x7168", "7168x256"}),
        ("kimi-k2 --engine sglang", "SGLANG_SHARED_EXPERT_TP1", 384, 8, {"4096x7168", "7168x2048"}),
        ("deepseek-v4-flash --engine vllm", FUSE, 256, 6, {"512x4096", "4096x256"}),  # FP8 and FP4
    ],
)
def test_shared_experts_are_where_the_engine_puts_them(
    arguments, switch, experts, top_k, shared_linears, rocm_moe, monkeypatch
):
    if switch:
        monkeypatch.setenv(switch, "1")
    flags = "--tp=8", "--device=mi300x", "--max-tokens=8", "--json"
    entries = rocm_moe("explain", *arguments.split(), *flags).json["entries"]
    [problem] = [entry["problem"] for entry in entries if entry["operator"] == "experts"]
    assert (problem["experts"], problem["top_k"]) == (experts, top_k)
    shared = {e["shape"] for e in entries if any("shared_experts" in name for name in e["layers"])}
    assert shared == shared_linears


@pytest.mark.parametrize(
    ("arguments", "cause", "remedy"),
    [
        ("kimi-k2 --tp 32", "64 columns of mlp.shared_experts.down_proj", "; use --tp 16"),
        ("kimi-k2 --tp 32 --ep 32", "64 columns of mlp.shared_", "; use --tp 16 --ep 16"),
        ("qwen3-30b-a3b --tp 16", "48 columns of an expert", "; use --tp 16 --ep 16 or --tp 8"),
    ],
)
def test_a_tp_that_the_engine_refuses_is_not_forecast(arguments, cause, remedy, rocm_moe, tmp_path):
    name, *flags = arguments.split()
    config = BUILTIN_MODELS[name] | {"first_k_dense_replace": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = rocm_moe("explain", ".", *flags, "--engine=vllm", "--device=mi300x", "--json")
    verdict = result.json["verdict"]
    assert (result.status, result.json["entries"]) == (1, [])
    assert verdict.startswith("vLLM refuses") and cause in verdict and verdict.endswith(remedy)


def test_each_distinct_rank_of_an_uneven_expert_parallelism_is_listed(rocm_moe):
    flags = "--ep=6", "--engine=vllm", "--device=mi300x", "--max-tokens=8", "--json"
    result = rocm_moe("explain", "deepseek-v3", *flags)
    entries = {e["shape"]: e for e in result.json["entries"]}
    experts = [e for e in entries.values() if e["operator"] == "experts"]
    fields = "experts", "global_experts", "width", "max_tokens"
    assert [(*map(e["problem"].get, fields), len(e["layers"])) for e in experts] == [
        (43, 256, 2048, 48, 58),
        (42, 256, 2048, 48, 58),
    ]
    assert "24576x1536" in entries  # every rank has all the attention heads
    assert "4 of the 6 ranks hold 43 experts, and the rest 42" in result.json["notes"]
    assert result.json["verdict"].endswith("-- --enable-expert-parallel --data-parallel-size=6")


def test_each_distinct_rank_has_a_block_of_its_own(rocm_moe, model):
    sizes = {"num_attention_heads": 3, "n_routed_experts": 8, "num_experts_per_tok": 2}
    flags = "--tp=3", "-ep", "--engine=vllm", "--device=mi250", "--json"
    entries = rocm_moe("explain", model(**sizes), *flags).json["entries"]
    blocks = [entry["problem"]["experts"] for entry in entries if entry["operator"] == "block"]
    assert [experts["experts"] for experts in blocks] == [3, 2]


@pytest.mark.parametrize("command", ["check", "tune -o tuning.json"])
def test_check_and_tune_run_each_distinct_rank(command, rocm_moe, model, kernels, pretend):
    pretend(MI250X)
    declared = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "ignored_layers": ["self_attn"],
    }
    config = model(n_routed_experts=8, num_experts_per_tok=2, quantization_config=declared)
    flags = "--ep=3", "--engine=none", "--max-tokens=1", "--jobs=1"
    result = rocm_moe(*command.split(), config, *flags)
    held = re.findall(r"(\d) of 8 experts of", result.out)
    assert result.status == 0 and set(held) == {"3", "2"}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--ep 6", "it needs an EP that divides the 256 experts; use --tp 2 --ep 2"),
        ("--tp 2 --ep 8", "so EP cannot be larger; use --tp 8 --ep 8 or --tp 4 --ep 4"),
    ],
)
def test_sglang_takes_only_an_even_expert_parallelism_within_its_tp(flags, said, rocm_moe):
    result = rocm_moe("explain", "deepseek-v3", *flags.split(), "--engine=sglang", "--json")
    verdict = result.json["verdict"]
    assert result.status == 1 and verdict.startswith("SGLang refuses") and verdict.endswith(said)


def test_it_reads_the_switches_as_serving_would(explain, rocm_moe, monkeypatch, tmp_path):
    entry = measured(
        LinearProblem(n=2112, k=7168, fp8=MI300X.fp8),
        {8192: "triton"},
        layout="bpreshuffle",
        default="engine",
        engine_kernel="AiterFp8BlockScaledMMKernel",
    )
    monkeypatch.setenv("ROCM_MOE_TUNING", str(write(tmp_path / "tuning.json", entry)))
    monkeypatch.setenv("ROCM_MOE_ROUTER", "off")
    found = explain("mi300x")
    assert (found["2112x7168"]["layout"], found["router"]["backend"]) == ("bpreshuffle", "engine")
    assert "measured on MI300X" in explain("mi325x")["notes"]
    monkeypatch.setenv("ROCM_MOE_ROUTER", "trition")
    result = rocm_moe("explain", "glm-5")
    assert result.status == 2 and "'trition' is not valid" in result.err


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (
            ["explain", "deepseek-v3", "--tp", "8", "-v"],
            0,
            "linear 2112x7168 (fused_qkv_a_proj x61)",
        ),
        (["tables", "lint", "configs"], 0, "6 rows"),
        (["check"], 2, "needs torch"),
        (["tune", "glm-5", "-o", "out.json"], 2, "needs torch"),
    ],
)
def test_without_torch(arguments, status, said, configs):
    for dependency in charset_normalizer, packaging:
        (configs.parent / dependency.__name__).symlink_to(*dependency.__path__)
    no_site_packages = [sys.executable, "-S", "-m", "rocm_moe_plugin", *arguments]
    environ = {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(
        no_site_packages, cwd=configs.parent, env=environ, capture_output=True, text=True
    )
    assert result.returncode == status and said in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("model", "flags", "why_not"),
    [
        ("gpt-oss-120b", [], "cannot read them as this vLLM lays them out"),
        ("kimi-k2.5", ["--moe-backend", "flydsl"], "FlyDSL layout from 0.36 on"),
    ],
)
@pytest.mark.parametrize(("release", "is_read"), [("0.30.0", False), ("0.36.0", True)])
def test_it_promises_a_race_only_on_layouts_that_are_read_in_that_release(
    model, flags, why_not, release, is_read, rocm_moe, monkeypatch
):
    monkeypatch.setenv("ROCM_MOE_ENGINE_VERSION", release)
    command = "explain", model, "--device", "mi355x", "--engine", "vllm", "--json"
    entries = rocm_moe(*command, "--", "-tp", 4, *flags).json["entries"]
    [experts] = [entry for entry in entries if entry["operator"] == "experts"]
    assert bool(experts["contenders"]) == is_read
    assert (why_not in str(experts["passed_over"])) != is_read
