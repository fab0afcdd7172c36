"""`HeteroGraph` under the samplers and in replay, against the lists that the environments keep."""

from functools import partial

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.core.tree import tree_map
from tests.random_schemas import assert_same, random_hetero_graph, without_maxima
from tests.sampling.kit import KINDS, SAMPLERS
from tests.sampling.test_jagged import Drawing, everything

pytestmark = pytest.mark.usefixtures("nothing_is_left")


def schemas(seed):
    rng = np.random.default_rng(seed)
    graph = partial(random_hetero_graph, rng, seed % 2)
    bounded = {"observation": graph(), "action": graph(), "env_info": {"graph": graph()}}
    return bounded, without_maxima(bounded, rng)


def random_play(kind, bounded, schema):
    return SAMPLERS[kind](partial(Drawing, bounded), None, rb.BatchSpec(4, 3), schema=schema, seed=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_rollouts_hold_what_the_environments_gave_and_got(kind, seed):
    bounded, unbounded = schemas(seed)
    for schema in (bounded, unbounded):
        with random_play(kind, bounded, schema) as sampler:
            copies = [sampler.collect().copy() for _ in range(2)]
            columns = [
                (c.samples.observation, c.samples.action, c.next_observation(), c.samples.env_info) for c in copies
            ]
            for b, transitions in enumerate(sampler.get_attr("transitions")):
                rows = [tuple(rb.unpad(part[t, b]) for part in parts) for parts in columns for t in range(4)]
                assert_same(rows, transitions)
            assert all(part.length.any() for part in (*copies[0].samples.action.nodes, *copies[0].samples.action.links))


@pytest.mark.parametrize("seed", range(3))
def test_a_state_loads_into_no_maxima(seed):
    bounded, schema = schemas(seed)
    schema["action"] = bounded["action"]  # whose maxima bound the random actions
    with random_play("serial", bounded, bounded) as saver, random_play("serial", bounded, schema) as loader:
        saver.collect()
        assert loader.load_state_dict(saver.state_dict()).exact
        assert_same(everything(loader.collect()), everything(saver.collect()))


def text(value):
    return repr(tree_map(np.asarray, value))


@pytest.mark.parametrize("seed", range(4))
def test_tables_and_replays_give_back_what_the_environments_gave(seed, tmp_path):
    bounded, unbounded = schemas(seed)
    for name, schema in (("bounded", bounded), ("unbounded", unbounded)):
        table = rb.Table({"graph": schema["observation"]}, 9)
        with random_play("serial", bounded, schema) as sampler:
            replay = rb.Replay(sampler.schema, 100, selector=rb.Epochs(), seed=0)
            for _ in range(2):
                replay.extend(rollout := sampler.collect())
                for t in range(4):
                    table.extend({"graph": rollout.samples.observation[t]})
            columns = sampler.get_attr("transitions")
        seen = [{"graph": column[t][0]} for t in range(8) for column in columns]
        table.save(tmp_path / name)
        for each in (
            table,
            rb.load(tmp_path / name),
            rb.load(tmp_path / name, schema={"graph": unbounded["observation"]}),
        ):
            assert_same(rb.unpad(each.get(each.keys())), seen[-9:])
        data = replay.sample(24).data
        drawn = zip(*map(rb.unpad, (data.observation, data.action, data.next_observation)), strict=True)
        assert sorted(map(text, drawn)) == sorted(text(row[:3]) for column in columns for row in column)


def test_a_table_takes_a_pyg_batch_and_its_draws_convert():
    table, env = rb.Table({"graph": SHOP}, 4), Shrinking()
    data = [env.reset()[0], env.step(0)[0]]
    table.add({"graph": data[1]})
    table.extend({"graph": rb.to_pyg(rb.collate(SHOP, data))})
    assert rb.to_pyg(table.get(table.keys()).graph)[ON].edge_index.tolist() == [list(range(7)), [0, 0, 1, 1, 1, 2, 2]]


ON = ("job", "on", "machine")
SHOP = rb.HeteroGraph({"job": rb.Array(1), "machine": rb.Array(1)}, {ON: None})


class Shrinking:
    """A `HeteroData` that loses a job at each step. The last observation is None."""

    def reset(self, seed=None):
        self.jobs = 3
        return self.observe(), {}

    def observe(self):
        from torch_geometric.data import HeteroData

        data = HeteroData(job={"x": torch.ones(self.jobs, 1)}, machine={"x": torch.zeros(1, 1)})
        data[ON].edge_index = torch.tensor([[job, 0] for job in range(self.jobs)]).T
        return data

    def step(self, action):
        self.jobs -= 1
        return self.observe() if self.jobs else None, float(action), not self.jobs, False, {}


class CountingEdges(torch.nn.Module):
    def forward(self, step):
        batch = rb.to_pyg(step.observation)
        return torch.bincount(batch[ON].edge_index[1])


def test_a_module_sees_hetero_data_as_a_pyg_batch_and_the_last_may_be_none():
    schema = {"observation": SHOP, "action": rb.Array((), "int64")}
    with rb.SerialSampler(Shrinking, CountingEdges(), rb.BatchSpec(4, 2), schema=schema) as sampler:
        rollout = sampler.collect()
        assert rollout.samples.reward[:, 1].tolist() == [3, 2, 1, 3]
        assert rollout.next_observation().nodes["machine"].length[:, 1].tolist() == [1, 1, 0, 1]
