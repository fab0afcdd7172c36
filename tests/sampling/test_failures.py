"""Failures come promptly and say where, and a sampler leaves nothing behind."""

import gc
import multiprocessing
import os
import signal
import time
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest

import rlbuffers as rb
from tests.sampling.kit import KINDS, Constant, Counting, Faulty, actions, build, holdings, uniform

every_sampler = pytest.mark.parametrize("kind", KINDS)
with_workers = pytest.mark.parametrize("kind", KINDS[1:])


pytestmark = pytest.mark.usefixtures("nothing_is_left")


def failure(kind, make_env, policy=uniform, streaming=False):
    """The type and the whole text of what making a sampler and collecting with it raises."""
    try:
        with build(kind, make_env, policy) as sampler:
            next(sampler.stream()) if streaming else sampler.collect()
    except BaseException as error:
        return type(error), "\n".join([str(error), *getattr(error, "__notes__", [])])
    pytest.fail("nothing was raised")


@every_sampler
@pytest.mark.parametrize("place", ["constructor", "reset", "step", "later reset"])
@pytest.mark.parametrize(
    ("fault", "raised"), [("raise", KeyError), ("sys.exit", SystemExit), ("interrupt", KeyboardInterrupt)]
)
def test_an_exception_names_its_environment(kind, place, fault, raised):
    kind_of_error, text = failure(kind, [Counting, partial(Faulty, place, fault), Counting], streaming=place == "step")
    assert "env 1" in text
    assert kind_of_error is (raised if kind == "serial" else rb.WorkerError)
    assert kind == "serial" or (raised.__name__ in text and "in reach" in text)


@with_workers
@pytest.mark.parametrize("place", ["constructor", "step"])
@pytest.mark.parametrize(("fault", "cause"), [("os._exit", "exited with status 3"), ("kill", "killed by SIGKILL")])
def test_a_dead_worker_raises(kind, place, fault, cause):
    kind_of_error, text = failure(kind, [partial(Faulty, place, fault), Counting, Counting])
    assert kind_of_error is rb.WorkerError and cause in text and "envs [0" in text


@with_workers
@pytest.mark.parametrize("place", ["constructor", "step"])
def test_a_failure_does_not_wait_for_a_stuck_worker(kind, place):
    make = [partial(Faulty, place, "raise"), partial(Faulty, place, "hang"), partial(Faulty, place, "hang")]
    assert "boom" in failure(kind, make)[1]


@every_sampler
@pytest.mark.parametrize("streaming", [False, True])
def test_a_policy_that_raises_closes_the_sampler(kind, streaming):
    def policy(step):
        return uniform(step) if step.first.all() else {}["boom"]

    with build(kind, policy=policy) as sampler:
        with pytest.raises((KeyError, rb.WorkerError), match="Raised by the policy"):
            next(sampler.stream()) if streaming else sampler.collect()
        assert not multiprocessing.active_children()
        with pytest.raises(rb.RLBuffersError, match="closed by an earlier"):
            sampler.collect()


@with_workers
def test_a_worker_that_died_while_idle_raises(kind):
    with build(kind, policy=uniform) as sampler:
        multiprocessing.active_children()[0].kill()
        with pytest.raises(rb.WorkerError, match="SIGKILL"):
            sampler.collect()


@every_sampler
def test_training_goes_on_after_a_failed_evaluation(kind):
    with build(kind, policy=Constant(1)) as sampler:
        for place in ("constructor", "reset", "step"):
            with pytest.raises((KeyError, rb.WorkerError), match="boom"):
                sampler.evaluate(3, make_env=[partial(Faulty, place, "raise"), Counting, Counting])
        with pytest.raises((KeyError, rb.WorkerError), match="boom"):
            sampler.evaluate(3, policy=lambda step: {}["boom"])
        assert (actions(sampler.collect()), len(sampler.evaluate(3))) == ([1], 3)


