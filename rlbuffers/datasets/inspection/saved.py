"""The `Summary` of one of the library's own saved folders or `path=` files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.datasets.inspection.summary import Summary, disk_bytes
from rlbuffers.datasets.progress import Report
from rlbuffers.datasets.reader import blaming, block_rows
from rlbuffers.datasets.saved import has_manifest, saved_notes, saved_settings
from rlbuffers.native.twins import chain as link
from rlbuffers.replay import loading
from rlbuffers.replay.episodes.step_batch import stored_schema
from rlbuffers.replay.files.manifest import ArrayReader, open_saved
from rlbuffers.replay.files.mapped import is_table_file, table_file
from rlbuffers.replay.storage import header

_FLAGS = ("terminated", "truncated", "first")

Slots = tuple[np.ndarray, np.ndarray]  # BACK, POSITION and FLAGS of consecutive slots [N, 3], and their rewards [N]


def summarise_saved(path: Path, report: Report) -> Summary:
    settings = saved_settings(path)
    kind, frames = settings["kind"], settings.get("frame_stack") or 1
    summary = Summary(f"a saved {kind}", settings["schema"], 0, disk_bytes(path), 0, notes=saved_notes(path))
    if kind == "Replay":
        summary.schema = {name: part for name, part in stored_schema(summary.schema).items() if name not in _FLAGS}
    summary.details = {"capacity": f"{settings['capacity']:,}"}
    summary.details |= {name: _part(settings[name]) for name in ("selector", "view") if name in settings}
    summary.details |= {name: f"{settings[name]:,}" for name in ("frame_stack", "packed_bytes") if settings.get(name)}
    if not has_manifest(path):
        summary.format, table = f"a {kind}'s path= file", loading.load(path)  # not closed: that would end others' waits
        summary.steps, summary.memory_bytes = len(table), table._memory.block.nbytes
        if kind == "Replay":
            table._locked(_tally, summary, _live_slots(table), frames)
        return summary
    if is_table_file(path):
        summary.notes.append(f"It also holds a path= file, which may be newer. For that, inspect {table_file(path)}.")
    with open_saved(path) as (manifest, arrays):
        for done, array in enumerate(arrays.values()):
            report("Checking", done, len(arrays))
            array.verify()
        summary.format += f", format version {manifest['version']}"
        summary.steps, summary.memory_bytes = manifest["stats"]["rows"], manifest["stats"]["nbytes"]
        if kind == "Replay":
            with blaming(path):
                _tally(summary, _saved_slots(arrays, report), frames)
    return summary


def _part(data: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in data.items() if name != "type")
    return f"{data.get('type')}({arguments})"


def _saved_slots(arrays: Mapping[str, ArrayReader], report: Report) -> Iterator[Slots]:
    total, size = arrays["links"].shape[0], block_rows(256)
    for start in range(0, total, size):
        links = arrays["links"].read(min(size, total - start))
        is_step, rewards = (links[:, 1] >= 0) & (links[:, 2] & link.LOST == 0), np.zeros(len(links))
        rewards[is_step] = _totals(arrays["step.reward"].read(int(is_step.sum())))
        report("Reading", start + len(links), total)
        yield links, rewards


def _live_slots(table: Any) -> Iterator[Slots]:
    start, end, size = table._header[header.START], table._header[header.END], block_rows(256)
    reward = stored_schema(table.schema)["reward"]
    for low in range(start, end, size):
        keys = np.arange(low, min(low + size, end))
        links = table._links[keys % table.capacity][:, [link.BACK, link.POSITION, link.FLAGS]]
        rewards = np.zeros((len(keys), *reward.shape), reward.dtype)
        table._steps._read_rewards(np.where((links[:, 1] >= 0) & (links[:, 2] & link.LOST == 0), keys, -1), [rewards])
        yield links, _totals(rewards)


def _totals(rewards: np.ndarray) -> np.ndarray:
    return rewards.sum(axis=tuple(range(1, rewards.ndim)), dtype=np.float64)


def _tally(summary: Summary, slots: Iterable[Slots], frames: int) -> None:
    """Follow each episode's chain of slots. Only the steps that are held count."""
    # By the place of its newest slot: how many more slots make an observation whole, its length, and its return.
    tips: dict[int, tuple[int, int, float]] = {}
    place = -1
    for links, rewards in slots:
        ended = []
        for (back, position, flags), reward in zip(links.tolist(), rewards.tolist(), strict=True):
            place += 1
            if flags & link.LOST:
                summary.lost += 1
                ended += [(1, 0.0, False)] * (position == 0)
                continue
            lacking, length, total = tips.pop(place - back, (frames, 0, 0.0)) if back > 0 else (0, 0, 0.0)
            if position >= 0 and lacking <= 0:
                length, total = length + 1, total + reward
            if not flags & link.ENDED:
                tips[place] = lacking - 1, length, total
            elif length:
                ended.append((length, total, bool(flags & link.TERMINATED)))
        lengths, returns, terminated = np.array(ended, np.float64).reshape(-1, 3).T
        summary.add_episodes(lengths, returns, terminated > 0, np.ones(len(ended), bool))
    lengths, returns = np.array([tip[1:] for tip in tips.values() if tip[1]], np.float64).reshape(-1, 2).T
    summary.add_episodes(lengths, returns, *np.zeros((2, len(lengths)), bool))
