"""The policy, the user's globals and evaluation, in the workers of a `RaySampler`."""

import json
import os
import signal
from functools import partial

import numpy as np
import psutil
import pytest

import rlbuffers as rb
from rlbuffers.cluster.workers.policy_updates import Fingerprint, PolicyParts
from rlbuffers.sampling.policy.tracker import Placement, PolicyTracker
from tests.cluster.kit import actor_of, nothing_reserved, output_of, until
from tests.sampling.kit import SCHEMA, Counting, Faulty, Walk, uniform, whole

SCRIPT = """
    import json, warnings
    import settings

    clock, scale = 0, 1

    class Levels:
        '''Observes its episode's level, which its class counts, and a clock that its process keeps.'''
        level, bonus = 0, 0

        def reset(self, seed=None):
            Levels.level += 1
            return [Levels.level, clock], {}

        def step(self, action):
            global clock
            clock += 1
            return [0, 0], 0, True, False, {}

    class Policy:
        def __init__(self):
            self.calls = np.zeros(1)

        def __call__(self, step):
            self.calls += 1
            return np.array([[settings.EPS * scale + Levels.bonus, self.calls[0]]], np.float32)

    schema, rollouts = dict.fromkeys(["observation", "action"], rb.Array((2,))), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with rb.RaySampler(Levels, Policy(), rb.BatchSpec(3, 1), schema=schema) as sampler:
            for settings.EPS, scale, Levels.bonus in [(1, 1, 0), (0.5, 1, 0), (0.5, 4, 10)]:
                samples = sampler.collect().samples
                rollouts.append([*samples.observation[:, 0].T.tolist(), *samples.action[:, 0].T.tolist()])
                sampler.evaluate(2)
                sampler.evaluate(2, make_env=lambda: Levels())
    print(json.dumps([rollouts, [str(each.message) for each in caught if each.category is RuntimeWarning]]))
"""


def test_a_scripts_globals_are_followed_and_its_environments_state_is_left_alone(cluster, tmp_path):
    (tmp_path / "settings.py").write_text("EPS = 9\n")
    rollouts, warnings = json.loads(output_of(SCRIPT, cwd=tmp_path))
    levels, clocks, values, calls = zip(*rollouts, strict=True)
    assert levels == ([1, 2, 3], [4, 5, 6], [7, 8, 9])
    assert clocks == ([0, 1, 2], [3, 4, 5], [6, 7, 8])
    assert values == ([1] * 3, [0.5] * 3, [12] * 3)
    assert calls == ([1, 2, 3],) * 3
    (warning,) = warnings
    assert "calls" in warning and "those changes are lost" in warning


def test_evaluation_has_processes_of_its_own_on_a_full_cluster_and_its_failures_spare_training(cluster):
    arguments, options = (Walk, uniform, rb.BatchSpec(4, 4)), {"schema": SCHEMA, "seed": 0}
    with (
        rb.SerialSampler(*arguments, **options) as serial,
        rb.RaySampler(*arguments, actors=1, workers=4, **options) as sampler,
    ):
        training = sampler.call("pid")
        helper = psutil.Process(training[0]).parent()
        assert sampler.evaluate(6) == serial.evaluate(6)
        assert len(helper.children()) == 8
        with pytest.raises(rb.WorkerError, match="env 1 raised KeyError"):
            sampler.evaluate(2, make_env=[partial(Faulty, "step", "hang"), partial(Faulty, "step", "raise")])
        assert {child.pid for child in helper.children()} == set(training)
        assert whole(sampler.collect()) == whole(serial.collect())
        assert sampler.evaluate(6) == serial.evaluate(6)
    until(nothing_reserved)


@pytest.mark.slow
def test_an_evaluation_begins_again_after_its_actor_is_lost(cluster):
    arguments, options = (Walk, uniform, rb.BatchSpec(4, 2)), {"schema": SCHEMA, "seed": 0}
    with rb.RaySampler(*arguments, actors=1, workers=2, on_failure="restart", **options) as sampler:
        expected = sampler.evaluate(6)
        os.kill(actor_of(sampler.call("pid")[0]), signal.SIGKILL)
        assert sampler.evaluate(6) == expected
        assert [restart.envs for restart in sampler.collect().restarts] == [(0,), (1,)]


def test_a_live_policy_is_refused(cluster):
    with pytest.raises(rb.ConfigError, match=r'sync="live".*Use sync=True'):
        rb.RaySampler(Counting, uniform, rb.BatchSpec(1, 1), schema=SCHEMA, sync="live")


class League:
    def __init__(self):
        self.opponents, self.epsilon = [np.full(100_000, i, np.uint8) for i in range(5)], 1.0

    def __call__(self, step):
        return step.prev_action


def test_only_the_parts_of_a_policy_that_changed_are_sent():
    policy = League()
    tracker, held, arena = PolicyTracker(policy, True, Placement("cluster"), 0, set()), Fingerprint(), None
    for change, arrays_sent in [
        (lambda: None, 5),
        (lambda: policy.opponents[3].fill(9), 1),
        (lambda: setattr(policy, "epsilon", 0.5), 0),
        (lambda: policy.opponents.pop(0), 4),
        (lambda: policy.opponents.append(np.ones(300_000, np.uint8)), 7),
    ]:
        change()
        tracker.refresh()
        parts = PolicyParts(tracker.snapshot())
        update, held = parts.update_for([held]), parts.fingerprint
        assert sum(map(len, update.parts.values())) // 100_000 == arrays_sent
        assert parts.update_for([held]) is None
        arena = update.apply(arena)
        for offset, part in parts.update_for([Fingerprint()]).parts.items():
            assert arena[offset : offset + len(part)] == part.tobytes()
