"""`rocm-moe bench` against a fake server. No test depends on how long anything takes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rocm_moe_plugin.cli.bench import server
from testing import fake_server

QUICK = ("--concurrency=1,3", "--input-len=5", "--output-len=4", "--rounds=3", "-o", "out")
MAINS = {"vllm": "vllm/entrypoints/cli/main.py", "sglang": "sglang/launch_server.py"}


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """Install the fake as both engines, and write a checkpoint's folder, `model`."""
    site = tmp_path / "site"
    for package, main in MAINS.items():
        (site / main).parent.mkdir(parents=True)
        (site / package / "__init__.py").touch()
        shutil.copy(fake_server.__file__, site / main)
        monkeypatch.delitem(sys.modules, package, raising=False)
    monkeypatch.syspath_prepend(site)
    for folder in (Path(__file__).parents[3], site):  # a command in a process of its own needs both
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr(server, "GRACE", 0.5)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"vocab_size": 50}')


@pytest.fixture
def bench(rocm_moe, engines, monkeypatch):
    """Run the command, with these faults in the server that has the plugin `off` or `on`."""

    def run(*arguments, model="model", engine="vllm", plot=False, **faults):
        monkeypatch.setenv("FAKE_SERVER", json.dumps(faults))
        with monkeypatch.context() as patch:
            if not plot:
                patch.setitem(sys.modules, "matplotlib", None)
            result = rocm_moe("bench", model, "--engine", engine, *QUICK, *arguments)
        assert not survivors()
        return result

    return run


def noted(kind):
    path = Path(f"{kind}.jsonl")
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def survivors():
    def alive(pid):
        try:
            return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return False

    return [pid for start in noted("starts") for pid in start["pids"] if alive(pid)]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("engine", MAINS)
def test_both_servers_get_the_same_requests_and_no_prompt_twice(bench, engine):
    result = bench("--json", engine=engine)
    off, on = (sorted(map(json.dumps, noted(f"requests-{side}"))) for side in ("off", "on"))
    assert off == on and len(set(off)) == len(off) == 2 * (8 + 9) + (1 + 3) * (1 + 3)
    timed = [r.get("prompt") or r["input_ids"] for r in noted("requests-on") if r.get("stream")]
    assert all(len(prompt) == 5 and max(prompt) < 50 for prompt in timed)

    assert result.json == json.loads(Path("out/result.json").read_text())
    assert [(cell["measure"], cell["concurrency"]) for cell in result.json["speed"]] == [
        (measure, n) for measure in ("tpot_ms", "ttft_ms", "tokens_per_s") for n in (1, 3)
    ]
    agreement = {"steps": 34 * 4, "same_token": 1, "gap": 0, "faults": [], "agrees": True}
    assert result.json["agreement"] == agreement
    assert [entry["operator"] for entry in result.json["changed_kernels"]] == ["linear"]
    assert "matplotlib is not installed" in result.err


