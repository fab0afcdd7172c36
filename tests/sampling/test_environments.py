"""What environments return and receive, and the sampler's other dealings with them."""

import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.recipes.routing import Routing
from tests.random_schemas import assert_same
from tests.sampling.kit import KINDS, NUMBER, SAMPLERS, Constant, Counting, Scripted, actions, as_bytes, build, uniform

every_sampler = pytest.mark.parametrize("kind", KINDS)
ZERO = [np.zeros(3)]
BOX = spaces.Box(-1, 2, (2,))
SPACES = [
    BOX,
    spaces.Box(-1, 1, ()),
    spaces.Box(np.float32([-np.inf, 0, -np.inf, 3]), np.float32([np.inf, np.inf, -5, 4])),
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Box(-np.inf, np.inf, (2,), np.int64),
    spaces.Discrete(3, start=-7),
    spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]),
    spaces.MultiBinary([2, 2]),
    spaces.Text(5, min_length=2),
    spaces.Tuple([BOX, spaces.Discrete(2)]),
    spaces.Dict(z=BOX, a=spaces.Dict(b=spaces.Text(3))),
    spaces.Sequence(spaces.Discrete(4)),
    spaces.Sequence(BOX, stack=True),
    spaces.Sequence(spaces.Dict(a=BOX, b=spaces.Discrete(2)), stack=True),
    spaces.Graph(BOX, spaces.Discrete(3)),
    spaces.Graph(spaces.Discrete(3), None),
    spaces.OneOf([BOX, spaces.Discrete(2), spaces.Sequence(BOX)]),
]


def graph(nodes, edges):
    links = np.arange(2 * edges, dtype=np.int32).reshape(edges, 2) % nodes
    return {"nodes": np.arange(1, nodes + 1, dtype="f4"), "edges": np.ones(edges, "f4"), "links": links}


def column(node, b=1):
    return rb.unpad(node[:, b])


@every_sampler
def test_graphs_go_in_and_an_action_for_each_node_comes_out(kind):
    class Doubler(torch.nn.Module):
        def forward(self, step):
            return rb.unpack(2 * rb.pack(step.observation.nodes).values, like=step.observation.nodes)

    graphs = [graph(3, 2), graph(1, 0), graph(5, 8), graph(2, 1), graph(6, 0)]
    schema = {"observation": rb.Graph(NUMBER, NUMBER, max_nodes=5, max_edges=8), "action": rb.Ragged((5,), "float32")}
    with build(kind, partial(Scripted, graphs), Doubler(), T=3, schema=schema) as sampler:
        observation = sampler.collect().samples.observation
        assert_same(column(observation), graphs[:3])
        assert_same(sampler.get_attr("actions")[2], [2 * g["nodes"] for g in graphs[:3]])
        assert int(observation.links.length.sum()) == 30
        with pytest.raises(rb.SchemaError, match=r"observation.nodes: got 6 .* max_nodes is 5 \(env 0\)"):
            sampler.collect()


@every_sampler
def test_actions_of_any_rank_and_nested_lists(kind):
    shapes = [np.ones(shape, "f4") for shape in ([1], [2, 2], [3, 3, 3])]
    lists = [[[1, 2], [], [3]], [], [[4]], [[], [], [], [5]]]
    nested = rb.Sequence(rb.Sequence(rb.Array((), "int64"), 2), 4)
    schema = {"observation": nested, "action": rb.AnyShape(27, 3, "float32")}
    with build(kind, partial(Scripted, lists), lambda s: [shapes[b] for b in s.env_id], schema=schema) as sampler:
        samples = sampler.collect().samples
        assert_same([taken[0] for taken in sampler.get_attr("actions")], shapes)
    assert column(samples.observation) == lists
    assert samples.observation.length[:, 0].tolist() == [3, 0, 1, 4]
    assert samples.observation.values.length[0, 0].tolist() == [2, 0, 1, 0]


@every_sampler
def test_rewards_of_any_type_and_info_that_comes_and_goes(kind):
    infos = [{"text": "a"}, {"text": "b"}, {"text": "c", "score": 7}, {}]
    make = partial(Scripted, ZERO, [0, 0.5, np.float16([2]), True], infos)
    with build(kind, make, schema={"env_info": {"score": rb.Maybe(NUMBER)}}) as sampler:
        samples = sampler.collect().samples
    assert samples.reward[:, 0].tolist() == [0, 0.5, 2, 1]
    assert column(samples.env_info.score) == [None, None, 7, None]


