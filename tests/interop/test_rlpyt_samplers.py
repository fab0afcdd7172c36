import contextlib
import multiprocessing
import os
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.interop import rlpyt
from tests.interop.rlpyt_kit import Agent, AgentInfo, Bare, Column, Counter, Diary, Game, Observation, flat, in_order

KINDS = [rlpyt.SerialSampler, rlpyt.CpuSampler, rlpyt.GpuSampler]
TWO = {"workers_cpus": [0, 1], "set_affinity": False}


@contextlib.contextmanager
def running(sampler, agent, affinity=TWO, seed=5, **options):
    before = set(multiprocessing.active_children())
    try:
        yield sampler.initialize(agent, affinity, seed, **options)
    finally:
        sampler.shutdown()
    assert set(multiprocessing.active_children()) <= before


def set_weight(agent, weight):
    with torch.no_grad():
        agent.model.weight.fill_(weight)


def compare_training(sampler, agent, batches, between=lambda itr: None, rank=0, world_size=1):
    (T, B), collector = sampler.batch_spec, sampler.CollectorCls.__name__
    options = {"traj_info_kwargs": {"discount": 0.5, "scale": 3}, "rank": rank, "world_size": world_size}
    with running(sampler, agent, bootstrap_value=True, **options):
        ranks = list(range(rank * B, rank * B + B))
        assert agent.initialized_with == ((2,), type(sampler) is rlpyt.CpuSampler, B * world_size, ranks)
        columns = [Column(5 + r, r, sampler.max_decorrelation_steps) for r in ranks]
        agent.to_device()
        reported = []
        for itr in range(batches):
            for each in (agent, *(column.agent for column in columns)):
                set_weight(each, 1 + itr % 3)
            samples, infos = sampler.obtain_samples(itr)
            agent.train_mode(itr)
            expected = [column.batch(itr, T, "Wait" in collector, "Gpu" in collector) for column in columns]
            got = flat(samples)
            assert got.pop(".agent.bootstrap_value").tolist() == [[value for _, value, _ in expected]]
            assert got.keys() == expected[0][0][0].keys()
            for path, array in got.items():
                wanted = np.array([[rows[t][path] for rows, _, _ in expected] for t in range(T)])
                np.testing.assert_array_equal(array, wanted, f"{path} at itr {itr}", strict=True)
            assert infos == in_order(ends for _, _, ends in expected)
            reported += infos
            rlpyt.buffer_method(samples, "zero_")  # a learner may write to its batch
            between(itr)
    assert len(reported) > 3 and all(type(info) is Diary for info in reported)
    assert any(info.DiscountedReturn < info.Return for info in reported) and Diary._scale == 3
    return reported


