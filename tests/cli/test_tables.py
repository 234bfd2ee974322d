"""`rocm-moe tables`, on small tables written here."""

import csv
import os
import shlex
from pathlib import Path

import pytest

from rocm_moe_plugin.aiter_tables.families import ALL_FAMILIES, BPRESHUFFLE, FMOE, GEMM
from rocm_moe_plugin.aiter_tables.source import MAX_BYTES
from testing.aiter_loader import SAMPLES
from testing.machines import TABLE_HEADER

FMOE_HEADER = (
    f"cu_num,{','.join(FMOE.shape)},block_m,ksplit,kernelName1,kernelName2,err1,us,run_1stage,bw"
)
TYPES = "ActivationType.Silu,torch.bfloat16,torch.int8,torch.int8,QuantType.per_1x128"


def row(m, us=9.5, error=0.0, gfx="gfx950", cus=256):
    return f"{gfx},{cus},{m},512,4096,ck,7,0,{us},tile{us},1.25,2.5,{error}"


def fmoe_row(token, us):
    return f"256,{token},7168,256,257,9,{TYPES},1,0,32,0,up,down,16.7%,{us},0,2.5"


def table(path, *rows, header=TABLE_HEADER):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def places(result):
    return [(f["kind"], Path(f["file"]).name, f["line"]) for f in result.json["findings"]]


def test_lint_gives_each_flaw_with_its_file_and_line(rocm_moe):
    rows = [row(1), row(2, us=-1), "", row(3, error=0.2), row(1, us=10.2), row(4, error=0.05)]
    slipped = [row(5).removeprefix("gfx950,"), row(6).removesuffix(",0.0"), row(7, us="9,5")]
    table("a.csv", *rows, *slipped, row(8).replace("tile9.5,", ""), row(9)[:-18])
    table("b.csv", row(4, us=3), row(4, gfx="gfx1250"), row(10, us=""))
    result = rocm_moe("tables", "lint", "a.csv", "b.csv", "./a.csv", "--json")
    kinds = ["collision", "collision", "shifted", "short", "shifted", "shifted", "short"]
    assert places(result) == [
        ("unmeasured", "a.csv", 3),
        ("inaccurate", "a.csv", 5),
        *((kind, "a.csv", line) for line, kind in enumerate(kinds, 6)),
        ("unmeasured", "b.csv", 4),
    ]
    assert result.status == 1
    message = result.json["findings"][3]["message"]
    assert "b.csv:2, and this row loses: 9.5 us against 3.0" in message


@pytest.mark.parametrize("name", ["fmoe", "fhmoe", "grouped-fmoe"])
def test_lint_names_the_moe_rows_that_aiter_never_looks_up_and_merge_keeps_them(name, rocm_moe):
    header, first, *_ = SAMPLES[name].rows()
    changes = [{"token": str(n)} for n in (1, 3, 32, 48, 64, 32768, 65536, 131072, 262144)]
    changes += [{"q_type": "QuantType.per_128x128"}, {"token": "0"}]
    rows = [",".join((dict(zip(header, first, strict=True)) | each).values()) for each in changes]
    table("a.csv", *rows, header=",".join(header))
    result = rocm_moe("tables", "lint", "a.csv", "--json")
    unreachable = [("unreachable", "a.csv", line) for line in (3, 5, 8, 10, 11)]
    assert result.status == 1 and places(result) == [*unreachable, ("value", "a.csv", 12)]
    assert "token is 48" in result.json["findings"][1]["message"]

    table("a.csv", *rows[:-1], header=",".join(header))
    assert rocm_moe("tables", "merge", "a.csv", "-o", "out.csv").status == 0
    assert read("out.csv") == read("a.csv")


def test_a_gemm_row_is_reached_at_any_m(rocm_moe):
    table("a.csv", *map(row, (3, 48, 1000, 65536)))
    assert rocm_moe("tables", "lint", "a.csv").status == 0


