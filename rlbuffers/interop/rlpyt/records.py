"""The tuples that rlpyt's agents, environments and algorithms exchange, and its summary of a trajectory."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

from rlbuffers.core.arraytuple import namedarraytuple

Samples = namedarraytuple("Samples", "agent env")
AgentSamples = namedarraytuple("AgentSamples", "action prev_action agent_info")
AgentSamplesBsv = namedarraytuple("AgentSamplesBsv", "action prev_action agent_info bootstrap_value")
EnvSamples = namedarraytuple("EnvSamples", "observation reward prev_reward done env_info")
AgentInputs = namedarraytuple("AgentInputs", "observation prev_action prev_reward")
AgentStep = namedarraytuple("AgentStep", "action agent_info")


class EnvStep(NamedTuple):
    """What an rlpyt environment's `step` returns."""

    observation: Any
    reward: Any
    done: Any
    env_info: Any


class EnvSpaces(NamedTuple):
    """An rlpyt environment's `spaces`, which the agent's `initialize` gets."""

    observation: Any
    action: Any


class BatchSpec(NamedTuple):
    """A batch has `T` steps of each of `B` environments."""

    T: int
    B: int

    @property
    def size(self) -> int:
        return self.T * self.B


class AttrDict(dict[str, Any]):
    """A dict whose keys are its attributes too.

    >>> AttrDict(Return=3).Return
    3
    """

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.__dict__ = self  # here, since unpickling does not run __init__
        return self

    def __getstate__(self) -> None:
        return None  # the attributes travel as the items

    def copy(self) -> Self:
        """Nested `AttrDict`s are copied too, and other values are shared."""
        other = type(self).__new__(type(self))
        other.update({key: value.copy() if isinstance(value, AttrDict) else value for key, value in self.items()})
        return other


class TrajInfo(AttrDict):
    """Running totals of one trajectory. Subclass it to add more; rlpyt logs the keys without a leading underscore.

    >>> info = TrajInfo()
    >>> info.step(observation=None, action=0, reward=2.0, done=False, agent_info=None, env_info=None)
    >>> info.Length, info.Return
    (1, 2.0)
    """

    _discount: float = 1

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.Length = self.Return = self.NonzeroRewards = 0
        self.DiscountedReturn: float = 0
        self._cur_discount: float = 1

    def step(self, observation: Any, action: Any, reward: Any, done: Any, agent_info: Any, env_info: Any) -> None:
        """Count a step. `observation` is from before the step, and `agent_info` is None while decorrelating."""
        weight = self._cur_discount
        self._cur_discount = weight * self._discount
        self.DiscountedReturn += weight * reward
        self.Return += reward
        self.NonzeroRewards += bool(reward)
        self.Length += 1

    def terminate(self, observation: Any) -> Any:
        """What the sampler reports for the trajectory, given its last observation."""
        return self
