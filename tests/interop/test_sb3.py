"""The Stable-Baselines3 bridge against that library's own `DummyVecEnv`."""

import copy
import subprocess
import sys
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("stable_baselines3")

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

import rlbuffers as rb
from rlbuffers.interop.sb3 import VecEnv
from tests.interop.vector_kit import FORK, Counting, Sampled, assert_same

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork.*"), pytest.mark.usefixtures("one_thread")]
OURS = {"vec_env_cls": VecEnv, "vec_env_kwargs": {"workers": 2, **FORK}}


def play(ours, theirs, steps=40):
    """Both through the same seeds and actions. The result is all of our infos."""
    seen = []
    for envs in (ours, theirs):
        envs.seed(3)
    assert_same(ours.reset(), theirs.reset())
    theirs.action_space.seed(0)
    for _ in range(steps):
        actions = np.array([theirs.action_space.sample() for _ in range(ours.num_envs)])
        results = ours.step(actions), theirs.step(actions)
        for info in results[0][3] + results[1][3]:
            info.get("episode", {}).pop("t", None)
            info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])  # whose type follows the environment's
        assert_same(*results)
        assert_same(ours.unwrapped.reset_infos, theirs.unwrapped.reset_infos)
        seen += results[0][3]
    return seen


class Numbers(gym.Wrapper):
    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], {"start": self.np_random.random()}

    def step(self, action):
        x = self.np_random.normal()
        return *self.env.step(action)[:4], {
            "a": x,
            "b": np.float32(x),
            "c": x > 0,
            "d": np.int8(x),
            "e": 2**70 * (x > 1),
        }


@pytest.mark.parametrize("wrapper", [Monitor, Numbers])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (4, 4, 3), np.uint8),
        spaces.Discrete(5),
        spaces.MultiDiscrete([2, 3]),
        spaces.Dict(at=spaces.Box(0, 1, (2,)), on=spaces.MultiBinary(3)),
        spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Discrete(3)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_it_returns_what_dummy_does(space, wrapper):
    env_fns = [lambda: wrapper(Sampled(copy.deepcopy(space), spaces.Box(0, 1, (2,))))] * 5
    with VecEnv(env_fns, workers=2, **FORK) as ours:
        infos = play(ours, DummyVecEnv(env_fns))
    assert {info["TimeLimit.truncated"] for info in infos if "terminal_observation" in info} == {True, False}


def test_monitors_files_and_vec_wrappers(tmp_path):
    def make(name, **options):
        envs = make_vec_env(
            "CartPole-v1", 3, monitor_dir=tmp_path / name, env_kwargs={"max_episode_steps": 15}, **options
        )
        return VecNormalize(VecFrameStack(envs, 2))

    ours, theirs = make("ours", **OURS), make("theirs")
    episodes = [info["episode"]["l"] for info in play(ours, theirs, 80) if "episode" in info]
    assert max(episodes) == 15 > min(episodes)
    assert_same(ours.render(), theirs.render())
    ours.save(tmp_path / "statistics")
    ours.close(), theirs.close()
    logged = [sorted(load_results(tmp_path / name)["l"]) for name in ("ours", "theirs")]
    assert logged == [sorted(episodes)] * 2
    with VecEnv([partial(Counting, 2, length=3)], **FORK) as bare:
        infos = play(VecMonitor(bare), VecMonitor(DummyVecEnv([partial(Counting, 2, length=3)])), 3)
    assert infos[-1]["episode"] == {"r": 6, "l": 3}


def test_seeds_and_options_are_used_once():
    env_fns = [lambda: Sampled(spaces.Discrete(99))] * 3
    with VecEnv(env_fns, "fork", workers=2) as ours:
        theirs = DummyVecEnv(env_fns)
        for envs in (ours, theirs):
            envs.seed(5)
            envs.set_options([{"level": 1}, {}, {"level": 3}])
        for seeds in ([5, 6, 7], [None] * 3):
            assert_same(ours.reset(), theirs.reset())
            assert_same(ours.reset_infos, theirs.reset_infos)
            assert [info["seed"][0] for info in ours.reset_infos] == seeds
        ours.step_async(np.zeros(3, np.int64))
        ours.reset()  # cancels that step
        assert len(ours.step(np.zeros(3, np.int64))) == 4


