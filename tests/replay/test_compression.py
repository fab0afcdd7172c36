"""A compressed table gives what its uncompressed twin gives, in less memory, and refuses damaged bytes."""

import copy
import json
import multiprocessing
import os
import pickle
import sys
import tracemalloc
import zlib

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.core.tree import named_leaves
from rlbuffers.core.varying import Jagged
from rlbuffers.datasets.inspection.files import summarise
from rlbuffers.replay.files import manifest
from rlbuffers.replay.storage import compression, memory, ring
from rlbuffers.replay.storage.codecs import CODECS
from rlbuffers.schema.slots import Slot

NUMBER, IMAGE = rb.Array((), "int64"), rb.Array((32, 32), "uint8")
STORAGES = ["private", "shared", "path", "packed"]
SOME_STORAGES = [pytest.param(name, marks=[pytest.mark.slow] * (name in ("shared", "packed"))) for name in STORAGES]
VIEWS = [rb.Transitions(), rb.Transitions(3), rb.Windows(3, burn_in=2, tails="all"), rb.Episodes()]
OTHER_VIEWS = [
    rb.Windows(4, burn_in=1, across_episodes=True, keys=True),
    rb.Windows(4, tails="all", pad_mode="edge", next_observation=False, observation_length=2),
]


class PreviousImage(rb.View):
    reach = rb.Reach(behind=1)

    def fields(self, schema):
        return {"previous": schema["observation"]["image"]}

    def fill(self, steps, keys, data):
        steps.read(keys, data)
        data.previous[...] = steps.get(steps.follow(keys, 1, 1)[0]).observation.image


def image(number, shape=(32, 32)):
    """A blank one, noise that cannot shrink, or something between."""
    pixels = np.zeros(shape, np.uint8)
    count = (0, pixels.size, 7, 90)[number % 4]
    pixels.flat[:count] = np.random.default_rng(number).integers(256, size=count)
    return pixels


def options(storage, file):
    return {"shared": {"shared": True}, "path": {"path": file}, "packed": {"packed_bytes": 1 << 20}}.get(storage, {})


def contents(batch):
    arrays = (
        (path, array)
        for path, leaf in named_leaves(batch)
        for array in ((leaf.length, leaf.values) if isinstance(leaf, Jagged) else (leaf,))
    )
    return [(path, array.shape, array.dtype, array.tobytes()) for path, array in arrays]


def assert_alike(table, twin):
    assert table.keys().tolist() == twin.keys().tolist()
    for trim in (False, True):
        assert contents(table.get(table.keys(), trim=trim)) == contents(twin.get(twin.keys(), trim=trim))
    if len(twin.keys()):
        assert contents(table.sample(9)) == contents(twin.sample(9))


@pytest.mark.parametrize("storage", SOME_STORAGES)
@pytest.mark.parametrize("view", [*VIEWS, *OTHER_VIEWS, PreviousImage()], ids=repr)
def test_a_replay_draws_what_its_twin_draws(view, storage, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "_CHUNK_BYTES", 20_000)
    rng = np.random.default_rng(zlib.crc32(f"{view!r}{storage}".encode()))
    axis, codec = int(rng.choice([0, -1])), str(rng.choice(list(CODECS)))
    words = rb.Ragged(None if storage == "packed" or (storage == "private" and axis) else 4, "int64")
    observation = {"words": words, "image": rb.Array((32, 32, 3) if axis else (3, 32, 32), "uint8"), "id": NUMBER}
    schema = {"observation": observation, "action": NUMBER, "depth": rb.Maybe(rb.Array((300,), "int16"))}
    common = {"view": view, "frame_stack": 3, "stack_axis": axis, "seed": 0, "selector": rb.Prioritized()}
    twin = rb.Replay(schema, 30, **common)
    replay = rb.Replay(schema, 30, compress=codec, **common, **options(storage, tmp_path / "file"))
    assert replay.compress == {"observation.image": codec, "depth.values": codec}

    def observe(t, start):
        frames = [image(u) if u >= start or start % 2 else image(0) for u in range(t - 2, t + 1)]
        return {"words": [t] * (t % 5), "image": np.stack(frames, axis), "id": t}

    now, starts = np.array([10, 1000]), np.array([10, 1000])
    for turn in range(45):
        ended = rng.random(2) < 0.2
        step = list(map(observe, now, starts)), now, now, list(map(observe, now + 1, starts)), ended, [False] * 2
        depth = [None if t % 3 else np.full(300, t) for t in now]
        assert replay.add(*step, depth=depth).tolist() == twin.add(*step, depth=depth).tolist()
        now = now + 1 + 10 * ended
        starts = np.where(ended, now, starts)
        if turn == 25:
            replay.save(tmp_path / "saved")
            replay = rb.load(tmp_path / "saved", view=view, **options(storage, tmp_path / "second"))
        if turn % 8 == 4:
            assert_alike(replay, twin)
    assert_alike(pickle.loads(pickle.dumps(replay)), copy.deepcopy(twin))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("codec", CODECS)
