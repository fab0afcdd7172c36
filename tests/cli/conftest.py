import sys

import pytest
import torch

from rlbuffers.cli.main import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process, which saves importing torch again. It returns (status, stdout, stderr)."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    threads = torch.get_num_threads()
    yield lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
    torch.set_num_threads(threads)
