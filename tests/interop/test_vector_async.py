"""`VectorEnv`'s resets and calls in two halves, against `AsyncVectorEnv`."""

import inspect
import multiprocessing
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rlbuffers as rb
from tests.interop.vector_kit import FORK, Counting, Sampled, assert_same, await_file, nothing_is_left  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("nothing_is_left"),
    pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:.*while waiting for a pending call"),
]

STARTS = {
    "reset": lambda envs: envs.reset_async(3),
    "step": lambda envs: envs.step_async(np.arange(3)),
    "call": lambda envs: envs.call_async("number"),
}


class Gated(Counting):
    """A reset or `enter` goes on only once the file that it is given exists."""

    def reset(self, *, seed=None, options=None):
        if options:
            self.enter(options["gate"])
        return super().reset()

    def enter(self, gate):
        if self.number == 2:
            await_file(gate)
        return self.number

    def write_slowly(self, folder):
        time.sleep(1.5)  # longer than these tests give a busy worker to end
        (folder / str(self.number)).touch()


def ours():
    return rb.VectorEnv([partial(Gated, b) for b in range(3)], workers=2, **FORK)


def gymnasiums(env_fns):
    """Its shared memory would stay in multiprocessing's heap, and look like a leak."""
    return AsyncVectorEnv(env_fns, shared_memory=False, context="fork")


@pytest.mark.parametrize("theirs", [AsyncVectorEnv, SyncVectorEnv])
def test_it_has_every_method_and_argument_of_gymnasiums(theirs):
    for name, method in inspect.getmembers(theirs, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            wanted = inspect.signature(method).parameters.values()
            got = inspect.signature(getattr(rb.VectorEnv, name)).parameters
            assert {each.name for each in wanted if each.kind != each.VAR_KEYWORD} <= set(got), name


def test_results_are_those_of_async_vector_env():
    env_fns = [lambda: Sampled(spaces.Box(0, 1, (2,)))] * 3

    def play(envs):
        results = []
        for arguments in [(4,), ([1, None, 2], {"level": 1}), (9, {"reset_mask": np.array([False, False, True])})]:
            envs.reset_async(*arguments)
            results.append(envs.reset_wait(60))
            envs.call_async("np_random_seed")
            results += [envs.call_wait(timeout=60), envs.step([0, 1, 0])]
        envs.call_async("has_wrapper_attr", name="spec")
        results.append(envs.call_wait())
        envs.close()
        return results

    assert_same(play(rb.VectorEnv(env_fns, workers=2, **FORK)), play(gymnasiums(env_fns)))


@pytest.mark.parametrize("name", ["reset", "call"])
def test_starting_does_not_wait_and_a_wait_that_times_out_can_be_repeated(name, tmp_path):
    gate = tmp_path / "gate"
    with ours() as envs:
        envs.reset_async(options={"gate": gate}) if name == "reset" else envs.call_async("enter", gate)
        wait = getattr(envs, f"{name}_wait")
        for timeout in (0, 0.01):
            with pytest.raises(multiprocessing.TimeoutError, match=rf"2\] were still in the {name}"):
                wait(timeout)
        with pytest.raises(rb.ConfigError, match="timeout"):
            wait("soon")
        gate.touch()
        assert list(wait()[0][:, 0] if name == "reset" else wait()) == [0, 1, 2]


@pytest.mark.parametrize("pending", [None, *STARTS])
def test_misuse_raises_what_async_vector_env_raises_and_does_no_harm(pending):
    misuses = [lambda envs, name=name: getattr(envs, f"{name}_wait")() for name in STARTS if name != pending]
    if pending:
        misuses += [*STARTS.values(), lambda envs: envs.step([0, 0, 0])]
    if pending in ("reset", "call"):  # during a step, these wait for it
        misuses += [lambda envs: envs.reset(), lambda envs: envs.get_attr("steps"), lambda envs: envs.set_attr("a", 1)]

    def play(envs):
        results = [envs.reset()]
        if pending:
            STARTS[pending](envs)
        for misuse in misuses:
            with pytest.raises((gym.error.AlreadyPendingCallError, gym.error.NoAsyncCallError)) as caught:
                misuse(envs)
            results.append((isinstance(caught.value, gym.error.NoAsyncCallError), caught.value.name))
        if pending:
            results.append(getattr(envs, f"{pending}_wait")())
        results.append(envs.step([4, 5, 6]))
        envs.close()
        for use in [*STARTS.values(), lambda envs: envs.reset_wait(), lambda envs: envs.call_wait()]:
            with pytest.raises(gym.error.ClosedEnvironmentError):
                use(envs)
        return results

    assert_same(play(ours()), play(gymnasiums([partial(Gated, b) for b in range(3)])))


def test_an_exception_comes_at_the_wait_and_only_a_resets_closes_it():
    with ours() as envs:
        envs.call_async("enter", None)
        with pytest.raises(AttributeError, match="exists"):
            envs.call_wait()
        envs.reset_async(options={"gate": None})
        with pytest.raises(rb.WorkerError, match="env 2 raised AttributeError"):
            envs.reset_wait()
        assert envs.closed


def test_closing_lets_a_pending_call_end_within_the_timeout(tmp_path):
    envs = ours()
    envs.call_async("write_slowly", tmp_path)
    envs.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]
    for options in ({"timeout": 0.1}, {"terminate": True}):
        stuck = ours()
        stuck.reset_async(options={"gate": tmp_path / "never"})
        stuck.close(**options)
        assert not multiprocessing.active_children()
