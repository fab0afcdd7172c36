"""The inner loops: C where it was built, and NumPy twins with the same results where it was not.

`ENABLED` says whether the C kernels are in use, and `REASON` why not. `RLBUFFERS_NATIVE=0` forces the twins.
"""

from __future__ import annotations

import importlib
import os
from types import ModuleType

from rlbuffers.native import twins
from rlbuffers.native.twins import FLAG_WIDTH, Copier, Writer


def _load() -> tuple[ModuleType, str]:
    if os.environ.get("RLBUFFERS_NATIVE", "").strip() == "0":
        return twins, "RLBUFFERS_NATIVE=0 is set"
    try:
        return importlib.import_module("rlbuffers.native._kernels"), ""
    except ImportError as error:
        return twins, f"the C extension did not load ({error}); reinstall with a C compiler present"


_chosen, REASON = _load()
ENABLED = _chosen is not twins

array_writer = getattr(_chosen, "array_writer", twins.array_writer)
record_writer = getattr(_chosen, "record_writer", twins.record_writer)
link_checker = getattr(_chosen, "link_checker", twins.link_checker)
row_copier = getattr(_chosen, "row_copier", twins.row_copier)
gather = getattr(_chosen, "gather", twins.gather)
step_tally = getattr(_chosen, "step_tally", twins.step_tally)
all_finite = getattr(_chosen, "all_finite", twins.all_finite)
episode_finisher = getattr(_chosen, "episode_finisher", twins.episode_finisher)
member_addresses = getattr(_chosen, "member_addresses", twins.member_addresses)
heap_writer = getattr(_chosen, "heap_writer", twins.heap_writer)
move_spans = getattr(_chosen, "move_spans", twins.move_spans)
uniform = getattr(_chosen, "uniform", twins.uniform)
post = getattr(_chosen, "post", twins.post)
wait = getattr(_chosen, "wait", twins.wait)
random_stream = getattr(_chosen, "random_stream", twins.random_stream)
integers = getattr(_chosen, "integers", twins.integers)
record_mover = getattr(_chosen, "record_mover", twins.record_mover)
mark_unequal = getattr(_chosen, "mark_unequal", twins.mark_unequal)
move_runs = getattr(_chosen, "move_runs", twins.move_runs)
mass_tree = getattr(_chosen, "mass_tree", twins.mass_tree)
to_masses = getattr(_chosen, "to_masses", twins.to_masses)
step_chain = getattr(_chosen, "step_chain", twins.step_chain)
step_appender = getattr(_chosen, "step_appender", twins.step_appender)
column_converter = getattr(_chosen, "column_converter", twins.column_converter)

__all__ = ["ENABLED", "FLAG_WIDTH", "REASON", "Copier", "Writer"]
