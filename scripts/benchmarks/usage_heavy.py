"""PPO on graphs whose sizes have a heavy tail, beside a loop over `SyncVectorEnv`, lists and `Batch.from_data_list`.

The network, the loss and the optimizer are the same, so only the data's path differs. A turn is whole iterations.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rlbuffers as rb
from benchmarks.checks import check
from benchmarks.results import Results
from benchmarks.sampling import sampler
from benchmarks.script import define
from benchmarks.sizes import USUAL, B, T
from benchmarks.timing import Timing, repeated
from benchmarks.usage_networks import on_either_threads
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.ppo import Ppo, ppo_loss
from rlbuffers.recipes.settings import PpoSettings

ROW, SETTINGS = "PPO on heavy-tailed graphs", PpoSettings(steps=10**9, overlap=True)


def run(results: Results, timing: Timing) -> None:
    torch.manual_seed(0)
    agent = define("graph_critic").GraphActorCritic()
    envs = gym.vector.SyncVectorEnv([USUAL.make_env] * B, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    with sampler(rb.CpuSampler, USUAL, agent, steps=T) as running, contextlib.closing(envs):
        ours, theirs = Ppo(running, agent, SETTINGS), OverLists(envs, Learner(running, copy.deepcopy(agent), SETTINGS))
        jobs = {"CpuSampler": lambda: list(ours.learn(ours.collect(running))), "Sync": theirs.iterate}
        sides = {}
        for name, job in jobs.items():
            check(len(job()) == SETTINGS.epochs * T * B // SETTINGS.minibatch, name, "it made every update")
            sides |= on_either_threads(name, repeated(job))
        graphs = running.collect().samples.observation[0]
        listed = [gym.spaces.GraphInstance(graph["nodes"], None, graph["links"]) for graph in rb.unpad(graphs)]
        values = [agent.distribution_and_value(form)[1] for form in (rb.to_torch(graphs), _batch(_as_data(listed)))]
        check(torch.allclose(*values), "Sync", "the network gives the same values")
        rates = results.keep_fastest(ROW, timing.race(sides))
    results.show("thousand steps a second", ROW, {name: turns * T * B / 1000 for name, turns in rates.items()})
    results.compare(f"{ROW}: CpuSampler / Sync", rates["CpuSampler"], rates["Sync"], 2)


class OverLists:
    """PPO as it is written without a sampler. These episodes are never truncated."""

    def __init__(self, envs: gym.vector.VectorEnv, learner: Learner) -> None:
        self.envs, self.learner, self.latest = envs, learner, _as_data(envs.reset(seed=0)[0])

    def iterate(self) -> list[float]:
        agent, graphs, steps = self.learner.agent, [], []
        with torch.no_grad():
            for _ in range(T):
                distribution, value = agent.distribution_and_value(_batch(self.latest))
                action = distribution.sample()
                observations, *outcome, _ = self.envs.step(action.numpy())
                steps.append((action, distribution.log_prob(action), value, *map(torch.from_numpy, outcome)))
                graphs += self.latest
                self.latest = _as_data(observations)
            last_value = agent.distribution_and_value(_batch(self.latest))[1]
        action, log_prob, value, reward, terminated, truncated = map(torch.stack, zip(*steps, strict=True))
        next_value = torch.cat([value[1:], last_value[None]])
        advantage, target = rb.gae(reward.float(), value, next_value, terminated, truncated)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        columns, losses = [column.flatten() for column in (action, log_prob, advantage, target)], []
        for _ in range(SETTINGS.epochs):
            for rows in torch.randperm(T * B).split(SETTINGS.minibatch):
                batch = _batch([graphs[row] for row in rows.tolist()]), *(column[rows] for column in columns)
                losses.append(self.learner.gradient_step(ppo_loss(agent, SETTINGS, batch)))
        return losses


def _as_data(graphs: Any) -> list[Any]:
    from torch_geometric.data import Data

    return [
        Data(torch.from_numpy(graph.nodes), torch.from_numpy(graph.edge_links.T.astype(np.int64, "C")))
        for graph in graphs
    ]


def _batch(graphs: list[Any]) -> Any:
    from torch_geometric.data import Batch

    return Batch.from_data_list(graphs)
