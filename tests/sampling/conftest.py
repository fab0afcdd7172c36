import gc
from multiprocessing import resource_sharer, resource_tracker

import pytest

from rlbuffers.workers import pool
from tests.sampling.kit import holdings


@pytest.fixture
def nothing_is_left(monkeypatch):
    monkeypatch.setattr(pool, "_CLOSING", 0.5)
    resource_tracker.ensure_running()  # multiprocessing's own, which stays for the life of the process
    before = holdings()
    yield
    resource_sharer.stop()  # multiprocessing's too, through which torch hands over shared tensors
    if holdings() != before:
        gc.collect()  # a traceback's frames may still hold memory
    assert all(now <= then for now, then in zip(holdings(), before, strict=True))
