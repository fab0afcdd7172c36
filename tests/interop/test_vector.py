"""`VectorEnv` against `SyncVectorEnv`, value by value and type by type."""

import copy
import subprocess
import sys
from collections import OrderedDict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate
from gymnasium.wrappers import vector as wrappers

import rlbuffers as rb
from rlbuffers.core.tree import leaves
from tests.interop.vector_kit import FORK, Counting, Sampled, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")
MODES = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
MAXIMA = {"max_length": 60, "max_nodes": 10, "max_edges": 100, "max_bytes": 64}


class Words(spaces.Space):
    """No field is known for it, and it defines no equality."""

    def sample(self):
        return frozenset(self.np_random.choice(list("abcdef"), 3).tolist())


class Joined(Words):
    """With its own way of batching."""


concatenate.register(Joined, lambda space, items, out: " ".join("".join(sorted(item)) for item in items))

BOX = spaces.Box(-1, 1, (2, 3))
GRAPH = spaces.Graph(spaces.Box(0, 1, (3,)), spaces.Discrete(4))
SPACES = {
    "box": BOX,
    "scalar box": spaces.Box(0, 1, (), np.float64),
    "pixels": spaces.Box(0, 255, (5, 4, 3), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 1], [-1, 0]]),
    "multi-binary": spaces.MultiBinary((2, 2)),
    "text": spaces.Text(9, min_length=0, charset="aé漢🙂"),
    "sequence": spaces.Sequence(spaces.Dict(a=BOX, b=spaces.Discrete(3))),
    "stacked sequence": spaces.Sequence(BOX, stack=True),
    "graph": GRAPH,
    "graph without edges": spaces.Graph(spaces.Discrete(3), None),
    "one of": spaces.OneOf([spaces.Discrete(3), BOX, spaces.Text(4)]),
    "dict": spaces.Dict(OrderedDict(z=BOX, a=spaces.Discrete(3), **{"not a name": spaces.MultiBinary(2)})),
    "tuple": spaces.Tuple([BOX, spaces.Discrete(3)]),
    "nested": spaces.Dict(
        map=spaces.Tuple([GRAPH, BOX]),
        log=spaces.Sequence(spaces.Sequence(spaces.Text(3))),
        me=spaces.Dict(at=BOX, holds=spaces.OneOf([GRAPH, spaces.Discrete(2)])),
    ),
    "custom": spaces.Dict(words=Words(), joined=Joined(), at=BOX),
}


def sampled(observation_space, action_space=None):
    return lambda: Sampled(copy.deepcopy(observation_space), copy.deepcopy(action_space))


def play(ours, theirs, steps=25, act=None, compare=assert_same):
    """Both through the same seeds and actions. The result counts the episodes that ended."""
    compare(ours.reset(seed=3), theirs.reset(seed=3))
    theirs.action_space.seed(0)
    ends = 0
    for _ in range(steps):
        actions = (act or (lambda actions: actions))(theirs.action_space.sample())
        compare(result := ours.step(actions), theirs.step(actions))
        ended = result[2] | result[3]
        ends += ended.sum()
        if ours.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            compare(ours.reset(options={"reset_mask": ended}), theirs.reset(options={"reset_mask": ended}))
    return ends


def agree(env_fns, mode=AutoresetMode.NEXT_STEP, steps=25, act=None, **options):
    with rb.VectorEnv(env_fns, autoreset_mode=mode, **{"workers": 2, **FORK, **options}) as ours:
        return play(ours, SyncVectorEnv(env_fns, autoreset_mode=mode), steps, act)


@MODES
@pytest.mark.parametrize("name", SPACES)
def test_every_space_as_observation_and_action(name, mode):
    space = SPACES[name]
    with rb.VectorEnv([sampled(space, space)] * 5, workers=2, autoreset_mode=mode, **FORK) as ours:
        # Gymnasium cannot compare spaces that define no equality, unless they are one object.
        theirs = SyncVectorEnv([sampled(space, space)] * 5 if name != "custom" else sharing(space), autoreset_mode=mode)
        assert play(ours, theirs, 15) > 5
        if name != "custom":
            for side in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
                assert getattr(ours, side) == getattr(theirs, side)


