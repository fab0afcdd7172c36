import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rlbuffers.core.machine import allowed_cpus
from rlbuffers.workers.balance import Balancer, core_of

pytestmark = pytest.mark.skipif(sys.platform != "linux" or len(allowed_cpus()) < 2, reason="needs two cores of Linux")


@pytest.fixture
def two_cores():
    before = allowed_cpus()
    os.sched_setaffinity(0, before[:2])
    yield before[:2]
    os.sched_setaffinity(0, before)


@pytest.fixture
def sleeper():
    """Makes a process that last ran on a core, where it stays for as long as it sleeps."""
    started = []

    def start(core, allowed):
        script = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True); input()"
        started.append(child := subprocess.Popen([sys.executable, "-Sc", script], stdin=-1, stdout=-1))
        child.stdout.readline()
        while ") S " not in Path(f"/proc/{child.pid}/stat").read_text():
            time.sleep(0.001)
        os.sched_setaffinity(child.pid, allowed)
        assert core_of(child.pid) == core
        return child.pid

    yield start
    for child in started:
        child.communicate(b"\n")


def moves(monkeypatch, balance, here):
    """The affinities that one call from the core `here` sets."""
    calls, real = [], os.sched_setaffinity
    real(0, {here})
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_setaffinity", lambda *args: (calls.append(args), real(*args)))
        balance()
    return calls


def test_one_of_two_workers_on_a_core_comes_to_the_callers_and_is_not_pinned(two_cores, sleeper, monkeypatch):
    mine, other = two_cores
    pids = [sleeper(other, two_cores), sleeper(other, two_cores)]
    assert moves(monkeypatch, Balancer(lambda: pids, 2), mine) == [(pids[0], {mine}), (pids[0], {mine, other})]


@pytest.mark.parametrize("case", ["apart", "pinned", "a core is spare", "dead"])
def test_workers_are_otherwise_left_alone(case, two_cores, sleeper, monkeypatch):
    mine, other = two_cores
    allowed = [other] if case == "pinned" else two_cores
    pids = [sleeper(other, allowed), sleeper(mine if case == "apart" else other, allowed)]
    pids += [2**22 + 1] * (case == "dead")  # above any process id
    assert moves(monkeypatch, Balancer(lambda: pids, 1 if case == "a core is spare" else 2), mine) == []
