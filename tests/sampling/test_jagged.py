"""Fields with no maximum under every sampler, against the same samplers with maxima and against plain lists."""

import os
import pickle
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.buffers import arena
from tests.random_schemas import assert_same
from tests.sampling.jagged_kit import Drawing, Growing, drawing_policy, everything, schemas
from tests.sampling.kit import KINDS, SAMPLERS

pytestmark = pytest.mark.usefixtures("nothing_is_left")
PARTS = ("observation", "action", "state", "policy_info", "env_info")


def drawing(kind, bounded, schema, T=4):
    policy = partial(drawing_policy, bounded, schema)
    return SAMPLERS[kind](partial(Drawing, bounded), policy, rb.BatchSpec(T, 3), schema=schema, seed=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(12))
def test_rollouts_hold_what_they_hold_with_maxima(kind, seed):
    bounded, schema = schemas(seed)
    with drawing("serial", bounded, bounded) as model, drawing(kind, bounded, schema) as sampler:
        stream, copies, expected = sampler.stream(), [], []
        for take in (sampler.collect, sampler.collect, stream.__next__, stream.__next__, stream.__next__):
            rollout, wanted = take(), everything(model.collect())
            assert_same(everything(rollout), wanted)
            copies.append(pickle.loads(pickle.dumps(rollout)) if len(copies) % 2 else rollout.copy())
            expected.append(wanted)
        assert_same([everything(copy) for copy in copies], expected)
        for b, transitions in enumerate(sampler.get_attr("transitions")):
            columns = [
                (c.samples.observation, c.samples.action, c.next_observation(), c.samples.env_info) for c in copies
            ]
            rows = [tuple(rb.unpad(part[t, b]) for part in parts) for parts in columns for t in range(4)]
            assert_same(rows, transitions[:20])
        assert sampler.evaluate(4) == model.evaluate(4)


@pytest.mark.parametrize("in_a_stream", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_state_loads_with_or_without_maxima(seed, in_a_stream):
    bounded, schema = schemas(seed)
    for saved, loaded in ((schema, schema), (bounded, schema), (schema, bounded)):
        with drawing("serial", bounded, saved) as saver, drawing("cpu2", bounded, loaded) as loader:
            take, go_on = (each.stream().__next__ if in_a_stream else each.collect for each in (saver, loader))
            take()
            state = saver.state_dict()
            assert state["version"] == (1 if saved is bounded else 2)
            assert loader.load_state_dict(pickle.loads(pickle.dumps(state))).exact
            for _ in range(2):
                assert_same(everything(go_on()), everything(take()))


class Echo(torch.nn.Module):
    def forward(self, step):
        assert isinstance(step.observation, rb.Jagged) and isinstance(step.prev_action.values, torch.Tensor)
        values, length = step.observation
        return rb.Decision(rb.Jagged(values.long() % 9, length), {"seen": step.observation})


@pytest.mark.parametrize("memfd", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_curriculum_grows_with_no_setting(kind, memfd, monkeypatch):
    monkeypatch.setattr(arena, "USE_MEMFD", memfd)
    with SAMPLERS[kind](Growing, Echo(), rb.BatchSpec(4, 3)) as sampler:
        assert sampler.schema["policy_info"] == {"seen": rb.Sequence(rb.Array(), stack=True)}
        for level in range(6):
            sampler.set_attr("level", level)
            samples = sampler.collect().samples
            sizes, numbers = np.arange(4) * 10**level, 4 * level + np.arange(4)
            assert samples.reward[:, 1].tolist() == sizes.tolist()
            for seen in (samples.observation, samples.policy_info.seen):
                np.testing.assert_array_equal(seen[:, 2].values, numbers.repeat(sizes))
            np.testing.assert_array_equal(samples.action[:, 0].values, numbers.repeat(sizes) % 9)
        last = sampler.collect()
    assert last.samples.observation.values.shape == (3 * 6 * 10**5,)


@pytest.mark.parametrize("kind", KINDS)
def test_entries_that_were_not_gathered_expire_with_their_rollout(kind):
    with SAMPLERS[kind](Growing, None, rb.BatchSpec(4, 2)) as sampler:
        rollout = sampler.collect()
        late, read, kept = (
            rollout.samples.observation[1:],
            rollout.samples.observation[:, 0],
            rollout.bootstrap_observation,
        )
        copied = late.copy()
        assert not read.values.flags.writeable
        sampler.collect()
        with pytest.raises(rb.RLBuffersError, match=r"observation are gone.*\.copy\(\)"):
            _ = late.values
        assert read.values.tolist() == read[1:].values.tolist() == copied[:, 1].values.tolist() == [1, 2, 2, 3, 3, 3]
        assert kept.length.tolist() == [0, 0] and "length" in repr(late)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("field", [rb.Ragged(None), rb.Ragged(3)])
def test_a_last_observation_may_be_none(kind, field):
    with SAMPLERS[kind](
        partial(Growing, last=False), None, rb.BatchSpec(4, 2), schema={"observation": field}
    ) as sampler:
        assert sampler.collect().next_observation().length[:, 0].tolist() == [1, 2, 0, 0]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled", "lagging"])
def test_a_vector_environments_last_observation_may_be_none(mode):
    singles = [partial(Growing, length, last=False) for length in (2, 3)]
    env = gym.vector.SyncVectorEnv(singles, autoreset_mode="NextStep" if mode == "lagging" else mode)
    env.resets_partially = mode != "lagging"
    with rb.SerialSampler(singles, Echo(), (6, 2)) as model, rb.SerialSampler(env, Echo(), (6, 2)) as sampler:
        assert_same(everything(sampler.collect())[:3], everything(model.collect())[:3])


def test_a_step_that_the_policy_kept_and_read_later_does_not_spoil_the_next():
    kept = []

    def policy(step):
        kept.append(step.observation)
        return rb.Jagged(step.observation.values.astype(int) % 9, step.observation.length)

    with rb.SerialSampler(Growing, policy, rb.BatchSpec(3, 2), sync="live") as sampler:
        for _ in range(3):
            samples = sampler.collect().samples
            assert samples.action.values.tolist() == (samples.observation.values % 9).tolist()
            assert kept[-1].values.tolist() == samples.observation[-1].values.tolist()


def test_next_values_see_jagged_steps():
    with rb.SerialSampler(Growing, Echo(), rb.BatchSpec(6, 2)) as sampler:
        rollout = sampler.collect()
        values = rollout.next_values(rollout.samples.observation.length, lambda step: step.observation.length)
        assert values.tolist() == rollout.next_observation().length.tolist()


@pytest.mark.parametrize("kind", ["cpu2", "gpu-groups"])
def test_a_replaced_worker_takes_its_part_of_the_heap_over(kind):
    with SAMPLERS[kind](Growing, Echo(), rb.BatchSpec(4, 4), on_failure="restart") as sampler:
        sampler.set_attr("level", 3)
        sampler.collect()
        os.kill(sampler.call("pid")[3], signal.SIGKILL)
        rollout = sampler.collect()
        (restart,) = rollout.restarts
        for b in range(4):
            numbers = (np.arange(4) + 4 * (b not in restart.envs)).repeat(np.arange(4) * 1000)
            np.testing.assert_array_equal(rollout.samples.policy_info.seen[:, b].values, numbers)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "lagging"])