@pytest.mark.parametrize(
    ("kind", "collector", "T", "decorrelation"),
    [
        (rlpyt.SerialSampler, None, 7, 0),
        (rlpyt.SerialSampler, None, 1, 20),
        (rlpyt.SerialSampler, rlpyt.CpuWaitResetCollector, 5, 0),
        (rlpyt.SerialSampler, rlpyt.GpuWaitResetCollector, 1, 0),
        (rlpyt.CpuSampler, None, 7, 20),
        (rlpyt.CpuSampler, rlpyt.CpuWaitResetCollector, 5, 20),
        (rlpyt.GpuSampler, None, 7, 20),
        (rlpyt.GpuSampler, rlpyt.GpuWaitResetCollector, 5, 0),
    ],
)
def test_batches_and_trajectories_match_a_plain_loop(kind, collector, T, decorrelation):
    sampler = kind(Game, {}, T, 5, decorrelation, Diary, CollectorCls=collector)
    assert (sampler.batch_size, sampler.mid_batch_reset) == (T * 5, collector is None)
    compare_training(sampler, Agent(lock=True), 12, rank=1, world_size=3)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_workers_that_are_not_forked_follow_the_weights_too(kind):
    compare_training(kind(Game, {}, 6, 3, 10, Diary, start_method="spawn"), Agent(), 4)


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_matches_a_plain_loop_and_leaves_training_alone(kind):
    sampler = kind(Game, {}, 6, 4, 10, Diary, eval_n_envs=3, eval_env_kwargs={"bonus": 1.0}, eval_max_steps=125.0)
    agent, columns = Agent(), [Column(5 + 4 + b, decorrelation=None, bonus=1.0) for b in range(3)]

    def evaluate(itr):
        for each in (agent, *(column.agent for column in columns)):
            set_weight(each, 4 + itr)
        infos = sampler.evaluate_agent(itr)
        assert len(infos) > 9 and infos == in_order(column.evaluation(itr, 125 // 3) for column in columns)

    compare_training(sampler, agent, 4, between=evaluate)


@pytest.mark.parametrize(("kind", "steps"), [(KINDS[0], None), (KINDS[1], 1e9), (KINDS[2], 1e9)])
def test_evaluation_stops_at_the_step_that_has_enough_trajectories(kind, steps):
    sampler = kind(Game, {}, 2, 1, 0, Diary, 3, None, steps, 20)
    with running(sampler, Agent()):
        infos = sampler.evaluate_agent(0)
    ends = [Column(5 + 1 + b, decorrelation=None).evaluation(0, 100) for b in range(3)]
    last = sorted(t for own in ends for t, _ in own)[19]
    assert infos == in_order([end for end in own if end[0] <= last] for own in ends)


@pytest.mark.parametrize("trajectories", [None, 1000])
def test_an_evaluation_calls_the_agent_once_for_each_step(trajectories, monkeypatch):
    sampler, calls, step = KINDS[0](Game, {}, 2, 1, 0, Diary, 3, None, 3 * 41, trajectories), [], Agent.step
    with running(sampler, Agent()):
        monkeypatch.setattr(Agent, "step", lambda *inputs: calls.append(1) or step(*inputs))
        sampler.evaluate_agent(0)
    assert len(calls) == 41


@pytest.mark.parametrize("kind", KINDS)
def test_the_layout_and_the_examples(kind):
    sampler = kind(EnvCls=Game, env_kwargs={"limit": 2}, batch_T=4, batch_B=1, max_decorrelation_steps=0)
    with running(sampler, Agent(), {"workers_cpus": [[0], [0], [0]]}) as examples:
        early = sampler.samples_pyt
        samples, infos = sampler.obtain_samples(0)
    assert samples is early and samples.env.reward.data_ptr() == sampler.samples_np.env.reward.ctypes.data
    assert samples.agent._fields == ("action", "prev_action", "agent_info")
    assert samples.env._fields == ("observation", "reward", "prev_reward", "done", "env_info")
    assert type(samples.env.observation) is Observation and type(samples.agent.agent_info) is AgentInfo
    assert samples.env.prev_reward[1].data_ptr() == samples.env.reward.data_ptr()
    assert samples.env.env_info[1, 0].timeout and samples.env.env_info.lives[1:3].left.shape == (2, 1, 1)
    assert [(type(info), info.Length) for info in infos] == [(rlpyt.TrajInfo, 2)] * 2
    assert list(examples) == ["observation", "reward", "done", "env_info", "action", "agent_info"]
    assert examples["agent_info"].prev_rnn_state.shape == (1, 2) and examples["reward"].dtype == np.float32


Score = namedtuple("Score", "score")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("info", [None, (), rlpyt.namedarraytuple("Empty", [])()])
def test_plain_arrays_no_infos_and_no_hooks(kind, info):
    sampler, agent = kind(Counter, {"info": info}, 5, 2, 0), Bare(info)
    with running(sampler, agent, seed=None):
        for weight in (2, 3):
            set_weight(agent, weight)
            samples, infos = sampler.obtain_samples(weight)
            assert (samples.agent.action == weight).all() and (samples.env.reward == weight).all()
    assert samples.env.observation[:, 1, 0].tolist() == [1, 2, 3, 0, 1]
    assert samples.env.done[:, 0].tolist() == [False, False, True, False, False]
    assert [(info.Length, info.Return, info.NonzeroRewards) for info in infos] == [(4, 11, 4)] * 2


def test_a_trajectory_may_end_without_a_done():
    Info = namedtuple("Info", "traj_done")
    sampler = rlpyt.SerialSampler(Counter, {"info": Info(False), "env_info": Info(True)}, 5, 1, 0)
    with running(sampler, Bare()):
        samples, infos = sampler.obtain_samples(0)
    assert samples.env.observation.flatten().tolist() == [0, 1, 2, 0, 1]
    assert not samples.env.done.any() and [info.Length for info in infos] == [3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"env_info": Score(0.5)}, r"env_info.score: got 0.5, which int64 cannot hold \(env 0\). The first step sets"),
        ({"observation": np.zeros(2)}, r"observation: got the shape \(2,\).* The first step sets"),
        ({"reward": None}, "reward: got None"),
    ],
)
def test_a_value_that_does_not_fit_the_first_is_refused(kind, results, message):
    sampler = kind(Counter, {"info": Score(0), **results}, 5, 2, 0)
    with running(sampler, Bare()):
        with pytest.raises(rb.SchemaError, match=message):
            sampler.obtain_samples(0)
        with pytest.raises(rb.RLBuffersError, match="closed"):
            sampler.obtain_samples(1)