def sharing(space):
    """Environments that declare one object, and sample from copies of it."""

    def make():
        env = gym.Wrapper(sampled(space, space)())
        env.observation_space = env.action_space = space
        return env

    return [make] * 5


@pytest.mark.parametrize("name", ["text", "sequence", "graph", "graph without edges", "one of", "nested"])
@pytest.mark.filterwarnings("ignore:maxima has")
def test_maxima_change_nothing_that_fits(name):
    assert agree([sampled(SPACES[name])] * 3, AutoresetMode.SAME_STEP, maxima=MAXIMA)


@pytest.mark.parametrize("name", [name for name in SPACES if name != "custom"])
@pytest.mark.filterwarnings("ignore:maxima has")
def test_padded_buffers_hold_the_same_values(name):
    space, mode = SPACES[name], AutoresetMode.SAME_STEP
    schema, theirs = rb.schema_from_space(space, **MAXIMA), SyncVectorEnv([sampled(space)] * 3, autoreset_mode=mode)
    varies = name in ("text", "one of", "nested") or "sequence" in name or "graph" in name

    def compare(ours, expected):
        assert_same(ours[1:], expected[1:])
        if not varies:
            return assert_same(ours[0], expected[0])
        buffer = rb.allocate(schema, 3)
        for b in range(3):
            buffer[b] = member(space, expected[0], b)
        assert_same(rb.unpad(ours[0]), rb.unpad(buffer))
        assert_same(leaves(ours[0]), leaves(buffer))  # the padding too

    with rb.VectorEnv([sampled(space)] * 3, workers=2, autoreset_mode=mode, padded=True, maxima=MAXIMA, **FORK) as ours:
        play(ours, theirs, 10, compare=compare)
        assert ours.schema["observation"] == schema