@with_workers
def test_an_interrupted_call_never_answers_a_later_one(kind):
    class Interrupting(Counting):
        def interrupt(self):
            if self.length == 1:
                time.sleep(0.1)
                os.kill(caller, signal.SIGINT)
            time.sleep(0.3)

    caller = os.getpid()
    with build(kind, [partial(Interrupting, n) for n in (1, 2, 3)], uniform) as sampler:
        next(sampler.stream())
        with pytest.raises(KeyboardInterrupt):
            sampler.call("interrupt")
        with pytest.raises(rb.RLBuffersError, match="closed by an earlier KeyboardInterrupt"):
            sampler.get_attr("length")


def test_ctrl_c_in_a_forks_hook_is_not_lost():
    armed = [signal.SIGINT]  # a hook cannot be removed, so it fires once
    os.register_at_fork(after_in_parent=lambda: armed and signal.raise_signal(armed.pop()))
    with pytest.raises(KeyboardInterrupt):
        build("cpu2").close()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@every_sampler
@pytest.mark.parametrize("forgotten", [False, True])
def test_ending_closes_everything_at_once(kind, forgotten, tmp_path):
    class Closing(Counting):
        def close(self):
            with open(tmp_path / "closed", "a") as file:
                file.write("x")

    policy, before = Constant(1), holdings()
    policy.ballast = bytes(100_000)
    sampler = build(kind, Closing, policy, T=300)
    sampler.evaluate(2)
    next(sampler.stream())
    if forgotten:
        del sampler
    else:
        sampler.close()
        sampler.close()
    assert holdings() == before
    assert (tmp_path / "closed").read_text() == "x" * 5


@with_workers
def test_samplers_can_close_in_any_order(kind):
    first, second = build(kind, policy=Constant(1)), build(kind, policy=Constant(2))
    first.close()
    with second:
        assert actions(second.collect()) == [2]


@with_workers
def test_an_idle_sampler_uses_no_cpu(kind):
    with build(kind, policy=uniform) as sampler:
        next(sampler.stream())
        sampler.get_attr("steps")
        processes = [psutil.Process(), *(psutil.Process(child.pid) for child in multiprocessing.active_children())]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(0.5)
        assert sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.06


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((0, {"a": False}, False, {}), r"terminated: got the dict .* \(env 1\)\. Return one bool"),
        ((0, False, [False], {}), r"truncated: got the list .* \(env 1\)\. Return one bool"),
        ((0, np.array([False, True]), False, {}), r"step: .*truth value.* \(env 1\)\. Return \(observation"),
        ((0, False, {}), r"step: .*expected 5, got 4.* \(env 1\)\. Return \(observation"),
        ((1e39, False, False, {}), r"reward: got 1e\+39, which float32 cannot hold \(env 1\)"),
        ((None, False, False, {}), r"reward: got None \(env 1\)\. Return one number"),
    ],
)
def test_a_step_result_that_would_be_misread_is_refused(kind, result, message):
    class Odd(Counting):
        def step(self, action):
            return self.memory, *result

    with build(kind, [Counting, Odd, Counting]) as sampler, pytest.raises(rb.SchemaError, match=message):
        sampler.collect()


@pytest.mark.parametrize(
    ("policy", "fix"), [(lambda step: None, "Return an action"), (lambda step: (step.env_id, {}), "rb.Decision")]
)
def test_a_policy_that_answers_in_the_wrong_form_is_told_the_right_one(policy, fix):
    with build("serial", policy=policy) as sampler, pytest.raises(rb.SchemaError, match=fix):
        sampler.collect()


class Litter:
    """Garbage in a cycle, which says in which process it was finalised."""

    def __init__(self, folder):
        self.folder, self.itself = folder, self

    def __del__(self):
        (self.folder / str(os.getpid())).touch()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_worker_leaves_the_callers_garbage_alone_and_collects_its_own(tmp_path):
    def make_env():
        assert gc.isenabled()
        Litter(tmp_path / "own")
        gc.collect()
        return gym.make("CartPole-v1")

    for name in ("own", "callers"):
        (tmp_path / name).mkdir()
    litter = Litter(tmp_path / "callers")
    gc.collect()  # which makes it old, so that only a full collection finds it
    del litter
    with rb.CpuSampler(make_env, None, rb.BatchSpec(1, 1), start_method="fork"):
        assert gc.isenabled()
    gc.collect()
    assert os.listdir(tmp_path / "callers") == [str(os.getpid())] and len(os.listdir(tmp_path / "own")) == 1
