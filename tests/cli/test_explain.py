"""`rocm-moe explain`."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.machines import MI300X, MI355X, write_table
from rocm_moe_plugin.gemm.problem import LinearProblem
from rocm_moe_plugin.tuning.tables.families import BPRESHUFFLE, FMOE

from ..tuning.examples import measured, write


@pytest.fixture
def configs(tmp_path):
    """aiter has tuned DeepSeek's 2112x7168 on an MI355X, at M = 16, 48 and 256."""
    (folder := tmp_path / "configs").mkdir()
    write_table(folder / f"{BPRESHUFFLE.stem}.csv", MI355X, [(2112, 7168)], ms=(16, 48, 256))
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
    assert tuple(found[name]["backend"] for name in ("router", "2112x7168", "experts")) == backends
    reason = found["2112x7168"]["passed_over"].get("aiter")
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
    ("model", "said", "served"),
    [
        ("glm-4.7", "being per-channel FP8", {"router"}),
        ("kimi-k2.5", "60 expert layers, being INT4", {"router"}),
    ],
)
def test_a_checkpoint_that_we_do_not_serve(model, said, served, explain):
    found = explain("mi300x", model=model)
    assert said in found.pop("notes") and set(found) == served


def test_what_is_left_to_the_engine_says_why(explain):
    found = explain("mi250", model="qwen3-235b-a22b")
    assert found["router"]["backend"] == "triton"
    assert "192 cuts a scale block" in str(found["experts"]["passed_over"])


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
        (["explain", "deepseek-v3", "--tp", "8"], 0, "linear 2112x7168 (fused_qkv_a_proj x61)"),
        (["tables", "lint", "configs"], 0, "3 rows"),
        (["check"], 2, "needs torch"),
        (["tune", "glm-5", "-o", "out.json"], 2, "needs torch"),
    ],
)
def test_without_torch(arguments, status, said, configs):
    no_site_packages = [sys.executable, "-S", "-m", "rocm_moe_plugin", *arguments]
    environ = {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(
        no_site_packages, cwd=configs.parent, env=environ, capture_output=True, text=True
    )
    assert result.returncode == status and said in result.stdout + result.stderr
