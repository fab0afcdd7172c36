"""Calls that meet inside one thread (signal handlers, finalisers, selectors), and fairness between callers."""

import copy
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import rlbuffers as rb

STEPS = {"observation": rb.Array((), "int64"), "action": rb.Array((), "int64")}


def numbered(count=20, **options):
    table = rb.Table(rb.Array((), "int64"), count, **{"timeout": 2, **options})
    table.extend(np.arange(count))
    return table


def with_handler_at(line, work, handler):
    """Run `work`, and call `handler` before that line of the library, as a signal would. Whether it got so far."""
    count, fired = itertools.count(), []

    def trace(frame, event, _):
        if "rlbuffers" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(count) == line:
            fired.append(handler())
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return bool(fired)


class CallsBack(rb.Uniform):
    """Calls `during()` in the middle of each draw."""

    during = None

    def select(self, pool, n):
        type(self).during()
        return super().select(pool, n)


@pytest.mark.parametrize("shared", [False, True])
def test_a_sigterm_handler_saves_a_table_that_is_being_drawn_from(tmp_path, monkeypatch, shared):
    table = numbered(selector=CallsBack(), shared=shared)
    monkeypatch.setattr(CallsBack, "during", lambda: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: table.save(tmp_path))
    try:
        drawn = table.sample(4)
    finally:
        signal.signal(signal.SIGTERM, before)
    loaded = rb.load(tmp_path)
    assert (drawn.data == drawn.keys).all() and loaded.get(loaded.keys()).tolist() == list(range(20))


@pytest.mark.parametrize("shared", [False, True])
def test_a_save_at_any_line_of_a_write_is_whole_and_so_is_the_write(tmp_path, monkeypatch, shared):
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def step(replay, t, jump=0):
        now = np.array([t, 100 + t + jump])
        replay.add(now, now, now, now + 1, [False] * 2, [False] * 2, priorities=now + 1)

    def contents(replay):
        replay.cut()
        data, drawn = replay.get(replay.keys()), replay.sample(30)
        assert (data.observation == data.action).all() and (data.next_observation == data.action + 1).all()
        assert (drawn.probabilities == (drawn.data.action + 1) / (data.action + 1).sum()).all()
        return set(data.action.tolist())

    for line in itertools.count(0, 2):
        replay = rb.Replay(STEPS, 11, selector=rb.Prioritized(1, 1, 0), shared=shared, timeout=2)
        for t in range(6):
            step(replay, t)
        if not with_handler_at(line, lambda r=replay: step(r, 6, 50), lambda r=replay: (len(r), r.save(tmp_path))):
            break
        assert {4, 5, 104, 105} <= contents(rb.load(tmp_path))
        assert {4, 5, 6, 104, 105, 156} <= contents(replay)
    assert line > 100


