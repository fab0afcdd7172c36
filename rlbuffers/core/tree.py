"""Nests of arrays: dicts, lists, tuples and namedarraytuples, whose leaves are NumPy arrays or tensors."""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rlbuffers.core.arraytuple import NamedArrayTuple

# These two name what no type checker can follow, since a nest's form is known only when the program runs.
ArrayOrTensor: TypeAlias = Any  # a NumPy array or a torch tensor
ArrayTree: TypeAlias = Any  # an `ArrayOrTensor`, None, or a dict, list, tuple or namedarraytuple of trees

Columns = list[np.ndarray]  # a tree's leaves, in order: contiguous arrays with the same leading axes


class CompositeLeaf:
    """A leaf that is made of several arrays, as a `Jagged` is. It has a `shape`, and is indexed and reshaped as an
    array of its rows would be. `_map` applies a conversion, such as to tensors, to each array in it."""

    def _map(self, function: Callable[[ArrayOrTensor], ArrayOrTensor]) -> CompositeLeaf:
        raise NotImplementedError


def tree_map(function: Callable[..., Any], tree: ArrayTree, *others: ArrayTree, stop: Any = ()) -> ArrayTree:
    """`function` of each leaf and its counterparts in `others`, in the form of `tree`. None stays None.

    Nodes of the type `stop` count as leaves.
    """
    if tree is None:
        return None
    if type(tree) is np.ndarray or isinstance(tree, stop):
        return function(tree, *others)
    if isinstance(tree, (tuple, list)):
        if others:
            parts = [tree_map(function, *nodes, stop=stop) for nodes in zip(tree, *others, strict=True)]
        else:  # the common case, without a call for each array
            parts = [
                function(node) if type(node) is np.ndarray else tree_map(function, node, stop=stop) for node in tree
            ]
        if isinstance(tree, NamedArrayTuple):
            return tree._like(parts)
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if isinstance(tree, Mapping):
        return {key: tree_map(function, tree[key], *(o[key] for o in others), stop=stop) for key in tree}
    return function(tree, *others)


def named_leaves(tree: ArrayTree, path: str = "", stop: Any = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path, in the order of `tree_map`."""
    if tree is None:
        return
    if isinstance(tree, stop) or not isinstance(tree, tuple | list | Mapping):
        yield path, tree
        return
    if isinstance(tree, Mapping):
        children: Iterable[tuple[Any, Any]] = tree.items()
    else:
        children = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    for name, child in children:
        yield from named_leaves(child, join(path, name), stop)


def leaves(tree: ArrayTree) -> list[Any]:
    """Each leaf, in the order of `tree_map`."""
    if type(tree) is np.ndarray:
        return [tree]
    if not isinstance(tree, tuple):
        if isinstance(tree, Mapping):
            tree = tree.values()
        elif not isinstance(tree, list):
            return [] if tree is None else [tree]
    found = []
    for child in tree:
        if type(child) is np.ndarray:
            found.append(child)
        else:
            found += leaves(child)
    return found


def with_leaves(tree: ArrayTree, replacements: Iterable[Any]) -> ArrayTree:
    """`tree` around other leaves, given in the order of `leaves`."""
    remaining = iter(replacements)
    return tree_map(lambda _: next(remaining), tree)


def assembler(tree: ArrayTree, start: int = 0) -> Callable[[list[Any]], Any]:
    """`with_leaves` compiled for one nest, whose leaves begin at `start` in the list."""
    if not isinstance(tree, tuple | list | Mapping):
        return (lambda _: None) if tree is None else operator.itemgetter(start)
    nodes = list(tree.values() if isinstance(tree, Mapping) else tree)
    make, stop = _node_factory(tree), start + len(nodes)
    if not any(node is None or isinstance(node, tuple | list | Mapping) for node in nodes):
        return lambda arrays: make(arrays[start:stop])
    children = list(map(assembler, nodes, itertools.accumulate((len(leaves(node)) for node in nodes), initial=start)))
    return lambda arrays: make([child(arrays) for child in children])


def _node_factory(tree: ArrayTree) -> Callable[[list[Any]], Any]:
    """A function that makes a node of the same kind as `tree` from a list of children."""
    if isinstance(tree, NamedArrayTuple):
        return tree._like
    if isinstance(tree, Mapping):
        keys = list(tree)
        return lambda parts: dict(zip(keys, parts, strict=True))
    return (lambda parts: type(tree)(*parts)) if hasattr(tree, "_fields") else type(tree)


def is_named(value: Any) -> bool:
    """Whether `value` is a namedtuple or a namedarraytuple."""
    return isinstance(value, tuple) and hasattr(value, "_fields")


def named_as_dict(value: Any) -> Any:
    """A namedtuple or a namedarraytuple as a dict of its members. Anything else is returned as it is."""
    return dict(zip(value._fields, value, strict=True)) if is_named(value) else value


def merge_axes(tree: ArrayTree, count: int = 2) -> ArrayTree:
    """The first `count` axes of every leaf as one; a view where the leaf is contiguous."""
    return tree_map(lambda x: x.reshape(math.prod(x.shape[:count]), *x.shape[count:]), tree)


def join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def is_tensor(value: Any) -> bool:
    """Whether `value` is a torch tensor, found without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_on_host(array: ArrayOrTensor) -> bool:
    """Whether Python can read `array` at once: it is on no other device, and `torch.compile` is not tracing it."""
    return not is_tensor(array) or (array.is_cpu and not sys.modules["torch"].compiler.is_compiling())


def is_module(value: Any) -> bool:
    """Whether `value` is a `torch.nn.Module`, found without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def as_numpy(value: Any) -> np.ndarray:
    """An array over the same memory where that is possible."""
    if not is_tensor(value):
        return value._map(as_numpy) if isinstance(value, CompositeLeaf) else np.asarray(value)  # type: ignore[return-value]
    return tensor_as_numpy(value)


def tensor_as_numpy(tensor: Any) -> np.ndarray:
    """NumPy has no bfloat16, so that becomes float32."""
    return (tensor.float() if tensor.dtype is sys.modules["torch"].bfloat16 else tensor).numpy(force=True)


def put(array: ArrayOrTensor, index: Any, values: Any) -> None:
    """`array[index] = values`, which torch can do for wide unsigned integers only as signed ones."""
    name = str(array.dtype)
    if name.startswith("torch.uint"):
        signed = getattr(sys.modules["torch"], name.removeprefix("torch.u"))
        array, values = array.view(signed), values.view(signed)
    array[index] = values


def namespace(array: ArrayOrTensor) -> Any:
    """torch for a tensor, NumPy for anything else."""
    return sys.modules["torch"] if is_tensor(array) else np
