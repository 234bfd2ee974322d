"""What follows `--` in `explain`, `check` and `tune`, and `explain` on one screen."""

import json
import shlex
from pathlib import Path

import pytest

from rocm_moe_plugin.models.builtin import BUILTIN_MODELS


@pytest.fixture
def explain(rocm_moe):
    def run(line, *options, model="minimax-m2.5"):
        return rocm_moe(
            "explain", *model.split(), "--device=mi300x", *options, "--", *shlex.split(line)
        )

    return run


def shapes(result):
    assert result.status == 0, result.err
    return {
        (e["operator"], e["shape"], e["backend"], *e["passed_over"].values())
        for e in result.json["entries"]
    }


@pytest.mark.parametrize(
    "line",
    [
        "-tp 4 -ep --max-num-batched-tokens 2K",
        "--tensor_parallel_size=4 --enable_expert_parallel --max_num_batched_tokens 2048",
        "--port 80 -tp 2 -tp 4 --seed -1 --served-model-name a b -ep --max-num-batched-tokens=2048",
        "env A=b vllm serve other/model -tp 4 -ep --no-enable-lora --max-num-batched-tokens 2048",
        "'python -m vllm.entrypoints.openai.api_server \\\n -tp 4 -ep --max-num-batched-tokens 2K'",
        "--config serve.yaml -tp 4",
    ],
)
def test_each_way_to_write_a_line_gives_what_our_own_options_give(line, explain, rocm_moe):
    text = "#\r\ntensor-parallel-size: 8\r\nenable_expert_parallel: true\r\n"
    Path("serve.yaml").write_text(
        f"{text}enable-lora: false\nmax-num-batched-tokens: 2048\nx: [1]", "utf-8-sig"
    )
    own = explain("", "--tp=4", "--ep=4", "--max-tokens=2048", "--json").json["entries"]
    assert explain(line, "--json").json["entries"] == own


def test_a_whole_command_names_the_engine_the_model_and_the_switches(explain):
    line = "SGLANG_USE_AITER=0 ROCM_MOE_LINEAR=off sglang serve --model-path glm-5 --tp-size 8"
    result = explain(line, "--json", model="")
    assert [result.json[key] for key in ("engine", "model", "tp", "aiter")] == [
        "sglang",
        "glm-5",
        8,
        False,
    ]
    assert {s[3] for s in shapes(result) if s[0] == "linear"} == {"ROCM_MOE_LINEAR=off"}
    assert "the plugin is off in this command" in result.json["notes"][0]


def test_sglangs_attention_groups_hold_whole_heads(explain):
    found = shapes(explain("--tp 4 --dp 4 --enable-dp-attention", "--engine=sglang", "--json"))
    assert {shape[1] for shape in found if shape[0] == "linear"} == {"8192x3072", "3072x6144"}
    assert any(shape[1].startswith("256 experts of 3072x384") for shape in found)


def test_overrides_change_the_model(explain):
    overrides = json.dumps({"num_local_experts": 64})
    assert any(
        "of 64 experts" in s[1] for s in shapes(explain(f"--hf-overrides '{overrides}'", "--json"))
    )


@pytest.mark.parametrize("command", [["explain"], ["check"], ["tune", "-o", "out.json"]], ids=str)
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-- -tp eight", "-tp takes a whole number; got 'eight'"),
        ("-- -tp", "-tp takes one value; got 0"),
        ("-- -tp 0", "--tp must be from 1 to 4096"),
        ("--tp 2 -- -tp 4", "--tp is 2 before `--`, and 4 after it"),
        ("-- --dtype float32", "--dtype must be auto"),
        ("-- --hf-overrides hunter2hunter2", "--hf-overrides takes a JSON object"),
        ("-- --config missing.yaml", "missing.yaml"),
        ("-- docker run image", "an engine's flags"),
        ("--engine vllm -- sglang serve", "the command is sglang's"),
        ("--api-key hunter2hunter2", "an engine's flags go after `--`"),
        ("--tp x", "'x' is not a number"),
    ],
)
def test_a_bad_flag_or_value_is_one_line(command, line, said, rocm_moe):
    result = rocm_moe(*command, "minimax-m2.5", *line.split())
    (error,) = result.err.splitlines()
    assert result.status == 2 and said in error and "hunter2" not in error


def test_the_next_command_keeps_the_line_and_none_of_its_secrets(explain):
    line = "HF_TOKEN=hunter2hunter2 A='b c' vllm serve m/m -tp 4 --api-key hunter3hunter3 -O1"
    expected = "VLLM_ROCM_USE_AITER=1 A='b c' rocm-moe bench minimax-m2.5 --dummy --engine vllm"
    assert explain(line).out.splitlines()[-1].endswith(f"run: {expected} -- -tp 4 -O1")
    assert "hunter" not in explain(line, "--json").out


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("model", BUILTIN_MODELS)
def test_by_default_it_fits_a_screen(model, engine, rocm_moe, monkeypatch):
    monkeypatch.setenv("ROCM_MOE_ENGINE_VERSION", "9.9" if len(model) % 2 else "")
    command = "explain", model, "--tp=4", f"--engine={engine}", "--max-tokens=16"
    lines = rocm_moe(*command).out.splitlines()
    assert len(lines) <= 25 and lines[0].startswith("verdict: ") and lines[-1].startswith("next: ")
    assert any(line.startswith("  experts (") for line in lines)


def test_the_json_is_the_same_with_verbose(explain):
    assert explain("-tp 4", "--json").json == explain("-tp 4", "--json", "--verbose").json


def test_in_an_unknown_release_it_forecasts_a_guest(explain, monkeypatch):
    monkeypatch.setenv("ROCM_MOE_ENGINE_VERSION", "0.99")
    result = explain("-tp 4", "--no-aiter", "--json").json
    assert "not 0.99" in result["guest"]
    raced = [e for e in result["entries"] if e["operator"] != "norm_quant"]
    assert {e["operator"] for e in raced} == {"router", "linear", "experts", "block"}
    assert all(e["backend"] == "engine" and e["contenders"] for e in raced)
    assert {e["backend"] for e in result["entries"] if e not in raced} == {"triton"}
    assert {e["layout"] for e in result["entries"]} <= {"plain", None}
