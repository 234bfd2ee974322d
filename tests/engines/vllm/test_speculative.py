"""The real vLLM engine with MTP, on the GPU if there is one."""

import pytest

from testing.checkpoints import Size, write_checkpoint
from testing.engine import ON, assert_same_within_rounding, run_engine

from .test_engine import FP8_NOISE

pytestmark = pytest.mark.engine
SIZE = Size(layers=2, hidden=256, heads=2, q_rank=128, width=128, experts=32, top_k=2)
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
TRITON = {f"ROCM_MOE_{operator}": "triton" for operator in ("ROUTER", "LINEAR", "EXPERTS")}


def test_the_tokens_stay_the_same_and_the_drafts_layers_are_ours(tmp_path):
    model = write_checkpoint(tmp_path / "model", "deepseek", SIZE, mtp=True)
    switches = ON | TRITON | {"ROCM_MOE_STRICT": "1"}
    short = MTP | {"max_model_len": 16, "max_num_batched_tokens": 16}
    off = run_engine(tmp_path / "off", model, options=short)
    on = run_engine(tmp_path / "on", model, options=short, switches=switches)
    for ours, theirs in zip(on.result["answers"], off.result["answers"], strict=True):
        assert_same_within_rounding(ours, theirs, FP8_NOISE)
    drafts = {
        (entry["operator"], entry["backend"])
        for entry in on.report()["entries"]
        if any(f"layers.{SIZE.layers}." in name for name in entry["layers"])
    }
    assert drafts == {("router", "triton"), ("linear", "triton"), ("experts", "triton")}
