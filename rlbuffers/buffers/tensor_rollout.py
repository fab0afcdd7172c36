"""`TensorRollout`: a `Rollout` whose arrays are tensors on a simulator's device."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.buffers.rollout import End, Episode, FinalObservations, Rollout, Times, _Contents, episode_of
from rlbuffers.buffers.step import KEY_STRIDE, Step
from rlbuffers.buffers.tensors import to_numpy, to_torch
from rlbuffers.core.errors import SchemaError
from rlbuffers.core.tree import ArrayTree, as_numpy, leaves, tree_map
from rlbuffers.schema.field import row_of

Tensor = Any  # importing this file does not import torch

_in_samplers: weakref.WeakSet[TensorRollout] = weakref.WeakSet()  # those whose memory a sampler will reuse


def where(mask: Tensor, chosen: ArrayTree, other: ArrayTree) -> ArrayTree:
    """A nest with the rows of `chosen` where `mask` is true, and those of `other` elsewhere.

    `mask` covers the first axes of `other`. `chosen` may be one row for all.
    """

    def select(rows: Tensor, replacement: Tensor) -> Tensor:
        return sys.modules["torch"].where(mask[(..., *[None] * (rows.ndim - mask.ndim))], replacement, rows)

    return tree_map(select, other, chosen)


def cloned(tree: ArrayTree) -> ArrayTree:
    return tree_map(lambda leaf: leaf.clone(), tree)


def key_offset(steps: int) -> int:
    """What that many steps add to a `random_key`, wrapped as int64 wraps."""
    return (steps * int(KEY_STRIDE) + 2**63) % 2**64 - 2**63


def places_of(mask: Tensor) -> tuple[Tensor, ...]:
    """The indices where `mask` is true, which waits for its device. The `meta` device holds no values, so has none."""
    return (mask.new_empty(0).long(),) * mask.ndim if mask.is_meta else mask.nonzero(as_tuple=True)


class Running(NamedTuple):
    """How far each column's episode has come: its steps, and its reward in float64."""

    length: Tensor
    total: Tensor

    @classmethod
    def none(cls, reward: Tensor) -> Running:
        """For new episodes, given any rewards [B, ...]."""
        return cls(reward.new_zeros(len(reward)).long(), reward.new_zeros(reward.shape).double())


class Recording(NamedTuple):
    """What a `TensorRollout` holds."""

    samples: ArrayTree
    action: ArrayTree  # [T + 1, B], beginning with the one before the rollout. It may be `samples`' own
    reward: Tensor  # likewise, but always a copy
    ended: Tensor  # [T, B]
    finals: dict[str, ArrayTree]  # the `observation` and the `state` [T, B] after each row, which count where `ended`
    bootstrap: dict[str, ArrayTree]  # those [B] that the next rollout starts from
    key: Tensor  # [B]: `random_key` at row 0
    running: Running  # before row 0
    no_action: ArrayTree  # one empty row
    lost: Tensor = None  # [T, B], if any row can be


