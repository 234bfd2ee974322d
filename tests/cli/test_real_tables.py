"""Folders of tables from before and after a bulk merge that lost rows and left collisions.

Each test runs on the small, invented history in `table_history`, and on aiter's own tables if a
copy of them lies beside the repository.
"""

import csv
from pathlib import Path

import pytest

OURS = Path(__file__).parent / "table_history"
AITERS = Path(__file__).parents[3] / "shared/data/aiter-tables"
GEMM, FMOE = "a8w8_blockscale_tuned_gemm", "tuned_fmoe"


def on_aiters(*values):
    absent = pytest.mark.skipif(not AITERS.is_dir(), reason="no copy of aiter's own tables")
    return pytest.param(AITERS, *values, marks=absent)


@pytest.mark.parametrize(
    ("data", "family", "collisions", "rows"),
    [
        (OURS, "gemm", 3, 6),
        (OURS, "fmoe", 2, 4),
        on_aiters("gemm", 223, 14129),
        on_aiters("fmoe", 65, 1622),
    ],
)
def test_collisions_go_to_the_expected_winners(data, family, collisions, rows, rocm_moe):
    folder = data / "3-colliding"
    linted = rocm_moe("tables", "lint", folder, "--family", family, "--json").json
    assert linted["families"][family]["counts"]["collision"] == collisions

    merged = rocm_moe("tables", "merge", folder, "--family", family, "-o", "out.csv", "--json").json
    with (data / f"expected/dropped_{family}.csv").open() as file:
        expected = {
            (folder / r["file"], int(r["line"]), folder / r["winner_file"], int(r["winner_line"]))
            for r in csv.DictReader(file)
        }
    assert expected == {
        (Path(r["file"]), r["line"], Path(r["winner"]["file"]), r["winner"]["line"])
        for r in merged["dropped"]
    }
    assert len(Path("out.csv").read_text().splitlines()) - 1 == rows
    assert not any(rocm_moe("tables", "diff", folder, "out.csv", "--json").json.values())


@pytest.mark.parametrize(
    ("data", "name", "old", "new", "expected"),
    [
        (OURS, GEMM, 1, 2, (0, 2, 1, 0)),
        (OURS, GEMM, 2, 3, (0, 1, 0, 0)),
        (OURS, FMOE, 1, 2, (3, 0, 0, 0)),
        (OURS, FMOE, 1, 3, (2, 1, 0, 1)),
        on_aiters(GEMM, 1, 2, (0, 6147, 2, 0)),
        on_aiters(GEMM, 2, 3, (0, 6853, 0, 0)),
        on_aiters(FMOE, 1, 2, (751, 0, 0, 0)),
        on_aiters(FMOE, 2, 3, (0, 133, 0, 0)),
        on_aiters(FMOE, 1, 3, (745, 127, 0, 6)),
    ],
)
def test_what_each_step_lost_and_added(data, name, old, new, expected, rocm_moe):
    paths = [next(data.glob(f"{step}-*/{name}.csv")) for step in (old, new)]
    result = rocm_moe("tables", "diff", *paths, "--json").json
    counts = tuple(len(result[kind]) for kind in ("lost", "added", "slower", "unmeasured"))
    assert counts == expected


@pytest.mark.parametrize(
    ("data", "folder", "family", "rows", "counts"),
    [
        (OURS, "malformed", "gemm", 3, {"shifted": 2}),
        (OURS, "head-bpreshuffle", "bpreshuffle", 6, {}),
        on_aiters("malformed", "gemm", 40, {"shifted": 36}),
        on_aiters("head-bpreshuffle", "bpreshuffle", 3455, {}),
    ],
)
def test_lint(data, folder, family, rows, counts, rocm_moe):
    found = rocm_moe("tables", "lint", data / folder, "--json").json["families"][family]
    assert (found["rows"], found["counts"]) == (rows, counts)
