"""Every sampler by name, and small environments and policies. It imports neither torch nor gymnasium."""

import copy
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

import rlbuffers as rb
from rlbuffers.core.tree import named_leaves

SAMPLERS = {
    "serial": rb.SerialSampler,
    "cpu1": partial(rb.CpuSampler, workers=1, start_method="fork"),
    "cpu2": partial(rb.CpuSampler, workers=2, start_method="fork"),
    "cpu3": partial(rb.CpuSampler, workers=3, start_method="fork"),
    "gpu": partial(rb.GpuSampler, workers=2, device="cpu", start_method="fork"),
    "gpu-ready": partial(rb.GpuSampler, workers=3, min_batch=1, device="cpu", start_method="fork"),
    "gpu-groups": partial(rb.GpuSampler, workers=2, groups=2, device="cpu", start_method="fork"),
}
KINDS = ("serial", "cpu2", "gpu-groups")
NUMBER = rb.Array((), "float32")
SCHEMA = {"observation": rb.Array((3,), "float32"), "action": NUMBER}


def build(kind, make_env=None, policy=None, T=4, B=3, schema=None, **options):
    """A sampler, by default of `Counting` environments, with `schema` laid over theirs."""
    schema = {**SCHEMA, **(schema or {})}
    return SAMPLERS[kind](make_env or Counting, policy, rb.BatchSpec(T, B), schema=schema, **{"seed": 0, **options})


class Counting:
    """Observes [episode, step, last action], always in the same memory, and pays 1 a step."""

    def __init__(self, length=3, ending="terminated"):
        self.length, self.ending, self.episode, self.seeds = length, ending, -1, []
        self.memory = np.zeros(3, np.float32)

    def reset(self, seed=None):
        self.seeds.append(seed)
        self.episode, self.steps = self.episode + 1, 0
        self.memory[:] = self.episode, 0, 0
        return self.memory, {}

    def step(self, action):
        self.steps += 1
        self.memory[1:] = self.steps, action
        over = self.steps == self.length
        return self.memory, 1, over and self.ending != "truncated", over and self.ending != "terminated", {}


class Scripted:
    """Observes the given values in turn, without end, and keeps the actions that it gets."""

    def __init__(self, observations, rewards=(0,), infos=({},), action_space=None):
        self.observations, self.rewards, self.infos, self.action_space = observations, rewards, infos, action_space
        self.actions = []

    def reset(self, seed=None):
        return self.observations[0], {}

    def step(self, action):
        t = len(self.actions)
        self.actions.append(copy.deepcopy(action))
        reward, info = self.rewards[t % len(self.rewards)], self.infos[t % len(self.infos)]
        return self.observations[(t + 1) % len(self.observations)], reward, False, False, info


FAULTS = {
    "raise": lambda: {}["boom"],
    "sys.exit": lambda: sys.exit(3),
    "interrupt": lambda: signal.default_int_handler(signal.SIGINT, None),
    "os._exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), 9),
    "segfault": lambda: ctypes.string_at(0),
    "hang": lambda: time.sleep(600),
    "hang in C": lambda: ctypes.PyDLL(None).sleep(600),  # which keeps the GIL
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}


class Faulty(Counting):
    """Goes wrong in one way at one place."""

    def __init__(self, place, fault):
        super().__init__()
        self.place, self.fault = place, fault
        self.reach("constructor")

    def reach(self, place):
        if place == self.place:
            FAULTS[self.fault]()

    def reset(self, seed=None):
        self.reach("reset" if self.episode < 0 else "later reset")
        return super().reset(seed)

    def step(self, action):
        self.reach("step")
        return super().step(action)


class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, step):
        return np.full(len(step.first), self.value, np.float32)


def uniform(step):
    return step.random()[:, 0].astype(np.float32)


def as_bytes(tree):
    return {
        path: as_bytes(tuple(leaf)) if isinstance(leaf, rb.Jagged) else (leaf.dtype, leaf.shape, leaf.tobytes())
        for path, leaf in named_leaves(tree)
    }


def actions(rollout):
    """The distinct actions in a rollout."""
    return np.unique(rollout.samples.action).tolist()


class Walk:
    """Observes [its last seed's low bits, episode, step] plus noise from its own generator, in episodes of 2 to 6."""

    def reset(self, seed=None):
        if seed is not None:
            self.rng, self.tag, self.episode = np.random.default_rng(seed), seed % 2**20, -1
        self.episode, self.steps, self.length = self.episode + 1, 0, self.rng.integers(2, 7)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == self.length
        return self.observe(), self.rng.random() + action, over and self.length % 2, over and not self.length % 2, {}

    def observe(self):
        return np.array([self.tag, self.episode, self.steps], np.float32)

    def pid(self):
        return os.getpid()


def remembering(step):
    """A policy that uses every input. It needs `schema={"state": NUMBER}`."""
    action = (step.random()[:, 0] + step.prev_action / 2 + step.prev_reward / 4 + step.state / 8).astype(np.float32)
    return rb.Decision(action, {"steps": step.observation[:, 2]}, step.state + 1)


def whole(rollout, columns=slice(None)):
    """All that a rollout holds about some columns."""
    parts = [rollout.samples, rollout.inputs(), rollout.next_observation()]
    chosen = np.arange(rollout.samples.reward.shape[1])[columns]
    episodes = [episode for episode in rollout.episodes if episode.env_id in chosen]
    return as_bytes([part[:, columns] for part in parts]), episodes, rollout.index, rollout.policy_version


def holdings():
    """Workers, threads and descriptors, but for the socket of the one helper process that may stay."""
    helper = getattr(sys.modules.get("rlbuffers.workers.fork_server"), "ForkServer", None)
    descriptors = len(os.listdir("/dev/fd")) - bool(helper and helper._kept)
    return len(multiprocessing.active_children()), threading.active_count(), descriptors


def run_script(source, folder, **modules):
    """What a program prints, with warnings as errors. Each keyword is a module beside it, with `__` for a slash."""
    for name, text in {"script": source, **modules}.items():
        (path := folder / f"{name.replace('__', '/')}.py").parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-B", "-W", "error::RuntimeWarning", "script.py"]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()