class TensorRollout(Rollout):
    """What a `TensorSampler` collects: a `Rollout` of tensors on the simulator's device.

    `episodes`, `final_observations()` and `next_values` wait for the device, to learn where episodes ended.
    `numpy()` gives a plain `Rollout` on the host.
    """

    _held: Any  # a `Recording`, or None once it has expired

    def __init__(self, recording: Recording, source: str, index: int, policy_version: int, times: Times) -> None:
        self._held, self._width = recording, recording.ended.shape[1]
        self.source, self.index, self.policy_version, self.times = source, index, policy_version, times
        self.crops, self.restarts = {}, []
        _in_samplers.add(self)

    @property
    def _recording(self) -> Recording:
        return self._contents  # type: ignore[return-value]

    def _expire(self) -> None:
        self._held = None
        _in_samplers.discard(self)

    def _has_bad_reward(self) -> bool:
        reward = self._recording.reward[1:]
        return not (reward.is_meta or math.isfinite(reward.sum()) or reward.isfinite().all())  # the sum is far quicker

    def _storage_without_ends(self) -> None:
        return None

    @property
    def samples(self) -> Any:
        """[T, B], as in a `Rollout`."""
        return self._recording.samples

    @cached_property
    def mask(self) -> Tensor:
        """[T, B]: the real rows."""
        return self._recording.ended.new_ones(self._recording.ended.shape)

    @cached_property
    def lost(self) -> Tensor:
        """[T, B]: the truncated rows whose final observation the simulator did not give."""
        recording = self._recording
        return recording.ended.new_zeros(recording.ended.shape) if recording.lost is None else recording.lost.clone()

    @cached_property
    def group(self) -> Tensor:
        """[B]: columns that started alike share a number."""
        return self._columns()

    def _columns(self) -> Tensor:
        return sys.modules["torch"].arange(self._width, device=self._recording.ended.device)

    def _hold_episodes(self, mask: Tensor, repeats: int) -> None:
        super()._hold_episodes(mask, repeats)
        _in_samplers.discard(self)

    @property
    def bootstrap_observation(self) -> Any:
        """[B]: where the next rollout starts."""
        return self._recording.bootstrap["observation"]

    @cached_property
    def _places(self) -> tuple[Tensor, ...]:
        """The step and the column of each episode's end, in order of time."""
        return places_of(self._recording.ended)

    @cached_property
    def _ends(self) -> list[End]:
        recording, ends = self._recording, list[End]()
        if not len(self._places[0]):
            return ends
        length, total = (as_numpy(part).copy() for part in recording.running)
        for t, (reward, ended) in enumerate(zip(*to_numpy((recording.reward[1:], recording.ended)), strict=True)):
            total += reward
            columns = ended.nonzero()[0]
            lengths, totals = (length[columns] + t + 1).tolist(), total[columns].tolist()
            for b, steps, paid in zip(columns.tolist(), lengths, totals, strict=True):
                ends.append((t, b, len(ends), steps, paid, True))
            length[columns], total[columns] = -t - 1, 0
        return ends

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended in this rollout, in order of time. Those of `collect_episodes` go by column."""
        self._check_current()
        ends = sorted(self._ends, key=lambda end: end[1]) if self._whole_episodes else self._ends
        return list(map(episode_of, ends))

    def final_observations(self) -> Any:
        """`t`, `b` and the last `observation` of each episode that ended, in order of time.

        Where the simulator loses it, the observation before it stands in.
        """
        return FinalObservations(*cloned(self._places), self._recording.finals["observation"][self._places])

    def next_observation(self) -> Any:
        """[T, B], newly built: what each action really led to. Where that is lost, the row's own observation."""
        recording = self._recording
        following = tree_map(_one_later, recording.samples.observation, self.bootstrap_observation)
        return where(recording.ended, recording.finals["observation"], following)

    def inputs(self) -> Step:
        """[T, B]: the step that the policy saw. All but `prev_reward` follows any writes to `samples`."""
        recording, samples = self._recording, self.samples
        empty, (T, B) = samples.first | ~self.mask, samples.first.shape
        steps = sys.modules["torch"].arange(T, device=empty.device)[:, None]
        return Step(
            samples.observation,
            where(empty, recording.no_action, recording.action[:-1]),
            where(empty, 0.0, recording.reward[:-1]),
            samples.first,
            samples.state,
            self._columns().expand(T, B).clone(),
            recording.key + steps * int(KEY_STRIDE),
        )

    def next_values(self, value: Any, value_fn: Callable[[Step], Any]) -> Tensor:
        """[T, B]: the value of each row's successor, as `rb.gae` needs it, given each row's own `value`.

        `value_fn(step)` gets tensors, without gradients, and returns [n] values. It is called only for the bootstrap
        and the final observations. A row that is `lost` gets its own value.
        """
        recording, (t, b) = self._recording, self._places
        value = to_torch(value if hasattr(value, "shape") else np.asarray(value), recording.ended.device).detach()
        if value.shape[:2] != recording.ended.shape:
            problem = f"got the shape {tuple(value.shape)}, but the rollout is {tuple(recording.ended.shape)}"
            raise SchemaError(problem, "Give a value for each row.", "value")
        value = value if value.is_floating_point() else value.double()
        if self._whole_episodes:  # there is nothing to bootstrap from
            result = where(~self.mask, 0.0, value.roll(-1, 0))
        else:
            result = _one_later(value, _values_of(value_fn, self._following(), value))
        if len(t):
            step = Step(
                recording.finals["observation"][t, b],
                recording.action[t + 1, b],
                recording.reward[t + 1, b],
                recording.ended.new_zeros(len(t)),
                row_of(recording.finals["state"], (t, b)),
                b.clone(),
                recording.key[b] + (t + 1) * int(KEY_STRIDE),
            )
            result[t, b] = _values_of(value_fn, step, value)
        return result if recording.lost is None else where(recording.lost, value, result)

    def _following(self) -> Step:
        """The next rollout's first step, in memory of its own."""
        recording = self._recording
        (observation, state), first = cloned(recording.bootstrap).values(), recording.ended[-1].clone()
        action, reward = where(first, (recording.no_action, 0.0), (recording.action[-1], recording.reward[-1]))
        key = recording.key + key_offset(len(recording.ended))
        return Step(observation, action, reward, first, state, self._columns(), key)

    def copy(self) -> TensorRollout:
        """A rollout that the caller owns, on the same device, which later collection leaves alone."""
        other = object.__new__(TensorRollout)
        own = {name: vars(self)[name] for name in ("mask", "lost", "group") if name in vars(self)}
        other.__dict__.update(self.__dict__, **cloned({**own, "_held": self._recording}))
        return other

    def numpy(self) -> Rollout:
        """A copy on the host: a plain `Rollout` of NumPy arrays, which the caller owns."""
        recording, rollout = self._recording, object.__new__(Rollout)
        names = ("source", "index", "policy_version", "times", "crops", "restarts", "_width", "_whole_episodes")
        rollout.__dict__.update({name: getattr(self, name) for name in names}, _policy_device=recording.ended.device)
        if self._whole_episodes:
            rollout.mask, rollout.group = _on_host((self.mask, self.group))
        if recording.lost is not None:
            rollout.lost, rollout._loses_finals = _on_host(recording.lost), True
        opening = _Opening(recording.action[0], recording.reward[0], recording.key)
        finals = {name: row_of(rows, self._places) for name, rows in recording.finals.items()}
        arrays = recording.samples, recording.action[1:], recording.reward[1:], recording.no_action[None], opening
        rollout._held = _Contents(*_on_host((*arrays, self._following(), finals)), self._ends)  # type: ignore[call-arg]
        return rollout


