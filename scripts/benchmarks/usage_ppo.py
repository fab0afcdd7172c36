"""The wall time of one PPO configuration, in the recipe and in Stable-Baselines3, and the returns that each reaches."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.checks import check
from benchmarks.guests import Guest, Unavailable
from benchmarks.results import Results
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS, T
from rlbuffers.recipes.settings import PpoSettings

B, ROLLOUTS, QUICK_ROLLOUTS = 32, 40, 4
SETTINGS = PpoSettings()  # the recipe's defaults, which Stable-Baselines3 is given too
SIDES = {
    "default": (None, "usage_ppo:ours", "spawn", False),
    "fork": (None, "usage_ppo:ours", "fork", False),
    "SB3": ("stable-baselines3", "usage_ppo:sb3"),
    "fork, stream": (None, "usage_ppo:ours", "fork", True),
}
EPISODES = {"cartpole": 16, "halfcheetah": 4}


class Trained(NamedTuple):
    seconds: float  # from making the environments, the workers and the networks, to the last update
    start: float  # of which, until the first rollout was there
    learning: float  # and in the updates
    stepping: float  # and in the environments, averaged over the workers; NaN where it is not known
    steps: int
    updates: int
    weights: int
    mean_return: float


def run(results: Results, timing: Timing) -> None:
    steps = T * B * (QUICK_ROLLOUTS if timing.quick else ROLLOUTS)
    with contextlib.ExitStack() as stack:
        guests = {}
        for label, (package, *side) in SIDES.items():
            try:
                guest = stack.enter_context(Guest(package))
                guest.open(*side)
                guests[label] = guest
            except Unavailable as reason:
                if package is None:
                    raise
                results.absent[f"{label}'s PPO"] = str(reason)
        for name in EPISODES:
            runs = defaultdict(list)
            for seed in range(max(1, timing.rounds // 2)):
                for label in list(guests)[:: -1 if seed % 2 else 1]:
                    runs[label].append(guests[label].apply("usage_ppo:call", name, steps, seed))
            _report(results, name, steps, {label: Trained(*np.transpose(runs[label])) for label in guests})


def _report(results: Results, name: str, steps: int, runs: dict[str, Any]) -> None:
    for label, side in runs.items():
        check((side.steps == steps).all(), label, f"it took {steps} steps")
        check((side.updates == steps * SETTINGS.epochs // SETTINGS.minibatch).all(), label, "it made every update")
        check((side.weights == runs["default"].weights).all(), label, "the networks have one size")
        figures = {
            "seconds": side.seconds,
            "of which to a rollout": side.start,
            "of which in updates": side.learning,
            "of which in environments": side.stepping,
            "return": side.mean_return,
        }
        for what, turns in figures.items():
            if not np.isnan(turns).any():
                results.show(f"PPO, {steps:,} steps", f"{name}: {what}", {label: turns})
    if theirs := runs.pop("SB3", None):
        for label, side in runs.items():
            results.compare(f"PPO on {name}, {label}: wall time / SB3's", side.seconds, theirs.seconds, most=0.5)
        floor = runs["fork"].learning + runs["fork"].stepping
        results.compare(f"PPO on {name}: updates and environments alone / SB3's wall time", floor, theirs.seconds)


def call(train: Callable[..., Trained], *args: Any) -> Trained:
    return train(*args)


@contextlib.contextmanager
def ours(start_method: str, streamed: bool) -> Iterator[Callable[..., Trained]]:
    import torch

    import rlbuffers as rb
    from rlbuffers.recipes.agent import POLICY_INFO
    from rlbuffers.recipes.matching import make_agent
    from rlbuffers.recipes.ppo import Ppo

    def train(name: str, steps: int, seed: int) -> Trained:
        start, make_env = time.perf_counter(), WORKLOADS[name].make_env
        torch.manual_seed(seed)
        env = make_env()
        spaces = {"observation": env.observation_space, "action": env.action_space}
        schema = {part: rb.schema_from_space(space) for part, space in spaces.items()} | {"policy_info": POLICY_INFO}
        agent = make_agent(schema, *spaces.values(), SETTINGS.hidden, SETTINGS.layers)
        options = {"seed": seed, "schema": schema, "clip_actions": True, "start_method": start_method}
        with rb.CpuSampler(make_env, agent, rb.BatchSpec(T, B), **options) as sampler:
            learner, updates, clock = Ppo(sampler, agent, replace(SETTINGS, steps=steps)), 0, _Clock()
            stepping = 0.0
            next_rollout = sampler.stream().__next__ if streamed else sampler.collect
            while not learner.finished:
                rollout = next_rollout()
                stepping += rollout.times.environments
                with clock.learning():
                    updates += len(list(learner.learn(rollout)))
            agent.eval()
            returns = [episode.total_reward for episode in sampler.evaluate(EPISODES[name])]
        return Trained(*clock.since(start), stepping, learner.steps, updates, _size(agent), float(np.mean(returns)))

    _warm_up()
    yield train


@contextlib.contextmanager
def sb3() -> Iterator[Callable[..., Trained]]:
    """Over a `DummyVecEnv`, which is its faster one on both tasks."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    from benchmarks.libraries import quiet_env

    def train(name: str, steps: int, seed: int) -> Trained:
        start, make_env = time.perf_counter(), lambda: quiet_env(name)
        envs = VecNormalize(DummyVecEnv([make_env] * B), norm_reward=False)
        model = PPO(
            "MlpPolicy",
            envs,
            learning_rate=lambda left: SETTINGS.learning_rate * (left + T * B / steps),  # it counts a rollout sooner
            n_steps=T,
            batch_size=SETTINGS.minibatch,
            n_epochs=SETTINGS.epochs,
            gamma=SETTINGS.gamma,
            gae_lambda=SETTINGS.lam,
            clip_range=SETTINGS.clip,
            ent_coef=SETTINGS.entropy_weight,
            vf_coef=SETTINGS.value_weight,
            max_grad_norm=SETTINGS.max_grad_norm,
            policy_kwargs={
                "net_arch": [SETTINGS.hidden] * SETTINGS.layers,
                "log_std_init": -0.5,
                "optimizer_kwargs": {"eps": 1e-5, "fused": True},
            },
            seed=seed,
            device="cpu",
        )
        clock = _Clock()
        model.train = clock.learning()(model.train)
        model.learn(steps)
        trial = VecNormalize(DummyVecEnv([make_env] * EPISODES[name]), training=False, norm_reward=False)
        trial.obs_rms = envs.obs_rms
        trial.seed(1000 + seed)
        mean_return, _ = evaluate_policy(model, trial, EPISODES[name], warn=False)
        updates = int(next(iter(model.policy.optimizer.state.values()))["step"])
        return Trained(*clock.since(start), np.nan, model.num_timesteps, updates, _size(model.policy), mean_return)

    _warm_up()
    yield train


class _Clock:
    """When each rollout's updates began and ended."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._spans.append((began, time.perf_counter()))

    def since(self, start: float) -> tuple[float, float, float]:
        """The three times of a `Trained`."""
        spans = self._spans
        return spans[-1][1] - start, spans[0][0] - start, sum(ended - began for began, ended in spans)


def _warm_up() -> None:
    """What both sides import on first use, an optimizer's second or more above all, is left out of the timing."""
    import torch

    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()
    for name in EPISODES:
        WORKLOADS[name].make_env()


def _size(network: Any) -> int:
    return sum(weight.numel() for weight in network.parameters())
