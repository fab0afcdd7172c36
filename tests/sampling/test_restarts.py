"""With on_failure="restart", a worker's failure costs its episodes and nothing else."""

import multiprocessing
import os
import signal
import time
from functools import partial

import numpy as np
import pytest

import rlbuffers as rb
from tests.sampling.kit import FAULTS, KINDS, NUMBER, Counting, Faulty, Walk, build, remembering, whole

pytestmark = pytest.mark.usefixtures("nothing_is_left")
with_workers = pytest.mark.parametrize("kind", KINDS[1:])
T, B = 5, 4


class Mined(Walk):
    """Goes wrong once for each file in `folder`, at its how-manyth step; step 0 is its constructor."""

    def __init__(self, folder, fault="kill", at=T + 3):
        self.folder, self.fault, self.left = folder, fault, at
        self.tread()

    def step(self, action):
        self.left -= 1
        self.tread()
        return super().step(action)

    def tread(self):
        if not self.left and (mine := next(self.folder.iterdir(), None)):
            mine.unlink()
            FAULTS[self.fault]()


def mined(folder, *arguments, count=1):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / str(number)).touch()
    return partial(Mined, folder, *arguments)


def restarting(kind, make=Walk, **options):
    return build(kind, make, remembering, T, B, {"state": NUMBER}, on_failure="restart", **options)


def take(sampler, count, streaming=False):
    get = sampler.stream().__next__ if streaming else sampler.collect
    return [get().copy() for _ in range(count)]


@pytest.fixture(scope="module")
def undisturbed():
    with build("serial", Walk, remembering, T, B, {"state": NUMBER}) as sampler:
        return take(sampler, 4)


def check(rollouts, undisturbed):
    """Cut columns start afresh and are real, and the others are as they would have been."""
    touched, tags = set(), {(b, tag) for b, tag in enumerate(undisturbed[0].samples.observation[0, :, 0])}
    for rollout, model, before in zip(rollouts, undisturbed, [None, *rollouts], strict=False):
        samples, cut = rollout.samples, sorted({b for restart in rollout.restarts for b in restart.envs})
        touched.update(cut)
        others = [b for b in range(B) if b not in touched]
        assert whole(rollout, others) == whole(model, others)
        assert (rollout.next_observation() - samples.observation == [0, 0, 1]).all()
        assert (samples.first == (samples.observation[..., 2] == 0)).all()
        assert (samples.first[1:] == (samples.terminated | samples.truncated)[:-1]).all()
        assert (samples.state == samples.observation[..., 2]).all()
        assert (samples.policy_info.steps == samples.state).all()
        assert (samples.action == np.stack([remembering(rollout.inputs()[t]).action for t in range(T)])).all()
        assert [e.length for e in rollout.episodes] == rollout.final_observations().observation[:, 2].tolist()
        for b in range(B):
            if b in cut:
                assert samples.first[0, b] and (b, samples.observation[0, b, 0]) not in tags
                tags.add((b, samples.observation[0, b, 0]))
            elif before:
                assert (samples.observation[0, b] == before.bootstrap_observation[b]).all()


@with_workers
@pytest.mark.parametrize(
    ("fault", "at", "streaming", "cause"),
    [
        ("kill", T + 3, False, "SIGKILL"),
        ("kill", 2 * T, True, "SIGKILL"),
        ("raise", T + 1, True, "KeyError: 'boom'"),
        ("os._exit", 2 * T, False, "status 3"),
        ("hang in C", T + 2, False, "timed out"),
        ("stop", T + 4, True, "stopped"),
    ],
)
def test_a_failure_cuts_one_workers_episodes(kind, fault, at, streaming, cause, tmp_path, undisturbed, caplog):
    timeout = 0.4 if fault in ("hang in C", "stop") else None
    with restarting(kind, [Walk, mined(tmp_path, fault, at), Walk, Walk], timeout=timeout) as sampler:
        rollouts = take(sampler, 4, streaming)
    assert [len(rollout.restarts) for rollout in rollouts] == [0, 1, 0, 0]
    (restart,) = rollouts[1].restarts
    assert 1 in restart.envs and len(restart.envs) == 2 and cause in restart.cause and cause in caplog.text
    check(rollouts, undisturbed)


@with_workers
def test_every_worker_fails_and_so_do_replacements(kind, tmp_path, undisturbed):
    make = [mined(tmp_path / "a", "kill", 2, count=3), Walk, Walk, mined(tmp_path / "b", "raise", 3, count=2)]
    with restarting(kind, make) as sampler:
        rollouts = take(sampler, 2)
    assert sorted(restart.worker for restart in rollouts[0].restarts) == [0, 0, 0, 1, 1]
    check(rollouts, undisturbed)


