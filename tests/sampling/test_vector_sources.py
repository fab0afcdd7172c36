"""Vector environments as a source. The oracle is a sampler of the same single environments, or a plain loop."""

import os
import warnings
from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import rlbuffers as rb
from tests.sampling.kit import (
    FAULTS,
    KINDS,
    NUMBER,
    SAMPLERS,
    Constant,
    Counting,
    Walk,
    actions,
    as_bytes,
    remembering,
    whole,
)

pytestmark = pytest.mark.filterwarnings("ignore:Env .* steps ahead", "ignore:.*precision lowered")
MODES = ("NextStep", "SameStep", "Disabled", "lagging")
EXTRAS = {"state": NUMBER, "env_info": {"steps": rb.Array((), "int64"), "last": rb.Maybe(NUMBER)}}


class Spaces(gym.Env):
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-9, 9, ())


class GymWalk(Walk, Spaces):
    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], {"tag": -1}

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(float(action))
        info = {"steps": self.steps, "tag": self.steps} | ({"last": reward} if terminated or truncated else {})
        return observation, reward, bool(terminated), bool(truncated), info


class GymCounting(Counting, Spaces):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation.copy(), *rest

    def reset(self, seed=None, options=None):
        return super().reset(seed)


def vector(mode, makers, kind=SyncVectorEnv, **options):
    env = kind(makers, autoreset_mode="NextStep" if mode == "lagging" else mode, **options)
    if mode == "lagging":
        env.resets_partially = False
    return env


def walks(mode, count=4, **options):
    return partial(vector, mode, [GymWalk] * count, **options)


def build(kind, make_env, policy=remembering, T=5, B=4, **options):
    return SAMPLERS[kind](make_env, policy, rb.BatchSpec(T, B), **{"seed": 0, "schema": EXTRAS, **options})


def everything(rollout):
    values = rollout.next_values(rollout.samples.reward, lambda step: step.state + step.observation[:, 2])
    return whole(rollout), as_bytes([rollout.final_observations(), rollout.bootstrap_observation, values])


def story(sampler):
    told = [everything(sampler.collect()) for _ in range(6)]
    sampler.reset(seed=3)
    return told + [everything(rollout) for _, rollout in zip(range(4), sampler.stream(), strict=False)]


def tagged(observation, info):
    return np.append(observation, info["tag"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "width"), [("serial", 4), ("serial", 1), ("cpu3", 2), ("gpu", 4), ("gpu-groups", 2)])
