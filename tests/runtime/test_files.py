"""Reading odd files, and writing without harm to an input or to another writer."""

import gzip
import os
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rocm_moe_plugin.runtime import files
from rocm_moe_plugin.runtime.files import MIB, InputError


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["Zoë", "1\u2019234", "€", "\xa0" * 40, "# coding: latin-1 é"])
def test_text_is_read_as_it_was_saved_however_little_it_looks_like_prose(text, encoding):
    Path("a").write_text(text, encoding=encoding)
    assert files.read_text(Path("a"), MIB) == (text, encoding)


@pytest.mark.parametrize("text", ["", "{}", "1,2;3|4\x1a", "测试,调优"])
def test_what_is_valid_utf8_is_never_taken_for_anything_else(text):
    Path("a").write_text(text, encoding="utf-8")
    assert files.read_text(Path("a"), MIB) == (text, "utf-8")


@pytest.mark.parametrize(
    ("note", "encoding"), [("Привет", "cp1251"), ("测试", "gbk"), ("テスト、", "cp932")]
)
def test_a_note_in_any_code_page_costs_no_other_field(note, encoding):
    Path("a.json").write_text(f'{{"by": "{note}", "n": 7}}', encoding=encoding)
    assert files.read_json(Path("a.json"), MIB)["n"] == 7


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "a pipe, and nothing was written"),
        (os.mkdir, "a folder"),
        (lambda path: path.symlink_to(os.devnull), "a device"),
        (lambda path: path.symlink_to(path), "symbolic links"),
        (lambda path: path.write_bytes(b" " * (MIB + 1)), "limit of 1 MiB"),
        (lambda path: path.write_bytes("{}".encode("utf-16")[:-1]), "UTF-16 that is cut short"),
        (lambda path: path.write_bytes("{}".encode("utf-16-le")), "no byte-order mark"),
        (lambda path: path.write_bytes(gzip.compress(b"{}")), "an archive"),
    ],
)
def test_an_odd_file_is_refused_with_its_cause(make, cause, monkeypatch):
    monkeypatch.setattr(files, "_PIPE_WAIT_SECONDS", 0)
    make(Path("odd"))
    with pytest.raises(InputError, match=cause):
        files.read_text(Path("odd"), MIB)


def test_a_pipe_is_read_from_a_writer_that_comes_late(monkeypatch):
    monkeypatch.setattr(files, "_PIPE_WAIT_SECONDS", 60)
    os.mkfifo("pipe")
    threading.Timer(0.05, Path("pipe").write_text, ["text"]).start()
    assert files.read_text(Path("pipe"), MIB) == ("text", "utf-8")


def test_a_pipe_is_read_no_further_than_the_limit():
    os.mkfifo("pipe")
    with open(
        "pipe", "r+b", buffering=0
    ) as writer:  # it stays open, so there is no end to wait for
        writer.write(b"12345")
        with pytest.raises(InputError, match="over the limit"):
            files.read_text(Path("pipe"), 4)


@pytest.mark.parametrize(("make", "kind"), [(os.mkfifo, "a pipe"), (os.mkdir, "a folder")])
def test_only_a_regular_file_is_ever_replaced(make, kind):
    make("odd")
    with pytest.raises(OSError, match=f"is {kind}; name a regular file"):
        files.write_atomically(Path("absent/../odd"), "text")
    with pytest.raises(InputError, match=f"is {kind}; name a regular file"):
        files.update_file(Path("odd"), lambda: "text")
    assert os.listdir() == ["odd"] and not Path("odd").is_file()


def test_the_log_that_stdout_leads_to_is_not_replaced():
    Path("log").write_text("before")
    code = (
        f"import {files.__name__} as files; files.write_atomically(files.Path('/dev/stdout'), '')"
    )
    environ = {"PYTHONPATH": str(Path(__file__).parents[2])}
    with open("log", "a") as log:
        command = [sys.executable, "-c", code]
        result = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, env=environ)
    assert b"is where this process prints" in result.stderr and Path("log").read_text() == "before"


@pytest.mark.parametrize(
    "spelling",
    ["d/in", "d/absent/../in", "soft", "hard", "absent/../hard", "folder/in", "deep/../in"],
)
def test_no_spelling_of_an_input_is_an_output(spelling):
    Path("d/e").mkdir(parents=True)
    Path("d/in").touch()
    os.link("d/in", "hard")
    for link, target in {"soft": "d/in", "folder": "d", "deep": "d/e"}.items():
        os.symlink(target, link)
    with pytest.raises(InputError, match="one of the inputs"):
        files.check_output(Path(spelling), [Path("other"), Path("d/in")])
    files.check_output(Path("new/in"), [Path(spelling)])


@pytest.mark.parametrize(("output", "cause"), [("absent/..", "is a"), ("file/out", "is not a")])
def test_an_output_that_cannot_be_a_file_is_refused(output, cause):
    Path("file").touch()
    with pytest.raises(InputError, match=f"{cause} folder"):
        files.check_output(Path(output))


def test_concurrent_updates_lose_nothing():
    def add(number):
        def merged_text():
            before = Path("shared").read_text() if Path("shared").exists() else ""
            time.sleep(0.002)
            return f"{before}{number} "

        files.update_file(Path("link" if number % 2 else "shared"), merged_text)

    os.symlink("shared", "link")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(24)))
    assert sorted(map(int, Path("shared").read_text().split())) == list(range(24))
    assert {*os.listdir()} - {".shared.lock"} == {"link", "shared"}


def test_a_printed_command_splits_back_into_its_words():
    words = ["tune", "-i", "a b;$(c)'.csv"]
    assert shlex.split(files.shell_command(*words[:2], Path(words[2]))) == words
