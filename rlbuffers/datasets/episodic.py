"""The reader for formats that keep each episode's arrays apart."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlbuffers.core.errors import FormatError
from rlbuffers.datasets import columns
from rlbuffers.datasets.columns import TEXT, Column, Key, info_advice, name_of
from rlbuffers.datasets.reader import Block, Counts, Fields, Reader, SurveyProgress, block_rows, errors_about

Episode = dict[Key, Column]
REWARDS, TERMINATIONS, TRUNCATIONS = ("rewards",), ("terminations",), ("truncations",)

# Opening a short episode costs more than reading it, so the survey caches short episodes while it has room.
_SHORT_BYTES, _KEPT_BYTES, _ARRAY_OVERHEAD = 64 << 10, 48 << 20, 256


@dataclass
class _FieldForm:
    """The shape, dtype and text size that fit one field in all episodes so far."""

    shape: tuple[int, ...]
    dtype: np.dtype
    text_bytes: int


class EpisodicReader(Reader):
    """A subclass gives `labels` and `episode`. Dtypes may differ between episodes, and the widest is taken."""

    labels: Sequence[str]  # what the file calls each episode
    has_finals = True  # whether an episode has an observation after its last step
    declared_steps: int | None = None
    fields: Fields = None

    def episode(self, index: int) -> Episode:
        """`observations`, `actions`, `rewards`, `terminations`, `truncations` and any `infos`, by path."""
        raise NotImplementedError

    def least_text_bytes(self, key: Key) -> int:
        return 0

    def survey(self, progress: SurveyProgress) -> Counts:
        self._field_forms: dict[Key, _FieldForm] = {}
        self._cached: dict[int, Episode] = {}
        counts, room, checked_steps = Counts(), _KEPT_BYTES, 0
        for index, label in enumerate(self.labels):
            with errors_about(label):
                episode = self._chosen(index)
                if not (steps := self._length(episode)):
                    self._cached[index] = {}
                    continue
                self._merge(episode)
                counts.steps += steps
                if counts.steps > 2 * checked_steps:
                    checked_steps = max(counts.steps, self.declared_steps or 0)
                    progress.check_size(checked_steps, self._describe())
                size = sum(steps * columns.row_bytes(column) + _ARRAY_OVERHEAD for column in episode.values())
                if size <= min(_SHORT_BYTES, room):
                    episode = self._cached[index] = {key: column[:] for key, column in episode.items()}
                    room -= size
                self._count(episode, steps, counts)
            progress.advance(index + 1, len(self.labels))
        self.schema = self._describe() if counts.steps else {}
        return counts

    def _chosen(self, index: int) -> Episode:
        episode = self.episode(index)
        if self.fields is None:
            return episode
        names = dict.fromkeys(key[1] for key in episode if key[0] == "observations" and key[1:])
        kept = columns.chosen([name for name in names if isinstance(name, str)], self.fields)
        return {key: column for key, column in episode.items() if key[0] != "observations" or key[1] in kept}

    def _length(self, episode: Episode) -> int:
        rows = {key: columns.rows_of(key, column) for key, column in episode.items()}
        for part in ("observations", "actions"):
            if not any(key[0] == part for key in rows):
                raise FormatError(f"{part} is an empty group.")
        actions, steps = next((key, count) for key, count in rows.items() if key[0] == "actions")
        for key, count in rows.items():
            needed = steps + (self.has_finals and key[0] == "observations")
            if count != needed and not (key[0] == "infos" and count == steps + 1) and (steps or count):
                raise FormatError(
                    f"{name_of(key)} has {count:,} rows, but {name_of(actions)} has {steps:,}, so it needs"
                    f" {needed:,}.{info_advice(key)}"
                )
        for key in (REWARDS, TERMINATIONS, TRUNCATIONS):
            columns.check_scalars(key, episode[key])
        return steps

    def _merge(self, episode: Episode) -> None:
        if not self._field_forms:
            self._field_forms = {
                key: _FieldForm(c.shape[1:], c.dtype, self.least_text_bytes(key)) for key, c in episode.items()
            }
        if episode.keys() != self._field_forms.keys():
            key = min(episode.keys() ^ self._field_forms.keys(), key=name_of)
            state = (
                "is here, but in no earlier episode" if key in episode else "is missing, but earlier episodes have it"
            )
            raise FormatError(f"{name_of(key)} {state}.{info_advice(key)}")
        for key, column in episode.items():
            form = self._field_forms[key]
            if column.shape[1:] != form.shape and key not in (REWARDS, TERMINATIONS, TRUNCATIONS):
                raise FormatError(
                    f"{name_of(key)} has rows of the shape {column.shape[1:]}, but earlier episodes have"
                    f" {form.shape}.{info_advice(key)}"
                )
            if column.dtype != form.dtype:
                if not {column.dtype.kind, form.dtype.kind} <= set("biufc"):
                    raise FormatError(f"{name_of(key)} is not of the kind of earlier episodes'.{info_advice(key)}")
                form.dtype = np.promote_types(form.dtype, column.dtype)

    def _count(self, episode: Episode, steps: int, counts: Counts) -> None:
        for key, column in episode.items():
            if column.dtype == TEXT:
                self._field_forms[key].text_bytes = max(self._field_forms[key].text_bytes, columns.longest_text(column))
        step = block_rows(8)
        for start in range(0, steps, step):
            terminated, truncated = _ends(episode, start, min(start + step, steps), steps)
            counts.episodes += int(np.count_nonzero(terminated | truncated))
        if not self.has_finals and not terminated[-1]:
            counts.lost += 1
            counts.lost_episodes += steps == 1

    def _describe(self) -> dict:
        fields = {
            key: columns.field_of(key, form.shape, form.dtype, form.text_bytes)
            for key, form in self._field_forms.items()
            if key not in (TERMINATIONS, TRUNCATIONS)
        }
        return columns.step_fields(fields | {REWARDS: columns.reward_field(self._field_forms[REWARDS].dtype)})

    def blocks(self) -> Iterator[Block]:
        pieces: list[dict[Key, np.ndarray]] = []
        held = size = 0
        for index, label in enumerate(self.labels):
            with errors_about(label):
                episode = self._cached.pop(index) if index in self._cached else self._chosen(index)
                if not episode:
                    continue
                size = size or min(block_rows(sum(map(columns.row_bytes, episode.values()))), 1 << 13)
                steps = episode[REWARDS].shape[0]
                for start in range(0, steps, size):
                    pieces.append(self._piece(episode, start, min(start + size, steps), steps))
                    held += min(size, steps - start)
                    if held >= size:
                        yield _concatenated(pieces)
                        pieces, held = [], 0
        if pieces:
            yield _concatenated(pieces)

    def _piece(self, episode: Episode, start: int, stop: int, steps: int) -> dict[Key, np.ndarray]:
        piece: dict[Key, np.ndarray] = {("unknown",): np.zeros(stop - start, bool)}
        piece["unknown",][-1] = stop == steps and not self.has_finals
        piece["terminated",], piece["truncated",] = _ends(episode, start, stop, steps)
        piece[REWARDS] = episode[REWARDS][start:stop].reshape(-1)
        for key in self._field_forms:
            column = episode[key]
            if key[0] == "observations":
                values = column[start : stop + 1]
                values = values if len(values) > stop - start else np.concatenate([values, values[-1:]])
                piece[key], piece["next_observation", *key[1:]] = values[:-1], values[1:].copy()
            elif key[0] in ("actions", "infos"):
                skip = column.shape[0] - steps  # the info of the reset belongs to no step
                piece[key] = column[start + skip : stop + skip]
        return piece


def _ends(episode: Episode, start: int, stop: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    terminated = columns.flags("terminations", episode[TERMINATIONS][start:stop], start)
    truncated = columns.flags("truncations", episode[TRUNCATIONS][start:stop], start)
    if stop == steps and not terminated[-1]:
        truncated[-1] = True
    return terminated, truncated


def _concatenated(pieces: list[dict[Key, np.ndarray]]) -> Block:
    parts = pieces[0] if len(pieces) == 1 else {key: np.concatenate([p[key] for p in pieces]) for key in pieces[0]}
    rows = columns.step_fields(parts)
    return Block(rows, rows.pop("unknown"))
