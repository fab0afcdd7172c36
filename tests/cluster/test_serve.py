"""Served tables against local ones, under pressure, and through crashes."""

import contextlib
import os
import pickle
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rlbuffers as rb
from rlbuffers.cluster.served.messages import RequestId
from rlbuffers.cluster.wire import array_bytes
from tests.cluster.kit import GRAPH, GRAPHS, Growing, PerNode, job, until
from tests.random_schemas import assert_same
from tests.sampling.kit import as_bytes

NUMBER = rb.Array((), "int64")


@contextlib.contextmanager
def serving(table, *arguments, **options):
    client = rb.serve(table, *arguments, **options)
    try:
        yield client
    finally:
        client.shutdown()


def outcome(use, table):
    try:
        result = use(table)
    except rb.RLBuffersError as error:
        return type(error), str(error)
    return result if isinstance(result, int | None) else as_bytes(result)


def crash(client):
    """SIGKILL the table's process, which must be on this node."""
    pid = client._connection.actor.__ray_call__.remote(lambda _: os.getpid())
    os.kill(client._connection.session.ray.get(pid), signal.SIGKILL)


def test_a_served_table_does_what_a_local_one_does(cluster, tmp_path):
    import torch

    schema = {"graph": GRAPH, "tags": rb.Ragged((3,), "int32", overflow="crop"), "reward": rb.Array(())}
    local, env = rb.Table(schema, 400, selector=rb.Prioritized(), seed=0), Growing()
    env.reset(0)
    rows = [{"graph": env.observe(0)["graph"], "tags": [*range(i % 4)], "reward": i} for i in range(300)]
    local.extend(rows[:5], 3)
    with serving(local) as served:
        for use in [
            len,
            lambda table: table.add({**rows[0], "tags": [1, 2, 3, 4]}, 2.5),
            lambda table: table.extend(rows, torch.arange(300.0)),
            lambda table: table.extend(rb.to_torch(table.get(table.keys()[:120]))),
            lambda table: table.extend([]),
            lambda table: table.extend([rows[1], {**rows[0], "reward": "much"}]),
            lambda table: table.extend(rows[:2], [1, np.nan]),
            lambda table: table.update_priorities([[0, 50], [60, 10**9]], [[1, 900], [0, 1]]),
            lambda table: table.update_priorities([70], 5),
            lambda table: table.update_priorities([70, 71], [-1, 2]),
            lambda table: table.update([[70, -1], [71, 70]], reward=torch.tensor([[1, 2], [3, 4]])),
            lambda table: table.update([70], tags=[[1]]),
            lambda table: table.get([70, 71]),
            lambda table: table.sample(0),
            lambda table: table.sample(32),
            lambda table: setattr(table.selector, "beta", 0.9),
            lambda table: table.sample(3, trim=True),
            lambda table: setattr(table, "beta", -1),
            lambda table: setattr(table, "beta", 0.7),
            lambda table: table.sample(8, out=table.sample(8)),
            lambda table: table.sample(8, out=table.sample(8).data),
            lambda table: table.sample(8, out=table.sample(7)),
            lambda table: [rb.to_numpy(drawn) for drawn in table.batches(16, count=5)],
            lambda table: (table.get(99), table.get([[99], [100]], trim=True), table.get([])),
            lambda table: table.keys(),
        ]:
            assert outcome(use, served) == outcome(use, local)
        assert not [name for name in dir(local) if name[0] != "_" and not hasattr(served, name)]
        assert local.stats().items() <= served.stats().items() and served.stats()["crops"] == {"tags": 1}
        with pytest.raises(rb.MissingKey, match="key 3 "):
            served.get([99, 3])
        served.sample(2).weights[:] = 0  # the caller's own, as Ray's arrays are not
        local.sample(2)
        served.save(tmp_path)
        assert as_bytes(rb.load(tmp_path).sample(9)) == as_bytes(pickle.loads(pickle.dumps(local)).sample(9))
        with pytest.raises(rb.ClusterError, match="no checkpoint folder"):
            served.checkpoint()
        with pytest.raises(rb.ConfigError, match="already"):
            rb.serve(local, served.name)
        other, pickled = rb.connect(served.name), pickle.dumps(served)
        assert (served.beta, other.beta, pickle.loads(pickled).beta) == (0.7, 0.4, 0.7)
        with pickle.loads(pickled) as guest:
            assert len(guest) == 400
        with pytest.raises(rb.TableClosed):
            len(guest)
    with pytest.raises(rb.ClusterError, match="is gone"):
        other.sample(1)
    with pytest.raises(rb.ClusterError, match="No table is served"):
        rb.connect(served.name)
    with serving(rb.Table(NUMBER, 4, path=tmp_path / "file"), served.name) as in_file:
        in_file.extend([4, 5])
        assert rb.load(tmp_path / "file").get([0, 1]).tolist() == [4, 5]
        with pytest.raises(rb.ClusterError, match="another has its name"):
            pickle.loads(pickled)


