"""`Rollout`: T steps of B environments, with what lies just beyond them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers import native
from rlbuffers.buffers.agents import Agents
from rlbuffers.buffers.step import KEY_STRIDE, Step
from rlbuffers.buffers.storage import Storage, live_storages
from rlbuffers.buffers.tensors import device_of, to_torch
from rlbuffers.buffers.turns import OpenFields, Turns, has_turns
from rlbuffers.core.arraytuple import namedarraytuple
from rlbuffers.core.errors import RLBuffersError, SchemaError
from rlbuffers.core.tree import as_numpy, is_module, is_tensor, tree_map
from rlbuffers.schema.field import row_of
from rlbuffers.schema.heap import Heap, exposed, gathered, moved_to

FinalObservations = namedarraytuple("FinalObservations", ["t", "b", "observation"])

# An episode's end: step, column, row of its final observation, length, total reward, and whether it counts.
End = tuple[int, int, int, int, Any, bool]  # the total is a float, or a list of them for a vector reward


class Episode(NamedTuple):
    """An episode that has ended. `total_reward` is summed in float64, and is an array [k] for a vector reward."""

    env_id: int
    length: int
    total_reward: float


def episode_of(end: End) -> Episode:
    _, column, _, length, total, _ = end
    return Episode(column, length, np.array(total) if type(total) is list else total)  # type: ignore[arg-type]


class Restart(NamedTuple):
    """A worker that was replaced. The episodes of its `envs` were cut, and new ones start at row 0.

    The `rlbuffers` logger warns of each restart. The other workers' columns keep their bytes, and the new environments
    get the last `set_attr` of each name, also across `load_state_dict`. If a simulator often fails within T steps,
    lower T or raise `max_restarts`.
    """

    worker: int
    envs: tuple[int, ...]
    cause: str


class Times(NamedTuple):
    """Where a rollout's wall seconds went, averaged over the workers.

    `waiting` is the rest of the time from its start to its end: for slower workers, and for messages. The three add
    up to that time, or to more where a `GpuSampler` serves one group while another steps.
    """

    environments: float
    policy: float
    waiting: float


NO_TIME = Times(0.0, 0.0, 0.0)


@dataclass
class _Contents:
    """A field with no maximum is here as it is in a storage, with its entries in `heap`."""

    samples: Any
    # Copies, so that writing to `samples` does not change what the policy is said to have seen.
    action: Any
    reward: np.ndarray
    no_action: Any
    opening: Any
    following: Step  # the next rollout's first step
    finals: Any
    unsorted_ends: Iterable[End]
    storage: Storage | None = None  # the sampler's memory, unless this is a copy
    heap: Heap | None = None

    @cached_property
    def exposed_samples(self) -> Any:
        return exposed(self.samples)

    def own(self, tree: Any) -> Any:
        """Rows in the form that users get, with any entries in memory of their own."""
        return tree if self.heap is None else gathered(tree)

    @cached_property
    def ends(self) -> list[End]:
        return sorted(self.unsorted_ends)

    @cached_property
    def places(self) -> np.ndarray:
        """The step, the column and the row in `finals` of each end."""
        return np.array([end[:3] for end in self.ends], np.int64).reshape(-1, 3).T.copy()

    @cached_property
    def bootstrap(self) -> Step:
        return _copy(self.following)  # the next rollout reads the original


def rollouts_holding(arrays: Sequence[np.ndarray]) -> list[Rollout]:
    """The rollouts that have not expired, and in whose samplers' memory some of the `arrays` lie."""
    found = []
    for storage in live_storages():
        rollout = storage.latest_rollout()
        if rollout is not None and rollout._held is not None:
            memory = np.frombuffer(storage.arena, np.uint8)
            if any(np.may_share_memory(array, memory) for array in arrays):
                found.append(rollout)
    return found


