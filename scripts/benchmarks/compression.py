"""A compressed replay of real Pong frames, in stacks of four, beside an uncompressed one and the codecs themselves."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import lz4.block
import numpy as np
import zstandard

import rlbuffers as rb
from benchmarks.checks import check
from benchmarks.results import Results
from benchmarks.script.environments import pong
from benchmarks.timing import Timing, progress, repeated

CAPACITY, PLAYED, STACK, BATCH = 100_000, 4_000, 4, 32
PLAIN = "uncompressed"


def run(timing: Timing, only: Sequence[str] | None) -> Results:
    results, episodes = Results(), _play()
    replays = {name: _filled(episodes, None if name == PLAIN else name) for name in (PLAIN, "lz4", "zstd")}
    expected = replays[PLAIN].sample(256).data
    for codec in ("lz4", "zstd"):
        check(all(map(np.array_equal, replays[codec].sample(256).data, expected)), codec, "it draws the same batch")
    if not only or "bytes" in only:
        sizes = {name: np.array([replay.stats()["nbytes"] / CAPACITY]) for name, replay in replays.items()}
        results.show("bytes", "a slot", sizes)
        for codec in ("lz4", "zstd"):
            results.compare(f"bytes: uncompressed / {codec}", sizes[PLAIN], sizes[codec], 15)
    if not only or "draw" in only:
        progress("draw")
        jobs = {name: partial(replay.sample, BATCH) for name, replay in replays.items()}
        jobs |= {f"{codec} alone": _decoding(codec, replays[PLAIN]) for codec in ("lz4", "zstd")}
        times = {name: 1e6 / rates for name, rates in timing.race({n: repeated(j) for n, j in jobs.items()}).items()}
        results.show("microseconds", f"draw {BATCH} transitions", times)
        for codec in ("lz4", "zstd"):
            label, floor = f"draw: {codec} / (uncompressed + {codec} alone)", times[PLAIN] + times[f"{codec} alone"]
            results.compare(label, times[codec], floor, most=1.3)
        results.notes.append(f"A codec alone decodes each transition's {STACK + 1} frames once, with no checksum.")
    return results


def _play() -> list[np.ndarray]:
    """The stacks [L + 1, 4, 84, 84] of each episode of random play."""
    env, episodes = pong(), list[np.ndarray]()
    env.action_space.seed(0)
    while sum(map(len, episodes)) < PLAYED:
        stacks, ended = [env.reset(seed=len(episodes))[0]], False
        while not ended:
            stack, _, ended, _, _ = env.step(env.action_space.sample())
            stacks.append(stack)
        episodes.append(np.stack(stacks))
    return episodes


def _filled(episodes: list[np.ndarray], codec: str | None) -> rb.Replay:
    """The episodes are added again and again, until the ring has wrapped. Each frame is encoded by itself."""
    schema = {"observation": rb.Array(episodes[0].shape[1:], "uint8"), "action": rb.Array((), "int64")}
    replay = rb.Replay(schema, CAPACITY, frame_stack=STACK, compress=codec, seed=0)
    for stacks in itertools.cycle(episodes):
        actions = np.arange(len(stacks) - 1)
        if replay.add_episode(stacks, actions, actions, terminated=True)[0] > CAPACITY:
            break
    return replay


def _decoding(codec: str, replay: rb.Replay) -> Callable[[], None]:
    """The library's plainest calls, on the frames of one draw after another."""
    draws = [replay.sample(BATCH).data for _ in range(50)]
    batches = [[*np.concatenate(data.observation), *data.next_observation[:, -1]] for data in draws]
    size = batches[0][0].nbytes
    encode: Any = zstandard.compress if codec == "zstd" else partial(lz4.block.compress, store_size=False)
    decode: Any = zstandard.ZstdDecompressor().decompress if codec == "zstd" else lz4.block.decompress
    encoded = itertools.cycle([list(map(encode, frames)) for frames in batches])

    def decode_batch() -> None:
        for frame in next(encoded):
            decode(frame, size)

    return decode_batch
