import os
import sys

import pytest
import torch

from rlbuffers.cli.main import main
from tests.cli.commands import CONFIGS


@pytest.fixture(autouse=True)
def elsewhere(tmp_path_factory, monkeypatch):
    """Keeps runs out of the checkout, and signing keys out of the user's home."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("PYTHONPATH", str(CONFIGS.parent), prepend=os.pathsep)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process, which saves importing torch again. It returns (status, stdout, stderr)."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    threads = torch.get_num_threads()

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as end:
            status = end.code
        return status, *capsys.readouterr()

    yield run
    torch.set_num_threads(threads)
