"""Saved folders and `path=` files: what comes back, and what damage gets."""

import errno
import gzip
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.replay.files import manifest
from tests.random_schemas import assert_same, random_entry

FORMAT_1 = Path(__file__).parent / "format1"
NUMBER = rb.Array((), "int64")


def sample_replay(**options):
    """Wrapped, with stacks, a graph, text, priorities and an open episode. `format1` holds what this made."""
    observation = {"frames": rb.Array((2, 3), "uint8"), "graph": rb.Graph(rb.Array((2,)), max_nodes=4, max_edges=3)}
    schema = {"observation": observation, "action": rb.Ragged((3,), "int16", pad=-1), "note": rb.Text(8)}
    parts = {"view": rb.Transitions(2, 0.5), "selector": rb.Prioritized(1, 0.5, 0), "frame_stack": 2}
    replay = rb.Replay(schema, 8, packed_bytes=400, seed=5, **parts, **options)
    for t in range(10):
        step(replay, t)
    replay.sample(3)
    return replay


def step(replay, t):
    def observe(t):
        graph = {"nodes": np.full((t % 4 + 1, 2), t), "links": [[0, t % 4]] * (t % 3)}
        return [{"frames": [[t] * 3, [t + 1] * 3], "graph": graph}]

    replay.add(observe(t), [[t] * (t % 4)], [t], observe(t + 1), [t == 6], [False], note=[f"é{t}"], priorities=t + 1)


def check_is_the_sample(replay):
    step(replay, 10)  # its open episode goes on
    data = replay.get(replay.keys())
    assert data.reward.tolist() == [11, 12.5, 14] and data.discount.tolist() == [0.25] * 3
    assert rb.unpad(data.note) == ["é7", "é8", "é9"] and data.first.tolist() == [True, False, False]
    assert data.action.values[:, :3].tolist() == [[7, 7, 7], [-1, -1, -1], [9, -1, -1]]
    assert data.next_observation.frames[:, :, 0].tolist() == [[9, 10], [10, 11], [11, 12]]
    graph = {"nodes": np.full((4, 2), 7, np.float32), "edges": None, "links": np.array([[0, 3]], np.int32)}
    assert_same(rb.unpad(data.observation.graph[0]), graph)
    drawn = replay.sample(8)
    assert drawn.keys.tolist() == [12, 12, 11, 10, 11, 12, 11, 11]
    assert drawn.probabilities.tolist() == [{10: 8, 11: 9, 12: 10}[key] / 27 for key in drawn.keys]


def test_the_sample_itself():
    check_is_the_sample(sample_replay())


def test_a_folder_of_format_1_opens():
    check_is_the_sample(rb.load(FORMAT_1 / "replay"))
    table = rb.load(FORMAT_1 / "table")
    assert sorted(table.sample(9).data.tolist()) == [20, 40, 50]  # the rest of its epoch
    assert table.get(table.keys()).tolist() == [20, 30, 40, 50, 60]


def test_a_file_of_format_1_opens(tmp_path):
    (tmp_path / "file").write_bytes(gzip.decompress((FORMAT_1 / "replay.rlbuffers.gz").read_bytes()))
    check_is_the_sample(rb.load(tmp_path / "file"))


def test_a_new_process_draws_the_same(tmp_path):
    replay = sample_replay()
    replay.update_priorities(replay.keys(), [0.1, 0.2, 0.3, 0.4][: len(replay.keys())])
    replay.save(tmp_path)
    code = "import rlbuffers as rb; r = rb.load('.'); print([r.sample(5).weights.tolist() for _ in range(10)])"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == str([replay.sample(5).weights.tolist() for _ in range(10)]), result.stderr


def test_loading_cuts_nothing_and_joins_nothing(tmp_path):
    replay = rb.Replay({"observation": NUMBER, "action": NUMBER}, 20, view=rb.Episodes())
    for t in range(3):
        replay.add([t], [0], [0], [t + 1], [False], [False])
    replay.save(tmp_path)
    for start, lengths in ((0, [3, 5]), (3, [5])):
        loaded = rb.load(tmp_path)
        for t in range(start, 5):
            loaded.add([t], [0], [0], [t + 1], [False], [t == 4])
        assert loaded.get(loaded.keys()).mask.sum(axis=0).tolist() == lengths


