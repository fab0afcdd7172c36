"""A `TensorSampler` beside a bare torch loop that fills preallocated tensors with the same rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rlbuffers as rb
from benchmarks.checks import WrongData
from benchmarks.results import Results
from benchmarks.timing import Timing, progress, repeated
from benchmarks.workloads import T

B = 4096
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Drift:
    """A near-free simulator: points that move as they are told, for 50 steps. It resets in the same step."""

    final_observation = "auto"
    single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (8,))

    def __init__(self, num_envs: int = B) -> None:
        self.num_envs = num_envs

    def reset(self, *, seed: int | None = None) -> tuple[torch.Tensor, dict]:
        self.place = torch.zeros(self.num_envs, 8, device=DEVICE)
        self.clock = torch.arange(self.num_envs, device=DEVICE) % 50
        return self.place, {}

    def step(self, action: torch.Tensor) -> tuple[Any, ...]:
        last, clock = self.place + action, self.clock + 1
        terminated, truncated = last[:, 0] > 40, clock >= 50
        going = ~(terminated | truncated)
        self.place, self.clock = last * going[:, None], clock * going
        return self.place, last[:, 1], terminated, truncated, {"final_obs": last}


class Vmas:
    """VMAS's transport task, as the manual wraps it."""

    num_envs = B

    def __init__(self) -> None:
        import vmas

        self.env = vmas.make_env("transport", B, DEVICE, terminated_truncated=True)
        self.single_observation_space, self.single_action_space = (
            gym.spaces.Box(np.stack([box.low for box in boxes]), np.stack([box.high for box in boxes]))
            for boxes in (self.env.observation_space, self.env.action_space)
        )

    def reset(self, *, seed: int | None = None) -> tuple[torch.Tensor, dict]:
        return torch.stack(self.env.reset(seed=0), 1), {}

    def step(self, action: torch.Tensor) -> tuple[Any, ...]:
        observations, rewards, terminated, truncated, _ = self.env.step(list(action.unbind(1)))
        self.observation = torch.stack(observations, 1)
        return self.observation, sum(rewards), terminated, truncated, {}

    def final_observation(self, mask: torch.Tensor) -> torch.Tensor:
        for column in mask.nonzero()[:, 0].tolist():
            self.observation = torch.stack(self.env.reset_at(column), 1)
        return self.observation


ROWS: dict[str, tuple[Callable[[], Any], float]] = {"vmas": (Vmas, 0.95), "free": (Drift, 0.8)}


class BareLoop:
    """It keeps the last observations too, which a truncated episode needs. It counts and checks nothing."""

    def __init__(self, env: Any, action: torch.Tensor) -> None:
        self.env, self.action, self.observation = env, action, env.reset()[0]
        flag = torch.zeros(B, dtype=torch.bool, device=DEVICE)
        examples = self.observation, action, flag.float(), flag, flag, self.observation
        self.rows = [example.new_zeros(T, *example.shape) for example in examples]

    @torch.no_grad()
    def collect(self) -> None:
        env, observation = self.env, self.observation
        observations, actions, rewards, terminations, truncations, finals = self.rows
        for t in range(T):
            observations[t], actions[t] = observation, self.action
            observation, rewards[t], terminations[t], truncations[t], info = env.step(self.action)
            finals[t] = info.get("final_obs", observation)
            if not info:
                observation = env.final_observation(terminations[t] | truncations[t])
        self.observation = observation
        rewards[-1, -1].item()  # so that a GPU has finished


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results = Results(notes=[f"T = {T}, B = {B}, on the {DEVICE}. The action is fixed, so the policy costs nothing."])
    for row in only or ROWS:
        progress(row)
        try:
            _race(results, row, timing)
        except ModuleNotFoundError as error:
            results.absent[row] = f"{error.name} is not installed"
    return results


def _race(results: Results, row: str, timing: Timing) -> None:
    make_env, target = ROWS[row]
    env = make_env()
    action = torch.rand(B, *env.single_action_space.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    bare = BareLoop(make_env(), action)
    bare.collect()
    with rb.TensorSampler(
        env, lambda _: action, rb.BatchSpec(T, B), final_observation=env.final_observation
    ) as sampler:
        rollout = sampler.collect()
        if not all(map(torch.equal, bare.rows, [*tuple(rollout.samples)[:5], rollout.next_observation()])):
            raise WrongData(f"{row}: the sampler's rows differ from the bare loop's")
        rates = timing.race({"bare": repeated(bare.collect), "TensorSampler": repeated(sampler.collect)})
    results.show("million steps a second", row, {side: rate * T * B / 1e6 for side, rate in rates.items()})
    results.compare(f"{row}: TensorSampler / bare", rates["TensorSampler"], rates["bare"], target)
