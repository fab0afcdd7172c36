"""PettingZoo parallel environments, against a plain loop over the same environment."""

import copy
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.envs.seeds import Seeds
from rlbuffers.schema.per_agent import PerAgent
from tests.random_schemas import assert_same, random_schema, random_value
from tests.sampling.kit import KINDS, NUMBER, SAMPLERS, whole

pettingzoo = pytest.importorskip("pettingzoo")
BOX, THREE = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(3)


class Party(pettingzoo.ParallelEnv):
    """Guests come late, and leave terminated or truncated. Each sees [its number, the time, a sum of all actions]."""

    metadata = {"name": "party"}  # noqa: RUF012

    def __init__(self, observation_spaces=(BOX,), action_spaces=(THREE,), named=True):
        self.guests = [f"guest{i}" for i in range(4)]
        self.seen, self.chosen, self.got = observation_spaces, action_spaces, []
        if named:
            self.possible_agents = list(self.guests)

    def observation_space(self, agent):
        return self.seen[int(agent[-1]) % len(self.seen)]

    def action_space(self, agent):
        return self.chosen[int(agent[-1]) % len(self.chosen)]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.time, self.sum, self.arrivals = (
            0,
            0.0,
            dict(zip(self.guests, [0, 0, *self.rng.integers(1, 4, 2)], strict=True)),
        )
        self.agents = self.guests[:2]
        return {agent: self.look(agent) for agent in self.agents}, {agent: {"time": 0} for agent in self.agents}

    def look(self, agent):
        if isinstance(space := self.observation_space(agent), spaces.Box) and space.shape == (3,):
            return np.array([int(agent[-1]), self.time, self.sum], np.float32)
        space.seed(int(self.rng.integers(99)))
        return space.sample()

    def step(self, actions):
        assert list(actions) == self.agents and all(actions[agent] in self.action_space(agent) for agent in actions)
        self.got.append(copy.deepcopy(actions))
        self.time += 1
        self.sum += sum(float(spaces.flatten(self.action_space(a), actions[a]).argmax()) for a in actions)
        here = self.agents + [agent for agent in self.guests if self.arrivals[agent] == self.time]
        terminations, truncations = ({a: a in actions and self.rng.random() < 0.15 for a in here} for _ in range(2))
        self.agents = [agent for agent in here if not (terminations[agent] or truncations[agent])]
        rewards = {agent: float(np.float32(self.rng.random())) for agent in here}
        infos = {agent: {"time": self.time} for agent in here}
        return {agent: self.look(agent) for agent in here}, rewards, terminations, truncations, infos


def zombies():
    pytest.importorskip("pygame")
    from pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies import parallel_env

    return parallel_env(spawn_delay=2, max_zombies=30, max_cycles=150)


def build(kind, make_env=Party, policy=None, T=12, B=2, **options):
    return SAMPLERS[kind](make_env, policy, rb.BatchSpec(T, B), seed=0, **options)


def follow(make_env, rollouts, b):
    """Step a new environment with column b's actions, and compare. Returns how many agents ended before the rest."""
    env, early = make_env(), 0
    observations, new = env.reset(seed=Seeds(0).environment(b))[0], None
    slots, total, totals = env.possible_agents, 0.0, []
    for rollout in rollouts:
        s, successors, finals = rollout.agents.samples, rollout.agents.next_observation(), []
        for t in range(len(s.reward)):
            acting = list(env.agents)
            assert s.mask[t, b].tolist() == [agent in acting for agent in slots]
            assert s.first[t, b].tolist() == [agent in (acting if new is None else new) for agent in slots]
            assert rollout.samples.first[t, b] == (new is None)
            after, rewards, terminations, truncations, _ = env.step({a: s.action[t, b, slots.index(a)] for a in acting})
            assert s.reward[t, b].tolist() == [np.float32(rewards.get(agent, 0)) for agent in slots]
            assert s.terminated[t, b].tolist() == [agent in acting and terminations[agent] for agent in slots]
            assert s.truncated[t, b].tolist() == [agent in acting and truncations[agent] for agent in slots]
            for slot in np.flatnonzero(s.mask[t, b]):
                np.testing.assert_array_equal(s.observation[t, b, slot], observations[slots[slot]])
                np.testing.assert_array_equal(successors[t, b, slot], after[slots[slot]])
                if slots[slot] not in env.agents:
                    finals.append((t, slot, after[slots[slot]].tolist()))
                    early += bool(env.agents)
            assert (rollout.samples.terminated | rollout.samples.truncated)[t, b] == (not env.agents)
            observations, new, total = after, set(env.agents) - set(acting), total + sum(rewards.values())
            if not env.agents:
                observations, new, total, totals = env.reset()[0], None, 0.0, [*totals, total]
        ours = rollout.agents.final_observations()
        assert [(t, slot, seen.tolist()) for t, own, slot, seen in zip(*ours, strict=True) if own == b] == finals
    assert [e.total_reward for r in rollouts for e in r.episodes if e.env_id == b] == pytest.approx(totals) != []
    return early


