"""PPO on graphs whose sizes have a heavy tail, beside a loop over `SyncVectorEnv`, lists and `Batch.from_data_list`.

The network, the loss and the optimizer are the same, so only the data's path differs. A turn is a whole iteration.
"""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rlbuffers as rb
from benchmarks.checks import check
from benchmarks.results import Results
from benchmarks.sampling import sampler
from benchmarks.script import define
from benchmarks.sizes import BATCH, USUAL, B, T
from benchmarks.timing import Timing, repeated

ROW, EPOCHS = "PPO on heavy-tailed graphs", 4
Minibatches = Iterator[tuple[Any, ...]]  # a PyG batch, and its actions, log-probabilities, advantages and targets


def run(results: Results, timing: Timing) -> None:
    torch.manual_seed(0)
    network = define("graph_critic").GraphActorCritic()
    envs = gym.vector.SyncVectorEnv([USUAL.make_env] * B, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    with sampler(rb.CpuSampler, USUAL, network, steps=T) as running, contextlib.closing(envs):
        ours, theirs, latest = Learner(network), Learner(copy.deepcopy(network)), _as_data(envs.reset(seed=0)[0])
        sides = {
            "CpuSampler": repeated(lambda: ours.learn(_from_sampler(running, network))),
            "Sync": repeated(lambda: theirs.learn(_from_lists(envs, latest, theirs.network))),
        }
        rates = replace(timing, rounds=timing.rounds // 2 + 1).race(sides)
    results.show("thousand steps a second", ROW, {name: turns * T * B / 1000 for name, turns in rates.items()})
    results.show("milliseconds of gradient steps", ROW, {"CpuSampler": ours.times, "Sync": theirs.times})
    results.compare(f"{ROW}: CpuSampler / Sync", rates["CpuSampler"], rates["Sync"], 2)
    results.compare(f"{ROW}: its gradient steps alone / Sync", 1e3 / np.median(theirs.times), np.median(rates["Sync"]))


class Learner:
    def __init__(self, network: Any) -> None:
        self.network, self.optimizer = network, torch.optim.Adam(network.parameters(), 1e-4, fused=True)
        self.times: list[float] = []  # the milliseconds of each iteration that no data path can save

    def learn(self, minibatches: Minibatches) -> None:
        seconds, rows = 0.0, 0
        for graphs, action, log_prob, advantage, target in minibatches:
            start = time.perf_counter()
            choice, value = self.network.choice_and_value(graphs)
            ratio, advantage = (choice.log_prob(action) - log_prob).exp(), advantage - advantage.mean()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.01 * choice.entropy()
            self.optimizer.zero_grad()
            ((value - target).square() / 2 - gain).mean().backward()
            self.optimizer.step()
            seconds, rows = seconds + time.perf_counter() - start, rows + len(value)
        check(rows == EPOCHS * T * B, ROW, "each epoch has every graph")
        self.times.append(1e3 * seconds)


def _from_sampler(running: rb.Sampler, network: Any) -> Minibatches:
    rollout = running.collect()
    rows, info = rollout.samples, rollout.samples.policy_info
    next_value = rollout.next_values(info.value, network.value)
    estimates = rb.gae(rows.reward, info.value, next_value, rows.terminated, rows.truncated)
    for graphs, *rest in rb.minibatches((rows.observation, rows.action, info.log_prob, *estimates), BATCH, EPOCHS):
        yield rb.to_pyg(graphs), *rest


def _from_lists(envs: gym.vector.VectorEnv, latest: list[Any], network: Any) -> Minibatches:
    """`latest` has each environment's graph, and is kept up to date. These episodes are never truncated."""
    from torch_geometric.data import Batch

    graphs, steps = [], []
    with torch.no_grad():
        for _ in range(T):
            choice, value = network.choice_and_value(Batch.from_data_list(latest))
            action = choice.sample()
            observations, *outcome, _ = envs.step(action.numpy())
            steps.append((action, choice.log_prob(action), value, *map(torch.from_numpy, outcome)))
            graphs += latest
            latest[:] = _as_data(observations)
        last_value = network.choice_and_value(Batch.from_data_list(latest))[1]
    action, log_prob, value, reward, terminated, truncated = map(torch.stack, zip(*steps, strict=True))
    estimates = rb.gae(reward.float(), value, torch.cat([value[1:], last_value[None]]), terminated, truncated)
    columns = [column.flatten() for column in (action, log_prob, *estimates)]
    for _ in range(EPOCHS):
        for rows in torch.randperm(T * B).split(BATCH):
            yield Batch.from_data_list([graphs[row] for row in rows.tolist()]), *(column[rows] for column in columns)


def _as_data(graphs: Any) -> list[Any]:
    from torch_geometric.data import Data

    return [
        Data(torch.from_numpy(graph.nodes), torch.from_numpy(graph.edge_links.T.astype(np.int64, "C")))
        for graph in graphs
    ]
