"""Which network suits a task."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.padded import Padded
from rlbuffers.core.tree import leaves, named_leaves
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.graph_agents import MovingAgent, PickingAgent
from rlbuffers.recipes.inputs import Inputs
from rlbuffers.recipes.mlp import MlpAgent, QAgent
from rlbuffers.schema import Array, Graph, Schema, as_field
from rlbuffers.schema.field import Site, Slot


def make_agent(
    schema: Mapping[str, Schema], observation_space: Any, action_space: Any, hidden: int = 64, layers: int = 2
) -> Agent:
    """A new agent for a sampler's `schema`, or a `ConfigError` that says why none suits it.

    `observation_space` is None where it does not describe what is stored.
    """
    observation, action = (as_field(schema[part]).layout(Site()) for part in ("observation", "action"))
    parts = schema["observation"] if isinstance(schema["observation"], Mapping) else {}

    graph = parts.get("graph")
    if isinstance(graph, Graph) and isinstance(graph.nodes, Array) and isinstance(graph.edges, Array | None):
        if set(parts) == {"graph", "positions"} and (shape := _integer_rows(observation.positions, rank=1)):
            if _integer_rows(action, rank=1) != shape:
                raise _unsuited(f"the action is not, as observation.positions is, a list of up to {shape[0]} nodes")
            return MovingAgent(graph, hidden, layers)
        if set(parts) == {"graph", "legal"} and (shape := _integer_rows(observation.legal, rank=2)):
            if getattr(action, "shape", None) != (shape[1] - 1,):
                raise _unsuited("the action is not a row of observation.legal without its first number")
            return PickingAgent(graph, hidden, layers)

    for path, node in named_leaves(observation, "observation", stop=Padded):
        if isinstance(node, Padded):
            raise _unsuited(f"{path} varies in size, and the graph networks take only graph with positions or legal")
    if not leaves(observation):
        raise _unsuited("the observation holds no array")
    continuous = isinstance(action_space, spaces.Box) and action_space.dtype.kind == "f"
    if not (continuous or isinstance(action_space, spaces.Discrete)):
        raise _unsuited(f"its action space is a {type(action_space).__name__}, not a Discrete or a Box of floats")
    if getattr(action, "shape", None) != action_space.shape:
        raise _unsuited(f"schema.action is not an Array of the action space's shape, {action_space.shape}")
    return MlpAgent(Inputs(observation, observation_space), action_space, hidden, layers)


def make_q_agent(
    schema: Mapping[str, Schema], observation_space: Any, action_space: Any, hidden: int = 64, layers: int = 2
) -> QAgent:
    """`make_agent` for DQN."""
    agent = make_agent(schema, observation_space, action_space, 1, 1)
    if not (isinstance(agent, MlpAgent) and isinstance(action_space, spaces.Discrete)):
        raise ConfigError(
            "DQN needs observations of fixed size and a Discrete action space, and this environment's actions are "
            f"{action_space}. Set learner.algorithm to ppo."
        )
    return QAgent(agent.inputs, action_space, hidden, layers)


def _integer_rows(layout: Any, rank: int) -> tuple[int, ...] | None:
    """The largest shape of an integer array of this rank whose first axis varies; None for anything else."""
    if not (isinstance(layout, Padded) and layout.axes == (0,) and isinstance(slot := layout.values, Slot)):
        return None
    return slot.shape if slot.dtype.kind in "iu" and len(slot.shape) == rank else None


def _unsuited(reason: str) -> ConfigError:
    return ConfigError(f"No built-in network suits this environment: {reason}.")