@pytest.mark.parametrize("observe", [None, tagged])
def test_the_bytes_are_those_of_single_environments(mode, kind, width, observe):
    make_env = walks(mode, width, copy=False)
    with build("serial", GymWalk, observe=observe) as single, build(kind, make_env, observe=observe) as sampler:
        assert story(sampler) == story(single)
        assert sampler.workers == {"serial": 0, "gpu": 1}.get(kind, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_instance_steps_in_the_caller_and_stays_open(mode, kind):
    env = walks(mode)()
    with build("serial", GymWalk, T=1) as single, build(kind, env, T=1) as sampler:
        assert story(sampler) == story(single) and sampler.workers == 0
        assert sampler.evaluate(5) == single.evaluate(5)
    assert not env.closed


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_stateless_wrappers_are_reset_through_the_mask(mode):
    env = wrappers.DictInfoToList(wrappers.TransformReward(walks(mode)(), np.copy))
    with build("serial", GymWalk, observe=tagged) as single, build("serial", env, observe=tagged) as sampler:
        assert story(sampler) == story(single) and not sampler.collect().stale.any()


@pytest.mark.parametrize("mode", MODES)
def test_async_in_a_worker(mode, nothing_is_left):
    with build("serial", GymWalk) as single, build("cpu1", walks(mode, kind=AsyncVectorEnv, context="fork")) as sampler:
        assert story(sampler) == story(single)


@pytest.mark.parametrize("mode", MODES[:3])
def test_our_own_vector_env(mode):
    from rlbuffers.interop.vector.env import VectorEnv

    make_env = walks(mode, kind=VectorEnv, workers=2, start_method="fork")
    with build("serial", GymWalk, stagger=3) as single, build("serial", make_env, stagger=3) as sampler:
        assert story(sampler) == story(single)


@pytest.mark.parametrize("mode", MODES)
def test_episodes_of_two_and_three_steps_for_long(mode):
    makers = [partial(GymCounting, 2), partial(GymCounting, 3, "truncated")]
    options = {"policy": None, "T": 7, "B": 2, "schema": None}
    with build("serial", makers, **options) as single, build("serial", vector(mode, makers), **options) as sampler:
        for _ in range(60):
            assert whole(rollout := sampler.collect()) == whole(single.collect())
            assert (rollout.next_observation()[..., :2] - rollout.samples.observation[..., :2] == [0, 1]).all()
        assert rollout.stale[1] == (7 if mode == "lagging" else 0)


@pytest.mark.parametrize("mode", MODES)
def test_only_stale_rows_are_of_an_older_policy(mode):
    makers, policy = [partial(GymCounting, 2), partial(GymCounting, 30)], Constant(0)
    with build("cpu1", partial(vector, mode, makers), policy, T=8, B=2, schema=None) as sampler:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for policy.value in range(1, 6):
                rollout = sampler.collect()
                assert ((rollout.samples.action < policy.value) == (np.arange(8)[:, None] < rollout.stale)).all()
        assert sum("steps ahead" in str(each.message) for each in caught) == rollout.stale.any() == (mode == "lagging")
        sampler.reset()
        assert actions(sampler.collect()) == [5]


def test_a_final_observation_that_same_step_mode_overwrites_is_reported():
    class Reusing(GymCounting):
        step = Counting.step

    with build("serial", vector("NextStep", [Reusing]), None, B=1, schema=None) as sampler:
        assert sampler.collect().final_observations().observation[0, 1] == 3
    sampler = build("serial", vector("SameStep", [Reusing]), None, B=1, schema=None)
    with sampler, pytest.warns(RuntimeWarning, match="overwrites the final observation"):
        sampler.collect()


class Rich(gym.Env):
    """It observes the action that it got."""

    observation_space = action_space = spaces.Dict(
        text=spaces.Text(4),
        pair=spaces.Tuple((spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2,)))),
        items=spaces.Sequence(spaces.Discrete(5)),
        either=spaces.OneOf((spaces.Discrete(2), spaces.MultiBinary(2))),
        graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        graph = spaces.GraphInstance(np.zeros((1, 2), np.float32), None, None)
        return {"text": "new", "pair": (1, np.zeros(2, "f")), "items": (), "either": (0, 0), "graph": graph}, {}

    def step(self, action):
        return action, 1.0, self.np_random.random() < 0.3, False, {}


@pytest.mark.parametrize("mode", MODES)
def test_every_space(mode):
    options = {"policy": None, "B": 3, "schema": None, "maxima": {"max_length": 3, "max_nodes": 3, "max_edges": 4}}
    with build("serial", Rich, **options) as single, build("serial", vector(mode, [Rich] * 3), **options) as sampler:
        for _ in range(3):
            assert whole(sampler.collect()) == whole(single.collect())


@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("kind", KINDS)
def test_stagger_and_resuming(mode, kind):
    with build("serial", GymWalk, stagger=8) as single, build(kind, walks(mode, 2), stagger=8) as sampler:
        assert everything(sampler.collect()) == everything(single.collect())
        state = sampler.state_dict()
        with build("serial", walks(mode, 2), seed=9) as other:
            assert other.load_state_dict(state).exact
            assert all(everything(other.collect()) == everything(single.collect()) for _ in range(3))
    for unlike in (GymWalk, walks(mode, 4), walks("lagging", 2)):
        with build("serial", unlike) as other, pytest.warns(RuntimeWarning, match="4 of 4"):
            other.load_state_dict(state)
            assert other.collect().samples.first[0].all()


