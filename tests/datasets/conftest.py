import pytest

from rlbuffers.datasets import reader


@pytest.fixture(params=[1, 3, 1 << 16], ids=lambda rows: f"blocks-of-{rows}")
def any_block_size(request, monkeypatch):
    """So that the edges of blocks fall at every place in an episode."""
    monkeypatch.setattr(reader, "BLOCK_ROWS", request.param)
