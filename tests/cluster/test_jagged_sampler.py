"""`RaySampler` over fields with no maximum, against a serial sampler and against what the environments gave."""

import os
import pickle
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.cluster.wire import array_bytes
from rlbuffers.cluster.workers.transfer import Transfer
from rlbuffers.native.twins.heap import USED
from tests.cluster.kit import actor_of
from tests.random_schemas import assert_same
from tests.sampling.games import Odd
from tests.sampling.jagged_kit import Drawing, Growing, drawing_policy, everything, schemas
from tests.sampling.test_episodes import SPEECH, Dialogue, Task, contents, speaking
from tests.sampling.test_jagged_agents import Visitors
from tests.sampling.test_jagged_agents import drawing_policy as agent_policy
from tests.sampling.test_jagged_agents import schemas as agent_schemas


def echo(step):
    values, length = step.observation
    return rb.Decision(rb.Jagged(values.astype(int) % 9, length), {"seen": step.observation})


def many_schemas(seeds):
    """With maxima and without. Each part has a member for each seed."""
    return [
        {name: {f"part{i}": each[name] for i, each in enumerate(form)} for name in form[0]}
        for form in zip(*map(schemas, seeds), strict=True)
    ]


def test_every_part_of_a_rollout_may_have_no_maximum(cluster):
    bounded, schema = many_schemas(range(2))
    for each in (bounded, schema):
        each["policy_info"] = {
            "observation": each["observation"],
            "prev_action": each["action"],
            "state": each["state"],
        }
    arguments = partial(Drawing, bounded), partial(drawing_policy, bounded, schema), rb.BatchSpec(4, 5)
    with (
        rb.SerialSampler(*arguments, schema=bounded, seed=0) as serial,
        rb.RaySampler(*arguments, schema=schema, seed=0, actors=2, workers=1) as sampler,
    ):
        stream, copies = sampler.stream(), []
        for take in (sampler.collect, sampler.collect, *[stream.__next__] * 4):
            copies.append((rollout := take()).copy())
            assert_same(everything(rollout), everything(serial.collect()))
        for b, transitions in enumerate(sampler.get_attr("transitions")):
            columns = [
                (c.samples.observation, c.samples.action, c.next_observation(), c.samples.env_info) for c in copies
            ]
            rows = [tuple(rb.unpad(part[t, b]) for part in parts) for parts in columns for t in range(4)]
            assert_same(rows, transitions[: len(rows)])
        assert sampler.evaluate(11) == serial.evaluate(11)

        state = pickle.loads(pickle.dumps(sampler.state_dict()))  # which has the rollout ahead
        expected = [everything(serial.collect()) for _ in range(3)]
        assert_same([everything(next(stream)) for _ in range(3)], expected)
        assert sampler.load_state_dict(state).exact
        stream = sampler.stream()
        assert_same([everything(next(stream)) for _ in range(3)], expected)


@pytest.mark.slow
def test_the_link_and_the_callers_heap_follow_the_data_through_restarts(cluster, monkeypatch):
    received, unpack = [], Transfer.unpack
    monkeypatch.setattr(Transfer, "unpack", lambda self, packed: received.append(packed) or unpack(self, packed))
    with rb.RaySampler(Growing, echo, rb.BatchSpec(16, 4), actors=2, workers=2, on_failure="restart") as sampler:
        counts = np.zeros(4, int)
        for level, victim in [(0, None), (3, None), (3, int), (3, actor_of), (3, None)]:
            sampler.set_attr("level", level)
            if victim:
                os.kill(victim(sampler.call("pid")[3]), signal.SIGKILL)
            received.clear()
            rollout = sampler.collect()
            counts[[b for restart in rollout.restarts for b in restart.envs]] = 0
            assert len(rollout.restarts) == {None: 0, int: 1, actor_of: 2}[victim]
            for b, count in enumerate(counts):
                numbers = (count + np.arange(16)).repeat(np.arange(16) % 4 * 10**level)
                np.testing.assert_array_equal(rollout.samples.policy_info.seen[:, b].values, numbers)
                np.testing.assert_array_equal(rollout.samples.action[:, b].values, numbers % 9)
            counts += 16
            if level:
                data = array_bytes(rb.unpad([rollout.samples, rollout.final_observations()]))
                assert 0.9 * data < sampler._collector.storage.heap.cursor[USED] < array_bytes(received) < 1.3 * data


@pytest.mark.filterwarnings("ignore:Env .* steps ahead")
@pytest.mark.slow
def test_agents_and_columns_that_lag_match_a_serial_sampler(cluster):
    def lagging():
        env = gym.vector.SyncVectorEnv([partial(Growing, 2), partial(Growing, 5)])
        env.resets_partially = False
        return env

    bounded, schema = agent_schemas(0)
    schema["policy_info"] = {"seen": rb.PerAgent(schema["observation"], 3)}
    for make_env, policy, given in [
        (partial(Visitors, bounded), partial(agent_policy, bounded["action"], schema["action"]), schema),
        (lagging, echo, {"env_info": {"seen": rb.Ragged(None)}}),
    ]:
        arguments, options = (make_env, policy, rb.BatchSpec(6, 4)), {"schema": given, "seed": 0}
        with (
            rb.SerialSampler(*arguments, **options) as serial,
            rb.RaySampler(*arguments, actors=1, workers=2, **options) as sampler,
        ):
            for _ in range(3):
                assert_same(everything(sampler.collect()), everything(serial.collect()))


class Prices(Task):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, [reward, self.steps], *rest


def test_whole_episodes_games_and_vector_rewards_agree_with_a_serial_sampler(cluster):
    def pair(make_env, policy, **options):
        arguments = make_env, policy, rb.BatchSpec(3, 4)
        remote = rb.RaySampler(*arguments, seed=0, actors=2, workers=1, **options)
        return rb.SerialSampler(*arguments, seed=0, **options), remote

    for make_env, policy, options in [
        (Dialogue, speaking, {"schema": SPEECH}),
        (Odd, None, {}),
        (Prices, None, {"schema": {"reward": rb.Array((2,))}}),
    ]:
        serial, sampler = pair(make_env, policy, **options)
        with serial, sampler:
            for take in (lambda each: each.collect_episodes(7, repeats=2), *[lambda each: each.collect()] * 3):
                ours, theirs = (contents(take(each)) for each in (sampler, serial))
                assert ours[0] == theirs[0] and str(ours[1]) == str(theirs[1])
