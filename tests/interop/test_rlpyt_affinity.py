"""Where an rlpyt sampler's workers run."""

import os
import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch

from rlbuffers.core.machine import allowed_cpus
from rlbuffers.interop import rlpyt
from tests.interop.rlpyt_kit import Bare, Counter

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or len(allowed_cpus()) < 2, reason="needs two cores"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork"),
]

A, B = (allowed_cpus() * 2)[:2]
Place = namedtuple("Place", "cores threads")


class Locating(Counter):
    """Its info has `cores`, with -1 for any that it lacked while it was made, and torch's threads at the step."""

    def __init__(self, cores):
        super().__init__()
        self.cores = np.where(np.isin(cores, allowed_cpus()), cores, -1)

    def step(self, action):
        return super().step(action)._replace(env_info=Place(self.cores, torch.get_num_threads()))


class Located(rlpyt.TrajInfo):
    def step(self, observation, action, reward, done, agent_info, env_info):
        self.Cores, self.Threads = env_info.cores[env_info.cores >= 0].tolist(), env_info.threads


@pytest.fixture(autouse=True)
def pinned_as_by_rlpyts_runner():
    before = allowed_cpus()
    os.sched_setaffinity(0, {A})
    yield
    after = allowed_cpus()
    os.sched_setaffinity(0, before)
    assert after == [A]


def run(kind=rlpyt.CpuSampler, start_method=None, **affinity):
    """The trajectories of three training and two evaluation environments, and the warnings."""
    sampler = kind(
        Locating, {"cores": [A, B]}, 4, 3, 0, Located, eval_n_envs=2, eval_max_steps=8, start_method=start_method
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            sampler.initialize(Bare(), affinity, 0)
            infos = sampler.obtain_samples(0)[1] + sampler.evaluate_agent(0)
        finally:
            sampler.shutdown()
    return infos, [str(each.message) for each in caught if each.category is RuntimeWarning]


@pytest.mark.parametrize("kind", [rlpyt.CpuSampler, rlpyt.GpuSampler])
@pytest.mark.parametrize(
    ("given", "first", "second"),
    [
        ([A, B], [A], [B]),
        (((B,), (A, B)), [B], [A, B]),
        (np.array([B, A]), [B], [A]),
        ([None, range(B, B + 1)], [A], [B]),
        ([[], B], [A, B], [B]),
    ],
)
def test_workers_get_their_cores_whatever_the_masters(kind, given, first, second):
    infos, told = run(kind, workers_cpus=given)
    assert ([info.Cores for info in infos], told) == ([first, first, second, first, second], [])


def test_more_workers_than_environments():
    infos, _ = run(workers_cpus=[B, A, B, A])
    assert [info.Cores for info in infos] == [[B], [A], [B], [B], [A]]


def test_without_set_affinity_workers_keep_the_callers_cores():
    infos, told = run(workers_cpus=[B, 10**6], set_affinity=False)
    assert ([info.Cores for info in infos], told) == ([[A]] * 5, [])


@pytest.mark.parametrize("absent", [10**6, -1, "1"])
def test_a_core_that_cannot_be_had_is_told_once(absent):
    infos, (message,) = run(workers_cpus=[[B, absent], absent])
    assert [info.Cores for info in infos] == [[B], [B], [A], [B], [A]]
    assert f"has {[absent, absent]}" in message and "set_affinity" in message


def test_a_system_that_cannot_pin_is_told(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(os, "sched_setaffinity")
        infos, (message,) = run(workers_cpus=[A, B])
    assert len(infos) == 5 and "cannot pin" in message


def test_torch_threads_are_set_in_spawned_workers_and_told_in_forked_ones():
    infos, told = run(start_method="spawn", workers_cpus=[[A, B]], worker_torch_threads=2)
    assert ([(info.Cores, info.Threads) for info in infos], told) == ([([A, B], 2)] * 5, [])
    infos, (message,) = run(start_method="fork", workers_cpus=[[A, B]], worker_torch_threads=2)
    assert {info.Threads for info in infos} == {1} and "start_method='spawn'" in message
