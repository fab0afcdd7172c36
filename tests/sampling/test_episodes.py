"""`collect_episodes` and reset options, against each episode played alone."""

import os
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.buffers import allocate
from rlbuffers.core.tree import tree_map
from rlbuffers.sampling.episodes import assembler
from tests.sampling.kit import NUMBER, SAMPLERS, as_bytes, remembering, whole

pytestmark = pytest.mark.usefixtures("nothing_is_left")
STATE = {"state": NUMBER}
TOKENS = rb.Ragged((None,), "int64")


class Task(gym.Env):
    """Observes [its seed's low bits, the option `level`, step]. The seed or the option `length` sets its length."""

    observation_space, action_space = gym.spaces.Box(-1e9, 1e9, (3,)), gym.spaces.Box(-1e9, 1e9, ())

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        options = {} if options is None else options
        self.tag, self.level, self.steps = (seed or 0) % 2**20, options.pop("level", 0), 0
        self.length = options.get("length") or self.np_random.integers(1, 12)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == self.length
        reward = float(self.np_random.random() + action)
        return (
            self.observe(),
            reward,
            bool(over and self.length % 2),
            bool(over and not self.length % 2),
            {"t": self.steps},
        )

    def observe(self):
        return np.array([self.tag, self.level, self.steps], np.float32)


class Dialogue(Task):
    """Observes all tokens so far, and takes any number of them."""

    def observe(self):
        self.tokens = self.tokens if self.steps else [self.tag]
        return self.tokens

    def step(self, action):
        self.tokens = [*self.tokens, *action.tolist()]
        return super().step(len(action))


def speaking(step):
    """Says 1 to 3 tokens, which depend on every input."""
    counts = 1 + (step.random()[:, 0] * 3).astype(int)
    said = rb.unpad(step.prev_action)
    action = [
        [seen + len(last)] * count for seen, last, count in zip(step.observation.length, said, counts, strict=True)
    ]
    return rb.Decision(action, {"log_prob": [[-0.5] * count for count in counts]}, state=action)


SPEECH = {"observation": TOKENS, "action": TOKENS, "state": TOKENS, "policy_info": {"log_prob": rb.Ragged((None,))}}


def sampler_of(kind, make_env=Task, policy=remembering, T=4, B=3, schema=STATE, **options):
    return SAMPLERS[kind](make_env, policy, rb.BatchSpec(T, B), schema=schema, **{"seed": 0, **options})


class Sharing(Task):
    """Leaves its options as they are, since a vector environment gives one dict to several."""

    def reset(self, seed=None, options=None):
        return super().reset(seed, options and dict(options))


def vector_of(mode):
    return gym.vector.SyncVectorEnv([Sharing] * 3, autoreset_mode=mode)


def lagging():
    env = vector_of("NextStep")
    env.resets_partially = False
    return env


def same_step_only():
    env = vector_of("SameStep")
    env.resets_partially = False
    return env