def test_loading_takes_wider_maxima_and_other_options(tmp_path):
    replay = sample_replay()
    replay.save(tmp_path / "saved")
    graph = rb.Graph(rb.Array((2,)), max_nodes=40, max_edges=30)
    observation = {"graph": graph, "frames": rb.Array((2, 3), "uint8")}
    wider = {"note": rb.Text(80), "action": rb.Ragged((9,), "int16", pad=-1), "observation": observation}
    check_is_the_sample(rb.load(tmp_path / "saved", schema=wider, packed_bytes=None, path=tmp_path / "file"))
    with pytest.raises(rb.ConfigError, match="exists"):
        rb.load(tmp_path / "saved", path=tmp_path / "file")
    other = rb.load(tmp_path / "saved", view=rb.Windows(3), selector=rb.Uniform(), capacity=100)
    assert other.sample(1).data.reward.tolist() == [[7], [8], [9]]
    with pytest.raises(rb.SchemaError, match=r"action: .*max_shape"):
        rb.load(tmp_path / "saved", schema={**wider, "action": rb.Ragged((1,), "int16")}, path=tmp_path / "half")
    assert not (tmp_path / "half").exists()
    for options in ({"capacity": 7}, {"packed_bytes": 150}, {"frame_stack": None}, {"colour": 1}):
        with pytest.raises(rb.ConfigError, match=next(iter(options))):
            rb.load(tmp_path / "saved", **options)


@pytest.mark.parametrize("count", [0, 6])
def test_an_empty_and_an_exactly_full_ring_return(count, tmp_path):
    table = rb.Table({"r": rb.Ragged(2, "int8"), "none": rb.Array((0,))}, 6)
    table.extend([{"r": [i], "none": []} for i in range(count)])
    table.save(tmp_path)
    loaded = rb.load(tmp_path)
    assert loaded.get(loaded.keys()).r.values[:, 0].tolist() == list(range(count))


