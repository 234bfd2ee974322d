"""`rocm-moe merge-tuning`."""

import json
from pathlib import Path

from rocm_moe_plugin.device import KNOWN_DEVICES
from rocm_moe_plugin.tuning.measured import Measurement, TimedStep
from rocm_moe_plugin.tuning.tuning_file import read_tuning, record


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
