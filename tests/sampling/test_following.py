"""Workers follow what a script changes, keep what is their own, and the caller hears of what is lost."""

import pickle
import sys
import textwrap
import types

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.sampling.policy import tracker
from rlbuffers.sampling.policy.module_globals import GlobalsWatcher
from tests.sampling.kit import Constant, actions, build, run_script

PRELUDE = """
import warnings
import numpy as np, rlbuffers as rb
from tests.sampling.kit import SCHEMA, Counting, actions

def sampler_of(policy, make_env=Counting, kind=rb.CpuSampler, T=3, B=1, seed=0, **options):
    return kind(make_env, policy, rb.BatchSpec(T, B), schema=SCHEMA, seed=seed, **options)

def full(step, value):
    return np.full(len(step.first), value, "f4")
"""
LEVELS = """
class Levels:
    episodes, best_action = 0, 1.0

    def __init__(self, test=False):
        self.test = test

    def reset(self, seed=None):
        Levels.episodes += 1
        return np.full(3, Levels.episodes, "f4"), {}

    def step(self, action):
        return np.zeros(3, "f4"), action, True, False, {}

def levels(sampler):
    return sampler.collect().samples.observation[:, 0, 0].astype(int).tolist()
"""


def script(*parts):
    return PRELUDE + "".join(map(textwrap.dedent, parts))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_an_environments_class_keeps_counting_while_the_policy_reads_it(method, tmp_path):
    source = f"""
    with sampler_of(lambda step: full(step, Levels.best_action), Levels, start_method={method!r}) as sampler:
        for Levels.best_action in (1.0, 2.0, 3.0):
            print(levels(sampler), sampler.evaluate(1)[0].total_reward)
    """
    assert run_script(script(LEVELS, source), tmp_path) == ["[1, 2, 3] 1.0", "[4, 5, 6] 2.0", "[7, 8, 9] 3.0"]


def test_no_message_resets_an_environments_class(tmp_path):
    source = """
    with sampler_of(lambda step: full(step, 0), Levels) as sampler:
        for _ in range(3):
            print(levels(sampler))
            sampler.evaluate(2, make_env=lambda: Levels(test=True))
            sampler.set_attr("kind", Levels)
            sampler.set_policy(lambda step, kind=Levels: full(step, 0))
    """
    assert run_script(script(LEVELS, source), tmp_path) == ["[1, 2, 3]", "[4, 5, 6]", "[7, 8, 9]"]