@pytest.mark.parametrize("kind", SAMPLERS)
def test_guests_come_and_go_as_in_a_plain_loop(kind):
    with build(kind, B=3) as sampler:
        rollouts = [sampler.collect().copy() for _ in range(4)]
    assert all(follow(Party, rollouts, b) for b in range(3))
    assert any((r.agents.samples.first & ~r.samples.first[..., None]).any() for r in rollouts)


@pytest.mark.parametrize("kind", ["serial", "gpu"])
def test_knights_and_archers_die_as_in_a_plain_loop(kind):
    with build(kind, zombies, T=100, B=1) as sampler:
        rollouts = [sampler.collect().copy() for _ in range(2)]
        sampler.set_attr("max_cycles", 3)
        sampler.reset()
        assert sampler.get_attr("max_cycles") == [3]
        assert max(episode.length for episode in sampler.collect().episodes) == 3
    assert follow(zombies, rollouts, 0)


def counting(step):
    """Recurrent, with a state for each agent that counts its steps."""
    age = np.where(step.observation.first, 0, step.state)
    return rb.Decision((step.random(4) * 3).astype(np.int64), {"age": age}, age + 1)


def with_time(observation, info):
    return {"seen": observation, "time": info["time"]}


def test_every_sampler_agrees_and_resumes():
    schema, told = {"state": rb.Array(4, "int64"), "env_info": {"time": rb.Array((), "int64")}}, []
    for kind in KINDS:
        with build(kind, policy=counting, schema=schema, observe=with_time, stagger=5) as sampler:
            first, state = whole(sampler.collect()), sampler.state_dict()
            rollout, episodes = sampler.collect(), sampler.evaluate(5, max_steps=6)
            told.append((first, whole(rollout), episodes))
        with build("cpu1", policy=counting, schema=sampler.schema, observe=with_time) as other:
            assert other.load_state_dict(state).exact and whole(other.collect()) == whole(rollout)
        s = rollout.agents.samples
        assert (s.env_info.time == s.observation.time + 1)[s.mask].all() and not s.env_info.time[~s.mask].any()
        assert (s.observation.time == s.observation.seen[..., 1]).all() and max(e.length for e in episodes) == 6
    assert told[0] == told[1] == told[2]


def test_a_cut_episode_truncates_its_agents():
    with build("serial", B=16, stagger=3) as sampler:
        rollout = sampler.collect()
    s, ended = rollout.agents.samples, rollout.samples.terminated | rollout.samples.truncated
    assert ended.sum() > len(rollout.episodes)
    assert ((s.terminated | s.truncated) == s.mask)[ended].all()