def test_a_folder_means_the_files_that_aiter_would_load(rocm_moe):
    table(f"configs/{GEMM.stem}.csv", row(1))
    table(f"configs/model_configs/x_{GEMM.stem}_y.csv", row(2))
    table(f"configs/model_configs/{GEMM.stem}_untuned.csv", "1,512,4096", header="M,N,K")
    table(f"configs/{GEMM.stem}_backup.csv", row(1))
    table(f"configs/{BPRESHUFFLE.stem}.csv", row(1))
    result = rocm_moe("tables", "lint", "configs", "--json")
    assert result.status == 0
    assert {name: f["rows"] for name, f in result.json["families"].items()} == {
        "gemm": 2,
        "bpreshuffle": 1,
    }
    refused = rocm_moe("tables", "merge", "configs", "-o", "out.csv")
    assert refused.status == 2 and "--family" in refused.err
    table("mine.csv", row(1, us=2))
    assert "--family" in rocm_moe("tables", "lint", "configs", "mine.csv").err
    both = rocm_moe("tables", "lint", "configs", "mine.csv", "--family", "bpreshuffle", "--json")
    assert places(both) == [("collision", f"{BPRESHUFFLE.stem}.csv", 2)]


def test_diff_goes_by_key_across_the_family(rocm_moe):
    table(f"old/{GEMM.stem}.csv", row(1), row(2), row(3), row(4), row(5))
    table(f"moved/{GEMM.stem}.csv", row(3), row(1), row(5))
    table(f"moved/model_configs/{GEMM.stem}_x.csv", row(4), row(2, us="9.50"))
    same = rocm_moe("tables", "diff", "old", "moved", "--json")
    assert same.status == 0 and not any(same.json.values())

    shifted = row(5).removeprefix("gfx950,")
    table("new.csv", row(2, us=10.2), row(3, us=0), row(4, us=1), shifted, row(6))
    result = rocm_moe("tables", "diff", "old", "new.csv", "--json")
    ms = {n: [r["key"]["M"] for r in result.json[n]] for n in result.json if n != "findings"}
    assert ms == {"lost": [1, 5], "added": [6], "slower": [2], "faster": [4], "unmeasured": [3]}
    assert result.status == 1


def test_a_family_that_vanishes_from_a_folder_is_lost(rocm_moe):
    for folder in ("old", "new"):
        table(f"{folder}/{GEMM.stem}.csv", row(1))
    table(f"old/{FMOE.stem}.csv", fmoe_row(1, 5), header=FMOE_HEADER)
    result = rocm_moe("tables", "diff", "old", "new", "--json")
    assert [lost["family"] for lost in result.json["lost"]] == ["fmoe"]


