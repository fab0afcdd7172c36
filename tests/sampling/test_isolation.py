"""Evaluation, other threads and signal handlers leave the training environments as they were."""

import os
import signal
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest

import rlbuffers as rb
from tests.sampling.kit import KINDS, SCHEMA, Constant, Counting, Walk, build, whole

pytestmark = [pytest.mark.usefixtures("nothing_is_left"), pytest.mark.filterwarnings("error::RuntimeWarning")]

CLOCK = np.zeros(1)


class OnePerProcess:
    """Like a simulator with one client for each process."""

    def reset(self, seed=None):
        CLOCK[0] = 0
        return np.repeat(CLOCK, 3), {}

    def step(self, action):
        CLOCK[0] += 1
        return np.repeat(CLOCK, 3), os.getpid(), False, CLOCK[0] == 20, {}


@pytest.mark.parametrize("kind", [rb.CpuSampler, lambda *a, **k: rb.GpuSampler(*a, device="cpu", **k)])
@pytest.mark.parametrize("make_env", [None, OnePerProcess])
def test_evaluation_has_processes_of_its_own(kind, make_env):
    with kind(OnePerProcess, Constant(0), rb.BatchSpec(3, 2), workers=2, schema=SCHEMA) as sampler:
        for start in (0, 3, 6):
            samples = sampler.collect().samples
            assert samples.observation[..., 0].T.tolist() == [[start, start + 1, start + 2]] * 2
            episodes = sampler.evaluate(2, make_env=make_env)
            assert [episode.length for episode in episodes] == [20, 20]
            assert len({*samples.reward[0].tolist(), *(episode.total_reward / 20 for episode in episodes)}) == 4


class Hundreds(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 200, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.full(1, 100, "f4"), {}

    def step(self, action):
        self.t += 1
        return np.full(1, 100 + self.t, "f4"), 0.0, self.t == 4, False, {}


def normalised():
    return gym.wrappers.NormalizeObservation(Hundreds())


@pytest.mark.parametrize("kind", [rb.SerialSampler, rb.CpuSampler])
@pytest.mark.parametrize(
    "make_env",
    [
        normalised,
        lambda: gym.vector.SyncVectorEnv([normalised]),
        lambda: gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Hundreds])),
    ],
)
def test_evaluation_tells_that_it_lacks_the_running_statistics(kind, make_env):
    with kind(make_env, None, rb.BatchSpec(8, 1)) as sampler:
        sampler.collect()
        with pytest.warns(RuntimeWarning, match="NormalizeObservation starts without the statistics"):
            sampler.evaluate(1)
        sampler.evaluate(1)


def test_evaluation_with_the_statistics_is_not_warned_of():
    def like_training():
        env = normalised()
        env.obs_rms, env.update_running_mean = statistics, False
        return env

    with rb.CpuSampler(normalised, None, rb.BatchSpec(400, 1)) as sampler:
        sampler.collect()
        (statistics,) = sampler.get_attr("obs_rms")
        assert sampler.evaluate(1, make_env=like_training)[0].length == 4


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_tells_that_it_lacks_what_set_attr_gave(kind):
    with build(kind) as sampler:
        sampler.set_attr("length", 5)
        assert sampler.evaluate(1, make_env=lambda: Counting(5))[0].length == 5
        with pytest.warns(RuntimeWarning, match="lack what set_attr gave the training ones: length"):
            assert sampler.evaluate(1)[0].length == 3
        sampler.evaluate(1)


class Slow(Walk):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_thread_waits_for_its_turn(kind):
    with build(kind, Slow) as sampler, build("serial", Walk) as undisturbed:
        answers, done = [], threading.Event()

        def ask():
            while not done.wait(0.001):
                answers.append(len(sampler.get_attr("steps")))

        (thread := threading.Thread(target=ask)).start()
        try:
            while len(answers) < 5 and thread.is_alive():
                assert whole(sampler.collect()) == whole(undisturbed.collect())
        finally:
            done.set()
            thread.join()
        assert len(answers) >= 5 and set(answers) == {3}


@pytest.mark.parametrize("kind", KINDS)
def test_a_signal_handler_is_refused_a_state_in_mid_rollout(kind):
    refusals = []

    def save(*_):
        with pytest.raises(rb.RLBuffersError, match="middle of another call") as caught:
            sampler.state_dict()
        refusals.append(caught.type)

    class Signalling(Slow):
        def step(self, action):
            if self.episode == self.steps == 0:
                os.kill(caller, signal.SIGUSR1)
            return super().step(action)

    caller, before = os.getpid(), signal.signal(signal.SIGUSR1, save)
    try:
        with build(kind, Signalling, T=20, B=1) as sampler, build("serial", Walk, T=20, B=1) as undisturbed:
            assert whole(sampler.collect()) == whole(undisturbed.collect())
            assert refusals and sampler.state_dict()["index"] == 1
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_policy_in_the_caller_may_read_its_environments():
    def policy(step):
        return np.array(sampler.get_attr("steps"), np.float32)

    with build("serial", policy=None, T=3, B=1) as sampler:
        sampler.set_policy(policy)
        assert sampler.collect().samples.action[:, 0].tolist() == [0, 1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="only there do workers start from a helper")
def test_the_variable_that_torch_sets_for_its_first_optimizer_costs_no_second_helper(monkeypatch, tmp_path):
    def helper_of(sampler):
        return psutil.Process(sampler.call("worker_id")[0]).ppid()

    class Telling(gym.Wrapper):
        def worker_id(self):
            return os.getpid()

    def sampler():
        return rb.CpuSampler(lambda: Telling(gym.make("CartPole-v1")), None, rb.BatchSpec(2, 1), workers=1)

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    with sampler() as first:
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        with sampler() as second:
            assert helper_of(second) == helper_of(first)
        monkeypatch.setenv("TORCH_SHOW_CPP_STACKTRACES", "0")
        with sampler() as third:
            assert helper_of(third) != helper_of(first)
