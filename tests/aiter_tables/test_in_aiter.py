"""Whatever lint passes, and whatever merge writes, works in a model of aiter's loaders."""

import random

import pytest

from rocm_moe_plugin.aiter_tables.families import ALL_FAMILIES
from rocm_moe_plugin.aiter_tables.lint import lint
from rocm_moe_plugin.aiter_tables.merge import merge
from rocm_moe_plugin.aiter_tables.reader import read_table
from rocm_moe_plugin.runtime.files import InputError
from testing.aiter_loader import SAMPLES

pytest.importorskip("pandas")

TRIALS = 60
CELLS = [
    *("", " ", '""', "0", "1", "2", "-1", "2.5", "1e3", "1_0", "0x10", "\u0663", "9" * 20, "5%"),
    *("nan", "NaN", "inf", "NA", "N/A", "None", "null", "<NA>", "True", "FALSE", "#REF!", "=1+1"),
    *("ck", "asm", "opus", "triton", "flydsl", "flydsl_fallback", "mine", "gfx942", "\udce9"),
]
RESPELLINGS = [
    *(" {}", "{} ", "\t{}", "\xa0{}", "{}\u2003", "\ufeff{}", "{}\x0c", "{}.0", "{}.", "0{}"),
    *("+{}", '"{}"', ' "{}"', '"{}\n"', '"{}\r"', "'{}", "{},", '"{},0"', "#{}", '"{}'),
]
LINES = ["", " ", "\t", "\xa0", '""', '" "', ",", "," * 12, "# note", "total,3", "\x0c", "\x1a"]


def mutate(rows, rng):
    """Change a table, given as lists of cells, in one of the ways that people and tools do."""
    row = rng.choice(rows)
    at = rng.randrange(len(row)) if rng.random() < 0.5 else -rng.randint(1, min(len(row), 8))
    whole = [each for each in rows if len(each) == len(row)]
    cell, respelling = rng.choice(CELLS), rng.choice(RESPELLINGS)
    match rng.randrange(12):
        case 0 | 1:
            row[at] = cell
        case 2 | 3:
            row[at] = respelling.format(row[at])
        case 4:
            row[at] = rng.choice([str.upper, str.lower])(row[at])
        case 5:
            for each in whole[1:]:
                each[at] = cell
        case 6:
            for each in whole[1:]:
                each[at] = respelling.format(each[at])
        case 7 if len(row) > 1:
            for each in rng.choice([whole, whole, [row]]):
                del each[at]
        case 8:
            for each in whole:
                each.append(rng.choice(["_tag", "note", ""]) if each is whole[0] else cell)
        case 9:
            rows.insert(rng.randint(0, len(rows)), [rng.choice(LINES)])
        case 10:
            rows.append([*row[:-1], rng.choice([row[-1], cell])])


def mutated_table(path, family, rows, rng):
    rows = [list(row) for row in rows]
    for _ in range(rng.choice([1, 1, 2])):
        mutate(rows, rng)
    end = rng.choice(["\n"] * 4 + ["\r\n", "\r"])
    text = rng.choice([""] * 7 + ["\ufeff"]) + "".join(",".join(row) + end for row in rows)
    path.write_bytes(text.encode("utf-8", "surrogateescape"))
    return read_table(path, family)


def assert_every_key_is_found(sample, rows, *paths):
    try:
        loaded = sample.load(*paths)
    except Exception as error:
        pytest.fail(f"{error!r} on {paths[0].read_bytes()}")
    for row in rows:
        key = dict(zip(row.table.family.key, row.key, strict=True))
        wanted = tuple({"True": True, "False": False}.get(key[c], key[c]) for c in sample.key)
        assert key["_tag"] or wanted in loaded, [path.read_bytes() for path in paths]


@pytest.mark.parametrize("name", ALL_FAMILIES)
def test_mutated_tables(name, tmp_path):
    family, sample, rng = ALL_FAMILIES[name], SAMPLES[name], random.Random(name)
    header, *body = sample.rows()
    path, other, output = tmp_path / "a.csv", tmp_path / "b.csv", tmp_path / "out.csv"
    other.write_text(f"{','.join(header)}\n{','.join(body[4])}\n")
    clean, passed, mended = read_table(other, family), 0, 0
    for _ in range(TRIALS):
        try:
            table = mutated_table(path, family, [header, *body[:4]], rng)
            if not lint([table]):
                passed += 1
                assert_every_key_is_found(sample, table.rows, path)
            if sample.pandas and not lint([table, clean]):
                assert_every_key_is_found(sample, table.rows + clean.rows, path, other)
            merged = merge(family, [table, clean])
        except InputError:
            continue
        mended += bool(table.findings)
        output.write_text(merged.text, encoding="utf-8")
        assert {row.key for row in merged.winners} >= {row.key for row in table.rows}
        assert_every_key_is_found(sample, merged.winners, output)
    assert passed > TRIALS / 10 and mended > TRIALS / 30  # refusing everything would not do
