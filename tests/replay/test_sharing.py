"""Tables used by several threads and processes: whole rows, waits, closing, and holders that die or stop."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import rlbuffers as rb
from rlbuffers.buffers import arena

SCHEMA = {"a": rb.Array((3000,), "int64"), "b": rb.Ragged((9,), "int64")}
NUMBER = rb.Array((), "int64")


def row(serial):
    return {"a": np.full(3000, serial), "b": np.full(serial % 10, serial)}


def write(table, first):
    for serial in range(first, first + 400, 4):
        keys = table.extend([row(serial + i) for i in range(4)], priorities=serial + 1)
        table.update_priorities(keys - 2, 0.5)


def check_whole(data):
    serials = data.a[:, 0]
    assert (data.a == serials[:, None]).all() and (data.b.length == serials % 10).all()
    assert (data.b.values == serials[:, None] * data.b.mask).all()


@pytest.mark.parametrize(
    ("method", "storage"),
    [("thread", "private"), ("thread", "shared"), ("fork", "shared"), ("spawn", "shared"), ("forkserver", "packed"),
     ("spawn", "path"), ("fork", "path"), ("spawn", "named")],
)  # fmt: skip
def test_nobody_sees_a_half_written_row(method, storage, tmp_path, monkeypatch):
    monkeypatch.setattr(arena, "USE_MEMFD", arena.USE_MEMFD and storage != "named")
    options = {"path": tmp_path / "table"} if storage == "path" else {"shared": storage != "private"}
    packed = 300 if storage == "packed" else None
    table = rb.Table(SCHEMA, 16, selector=rb.Prioritized(), min_size=1, packed_bytes=packed, **options)
    assert len(table.keys()) == 0  # so that a forked child inherits an open lock
    start = threading.Thread if method == "thread" else multiprocessing.get_context(method).Process
    writers = [start(target=write, args=(table, 1000 * i)) for i in range(2)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        check_whole(table.sample(8, timeout=60).data)
    assert table.keys()[-1] == 799
    drawn = table.sample(3000)
    assert sum(dict(zip(drawn.keys, drawn.probabilities, strict=True)).values()) <= 1 + 1e-9


def draw_into(table, queue):
    queue.put(table.sample(20).keys.tolist())


def test_processes_share_one_generator():
    table, context = rb.Table(NUMBER, 1000, shared=True, seed=0), multiprocessing.get_context("fork")
    table.extend(np.arange(1000))
    queue = context.SimpleQueue()
    for _ in range(2):
        (child := context.Process(target=draw_into, args=(table, queue))).start()
        child.join()
    assert queue.get() != queue.get()


@pytest.mark.parametrize("storage", ["shared", "path"])
def test_unrelated_processes_attach_and_continue_one_stream(storage, tmp_path):
    options = {"shared": True} if storage == "shared" else {"path": tmp_path}
    replay = rb.Replay({"observation": NUMBER, "action": NUMBER}, 9, view=rb.Episodes(), **options)
    code = (
        "import rlbuffers as rb, sys; t = int(sys.argv[2]); rb.attach(sys.argv[1]).add([t], [0], [0], [t+1], [t], [0])"
    )
    for t in "01":
        result = subprocess.run([sys.executable, "-c", code, rb.handle(replay), t], capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
    assert replay.sample(1).data.next_observation.tolist() == [[1], [2]]
    with pytest.raises(rb.RLBuffersError, match="shared=True"):
        rb.handle(rb.Table(NUMBER, 3))


def produce(table):
    for start in range(0, 300, 3):
        table.extend(np.arange(start, start + 3), timeout=60)
    table.close()


def test_a_queue_hands_over_every_row_in_order_and_closing_ends_it():
    table, got = rb.Table(NUMBER, 7, selector=rb.Fifo(), shared=True), []
    (child := multiprocessing.get_context("spawn").Process(target=produce, args=(table,))).start()
    with pytest.raises(rb.TableClosed):
        while True:
            got += table.sample(2, timeout=60).data.tolist()
    child.join()
    assert got == list(range(300))


def test_a_timeout_says_which_condition_is_unmet():
    table = rb.Table(NUMBER, 10, min_size=4, samples_per_insert=1.5, max_lead=4, timeout=0.01)
    table.extend([1, 2, 3])
    with pytest.raises(rb.NotEnoughData, match=r"Timed out.*has 3 rows, but min_size is 4"):
        table.sample(1)
    table.add(4)
    with pytest.raises(rb.WaitTimeout, match="max_lead=4 rows ahead"):
        table.add(5)
    table.sample(5)
    with pytest.raises(TimeoutError, match=r"samples_per_insert is 1.5.*allow 1 more"):
        table.sample(2)
    queue = rb.Table(NUMBER, 2, selector=rb.Fifo())
    queue.extend([1, 2])
    with pytest.raises(rb.WaitTimeout, match="queue is full"):
        queue.add(3, timeout=0.01)
    with pytest.raises(rb.ConfigError, match="even in an empty queue"):
        queue.extend([1, 2, 3])
    assert queue.get(queue.keys()).tolist() == [1, 2]


def test_a_wait_that_nobody_could_end_raises_at_once():
    code = "import rlbuffers as rb; rb.Table(rb.Array(), 5, min_size=2).sample(1)"
    assert "would never end" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_the_rate_holds_and_never_deadlocks(batch):
    table = rb.Table(NUMBER, 50, samples_per_insert=2, max_lead=8, min_size=20, timeout=30)
    drawn = 0
    with ThreadPoolExecutor() as threads, contextlib.suppress(rb.TableClosed):
        writer = threads.submit(lambda: ([table.extend(np.arange(5)) for _ in range(100)], table.close()))
        while True:
            drawn += len(table.sample(batch).keys)
    writer.result()
    assert 2 * (500 - 8 - 5) <= drawn <= 2 * 500 + batch


def test_closing_wakes_every_waiter_and_frees_the_memory():
    gc.collect()
    before = psutil.Process().num_fds()
    table = rb.Table(NUMBER, 4, selector=rb.Fifo(), min_size=4, shared=True)
    table.extend([1, 2, 3])
    with ThreadPoolExecutor() as threads:
        waiters = [threads.submit(table.sample, 1), threads.submit(table.extend, [4, 5])]
        time.sleep(0.1)
        table.close()
        assert [type(waiter.exception(10)) for waiter in waiters] == [rb.TableClosed] * 2
    del waiters
    gc.collect()
    assert psutil.Process().num_fds() == before
    for use in (len, rb.Table.stats, lambda table: table.add(1), rb.handle):
        with pytest.raises(rb.RLBuffersError):
            use(table)


def test_only_the_maker_ends_the_waits_by_leaving_its_block(tmp_path):
    with rb.Table(NUMBER, 4, min_size=2, path=tmp_path) as table:
        for guest in (rb.load(tmp_path), rb.attach(rb.handle(table))):
            with guest:
                assert len(guest) == 0
        staying = rb.attach(rb.handle(table))
        with pytest.raises(rb.WaitTimeout):
            staying.sample(1, timeout=0)
    with pytest.raises(rb.TableClosed):
        staying.sample(1)


def stop_in_mid_write(table):
    table._store.write = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    table.extend([row(7), row(8)], 100)


@pytest.mark.parametrize("storage", ["shared", "path", "named"])
def test_a_stopped_holder_is_named_and_a_killed_one_blocks_nobody(storage, tmp_path, monkeypatch):
    monkeypatch.setattr(arena, "USE_MEMFD", arena.USE_MEMFD and storage != "named")
    options = {"path": tmp_path / "table"} if storage == "path" else {"shared": True}
    table = rb.Table(SCHEMA, 4, selector=rb.Prioritized(), **options)
    table.extend([row(serial) for serial in range(4)])
    (child := multiprocessing.get_context("fork").Process(target=stop_in_mid_write, args=(table,))).start()
    try:
        os.waitpid(child.pid, os.WUNTRACED)
        with pytest.raises(rb.WaitTimeout, match=f"process {child.pid} holds"):
            table.sample(1, timeout=0)
    finally:
        child.kill()
        child.join()
    drawn = table.sample(50)
    assert set(drawn.data.a[:, 0]) == {2, 3} and set(drawn.probabilities) == {0.5}