def test_a_table_draws_what_its_twin_draws(codec, storage, tmp_path):
    """`wide` spans several of LZ4's blocks, and NaN's bits must survive."""
    schema = {"wide": rb.Array((300, 300), "uint8"), "text": rb.Text(5), "depth": rb.Array((200,), "float32")}
    table = rb.Table(schema, 5, compress=codec, seed=1, **options(storage, tmp_path / "file"))
    twin, numbers = rb.Table(schema, 5, seed=1), iter(range(100))
    for count in (0, 1, 3, 12, 2, 5):
        rows = [
            {"wide": image(n, (300, 300)), "text": str(n), "depth": np.full(200, (np.nan, -0.0, n)[n % 3])}
            for _, n in zip(range(count), numbers, strict=False)
        ]
        assert table.extend(rows).tolist() == twin.extend(rows).tolist()
        assert_alike(table, twin)
    out = table.sample(4)
    assert table.sample(4, out=out) is out and contents(out.data) == contents(twin.get(out.keys))
    mixed = rb.Mixture([(table, 1), (twin, 1)]).sample(6)
    assert contents(mixed.data) == contents(twin.get(mixed.keys // 2))


def test_hindsight_relabels_goals_that_are_images():
    def reached(achieved, goal, _):
        return (achieved == goal).all(axis=(1, 2))

    schema = {"observation": {"achieved_goal": IMAGE, "desired_goal": IMAGE}, "action": NUMBER}
    replay, twin = (rb.Replay(schema, 99, view=rb.Hindsight(reached), seed=0, compress=c) for c in ("zstd", None))
    for each in (replay, twin):
        observations = [{"achieved_goal": image(t), "desired_goal": image(99)} for t in range(9)]
        each.add_episode(observations, np.arange(8), np.zeros(8))
    drawn = replay.sample(50)
    assert contents(drawn) == contents(twin.sample(50)) and drawn.data.reward.any()


def test_a_save_loads_under_any_codec_or_none(tmp_path):
    schema, rows = {"a": IMAGE, "b": IMAGE}, [{"a": image(n), "b": image(n + 1)} for n in range(9)]
    choices = [None, "lz4", "zstd", {"a": "zstd", "b": "lz4"}, {"b": "zstd"}]
    for saved in choices:
        table = rb.Table(schema, 9, compress=saved)
        keys = table.extend(rows)
        table.save(tmp_path)
        assert rb.load(tmp_path).compress == table.compress
        assert manifest.read_manifest(tmp_path)["version"] == (2 if saved else 1)
        for compress in choices:
            loaded = rb.load(tmp_path, compress=compress)
            assert loaded.compress == rb.Table(schema, 1, compress=compress).compress
            assert contents(loaded.get(keys)) == contents(table.get(keys))


@pytest.mark.parametrize("capacity", [7, 99])
def test_lost_steps_have_no_bytes_to_decode(capacity, tmp_path):
    schema = {"observation": IMAGE, "action": IMAGE}
    replay, twin = rb.Replay(schema, capacity, compress="lz4"), rb.Replay(schema, capacity)
    for t in range(6):
        for each in (replay, twin):
            each.note_lost(t % 3 + 1)
            each.add([image(t)], [image(t + 2)], [t], [image(t + 1)], [t == 3], [False])
        assert contents(replay.get(replay.keys())) == contents(twin.get(twin.keys()))
    for each in (replay, twin):
        each.save(tmp_path)
        assert contents(rb.load(tmp_path, compress="zstd").get(twin.keys())) == contents(twin.get(twin.keys()))


def test_which_arrays_are_compressed():
    observation = {"cameras": {"top": IMAGE, "tiny": rb.Array((9,))}, "depth": rb.Array((500,)), "words": rb.Text(900)}
    schema = {"observation": observation, "action": NUMBER, "latent": rb.Array((500,)), "mask": rb.Array((600,), bool)}

    def chosen(compress):
        return rb.Replay(schema, 9, compress=compress).compress

    assert chosen("lz4") == dict.fromkeys(["observation.cameras.top", "observation.depth", "mask"], "lz4")
    assert chosen({"observation": "zstd", "observation.depth": None, "latent": "lz4"}) == {
        "observation.cameras.top": "zstd",
        "latent": "lz4",
    }
    assert chosen({"observation.cameras.tiny": "lz4"}) == {"observation.cameras.tiny": "lz4"}
    assert chosen({}) is None and rb.Table(NUMBER, 9, compress="lz4").compress is None
    for wrong in ("gzip", True, ["lz4"], {"observation": 1}, {0: "lz4"}):
        with pytest.raises(rb.ConfigError, match='must be "lz4", "zstd" or a dict'):
            chosen(wrong)
    for name in ("observation.camera", "observation.words", "reward", "cameras.top"):
        with pytest.raises(rb.ConfigError, match=f"names '{name}', but .*observation.cameras.top"):
            chosen({name: "lz4"})


def test_a_missing_codec_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ImportError, match=r"rlbuffers\[compress\]"):
        rb.Table(IMAGE, 9, compress="zstd")


def test_a_file_reopens_only_with_its_own_codecs(tmp_path):
    with rb.Table(IMAGE, 9, compress="lz4", path=tmp_path / "file") as table:
        table.add(image(2))
    assert (rb.Table(IMAGE, 9, compress="lz4", path=tmp_path / "file").get(0) == image(2)).all()
    for other in (None, "zstd"):
        with pytest.raises(rb.ConfigError, match="whose compress is"):
            rb.Table(IMAGE, 9, compress=other, path=tmp_path / "file")
    assert (rb.load(tmp_path / "file", path=tmp_path / "copy", compress="zstd").get(0) == image(2)).all()


@pytest.mark.parametrize("storage", ["private", "shared", "path"])
def test_memory_follows_the_compressed_rows_through_many_laps(storage, tmp_path):
    """Each row shrinks to a twentieth, and in all more is written than the table would take uncompressed."""
    rows = np.zeros((40, 100_000), np.uint8)
    rows[:, :4500] = np.random.default_rng(0).integers(256, size=(40, 4500))
    table = rb.Table(rb.Array((100_000,), "uint8"), 200, compress="lz4", **options(storage, tmp_path / "file"))
    for _ in range(130):
        keys = table.extend(rows)
    assert (table.get(table.keys()).reshape(5, 40, -1) == rows).all() and keys[-1] == 5199
    table.save(tmp_path / "saved")
    assert table.stats()["nbytes"] < 1.2e6 > sum(file.stat().st_size for file in (tmp_path / "saved").rglob("*.npy"))
    assert len(pickle.dumps(table)) < 2.3e6
    if storage != "private" and sys.platform == "linux":
        status = os.stat(tmp_path / "file" if storage == "path" else table._memory.arena.descriptor)
        assert status.st_blocks * 512 < 5e6


def test_a_table_too_large_for_memory_can_be_made_compressed(tmp_path, monkeypatch):
    camera = rb.Array((480, 640, 3), "uint8")
    with pytest.raises(rb.MemoryLimitError, match=r"compress=.*path="):
        rb.Table(camera, 1_000_000)
    tables = [rb.Table(camera, 1_000_000, compress="lz4", **options(each, tmp_path / "file")) for each in STORAGES[:3]]
    noise = np.random.default_rng(0).integers(256, size=(20, *camera.shape), dtype=np.uint8)
    for table in tables:
        assert (table.get(table.add(noise[0])) == noise[0]).all()
    for module in (ring, memory):
        monkeypatch.setattr(module, "available_memory", lambda: 1 << 20)
    for table in tables[:2]:
        with pytest.raises(rb.MemoryLimitError, match="path="):
            table.extend(noise)
        assert table.keys().tolist() == [0] and (table.get(0) == noise[0]).all()


def add_images(table):
    table.extend([image(n) for n in range(20)])


def test_another_process_writes_to_a_shared_table():
    table = rb.Table(IMAGE, 9, compress="zstd", shared=True)
    process = multiprocessing.get_context("spawn").Process(target=add_images, args=(table,))
    process.start()
    process.join()
    assert (table.get(table.keys()) == [image(n) for n in range(11, 20)]).all()


@pytest.mark.parametrize("codec", CODECS)
def test_no_damaged_byte_of_a_file_gives_other_rows(codec, tmp_path):
    """Every byte of the heap and of the records is flipped in turn. Only a few, such as zstd's unused bits, pass."""
    table = rb.Table({"camera": IMAGE}, 3, compress=codec, path=tmp_path / "file")
    keys = table.extend({"camera": (images := np.stack([image(2), image(3), image(4)]))})
    store, refused = table._store, 0
    for array in (store.ring[: store.held_addresses().stop], store._records.reshape(-1)):
        for place in range(len(array)):
            array[place] ^= 0x81
            try:
                assert (table.get(keys).camera == images).all()
            except rb.FormatError as error:
                assert f"{codec} bytes of camera are damaged" in str(error)
                refused += 1
            array[place] ^= 0x81
    assert refused > len(store.held_addresses())


@pytest.mark.parametrize("codec", CODECS)
def test_bytes_never_decode_past_the_size_of_their_field(codec):
    encoded = np.frombuffer(CODECS[codec]().encode(np.zeros(1 << 24, np.uint8)), np.uint8)
    column = compression.CompressedColumn("camera", Slot((100,), np.dtype(np.uint8)), codec)
    tracemalloc.start()
    with pytest.raises(rb.FormatError, match="another size"):
        column.decode(Jagged._unchecked(encoded, np.array([len(encoded)], np.int32)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("name", ["rows.length", "rows.lz4"])
def test_a_damaged_save_is_refused_even_with_fresh_checksums(name, tmp_path):
    table = rb.Table(IMAGE, 3, compress="lz4")
    keys = table.extend([image(2), image(3)])
    table.save(tmp_path)
    described = manifest.read_manifest(tmp_path)
    array = np.load(file := tmp_path / described["data"] / described["arrays"][name]["file"])
    array[1] = np.iinfo(array.dtype).max
    np.save(file, array)
    with pytest.raises(rb.FormatError, match="checksum"):
        rb.load(tmp_path)
    described["arrays"][name]["crc32"] = zlib.crc32(array)
    (tmp_path / "manifest.json").write_text(json.dumps({**described, "crc32": manifest._checksum(described)}))
    with pytest.raises(rb.FormatError, match="damaged"):
        rb.load(tmp_path).get(keys)
    with pytest.raises(rb.FormatError, match=f"{tmp_path.name}: The lz4 bytes .* damaged"):
        summarise(tmp_path)


@pytest.mark.parametrize("codec", CODECS)
def test_a_damaged_file_fails_inspection_and_replaces_no_save(codec, tmp_path, monkeypatch):
    monkeypatch.setattr("rlbuffers.replay.files.saved_rows.CHUNK", 4000)
    file, backup = tmp_path / "file", tmp_path / "backup"
    replay = rb.Replay({"observation": IMAGE, "action": IMAGE}, 12, compress=codec, path=file)
    for _ in range(3):
        replay.note_lost(1)
        replay.add_episode([image(t) for t in range(6)], [image(1)] * 5, np.zeros(5))
    replay.save(backup)
    good = contents(replay.get(replay.keys()))
    assert summarise(file).steps == summarise(backup).steps == len(replay)
    replay._store.ring[replay._store.held_addresses().stop - 50] ^= 1
    for use in (lambda: summarise(file), lambda: replay.save(backup), lambda: rb.load(file, path=tmp_path / "copy")):
        with pytest.raises(rb.FormatError, match="bytes of action are damaged"):
            use()
    assert contents(rb.load(backup).get(replay.keys())) == good


@pytest.mark.parametrize("storage", STORAGES[:3])
@pytest.mark.parametrize("most", [None, 20])
def test_packed_bytes_holds_the_same_rows_with_compression(most, storage, tmp_path):
    """An image alone may take more than `packed_bytes`, which the words fill several times over."""
    schema = {"observation": {"image": IMAGE, "words": rb.Ragged(most, "int64")}, "action": rb.Ragged(most, "int8")}
    twin = rb.Replay(schema, 40, packed_bytes=1000, seed=0)
    replay = rb.Replay(schema, 40, packed_bytes=1000, seed=0, compress="lz4", **options(storage, tmp_path / "file"))
    assert_alike(replay, twin)
    for turn, length in enumerate([3, 9, 60, 2, 30, 25, 5, 8]):
        sizes = [t % 2 if turn in (4, 5) else t % 17 for t in range(length + 1)]
        observations = [{"image": image(turn + t), "words": [t] * size} for t, size in enumerate(sizes)]
        for each in (replay, twin):
            each.add_episode(observations, [[turn] * size for size in sizes[1:]], np.zeros(length))
        assert_alike(replay, twin)
        if turn == 3:
            twin.save(tmp_path / "saved")
            replay = rb.load(tmp_path / "saved", compress="zstd", **options(storage, tmp_path / "second"))
    assert_alike(pickle.loads(pickle.dumps(replay)), copy.deepcopy(twin))
