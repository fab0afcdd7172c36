"""`Hindsight` beside Stable-Baselines3's `HerReplayBuffer`: a draw of 256 as tensors, with the sizes of FetchPush."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

import rlbuffers as rb
from benchmarks.checks import check
from benchmarks.results import Results
from benchmarks.timing import Timing, progress, repeated

STEPS, STREAMS, BATCH = 100_000, 8, 256
SIZES = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
NOTE = f"Both hold {STEPS:,} steps of {STREAMS} environments. Stable-Baselines3's draw scans all that it holds."


class Goals(gym.Env):
    """Only the spaces and the reward. An achieved goal is its environment's number, its episode's and its step's."""

    observation_space = gym.spaces.Dict({name: gym.spaces.Box(-np.inf, np.inf, (n,)) for name, n in SIZES.items()})
    action_space = gym.spaces.Box(-1, 1, (4,))

    def compute_reward(self, achieved: np.ndarray, goal: np.ndarray, info: Any) -> np.ndarray:
        return -(np.linalg.norm(achieved - goal, axis=-1) > 0.05).astype(np.float32)


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    torch.set_num_threads(1)
    results = Results(notes=[NOTE])
    for horizon in (50, 1000):
        if not only or f"horizon{horizon}" in only:
            progress(row := f"a draw of {BATCH} at horizon {horizon:,}")
            ours, theirs = filled(horizon)
            draws = {"Hindsight": lambda replay=ours: rb.to_torch(replay.sample(BATCH).data)}
            draws["HerReplayBuffer"] = lambda buffer=theirs: buffer.sample(BATCH)
            data, samples = (draw() for draw in draws.values())
            check_goals("Hindsight", data.next_observation, data.reward)
            check_goals("HerReplayBuffer", samples.next_observations, samples.rewards[:, 0])
            rates = timing.race({name: repeated(draw) for name, draw in draws.items()})
            results.show("microseconds", row, {name: 1e6 / turns for name, turns in rates.items()})
            results.compare(f"{row}: Hindsight / HerReplayBuffer", *rates.values(), 3)
    return results


def filled(horizon: int) -> tuple[rb.Replay, HerReplayBuffer]:
    env, spaces = Goals(), (Goals.observation_space, Goals.action_space)
    schema = {"observation": {name: rb.Array((n,)) for name, n in SIZES.items()}, "action": rb.Array((4,))}
    ours = rb.Replay(schema, STEPS, view=rb.Hindsight(env.compute_reward), seed=0)
    theirs = HerReplayBuffer(STEPS, *spaces, DummyVecEnv([Goals] * STREAMS), device="cpu", n_envs=STREAMS)
    action, reward, infos = np.zeros((STREAMS, 4), np.float32), -np.ones(STREAMS, np.float32), [{}] * STREAMS
    for step in range(STEPS // STREAMS):
        episode, t = divmod(step, horizon)
        before, after, ended = observe(episode, t), observe(episode, t + 1), np.full(STREAMS, t + 1 == horizon)
        ours.add(before, action, reward, after, np.zeros(STREAMS, bool), ended)
        theirs.add(before, after, action, reward, ended, infos)
    return ours, theirs


def observe(episode: int, t: int) -> dict[str, np.ndarray]:
    observation = {name: np.full((STREAMS, size), -1, np.float32) for name, size in SIZES.items()}
    observation["achieved_goal"][:] = [(stream, episode, t) for stream in range(STREAMS)]
    return observation


def check_goals(side: str, successors: Any, rewards: torch.Tensor) -> None:
    achieved, goals = successors["achieved_goal"].numpy(), successors["desired_goal"].numpy()
    new = goals[:, 0] >= 0
    check(0.7 < new.mean() < 0.9, side, "four rows in five are relabelled")
    is_ahead = (goals[:, :2] == achieved[:, :2]).all(axis=1) & (goals[:, 2] >= achieved[:, 2])
    check(is_ahead[new].all(), side, "each new goal lies ahead in its own episode")
    check((rewards.numpy() == Goals().compute_reward(achieved, goals, None)).all(), side, "the rewards fit the goals")
