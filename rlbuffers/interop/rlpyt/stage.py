"""What the agent's side and the environments' side of a sampler have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlbuffers.core.arraytuple import namedarraytuple
from rlbuffers.interop.rlpyt.affinity import Placement
from rlbuffers.interop.rlpyt.collectors import Collector
from rlbuffers.schema import Schema

# The current step of each environment. `action` and `reward` are the agent's next `prev_action` and `prev_reward`.
# `restart` asks for `reset_one`, and `waiting` marks an environment that sits out the rest of the batch.
Current = namedarraytuple("Current", "observation action reward agent_info value restart waiting")


@dataclass(frozen=True)
class Stage:
    """One set of environments: those for training, or those for evaluation."""

    key: str
    make_env: Callable[[], Any]
    seeds: Sequence[int | None]  # one for each environment
    ranks: Sequence[int]
    global_B: int
    T: int
    collector: type[Collector]
    evaluating: bool
    max_steps: float  # of each environment, in one evaluation
    decorrelation: int
    TrajInfoCls: Any
    traj_info_kwargs: Mapping[str, Any]
    tensor_infos: bool  # whether TrajInfo.step gets agent_info as tensors
    placement: Placement
    schema: Mapping[str, Schema]
    current: Any  # a `Current` [B], shared with the workers

    def configure_traj_info(self) -> None:
        """rlpyt passes these as attributes of the class. Another sampler may have set others meanwhile."""
        for name, value in self.traj_info_kwargs.items():
            setattr(self.TrajInfoCls, f"_{name}", value)
