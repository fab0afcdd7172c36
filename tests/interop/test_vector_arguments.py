"""No argument of the vector environments is ignored, or taken for something else, without a word."""

import warnings
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import rlbuffers as rb
from rlbuffers.sampling import samplers
from tests.interop.vector_kit import FORK, Counting, Sampled

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")

LIST = partial(Sampled, spaces.Sequence(spaces.Discrete(3), stack=True))


def told(env_fn, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rb.VectorEnv([env_fn] * 2, **FORK, **options).close()
    ours = [each for each in caught if each.category is RuntimeWarning]
    assert all(each.filename == __file__ for each in ours)
    return [str(each.message) for each in ours]


@pytest.mark.parametrize(
    ("env_fn", "options", "words"),
    [
        (Counting, {"copy": "no"}, ["copy must be True or False", "counts as True"]),
        (Counting, {"copy": None}, ["copy must be", "counts as False"]),
        (LIST, {"padded": 4, "maxima": {"max_length": 99}}, ["padded must be", "Sizes go in maxima"]),
        (Counting, {"maxima": {"max_agents": 3}}, ["['max_agents'], which has no effect", "use a sampler"]),
        (Counting, {"maxima": {"overflow": "crop"}}, ["['overflow']", "take no maximum"]),
        (LIST, {"maxima": {"max_nodes": 3}}, ["['max_nodes']", "take ['max_length']"]),
    ],
)
def test_an_argument_that_does_not_do_what_it_says_is_told_once(env_fn, options, words):
    (message,) = told(env_fn, **options)
    assert all(part in message for part in words), message


def test_arguments_that_do_what_they_say_are_not():
    assert told(LIST, copy=0, padded=np.True_, maxima={"max_length": 99, "overflow": "crop", "max_nodes": None}) == []
    assert told(Counting, padded=None, worker=None, max_concurrency=None) == []


def test_terminate_is_a_flag():
    envs = rb.VectorEnv([Counting], **FORK)
    with pytest.warns(RuntimeWarning, match="terminate must be True or False"):
        envs.close(terminate="no")


def test_copy_may_be_set_later():
    with rb.VectorEnv([Counting], copy=False, **FORK) as envs:
        view = envs.reset()[0]
        envs.copy = True
        kept = envs.step([7])[0]
        envs.step([8])
        assert (kept[0, 2], view[0, 2], envs.copy) == (7, 8, True)


def test_max_concurrency_limits_the_workers(monkeypatch):
    monkeypatch.setattr(samplers, "usable_cores", lambda: 8)
    with rb.VectorEnv([Counting] * 4, max_concurrency=2, **FORK) as envs:
        assert len(set(envs.call("pid"))) == envs.max_concurrency == 2
        assert envs.env_fns == [Counting] * 4
    for options in ({"max_concurrency": 2, "workers": 3}, {"max_concurrency": 0}):
        with pytest.raises(rb.ConfigError, match=r"max_concurrency (is 2, but 3 workers|must be)"):
            rb.VectorEnv([Counting] * 4, **options)


def vec_env(env_fns):
    pytest.importorskip("stable_baselines3")
    from rlbuffers.interop.sb3 import VecEnv

    return VecEnv(env_fns, **FORK)


BRIDGES = pytest.mark.parametrize("make", [partial(rb.VectorEnv, **FORK), vec_env], ids=["VectorEnv", "VecEnv"])


@BRIDGES
def test_keys_are_never_taken_for_actions(make):
    with make([Counting] * 2) as envs:
        envs.reset()
        for actions in ({0: 7, 1: 8}, {8, 7}):
            with pytest.raises(rb.SchemaError, match=r"^action: got"):
                envs.step(actions)


def test_keys_are_never_taken_for_seeds():
    with rb.VectorEnv([Counting] * 2, **FORK) as envs, pytest.raises(rb.ConfigError, match="seed must be"):
        envs.reset(seed={0: 7, 1: 8})


class OldReset(Counting):
    def reset(self):
        return np.zeros(3)


class OldStep(Counting):
    def step(self, action):
        return np.zeros(3), 0.0, False, {}


class OldSpaces(Counting):
    observation_space = type("Box", (), {"__module__": "gym.spaces.box", "np_random": None})()


class DeepMind:
    reset = step = observation_spec = action_spec = lambda self: None


@BRIDGES
@pytest.mark.parametrize(
    ("env_fn", "words"), [(OldReset, "old gym"), (OldStep, "old gym"), (OldSpaces, "old gym"), (DeepMind, "dm_env")]
)
def test_another_interface_is_named_with_its_converter(make, env_fn, words):
    with pytest.raises(rb.RLBuffersError, match=rf"{words} .* shimmy"), make([env_fn]) as envs:
        envs.reset()
        envs.step([0])