def test_the_text_ends_with_the_verdict_and_the_summary_has_no_secret(bench, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    monkeypatch.setenv("VLLM_USE_THIS", "7")
    result = bench("--", "--hf-token", "hunter2", "--x-key=hunter2", "--max-tokens", 9, plot=True)
    assert result.out.splitlines()[-1].startswith("Verdict: ")
    assert "model in vLLM on MI300X (gfx942, 304 CUs, ROCm 7.0)" in result.out
    assert "linear  triton, plain      384x256 (x1, M=1-4,9-16)" in result.out
    assert "linear  sgl_kernel, plain  384x256 (x1, M=9-16)" in result.out
    assert "if you serve with it, set VLLM_ROCM_USE_AITER=1" in result.out
    summary = Path("out/summary.md").read_text()
    assert "VLLM_USE_THIS=7" in summary and "HIDDEN --x-key=HIDDEN --max-tokens 9" in summary
    assert "hunter2" not in summary + Path("out/result.json").read_text()
    assert Path("out/plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_pasted_serve_line_reaches_the_engine_but_for_its_address(bench):
    pasted = ["--host", "elsewhere", "--port=80", "--api-key", "a", "b", "--x", '{"a b": "$1"}']
    result = bench("--tp", 2, "--starts=2", "--json", "--", *pasted)
    assert [start["side"] for start in noted("starts")] == ["off", "on", "on", "off"]
    for start in noted("starts"):
        model, kept = str(Path("model").absolute()), ["--tensor-parallel-size=2", *pasted[-2:]]
        assert start["argv"][:-1] == ["serve", model, *kept, "--host=127.0.0.1"]
        assert start["environ"]["VLLM_HOST_IP"] == "127.0.0.1"
        assert start["environ"]["HF_HUB_OFFLINE"] == "1"
    assert "ignoring --host" in result.err
    assert len(result.json["speed"][0]["on"]["rounds"]) == 6


@pytest.mark.parametrize("model", ["model", "model/config.json", "DeepSeek-V3", "owner/model"])
def test_dummy_weights_need_no_tokenizer(bench, model, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "rocm_moe_plugin")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    result = bench("--dummy", model=model)
    start = noted("starts")[0]
    assert {"--load-format=dummy", "--skip-tokenizer-init"} < {*start["argv"]}
    assert start["environ"]["VLLM_PLUGINS"] == "rocm_moe_plugin,rocm_moe_bench"
    assert start["environ"]["HF_HUB_OFFLINE"] == ("0" if model == "owner/model" else "1")
    assert all(isinstance(request["prompt"], list) for request in noted("requests-on"))
    assert "vLLM kept its own dummy weights" in result.out  # the fake loads no plugin


@pytest.mark.parametrize("engine", MAINS)
def test_wrong_answers_outweigh_any_speed(bench, engine):
    result = bench("--json", engine=engine, on="garbage")
    assert (result.status, result.json["verdict"]["finding"]) == (1, "disagree")


@pytest.mark.parametrize("engine", MAINS)
@pytest.mark.parametrize(("concurrency", "number"), [(1, 7), (3, 0), (20, 19)])
def test_one_wrong_answer_at_any_concurrency_disagrees(bench, engine, concurrency, number):
    result = bench("--concurrency=1,3,20", engine=engine, on=f"garbage for {concurrency}.{number}")
    assert result.status == 1
    assert f"do not use the plugin: at concurrency {concurrency}, 1 of " in result.out


def test_answers_are_asked_for_in_batches_like_those_that_are_timed(bench):
    result = bench("--json", "--output-len=20", on="needs three at once")
    assert result.json["agreement"]["agrees"]
    checked = [request for request in noted("requests-on") if "logprobs" in request]
    random = [(len(r["prompt"]), r["max_tokens"]) for r in checked if isinstance(r["prompt"], list)]
    assert random == [(5, 16)] * 8 + [(5, 20)] * 9


def test_the_answers_of_every_start_are_checked(bench):
    result = bench("--json", "--starts=2", on=["garbage for 1.0", None])
    assert result.json["verdict"]["finding"] == "disagree"


@pytest.mark.parametrize("engine", MAINS)
def test_a_nan_is_blamed_on_the_server_that_gave_it(bench, engine):
    result = bench("-o", "on", engine=engine, on="NaN")
    assert result.status == 1 and "do not use the plugin" in result.out
    result = bench(engine=engine, off="NaN")
    assert result.status == 2 and "plugin off, the engine returns NaN" in result.err
    assert "do not use the plugin" not in result.out + Path("out/summary.md").read_text()


def written(folder="out"):
    return "".join(path.read_text(errors="replace") for path in Path(folder).iterdir())


@pytest.mark.parametrize("form", [(), ("--json",)])
@pytest.mark.parametrize("faults", [{}, {"off": "exits"}, {"on": "quotes its arguments"}], ids=str)
def test_no_secret_reaches_a_file_or_the_terminal(bench, monkeypatch, faults, form):
    monkeypatch.setenv("HF_TOKEN", "hunter1")
    monkeypatch.setenv("VLLM_USAGE_STATS_SERVER", "https://me:hunter2@example.invalid/?k=hunter3")
    given = ["--hf-token", "hunter'4" * 40, "--extra", '{"s3": {"secret": "hunter\\u00e95"}}']
    result = bench(*form, "--", *given, "--tokenizer", "mine", **faults)
    assert noted("starts")[0]["argv"][2:6] == given
    assert "hunter" not in result.out + result.err + written()
    assert "'--hf-token', \"HIDDEN" in Path("out/1-off.log").read_text()
    summary = Path("out/summary.md").read_text()
    assert "--tokenizer mine" in summary and "SERVER=https://HIDDEN@example.invalid/" in summary


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        ("https://me:hunter2@example.invalid/model", ["--json"]),
        ("model", ["--hf-token", "hunter2"]),
        ("model", ["--timeout", "https://example.invalid/?key=hunter2"]),
    ],
)
def test_no_secret_is_quoted_as_bad_input(bench, model, arguments):
    result = bench(*arguments, model=model)
    assert result.status == 2 and "HIDDEN" in result.err
    assert "hunter2" not in result.out + result.err


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exits", "exited with status 1 before it was ready"),
        ("has no plugin", "the plugin wrote no report"),
        ("refuses", 'HTTP 400: {"error": {"message": "the prompt is too long"}}'),
        ("crashes", "dropped a request"),
        ("fails midway", "out of memory"),
        ("stops early", "ended after 3 of 4 tokens"),
        ("answers in short", "ended after 3 of 4 tokens"),
    ],
)
def test_a_failure_with_the_plugin_on_is_a_finding(bench, fault, message):
    result = bench(on=fault)
    assert result.status == 1
    assert message in result.out and message in Path("out/summary.md").read_text()


