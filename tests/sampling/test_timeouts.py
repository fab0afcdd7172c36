"""Hangs and deaths are noticed everywhere, and the error says where."""

import multiprocessing
import os
import signal
import time
from functools import partial

import pytest

import rlbuffers as rb
from tests.sampling.kit import KINDS, Counting, Faulty, build, uniform

pytestmark = pytest.mark.usefixtures("nothing_is_left")
with_workers = pytest.mark.parametrize("kind", KINDS[1:])


def run(kind, place, fault, how="collect", **options):
    make = [Counting, partial(Faulty, place, fault), Counting]
    with build(kind, Counting if how == "evaluate" else make, uniform, **options) as sampler:
        if how == "evaluate":
            sampler.evaluate(6, make_env=make)
        next(sampler.stream()) if how == "stream" else sampler.collect()


@pytest.mark.parametrize(
    ("kind", "place", "fault", "how"),
    [
        ("cpu2", "constructor", "hang", "collect"),
        ("cpu2", "step", "hang in C", "stream"),
        ("cpu2", "later reset", "stop", "collect"),
        ("cpu2", "step", "hang", "evaluate"),
        ("gpu-groups", "reset", "hang in C", "collect"),
        ("gpu-groups", "step", "stop", "stream"),
        ("gpu-groups", "step", "hang", "collect"),
        ("gpu-groups", "constructor", "stop", "evaluate"),
    ],
)
def test_a_hang_times_out_with_its_environment_and_stack(kind, place, fault, how):
    with pytest.raises(rb.WorkerError, match=f"timed out: .* in the {place.split()[-1]} of env 1 ") as caught:
        run(kind, place, fault, how, timeout=0.3)
    assert "in reach" in str(caught.value) and ("SIGSTOP" in str(caught.value)) == (fault == "stop")


@with_workers
@pytest.mark.parametrize("how", ["collect", "stream", "evaluate"])
def test_a_crash_shows_its_signal_and_stack(kind, how):
    with pytest.raises(rb.WorkerError, match=r"(?s)envs \[.*1.*\]\) was killed by SIGSEGV.*in reach"):
        run(kind, "step", "segfault", how)


def test_a_death_names_the_environment_where_that_is_known():
    with pytest.raises(rb.WorkerError, match="status 3 in the constructor of env 1"):
        run("cpu2", "constructor", "os._exit")
    with pytest.raises(rb.WorkerError, match="status 3 in the step of env 1"):
        run("cpu2", "step", "os._exit", timeout=60)


@with_workers
def test_a_death_does_not_wait_for_a_stuck_worker_or_for_a_child_that_it_left(kind, monkeypatch):
    class Forking(Faulty):
        def reach(self, place):
            if place == "step" and not os.fork():
                time.sleep(600)
            super().reach(place)

    monkeypatch.setattr("rlbuffers.workers.pool._CLOSING", 600)
    make = [partial(Forking, "step", "kill"), partial(Faulty, "step", "hang")]
    with pytest.raises(rb.WorkerError, match="SIGKILL"), build(kind.removesuffix("-groups"), make, B=2) as sampler:
        sampler.collect()


@with_workers
def test_a_worker_that_was_stopped_while_idle_times_out_even_on_a_long_message(kind):
    with build(kind, timeout=0.3) as sampler:
        os.kill(multiprocessing.active_children()[0].pid, signal.SIGSTOP)
        with pytest.raises(rb.WorkerError, match="timed out: it was stopped"):
            sampler.set_attr("ballast", bytes(10**7))


def test_a_policy_that_hangs_in_a_worker_times_out():
    def policy(step):
        return uniform(step) if step.first.all() else time.sleep(600)

    with build("cpu2", policy=policy, timeout=0.3) as sampler, pytest.raises(rb.WorkerError, match="in the policy"):
        sampler.collect()


@with_workers
def test_the_timeout_is_for_one_step_and_nothing_else(kind):
    class Slow(Counting):
        def step(self, action):
            time.sleep(0.1)
            return super().step(action)

        def ponder(self):
            time.sleep(0.7 * (self.length == 1))

    def policy(step):
        time.sleep(0.7 * (kind != "cpu2" and step.env_id[0] == 0 and step.observation[0, 0] == 2))
        return uniform(step)

    with build(kind, [partial(Slow, 1), Slow], policy, T=7, B=2, timeout=0.6) as sampler:
        sampler.call("ponder")
        assert len(sampler.collect().episodes) == 9


def test_starting_python_and_importing_do_not_count():
    with rb.CpuSampler("CartPole-v1", None, rb.BatchSpec(2, 1), timeout=0.5) as sampler:
        assert sampler.collect().restarts == []


def test_a_worker_that_dies_before_it_has_read_a_large_make_env(monkeypatch):
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    with pytest.raises(rb.WorkerError, match=r"exited with status 1 while starting"):
        build("cpu1", partial(Counting, 3, bytes(10**6)), start_method="spawn")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("serial", {"timeout": 1}, "timeout needs a worker.*workers=1"),
        ("serial", {"on_failure": "restart"}, "'restart' needs a worker"),
        ("cpu1", {"on_failure": "retry"}, "on_failure must be"),
        ("cpu1", {"max_restarts": -1}, "max_restarts must be"),
        *(("cpu1", {"timeout": bad}, "timeout must be") for bad in (0, -1, float("nan"), "1", True)),
    ],
)
def test_bad_options_are_refused(kind, options, message):
    with pytest.raises(rb.ConfigError, match=message):
        build(kind, **options)
