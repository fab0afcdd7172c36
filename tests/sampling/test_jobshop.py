"""A real environment of varying size, against its own padding."""

import numpy as np
import pytest

import rlbuffers as rb
from tests.sampling.kit import KINDS, build

generation = pytest.importorskip("job_shop_lib.generation")
learning = pytest.importorskip("job_shop_lib.reinforcement_learning")


class Shop(learning.MultiJobShopGraphEnv):
    def __init__(self, use_padding=False):
        generator = generation.GeneralInstanceGenerator(num_jobs=(3, 5), num_machines=(2, 3))
        super().__init__(generator, ["duration", "is_scheduled"], use_padding=use_padding)

    def reset(self, seed=None):
        if seed is not None:
            self.first_seed, self.instance_generator.rng = seed, np.random.default_rng(seed)
        return super().reset(seed=seed)


def with_legal_actions(observation, info):
    return {**observation, "legal": [(job, machine) for _, machine, job in info["available_operations_with_ids"]]}


def any_legal_action(step):
    legal = step.observation.legal
    return legal.values[np.arange(len(step.first)), (step.random()[:, 0] * legal.length).astype(int)]


@pytest.mark.parametrize("kind", KINDS)
def test_our_padding_is_job_shop_libs(kind):
    spaces = Shop().observation_space
    fields = {key: rb.Ragged(space.shape, space.dtype, pad=-1) for key, space in spaces.items() if space.dtype != "i1"}
    fields["edge_index"] = rb.Ragged(spaces["edge_index"].shape, "int32", axes=(1,), pad=-1)
    fields["removed_nodes"] = rb.Ragged(spaces["removed_nodes"].shape, "bool", pad=True)
    schema = {"observation": {**fields, "legal": rb.Ragged((5, 2), "int64")}, "action": None}
    with build(kind, Shop, any_legal_action, T=45, schema=schema, observe=with_legal_actions) as sampler:
        rollout, seeds = sampler.collect(), sampler.get_attr("first_seed")
    samples, successors = rollout.samples, rollout.next_observation()
    assert len({episode.length for episode in rollout.episodes}) > 1
    for b, seed in enumerate(seeds):
        env = Shop(use_padding=True)
        observation, _ = env.reset(seed)
        for t in range(45):
            for key in fields:
                np.testing.assert_array_equal(samples.observation[key].values[t, b], observation[key], key)
            observation, reward, terminated, _, _ = env.step(tuple(samples.action[t, b]))
            assert (samples.reward[t, b], samples.terminated[t, b]) == (reward, terminated)
            for key in fields:
                np.testing.assert_array_equal(successors[key].values[t, b], observation[key], key)
            if terminated:
                observation, _ = env.reset()