def test_a_spawned_worker_is_replaced_from_a_streams_thread(undisturbed):
    with restarting("cpu2", start_method="spawn") as sampler:
        rollouts = take(sampler, 1)
        os.kill(sampler.call("pid")[3], signal.SIGKILL)
        rollouts += take(sampler, 2, streaming=True)
    assert [restart.envs for restart in rollouts[1].restarts] == [(2, 3)]
    check(rollouts, undisturbed)


@with_workers
@pytest.mark.parametrize("use", ["collect", "get_attr", "evaluate", "state_dict", "reset"])
def test_a_death_between_rollouts_is_mended_by_whatever_comes_next(kind, use, undisturbed):
    with restarting(kind) as sampler:
        rollouts, episodes = take(sampler, 1), sampler.evaluate(6)
        sampler.set_attr("level", [1, 2, 3, 4])
        os.kill(sampler.call("pid")[0], signal.SIGKILL)
        assert use != "evaluate" or sampler.evaluate(6) == episodes
        assert use != "get_attr" or len(sampler.get_attr("tag")) == B
        assert use != "state_dict" or sampler.state_dict()["index"] == 1
        assert use != "reset" or sampler.reset() is None
        rollouts += take(sampler, 2)
        assert sampler.get_attr("level") == [1, 2, 3, 4]
        with pytest.raises(rb.WorkerError, match="AttributeError"):
            sampler.get_attr("missing")
        assert sampler.collect().restarts == []
    assert [len(rollout.restarts) for rollout in rollouts] == [0, 1, 0]
    assert rollouts[1].samples.first[0].all() if use == "reset" else check(rollouts, undisturbed) is None


@with_workers
@pytest.mark.parametrize("fault", ["kill", "raise"])
def test_an_evaluation_that_fails_begins_again(kind, fault, tmp_path):
    with restarting(kind) as sampler:
        assert sampler.evaluate(8, make_env=[mined(tmp_path, fault, 2), Walk, Walk, Walk]) == sampler.evaluate(8)
        assert sampler.collect().restarts == []
        with pytest.raises(rb.WorkerError, match="evaluation failed 4 times"):
            sampler.evaluate(2, make_env=partial(Faulty, "step", fault))
        assert sampler.collect().index == 1


@with_workers
def test_a_failure_at_start_up_is_retried(kind, tmp_path, undisturbed):
    with restarting(kind, [mined(tmp_path, "raise", 0, count=2), Walk, Walk, Walk]) as sampler:
        rollout = sampler.collect()
    assert len(rollout.restarts) == 2 and whole(rollout) == whole(undisturbed[0])


@with_workers
@pytest.mark.parametrize(("place", "streaming"), [("constructor", False), ("step", False), ("step", True)])
def test_a_repeating_failure_gives_up_with_its_cause(kind, place, streaming):
    make = [Counting, partial(Faulty, place, "raise"), Counting, Counting]
    with pytest.raises(rb.WorkerError, match=r"(?s)failed 3 times in a row.*env 1 raised KeyError: 'boom'"):
        take(restarting(kind, make, max_restarts=2), 1, streaming)
    assert not multiprocessing.active_children()


@with_workers
def test_a_schema_error_is_never_retried(kind, caplog):
    class Wide(Counting):
        def step(self, action):
            return np.zeros(4), 0, False, False, {}

    with (
        restarting(kind, [Counting, Wide, Counting, Counting]) as sampler,
        pytest.raises(rb.SchemaError, match="env 1"),
    ):
        sampler.collect()
    assert not caplog.text


@with_workers
def test_returns_stop_at_the_cut(kind, tmp_path):
    """With the step as the value and no reward, every row's successor is worth one more, cut or not."""
    with restarting(kind, [mined(tmp_path), Walk, Walk, Walk]) as sampler:
        for rollout in take(sampler, 3):
            value = rollout.samples.observation[..., 2]
            assert (rollout.next_values(value, lambda step: step.observation[:, 2]) == value + 1).all()


def test_the_others_are_served_in_batches_of_the_usual_size(tmp_path):
    def policy(step):
        return np.full(len(step.first), len(step.first), np.float32)

    with build("gpu", [mined(tmp_path, "kill", 2), Walk, Walk, Walk], policy, T, B, on_failure="restart") as sampler:
        assert (sampler.collect().samples.action[:, 2:] == B).all()


def test_closing_while_a_stream_replaces_workers(tmp_path):
    sampler = restarting("gpu", [mined(tmp_path, "kill", T + 1), Walk, Walk, Walk])
    next(sampler.stream())
    while any(tmp_path.iterdir()):
        time.sleep(0.001)
    sampler.close()
