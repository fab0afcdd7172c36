"""state_dict and load_state_dict: bit for bit where that can be, and never silently otherwise."""

import copy
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rlbuffers as rb
from tests.random_schemas import random_entry
from tests.sampling.kit import KINDS, NUMBER, SAMPLERS, Constant, Walk, build, remembering, whole

pytestmark = pytest.mark.filterwarnings("error:The episodes of")


def walking(kind="serial", make=Walk, **options):
    return build(kind, make, remembering, **{"T": 4, "B": 3, "schema": {"state": NUMBER}, **options})


def take(sampler, count=3, streaming=False):
    get = sampler.stream().__next__ if streaming else sampler.collect
    return [whole(get()) for _ in range(count)]


@pytest.mark.parametrize(("saver", "loader"), [*zip(KINDS, ("cpu3", "gpu", "serial"), strict=True)])
@pytest.mark.parametrize(("before", "streaming"), [(0, False), (2, False), (1, True), (2, True)])
def test_collection_goes_on_bit_for_bit(saver, loader, before, streaming):
    with walking(saver, stagger=20) as first, walking(loader, seed=5) as second:
        take(first, before, streaming)
        state, expected = first.state_dict(), take(first, 4, streaming)
        second.collect()
        for sampler, again in ((second, streaming), (first, False)):
            assert sampler.load_state_dict(state).exact
            assert take(sampler, 4, again) == expected
        assert (second.source, second.seed, second.evaluate(3)) == (first.source, 0, first.evaluate(3))
    with walking(stagger=20) as unsaved:
        assert take(unsaved, before + 4)[before:] == expected


def test_a_state_is_plain_and_its_own():
    def plain(value):
        assert type(value) in (np.ndarray, bytes)
        return [str(value.dtype), value.tolist()] if type(value) is np.ndarray else value.hex()

    with walking("cpu2") as sampler:
        take(sampler, 1, streaming=True)
        text = json.dumps(state := sampler.state_dict(), default=plain)
        take(sampler)
        assert json.dumps(state, default=plain) == text
    del state["pickled"]
    json.dumps(state, default=lambda value: value.tolist())


def test_policy_versions_go_on():
    policy = Constant(1)
    with build("cpu2", Walk, policy) as first, build("serial", Walk, policy) as second:
        for policy.value in (1, 2, 3):
            first.collect()
        second.load_state_dict(first.state_dict())
        policy.value = 4
        assert first.collect().policy_version == second.collect().policy_version == 3


def test_workers_generators_go_on_or_are_fresh():
    def policy(step):
        return np.random.random(len(step.first)).astype(np.float32) + np.float32(random.random())

    with (
        build("cpu2", Walk, policy) as first,
        build("cpu2", Walk, policy) as same,
        build("cpu3", Walk, policy) as other,
    ):
        opening = other.collect().samples.action.copy()
        first.collect()
        for sampler in (same, other):
            sampler.load_state_dict(first.state_dict())
        assert take(same) == take(first)
        assert not np.isin(other.collect().samples.action, opening).any()


class Locked(Walk):
    def __init__(self):
        self.lock = threading.Lock()


class Rebuilt(Walk, gym.utils.EzPickle):
    def __init__(self):
        gym.utils.EzPickle.__init__(self)


class Forgetful(Walk):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "rng"}


class Reduced(Walk):
    def __reduce__(self):
        return Reduced, ()


class Engine:
    __slots__ = ("position",)

    def __getstate__(self):
        return {}


class Driven(Walk):
    def __init__(self):
        self.engine = Engine()
        self.engine.position = 3


class Piped(Walk):
    def __init__(self):
        self.pipe = multiprocessing.Pipe()


class Sharing(Walk):
    def __init__(self):
        self.board = rb.allocate(NUMBER, 3, shared=True)


class Remote(Walk):
    pickles_exactly = False


