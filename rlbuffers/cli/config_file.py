"""From a TOML file and `--set` overrides to plain nested dicts.

A file has at most 256 KiB and 64 levels of nesting, in UTF-8 or UTF-16. In an override, a bare word is a string.
"""

from __future__ import annotations

import re
import tomllib
import unicodedata
from typing import Any

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.text import decode

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
MAX_BYTES, MAX_DEPTH = 256 << 10, 64
_MAX_BITS = 256  # of a whole number; Python refuses to print one of thousands of digits
_TOO_DEEP = f"tables and lists are nested more than {MAX_DEPTH} deep"
# A closing quote is optional, so that each character is looked at once.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|' r"'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)


def read_toml(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: cannot read the config: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: a config may take {MAX_BYTES >> 10} KiB at most. Is this the right file?")
    decoded = decode(data)
    text = re.sub(r"\r+\n?", "\n", decoded.text)
    if not decoded.is_unicode:  # TOML is Unicode, and a wrong code page would change strings silently
        line = next((number for number, line in enumerate(text.split("\n"), 1) if not line.isascii()), 1)
        raise ConfigError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.")
    try:
        return _parse(text, path)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path}: not valid TOML: {_describe_syntax_error(str(error), text)}.") from None


def _parse(text: str, source: str) -> dict[str, Any]:
    # tomllib's time and memory grow with the square of a dotted key's parts, and a key of 32 KiB already takes
    # 1 GiB. The size limit is therefore not enough, and the dots outside strings and comments are counted first.
    if any(run.count(".") > MAX_DEPTH for run in re.split(r"[,=\n]", _STRING_OR_COMMENT.sub("", text))):
        raise ConfigError(f"{source}: {_TOO_DEEP}.")
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise ConfigError(f"{source}: {_TOO_DEEP}.") from None
    except ValueError:
        raise ConfigError(f"{source}: a number has too many digits.") from None
    check_limits(data, source)
    return data


def check_limits(value: object, source: str, depth: int = 0) -> None:
    """Refuse data that is nested too deeply, or has a huge integer. `source` begins the error's message."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"{source}: {_TOO_DEEP}.")
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            check_limits(member, source, depth + 1)
    elif isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise ConfigError(f"{source}: a number has too many digits.")


def _describe_syntax_error(problem: str, text: str) -> str:
    """The parser's complaint, always with a line, and with the name of a character that only looks right."""
    lines = text.split("\n")
    if place := re.search(r"at line (\d+), column (\d+)", problem):
        found = lines[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():  # pasted from a web page or a word processor
            return f"{problem}, at a {unicodedata.name(found, ascii(found))}"
    last = text.rstrip().count("\n") + 1
    return problem.replace("at end of document", f"at line {last}, where the file ends")


def apply_override(data: dict[str, Any], assignment: str) -> None:
    """Apply one `section.key=value` in place."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    *tables, name = names = key.split(".")
    if not equals or not all(names) or not text:
        raise ConfigError(f"--set takes key=value, such as batch.B=32, got {assignment!r}.")
    if len(names) > MAX_DEPTH:
        raise ConfigError(f"--set: {_TOO_DEEP}.")
    for depth, table in enumerate(tables, 1):
        data = data.setdefault(table, {})
        if not isinstance(data, dict):
            raise ConfigError(f"--set {key}: {'.'.join(tables[:depth])} is a value, and has no keys.")
    data[name] = _parse_value(key, text)


def _parse_value(key: str, text: str) -> Any:
    """A TOML value; a bare word is a string, since the shell removes quotes."""
    try:
        (value,) = _parse(f"value = {text}", f"--set {key}").values()
        return value
    except ConfigError:
        raise
    except ValueError:
        if text[0] in "[{\"'" or "\n" in text:
            raise ConfigError(f"--set {key}: {text!r} is not a TOML value.") from None
    # Python's spellings would reach env.kwargs as strings, where "False" is true.
    if text in ("True", "False"):
        return text == "True"
    return float(text) if _NUMBER.fullmatch(text) else text
