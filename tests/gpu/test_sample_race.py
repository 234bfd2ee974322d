"""The race on a sample layer, against real vLLM's `triton_kernels`. It needs the GPU to itself."""

import json

import pytest

from testing.checkpoints import Size, write_checkpoint
from testing.engine import ON, gap, run_engine
from testing.expert_formats import GPT_OSS_MXFP4

pytestmark = [pytest.mark.gpu, pytest.mark.engine, pytest.mark.xdist_group("gpu_engines")]
SMALL = Size(layers=3, hidden=1024, heads=16, q_rank=1536, width=256, experts=32, top_k=4)
OPTIONS = {"moe_backend": "triton", "worker_cls": "testing.gpu_worker.MemoryNotingWorker"}
ROUNDING = 0.1  # no activation is quantised, but a last bit can tip a router's near-tie


@pytest.mark.parametrize("longest", [16, 512])  # decode alone, and with a prefill
def test_gpt_oss_agrees_with_the_plugin_off_whoever_wins(tmp_path, longest):
    """In strict mode, an error or a disagreement on the sample would have stopped the engine."""
    pytest.importorskip("vllm")
    model = write_checkpoint(tmp_path / "model", "gpt-oss", SMALL, GPT_OSS_MXFP4)
    options = OPTIONS | {"max_num_batched_tokens": longest}
    switches = ON | {"ROCM_MOE_STRICT": "1", "ROCM_MOE_CACHE": str(tmp_path / "races")}
    switches["ROCM_MOE_WARMING"] = "1"  # no time limit, however slowly this host compiles
    on = run_engine(tmp_path / "on", model, steps=40, switches=switches, options=options)
    print("\n", on.report()["race"])
    for entry in on.report()["entries"]:
        print(entry["operator"], entry["backend"], entry["passed_over"], entry["notes"])
    for path in (tmp_path / "races").glob("*.json"):
        samples = (e for e in json.loads(path.read_text())["entries"] if "sample" in e["problem"])
        print(*(step for entry in samples for step in entry["steps"]), sep="\n")

    off = run_engine(tmp_path / "off", model, steps=40, options=options)
    apart = gap(on.result["logprobs"], off.result["logprobs"])
    held = [json.loads((run.folder / "memory.json").read_text())["allocated"] for run in (on, off)]
    print(f"gap {apart:.4f}; {(extra := (held[0] - held[1]) / 2**20):.1f} MiB more allocated")
    experts = on.entries("experts")["routed_experts"]
    won = experts["backend"] == "triton"
    verdict = experts["notes"][0] if won else experts["passed_over"]["triton"]
    assert verdict.startswith("on a sample of 32 experts") and "OAITriton" in verdict
    assert apart < ROUNDING and on.result["compiled_while_serving"] == 0
    assert extra < 8  # each of the sample's two copies has 13 MiB
