"""The samples of version 2 that hold compressed arrays, stream links, a step with no successor and a journal."""

import gzip
from pathlib import Path

import lz4.frame
import numpy as np
import pytest
import zstandard

import rlbuffers as rb
from rlbuffers.replay.files.manifest import read_manifest

FORMAT_2 = Path(__file__).parent / "format2"
NUMBER = rb.Array((), "int64")


def stack(t):
    return np.array([t, t + 1], np.uint8)[:, None].repeat(600, axis=1)


def step(replay, t, **flags):
    seen = t + 10 * (t > 7) + 10 * (t > 9)
    fields = {"depth": [[t] * 5], "latent": [0], **flags}
    return replay.add([stack(seen)], [t], [t], [stack(seen + 1)], [t == 7], [False], **fields)[0]


def sample_replay(**options):
    """Cleared and wrapped, with an open episode. `format2/compressed` is a save of this after `latent` was set to
    `-action`, and `compressed.rlbuffers.gz` is the file of a writer that died once its journal had that update."""
    schema = {"observation": rb.Array((2, 600), "uint8"), "action": NUMBER, "latent": NUMBER, "depth": rb.Array((5,))}
    view = rb.Windows(3, across_episodes=True, next_observation=False, keys=True)
    compress = {"observation": "lz4", "depth": "zstd"}
    replay = rb.Replay(schema, 12, view=view, frame_stack=2, compress=compress, seed=5, **options)
    step(replay, 0)
    replay.clear()
    keys = [step(replay, t, successor_unknown=[t == 9]) for t in range(1, 12)]
    return replay, keys


@pytest.mark.parametrize("source", ["new", "save", "file", "copy of the file"])
def test_the_samples_open_and_go_on(source, tmp_path):
    (file := tmp_path / "file").write_bytes(gzip.decompress((FORMAT_2 / "compressed.rlbuffers.gz").read_bytes()))
    replay, keys = sample_replay()
    replay.update(keys, latent=-np.arange(1, 12))
    if source != "new":
        options = {"path": tmp_path / "copy"} if source == "copy of the file" else {}
        replay = rb.load(FORMAT_2 / "compressed" if source == "save" else file, **options)
    replay.update(step(replay, 12), latent=-12)
    data = replay.get(replay.keys())
    assert data.action.T.tolist() == [[t, t + 1, t + 2] for t in range(7, 11)]
    assert (data.latent == -data.action).all() and (data.depth == data.action[..., None]).all()
    assert (data.first == np.isin(data.action, [8, 10])).all() and (data.truncated == (data.action == 9)).all()
    assert (data.observation[0] == [stack(t) for t in (7, 18, 19, 30)]).all()
    assert data.step_key[0].tolist() == keys[6:10]


def test_the_codecs_own_tools_read_a_save_as_the_manual_says():
    manifest = read_manifest(FORMAT_2 / "compressed")
    arrays = {
        name: np.load(FORMAT_2 / "compressed" / manifest["data"] / array["file"])
        for name, array in manifest["arrays"].items()
    }
    frames = lz4.frame.decompress(bytes.fromhex("04224d187040ad") + arrays["observation.lz4"].tobytes() + bytes(4))
    assert len(frames) == 600 * len(arrays["observation.length"]) and frames[-600:] == bytes([33] * 600)
    last_row = arrays["step.depth.zstd"][-arrays["step.depth.length"][-1] :]
    assert np.frombuffer(zstandard.decompress(last_row), "<f4").tolist() == [11] * 5