def test_a_lagging_source_resumes_with_new_episodes():
    with build("serial", walks("lagging")) as sampler, pytest.warns(RuntimeWarning, match="ahead of one another"):
        sampler.collect()
        sampler.load_state_dict(sampler.state_dict())
        rollout = sampler.collect()
        assert rollout.samples.first[0].all() and not rollout.stale.any() and rollout.index == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_has_quotas_and_a_step_limit(mode, kind):
    make_env = partial(vector, mode, [partial(GymCounting, 2), partial(GymCounting, 20)])
    with build(kind, make_env, None, B=2, schema=None) as sampler:
        assert [episode.total_reward for episode in sampler.evaluate(4)] == [2, 2, 20, 20]
        assert [episode.length for episode in sampler.evaluate(3, max_steps=7)] == [2, 2, 7]
        assert sampler.evaluate(1) == [(0, 2, 2.0)]
        assert [episode.length for episode in sampler.evaluate(2, make_env=GymCounting)] == [3, 3]
        assert sampler.collect().samples.first[0].all()
    with build(kind, GymCounting, None, B=3, schema=None) as sampler:
        assert [episode.length for episode in sampler.evaluate(5, make_env=make_env)] == [2, 2, 20, 2, 20]


class Lottery(gym.Env):
    """Pays a number that each reset draws. The action 1 ends the episode at once, and 0 lets it last for 40 steps."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize, self.steps = self.np_random.random(), 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        over = bool(action) or self.steps == 40
        return 0, self.prize * over, over, False, {}


def test_two_policies_are_evaluated_on_the_same_distinct_instances():
    with rb.SerialSampler(lambda: gym.vector.SyncVectorEnv([Lottery] * 2), None, rb.BatchSpec(8, 2), seed=0) as sampler:
        quick, slow = (
            [episode.total_reward for episode in sampler.evaluate(6, policy=lambda step, a=a: step.env_id * 0 + a)]
            for a in (1, 0)
        )
    assert quick == slow and len(set(quick)) == 6


@pytest.mark.parametrize("kind", KINDS)
def test_attributes_reach_the_single_environments(kind):
    with build(kind, lambda: wrappers.ClipReward(walks("NextStep", 2)(), 0, 1)) as sampler:
        sampler.set_attr("steps", [0, 1, 0, 1])
        assert sampler.get_attr("steps") == [0, 1, 0, 1] == [seen[2] for seen in sampler.call("observe")]


def test_a_worker_with_a_vector_environment_is_replaced():
    with build("cpu2", walks("NextStep", 2), on_failure="restart", timeout=30) as sampler:
        sampler.collect()
        os.kill(sampler.call("pid")[3], 9)
        rollout = sampler.collect()
        assert rollout.restarts[0].envs == (2, 3) and rollout.samples.first[0, 2:].all()


def test_wrappers_keep_their_statistics():
    def make_env():
        return wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(walks("NextStep")()))

    schema = {"state": NUMBER, "env_info": {"episode": rb.Maybe({"l": rb.Array((), "int64")})}}
    with build("serial", make_env, T=30, schema=schema) as sampler:
        rollout = sampler.collect()
        recorded = rollout.samples.env_info.episode
        assert recorded.values.l[recorded.present].tolist() == [episode.length for episode in rollout.episodes]
        assert not sampler.collect().stale.any()


def test_a_wrapped_instance_is_copied_for_an_evaluation():
    env = wrappers.TransformReward(walks("NextStep")(), lambda reward: reward * 0 + 2)
    with build("serial", env) as sampler, build("serial", GymWalk) as single:
        assert [2 * e.length for e in single.evaluate(4)] == [e.total_reward for e in sampler.evaluate(4)]
        assert as_bytes(sampler.collect().samples.observation) == as_bytes(single.collect().samples.observation)


class Recorder(gym.vector.VectorWrapper):
    """Keeps each column's real transitions, as a user of next-step mode would."""

    def reset(self, **options):
        result = self.env.reset(**options)
        self.last, self.over, self.steps = result[0].copy(), np.zeros(self.num_envs, bool), defaultdict(list)
        return result

    def step(self, chosen):
        observation, reward, terminated, truncated, _ = result = self.env.step(chosen)
        for b in np.flatnonzero(~self.over):
            row = self.last[b], chosen[b], np.float32(reward[b]), observation[b], terminated[b], truncated[b]
            self.steps[b].append([np.asarray(part).tobytes() for part in row])
        self.last, self.over = observation.copy(), terminated | truncated
        return result


