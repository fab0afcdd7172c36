"""Replay beside cpprb, Tianshou, TorchRL and plain NumPy: a million rows of 17 + 6 + 1 + 17 floats and a flag.

TorchRL's priorities need its compiled tree, which loads only under a newer torch of 5 GB. So scripts/bench leaves
those out unless TORCHRL_PYTHON names the Python of an environment with
`pip install torch==2.14.1 torchrl==0.15.0 gymnasium psutil`.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import rlbuffers as rb
from benchmarks import replay_memory
from benchmarks import replay_sides as sides
from benchmarks.checks import check
from benchmarks.guests import Guest, Unavailable
from benchmarks.replay_data import EPISODE, ROWS, STREAMS, checked_rows, priorities, vector_steps
from benchmarks.replay_sides import BATCH, WINDOW, WINDOWS
from benchmarks.replay_writer import with_writers
from benchmarks.results import Results
from benchmarks.timing import Rates, Side, Timing, progress, repeated

LIBRARIES = ("cpprb", "Tianshou", "TorchRL")
COLUMNS = ("Table", "Replay", *LIBRARIES, "NumPy")
HUGE = 1e15  # a priority that leaves the other million rows next to no chance
WRITER_TURNS = 3  # a turn beside a writer is this many times as long, since cpprb's draws take milliseconds

FOOTNOTES = (
    f"Replay is filled by vector steps of {STREAMS} environments, and stores each observation once.",
    "With priorities TorchRL runs in a process of its own, under the torch that loads its compiled tree.",
    f"A writer is another process that adds {STREAMS} rows at a time, as fast as it can.",
    "Every side's batches were checked against its input.",
)


class Report:
    def __init__(self, timing: Timing) -> None:
        self.timing, self.results = timing, Results(notes=list(FOOTNOTES))

    def available(self, makers: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Each buffer, but for those of libraries that did not install or do not load."""
        buffers = {}
        for name, make in makers.items():
            try:
                buffers[name] = make()
            except Unavailable as reason:
                self.results.absent[name] = str(reason)
        return buffers

    def race(self, jobs: Mapping[str, Callable[[], object]], **guests: Side) -> Rates:
        """Jobs a second. They run in blocks, since a turn is sized from two runs, and two short ones say little."""
        blocks = {name: _block(job) for name, job in jobs.items()}
        runs = {name: lambda count, n=name: repeated(jobs[n])(count * blocks[n]) for name in jobs}
        return {name: rates * blocks.get(name, 1) for name, rates in self.timing.race(runs | guests).items()}

    def race_with_torchrl(self, jobs: Mapping[str, Callable[[], object]], row: str) -> Rates:
        """`race`, with `prioritized_torchrl(row)` too if there is an environment for it."""
        try:
            if not (python := os.environ.get("TORCHRL_PYTHON")):
                raise Unavailable("set TORCHRL_PYTHON, as scripts/benchmarks/replay.py says")
            with Guest(python=python) as guest:
                guest.open("replay:prioritized_torchrl", row)
                rates = self.race(jobs, TorchRL=guest)
                guest.apply("replay:check_torchrl")
                return rates
        except Unavailable as reason:
            self.results.absent["TorchRL with priorities"] = str(reason)
        return self.race(jobs)

    def show(self, label: str, rates: Rates) -> None:
        self.results.show("microseconds", label, {side: 1e6 / rates[side] for side in COLUMNS if side in rates})

    def against_the_best(self, row: str, rates: Rates, targets: Mapping[str, float | None]) -> None:
        present = [name for name in LIBRARIES if name in rates]
        if best := max(present, key=lambda name: np.median(rates[name]), default=None):
            for ours, target in targets.items():
                self.results.compare(f"{row}: {ours} / {best}, the best library", rates[ours], rates[best], target)

    def against_numpy(self, row: str, rates: Rates, ours: str, target: float | None = None) -> None:
        self.results.compare(f"{row}: {ours} / NumPy", rates[ours], rates["NumPy"], target)

    def at_most(self, label: str, cost: Any, base: Any, most: float) -> None:
        self.results.compare(label, cost, base, most=most)


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    torch.set_num_threads(1)  # the peers' best for batches this small. Our sides do not compute with torch
    report = Report(timing)
    for row in (uniform, priority, shared, add, windows, distinct, scale, minibatches, memory):
        if not only or row.__name__ in only:
            progress(row.__name__)
            row(report)
            gc.collect()
    return report.results


