"""Keeping the user's secrets out of all that `bench` prints or saves.

A secret is known by its place: under a name like a key's or a password's, or in a URL's user-info
or query. Those that the user gave are then hidden wherever they recur, however they are escaped.
"""

from __future__ import annotations

import base64
import functools
import html
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...runtime.files import MIB, read_text

HIDDEN = "HIDDEN"
_SHORT = 4  # a shorter secret is hidden only as a whole word, since any text has it by chance

# Searched in a name's words, in lower case and joined by "_". Most "tokens" are a model's.
_SECRET_NAME = re.compile(
    r"""secret | passw(or)?d | passphrase | credential | authorization | cookie | connection_string
    | (api|access|account|auth|hf|hub|license|private|refresh|session|watermark)_?(key|token)s?(_|$)
    | (key | (?<!per_)(?<!first_)(?<![be]os_)(?<!pad_)(?<!image_)token)(_id)?$
    | (^|_)(auth|bearer|creds|dsn|jwt|pass|pat|sas|sig|signature)$ | _pwd$""",
    re.VERBOSE,
)
_ABBREVIABLE = ("--hf-token", "--api-key", "--admin-api-key")  # argparse takes any prefix
_ENGINES_VARIABLES = ("VLLM_", "SGLANG_", "LMCACHE_", "MOONCAKE_")  # no other's file is read
_OTHER_ESCAPES = {" ": "+", "'": "'\"'\"'"}  # a form's, and a shell's
_OPTION = r"""--|-(?:O\d|[a-zA-Z]{1,3})(?:$|[.=\s"'])"""
_SETTING = re.compile(rf"(?i)|-?\d|true|false|none|null|yes|no|on|off|\[\]|\{{\}}|{HIDDEN}")
_NAMED = re.compile(  # name=, "name": and the like; or an option before its value
    rf"""(?<![\w.-]) (?: ([\w.-]+) \\*["']? [ \t]* [:=] [ \t]*
                       | (--[\w.-]+) \\*["']? ,? [ \t]+ (?!["']?(?:{_OPTION})) )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""b?(?P<quote>\\*["']) (?P<quoted>.*?) (?: (?<!\\)(?:\\\\)*(?P=quote) | $ )
    | (?P<nested> \[ [^\]\n]* \]? | \{ [^}\n]* \}? )
    | (?:(?i:bearer|basic|token)[ ]+)? (?P<bare>[^\s"']*[^\s"',;)}\]\\])""",
    re.VERBOSE | re.MULTILINE,
)
_USER_INFO = re.compile(
    r"""(?<=://) (?: [^\s"/:]* : [^\s"]{1,4096} | [^\s"/]+ ) (?=@)
    | (?<![^\s"'=,]) [\w.-]+ : (?!//) [^\s"]{1,4096} (?=@[\w.-])   # with no scheme""",
    re.VERBOSE,
)
_QUERY = re.compile(r"""://[^\s"?]{1,4096}\?([^\s"]*[^\s"',)}\]\\])""")
_QUERY_VALUE = re.compile(r"(?:[^&=]*=(?=[^&=]))?([^&]+)")
_TOKEN = re.compile(r"(?<=Bearer )[\w.~+/=-]{8,}|\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{20,}")


