"""Fields with no maximum at the bridges to other libraries."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlbuffers as rb
from rlbuffers.core.tree import tree_map
from rlbuffers.interop import rlpyt
from rlbuffers.interop.vector.observations import ObservationBatch
from tests.interop import vector_kit
from tests.interop.vector_kit import FORK, Sampled, nothing_is_left  # noqa: F401
from tests.random_schemas import assert_same, random_schema, random_value, without_maxima

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")
NUMBERS = spaces.Sequence(spaces.Discrete(9), stack=True)


def schemas(seed):
    """With maxima, and with few."""
    rng = np.random.default_rng(seed)
    bounded = {"value": random_schema(rng), "text": rb.Text(4)}
    return bounded, {"value": without_maxima(bounded["value"], rng), "text": rb.Text()}


class Drawing(gym.Env):
    """Draws its observations from a schema, and shows the latest in `seen`."""

    observation_space, action_space = spaces.Space(), spaces.Discrete(2)

    def __init__(self, schema):
        self.schema = schema

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = random_value(self.schema, self.np_random)
        return self.seen, {}

    def step(self, action):
        return self.reset()[0], 0.0, self.np_random.random() < 0.3, False, {}


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize("seed", range(9))
def test_a_vector_env_gives_what_its_environments_did(seed):
    (bounded, schema), mode = schemas(seed), list(AutoresetMode)[seed % 3]
    options = {"schema": {"observation": schema}, "autoreset_mode": mode, "copy": seed % 4 > 0, **FORK}
    with rb.VectorEnv([partial(Drawing, bounded)] * 5, workers=3, padded=True, **options) as envs:
        kept = []

        def check(observations, ids=range(5)):
            expected = [envs.get_attr("seen")[b] for b in ids]
            assert isinstance(observations.text, rb.Jagged)
            assert_same(rb.unpad(observations), expected)
            kept.append((observations, expected) if envs.copy else (observations.text, [e["text"] for e in expected]))

        check(envs.reset(seed=seed)[0])
        for _ in range(4):
            observations, _, ended, _, _ = envs.step(np.zeros(5, int))
            check(observations)
            if ended.any() and mode is AutoresetMode.DISABLED:
                check(envs.reset(options={"reset_mask": ended})[0])
        envs.send(np.zeros(5, int))
        for _ in range(3):
            ready = envs.recv()
            check(ready.observations, ready.env_ids)
    for observations, expected in kept:
        assert_same(rb.unpad(observations), expected)


def test_spaces_need_no_maxima_and_may_have_some():
    graph = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))
    env_fns = [lambda: Sampled(pickle.loads(pickle.dumps(graph)))] * 3
    for maxima, kind in ((None, rb.Jagged), ({"max_nodes": 10}, rb.Padded)):
        theirs = SyncVectorEnv(env_fns)
        with rb.VectorEnv(env_fns, workers=2, padded=True, maxima=maxima, **FORK) as ours:
            pairs = [(ours.reset(seed=0), theirs.reset(seed=0))]
            pairs += [(ours.step([0] * 3), theirs.step([0] * 3)) for _ in range(5)]
        for (batch, *_), (graphs, *_) in pairs:
            assert (type(batch.nodes), type(batch.links)) == (kind, rb.Jagged)
            assert_same(rb.unpad(batch), rb.unpad(rb.collate(ours.schema["observation"], graphs)))


class Lengthening(gym.Env):
    """Observes as many numbers as its action's first, and nothing after an empty action."""

    observation_space, action_space = NUMBERS, spaces.Dict(sizes=spaces.Sequence(spaces.Discrete(10**6), stack=True))

    def reset(self, *, seed=None, options=None):
        return np.zeros(0, np.int64), {}

    def step(self, action):
        return np.arange(action["sizes"][:1].sum()) % 9, 0.0, False, False, {}


def test_rows_grow_in_shared_memory_that_is_reused(monkeypatch):
    monkeypatch.setattr("rlbuffers.interop.vector.recorder.pickle_result", None)  # in the forked workers too
    with rb.VectorEnv(Lengthening, num_envs=3, workers=2, padded=True, **FORK) as envs:
        envs.reset()
        for size in (1, 1000, *[100_000] * 20, 5):
            sizes = rb.Jagged(torch.tensor([size, 7, 7, 3]), [3, 0, 1])
            observations = envs.step({"sizes": sizes})[0]
            assert observations.length.tolist() == [size, 0, 3]
            np.testing.assert_array_equal(observations.values, np.r_[np.arange(size) % 9, 0, 1, 2])
        assert sum(map(len, envs._pool._buffers.observations.heap.segments())) < 3 * 800_000


