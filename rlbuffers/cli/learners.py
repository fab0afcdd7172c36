"""From a config to its agent and its learner."""

from __future__ import annotations

import os
from collections.abc import Callable

from rlbuffers.cli.checkpoint import Checkpoint
from rlbuffers.cli.config import Config, SamplerSection
from rlbuffers.cli.task import Task
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.datasets.load import load_dataset
from rlbuffers.envs import attributes
from rlbuffers.envs.agents.schema import one_agent
from rlbuffers.recipes import auctions, grpo
from rlbuffers.recipes.agent import POLICY_INFO, Agent
from rlbuffers.recipes.branching import Branching
from rlbuffers.recipes.cloning import Cloning
from rlbuffers.recipes.demonstrations import Demonstrations
from rlbuffers.recipes.dqn import Dqn
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.matching import make_agent, make_player, make_q_agent, make_sac_agent, make_token_agent
from rlbuffers.recipes.ppo import Ppo
from rlbuffers.recipes.sac import Sac, replay_view
from rlbuffers.recipes.selfplay import Match, SelfPlay
from rlbuffers.recipes.settings import (
    BranchingSettings,
    CloningSettings,
    DqnSettings,
    GrpoSettings,
    SacSettings,
    SelfPlaySettings,
)
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.views import Transitions
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.schema import Schema


def policy_info(config: Config) -> Schema:
    """What the algorithm's agent stores beside each action."""
    if isinstance(config.learner, GrpoSettings):
        return grpo.POLICY_INFO
    return {} if isinstance(config.learner, DqnSettings | SacSettings) else POLICY_INFO


def acts_live(config: Config) -> bool:
    """Whether the algorithm's weights change after every step, so that its sampler should not compare or copy them."""
    return isinstance(config.learner, SacSettings)


def acting_policy(section: SamplerSection, agent: Agent) -> Policy:
    """What a sampler of the section's kind is to be given."""
    return agent if section.kind == "gpu" else agent.cpu_policy()


def choose_recipe(config: Config, task: Task, saved: Checkpoint | None) -> tuple[Agent, Callable[[Sampler], Learner]]:
    """A new agent, and a function that makes its learner. Mistakes are found here, before any worker starts."""
    settings = config.learner
    network = (task.schema, task.observation_space, task.action_space, settings.hidden, settings.layers)
    _check_kind(config, task)
    if isinstance(settings, SelfPlaySettings):
        match = Match(make_player(one_agent(task.schema), *network[1:]), task.seats)
        return match, lambda sampler: SelfPlay(sampler, match, settings)
    if isinstance(settings, DqnSettings):
        q_agent = make_q_agent(*network)
        replay = saved.replay() if saved else None
        return q_agent, lambda sampler: Dqn(sampler, q_agent, settings, replay)
    if isinstance(settings, SacSettings):
        sac_agent, sac_replay = make_sac_agent(*network), _sac_replay(config, settings, task, saved)
        return sac_agent, lambda sampler: Sac(sampler, sac_agent, settings, sac_replay)
    if isinstance(settings, GrpoSettings):
        token_agent = make_token_agent(*network, settings.max_reply)
        return token_agent, lambda sampler: grpo.Grpo(sampler, token_agent, settings)
    if isinstance(settings, BranchingSettings):
        if wrong := [part for part, wanted in auctions.SCHEMA.items() if task.schema[part] != wanted]:
            raise ConfigError(
                f"learner.algorithm is branching, which needs schema.{wrong[0]} to be {auctions.SCHEMA[wrong[0]]}. "
                "Start from configs/branching.toml, or change the algorithm."
            )
        branching_agent = make_agent(*network)
        return branching_agent, lambda sampler: Branching(sampler, branching_agent, settings)
    agent = make_agent(*network)
    if isinstance(settings, CloningSettings):
        demonstrations = _load_demonstrations(settings.dataset, config.env.id, task)
        return agent, lambda sampler: Cloning(sampler, agent, settings, demonstrations)
    return agent, lambda sampler: Ppo(sampler, agent, settings)


def _check_kind(config: Config, task: Task) -> None:
    name, is_selfplay = f"env.id: {config.env.id!r}", isinstance(config.learner, SelfPlaySettings)
    if task.seats and not is_selfplay:
        raise ConfigError(f"{name} is a turn-based game. Set learner.algorithm to selfplay.")
    if is_selfplay and task.seats < 2:
        raise ConfigError(
            f"{name} is not a turn-based game of several players, which selfplay needs. Name a PettingZoo AEC "
            "environment, as configs/selfplay.toml does, or change learner.algorithm."
        )
    if is_selfplay and config.env.success:
        raise ConfigError("env.success is not for games, whose final comparison counts wins. Remove it.")
    if "reward" in task.schema:
        raise ConfigError(
            f"{name} has vector rewards, and the recipes maximise one number. Name a function that wraps it to return "
            "a weighted sum, as gymnasium.wrappers.TransformReward can."
        )


def _sac_replay(config: Config, settings: SacSettings, task: Task, saved: Checkpoint | None) -> Replay:
    compute_reward = None
    if settings.hindsight:
        env = task.make_env()  # the sampler's environments may be in other processes
        try:
            compute_reward = attributes.get("compute_reward", env, 0)
        except AttributeError:
            raise ConfigError(
                f"learner.hindsight needs a single goal environment, and {config.env.id} has no compute_reward. "
                "Start from configs/hindsight.toml, or set learner.hindsight to 0."
            ) from None
    view = replay_view(settings, compute_reward)
    if saved:
        return saved.replay(view=view)
    return Replay(task.schema, settings.capacity, view=view, seed=config.sampler.seed)


def _load_demonstrations(path: str, env: str, task: Task) -> Demonstrations:
    if not path or not os.path.exists(path):
        raise ConfigError(
            f"learner.dataset{f': {path} does not exist' if path else ' is missing'}. Cloning needs a dataset: "
            "add --set learner.dataset=PATH, with a D4RL, d3rlpy, Minari or imitation dataset, or one that "
            "rlbuffers collect wrote."
        )
    dataset = load_dataset(path, view=Transitions())  # a saved replay may have been drawn in windows
    try:
        return Demonstrations(dataset, task.schema, task.observation_space, task.action_space)
    except SchemaError as error:
        raise ConfigError(
            f"learner.dataset: {path} does not match {env}: {f'{error.path}: ' if error.path else ''}{error.problem}. "
            "Set env.id to the environment that the dataset came from."
        ) from None
