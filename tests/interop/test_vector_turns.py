"""`VectorEnv` out of lockstep, misused, and failing."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlbuffers as rb
from tests.interop.vector_kit import FORK, Counting, Sampled, assert_same, await_file, nothing_is_left  # noqa: F401

pytestmark = [pytest.mark.usefixtures("nothing_is_left"), pytest.mark.filterwarnings("ignore:.*fork.*")]


def counting(trouble=None, at=2, count=4, **options):
    env_fns = [partial(Counting, b, trouble if b == at else None) for b in range(count)]
    envs = rb.VectorEnv(env_fns, **{"workers": 2, **FORK, **options})
    envs.reset()
    return envs


def step(envs, times):
    for _ in range(times):
        result = envs.step(np.zeros(envs.num_envs, np.int64))
    return result


def test_a_stalled_group_does_not_stall_the_others(tmp_path):
    with counting(lambda _: await_file(tmp_path / "go"), at=0, count=7, workers=3) as envs:
        assert envs.groups == (range(3), range(3, 5), range(5, 7))
        step(envs, 2)
        envs.send(np.arange(7) + 100)
        steps = np.full(7, 2)
        while steps[3:].min() < 30:
            observations, rewards, _, _, infos, ids = envs.recv()
            steps[ids] += 1
            assert observations.tolist() == [[b, steps[b], b + 100] for b in ids]
            assert rewards.tolist() == infos["number"].tolist() == ids.tolist() and infos["_number"].all()
            envs.send(ids[::-1] + 100, ids[::-1])
        assert steps[:3].tolist() == [2, 2, 2]
        assert envs.recv(groups=2).env_ids.tolist() == [3, 4, 5, 6]
        with pytest.raises(rb.WaitTimeout, match=r"Envs \[0, 1, 2\] were still stepping"):
            envs.recv(timeout=0.01)
        (tmp_path / "go").touch()
        assert envs.recv().observations.tolist() == [[b, 3, b + 100] for b in range(3)]


def test_the_group_that_was_sent_first_comes_first_and_calls_lose_no_result():
    with counting(count=3, workers=3) as envs:
        for b in (2, 0, 1):
            envs.send([b + 10], [b])
        assert envs.get_attr("steps") == (1, 1, 1)
        assert [(ready := envs.recv()).observations.tolist() + ready.infos["number"].tolist() for _ in range(3)] == [
            [[b, 1, b + 10], b] for b in (2, 0, 1)
        ]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=lambda mode: mode.value)
def test_each_group_goes_as_it_would_alone(mode, padded):
    def make():
        return Sampled(spaces.Dict(text=spaces.Text(5), at=spaces.Box(0, 1, (2,))), spaces.Tuple([spaces.Text(3)]))

    with rb.VectorEnv([make] * 5, workers=3, autoreset_mode=mode, padded=padded, **FORK) as envs:
        envs.reset(seed=0)
        alone = {group[0]: SyncVectorEnv([make] * len(group), autoreset_mode=mode) for group in envs.groups}
        expected = {}

        def send(ids):
            actions = alone[ids[0]].action_space.sample()
            expected[ids[0]] = alone[ids[0]].step(actions)
            envs.send(actions, ids)

        for group in envs.groups:
            alone[group[0]].reset(seed=group[0])
            send(group)
        for _ in range(60):
            observations, *rest, ids = envs.recv()
            if padded:
                observations = {"text": tuple(rb.unpad(observations.text)), "at": observations.at}
            assert_same((observations, *rest), expected[ids[0]])
            send(ids)


def test_a_wait_that_times_out_can_be_repeated(tmp_path):
    with counting(lambda _: await_file(tmp_path / "go")) as envs:
        step(envs, 2)
        envs.step_async([1, 2, 3, 4])
        with pytest.raises(multiprocessing.TimeoutError, match=r"2, 3\]"):
            envs.step_wait(timeout=0.01)
        (tmp_path / "go").touch()
        assert envs.step_wait()[0].tolist() == [[b, 3, b + 1] for b in range(4)]


def test_misuse_does_no_harm():
    env_fns = [partial(Counting, b, length=b + 1) for b in range(4)]
    with rb.VectorEnv(env_fns, workers=2, autoreset_mode="Disabled", **FORK) as envs:
        some = {"reset_mask": np.array([True, False, False, False])}

        def refused(kind, words, function, *arguments, **named):
            with pytest.raises(kind, match=words) as caught:
                function(*arguments, **named)
            assert isinstance(caught.value, rb.RLBuffersError)

        refused(gym.error.ResetNeeded, "Call reset", envs.step, [0] * 4)
        refused(gym.error.ResetNeeded, "first reset", envs.reset, options=some)
        for seed in (-1, 1.5, [1, 2], [0, 1, 2, "3"], "0"):
            refused(ValueError, "seed", envs.reset, seed=seed)
        for mask in ([True] * 4, np.ones(3, bool), np.ones(4, int), np.zeros(4, bool)):
            refused(ValueError, "reset_mask", envs.reset, options={"reset_mask": mask})
        refused(rb.ConfigError, "options .*cannot be pickled", envs.reset, options={"lock": threading.Lock()})
        envs.reset()
        for actions in ([0] * 3, np.zeros(5, np.int64), 0, np.array(0), None):
            refused(ValueError, "^action: ", envs.step, actions)
        refused(rb.ConfigError, "cannot be pickled", envs.step, [0, 0, 0, threading.Lock()])
        for ids in ([0], [0, 1, 1], [1, 2], [], [0, 1, 4], [0.0, 1.0], 0, [False, True]):
            refused(rb.ConfigError, "whole groups.* 0-1, 2-3", envs.send, [0, 0], ids)
        refused(gym.error.NoAsyncCallError, "0 of 2 groups", envs.step_wait)
        envs.send([5, 6], [0, 1])
        refused(gym.error.NoAsyncCallError, "1 of 2 groups", envs.step_wait)
        refused(gym.error.NoAsyncCallError, "of 3", envs.recv, 3)
        refused(gym.error.AlreadyPendingCallError, r"Envs \[0, 1\]", envs.step, [0] * 4)
        refused(gym.error.AlreadyPendingCallError, "stepping", envs.reset, options=some)
        envs.send([7, 8], [2, 3])
        assert envs.step_wait()[0].tolist() == [[b, 1, b + 5] for b in range(4)]
        refused(gym.error.ResetNeeded, r"envs \[0\] have ended", envs.step, [0] * 4)
        envs.reset(options=some)
        envs.step_async([0] * 4)
        assert envs.reset()[0][:, 1].tolist() == [0] * 4  # which drops that step
        assert envs.step([0] * 4)[0][:, 1].tolist() == [1] * 4
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(envs)
    envs.close()
    for use in (envs.reset, envs.render, envs.recv, partial(envs.step, [0] * 4)):
        refused(gym.error.ClosedEnvironmentError, r"closed by close\(\)", use)


@pytest.mark.parametrize(
    ("env_fns", "options", "words"),
    [
        ([], {}, "empty"),
        (Counting, {}, "num_envs"),
        ([Counting()], {}, "callables that make one"),
        ([Counting], {"num_envs": 2}, "1 entries"),
        (Counting, {"num_envs": 0}, "num_envs"),
        (["Nothing-v0"], {}, "no environment 'Nothing-v0'"),
        ([lambda env=Counting(): env] * 2, {"workers": 1}, "already in use"),  # noqa: B008
        ([partial(SyncVectorEnv, [Counting])], {}, "one environment"),
        ([partial(Sampled, None)], {}, "Gymnasium spaces"),
        ([Counting], {"workers": 0}, "workers"),
        ([Counting], {"timeout": 0}, "timeout"),
        ([Counting], {"autoreset_mode": "never"}, "NextStep"),
        ([Counting], {"observation_mode": "other"}, "observation_mode"),
        ([Counting], {"schema": {"state": rb.Array()}}, "only observation, action and reward"),
        (
            [partial(Sampled, spaces.Dict(a=spaces.Discrete(2)))],
            {"schema": {"observation": {"b": None}}},
            "observation.b",
        ),
    ],
)
def test_bad_arguments(env_fns, options, words):
    with pytest.raises((rb.ConfigError, rb.SchemaError), match=words):
        rb.VectorEnv(env_fns, **options, **FORK)


def broken(*_):
    raise KeyError("the simulator broke")


FAULTS = {
    "raises": (broken, r"(?s)env 2 raised KeyError.*in broken"),
    "exits": (lambda *_: sys.exit(3), "env 2 raised SystemExit"),
    "vanishes": (lambda *_: os._exit(3), r"envs \[2, 3\]\) exited with status 3"),
    "is killed": (lambda *_: os.kill(os.getpid(), signal.SIGKILL), r"envs \[2, 3\]\) was killed by SIGKILL"),
    "hangs": (lambda *_: time.sleep(600), "timed out: it was stuck in the .* of env 2"),
}


@pytest.mark.parametrize("place", ["constructor", "reset", "step"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_raised_with_its_place(fault, place):
    strike, words = FAULTS[fault]
    faulty = strike if place == "constructor" else type("Faulty", (Counting,), {place: lambda *_, **__: strike()})
    envs = None
    with pytest.raises(rb.WorkerError, match=words):
        envs = rb.VectorEnv(
            [Counting, Counting, faulty, Counting], workers=2, timeout=0.7 if fault == "hangs" else None, **FORK
        )
        envs.reset()
        step(envs, 1)
    assert not multiprocessing.active_children()
    if envs is not None:
        assert envs.closed
        with pytest.raises(rb.RLBuffersError, match="closed by an earlier WorkerError"):
            envs.reset()
        envs.close()


def test_a_fault_is_raised_while_another_worker_hangs():
    env_fns = [partial(Counting, 0, lambda _: time.sleep(600)), partial(Counting, 1, broken)]
    envs = rb.VectorEnv(env_fns, workers=2, **FORK)
    envs.reset()
    with pytest.raises(rb.WorkerError, match="env 1 raised KeyError"):
        step(envs, 3)


def test_a_death_is_noticed_while_other_groups_keep_coming():
    envs = counting(lambda _: os._exit(1))
    envs.send([0] * 4)
    with pytest.raises(rb.WorkerError, match="exited with status 1"):
        while True:
            ids = envs.recv().env_ids
            envs.send([0, 0], ids)
            time.sleep(0.005)  # so that a group is always ready


@pytest.mark.parametrize("then", ["step", "render", "close"])
def test_a_worker_that_died_while_idle(then):
    envs = counting()
    os.kill(envs.call("pid")[3], signal.SIGKILL)
    if then == "close":
        return envs.close()
    with pytest.raises(rb.WorkerError, match="SIGKILL"):
        step(envs, 1) if then == "step" else envs.render()


ZEROS = np.zeros(3)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ((np.zeros(2), 0, False, False, {}), r"observation: got the shape \(2,\)"),
        ((None, 0, False, False, {}), "observation: got None"),
        ((ZEROS, None, False, False, {}), "reward: got None"),
        ((ZEROS, np.zeros(2), False, False, {}), "reward: got an array"),
        ((ZEROS, 0, {"agent": False}, False, {}), "step: got the flags"),
        ((ZEROS, 0, np.zeros(2, bool), False, {}), "step: its result cannot be read"),
        ((ZEROS, 0, False, {}), "step: its result cannot be read"),
        ((ZEROS, 0, False, False, "fine"), "info: is a str"),
        ((ZEROS, 0, False, False, {"lock": threading.Lock()}), "info: cannot be pickled"),
    ],
)
def test_a_result_that_does_not_fit_names_its_environment(result, words):
    with counting(lambda _: result, workers=1) as envs, pytest.raises(rb.SchemaError, match=rf"{words}.*\(env 2\)"):
        step(envs, 3)


def test_an_integer_is_never_wrapped_around():
    class Small(Counting):
        observation_space = spaces.Box(0, 9, (3,), np.int8)

    with rb.VectorEnv([partial(Small, 300)], **FORK) as envs, pytest.raises(rb.SchemaError, match="int8 cannot hold"):
        envs.reset()


def test_failed_calls_leave_it_usable():
    class Odd(Exception):
        def __init__(self, a, b):  # so it does not unpickle
            super().__init__(a)

    def odd():
        raise Odd("very", "odd")

    with counting() as envs:
        envs.set_attr("broken", broken)
        envs.set_attr("odd", odd)
        envs.set_attr("lock", threading.Lock)
        with pytest.raises(KeyError, match=r"(?s)simulator broke.*env 0.*in broken"):
            envs.call("broken")
        with pytest.raises(rb.WorkerError, match="raised Odd: very"):
            envs.call("odd")
        with pytest.raises(rb.SchemaError, match="cannot be pickled"):
            envs.call("lock")
        with pytest.raises(rb.ConfigError, match="cannot be pickled"):
            envs.call("pid", threading.Lock())
        assert step(envs, 1)[0][:, 1].tolist() == [1] * 4


def test_a_pause_is_no_timeout_and_costs_no_cpu():
    with counting(timeout=0.3) as envs:
        workers = [psutil.Process(pid) for pid in set(envs.call("pid"))]
        time.sleep(0.3)
        before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(0.5)
        assert sum(sum(worker.cpu_times()[:2]) for worker in workers) - before < 0.05
        assert step(envs, 1)[0][:, 1].tolist() == [1] * 4


def test_closing(tmp_path):
    class Closing(Counting):
        def close(self):
            time.sleep(self.length)
            (tmp_path / str(self.number)).touch()
            if self.trouble:
                self.trouble()

    rb.VectorEnv([partial(Closing, 0, length=0.8)], **FORK).close()  # longer than the pool alone would wait
    rb.VectorEnv([partial(Closing, 1, length=600)], **FORK).close(timeout=0.1)
    with pytest.raises(KeyError, match="broke"):
        rb.VectorEnv([partial(Closing, b, broken, 0) for b in (2, 3)], workers=1, **FORK).close()
    rb.VectorEnv([partial(Closing, 4, length=0)], **FORK)  # dropped
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "2", "3", "4"]
    stuck = counting(lambda _: time.sleep(600))
    step(stuck, 2)
    stuck.step_async([0] * 4)
    stuck.close()


def test_an_interruption_closes_it():
    caller = os.getpid()
    envs = counting(lambda _: (time.sleep(0.1), os.kill(caller, signal.SIGINT), time.sleep(600)))
    with pytest.raises(KeyboardInterrupt):
        step(envs, 3)
    assert envs.closed and not multiprocessing.active_children()


ORPHANED = """
import os, pathlib, signal, gymnasium as gym, rlbuffers as rb

