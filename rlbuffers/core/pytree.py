"""Makes `Padded` and `Jagged` nodes of `torch.utils._pytree`, without importing torch."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from rlbuffers.core.varying import Jagged, Padded


class _TorchWatcher:
    """An import finder that finds nothing. It registers the nodes at the first import after torch's pytree module has
    run, which is still within `import torch`.

    Waiting for `to_torch` would be too late for a program that converts its arrays with torch's own `tree_map`.
    """

    done = False

    def find_spec(self, *_: object) -> None:
        pytree = None if self.done else sys.modules.get("torch.utils._pytree")
        if pytree is not None and not getattr(pytree.__spec__, "_initializing", False):
            self.done = True
            _register(pytree)


def register_with_torch() -> None:
    """Register the nodes now if torch has been imported, and otherwise when it is."""
    watcher = _TorchWatcher()
    watcher.find_spec()
    if not watcher.done:
        sys.meta_path.insert(0, watcher)


def _register(pytree: ModuleType) -> None:
    def flatten_with_keys(node: Padded | Jagged) -> tuple[list[Any], tuple[int, ...]]:
        members, axes = _flatten(node)
        return list(zip(map(pytree.GetAttrKey, ("values", "length")), members, strict=True)), axes

    for kind, unflatten in ((Padded, _padded), (Jagged, _jagged)):
        if kind not in pytree.SUPPORTED_NODES:
            pytree.register_pytree_node(
                kind,
                _flatten,
                unflatten,
                serialized_type_name=f"rlbuffers.{kind.__name__}",
                to_dumpable_context=list,
                from_dumpable_context=tuple,
                flatten_with_keys_fn=flatten_with_keys,
            )


def _flatten(node: Padded | Jagged) -> tuple[list[Any], tuple[int, ...]]:
    return [node.values, node.length], node.axes if isinstance(node, Padded) else ()


# Neither checks its members, since torch puts other things than arrays in their place.


def _padded(members: Any, axes: tuple[int, ...]) -> Padded:
    values, length = members
    return Padded._unchecked(values, length, axes)


def _jagged(members: Any, _: tuple[int, ...]) -> Jagged:
    return Jagged._unchecked(*members)
