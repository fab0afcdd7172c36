"""The names of a `HeteroGraph`'s types. An edge type is `("job", "on", "machine")`, or `"job__on__machine"`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import named_as_dict

EdgeType: TypeAlias = tuple[str, str, str]  # source, relation, target


def type_name(key: str | EdgeType) -> str:
    """What a buffer calls a type."""
    return key if isinstance(key, str) else "__".join(key)


def edge_type(name: str, node_types: Iterable[str]) -> EdgeType:
    """The inverse of `type_name`. A name may begin or end with an underscore, so the node types decide where to cut."""
    node_types = list(node_types)
    sources = [source for source in node_types if name.startswith(f"{source}__")]
    targets = [target for target in node_types if name.endswith(f"__{target}")]
    cuts = [(s, name[len(s) + 2 : -len(t) - 2], t) for s, t in itertools.product(sources, targets)]
    found = [cut for cut in cuts if is_name(cut[1])]
    if len(found) != 1:
        problem = "reads in more than one way" if found else "does not name a relation between two node types"
        fix = f"Give (source, relation, target), with no `__` or dot in a name. The node types are {node_types}."
        raise SchemaError(f"the edge type {name!r} {problem}", fix, "edges")
    return found[0]


def is_name(name: Any) -> bool:
    return isinstance(name, str) and bool(name) and "__" not in name and "." not in name


def spellings_of(types: Iterable[Any]) -> dict[Any, Any]:
    """Each way to name a type, with the schema's key for that type."""
    return {spelling: key for key in types for spelling in (key, type_name(key))}


def by_type(value: Any, spellings: Mapping[Any, Any], error: Callable[[str, str], SchemaError]) -> dict[Any, Any]:
    """A dict by type under the schema's own keys. None is an empty one."""
    given = {} if value is None else named_as_dict(value)
    if isinstance(given, Mapping) and spellings.keys() >= given.keys():
        members = {spellings[key]: member for key, member in given.items()}
        if len(members) < len(given):
            raise error(f"got an edge type twice among {list(given)}", "Give it as a tuple or as a string, not both.")
        return members
    types = list(dict.fromkeys(spellings.values()))
    if not isinstance(given, Mapping):
        raise error(f"got {describe(value)}", f"Give a dict by type; the schema has {types}.")
    unknown = next(key for key in given if key not in spellings)
    raise error(f"got the type {unknown!r}, but the schema has {types}", "Declare it, or leave it out.")
