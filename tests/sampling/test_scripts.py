"""Samplers in programs of their own: every start method, no main guard, stdin, notebooks and signals."""

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import rlbuffers as rb

ROOT = Path(__file__).parents[2]

DEFINITIONS = """
import sys
import gymnasium as gym, numpy as np, rlbuffers as rb
print("script ran")
SCALE = 1

class Thing:
    pass

class Env(gym.Env):
    observation_space = action_space = gym.spaces.Box(-99, 99, (1,))
    thing = Thing()
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, "f4"), {}
    def step(self, action):
        return action, self.np_random.random(), bool(self.np_random.random() < 0.3), False, {}
    def has_torch(self):
        return "torch" in sys.modules

class Policy:
    def __call__(self, step):
        return step.random() + SCALE

def make():
    import gymnasium
    return gymnasium.make("Mine-v0")

gym.register("Mine-v0", Env)
"""
COMPARISON = """
results = []
for kind, make_env, options in [
    (rb.SerialSampler, Env, {}),
    (rb.CpuSampler, "Mine-v0", {"workers": 2, "start_method": METHOD}),
    (rb.GpuSampler, make, {"workers": 1, "groups": 2, "device": "cpu", "start_method": METHOD}),
]:
    with kind(make_env, Policy(), rb.BatchSpec(5, 3), seed=0, **options) as sampler:
        results.append([])
        for SCALE in (1, 2):
            rollout = sampler.collect()
            assert (rollout.samples.action // 1 == SCALE).all()
            results[-1] += [rollout.samples.action.tolist(), rollout.episodes]
        results[-1] += sampler.evaluate(4)
        assert sampler.call("has_torch") == [False] * 3
        assert type(sampler.get_attr("thing")[0]) is Thing
assert results[0] == results[1] == results[2]
print(rb.native.ENABLED, results[0], file=sys.stderr)
"""
NOTEBOOK = """
import sys, types
cells, keep = sys.argv[1:], sys.modules["__main__"]
sys.modules["__main__"] = namespace = types.ModuleType("__main__")
for cell in cells:
    exec(compile(cell, "<ipython-input>", "exec"), vars(namespace))
"""
WITH_TORCH = """
import torch
torch.set_num_threads(2)
(torch.ones(400, 400) @ torch.ones(400, 400)).exp().sum()

class Net(torch.nn.Module):
    def forward(self, step):
        return step.prev_action * 0 + torch.ones(400, 400).mean() * SCALE

for kind, method, options in [(rb.CpuSampler, "fork", {}), (rb.CpuSampler, "spawn", {}), (rb.GpuSampler, "spawn", {})]:
    with kind(Env, Net(), rb.BatchSpec(2, 2), workers=1, start_method=method) as sampler:
        for SCALE in (1, 2):
            assert (sampler.collect().samples.action == SCALE).all()
        assert sampler.call("has_torch") == [kind is rb.CpuSampler] * 2
"""
STUCK = """
import sys, time
from tests.sampling.kit import *

class Stuck(Counting):
    def step(self, action):
        print("stepping", flush=True)
        time.sleep(600)

sampler = build(sys.argv[1], Stuck, uniform, start_method=sys.argv[2])
next(sampler.stream()) if sys.argv[3] == "stream" else sampler.collect()
"""


def run(*arguments, text_in=None, **variables):
    command, variables = [sys.executable, *arguments], {**os.environ, **variables}
    done = subprocess.run(command, input=text_in, capture_output=True, text=True, cwd=ROOT, env=variables, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "script ran\n"
    return done.stderr


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_script_needs_no_main_guard(method, tmp_path):
    (script := tmp_path / "script.py").write_text(f"METHOD = {method!r}{DEFINITIONS}{COMPARISON}")
    assert len(run(script).splitlines()) == 1


def test_stdin_and_a_notebook_agree_with_and_without_the_kernels():
    piped = run("-", text_in=f"METHOD = 'spawn'{DEFINITIONS}{COMPARISON}")
    typed = run("-c", NOTEBOOK, DEFINITIONS, "METHOD = 'spawn'", COMPARISON, RLBUFFERS_NATIVE="0")
    assert typed.split(" ", 1) == ["False", piped.split(" ", 1)[1]]


def test_workers_start_after_torch_has_used_threads(tmp_path):
    (script := tmp_path / "script.py").write_text(DEFINITIONS + WITH_TORCH)
    assert "Traceback" not in run(script)


def test_an_exception_without_close_exits_cleanly():
    code = "from tests.sampling.kit import *; s = build('gpu', None, uniform, T=9999); next(s.stream()); {}['boom']"
    # Capturing waits for everything that holds the pipes, so the workers have ended too.
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, timeout=60)
    assert (done.returncode, done.stderr.count("Traceback"), done.stderr.splitlines()[-1]) == (1, 1, "KeyError: 'boom'")


@pytest.mark.parametrize(
    ("kind", "method", "mode", "number"),
    [
        ("cpu2", "spawn", "collect", signal.SIGINT),
        ("gpu-groups", "fork", "stream", signal.SIGINT),
        ("cpu3", "fork", "collect", signal.SIGKILL),
        ("gpu", "forkserver", "collect", signal.SIGKILL),
    ],
)
def test_no_worker_outlives_its_caller(kind, method, mode, number):
    command, pipe = [sys.executable, "-c", STUCK, kind, method, mode], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, cwd=ROOT, start_new_session=True) as caller:
        try:
            assert "stepping" in caller.stdout.readline()
            assert psutil.Process(caller.pid).children()
            (os.killpg if number == signal.SIGINT else os.kill)(caller.pid, number)
            _, errors = caller.communicate(timeout=20)  # the workers hold these pipes too
        except BaseException:
            os.killpg(caller.pid, signal.SIGKILL)
            raise
    assert (caller.returncode, errors.count("Traceback")) == (-number, number == signal.SIGINT)


def test_an_environment_from_a_module_that_was_loaded_by_path_reaches_workers(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(
        "START = 7\n"
        "class Env:\n"
        "    def reset(self, seed=None): return START, {}\n"
        "    def step(self, action): return START + action, 0, False, False, {}\n"
        "def policy(step): return step.env_id + 1\n"
    )
    spec = importlib.util.spec_from_file_location("loaded_by_path", tmp_path / "plugin.py")
    monkeypatch.setitem(sys.modules, spec.name, plugin := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(plugin)
    schema = {"observation": rb.Array((), "int64"), "action": rb.Array((), "int64")}
    with rb.CpuSampler(plugin.Env, plugin.policy, rb.BatchSpec(2, 2), workers=2, schema=schema) as sampler:
        assert sampler.collect().samples.observation.tolist() == [[7, 7], [8, 9]]
