"""Reading the files that users name, and writing ours atomically and never over an input."""

from __future__ import annotations

import errno
import json
import math
import os
import select
import shlex
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

MIB = 1 << 20
LOCK_SECONDS = 60.0
_PIPE_WAIT_SECONDS = 1.0  # for a writer that was started together with this process
CODE_PAGES = ("cp1252", "latin-1")  # the second takes the five bytes that the first lacks
_ENCODINGS = ("utf-8", "utf-16", "utf-32", *CODE_PAGES)


class InputError(ValueError):
    """A file or an argument that cannot be used. The message says why, and what to do."""


class UnreadableError(InputError):
    """A file that the system does not let us read. Its content may be sound."""


def real_path(path: Path) -> Path:
    """Return the absolute path without links or `..`.

    Unlike `Path.resolve`, a loop does not raise.
    """
    return Path(os.path.realpath(path))


def file_identity(path: Path) -> object:
    """Return a hashable value that is equal for all spellings of one file, hard links included."""
    try:
        status = _destination(path).stat()
    except OSError:
        return real_path(path)
    return status.st_dev, status.st_ino


def shell_command(*words: object) -> str:
    """Return the words as a command line that can be pasted into a shell."""
    return shlex.join(map(str, words))


def read_text(path: Path, limit: int) -> tuple[str, str]:
    """Return the text of a file or pipe of at most `limit` bytes, and the name of its encoding."""
    from charset_normalizer import from_bytes

    try:
        data = _read_bytes(path, limit)
    except OSError as error:
        raise UnreadableError(f"cannot read {path}: {error.strerror}") from None
    # Its statistics are made for prose, and misjudge tables. With no sample to judge, it goes by
    # the byte-order mark, and then by the first encoding in which every byte is valid.
    match = from_bytes(
        data,
        steps=1,
        chunk_size=0,
        threshold=math.inf,
        cp_isolation=list(_ENCODINGS),
        preemptive_behaviour=False,
    ).best()
    assert match is not None  # every byte is valid in Latin-1
    text = str(match)
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise InputError(
            f"{path} is not text: line {line} has a NUL byte. If it is a workbook, an archive, or "
            "UTF-16 that is cut short or has no byte-order mark, save it as plain UTF-8"
        )
    encoding = match.encoding.replace("_", "-")
    return text, "utf-8-sig" if encoding == "utf-8" and match.bom else encoding


def _read_bytes(path: Path, limit: int) -> bytes:
    status = path.stat()
    if stat.S_ISFIFO(status.st_mode):
        data = _read_pipe(path, limit + 1)
    elif stat.S_ISREG(status.st_mode):
        with path.open("rb") as file:
            data = file.read(limit + 1 if status.st_size <= limit else 0)
    else:
        raise InputError(f"{path} is {_kind(path)}, not a file")
    if max(status.st_size, len(data)) > limit:
        raise InputError(f"{path} is over the limit of {limit // MIB} MiB")
    return data


def _kind(path: Path) -> str:
    """Return what a path is, given that it is not a regular file."""
    return "a folder" if path.is_dir() else "a pipe" if path.is_fifo() else "a device or socket"


def _read_pipe(path: Path, size: int) -> bytes:
    """Read up to `size` bytes. A plain `open` would wait for ever if there were no writer."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        select.select([pipe], [], [], _PIPE_WAIT_SECONDS)
        os.set_blocking(pipe.fileno(), True)
        if data := pipe.read(size):
            return data
    raise InputError(f"{path} is a pipe, and nothing was written to it")


def read_json(path: Path, limit: int) -> dict[str, Any]:
    """Return the JSON object in a file."""
    text, _ = read_text(path, limit)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {_json_fault(error)}") from None
    except (RecursionError, ValueError) as error:  # endless nesting, or endless digits
        raise InputError(f"{path} is not JSON that can be read: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not {value!r:.40}")
    return value


def _json_fault(error: json.JSONDecodeError) -> str:
    """Return what is wrong and where, quoting the text, since the parser's words seldom say."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    where = f"line {error.lineno}, column {error.colno}"
    if not after:
        return f"it is cut short at {where}" if before else "it is empty"
    if before.endswith(",") and after[0] in "]}":
        return f"a comma comes before the {after[0]} at {where}"
    return f"{error.msg} at {where}, which reads {after.splitlines()[0]!r:.40}"


def check_output(output: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise InputError if `output` cannot be a file, or is one of `inputs` by any spelling."""
    if fault := _why_irreplaceable(output):
        raise InputError(fault)
    destination = _destination(output)
    if destination.is_symlink() and not destination.exists():
        raise InputError(f"cannot write {output}: its links form a loop")
    if not (folder := next(filter(os.path.exists, destination.parents))).is_dir():
        raise InputError(f"cannot write {output}: {folder} is not a folder")
    if file_identity(output) in map(file_identity, inputs):
        raise InputError(f"{output} is one of the inputs, which are never changed; name another")


def check_writable(folder: Path, name: str) -> None:
    """Create a folder if it is missing, and raise unless files can be made in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {name}={folder}: {error.strerror}") from None


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that readers see the old text or the new, even after a crash."""
    if fault := _why_irreplaceable(path):
        raise OSError(fault)
    path = real_path(path)  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name:.50}.{os.urandom(6).hex()}.tmp")
    try:
        with unfinished.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _why_irreplaceable(path: Path) -> str | None:
    """Return why a new file must not take this path's place, or None."""
    destination = _destination(path)
    if destination.exists() and not destination.is_file():
        return f"{path} is {_kind(destination)}; name a regular file to write"
    if file_identity(path) in (file_identity(Path("/dev", name)) for name in ("stdout", "stderr")):
        return f"{path} is where this process prints; name another file to write"
    return None


def update_file(path: Path, merged_text: Callable[[], str], wait: float = LOCK_SECONDS) -> None:
    """Replace a file that several processes write, losing no process's changes.

    `merged_text` runs under an exclusive lock. It rereads the file, if there is one yet, and
    returns the new text. If it raises, the file stays as it was. Raises `TimeoutError` if another
    process keeps the lock for `wait` seconds.
    """
    import filelock

    if fault := _why_irreplaceable(path):
        raise InputError(fault)
    target = real_path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(target.with_name(f".{target.name:.50}.lock"), wait):
            write_atomically(target, merged_text())
    except filelock.Timeout:
        raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock", str(path)) from None


def _destination(path: Path) -> Path:
    """Return the file that a write to `path` reaches. `absent/../name` reaches `name`."""
    return path.absolute() if os.path.exists(path) else real_path(path)
