"""Serving counts a row as tuned only if aiter itself would find it, and says why not."""

import pytest

from rocm_moe_plugin.aiter_tables.families import BPRESHUFFLE
from rocm_moe_plugin.aiter_tables.installed import AiterTables
from testing.machines import MI355X, write_table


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
