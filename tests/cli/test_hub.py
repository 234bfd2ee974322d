"""MODEL as a Hugging Face id."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from rocm_moe_plugin.models.builtin import BUILTIN_MODELS

BF16 = BUILTIN_MODELS["glm-5"] | {"quantization_config": None, "num_hidden_layers": 4}
FLAGS = "--device=mi300x", "--max-tokens=8", "--json"
WITHOUT_FP8 = {
    "router",
    "experts",
    "block",
}  # the operators that an unquantised model has entries for


def operators(data):
    return {entry["operator"] for entry in data["entries"]}


@pytest.mark.parametrize(("main", "fetched_last"), [("bbb", "aaa"), (None, "bbb")])
def test_the_cached_main_branch_or_else_the_last_commit_comes_before_a_built_in(
    main, fetched_last, rocm_moe, hub_cache
):
    folder = hub_cache / "models--zai-org--GLM-5"
    for commit, config in {"aaa": BUILTIN_MODELS["glm-5"], "bbb": BF16}.items():
        (path := folder / "snapshots" / commit / "config.json").parent.mkdir(parents=True)
        path.write_text(json.dumps(config))
        os.utime(path, None if commit == fetched_last else (0, 0))
    if main:
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text(main)
    data = rocm_moe("explain", "zai-org/GLM-5", *FLAGS).json
    assert data["model"] == "zai-org/GLM-5" and operators(data) == WITHOUT_FP8
    cached = folder / "snapshots/bbb/config.json"
    result = rocm_moe("explain", "zai-org/GLM-5", "--untuned-csv", cached)
    assert result.status == 2 and json.loads(cached.read_text()) == BF16


def test_a_built_in_never_stands_in_silently(rocm_moe):
    data = rocm_moe("explain", "Qwen/Qwen3-30B-A3B", *FLAGS).json
    assert data["verdict"].startswith("for the built-in qwen3-30b-a3b, ")
    assert "stands in for it, with block FP8 experts" in data["notes"][0]
    assert "built-in" not in json.dumps(rocm_moe("explain", "qwen3-30b-a3b", *FLAGS).json)


@pytest.mark.parametrize("model", ["deepseek-ai/DeepSeek-R1-0528", "no--such/id.."])
def test_an_id_that_cannot_be_fetched_says_why(model, rocm_moe):
    result = rocm_moe("explain", model)
    assert result.status == 2 and "HF_HUB_OFFLINE is set" in result.err


def test_only_the_config_is_fetched_and_then_found_offline(tmp_path):
    """With the real huggingface_hub, against a hub of our own on loopback."""
    body, asked = json.dumps(BF16).encode(), set()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.add(self.path)
            self.send_response(200)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": '"1"', "Content-Length": len(body)}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environ = {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-m", "rocm_moe_plugin", "explain", "zai-org/GLM-5", *FLAGS]
        for offline in "0", "1":
            environ["HF_HUB_OFFLINE"] = offline
            result = subprocess.run(command, env=environ, capture_output=True, check=True)
            assert operators(json.loads(result.stdout)) == WITHOUT_FP8
        server.shutdown()
    assert asked == {"/zai-org/GLM-5/resolve/main/config.json"}
