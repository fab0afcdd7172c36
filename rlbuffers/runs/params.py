"""`params.json`: settings of any type as JSON data, and the file's contents by dotted name."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import json
import math
import os
import re
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.errors import ConfigError, FormatError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import is_tensor, join
from rlbuffers.runs.files import read_text


def params_to_json(params: object) -> dict[str, Any]:
    """A mapping, dataclass or namespace as strict JSON's data. Equal settings give equal data in every process."""
    try:
        plain = {} if params is None else _to_json(params)
    except RecursionError:
        raise ConfigError("params contains itself. Give plain values.") from None
    if not isinstance(plain, dict):
        raise ConfigError(f"params must be a dict, a dataclass or a namespace, got {describe(params)}.")
    return plain


def _to_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.floating):
        return _to_json(float(str(value)))  # a float32 of 0.1 is 0.1
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return _to_json(value.tolist())
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, functools.partial):
        return _to_json({"function": value.func, **dict(enumerate(value.args)), **value.keywords})
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return {field.name: _to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return _to_json(vars(value))
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _to_json(value._asdict())
    if isinstance(value, Mapping):
        plain = {str(key): _to_json(member) for key, member in value.items()}
        if len(plain) < len(value):
            raise ConfigError(f"params has keys that are the same as text, among {list(value)!r:.200}. Rename one.")
        return plain
    if isinstance(value, set | frozenset):
        return sorted(map(_to_json, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(_to_json, value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))  # an address would set each run apart


def read_params(path: Path) -> dict[str, Any]:
    """The parameters in a file, by dotted name, such as `algo.learning_rate`."""
    text = read_text(path).text
    try:
        data = json.loads(text)
        if not isinstance(data, dict):
            raise FormatError(f"{path} holds {describe(data)}, not names with their values.")
        return flatten(data)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path} is not JSON: {error.msg}, at line {error.lineno}, column {error.colno}.") from None
    except (RecursionError, ValueError):
        raise FormatError(f"{path} is nested too deeply, or has a number that is too long.") from None


def flatten(data: Mapping[str, Any], path: str = "", flat: dict[str, Any] | None = None) -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys. `path` and `flat` are for the recursion."""
    flat = {} if flat is None else flat
    for key, value in sorted(data.items()):
        name = join(path, key)
        if isinstance(value, dict):
            flatten(value, name, flat)
        else:
            while name in flat:  # {"a.b": 1} beside {"a": {"b": 2}}
                name += "'"
            flat[name] = value
    return flat
