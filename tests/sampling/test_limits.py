"""Sizes beyond the machine are refused before anything is made."""

import pytest

import rlbuffers as rb
from rlbuffers.core import machine
from tests.sampling.kit import KINDS, Counting, build

pytestmark = pytest.mark.usefixtures("nothing_is_left")


def never():
    pytest.fail("an environment was made")


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A cgroup with 100 MB to spare."""
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.max").write_text("300000000\n")
    (tmp_path / "memory.current").write_text("200000000\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("T", "B"), [(10**6, 10**6), (2**40, 2**40), (1, 10**30), (10**400, 1)], ids=range(4))
def test_a_rollout_that_no_machine_holds(kind, T, B):
    with pytest.raises(rb.MemoryLimitError):
        build(kind, never, T=T, B=B)


def test_the_longest_sides():
    with pytest.raises(rb.ConfigError, match="B is 1,048,577"):
        build("serial", never, T=1, B=2**20 + 1)
    with pytest.raises(rb.ConfigError, match="T is 1,048,577"):
        build("serial", Counting, T=2**20 + 1, B=1)


@pytest.mark.usefixtures("container")
def test_the_containers_limit_counts():
    with pytest.raises(rb.MemoryLimitError, match="largest array is observation"):
        build("cpu2", never, T=100, B=100, schema={"observation": rb.Array(10_000, "float32")})
    with pytest.raises(rb.MemoryLimitError, match="largest array is observation"):
        rb.CpuSampler("CartPole-v1", None, rb.BatchSpec(10**6, 4), start_method="fork")
    with pytest.raises(rb.MemoryLimitError, match="50 workers need"):
        rb.CpuSampler(never, None, rb.BatchSpec(1, 50), workers=50)


@pytest.mark.parametrize("name", ["clip_actions", "sync", "cuda_graph"])
def test_a_switch_is_true_or_false(name):
    with pytest.raises(rb.ConfigError, match=f"{name} must be True or False"):
        build("gpu", **{name: "no"})
