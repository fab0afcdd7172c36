"""A rollout's `Jagged` in other processes: a correct copy or an error, and never the rows of a later rollout."""

import copy
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

import rlbuffers as rb
from rlbuffers import native
from tests.sampling.jagged_kit import Growing
from tests.sampling.kit import SAMPLERS

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")
FIRST_ROLLOUT = [1, 2, 2, 3, 3, 3]


@pytest.fixture
def sampler():
    with SAMPLERS["cpu2"](Growing, None, rb.BatchSpec(4, 2)) as opened:
        yield opened


def test_a_handle_is_refused(sampler):
    samples = sampler.collect().samples
    with pytest.raises(rb.RLBuffersError, match=r"observation has no maximum.*Pickle it"):
        rb.handle(samples)
    assert rb.attach(rb.handle(samples.reward)).tolist() == samples.reward.tolist()


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps, lambda rows: pickle.dumps(copy.deepcopy(rows))])
def test_a_pickle_is_a_copy(sampler, dumps):
    rows = sampler.collect().samples.observation
    data = dumps(rows[:, 1])
    sampler.collect()
    assert pickle.loads(data).values.tolist() == FIRST_ROLLOUT
    with pytest.raises(rb.RLBuffersError, match="are gone"):
        dumps(rows)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_reads_rows_until_the_next_rollout(sampler):
    rows, context = sampler.collect().samples.observation, multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def read():
        while theirs.recv():
            try:
                theirs.send(rows[:, 1].values.tolist())
            except rb.RLBuffersError as error:
                theirs.send(str(error))

    (child := context.Process(target=read, daemon=True)).start()
    ours.send(True)
    assert ours.recv() == FIRST_ROLLOUT
    sampler.collect()
    ours.send(True)
    assert "are gone" in ours.recv()
    ours.send(False)
    child.join()


def test_a_rollout_that_begins_during_a_read_fails_that_read(sampler, monkeypatch):
    """A `multiprocessing.Queue` pickles on a thread of its own."""
    rows, move_spans = sampler.collect().samples.observation, native.move_spans
    monkeypatch.setattr(native, "move_spans", lambda *arguments: (sampler.collect(), move_spans(*arguments)))
    with pytest.raises(rb.RLBuffersError, match="are gone"):
        pickle.dumps(rows)
