"""`Hindsight`: transitions whose goals are replaced by goals that their episodes reached.

It reads a replay only as any user's view can.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from rlbuffers.core.checks import real_number
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import ArrayTree, as_numpy, leaves, named_leaves
from rlbuffers.replay.episodes.steps import Steps
from rlbuffers.replay.views import Reach, Transitions, one_of
from rlbuffers.schema.field import Schema, Site
from rlbuffers.schema.heap import has_spans
from rlbuffers.schema.record import as_field


class Hindsight(Transitions):
    """Hindsight experience replay: single transitions, [n], from episodes that have ended.

    A relabelled row gets, as the desired goal of both its observations, the goal that some step of its episode
    achieved, and the reward for that goal. Its flags and `discount` stay as they are.

    Args:
        compute_reward: `compute_reward(next_achieved, goal, info)` gives the rewards [m] of the m relabelled rows.
            `info` is their stored `env_info`, or None. A save does not keep it: give `rb.load` the view again.
        strategy: the goal is what was achieved by a random step from the row's own on ("future"), by the episode's
            last step ("final"), or by any of its steps that are still held ("episode").
        ratio: each row's chance of being relabelled. Four goals for each real one is 0.8.
        achieved, desired: the names of the two goals in the observation.
        gamma: the discount. It may be changed.

    It draws the same rows as Stable-Baselines3's `HerReplayBuffer`, as often. The goals come from the table's
    generator, so `get` relabels afresh too. A process that opened the table with `rb.attach` has no `compute_reward`,
    and can only write.

    >>> import rlbuffers as rb
    >>> schema = {"observation": {"achieved_goal": rb.Array(), "desired_goal": rb.Array()}, "action": rb.Array()}
    >>> view = Hindsight(lambda achieved, goal, info: achieved == goal, "final", ratio=1)
    >>> replay = rb.Replay(schema, 100, view=view)
    >>> keys = replay.add_episode({"achieved_goal": [0, 1, 2], "desired_goal": [9, 9, 9]}, [0, 0], [0, 0])
    >>> batch = replay.get(keys)
    >>> batch.observation.desired_goal.tolist(), batch.reward.tolist()
    ([2.0, 2.0], [0.0, 1.0])
    """

    reach = Reach(ahead=None, tails="all")

    def __init__(
        self,
        compute_reward: Callable[[ArrayTree, ArrayTree, ArrayTree], ArrayLike],
        strategy: Literal["future", "final", "episode"] = "future",
        ratio: float = 0.8,
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
        gamma: float = 0.99,
    ) -> None:
        super().__init__(gamma=gamma)
        if not callable(compute_reward):
            given = describe(compute_reward)
            raise ConfigError(f"compute_reward must be a function such as env.unwrapped.compute_reward, got {given}.")
        if not isinstance(achieved, str) or not isinstance(desired, str) or achieved == desired:
            raise ConfigError(f"achieved and desired must be two different names, got {achieved!r} and {desired!r}.")
        self.compute_reward, self.strategy = compute_reward, one_of("strategy", strategy, "future", "final", "episode")
        self.ratio, self.achieved, self.desired = real_number("ratio", ratio, 0, 1), achieved, desired

    def fields(self, schema: Mapping[str, Schema]) -> dict[str, Schema]:
        observation, shapes = as_field(schema["observation"], "observation").layout(Site()), []
        for name in (self.achieved, self.desired):
            if name not in (names := list(getattr(observation, "_fields", ()))):
                fix = "Hindsight needs a dict observation with two goals; name them with achieved= and desired=."
                raise SchemaError(f"is missing from the observation, which has {names}", fix, f"observation.{name}")
            if has_spans(observation[name]):
                raise SchemaError("has no maximum", "Hindsight needs goals that have one.", f"observation.{name}")
            shapes.append({path: (slot.shape, slot.dtype) for path, slot in named_leaves(observation[name])})
        if not _holds(shapes[1], shapes[0]):
            fix = "Hindsight copies the achieved goal there, so give both the same field."
            raise SchemaError(f"cannot hold {self.achieved}", fix, f"observation.{self.desired}")
        return super().fields(schema)

    def fill(self, steps: Steps, keys: np.ndarray, data: ArrayTree) -> None:
        super().fill(steps, keys, data)
        chances, places = steps.random(2 * len(keys)).reshape(2, -1)
        if not len(rows := (chances < self.ratio).nonzero()[0]):
            return
        keys = keys[rows]
        goal_steps = steps.at(keys, self._offsets(steps, keys, places[rows]))
        goals = steps.get(goal_steps, f"next_observation.{self.achieved}")
        data.observation[self.desired][rows] = data.next_observation[self.desired][rows] = goals
        info = steps.get(keys, "env_info") if "env_info" in data and leaves(data.env_info) else None
        rewards = as_numpy(self.compute_reward(data.next_observation[self.achieved][rows], goals, info))
        shape = (len(rows), *data.reward.shape[1:])
        if rewards.dtype.kind not in "biuf" or rewards.shape not in (shape, (*shape, 1)):
            fix = f"It is called on a batch: return numbers of the shape {shape}, as with axis=-1."
            raise SchemaError(f"returned {describe(rewards)} for {len(rows)} goals", fix, "compute_reward")
        data.reward[rows] = rewards.reshape(shape)

    def _offsets(self, steps: Steps, keys: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """How far from each key its goal's step lies."""
        remaining = steps.remaining(keys)
        if self.strategy == "final":
            return remaining - 1
        if self.strategy == "future":
            return (uniforms * remaining).astype(np.int64)
        preceding = steps.preceding(keys)
        return (uniforms * (preceding + remaining)).astype(np.int64) - preceding


def _holds(
    desired: dict[str, tuple[tuple[int, ...], np.dtype]], achieved: dict[str, tuple[tuple[int, ...], np.dtype]]
) -> bool:
    """Whether one goal's arrays, given as a shape and a dtype by path, can take the values of another's."""
    return desired.keys() == achieved.keys() and all(
        shape == desired[path][0] and np.can_cast(dtype, desired[path][1], "same_kind")
        for path, (shape, dtype) in achieved.items()
    )
