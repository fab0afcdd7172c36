"""Shuffled minibatches of any nest of [T, B] arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.rollout import Rollout, rollouts_holding
from rlbuffers.buffers.tensor_rollout import tensor_rollouts_holding
from rlbuffers.buffers.tensors import Device, to_torch
from rlbuffers.buffers.trim import kept_part, longest_by_width, varying_widths
from rlbuffers.core.checks import SeedLike, generator, switched_on, whole_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import (
    ArrayOrTensor,
    ArrayTree,
    assembler,
    is_tensor,
    leaves,
    merge_axes,
    named_leaves,
    namespace,
)
from rlbuffers.core.varying import Jagged
from rlbuffers.learning.batching import Batching


def minibatches(
    tree: ArrayTree,
    size: int,
    epochs: int = 1,
    *,
    seed: SeedLike = None,
    device: Device = None,
    sequences: bool = False,
    trim: bool = False,
    cost: ArrayOrTensor = None,
    budget: float | None = None,
    bucket: bool = False,
    mask: ArrayOrTensor = None,
    sequence_length: int | None = None,
) -> Iterator[ArrayTree]:
    """`tree` in shuffled batches of tensors [size, ...], each row once an epoch; an epoch's last may be short.

    The batches are nested as `tree` is, and are the caller's own. Over a rollout's own arrays, the iterator raises
    once the next `collect()` has reused their memory.

    Args:
        tree: any nest of [T, B, ...] arrays, tensors, `Padded` and `Jagged`, such as `rollout.samples`.
        size: the most rows in a batch.
        epochs: passes over the rows.
        seed: an int or a NumPy generator. By default the order is fresh each time.
        device: where the batches go. By default each leaf stays where it is.
        sequences: batches are [T, size, ...], of whole columns.
        trim: pad only to the batch's longest. Fields with equal maxima get one width, so they still line up. A
            `Jagged` is left alone.
        cost: [T, B], such as `nodes.length`. It comes together with `budget`.
        budget: a batch ends before its cost would pass this. A dearer row goes alone.
        bucket: put rows of like cost together. The batches still come in a random order.
        mask: [T, B]: only the rows where it is true.
        sequence_length: batches are [sequence_length, size, ...], of pieces of columns. It must divide T. A piece, like
            a whole column, costs the sum of its rows, and is left out only if `mask` is false for all of them.

    `mask` and `cost` are read on the host, wherever the data is.

    >>> [tuple(batch["x"].shape) for batch in minibatches({"x": np.zeros((5, 2, 3))}, size=4)]
    [(4, 3), (4, 3), (2, 3)]
    >>> nodes = np.array([[40, 50], [5000, 60]])
    >>> sorted(batch.tolist() for batch in minibatches(nodes, 4, cost=nodes, budget=100, bucket=True))
    [[40, 50], [60], [5000]]
    """
    epochs, trim = whole_number("epochs", epochs, 0), switched_on("trim", trim)
    shape = _leading_shape(tree)
    length = _piece_length(shape[0], sequences, sequence_length)
    batching, rng = Batching(shape, size, length, mask, cost, budget, bucket), generator(seed)
    rows, assemble = _RowGatherer(tree, trim), assembler(tree)

    def batches() -> Iterator[ArrayTree]:  # a generator of its own, so that bad arguments raise at the call
        for _ in range(epochs):
            for index in batching.epoch(rng):
                batch = assemble(rows.take(index))
                yield batch if device is None else to_torch(batch, device)

    return batches()


class _RowGatherer:
    """Gathers rows from the leaves of a nest, by their flattened index. It reads only what a batch keeps."""

    def __init__(self, tree: ArrayTree, trim: bool) -> None:
        import torch

        self._torch = torch
        self._leaves = [_source(leaf) for leaf in merge_axes(leaves(tree))]
        self._widths = varying_widths(tree) if trim else [{}] * len(self._leaves)
        self._longest = merge_axes(longest_by_width(tree, 2)) if trim else {}
        arrays = {place: leaf for place, leaf in enumerate(self._leaves) if isinstance(leaf, np.ndarray)}
        tensors = list(filter(is_tensor, leaves(tree)))
        self._rollouts = rollouts_holding(list(arrays.values())) + tensor_rollouts_holding(tensors)
        self._devices = {leaf.device for leaf in self._leaves if is_tensor(leaf)}

        # Arrays whose rows are taken whole are gathered together, in one kernel call.
        self._whole = {place: array for place, array in arrays.items() if not self._widths[place]}
        self._sources = list(self._whole.values())
        rows = [(source.shape[1:], source.dtype) for source in self._sources]
        self._targets = functools.cache(lambda count: [((count, *shape), dtype) for shape, dtype in rows])

    def take(self, index: np.ndarray) -> list[Any]:
        for rollout in self._rollouts:
            rollout._check_current()
        targets = list(itertools.starmap(np.empty, self._targets(index.size)))
        native.gather(targets, self._sources, index.reshape(-1))
        if index.ndim > 1:
            targets = [target.reshape(*index.shape, *target.shape[1:]) for target in targets]
        gathered = map(self._torch.from_numpy, targets)
        if len(targets) == len(self._leaves):
            return list(gathered)
        longest = {width: int(lengths[index].max(initial=0)) for width, lengths in self._longest.items()}
        indices = {device: self._torch.from_numpy(index).to(device) for device in self._devices}
        return [
            next(gathered) if place in self._whole else self._take_one(place, index, indices, longest)
            for place in range(len(self._leaves))
        ]

    def _take_one(self, place: int, index: np.ndarray, indices: dict[Any, Any], longest: dict[int, int]) -> Any:
        """`indices` has a copy of `index` on each device."""
        leaf, widths = self._leaves[place], self._widths[place]
        kept = kept_part(widths, longest)[2:] if widths else ()
        if isinstance(leaf, Jagged):
            return to_torch(leaf[index, *kept])
        if is_tensor(leaf):
            return leaf[indices[leaf.device], *kept]
        return self._torch.from_numpy(leaf[index, *kept])


def _source(leaf: Any) -> Any:
    """A leaf in the form that is quickest to gather from: a contiguous array, if it is in plain host memory."""
    if isinstance(leaf, Jagged):
        return leaf
    tensor = to_torch(leaf)
    if tensor.is_cpu and not tensor.requires_grad and tensor.dtype is not namespace(tensor).bfloat16:
        return np.ascontiguousarray(tensor.numpy(force=True))
    return tensor


def _piece_length(T: int, sequences: bool, sequence_length: int | None) -> int | None:
    """The steps in each piece of a column that batches are made of, or None if they are made of single rows."""
    fix = "With True, a batch has `size` whole columns of T steps. For shorter pieces, give sequence_length."
    sequences = switched_on("sequences", sequences, fix)
    if sequence_length is None:
        return T if sequences else None
    length = whole_number("sequence_length", sequence_length)
    if T % length:
        raise ConfigError(f"sequence_length must divide T, which is {T}, got {length}.")
    return length


def _leading_shape(tree: ArrayTree) -> tuple[int, int]:
    shape, first = None, ""
    if isinstance(tree, Rollout):
        raise SchemaError("is a Rollout", "Give its arrays: rollout.samples.", "tree")
    for path, leaf in named_leaves(tree):
        numeric = (
            leaf.dtype.kind in "biufc" if isinstance(leaf, np.ndarray) else is_tensor(leaf) or isinstance(leaf, Jagged)
        )
        if not numeric or leaf.ndim < 2:
            raise SchemaError(f"got {describe(leaf)}", "Give arrays or tensors of numbers, [T, B, ...].", path)
        if shape is None:
            shape, first = (int(leaf.shape[0]), int(leaf.shape[1])), path
        elif tuple(leaf.shape[:2]) != shape:
            problem = f"begins with the shape {tuple(leaf.shape[:2])}, but {first} begins with {shape}"
            raise SchemaError(problem, "Give every leaf the same [T, B].", path)
    if shape is None:
        raise SchemaError("holds no arrays", "Give rollout.samples, for one.", "tree")
    return shape
