"""What the agent's side and the environments' side of an rlpyt sampler have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlbuffers.core.arraytuple import namedarraytuple
from rlbuffers.envs.factories import Factory
from rlbuffers.interop.rlpyt.affinity import Affinity
from rlbuffers.interop.rlpyt.buffers import Buffer
from rlbuffers.interop.rlpyt.collectors import Collector
from rlbuffers.interop.rlpyt.records import TrajInfo
from rlbuffers.schema import Schema

# The current step of each environment. `action` and `reward` are the agent's next `prev_action` and `prev_reward`.
# `restart` asks for `reset_one`, and `waiting` marks an environment that sits out the rest of the batch.
CurrentStep = namedarraytuple("CurrentStep", "observation action reward done env_info agent_info value restart waiting")


@dataclass(frozen=True)
class SamplingPlan:
    """How one set of environments is run: the training environments, or the evaluation environments."""

    make_env: Factory
    seeds: Sequence[int | None]  # of each environment
    ranks: Sequence[int]  # of each environment, counted across all of rlpyt's processes
    global_B: int
    T: int
    collector: type[Collector]
    max_decorrelation_steps: int
    TrajInfoCls: Callable[[], TrajInfo]
    traj_info_kwargs: Mapping[str, Any]
    tensor_infos: bool  # whether TrajInfo.step gets agent_info as tensors
    affinity: Affinity
    schema: Mapping[str, Schema]  # of each member of `current`
    current: Buffer  # a `CurrentStep` [B], shared with the workers
    samples: Buffer  # NumPy `Samples` [T, B], shared too, or None for an evaluation

    @cached_property
    def evaluating(self) -> bool:
        return self.samples is None

    @cached_property
    def traj_info_reads_inputs(self) -> bool:
        """Whether `TrajInfo.step` may look at `observation` and `agent_info`, which the base class does not."""
        return getattr(self.TrajInfoCls, "step", None) is not TrajInfo.step

    def configure_traj_info(self) -> None:
        """rlpyt passes `traj_info_kwargs` as attributes of the class, which another sampler may have set meanwhile."""
        for name, value in self.traj_info_kwargs.items():
            if (
                getattr(self.TrajInfoCls, f"_{name}", ...) is not value
            ):  # setting it empties Python's caches of the class
                setattr(self.TrajInfoCls, f"_{name}", value)