def test_served_tables_take_fields_with_no_maximum(cluster):
    row = {"words": rb.Sequence(rb.Text()), "pairs": rb.Sequence(rb.Ragged((None,), "int64"), 9)}
    rows = [{"words": ["é" * i, ""][: i % 3], "pairs": [[i] * (i % 4)] * (i % 3)} for i in range(12)]
    steps = {"action": rows[:4], "reward": np.ones(4), "terminated": [False] * 4, "truncated": [False] * 4}
    writes = {
        rb.Table: [lambda table: table.extend(rows), lambda table: table.add(rows[4])],
        rb.Replay: [
            lambda replay: replay.add_episode([*rows[:5], None], rows[5:10], np.ones(5), terminated=True),
            lambda replay: replay.extend(
                {"observation": rows[:4], "next_observation": [*rows[1:3], *rows[7:9]], **steps}
            ),
            lambda replay: replay.add(rows[8:10], rows[:2], [0, 0], rows[10:], [False] * 2, [False] * 2),
        ],
    }
    for local in (
        rb.Table(row, 20, seed=0),
        rb.Replay({"observation": row, "action": row}, 20, view=rb.Windows(2, tails="all"), seed=0),
    ):
        first, *others = writes[type(local)]
        first(local)
        with serving(local) as served:
            for write in others:
                assert_same(write(served), write(local))
            assert_same(rb.unpad(served.get(local.keys())), rb.unpad(local.get(local.keys())))
            assert_same(rb.unpad(served.sample(5, trim=True).data), rb.unpad(local.sample(5).data))
            with pytest.raises(rb.ConfigError, match="no maximum"):
                served.sample(2, out=local.sample(2))


@pytest.mark.parametrize(
    "options",
    [
        {"view": rb.Transitions(3), "selector": rb.Prioritized(), "packed_bytes": 1 << 20},
        {"view": rb.Windows(3, burn_in=1), "selector": rb.Epochs()},
    ],
    ids=["transitions", "windows"],
)
@pytest.mark.slow
def test_a_served_replay_does_what_a_local_one_does(cluster, options):
    with rb.SerialSampler(Growing, PerNode(), rb.BatchSpec(24, 6), schema=GRAPHS, seed=0) as sampler:
        rollouts = [sampler.collect().copy() for _ in range(4)]
        local = rb.Replay({name: sampler.schema[name] for name in ("observation", "action")}, 400, seed=1, **options)
    now, after = rollouts[0].samples, rollouts[0].next_observation()
    with serving(local) as served:
        for use in [
            lambda replay: replay.sample(1),
            lambda replay: replay.extend(rollouts[0], np.arange(144).reshape(24, 6)),
            lambda replay: [replay.extend(rollout, 2) for rollout in (rollouts[1], rollouts[3])],
            lambda replay: replay.extend(rollouts[2], np.ones(3)),
            lambda replay: [
                replay.add(
                    now.observation[t],
                    now.action[t],
                    now.reward[t],
                    after[t],
                    now.terminated[t],
                    now.truncated[t],
                    source="a",
                )
                for t in range(5)
            ],
            lambda replay: replay.add_episode(now.observation[:5, 0], now.action[:4, 0], [1, 2, 3, 4], terminated=True),
            lambda replay: replay.cut("a"),
            lambda replay: replay.note_lost(2),
            lambda replay: replay.get(replay.keys()),
            lambda replay: replay.sample(8, out=replay.sample(8)),
            lambda replay: [replay.sample(64) for _ in range(5)],
        ]:
            assert outcome(use, served) == outcome(use, local)
        assert local.stats().items() <= served.stats().items()
        if type(local.selector) is rb.Epochs:  # what was fetched ahead and never seen goes back to its epoch
            while len(served.sample(61).keys) == 61:
                pass
            with contextlib.closing(served.batches(4, prefetch=3)) as batches:
                seen = [*next(batches).keys, *next(batches).keys]
            assert sorted([*seen, *served.sample(400).keys]) == served.keys().tolist()