AGENT = """
import numpy as np
import proj.config
from proj import config as settings

EPS, TABLE, ARRAY = 1.0, {"eps": [1.0]}, np.ones(2)
def full(step, value): return np.full(len(step.first), value, "f4")
def dotted(step): return full(step, proj.config.EPS)
def aliased(step): return full(step, settings.EPS)
def by_getattr(step): return full(step, getattr(settings, "E" + "PS".strip()))
def importing(step):
    from proj.late import EPS
    return full(step, EPS)
def own_global(step): return full(step, EPS)
def by_globals(step): return full(step, globals()["EPS"])
def nested(step): return full(step, TABLE["eps"][0])
def from_array(step): return full(step, ARRAY[1])
def with_attribute(step): return full(step, with_attribute.eps)
def importing_array(step):
    from proj.late import ARRAY
    return full(step, ARRAY[0])
def with_default(step, eps=1.0): return full(step, eps)
with_attribute.eps = 1.0

class Agent:
    eps = 1.0
    def rate(self): return self.eps
    def __call__(self, step): return full(step, self.rate())

class Slotted:
    __slots__ = ("eps",)
    def __call__(self, step): return full(step, self.eps)
"""
WAYS = """
import importlib, pathlib, sys
import agent, proj.config, proj.late

def reloaded(value):
    pathlib.Path("proj/config.py").write_text(f"EPS = {value}")
    importlib.reload(proj.config)

def rewritten(value):
    pathlib.Path("rewritten.py").write_text(f"from agent import full\\ndef act(step): return full(step, {value})")
    importlib.invalidate_caches()
    return importlib.reload(importlib.import_module("rewritten"))

module, slotted, rates = rewritten(1.0), agent.Slotted(), {"array": np.ones(1)}
for name, policy, change in [
    ("dotted", agent.dotted, lambda value: setattr(proj.config, "EPS", value)),
    ("aliased", agent.aliased, lambda value: setattr(proj.config, "EPS", value)),
    ("getattr", agent.by_getattr, lambda value: setattr(proj.config, "EPS", value)),
    ("import inside", agent.importing, lambda value: setattr(proj.late, "EPS", value)),
    ("reloaded value", agent.dotted, reloaded),
    ("reloaded code", lambda step: module.act(step), rewritten),
    ("own global", agent.own_global, lambda value: setattr(agent, "EPS", value)),
    ("globals()", agent.by_globals, lambda value: setattr(agent, "EPS", value)),
    ("nested", agent.nested, lambda value: agent.TABLE["eps"].__setitem__(0, value)),
    ("array", agent.from_array, lambda value: agent.ARRAY.fill(value)),
    ("function attribute", agent.with_attribute, lambda value: setattr(agent.with_attribute, "eps", value)),
    ("default", agent.with_default, lambda value: setattr(agent.with_default, "__defaults__", (value,))),
    ("class attribute", agent.Agent(), lambda value: setattr(agent.Agent, "eps", value)),
    ("method", agent.Agent(), lambda value: setattr(agent.Agent, "rate", lambda self: value)),
    ("bound builtin", lambda step, get=rates.get: full(step, get("eps")), lambda value: rates.update(eps=value)),
    ("imported array", agent.importing_array, lambda value: proj.late.ARRAY.fill(value)),
    ("slot", slotted, lambda value: setattr(slotted, "eps", value)),
]:
    change(1.0)
    with sampler_of(policy, B=2, **OPTIONS) as sampler:
        seen = []
        for value in (1.0, 0.5, 0.25):
            change(value)
            seen += actions(sampler.collect())
        print(name, seen == [1.0, 0.5, 0.25] or seen)
"""


@pytest.mark.parametrize("options", ["{}", "{'start_method': 'fork'}", "{'kind': rb.SerialSampler}"])
def test_every_way_to_change_a_value_is_followed(options, tmp_path):
    modules = {
        "agent": AGENT,
        "proj__config": "EPS = 9.0",
        "proj__late": "import numpy; EPS, ARRAY = 9.0, numpy.zeros(1)",
    }
    printed = run_script(script(f"OPTIONS = {options}", WAYS), tmp_path, **modules)
    assert len(printed) == 17
    assert [line for line in printed if not line.endswith("True")] == []


def test_environments_follow_plain_globals_which_do_not_raise_the_version(tmp_path):
    source = """
    BONUS = 0

    class Paying(Counting):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, BONUS, *rest

    for kind, options in ((rb.CpuSampler, {}), (rb.GpuSampler, {"device": "cpu"})):
        with sampler_of(lambda step: full(step, 0), Paying, kind, **options) as sampler:
            for BONUS in (1, 2, 3):
                rollout = sampler.collect()
                print(rollout.samples.reward.mean(), rollout.policy_version)
    """
    assert run_script(script(source), tmp_path) == ["1.0 0", "2.0 0", "3.0 0"] * 2


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_a_module_that_seeds_at_import_does_not_make_the_workers_alike(method, tmp_path):
    noisy = """
    import random
    import numpy as np
    from tests.sampling.kit import Counting
    np.random.seed(42), random.seed(42)

    class Noisy(Counting):
        def step(self, action):
            return np.array([np.random.random(), random.random(), 0], "f4"), 0, False, False, {}
    """
    source = f"""
    from noisy import Noisy
    def drawn(seed):
        with sampler_of(None, Noisy, B=2, workers=2, seed=seed, start_method={method!r}) as sampler:
            return sampler.collect().samples.observation[1, :, :2].ravel().tolist()
    first, again, other = drawn(0), drawn(0), drawn(1)
    print(first == again, len(set(first + other)))
    """
    assert run_script(script(source), tmp_path, noisy=noisy) == ["True 8"]


