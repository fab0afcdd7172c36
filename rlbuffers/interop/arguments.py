"""Arguments that the other libraries take loosely. A program that passes a loose value runs, with a warning."""

from __future__ import annotations

from rlbuffers.core.checks import true_or_false
from rlbuffers.core.errors import ConfigError, warn


def flag(name: str, value: object, fix: str = "") -> bool:
    """The truth of `value`, with a warning unless it is True or False: "no" is true, say."""
    try:
        return true_or_false(name, value)
    except ConfigError as error:
        warn(f"{error} It counts as {bool(value)}. {fix}".rstrip())
        return bool(value)
