"""A `TensorSampler` gives what a `SerialSampler` gives over single environments."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

import rlbuffers as rb
from rlbuffers.core.tree import leaves, tree_map
from tests.sampling.tensor.simulators import (
    SCHEMA,
    Brax,
    Gymnax,
    IsaacLab,
    ManiSkill,
    Policy,
    Walks,
    assert_same,
    plain_sampler,
    sampler_for,
)

CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
)


def everything(rollout, device="cpu"):
    value_fn = Policy().value
    value = value_fn(rb.to_torch(rollout.inputs(), device))
    return {
        "samples": rollout.samples,
        "inputs": rollout.inputs(),
        "next_observation": rollout.next_observation(),
        "finals": rollout.final_observations(),
        "bootstrap": rollout.bootstrap_observation,
        "next_values": rollout.next_values(value, value_fn),
        "flags": [rollout.mask, rollout.lost, rollout.group],
        "episodes": np.array(rollout.episodes),
        "index": rollout.index,
    }


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("T", [1, 7])
@pytest.mark.parametrize("kind", [Walks, Gymnax, ManiSkill, IsaacLab])
def test_the_bytes_are_those_of_single_environments(kind, T, device):
    with (
        sampler_for(kind, T, device=device, clip_actions=True) as sampler,
        plain_sampler(T, clip_actions=True) as plain,
    ):
        assert sampler.schema == plain.schema
        ends = set()
        for turn in range(8):
            if turn in (5, 7):
                sampler.reset(None if turn == 5 else 3)
                plain.reset(None if turn == 5 else 3)
            rollout, expected = sampler.collect(), everything(plain.collect())
            assert {leaf.device.type for leaf in leaves(rollout.samples)} == {device}
            assert_same(everything(rollout, device), expected)
            assert_same(everything(rollout.numpy(), device), expected)
            ends |= {name for name in ("terminated", "truncated") if rollout.samples[name].any()}
        assert len(ends) == 2


def test_episodes_run_on_through_long_rollouts():
    with sampler_for(Gymnax, 260, 2, policy=None) as sampler, plain_sampler(260, 2, policy=None) as plain:
        for _ in range(2):
            np.testing.assert_allclose(sampler.collect().episodes, plain.collect().episodes, atol=1e-4)


def test_random_actions_are_those_of_single_environments():
    with sampler_for(Gymnax, policy=None) as sampler, plain_sampler(policy=None) as plain:
        np.testing.assert_allclose(sampler.collect().samples.action, plain.collect().samples.action, atol=1e-6)
    with sampler_for(Gymnax) as sampler:
        sampler.collect()
        sampler.set_policy(None)
        samples = sampler.collect().samples
        assert not samples.policy_info.value.any() and not samples.state.sum[1:].any()


def test_nested_actions_come_in_the_form_of_their_space_and_within_it():
    boxes = spaces.Box(np.float32([-np.inf, 2, -np.inf, 5]), np.float32([np.inf, np.inf, -3, 6])), spaces.Box(-1, 1, ())
    counts = {"one": spaces.Discrete(3, start=-1), "many": spaces.MultiDiscrete([2, 5]), "bits": spaces.MultiBinary(2)}
    space, taken = spaces.Dict({**counts, "boxes": spaces.Tuple(boxes)}), []

    class Nested(Gymnax):
        single_action_space = space

        def step(self, action):
            taken.extend(tree_map(lambda leaf, b=b: leaf[b].numpy(), action) for b in range(6))
            return super().step(torch.zeros(6, 2))

    with sampler_for(Nested, 10, policy=None, clip_actions=True) as sampler:
        actions = sampler.collect().samples.action
        assert set(actions.one.flatten().tolist()) == {-1, 0, 1} and actions.boxes.item0.isfinite().all()
        sampler.set_policy(lambda step: rb.Decision(actions[0]._replace(boxes=outside), state=step.state))
        outside = torch.zeros(6, 4), torch.full((6,), 9.0)
        assert (sampler.collect().samples.action.boxes.item1 == 9).all()
    assert len(taken) == 120 and all(action in space for action in taken)


def test_lost_observations():
    with sampler_for(Brax, 12) as sampler, plain_sampler(12) as plain:
        rollout, whole = sampler.collect(), plain.collect()
    samples = rollout.samples
    assert_same(samples, whole.samples)
    assert rollout.episodes == whole.episodes
    ended, lost = samples.terminated | samples.truncated, samples.truncated & ~samples.terminated
    assert lost.any() and (samples.terminated & samples.truncated).any()
    for each in (rollout, rollout.copy(), rollout.numpy()):
        got, expected = rb.to_torch(everything(each)), rb.to_torch(everything(whole))
        assert_same(each.lost, lost)
        assert_same(got["next_observation"][ended], samples.observation[ended])
        assert_same(got["next_values"][lost], samples.policy_info.value[lost])
        for name in ("next_observation", "next_values"):
            assert_same(got[name][~ended], expected[name][~ended])


@pytest.mark.parametrize("kind", [Walks, Gymnax, Brax])
@pytest.mark.parametrize("policy", [Policy, None])
def test_from_collection_to_minibatches_with_no_values_to_read(kind, policy):
    with sampler_for(kind, device="meta", policy=policy, clip_actions=True) as sampler:
        sampler.collect()
        rollout = sampler.collect()
    samples, value = rollout.samples, Policy().value(rollout.inputs())
    arrays = samples.reward, value, rollout.next_values(value, Policy().value), samples.terminated, samples.truncated
    tree = [samples, rollout.next_observation(), rb.gae(*arrays, mask=rollout.mask), rb.vtrace(*arrays, value)]
    batches = list(rb.minibatches(tree, 16))
    assert [len(batch[0].reward) for batch in batches] == [16, 14]
    assert all(leaf.is_meta for leaf in leaves(batches))


class Waits(TorchDispatchMode):
    """Counts the operations that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", [Walks, Gymnax, Brax])
