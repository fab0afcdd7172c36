"""An episode's last step in same-step mode, under vector wrappers and with reused arrays."""

import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

import rlbuffers as rb

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
WHOLE = rb.Array((), "int64")


class Count(gym.Env):
    observation_space, action_space = spaces.Box(-999, 999, (1,)), spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.x = length, np.zeros(1, np.float32)

    def show(self):
        return self.x.copy()

    def reset(self, seed=None, options=None):
        self.x[:] = 0
        return self.show(), {"level": 7, "stats": {"seed": 1}}

    def step(self, action):
        self.x += 1
        return self.show(), 1.0, bool(self.x[0] == self.length), False, {"stats": {"x": int(self.x[0])}}


def same_step(kind=Count):
    return SyncVectorEnv([partial(kind, 2), partial(kind, 5)], autoreset_mode="SameStep")


def collect(env, T=10, **options):
    with rb.SerialSampler(env, None, rb.BatchSpec(T, 2), **options) as sampler:
        return sampler.collect()


class Annotating(VectorWrapper):
    def step(self, actions):
        *rest, infos = self.env.step(actions)
        infos["stats"]["added"] = np.array([4, 5])
        if "level" in infos:
            infos["renamed"], infos["_renamed"] = infos["level"], infos["_level"]
        return *rest, infos


@pytest.mark.parametrize("listed", [False, True])
def test_a_last_step_has_the_keys_that_wrappers_add_and_none_of_the_reset(listed):
    env = wrappers.RecordEpisodeStatistics(Annotating(base := same_step()))
    fields = {"episode": rb.Maybe({"l": WHOLE}), "level": rb.Maybe(WHOLE), "renamed": rb.Maybe(WHOLE)}
    fields["stats"] = {"x": WHOLE, "added": WHOLE, "seed": rb.Maybe(WHOLE)}
    rollout = collect(wrappers.DictInfoToList(env) if listed else env, 220, schema={"env_info": fields})
    info = rollout.samples.env_info
    assert (info.episode.present == rollout.samples.terminated).all()
    assert info.episode.values.l[info.episode.present].tolist() == [episode.length for episode in rollout.episodes]
    assert (info.stats.added == [4, 5]).all() and (info.stats.x == rollout.samples.observation[..., 0] + 1).all()
    assert not info.level.present.any() and not info.stats.seed.present.any()
    assert listed or not info.renamed.present.any()
    assert "step" not in vars(base)


def test_observe_gets_a_wrappers_keys_with_the_final_observation():
    env = wrappers.RecordEpisodeStatistics(same_step())
    rollout = collect(env, 5, observe=lambda _, info: np.int64(info.get("episode", {"l": 0})["l"]))
    assert rollout.final_observations().observation.tolist() == [2, 2, 5]


class Changing(VectorWrapper):
    def __init__(self, env, change, finals):
        super().__init__(env)
        self.change, self.finals = change, finals

    def step(self, actions):
        batch, *rest, infos = self.env.step(actions)
        for i in np.flatnonzero(infos.get("_final_obs", ())) if self.finals else ():
            infos["final_obs"][i] = self.change(infos["final_obs"][i])
        return self.change(batch), *rest, infos


CHANGES = {
    "shift": lambda x: x + 100,
    "shift in place": lambda x: np.add(x, 100, out=x),
    "clip": lambda x: np.minimum(x, 3),
    "clip in place": lambda x: np.minimum(x, 3, out=x),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_wrapper_that_leaves_the_final_observation_untransformed_is_named(change):
    class Careless(Changing):
        pass

    finals = collect(Changing(same_step(), change, True), 220).final_observations().observation
    assert set(finals.ravel()) == set(change(np.array([2, 5])))
    careless = Careless(same_step(), change, False)
    with pytest.warns(RuntimeWarning, match="Careless changes observations.*transform final_obs too") as caught:
        collect(Changing(careless, np.negative, True), 220)
    assert len(caught) == 1


@pytest.mark.parametrize("change", [np.copy, lambda x: x.astype(np.float64)])
def test_a_wrapper_that_only_copies_is_not_reported(change):
    collect(Changing(same_step(), change, False), 220)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("leaf", [lambda x: x, lambda x: x[:], np.copy], ids=["same", "view", "copy"])
def test_a_reused_array_is_found_inside_fresh_containers(leaf, wrapped):
    class Nested(Count):
        observation_space = spaces.Dict(pair=spaces.Tuple((spaces.Discrete(2), Count.observation_space)))

        def show(self):
            return {"pair": (1, leaf(self.x))}

    def copied(observation):
        return {"pair": tuple(np.copy(part) for part in observation["pair"])}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        collect(Changing(same_step(Nested), copied, True) if wrapped else same_step(Nested))
    assert any("overwrites the final observation" in str(each.message) for each in caught) == (leaf is not np.copy)


def test_a_wrapper_that_changes_a_stored_info_but_not_its_final_value_is_named():
    class Doubling(VectorWrapper):
        finals = False

        def step(self, actions):
            *rest, infos = self.env.step(actions)
            for level in (infos, infos.get("final_info", {}) if self.finals else {}):
                if "x" in level.get("stats", ()):
                    level["stats"]["x"] *= 2
            return *rest, infos

    schema = {"env_info": {"stats": {"x": WHOLE}}}
    with pytest.warns(RuntimeWarning, match=r"Doubling changes the info's stats\.x .*transform final_info too"):
        collect(Doubling(same_step()), 220, schema=schema)
    collect(Doubling(same_step()), 220, schema={"env_info": {"level": rb.Maybe(WHOLE)}})
    Doubling.finals = True
    samples = collect(Doubling(same_step()), 220, schema=schema).samples
    assert (samples.env_info.stats.x == 2 * samples.observation[..., 0] + 2).all()