class Unloadable(Walk):
    def __setstate__(self, state):
        raise OSError("no licence")


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (Locked, "cannot be pickled"),
        (Rebuilt, "EzPickle"),
        (Forgetful, "leaves out its attribute 'rng'"),
        (Reduced, "leaves out"),
        (Driven, "Engine leaves out its attribute 'position'"),
        (Piped, "holds a Connection"),
        (Sharing, "not its own"),
        (Remote, "pickles_exactly is False"),
        (Unloadable, "no licence"),
    ],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_what_cannot_be_copied_is_cut_and_said(env, reason, streaming):
    with walking(make=[Walk, env, Walk]) as first, walking(make=[Walk, env, Walk]) as second:
        take(first, 2, streaming)
        state, model = first.state_dict(), first.collect()
        with pytest.warns(RuntimeWarning, match="environments were cut"):
            resumed = second.load_state_dict(state)
        rollout, cut = second.collect(), [0, 1, 2] if streaming else [1]
    assert list(resumed.cut) == cut and reason in resumed.cut[1] and not resumed.exact
    assert (rollout.source, rollout.index) == (first.source, 2)
    assert rollout.samples.first[0, cut].all() and not rollout.samples.state[0, cut].any()
    assert (rollout.samples.observation[0, cut, 0] != model.samples.observation[0, cut, 0]).all()
    assert streaming or whole(rollout, [0, 2]) == whole(model, [0, 2])


class Careful(Locked):
    def __getstate__(self):
        return copy.deepcopy({name: value for name, value in vars(self).items() if name != "lock"})

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


class Aliased(Walk):
    def __init__(self):
        self.memory = np.zeros((2, 3), np.float32)
        self.row, self.cell = self.memory[1], self.memory[::-1, 2]

    def observe(self):
        self.cell += 1
        return super().observe() + self.row


class Vouched(Walk):
    pickles_exactly = True

    def __getstate__(self):
        return {**vars(self), "rng": self.rng.bit_generator.state}

    def __setstate__(self, state):
        vars(self).update(state, rng=np.random.default_rng())
        self.rng.bit_generator.state = state["rng"]


@pytest.mark.parametrize("env", [Careful, Aliased, Vouched])
def test_what_only_looks_hard_is_copied(env):
    with walking(make=env) as first, walking(make=env) as second:
        first.collect()
        second.load_state_dict(first.state_dict())
        assert take(second) == take(first)


@pytest.mark.parametrize(
    "name", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1", "HalfCheetah-v5", "Humanoid-v5", "ALE/Pong-v5"]
)
def test_real_environments(name):
    if name.endswith("v5"):
        pytest.importorskip("ale_py" if "Pong" in name else "mujoco")
    make = partial(SAMPLERS["serial"], lambda: gym.make(name), None, rb.BatchSpec(30, 1))
    with make() as first, make() as second:
        first.collect()
        if "Pong" in name:
            with pytest.warns(RuntimeWarning, match="EzPickle"):
                second.load_state_dict(first.state_dict())
        else:
            second.load_state_dict(first.state_dict())
            assert take(second) == take(first)


@pytest.mark.parametrize("how", ["dropped", "not made"])
def test_without_the_pickles_episodes_are_cut_and_never_joined(how):
    with walking() as first, walking("cpu2") as second:
        tags = first.collect().samples.observation[0, :, 0].copy()
        state = first.state_dict(environments=how == "dropped")
        if how == "dropped":
            del state["pickled"]
        with pytest.warns(RuntimeWarning, match="3 of 3 .* holds no copy"):
            second.load_state_dict(state)
        rollout = second.collect()
    assert rollout.index == 1 and rollout.samples.first[0].all()
    assert not np.isin(rollout.samples.observation[..., 0], tags).any()


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    with walking(B=2) as narrow, build("serial", Walk) as stateless, walking() as sampler, walking() as model:
        with pytest.raises(rb.ConfigError, match="of 2 environments, but this sampler has 3"):
            sampler.load_state_dict(narrow.state_dict())
        with pytest.raises(rb.ConfigError, match=r"state is None, but this sampler's is float32\[\]"):
            sampler.load_state_dict(stateless.state_dict())
        with pytest.raises(rb.FormatError, match="version 2"):
            sampler.load_state_dict({**sampler.state_dict(), "version": 2})
        with pytest.raises(rb.FormatError, match="not a sampler's state"):
            sampler.load_state_dict([1])
        assert take(sampler) == take(model)
        with walking(make=Aliased) as other, pytest.warns(RuntimeWarning, match="is Aliased, but make_env gives Walk"):
            sampler.load_state_dict(other.state_dict())


