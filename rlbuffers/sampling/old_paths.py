"""Saved sampler states name the module of each class and function in them, so these names must stay importable."""

import sys

from rlbuffers import envs
from rlbuffers.envs import agents, attributes, copies
from rlbuffers.envs.agents import parallel

_MOVED = {
    "envs": envs,
    "envs.attributes": attributes,
    "envs.copies": copies,
    "agents": agents,
    "agents.roster": parallel,
}

sys.modules.update({f"rlbuffers.sampling.{name}": module for name, module in _MOVED.items()})
