"""The `Summary` of one of the library's own saved folders or `path=` files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.datasets.inspection.summary import Summary, disk_bytes
from rlbuffers.datasets.progress import Report
from rlbuffers.datasets.reader import block_rows, errors_about
from rlbuffers.datasets.saved import has_manifest, saved_notes, saved_settings
from rlbuffers.native.twins import chain as link
from rlbuffers.replay import loading
from rlbuffers.replay.episodes.step_batch import stored_schema
from rlbuffers.replay.files.manifest import ArrayReader, open_saved
from rlbuffers.replay.files.mapped import is_table_file, table_file
from rlbuffers.replay.files.saved_part import SavedPart
from rlbuffers.replay.files.saved_rows import SAVED_FLAGS, SAVED_LINK, SAVED_POSITION, check_rows
from rlbuffers.replay.replay import Replay
from rlbuffers.replay.storage import header
from rlbuffers.replay.table import Table
from rlbuffers.schema.field import Site

_FLAGS = ("terminated", "truncated", "first")


class Slots(NamedTuple):
    """Consecutive slots of a `Replay`."""

    links: np.ndarray  # [N, 3], as a save has them
    rewards: np.ndarray  # [N]


class _OpenEpisode(NamedTuple):
    missing_frames: int  # how many more slots make an observation whole
    length: int
    total_reward: float


def summarise_saved(path: Path, report: Report) -> Summary:
    settings = saved_settings(path)
    kind, frames = settings["kind"], settings.get("frame_stack") or 1
    summary = Summary(f"a saved {kind}", settings["schema"], 0, disk_bytes(path), 0, notes=saved_notes(path))
    if kind == "Replay":
        summary.schema = {name: part for name, part in stored_schema(summary.schema).items() if name not in _FLAGS}
    summary.details = {"capacity": f"{settings['capacity']:,}"}
    summary.details |= {
        name: _describe_configurable(settings[name]) for name in ("selector", "view") if name in settings
    }
    summary.details |= {name: f"{settings[name]:,}" for name in ("frame_stack", "packed_bytes") if settings.get(name)}
    if codecs := settings.get("compress"):
        summary.details["compress"] = ", ".join(f"{name or 'row'} ({codec})" for name, codec in codecs.items())
    if not has_manifest(path):
        summary.format = f"a {kind}'s path= file"
        table = loading.open_file(path, {}, False)  # not closed: that would end others' waits
        summary.steps, summary.memory_bytes = len(table), table._nbytes()
        with errors_about(path):
            table._locked(check_rows, table._contents())
        if isinstance(table, Replay):
            table._locked(_add_episodes, summary, _live_slots(table), frames)
        return summary
    if is_table_file(path):
        summary.notes.append(f"It also holds a path= file, which may be newer. For that, inspect {table_file(path)}.")
    with open_saved(path) as (manifest, arrays):
        for done, array in enumerate(arrays.values()):
            report("Checking", done, len(arrays))
            array.verify()
        summary.format += f", format version {manifest['version']}"
        summary.steps, summary.memory_bytes = manifest["stats"]["rows"], manifest["stats"]["nbytes"]
        with errors_about(path):
            for name, field in (Replay if kind == "Replay" else Table)._part_fields(settings).items():
                SavedPart(name, field.layout(Site()), codecs).check_compressed(arrays)
            if kind == "Replay":
                _add_episodes(summary, _saved_slots(arrays, report), frames)
    return summary


def _describe_configurable(data: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in data.items() if name != "type")
    return f"{data.get('type')}({arguments})"


def _saved_slots(arrays: Mapping[str, ArrayReader], report: Report) -> Iterator[Slots]:
    total, size = arrays["links"].shape[0], block_rows(256)
    for start in range(0, total, size):
        links = arrays["links"].read(min(size, total - start))
        is_step, rewards = _is_step(links), np.zeros(len(links))
        rewards[is_step] = _totals(arrays["step.reward"].read(int(is_step.sum())))
        report("Reading", start + len(links), total)
        yield Slots(links, rewards)


def _live_slots(table: Replay) -> Iterator[Slots]:
    start, end, size = table._header[header.START], table._header[header.END], block_rows(256)
    reward = stored_schema(table.schema)["reward"]
    for low in range(start, end, size):
        keys = np.arange(low, min(low + size, end))
        links = table._links[keys % table.capacity][:, SAVED_LINK]
        rewards = np.zeros((len(keys), *reward.shape), reward.dtype)
        table._steps._read_rewards(np.where(_is_step(links), keys, -1), [rewards])
        yield Slots(links, _totals(rewards))


def _totals(rewards: np.ndarray) -> np.ndarray:
    return rewards.sum(axis=tuple(range(1, rewards.ndim)), dtype=np.float64)


def _is_step(links: np.ndarray) -> np.ndarray:
    return (links[:, SAVED_POSITION] >= 0) & (links[:, SAVED_FLAGS] & link.LOST == 0)


def _add_episodes(summary: Summary, slots: Iterable[Slots], frames: int) -> None:
    """Follow each episode's chain of slots. Only the steps that are held count."""
    open_episodes: dict[int, _OpenEpisode] = {}  # by the place of each episode's newest slot
    place = -1
    for links, rewards in slots:
        ended = []
        for (back, position, flags), reward in zip(links.tolist(), rewards.tolist(), strict=True):
            place += 1
            if flags & link.LOST:
                summary.lost += 1
                ended += [(1, 0.0, False)] * (position == 0)
                continue
            missing_frames, length, total = (
                open_episodes.pop(place - back, (frames, 0, 0.0)) if back > 0 else (0, 0, 0.0)
            )
            if position >= 0 and missing_frames <= 0:
                length, total = length + 1, total + reward
                summary.lost += flags & (link.NO_SUCCESSOR | link.TERMINATED) == link.NO_SUCCESSOR
            if not flags & link.ENDED:
                open_episodes[place] = _OpenEpisode(missing_frames - 1, length, total)
            elif length:
                ended.append((length, total, bool(flags & link.TERMINATED)))
        lengths, returns, terminated = np.array(ended, np.float64).reshape(-1, 3).T
        summary.add_episodes(lengths, returns, terminated > 0, np.ones(len(ended), bool))
    unfinished = [(episode.length, episode.total_reward) for episode in open_episodes.values() if episode.length]
    lengths, returns = np.array(unfinished, np.float64).reshape(-1, 2).T
    summary.add_episodes(lengths, returns, *np.zeros((2, len(lengths)), bool))