def test_damage_gives_only_the_librarys_errors():
    warnings.simplefilter("ignore", RuntimeWarning)
    rng, junk = random.Random(0), [None, -1, 10**30, "x", b"x", [], {}, [[]], 1.5, np.zeros(2), np.array(None)]
    with walking() as sampler:
        take(sampler, 1, streaming=True)
        good, refused = sampler.state_dict(), 0
        for _ in range(400):
            node, key = random_entry(state := copy.deepcopy(good), rng, 0.7)
            node.pop(key) if rng.random() < 0.3 else node.__setitem__(key, rng.choice(junk))
            try:
                sampler.load_state_dict(state)
            except (rb.FormatError, rb.ConfigError):
                refused += 1
            sampler.collect().next_observation()
    assert refused > 250


SCRIPT = """
import pickle, sys, numpy as np, rlbuffers as rb
class Dice:
    def __init__(self, seed): self.rng = np.random.default_rng(seed)
class Env:
    def reset(self, seed=None):
        self.dice = Dice(seed)
        return 0, {}
    def step(self, action): return int(self.dice.rng.integers(99)), 0, False, False, {}
schema = dict.fromkeys(["observation", "action"], rb.Array((), "int64"))
with getattr(rb, sys.argv[2])(Env, None, rb.BatchSpec(4, 1), schema=schema) as sampler:
    if sys.argv[1] == "save":
        sampler.collect()
        pickle.dump(sampler.state_dict(), open("state", "wb"))
    else:
        assert sampler.load_state_dict(pickle.load(open("state", "rb"))).exact
        assert sys.argv[2] != "SerialSampler" or sampler.get_attr("__class__") == [Env]
    print(sampler.collect().samples.observation.tolist())
"""


def test_a_scripts_own_classes_resume_in_a_new_process(tmp_path):
    runs = [("save", "CpuSampler"), ("load", "SerialSampler"), ("load", "CpuSampler")]
    assert len({subprocess.check_output([sys.executable, "-c", SCRIPT, *run], cwd=tmp_path) for run in runs}) == 1


@pytest.mark.parametrize("set_before_saving", [True, False])
def test_a_replacement_gets_the_attributes_of_the_loaded_state(set_before_saving):
    options = {"workers": 2, "start_method": "fork", "on_failure": "restart"}
    with (
        rb.SerialSampler("CartPole-v1", None, rb.BatchSpec(2, 2)) as saver,
        rb.CpuSampler("CartPole-v1", None, rb.BatchSpec(2, 2), **options) as loader,
    ):
        (saver if set_before_saving else loader).set_attr("gravity", 3.0)
        assert loader.load_state_dict(saver.state_dict()).exact
        os.kill(loader._each(lambda env, column: os.getpid())[1], signal.SIGKILL)
        assert loader.collect().restarts
        assert loader.get_attr("gravity") == [3.0 if set_before_saving else 9.8] * 2


@pytest.mark.parametrize("where", ["together", "in two groups", "in two vector environments"])
def test_environments_that_share_a_generator_are_cut(where):
    shared = np.random.default_rng(0)

    def make_env():
        env = gym.make("CartPole-v1")
        env.unwrapped.noise = shared
        return env

    warned = pytest.warns(RuntimeWarning, match="shares a random generator")
    kind = partial(SAMPLERS["gpu-groups"], workers=1) if where == "in two groups" else rb.SerialSampler
    source = partial(gym.vector.SyncVectorEnv, [make_env]) if "vector" in where else make_env
    with kind(source, None, rb.BatchSpec(2, 2)) as sampler, warned:
        assert list(sampler.load_state_dict(sampler.state_dict()).cut) == [0, 1]