def test_a_queue_between_jobs_loses_nothing_and_closes(cluster):
    consumer = job("""
        queue, total = rb.connect("queue", timeout=100), []
        try:
            while True:
                total += queue.sample(2, timeout=100).data.tolist()
        except rb.TableClosed:
            print(total == list(range(300)))
    """)
    with serving(rb.Table(NUMBER, 6, selector=rb.Fifo()), "queue") as queue:
        for start in range(0, 300, 5):
            queue.extend(np.arange(start, start + 5))
        queue.close()
        assert consumer.communicate(timeout=100)[0] == "True\n"
        with pytest.raises(rb.TableClosed):
            queue.add(1)


def test_the_rate_limit_holds_up_only_those_that_it_concerns(cluster):
    table = rb.Table(NUMBER, 100, min_size=4, samples_per_insert=2, max_lead=6)
    with ThreadPoolExecutor(2) as threads, serving(table) as served:
        with rb.connect(served.name) as guest:  # whose leaving ends no wait
            assert (guest.min_size, guest.samples_per_insert, guest.max_lead) == (4, 2, 6)
        with pytest.raises(rb.WaitTimeout, match=r"^Timed out after 0.1 s\. The table has 0 rows, but min_size is 4"):
            served.sample(1, timeout=0.1)
        reader = threads.submit(served.sample, 8)
        served.extend([7] * 4)
        assert reader.result(60).data.tolist() == [7] * 8
        served.extend([8] * 6)
        with pytest.raises(rb.WaitTimeout, match=r"^Timed out after 0.1 s\. samples_per_insert is 2"):
            served.add(0, timeout=0.1)

        def interrupt(*_):
            if served.stats()["waiting_writers"]:
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.1)

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            served.add(0)
        until(lambda: not served.stats()["waiting_writers"])

        writer = threads.submit(served.add, 9)
        until(lambda: served.stats()["waiting_writers"])
        assert len(served) == 10 and not writer.done()
        served.sample(2)
        assert writer.result(60) == 10 and 0 not in served.get(served.keys())
        other = rb.connect(served.name)
        blocked = threads.submit(other.extend, [1, 2])
        until(lambda: served.stats()["waiting_writers"])
        with served:
            pass
        assert isinstance(blocked.exception(60), rb.TableClosed)


