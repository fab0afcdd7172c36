"""Shared fixtures, and `--short`: no `slow` test and half of each long run of seeds, to keep within CI's time."""

import signal
from collections import defaultdict

import pytest

_MANY_SEEDS = 12


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and every process that a test starts would inherit that.
    With a handler here, they start with the default action."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def one_thread():
    """On a busy machine, torch's threads spend far longer waiting for each other than a small network takes."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="leave out the slow tests, and half of the seeds")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--short"):
        return
    seeds = defaultdict(set)
    for item in items:
        seeds[_family(item)].add(_seed(item))
    kept, dropped = [], []
    for item in items:
        own = seeds[_family(item)]
        spare = len(own) >= _MANY_SEEDS and sum(seed < _seed(item) for seed in own) >= len(own) / 2
        (dropped if spare or item.get_closest_marker("slow") else kept).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _family(item):
    return item.nodeid.partition("[")[0]


def _seed(item):
    seed = item.callspec.params.get("seed") if hasattr(item, "callspec") else None
    return seed if isinstance(seed, int) else -1