def test_a_large_global_takes_no_more_memory_as_rollouts_go_by(tmp_path):
    source = """
    import os, psutil
    TABLE = np.ones(20 << 20, "u1")
    def look_up(): return TABLE[-1]

    class Measured(Counting):
        def megabytes(self): return psutil.Process().memory_full_info().uss >> 20

    with sampler_of(lambda step: full(step, look_up() + EPS), Measured) if (EPS := 1) else None as sampler:
        for EPS in range(70):
            assert actions(sampler.collect()) == [1 + EPS]
            before = sampler.call("megabytes")[0] if EPS <= 5 else before
        print(sampler.call("megabytes")[0] - before)
    """
    assert int(run_script(script(source), tmp_path)[0]) <= 2


def test_a_policy_that_reads_a_large_table_is_told_that_it_is_copied(tmp_path):
    source = """
    replay = rb.Table({"x": rb.Array((1000,), "float32")}, 5000)
    replay.extend({"x": np.ones((5000, 1000), "f4")})
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with sampler_of(lambda step: full(step, len(replay))) as sampler:
            print([actions(sampler.collect()) for _ in range(3)])
    print(*(each.message for each in told), sep="\\n")
    """
    acted, told = run_script(script(source), tmp_path)
    assert acted == str([[5000.0]] * 3)
    assert "reads replay" in told and "copied at every rollout" in told


def test_a_sampler_works_in_joblibs_workers(tmp_path):
    pytest.importorskip("joblib")
    source = """
    import joblib
    def job(value, method):
        with sampler_of(lambda step: full(step, value), B=2, start_method=method) as sampler:
            return actions(sampler.collect())
    print(joblib.Parallel(2)(joblib.delayed(job)(*pair) for pair in enumerate(["spawn", "forkserver", "fork"])))
    """
    assert run_script(script(source), tmp_path) == ["[[0.0], [1.0], [2.0]]"]


def test_workers_get_the_callers_surroundings_as_they_are_now(tmp_path):
    source = """
    import os, sys

    class Looking(Counting):
        def look(self):
            return os.environ.get("LEVEL"), os.path.basename(os.getcwd()), os.path.basename(sys.path[-1])

    for level in "ab":
        os.mkdir(level), os.chdir(level), sys.path.append(os.getcwd())
        os.environ["LEVEL"] = level
        with sampler_of(None, Looking) as sampler:
            print(*sampler.call("look")[0])
    """
    assert run_script(script(source), tmp_path) == ["a a a", "b b b"]


SIMULATOR = """
import os
import numpy as np
from tests.sampling.kit import Counting

LEVEL, SCALE, PID, STARTED, EPISODES = 1, 1.0, None, False, 0
PID = os.getpid()
STATS = {"eps": 1.0, "episodes": 0}
simulator = None

def start():
    global STARTED, simulator
    if not STARTED:
        STARTED, simulator = True, object()

class Env(Counting):
    bonus = 0

    def __init__(self):
        super().__init__(length=1)
        start()
        assert simulator is not None
        self.level_at_start = LEVEL

    def reset(self, seed=None):
        global EPISODES
        EPISODES += 1
        STATS["episodes"] += 1
        return super().reset(seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, LEVEL + self.bonus + globals().get("EXTRA", 0), *rest

    def look(self):
        return self.level_at_start, PID == os.getpid(), EPISODES, STATS
"""


