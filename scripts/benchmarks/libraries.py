"""Other libraries' ways to fill a rollout. Each runs in a `Guest`, and takes a workload's name and a setting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.checks import Collected, Collector, real_share
from benchmarks.machine import CORES
from benchmarks.timing import repeated
from benchmarks.workloads import WORKLOADS, T, Workload


class Library(NamedTuple):
    package: str
    function: str
    settings: tuple[str, ...]  # each is tried on each workload; the last is the best on most


LIBRARIES = {
    "SB3 Dummy": Library("stable-baselines3", "libraries:sb3", ("DummyVecEnv",)),
    "SB3 Subproc": Library("stable-baselines3", "libraries:sb3", ("SubprocVecEnv",)),
    "TorchRL": Library("torchrl", "libraries:torchrl", ("Collector", "MultiSyncCollector")),
    "PufferLib 2": Library("pufferlib", "libraries:pufferlib", ("Serial", "a worker a core", "a core spare")),
    "PufferLib 3": Library("pufferlib-core", "libraries:pufferlib", ("Serial", "a worker a core", "a core spare")),
    "EnvPool": Library("envpool", "libraries:envpool", ("a core spare", "a thread a core")),
}


def checked(side: Collector, label: str, name: str) -> float:
    return real_share(label, name, side.last())


@contextlib.contextmanager
def sb3(name: str, setting: str) -> Iterator[Collector]:
    from stable_baselines3.common import vec_env

    workload, options = WORKLOADS[name], {"start_method": "fork"} if setting == "SubprocVecEnv" else {}
    with contextlib.closing(getattr(vec_env, setting)([workload.make_peer_env] * workload.B, **options)) as envs:
        envs.seed(0)
        yield _filling(workload, envs.reset(), envs.step, flags=1, reset_steps=False)


@contextlib.contextmanager
def envpool(name: str, setting: str) -> Iterator[Collector]:
    import envpool

    tasks = {"cartpole": "CartPole-v1", "halfcheetah": "HalfCheetah-v5", "pong": "Pong-v5"}
    if name not in tasks:
        raise NotImplementedError("it runs only its own C++ environments")
    workload = WORKLOADS[name]
    options = {"use_fire_reset": False, "repeat_action_probability": 0.25} if name == "pong" else {}  # as ALE/Pong-v5
    envs = envpool.make_gymnasium(tasks[name], num_envs=workload.B, num_threads=_cores(setting), seed=0, **options)
    with contextlib.closing(envs):
        yield _filling(workload, envs.reset()[0], envs.step, flags=2, reset_steps=True)


@contextlib.contextmanager
def pufferlib(name: str, setting: str) -> Iterator[Collector]:
    from pufferlib import emulation, vector

    workload = WORKLOADS[name]
    workers = max(count for count in range(1, _cores(setting) + 1) if workload.B % count == 0)
    options = {"backend": vector.Multiprocessing, "num_workers": workers, "overwork": True}
    envs = vector.make(
        lambda **given: emulation.GymnasiumPufferEnv(workload.make_peer_env(), **given),
        num_envs=workload.B,
        **({"backend": vector.Serial} if setting == "Serial" else options),
    )
    with contextlib.closing(envs):
        yield _filling(workload, envs.reset(seed=0)[0], envs.step, flags=2, reset_steps=True)


@contextlib.contextmanager
def torchrl(name: str, setting: str) -> Iterator[Collector]:
    """Each collector wraps a `SyncVectorEnv`, which spares it a `SerialEnv`'s TensorDict for each environment."""
    import torch
    from torchrl import collectors

    workload, several = WORKLOADS[name], setting == "MultiSyncCollector"
    workers = max(count for count in range(1, CORES + 1) if workload.B % count == 0) if several else 1
    make_env = partial(_torchrl_env, name, workload.B // workers)
    policy = partial(_torchrl_policy, torch.from_numpy(workload.actions[: workload.B // workers]))
    options = {"frames_per_batch": T * workload.B, "trust_policy": True}
    if several:
        torch.multiprocessing.set_start_method("fork", force=True)
        collector = collectors.MultiSyncCollector([make_env] * workers, policy, cat_results=0, **options)
    else:
        collector = collectors.Collector(make_env, policy, return_same_td=True, track_traj_ids=False, **options)
    batches, batch = iter(collector), None

    def rollout() -> None:
        nonlocal batch
        batch = next(batches)

    def last() -> Collected:
        rows = batch.reshape(workload.B, T).transpose(0, 1)
        reward, ended = (rows["next", key][..., 0].numpy() for key in ("reward", "done"))
        observation = rows["pixels" if "pixels" in rows else "observation"]
        return Collected(observation.numpy(), rows["action"].numpy(), reward, ended)

    try:
        yield Collector(repeated(rollout), last)
    finally:
        collector.shutdown()


def _torchrl_env(name: str, count: int) -> Any:
    from torchrl.envs import GymWrapper

    makers, mode = [WORKLOADS[name].make_peer_env] * count, gym.vector.AutoresetMode.SAME_STEP
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)  # with copy=False, TorchRL stores wrong observations
    return GymWrapper(envs, categorical_action_encoding=True)


def _torchrl_policy(actions: Any, step: Any) -> Any:
    return step.set("action", actions)


def _cores(setting: str) -> int:
    return max(1, CORES - (setting == "a core spare"))


def _filling(workload: Workload, observation: Any, step: Any, flags: int, reset_steps: bool) -> Collector:
    """`step` gives observations, rewards and then one or two flags, which are copied into a preallocated rollout."""
    fixed, observations = workload.actions, np.zeros((T, *observation.shape), observation.dtype)
    actions, rewards = np.zeros((T, *fixed.shape), fixed.dtype), np.zeros((T, workload.B), np.float32)
    ends = np.zeros((2, T, workload.B), bool)
    terminated, truncated = ends

    def rollout() -> None:
        nonlocal observation
        for t in range(T):
            observations[t], actions[t] = observation, fixed
            if flags == 1:
                observation, rewards[t], terminated[t], _ = step(fixed)
            else:
                observation, rewards[t], terminated[t], truncated[t], _ = step(fixed)

    return Collector(repeated(rollout), lambda: Collected(observations, actions, rewards, ends.any(0), reset_steps))
