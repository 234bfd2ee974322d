"""The arithmetic behind the published figures. Nothing here is timed."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import format_tables, overheads, render
from benchmarks.markdown import ROOT, filled
from benchmarks.result_file import Results
from benchmarks.spans import Kernel, profile_kernels, span_us, step_replays


def kernels(launch, *intervals_us):
    return [Kernel(1000 * start, 1000 * end, launch) for start, end in intervals_us]


@pytest.mark.parametrize(
    ("intervals", "span"),
    [
        pytest.param([(5, 15)], 10, id="one kernel"),
        pytest.param([(0, 10), (14, 20)], 20, id="a gap counts"),
        pytest.param([(0, 10), (2, 12), (12, 15)], 15, id="two streams overlap"),
        pytest.param([(0, 30), (5, 10), (11, 12)], 30, id="the last to start is not the last out"),
        pytest.param([(8, 9), (3, 7), (4, 6)], 6, id="listed stream by stream"),
    ],
)
def test_a_span_runs_from_the_first_start_to_the_last_end(intervals, span):
    assert span_us(kernels(1, *intervals)) == span


def test_decode_steps_leave_out_prefill_sampling_and_the_hosts_pauses():
    prefill = kernels(1, (0, 5), (5, 9)) + kernels(2, (20, 25), (25, 29))
    first = kernels(3, (100, 110), (110, 130), (112, 128), (130, 135), (136, 140))
    second = kernels(5, (900, 910), (910, 930), (912, 933), (933, 938), (939, 943))
    profile = [*prefill, *first[:2], *second[:2], *kernels(4, (141, 150)), *first[2:], *second[2:]]
    assert [span_us(step) for step in step_replays(profile, 2)] == [40, 43]


@pytest.mark.parametrize("launches", [0, 6])
def test_steps_that_are_not_one_graph_each_are_refused(launches):
    profile = [kernel for i in range(launches) for kernel in kernels(i, (2 * i, 2 * i + 1))]
    with pytest.raises(ValueError, match=f"each of 2 decode steps; the profile has {launches} "):
        step_replays(profile, 2)


@pytest.mark.gpu
def test_the_profiler_groups_a_replays_kernels_across_streams():
    x, y = torch.ones(2, 1 << 20, device="cuda")
    side = torch.cuda.Stream()
    x.neg_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y.neg_().neg_()
        x.neg_().neg_()
        torch.cuda.current_stream().wait_stream(side)
    profile = profile_kernels(lambda: [(graph.replay(), x.neg_()) for _ in range(3)])
    assert [len(step) for step in step_replays(profile, 3)] == [4, 4, 4]


def test_a_wrappers_cost_is_found_despite_drift_and_a_bonus_for_going_second(monkeypatch):
    clock = SimpleNamespace(us=0.0, calls=0, last=None)

    def call(side, us):
        clock.calls += 1
        clock.us += us + clock.calls // 50 * 40 - 30 * (clock.last == "engine" != side)
        clock.us += 500 * (clock.calls % 17 == 0)  # the host is interrupted
        clock.last = side

    monkeypatch.setattr(overheads, "perf_counter", lambda: clock.us / 1e6)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    costs = {"engine": 700, "wrapped": 702, "compiled": 600}
    samples = overheads.in_steps({s: {"block": partial(call, s, us)} for s, us in costs.items()})
    assert overheads.paired_difference(samples["wrapped"]["block"], samples["engine"]["block"]) == 2


def test_the_table_of_host_times_leaves_a_cell_empty_where_a_layer_is_compiled():
    results = json.loads(render.RECORDED.read_text())
    us = {"ours": 1, "torch.mm": 2, "engine": 3, "added": 4}
    for engine in results["serving"]:
        engine["host_us"] = {"router": us, "linear": {"ours": 6, "torch.mm": 7}}
    rows = render.sections(results)["served_host"].splitlines()[2:]
    assert rows == ["| router | 1 | 2 | 3 | 4 |", "| linear | 6 | 7 |  |  |"]


def test_measuring_one_part_again_keeps_the_others_and_their_provenance(tmp_path):
    path = tmp_path / "benchmark.json"
    first = Results(path, {"card": "H200", "commit": "old"})
    for part in ("serving", "serving", "overheads"):
        first.record(part, {"us": 1})
    Results(path, {"card": "H200", "commit": "new"}).record("serving", {"us": 2})
    assert json.loads(path.read_text()) == {
        "runs": [
            {"card": "H200", "commit": "old", "parts": ["overheads"]},
            {"card": "H200", "commit": "new", "parts": ["serving"]},
        ],
        "serving": [{"us": 2}],
        "overheads": [{"us": 1}],
    }
    with pytest.raises(ValueError, match="holds figures from H200, not MI300X"):
        Results(path, {"card": "MI300X"})


def test_other_formats_show_the_best_swept_tile_and_keep_held_out_shards_apart():
    swept = {"vLLM Triton (16, 32, 64, 4)": 50, "vLLM Triton (16, 64, 64, 4)": 40}
    cell = {"tokens": 1, "bytes_moved": 10**7}
    results = {
        "runs": json.loads(render.RECORDED.read_text())["runs"][:1],
        "expert_formats": [
            cell | {"shard": "Kimi-K2.5 TP8", "us": {"ours": 20, "vLLM Triton": 100} | swept},
            cell | {"shard": "Kimi-K2.5 EP8", "us": {"ours": 40, "vLLM Triton": 80}},
        ],
    }
    results["runs"][0] |= {"parts": ["expert_formats"], "copy_bytes_per_s": 10**12}
    sections = render.sections(results)
    assert "| Kimi-K2.5 TP8 | 1 | **20.0** | 100.0 | 40.0 | 50.0% |  |" in sections["formats"]
    assert "| Kimi-K2.5 EP8 | 1 | **40.0** | 80.0 |  | 25.0% | yes |" in sections["formats"]
    assert "| INT4, GPTQ | vLLM Triton | 5.00x |" in sections["format_speedups"]
    assert "| INT4, GPTQ, held out | vLLM Triton | 2.00x |" in sections["format_speedups"]
    assert "| INT4, GPTQ, held out | 25% |" in sections["format_bandwidth"]


def test_a_range_of_tokens_shows_its_geometric_mean_and_its_worst_cell():
    cells = [
        {"shard": "Kimi-K2.5 TP8", "tokens": tokens, "us": {"ours": 10, "Marlin": marlin}}
        for tokens, marlin in ((2, 5), (8, 80), (1024, 30))
    ]
    assert "| Marlin |  | 2.00x (0.50x) |  | 3.00x |" in format_tables.speedups(cells)


@pytest.mark.parametrize("path", render.PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_each_page_shows_the_recorded_figures(path):
    page = path.read_text()
    assert filled(page, render.sections(json.loads(render.RECORDED.read_text()))) == page


def test_every_generated_section_is_on_a_page():
    pages = "".join(path.read_text() for path in render.PAGES)
    names = render.sections(json.loads(render.RECORDED.read_text()))
    assert [name for name in names if f"<!-- {name} -->" not in pages] == []