def transitions(sampler, rollouts):
    steps = defaultdict(list)
    for _ in range(rollouts):
        rollout = sampler.collect()
        s, successors = rollout.samples, rollout.next_observation()
        for t, b in np.ndindex(s.reward.shape):
            row = s.observation, s.action, s.reward, successors, s.terminated, s.truncated
            steps[b].append([part[t, b].tobytes() for part in row])
    return steps


def native_cartpole(count=4):
    return gym.make_vec("CartPole-v1", count, max_episode_steps=25)


def ale(**options):
    ale_py = pytest.importorskip("ale_py.vector_env")
    return ale_py.AtariVectorEnv("breakout", 2, num_threads=1, max_num_frames_per_episode=130, stack_num=1, **options)


def pool(count=4, **options):
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium("CartPole-v1", num_envs=count, num_threads=1, max_episode_steps=25, **options)


@pytest.mark.parametrize("make_env", [native_cartpole, lambda: wrappers.NormalizeObservation(native_cartpole()), pool])
def test_an_unknown_wrapper_loses_and_repeats_no_step(make_env):
    env = Recorder(make_env())
    with build("serial", env, None, T=16, schema=None) as sampler:
        steps = transitions(sampler, 12)
    assert all(steps[b] == env.steps[b][: 12 * 16] for b in range(4))


@pytest.mark.parametrize(
    "make_env", [pool, ale, partial(ale, autoreset_mode="SameStep"), partial(ale, episodic_life=True)]
)
def test_native_pools_give_what_their_own_next_step_mode_does(make_env):
    plain = make_env()
    if getattr(plain, "autoreset_mode", None) is AutoresetMode.SAME_STEP:
        plain = ale()
    plain.resets_partially, told = False, []
    for env in (plain, make_env()):
        with build("serial", env, None, T=25, B=env.num_envs, schema=None) as sampler:
            told.append([whole(sampler.collect()) for _ in range(3)])
            assert sampler.collect().stale.any() == (env is plain)
    assert told[0] == told[1] and any(episodes for _, episodes, *_ in told[0])


def test_envpool_gives_the_same_steps_and_resets_with_and_without_their_infos():
    def told(observe):
        with build("serial", pool(), None, T=60, schema=None, observe=observe) as sampler:
            return whole(sampler.collect())

    assert told(lambda observation, info: observation if "elapsed_step" in info else None) == told(None)


def test_an_envpool_whose_step_was_replaced_is_stepped_through_that():
    env = pool()
    step = env.step
    env.step = lambda actions: (lambda observation, reward, *rest: (observation, reward * 3, *rest))(*step(actions))
    with build("serial", env, None, T=30, schema=None) as sampler:
        assert (sampler.collect().samples.reward == 3).all()


@pytest.mark.parametrize("kind", KINDS)
def test_native_cartpole_follows_its_physics_and_never_lags(kind):
    single = gym.make("CartPole-v1").unwrapped
    with build(kind, native_cartpole, None, T=60, schema=None) as sampler:
        sampler.collect()
        rollout = sampler.collect()
        assert len(sampler.evaluate(6)) == 6
        with pytest.raises(rb.ConfigError, match="cannot be reached"):
            sampler.get_attr("gravity")
    samples, successors = rollout.samples, rollout.next_observation()
    assert (
        not rollout.stale.any()
        and (samples.reward == 1).all()
        and abs(samples.observation[samples.first]).max() <= 0.05
    )
    assert samples.truncated.any() and max(episode.length for episode in rollout.episodes) == 25
    for place in np.ndindex(60, 4):
        single.state, single.steps_beyond_terminated = samples.observation[place].astype(float), None
        observation, _, terminated, _, _ = single.step(samples.action[place])
        np.testing.assert_allclose(successors[place], observation, atol=1e-5)
        assert terminated == samples.terminated[place]