class Changing(Bare):
    """Its info is a `Pair` of float32 at first, and `later` from the third step on."""

    Pair = namedtuple("Pair", "first second")

    def step(self, observation, *others):
        usual = self.Pair(torch.zeros(2), torch.zeros(2))
        return super().step(observation, *others)[0], self.info if observation[0] >= 2 else usual


def test_an_agents_later_info_may_have_another_order_or_dtype():
    later = namedtuple("Pair", "second first")(np.full(2, 2.0), torch.ones(2, dtype=torch.bfloat16))
    sampler = rlpyt.SerialSampler(Counter, {}, 4, 2, 0)
    with running(sampler, Changing(later)):
        info = sampler.obtain_samples(0)[0].agent.agent_info
    assert (info.first[:, 1].tolist(), info.second[:, 1].tolist()) == ([0, 0, 1, 1], [0, 0, 2, 2])


@pytest.mark.parametrize("second", [torch.zeros(1), torch.zeros(2, 1), torch.zeros(()), None])
def test_an_agents_later_info_of_another_shape_is_refused(second):
    sampler = rlpyt.SerialSampler(Counter, {}, 4, 2, 0)
    agent = Changing(Changing.Pair(torch.zeros(2), second))
    with running(sampler, agent), pytest.raises(rb.SchemaError, match=r"agent_info\.second"):
        sampler.obtain_samples(0)


Inner = namedtuple("Inner", "hit where unused")
Outer = namedtuple("Outer", "grid inner")
PRESENT = Outer(np.full((2, 3), 0.5, np.float32), Inner(True, np.array([4, 5], np.uint8), None))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "third",
    [
        Outer(0, PRESENT.inner),
        Outer(PRESENT.grid, 0),
        Outer(np.float32(2), Inner(0, 0, None)),
        Outer([1, 2, 3], Inner(np.array(False), torch.tensor([7]), None)),
        1,
    ],
)
def test_an_info_is_spread_as_by_assignment(kind, third):
    """rlpyt's `GymEnvWrapper` gives 0 for whatever an info lacks."""
    expected = rlpyt.buffer_from_example(PRESENT, 4)
    expected[:] = PRESENT
    expected[2] = third
    sampler = kind(Counter, {"info": PRESENT, "env_info": third}, 4, 2, 0)
    with running(sampler, Bare()):
        got = flat(sampler.obtain_samples(0)[0].env.env_info[:, 1])
    np.testing.assert_equal(got, flat(expected))


@pytest.mark.parametrize("third", [None, ()])
def test_an_absent_info_is_zeros(third):
    sampler = rlpyt.SerialSampler(Counter, {"info": PRESENT, "env_info": third}, 4, 1, 0)
    with running(sampler, Bare()):
        assert sampler.obtain_samples(0)[0].env.env_info.grid.sum((1, 2, 3)).tolist() == [3, 3, 0, 3]


