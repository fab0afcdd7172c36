"""`GpuSampler(min_batch=)`. The tests that run under every sampler of the kit include one with it."""

import time

import numpy as np
import pytest

import rlbuffers as rb
from tests.sampling.kit import NUMBER, Walk, build, remembering, whole

pytestmark = pytest.mark.usefixtures("nothing_is_left")


class Uneven(Walk):
    def step(self, action):
        time.sleep(0.004 * (self.rng.random() < 0.2))
        return super().step(action)


@pytest.mark.parametrize(("min_batch", "groups"), [(1, 1), (3, 1), (2, 2), (100, 1)])
def test_the_bytes_are_those_of_a_serial_sampler(min_batch, groups):
    def rollouts(kind, **options):
        with build(kind, Uneven, remembering, T=9, B=7, schema={"state": NUMBER}, **options) as sampler:
            collected = [whole(sampler.collect()), whole(sampler.collect()), sampler.evaluate(9)]
            return [*collected, whole(next(sampler.stream()))]

    assert rollouts("gpu-ready", min_batch=min_batch, groups=groups) == rollouts("serial")


class Waiting(Walk):
    """Takes no step before a file exists."""

    def __init__(self, path):
        self.path = path

    def step(self, action):
        while not self.path.exists():
            time.sleep(0.002)
        return super().step(action)


@pytest.mark.parametrize("min_batch", [1, 2])
def test_the_others_finish_while_one_environment_is_stuck(min_batch, tmp_path):
    batches = []

    def policy(step):
        batches.append(step.env_id.tolist())
        if sum(b != 0 for batch in batches for b in batch) >= 9:  # all their steps, but for one that may be left over
            (tmp_path / "go").touch()
        return np.zeros(len(step.first))

    make_env = [lambda: Waiting(tmp_path / "go"), Walk, Walk]
    with build("gpu-ready", make_env, policy, T=5, schema={"policy_info": {}}, min_batch=min_batch) as sampler:
        sampler.collect()
    assert sorted(b for batch in batches for b in batch) == [0] * 5 + [1] * 5 + [2] * 5
    assert min(map(len, batches[:4])) >= min_batch


def test_a_bad_action_names_its_environment():
    with (
        build(
            "gpu-ready", Walk, lambda step: np.where(step.env_id == 2, 1e300, 0), schema={"policy_info": {}}
        ) as sampler,
        pytest.raises(rb.SchemaError, match="env 2"),
    ):
        sampler.collect()


@pytest.mark.parametrize(("options", "words"), [({"cuda_graph": True}, "one size"), ({"min_batch": 0}, "min_batch")])
def test_refusals(options, words):
    with pytest.raises(rb.ConfigError, match=words):
        build("gpu-ready", **options)