def member(space, batch, b):
    if isinstance(space, spaces.Dict):
        return {key: member(part, batch[key], b) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(member(part, own, b) for part, own in zip(space, batch, strict=True))
    return batch[b]


def test_padded_actions_arrive_in_their_spaces_form():
    space = spaces.Dict(picks=spaces.Sequence(spaces.Discrete(9)), force=spaces.Box(0, 1, (1,)))
    with rb.VectorEnv([sampled(BOX, space)] * 2, maxima={"max_length": 3}, **FORK) as envs:
        envs.reset(seed=0)
        picks = rb.Padded(np.array([[1, 2, 77], [77, 77, 77]]), np.array([2, 0]))
        infos = envs.step({"picks": picks, "force": np.ones((2, 1), np.float32)})[4]
    force = np.ones(1, np.float32)
    assert_same(infos["action"][0], [{"force": force, "picks": (np.int64(1), np.int64(2))}])
    assert_same(infos["action"][1], [{"force": force, "picks": ()}])


class Growing(Counting):
    """Declares its largest shape, and returns a row for each step."""

    observation_space = spaces.Dict(rows=spaces.Box(0, 9, (3, 2)), at=spaces.Discrete(9))

    def reset(self, *, seed=None, options=None):
        return self.observe(super().reset())

    def step(self, action):
        return self.observe(super().step(action))

    def observe(self, result):
        return {"rows": np.ones((self.steps, 2), np.float32), "at": self.steps}, *result[1:]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("overflow", ["error", "crop"])
def test_a_schema_overrules_the_space_and_is_enforced(padded, overflow):
    schema = {"observation": {"rows": rb.Ragged((3, 2), overflow=overflow), "at": rb.Array((), "int8")}}
    with rb.VectorEnv([Growing] * 2, schema=schema, padded=padded, **FORK) as envs:
        envs.reset()
        for steps in range(1, 5):
            if steps == 4 and overflow == "error":
                with pytest.raises(rb.SchemaError, match=r"observation.rows: got the shape \(4, 2\).*\(env 0\)"):
                    envs.step([0, 0])
                return
            observations = envs.step([0, 0])[0]
            rows = rb.unpad(observations["rows"]) if padded else list(observations["rows"])
            assert_same(rows, [np.ones((min(steps, 3), 2), np.float32)] * 2)
            assert_same(observations["at"], np.full(2, steps, np.int8))
        assert envs.crops == {"observation.rows": 2}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("edges", [99, None])
def test_maxima_are_enforced(padded, edges):
    with rb.VectorEnv([sampled(GRAPH)], maxima={"max_nodes": 9, "max_edges": edges}, padded=padded, **FORK) as envs:
        with pytest.raises(rb.SchemaError, match="got 10 rows, but max_nodes is 9"):
            envs.reset(seed=0)
        assert envs.closed


def test_messages_may_outgrow_their_mailboxes_again_and_again():
    class Echo(Counting):
        observation_space = action_space = spaces.Text(10**7)

        def reset(self, *, seed=None, options=None):
            return "", {}

        def step(self, action):
            return action, 0, False, False, {}

    with rb.VectorEnv([Echo] * 3, workers=2, **FORK) as envs:
        envs.reset()
        for size in (1, 20_000, 5, 100_000, 3_000_000, 0):
            texts = tuple(letter * size for letter in "abc")
            assert envs.step(texts)[0] == texts


class Informative(Sampled):
    """Infos of every kind, which differ between environments and steps, in a dict that it uses again."""

    def __init__(self):
        super().__init__(copy.deepcopy(BOX))
        self.info, self.array = {}, np.zeros(2)

    def inform(self):
        x = self.np_random.normal() * 10
        self.array[:] = x
        numbers = {
            "float": x,
            "int": int(x),
            "bool": x > 0,
            "float32": np.float32(x),
            "uint8": np.uint8(abs(x)),
            "mixed": [x, int(x), np.float32(x), x > 0][self.np_random.integers(4)],
        }
        others = {
            "np.bool": np.bool_(x > 0),
            "float16": np.float16(x),
            "text": f"{x}",
            "none": None,
            "array": self.array,
            "list": [x, np.int64(x)],
            "nested": {"x": x, "deeper": {"y": np.int16(x)}},
            "_hidden": x,
            7: x,
            "object or number": None if x > 0 else np.float16(x),
        }
        kind = self.np_random.integers(5)
        chosen = [{}, numbers, numbers, numbers, numbers | others][kind]
        self.info.clear()
        self.info.update({key: value for key, value in chosen.items() if kind < 3 or self.np_random.random() < 0.5})
        return self.info

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.inform()

    def step(self, action):
        return *super().step(action)[:4], self.inform()


@MODES
@pytest.mark.parametrize("workers", [1, 3])
def test_infos_of_every_kind(mode, workers):
    assert agree([Informative] * 7, mode, 150, workers=workers)


class Steady(Sampled):
    """The same numbers at nearly every step, but now and then in another order or of another type."""

    def __init__(self):
        super().__init__(copy.deepcopy(BOX))
        self.info = {}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {}

    def step(self, action):
        x, y, chance = self.np_random.random(3) * 100
        items = [("x", x), ("y", float(y) if chance < 96 else int(y)), ("z", np.float32(y))]
        self.info.clear()
        self.info.update(items if chance > 4 else [("y", x), ("x", float(y)), items[2]])
        return super().step(action)[0], 0, chance % 1 < 0.05, False, self.info


@MODES
def test_infos_that_seldom_change(mode):
    assert agree([Steady] * 6, mode, 200)


def test_infos_whose_keys_never_repeat():
    class Diarist(Counting):
        def step(self, action):
            return *super().step(action)[:4], {f"day {self.steps} of {self.number}": 1.5}

    agree([partial(Diarist, b) for b in range(3)], steps=200, workers=1)


def test_a_final_observation_survives_a_reset_that_reuses_its_memory():
    class Thrifty(Counting):
        memory = np.zeros(3)  # for every environment in a worker

        def reset(self, *, seed=None, options=None):
            self.memory[:] = super().reset()[0]
            return self.memory, {}

        def step(self, action):
            self.memory[:], *rest = super().step(action)
            return self.memory, *rest

    env_fns = [partial(Thrifty, b, length=1) for b in range(2)]
    with rb.VectorEnv(env_fns, workers=1, autoreset_mode="same_step", **FORK) as envs:
        envs.reset()
        observations, *_, infos = envs.step([5, 6])
    assert observations.tolist() == [[0, 0, 0], [1, 0, 0]]
    assert [final.tolist() for final in infos["final_obs"]] == [[0, 1, 5], [1, 1, 6]]


@pytest.mark.parametrize(
    "act", [lambda a: a.astype(np.float64) / 3, lambda a: a.tolist(), list, np.asfortranarray, lambda a: a[:, :1]]
)
def test_actions_reach_the_environments_as_they_were_given(act):
    agree([sampled(BOX, BOX)] * 3, steps=4, act=act)


def test_actions_are_copied_for_environments_that_keep_them():
    class Keeper(Sampled):
        kept = ()

        def step(self, action):
            self.kept += (action,)
            return *super().step(action)[:2], False, False, {}

    with rb.VectorEnv([partial(Keeper, BOX, spaces.Box(0, 9, (1,)))], **FORK) as envs:
        envs.reset()
        actions = np.zeros((1, 1), np.float32)
        for _ in range(3):
            envs.step_async(actions)
            actions += 1
            envs.step_wait()
        assert np.concatenate(envs.get_attr("kept")[0]).tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:overflow")
def test_observations_and_rewards_are_converted_alike():
    class Loose(Counting):
        observation_space = spaces.Dict(x=spaces.Box(0, 1, (2,)), n=spaces.Discrete(9))

        def reset(self, *, seed=None, options=None):
            return OrderedDict(n=True, x=[0.1, 2**24 + 1], extra="ignored"), {}

        def step(self, action):
            reward = [1, np.float32(0.1), np.int8(3), True, np.array(0.1), 1e300, float("nan")][action % 7]
            return {"x": np.array([2**24 + 1, 3]), "n": np.int8(4)}, reward, int(action % 5 == 0), np.False_, {}

    assert agree([Loose] * 4)


@MODES
def test_seeds_options_and_masks(mode):
    env_fns = [sampled(SPACES["nested"])] * 4
    with rb.VectorEnv(env_fns, workers=2, autoreset_mode=mode, **FORK) as ours:
        theirs = SyncVectorEnv(env_fns, autoreset_mode=mode)
        for arguments in (
            {"seed": [9, 4, 4, 0], "options": {"level": 2}},
            {"seed": [None, 1, None, 2]},
            {"options": {"reset_mask": np.array([False, True, False, False]), "level": 3}},
            {"seed": 5, "options": {"reset_mask": np.array([True, False, False, True])}},
            {},
        ):
            assert_same(ours.reset(**arguments), theirs.reset(**copy.deepcopy(arguments)))
            for _ in range(1 if mode is AutoresetMode.DISABLED else 4):
                assert_same(ours.step([0] * 4), theirs.step([0] * 4))
            if mode is AutoresetMode.DISABLED:
                assert_same(ours.reset(), theirs.reset())
        assert ours.np_random_seed == theirs.np_random_seed == (5, 1, 4, 8)
        assert [each.random() for each in ours.np_random] == [each.random() for each in theirs.np_random]
        infos = ours.reset(seed=np.int64(7), options=[{"level": b} for b in range(4)])[1]
        assert infos["options"].tolist() == [[{"level": b}] for b in range(4)]
        assert infos["seed"].tolist() == [[7], [8], [9], [10]]


def test_a_seed_reaches_the_process_wide_generators():
    class Global(Counting):
        def reset(self, *, seed=None, options=None):
            return np.random.random(3), {}

    with rb.VectorEnv([Global] * 2, workers=2, **FORK) as envs:
        fresh, first, again, other = (envs.reset(seed=seed)[0] for seed in (None, 0, 0, 1))
    assert (first == again).all() and len(np.unique([fresh, first, other])) == 18


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("copies", [False, True])
def test_copy(copies, padded):
    schema = {"observation": rb.Ragged(3, "float64")} if padded else None
    with rb.VectorEnv([Counting] * 2, copy=copies, padded=padded, schema=schema, **FORK) as envs:
        first = envs.reset()[0]
        first, results = first.values if padded else first, envs.step([7, 7])
        assert first[0].tolist() == ([0, 0, 0] if copies else [0, 1, 7])
        first[:] = -1
        results[1][:], results[2][:] = 5, True
        after = envs.reset(options={"reset_mask": np.array([True, False])})[0]
        assert (after.values if padded else after).tolist() == [[0, 0, 0], [0, 1, 7]]
        assert not envs.step([1, 1])[2].any()
    assert first[0].tolist() == ([-1, -1, -1] if copies else [0, 1, 1])  # still mapped


def test_spaces_that_differ():
    env_fns = [sampled(spaces.Box(0, high, (2,))) for high in (1, 2)]
    with pytest.raises(rb.ConfigError, match=r'observation_space of env 1 .*observation_mode="different"'):
        rb.VectorEnv(env_fns, **FORK)
    with pytest.raises(rb.ConfigError, match="action_space of env 1"):
        rb.VectorEnv([sampled(BOX, spaces.Discrete(n)) for n in (2, 3)], **FORK)
    with pytest.raises(rb.ConfigError, match="shape or dtype"):
        rb.VectorEnv([*env_fns, sampled(BOX)], observation_mode="different", **FORK)
    for mode in ("different", (spaces.Box(0, 5, (2, 2)), spaces.Box(0, 5, (2,)))):
        with rb.VectorEnv(env_fns, observation_mode=mode, **FORK) as ours:
            theirs = SyncVectorEnv(env_fns, observation_mode=mode)
            assert ours.observation_space == theirs.observation_space
            assert ours.single_observation_space == theirs.single_observation_space
            play(ours, theirs, 3)


def test_attributes_calls_and_rendering():
    env_fns = [partial(gym.make, "FrozenLake-v1", render_mode="ansi")] * 3
    with rb.VectorEnv(env_fns, workers=2, **FORK) as ours:
        theirs = SyncVectorEnv(env_fns)
        assert isinstance(ours, gym.vector.VectorEnv) and ours.unwrapped is ours
        assert (ours.metadata, ours.render_mode) == (theirs.metadata, "ansi")
        for envs in (ours, theirs):
            envs.reset(seed=0)
            envs.set_attr("s", [1, 2, 4])
            envs.set_attr("_max_episode_steps", 2)
        for use in (
            lambda envs: envs.get_attr("s"),
            lambda envs: envs.get_attr("desc"),
            lambda envs: envs.render(),
            lambda envs: envs.get_attr("render"),
            lambda envs: envs.call("has_wrapper_attr", "nrow"),
            lambda envs: envs.step([1, 1, 1]),
            lambda envs: envs.step([0, 0, 0]),
            lambda envs: envs.call("reset", seed=4),
        ):
            assert_same(use(ours), use(theirs))
        with pytest.raises(AttributeError, match="nothing"):
            ours.get_attr("nothing")
        with pytest.raises(ValueError, match="2 entries for 3"):
            ours.set_attr("s", [1, 2])
        ours.set_attr("step", lambda action: (15, 9.0, False, False, {}))
        ours.reset()
        assert ours.step([0, 0, 0])[1].tolist() == [9, 9, 9]


def without_clocks(ours, theirs):
    for infos in (ours[-1], theirs[-1]):
        for own in (infos, infos.get("final_info", {})):
            own.get("episode", {}).pop("t", None)
    assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=lambda mode: mode.value)
