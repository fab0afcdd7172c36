"""`rollout.times`, against sleeps. A sleep never ends early, so only lower bounds are asserted."""

import time

import pytest

from tests.sampling.kit import SAMPLERS, Counting, build, uniform

NAP, T = 0.01, 4


class Slow(Counting):
    def step(self, action):
        time.sleep(NAP)
        return super().step(action)


def slow_policy(step):
    time.sleep(NAP)
    return uniform(step)


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("part", ["environments", "policy"])
def test_a_sleep_is_counted_where_it_happens(kind, part):
    make_env, policy = (Slow, uniform) if part == "environments" else (Counting, slow_policy)
    with build(kind, make_env, policy, T=T, B=6) as sampler:
        least = T * NAP * (6 / max(sampler.workers, 1) if part == "environments" else 1)
        began = time.perf_counter()
        times = sampler.collect().times
        assert least <= getattr(times, part) <= time.perf_counter() - began
        assert min(times) >= 0 and times._fields == ("environments", "policy", "waiting")
        assert getattr(next(sampler.stream()).copy().times, part) >= least


def test_a_worker_waits_for_a_slower_one():
    with build("cpu2", [Slow, Counting], T=T, B=2) as sampler:
        began = time.perf_counter()
        times = sampler.collect().times
        assert T * NAP <= sum(times) <= time.perf_counter() - began and times.waiting > 0