@pytest.mark.parametrize(
    ("third", "message"),
    [
        (Outer(np.zeros(2), 0), r"env_info.grid: got the shape \(2,\)"),
        (Outer(0, Inner(0, 0.5, None)), "env_info.inner.where: got 0.5"),
        (Outer(None, 0), "env_info.grid: got None"),
    ],
)
def test_an_info_that_spreading_would_change_is_refused(third, message):
    sampler = rlpyt.SerialSampler(Counter, {"info": PRESENT, "env_info": third}, 4, 1, 0)
    with running(sampler, Bare()), pytest.raises(rb.SchemaError, match=message):
        sampler.obtain_samples(0)


@pytest.mark.parametrize("collector", [rlpyt.CpuResetCollector, rlpyt.CpuWaitResetCollector])
@pytest.mark.parametrize("last", [None, 0])
def test_a_trajectorys_last_observation_may_be_anything(collector, last):
    sampler = rlpyt.SerialSampler(Counter, {"observation": last, "done": True}, 3, 1, 0, CollectorCls=collector)
    with running(sampler, Bare()):
        for itr in range(2):
            assert sampler.obtain_samples(itr)[0].env.observation.flatten().tolist() == [0, 1, 2]


def test_arguments_as_rlpyt_takes_them():
    sampler = rlpyt.CpuSampler(Counter, {}, 2, 1, 0, eval_n_envs=1, eval_max_steps=25 / 3, eval_max_trajectories=2.5)
    with running(sampler, Bare(), worker_process=None):
        assert (sampler.eval_max_steps, sampler.eval_max_trajectories, len(sampler.evaluate_agent(0))) == (8, 2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bootstrap_value": "no"}, "bootstrap_value must be True or False"),
        ({"affinity": {"workers_cpus": [None], "set_affinity": "no"}}, "set_affinity.* counts as True"),
        ({"traj_info_kwargs": {"discount": 0.5}}, "TrajInfoCls is no class"),
    ],
)
def test_an_argument_that_does_not_do_what_it_says_is_told(options, message):
    sampler = rlpyt.CpuSampler(Game, {}, 2, 1, 0, partial(rlpyt.TrajInfo))
    with pytest.warns(RuntimeWarning, match=message), running(sampler, Agent(), **options):
        pass


