"""What a module's source says of its variables, which tells a setting from the state of one process."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import NamedTuple

from rlbuffers.sampling.policy.reach import Key


class _Assignments(NamedTuple):
    computed: set[
        tuple[str, str]
    ]  # the class and name of each that starts as anything but a literal, or as an empty one
    by_functions: set[str]  # the names that the module's functions assign, as globals or as attributes


def is_setting(key: Key) -> bool:
    """Whether the variable has one value in every process, unless it is changed from outside its module.

    `LEVEL = 1` is such a variable. `PID = os.getpid()` and `CACHE = {}` are not, nor is a flag that a function sets.
    """
    found = _assignments(key[0])
    return found is not None and key[1:] not in found.computed and key[2] not in found.by_functions


def is_set_by_its_module(key: Key) -> bool:
    return (found := _assignments(key[0])) is not None and key[2] in found.by_functions


@functools.cache
def _assignments(module: str) -> _Assignments | None:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError, SyntaxError):
        return None
    by_functions: set[str] = set()
    for function in ast.walk(tree):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef) else ():
            if isinstance(node, ast.Global):
                by_functions.update(node.names)
            elif (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) != "self"
            ):
                by_functions.add(node.attr)
    return _Assignments(set(_computed(tree.body, "")), by_functions)


def _computed(statements: list[ast.stmt], class_name: str) -> Iterator[tuple[str, str]]:
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            yield from _computed(statement.body, f"{class_name}.{statement.name}".lstrip("."))
        elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and not _assigns_literal(statement):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield class_name, node.id
                elif isinstance(node, ast.alias):
                    yield class_name, node.asname or node.name


def _assigns_literal(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
        with contextlib.suppress(ValueError, TypeError):
            return ast.literal_eval(statement.value) not in ([], {}, set())
    return False