def test_a_failure_with_the_plugin_off_is_bad_input_and_shows_the_log(bench):
    result = bench(off="exits")
    assert (result.status, len(noted("starts"))) == (2, 1)
    assert "no GPU has room for this model" in result.err


@pytest.mark.parametrize("fault", ["hangs", "stalls"])
def test_a_silent_server_is_given_up(bench, fault):
    result = bench("--timeout=0.7", off=fault)
    assert result.status == 2 and "0.7 s (see --timeout)" in result.err


@pytest.mark.parametrize("worker", ["setpgrp", "setsid"])
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_no_process_and_no_secret_outlives_the_command(
    engines, tmp_path, monkeypatch, number, status, worker
):
    """It is stopped amid a request, and the server's worker ignores SIGINT."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FAKE_SERVER", json.dumps({"off": "stalls", "worker": worker}))
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from rocm_moe_plugin.cli import main; from rocm_moe_plugin.cli.bench import server;"
        "server.GRACE = 0.5; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "bench", "model", "--engine=vllm", *QUICK]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: any(request.get("stream") for request in noted("requests-off")))
            wait_for(lambda: "], HIDDEN" in written())
            assert len(survivors()) == 2
        finally:
            process.send_signal(number)
        assert process.wait(60) == status
    wait_for(lambda: not survivors())
    assert "hunter2" not in written()


def test_the_workers_of_a_server_that_crashed_are_ended(bench):
    assert bench(off="crashes", worker="setpgrp").status == 2
    assert len(noted("starts")[0]["pids"]) == 2 and not survivors()


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("nowhere", [], "'nowhere' is no file or folder"),
        ("./no/where", [], "is no file or folder"),
        ("site", [], "a folder with no config.json"),
        ("deepseek-v3", [], "has no weights: add --dummy"),
        ("model", ["-o", "model"], "model is in the way"),
        ("model", ["--concurrency=1,0"], "'0' is not a number from 1 to 512"),
        ("model", ["--concurrency="], "'' is not a number"),
        ("model", ["--rounds=1"], "'1' is not a number from 3"),
    ],
)
def test_bad_input_starts_no_server(bench, model, arguments, message):
    result = bench(*arguments, model=model)
    assert result.status == 2 and message in result.err
    assert not noted("starts") and not Path("out").exists()


@pytest.mark.parametrize(("name", "value"), [("VLLM_PLUGINS", "other"), ("ROCM_MOE_LINEAR", "x")])
def test_what_would_stop_the_second_server_is_refused_before_the_first(
    bench, monkeypatch, name, value
):
    monkeypatch.setenv(name, value)
    result = bench()
    assert result.status == 2 and name in result.err and not noted("starts")


def test_with_both_engines_installed_one_must_be_named(rocm_moe, engines):
    assert "add --engine vllm or --engine sglang" in rocm_moe("bench", "model").err