class Failing(Agent):
    def sample_mode(self, itr):
        super().sample_mode(1 // (1 - itr))


def test_an_agents_exception_in_a_worker_reaches_the_caller():
    sampler = rlpyt.CpuSampler(Game, {}, 2, 2)
    with running(sampler, Failing()), pytest.raises(rb.WorkerError, match="ZeroDivisionError"):
        sampler.obtain_samples(1)


class Exiting(Counter):
    def step(self, action):
        return os._exit(3) if self.t == 2 else super().step(action)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("T", [3, 5])
def test_a_workers_death_reaches_the_caller(kind, T):
    sampler = kind(Exiting, {}, T, 2, 0)
    with running(sampler, Bare()), pytest.raises(rb.WorkerError, match="exited with status 3"):
        sampler.obtain_samples(0)


class Frames(Counter):
    def reset(self):
        return super().reset() + np.zeros((2, 3), np.float32)

    def step(self, action):
        return super().step(action)._replace(observation=np.full((2, 3), self.t, np.float32))


class Keeping(rlpyt.TrajInfo):
    def step(self, observation, *others):
        self.setdefault("Observations", []).append(observation)


class Scaling(Bare):
    def step(self, observation, *others):
        observation *= 10
        return super().step(observation, *others)


@pytest.mark.parametrize("kind", KINDS)
def test_a_traj_info_may_keep_frames_and_an_agent_may_change_them(kind):
    sampler = kind(Frames, {}, 3, 3, 0, Keeping)
    with running(sampler, Scaling()):
        sampler.obtain_samples(0)
        samples, infos = sampler.obtain_samples(1)
    assert samples.env.observation[:, 2, 1, 2].tolist() == [3, 0, 1]
    assert [[frame[1, 2] for frame in info.Observations] for info in infos] == [[0, 10, 20, 30]] * 3


def test_a_reward_that_is_not_finite_is_told_once():
    sampler = rlpyt.SerialSampler(Counter, {"reward": np.inf}, 4, 1, 0)
    with running(sampler, Bare()), pytest.warns(RuntimeWarning, match="env 0 at step 2 of itr 0 is inf") as caught:
        for itr in range(2):
            sampler.obtain_samples(itr)
    assert len(caught) == 1


@pytest.mark.parametrize("kind", [rlpyt.SerialSampler, rlpyt.GpuSampler])
def test_a_shutdown_in_the_middle_of_a_batch_ends_it(kind):
    sampler, agent = kind(Counter, {}, 4, 2, 0), Bare()
    with running(sampler, agent), pytest.raises(rb.RLBuffersError, match="while it was at work"):
        agent.step = lambda *inputs: sampler.shutdown() or Bare.step(agent, *inputs)
        sampler.obtain_samples(0)


def test_rlpyts_own_collectors_are_known_by_name_and_others_are_refused():
    theirs = type("GpuWaitResetCollector", (), {"__module__": "rlpyt.samplers.parallel.gpu.collectors"})
    assert not rlpyt.GpuSampler(Game, {}, 1, 1, CollectorCls=theirs).mid_batch_reset
    with pytest.raises(rb.ConfigError, match="collector of your own"):
        rlpyt.CpuSampler(Game, {}, 1, 1, CollectorCls=type("Mine", (rlpyt.CpuResetCollector,), {}))


def test_bad_arguments():
    import gymnasium

    def start(EnvCls=Counter, kwargs=None, agent=None, **options):
        rlpyt.CpuSampler(EnvCls, kwargs, 2, 2).initialize(agent or Bare(), **options)

    cases = [
        (lambda: rlpyt.CpuSampler(Game, {}, 0, 2), "batch_T"),
        (lambda: rlpyt.CpuSampler(Game(), {}, 2, 2), "EnvCls"),
        (lambda: rlpyt.CpuSampler(Game, [], 2, 2), "env_kwargs"),
        (lambda: rlpyt.CpuSampler(Game, {}, 2, 2, eval_n_envs=2), "never end"),
        (lambda: rlpyt.CpuSampler(Game, {}, 2, 2, eval_n_envs=4, eval_max_steps=3), "eval_max_steps .* at least 4"),
        (lambda: rlpyt.CpuSampler(Game, {}, 2, 2).obtain_samples(0), "Call initialize"),
        (lambda: rlpyt.CpuSampler(Game, {}, 2, 2).evaluate_agent(0), "eval_n_envs"),
        (lambda: start(affinity={"workers_cpus": []}), "workers_cpus"),
        (lambda: start(bootstrap_value=True), r"value\(\)"),
        (lambda: start(rank=1), "below world_size"),
        (lambda: start(world_size=0, rank=1), "Give both by name"),
        (lambda: start(worker_process=print), "worker_process must be None"),
        (lambda: start(gymnasium.make, {"id": "CartPole-v1"}), "use rb.CpuSampler"),
        (lambda: start(kwargs={"info": {"a": 1}}), "env_info: .* Use a namedtuple"),
        (lambda: start(kwargs={"info": Score("high")}), "env_info.score: .* Use numbers"),
        (lambda: start(agent=Bare(Score(0.1))), "agent_info.score: agent.step returned"),
    ]
    for case, message in cases:
        with pytest.raises(rb.RLBuffersError, match=message):
            case()


class OnDevice(Bare):
    def step(self, observation, prev_action, prev_reward):
        value = self.model(observation.to(self.model.weight.device))[:, 0]
        return value.long(), rlpyt.namedarraytuple("Info", "value")(value)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_agent_that_moves_to_the_gpu_after_the_workers_have_started():
    sampler, agent = rlpyt.GpuSampler(Counter, {}, 6, 3, 0), OnDevice()
    with running(sampler, agent):
        agent.model.cuda().load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.tensor([1.0])})
        samples, _ = sampler.obtain_samples(0)
    assert samples.agent.action[:, 2].tolist() == samples.agent.agent_info.value[:, 2].tolist() == [1, 3, 5, 7, 1, 3]
