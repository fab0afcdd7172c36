import subprocess
import sys

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.core.checks import require, whole_number


def test_a_missing_extra_is_named():
    with pytest.raises(rb.MissingExtraError, match=r"rlbuffers\[graphs\]"):
        require("not_a_module.part", "graphs")


@pytest.mark.parametrize("value", [0, 0.0, 1.5, True, "1", None, np.ones(2, int)])
def test_whole_numbers(value):
    with pytest.raises(rb.ConfigError, match="size must be a whole number of at least 1"):
        whole_number("size", value)


def test_buffers_work_without_loading_torch_or_gymnasium():
    code = """
import sys, rlbuffers as rb
buffer = rb.allocate({"x": rb.Ragged(2)}, 1, shared=True)
buffer[0] = {"x": [1]}
rb.unpad(buffer), rb.pack(buffer), rb.masked_mean(buffer.x)
print({"torch", "gymnasium"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