def test_gymnasiums_wrappers(mode):
    def wrap(envs):
        envs = wrappers.RescaleAction(envs, -1.0, 1.0)
        if mode is AutoresetMode.NEXT_STEP:  # Gymnasium's observation wrappers refuse the other
            envs = wrappers.ReshapeObservation(wrappers.NormalizeObservation(envs), (3, 1))
            envs = wrappers.FlattenObservation(wrappers.DtypeObservation(envs, np.float64))
        envs = wrappers.ClipReward(wrappers.NormalizeReward(wrappers.ClipAction(envs)), -5, 5)
        return wrappers.RecordEpisodeStatistics(envs)

    env_fns = [partial(gym.make, "Pendulum-v1", max_episode_steps=4 + b) for b in range(3)]
    ours = wrap(rb.VectorEnv(env_fns, workers=2, autoreset_mode=mode, **FORK))
    theirs = wrap(SyncVectorEnv(env_fns, autoreset_mode=mode))
    assert play(ours, theirs, compare=without_clocks) > 9
    assert ours.return_queue == theirs.return_queue
    listed = [wrappers.DictInfoToList(envs.env) for envs in (ours, theirs)]
    assert play(*listed) > 9
    ours.close()
    assert ours.unwrapped.closed


def test_episode_statistics_survive_another_environments_reset():
    env_fns = [partial(Counting, 1, length=length) for length in (2, 5)]
    with rb.VectorEnv(env_fns, autoreset_mode=AutoresetMode.DISABLED, **FORK) as bare:
        envs = wrappers.RecordEpisodeStatistics(bare)
        envs.reset()
        for _ in range(5):
            if (ended := envs.step([0, 0])[2]).any():
                envs.reset(options={"reset_mask": ended})
        assert list(envs.length_queue) == [2, 2, 5]