def test_each_column_is_the_episode_that_its_seed_and_options_give():
    seeds, options = [5, 0, 2**31 - 1, 7, 5], [{"level": i, "length": 9 * (i == 3)} for i in range(5)]
    with sampler_of("serial", schema=STATE | {"env_info": {"t": NUMBER}}) as sampler:
        rollout = sampler.collect_episodes(5, seeds=np.array(seeds), options=options, repeats=2)
        sampler.collect()  # the result is the caller's own
    samples, inputs, following = rollout.samples, rollout.inputs(), rollout.next_observation()
    assert rollout.group.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4] and options[1] == {"level": 1, "length": 0}
    assert len(set(samples.action[0].tolist())) == 10 and rollout.mask[-1].any()
    for b, episode in enumerate(rollout.episodes):
        env, total = Task(), 0.0
        observation, _ = env.reset(seed=seeds[b // 2], options=dict(options[b // 2]))
        for t in range(env.length):
            assert (samples.observation[t, b] == observation).all() and samples.first[t, b] == (t == 0)
            assert remembering(inputs[t, b : b + 1]._rewound()).action == samples.action[t, b]
            observation, reward, *flags, _ = env.step(samples.action[t, b])
            assert [samples.terminated[t, b], samples.truncated[t, b]] == flags and samples.env_info.t[t, b] == t + 1
            assert samples.reward[t, b] == np.float32(reward) and (following[t, b] == observation).all()
            total += reward
        assert episode == (b, env.length, total) and rollout.mask[:, b].sum() == env.length
    for tree in (samples, following, inputs.prev_action, inputs.prev_reward):
        assert not any(any(data) for *_, data in as_bytes(tree[~rollout.mask]).values())


@pytest.mark.parametrize("task", [{}, {"make_env": Dialogue, "policy": speaking, "schema": SPEECH}, {"policy": None}])
def test_the_bytes_depend_on_neither_the_sampler_nor_its_size(task):
    results = []
    for kind, T, B in [("serial", 50, 1), ("serial", 1, 40), ("cpu3", 3, 4), ("gpu-groups", 5, 4), ("gpu-ready", 4, 5)]:
        with sampler_of(kind, T=T, B=B, **task) as sampler:
            rollouts = [sampler.collect_episodes(7, repeats=3), sampler.collect_episodes(2, max_steps=2)]
            results.append([contents(rollout) for rollout in rollouts])
    assert all(result == results[0] for result in results)


def contents(rollout):
    def arrays(leaf):
        return tree_map(arrays, tuple(leaf)) if isinstance(leaf, rb.Jagged) else leaf

    parts = rollout.samples, rollout.inputs(), rollout.next_observation(), rollout.final_observations()
    return as_bytes(tree_map(arrays, parts)), rollout.episodes


@pytest.mark.parametrize(
    "make_env", [*(partial(vector_of, mode) for mode in ("NextStep", "SameStep", "Disabled")), lagging, same_step_only]
)
def test_a_vector_environment_plays_the_same_episodes_in_waves(make_env):
    each = make_env not in (lagging, same_step_only)
    options = [{"level": i} for i in range(5)] if each else None
    calls = [{"n": 5, "repeats": 2, "options": options}, {"n": 4, "max_steps": 3}, {"n": 1}]
    with sampler_of("serial") as sampler:
        expected = [contents(sampler.collect_episodes(**call)) for call in calls]
    for kind, B in [("serial", 3), ("cpu2", 9), ("gpu", 6)]:
        with sampler_of(kind, make_env, B=B) as sampler:
            assert [contents(sampler.collect_episodes(**call)) for call in calls] == expected
            assert sampler.collect().samples.first[0].all()


def test_the_policy_sees_only_running_episodes_and_a_free_environment_takes_the_next():
    seen, lengths = [], [20, 1, 2, 3, 4, 10]

    def policy(step):
        seen.append(step.env_id.tolist())
        return np.zeros(len(step.first))

    with sampler_of("serial", policy=policy, T=8, B=2, schema={"policy_info": {}}) as sampler:
        sampler.collect_episodes(6, options=[{"length": length} for length in lengths])
        assert seen == [[0, b] for b in range(1, 6) for _ in range(lengths[b])]
        seen.clear()
        sampler.collect_episodes(2, options=[{"length": 1}, {"length": 3}])
        assert seen == [[0, 1], [1], [1]]


def test_default_seeds_follow_the_samplers_seed_and_the_call_and_survive_a_saved_state():
    def tags(sampler):
        return sampler.collect_episodes(4).samples.observation[0, :, 0].tolist()

    with sampler_of("serial") as sampler, sampler_of("cpu2", seed=1) as other:
        first, state, second = tags(sampler), sampler.state_dict(), tags(sampler)
        assert len({*first, *second, *tags(other)}) == 12
        assert other.load_state_dict(state).exact and tags(other) == second
        assert whole(other.collect()) == whole(sampler.collect())
        sampler.reset(seed=0)
        assert tags(sampler) == first


def test_running_episodes_are_cut_and_later_ones_differ_even_after_repeats():
    with sampler_of("cpu2", B=4) as sampler:
        replay = rb.Replay(sampler.schema, 1000)
        replay.extend(next(sampler.stream()))
        episodes = sampler.collect_episodes(1, repeats=4)
        rollout = sampler.collect()
        assert rollout.samples.first[0].all() and rollout.mask.all() and rollout.index == episodes.index + 1
        assert len(set(rollout.samples.observation[0, :, 0].tolist())) == 4


def test_a_module_gets_tensors_and_the_result_feeds_the_learner():
    class Linear(torch.nn.Linear):
        def forward(self, step):
            return super().forward(step.observation[:, 2:])[:, 0]

    net = Linear(1, 1)
    with sampler_of("cpu2", policy=net, schema={}) as sampler:
        rollout = sampler.collect_episodes(9, max_steps=6)
    samples, mask = rollout.samples, rollout.mask
    assert np.allclose(samples.action[mask], net(rb.to_torch(rollout.inputs()[mask])).detach())
    next_value = rollout.next_values(samples.observation[..., 2], lambda step: step.observation[:, 2])
    assert (next_value == mask * np.arange(1, 7)[:, None]).all() and samples.truncated[5].any()
    _, returns = rb.gae(samples.reward, 0 * next_value, 0 * next_value, samples.terminated, samples.truncated, 1, 1)
    assert np.allclose(returns[0], [episode.total_reward for episode in rollout.episodes])
    assert sum(len(batch.reward) for batch in rb.minibatches(samples, size=8, mask=mask)) == mask.sum()


def test_memory_follows_the_real_steps():
    with sampler_of("cpu2", Dialogue, speaking, T=16, schema=SPEECH) as sampler:
        rollout = sampler.collect_episodes(100, options=[{"length": 1 if i else 100} for i in range(100)])
    data = rollout.samples.observation.values.nbytes
    assert rollout._contents.heap.cursor[0] < 1.3 * data and not rollout.samples.observation.length[~rollout.mask].any()


def test_an_endless_episode_is_refused_and_the_sampler_goes_on(monkeypatch):
    with sampler_of("serial", T=32, B=2) as sampler:
        monkeypatch.setattr(assembler, "MAX_SIDE", 1000)
        with pytest.raises(rb.MemoryLimitError, match=r"column 1 has passed 1,000 steps.*max_steps"):
            sampler.collect_episodes(2, options=[{}, {"length": -1}])
        monkeypatch.setattr(allocate, "available_memory", lambda: 0)
        with pytest.raises(rb.MemoryLimitError, match="max_steps"):
            sampler.collect_episodes(20_000, options={"length": -1})
        assert sampler.collect_episodes(2, options={"length": -1}, max_steps=40).samples.truncated[39].all()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"n": 0}, "n must be"),
        ({"seeds": [1, 2]}, "2 items for 3 episodes"),
        ({"seeds": 4}, "list of 3"),
        ({"seeds": [1, -2, 3]}, r"seeds\[1\]"),
        ({"options": [{}] * 6, "repeats": 2}, "6 items for 3 episodes"),
        ({"options": ["a", "b", "c"]}, "must be a dict"),
        ({"options": {"a": (x for x in ())}}, "cannot be copied"),
        ({"max_steps": 0}, "max_steps"),
        ({"n": 10**9}, "at most 1,048,576"),
    ],
)
def test_bad_arguments_leave_the_running_episodes_alone(arguments, words):
    with sampler_of("serial") as sampler, sampler_of("serial") as other:
        with pytest.raises(rb.ConfigError, match=words):
            sampler.collect_episodes(**{"n": 3, **arguments})
        assert whole(sampler.collect()) == whole(other.collect())