def test_reaching_the_environments():
    def make(number):
        env = Counting(number)
        env.lock = threading.Lock()
        return Monitor(env) if number % 2 else gym.Wrapper(env)

    env_fns = [partial(make, b) for b in range(4)]
    with VecEnv(env_fns, workers=2, **FORK) as ours:
        theirs = DummyVecEnv(env_fns)
        for use in (
            lambda envs: envs.get_attr("number", [3, 0, 3, 2]),
            lambda envs: envs.set_attr("number", [7], indices=-1),
            lambda envs: envs.get_attr("number"),
            lambda envs: envs.get_attr("number", []),
            lambda envs: envs.env_method("reset", seed=1, indices=range(2, 4)),
            lambda envs: envs.env_method("has_wrapper_attr", "total_steps"),
            lambda envs: [envs.has_attr(name) for name in ("lock", "total_steps", "nothing")],
            lambda envs: [envs.env_is_wrapped(kind) for kind in (Monitor, gym.Wrapper, Counting)],
            lambda envs: (envs.metadata, envs.render_mode, envs.observation_space, envs.action_space),
        ):
            assert_same(use(ours), use(theirs))
        with pytest.raises(AttributeError):
            ours.get_attr("nothing")
        with pytest.raises(rb.ConfigError, match=r"VecEnv has no argument 'worker'.*workers"):
            VecEnv(["CartPole-v1"], worker=2)
        with pytest.raises(rb.ConfigError, match="indices"):
            ours.get_attr("number", 4)
        with pytest.raises(rb.SchemaError, match="one for each of 4"):
            ours.step(np.zeros(3))
        with pytest.warns(UserWarning, match="rgb_array"):
            assert ours.get_images() == [None] * 4


def test_a_failure_is_raised_and_closes_it():
    envs = VecEnv([Counting, partial(Counting, 1, lambda _: 1 / 0)], **FORK)
    envs.reset()
    with pytest.raises(rb.WorkerError, match="env 1 raised ZeroDivisionError"):
        for _ in range(3):
            envs.step(np.zeros(2, np.int64))
    with pytest.raises(rb.RLBuffersError, match="closed"):
        envs.reset()
    envs.close()


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), rtol=0, atol=0)


def test_ppo_learns_cartpole_to_the_very_weights_that_dummy_gives():
    def train(**options):
        # A limit that episodes soon reach, so that bootstrapping from terminal_observation shapes the weights.
        envs = make_vec_env("CartPole-v1", 16, env_kwargs={"max_episode_steps": 100}, **options)
        model = PPO("MlpPolicy", envs, n_steps=32, batch_size=512, n_epochs=10, learning_rate=3e-3, gamma=0.98, seed=0)
        model.learn(10_000)
        reward = evaluate_policy(model, envs, 16)[0]
        envs.close()
        return model, reward

    (ours, reward), (theirs, _) = train(**OURS), train()
    assert reward > 90  # acting at random earns 22
    lengths = [[episode["l"] for episode in model.ep_info_buffer] for model in (ours, theirs)]
    assert lengths[0] == lengths[1] and 100 in lengths[0]
    assert_same_weights(ours, theirs)


def test_sac_stores_the_same_transitions():
    def train(**options):
        envs = make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 7}, **options)
        model = SAC("MlpPolicy", envs, learning_starts=40, batch_size=8, buffer_size=60, seed=0).learn(60)
        envs.close()
        return model

    ours, theirs = train(**OURS), train()
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        assert_same(getattr(ours.replay_buffer, name), getattr(theirs.replay_buffer, name))
    assert ours.replay_buffer.timeouts.sum() == 8
    assert_same_weights(ours, theirs)


def test_without_the_library_the_error_names_the_extra():
    script = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name == "stable_baselines3":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
import rlbuffers.interop.sb3
"""
    assert (
        "pip install 'rlbuffers[sb3]'"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