def uniform(report: Report) -> None:
    makers = {
        "Table": sides.Table,
        "cpprb": sides.Cpprb,
        "Replay": sides.Replay,
        "NumPy": sides.Take,
        "Tianshou": sides.Tianshou,
        "TorchRL": sides.TorchRL,
    }
    buffers = report.available(makers)
    rates = _race_draws(report, buffers)
    report.show(f"draw {BATCH}, uniform", rates)
    report.against_the_best("uniform", rates, {"Table": 3.5, "Replay": 4.5})
    report.against_numpy("uniform", rates, "Table", 1)
    report.against_numpy("uniform", rates, "Replay")


def priority(report: Report) -> None:
    makers = {
        "Table": partial(sides.Table, prioritized=True),
        "Tianshou": partial(sides.Tianshou, prioritized=True),
        "Replay": partial(sides.Replay, prioritized=True),
        "cpprb": partial(sides.Cpprb, prioritized=True),
        "NumPy": sides.TakeByPriority,
    }
    buffers = report.available(makers)
    rates = report.race_with_torchrl(_draws_and_updates(buffers), "priority")
    _check_updates(buffers)
    report.show(f"draw {BATCH} by priority, then update", rates)
    report.against_the_best("priority", rates, {"Table": 3.5, "Replay": None})
    report.against_numpy("priority", rates, "Table")


def shared(report: Report) -> None:
    kinds = {"Table": sides.Table, "cpprb": sides.Cpprb, "Replay": sides.Replay}
    makers = {name: partial(kind, prioritized=True, shared=True) for name, kind in kinds.items()}
    buffers = report.available(makers)
    rates = report.race(_draws_and_updates(buffers))
    report.show("the same, shared, with no other process at work", rates)
    report.against_the_best("shared, no other process", rates, {"Table": 40, "Replay": None})
    _beside_writers(report, buffers, 1)
    _beside_writers(report, buffers, 2)
    _check_updates(buffers)


def _beside_writers(report: Report, buffers: Mapping[str, Any], count: int) -> None:
    seconds, measured = WRITER_TURNS * report.timing.seconds, {name: [] for name in buffers}
    with contextlib.ExitStack() as stack:
        turns = {name: stack.enter_context(with_writers(buffer, count)) for name, buffer in buffers.items()}
        for number in range(report.timing.rounds):
            for name in list(turns)[:: -1 if number % 2 else 1]:
                turns[name](seconds / 2)  # untimed, since a core that has been idle is slow for a while
                measured[name].append(turns[name](seconds))
    # Every process's speed, since any can gain by keeping the others waiting.
    draws, adds, shares = ({name: np.array(measured[name])[:, i] for name in buffers} for i in range(3))
    writers = "a writer" if count == 1 else f"{count} writers"
    report.show(f"the same, shared, beside {writers}", draws)
    report.show(f"  an add of {STREAMS} rows by {writers} meanwhile", adds)
    if count > 1:
        report.results.show("share of the adds", f"the slower of {writers}", shares)
    report.against_the_best(f"shared, {writers} and a reader: draws", draws, {"Table": None, "Replay": None})
    report.against_the_best(f"shared, {writers} and a reader: adds", adds, {"Table": None, "Replay": None})


def add(report: Report) -> None:
    makers = {
        "Table": partial(sides.Table, prioritized=True),
        "cpprb": partial(sides.Cpprb, prioritized=True),
        "Replay": partial(sides.Replay, prioritized=True),
        "Tianshou": partial(sides.Tianshou, prioritized=True, vector=True),
        "NumPy": sides.TakeByPriority,
    }
    buffers = report.available(makers)
    feeds = _feeds(buffers)
    rates = report.race_with_torchrl(_adds(buffers, feeds), "add")
    _check_adds(buffers, feeds)
    report.show(f"add {STREAMS} rows, with priorities", rates)
    report.against_the_best("add", rates, {"Table": 2.5, "Replay": 2.5})
    report.against_numpy("add", rates, "Table")