class Rollout:
    """What one `collect()` gathered. Its memory is the sampler's, and the next rollout reuses it.

    `source` names the sampler, `index` counts its rollouts from 0, and `policy_version` counts the changes to
    its policy. `crops` says how many values were cropped, by field. `restarts` lists the workers that were
    replaced since the rollout before, and `times` says where the seconds went. `stale` [B] counts each column's
    first rows that were taken before this rollout began, which only a vector environment in next-step mode causes.

    After `collect_episodes`, `mask` [T, B] marks the real rows, and `group` [B] is the episode that each column
    repeats.

    Writing to `samples` reaches `minibatches`, and never later collection. Final observations take memory as episodes
    end, beyond what is checked at the start: at most one more observation for each row.
    """

    _whole_episodes = False  # whether `collect_episodes` made it
    _loses_finals = False  # whether the simulator does, so that every final observation is a stand-in
    _open_fields: OpenFields  # the sampler's, for a turn-based game

    def __init__(
        self,
        storage: Storage,
        ends: Iterable[End],
        crops: dict[str, int],
        source: str,
        index: int,
        policy_version: int,
        policy_device: Any = None,
        restarts: Sequence[Restart] = (),
        times: Times = NO_TIME,
        stale: np.ndarray | None = None,
    ) -> None:
        self._width = storage.B
        if stale is not None:
            self.stale = stale
        self.restarts, self.times = list(restarts), times
        self.source, self.index, self.policy_version, self.crops = source, index, policy_version, crops
        self._policy_device = policy_device  # None for a policy that takes NumPy arrays
        samples = storage.samples
        self._held: _Contents | None = _Contents(
            samples,
            _copy(samples.action),
            samples.reward.copy(),
            storage.blanks["action"],
            storage.opening,
            storage.following,
            storage.finals,
            ends,
            storage,
            storage.heap,
        )
        storage.latest_rollout = weakref.ref(self)

    def _hold_episodes(self, mask: np.ndarray, repeats: int) -> None:
        """For `collect_episodes`."""
        self.mask, self.group, self._whole_episodes = mask, self.group // repeats, True

    @cached_property
    def stale(self) -> np.ndarray:
        return np.zeros(self._width, np.int64)

    @cached_property
    def mask(self) -> np.ndarray:
        """[T, B]: the real rows. Only `collect_episodes` leaves others, after the end of each column's episode."""
        return np.ones(self._contents.reward.shape[:2], bool)

    @cached_property
    def lost(self) -> np.ndarray:
        """[T, B]: the truncated rows whose final observation the simulator did not give."""
        return np.zeros(self._contents.reward.shape[:2], bool)

    @cached_property
    def group(self) -> np.ndarray:
        """[B]: columns that started alike share a number. Only the `repeats` of `collect_episodes` do."""
        return np.arange(self._width, dtype=np.int64)

    @property
    def _contents(self) -> _Contents:
        if self._held is None:
            raise RLBuffersError(
                f"Rollout {self.index} is gone: a later one has reused its memory. Keep one with rollout.copy()."
            )
        return self._held

    def _check_current(self) -> None:
        """For an iterator over this rollout's memory: raise once a later rollout has reused it."""
        _ = self._contents

    def _has_bad_reward(self) -> bool:
        """Whether an environment returned a reward that is NaN or infinite."""
        return not native.all_finite(self._contents.reward)

    def _storage_without_ends(self) -> Storage | None:
        """The sampler's memory, if every next observation is simply the next row there. Otherwise None.

        That fails where an episode ended, and once the caller has `bootstrap_observation`, which it may have changed.
        """
        contents = self._contents
        has_ends = contents.unsorted_ends and contents.ends  # an empty list needs no sorting
        return None if has_ends or contents.heap or "bootstrap" in contents.__dict__ else contents.storage

    def _expire(self) -> None:
        """For the sampler, just before it reuses the memory."""
        if self._held is not None and self._held.heap is not None:
            self._held.heap.expire()
        self._held = None

    @property
    def samples(self) -> Any:
        """[T, B] of `observation`, `action`, `reward`, `terminated`, `truncated`, `first`, `state` (before the
        step), `policy_info` and `env_info`. Every row of `mask` is a real transition."""
        contents = self._contents
        return contents.samples if contents.heap is None else contents.exposed_samples

    @property
    def bootstrap_observation(self) -> Any:
        """[B]: where the next rollout starts."""
        return self._contents.own(self._contents.bootstrap.observation)

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended in this rollout, in order of time. After `collect_episodes`, one for each column."""
        episodes = [episode_of(end) for end in self._contents.ends if end[-1]]
        return sorted(episodes, key=lambda episode: episode.env_id) if self._whole_episodes else episodes

    @property
    def agents(self) -> Any:
        """Each agent's own steps: `Agents` [T, B, A] of a parallel environment, or `Turns` [T, B] of a game."""
        return Turns(self) if has_turns(self.samples) else Agents(self)

    def final_observations(self) -> Any:
        """`t`, `b` and the true last `observation` of each episode that ended, in order of time."""
        t, b, rows = self._contents.places
        return FinalObservations(t.copy(), b.copy(), self._contents.own(self._contents.finals["observation"][rows]))

    def next_observation(self) -> Any:
        """[T, B], newly built: what each action really led to, never the reset that followed."""
        contents = self._contents
        t, b, rows = contents.places

        def successors(now: np.ndarray, last: np.ndarray, final: np.ndarray) -> np.ndarray:
            result = np.concatenate([now[1:], last[None]])
            result[t, b] = final[rows]
            return result

        parts = contents.samples.observation, contents.bootstrap.observation, contents.finals["observation"]
        return contents.own(tree_map(successors, *parts))

    def inputs(self) -> Step:
        """[T, B]: the step that the policy saw. Its `observation`, `first` and `state` are `samples`' own."""
        contents, samples = self._contents, self.samples
        T, B = samples.first.shape

        def previous(seen: np.ndarray, opening: np.ndarray, empty: Any) -> np.ndarray:
            result = np.concatenate([opening[None], seen[:-1]])
            result[samples.first | ~self.mask] = empty
            return result

        if has_turns(samples):
            actions, opening, empty = contents.own((contents.action, contents.opening.prev_action, contents.no_action))
            prev_action, prev_reward = Turns(self)._previous(actions, opening, empty, contents.opening.prev_reward)
        else:
            prev_action = contents.own(
                tree_map(previous, contents.action, contents.opening.prev_action, contents.no_action)
            )
            prev_reward = previous(contents.reward, contents.opening.prev_reward, 0)
        return Step(
            samples.observation,
            prev_action,
            prev_reward,
            samples.first,
            samples.state,
            np.tile(np.arange(B, dtype=np.int64), (T, 1)),
            self._keys(np.arange(T)[:, None], slice(None)),
        )

    def next_values(self, value: Any, value_fn: Callable[[Step], Any]) -> Any:
        """[T, B]: the value of each row's successor, as `rb.gae` needs it, given each row's own `value`.

        `value_fn(step)` returns [n] values, and is called only for the bootstrap and the final observations.
        It gets tensors, without gradients, if it or the policy is a module. The result is of `value`'s kind.
        """
        contents, values = self._contents, self._checked_values(value)
        result = np.empty(values.shape, values.dtype)
        result[:-1] = values[1:]
        if self._whole_episodes:  # there is nothing to bootstrap from
            result[~self.mask] = 0
        else:
            result[-1] = self._evaluate(value_fn, self._bootstrap_step(), values.shape[2:])
        t, b, rows = contents.places
        if len(t):
            observation, state = (row_of(contents.finals[name], rows) for name in ("observation", "state"))
            first, keys = np.zeros(len(t), bool), self._keys(t + 1, b)
            step = Step(observation, contents.action[t, b], contents.reward[t, b], first, state, b.copy(), keys)
            result[t, b] = self._evaluate(value_fn, contents.own(step), values.shape[2:])
        if self._loses_finals:
            result[self.lost] = values[self.lost]
        return to_torch(result, value.device) if is_tensor(value) else result

    def _checked_values(self, value: Any, name: str = "value") -> np.ndarray:
        """As floats."""
        if (values := as_numpy(value)).shape[:2] != self.mask.shape:
            problem = f"got the shape {values.shape}, but the rollout is {self.mask.shape}"
            raise SchemaError(problem, "Give a value for each row.", name)
        return values if values.dtype.kind == "f" else values.astype(np.float64)

    def _bootstrap_step(self) -> Step:
        return self._contents.own(_copy(self._contents.bootstrap))

    def _cut_rows(self) -> list[tuple[int, int]]:
        """Where `stagger` has ended an episode."""
        return [(t, b) for t, b, *_, counts in self._contents.ends if not counts]

    def _evaluate(self, value_fn: Callable[[Step], Any], step: Step, trailing: tuple[int, ...]) -> np.ndarray:
        owner, device = getattr(value_fn, "__self__", value_fn), self._policy_device
        if is_module(owner):
            device = device_of(owner) or device or "cpu"
        if device is None:
            values = as_numpy(value_fn(step._rewound()))
        else:
            import torch

            with torch.no_grad():
                values = as_numpy(value_fn(to_torch(step, device)._rewound()))
        shape = (len(step.first), *trailing)
        if values.dtype.kind not in "biuf" or np.squeeze(values).shape != tuple(n for n in shape if n != 1):
            problem = f"returned the shape {values.shape} of {values.dtype} for {shape[0]} rows"
            raise SchemaError(problem, f"Return numbers of the shape {shape}.", "value_fn")
        return values.reshape(shape)

    def _keys(self, t: np.ndarray, b: Any) -> np.ndarray:
        return self._contents.opening.key[b] + t * KEY_STRIDE

    def copy(self) -> Rollout:
        """A rollout that the caller owns, which later collection leaves alone."""
        contents, other = self._contents, object.__new__(Rollout)
        other.__dict__.update(self.__dict__)
        heap = contents.heap and Heap()
        copy = partial(moved_to, heap) if heap else _copy
        finals = tree_map(lambda leaf: leaf[contents.places[2]], contents.finals)
        other._held = replace(
            contents,
            samples=copy(contents.samples),
            action=copy(contents.action) if heap else contents.action,
            opening=copy(contents.opening),
            following=copy(contents.bootstrap),
            finals=copy(finals) if heap else finals,
            unsorted_ends=[(*end[:2], row, *end[3:]) for row, end in enumerate(contents.ends)],
            storage=None,
            heap=heap,
        )
        return other

    def __getstate__(self) -> dict[str, Any]:
        return self.copy().__dict__  # without the unused room for final observations

    def __repr__(self) -> str:
        if self._held is None:
            return f"Rollout {self.index}, expired"
        return f"Rollout {self.index}: {len(self.episodes)} episodes ended; {self.samples!r}"


def _copy(tree: Any) -> Any:
    return tree_map(np.ndarray.copy, tree)