def test_the_limits_of_native_pools_are_named():
    schema = {"env_info": {"lives": rb.Array((), "int32")}}
    with build("serial", ale(), None, B=2, schema=schema) as sampler:
        assert (sampler.collect().samples.env_info.lives == 5).all()
        with pytest.raises(rb.ConfigError, match="Give evaluate a make_env"):
            sampler.evaluate(1)
    with pytest.raises(rb.ConfigError, match="no info for an episode's last step"):
        build("serial", ale(autoreset_mode="SameStep"), None, B=2, schema=schema).collect()
    for make_env, B in ((partial(ale, batch_size=1), 2), (partial(pool, batch_size=2), 4)):
        with pytest.raises(rb.ConfigError, match="without batch_size"):
            build("serial", make_env, None, B=B)
    with pytest.raises(rb.ConfigError, match="same seeds"):
        build("serial", partial(pool, 2), None)
    with build("serial", [partial(pool, 2, seed=0), partial(pool, 2, seed=2)], None, schema=None) as sampler:
        with pytest.raises(rb.ConfigError, match="fixed when it is made"):
            sampler.reset(seed=1)
        assert len(sampler.evaluate(5)) == 5 and len(np.unique(sampler.collect().samples.observation[0], axis=0)) == 4


def claiming(claim, mode):
    env = walks(mode)()
    env.step, env.metadata = walks(mode)().step, {"autoreset_mode": claim}
    env.reset, env.autoreset_mode, env.resets_partially = env.step.__self__.reset, None, False
    return env


@pytest.mark.parametrize("kind", ["serial", "cpu2"])
@pytest.mark.parametrize(
    ("make_env", "options", "message"),
    [
        (walks("SameStep", 3), {}, "of 3, but B is 4"),
        ([walks("SameStep", 4)] * 2, {}, "the first of 4, but B is 4.* B to their total"),
        ([walks("SameStep", 1), walks("SameStep", 3)], {}, "all of one size"),
        ([walks("SameStep", 2), walks("lagging", 2)], {}, "of one size and kind"),
        ([GymWalk, walks("SameStep", 1)] * 2, {}, "of one size and kind"),
        (walks("lagging"), {"stagger": 3}, "stagger needs"),
        (partial(claiming, None, "SameStep"), {}, "does not say when it resets"),
        (partial(claiming, "NextStep", "SameStep"), {"schema": {"state": NUMBER}}, "but it does not"),
        (partial(claiming, "SameStep", "NextStep"), {"schema": {"state": NUMBER}}, "final observation did not come"),
        (walks("SameStep"), {"schema": {**EXTRAS, "env_info": {"last": NUMBER}}}, r"env_info.last: is missing.*env 0"),
        (walks("SameStep", 2), {"schema": {**EXTRAS, "observation": rb.Array(2)}}, "observation: got the shape"),
    ],
)
def test_what_cannot_be_done_is_named(kind, make_env, options, message, nothing_is_left):
    with pytest.raises(rb.RLBuffersError, match=message) as caught, build(kind, make_env, T=9, **options) as sampler:
        sampler.collect()
    assert not isinstance(caught.value, rb.WorkerError)


def test_supervision_is_refused_where_it_cannot_work():
    with pytest.raises(rb.ConfigError, match="Give a function that makes it"):
        build("cpu2", walks("SameStep")(), timeout=5)
    with pytest.raises(rb.ConfigError, match='"restart" needs'):
        build("cpu2", walks("lagging"), on_failure="restart")
    with pytest.raises(rb.ConfigError, match="Set B to 2"):
        build("serial", walks("SameStep", 2)())


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["SameStep", "lagging"])
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("instance", [False, True])
def test_a_module_on_cuda(mode, cuda_graph, instance):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    class Exact(torch.nn.Module):
        def forward(self, step):
            return rb.Decision(step.observation[:, 2] + step.prev_action / 2, None, step.state + 1)

    make_env = walks(mode)() if instance else walks(mode, 2)
    options = {"seed": 0, "schema": EXTRAS, "workers": 2, "groups": 2, "cuda_graph": cuda_graph}
    with (
        build("serial", GymWalk, Exact()) as single,
        rb.GpuSampler(make_env, Exact(), single.spec, **options) as sampler,
    ):
        assert all(whole(sampler.collect()) == whole(single.collect()) for _ in range(5))
        pairs = zip(range(5), sampler.stream(), single.stream(), strict=False)
        assert all(whole(ours) == whole(theirs) for _, ours, theirs in pairs)