class Secrets:
    """The secrets in a command line, in the environment, and in the config files that they name."""

    def __init__(self, words: Sequence[str] = (), environ: Mapping[str, str] | None = None) -> None:
        found = {s for name, value in _options(words) for s in _secrets(name, value, files=())}
        for name, value in (environ or {}).items():
            files = () if name.startswith(_ENGINES_VARIABLES) else None
            found.update(_secrets(name, value, files))
        forms = {form for secret in found for form in _forms(secret)}
        self._values = sorted(forms, key=len, reverse=True)
        self._patterns = [re.compile(_spellings(value)) for value in self._values]

    def hide(self, text: str) -> str:
        """Return the text with HIDDEN for each known secret, and for all in a secret's place."""
        spans = [match.span() for pattern in self._patterns for match in pattern.finditer(text)]
        pieces: list[str] = []
        shown = 0
        for start, end in sorted([*spans, *self._cut_short(text), *_places(text)]):
            if start > shown or not pieces:
                pieces += [text[shown:start], HIDDEN]
            shown = max(shown, end)
        return "".join(pieces) + text[shown:]

    def _cut_short(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the spans of secrets' ends beside "...", where a message has shortened a value."""
        for dots in re.finditer(r"\.{3,}|…", text):
            for value in self._values:
                for size in range(_SHORT, len(value)):
                    if text.endswith(value[:size], 0, dots.start()):
                        yield dots.start() - size, dots.start()
                    if text.startswith(value[-size:], dots.end()):
                        yield dots.end(), dots.end() + size


def is_secret(name: str) -> bool:
    """Return whether the value of an option, a variable or a field with this name is a secret."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    abbreviated = len(name) > 5 and any(
        option.startswith(name.replace("_", "-")) for option in _ABBREVIABLE
    )
    return abbreviated or bool(_SECRET_NAME.search("_".join(words).lower()))


def without_secrets(fields: Any) -> Any:
    """Return a copy of a JSON value that holds no secret."""
    if isinstance(fields, dict):
        return {
            name: HIDDEN if isinstance(value, str) and is_secret(name) else without_secrets(value)
            for name, value in fields.items()
        }
    if isinstance(fields, list):
        return [*map(without_secrets, fields)]
    return Secrets().hide(fields) if isinstance(fields, str) else fields


def _options(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each value in a command line, after the name of the option that it belongs to."""
    name = ""
    for word in words:
        if re.match(_OPTION, word):
            name, _, word = word.partition("=")
        yield name, word


def _secrets(
    name: str, value: object, files: tuple[str, ...] | None, secret: bool = False
) -> Iterator[str]:
    """Yield the secrets in a named value, which may hold JSON, or name a config file.

    `files` are those that led here, or None if none may be read.
    """
    secret = secret or any(map(is_secret, (name, *name.split("."))))
    if isinstance(value, dict):
        for field, inner in value.items():
            yield from _secrets(str(field), inner, files, secret)
    elif isinstance(value, list):
        for inner in value:
            yield from _secrets(name, inner, files, secret)
    elif not _SETTING.fullmatch(text := str(value)):
        if secret:
            yield text
        yield from (text[start:end] for start, end in _places(text))
        if text.lstrip().startswith(("{", "[", '"')):
            with suppress(ValueError, RecursionError):
                yield from _secrets(name, json.loads(text), files, secret)
        elif "config" in name.lower() and files is not None and text not in files:
            yield from _in_file(os.path.expanduser(text.removeprefix("@")), (*files, text))


def _in_file(path: str, files: tuple[str, ...]) -> Iterator[str]:
    """Yield the secrets in a config file. It is for the engine to complain of a bad one."""
    if not os.path.isfile(path):  # nor may a pipe be emptied
        return
    with suppress(ImportError, ValueError, RecursionError):
        text, _ = read_text(Path(path), MIB)
        yield from _secrets("", text, files)
        import yaml  # each engine brings it

        with suppress(yaml.YAMLError):
            yield from _secrets("", yaml.safe_load(text), files)


def _places(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of a text that hold a secret, to judge by what surrounds them."""
    spans = [match.span() for pattern in (_USER_INFO, _TOKEN) for match in pattern.finditer(text)]
    for query in _QUERY.finditer(text):
        spans += [value.span(1) for value in _QUERY_VALUE.finditer(text, *query.span(1))]
    for named in _NAMED.finditer(text):
        if is_secret(named[1] or named[2]) and (value := _VALUE.match(text, named.end())):
            spans.append(value.span(value.lastgroup or 0))
    return (span for span in spans if not _SETTING.fullmatch(text[slice(*span)]))


def _forms(secret: str) -> set[str]:
    """Return a secret, and what a program may make of it: its parts, and its Base64."""
    whole = {secret.strip(), unquote(secret.strip())}
    with suppress(UnicodeError):  # as a log shows a secret that is not UTF-8
        whole.add(os.fsencode(secret.strip()).decode(errors="replace"))
    # A user's name, or a scheme such as Bearer, comes first and is short.
    passwords = {re.split("[: ]", value, maxsplit=1)[-1] for value in whole}
    parts = {part for value in whole for part in re.split(r"[\s:,;&]", value) if len(part) >= 8}
    encoded = {base64.b64encode(_bytes(value)).decode().rstrip("=") for value in whole}
    derived = {value for value in passwords | parts | encoded if len(value) >= _SHORT}
    return {value for value in whole | derived if not _SETTING.fullmatch(value)}


def _spellings(value: str) -> str:
    """Return a pattern for a value as it is, or as Python, JSON, URLs, HTML or a shell write it."""
    pattern = "".join(map(_escapes, value))
    return pattern if len(value) >= _SHORT else rf"(?<![^\W_]){pattern}(?![^\W_])"


@functools.cache
def _escapes(character: str) -> str:
    """Return a pattern for a character and its escapes. Each level of quoting adds backslashes."""
    data = _bytes(character)
    escapes = {json.dumps(character)[1:-1], ascii(character)[1:-1], repr(data)[2:-1]}
    escapes |= {
        f"\\u{ord(character):04x}",
        html.escape(character),
        _OTHER_ESCAPES.get(character, ""),
    }
    patterns = [
        r"\\{1,16}".join(map(re.escape, re.split(r"\\+", escape)))
        for escape in sorted(escapes - {character, ""})
    ]
    percent = "".join(f"%(?:25)*{byte:02x}" for byte in data)
    plain = re.escape(character) if character.isalnum() else rf"\\{{0,15}}{re.escape(character)}"
    return f"(?:(?i:{'|'.join([percent, *patterns])})|{plain})"


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
