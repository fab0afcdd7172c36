"""`rlbuffers train`: run a learner, then compare its policy with a random one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rlbuffers.buffers.rollout import Episode
from rlbuffers.buffers.storage import check_storage, storage_slots
from rlbuffers.cli.config import Config
from rlbuffers.cli.display import follow, kernels, say
from rlbuffers.cli.task import Task, load_task
from rlbuffers.core.text import format_table
from rlbuffers.recipes.agent import POLICY_INFO, Agent
from rlbuffers.recipes.matching import make_agent
from rlbuffers.recipes.ppo import ppo
from rlbuffers.sampling.sampler import Options, Sampler
from rlbuffers.sampling.samplers import CpuSampler, GpuSampler, SerialSampler
from rlbuffers.sampling.spec import BatchSpec

LEARNERS: dict[str, Callable[[Sampler, Agent, Any], Iterator[list[Episode]]]] = {"ppo": ppo}
_LONGEST_EPISODE = 10_000  # steps; a policy may never end an episode that has no time limit


def run(config: Config) -> None:
    settings, task = config.learner, load_task(config)
    torch.set_num_threads(settings.threads)
    torch.manual_seed(config.sampler.seed)
    agent = make_agent(task.schema, task.observation_space, task.action_space, settings.hidden, settings.layers)

    with _open_sampler(config, task, agent) as sampler:
        agent.to(getattr(sampler, "device", "cpu"))
        weights = sum(parameter.numel() for parameter in agent.parameters())
        say(f"{config.env.id}: {settings.algorithm.upper()}, {type(agent).__name__} of {weights:,} weights")
        say(f"{_describe(sampler)}; {kernels()}")
        training = LEARNERS[settings.algorithm](sampler, agent, settings)
        follow(training, math.ceil(settings.steps / sampler.spec.size), sampler.spec.size)

        returns = {}
        for name, policy in (("learned", agent.eval()), ("random", agent.random_policy)):
            sampler.set_policy(policy)
            episodes = sampler.evaluate(settings.eval_episodes, max_steps=_LONGEST_EPISODE)
            returns[name] = np.array([episode.total_reward for episode in episodes])
    say()
    say(comparison(returns["learned"], returns["random"], config.env.cost))


def comparison(learned: np.ndarray, random: np.ndarray, cost: str | None) -> str:
    """A table of two policies' returns on the same instances. `cost` is a name for minus the return."""
    rows = [("policy", f"mean {cost or 'return'}", "standard error")]
    for name, returns in (("learned", learned), ("random", random)):
        error = returns.std(ddof=1) / math.sqrt(len(returns))
        rows.append((name, f"{-returns.mean() if cost else returns.mean():.2f}", f"{error:.2f}"))
    wins, losses = (learned > random).sum(), (learned < random).sum()
    return (
        f"On {len(learned)} unseen instances:\n{format_table(rows)}\n"
        f"The learned policy is better on {wins}, equal on {len(learned) - wins - losses} and worse on {losses}."
    )


def _open_sampler(config: Config, task: Task, agent: Agent) -> Sampler:
    chosen, spec = config.sampler, BatchSpec(config.batch.T, config.batch.B)
    schema = {**task.schema, "policy_info": POLICY_INFO}
    check_storage(storage_slots(schema, *spec)[0])  # the sampler would check too, but after making B environments
    options = Options(seed=chosen.seed, schema=schema, observe=task.observe, clip_actions=True, stagger=chosen.stagger)
    if chosen.kind == "serial":
        return SerialSampler(task.make_env, agent, spec, **options)
    more: dict[str, Any] = {"workers": chosen.workers, "start_method": chosen.start_method, "pin": chosen.pin}
    if chosen.kind == "cpu":
        return CpuSampler(task.make_env, agent, spec, **more, **options)
    more.update(device=chosen.device, groups=chosen.groups, cuda_graph=chosen.cuda_graph)
    return GpuSampler(task.make_env, agent, spec, **more, **options)


def _describe(sampler: Sampler) -> str:
    extras = [f"{name}={getattr(sampler, name)}" for name in ("workers", "device") if hasattr(sampler, name)]
    return ", ".join([type(sampler).__name__, f"T={sampler.spec.T}", f"B={sampler.spec.B}", *extras])
