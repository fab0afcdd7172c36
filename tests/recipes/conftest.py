import pytest


@pytest.fixture(autouse=True)
def on_one_thread(one_thread):
    """For every test in this folder."""