def test_settings_reach_workers_and_their_own_state_stays(tmp_path):
    source = """
    import sim
    sim.Env()
    sim.LEVEL, sim.Env.bonus = 5, 10

    def show(sampler):
        print(sampler.collect().samples.reward.mean(), *sampler.call("look")[0])

    for policy in (None, lambda step: full(step, sim.SCALE)):
        sim.STATS["eps"], sim.EXTRA = 1.0, 0
        with sampler_of(policy, sim.Env) as sampler:
            show(sampler)
            sampler.evaluate(1, policy=lambda step: full(step, sim.SCALE))
            sampler.set_policy(lambda step: full(step, sim.SCALE * 2))
            sim.STATS["eps"], sim.EXTRA = 0.5, 100
            show(sampler)
            del sim.EXTRA
            print(sampler.collect().samples.reward.mean())
    """
    each = ["15.0 5 True 4 {'eps': 1.0, 'episodes': 4}", "115.0 5 True 7 {'eps': 0.5, 'episodes': 7}", "15.0"]
    assert run_script(script(source), tmp_path, sim=SIMULATOR) == each * 2


@pytest.mark.parametrize("sync", [True, False, "live"])
def test_new_workers_start_their_own_simulator_and_set_policy_sends_the_globals(sync, tmp_path):
    source = f"""
    import sim
    with sampler_of(None, sim.Env, sync={sync!r}) as sampler:
        sim.Env()
        sim.LEVEL = 2
        print(sampler.collect().samples.reward.mean())
        sampler.set_policy(None)
        print(sampler.collect().samples.reward.mean(), sampler.evaluate(1)[0].total_reward)
    """
    assert run_script(script(source), tmp_path, sim=SIMULATOR) == ["2.0" if sync is True else "1.0", "2.0 2.0"]


def test_a_number_that_changes_at_every_rollout_is_followed_without_pickling_the_policy(monkeypatch):
    outlines, outline_of = [], tracker.outline_of
    monkeypatch.setattr(tracker, "outline_of", lambda *arguments: outlines.append(1) or outline_of(*arguments))
    policy = Constant(0.5)
    with build("serial", policy=policy) as sampler:
        sampler.collect()
        outlines.clear()
        for value, version in [(1.5, 1), (float("1.5"), 1), (0.5, 2)]:
            policy.value = value
            rollout = sampler.collect()
            assert (actions(rollout), rollout.policy_version, outlines) == ([value], version, [])
        policy.value = 2.5
        assert actions(sampler.collect()) == actions(next(sampler.stream())) == [2.5]  # whose copy must be new
        policy.value = np.float32(0.5)  # which is no plain number
        assert actions(sampler.collect()) == [0.5]


def test_a_loop_counter_does_not_have_the_rest_of_its_module_looked_through_again(monkeypatch):
    module = types.ModuleType("counting_script")
    exec("step, table = 0, [[1], [2]]\nclass Outer:\n    class Inner:\n        sizes = {'a': 1}", vars(module))
    module.__file__ = __file__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    watcher, pickled, dumps = GlobalsWatcher(), [], pickle.dumps
    monkeypatch.setattr(pickle, "dumps", lambda value: pickled.append(value) or dumps(value))

    def changes():
        module.step += 1
        pickled.clear()
        return {key[1:]: pickle.loads(change.data) for key, change in watcher.refresh().items()}

    assert changes() == {("", "step"): 1} and pickled == [1]
    module.table[1].append(3)
    assert changes() == {("", "step"): 2, ("", "table"): [[1], [2, 3]]} and len(pickled) == 2
    module.Outer.Inner.sizes["a"] = 5
    assert changes()["Outer.Inner", "sizes"] == {"a": 5} and len(pickled) == 2


def test_a_live_policy_is_told_that_workers_miss_its_views_of_tensors():
    import torch

    view = rb.to_numpy(torch.zeros(2, 3)).T[0]

    def policy(step):
        return np.full(len(step.first), view[0])

    with pytest.warns(RuntimeWarning, match="view is a NumPy view of a tensor.*Use sync=True"):
        build("cpu2", policy=policy, sync="live").close()