def test_a_jagged_batch_of_actions_is_not_taken_for_two_actions():
    actions = rb.Jagged(np.array([1, 2, 3]), [3, 0])
    with rb.VectorEnv([partial(Sampled, spaces.Discrete(2), NUMBERS)] * 2, **FORK) as envs:
        envs.reset(seed=0)
        vector_kit.assert_same(list(envs.step(actions)[4]["action"]), [[np.array([1, 2, 3])], [np.zeros(0, int)]])
        with pytest.raises(rb.SchemaError, match="action"):
            envs.step(actions[:1])
    with rb.VectorEnv("CartPole-v1", num_envs=2, **FORK) as envs, pytest.raises(rb.SchemaError, match="action"):
        envs.reset()
        envs.step(actions)


def test_stable_baselines_refuses_jagged_actions():
    sb3 = pytest.importorskip("rlbuffers.interop.sb3", exc_type=ImportError)
    with sb3.VecEnv([partial(Sampled, spaces.Discrete(2), NUMBERS)] * 2, **FORK) as envs:
        envs.reset()
        with pytest.raises(rb.SchemaError, match=r"got a Jagged.*rb\.unpad"):
            envs.step(actions := rb.Jagged(np.array([1, 2, 3]), [3, 0]))
        assert [info["action"][0].tolist() for info in envs.step(rb.unpad(actions))[3]] == [[1, 2, 3], []]


def test_without_padded_only_a_maximum_has_values_checked():
    write, unshared = ObservationBatch(NUMBERS, None, {"overflow": "crop"}, False, 1, 1).writer({})
    write(0, "no numbers")
    assert unshared == [["no numbers"]]


def test_rlpyts_buffers_refuse_a_jagged():
    example = rlpyt.namedarraytuple("Observation", "nodes")(rb.Jagged(np.zeros(3), [3]))
    with pytest.raises(TypeError, match=r"nodes: got a Jagged.*padded\(width\)"):
        rlpyt.buffer_from_example(example, (2, 2))


@pytest.mark.parametrize("seed", range(20))
def test_a_tensordict_pads_jagged_rows_and_gives_them_back(seed):
    pytest.importorskip("tensordict")
    (bounded, schema), rng = schemas(seed), np.random.default_rng(seed)
    rows = [random_value(bounded, rng) for _ in range(6)]
    grid = tree_map(lambda leaf: leaf.reshape(2, 3, *leaf.shape[1:]), rb.collate(schema, rows))
    converted, bare = rb.to_tensordict(grid), rb.to_tensordict(grid, tensors_only=True)
    assert converted.batch_size == (2, 3)
    assert converted["text", "values"].shape == (2, 3, max(len(row["text"].encode()) for row in rows))
    for back in (rb.from_tensordict(converted), rb.from_tensordict(bare, schema)):
        assert isinstance(back.text, rb.Jagged)
        assert_same(rb.unpad(back), [rows[:3], rows[3:]])
    assert_same(rb.unpad(rb.from_tensordict(converted.reshape(-1)[torch.tensor([5, 0])])), [rows[5], rows[0]])
    assert_same(rb.unpad(rb.from_tensordict(converted[1, 1])), rows[4])
    assert_same(rb.unpad(rb.from_tensordict(rb.to_tensordict(grid[1, 1]))), rows[4])
    assert rb.unpad(rb.from_tensordict(rb.to_tensordict(grid[:0]))) == []


def test_a_jagged_made_by_hand_goes_through_a_tensordict(monkeypatch):
    pytest.importorskip("tensordict")
    values = torch.arange(4.0, requires_grad=True)
    converted = rb.to_tensordict({"lists": rb.Jagged(rb.Jagged(values, [1, 0, 3]), [2, 1])})
    lists = rb.from_tensordict(converted).lists
    assert [[inner.tolist() for inner in row] for row in rb.unpad(lists)] == [[[0], []], [[1, 2, 3]]]
    assert lists.values.values.requires_grad
    converted["lists", "length"] += 1
    with pytest.raises(rb.SchemaError, match="lists: got the length 3 for values padded to 2"):
        rb.from_tensordict(converted)
    monkeypatch.setattr("rlbuffers.buffers.allocate.available_memory", lambda: 1 << 30)
    with pytest.raises(rb.MemoryLimitError, match=r"nodes\.values.*pads each Jagged"):
        rb.to_tensordict({"nodes": rb.Jagged(np.zeros(10**5), [10**5] + [0] * 10**5)})
