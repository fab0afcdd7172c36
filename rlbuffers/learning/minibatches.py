"""Shuffled minibatches of any nest of [T, B] arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.rollout import Rollout, rollouts_holding
from rlbuffers.buffers.tensors import Device, to_torch
from rlbuffers.buffers.trim import trim_padding
from rlbuffers.core.checks import SeedLike, generator, switched_on, whole_number
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, assembler, is_tensor, leaves, merge_axes, named_leaves


def minibatches(
    tree: ArrayTree,
    size: int,
    epochs: int = 1,
    *,
    seed: SeedLike = None,
    device: Device = None,
    sequences: bool = False,
    trim: bool = False,
) -> Iterator[ArrayTree]:
    """`tree` in shuffled batches of tensors [size, ...], each row once an epoch; an epoch's last may be short.

    The batches are nested as `tree` is, and are the caller's own. Over a rollout's own arrays, the iterator raises
    once the next `collect()` has reused their memory.

    Args:
        tree: any nest of [T, B, ...] arrays or tensors, such as `rollout.samples`.
        size: rows in a batch.
        epochs: passes over the rows.
        seed: an int or a NumPy generator. By default the order is fresh each time.
        device: where the batches go. By default each leaf stays where it is.
        sequences: batches are [T, size, ...], of whole columns.
        trim: pad only to the batch's longest. Fields with equal maxima get one width, so they still line up.

    >>> [tuple(batch["x"].shape) for batch in minibatches({"x": np.zeros((5, 2, 3))}, size=4)]
    [(4, 3), (4, 3), (2, 3)]
    """
    size, epochs = whole_number("size", size), whole_number("epochs", epochs, 0)
    sequences = switched_on("sequences", sequences, "With True, a batch has `size` whole columns of T steps.")
    trim = switched_on("trim", trim)
    T, B = _leading_shape(tree)
    rng = generator(seed)
    rows, assemble = _RowGatherer(merge_axes(leaves(tree))), assembler(tree)

    def batches() -> Iterator[ArrayTree]:  # a generator of its own, so that bad arguments raise at the call
        for _ in range(epochs):
            order = rng.permutation(B if sequences else T * B).astype(np.int64, copy=False)
            for start in range(0, len(order), size):
                index = order[start : start + size]
                batch = assemble(rows.take(np.arange(T)[:, None] * B + index if sequences else index))
                batch = trim_padding(batch) if trim else batch
                yield batch if device is None else to_torch(batch, device)

    return batches()


class _RowGatherer:
    """Leaves with one leading axis. Those in plain host memory are gathered together, in one kernel call."""

    def __init__(self, flat: list[Any]) -> None:
        import torch

        self._torch, self._flat = torch, to_torch(flat)
        self._on_host = {
            place: np.ascontiguousarray(tensor.numpy(force=True))
            for place, tensor in enumerate(self._flat)
            if tensor.is_cpu and not tensor.requires_grad and tensor.dtype is not torch.bfloat16
        }
        self._sources = list(self._on_host.values())
        self._rollouts = rollouts_holding(self._sources)
        rows = [(source.shape[1:], source.dtype) for source in self._sources]
        self._targets = functools.cache(lambda count: [((count, *shape), dtype) for shape, dtype in rows])

    def take(self, index: np.ndarray) -> list[Any]:
        for rollout in self._rollouts:
            rollout._check_current()
        torch = self._torch
        targets = list(itertools.starmap(np.empty, self._targets(index.size)))
        native.gather(targets, self._sources, index.reshape(-1))
        if index.ndim > 1:
            targets = [target.reshape(*index.shape, *target.shape[1:]) for target in targets]
        gathered = map(torch.from_numpy, targets)
        if len(targets) == len(self._flat):
            return list(gathered)
        return [
            next(gathered) if place in self._on_host else tensor[torch.from_numpy(index)]
            for place, tensor in enumerate(self._flat)
        ]


def _leading_shape(tree: ArrayTree) -> tuple[int, int]:
    shape, first = None, ""
    if isinstance(tree, Rollout):
        raise SchemaError("is a Rollout", "Give its arrays: rollout.samples.", "tree")
    for path, leaf in named_leaves(tree):
        numeric = is_tensor(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")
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