def test_tensors_as_actions():
    import torch

    with rb.VectorEnv([Counting] * 2, **FORK) as envs:
        envs.reset()
        assert envs.step(torch.tensor([4, 5]))[0][:, 2].tolist() == [4, 5]


@pytest.mark.parametrize(
    "options", [{}, {"maxima": {"max_bytes": 200}}, {"maxima": {"max_bytes": 200}, "padded": True}]
)
def test_minigrids_missions_arrive_intact(options):
    pytest.importorskip("minigrid")
    env_fns = [partial(gym.make, "MiniGrid-Fetch-5x5-N2-v0", max_steps=4, render_mode="rgb_array")] * 3
    missions, mode = set(), AutoresetMode.SAME_STEP

    def compare(ours, theirs):
        missions.update(theirs[0]["mission"])
        if options.get("padded"):
            parts = {key: ours[0][key] for key in ("direction", "image")}
            ours = {**parts, "mission": tuple(rb.unpad(ours[0].mission))}, *ours[1:]
        assert_same(ours, theirs)

    with rb.VectorEnv(env_fns, workers=2, autoreset_mode=mode, **options, **FORK) as ours:
        play(ours, theirs := SyncVectorEnv(env_fns, autoreset_mode=mode), compare=compare)
        assert_same(ours.render(), theirs.render())
    assert len(missions) > 9