@pytest.mark.parametrize(
    ("loser", "winner", "reason"),
    [
        ((10.2, 0), (9.5, 0), "10.2 us against 9.5"),
        ((-1, 0), (12, 0.2), "unmeasured"),
        ((0, 0), (12, 0), "unmeasured"),
        (("nan", 0), (12, 0), "unmeasured"),
        ((10, 0.2), (12, 0), "errRatio of 0.2"),
        ((12, 0.1), (10, 0.2), "12.0 us against 10.0"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_merge_keeps_the_best_row_and_names_the_other(loser, winner, reason, order, rocm_moe):
    inputs = [table("loser.csv", row(16, *loser), row(1)), table("winner.csv", row(16, *winner))]
    before = [path.read_bytes() for path in inputs]
    result = rocm_moe("tables", "merge", *inputs[::order], "-o", "out.csv", "--json")
    assert result.status == 0
    assert sorted(Path("out.csv").read_text().splitlines()[1:]) == [row(1), row(16, *winner)]
    [dropped] = result.json["dropped"]
    assert (dropped["file"], dropped["line"]) == ("loser.csv", 2) and reason in dropped["reason"]
    assert [path.read_bytes() for path in inputs] == before


def test_merge_fills_in_what_old_files_lack_and_keeps_every_column(rocm_moe):
    old_header = "cu_num,M,N,K,kernelId,us,kernelName,note"
    table("old.csv", '304,8,512,4096,3,7.5,old,"mine, tuned"', header=old_header)
    table("new.csv", row(8, 9, gfx="gfx942", cus=304), row(16).removeprefix("gfx950,"))
    assert rocm_moe("tables", "merge", "new.csv", "old.csv", "-o", "out.csv").status == 0
    first, second = read("out.csv")
    assert set(first) == {*TABLE_HEADER.split(","), "note"}
    assert [first[name] for name in ("gfx", "libtype", "splitK", "us", "note")] == [
        *("gfx942", "ck", "0", "7.5", "mine, tuned")
    ]
    assert [second[name] for name in ("gfx", "M", "K")] == ["gfx950", "16", "4096"]

    table("odd.csv", "228,8,512,4096,3,7.5,old,", header=old_header)
    refused = rocm_moe("tables", "merge", "new.csv", "odd.csv", "-o", "out.csv")
    assert refused.status == 2 and "odd.csv:2 has no gfx" in refused.err


def test_fmoe_rows_collide_whether_a_tag_is_absent_empty_or_zero(rocm_moe):
    table("a.csv", fmoe_row(1, 5), fmoe_row(2, 5), fmoe_row(4, 5), header=FMOE_HEADER)
    tagged = [(1, ",0"), (2, ""), (4, ",flydsl_fallback")]
    rows = [f"gfx950,{fmoe_row(token, 4)}{tag}" for token, tag in tagged]
    table("b.csv", *rows, header=f"gfx,{FMOE_HEADER},_tag")
    assert rocm_moe("tables", "lint", "b.csv").status == 0
    rocm_moe("tables", "merge", "a.csv", "b.csv", "-o", "out.csv")
    assert [(r["token"], r["us"], r["_tag"]) for r in read("out.csv")] == [
        ("1", "4", ""),
        ("2", "4", ""),
        ("4", "5", ""),
        ("4", "4", "flydsl_fallback"),
    ]


CLEAN = "\n".join([TABLE_HEADER, row(16), row(32, us=1234.125), ""])
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",").replace("tile9,", "tile9.")
EUROPEAN = EUROPEAN.replace("tile1234,", "tile1234.")
SAVED = {  # the text, and the cause that lint gives where aiter could not use it
    "BOM and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), None),
    "CR": (CLEAN.replace("\n", "\r"), None),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n  \n\n"), None),
    "rows of commas": (CLEAN.replace("\n", "\n,,,\n"), "empty row"),
    "float splitK": (CLEAN.replace(",7,0,", ",7,0.0,"), "read as floats"),
    "blank splitK": (CLEAN.replace(",7,0,", ",7,,"), "splitK is blank"),
    "no-break space": (CLEAN.replace(",16,", ",\xa016,"), r"M is '\xa016'"),
    "big-endian UTF-16": (f"\ufeff{CLEAN}".encode("utf-16-be"), "utf-16"),
    "Chinese title": (f"调优结果\n{CLEAN}".encode("gbk"), "not saved as utf-8"),
    "BOM, then Windows": (f"\ufeff{CLEAN}".encode() + b"# \xe9\n", ":4: format: aiter cannot"),
    "Windows title": (f"Mesuré\n{CLEAN}".encode("cp1252"), "not saved as utf-8"),
    "Windows grouping": (EUROPEAN.replace(";1234,", ";1\xa0234,").encode("cp1252"), "grouped"),
    "whole floats": (CLEAN.replace(",512,", ",512.0,"), None),
    "empty last column": (CLEAN.replace("\n", ",\n"), None),
    "no gfx": (CLEAN.replace("gfx950,", "").replace("gfx,", ""), None),
    "UTF-16": (CLEAN.encode("utf-16"), "utf-16"),
    "tabs": (CLEAN.replace(",", "\t"), r"separated by '\t'"),
    "semicolons": (EUROPEAN, "decimal commas"),
    "grouped digits": (EUROPEAN.replace(";1234,125", ";1.234,125"), "grouped digits"),
    "grouped sizes": (CLEAN.replace(",4096,", ',"4,096",'), "grouped digits"),
    "sizes with points": (EUROPEAN.replace(";4096;", ";4.096;"), "grouped digits"),
    "quoted commas": (CLEAN.replace(",9.5,", ',"9,5",'), "decimal commas"),
    "header": (CLEAN.replace("cu_num,M", " CU Num ,m"), "named cu_num, M"),
    "spaces": (CLEAN.replace(",", ", "), "spaces around"),
    "title": (f"Tuned, by me\n\n{CLEAN}", "Tuned, by me"),
    "header twice": (
        CLEAN.replace("\ngfx950,256,32", f"\n{TABLE_HEADER}\ngfx950,256,32"),
        "repeat",
    ),
    "comment": (f"{CLEAN}# the end\n", "comments"),
    "stray separators": (CLEAN.replace(",0.0\n", ",0.0,\n"), "more separators"),
}


@pytest.mark.parametrize(("text", "cause"), SAVED.values(), ids=SAVED)
def test_tables_as_people_save_them_merge_to_the_clean_one(text, cause, rocm_moe):
    Path("saved.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert rocm_moe("tables", "merge", "saved.csv", "-o", "out.csv").status == 0
    assert Path("out.csv").read_text() == CLEAN
    linted = rocm_moe("tables", "lint", "saved.csv")
    assert linted.status == bool(cause) and (cause or "no findings") in linted.out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("M,N,K\n1,2,3\n", "lacks cu_num (is it a tuner's input?)"),
        ("PK\x03\x04\x14\0", "workbook"),
        (CLEAN.replace("tile9.5", "tile\0"), "not text: line 2 has a NUL byte"),
        (CLEAN.replace("bw", "US"), "'us' twice"),
        (CLEAN.replace("tile9", '"tile9'), "in.csv:2: unexpected end of data"),
        (CLEAN.replace(",9.5,", ',"1,234",'), "'1,234', which may be thousands or a fraction"),
        (EUROPEAN.replace(";9,5;", ";1.234;"), "'1.234', which may be thousands or a fraction"),
        (CLEAN.replace(",512,", ",1.000,"), "N is '1.000'"),
        (CLEAN.replace(",ck,", ",CK,"), "libtype is 'CK'"),
        (CLEAN[: CLEAN.index("34.125")], "it lacks kernelName"),
    ],
)
def test_what_cannot_be_read_stops_a_merge_with_the_cause(text, cause, rocm_moe):
    Path("in.csv").write_text(text)
    Path("out.csv").write_text("before")
    result = rocm_moe("tables", "merge", "in.csv", "-o", "out.csv", "--json")
    assert result.status == 2 and cause in result.err and cause in result.json["error"]
    assert Path("out.csv").read_text() == "before"


def test_whole_numbers_that_pandas_wrote_with_a_point_are_merged_as_whole(rocm_moe):
    table("a.csv", "gfx950,256.0,16.0,128,128,ck,3.0,0.0,2.0,tile_1.0,1,1,0")
    assert rocm_moe("tables", "merge", "a.csv", "-o", "out.csv").status == 0
    assert "\ngfx950,256,16,128,128,ck,3,0,2.0,tile_1.0," in Path("out.csv").read_text()


def test_a_file_over_the_limit_is_refused_by_its_size(rocm_moe):
    os.truncate(table("huge.csv"), MAX_BYTES + 1)
    result = rocm_moe("tables", "lint", "huge.csv")
    assert result.status == 2 and "limit of 256 MiB" in result.err


def test_merge_writes_neither_over_nor_among_its_inputs(rocm_moe):
    source = table(f"configs/{GEMM.stem}.csv", row(1), row(1, us=2))
    before = source.read_bytes()
    Path("link.csv").symlink_to(source)
    os.link(source, "hard.csv")
    other = table(f"configs/{FMOE.stem}.csv", fmoe_row(1, 5), header=FMOE_HEADER)
    Path("other.csv").symlink_to(other)
    inputs = [source, "link.csv", "hard.csv", f"absent/../{source}", other, "other.csv", "configs"]
    misread = [f"configs/model_configs/{GEMM.stem}_all.csv", "a:b.csv", "a.gz", f"{FMOE.stem}.csv"]
    for output in inputs + misread:
        assert rocm_moe("tables", "merge", "configs", "--family", "gemm", "-o", output).status == 2
    assert source.read_bytes() == before and set(Path("configs").iterdir()) == {source, other}


def test_a_failed_write_leaves_the_old_file_and_no_other(rocm_moe, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    table("in.csv", row(1))
    Path("out.csv").write_text("before")
    monkeypatch.setattr(os, "fsync", full)
    result = rocm_moe("tables", "merge", "in.csv", "-o", "out.csv")
    assert result.status == 2 and "No space" in result.err
    assert Path("out.csv").read_text() == "before" and sorted(os.listdir()) == ["in.csv", "out.csv"]


def test_cell_text_cannot_steer_the_terminal(rocm_moe):
    table("in\x07.csv", row(1).replace("ck", '"\x1b[2J\nno findings\u202e"'))
    out = rocm_moe("tables", "lint", "in\x07.csv").out
    assert r"in\x07.csv:2: value" in out and r"\x1b[2J\nno findings\u202e" in out
    assert all(line.isprintable() for line in out.split("\n"))


@pytest.mark.parametrize("name", ALL_FAMILIES)
def test_each_family_is_known_by_its_content_and_keeps_its_keys(name, rocm_moe):
    header, *rows = SAMPLES[name].rows()
    table("mine.csv", *map(",".join, rows), header=",".join(header))
    result = rocm_moe("tables", "merge", "mine.csv", "-o", "my out;.csv")
    assert read("my out;.csv") == read("mine.csv")
    assert shlex.split(result.out.splitlines()[-1]) == [
        "export",
        f"{ALL_FAMILIES[name].variable}={Path('my out;.csv').resolve()}",
    ]
    assert set(ALL_FAMILIES[name].key) - {"_tag"} == set(SAMPLES[name].key)


DTYPED = TABLE_HEADER.replace("K,lib", "K,q_dtype_w,lib"), row(1).replace("ck", "torch.int8,ck")
GROUPED = TABLE_HEADER.replace("K,lib", "K,group_size,lib"), row(1).replace("ck", "32,ck")


@pytest.mark.parametrize(
    ("name", "lines", "flags", "cause"),
    [
        ("a.csv", DTYPED, [], "may be a8w8 or a8w8-bpreshuffle"),
        ("a.csv", DTYPED, ["--family", "gemm"], "has the columns of a8w8"),
        (f"{GEMM.stem}.csv", DTYPED, [], "has the columns of a8w8"),
        ("a.csv", GROUPED, [], "of no family"),
        ("a16w4_tuned_gemm.csv", (TABLE_HEADER, row(1)), [], "pass --family"),
        ("a.csv", ("M,N,K,bias,outdtype,splitK,us", "1,2,3,True,x,1,5"), [], "lacks cu_num"),
        (
            f"{GEMM.stem}.csv",
            (TABLE_HEADER, row(1).replace("tile", "_ZN5aiter41f4gemm_BpreShuffle_")),
            [],
            "a kernel for a4w4",
        ),
    ],
)
def test_a_family_is_never_guessed(name, lines, flags, cause, rocm_moe):
    table(name, lines[1], header=lines[0])
    result = rocm_moe("tables", "merge", name, *flags, "-o", "out.csv")
    assert result.status == 2 and cause in result.err and not Path("out.csv").exists()


def test_no_variable_is_named_for_rows_that_fit_several_families(rocm_moe):
    table("a.csv", row(1))
    assert "export" not in rocm_moe("tables", "merge", "a.csv", "-o", "out.csv").out
    told = rocm_moe("tables", "merge", "a.csv", "-o", "out.csv", "--family", "gemm")
    assert f"export {GEMM.variable}=" in told.out


def test_an_empty_table_is_not_offered_in_place_of_aiters(rocm_moe):
    table("a.csv")
    result = rocm_moe("tables", "merge", "a.csv", "-o", "out.csv", "--family", "gemm")
    assert result.status == 0 and Path("out.csv").exists() and "export" not in result.out


def test_a_folders_lint_names_what_it_did_not_read(rocm_moe):
    table(f"configs/{GEMM.stem}.csv", row(1))
    names = [f"{FMOE.stem}.csv", "model_configs/x_untuned.csv", f"{GEMM.stem}_mine.csv", "old/a"]
    for name in names:
        table(f"configs/{name}")
    os.mkfifo(f"configs/model_configs/{GEMM.stem}_pipe.csv")
    result = rocm_moe("tables", "lint", "configs", "--family", "gemm", "--json")
    assert {Path(each["file"]).name: each["reason"] for each in result.json["unread"]} == {
        "tuned_fmoe.csv": "of the fmoe family",
        "x_untuned.csv": "a tuner's input",
        f"{GEMM.stem}_mine.csv": "aiter does not load it",
        f"{GEMM.stem}_pipe.csv": "aiter does not load it",
        "old": "aiter does not load it",
    }
    assert "x_untuned.csv" in rocm_moe("tables", "lint", "configs", "--family", "gemm").out


@pytest.mark.parametrize(
    ("header", "line", "kind", "cause"),
    [
        (TABLE_HEADER, row(1).replace("ck", "cktlie"), "value", "one of ck, cktile"),
        (TABLE_HEADER, row(1).replace("tile9.5", "None"), "value", "a kernel's name"),
        (TABLE_HEADER, row(1).replace("tile9.5", "=1+1"), "value", "'=1+1'"),
        (FMOE_HEADER, fmoe_row(1, 5).replace("Silu", "silu"), "value", "ActivationType.Silu"),
        (FMOE_HEADER, fmoe_row(1, 5).replace("down", ""), "value", "kernelName2 is blank"),
        (FMOE_HEADER.replace("Name2", "2"), fmoe_row(1, 5), "column", "kernelName2 column"),
    ],
)
def test_what_only_the_user_can_mend_stops_a_merge(header, line, kind, cause, rocm_moe):
    table("in.csv", line, header=header)
    [finding] = rocm_moe("tables", "lint", "in.csv", "--json").json["findings"]
    assert finding["kind"] == kind and cause in finding["message"]
    result = rocm_moe("tables", "merge", "in.csv", "-o", "out.csv")
    assert result.status == 2 and cause in result.err


@pytest.mark.parametrize(("header", "line"), [(TABLE_HEADER, row), (FMOE_HEADER, fmoe_row)])
def test_a_tag_of_ones_own_is_no_part_of_the_key(header, line, rocm_moe):
    table("a.csv", f"{line(1, 275)},", f"{line(1, 100)},mine", header=f"{header},_tag")
    assert places(rocm_moe("tables", "lint", "a.csv", "--json")) == [("collision", "a.csv", 2)]
    rocm_moe("tables", "merge", "a.csv", "-o", "out.csv")
    assert [(r["us"], r["_tag"]) for r in read("out.csv")] == [("100", "mine")]


def test_fhmoe_rows_that_differ_in_padding_collide_only_among_several_files(rocm_moe):
    header, *rows = SAMPLES["fhmoe"].rows()
    padded = list(rows[0])
    padded[header.index("hidden_pad")] = "64"
    table("a.csv", ",".join(rows[0]), ",".join(padded), header=",".join(header))
    table("b.csv", header=",".join(header))
    assert rocm_moe("tables", "lint", "a.csv").status == 0
    both = rocm_moe("tables", "lint", "a.csv", "b.csv", "--json")
    assert places(both) == [("collision", "a.csv", 3)]


def test_formulas_are_reported_and_merged_as_text(rocm_moe):
    notes = ["=1+1", "@SUM(A1)", "+cmd|x", "-5", "-"]
    table("a.csv", *(f"{row(m)},{n}" for m, n in enumerate(notes, 1)), header=f"{TABLE_HEADER},=A1")
    found = places(rocm_moe("tables", "lint", "a.csv", "--json"))
    assert found == [("formula", "a.csv", line) for line in (1, 2, 3, 4)]
    rocm_moe("tables", "merge", "a.csv", "-o", "out.csv")
    assert [r["'=A1"] for r in read("out.csv")] == ["'=1+1", "'@SUM(A1)", "'+cmd|x", "-5", "-"]
    assert rocm_moe("tables", "lint", "out.csv").status == 0


def test_a_one_stage_row_from_before_xbf16_keeps_its_input_type(rocm_moe):
    old = fmoe_row(1, 5).replace("up,down", "fmoe_blockscaleBf16,").replace(",0,2.5", ",1,2.5")
    table("old.csv", old, header=FMOE_HEADER)
    table("new.csv", f"{fmoe_row(2, 5)},0", header=f"{FMOE_HEADER},xbf16")
    rocm_moe("tables", "merge", "old.csv", "new.csv", "-o", "out.csv")
    assert [r["xbf16"] for r in read("out.csv")] == ["1", "0"]


def test_a_byte_that_is_not_utf8_is_merged_as_an_escape(rocm_moe):
    Path("a.csv").write_text(f"{TABLE_HEADER},by\n{row(1)},Zoë\n", encoding="cp1252")
    assert "not saved as utf-8" in rocm_moe("tables", "merge", "a.csv", "-o", "out.csv").out
    assert read("out.csv")[0]["by"] == r"Zo\xeb"
