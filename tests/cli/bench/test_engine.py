"""`rocm-moe bench` on the real `vllm serve`, with dummy weights."""

import pytest
import torch

from testing.checkpoints import model_config, write_config
from testing.engine import environment
from testing.server import serve_options

pytestmark = pytest.mark.engine


def test_real_vllm_is_timed_and_agrees_with_itself(rocm_moe, tmp_path, monkeypatch):
    cpu = not torch.cuda.is_available()
    # The reference kernels, since the interpreter would take minutes over these requests.
    switches = {f"ROCM_MOE_{name}": "torch" for name in ("ROUTER", "LINEAR", "EXPERTS") if cpu}
    (folder := tmp_path / "engine").mkdir()
    for name, value in environment(folder, cpu, switches).items():
        monkeypatch.setenv(name, value)
    model = write_config(tmp_path / "model", model_config("minimax"))
    load = ["--concurrency=2", "--input-len=8", "--output-len=6", "--rounds=3"]
    result = rocm_moe(
        "bench", model, "--engine=vllm", "--dummy", "--json", *load, "--", *serve_options(cpu)
    )
    assert "speed" in result.json, result.err
    assert result.json["agreement"]["agrees"] and result.json["agreement"]["steps"] > 8
    assert "router" in {entry["operator"] for entry in result.json["changed_kernels"]}
    assert not [note for note in result.json["notes"] if "dummy" in note]
    assert all(len(cell["on"]["rounds"]) == 3 for cell in result.json["speed"])