SCRIPT = """
import collections, sys
import rlbuffers as rb
assert "gymnasium" not in sys.modules
import gymnasium as gym

Note = collections.namedtuple("Note", "text")

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Space()

    def reset(self, *, seed=None, options=None):
        return 0, {"note": options["note"]}

    def step(self, action):
        return 1, 0.5, False, False, {"note": action, "torch": "torch" in __import__("sys").modules}

gym.register("Mine-v0", Mine, disable_env_checker=True)
envs = rb.VectorEnv("Mine-v0", num_envs=3, workers=2)
assert type(envs.reset(options={"note": Note("hello")})[1]["note"][2]) is Note
infos = envs.step([Note(letter) for letter in "abc"])[4]
assert [note.text for note in infos["note"]] == ["a", "b", "c"] and not infos["torch"].any()
assert envs.step([Note("x" * 100_000)] * 3)[4]["note"][2].text == "x" * 100_000
envs.step_async([None] * 3)  # and no close
"""


def test_a_script_needs_no_guard_no_kernels_and_no_memfd_and_its_own_classes_travel(tmp_path, monkeypatch):
    monkeypatch.setenv("RLBUFFERS_NATIVE", "0")
    monkeypatch.setenv("RLBUFFERS_MEMFD", "0")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")


def test_it_takes_the_arguments_of_async_vector_env_and_names_others():
    make = partial(rb.VectorEnv, "CartPole-v1", num_envs=1)
    with make(context="fork", shared_memory=False, daemon=False) as envs:
        assert_same(envs.reset(seed=0), SyncVectorEnv([partial(gym.make, "CartPole-v1")]).reset(seed=0))
    for options, message in [
        ({"worker": print}, "no argument 'worker'.* workers"),
        ({"context": "fork", "start_method": "spawn"}, "only one"),
        ({"context": "thread"}, "got 'thread'"),
    ]:
        with pytest.raises(rb.ConfigError, match=message):
            make(**options)
