"""What it costs to follow a torch policy, and to start workers for one."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch

import rlbuffers as rb
from benchmarks.checks import check, real_share
from benchmarks.results import Results
from benchmarks.sampling import collecting, sampler
from benchmarks.timing import Timing, progress, repeated
from benchmarks.usage_networks import DEFAULT_THREADS, networks, on_either_threads, on_threads
from benchmarks.workloads import WORKLOADS

CAPACITY, BATCH, MIB = 1_000_000, 256, 2**20
PLAIN = "plain loop"
SYNC = {"SerialSampler": {}, 'SerialSampler, sync="live"': {"sync": "live"}}
TARGETS = dict(zip(SYNC, (0.5, 0.8), strict=True))

# Acts, steps, stores and draws. It returns the observation and the action of its step, and the batch's observations.
OffPolicyStep = Callable[[], tuple[np.ndarray, np.ndarray, torch.Tensor]]


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results = Results()
    for row in (sac, opponents, second, worker):
        if not only or row.__name__ in only:
            progress(row.__name__)
            torch.set_num_threads(DEFAULT_THREADS)
            row(results, timing)
    return results


def sac(results: Results, timing: Timing) -> None:
    """One step of one HalfCheetah for each batch that is drawn, under weights that change at every step."""
    with contextlib.ExitStack() as stack:
        actor = networks.Mlp(17, 6, discrete=False, hidden=256)
        sides = on_either_threads(PLAIN, repeated(_learning(PLAIN, actor, _plain_step(actor))))
        for label, options in SYNC.items():
            actor = networks.Mlp(17, 6, discrete=False, hidden=256)
            try:
                step = stack.enter_context(_sampler_step(actor, **options))
            except rb.ConfigError as refusal:
                if not options:
                    raise
                results.absent[label] = f"not available in this version: {refusal}"
            else:
                sides[label] = on_threads(repeated(_learning(label, actor, step)), DEFAULT_THREADS)
        rates = results.keep_fastest("sac", timing.race(sides))
    results.show("microseconds", "T = 1, B = 1: act, step, store, draw", {side: 1e6 / rates[side] for side in rates})
    for label, target in TARGETS.items():
        if label in rates:
            results.compare(f"T = 1, B = 1: {label} / {PLAIN}", rates[label], rates[PLAIN], target)


def _learning(label: str, actor: Any, step: OffPolicyStep) -> Callable[[], object]:
    """`step` after a change to every weight, in place as an optimizer's is. Checks that the new weights act."""
    weights, change = list(actor.parameters()), 1e-3

    def update_and_step() -> Any:
        nonlocal change
        change = -change  # so that the weights do not drift
        with torch.no_grad():
            for weight in weights:
                weight.add_(change)
        return step()

    for _ in range(BATCH):
        observation, action, drawn = update_and_step()
        expected = actor.act(torch.tensor(observation)).detach()
        check(np.allclose(action, expected, atol=1e-5), label, "each action is from the newest weights")
    check(drawn.shape == (BATCH, 17) and len(drawn.unique(dim=0)) > BATCH / 4, label, "it draws from what it stored")
    return update_and_step


@contextlib.contextmanager
def _sampler_step(actor: Any, **options: Any) -> Iterator[OffPolicyStep]:
    with sampler(rb.SerialSampler, replace(WORKLOADS["halfcheetah"], B=1), actor, steps=1, **options) as running:
        replay = rb.Replay({name: running.schema[name] for name in ("observation", "action")}, CAPACITY, seed=0)

        def step() -> Any:
            rollout = running.collect()
            replay.extend(rollout)
            batch, samples = rb.to_torch(replay.sample(BATCH).data), rollout.samples
            return samples.observation[0, 0], samples.action[0, 0], batch.observation

        yield step


def _plain_step(actor: Any) -> OffPolicyStep:
    env, rng, count = WORKLOADS["halfcheetah"].make_env(), np.random.default_rng(0), 0
    observations, successors = np.zeros((2, CAPACITY, 17))
    actions, rewards = np.zeros((CAPACITY, 6), np.float32), np.zeros(CAPACITY, np.float32)
    terminals, observation = np.zeros(CAPACITY, bool), env.reset(seed=0)[0]

    def step() -> Any:
        nonlocal observation, count
        row, count = count % CAPACITY, count + 1
        with torch.no_grad():
            action = actor.act(torch.from_numpy(observation)).numpy()
        observations[row], actions[row] = observation, action
        observation, rewards[row], terminals[row], truncated, _ = env.step(action)
        successors[row] = observation
        if terminals[row] or truncated:
            observation = env.reset()[0]
        rows = rng.integers(min(count, CAPACITY), size=BATCH)
        batch = [
            torch.from_numpy(part.take(rows, 0)) for part in (observations, actions, rewards, successors, terminals)
        ]
        return observations[row], action, batch[0]

    return step


def opponents(results: Results, timing: Timing) -> None:
    """A rollout of 8 x 4 CartPole steps, so that nearly all its time is that of finding the policy unchanged."""
    league = networks.League()
    held = b"".join(weight.detach().numpy().tobytes() for weight in league.parameters())
    copy = bytearray(held)
    with sampler(rb.CpuSampler, replace(WORKLOADS["cartpole"], B=4), league, steps=8) as running:
        rates = timing.race({"CpuSampler": repeated(running.collect), "one comparison": repeated(lambda: copy == held)})
        check(running.collect().policy_version == 0, "CpuSampler", "it finds the policy unchanged")
        league.opponents[-1].weight.data[-1, -1] += 1
        check(running.collect().policy_version == 1, "CpuSampler", "it notices a change to one opponent's weight")
    row = f"a rollout with an unchanged policy of {len(held) / 1e6:.0f} MB"
    results.show("milliseconds", row, {side: 1e3 / turns for side, turns in rates.items()})
    results.compare(f"{row}: time / one comparison's", rates["one comparison"], rates["CpuSampler"], most=1.5)


def second(results: Results, timing: Timing) -> None:
    """The turns follow an untimed use of each side, so no timed sampler is this process's first."""
    policy = networks.pushing_left()

    def use_once() -> None:
        with collecting(rb.CpuSampler, WORKLOADS["cartpole"], policy, workers=2) as side:
            real_share("CpuSampler", "cartpole", side.last())

    def import_torch() -> None:
        subprocess.run([sys.executable, "-c", "import torch"], check=True)

    few = replace(timing, rounds=max(1, timing.rounds // 3))
    rates = few.race({"CpuSampler": repeated(use_once), "import torch": repeated(import_torch)})
    row = "a second CpuSampler, made, used once and closed"
    results.show("milliseconds", row, {side: 1e3 / turns for side, turns in rates.items()})
    results.compare(f"{row}: time / import torch's", rates["import torch"], rates["CpuSampler"], most=0.5)


def worker(results: Results, timing: Timing) -> None:
    """The pages that no other process maps (USS), after a few rollouts of CartPole."""
    with sampler(rb.CpuSampler, WORKLOADS["cartpole"], networks.pushing_left()) as running:
        repeated(running.collect)(timing.rounds)
        private = [psutil.Process(pid).memory_full_info().uss for pid in set(running.get_attr("pid"))]
    results.compare("private MiB of a worker with a torch policy", private, MIB, most=40)
