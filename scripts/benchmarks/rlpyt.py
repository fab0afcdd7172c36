"""The rlpyt layer beside rlpyt, or beside a stand-in where that is not installed: CPU time over all processes.

The agent and the environments are about as cheap as real ones get, so that the samplers' own work shows.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import importlib
import importlib.util
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.checks import check
from benchmarks.results import Results
from benchmarks.timing import Timing, progress
from rlbuffers.interop import rlpyt as layer

EPISODE_STEPS, ACTIONS, EVALUATION_STEPS = 50, 2, 200
LEARNER_SECONDS = 2e-3
NOTE = (
    f"The caller sleeps for {LEARNER_SECONDS * 1e3:g} ms between batches, in place of a learner. What the two workers "
    "spend meanwhile is counted. A GpuSampler's agent is on the CPU."
)
_RLPYT_MODULES = "utils.collections", "samplers.collections", "samplers.serial.sampler"
_RLPYT_MODULES += "samplers.parallel.cpu.sampler", "samplers.parallel.gpu.sampler"

EnvInfo = collections.namedtuple("EnvInfo", "game_score traj_done")


class Workload(NamedTuple):
    T: int
    B: int
    on_policy: bool = True  # with probabilities, values and a bootstrap value; otherwise with Q-values
    observation: str = "vector"  # or "frames", or "nested"
    scored: bool = False  # whether it has a subclass of TrajInfo, as rlpyt's Atari runs do
    evaluating: bool = False


WORKLOADS = {
    "ppo": Workload(128, 8),
    "dqn": Workload(4, 4, on_policy=False),
    "sac": Workload(1, 1, on_policy=False),
    "pixels": Workload(32, 8, observation="frames", scored=True),
    "nested": Workload(64, 16, observation="nested", scored=True),
    "evaluation": Workload(1, 4, on_policy=False, evaluating=True),
}


class Choice:
    def sample(self) -> np.ndarray:
        return np.array(1)

    def null_value(self) -> np.ndarray:
        return np.array(0)


class Env:
    """Every episode has `EPISODE_STEPS` steps, each with a reward of 1."""

    action_space, spaces = Choice(), None

    def __init__(self, observe: Callable[[], Any]) -> None:
        self.observe = observe

    def reset(self) -> Any:
        self.steps = 0
        return self.observe()

    def step(self, action: Any) -> tuple[Any, float, bool, EnvInfo]:
        self.steps += 1
        done = self.steps == EPISODE_STEPS
        return self.observe(), 1.0, done, EnvInfo(2.0, done)

    def close(self) -> None:
        pass


def tuple_type(library: Any, name: str, fields: list[str]) -> Any:
    """A global of this module, since rlpyt pickles its examples."""
    globals()[name] = library.namedarraytuple(name, fields)
    return globals()[name]


def observer(library: Any, kind: str) -> Callable[[], Any]:
    vector, frames = np.ones(4, np.float32), np.ones((4, 104, 80), np.uint8)
    pair = tuple_type(library, "Observation", ["position", "goal"])
    return {"vector": vector.copy, "frames": frames.copy, "nested": lambda: pair(vector.copy(), vector.copy())}[kind]


class Agent:
    """One hidden layer over four numbers of the observation, with `library`'s tuples."""

    def __init__(self, library: Any, workload: Workload) -> None:
        self.workload = workload
        self.Step = tuple_type(library, "AgentStep", ["action", "agent_info"])
        self.Info = tuple_type(library, "AgentInfo", ["dist_info", "value"] if workload.on_policy else ["q"])
        self.DistInfo = tuple_type(library, "DistInfo", ["prob"])

    def initialize(self, env_spaces: Any, share_memory: bool = False, **_: Any) -> None:
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, ACTIONS + 1))

    def outputs(self, observation: Any) -> torch.Tensor:
        if self.workload.observation == "frames":
            observation = observation[..., 0, 0].float()
        return self.model(observation.position if self.workload.observation == "nested" else observation)

    @torch.no_grad()
    def step(self, observation: Any, prev_action: Any, prev_reward: Any) -> Any:
        outputs = self.outputs(observation)
        if not self.workload.on_policy:
            return self.Step(outputs.argmax(-1), self.Info(outputs))
        prob = outputs[..., :ACTIONS].softmax(-1)
        return self.Step(torch.multinomial(prob, 1).squeeze(-1), self.Info(self.DistInfo(prob), outputs[..., ACTIONS]))

    @torch.no_grad()
    def value(self, observation: Any, prev_action: Any, prev_reward: Any) -> torch.Tensor:
        return self.outputs(observation)[..., ACTIONS]

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    collector_initialize = reset = reset_one = sample_mode = eval_mode = sync_shared_memory = _ignore


