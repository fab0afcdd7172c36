"""Noticing that Python objects have other members than they had."""

from __future__ import annotations

import gc

import numpy as np


def member_addresses(objects: list[object]) -> bytes:
    """For each object, the addresses of what the garbage collector sees in it, then of a dict's keys, then a zero.

    Equal results mean equal members only while those members are kept alive. A class has no members here.
    """
    words: list[int] = []
    for obj in objects:
        if not issubclass(type(obj), type):
            words += map(id, gc.get_referents(obj))
        if issubclass(type(obj), dict):
            words += map(id, dict.keys(obj))  # type: ignore[arg-type]
        words.append(0)
    return np.array(words, np.uintp).tobytes()
