"""A multi-agent rollout, seen agent by agent."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from rlbuffers.core.arraytuple import namedarraytuple
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.tree import ArrayTree, tree_map
from rlbuffers.core.varying import Jagged

# The members of a multi-agent sampler's observation and env_info.
OBSERVATION = ("values", "mask", "first", "present")
OUTCOME = ("reward", "terminated", "truncated", "info")

AgentSamples = namedarraytuple("AgentSamples", "observation action reward terminated truncated first mask env_info")
AgentFinals = namedarraytuple("AgentFinals", "t b agent observation")


class JointRollout(Protocol):
    """What `Agents` needs of a `Rollout`, in which all the agents of an environment share one row."""

    source: str

    @property
    def samples(self) -> ArrayTree: ...

    def next_observation(self) -> ArrayTree: ...

    def _check_current(self) -> None: ...


class Agents:
    """What `rollout.agents` gives. It reads the rollout's own memory, and expires with it.

    An agent that leaves `env.agents` with neither flag is truncated, and one that terminates without an observation has
    an empty final one. A reward for an agent that did not act is stored outside `mask`, and counts in the environment's
    sum. The environment's episode ends when no agent is left: truncated if one of the last was.

    With `max_agents`, an agent holds its slot until one step after its end, and `sampler.get_attr("slots")` has each
    slot's agent. With no `possible_agents`, the spaces are those of the first agents, so declare a `schema` if later
    ones differ.

    The action of an agent that does not act is stored, but never sent. A slot that is not `present` has an empty
    observation. Return actions with no maximum as a `Jagged` whose `length` is [n, A], or as nested lists.
    """

    def __init__(self, rollout: JointRollout) -> None:
        self._rollout, samples = rollout, rollout.samples
        if [getattr(part, "_fields", ()) for part in (samples.observation, samples.env_info)] != [OBSERVATION, OUTCOME]:
            raise ConfigError("This rollout has no agent axis. That needs a PettingZoo environment.")

    @property
    def samples(self) -> ArrayTree:
        """[T, B, A] of `observation`, `action`, `reward`, `terminated`, `truncated`, `first`, `mask` and `env_info`.

        A row is an agent's transition where `mask` is set.
        """
        samples = self._rollout.samples
        seen, (reward, terminated, truncated, info) = samples.observation, samples.env_info
        return AgentSamples(seen.values, samples.action, reward, terminated, truncated, seen.first, seen.mask, info)

    def next_observation(self) -> ArrayTree:
        """[T, B, A], newly built: what each agent really saw next, its final observation included."""
        return self._rollout.next_observation().values

    def final_observations(self) -> ArrayTree:
        """`t`, `b`, `agent` and the true last `observation` of each agent that ended, in order of time."""
        samples = self.samples
        places = np.nonzero(samples.terminated | samples.truncated)
        return AgentFinals(*places, tree_map(lambda leaf: leaf[places], self.next_observation()))

    def streams(self, **fields: ArrayTree) -> Iterator[tuple[tuple[str, int, int], dict[str, Any]]]:
        """A name and the real steps of each slot, for `replay.extend(steps, source=name)`.

        `fields` [T, B, A, ...] are any other fields of the replay's schema.
        """
        samples = self.samples
        names = ("observation", "action", "reward", "terminated", "truncated", "first")
        columns = {name: samples[name] for name in names} | {"next_observation": self.next_observation(), **fields}
        for b, agent in np.argwhere(samples.mask.any(axis=0)).tolist():
            self._rollout._check_current()
            yield (self._rollout.source, b, agent), _at(columns, (samples.mask[:, b, agent].nonzero()[0], b, agent))


def _at(tree: ArrayTree, index: tuple[np.ndarray | int, ...]) -> ArrayTree:
    """Copies, which outlive the rollout. Indexing alone leaves a `Jagged`'s entries in the rollout's memory."""
    return tree_map(lambda leaf: leaf[index].copy() if isinstance(leaf, Jagged) else leaf[index], tree)