def test_vector_environments_give_what_single_ones_do(kind, mode):
    singles = [partial(Growing, length) for length in (2, 3, 7, 50)]

    def vector(half):
        env = gym.vector.SyncVectorEnv(half, autoreset_mode="NextStep" if mode == "lagging" else mode)
        env.resets_partially = mode != "lagging"
        return env

    spec, policy, schema = rb.BatchSpec(8, 4), Echo(), {"env_info": {"seen": rb.Ragged(None)}}
    with (
        rb.SerialSampler(singles, policy, spec, schema=schema) as model,
        SAMPLERS[kind](
            [partial(vector, singles[:2]), partial(vector, singles[2:])], policy, spec, schema=schema
        ) as sampler,
    ):
        for _ in range(2):
            assert_same(everything(sampler.collect())[:3], everything(model.collect())[:3])


def test_a_cuda_graph_is_refused():
    with pytest.raises(rb.ConfigError, match="CUDA graph needs fixed shapes, but observation has no maximum"):
        SAMPLERS["gpu"](Growing, Echo(), rb.BatchSpec(2, 2), cuda_graph=True)


def test_a_state_does_not_load_into_maxima_that_are_too_small():
    with (
        rb.SerialSampler(Growing, None, rb.BatchSpec(3, 2)) as saver,
        rb.SerialSampler(Growing, None, rb.BatchSpec(3, 2), maxima={"max_length": 2, "overflow": "crop"}) as loader,
    ):
        saver.collect()
        with pytest.raises(rb.ConfigError, match="A maximum may be larger"):
            loader.load_state_dict(saver.state_dict())


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_module_on_the_gpu_takes_and_gives_jagged_rows():
    with (
        rb.SerialSampler(Growing, Echo(), rb.BatchSpec(6, 4), seed=0) as model,
        rb.GpuSampler(Growing, Echo(), rb.BatchSpec(6, 4), seed=0, device="cuda", groups=2) as sampler,
    ):
        for _ in range(3):
            assert_same(everything(sampler.collect()), everything(model.collect()))