BAD = {
    "observation: ": ({"observations": [[1], [0.5]]}, None),
    "observation: .*300": ({"observations": [[1], [300]]}, None),
    "observation: .*max_shape is": ({"observations": [[1, 2, 3]]}, None),
    "reward: ": ({"rewards": [0, None]}, None),
    "reward: got the list": ({"rewards": [[1, 2]]}, None),
    "env_info.n: is missing": ({"infos": [{"n": 1}, {}]}, None),
    "action: .*300": ({}, lambda step: np.where(step.env_id >= 3, 300, 1)),
    "action: .*0.5": ({}, lambda step: [0.5 if b >= 3 else 1 for b in step.env_id]),
}


@pytest.mark.parametrize("start", BAD)
def test_a_bad_value_reads_alike_under_every_sampler(start):
    good, (bad, policy), texts = {"observations": [[1]], "infos": [{"n": 1}]}, BAD[start], set()
    make = [partial(Scripted, **good)] * 3 + [partial(Scripted, **good | bad)] * 2
    byte = rb.Array((), "uint8")
    schema = {"observation": rb.Ragged((2,), "uint8"), "action": byte, "env_info": {"n": byte}}
    for kind in ("serial", "cpu3", "gpu-groups"):
        refused = pytest.raises(rb.SchemaError, match=rf"^{start}.*\(env 3\)\. \w")
        with refused as caught, build(kind, make, policy, B=5, schema=schema) as sampler:
            sampler.collect()
        texts.add(str(caught.value))
    assert len(texts) == 1


@every_sampler
def test_crops_are_counted_for_each_rollout(kind):
    short = rb.Ragged((2,), "int64", overflow="crop")
    make, schema = partial(Scripted, [[1], [1, 2, 3]]), {"observation": short, "action": short}
    with build(kind, make, lambda step: [[7, 8, 9]] * len(step.first), schema=schema) as sampler:
        assert [sampler.collect().crops for _ in range(2)] == [{"observation": 6, "action": 12}] * 2
        assert sampler.get_attr("actions")[0][0].tolist() == [7, 8]


@every_sampler
def test_an_environment_may_reuse_its_memory_and_spoil_its_action(kind):
    class Spoiler(Counting):
        def step(self, action):
            result = super().step(action[0])
            action[:] = -1
            return result

    schema = {"action": rb.Array((1,), "float32")}
    with build(kind, partial(Spoiler, 2), lambda step: step.prev_action + 1, schema=schema) as sampler:
        rollout = sampler.collect()
    assert rollout.samples.action[:, 2, 0].tolist() == [1, 2, 1, 2]
    assert rollout.samples.observation[:, 2].tolist() == [[0, 0, 0], [0, 1, 1], [1, 0, 0], [1, 1, 1]]
    assert rollout.next_observation()[:, 2].tolist() == [[0, 1, 1], [0, 2, 2], [1, 1, 1], [1, 2, 2]]


@every_sampler
def test_observe_makes_every_stored_observation(kind):
    class Informing(Counting):
        def reset(self, seed=None):
            return super().reset(seed)[0], {"mask": [True, False]}

        def step(self, action):
            return *super().step(action)[:4], {"mask": [False, self.steps == 3]}

    def observe(observation, info):
        return {"step": observation[1], "mask": np.array(info.pop("mask"))}

    with build(kind, Informing, schema={"observation": None}, observe=observe) as sampler:
        rollout = sampler.collect()
        assert [len(seeds) for seeds in sampler.get_attr("seeds")] == [2] * 3
        assert sampler.evaluate(1) == [(0, 3, 3)]
    assert rollout.samples.observation.mask[:, 0].tolist() == [[1, 0], [0, 0], [0, 0], [1, 0]]
    finals = rollout.final_observations().observation
    assert (finals.mask.tolist(), finals.step.tolist()) == ([[False, True]] * 3, [3] * 3)


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_random_actions_arrive_in_their_space(space):
    make, maxima = partial(Scripted, ZERO, action_space=space), {"max_length": 3, "max_nodes": 3, "max_edges": 3}
    results = []
    for kind in ("serial", "cpu2"):
        with build(kind, make, T=12, schema={"action": None}, maxima=maxima) as sampler:
            results.append(as_bytes(sampler.collect().samples))
            taken = sampler.get_attr("actions")[2]
        assert all(action in space and type(action) is type(space.sample()) for action in taken)
        assert len(set(map(repr, taken))) > 1
    assert results[0] == results[1]


def test_random_actions_have_the_size_that_a_space_with_its_own_sample_gives():
    results, maxima = [], {"max_nodes": 20, "max_edges": 94, "max_length": 4}
    for kind in KINDS:
        with SAMPLERS[kind](Routing, None, rb.BatchSpec(25, 3), maxima=maxima, seed=0) as sampler:
            results.append(as_bytes(samples := sampler.collect().samples))
        assert (samples.action.length == samples.observation.positions.length).all()
        assert len(np.unique(samples.action.length)) > 1 and len(np.unique(samples.action.values)) > 10
    assert results[0] == results[1] == results[2]


