"""PettingZoo environments whose fields have no maximum, against what each agent was given."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.core.tree import tree_map
from tests.random_schemas import assert_same, random_schema, random_value, without_maxima
from tests.sampling.jagged_kit import everything
from tests.sampling.kit import KINDS, SAMPLERS

pytestmark = pytest.mark.usefixtures("nothing_is_left")
AGENTS = ["a", "b", "c"]


class Visitors:
    """Agents come and go at random. `steps` lists each one's observation, action, next observation and info."""

    possible_agents = AGENTS

    def __init__(self, schema=None):
        self.schema, self.steps = schema, {agent: [] for agent in AGENTS}

    def action_space(self, agent):
        return None

    def draw(self, name, agent):
        return random_value(self.schema[name], self.rng)

    def reset(self, seed=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = AGENTS[: self.rng.integers(1, 4)]
        self.absent = AGENTS[len(self.agents) :]
        self.seen = {agent: self.draw("observation", agent) for agent in self.agents}
        return self.seen, {}

    def step(self, actions):
        arriving = [self.absent.pop()] if self.absent and self.rng.random() < 0.5 else []
        before, self.seen = self.seen, {agent: self.draw("observation", agent) for agent in [*actions, *arriving]}
        infos = {agent: self.draw("env_info", agent) for agent in actions}
        leaving = {agent: bool(self.rng.random() < 0.35) for agent in actions}
        for agent, action in actions.items():
            self.steps[agent].append((before[agent], action, self.seen[agent], infos[agent], leaving[agent]))
        self.agents = [agent for agent in self.seen if not leaving.get(agent)]
        return self.seen, dict.fromkeys(actions, 1.0), {}, leaving, infos


def drawing_policy(bounded, action, step):
    """It returns lists and batches [n, A] in turn, and its info repeats what it saw."""
    rngs = [np.random.default_rng(key) for key in step.random_key.view(np.uint64).tolist()]
    actions = [[random_value(bounded, rng) for _ in AGENTS] for rng in rngs]
    if step.random_key[0] % 2:
        batch = rb.collate(action, [each for row in actions for each in row])
        actions = tree_map(lambda leaf: leaf.reshape(len(rngs), 3, *leaf.shape[1:]), batch)
    return rb.Decision(actions, {"seen": step.observation.values})


def open_sampler(kind, bounded, schema):
    policy = partial(drawing_policy, bounded["action"], schema["action"])
    schema = {**schema, "policy_info": {"seen": rb.PerAgent(schema["observation"], 3)}}
    return SAMPLERS[kind](partial(Visitors, bounded), policy, rb.BatchSpec(5, 3), schema=schema, seed=0)


def schemas(seed):
    rng = np.random.default_rng(seed)
    bounded = {name: {"value": random_schema(rng, 2)} for name in ("observation", "action", "env_info")}
    bounded["observation"]["text"] = rb.Text(5)
    schema = without_maxima(bounded, rng)
    schema["observation"]["text"] = rb.Text()
    return bounded, schema


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS * 2)))
def test_streams_and_final_observations_are_what_the_agents_saw(kind, seed):
    bounded, schema = schemas(seed)
    with open_sampler("serial", bounded, bounded) as model, open_sampler(kind, bounded, schema) as sampler:
        streams, finals = [], []
        for take in (sampler.collect, sampler.collect, (stream := sampler.stream()).__next__, stream.__next__):
            rollout = take()
            assert_same(everything(rollout), everything(model.collect()))
            samples = rollout.agents.samples
            assert samples.observation.text.shape == samples.mask.shape == (5, 3, 3)
            assert not samples.observation.text.length[~rollout.samples.observation.present].any()
            streams += rollout.agents.streams(info=samples.env_info)
            finals.append(rollout.agents.final_observations())
        given = sampler.get_attr("steps")
        state, expected = sampler.state_dict(), everything(next(stream))
        assert sampler.load_state_dict(state).exact
        assert_same(everything(sampler.collect()), expected)
        assert sampler.evaluate(2) == model.evaluate(2)

    names = "observation", "action", "next_observation", "info", "truncated"
    for b, slot in np.ndindex(3, 3):  # long after their rollouts have expired
        own = [rb.unpad(steps) for (_, *place), steps in streams if place == [b, slot]]
        rows = [(*row, bool(over)) for steps in own for *row, over in zip(*map(steps.get, names), strict=True)]
        assert_same(rows, given[b][AGENTS[slot]][: len(rows)])
        last = [row for each in finals for row in rb.unpad(each.observation[(each.b == b) & (each.agent == slot)])]
        assert_same(last, [next_observation for _, _, next_observation, _, over in rows if over])
    assert sum(len(steps["reward"]) for _, steps in streams) >= 4 * 5 * 3


class Spaces(Visitors):
    """One agent has graphs and a list of actions, and the others have lists of lists and one action."""

    graphs, numbers = spaces.Graph(spaces.Box(0, 1, (2,)), None), spaces.Sequence(spaces.Discrete(9), stack=True)
    lists, one = spaces.Sequence(numbers), spaces.Discrete(3)

    def __init__(self, alike):
        super().__init__()
        self.alike = alike

    def observation_space(self, agent):
        return self.graphs if self.alike or agent == "a" else self.lists

    def action_space(self, agent):
        return self.numbers if self.alike or agent == "a" else self.one

    def draw(self, name, agent):
        return self.observation_space(agent).sample() if name == "observation" else {}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("alike", [True, False])
def test_spaces_need_no_maxima_and_no_policy(kind, alike):
    with SAMPLERS[kind](partial(Spaces, alike), None, rb.BatchSpec(12, 2), seed=0) as sampler:
        streams, given = list(sampler.collect().agents.streams()), sampler.get_attr("steps")
        schema = sampler.agent_schema
    for (_, b, slot), steps in streams:
        seen, actions, *_ = zip(*given[b][AGENTS[slot]], strict=True)
        seen = seen if alike else [(int(slot > 0), each) for each in seen]
        assert_same(rb.unpad(steps["observation"]), rb.unpad(rb.collate(schema["observation"], seen)))
        stored = steps["action"] if alike else steps["action"][f"kind{int(slot > 0)}"]
        assert [each.tolist() for each in rb.unpad(stored)] == [each.tolist() for each in actions]
        assert all(Spaces(alike).action_space(AGENTS[slot]).contains(action) for action in actions)
    assert len({len(action) for steps in given for _, action, *_ in steps["a"]}) > 1


def test_a_replay_takes_the_streams_or_the_joint_rollouts():
    bounded, schema = schemas(1)
    with open_sampler("cpu2", bounded, schema) as sampler:
        apart, joint, expected = rb.Replay(sampler.agent_schema, 999), rb.Replay(sampler.schema, 999), []
        for _ in range(3):
            keys = joint.extend(rollout := sampler.collect())
            assert_same(rb.unpad(joint.get(keys[-1]).next_observation), rb.unpad(rollout.next_observation()[-1]))
            expected += [
                (b, slot, apart.extend(steps, source=(source, b, slot)))
                for (source, b, slot), steps in rollout.agents.streams()
            ]
        given = sampler.get_attr("steps")
    for b, slot, keys in expected:
        rows = [(row["observation"], row["action"], row["next_observation"]) for row in rb.unpad(apart.get(keys))]
        assert_same(rows, [given[b][AGENTS[slot]].pop(0)[:3] for _ in keys])
    assert not any(steps for own in given for steps in own.values())