@pytest.mark.parametrize("width", [100, 10_000], ids=["small batches", "large batches"])
def test_fast_writers_to_a_blocked_table_are_held_to_the_cap_and_drop_nothing(cluster, width):
    writers, each, size = 8, 6, 2 * 8 * width
    table = rb.Table(rb.Array((width,), "int64"), 4, selector=rb.Fifo())
    with ThreadPoolExecutor(writers) as threads, serving(table, max_pending_bytes=int(2.5 * size)) as queue:

        def write(writer):
            for batch in np.arange(2 * each).reshape(each, 2, 1) + 100 * writer:
                queue.extend(batch.repeat(width, 1))

        writing = [threads.submit(write, writer) for writer in range(writers)]
        until(lambda: queue.stats()["waiting_writers"] == writers)
        assert (len(queue), queue.stats()["pending_bytes"]) == (4, 2 * size)
        with pytest.raises(rb.WaitTimeout, match=r"max_pending_bytes is .* The queue is full"):
            queue.add(np.full(width, -1), timeout=0.1)
        rows = np.concatenate([queue.sample(2, timeout=60).data for _ in range(writers * each)])
        assert [future.result(60) for future in writing] == [None] * writers and (rows == rows[:, :1]).all()
        for writer in range(writers):
            assert rows[rows[:, 0] // 100 == writer, 0].tolist() == [100 * writer + i for i in range(2 * each)]
        stats = queue.stats()
        assert (stats["rows"], stats["pending_bytes"], stats["peak_pending_bytes"]) == (0, 0, 2 * size)


def test_a_table_comes_back_from_its_checkpoint_and_applies_a_retried_insert_once(cluster, tmp_path):
    class Heaviest(rb.Prioritized):  # which the restarted process has never heard of
        pass

    def make():
        return rb.Table(NUMBER, 100, selector=Heaviest(alpha=1), seed=0)

    with serving(make(), checkpoint=tmp_path, checkpoint_seconds=3600) as served:

        def insert(rows):
            """The call, as it is repeated when its answer is lost."""
            write, request = served._writes.packed([np.array(rows)], len(rows), None), RequestId(f"writer {rows}", 0)
            return lambda: served._connection.call(
                "write", write, array_bytes(write), None, request_id=request
            ).tolist()

        saved, unsaved = insert([10, 11]), insert([12])
        assert saved() == saved() == [0, 1]
        served.checkpoint()
        assert unsaved() == unsaved() == [2]
        crash(served)
        with pytest.warns(RuntimeWarning, match="gone back to its last checkpoint"):
            assert saved() == [0, 1]
        (key,) = unsaved()
        assert unsaved() == [key] and served.get(served.keys()).tolist() == [10, 11, 12]
        assert key != 2 and served.update_priorities([0, 2], 1e9) == 1  # the lost row's key reaches nothing
        assert served.update_priorities([key], 1e20) == 1 and set(served.sample(9).keys) == {key}
        assert served.stats()["restarts"] == 1
        with pytest.raises(rb.ConfigError, match="Another served table"):
            rb.serve(make(), checkpoint=tmp_path)

    filled = make()
    filled.extend([10, 11, 99])  # as many rows as the checkpoint has
    with pytest.raises(rb.ConfigError, match="left alone"):
        rb.serve(filled, checkpoint=tmp_path)
    with serving(rb.load(tmp_path), checkpoint=tmp_path) as served:
        assert len(served) == 3
    with serving(make(), checkpoint=tmp_path, checkpoint_seconds=0.05) as served:
        assert served.get([0, 1, key]).tolist() == [10, 11, 12]
        served.add(13)
        until(lambda: len(rb.load(tmp_path)) == 4)
        (tmp_path / "manifest.json").write_text("")
        crash(served)
        with pytest.raises(rb.ClusterError, match="cannot come back"):
            len(served)


@pytest.mark.slow
def test_a_writer_goes_on_through_the_loss_of_the_tables_node(cluster, tmp_path):
    node = cluster.add_node(cpus=0)
    table = rb.Table(NUMBER, 10**6)
    with (
        serving(table, node=node.address, checkpoint=tmp_path, checkpoint_seconds=0.02) as served,
        serving(table, node=node.address) as unsaved,
        ThreadPoolExecutor(1) as thread,
        warnings.catch_warnings(record=True, action="always") as warned,
    ):

        def write():
            keys = []
            while not any("gone back" in str(warning.message) for warning in warned):
                keys.append(served.add(len(keys)))
            return [*keys, served.add(len(keys))]

        writing = thread.submit(write)
        until(lambda: len(rb.load(tmp_path)) > 20)
        node.kill()
        keys, kept = writing.result(100), served.keys().tolist()
        rows = served.get(kept).tolist()
        assert [keys[row] for row in rows] == kept and rows == sorted(set(rows))
        assert rows[:20] == list(range(20)) and rows[-2:] == [len(keys) - 2, len(keys) - 1]
        assert served.stats()["restarts"] == 1
        with pytest.raises(rb.ClusterError, match="has no checkpoint"):
            len(unsaved)
        with pytest.raises(rb.ClusterError, match="no live node"):
            rb.serve(table, node=node.address)


@pytest.mark.slow
def test_only_a_detached_table_outlives_its_job(cluster):
    server = job("""
        for name in ("attached", "detached"):
            rb.serve(rb.Table(rb.Array(()), 9), name, detached=name == "detached").add(1)
        import gc; gc.collect()
        assert len(rb.connect("attached")) == 1
    """)
    assert server.wait(100) == 0, server.stderr.read()
    until(lambda: outcome(lambda name: len(rb.connect(name)), "attached") != 1)
    table = rb.connect("detached")
    assert len(table) == 1
    table.shutdown()


def test_a_compressed_replay_is_updated_and_cleared_across_a_crash(cluster, tmp_path):
    schema = {"observation": rb.Array((100,), "int64"), "action": NUMBER}

    def add_episode(first):
        return served.add_episode(np.arange(first, first + 4)[:, None].repeat(100, 1), [first] * 3, [0] * 3)

    with serving(
        rb.Replay(schema, 50, view=rb.Windows(2, tails="all", keys=True), compress="zstd"), checkpoint=tmp_path
    ) as served:
        kept = add_episode(10)
        served.update(kept[:1], action=[11])
        served.checkpoint()
        lost = add_episode(20)
        crash(served)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            new = add_episode(30)
        assert served.update([*lost, -1, new[2]], action=[1, 2, 3, 4, 33]) == 1
        rows = served.get(served.keys())
        assert rows.step_key.tolist() == [[*kept, *new], [*kept[1:], -1, *new[1:], -1]]
        assert rows.action[0].tolist() == [11, 10, 10, 30, 30, 33] and served.compress == {"observation": "zstd"}
        assert rows.next_observation[0, :, -1].tolist() == [11, 12, 13, 31, 32, 33]

        drawn, other = served.sample(4), pickle.loads(pickle.dumps(served))
        other.clear()
        assert len(served) == 0 and add_episode(40).min() > new.max()
        assert not served._was_cleared(served.sample(4).keys) and served._was_cleared(drawn.keys)
        assert other._was_cleared(drawn.keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "view",
    [
        rb.Windows(4, burn_in=1, across_episodes=True, next_observation=False, keys=True),
        rb.Windows(3, tails="all", pad_mode="edge", observation_length=1),
        rb.Hindsight(lambda achieved, goal, _: (achieved == goal) * 1.0),
    ],
    ids=["across", "chunks", "hindsight"],
)
def test_served_views_draw_what_local_ones_do_after_a_restart(view, cluster, tmp_path):
    observation = {"achieved_goal": NUMBER, "desired_goal": NUMBER, "words": rb.Ragged(3, "int64")}
    local = rb.Replay({"observation": observation, "action": NUMBER}, 30, view=view, seed=0)

    def add_episode(replay, number):
        seen = [{"achieved_goal": number + t, "desired_goal": 0, "words": [t] * (t % 4)} for t in range(6)]
        unknown = number % 3 == 0
        return replay.add_episode(seen[: 6 - unknown], np.arange(5), np.zeros(5), successor_unknown=unknown)

    with serving(local, checkpoint=tmp_path) as served:
        for number in range(7):
            assert add_episode(served, number).tolist() == add_episode(local, number).tolist()
        served.checkpoint()
        crash(served)
        for use in [
            lambda table: table.sample(9),
            lambda table: table.sample(9, trim=True),
            lambda table: table.sample(5, out=table.sample(5)),
            lambda table: table.get(table.keys()),
        ]:
            with warnings.catch_warnings(action="ignore"):
                assert as_bytes(use(served)) == as_bytes(use(local))
