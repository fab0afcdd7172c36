"""The data path of reinforcement learning. Importing it loads neither torch nor gymnasium."""

import importlib as _importlib
import typing as _typing

from rlbuffers import native
from rlbuffers.buffers.allocate import allocate, collate, crops
from rlbuffers.buffers.packing import Packed, pack, unpack
from rlbuffers.buffers.pyg import to_pyg
from rlbuffers.buffers.rollout import Episode, Restart, Rollout
from rlbuffers.buffers.sharing import attach, handle
from rlbuffers.buffers.step import Decision, Step
from rlbuffers.buffers.tensors import to_numpy, to_torch
from rlbuffers.core.arraytuple import namedarraytuple
from rlbuffers.core.errors import (
    ClusterError,
    ConfigError,
    FormatError,
    MemoryLimitError,
    MissingExtraError,
    MissingKey,
    NotEnoughData,
    RLBuffersError,
    SchemaError,
    StorageError,
    TableClosed,
    WaitTimeout,
    WorkerError,
)
from rlbuffers.core.pytree import register_with_torch as _register_with_torch
from rlbuffers.core.varying import Jagged, Padded
from rlbuffers.learning.advantages import gae, vtrace
from rlbuffers.learning.categorical import Categorical
from rlbuffers.learning.masked import masked_log_softmax, masked_mean, masked_softmax, masked_sum
from rlbuffers.learning.minibatches import minibatches
from rlbuffers.learning.take import take
from rlbuffers.replay.drawn import Drawn
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.loading import load
from rlbuffers.replay.mixture import Mixed, Mixture
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.selectors import Epochs, Fifo, Prioritized, Selector, Stratified, Uniform
from rlbuffers.replay.sequences import SequenceReplayBuffer
from rlbuffers.replay.table import Table
from rlbuffers.replay.views import Episodes, Reach, Transitions, View, Windows
from rlbuffers.schema import (
    AnyShape,
    Array,
    CustomField,
    Field,
    Graph,
    HeteroGraph,
    Maybe,
    OneOf,
    PerAgent,
    Ragged,
    Sequence,
    Text,
    schema_from_examples,
    schema_from_json,
    schema_from_space,
    schema_to_json,
)
from rlbuffers.schema.binding import unpad

if _typing.TYPE_CHECKING:
    from rlbuffers.cluster.sampler import RaySampler
    from rlbuffers.cluster.serving import connect, serve
    from rlbuffers.datasets.load import load_arrays, load_dataset
    from rlbuffers.interop.tensordict import from_tensordict, to_tensordict
    from rlbuffers.interop.vector.env import VectorEnv
    from rlbuffers.learning.moments import RunningMoments
    from rlbuffers.runs.log import RunLog
    from rlbuffers.runs.reader import read_run
    from rlbuffers.sampling.sampler import Sampler
    from rlbuffers.sampling.samplers import CpuSampler, GpuSampler, SerialSampler
    from rlbuffers.sampling.spec import BatchSpec
    from rlbuffers.sampling.state import Resumed
    from rlbuffers.sampling.tensor.sampler import TensorSampler

__version__ = "0.1.0"

_register_with_torch()

__all__ = [
    "AnyShape",
    "Array",
    "BatchSpec",
    "Categorical",
    "ClusterError",
    "ConfigError",
    "CpuSampler",
    "CustomField",
    "Decision",
    "Drawn",
    "Episode",
    "Episodes",
    "Epochs",
    "Field",
    "Fifo",
    "FormatError",
    "GpuSampler",
    "Graph",
    "HeteroGraph",
    "Hindsight",
    "Jagged",
    "Maybe",
    "MemoryLimitError",
    "MissingExtraError",
    "MissingKey",
    "Mixed",
    "Mixture",
    "NotEnoughData",
    "OneOf",
    "Packed",
    "Padded",
    "PerAgent",
    "Prioritized",
    "RLBuffersError",
    "Ragged",
    "RaySampler",
    "Reach",
    "Replay",
    "Restart",
    "Resumed",
    "Rollout",
    "RunLog",
    "RunningMoments",
    "Sampler",
    "SchemaError",
    "Selector",
    "Sequence",
    "SequenceReplayBuffer",
    "SerialSampler",
    "Step",
    "StorageError",
    "Stratified",
    "Table",
    "TableClosed",
    "TensorSampler",
    "Text",
    "Transitions",
    "Uniform",
    "VectorEnv",
    "View",
    "WaitTimeout",
    "Windows",
    "WorkerError",
    "allocate",
    "attach",
    "collate",
    "connect",
    "crops",
    "from_tensordict",
    "gae",
    "handle",
    "load",
    "load_arrays",
    "load_dataset",
    "masked_log_softmax",
    "masked_mean",
    "masked_softmax",
    "masked_sum",
    "minibatches",
    "namedarraytuple",
    "native",
    "pack",
    "read_run",
    "schema_from_examples",
    "schema_from_json",
    "schema_from_space",
    "schema_to_json",
    "serve",
    "take",
    "to_numpy",
    "to_pyg",
    "to_tensordict",
    "to_torch",
    "unpack",
    "unpad",
    "vtrace",
]

# Every worker imports this file, and needs none of these, so they load on first use. Fields and replay cannot: a
# saved schema or a table's handle names classes that must be known by then.
_LAZY = {
    "RaySampler": "cluster.sampler",
    "connect": "cluster.serving",
    "serve": "cluster.serving",
    "load_arrays": "datasets.load",
    "load_dataset": "datasets.load",
    "from_tensordict": "interop.tensordict",
    "to_tensordict": "interop.tensordict",
    "VectorEnv": "interop.vector.env",
    "RunningMoments": "learning.moments",
    "RunLog": "runs.log",
    "read_run": "runs.reader",
    "Sampler": "sampling.sampler",
    "CpuSampler": "sampling.samplers",
    "GpuSampler": "sampling.samplers",
    "SerialSampler": "sampling.samplers",
    "BatchSpec": "sampling.spec",
    "Resumed": "sampling.state",
    "TensorSampler": "sampling.tensor.sampler",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


if not _typing.TYPE_CHECKING:  # a type checker would take any misspelt name for one that this supplies

    def __getattr__(name: str) -> _typing.Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'rlbuffers' has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"rlbuffers.{_LAZY[name]}"), name)
        return value
