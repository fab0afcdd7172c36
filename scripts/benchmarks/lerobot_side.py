"""LeRobot's side of the robots suite. It runs in lerobot's environment, which need not have rlbuffers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lerobot_samples

CAMERA, BATCH, LENGTH = "observation.image", 64, 16


@contextlib.contextmanager
def written(place: str, camera: bool) -> Iterator[None]:
    """In the shape of Push-T: episodes of 125 steps, and a camera of 96 x 96."""
    os.environ["HF_HOME"] = f"{place}-cache"
    lerobot_samples.write(Path(place), [125] * 24, (96, 96), {CAMERA: "video"} if camera else {}, rich=False)
    yield


class Windows:
    """Shuffled batches from a LeRobotDataset, with `observed` rows of each observation."""

    def __init__(self, folder: Path, observed: int, workers: int) -> None:
        import torch
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        torch.set_num_threads(1)
        offsets = [t / lerobot_samples.FPS for t in range(LENGTH)]
        observations = ["observation.state", *([CAMERA] if (folder / "videos").exists() else [])]
        windows = {"action": offsets, **dict.fromkeys(observations, offsets[:observed])}
        self.dataset = LeRobotDataset("local/sample", root=folder, delta_timestamps=windows, return_uint8=True)
        sampler = torch.utils.data.RandomSampler(self.dataset, replacement=True, num_samples=1 << 40)
        self._batches = iter(torch.utils.data.DataLoader(self.dataset, BATCH, sampler=sampler, num_workers=workers))

    def __call__(self, count: int) -> None:
        for _ in range(count):
            next(self._batches)


def windows(place: str, observed: int, workers: int) -> contextlib.AbstractContextManager[Windows]:
    os.environ["HF_HOME"] = f"{place}-cache"
    return contextlib.nullcontext(Windows(Path(place), observed, workers))


def window(side: Windows, row: int) -> dict[str, Any]:
    """As lists, since the two environments' NumPy may differ."""
    return {name: value.tolist() for name, value in side.dataset[row].items() if name.startswith(("action", "obs"))}
