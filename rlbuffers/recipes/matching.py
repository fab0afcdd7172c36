"""Chooses the built-in network that suits an environment's schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlbuffers.core.errors import ConfigError
from rlbuffers.core.tree import leaves, named_leaves
from rlbuffers.core.varying import Padded
from rlbuffers.recipes import auctions
from rlbuffers.recipes.agent import Agent
from rlbuffers.recipes.branching import BranchingAgent
from rlbuffers.recipes.graph_agents import MovingAgent, PickingAgent
from rlbuffers.recipes.grpo import HEADS, TokenAgent
from rlbuffers.recipes.inputs import Inputs
from rlbuffers.recipes.mlp import MlpAgent, QAgent
from rlbuffers.recipes.sac import SacAgent
from rlbuffers.recipes.selfplay import Player
from rlbuffers.schema import Array, Graph, Schema, as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Spans
from rlbuffers.schema.slots import Slot


def make_agent(
    schema: Mapping[str, Schema],
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
    hidden: int = 64,
    layers: int = 2,
) -> Agent:
    """A new actor-critic for a sampler's `schema`: an MLP or a graph network. The arguments are `make_q_agent`'s.

    Raises `ConfigError`, with the reason, if no built-in network suits the schema.
    """
    observation, action = (as_field(schema[part]).layout(Site()) for part in ("observation", "action"))
    parts = schema["observation"] if isinstance(schema["observation"], Mapping) else {}

    if all(schema[part] == auctions.SCHEMA[part] for part in ("observation", "action")):
        return BranchingAgent(hidden, layers)
    graph = parts.get("graph")
    if isinstance(graph, Graph) and isinstance(graph.nodes, Array) and isinstance(graph.edges, Array | None):
        if set(parts) == {"graph", "positions"} and (shape := _ragged_integer_shape(observation.positions, rank=1)):
            if _ragged_integer_shape(action, rank=1) != shape:
                nodes = "nodes with no maximum" if shape[0] is None else f"up to {shape[0]} nodes"
                raise _no_network_error(f"the action is not, as observation.positions is, a list of {nodes}")
            return MovingAgent(graph, hidden, layers)
        if set(parts) == {"graph", "legal"} and (shape := _ragged_integer_shape(observation.legal, rank=2)):
            if getattr(action, "shape", None) != (shape[1] - 1,):
                raise _no_network_error("the action is not a row of observation.legal without its first number")
            return PickingAgent(graph, hidden, layers)

    for path, node in named_leaves(observation, "observation", stop=(Padded, Spans)):
        if isinstance(node, Padded | Spans):
            raise _no_network_error(
                f"{path} varies in size, and the graph networks take only graph with positions or legal"
            )
    if not leaves(observation):
        raise _no_network_error("the observation holds no array")
    if not isinstance(action_space, spaces.Discrete | spaces.Box) or (
        isinstance(action_space, spaces.Box) and np.dtype(action_space.dtype).kind != "f"
    ):
        raise _no_network_error(
            f"its action space is a {type(action_space).__name__}, not a Discrete or a Box of floats"
        )
    if getattr(action, "shape", None) != action_space.shape:
        raise _no_network_error(f"schema.action is not an Array of the action space's shape, {action_space.shape}")
    return MlpAgent(Inputs(observation, observation_space), action_space, hidden, layers)


def make_q_agent(
    schema: Mapping[str, Schema],
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
    hidden: int = 64,
    layers: int = 2,
) -> QAgent:
    """A new Q-network for DQN, which a sampler can take as its policy.

    Args:
        schema: A sampler's `schema`. Observations must be arrays of fixed size, which may be in dicts and tuples.
        observation_space: Its `Discrete` parts are one-hot coded. Give None if the sampler's `observe` stores
            something else.
        action_space: A `Discrete` space.
        hidden: The width of each hidden layer.
        layers: The number of hidden layers.

    >>> import gymnasium, torch, rlbuffers as rb
    >>> env = gymnasium.make("CartPole-v1")
    >>> with rb.SerialSampler("CartPole-v1", None, rb.BatchSpec(1, 1)) as sampler:
    ...     agent = make_q_agent(sampler.schema, env.observation_space, env.action_space)
    >>> agent.q_values(torch.zeros(5, 4)).shape
    torch.Size([5, 2])
    """
    agent = make_agent(schema, observation_space, action_space, 1, 1)
    if not (isinstance(agent, MlpAgent) and isinstance(action_space, spaces.Discrete)):
        raise ConfigError(
            "DQN needs observations of fixed size and a Discrete action space, and this environment's actions are "
            f"{action_space}. Set learner.algorithm to ppo."
        )
    return QAgent(agent.inputs, action_space, hidden, layers)


def make_sac_agent(
    schema: Mapping[str, Schema],
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
    hidden: int = 64,
    layers: int = 2,
) -> SacAgent:
    """A new policy and its critics for SAC. The arguments are `make_q_agent`'s, but the actions are a bounded `Box`."""
    agent = make_agent(schema, observation_space, action_space, 1, 1)
    if not (isinstance(agent, MlpAgent) and isinstance(action_space, spaces.Box) and action_space.is_bounded()):
        raise ConfigError(
            "SAC needs observations of fixed size and a Box of actions with bounds, and this environment's actions are "
            f"{action_space}. Set learner.algorithm to ppo."
        )
    return SacAgent(agent.inputs, action_space, hidden, layers)