class Scoring:
    """Makes a subclass of a `TrajInfo`."""

    Score = 0.0

    def step(self, observation: Any, action: Any, reward: Any, done: Any, agent_info: Any, env_info: Any) -> None:
        super().step(observation, action, reward, done, agent_info, env_info)
        self.Score += env_info.game_score


def scored(library: Any) -> type:
    """A global of this module, so that it pickles."""
    name = f"Scored{id(library.TrajInfo)}"
    return globals().setdefault(name, type(name, (Scoring, library.TrajInfo), {}))


def peer() -> tuple[str, Any]:
    if not importlib.util.find_spec("rlpyt"):
        return "stand-in for rlpyt", importlib.import_module("benchmarks.rlpyt_stand_in")  # which needs fork
    modules = [importlib.import_module(f"rlpyt.{name}") for name in _RLPYT_MODULES]
    return "rlpyt", SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    if sys.platform != "linux":
        return Results(absent={"the rlpyt layer": "only Linux has a clock for another process's CPU time"})
    torch.set_num_threads(1)
    results, libraries = Results(notes=[NOTE]), dict([("rlbuffers", layer), peer()])
    for name, workload in WORKLOADS.items():
        for kind in ("SerialSampler", "CpuSampler", "GpuSampler") if not only or name in only else ():
            progress(row := f"{name}, {kind}")
            with contextlib.ExitStack() as stack:
                jobs = {side: stack.enter_context(running(each, kind, workload)) for side, each in libraries.items()}
                cpu, elapsed = race(jobs, timing)
            results.show("microseconds of CPU time a call", row, {side: 1e6 * turns for side, turns in cpu.items()})
            results.compare(f"{row}: CPU time, {' / '.join(cpu)}", *cpu.values(), most=1)
            results.compare(f"{row}: elapsed time, {' / '.join(cpu)}", *elapsed.values())
    return results


@contextlib.contextmanager
def running(library: Any, kind: str, workload: Workload) -> Iterator[Callable[[int], list[Any]]]:
    """A job that takes `itr`, and returns the trajectories of one batch or evaluation."""
    env_kwargs = {"observe": observer(library, workload.observation)}
    sampler = getattr(library, kind)(
        EnvCls=Env,
        env_kwargs=env_kwargs,
        batch_T=workload.T,
        batch_B=workload.B,
        max_decorrelation_steps=0,
        TrajInfoCls=scored(library) if workload.scored else library.TrajInfo,
        eval_n_envs=workload.B * workload.evaluating,
        eval_env_kwargs=env_kwargs,
        eval_max_steps=workload.B * EVALUATION_STEPS,
    )
    sampler.initialize(
        Agent(library, workload),
        affinity={"workers_cpus": [None, None], "set_affinity": False, "worker_torch_threads": 1},
        seed=0,
        bootstrap_value=workload.on_policy,
        traj_info_kwargs={"discount": 0.99},
    )
    job = sampler.evaluate_agent if workload.evaluating else lambda itr: sampler.obtain_samples(itr)[1]
    try:
        calls = 2 if workload.evaluating else 2 + 2 * EPISODE_STEPS // workload.T
        infos = [info for itr in range(calls) for info in job(itr)]
        are_whole = all(info.Return == info.Length == EPISODE_STEPS for info in infos)
        check(bool(infos) and are_whole, kind, "it reports whole trajectories")
        yield job
    finally:
        sampler.shutdown()


def race(jobs: dict[str, Callable[[int], Any]], timing: Timing) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The CPU seconds and the elapsed seconds of a call, for each side's turns."""
    count = max(1, round(timing.seconds / (LEARNER_SECONDS + max(turn(job, 2)[1] for job in jobs.values()))))
    turns: dict[str, list[np.ndarray]] = {side: [] for side in jobs}
    for number in range(timing.rounds):
        for side in list(jobs)[:: -1 if number % 2 else 1]:
            turns[side].append(turn(jobs[side], count))
    cpu, elapsed = ({side: np.array(own)[:, i] for side, own in turns.items()} for i in range(2))
    return cpu, elapsed


def turn(job: Callable[[int], Any], count: int) -> np.ndarray:
    cpu, elapsed = -workers_cpu_seconds(), 0.0
    for itr in range(count):
        cpu, elapsed = cpu - time.process_time(), elapsed - time.perf_counter()
        job(itr)
        cpu, elapsed = cpu + time.process_time(), elapsed + time.perf_counter()
        time.sleep(LEARNER_SECONDS)
    return np.array([cpu + workers_cpu_seconds(), elapsed]) / count


def workers_cpu_seconds() -> float:
    """psutil counts in ticks of 10 ms, which is too coarse."""
    seconds, clock = 0.0, ctypes.c_int()
    for worker in multiprocessing.active_children():
        if error := ctypes.CDLL(None).clock_getcpuclockid(worker.pid, ctypes.byref(clock)):
            raise OSError(error, f"Process {worker.pid} has no CPU clock")
        seconds += time.clock_gettime(clock.value)
    return seconds