def windows(report: Report) -> None:
    whole = "Replay of whole episodes"
    makers = {
        "Replay": partial(sides.Replay, batch=WINDOWS, view=rb.Windows(WINDOW)),
        "TorchRL": partial(sides.TorchRL, windows=True),
        whole: partial(sides.Replay, batch=WINDOWS, by_episode=True, view=rb.Windows(WINDOW)),
        "NumPy": sides.TakeWindows,
    }
    buffers = report.available(makers)
    for name, buffer in buffers.items():
        for _ in range(20):
            rows = _drawn_rows(name, buffer, buffer.draw(), (WINDOW, WINDOWS))
            consecutive = (np.diff(rows, axis=0) == 1).all() and (rows[0] // EPISODE == rows[-1] // EPISODE).all()
            check(consecutive, name, "each window is a run of one episode")
    rates = report.race({name: buffer.draw for name, buffer in buffers.items()})
    report.show(f"{WINDOWS} windows of {WINDOW} steps", rates)
    report.show("  added as whole episodes", {"Replay": rates[whole]})
    report.against_the_best("windows", rates, {"Replay": 8, whole: 8})
    report.against_numpy("windows", rates, whole)


def distinct(report: Report) -> None:
    buffers: dict[str, Any] = {
        "Table": sides.Table(batch=100, selector=rb.Uniform(replace=False)),
        "with replacement": sides.Table(batch=100),
        "NumPy": sides.TakeDistinct(),
    }
    for name in ("Table", "NumPy"):
        for _ in range(2000):  # with replacement, ten of these would have a repeat
            rows = _drawn_rows(name, buffers[name], buffers[name].draw(), (100,))
            check(len(set(rows.tolist())) == 100, name, "its rows are distinct")
    rates = _race_draws(report, buffers, 100)
    report.show("100 distinct rows", rates)
    report.show("  with replacement", {"Table": rates["with replacement"]})
    report.at_most("distinct: time / with replacement", rates["with replacement"], rates["Table"], 1.3)


def scale(report: Report) -> None:
    for kind, prioritized, race in (("uniform", False, _race_draws), ("by priority", True, _race_updates)):
        rates = race(report, {"one": sides.Table(prioritized), "Table": sides.Table(prioritized, copies=10)})
        report.show(f"ten million rows, {kind}", rates)
        report.at_most(f"scale, {kind}: time with ten times the rows", rates["one"], rates["Table"], 2)


def minibatches(report: Report) -> None:
    """Four epochs in batches of 512, over what PPO keeps of 128 steps of 64 environments."""
    T, B, size, epochs = 128, 64, 512, 4
    shapes = {"observation": (17,), "action": (6,), "reward": (), "log_prob": (), "value": (), "advantage": ()}
    schema = {name: rb.Array(shape, "float32") for name, shape in shapes.items()}
    rollout = rb.allocate({**schema, **dict.fromkeys(("terminated", "truncated", "first"), rb.Array((), bool))}, (T, B))
    for array in rollout:
        array[...] = np.random.default_rng(0).random(array.shape).round(0 if array.dtype == bool else 6)
    rollout.observation[..., 0] = np.arange(T * B).reshape(T, B)
    flat = [tensor.flatten(0, 1) for tensor in rb.to_torch(rollout)]

    def by_hand(take: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Any:
        return ([take(t, rows) for t in flat] for _ in range(epochs) for rows in torch.randperm(T * B).split(size))

    passes = {
        "minibatches": lambda: rb.minibatches(rollout, size, epochs),
        "indexing": lambda: by_hand(torch.Tensor.__getitem__),
        "index_select": lambda: by_hand(lambda tensor, rows: tensor.index_select(0, rows)),
    }
    for name, batches in passes.items():
        came = [torch.cat(parts) for parts in zip(*batches(), strict=True)]
        rows = came[0][:, 0].long()
        once = (rows.view(epochs, -1).sort().values == torch.arange(T * B)).all()
        check(once and all(map(torch.equal, came, (t[rows] for t in flat))), name, "each row comes once an epoch")
    rates = report.race({name: lambda batches=batches: sum(1 for _ in batches()) for name, batches in passes.items()})
    for other, target in (("indexing", 1.5), ("index_select", None)):
        report.results.compare(f"minibatches / {other} each tensor", rates["minibatches"], rates[other], target)


def memory(report: Report) -> None:
    cases = [(f"Atari stacks, n_step={n}", "one frame a step", 1.1, (replay_memory.atari, n)) for n in (1, 5)]
    for label, base, most, measure in [*cases, ("packed graphs", "payload", 1.25, (replay_memory.graphs,))]:
        for how, multiple in replay_memory.in_a_new_process(*measure).items():
            report.at_most(f"{label}: bytes ({how}) / {base}", np.array([multiple]), 1, most)


@contextlib.contextmanager
def prioritized_torchrl(row: str) -> Iterator[Side]:
    """TorchRL's side of the row "add" or "priority", in a `Guest`."""
    torch.set_num_threads(1)
    buffers = {"TorchRL": sides.TorchRLByPriority()}
    feeds = _feeds(buffers)
    side: Any = repeated((_adds(buffers, feeds) if row == "add" else _draws_and_updates(buffers))["TorchRL"])
    side.check = partial(_check_adds, buffers, feeds) if row == "add" else partial(_check_updates, buffers)
    yield side


def check_torchrl(side: Any) -> None:
    side.check()


def _feeds(buffers: Mapping[str, Any]) -> dict[str, Iterator[Any]]:
    steps = list(vector_steps(EPISODE))  # whole episodes, so that they can repeat
    return {name: itertools.cycle([buffer.prepared(step) for step in steps]) for name, buffer in buffers.items()}


def _adds(buffers: Mapping[str, Any], feeds: Mapping[str, Iterator[Any]]) -> dict[str, Callable[[], object]]:
    values = priorities(STREAMS)
    return {name: lambda b=b, f=feeds[name]: b.add(next(f), values) for name, b in buffers.items()}


def _check_adds(buffers: Mapping[str, Any], feeds: Mapping[str, Iterator[Any]]) -> None:
    for name, buffer in buffers.items():
        buffer.add(next(feeds[name]), np.full(STREAMS, HUGE, np.float32))
        _, counts = np.unique(_drawn_rows(name, buffer, buffer.draw()), return_counts=True)
        check(np.sort(counts)[-STREAMS:].sum() > 0.95 * BATCH, name, "added rows are drawn by their priorities")


def _drawn_rows(name: str, buffer: Any, batch: Any, shape: tuple[int, ...] = (BATCH,)) -> np.ndarray:
    return checked_rows(name, buffer.columns(batch), shape)


def _race_draws(report: Report, buffers: Mapping[str, Any], size: int = BATCH) -> Rates:
    for name, buffer in buffers.items():
        rows = np.concatenate([_drawn_rows(name, buffer, buffer.draw(), (size,)) for _ in range(10)])
        check(len(set((rows * 10 // ROWS).tolist())) == 10, name, "it draws from all its rows")
    return report.race({name: buffer.draw for name, buffer in buffers.items()})


def _race_updates(report: Report, buffers: Mapping[str, Any]) -> Rates:
    rates = report.race(_draws_and_updates(buffers))
    _check_updates(buffers)
    return rates


def _draws_and_updates(buffers: Mapping[str, Any]) -> dict[str, Callable[[], object]]:
    values = priorities(BATCH)
    return {name: lambda b=b: b.update(b.draw(), values) for name, b in buffers.items()}


def _check_updates(buffers: Mapping[str, Any]) -> None:
    """This leaves huge priorities behind, so it comes after the timing."""
    for name, buffer in buffers.items():
        batch = buffer.draw()
        weights, rows = np.asarray(buffer.columns(batch)["weights"]), _drawn_rows(name, buffer, batch)
        check(0 < weights.min() < weights.max() <= 1 + 1e-6, name, "it gives weights")
        buffer.update(batch, np.full(BATCH, HUGE, np.float32))
        check(np.isin(_drawn_rows(name, buffer, buffer.draw()), rows).mean() > 0.95, name, "an update takes effect")


def _block(job: Callable[[], object]) -> int:
    """How many runs of a job take about 2 ms, once it is warm."""
    job()
    count, end = 0, time.perf_counter() + 0.02
    while time.perf_counter() < end:
        job()
        count += 1
    return max(1, count // 10)