@every_sampler
def test_an_environment_that_refuses_a_random_size_gets_the_fix(kind):
    class Pairs(Counting):
        action_space = spaces.Dict(pair=spaces.Sequence(spaces.Discrete(2)))

        def step(self, action):
            _, second = action["pair"]
            return super().step(second)

    sampler = build(kind, Pairs, schema={"action": None}, maxima={"max_length": 5})
    with sampler, pytest.raises((ValueError, rb.WorkerError), match=r"size at random.*rb.Padded\(values, length\)"):
        sampler.collect()


@pytest.mark.parametrize("sized", [spaces.Discrete, lambda n: spaces.Box(0, n if n > 2 else np.inf, ())])
def test_random_actions_follow_spaces_that_differ_and_change(sized):
    class Resizing(Counting):
        def reset(self, seed=None):
            self.rng = self.rng if seed is None else np.random.default_rng(seed)
            self.action_space = sized(int(self.rng.choice([2, 3, 50])))
            return super().reset(seed)

        def step(self, action):
            assert action in self.action_space
            return super().step(action)

    results, schema = [], {"action": rb.schema_from_space(sized(2))}
    for kind in SAMPLERS:
        with build(kind, Resizing, T=40, schema=schema) as sampler:
            results.append(sampler.collect().samples.action.tolist())
    assert all(result == results[0] for result in results) and np.max(results) > 20


@every_sampler
@pytest.mark.parametrize("clip", [False, True])
def test_clipping_reaches_only_the_environment(kind, clip):
    make = [partial(Scripted, ZERO, action_space=spaces.Box(-n, n, (2,))) for n in (1, 1, 2)]
    wild = lambda step: np.tile([5.0, -0.5], (len(step.first), 1))  # noqa: E731
    with build(kind, make, wild, schema={"action": None}, clip_actions=clip) as sampler:
        assert actions(sampler.collect()) == [-0.5, 5]
        taken = [history[0].tolist() for history in sampler.get_attr("actions")]
    assert taken == [[n if clip else 5, -0.5] for n in (1, 1, 2)]


@every_sampler
def test_cartpole_matches_gymnasium(kind):
    with SAMPLERS[kind]("CartPole-v1", None, rb.BatchSpec(60, 3), seed=1) as sampler:
        rollout, seeds = sampler.collect(), sampler.get_attr("np_random_seed")
    samples, successors = rollout.samples, rollout.next_observation()
    envs = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    observation, _ = envs.reset(seed=seeds)
    for t in range(60):
        np.testing.assert_array_equal(samples.observation[t], observation)
        observation, _, terminated, _, info = envs.step(samples.action[t])
        np.testing.assert_array_equal(samples.terminated[t], terminated)
        for b in range(3):
            np.testing.assert_array_equal(successors[t, b], (info["final_obs"] if terminated[b] else observation)[b])
    assert len(rollout.episodes) == samples.terminated.sum() > 3


@every_sampler
def test_evaluation_gives_each_environment_a_quota(kind):
    with build(kind, [partial(Counting, 2), partial(Counting, 20)], uniform, B=2) as sampler:
        assert sampler.evaluate(4) == [(0, 2, 2), (0, 2, 2), (1, 20, 20), (1, 20, 20)]
        assert [episode.length for episode in sampler.evaluate(3, max_steps=5)] == [2, 2, 5]
        assert sampler.evaluate(1, make_env=partial(Counting, 70)) == [(0, 70, 70)]
        many = [partial(Counting, n) for n in range(1, 6)]
        assert [episode.length for episode in sampler.evaluate(5, make_env=many)] == [1, 2, 3, 4, 5]
        assert sampler.get_attr("steps") == [0, 0]


def test_evaluation_has_seeds_of_its_own_and_leaves_training_alone():
    class Paying(Counting):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.seeds[0] + float(action), *rest

    results = []
    for kind in KINDS:
        with build(kind, partial(Paying, 1), uniform) as sampler, build("serial", partial(Paying, 1), uniform) as twin:
            results.append(sampler.evaluate(5))
            assert sampler.evaluate(5) == results[0] != sampler.evaluate(5, seed=1)
            seeds = [episode.total_reward for episode in sampler.evaluate(3, policy=Constant(0))]
            assert seeds == [int(episode.total_reward) for episode in results[0][::2]]
            assert len({*seeds, *(used[0] for used in sampler.get_attr("seeds"))}) == 6
            assert as_bytes(sampler.collect().samples) == as_bytes(twin.collect().samples)