def test_a_vector_environment_refuses_what_it_cannot_honour():
    with rb.SerialSampler(gym.make_vec("CartPole-v1", 4), None, rb.BatchSpec(8, 4), seed=0) as sampler:
        for arguments in ({"seeds": [1, 2]}, {"repeats": 2}, {"options": [{"low": 0}, {"low": 0.01}]}):
            with pytest.raises(rb.ConfigError, match="single environments"):
                sampler.collect_episodes(2, **arguments)
        rollout = sampler.collect_episodes(6, options={"low": 0.02, "high": 0.03})
        assert (rollout.samples.reward == rollout.mask).all() and (rollout.samples.observation[0] > 0.019).all()
    with sampler_of("serial", vector_of("SameStep")) as sampler, pytest.raises(rb.ConfigError, match="DISABLED"):
        sampler.reset(options={"level": 1})


class Mortal(Task):
    """Dies or hangs at the step `at`, unless the file `spared` exists, which it makes if it is to die `once`."""

    def reset(self, seed=None, options=None):
        self.plan = dict(options or {})
        return super().reset(seed, options)

    def step(self, action):
        if self.plan.get("at") == self.steps and not os.path.exists(self.plan["spared"]):
            if self.plan.get("once"):
                open(self.plan["spared"], "w").close()
            time.sleep(60) if self.plan.get("hang") else os._exit(3)
        return super().step(action)


