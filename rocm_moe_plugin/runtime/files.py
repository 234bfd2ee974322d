"""Reading the files that users name, and writing ours atomically and never over an input."""

from __future__ import annotations

import errno
import json
import os
import select
import shlex
import shutil
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

MIB = 1 << 20
LOCK_SECONDS = 60.0
_PIPE_WAIT_SECONDS = 1.0  # for a writer that was started together with this process
_STREAMS = ("/dev/std", "/dev/fd/", "/proc/")  # these may lead to a log that is being written
_NOT_TEXT = {b"PK\x03\x04": "a workbook or zip archive", b"\x1f\x8b": "compressed with gzip"}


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
    """Return the text and the encoding of a file or pipe of at most `limit` bytes.

    A byte that is not UTF-8 becomes a lone surrogate, so it costs nothing but its own field.
    """
    try:
        data = _read_bytes(path, limit)
    except OSError as error:
        raise UnreadableError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, "surrogateescape")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text: {error}") from None
    if "\0" in text:
        raise InputError(f"{path} is not text")
    return text, encoding


def _read_bytes(path: Path, limit: int) -> bytes:
    status = path.stat()
    if stat.S_ISFIFO(status.st_mode):
        data = _read_pipe(path, limit + 1)
    elif stat.S_ISREG(status.st_mode):
        with path.open("rb") as file:
            data = file.read(limit + 1 if status.st_size <= limit else 0)
    else:
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or socket"
        raise InputError(f"{path} is {kind}, not a file")
    if max(status.st_size, len(data)) > limit:
        raise InputError(f"{path} is over the limit of {limit // MIB} MiB")
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {kind}, not plain text")
    return data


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
    destination = _destination(output)
    if destination.is_dir() or destination.is_block_device():
        kind = "a folder" if destination.is_dir() else "a disk"
        raise InputError(f"{output} is {kind}; name a file to write")
    if destination.is_symlink() and not destination.exists():
        raise InputError(f"cannot write {output}: its links form a loop")
    if not (folder := next(filter(os.path.exists, destination.parents))).is_dir():
        raise InputError(f"cannot write {output}: {folder} is not a folder")
    if file_identity(output) in map(file_identity, inputs):
        raise InputError(f"{output} is one of the inputs, which are never changed; name another")


def write_atomically(path: Path, text: str) -> None:
    """Write a file so that readers see the old text or the new, even after a crash."""
    destination = _destination(path)
    if str(path).startswith(_STREAMS) or (destination.exists() and not destination.is_file()):
        return _write_stream(destination, text)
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


def _write_stream(path: Path, text: str) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise OSError(f"cannot write {path}: nothing is reading from it") from None
        raise
    os.set_blocking(descriptor, True)
    with open(descriptor, "w", encoding="utf-8", newline="") as stream:
        stream.write(text)


def update_file(path: Path, merged_text: Callable[[], str], wait: float = LOCK_SECONDS) -> None:
    """Replace a file that several processes write, losing no process's changes.

    `merged_text` runs under an exclusive lock. It rereads the file, if there is one yet, and
    returns the new text. If it raises, the file stays as it was. Raises `TimeoutError` if another
    process keeps the lock for `wait` seconds.
    """
    import filelock  # late, since `explain` runs on a bare Python

    target = real_path(path)
    if str(path).startswith(_STREAMS) or (target.exists() and not target.is_file()):
        raise InputError(f"{path} is not a regular file, so it cannot be updated")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(target.with_name(f".{target.name:.50}.lock"), wait):
            write_atomically(target, merged_text())
    except filelock.Timeout:
        raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock", str(path)) from None


def _destination(path: Path) -> Path:
    """Return the file that a write to `path` reaches. `absent/../name` reaches `name`."""
    return path.absolute() if os.path.exists(path) else real_path(path)
