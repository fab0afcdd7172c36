"""Shared buffers cross to other processes by reference."""

import gc
import multiprocessing
import operator
import os
import subprocess
import sys
import types
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import rlbuffers as rb
from rlbuffers.buffers import arena
from tests.buffers.helpers import contents, random_case, random_rows
from tests.random_schemas import assert_same

SCHEMA = {"n": rb.Array((), "int64"), "name": rb.Text(8)}
METHODS = multiprocessing.get_all_start_methods()

# Children run functions of the standard library, so that they need not import this module, and torch with it.
FROM_QUEUE = "queue.get()[0] = value"


@pytest.fixture(params=["memfd", "named"])
def buffer(request, monkeypatch):
    monkeypatch.setattr(arena, "USE_MEMFD", arena.USE_MEMFD and request.param == "memfd")
    return rb.allocate(SCHEMA, 4, shared=True)


def run(context, target, *args):
    process = context.Process(target=target, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("method", METHODS)
def test_through_arguments_queues_and_pools(buffer, method):
    context, rows = multiprocessing.get_context(method), [{"n": n, "name": "x" * n} for n in (1, 2, 3, 4)]
    run(context, operator.setitem, buffer, 0, rows[0])
    queue = context.Queue()
    queue.put(buffer[1:])
    run(context, exec, FROM_QUEUE, {"queue": queue, "value": rows[1]})
    with context.Pool(1) as pool:
        pool.apply(operator.setitem, (buffer[::-1], 1, rows[2]))
        returned = pool.apply(operator.getitem, (buffer, slice(3, None)))
        returned[0] = rows[3]
        private = np.zeros(1)
        pool.apply(operator.setitem, (private, 0, 1))
    assert rb.unpad(buffer) == rows and private[0] == 0


@pytest.mark.parametrize("method", [method for method in METHODS if method != "forkserver"])
def test_torch_views_stay_in_their_buffer(method):
    buffer = rb.allocate(SCHEMA, 2, shared=True)
    tensors = rb.to_torch(buffer)
    with multiprocessing.get_context(method).Pool(1) as pool:
        pool.apply(operator.setitem, (tensors, 0, {"n": 1, "name": "a"}))
        pool.apply(operator.setitem, (torch.from_numpy(buffer.n), 1, 2))
    assert rb.unpad(buffer) == rb.unpad(tensors) == [{"n": 1, "name": "a"}, {"n": 2, "name": ""}]


def test_the_data_is_not_in_the_message():
    buffer = rb.allocate(rb.Ragged(10**6), 1, shared=True)
    message = ForkingPickler.dumps(buffer)
    assert len(message) < 2000 and np.shares_memory(ForkingPickler.loads(message).values, buffer.values)


def test_unrelated_processes_attach_one_after_another(buffer):
    code = "import sys, rlbuffers as rb; b = rb.attach(sys.argv[1]); b[0] = {'n': b.n[0] + 1, 'name': 'child'}"
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", code, rb.handle(buffer[2:])], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    assert rb.unpad(buffer[2]) == {"n": 2, "name": "child"}


@pytest.mark.parametrize("seed", range(20))
def test_handles_of_random_views(seed):
    schema, buffer, _, rng = random_case(seed, shared=True)
    rows = random_rows(schema, rng)
    rb.attach(rb.handle(buffer[::-1]))[:] = rows
    assert_same(rb.unpad(buffer), rows[::-1])
    nest = {"part": buffer.field, "plain": (buffer[1:], None)}
    assert contents(rb.attach(rb.handle(nest))) == contents(nest)
    assert contents(rb.attach(rb.handle(types.MappingProxyType(nest)))) == contents(nest)


@pytest.mark.skipif(sys.platform != "linux", reason="looks in /proc and /dev/shm")
@pytest.mark.parametrize("memfd", [True, False])
def test_a_dropped_buffer_leaves_nothing(memfd, monkeypatch):
    monkeypatch.setattr(arena, "USE_MEMFD", memfd)
    buffer = rb.allocate(SCHEMA, 1, shared=True)
    buffer[0] = {"n": 1, "name": "a"}
    handle, name = rb.handle(buffer), arena.arena_at(buffer.n.ctypes.data).name
    del buffer
    gc.collect()
    held = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
    assert not any(name in path for path in (*held, *os.listdir("/dev/shm")))
    with pytest.raises(rb.RLBuffersError, match="no longer exists"):
        rb.attach(handle)


def test_what_has_no_handle(buffer):
    for private in (rb.allocate(SCHEMA, 1), buffer[[0, 1]]):
        with pytest.raises(rb.RLBuffersError, match="shared=True"):
            rb.handle(private)
    for text in ("", "{}", "[1]", None, rb.handle(buffer)[:-5]):
        with pytest.raises(rb.FormatError, match="not a handle"):
            rb.attach(text)