def test_gae_minibatches_and_replay_take_it():
    def value_fn(step):
        return step.observation.values[..., 1] + 10 * step.observation.values[..., 0]

    with build("serial", T=10) as sampler:
        rollouts = [sampler.collect().copy() for _ in range(3)]
        own, joint = rb.Replay(sampler.agent_schema, 1000, view=rb.Episodes()), rb.Replay(sampler.schema, 1000)
    lives, open_lives = [], {}
    for rollout in rollouts:
        s, successors = rollout.agents.samples, rollout.agents.next_observation()
        value = value_fn(rollout.inputs())
        next_value = rollout.next_values(value, value_fn)
        value[~s.mask] = next_value[~s.mask] = np.nan
        _, returns = rb.gae(s.reward, value, next_value, s.terminated, s.truncated, 0.5, 1.0, mask=s.mask)
        assert not returns[~s.mask].any()
        for t, b, slot in np.argwhere(s.mask):
            end = next(u for u in range(t, 10) if s.terminated[u, b, slot] or s.truncated[u, b, slot] or u == 9)
            last = 0 if s.terminated[end, b, slot] else successors[end, b, slot] @ [10, 1, 0]
            expected = np.append(s.reward[t : end + 1, b, slot], last) @ 0.5 ** np.arange(end - t + 2)
            assert returns[t, b, slot] == pytest.approx(expected, rel=1e-5)
            open_lives.setdefault((b, slot), []).append(s.reward[t, b, slot])
            if s.terminated[t, b, slot] or s.truncated[t, b, slot]:
                lives.append(open_lives.pop((b, slot)))
        batches = list(rb.minibatches({"agents": s, "returns": returns}, 8, trim=True))
        assert batches[0]["agents"].observation.shape == (8, 4, 3)
        assert sum(batch["agents"].mask.sum() for batch in batches) == s.mask.sum()
        for source, steps in rollout.agents.streams():
            own.extend(steps, source=source)
        stored = joint.get(joint.extend(rollout).reshape(-1))
        np.testing.assert_array_equal(stored.next_observation.values, successors.reshape(20, 4, 3))
        np.testing.assert_array_equal(stored.env_info.reward, s.reward.reshape(20, 4))
    drawn = own.sample(2000).data
    assert {tuple(r[m]) for r, m in zip(drawn.reward.T, drawn.mask.T, strict=True)} == set(map(tuple, lives))


WIDE, NARROW = spaces.Box(0, 1, (4,)), spaces.Box(2, 3, (2,))


@pytest.mark.parametrize(
    ("kinds", "field"),
    [
        ((WIDE, NARROW), rb.Ragged),
        ((spaces.Discrete(2), spaces.Discrete(5, start=3)), rb.Array),
        ((spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([4, 2, 2])), rb.Ragged),
        ((spaces.Dict(a=WIDE, b=spaces.Discrete(2)), spaces.Dict(a=NARROW)), dict),
        ((spaces.Tuple((WIDE, NARROW)), spaces.Tuple((NARROW, NARROW))), tuple),
        ((WIDE, spaces.Discrete(4), spaces.Text(3)), rb.OneOf),
    ],
)
def test_agents_may_differ_in_their_spaces(kinds, field, tmp_path):
    make_env = lambda: Party(copy.deepcopy(kinds), kinds)  # noqa: E731
    with build("cpu2", make_env, B=2) as sampler:
        rollout, got = sampler.collect(), sampler.get_attr("got")[0]
        assert type(sampler.agent_schema["observation"]) is field
        assert rb.schema_from_json(rb.schema_to_json(sampler.schema)) == sampler.schema
    env, s = make_env(), rollout.agents.samples
    observations = env.reset(seed=Seeds(0).environment(0))[0]
    for t, actions in enumerate(got):
        for agent in actions:
            seen = rb.unpad(s.observation[t, 0, int(agent[-1])])
            seen = seen[1] if field is rb.OneOf else seen
            space = env.observation_space(agent)
            np.testing.assert_array_equal(spaces.flatten(space, seen), spaces.flatten(space, observations[agent]))
        observations = env.step(actions)[0]
        observations = observations if env.agents else env.reset()[0]
    replay = rb.Replay(sampler.schema, 100, **({"packed_bytes": 1 << 20} if field is rb.Ragged else {}))
    keys = replay.extend(rollout).reshape(-1)
    replay.save(tmp_path / "replay")
    assert_same(
        rb.unpad(rb.load(tmp_path / "replay").get(keys).observation[3]), rb.unpad(rollout.samples.observation[1, 1])
    )
    assert sum(len(batch.mask) for batch in rb.minibatches(s, 5, trim=True)) == 24


