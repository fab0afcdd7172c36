"""What same-step mode can lose of an episode's last step: what wrappers do to it, and arrays that a reset reuses.

There a step's batch and infos are already the reset's, and the last step is set aside in `final_obs` and `final_info`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.core.errors import SchemaError, warn
from rlbuffers.envs.vector.infos import final_info, info_row, member
from rlbuffers.envs.vector.layers import Interceptor, intercepted
from rlbuffers.envs.vector.vendors import VectorAdapter

_CHECKED_ENDS = 100  # steps with an end at which wrappers are checked, since each check copies the batch

Path = tuple[Any, ...]  # of an entry in the infos; the empty one stands for the observation


class _LayerOutput(NamedTuple):
    """Copies of an observation or info entry, as one layer returned it. `row` and `final` are of an ended column."""

    batch: list[np.ndarray]
    row: list[np.ndarray]
    final: list[np.ndarray]
    holder: Any  # the very object that held the final value


class WrapperWatch:
    """Looks between the layers of a wrapped vector environment while it steps."""

    def __init__(self, adapter: VectorAdapter) -> None:
        self._layers, self._pick, self._base = adapter.layers, adapter.pick, len(adapter.layers) - 1
        self._settled: set[tuple[int, Path]] = set()  # a wrapper's depth, and what it handles or was reported for
        self._suspected: set[tuple[int, Path]] = set()
        self._checks_left = _CHECKED_ENDS
        self._ended: list[int] = []
        self._outputs: dict[tuple[int, Path], _LayerOutput] = {}
        self._reset_infos: dict[int, dict[Any, Any]] = {}  # of the columns that just ended, as the base gave them
        self._base_values: dict[int, Any] = {}  # in the base's infos, by id

    def compile_step(
        self, interceptors: Mapping[tuple[int, str], Interceptor], reads_infos: bool, stored_keys: Sequence[Any]
    ) -> Callable[[Any], Any]:
        """The environment's `step`, with other `interceptors`, which keeps `final_info` informed if it `reads_infos`.

        At first it also checks what the wrappers do to observations, and to the `stored_keys` of the infos.
        """
        taps = {
            (depth, "step"): partial(self._tap, depth, reads_infos, stored_keys) for depth in range(1, self._base + 1)
        }
        lasting = {(self._base, "step"): taps[self._base, "step"]} if reads_infos else {}
        checked_step, later_step = (intercepted(self._layers, {**interceptors, **own}).step for own in (taps, lasting))

        def step(actions: Any) -> Any:
            self._ended = []
            if not self._checks_left:
                return later_step(actions)
            result = checked_step(actions)
            if self._ended:
                self._record(0, result, stored_keys)
                self._compare_layers()
            return result

        return step

    def final_info(self, infos: Any, i: int) -> dict[Any, Any]:
        """A column's `final_info`, with what wrappers added beside the reset's info."""
        last = final_info(infos, i)
        if i not in self._ended or i not in self._reset_infos:
            return last
        row = info_row(infos, i)
        row.pop("final_info", None)
        row.pop("final_obs", None)
        if isinstance(infos, Mapping):  # an entry that a wrapper only renamed is still the reset's
            renamed = [key for key in row if key not in self._reset_infos[i] and self._is_renamed(key, infos[key])]
            row = {key: value for key, value in row.items() if key not in renamed}
        return _with_additions(last, row, self._reset_infos[i])

    def _is_renamed(self, key: Any, value: Any) -> bool:
        return isinstance(value, np.ndarray | dict) and self._base_values.get(id(value), (key,))[0] != key

    def _tap(
        self, depth: int, reads_infos: bool, stored_keys: Sequence[Any], step: Callable[..., Any]
    ) -> Callable[..., Any]:
        """The `step` of the layer at `depth`, which now shows its results to this watch."""

        def tapped(*arguments: Any, **keywords: Any) -> Any:
            result = step(*arguments, **keywords)
            if depth == self._base:
                self._ended = _ended_columns(result)
                if self._ended and reads_infos:
                    self._reset_infos = {i: info_row(result[4], i) for i in self._ended}
                    self._base_values = {id(value): (key, value) for key, value in result[4].items()}
            if self._ended and self._checks_left:
                self._record(depth, result, stored_keys)
            return result

        return tapped

    def _record(self, depth: int, result: Any, stored_keys: Sequence[Any]) -> None:
        i = self._ended[0]
        try:
            batch, infos = result[0], result[4]
            holder = final = (infos if isinstance(infos, Mapping) else infos[i])["final_obs"]
            if isinstance(infos, Mapping):
                final = self._pick(holder, i)
                holder = final if getattr(holder, "dtype", None) == np.dtype(object) else holder
            row = self._pick(batch, i)
            self._outputs[depth, ()] = _LayerOutput(_copies(batch), _copies(row), _copies(final), holder)
            last = final_info(infos, i) if isinstance(infos, Mapping) else {}
            for path in _paths({key: last[key] for key in stored_keys if key in last}):
                if (column := member(infos, path)) is not None:
                    finals = member(infos["final_info"], path)
                    copies = _copies(column), _copies(column[i]), _copies(finals[i])
                    self._outputs[depth, path] = _LayerOutput(*copies, finals)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
            return  # a layer's own form, such as tensors on a device, says nothing either way
        if depth == self._base:  # a wrapper's copy would hide it later
            _warn_if_reused(self._layers[depth], final, i)

    def _compare_layers(self) -> None:
        outputs, self._outputs = self._outputs, {}
        self._checks_left -= 1
        for case, returned in outputs.items():
            depth, path = case
            if case in self._settled or (given := outputs.get((depth + 1, path))) is None:
                continue
            if not _alike(given.final, returned.final):
                self._settled.add(case)
            elif given.holder is returned.holder and not _alike(given.batch, returned.batch):
                # If only other columns changed, it may clip in place and have found nothing to clip in this one.
                self._suspected.add(case)
                if not _alike(given.row, returned.row):
                    self._report(depth, path)
        if not self._checks_left:
            for case in self._suspected - self._settled:
                self._report(*case)

    def _report(self, depth: int, path: Path) -> None:
        self._settled.add((depth, path))
        what, final = (
            (f"the info's {'.'.join(map(str, path))}", "final_info") if path else ("observations", "final_obs")
        )
        warn(
            f"{type(self._layers[depth]).__name__} changes {what} but passes info['{final}'] on untouched, "
            "so in same-step mode each episode's last step lacks the change. "
            f"Use another autoreset mode, or make the wrapper transform {final} too."
        )


def final_observation(adapter: VectorAdapter, infos: Any, i: int) -> Any:
    """They come in an array of objects, or in a dense batch with no mask as ale-py gives them."""
    if isinstance(infos, list | tuple):
        came, final = "final_obs" in infos[i], infos[i].get("final_obs")
    else:
        came = infos.get("final_obs") is not None and ("_final_obs" not in infos or infos["_final_obs"][i])
        final = adapter.pick(infos["final_obs"], i) if came else None
        came = came and (final is not None or "_final_obs" in infos)  # only a mask can say that None is meant
    if not came:
        fix = "In same-step mode, put it in info['final_obs']; or correct metadata['autoreset_mode']."
        raise SchemaError("an episode ended, but its final observation did not come", fix, "step", i)
    _warn_if_reused(adapter.base, final, i)
    return final


def _warn_if_reused(base: Any, final: Any, i: int) -> None:
    """`SyncVectorEnv` keeps the very arrays that the step returned, while the reset may write to them."""
    latest = getattr(base, "_env_obs", None)
    if latest is not None and _overlap(final, latest[i]):
        warn(
            "An environment returns the same array or dict from both step and reset, so in same-step mode a reset "
            "that writes to it overwrites the final observation. Return copies, or use next-step mode."
        )


def _overlap(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        views = one.base is not None or other.base is not None
        return one.size > 0 and (one is other or (views and np.shares_memory(one, other)))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return (one is other and bool(one)) or any(_overlap(part, other.get(key)) for key, part in one.items())
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return (one is other and type(one) is list and bool(one)) or any(map(_overlap, one, other))
    return False


def _ended_columns(result: Any) -> list[int]:
    """Those with a final observation. A result of the wrong form is left for the sampler to refuse."""
    if not (isinstance(result, tuple | list) and len(result) == 5 and isinstance(result[4], dict)):
        return []
    if "final_obs" not in result[4]:
        return []
    mask = result[4].get("_final_obs")
    return [i for i, ended in enumerate(map(max, result[2], result[3]) if mask is None else mask.tolist()) if ended]


def _with_additions(last: Mapping[Any, Any], row: Mapping[Any, Any], reset: Mapping[Any, Any]) -> dict[Any, Any]:
    """`last`, with what `row` has beyond `reset` at any depth."""
    merged = dict(last)
    for key, value in row.items():
        own, before = last.get(key, {}), reset.get(key, {})
        if isinstance(value, Mapping) and isinstance(own, Mapping) and isinstance(before, Mapping):
            if inner := _with_additions(own, value, before):
                merged[key] = inner
        elif key not in reset:
            merged.setdefault(key, value)
    return merged


def _paths(info: Mapping[Any, Any], above: Path = ()) -> Iterator[Path]:
    for key, value in info.items():
        yield from _paths(value, (*above, key)) if isinstance(value, Mapping) else [(*above, key)]


def _copies(value: Any) -> list[np.ndarray]:
    """Of the leaves that hold numbers or text."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in _copies(part)]
    return [] if (array := np.asarray(value)).dtype.hasobject else [array.copy()]


def _alike(given: list[np.ndarray], returned: list[np.ndarray]) -> bool:
    """A cast to other floats is no change, since the rollout's field casts the final observation in the same way."""
    return len(given) == len(returned) and all(
        np.array_equal(one.astype(other.dtype), other, equal_nan=True)
        if one.dtype.kind == other.dtype.kind == "f"
        else np.array_equal(one, other)
        for one, other in zip(given, returned, strict=True)
    )
