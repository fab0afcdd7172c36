"""However its caller ends, a sampler leaves no process and no shared memory, and held views stay readable."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import rlbuffers as rb
from rlbuffers.buffers import arena
from tests.sampling.kit import KINDS, Counting, as_bytes, build, uniform

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc and /dev/shm")

CALLER = """
import multiprocessing, subprocess, sys, time
from tests.sampling.kit import *
kind, method, fault, ending, folder = sys.argv[1:]

class Parent(Counting):
    "Has a child of each kind, and ends none of them."
    def __init__(self):
        super().__init__()
        subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600 & wait"])
        if fault != "hang in C":
            subprocess.Popen(["sleep", "600"], start_new_session=True)
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True).start()
    def step(self, action):
        if fault in FAULTS:
            os.write(1, b"ready\\n")
            FAULTS[fault]()
        return super().step(action)
    def close(self):
        open(f"{folder}/closed", "a").write("x")

sampler = build(kind, Parent, uniform, B=2, start_method=method)
rollout = sampler.collect() if fault in FAULTS else next(sampler.stream())
print("ready", flush=True)
sys.stdin.readline()
exec(ending)
"""


def gone(processes, seconds=15):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (left := list(filter(lives, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in left:
        process.kill()
    return not left


def names_mapped_by(process):
    return {area.path for area in process.memory_maps() if area.path.startswith("/dev/shm/rlbuffers")}


@pytest.mark.parametrize(
    ("kind", "method", "fault", "ending", "memfd"),
    [
        ("cpu2", "spawn", "", "sampler.close()", False),
        ("gpu", "fork", "", "pass", False),
        ("cpu2", "fork", "", "1 / 0", True),
        ("gpu", "fork", "", "os._exit(0)", True),
        ("cpu2", "forkserver", "", "SIGTERM", False),
        ("gpu", "spawn", "", "SIGKILL", False),
        ("cpu2", "fork", "hang", "SIGINT twice", False),
        ("cpu2", "spawn", "hang in C", "SIGKILL", True),
        ("gpu", "forkserver", "stop", "SIGKILL", True),
    ],
)
def test_nothing_outlives_the_caller(kind, method, fault, ending, memfd, tmp_path):
    if fault == "hang in C" and not rb.native.ENABLED:
        pytest.skip("only C can end a process whose GIL is held")
    command, pipe = [sys.executable, "-c", CALLER, kind, method, fault, ending, tmp_path], subprocess.PIPE
    variables = {**os.environ, "RLBUFFERS_MEMFD": str(int(memfd))}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT, env=variables, start_new_session=True) as caller:
        assert caller.stdout.readline() == b"ready\n"
        process = psutil.Process(caller.pid)
        family, names = [process, *process.children(recursive=True)], names_mapped_by(process)
        if ending == "SIGINT twice":
            for _ in range(2):
                os.killpg(caller.pid, signal.SIGINT)
                time.sleep(0.3)
        elif ending.startswith("SIG"):
            caller.send_signal(getattr(signal, ending))
        else:
            caller.stdin.close()
        assert gone(family) and len(family) >= 8
    assert bool(names) != memfd and not any(map(os.path.exists, names))
    assert fault or (tmp_path / "closed").read_text() == "xx"


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_dead_workers_children_are_ended(on_failure):
    class Parent(Counting):
        def __init__(self):
            super().__init__()
            self.pids = [os.getpid(), os.posix_spawnp("sleep", ["sleep", "600"], os.environ, setsid=True)]

        def beget(self):
            return [*self.pids, os.posix_spawnp("sleep", ["sleep", "600"], os.environ)]

    with build("cpu1", Parent, B=1, on_failure=on_failure) as sampler:
        family = [psutil.Process(pid) for pid in sampler.call("beget")[0]]
        family[0].kill()
        with contextlib.suppress(rb.WorkerError):
            sampler.collect()
        assert gone(family, 2)


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize("memfd", [True, False])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_views_outlive_the_sampler_and_its_memory_goes_with_them(kind, memfd, monkeypatch):
    monkeypatch.setattr(arena, "USE_MEMFD", memfd)
    with build("serial", policy=uniform) as model:
        model.collect()
        expected = as_bytes(model.collect().samples)
    with build(kind, policy=uniform, on_failure="restart", timeout=30) as sampler:
        rollouts = sampler.stream()
        next(rollouts)
        samples = next(rollouts).samples
    name = arena.arena_at(samples.reward.ctypes.data).name
    del sampler, rollouts
    gc.collect()
    assert as_bytes(samples) == expected and os.path.exists(f"/dev/shm/{name}") != memfd
    del samples
    assert name not in Path("/proc/self/maps").read_text() and not os.path.exists(f"/dev/shm/{name}")


SMALL_SHM = """
import rlbuffers as rb
try:
    buffer = rb.allocate(rb.Array(2**20, "uint8"), 256, shared=True)
    buffer[:] = 1
    print("works")
except rb.MemoryLimitError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("memfd", "outcome"), [("1", "works"), ("0", "needs 256.0 MiB, but /dev/shm has 64.0 MiB free")]
)
def test_a_buffer_larger_than_dev_shm(memfd, outcome):
    """The small /dev/shm exists only in a mount namespace of the child's own."""
    private = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m shm /dev/shm && "$@"',
        "-",
    ]
    try:
        subprocess.run([*private, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this machine allows no mount namespace")
    variables = {**os.environ, "RLBUFFERS_MEMFD": memfd}
    done = subprocess.run([*private, sys.executable, "-c", SMALL_SHM], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and outcome in done.stdout


LIMITED = """
import multiprocessing, resource, sys
from tests.sampling.kit import *
resource.setrlimit(getattr(resource, sys.argv[1]), (int(sys.argv[2]),) * 2)
try:
    rb.CpuSampler(Counting, None, rb.BatchSpec(10_000, 8), workers=8, schema=SCHEMA, start_method="fork")
except rb.RLBuffersError as error:
    print(error, multiprocessing.active_children())
"""


@pytest.mark.parametrize(
    ("limit", "size", "fix"), [("RLIMIT_NOFILE", 24, "open files"), ("RLIMIT_FSIZE", 10**5, "ulimit")]
)
def test_the_systems_limits_give_the_fix(limit, size, fix):
    printed = subprocess.check_output([sys.executable, "-c", LIMITED, limit, str(size)], cwd=ROOT, text=True)
    assert fix in printed and printed.endswith(" []\n")


@pytest.mark.parametrize("kind", [rb.CpuSampler, partial(rb.GpuSampler, device="cpu")], ids=["cpu", "gpu"])
def test_closing_from_a_signal_handler_gives_the_librarys_error(kind):
    sampler = kind("CartPole-v1", None, rb.BatchSpec(2000, 2), workers=2, start_method="fork")
    before = signal.signal(signal.SIGUSR1, lambda *_: sampler.close())
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(rb.RLBuffersError, match=r"closed by close\(\)"):
            while True:
                sampler.collect()
    finally:
        signal.signal(signal.SIGUSR1, before)
