"""A config's sections as dataclasses, and the checks that name a wrong key or value."""

from __future__ import annotations

import difflib
import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from rlbuffers.cli.config_file import apply_override, check_limits, read_toml
from rlbuffers.cli.default_config import ROUTING
from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.recipes.settings import SETTINGS, LearnerSettings, bounded
from rlbuffers.schema import Schema
from rlbuffers.schema.field import MAX_LENGTH
from rlbuffers.schema.serialize import schema_from_data
from rlbuffers.schema.spaces import MAXIMA

_SIZE_RANGE = {"range": (1, MAX_LENGTH)}
_NO_MAXIMUM = "none"  # since TOML has no null
_MAX_SECONDS = 365 * 86400
_CHANGEABLE_ON_RESUME = (
    *(f"sampler.{key}" for key in ("kind", "workers", "start_method", "pin", "device", "groups", "cuda_graph")),
    *("sampler.actors", "sampler.address", "sampler.wait"),
    *("sampler.timeout", "sampler.on_failure", "checkpoint.seconds", "checkpoint.grace"),
    *(f"learner.{key}" for key in ("steps", "threads", "eval_episodes", "dataset")),
)
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a string", dict: "a table"}


@dataclass(frozen=True)
class EnvSection:
    id: str = ""
    kwargs: dict = field(default_factory=dict)
    observe: str | None = None
    cost: str | None = None
    success: str | None = None


@dataclass(frozen=True)
class SchemaSection:
    max_length: int | dict | None = field(default=None, metadata=_SIZE_RANGE)
    max_nodes: int | dict | None = field(default=None, metadata=_SIZE_RANGE)
    max_edges: int | dict | None = field(default=None, metadata=_SIZE_RANGE)
    max_bytes: int | dict | None = field(default=None, metadata=_SIZE_RANGE)
    overflow: Literal["error", "crop"] = "error"
    observation: dict | list | None = None
    action: dict | list | None = None
    env_info: dict | None = None

    def maxima(self) -> dict[str, Any]:
        """The section as a sampler's argument `maxima`."""
        given = {name: value for name in MAXIMA if (value := getattr(self, name)) is not None}
        by_path = {
            name: _flat_maxima(value, f"schema.{name}") for name, value in given.items() if isinstance(value, dict)
        }
        return {**given, **by_path, "overflow": self.overflow}

    def declared(self) -> dict[str, Schema]:
        """The section as a sampler's argument `schema`."""
        parts = {name: getattr(self, name) for name in ("observation", "action", "env_info")}
        try:
            return {
                name: schema_from_data(_with_nulls(data), f"schema.{name}")
                for name, data in parts.items()
                if data is not None
            }
        except SchemaError as error:
            raise ConfigError(str(error)) from None


@dataclass(frozen=True)
class BatchSection:
    T: int = bounded(64, 1, MAX_LENGTH)
    B: int = bounded(16, 1, MAX_LENGTH)


@dataclass(frozen=True)
class SamplerSection:
    """Each kind ignores the keys that it has no use for, so that `--set sampler.kind=` is enough to swap them."""

    kind: Literal["serial", "cpu", "gpu", "ray"] = "cpu"
    seed: int = bounded(0, 0, 2**63 - 1)
    stagger: int = bounded(0, 0)
    workers: int | None = bounded(None, 1)
    start_method: Literal["spawn", "fork", "forkserver"] = "spawn"
    pin: bool = False
    device: str | None = None
    groups: int = bounded(1, 1)
    cuda_graph: bool = False
    actors: int | None = bounded(None, 1)
    address: str | None = None
    wait: float = bounded(0.0, 0, _MAX_SECONDS)
    timeout: float | None = bounded(None, 0.001, _MAX_SECONDS)
    on_failure: Literal["raise", "restart"] = "raise"


@dataclass(frozen=True)
class CheckpointSection:
    seconds: float = bounded(60.0, 0, _MAX_SECONDS)
    grace: float = bounded(5.0, 0, _MAX_SECONDS)


@dataclass(frozen=True)
class Config:
    env: EnvSection
    schema: SchemaSection
    batch: BatchSection
    sampler: SamplerSection
    learner: LearnerSettings
    checkpoint: CheckpointSection = CheckpointSection()

    def to_data(self) -> dict[str, Any]:
        """Every setting, the defaults too, as `config_from` takes them."""
        return {name: {k: v for k, v in table.items() if v is not None} for name, table in asdict(self).items()}


def load_config(path: str | None, overrides: Sequence[str] = ()) -> Config:
    """The config in a file, or else the built-in one, with each `section.key=value` applied."""
    return config_from(tomllib.loads(ROUTING) if path is None else read_toml(path), overrides)