class _Opening(NamedTuple):
    prev_action: ArrayTree
    prev_reward: Tensor
    key: Tensor


def tensor_rollouts_holding(tensors: Sequence[Tensor]) -> list[Rollout]:
    """The rollouts that have not expired, and of whose `samples` some of the `tensors` are views."""
    if not _in_samplers:
        return []
    storages = {tensor.untyped_storage() for tensor in tensors}
    return [
        rollout
        for rollout in list(_in_samplers)
        if any(leaf.untyped_storage() in storages for leaf in leaves(rollout.samples))
    ]


def _one_later(rows: Tensor, last: Tensor) -> Tensor:
    return sys.modules["torch"].cat([rows[1:], last[None]])


def _on_host(tree: ArrayTree) -> ArrayTree:
    return tree_map(lambda leaf: leaf.to("cpu", copy=True).contiguous().numpy(), tree)


def _values_of(value_fn: Callable[[Step], Any], step: Step, like: Tensor) -> Tensor:
    """`like` [T, B, ...] gives the form of one value."""
    torch, shape = sys.modules["torch"], (len(step.first), *like.shape[2:])
    with torch.no_grad():
        values = to_torch(value_fn(step._rewound()))
    if not isinstance(values, torch.Tensor) or values.squeeze().shape != tuple(n for n in shape if n != 1):
        came = f"the shape {tuple(values.shape)}" if hasattr(values, "shape") else f"a {type(values).__name__}"
        raise SchemaError(f"returned {came} for {shape[0]} rows", f"Return numbers of the shape {shape}.", "value_fn")
    return values.detach().reshape(shape).to(like)
