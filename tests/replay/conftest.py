import pytest

from rlbuffers import native
from rlbuffers.native import twins


@pytest.fixture(params=["native", "twins"])
def kernels(request, monkeypatch):
    """Runs a test on the kernels that were loaded, and on their twins."""
    for name in ("step_chain", "step_appender", "mass_tree", "record_mover") if request.param == "twins" else ():
        monkeypatch.setattr(native, name, getattr(twins, name))
