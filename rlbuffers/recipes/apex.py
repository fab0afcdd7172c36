"""DQN on a cluster, after Ape-X: several collectors feed one prioritised table, and one learner draws from it."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.cluster.joining import Session, adopt_paths, import_paths
from rlbuffers.cluster.placement import PlacementGroup
from rlbuffers.cluster.serving import serve
from rlbuffers.core.checks import whole_number
from rlbuffers.core.errors import ConfigError, NotEnoughData, WorkerError
from rlbuffers.core.tree import tree_map
from rlbuffers.envs.factories import MakeEnv
from rlbuffers.recipes.dqn import double_q_step, new_replay
from rlbuffers.recipes.learner import Learner
from rlbuffers.recipes.mlp import QAgent
from rlbuffers.recipes.settings import DqnSettings
from rlbuffers.replay.replay import Replay
from rlbuffers.sampling.samplers import SerialSampler
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.schema import Schema
from rlbuffers.workers.pickling import dumps

_HIGHEST_EPSILON = 0.4  # of the last collector, where there are several; the first has `settings.epsilon`


class Progress(NamedTuple):
    """What `train` yields."""

    steps: int  # collected so far, by all collectors
    updates: int  # gradient steps so far
    returns: list[float]  # of the episodes that have ended since the last report


class Collector:
    """A Ray actor. `run` goes on in one thread, while the learner calls `exchange` in another."""

    def __init__(self, paths: list[str], payload: bytes, epsilon: float) -> None:
        adopt_paths(paths)
        torch.set_num_threads(1)
        self.make_env, self.agent = pickle.loads(payload)
        self.epsilon, self.steps = epsilon, 0
        self.weights: dict[str, np.ndarray] = {}
        self.returns: list[float] = []

    def run(self, replay: Any, spec: BatchSpec, seed: int, rollouts: int) -> None:
        with SerialSampler(self.make_env, self.agent.train(), spec, seed=seed) as sampler:
            for _ in range(rollouts):
                if weights := self.weights:
                    self.agent.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
                self.agent.epsilon.fill_(self.epsilon)
                rollout = sampler.collect()
                replay.extend(rollout)  # which waits while the collectors are too far ahead of the learner
                self.steps += spec.size
                self.returns.extend(episode.total_reward for episode in rollout.episodes)

    def exchange(self, weights: dict[str, np.ndarray]) -> tuple[int, list[float]]:
        """Take new weights, and give the steps so far and the returns since the last call."""
        self.weights = weights
        return self.steps, [self.returns.pop(0) for _ in range(len(self.returns))]


def train(
    make_env: MakeEnv, agent: QAgent, spec: BatchSpec, settings: DqnSettings, *, collectors: int = 2, seed: int = 0
) -> Iterator[Progress]:
    """Train `agent` in this process, on steps that collectors on a running Ray cluster gather.

    The table's rate limit keeps `settings.updates` gradient steps to each rollout, however fast either side is.

    Args:
        make_env: A Gymnasium id, or a function that makes an environment.
        agent: The network from `make_q_agent`, which is trained in place.
        spec: Each collector steps `spec.B` environments, and adds `spec.T` steps of each at a time.
        settings: DQN's settings. `settings.steps` counts the steps of all collectors together.
        collectors: The number of Ray actors. Each takes one CPU of the cluster.
        seed: Seeds the environments, the exploration and the replay.

    Yields:
        A `Progress` of `steps`, `updates` and recent `returns`, after at most `settings.updates` gradient steps.

    The exploration rates run from `settings.epsilon` to 0.4 and stay fixed, so `exploration` has no effect, and
    `warmup` only delays learning. The failure of a collector raises `WorkerError`.

    Nothing joins the cluster until the loop `for progress in training` begins:

    >>> import gymnasium, rlbuffers as rb
    >>> from rlbuffers.recipes.matching import make_q_agent
    >>> env = gymnasium.make("CartPole-v1")
    >>> with rb.SerialSampler("CartPole-v1", None, rb.BatchSpec(1, 1)) as sampler:
    ...     agent = make_q_agent(sampler.schema, env.observation_space, env.action_space)
    >>> training = train("CartPole-v1", agent, rb.BatchSpec(T=32, B=4), DqnSettings(steps=50_000), collectors=2)
    """
    collectors = whole_number("collectors", collectors)
    with SerialSampler(make_env, None, BatchSpec(1, spec.B), seed=seed) as probe:
        learner, table = (
            Learner(probe, agent, settings),
            _rate_limited_replay(probe.schema, spec, settings, collectors, seed),
        )
    session = Session()
    with contextlib.ExitStack() as stack:
        placement = stack.enter_context(contextlib.closing(PlacementGroup(session, [{"CPU": 1}] * collectors, 0)))
        replay = serve(table)
        stack.callback(replay.shutdown)
        # Each collector explores at a fixed rate of its own.
        epsilons = np.geomspace(max(settings.epsilon, 1e-4), _HIGHEST_EPSILON, collectors).tolist()
        actor_class, payload = session.ray.remote(Collector), dumps((make_env, copy.deepcopy(agent).cpu()))
        actors = [
            actor_class.options(max_concurrency=2, **placement.options(i)).remote(import_paths(), payload, epsilon)
            for i, epsilon in enumerate(epsilons)
        ]
        seeds = np.random.SeedSequence(seed).generate_state(collectors).tolist()
        rollouts = math.ceil(settings.steps / spec.size / collectors)
        running = [
            actor.run.remote(replay, spec, actor_seed, rollouts)
            for actor, actor_seed in zip(actors, seeds, strict=True)
        ]

        target, steps, updates = copy.deepcopy(agent).requires_grad_(False), 0, 0
        while True:
            progress, updates_before = min(steps / settings.steps, 1), updates
            replay.beta = settings.beta + progress * (1 - settings.beta)
            learner.optimizer.lr = settings.learning_rate * (1 - progress)
            with contextlib.suppress(NotEnoughData):  # so that a collector's failure or end is noticed
                for sample in replay.batches(
                    settings.minibatch, device=learner.device, count=settings.updates, timeout=1
                ):
                    if updates == updates_before:
                        agent.update_normalization(tree_map(lambda leaf: leaf[None], sample.data.observation))
                    if updates % settings.target_every == 0:
                        target.load_state_dict(agent.state_dict())
                    _, priorities = double_q_step(learner, target, sample.data, sample.weights)
                    replay.update_priorities(sample.keys, priorities)
                    updates += 1

            ray = session.ray
            weights = ray.put({name: tensor.cpu().numpy() for name, tensor in agent.state_dict().items()})
            try:
                ended, running = ray.wait(running, num_returns=len(running), timeout=0)
                ray.get(ended)
                counts, returns = zip(*ray.get([actor.exchange.remote(weights) for actor in actors]), strict=True)
            except ray.exceptions.RayError as error:
                raise WorkerError(f"A collector failed: {error}") from None
            learner.steps = steps = sum(counts)
            yield Progress(steps, updates, list(itertools.chain.from_iterable(returns)))
            if not running:
                return


def _rate_limited_replay(
    schema: Mapping[str, Schema], spec: BatchSpec, settings: DqnSettings, collectors: int, seed: int
) -> Replay:
    warmup = min(settings.warmup, settings.steps)
    # An episode of one step takes two slots, and each environment has steps that wait for their successors.
    if settings.capacity < (min_capacity := 2 * (warmup + collectors * spec.B * (settings.n_step + 1))):
        raise ConfigError(
            f"capacity must be at least {min_capacity}, or learning might never start. Raise it, or lower warmup."
        )
    return new_replay(
        schema,
        settings,
        min_size=warmup,
        samples_per_insert=settings.updates * settings.minibatch / spec.size,
        max_lead=2 * collectors * spec.size,
        seed=seed,
    )
