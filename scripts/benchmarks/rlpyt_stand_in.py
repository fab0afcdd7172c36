"""A stand-in for rlpyt, which is not on PyPI, with the names that the `rlpyt` suite uses.

For each step and batch it does the kinds of work that rlpyt does: it indexes and assigns tuples of arrays member by
member, meets its workers at two barriers a batch and by semaphores at each served step, and sends each `TrajInfo`
through a queue. It leaves out rlpyt's options and logging, and errs on the fast side.
"""

from __future__ import annotations

import collections
import multiprocessing
import queue
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlbuffers.interop import rlpyt

TrajInfo = rlpyt.TrajInfo
FORK = multiprocessing.get_context("fork")


def namedarraytuple(name: str, fields: Any) -> Any:
    class Arrays(collections.namedtuple(name, fields)):
        __slots__ = ()

        def __getitem__(self, index: Any) -> Any:
            return Arrays(*[part if part is None else part[index] for part in self])

        def __setitem__(self, index: Any, value: Any) -> None:
            members = value if getattr(value, "_fields", ()) == self._fields else [value] * len(self)
            for part, member in zip(self, members):  # noqa: B905
                if part is not None:
                    part[index] = member

    return Arrays


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    return tree._make([mapped(function, part) for part in tree]) if isinstance(tree, tuple) else function(tree)


def shared_zeros(example: Any, *lead: int) -> Any:
    if isinstance(example, tuple):
        return namedarraytuple("Buffer", example._fields)(*(shared_zeros(part, *lead) for part in example))
    row = np.asarray(example)
    return np.frombuffer(FORK.RawArray("b", row.nbytes * int(np.prod(lead))), row.dtype).reshape(*lead, *row.shape)


Row = namedarraytuple("Row", "observation action reward done env_info agent_info")


class Collector:
    """Some environments. `now` is their current step, and `batch` their columns [T + 1, ...], or None to evaluate."""

    def __init__(self, sampler: SerialSampler, columns: range, now: Any, batch: Any) -> None:
        self.sampler, self.agent, self.own = sampler, sampler.agent, slice(columns.start, columns.stop)
        self.now, self.batch = now[self.own], batch and batch[:, self.own]
        self.T = sampler.T if batch else sampler.eval_T
        self.envs = [sampler.make_env() for _ in columns]
        self.start()

    def start(self) -> None:
        self.infos = [self.sampler.TrajInfoCls() for _ in self.envs]
        for b, env in enumerate(self.envs):
            self.now.observation[b] = env.reset()

    def collect(self, itr: int, semaphores: Any = None) -> list[Any]:
        """With `semaphores`, the caller acts."""
        (observation, action, reward, done, _, agent_info), batch, ended = self.now, self.batch, []
        if batch:
            batch.action[0], batch.reward[0] = action, reward
        else:
            self.start()
        if semaphores:
            ready, served = semaphores
            ready.release()
        else:
            seen, last_action, last_reward = (mapped(torch.from_numpy, part) for part in (observation, action, reward))
            self.agent.sample_mode(itr)
        for t in range(self.T):
            if batch:
                batch.observation[t] = observation
            if semaphores:
                served.acquire()
            else:
                last_action, agent_info = self.agent.step(seen, last_action, last_reward)
                action = last_action.numpy()
            for b, env in enumerate(self.envs):
                following, gain, is_done, env_info = env.step(action[b])
                self.infos[b].step(observation[b], action[b], gain, is_done, agent_info[b], env_info)
                if getattr(env_info, "traj_done", is_done):
                    ended.append(self.infos[b].terminate(following))
                    self.infos[b], following = self.sampler.TrajInfoCls(), env.reset()
                if is_done and not semaphores:
                    self.agent.reset_one(b)
                observation[b], reward[b], done[b] = following, gain, is_done
                if batch:
                    batch.env_info[t, b] = env_info
            if batch:
                batch.action[t + 1], batch.reward[t + 1], batch.agent_info[t] = action, reward, agent_info
                if semaphores:
                    batch.done[t] = done
            if semaphores:
                ready.release()
        if batch and self.sampler.bootstraps and not semaphores:
            self.sampler.values[self.own] = self.agent.value(seen, last_action, last_reward)
        return ended


