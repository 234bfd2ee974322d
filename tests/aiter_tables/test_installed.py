"""Serving counts a row as tuned only if aiter itself would find it, and says why not."""

import pytest

from rocm_moe_plugin.aiter_tables.families import BPRESHUFFLE
from rocm_moe_plugin.aiter_tables.installed import AiterTables, lookup
from testing.machines import MI355X, TABLE_HEADER, write_table

FAMILY, VARIABLE = BPRESHUFFLE.stem, BPRESHUFFLE.variable
SHAPE = ("gfx950", 256, 512, 4096)
ROW = "gfx950,256,16,512,4096,ck,7,0,9.5,tile,1,1,0"


def read(tmp_path, text):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return AiterTables(None, {VARIABLE: str(path)}).rows("bpreshuffle", SHAPE)


@pytest.mark.parametrize(
    ("m", "n", "tuned", "expected"),
    [
        (17, 512, (17, 32), 17),
        (17, 512, (16, 32), 32),
        (257, 512, (272, 288, 512), 288),
        (1025, 512, (1056, 1088), 1088),
        (4097, 512, (4160, 4224), 4224),
        (33, 512, (32, 64), 64),
        (65, 512, (64, 256), None),
        (9000, 4096, (8192, 16384), 16384),
        (9000, 4112, (8192, 16384), 8192),
    ],
)
def test_m_is_rounded_as_aiter_rounds_it(m, n, tuned, expected):
    assert lookup({row: row for row in tuned}, m, n) == expected


def test_a_folder_merges_model_files_and_is_never_written_to(tmp_path):
    (tmp_path / "model_configs").mkdir()
    write_table(tmp_path / f"{FAMILY}.csv", MI355X, [SHAPE[2:]], ms=[16], us=10.2)
    write_table(
        tmp_path / f"model_configs/{FAMILY}_a.csv", MI355X, [SHAPE[2:]], ms=[16, 32], us=9.5
    )
    write_table(tmp_path / f"model_configs/{FAMILY}_untuned.csv", MI355X, [SHAPE[2:]], ms=[64])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.csv")}
    rows = AiterTables(tmp_path).rows("bpreshuffle", SHAPE)
    assert {m: row.us for m, row in rows.items()} == {16: 9.5, 32: 9.5}
    assert not AiterTables(tmp_path).rows("plain", SHAPE)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.csv")} == before

    own = write_table(tmp_path / "own.csv", MI355X, [SHAPE[2:]], ms=[8])
    assert list(AiterTables(tmp_path, {VARIABLE: str(own)}).rows("bpreshuffle", SHAPE)) == [8]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{TABLE_HEADER}\r\n\r\n{ROW}\r\n",
        f"\n{TABLE_HEADER}\n{ROW.removesuffix(',0')}\n,,,\n",
        f"{TABLE_HEADER}\n{ROW.replace(',16,', ',16.0,')}",
        "cu_num,M,N,K,kernelId,splitK,us,kernelName\n256,16,512,4096,7,0,9.5,tile",
        f"{TABLE_HEADER},note\n{ROW},1\u2019234 €",
    ],
    ids=["BOM and CRLF", "blank lines, short row", "floats", "no gfx or libtype", "UTF-8"],
)
def test_forms_that_aiter_reads_too(text, tmp_path, caplog):
    row = read(tmp_path, text)[16]
    assert (row.kernel.library, row.kernel.name, row.us) == ("ck", "tile", 9.5)
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{TABLE_HEADER}\n{ROW}".replace(",", ";"), "comma-separated"),
        (f"{TABLE_HEADER.lower()}\n{ROW}", "named M, N, K"),
        (f"My shapes\n{TABLE_HEADER}\n{ROW}", "'My shapes'"),
        (f"{TABLE_HEADER}\n{ROW.removeprefix('gfx950,')}", "first on line 2"),
        (f"{TABLE_HEADER}\n{ROW.replace('9.5', '9,5')}", "first on line 2"),
        (f"{TABLE_HEADER}\n{ROW}".encode("utf-16"), "utf-8"),
        (f"{TABLE_HEADER},by\n{ROW},Zoë".encode("cp1252"), "not saved as utf-8"),
    ],
)
def test_what_aiter_cannot_read_is_untuned_with_a_warning(text, cause, tmp_path, caplog):
    assert not read(tmp_path, text)
    assert cause in caplog.text and "table.csv" in caplog.text


@pytest.mark.parametrize(
    ("change", "ms", "said"),
    [
        (
            lambda text: text.replace("gfx950,256,16", "256,16"),
            [64],
            "line 2 (12 fields under 13 columns",
        ),
        (lambda text: text.replace(",64,", ",#REF!,"), [16], "M is '#REF!'"),
        (lambda text: text.replace(",ck,", ",CK,", 1), [64], "libtype is 'CK'"),
    ],
)
def test_a_bad_row_costs_no_other_and_its_fault_is_named(change, ms, said, tmp_path, caplog):
    path = write_table(tmp_path / f"{BPRESHUFFLE.stem}.csv", MI355X, [(256, 384)])
    path.write_bytes(change(path.read_text()).encode())
    assert list(AiterTables(tmp_path).rows("bpreshuffle", ("gfx950", 256, 256, 384))) == ms
    assert said in caplog.text