def test_slots_are_lent_out_where_agents_have_no_list():
    with (
        build("serial", T=40) as named,
        build("cpu2", partial(Party, named=False), T=40, maxima={"max_agents": 5}) as other,
    ):
        named.set_policy(lambda step: np.ones(step.observation.mask.shape, np.int64))
        other.set_policy(lambda step: np.ones(step.observation.mask.shape, np.int64))
        tables = []
        for agents in (named.collect().agents, other.collect().agents):
            s = agents.samples
            parts = s.observation, agents.next_observation(), s.reward, s.terminated, s.truncated, s.first
            rows = np.column_stack([*s.mask.nonzero()[:2], *(part[s.mask] for part in parts)])
            tables.append(sorted(rows.tolist()))
        assert tables[0] == tables[1] and len(other.get_attr("slots")[0]) == 5


class Broken(Party):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, actions):
        return self.change(self, *super().step(actions))


def vanish(env, observations, rewards, terminations, truncations, infos):
    return {agent: observations[agent] for agent in env.agents}, rewards, terminations, truncations, infos


def stranger(env, observations, *rest):
    env.agents.append("guest9")
    return {**observations, "guest9": env.look("guest9")}, *rest


@pytest.mark.parametrize("kind", ["serial", "gpu"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make_env": partial(Party, named=False)}, "max_agents: the environment has no possible_agents"),
        ({"maxima": {"max_agents": 2}}, "no free slot, since max_agents is 2"),
        ({"make_env": "CartPole-v1", "maxima": {"max_agents": 2}}, "max_agents is for a PettingZoo"),
        ({"make_env": ["CartPole-v1", Party]}, "one kind only"),
        ({"make_env": partial(Broken, vanish)}, "left without terminating"),
        ({"make_env": partial(Broken, stranger)}, "'guest9' is not in possible_agents"),
        ({"make_env": partial(Broken, lambda env, *result: result[:4])}, "each a dict by agent"),
        ({"make_env": partial(Broken, lambda env, o, r, *rest: (o, {"guest0": [1, 2]}, *rest))}, "agent 'guest0'"),
        ({"policy": lambda step: np.zeros(len(step.first), np.int64)}, "action: .* of 4 agents"),
        ({"policy": lambda step: np.eye(4)[[2] * len(step.first)] / 2}, r"in agent slot 2 \(env 0\)"),
        ({"schema": {"observation": NUMBER}}, "observation.values: got the shape .* in agent slot 0"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_bad_input_is_named(kind, options, message):
    with pytest.raises(rb.RLBuffersError, match=message) as caught, build(kind, T=30, **options) as sampler:
        sampler.collect()
    assert not isinstance(caught.value, rb.WorkerError)


def test_a_single_agent_has_no_agent_axis():
    with build("serial", "CartPole-v1") as sampler:
        for get in (lambda: sampler.agent_schema, lambda: sampler.collect().agents):
            with pytest.raises(rb.ConfigError, match="no agent axis"):
                get()


def test_the_field_holds_any_schema():
    rng = np.random.default_rng(0)
    for _ in range(40):
        item = random_schema(rng)
        values = [[random_value(item, rng) for _ in range(3)] for _ in range(2)]
        plain, ours, again = (
            rb.allocate({"x": schema}, shape) for schema, shape in [(item, (2, 3))] + [(PerAgent(item, 3), 2)] * 2
        )
        for row in range(2):
            ours[row] = {"x": values[row]}
            for slot in range(3):
                plain[row, slot] = {"x": values[row][slot]}
        again[:] = ours
        for row, slot in np.ndindex(2, 3):
            assert_same(rb.unpad(again[row])["x"][slot], rb.unpad(plain[row, slot])["x"])
