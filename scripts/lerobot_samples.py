"""Has the lerobot package write datasets from synthetic data, and records what it reads back from them.

Run it with the Python of an environment that has lerobot: python scripts/lerobot_samples.py FOLDER [--large]
Each dataset goes to FOLDER/NAME, and what LeRobotDataset gives for each of its rows to FOLDER/NAME.npz. The small
ones are the samples in tests/datasets/lerobot. scripts/compare-lerobot compares the large ones.
"""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

os.environ["HF_HUB_OFFLINE"] = "1"  # these datasets are local

FPS, WINDOW = 10, 4
TASKS = ("Push the block", 'Öffne die Tür, "links"')


def picture(step: int, size: tuple[int, int], camera: int) -> np.ndarray:
    """A square that moves over a colour that changes, so that no frame resembles its neighbour."""
    image = np.empty((*size, 3), np.uint8)
    image[:] = (37 * step % 256, (90 * camera + 40) % 256, 255 - 23 * step % 256)
    top, left = 3 * step % (size[0] - 8), 5 * step % (size[1] - 8)
    image[top : top + 8, left : left + 8] = 255 * (step % 2), 200, 0
    return image


def write(folder: Path, lengths: list[int], size: tuple[int, int], cameras: dict[str, str], rich: bool = True) -> None:
    """`cameras` gives each one's kind: video or image, or depth video or depth image."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    shapes = {"observation.state": ("float32", (6,)), "action": ("float32", (2,))}
    if rich:
        shapes |= {"observation.grid": ("int32", (2, 3)), "next.reward": ("float32", (1,))}
        shapes |= {"next.done": ("bool", (1,)), "next.success": ("bool", (1,))}
    features: dict[str, Any] = {
        name: {"dtype": t, "shape": shape, "names": None} for name, (t, shape) in shapes.items()
    }
    for name, kind in cameras.items():
        depth = {"shape": (*size, 1), "info": {"is_depth_map": True}} if "depth" in kind else {}
        names = ["height", "width", "channels"]
        features[name] = {"dtype": kind.split()[-1], "shape": (*size, 3), "names": names, **depth}
    shutil.rmtree(folder, ignore_errors=True)
    dataset = LeRobotDataset.create("local/sample", FPS, features=features, root=folder)
    generator, step = np.random.default_rng(0), 0
    for episode, length in enumerate(lengths):
        for t in range(length):
            frame = {name: generator.normal(0, 9, shape).astype(dtype) for name, (dtype, shape) in shapes.items()}
            if rich:  # as in LeRobot's Push-T, done is set on the last two rows
                frame["next.done"] = frame["next.success"] = np.array([episode % 2 == 0 and t >= length - 2])
            for number, (name, kind) in enumerate(cameras.items()):
                image = picture(step, size, number)
                frame[name] = 100 + 30 * image[..., :1].astype(np.uint16) if "depth" in kind else image
            if is_version_3():
                dataset.add_frame(frame | {"task": TASKS[episode % 2]})
            else:
                dataset.add_frame(frame, TASKS[episode % 2])
            step += 1
        if is_version_3():  # the last two episodes go into files of their own
            megabytes = 1e-6 if rich and episode >= max(len(lengths) - 2, 2) else 100
            dataset.meta.update_chunk_settings(2, megabytes, megabytes)
        dataset.save_episode()
    if is_version_3():
        dataset.finalize()


def is_version_3() -> bool:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    return hasattr(LeRobotDataset, "finalize")


def read_back(folder: Path, windows_of_cameras: bool) -> None:
    """Each feature [N, ...], and its window of WINDOW rows [N, WINDOW, ...]. Images become [H, W, C] integers."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/sample", root=folder)
    cameras = dataset.meta.camera_keys
    names = ["observation.state", "action", *(cameras if windows_of_cameras else [])]
    offsets = [t / FPS for t in range(WINDOW)]
    windows = LeRobotDataset("local/sample", root=folder, delta_timestamps=dict.fromkeys(names, offsets))
    arrays = {}
    for prefix, source, kept in (("", dataset, dataset[0]), ("window:", windows, [*names, "action_is_pad"])):
        rows = [source[row] for row in range(len(source))]
        for name in kept:
            values = np.stack([np.asarray(row[name]) for row in rows])
            if name in cameras:
                values = np.moveaxis(values, -3, -1)
                values = values.astype(np.uint16) if "depth" in name else (255 * values).round().astype(np.uint8)
            arrays[prefix + name] = values
    np.savez_compressed(f"{folder}.npz", **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--large", action="store_true")
    arguments = parser.parse_args()
    cameras = {"observation.images.top": "video", "observation.images.wrist": "image"}
    if is_version_3():
        cameras["observation.depth"] = "depth video"
    if arguments.large:
        cameras["observation.images.side"] = "video"
        cameras |= {"observation.raw_depth": "depth image"} if is_version_3() else {}
    lengths, size = ([70, 3, 33, 5, 120, 16, 41], (96, 128)) if arguments.large else ([5, 3, 4], (32, 48))
    folder = arguments.folder.absolute() / ("v3" if is_version_3() else "v2.1")
    write(folder, lengths, size, cameras)
    read_back(folder, windows_of_cameras=arguments.large)


if __name__ == "__main__":
    main()
