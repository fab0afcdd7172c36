"""Field types, each knowing its own layout, write and read, and the ways to build a schema from them."""

from rlbuffers.schema.arrays import Array, Ragged
from rlbuffers.schema.choices import Maybe, OneOf
from rlbuffers.schema.encoded import AnyShape, CustomField, Text
from rlbuffers.schema.examples import schema_from_examples
from rlbuffers.schema.field import Field, Schema
from rlbuffers.schema.graph import Graph
from rlbuffers.schema.hetero_graph import HeteroGraph
from rlbuffers.schema.per_agent import PerAgent
from rlbuffers.schema.record import as_field
from rlbuffers.schema.sequence import Sequence
from rlbuffers.schema.serialize import schema_from_json, schema_to_json
from rlbuffers.schema.spaces import schema_from_space

__all__ = [
    "AnyShape",
    "Array",
    "CustomField",
    "Field",
    "Graph",
    "HeteroGraph",
    "Maybe",
    "OneOf",
    "PerAgent",
    "Ragged",
    "Schema",
    "Sequence",
    "Text",
    "as_field",
    "schema_from_examples",
    "schema_from_json",
    "schema_from_space",
    "schema_to_json",
]