def test_saving_and_loading_take_bounded_memory(tmp_path):
    code = """if True:
        import numpy as np, resource, rlbuffers as rb
        table = rb.Table(rb.Array((1 << 17,), "int64"), 400)
        for i in range(400):
            table.add(np.full(1 << 17, i))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        table.save(".")
        table.close()
        table = rb.load(".")
        assert all((table.get(i) == i).all() for i in range(400))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and int(result.stdout) < 100 << 10, result.stderr  # KiB, beside 400 MiB of rows


@pytest.mark.parametrize("seed", range(150))
def test_damage_is_named_or_harmless(seed, tmp_path):
    rng, folder = np.random.default_rng(seed), shutil.copytree(FORMAT_1 / "replay", tmp_path / "copy")
    file = folder / "manifest.json" if seed % 2 else rng.choice(sorted(folder.glob("*/*")))
    data = bytearray(file.read_bytes())
    place = rng.integers(len(data))
    data[place:] = [b"", bytes([data[place] ^ 1 << rng.integers(8)]) + data[place + 1 :], data[place:] + b"0"][seed % 3]
    file.write_bytes(data)
    if seed % 25 == 0:
        file.unlink()
    try:
        replay = rb.load(folder)
    except rb.FormatError as error:
        assert file.name in str(error)
    else:
        check_is_the_sample(replay)


def rewritten(tmp_path, change):
    """The sample as another program might write it: changed, with a checksum that holds."""
    folder = shutil.copytree(FORMAT_1 / "replay", tmp_path / "copy")
    data = manifest.read_manifest(folder)
    change(data)
    (folder / "manifest.json").write_text(json.dumps({**data, "crc32": manifest._checksum(data)}))
    return folder


@pytest.mark.parametrize("seed", range(150))
def test_a_malformed_manifest_gets_only_the_librarys_errors(seed, tmp_path):
    rng = random.Random(seed)

    def change(data):
        node, key = random_entry(data, rng, 0.9)
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice([None, -1, 0, 3, 2**70, 1.5, "x", "../manifest.json", [], {}, True])

    try:
        replay = rb.load(rewritten(tmp_path, change))
        assert len(replay.get(replay.keys()).reward) <= len(replay) <= 8
    except rb.RLBuffersError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda data: data.update(version=3), rb.FormatError, r"manifest.json has format version 3.*Upgrade"),
        (lambda data: data.update(data=".."), rb.FormatError, "manifest.json"),
        (lambda data: data["settings"].update(packed_bytes=10**14), rb.MemoryLimitError, "path="),
        (lambda data: data.update(filler=" " * manifest.MAX_MANIFEST), rb.FormatError, "limit of 16 MiB"),
    ],
)
def test_what_cannot_be_opened_says_why(change, error, message, tmp_path):
    with pytest.raises(error, match=message):
        rb.load(rewritten(tmp_path, change))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_again_reads_the_same(encoding, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "replay", tmp_path / "copy")
    text = json.dumps(json.loads((folder / "manifest.json").read_text()), indent=4, ensure_ascii=False)
    (folder / "manifest.json").write_text(text, encoding=encoding, newline="\r\n")
    check_is_the_sample(rb.load(folder))


def test_a_save_that_runs_out_of_room_leaves_the_earlier_one(tmp_path):
    sample_replay().save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before, large = sorted(tmp_path.rglob("*")), rb.Table(NUMBER, 9999)
    large.extend(np.arange(9999))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(rb.StorageError, match="earlier save there is unchanged"):
            large.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.rglob("*")) == before
    check_is_the_sample(rb.load(tmp_path))
    large.save(tmp_path)
    assert len(rb.load(tmp_path)) == 9999 and len(list(tmp_path.iterdir())) == 3


def test_other_peoples_files_are_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(rb.ConfigError, match="another folder"):
        rb.Table(NUMBER, 3).save(tmp_path)
    with pytest.raises(rb.FormatError, match="left alone"):
        rb.Table(NUMBER, 3, path=tmp_path / "manifest.json")
    assert (tmp_path / "manifest.json").read_text() == '{"name": "an app"}'


def test_a_file_reopens_after_a_kill_but_not_as_another_table(tmp_path):
    code = "import os, rlbuffers as rb; rb.Table(rb.Array((), 'int64'), 3, path='t').extend([1, 2, 3, 4]); os.abort()"
    subprocess.run([sys.executable, "-c", code.replace("os.abort()", "os.kill(os.getpid(), 9)")], cwd=tmp_path)
    for table in (rb.Table(NUMBER, 3, path=tmp_path / "t"), rb.load(tmp_path / "t")):
        assert table.get(table.keys()).tolist() == [2, 3, 4]
    for other in ({"schema": rb.Array((), "float64")}, {"capacity": 4}, {"selector": rb.Prioritized()}):
        with pytest.raises(rb.ConfigError, match=f"whose {next(iter(other))} is"):
            rb.Table(**{"schema": NUMBER, "capacity": 3, **other}, path=tmp_path / "t")
    for size in (66_000, 100, 18):
        os.truncate(tmp_path / "t", (tmp_path / "t").stat().st_size - 1 if size > 100 else size)
        with pytest.raises(rb.FormatError, match="truncated"):
            rb.load(tmp_path / "t")


@pytest.mark.filterwarnings("ignore:.*will grow to")
def test_a_file_may_exceed_memory_and_a_full_disk_is_an_error(tmp_path, monkeypatch):
    table = rb.Table(rb.Array((1 << 20,), "uint8"), 1 << 19, path=tmp_path / "t")  # 512 GiB
    table.add(np.full(1 << 20, 7, np.uint8))

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(rb.StorageError, match="No space"):
        table.extend(np.zeros((20, 1 << 20), np.uint8))
    assert len(table) == 1 and (table.sample(2).data == 7).all()
    (tmp_path / "t").unlink()