def test_a_save_at_any_line_of_another_save(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    table = numbered(3)

    def handler():
        table.save(tmp_path)
        assert len(rb.load(tmp_path)) == 3  # the handler may end the process here

    for line in itertools.count(0, 5):
        if not with_handler_at(line, lambda: table.save(tmp_path), handler):
            break
        assert rb.load(tmp_path).get([0, 1, 2]).tolist() == [0, 1, 2]
    assert line > 100 and len(list(tmp_path.glob("data-*"))) == 1


@pytest.mark.parametrize("shared", [False, True])
def test_a_selector_may_read_its_table_but_not_change_it(monkeypatch, shared):
    table, seen = numbered(selector=CallsBack(), shared=shared), []
    read = lambda: seen.append((table.get([3]).item(), len(table.keys()), len(copy.deepcopy(table))))  # noqa: E731
    monkeypatch.setattr(CallsBack, "during", read)
    table.sample(2)
    assert seen == [(3, 20, 20)]
    for call in (lambda: table.add(7), lambda: table.sample(1), lambda: table.update_priorities([0], 1)):
        monkeypatch.setattr(CallsBack, "during", call)
        with pytest.raises(rb.WaitTimeout, match=r"This thread is in the middle of another call.*set a flag"):
            table.sample(2)
    assert table.add(20) == 20


def test_a_call_within_a_call_keeps_other_processes_out(monkeypatch):
    table = numbered(selector=CallsBack(), shared=True)
    other = rb.attach(rb.handle(table))  # with an OS lock of its own

    def during():
        table.get([0])
        with pytest.raises(rb.WaitTimeout, match=f"process {os.getpid()} holds"):
            other.add(1, timeout=0)

    monkeypatch.setattr(CallsBack, "during", during)
    table.sample(1)
    assert other.add(20) == 20


def test_batches_that_are_collected_during_a_draw_give_their_rows_back():
    class CollectsGarbage(rb.Epochs):
        def select(self, pool, n):
            if threading.current_thread() is threading.main_thread():
                gc.collect()
            return super().select(pool, n)

    table = numbered(selector=CollectsGarbage())
    cycle = [table.batches(2, prefetch=3)]
    cycle.append(cycle)
    seen = next(cycle[0]).keys.tolist()
    while table._header[5] < 8:  # the rows drawn, three batches of them ahead
        time.sleep(0.01)
    gc.disable()
    try:
        del cycle
        seen += table.sample(2).keys.tolist()
    finally:
        gc.enable()
    assert sorted(seen + table.sample(20).keys.tolist()) == list(range(20))


class Unhurried(rb.Uniform):
    def select(self, pool, n):
        time.sleep(0.002)
        return super().select(pool, n)


def draw_until_full(table, drawing, draws):
    drawing.set()
    while len(table) < 60 and draws.value < 1000:
        table.sample(1)
        draws.value += 1


@pytest.mark.parametrize("apart", ["thread", "process"])
def test_a_writer_gets_its_turns_beside_a_reader_that_never_pauses(apart):
    table = rb.Table(rb.Array((), "int64"), 100, selector=Unhurried(), shared=apart == "process")
    table.add(0)
    context = multiprocessing.get_context("fork")
    drawing, draws = context.Event(), context.RawValue("i")
    kind = threading.Thread if apart == "thread" else context.Process
    reader = kind(target=draw_until_full, args=(table, drawing, draws))
    reader.start()
    drawing.wait()
    for row in range(1, 60):
        before = draws.value
        while draws.value == before < 1000:  # so that each add finds the reader at work
            time.sleep(0.0005)
        table.add(row)
    reader.join()
    assert draws.value < 600


def test_a_table_file_opens_where_locks_are_mandatory(tmp_path):
    """Windows' locks keep other descriptors from the locked bytes, and its `os` has no `major`."""
    script = """
        import os, sys, types
        import numpy, psutil, multiprocessing.reduction, multiprocessing.connection, secrets, shutil, tempfile
        import concurrent.futures.thread, subprocess
        locked, offsets = {}, []

        def locking(descriptor, operation, size):
            place = os.fstat(descriptor).st_ino, os.lseek(descriptor, 0, os.SEEK_CUR)
            offsets.append(place[1])
            if operation == 0 and locked.get(place) == descriptor:
                del locked[place]
            elif operation == 0 or place in locked:
                raise PermissionError
            else:
                locked[place] = descriptor

        sys.modules["msvcrt"] = types.SimpleNamespace(locking=locking, LK_UNLCK=0, LK_NBLCK=2)
        sys.platform, platform = "win32", sys.platform
        import rlbuffers as rb
        sys.platform = platform
        del os.major

        class Busy(rb.Uniform):
            def select(self, pool, n):
                table.get([0])
                try:
                    other.add(2, timeout=0)
                except rb.WaitTimeout as error:
                    print(error)
                return super().select(pool, n)

        table = rb.Table(rb.Array(), 9, path=sys.argv[1], selector=Busy())
        table.add(1)
        other = rb.load(sys.argv[1])
        table.sample(1)
        assert min(offsets) > os.path.getsize(sys.argv[1]) and not locked, offsets
    """
    command = [sys.executable, "-c", textwrap.dedent(script), str(tmp_path / "table")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "which process" in done.stdout, done.stderr