class Mixed(gym.Env):
    """The types in its infos differ from step to step, and between environments."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, seed=None, options=None):
        self.t = 0
        return 0, {"cost": 0 if self.length == 1 else 0.25, "big": 0.5}

    def step(self, action):
        self.t += 1
        cost = (False, 0, 0.5, np.float32(0.25), 0.1)[(self.t + self.length) % 5]
        more = {"in": {"pair": np.array([cost, cost])}, "some": cost or None} if self.length > 1 else {}
        return 0, 0.0, self.t == self.length, False, {"cost": cost, "big": 2**60 + 1, **more}


MIXED, DOUBLE = [partial(Mixed, length) for length in (1, 2, 3, 9)], rb.Array((), "float64")


@pytest.mark.filterwarnings("error:env_info", "ignore:.*fork.*")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["sync", "async", "ours"])
def test_an_info_keeps_its_value_whatever_the_first_environment_returned(mode, kind):
    def told(make_env, fields):
        options = {"schema": {"env_info": fields}, "observe": lambda _, info: np.float64(info["cost"])}
        with build("serial", make_env, None, T=12, **options) as sampler:
            return whole(rollout := sampler.collect()), as_bytes(rollout.final_observations())

    ours = partial(rb.VectorEnv, workers=2, start_method="fork")
    env = vector(mode, MIXED, {"sync": SyncVectorEnv, "async": partial(AsyncVectorEnv, context="fork")}.get(kind, ours))
    plain = {"cost": DOUBLE, "big": rb.Array((), "int64")}
    try:
        for fields in (plain, {**plain, "in": rb.Maybe({"pair": rb.Array(2, "float64")}), "some": rb.Maybe(DOUBLE)}):
            assert told(env, fields) == told(MIXED, fields)
        assert env.reset()[1]["cost"].tolist() == [0, 0, 0, 0]  # for its other users, it is as Gymnasium made it
    finally:
        env.close()


def test_whole_numbers_for_a_float_field_from_a_stranger_give_one_warning():
    class Stranger:
        def __init__(self):
            inner = vector("SameStep", MIXED)
            self.num_envs, self.metadata, self.step = 4, inner.metadata, inner.step
            self.single_action_space = self.single_observation_space = spaces.Discrete(2)
            self._inner = inner

        def reset(self, seed=None):
            return self._inner.reset(seed=seed)

    schema = {"env_info": {"cost": DOUBLE}}
    with build("serial", Stranger(), None, schema=schema) as sampler, pytest.warns(match="env_info.cost") as caught:
        sampler.collect(), sampler.collect()
    assert len(caught) == 1


def test_an_interrupt_names_the_vector_environment():
    env = walks("SameStep")()
    env.step = lambda _: FAULTS["interrupt"]()
    with build("serial", env) as sampler, pytest.raises(KeyboardInterrupt, match="envs 0 to 3"):
        sampler.collect()


@pytest.mark.parametrize("place", [1, 2, 3])
@pytest.mark.parametrize("value", [None, np.zeros((4, 1), np.float32), np.zeros(1, np.float32)])
def test_rewards_and_flags_of_another_shape_are_refused(place, value):
    env = walks("SameStep")()
    step = env.step
    env.step = lambda chosen: tuple(value if i == place else part for i, part in enumerate(step(chosen)))
    with build("serial", env) as sampler, pytest.raises(rb.SchemaError, match=r"Return an array of shape \(4,\)"):
        sampler.collect()


@pytest.mark.parametrize(("place", "name"), [(1, "reward"), (2, "terminated"), (3, "truncated")])
@pytest.mark.parametrize("value", [np.zeros((4, 4), bool), [[False] * 4] * 4])
def test_several_rewards_or_flags_for_each_environment_are_described_as_they_came(place, name, value):
    env = walks("SameStep")()
    step = env.step
    env.step = lambda chosen: tuple(value if i == place else part for i, part in enumerate(step(chosen)))
    message = rf"{name}: got the shape \(4, 4\) from a vector environment of 4\. Return .* \(4,\).* Combine"
    with build("serial", env) as sampler, pytest.raises(rb.SchemaError, match=message):
        sampler.collect()
