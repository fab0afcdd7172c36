"""The kernels in NumPy: their specification, the tests' oracle, and the fallback without a compiler."""

from rlbuffers.native.twins.append import StepAppender as step_appender
from rlbuffers.native.twins.append import column_converter
from rlbuffers.native.twins.chain import StepChain as step_chain
from rlbuffers.native.twins.episodes import episode_finisher
from rlbuffers.native.twins.heap import heap_writer, move_spans
from rlbuffers.native.twins.objects import member_addresses
from rlbuffers.native.twins.random import GAMMA, MIX, integers, random_stream, uniform
from rlbuffers.native.twins.records import Mover as record_mover
from rlbuffers.native.twins.records import mark_unequal, move_runs
from rlbuffers.native.twins.sampling import (
    FLAG_WIDTH,
    Copier,
    Writer,
    all_finite,
    array_writer,
    gather,
    link_checker,
    post,
    record_writer,
    row_copier,
    step_tally,
    wait,
)
from rlbuffers.native.twins.tree import MassTree as mass_tree
from rlbuffers.native.twins.tree import to_masses

__all__ = [
    "FLAG_WIDTH",
    "GAMMA",
    "MIX",
    "Copier",
    "Writer",
    "all_finite",
    "array_writer",
    "column_converter",
    "episode_finisher",
    "gather",
    "heap_writer",
    "integers",
    "link_checker",
    "mark_unequal",
    "mass_tree",
    "member_addresses",
    "move_runs",
    "move_spans",
    "post",
    "random_stream",
    "record_mover",
    "record_writer",
    "row_copier",
    "step_appender",
    "step_chain",
    "step_tally",
    "to_masses",
    "uniform",
    "wait",
]