class SerialSampler:
    def __init__(self, EnvCls: Any, env_kwargs: Any, batch_T: int, batch_B: int, **options: Any) -> None:
        self.make_env, self.T, self.B = lambda: EnvCls(**env_kwargs), batch_T, batch_B
        self.TrajInfoCls, self.eval_B = options["TrajInfoCls"], options["eval_n_envs"]
        self.eval_T = self.eval_B and options["eval_max_steps"] // self.eval_B

    def initialize(self, agent: Any, affinity: Any, seed: int, bootstrap_value: bool, traj_info_kwargs: Any) -> None:
        env, self.agent, self.bootstraps = self.make_env(), agent, bootstrap_value
        agent.initialize(env.spaces, share_memory=True)
        env.reset()
        observation, _, done, env_info = env.step(env.action_space.sample())
        action, agent_info = agent.step(mapped(torch.from_numpy, observation), None, None)
        row = Row(observation, action, np.float32(0), done, env_info, agent_info)
        self.batch, self.values = shared_zeros(row, self.T + 1, self.B), shared_zeros(np.float32(0), self.B)
        self.nows = shared_zeros(row, self.B), shared_zeros(row, self.eval_B or 1)
        self.start(min(len(affinity["workers_cpus"]), self.B))

    def start(self, workers: int) -> None:
        self.collectors = self.collectors_of(0, 1)

    def collectors_of(self, worker: int, workers: int) -> list[Collector]:
        """That for training, and that for evaluation if there is any."""
        sides = zip((self.B, self.eval_B), self.nows, (self.batch, None), strict=True)
        return [
            Collector(self, range(B * worker // workers, B * (worker + 1) // workers), now, batch)
            for B, now, batch in sides
            if B
        ]

    def run(self, itr: int, evaluating: bool) -> list[Any]:
        return self.collectors[evaluating].collect(itr)

    def obtain_samples(self, itr: int) -> tuple[Any, list[Any]]:
        return self.batch, self.run(itr, False)

    def evaluate_agent(self, itr: int) -> list[Any]:
        return self.run(itr, True)

    def shutdown(self) -> None:
        pass


class CpuSampler(SerialSampler):
    def start(self, workers: int) -> None:
        self.starting, self.finishing, self.ended = FORK.Barrier(workers + 1), FORK.Barrier(workers + 1), FORK.Queue()
        self.order, self.semaphores = FORK.RawArray("l", 2), [self.make_semaphores() for _ in range(workers)]
        self.processes = [FORK.Process(target=self.work, args=(w, workers), daemon=True) for w in range(workers)]
        for process in self.processes:
            process.start()

    def make_semaphores(self) -> Any:
        return None

    def work(self, worker: int, workers: int) -> None:
        collectors = self.collectors_of(worker, workers)
        while True:
            self.starting.wait()
            itr, evaluating = self.order
            for info in collectors[evaluating].collect(itr, self.semaphores[worker]):
                self.ended.put(info)
            self.finishing.wait()

    def run(self, itr: int, evaluating: bool) -> list[Any]:
        self.order[:] = itr, evaluating
        self.starting.wait()
        self.meanwhile(itr, evaluating)
        self.finishing.wait()
        ended = []
        try:
            while True:
                ended.append(self.ended.get_nowait())
        except queue.Empty:
            return ended

    def meanwhile(self, itr: int, evaluating: bool) -> None:
        pass

    def obtain_samples(self, itr: int) -> tuple[Any, list[Any]]:
        if not self.semaphores[0]:
            self.agent.sync_shared_memory()
        return super().obtain_samples(itr)

    def shutdown(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()


class GpuSampler(CpuSampler):
    def start(self, workers: int) -> None:
        self.inputs = [[mapped(torch.from_numpy, part) for part in tuple(now)[:3]] for now in self.nows]
        super().start(workers)

    def make_semaphores(self) -> Any:
        return FORK.Semaphore(0), FORK.Semaphore(0)

    def meanwhile(self, itr: int, evaluating: bool) -> None:
        now, inputs = self.nows[evaluating], self.inputs[evaluating]
        self.agent.sample_mode(itr)
        for _ in range(self.eval_T if evaluating else self.T):
            self.wait_and_reset(now)
            now.action[:], now.agent_info[:] = self.agent.step(*inputs)
            for _, served in self.semaphores:
                served.release()
        self.wait_and_reset(now)
        if self.bootstraps and not evaluating:
            self.values[:] = self.agent.value(*inputs)

    def wait_and_reset(self, now: Any) -> None:
        for ready, _ in self.semaphores:
            ready.acquire()
        for b in np.flatnonzero(now.done):
            now.action[b] = now.reward[b] = 0
            self.agent.reset_one(b)