def make_token_agent(
    schema: Mapping[str, Schema],
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
    hidden: int,
    layers: int,
    max_reply: int,
) -> TokenAgent:
    """A new transformer for GRPO. Both spaces are a `Sequence` of the same `Discrete` tokens, with no maximum."""
    token = getattr(action_space, "feature_space", None)
    if not isinstance(token, spaces.Discrete) or token.start or getattr(observation_space, "feature_space", 0) != token:
        raise ConfigError(
            "GRPO needs observations and actions that are each a Sequence of the same Discrete tokens, from 0. This "
            f"environment has {observation_space} and {action_space}. Start from configs/grpo.toml."
        )
    for part in ("observation", "action"):
        if _ragged_integer_shape(as_field(schema[part]).layout(Site()), rank=1) != (None,):
            raise ConfigError(f"GRPO needs an {part} of tokens with no maximum. Remove it from the config's [schema].")
    if hidden % HEADS:
        raise ConfigError(f"learner.hidden must be a multiple of the transformer's {HEADS} heads, got {hidden}.")
    return TokenAgent(int(token.n), hidden, layers, max_reply)


def make_player(
    schema: Mapping[str, Schema],
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
    hidden: int,
    layers: int,
) -> Player:
    """A new network for self-play. The arguments are `make_q_agent`'s, with a sampler's `agent_schema`."""
    if not isinstance(action_space, spaces.Discrete) or action_space.start:
        raise _no_network_error("self-play needs the same Discrete moves for every player, counted from 0")
    agent = make_agent(schema, observation_space, action_space, 1, 1)
    mask = schema["observation"].get("action_mask") if isinstance(schema["observation"], Mapping) else None
    if not (isinstance(agent, MlpAgent) and isinstance(mask, Array) and mask.shape == (action_space.n,)):
        raise ConfigError(
            f"Self-play needs a dict observation whose action_mask marks the legal ones of {action_space.n} moves. "
            "Set env.observe to a function that makes one from the observation and the info."
        )
    return Player(agent.inputs, int(action_space.n), hidden, layers)


def _ragged_integer_shape(layout: object, rank: int) -> tuple[Any, ...] | None:
    """The largest shape of an integer array of this rank whose first axis varies; None for anything else.

    The shape starts with None if that axis has no maximum.
    """
    shape: tuple[Any, ...]
    if isinstance(layout, Spans) and isinstance(slot := layout.entry.layout, Slot):
        shape = (None, *slot.shape)
    elif isinstance(layout, Padded) and layout.axes == (0,) and isinstance(slot := layout.values, Slot):
        shape = slot.shape
    else:
        return None
    return shape if slot.dtype.kind in "iu" and len(shape) == rank else None


def _no_network_error(reason: str) -> ConfigError:
    return ConfigError(f"No built-in network suits this environment: {reason}.")