def config_from(data: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """The config in nested dicts, to which the overrides are applied in place."""
    for assignment in overrides:
        apply_override(data, assignment)
    check_limits(data, "The config")

    sections = get_type_hints(Config)
    algorithm = _checked_value("learner", data.get("learner", {}), dict).get("algorithm", LearnerSettings.algorithm)
    sections["learner"] = SETTINGS[_checked_choice("learner.algorithm", algorithm, list(SETTINGS))]
    all_keys = [f"{name}.{key.name}" for name, kind in sections.items() for key in fields(kind)]
    for name, table in data.items():
        if name not in sections:
            raise _unknown_key_error(name, list(sections), all_keys)
        _checked_value(name, table, dict)
    for key in data.get("learner", {}):
        algorithms = [name for name, kind in SETTINGS.items() if key in kind.__dataclass_fields__]
        if algorithms and algorithm not in algorithms:
            raise ConfigError(
                f"learner.{key} is a setting of {', '.join(algorithms)}, but learner.algorithm is {algorithm}. "
                "Remove the key, or change the algorithm."
            )

    config = Config(
        **{name: _parse_section(name, kind, data.get(name, {}), all_keys) for name, kind in sections.items()}
    )
    if not config.env.id:
        raise ConfigError('env.id is missing. Give a Gymnasium id such as "CartPole-v1", or "module:callable".')
    # Both calls raise for a mistake in the nested tables.
    config.schema.maxima()
    config.schema.declared()
    return config


def resumed_config(data: dict[str, Any], overrides: Sequence[str]) -> Config:
    """A checkpoint's config with `overrides`, which may change only keys that the saved state does not depend on."""
    before = config_from(data).to_data()
    config = config_from(data, overrides)
    for name, table in config.to_data().items():
        for key in {**before[name], **table}:
            if repr(table.get(key)) != repr(before[name].get(key)) and f"{name}.{key}" not in _CHANGEABLE_ON_RESUME:
                raise ConfigError(
                    f"{name}.{key} cannot change when a run is resumed. These can: {', '.join(_CHANGEABLE_ON_RESUME)}."
                )
    return config


def _parse_section(name: str, kind: Any, table: Mapping[str, Any], all_keys: Sequence[str]) -> Any:
    hints, known, values = get_type_hints(kind), {key.name: key for key in fields(kind)}, {}
    for key, value in table.items():
        if key not in known:
            raise _unknown_key_error(f"{name}.{key}", [f"{name}.{other}" for other in known], all_keys)
        if kind is SchemaSection and key in MAXIMA and isinstance(value, str):
            if value == _NO_MAXIMUM:
                continue
            allowed = f'a whole number or a table, or "{_NO_MAXIMUM}" for no maximum'
            raise ConfigError(f"{name}.{key} must be {allowed}, got {_describe_value(value)}.")
        values[key] = _checked_value(f"{name}.{key}", value, hints[key], *known[key].metadata.get("range", ()))
    return kind(**values)


def _checked_value(key: str, value: Any, hint: Any, least: float = -math.inf, most: float = math.inf) -> Any:
    if get_origin(hint) is Literal:
        return _checked_choice(key, value, get_args(hint))
    allowed_types = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if int in allowed_types and type(value) is float and value.is_integer():
        value = int(value)  # steps = 1e6
    if type(value) not in allowed_types and not (float in allowed_types and type(value) is int):
        allowed = " or ".join(_TYPE_NAMES.get(kind, "a list") for kind in allowed_types if kind is not NoneType)
        raise ConfigError(f"{key} must be {allowed}, got {_describe_value(value)}.")
    if type(value) in (int, float) and not (least <= value <= most and abs(value) < 2**63):
        span = f"from {least} to {most}" if most < math.inf else f"at least {least}" if value < least else "below 2**63"
        raise ConfigError(f"{key} must be {span}, got {value}.")
    return value


def _checked_choice(key: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ConfigError(f"{key} must be one of {', '.join(choices)}, got {_describe_value(value)}.")
    return value


def _flat_maxima(table: Mapping[str, Any], key: str, path: str = "") -> dict[str, int | None]:
    """A table of maxima by dotted path. TOML nests a dotted key unless it is quoted, so both forms arrive."""
    flat: dict[str, int | None] = {}
    for name, value in table.items():
        if isinstance(value, dict):
            flat.update(_flat_maxima(value, key, f"{path}{name}."))
        elif value == _NO_MAXIMUM:
            flat[path + name] = None
        else:
            flat[path + name] = _checked_value(f"{key}.{path}{name}", value, int, 1, MAX_LENGTH)
    return flat


def _with_nulls(data: Any, is_maximum: bool = False) -> Any:
    """A schema's data as JSON would have it: "none" is null in a field's arguments that start with `max_`."""
    if isinstance(data, list):
        return [_with_nulls(member, is_maximum) for member in data]
    if isinstance(data, dict):
        is_field = isinstance(data.get("type"), str)
        return {
            key: _with_nulls(member, is_maximum or (is_field and key.startswith("max_")))
            for key, member in data.items()
        }
    return None if is_maximum and data == _NO_MAXIMUM else data


def _unknown_key_error(key: str, sibling_keys: Sequence[str], all_keys: Iterable[str]) -> ConfigError:
    def leaf_name(name: str) -> str:
        return name.rpartition(".")[2].lower()

    by_name = {leaf_name(name): name for name in sibling_keys}
    misplaced = [name for name in all_keys if leaf_name(name) == leaf_name(key)]
    near = misplaced or [by_name[name] for name in difflib.get_close_matches(leaf_name(key), by_name, 1)]
    hint = f"Did you mean {near[0]}?" if near else f"The keys there are {', '.join(sibling_keys)}."
    return ConfigError(f"Unknown key {key!r}. {hint}")


def _describe_value(value: object) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return f"the string {value!r}" if isinstance(value, str) else str(value).lower()