@every_sampler
def test_reset_starts_new_episodes(kind):
    with build(kind, policy=uniform) as sampler:
        opening = actions(sampler.collect())
        sampler.reset()
        rollout = sampler.collect()
        assert rollout.samples.first[0].all() and not rollout.inputs().prev_action[0].any()
        assert rollout.episodes == [(b, 3, 3) for b in range(3)]
        assert not set(actions(rollout)) & set(opening)
        sampler.reset(seed=0)
        assert actions(sampler.collect()) == opening
        seeds = sampler.get_attr("seeds")[1]
        assert [seed for seed in seeds if seed is not None] == [seeds[0]] * 2 and type(seeds[0]) is int


def test_stagger_spreads_the_ends_and_reports_only_whole_episodes():
    results = []
    for kind in KINDS:
        with build(kind, partial(Counting, 10), T=20, B=8, stagger=9) as sampler:
            rollout = sampler.collect()
        samples = rollout.samples
        assert samples.truncated[:9].sum(0).tolist() == samples.truncated.sum(0).tolist() == [1] * 8
        assert len(set(samples.terminated.argmax(0))) > 3
        assert [episode[1:] for episode in rollout.episodes] == [(10, 10)] * 8
        results.append(as_bytes(samples))
    assert results[0] == results[1] == results[2]


@every_sampler
def test_attributes_are_reached_through_wrappers(kind):
    with SAMPLERS[kind]("CartPole-v1", None, rb.BatchSpec(2, 3)) as sampler:
        sampler.set_attr("gravity", [1, 2, 3])
        sampler.set_attr("tau", 0)
        assert sampler.get_attr("gravity") == [env.gravity for env in sampler.get_attr("unwrapped")] == [1, 2, 3]
        assert sampler.call("get_wrapper_attr", name="tau") == [0] * 3
        with pytest.raises((AttributeError, rb.WorkerError), match="nothing"):
            sampler.get_attr("nothing")
        with pytest.raises(rb.ConfigError, match="2 values for 3"):
            sampler.set_attr("tau", [1, 2])
        observation = sampler.collect().samples.observation
        np.testing.assert_array_equal(observation[0], observation[1])


@every_sampler
def test_one_environment_cannot_fill_two_columns(kind):
    envs = [Counting() for _ in range(3)]
    with pytest.raises(rb.ConfigError, match="already in use"):
        build(kind, lambda: envs[0])
    with build(kind, [lambda env=env: env for env in envs]) as sampler:
        if sampler.workers:  # the evaluation's processes have copies of their own
            assert len(sampler.evaluate(3)) == 3
        else:
            with pytest.raises(rb.ConfigError, match="already in use"):
                sampler.evaluate(3)
        assert len(sampler.collect().episodes) == 3


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize("make", [rb.CpuSampler, partial(rb.GpuSampler, device="cpu")])
def test_workers_follow_the_affinity_and_can_be_pinned(make):
    class Placed(Counting):
        observation_space, action_space = spaces.Box(-9, 9, (3,)), spaces.Discrete(2)

        def cores(self):
            return os.sched_getaffinity(0)

    allowed = sorted(os.sched_getaffinity(0))
    make = partial(make, Placed, None, rb.BatchSpec(1, 2), start_method="fork")
    for pin, cores in ((False, [set(allowed)] * 2), (True, [{c} for c in (allowed * 2)[:2]]), (allowed[-1:], None)):
        with make(workers=9, pin=pin) as sampler:
            assert (sampler.workers, sampler.call("cores")) == (2, cores or [set(pin)] * 2)
    os.sched_setaffinity(0, allowed[:1])
    try:
        with make() as sampler:
            assert sampler.workers == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"T": 0}, "T must be"),
        ({"workers": 0}, "workers must be"),
        ({"groups": 0}, "groups must be"),
        ({"device": "tpu"}, "device must be"),
        ({"pin": [10**6]}, "pin"),
        ({"start_method": "thread"}, "start_method must be"),
        ({"seed": -1}, "seed must be"),
        ({"stagger": 0.5}, "stagger must be"),
        ({"observe": 3}, "observe must be"),
        ({"policy": Constant}, "policy must be"),
        ({"make_env": Counting()}, "make_env must be"),
        ({"make_env": [Counting]}, "1 entries, but B is 3"),
        ({"make_env": dict}, "must return one environment"),
        ({"make_env": "Nowhere-v0"}, "no environment 'Nowhere-v0'"),
        ({"schema": {"obs": NUMBER}}, "unknown key 'obs'"),
        ({"schema": {"action": None}}, "action: the environment has no action_space"),
        ({"T": 10**6, "schema": {"state": rb.Array((10**6,), "float32")}}, "is available"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(rb.RLBuffersError, match=message) as caught:
        build("gpu", **options)
    assert not isinstance(caught.value, rb.WorkerError)
