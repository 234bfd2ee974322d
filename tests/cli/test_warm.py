"""`rocm-moe warm` against a fake server. `tests/measure/race` has what a warm start then does."""

import json
from pathlib import Path

import pytest
import yaml

from .bench.test_command import engines, noted, survivors  # noqa: F401

EXAMPLE = Path(__file__).parents[2] / "examples/kubernetes.yaml"


@pytest.fixture
def warm(rocm_moe, engines, monkeypatch, tmp_path):  # noqa: F811
    def run(*arguments, on=None):
        monkeypatch.setenv("FAKE_SERVER", json.dumps({"on": on}))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
        result = rocm_moe("warm", *arguments)
        assert not survivors()
        return result

    return run


@pytest.mark.parametrize("launcher", ["vllm serve", "python -m sglang.launch_server --model-path"])
def test_it_starts_the_pasted_command_once_with_no_time_limit(launcher, warm, tmp_path):
    line = f"VLLM_ROCM_USE_AITER=1 {launcher} model --tp 2 --api-key hunter2hunter2"
    result = warm("--", *line.split())
    (start,) = noted("starts")
    assert start["environ"].items() >= {"ROCM_MOE_WARMING": "1", "VLLM_ROCM_USE_AITER": "1"}.items()
    assert start["side"] == "on" and start["argv"][-4:-2] == ["--tp", "2"]
    assert result.status == 0 and f"ROCM_MOE_CACHE={tmp_path}/races" in result.out
    assert "100%|" in result.err and "9/9 races" in result.err
    assert "hunter2" not in result.out + result.err + str(start)


@pytest.mark.parametrize(("on", "status", "starts"), [(["busy", None], 0, 2), ("busy", 1, 3)])
def test_it_starts_again_while_a_race_is_left(on, status, starts, warm):
    result = warm("model", "--engine=vllm", "--json", on=on)
    assert (result.status, result.json["starts"], len(noted("starts"))) == (status, starts, starts)
    assert result.json["left"] == ("the GPU is busy" if status else None)


@pytest.mark.parametrize(("on", "said"), [("exits", "no GPU has room"), ("has no plugin", "check")])
def test_a_server_that_fails_is_an_error(on, said, warm):
    result = warm("model", "--engine=vllm", on=on)
    assert result.status == 2 and said in result.err


def test_a_cache_that_cannot_be_written_is_refused_before_any_start(warm, monkeypatch):
    monkeypatch.setenv("ROCM_MOE_CACHE", "model/config.json/races")
    result = warm("model", "--engine=vllm")
    assert result.status == 2 and "cannot write to ROCM_MOE_CACHE" in result.err
    assert not noted("starts")


def test_the_kubernetes_example_warms_what_it_serves(warm):
    _, job, deployment = yaml.safe_load(EXAMPLE.read_text())["items"]
    (warming,), (serving,) = (
        it["spec"]["template"]["spec"]["containers"] for it in (job, deployment)
    )
    assert all(warming[key] == serving[key] for key in ("image", "args", "env", "resources"))
    assert warm(*warming["command"][2:], *warming["args"]).status == 0
    assert noted("starts")[0]["argv"][:4] == [*serving["command"][1:], *serving["args"]]
