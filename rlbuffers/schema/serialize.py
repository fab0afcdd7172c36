"""Schemas as JSON.

A field is `{"type": "Ragged", ...its arguments}`, a tuple is a list, and a dict is a plain object. A dict that
could be mistaken for something else is `{"type": "dict", "items": [[key, schema], ...]}`.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlbuffers.core.errors import MemoryLimitError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import join, named_as_dict
from rlbuffers.schema.field import Field, Schema
from rlbuffers.schema.limits import MAX_DEPTH, MAX_FIELDS, MAX_JSON_BYTES, check_nesting
from rlbuffers.schema.record import Record, as_field


def schema_to_json(schema: Schema, *, indent: int | None = None) -> str:
    """A schema as strict JSON text, which `schema_from_json` reads.

    Args:
        schema: a field, or a dict or tuple of schemas.
        indent: as for `json.dumps`.

    >>> import rlbuffers as rb
    >>> schema_to_json({"x": rb.Array((2,))})
    '{"x": {"type": "Array", "shape": [2], "dtype": "float32"}}'
    """
    as_field(schema)
    return json.dumps(to_data(schema), indent=indent, allow_nan=False)


def schema_from_json(text: str | bytes) -> Schema:
    """The schema that `schema_to_json` wrote. The class of a custom field must have been imported.

    >>> schema_from_json('{"x": {"type": "Array", "shape": [2]}}')
    {'x': Array(shape=(2,), dtype='float32')}
    """
    if isinstance(text, str | bytes) and len(text) > MAX_JSON_BYTES:
        problem = f"the schema's JSON is {len(text):,} long, but the limit is {MAX_JSON_BYTES:,}"
        raise SchemaError(problem, "Give the text of schema_to_json.")
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, TypeError, RecursionError) as error:
        raise SchemaError(f"the schema is not readable JSON: {error}", "Give the text of schema_to_json.") from None
    return schema_from_data(data)


def schema_from_data(data: Any, path: str = "") -> Schema:
    """A schema from JSON or TOML that is already parsed."""
    # A level of a schema takes up to three of JSON, and a field has its arguments.
    check_nesting(data, 3 * MAX_DEPTH + 3, 100 * MAX_FIELDS, path)
    schema = _from_data(data, path)
    as_field(schema, path)
    return schema


def to_data(value: Any) -> Any:
    if isinstance(value, Record):
        return to_data(value.members)
    if isinstance(value, Field):
        known = Field.types[type(value).__name__]
        if known.__module__ != type(value).__module__:  # reading it back would give the other class
            raise SchemaError(f"{known.__module__} has a field named {known.__name__} too", "Rename your class.")
        return {"type": type(value).__name__, **{key: to_data(v) for key, v in value.config().items()}}
    value = named_as_dict(value)
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value) and not isinstance(value.get("type"), str):
            return {key: to_data(member) for key, member in value.items()}
        return {"type": "dict", "items": [[key, to_data(member)] for key, member in value.items()]}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return [to_data(member) for member in value]
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {"type": type(value).__name__, "value": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise SchemaError(f"{describe(value)} has no JSON form", "Override the field's config and from_config.")


def _from_data(data: Any, path: str) -> Any:
    if isinstance(data, list):
        return tuple(_from_data(member, join(path, f"item{i}")) for i, member in enumerate(data))
    if not isinstance(data, dict):
        return data
    members = {key: _from_data(member, join(path, key)) for key, member in data.items()}
    if not isinstance(members.get("type"), str):
        return members
    name = members.pop("type")
    if name not in (*Field.types, "dict", "float", "complex"):
        public = sorted(set(Field.types) - {"Record", "Nothing", "CustomField"})
        raise SchemaError(f"got the type {name!r}", f"Use one of {public}, or import the class first.", path)
    try:
        if name == "dict":
            return dict(members["items"])
        if name in ("float", "complex"):
            return (float if name == "float" else complex)(members["value"])
        return Field.types[name].from_config(members)
    except SchemaError as error:
        raise SchemaError(error.problem, error.fix, join(path, error.path).rstrip(".")) from None
    except (TypeError, ValueError, LookupError, OverflowError, MemoryLimitError) as error:
        raise SchemaError(f"is no valid {name}: {str(error).rpartition('__init__() ')[2]}", path=path) from None
