"""The tuning file's format."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from rocm_moe_plugin.aiter_tables.installed import AiterTables
from rocm_moe_plugin.forecast.deployment import problems
from rocm_moe_plugin.gemm.linear.problem import LinearProblem
from rocm_moe_plugin.kernels.launch import Launch
from rocm_moe_plugin.measure.tuning_file import FORMAT, load_tuning, read_tuning
from rocm_moe_plugin.models.config import load_config
from rocm_moe_plugin.models.shard import shard_of
from rocm_moe_plugin.operators import OPERATORS
from rocm_moe_plugin.planning.choose import choose
from rocm_moe_plugin.planning.operator import Context
from rocm_moe_plugin.planning.selection import FALLBACK, EngineKernel, Host
from rocm_moe_plugin.planning.tuning import Tuning, read_launch
from rocm_moe_plugin.runtime.device import Device
from rocm_moe_plugin.runtime.files import InputError
from testing.machines import MI300X, MI355X

from .examples import measured, write

PROBLEM = LinearProblem(n=2112, k=7168, fp8=MI300X.fp8)
KEY = OPERATORS["linear"].tuning_key(PROBLEM)
ENTRY = measured(PROBLEM, {8: Launch(16, 64, 2), 16: "triton"}, replace(MI300X, rocm=None))


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "tuning.json", ENTRY)


def edit(path, change):
    document = json.loads(path.read_bytes())
    change(document, document["entries"][0])
    path.write_text(json.dumps(document))


def test_the_manuals_example_of_version_1_is_read(tmp_path):
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    [example] = [text for text in re.findall(r"```json\n(.*?)```", manual, re.S) if FORMAT in text]
    (tmp_path / "v1.json").write_text(example)
    found = read_tuning(tmp_path / "v1.json").find("linear", KEY, MI300X)
    assert (found.layout, found.backends) == ("bpreshuffle", ["triton", "aiter"])
    assert read_launch(Launch, found.steps[0].launch) == Launch(16, 64, 8, quantizes=True)


def test_an_entry_replaces_only_the_one_for_its_device_and_problem(path):
    others = replace(ENTRY, problem=KEY | {"n": 512}), replace(ENTRY, device=Device("X", "gfx9", 1))
    again = replace(ENTRY, layout="bpreshuffle")
    assert read_tuning(write(path, *others, again)).measurements == (*others, again)


def test_what_a_later_release_adds_is_passed_over_and_kept(path):
    def add(document, entry):
        document["comment"], entry["watts"] = "rack 4", 700
        document["entries"].append(entry | {"operator": "attention"})

    edit(path, add)
    assert read_tuning(path).find("linear", KEY, MI300X) == ENTRY
    assert (
        "ignoring the entries for 'attention'"
        in read_tuning(path).warnings(MI300X, {}, OPERATORS)[0]
    )
    document = json.loads(write(path, replace(ENTRY, device=MI355X)).read_text())
    assert document["comment"] == "rack 4"
    assert [entry.get("watts") for entry in document["entries"]] == [700, 700, None]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda d, e: d.update(format_version=2), "format_version 2.*upgrade"),
        (lambda d, e: d.pop("format"), "not a tuning file"),
        (lambda d, e: d.update(entries={}), "entries must be a list; got {}"),
        (lambda d, e: e.pop("device"), r"entries\[0\]: device must be an object"),
        (lambda d, e: e["steps"].reverse(), "tokens must rise"),
        (lambda d, e: e["steps"][1].update(us="8,0"), r"steps\[1\]: us must be .*'8,0'"),
        (lambda d, e: e["steps"][0].update(us=float("nan")), "us must be a number above 0"),
        (lambda d, e: e.update(backend="aiter"), "backend is 'aiter', but its steps"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(change, said, path):
    edit(path, change)
    with pytest.raises(InputError, match=f"ROCM_MOE_TUNING: .*{said}"):
        load_tuning(path)


def test_whole_numbers_may_be_written_with_a_point(path):
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    launch = read_tuning(path).find("linear", KEY, MI300X).steps[0].launch
    assert repr(read_launch(Launch, launch)) == repr(Launch(16, 64, 2))


def test_the_digest_follows_the_content_and_not_how_it_was_saved(path):
    digest = read_tuning(path).digest
    path.write_text(path.read_text().replace("\n", "\r\n  "), encoding="utf-8-sig")
    assert read_tuning(path).digest == digest
    edit(path, lambda d, e: e["steps"][0]["launch"].update(splits=4))
    assert read_tuning(path).digest != digest


@pytest.mark.parametrize(
    ("name", "cus", "used"),
    [("AMD Instinct MI300X VF", 304, True), ("MI325X", 304, False), ("MI300X", 38, False)],
    ids=["under another driver's name", "faster memory", "a partition"],
)
def test_entries_hold_for_one_model_of_gpu(name, cus, used):
    tuning, gpu = Tuning((ENTRY,)), Device(name, "gfx942", cus)
    assert (tuning.find("linear", KEY, gpu) is ENTRY) == used
    assert any("ignoring" in warning for warning in tuning.warnings(gpu, {}, OPERATORS)) != used


def test_other_library_versions_are_a_warning():
    tuning = Tuning((replace(ENTRY, versions={"triton": "3.6.0", "torch": "2.11"}),))
    [warning] = tuning.warnings(MI300X, {"triton": "3.7.0", "torch": "2.11"}, OPERATORS)
    assert "triton 3.6.0, not 3.7.0" in warning and "torch" not in warning


def test_a_version_1_file_as_tune_wrote_it_on_a_gpu_opens_whole():
    measurements = read_tuning(Path(__file__).with_name("h200_version_1.json")).measurements
    steps = [step for measurement in measurements for step in measurement.steps]
    assert (len(measurements), len(steps)) == (10, 106)
    assert [(s.tokens, s.backend, s.us) for s in steps if s.us != s.default_us] == [
        (512, "triton", 10.41),
        (128, "triton", 24.46),
        (256, "engine", 32.63),
    ]


def test_every_entry_of_the_version_1_file_is_found_and_followed():
    tuning = read_tuning(Path(__file__).with_name("h200_version_1.json"))
    host, found = Host.assumed(tuning.measurements[0].device), []
    shard = shard_of(load_config("deepseek-v3"), tp=8)
    for name, problem in problems(shard, host.device, 8192):
        measurement = OPERATORS[name].measurement(problem, tuning, host.device)
        engine = EngineKernel(measurement.engine_kernel, weights=FALLBACK)
        plan = choose(
            OPERATORS[name], problem, Context(host, AiterTables(None), engine, tuning=tuning)
        )
        assert plan.tuned, plan.notes
        for step in measurement.steps:
            assert plan.at(step.tokens).backend == step.backend
            assert bool(plan.at(step.tokens).launch) == bool(step.launch)
        found.append(tuning.measurements.index(measurement))
    assert sorted(found) == list(range(10))


@pytest.mark.parametrize("generic", ["AMD Radeon Graphics", ""])
def test_a_generic_name_matches_any_gpu_of_its_architecture_and_size(generic):
    unnamed = Device(generic, "gfx942", 304)
    assert Tuning((ENTRY,)).find("linear", KEY, unnamed) is ENTRY
    assert Tuning((replace(ENTRY, device=unnamed),)).find("linear", KEY, MI300X)
    assert Tuning((ENTRY,)).find("linear", KEY, replace(unnamed, compute_units=80)) is None


def test_runs_that_write_one_file_at_once_keep_every_entry(tmp_path):
    entries = [replace(ENTRY, problem=KEY | {"n": n}) for n in range(1, 33)]
    with ThreadPoolExecutor(8) as runs:
        list(runs.map(partial(write, tmp_path / "tuning.json"), entries))
    stored = read_tuning(tmp_path / "tuning.json").measurements
    assert sorted(entry.problem["n"] for entry in stored) == list(range(1, 33))