@pytest.mark.parametrize(
    ("kind", "hang"), [("cpu2", False), ("gpu-groups", False), ("gpu-ready", False), ("cpu2", True)]
)
def test_the_episodes_of_a_replaced_worker_are_played_again(kind, hang, tmp_path):
    options = [{"length": 10}] * 7
    options[2] = {"length": 10, "at": 6, "spared": str(tmp_path / "spared"), "once": True, "hang": hang}
    with sampler_of(kind, Mortal, B=4, on_failure="restart", timeout=2 if hang else None) as sampler:
        rollout = sampler.collect_episodes(7, options=options)
    with sampler_of("serial", Mortal) as sampler:
        assert contents(rollout) == contents(sampler.collect_episodes(7, options=options))
    assert len(rollout.restarts) == 1


def test_an_episode_that_always_kills_its_worker_is_given_up(tmp_path):
    sampler = sampler_of("cpu2", Mortal, on_failure="restart", max_restarts=1)
    with sampler, pytest.raises(rb.WorkerError, match="gave up"):
        sampler.collect_episodes(1, options={"length": 10, "at": 6, "spared": str(tmp_path / "never")})


@pytest.mark.parametrize(
    ("kind", "make_env"), [("serial", Task), ("gpu", Task), ("cpu2", partial(vector_of, "NextStep"))]
)
def test_options_reach_every_reset_until_the_next(kind, make_env):
    def levels(rollout):
        return [set(column) for column in rollout.samples.observation[..., 1].T.tolist()]

    with sampler_of(kind, make_env, T=30) as sampler, sampler_of("serial", make_env, T=30) as resumed:
        sampler.reset(options={"level": 4})
        assert levels(sampler.collect()) == [{4}] * 3
        assert sampler.collect_episodes(2).samples.observation[0, :, 1].tolist() == [4, 4]
        sampler.reset(3, [{"level": 1}, None, {"level": 3}])
        assert levels(sampler.collect()) == [{1}, {0}, {3}]
        resumed.load_state_dict(sampler.state_dict())
        assert levels(resumed.collect()) == [{1}, {0}, {3}]
        with pytest.raises(rb.ConfigError, match="2 items for 3 environments"):
            sampler.reset(options=[{}, {}])
        sampler.reset()
        assert levels(sampler.collect()) == [{0}] * 3


def test_a_replaced_worker_gets_the_options(tmp_path):
    with sampler_of("cpu2", Mortal, on_failure="restart") as sampler:
        sampler.reset(options={"level": 2, "length": 9, "at": 1, "spared": str(tmp_path / "spared"), "once": True})
        rollout = sampler.collect()
        assert rollout.restarts and (rollout.samples.observation[..., 1] == 2).all()
