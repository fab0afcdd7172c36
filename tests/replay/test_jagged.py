"""Fields with no maximum in tables, against lists of plain values and against the same table with maxima."""

import copy
import gc
import gzip
import json
import multiprocessing
import pickle
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.core.tree import leaves
from rlbuffers.replay.storage import ring
from tests.random_schemas import assert_same, random_schema, random_value, without_maxima

FORMAT_2 = Path(__file__).parent / "format2"
NUMBER, TOKENS = rb.Array((), "int64"), rb.Ragged((None,), "int64")
STEP = {"observation": TOKENS, "action": NUMBER}
VIEWS = [rb.Transitions(), rb.Transitions(3), rb.Windows(2, burn_in=1, tails="all"), rb.Episodes()]
SELECTORS = [rb.Uniform, rb.Stratified, rb.Epochs, rb.Prioritized]


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    """So that a few small rows make a ring grow, wrap and shrink."""
    monkeypatch.setattr(ring, "_LEAST_BYTES", 16)


def example(seed):
    rng = np.random.default_rng(seed)
    bounded = {"a": random_schema(rng), "b": rb.Sequence(random_schema(rng, 1), 3)}
    if seed % 5 == 0:
        bounded["c"] = rb.PerAgent(rb.Text(6), 2)
    schema = {**without_maxima(bounded, rng), **({"c": rb.PerAgent(rb.Text(), 2)} if "c" in bounded else {})}
    return bounded, schema, rng


def value(bounded, rng):
    row = {name: random_value(bounded[name], rng) for name in "ab"}
    return {**row, "c": ["ab"[: rng.integers(3)], "é"[: rng.integers(2)]]} if "c" in bounded else row


