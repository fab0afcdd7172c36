"""Over random schemas, every sampler gives the same bytes, and they are those of a plain loop."""

import itertools
import random
import time
import zlib
from functools import partial

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.core.tree import leaves
from tests.random_schemas import assert_same, random_schema, random_value
from tests.sampling.kit import NUMBER, SAMPLERS, Counting, as_bytes, build, uniform


def digest(*values):
    return zlib.crc32(repr(values).encode())


class Chaotic:
    """All that it returns depends on its seed and on every action so far."""

    def __init__(self, schema):
        self.schema = schema

    def reset(self, seed=None):
        if seed is not None:
            self.seed, self.rng = seed, np.random.default_rng(seed)
        return random_value(self.schema["observation"], self.rng), {}

    def step(self, action):
        self.rng = rng = np.random.default_rng([digest(action), rng_number(self.rng)])
        info = {"declared": random_value(self.schema["env_info"]["declared"], rng), "undeclared": object()}
        return random_value(self.schema["observation"], rng), rng.normal(), *(rng.random(2) < 0.2), info


def rng_number(rng):
    return int(rng.integers(2**32))


def canonical(schema, value):
    """`value` as it comes back from a buffer."""
    buffer = rb.allocate({"value": schema}, 1)
    buffer[0] = {"value": value}
    return rb.unpad(buffer[0])["value"]


def decide(schema, seen, number):
    rng = np.random.default_rng([digest(seen), int(number * 2**52)])
    return [random_value(schema[name], rng) for name in ("action", "policy_info", "state")]


def seen_in(step, i):
    return [rb.unpad(part[i]) for part in list(step)[:6]]


def policy(schema, padded, step):
    numbers = step.random()[:, 0]
    columns = list(map(list, zip(*(decide(schema, seen_in(step, i), u) for i, u in enumerate(numbers)), strict=True)))
    if padded:
        buffer = rb.allocate((schema["action"], schema["policy_info"], schema["state"]), len(numbers))
        buffer[:] = list(zip(*columns, strict=True))
        columns = list(buffer)
    return rb.Decision(*columns)


def plain_loop(schema, b, seed, numbers):
    """One environment's rows and episodes."""
    env, rows, fit = Chaotic(schema), [], partial(canonical, schema["observation"])
    empty = rb.unpad(rb.allocate((schema["action"], schema["state"]), 1)[0])
    observation, first = env.reset(seed)[0], True
    for number in numbers:
        if first:
            (last_action, state), last_reward, rewards = empty, 0, []
        seen = [fit(observation), last_action, np.float32(last_reward), np.bool_(first), state, np.int64(b)]
        action, info, new_state = decide(schema, seen, number)
        action, new_state = canonical(schema["action"], action), canonical(schema["state"], new_state)
        successor, reward, terminated, truncated, env_info = env.step(action)
        rewards.append(reward)
        sample = {"observation": observation, "action": action, "reward": np.float32(reward), "first": np.bool_(first)}
        sample |= {"terminated": terminated, "truncated": truncated, "state": state, "policy_info": info}
        sample["env_info"] = {"declared": env_info["declared"]}
        first = terminated or truncated
        observation = env.reset()[0] if first else successor
        episode = rb.Episode(b, len(rewards), float(np.cumsum(rewards)[-1])) if first else None
        rows.append({"sample": sample, "seen": seen, "next": successor, "then": observation, "episode": episode})
        last_action, last_reward, state = action, reward, new_state
    return rows


def everything(rollout):
    parts = rollout.samples, rollout.final_observations(), rollout.next_observation(), rollout.inputs()
    return as_bytes([*parts, rollout.bootstrap_observation]), rollout.episodes, rollout.index


@pytest.mark.parametrize("seed", range(14))
def test_samplers_agree_with_each_other_and_with_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    schema = {name: random_schema(rng, 2) for name in ("observation", "action", "state", "policy_info")}
    schema["env_info"] = {"declared": random_schema(rng, 1)}
    T, B = int(rng.choice([1, 3, 5])), int(rng.choice([1, 4, 5, 7]))
    results = {}
    for place, kind in enumerate(SAMPLERS):
        acting = partial(policy, schema, (seed + place) % 3 == 0)
        with build(kind, partial(Chaotic, schema), acting, T, B, schema, seed=seed) as sampler:
            stream = sampler.stream()
            takes = [sampler.collect, stream.__next__, stream.__next__, sampler.collect]
            results[kind], rollouts = [], []
            for take in np.roll(takes, place):
                results[kind].append(everything(rollout := take()))
                rollouts.append(rollout.copy())
                for leaf in leaves(rollout.samples):
                    leaf[...] = 1  # which must not show in later rollouts, even in their padding
            seeds = sampler.get_attr("seed")
        assert [everything(rollout) for rollout in rollouts] == results[kind] == results["serial"], kind

    numbers = np.concatenate([rollout.inputs().random()[..., 0] for rollout in rollouts])
    columns = [plain_loop(schema, b, seeds[b], numbers[:, b]) for b in range(B)]
    for index, rollout in enumerate(rollouts):
        rows = {(t, b): columns[b][index * T + t] for t in range(T) for b in range(B)}
        ended = [place for place, row in rows.items() if row["episode"]]
        inputs, successors, finals = rollout.inputs(), rollout.next_observation(), rollout.final_observations()
        for (t, b), row in rows.items():
            assert_same(rb.unpad(rollout.samples[t, b]), row["sample"])
            assert_same(seen_in(inputs[t], b), row["seen"])
            assert_same(rb.unpad(successors[t, b]), row["next"])
        assert list(zip(finals.t, finals.b, strict=True)) == ended
        for i, place in enumerate(ended):
            assert_same(rb.unpad(finals.observation[i]), rows[place]["next"])
        for b in range(B):
            assert_same(rb.unpad(rollout.bootstrap_observation[b]), rows[T - 1, b]["then"])
        assert rollout.episodes == [rows[place]["episode"] for place in ended]


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_actions_are_the_same_under_every_sampler(seed):
    rng = np.random.default_rng(seed)
    schema = {"observation": random_schema(rng, 1), "action": random_schema(rng), "env_info": {"declared": None}}
    results = []
    for kind in ("serial", "cpu3", "gpu-groups"):
        with build(kind, partial(Chaotic, schema), None, 4, 5, schema) as sampler:
            results.append([everything(sampler.collect()) for _ in range(2)])
    assert results[0] == results[1] == results[2]


def dawdle():
    """Mostly nothing, and sometimes long enough that whoever waits goes to sleep."""
    if random.random() < 0.01:
        time.sleep(random.choice([0, 0.001, 0.004]))


def test_uneven_timing_changes_nothing():
    class Dawdling(Counting):
        def step(self, action):
            dawdle()
            return super().step(action)

    def remembering(step):
        dawdle()
        return rb.Decision(uniform(step) + step.state, state=step.observation[:, 2] / 2 + step.prev_reward)

    make, results = [partial(Dawdling, n) for n in (1, 2, 3, 7, 11, 40, 99)], []
    for kind in SAMPLERS:
        with build(kind, make, remembering, 25, 7, {"state": NUMBER}) as sampler:
            results.append([everything(rollout) for rollout in itertools.islice(sampler.stream(), 40)])
        assert results[-1] == results[0], kind
