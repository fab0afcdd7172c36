"""What needs no Ray: the packed form, keys across restarts, and sizes."""

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.buffers.storage import Storage
from rlbuffers.cluster.placement import default_sizes
from rlbuffers.cluster.served.keys import KeyMap
from rlbuffers.cluster.wire import Wire, array_bytes
from rlbuffers.cluster.workers.transfer import Transfer
from rlbuffers.core.tree import leaves, tree_map, with_leaves
from rlbuffers.schema import as_field
from rlbuffers.schema.field import Site
from rlbuffers.schema.heap import Heap, gathered, in_heap
from tests.cluster.kit import GRAPHS, Growing, PerNode, output_of
from tests.random_schemas import assert_same, random_schema, random_value, without_maxima
from tests.sampling.kit import as_bytes, whole


@pytest.mark.parametrize("seed", range(60))
def test_any_schema_comes_back_byte_for_byte_and_other_columns_are_left_alone(seed):
    rng = np.random.default_rng(seed)
    schema = {"value": random_schema(rng)}
    source, target, expected = (rb.allocate(schema, (3, 5)) for _ in range(3))
    for t, b in np.ndindex(3, 5):
        source[t, b], target[t, b] = new, old = random_value(schema, rng), random_value(schema, rng)
        expected[t, b] = new if 1 <= b < 3 else old
    wire = Wire(as_field(schema).layout(Site()))
    wire.unpack_into(leaves(target[:, 1:3]), wire.pack(leaves(source[:, 1:3])))
    assert as_bytes(target) == as_bytes(expected)
    for part, lead in ((source, (3, 5)), (source[1], (5,)), (source[:0], (0, 5))):
        assert as_bytes(wire.unpack(wire.pack(leaves(part)), *lead)) == as_bytes(leaves(part))


@pytest.mark.parametrize("seed", range(60))
def test_fields_with_no_maximum_cross_as_jagged_rows_or_from_heap_to_heap(seed):
    rng = np.random.default_rng(seed)
    bounded = {"value": random_schema(rng), "text": rb.Text(4)}
    schema = {"value": without_maxima(bounded["value"], rng), "text": rb.Text()}
    layout, rows = as_field(schema).layout(Site()), [random_value(bounded, rng) for _ in range(6)]
    wire, batch = Wire(layout), rb.collate(schema, rows)
    grid = tree_map(lambda leaf: leaf.reshape(2, 3, *leaf.shape[1:]), batch)
    for part, lead, expected in (
        (batch, (6,), rows),
        (grid[:, 1:], (2, 2), [rows[1:3], rows[4:]]),
        (batch[:0], (0,), []),
    ):
        packed, heap = wire.pack(leaves(part)), Heap()
        assert_same(rb.unpad(wire.assemble(wire.unpack(packed, *lead))), expected)
        columns = wire.unpack(packed, *lead, heap=heap)
        assert_same(rb.unpad(gathered(in_heap(with_leaves(layout, columns), heap))), expected)
        assert as_bytes(wire.pack(columns, heap)) == as_bytes(packed)


def test_a_rollouts_columns_travel_without_their_padding():
    with rb.SerialSampler(Growing, PerNode(), rb.BatchSpec(64, 5), schema=GRAPHS, seed=0) as sampler:
        rollout, source = sampler.collect(), sampler._collector.storage
    ends, target = rollout._contents.ends, Storage(source.schema, 64, 5, False)
    parts = [Transfer(source).pack(own, [end[2] for end in ends if end[1] in own]) for own in (range(2), range(2, 5))]
    for part in parts:
        Transfer(target).unpack(part)
    assert whole(rb.Rollout(target, ends, {}, "", 0, 0)) == whole(rollout)
    real = array_bytes(rb.unpad(rollout.samples)) + array_bytes(rb.unpad(rollout.final_observations().observation))
    assert real < array_bytes(parts) < 1.15 * real < 0.7 * array_bytes([rollout.samples, rollout.final_observations()])


def test_no_key_of_a_lost_row_reaches_a_later_one():
    rng, key_map, held, lost, end = np.random.default_rng(0), KeyMap(), [], [], 0
    for _ in range(30):
        count = rng.integers(4)
        held += key_map.to_client(np.arange(end, end + count)).tolist()
        end = int(rng.integers(max(end - 2, 0), end + count + 1))
        held, lost, key_map = held[:end], lost + held[end:], KeyMap(key_map.after_restart(end).spans)
        assert key_map.to_table(np.array(held, np.int64)).tolist() == list(range(end))
        assert set(key_map.to_table(np.array([*lost, -1, -(2**48), 2**62])).tolist()) == {-1}
    assert len({*held, *lost}) == len(held + lost) and held == sorted(held) and len(lost) > 10


@pytest.mark.parametrize(
    ("actors", "workers", "extra", "expected"),
    [
        (None, None, {}, (2, 8)),
        (None, 12, {}, (1, 12)),
        (4, None, {}, (4, 5)),
        (None, None, {"GPU": 1}, (1, 8)),
        (None, None, {"CPU": 2}, (2, 2)),
        (99, None, {}, (99, 1)),
    ],
)
def test_the_default_sizes_fill_the_nodes(actors, workers, extra, expected):
    nodes = [{"memory": 1}, {"CPU": 8, "GPU": 1}, {"CPU": 16}]
    assert default_sizes(actors, workers, extra, nodes, 64) == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"actors": 0}, "actors must be"),
        ({"workers": 1.5}, "workers must be"),
        ({"resources": ["GPU"]}, "resources must be a dict"),
        ({"resources": {"GPU": 0}}, "must be a finite number"),
        ({"resources": {"GPU": 1.5}}, "only whole numbers"),
        ({"wait": -1}, "wait must be"),
        ({"address": 6379}, "address must be"),
        ({"start_method": "fork"}, "cannot be forked"),
        ({"pin": True}, "pin=False"),
    ],
)
def test_bad_arguments_are_refused_before_ray_is_touched(options, words, monkeypatch):
    monkeypatch.setattr("rlbuffers.cluster.joining.require", None)
    with pytest.raises(rb.ConfigError, match=words):
        rb.RaySampler(Growing, None, rb.BatchSpec(1, 1), **options)


def test_importing_loads_no_ray_and_a_missing_one_names_its_extra():
    code = """
        import sys
        assert not {"ray", "asyncio"} & sys.modules.keys()
        sys.modules["ray"] = None
        try:
            rb.connect("table")
        except rb.MissingExtraError as error:
            print(error)
    """
    assert "rlbuffers[ray]" in output_of(code)
