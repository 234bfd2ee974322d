"""`rocm-moe merge-tuning`."""

import json
import math
from pathlib import Path

import pytest

from rocm_moe_plugin.measure import tuning_file
from rocm_moe_plugin.measure.tuning_file import read_tuning, record
from rocm_moe_plugin.planning.tuning import Measurement, TimedStep
from rocm_moe_plugin.runtime.device import KNOWN_DEVICES


def write(name, gpu, us_by_n):
    for n, us in us_by_n.items():
        steps = (TimedStep(8, "triton", None, us, 10.0),)
        record(Path(name), Measurement("linear", {"n": n}, KNOWN_DEVICES[gpu], "plain", steps, "x"))
    return name


def times(name, gpu):
    found = (
        read_tuning(Path(name)).find("linear", {"n": n}, KNOWN_DEVICES[gpu]) for n in (1, 2, 3)
    )
    return [entry and entry.steps[0].us for entry in found]


def test_the_later_entry_counts_and_no_other_is_lost(rocm_moe):
    first, second = write("a", "mi300x", {1: 1.0, 2: 2.0}), write("b", "mi300x", {2: 4.0})
    document = json.loads(Path(first).read_text())
    document["entries"][0]["comment"] = "mine"
    Path(first).write_text(json.dumps(document))
    out = write("out", "mi355x", {3: 3.0})
    result = rocm_moe("merge-tuning", first, second, "-o", out, "--json")
    assert (result.status, result.json["entries"], result.json["replaced"]) == (0, 3, 1)
    assert (times(out, "mi300x"), times(out, "mi355x")) == ([1, 4, None], [None, None, 3])
    assert '"comment": "mine"' in Path(out).read_text()


def test_entries_are_lent_only_to_a_like_gpu_and_never_replace_its_own(rocm_moe):
    files = write("own", "mi325x", {1: 5.0}), write("like", "mi300x", {1: 1.0, 2: 2.0})
    assert rocm_moe("merge-tuning", *files, "-o", "out", "--also-for", "MI325X").status == 0
    assert (times("out", "mi325x"), times("out", "mi300x")) == ([5, 2, None], [1, 2, None])
    refused = rocm_moe("merge-tuning", *files, "-o", "other", "--also-for", "mi308x")
    assert refused.status == 2 and "gfx942 with 80 CUs" in refused.err
    [warning] = read_tuning(Path("like")).warnings(KNOWN_DEVICES["mi325x"], {}, ["linear"])
    assert "merge-tuning --also-for" in warning


def test_an_input_is_never_the_output(rocm_moe):
    before = Path(write("a", "mi300x", {1: 1.0})).read_text()
    assert rocm_moe("merge-tuning", "a", write("b", "mi300x", {2: 1.0}), "-o", "./a").status == 2
    assert Path("a").read_text() == before


def annotate(name, **notes):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | notes))
    return name


def test_top_level_fields_are_kept_and_one_that_clashes_is_named(rocm_moe):
    first = annotate(write("a", "mi300x", {1: 1.0}), remark="at 500 W", rack=7)
    second = annotate(write("b", "mi300x", {2: 1.0}), remark="at 750 W", rack=7, owner="b")
    out = annotate(write("out", "mi300x", {3: 1.0}), owner="out")
    result = rocm_moe("merge-tuning", first, second, "-o", out)
    merged = json.loads(Path(out).read_text())
    assert (merged["remark"], merged["rack"], merged["owner"]) == ("at 500 W", 7, "out")
    assert "left out 'remark' of b" in result.out and "'rack'" not in result.out
    assert rocm_moe("merge-tuning", first, second, "-o", out, "--json").json["left_out"] == [
        {"file": "b", "field": "remark"},
        {"file": "b", "field": "owner"},
    ]


def test_an_entry_that_is_lent_twice_still_says_where_it_was_measured(rocm_moe):
    rocm_moe("merge-tuning", write("a", "mi300x", {1: 1.0}), "-o", "b", "--also-for", "mi325x")
    annotate("b", entries=[e for e in entries("b") if "measured_on" in e])
    rocm_moe("merge-tuning", "b", "-o", "c", "--also-for", "mi300x")
    assert [e["measured_on"] for e in entries("c")] == [KNOWN_DEVICES["mi300x"].name] * 2


def entries(name):
    return json.loads(Path(name).read_text())["entries"]


def test_a_file_may_reach_the_size_limit_but_is_never_written_over_it(rocm_moe, monkeypatch):
    first, second = write("a", "mi300x", {1: 1.0}), write("b", "mi300x", {2: 2.0})
    monkeypatch.setattr(tuning_file, "MAX_BYTES", Path(first).stat().st_size)
    result = rocm_moe("merge-tuning", first, second, "-o", "out")
    assert result.status == 2 and "over the limit" in result.err and not Path("out").exists()
    assert rocm_moe("merge-tuning", first, "-o", "out").status == 0
    with pytest.raises(OSError, match="over the limit"):
        write("out", "mi300x", {3: 3.0})
    assert times("out", "mi300x") == [1, None, None]


@pytest.mark.parametrize("us", [0.0, math.nan, math.inf])
def test_a_measurement_that_could_not_be_read_back_is_not_written(tmp_path, us):
    path = write(tmp_path / "a", "mi300x", {1: 1.0})
    with pytest.raises(OSError, match="us must be a number above 0"):
        write(path, "mi300x", {2: us})
    assert times(path, "mi300x") == [1, None, None]
