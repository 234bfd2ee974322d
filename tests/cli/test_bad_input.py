"""Every command answers a bad switch or an odd file with one line and exit 2."""

import json
import os
import shlex
from pathlib import Path

import pytest

from rocm_moe_plugin.cli import machine
from rocm_moe_plugin.models.builtin import BUILTIN_MODELS
from rocm_moe_plugin.runtime import files
from testing.machines import MI355X, write_table

TABLE = "configs/a8w8_blockscale_bpreshuffle_tuned_gemm.csv"
EXPLAIN = "explain --device mi355x --max-tokens 4"


@pytest.fixture(autouse=True)
def _inputs(rocm_moe, monkeypatch):
    monkeypatch.setattr(files, "_PIPE_WAIT_SECONDS", 0)
    monkeypatch.setattr(machine, "has_torch", lambda: False)  # so no command gets to its kernels
    for folder in "configs", "model":
        Path(folder).mkdir()
    write_table(Path(TABLE), MI355X, [(2112, 7168)])
    Path("model/config.json").write_text(json.dumps(BUILTIN_MODELS["glm-5"]))


def refusal(result):
    [line] = result.err.splitlines()
    assert result.status == 2 and line.startswith("rocm-moe: error: ") and not result.out
    return line


@pytest.mark.parametrize(
    "command",
    [f"{EXPLAIN} model", "check", "bench model", "tune model -o out.json", f"tables lint {TABLE}"],
)
@pytest.mark.parametrize(
    "name",
    [
        "CU_NUM",
        *(f"ROCM_MOE_{name}" for name in ("PLUGIN", "ROUTER", "LINEAR", "EXPERTS", "STRICT")),
        "ROCM_MOE_AUTOTUNE",
        "ROCM_MOE_ENGINE_VERSION",
    ],
)
def test_a_bad_switch_is_named(name, command, rocm_moe, monkeypatch):
    monkeypatch.setenv(name, "a\nb")
    line = refusal(rocm_moe(*command.split()))
    assert name in line and r"'a\nb'" in line


ODD_FILES = {
    "pipe": os.mkfifo,
    "loop": lambda path: path.symlink_to(path),
    "device": lambda path: path.symlink_to("/dev/zero"),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
}


@pytest.mark.parametrize("kind", ODD_FILES)
@pytest.mark.parametrize(
    "command",
    [
        f"{EXPLAIN} ./odd",
        f"{EXPLAIN} model --aiter-tables odd",
        "check ./odd",
        "tune ./odd -o out.json",
        "tune model -o odd",
        "merge-tuning odd -o out.json",
        "tables lint odd",
        f"tables diff {TABLE} odd",
        "tables merge odd -o out.csv",
    ],
)
def test_an_odd_file_is_named(command, kind, rocm_moe):
    ODD_FILES[kind](Path("odd"))
    assert "odd" in refusal(rocm_moe(*command.split()))


@pytest.mark.parametrize("kind", ["pipe", "loop"])
@pytest.mark.parametrize("command", [f"{EXPLAIN} model --untuned-csv", "tables merge configs -o"])
def test_an_odd_output_is_named(command, kind, rocm_moe):
    ODD_FILES[kind](Path("odd"))
    assert "odd" in refusal(rocm_moe(*command.split(), "odd"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "it is empty"),
        ('{"a": [1,', "it is cut short at line 1"),
        ('{"a": 1,\n}', "a comma comes before the }"),
        ("// mine\n{}", "which reads '// mine'"),
        ("<!doctype html>", "which reads '<!doctype html>'"),
    ],
)
def test_what_is_not_json_is_refused_with_its_cause(text, cause, rocm_moe):
    Path("model/config.json").write_text(text)
    assert cause in refusal(rocm_moe("explain", "model"))


@pytest.mark.parametrize("spelling", ["{}", "absent/../{}", "link", "hard"])
@pytest.mark.parametrize(
    ("command", "source"),
    [
        (f"{EXPLAIN} model --untuned-csv", "model/config.json"),
        (f"{EXPLAIN} model --aiter-tables configs --untuned-csv", TABLE),
        ("tune model -o", "model/config.json"),
        ("tables merge configs -o", TABLE),
    ],
)
def test_no_command_overwrites_an_input(command, source, spelling, rocm_moe):
    before = Path(source).read_bytes()
    os.symlink(source, "link")
    os.link(source, "hard")
    assert "one of the inputs" in refusal(rocm_moe(*command.split(), spelling.format(source)))
    assert Path(source).read_bytes() == before


def test_printed_commands_are_quoted(rocm_moe, tmp_path):
    model, todo = Path("model").rename("my $(model)"), tmp_path / "a b;c.csv"
    tables = Path("configs").rename(tmp_path / "aiter's tables")
    flags = "--verbose", "--no-aiter", "--untuned-csv", todo, "--aiter-tables", tables
    first, *_, tuner, merge, _, _ = rocm_moe(*EXPLAIN.split(), model, *flags).out.splitlines()
    assert shlex.split(first.partition("run: ")[2]) == ["rocm-moe", "bench", str(model)]
    assert shlex.split(tuner)[-3:] == [str(todo), "-o", "tuned.csv"]
    write_table(Path("tuned.csv"), MI355X, [(512, 6144)])
    assert "wrote 4 rows" in rocm_moe(*shlex.split(merge)[1:]).out
