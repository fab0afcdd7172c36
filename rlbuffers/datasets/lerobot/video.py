"""A LeRobot camera's frames, decoded with PyAV."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.core.checks import require
from rlbuffers.core.errors import FormatError
from rlbuffers.datasets.streamed import Pieces

_FAR = 5.0  # seconds ahead, beyond which seeking beats decoding
_MARGIN = 1.0  # seconds: a seek goes back this far, since the frames just before a key frame may be stored after it
_DEPTH_CODES = 4096


def read_frames(path: Path, seconds: np.ndarray, depths: np.ndarray | None, whole: bool) -> Pieces:
    """The frame at each time, as uint8 RGB [1, H, W, 3], or, with the table of `depth_table`, as [1, H, W, 1].

    With `whole`, the video is one episode's, and must end with the last of the `seconds`.
    """
    av = require("av", "robots")
    # With the format given, the file's content cannot make FFmpeg open other files or addresses.
    with av.open(str(path.absolute()), format="mp4") as container:
        stream, reformatter = container.streams.video[0], av.video.reformatter.VideoReformatter()
        tolerance = 0.5 / float(max(stream.average_rate or 1, stream.guessed_rate or 1))
        end = seconds.max() + np.diff(seconds).max(initial=2 * tolerance)  # of the last row's turn
        if whole and (duration := float((stream.duration or 0) * stream.time_base)) > end + tolerance:
            raise FormatError(f"it lasts {duration:.3f} s, but its episode {end:.3f} s, so it is another episode's.")
        frames, frame = _decoded(container, stream), None
        for time in seconds.tolist():
            if not -tolerance < time - (frame.time if frame else 0.0) < _FAR:
                container.seek(int(max(time - _MARGIN, 0) / stream.time_base), stream=stream)
                frames, frame = _decoded(container, stream), None
            if frame is None or frame.time <= time - tolerance:
                frame = next((later for later in frames if later.time > time - tolerance), None)
            if frame is None or frame.time > time + tolerance:
                raise FormatError(f"it has no frame at {time:.3f} s, so it is cut short or is another episode's.")
            if frame.is_corrupt:  # FFmpeg paints over the damage
                raise FormatError(f"its frame at {time:.3f} s is damaged.")
            if depths is None:
                yield reformatter.reformat(frame, format="rgb24").to_ndarray()[None]
            else:
                yield depths[reformatter.reformat(frame, format="gray12le").to_ndarray()][None, ..., None]


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise FormatError("it is cut short.")
        yield from packet.decode()


def depth_table(feature: Mapping[str, Any]) -> np.ndarray | None:
    """For a depth camera, the millimetres that each of its video's 12-bit codes stands for."""
    info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    if not (info.get("is_depth_map") or info.get("video.is_depth_map")):
        return None
    near, far, shift, logarithmic = (
        default if info.get(f"video.{name}") is None else info[f"video.{name}"]
        for name, default in (("depth_min", 0.01), ("depth_max", 10.0), ("shift", 3.5), ("use_log", True))
    )
    spaced = np.geomspace if logarithmic else np.linspace
    metres = spaced(near + shift, far + shift, _DEPTH_CODES) - shift
    return (1000 * metres).round().clip(0, 65535).astype(np.uint16)