def storage(seed, tmp_path):
    packed = {"packed_bytes": 40_000}
    return [{}, {}, packed, {**packed, "shared": True}, {**packed, "path": tmp_path / "table"}][seed // 4 % 5]


def lists(rows):
    return [row.tolist() for row in rb.unpad(rows)]


@pytest.mark.parametrize("seed", range(40))
def test_a_table_gives_back_its_rows(seed, tmp_path):
    bounded, schema, rng = example(seed)
    table, given = rb.Table(schema, 7, selector=SELECTORS[seed % 4](), **storage(seed, tmp_path)), []
    for turn in range(10):
        rows = [value(bounded, rng) for _ in range(9 if turn == 6 else rng.integers(4))]
        given += rows
        if turn % 4 == 0:
            for row in rows:
                table.add(row)
        else:
            table.extend([rows, rb.collate(bounded, rows), rb.to_torch(rb.collate(schema, rows))][turn % 4 - 1])
        assert table.keys().tolist() == list(range(len(given)))[-7:]
        assert_same(rb.unpad(table.get(table.keys(), trim=turn % 2 == 0)), given[-7:])
    drawn, keys = table.sample(5), table.keys()
    assert_same(rb.unpad(table.get(keys[:6].reshape(2, 3))), [given[-7:-4], given[-4:-1]])
    assert_same(rb.unpad(table.get(keys[-1])), given[-1])
    table.save(tmp_path / "save")
    with_maxima = rb.load(tmp_path / "save", schema=bounded)
    with_maxima.save(tmp_path / "bounded")
    loaded = [rb.load(tmp_path / "save"), with_maxima, rb.load(tmp_path / "bounded", schema=schema)]
    for other in (*loaded, pickle.loads(pickle.dumps(table)), copy.deepcopy(table)):
        assert_same(rb.unpad(other.get(keys)), given[-7:])
    table.extend(given[:7])
    assert_same(rb.unpad(drawn.data), [given[key] for key in drawn.keys])  # a draw is the caller's own


def play(replays, bounded, schema, rng):
    """The same steps for each replay: vector steps, rows and episodes, with ends, jumps and a long silence."""
    now = [value(bounded, rng) for _ in range(2)]
    for turn in range(14):
        form = [list, lambda rows: rb.collate(bounded, rows), lambda rows: rb.collate(schema, rows)][turn % 3]
        seen = [value(bounded, rng) for _ in range(4)]
        ended, never = rng.random(3) < 0.25, np.zeros(3, bool)
        for replay in replays:
            if turn % 7 == 3:
                replay.add_episode(form(seen), form(seen[1:]), [1, 2, 3], terminated=bool(ended[0]))
            elif turn % 7 == 5:
                rows = {"observation": form([*seen[:2], now[0]]), "next_observation": form(seen[1:])}
                flags = {"terminated": never, "truncated": ended}
                replay.extend({**rows, "action": form(seen[:3]), "reward": [4, 5, 6], **flags}, source="rows")
            else:
                replay.add(form(now), form(seen[2:]), [turn, -turn], form(seen[:2]), ended[:2], never[:2])
        if turn % 7 not in (3, 5):
            now = [seen[0], seen[1] if rng.random() < 0.7 else seen[3]]


@pytest.mark.filterwarnings("ignore:Each of the first")
@pytest.mark.parametrize("seed", range(20))
def test_a_replay_draws_what_one_with_maxima_draws(seed, tmp_path):
    bounded, schema, rng = example(seed)
    options = {"view": VIEWS[seed % 4], "seed": 0}
    model, replay = (
        rb.Replay({"observation": part, "action": part}, 18, selector=SELECTORS[seed // 3 % 4](), **options, **more)
        for part, more in ((bounded, {}), (schema, storage(seed, tmp_path)))
    )
    play([model, replay], bounded, schema, rng)
    replay.save(tmp_path / "save")
    loaded = rb.load(tmp_path / "save")
    for each in (model, replay, loaded):
        each.cut()
    expected = model.sample(4)
    for each in (replay, loaded):
        assert each.keys().tolist() == model.keys().tolist() and each.stats()["episodes"] == model.stats()["episodes"]
        assert_same(rb.unpad(each.sample(4, trim=seed % 3 == 0).data), rb.unpad(expected.data))
    assert_same(rb.unpad(replay.get(model.keys())), rb.unpad(model.get(model.keys())))


@pytest.mark.parametrize("seed", range(12))
def test_a_mixture_has_no_maximum_where_any_buffer_has_none(seed):
    bounded, schema, rng = example(seed)
    parts = [schema, bounded, without_maxima(bounded, rng)]

    def mixture(parts):
        replays = [
            rb.Replay({"observation": part, "action": NUMBER}, 20, view=VIEWS[seed % 4], seed=1) for part in parts
        ]
        for replay, rows in zip(replays, episodes, strict=True):
            replay.add_episode(rows, np.arange(len(rows) - 1), np.ones(len(rows) - 1))
        return rb.Mixture([(replay, 1) for replay in replays], seed=0)

    episodes = [[value(bounded, rng) for _ in range(length)] for length in (3, 5, 4)]
    drawn = mixture(parts).sample(6, trim=seed % 3 == 0)
    assert_same(rb.unpad(drawn.data), rb.unpad(mixture([bounded] * 3).sample(6).data))


def test_typed_graphs_are_stored_saved_and_mixed(tmp_path):
    def graph(t):
        return {"nodes": {"job": np.full(t, t), "machine": [0]}, "links": {"job__on__machine": [[0, 0]] * t}}

    replays, graphs = [], [graph(t) for t in range(4)]
    for max_nodes in (None, 3):
        field = rb.HeteroGraph({"job": NUMBER, "machine": NUMBER}, {("job", "on", "machine"): None}, max_nodes, 4)
        replay = rb.Replay({"observation": field, "action": NUMBER}, 9)
        replay.add_episode([*graphs, None], np.arange(4), np.zeros(4), terminated=True)
        replay.save(tmp_path)
        replays.append(rb.load(tmp_path))
    data = rb.Mixture([(replay, 1) for replay in replays], seed=0).sample(16, trim=True).data
    assert_same(rb.unpad(data.observation), rb.unpad(rb.collate(field, [graphs[t] for t in data.action])))
    assert lists(data.next_observation.nodes["job"]) == [[t + 1] * ((t + 1) % 4) for t in data.action]


class Growing(gym.Env):
    observation_space = gym.spaces.Graph(gym.spaces.Box(0, 1e6, (2,)), None)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.size = int(self.np_random.integers(3))
        return self.observe(), {}

    def step(self, action):
        self.size += 1
        return self.observe(), 1.0, self.size == 7, False, {}

    def observe(self):
        return gym.spaces.GraphInstance(np.full((self.size, 2), self.size, np.float32), None, None)


def test_rollouts_continue_their_episodes():
    with rb.SerialSampler(Growing, None, rb.BatchSpec(4, 3), seed=0) as sampler:
        replay, ended = rb.Replay(sampler.schema, 200), 0
        for _ in range(5):
            replay.extend(rollout := sampler.collect())
            ended += len(rollout.episodes)
    data = replay.get(replay.keys())
    before, after = data.observation.nodes, data.next_observation.nodes
    assert len(replay) == 60 and data.terminated.sum() == ended and not data.truncated.any()
    assert (after.length == before.length + 1).all() and (data.terminated == (after.length == 7)).all()
    assert (after.values[:, 0] == after.length[after.row]).all()


@pytest.mark.parametrize("evicted", [False, True])
@pytest.mark.parametrize(("following", "continues"), [([[1], [2]], True), ([[1], [3]], False), ([[1, 2], []], False)])
def test_an_episode_goes_on_only_from_the_same_contents(following, continues, evicted):
    replay = rb.Replay({"observation": rb.Sequence(TOKENS), "action": NUMBER}, 6)
    replay.add([[]], [0], [0], [[[1], [2]]], [False], [False])
    replay.add_episode([[[9]]] * (6 if evicted else 2), [0] * (5 if evicted else 1), [0] * (5 if evicted else 1))
    keys = replay.add([following], [0], [0], [[[5]]], [False], [False])
    assert replay.get(keys).first.tolist() == [not continues]


def test_frame_stacks_lie_beside_a_field_with_no_maximum():
    observation = {"tokens": TOKENS, "frames": rb.Array((3,), "int64")}
    replay = rb.Replay({"observation": observation, "action": NUMBER}, 9, frame_stack=3)
    seen = [{"tokens": [t] * (t % 4), "frames": [t, t + 1, t + 2]} for t in range(13)]
    for t in range(12):
        replay.add([seen[t]], [t], [0], [seen[t + 1]], [False], [False])
    data = replay.get(replay.keys())
    assert data.action.tolist() == list(range(6, 12)) and not data.first.any()
    assert lists(data.observation.tokens) == [row["tokens"] for row in seen[6:12]]
    assert data.next_observation.frames.tolist() == [row["frames"] for row in seen[7:]]


@pytest.mark.parametrize("observation", [TOKENS, rb.Ragged((4,), "int64")])
def test_a_final_observation_of_none_is_empty(observation):
    replay = rb.Replay({"observation": observation, "action": NUMBER}, 20)
    replay.add([[1], [2]], [0, 0], [0, 0], [None, [3]], [True, False], [False, False])
    replay.add([[4]], [0], [0], None, [False], [True], source="one")
    replay.add_episode([[5], [6], None], [0, 0], [0, 0], terminated=True)
    row = {"observation": [7], "action": 0, "reward": 0, "next_observation": None, "truncated": False}
    replay.extend([{**row, "terminated": True}], source="rows")
    assert lists(replay.get(replay.keys()).next_observation) == [[], [3], [], [6], [], []]
    with pytest.raises(rb.SchemaError, match=r"next_observation.*only where the step is terminated or truncated"):
        replay.extend([{**row, "terminated": False}])
    with pytest.raises(rb.SchemaError, match="Only the final observation"):
        replay.add_episode([[5], None, None], [0, 0], [0, 0])
    assert len(replay) == 6


def test_memory_follows_the_rows_that_are_held():
    table = rb.Table(TOKENS, 50)
    empty = table.stats()["nbytes"]
    for size in (10, 1000, 10):
        for _ in range(6):
            table.extend([np.arange(size)] * 20)
        assert 50 * size * 8 <= table.stats()["nbytes"] - empty <= 2 * 50 * size * 8
        drawn = table.sample(8).data
        assert drawn.values.nbytes == 8 * size * 8 and drawn.values.flags.owndata and drawn.values.flags.writeable


def test_a_write_leaves_no_copy_of_its_rows_for_the_garbage_collector():
    replay, rows = rb.Replay(STEP, 9, packed_bytes=1 << 23), [np.zeros(1 << 16, np.int64)] * 3
    gc.disable()
    tracemalloc.start()
    try:
        replay.add_episode(rows, [0, 0], [0, 0])
        assert tracemalloc.get_traced_memory()[0] < rows[0].nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_table_that_would_exceed_memory_names_the_field_and_is_unchanged(monkeypatch):
    table = rb.Table({"note": rb.Text(), "tokens": TOKENS}, 5)
    table.add({"note": "kept", "tokens": [1]})
    monkeypatch.setattr(ring, "available_memory", lambda: 1 << 20)
    with pytest.raises(rb.MemoryLimitError, match=r"tokens needs 32.*packed_bytes"):
        table.add({"note": "", "tokens": np.zeros(1 << 22, np.int64)})
    assert rb.unpad(table.get(table.keys()).note) == ["kept"]


def test_packed_bytes_evict_the_oldest_rows_and_refuse_a_larger_one():
    table = rb.Table(TOKENS, 50, packed_bytes=80)
    for t in range(9):
        table.add([t] * 3)
    with pytest.raises(rb.SchemaError, match="88 bytes when packed, but packed_bytes is 80"):
        table.add([0] * 11)
    assert lists(table.get(table.keys())) == [[6] * 3, [7] * 3, [8] * 3]


def test_a_queue_gives_each_row_once():
    queue, taken = rb.Table(TOKENS, 4, selector=rb.Fifo()), []
    for t in range(0, 12, 2):
        queue.extend([[t] * t, [t + 1] * (t + 1)])
        taken += lists(queue.sample(2).data)
    assert taken == [[t] * t for t in range(12)]


def test_what_cannot_work_says_why(tmp_path):
    for options in ({"shared": True}, {"path": tmp_path / "file"}):
        with pytest.raises(rb.ConfigError, match=r"observation has no maximum.*Give packed_bytes"):
            rb.Replay(STEP, 9, **options)
    assert not list(tmp_path.iterdir())
    table = rb.Table({"tokens": TOKENS}, 9)
    table.add({"tokens": [1, 2, 3]})
    with pytest.raises(rb.ConfigError, match=r"tokens has no maximum.*out="):
        table.sample(2, out=table.sample(2))
    table.save(tmp_path)
    with pytest.raises(rb.SchemaError, match=r"tokens.*max_shape is \(2,\)"):
        rb.load(tmp_path, schema={"tokens": rb.Ragged((2,), "int64")})
    with pytest.raises(rb.RLBuffersError, match="Raise packed_bytes"):
        rb.load(tmp_path, packed_bytes=8)


def add_rows(table):
    table.extend([[1, 2], [], [3]])


def test_another_process_writes_to_a_shared_table():
    table = rb.Table(TOKENS, 9, shared=True, packed_bytes=100)
    process = multiprocessing.get_context("spawn").Process(target=add_rows, args=(table,))
    process.start()
    process.join()
    assert lists(rb.attach(rb.handle(table)).get(table.keys())) == [[1, 2], [], [3]]


def test_batches_are_jagged_tensors():
    table = rb.Table({"tokens": TOKENS}, 9)
    table.extend([{"tokens": [t] * t} for t in range(9)])
    for batch in table.batches(4, count=3):
        assert all(isinstance(part, torch.Tensor) for part in batch.data.tokens)
        assert lists(batch.data.tokens) == [[key] * key for key in batch.keys.tolist()]


class WithLater(rb.View):
    reach = rb.Reach(ahead=2)

    def __init__(self, computed=False):
        self.computed = computed

    def fields(self, schema):
        return {"later": schema["observation"], "total": NUMBER}

    def fill(self, steps, keys, data):
        steps.read(keys, data)
        later = steps.get(steps.follow(keys, 2)[1]).observation
        data.total[...] = [row.sum() for row in rb.unpad(later.tokens)]
        data.later[...] = {"tokens": later.tokens.copy()} if self.computed else later


def test_a_view_of_ones_own_reads_and_copies_rows_but_makes_none():
    def draw(view):
        replay = rb.Replay({"observation": {"tokens": TOKENS}, "action": NUMBER}, 9, view=view)
        replay.add_episode({"tokens": [[1], [2, 2], [], [4]]}, [0] * 3, [0] * 3)
        return replay.get(replay.keys(), trim=True)

    data = draw(WithLater())
    assert (lists(data.observation.tokens), lists(data.later.tokens)) == ([[1], [2, 2]], [[2, 2], []])
    assert data.total.tolist() == [4, 0] and all(type(leaf) in (np.ndarray, rb.Jagged) for leaf in leaves(data))
    with pytest.raises(rb.SchemaError, match=r"later.tokens.*from steps.get, or give it a maximum"):
        draw(WithLater(computed=True))


def sample_replay(**options):
    """Wrapped, with a graph, nested fields and an open episode. `format2` holds what this made."""
    observation = {"graph": rb.Graph(rb.Array((2,))), "words": rb.Sequence(rb.Text())}
    schema = {"observation": observation, "action": rb.Sequence(TOKENS, 2)}
    replay = rb.Replay(schema, 5, packed_bytes=500, seed=5, **options)
    for t in range(8):
        step(replay, t)
    return replay


def step(replay, t):
    def observe(t):
        graph = {"nodes": np.full((t % 4 + 1, 2), t), "links": [[0, t % 4]] * (t % 3)}
        return [{"graph": graph, "words": [f"é{t}", ""][: t % 3]}]

    replay.add(observe(t), [[[t] * (t % 2)]], [t], observe(t + 1), [False], [False])


def test_files_of_format_2_open(tmp_path):
    (tmp_path / "file").write_bytes(gzip.decompress((FORMAT_2 / "replay.rlbuffers.gz").read_bytes()))
    for replay in (sample_replay(), rb.load(FORMAT_2 / "replay"), rb.load(tmp_path / "file")):
        step(replay, 8)  # its open episode goes on
        data = replay.get(replay.keys())
        assert data.reward.tolist() == [5, 6, 7, 8] and not data.first.any()
        assert rb.unpad(data.observation.words) == [["é5", ""], [], ["é7"], ["é8", ""]]
        assert [lists(data.action[i].values)[0] for i in range(4)] == [[5], [], [7], []]
        assert data.next_observation.graph.nodes.values[:, 0].tolist() == [6, 6, 6, 7, 7, 7, 7, 8, 9, 9]
        assert lists(data.observation.graph.links) == [[[0, 1]] * 2, [], [[0, 3]], [[0, 0]] * 2]


@pytest.mark.parametrize(("field", "version"), [(TOKENS, 2), (rb.Ragged((3,), "int64"), 1)])
def test_only_a_field_with_no_maximum_needs_version_2(field, version, tmp_path):
    rb.Table(field, 3, packed_bytes=99, path=tmp_path / "file").save(tmp_path / "save")
    assert json.loads((tmp_path / "save" / "manifest.json").read_text())["version"] == version
    assert (tmp_path / "file").read_bytes()[16] == version