def test_the_checks_wait_as_often_for_a_long_rollout_as_for_a_short_one(kind):
    counts = []
    for T in (1, 20):
        with sampler_for(kind, T) as sampler, Waits() as waits:
            sampler.collect()
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1] <= 4


@pytest.mark.parametrize("device", [CUDA])
def test_no_step_waits_for_a_gpu(device):
    class Strict(Gymnax):
        def step(self, action):
            torch.cuda.set_sync_debug_mode("error" if self.steps < 19 else "default")
            return super().step(action)

    try:
        with sampler_for(Strict, 20, device=device, clip_actions=True) as sampler:
            assert sampler.collect().episodes
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_rollout_expires_and_a_copy_does_not():
    with sampler_for(Gymnax) as sampler:
        rollout = sampler.collect()
        kept, expected = rollout.copy(), pickle.loads(pickle.dumps(everything(rollout)))
        others = [kept, pickle.loads(pickle.dumps(rollout)), rollout.numpy()]
        stale, own = (rb.minibatches({"reward": each.samples.reward[1:]}, 4) for each in (rollout, kept))
        sampler.reset()
        assert_same(everything(rollout), expected)
        assert (sampler.collect().policy_version, rollout.source) == (1, sampler.source)
    for use in (lambda: rollout.samples, lambda: rollout.episodes, rollout.inputs, lambda: next(stale)):
        with pytest.raises(rb.RLBuffersError, match="Rollout 0 is gone"):
            use()
    assert len(list(own)) == 6
    for other in others:
        assert_same(everything(other), expected)


def test_writing_to_a_rollout_reaches_neither_its_episodes_nor_later_collection():
    with sampler_for(Gymnax) as sampler, plain_sampler() as plain:
        for _ in range(3):
            rollout, expected = sampler.collect(), plain.collect()
            assert_same(rollout.samples, expected.samples)
            for leaf in leaves([rollout.samples, rollout.bootstrap_observation]):
                leaf.zero_()
            assert rollout.episodes == expected.episodes


def test_every_way_of_reading_a_step_gives_empty_previous_actions_at_a_start():
    seen = []

    def policy(step):
        rebuilt = [step[:], step._replace(state=None), _pytree.tree_map_only(torch.Tensor, torch.clone, step)]
        rebuilt += [rb.to_torch(step), pickle.loads(pickle.dumps(step))]
        ways = [step.prev_action, step["prev_action"], step.get(1), [*step][1], step._asdict()["prev_action"]]
        seen.append(torch.stack(ways + [each.prev_action for each in rebuilt]))
        return torch.ones(6, 2)

    with sampler_for(Gymnax, policy=lambda: policy, schema={"policy_info": {}}) as sampler:
        first = sampler.collect().samples.first
    assert first[1:].any() and (torch.stack(seen) == ~first[:, None, :, None]).all()


@pytest.mark.slow
def test_a_compiled_policy():
    def policy(step):
        return step.prev_action / 2 + step.prev_reward[:, None] / 8 + step.observation.place / 4 + 0.25

    rollouts = []
    for each in (policy, torch.compile(policy, backend="eager", fullgraph=True)):
        with sampler_for(Gymnax, 20, policy=lambda each=each: each, schema={}) as sampler:
            rollouts.append(sampler.collect().samples)
    assert_same(*rollouts)