class Noting(gym.Wrapper):
    def pid(self):
        return os.getpid()

    def close(self):
        pathlib.Path(f"closed-{os.getpid()}").touch()

envs = rb.VectorEnv([lambda: Noting(gym.make("CartPole-v1"))] * 2, workers=2, start_method="fork")
print(*envs.call("pid"), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_close_their_environments_and_end_when_the_caller_is_killed(tmp_path):
    # The output's pipe stays open for as long as any worker lives.
    result = subprocess.run([sys.executable, "-c", ORPHANED], cwd=tmp_path, capture_output=True, text=True, timeout=30)
    assert len(pids := result.stdout.split()) == 2, result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {f"closed-{pid}" for pid in pids}


def test_actions_may_change_their_form_between_steps_calls_and_resets():
    forms = [np.array, np.array, list, list, partial(np.array, dtype=np.int32), np.array, np.array]
    with counting() as envs:
        for between in (lambda: None, lambda: envs.get_attr("steps"), envs.reset):
            for t, form in enumerate(forms):
                assert envs.step(form([t, t + 1, t + 2, t + 3]))[0][:, 2].tolist() == [t, t + 1, t + 2, t + 3]
                between()


def test_a_group_with_a_very_large_reply_is_received_alone():
    class Verbose(Counting):
        def step(self, action):
            return *super().step(action)[:4], {"frame": np.full(3_000_000, action, np.uint8)}

    with rb.VectorEnv([Verbose] * 2, workers=2, **FORK) as envs:
        envs.reset()
        for b in (1, 0, 1):
            envs.send([b + 5], [b])
            ready = envs.recv()
            assert ready.env_ids.tolist() == [b] and (ready.infos["frame"] == b + 5).all()


def test_environments_of_one_worker_share_neither_options_nor_infos():
    class Sharing(Counting):
        info = {}  # noqa: RUF012

        def reset(self, *, seed=None, options=None):
            self.info["level"] = options.pop("level") + self.number
            return super().reset()[0], self.info

        def step(self, action):
            self.info["level"] = action
            return *super().step(action)[:4], self.info

    with rb.VectorEnv([partial(Sharing, b) for b in range(2)], workers=1, **FORK) as envs:
        assert envs.reset(options={"level": 3})[1]["level"].tolist() == [3, 4]
        assert envs.step([7, 8])[4]["level"].tolist() == [7, 8]


def test_a_signal_handler_may_close_it_while_it_waits():
    caller = os.getpid()
    envs = counting(lambda _: (time.sleep(0.1), os.kill(caller, signal.SIGUSR1), time.sleep(600)))
    before = signal.signal(signal.SIGUSR1, lambda *_: envs.close())
    try:
        with pytest.raises(gym.error.ClosedEnvironmentError, match=r"closed by close\(\)"):
            step(envs, 3)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not multiprocessing.active_children()
