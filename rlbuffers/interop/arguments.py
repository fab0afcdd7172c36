"""Arguments that the other libraries take loosely. A program that passes one still runs, and is told."""

from __future__ import annotations

from typing import Any

from rlbuffers.core.checks import true_or_false
from rlbuffers.core.errors import ConfigError, warn


def flag(name: str, value: Any, fix: str = "") -> bool:
    """The truth of `value`, with a warning unless it is True or False: "no" is true, say."""
    try:
        return true_or_false(name, value)
    except ConfigError as error:
        warn(f"{error} It counts as {bool(value)}. {fix}".rstrip())
        return bool(value)