def test_learning_from_a_rollout_that_was_collected_in_inference_mode():
    layer = torch.nn.Linear(2, 2)
    with torch.inference_mode():
        sampler = sampler_for(Gymnax, policy=lambda: lambda step: layer(step.observation.place), schema={})
        samples = sampler.collect().samples
    layer(samples.observation.place).sum().backward()
    assert not samples.action.requires_grad and layer.weight.grad.any()


def test_a_log_and_a_replay_take_a_rollout(tmp_path):
    found = []
    for name, sampler in (("tensors", sampler_for(ManiSkill)), ("plain", plain_sampler())):
        replay = rb.Replay(sampler.schema, 100, seed=0)
        with sampler, rb.RunLog(tmp_path / name) as log:
            for _ in range(3):
                replay.extend(rollout := sampler.collect())
                log.add(rollout)
            row = log.write({})
        found.append([replay.sample(64).data, {key: row[key] for key in row if key.startswith(("Return", "Length"))}])
        assert row["Diagnostics/CumSteps"] == 90 and found[-1][1]
    assert_same(*found)


def test_a_replay_never_draws_a_lost_successor():
    with sampler_for(Brax, 12) as sampler:
        replay = rb.Replay(sampler.schema, 100, seed=0)
        keys = replay.extend(rollout := sampler.collect())
    drawn = replay.sample(2000)
    assert rollout.lost.any() and set(drawn.keys.tolist()) == set(keys[~rollout.lost.numpy()].tolist())
    assert_same(drawn.data.next_observation.clock, drawn.data.observation.clock + ~drawn.data.terminated)


class TwoObjectives(Gymnax):
    reward_space = Gymnax.single_action_space

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, torch.stack([reward, torch.ones_like(reward)], 1), *rest


@pytest.mark.parametrize("schema", [{}, {"reward": rb.Array((2,))}])
def test_vector_rewards(schema):
    with sampler_for(TwoObjectives, policy=None, schema=schema) as sampler, sampler_for(Gymnax, policy=None) as plain:
        for _ in range(3):
            rollout, expected = sampler.collect(), plain.collect()
            assert rollout.samples.reward.shape == rollout.inputs().prev_reward.shape == (5, 6, 2)
            assert_same(rollout.inputs().prev_reward[..., 0], expected.inputs().prev_reward)
            totals = [episode.total_reward.tolist() for episode in rollout.episodes]
            assert totals == [[episode.total_reward, episode.length] for episode in expected.episodes]
    next_value = rollout.next_values(rollout.inputs().prev_reward, lambda step: step.prev_reward)
    assert_same(next_value, rollout.samples.reward)


@pytest.mark.parametrize("kind", [Walks, ManiSkill])
def test_observe_makes_final_observations_too(kind):
    def observe(observation, info):
        return observation["place"] * 2 + info.get("clock", 0 * observation["clock"])[:, None]

    with sampler_for(kind, 9, policy=None, observe=observe) as sampler, sampler_for(kind, 9, policy=None) as plain:
        assert sampler.schema["observation"] == rb.Array((2,))
        rollout, expected = sampler.collect(), plain.collect()
    for got, raw in [
        (rollout.samples.observation, expected.samples.observation),
        (rollout.next_observation(), expected.next_observation()),
    ]:
        assert_same(got, raw.place * 2 + raw.clock[..., None])


def test_padded_fields_are_padded_whatever_their_padding_held(tmp_path):
    def observe(observation, _):
        places = torch.arange(7, dtype=torch.float64).expand(6, 7)
        return rb.Padded(places.where(places < observation["clock"][:, None], torch.nan), observation["clock"])

    schema = {**SCHEMA, "state": None, "observation": rb.Ragged((8,), "int16", pad=-1)}
    with sampler_for(Gymnax, 9, policy=None, observe=observe, schema=schema) as sampler:
        rollout = sampler.collect()
    clock = rollout.samples.env_info.clock[..., None]
    assert_same(rollout.next_observation().values, torch.arange(8).where(torch.arange(8) < clock, -1).short())
    assert rb.unpad(rollout.numpy().samples.observation[2, 3]).tolist() == [0, 1]
    with rb.RunLog(tmp_path) as log:
        log.add(rollout)
        assert log.write({})["Fill/observation/Longest"] == clock.max()
