"""The benchmarks' environments and policies, defined in the running script as a user's are.

Pickle sends what an importable module defines by name, at next to no cost, and what `__main__` defines by value. So the
files of this folder are never imported: `define` runs them in `__main__`. They import nothing from `benchmarks`.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any


@functools.cache
def define(part: str) -> Any:
    """Run the file `part` of this folder in `__main__`, once, and return that module."""
    main, path = sys.modules["__main__"], Path(__file__).with_name(f"{part}.py")
    exec(compile(path.read_text(), path, "exec"), vars(main))
    return main


def from_script(definition: Any) -> Any:
    """`definition` itself, if it is a function, class or instance of a class that the running script defines."""
    if getattr(definition, "__module__", None) != "__main__":
        raise ValueError(f"{definition!r} would reach workers by name. Define it in benchmarks/script, with `define`.")
    return definition
