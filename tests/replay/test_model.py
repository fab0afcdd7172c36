"""Seeded runs of random operations, through many wraps, with the table held against `model` after each.

RLBUFFERS_MODEL_SEEDS=20 gives each case that many seeds, for a longer search.
"""

import contextlib
import itertools
import os
import zlib

import numpy as np
import pytest
from gymnasium import spaces

import rlbuffers as rb
from tests.random_schemas import random_schema, random_value
from tests.replay import model

SEEDS = range(int(os.environ.get("RLBUFFERS_MODEL_SEEDS", "1")))
SELECTORS = ("uniform", "distinct", "stratified", "epochs", "prioritized")
STORAGES = ("private", "shared", "path", "compressed", "packed", "roomy")  # "roomy" is packed, and never short of room
VIEWS = (
    model.Transitions(),
    model.Transitions(n_step=3),
    model.Windows(3),
    model.Windows(2, burn_in=2, stride=2),
    model.Windows(4, burn_in=1, stride=3, pad=True),
    model.WholeEpisodes(),
)
MORE_VIEWS = (
    model.Windows(4, burn_in=1, stride=3, tails="all", pad_mode="edge", keys=True),
    model.Windows(3, burn_in=1, tails="all", pad_mode="edge", next_observation=False, observation_length=1),
    model.Windows(4, across_episodes=True),
    model.Windows(3, burn_in=3, stride=2, across_episodes=True, next_observation=False, keys=True),
    model.Windows(5, burn_in=2, stride=3, tails="all", across_episodes=True, observation_length=2),
    model.Hindsight(),
    model.Hindsight(strategy="episode"),
    model.Hindsight(strategy="final"),
)
ID, IMAGE = rb.Array((), "int64"), rb.Array((3, 2), "uint8")


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


class Run:
    """The operations that tables and replays share. A subclass gives `drawable`, `check_data`, `check`, the path of
    an array to have `compressed`, and what `rewrite` and `clear` do to its model."""

    def __init__(self, rng, stack, folder, selector, storage, schema, capacity):
        self.rng, self.stack, self.folder, self.storage = rng, stack, folder, storage
        self.schema, self.capacity, self.selection = schema, capacity, model.Selection(selector)
        self.names, self.all_keys, self.drawn_keys = itertools.count(), set(), []
        self.has_priorities = False
        self.room = capacity // 4 + 2 if storage == "packed" else capacity + 2  # in rows of the largest size

    def options(self):
        if self.storage in ("packed", "roomy"):
            return {"packed_bytes": self.room * model.padded_bytes(self.schema)}
        if self.storage == "path":
            self.file = self.folder / f"table{next(self.names)}"
            return {"path": self.file}
        if self.storage == "compressed":
            return {"compress": {self.compressed: str(self.rng.choice(["lz4", "zstd"]))}}
        return {"shared": self.storage == "shared"}

    def loaded(self, source, **options):
        return self.stack.enter_context(rb.load(source, **options))

    def least_held(self):
        return min(self.capacity, self.room - 2)  # a packed ring may waste the end of its budget

    def play(self, operations, count):
        names, shares = zip(*operations.items(), strict=True)
        for name in self.rng.choice(names, count, p=np.divide(shares, sum(shares))):
            print(name, end=" ")  # shown if the test fails
            getattr(self, name)()
            self.check()
        self.read()

    def priorities(self, *shape):
        kind = self.rng.integers(0 if self.has_priorities else 1, 4)
        if kind == 0:
            return None
        # Now and then the highest so far, or 0.
        values = (
            self.rng.choice([0, 0.25, 1, 1, self.selection.highest + 1], shape) * self.rng.integers(1, 5, shape) / 4
        )
        return float(values.flat[0]) if kind == 1 else values.tolist() if kind == 2 else values

    def note(self, keys, priorities, shape):
        assert keys.shape == shape and keys.dtype == np.int64
        fresh = set(keys.ravel().tolist())
        assert len(fresh) == keys.size and not fresh & self.all_keys
        self.all_keys, self.has_priorities = self.all_keys | fresh, True
        self.selection.set(keys, priorities)

    def draw(self):
        drawable, name = self.drawable(), self.selection.name
        if not drawable or (name == "distinct" and self.rng.random() < 0.2):
            with pytest.raises(rb.NotEnoughData):
                self.table.sample(len(drawable) + 1)
            return
        n = int(
            self.rng.integers(1, 1 + (8 if name in ("uniform", "epochs", "prioritized") else min(8, len(drawable))))
        )
        self.check_draw(self.table.sample(n), n)

    def check_draw(self, drawn, n):
        self.selection.check(drawn, n, self.drawable())
        self.check_data(drawn.data, drawn.keys.tolist())
        self.drawn_keys = self.drawn_keys[-12:] + drawn.keys.tolist()

    def read(self):
        drawable = self.drawable()
        if drawable:
            self.check_data(self.table.get(self.table.keys()), self.table.keys().tolist())
        if gone := sorted(self.all_keys - self.held()):
            with pytest.raises(rb.MissingKey):
                self.table.get([*drawable[:1], gone[-1]])

    def rewrite(self):
        """`update`, with keys that repeat, are gone or are -1."""
        held = self.held()
        keys = self.rng.choice([-1, *held, *sorted(self.all_keys - held)[-4:]], (2, 3))
        values = self.rng.random((2, 3, 2), np.float32)
        assert self.table.update(keys, action=values) == sum(key in held for key in keys.flat)
        for key, value in zip(keys.ravel().tolist(), values.reshape(-1, 2), strict=True):
            if key in held:
                self.fields_of(key)["action"] = value

    def clear(self):
        self.table.clear()
        self.selection.highest, self.drawn_keys, self.has_priorities = 0.0, [], False

    def update(self):
        """Late, so that some of the keys are gone, and with repeats."""
        if not self.drawn_keys:
            return
        keys, drawable, held = self.rng.choice(self.drawn_keys, 6), self.drawable(), self.held()
        values = self.selection.highest * self.rng.integers(5, size=6) / 4
        if keys[-1] in drawable:
            values[-1] = self.selection.highest + self.rng.integers(2)
        count = self.table.update_priorities(keys, values[:, None] if self.rng.integers(2) else values)
        assert sum(key in drawable for key in keys) <= count <= sum(key in held for key in keys)
        self.selection.set(keys, values)

    def refuse_update(self):
        if keys := self.drawable()[:2]:
            with pytest.raises(rb.RLBuffersError):
                self.table.update_priorities(keys, [1e9, self.rng.choice([np.nan, np.inf, -1])][-len(keys) :])

    def change_beta(self):
        if self.selection.name == "prioritized":
            self.table.selector.beta = self.selection.beta = float(self.rng.choice([0, 0.3, 1]))

    def reload(self):
        """Go on with a copy from a file, which must draw what the original would have."""
        original = self.table
        folder = self.folder / f"saved{next(self.names)}"
        self.table.save(folder)
        options = {} if self.storage in ("packed", "roomy") else self.options()
        self.table = self.loaded(folder, **options)
        for _ in range(3):
            if n := min(3, len(self.drawable())):
                drawn = self.table.sample(n)
                model.assert_equal_batches(drawn, original.sample(n))
                self.check_draw(drawn, n)
        original.close()

    def reopen(self):
        if self.storage == "path":
            self.table.close()
            self.table = self.loaded(self.file)
            if self.selection.name == "prioritized":
                self.table.selector.beta = self.selection.beta  # a change to it is the handle's, not the file's


SHARED_OPERATIONS = {"draw": 14, "update": 5, "read": 2, "refuse_update": 1, "change_beta": 1, "reload": 1, "reopen": 1}
SHARED_OPERATIONS |= {"rewrite": 2, "clear": 0.3}


class TableRun(Run):
    compressed = "image"

    def __init__(self, rng, stack, folder, selector, storage):
        schema = {"id": ID, "value": random_schema(rng), "tail": rb.Ragged((40,), "int16", pad=-1)}
        schema |= {"action": rb.Array((2,)), "image": IMAGE}
        super().__init__(rng, stack, folder, selector, storage, schema, int(rng.choice([1, 2, 8, 9, 23, 65])))
        if storage == "packed":
            self.room += 1
        self.rows = {}  # by key, oldest first
        table = rb.Table(schema, self.capacity, selector=self.selection.selector(), seed=0, **self.options())
        self.table = stack.enter_context(table)

    def drawable(self):
        return list(self.rows)

    def held(self):
        return set(self.rows)

    def fields_of(self, key):
        return self.rows[key]

    def clear(self):
        super().clear()
        self.rows = {}

    def new_rows(self, count):
        return [{**random_value(self.schema, self.rng), "id": next(self.names)} for _ in range(count)]

    def write(self):
        most = self.least_held() - len(self.rows) if self.selection.name == "fifo" else self.least_held()
        if self.selection.name != "fifo" and self.rng.random() < 0.1:
            most = self.capacity + 5  # of more rows than fit, the last stay
        if most < 1:
            return
        rows = self.new_rows(int(self.rng.integers(1, most + 1)))
        given, priorities = rows, self.priorities(len(rows))
        if self.rng.integers(2):
            given = rb.allocate(self.schema, len(rows))
            given[:] = rows
            given = rb.to_torch(given) if self.rng.integers(2) else given
        keys = self.table.extend(given, priorities)
        self.note(keys, priorities, (len(rows),))
        self.rows.update(zip(keys.tolist(), rows, strict=True))
        if self.storage == "packed":
            assert len(self.table) >= min(len(self.rows), self.least_held())
        self.rows = dict(list(self.rows.items())[-(len(self.table) if self.storage == "packed" else self.capacity) :])

    def refuse_write(self):
        if self.selection.name == "fifo" and len(self.rows) + 2 > self.least_held():
            return
        rows, priorities = self.new_rows(2), [1e9, 1]
        if self.rng.integers(2):
            rows[1]["tail"] = np.zeros(41, "int16")
        else:
            priorities[1] = np.nan
        with pytest.raises(rb.RLBuffersError):
            self.table.extend(rows, priorities)

    def check_draw(self, drawn, n):
        super().check_draw(drawn, n)
        if self.selection.name == "fifo":
            self.rows = dict(list(self.rows.items())[n:])

    def check_data(self, data, keys):
        model.assert_rows(data, self.schema, [self.rows[key] for key in keys])

    def check(self):
        assert self.table.keys().tolist() == list(self.rows)
        assert len(self.table) == self.table.stats()["rows"] == len(self.rows) <= self.capacity


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("selector", [*SELECTORS, "fifo"])
def test_table(rng, stack, tmp_path, selector, storage, seed):
    run = TableRun(rng, stack, tmp_path, selector, storage)
    run.play({"write": 8, "refuse_write": 1, **SHARED_OPERATIONS}, 50)


class World:
    """What all the environments of one run look like. Frames are stacked along `axis`, alone or under `field`."""

    def __init__(self, rng, frames=None, axis=0, field=None):
        self.frames, self.axis, self.field = frames, axis, field
        observation = {"id": ID, "value": random_schema(rng, 2), "tail": rb.Ragged((40,), "int16", pad=-1)}
        observation |= {"goal": ID, "image": IMAGE}
        if frames:
            stack = rb.Array((frames, 2) if axis == 0 else (2, frames), "int32")
            observation = {**observation, field: stack} if field else stack
        self.schema = {
            "observation": observation,
            "action": rb.Array((2,), "float32"),
            "reward": rb.Array((), str(rng.choice(["float32", "float64"]))),
            "env_info": {"note": random_schema(rng, 1)},
            "policy_info": {},
            "state": None,
        }
        self.options = {"frame_stack": frames, "stack_axis": axis, "stack_field": field} if frames else {}

    def is_padded(self, observation):
        if not self.frames:
            return True
        frames = np.moveaxis(observation[self.field] if self.field else observation, self.axis, 0)
        return not frames[:-1].any() or (frames == frames[-1]).all()


class Env:
    """Random values in episodes of random length. No two observations are equal."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, world, seed):
        self.world, self.rng = world, np.random.default_rng(seed)
        self.reset()

    def frame(self):
        return self.rng.integers(1, 2**31, 2, np.int32)

    def reset(self, seed=None):
        self.left = int(self.rng.choice([1, 1, 2, 3, 4, 5, 6, 7, 9, 12, 30]))
        first, count = self.frame(), (self.world.frames or 1) - 1
        before = [[0 * first] * count, [first] * count, [self.frame() for _ in range(count)]][self.rng.integers(3)]
        self.frames = [*before, first]
        return self.observe(), {}

    def observe(self):
        world, stack = self.world, np.stack(self.frames, self.world.axis)
        if world.frames and not world.field:
            self.observation = stack
        else:
            self.observation = {**random_value(world.schema["observation"], self.rng), "id": int(self.frames[-1][0])}
            self.observation["goal"] = -int(self.frames[-1][1])
            self.observation.update({world.field: stack} if world.field else {})
        return self.observation

    def step(self, action):
        self.frames, self.left = [*self.frames[1:], self.frame()], self.left - 1
        ending = [(True, False), (False, True), (True, True)][self.rng.integers(3)] if not self.left else (False, False)
        info = random_value(self.world.schema["env_info"], self.rng)
        return self.observe(), int(self.rng.integers(-8, 9)), *ending, info

    def advance(self):
        before, action = self.observation, self.rng.random(2, np.float32)
        after, reward, terminated, truncated, info = self.step(action)
        if terminated or truncated:
            self.reset()
        fields = {"action": action, "reward": reward, "env_info": info}
        return model.Step(before, after, fields, terminated, truncated)


def columns(steps):
    named = ("observation", "next_observation", "terminated", "truncated")
    rows = [{**step.fields, **{name: getattr(step, name) for name in named}} for step in steps]
    return {name: [row[name] for row in rows] for name in rows[0]}


class ReplayRun(Run):
    """Beside the replay under test runs a `witness` that draws single steps, and so shows exactly which are held."""

    def __init__(self, rng, stack, folder, selector, storage, view, world, widths=(3, 1), capacity=None):
        capacity = capacity or int(rng.choice([23, 32, 41])) + 4 * (world.frames or 0)
        super().__init__(rng, stack, folder, selector, storage, world.schema, capacity)
        self.compressed = f"observation.{world.field or 'image'}" if world.field or not world.frames else "observation"
        if storage == "packed":
            self.room = capacity // 2
        self.view, self.world, self.model = view, world, model.Episodes(capacity, world.frames or 1, self.least_held())
        options = {**world.options, **self.options()}
        table = rb.Replay(
            self.schema, capacity, view=view.view(), selector=self.selection.selector(), seed=0, **options
        )
        self.table = stack.enter_context(table)
        options = {**options, "path": None, "view": rb.Windows(1, next_observation=False)}
        self.witness, self.steps = rb.Replay(self.schema, capacity, **options), {}
        self.vectors = {source: self.envs(B) for source, B in zip([None, "other"], widths, strict=False)}
        self.single, self.samplers, self.witness_keys = self.envs(1)[0], [], {}
        self.check()

    def loaded(self, source, **options):
        has_function = isinstance(self.view, model.Hindsight)
        return super().loaded(source, **options, **({"view": self.view.view()} if has_function else {}))

    def fields_of(self, key):
        return self.steps[key].fields

    def clear(self):
        super().clear()
        self.witness.clear()
        self.model.clear()

    def envs(self, count):
        return [Env(self.world, seed) for seed in self.rng.integers(2**32, size=count)]

    def add_sampler(self, kind, T, B, **options):
        schema = {name: self.schema[name] for name in ("observation", "action", "env_info")}
        makers = [lambda env=env: env for env in self.envs(B)]
        sampler = kind(makers, None, rb.BatchSpec(T, B), schema=schema, seed=0, **options)
        self.samplers.append(self.stack.enter_context(sampler))

    def written(self, source, steps, write, shape):
        """Do a write of `steps` [T][B] to both replays and the model."""
        priorities = self.priorities(*shape)
        keys = write(self.table, priorities)
        self.note(keys, priorities, shape)
        self.witness_keys.update(zip(write(self.witness, None).ravel().tolist(), keys.ravel().tolist(), strict=True))
        for step, key in zip(itertools.chain(*steps), keys.ravel().tolist(), strict=True):
            step.key, self.steps[key] = key, step
        for row in steps:
            self.model.write(source, row, self.world.is_padded)

    def pick_vector(self):
        return list(self.vectors.items())[self.rng.integers(len(self.vectors))]

    def vector_steps(self):
        source, envs = self.pick_vector()
        for _ in range(self.rng.integers(1, 5)):
            self.vector_step(source, envs)

    def vector_step(self, source, envs):
        steps, flags = [env.advance() for env in envs], {}
        if self.rng.random() < 0.1:
            flags["first"] = self.rng.random(len(envs)) < 0.5
            for step, first in zip(steps, flags["first"], strict=True):
                step.first = first
        if self.rng.random() < 0.1:
            flags["successor_unknown"] = self.lose_successors(steps, 0.5)
        given = {**columns(steps), **flags, "source": source}
        self.written(source, [steps], lambda replay, p: replay.add(**given, priorities=p), (len(envs),))

    def lose_successors(self, steps, chance):
        unknown = self.rng.random(len(steps)) < chance
        for step in itertools.compress(steps, unknown):
            step.successor_unknown = True
            if not step.terminated:
                step.next_observation = self.envs(1)[0].observation  # which no draw may show
        return unknown

    def rows(self):
        """Consecutive steps of one stream, sometimes with a reset in between that no flag tells of."""
        steps = []
        for _ in range(self.rng.integers(1, 7)):
            if self.rng.random() < 0.1:
                self.single.reset()
            steps.append(self.single.advance())
        unknown = self.lose_successors(steps, 0.15)

        def write(replay, priorities):
            return replay.extend(columns(steps), priorities=priorities, source="rows", successor_unknown=unknown)

        self.written("rows", [[step] for step in steps], write, (len(steps),))

    def episode(self):
        env = self.envs(1)[0]
        env.left = min(env.left, 9)
        steps = [env.advance() for _ in range(env.left)]
        given = columns(steps)
        observations = [*given["observation"], steps[-1].next_observation]
        rest = {"terminated": steps[-1].terminated, "truncated": steps[-1].truncated, "env_info": given["env_info"]}
        if not steps[-1].terminated and self.lose_successors(steps[-1:], 0.5).any():
            observations, rest["successor_unknown"] = observations[:-1], True

        def write(replay, priorities):
            return replay.add_episode(observations, given["action"], given["reward"], priorities=priorities, **rest)

        self.written("episodes", [[step] for step in steps], write, (len(steps),))

    def rollout(self):
        sampler, accident = self.samplers[self.rng.integers(len(self.samplers))], self.rng.integers(8)
        if accident == 0:
            sampler.collect()  # which the replay never gets
        if accident == 1:
            sampler.reset()
        rollout = sampler.collect()
        if accident == 0:
            self.model.cut(rollout.source)
        steps = [
            [self.step_of(row, after) for row, after in zip(*pair, strict=True)]
            for pair in zip(rb.unpad(rollout.samples), self.unpadded(rollout.next_observation()), strict=True)
        ]
        shape = rollout.samples.reward.shape
        self.written(rollout.source, steps, lambda replay, p: replay.extend(rollout, priorities=p), shape)

    @staticmethod
    def unpadded(batch):
        return batch.copy() if isinstance(batch, np.ndarray) else rb.unpad(batch)

    @staticmethod
    def step_of(row, after):
        fields = {name: row[name] for name in ("action", "reward", "env_info")}
        return model.Step(row["observation"], after, fields, row["terminated"], row["truncated"], row["first"])

    def forced_reset(self):
        envs = self.pick_vector()[1]
        envs[self.rng.integers(len(envs))].reset()

    def cut(self):
        sources = ["rows"] if self.rng.integers(3) else []
        for target in (self.table, self.witness, self.model):
            target.cut(*sources)

    def refuse_write(self):
        """Steps of other episodes, which would cut the open ones if any part of the write were done."""
        source, envs = self.pick_vector()
        given, priorities = columns([env.advance() for env in self.envs(len(envs))]), np.full(len(envs), 1e9)
        fault = self.rng.integers(3 if self.world.frames else 2)
        if fault == 0:
            priorities[-1] = -1
        elif fault == 1:
            given["action"][-1] = np.zeros(3, np.float32)
        elif self.world.frames > 1:
            given["next_observation"][-1] = self.envs(1)[0].observation  # not the last stack shifted
        else:
            return
        with pytest.raises(rb.RLBuffersError):
            self.table.add(**given, source=source, priorities=priorities)

    def reload(self):
        super().reload()
        if self.storage == "packed":  # a load may lay the rows out afresh, and so evict at other moments
            self.witness.save(folder := self.folder / f"saved{next(self.names)}")
            self.witness = rb.load(folder)

    def drawable(self):
        return list(self.places)

    def held(self):
        return self.held_keys

    def check_data(self, data, keys):
        self.view.check(data, self.schema, [self.places[key] for key in keys], self.held_keys)

    def check(self):
        self.held_keys = {self.witness_keys[key] for key in self.witness.keys().tolist()}
        must, may = self.model.bounds()
        assert not must - self.held_keys and not self.held_keys - may
        holding = self.model.holding(self.held_keys, self.view.next_observation, self.view.across_episodes)
        self.places = {
            episode.steps[start].key: (episode, start)
            for episode, oldest in holding
            for start in self.view.starts(episode, oldest)
        }
        assert sorted(self.table.keys().tolist()) == sorted(self.places)
        written = {
            step.key: write
            for each in self.model.episodes
            for step, write in zip(each.steps, each.writes[1:], strict=True)
        }
        writes = [written[key] for key in self.table.keys().tolist()]
        assert writes == sorted(writes)  # oldest first
        stats = self.table.stats()
        assert (stats["rows"], stats["episodes"]) == (
            len(self.held_keys),
            len(list(self.model.holding(self.held_keys))),
        )
        if not self.model.open:  # a step of an open episode may yet come within reach
            reach = [(id(episode), self.view.reach(episode, start)) for episode, start in self.places.values()]
            drawn, touched = ({(episode, t) for episode, both in reach for t in both[i]} for i in (0, 1))
            assert len(drawn) <= stats["rows"] - stats["unreachable"] <= len(touched)

    def play(self, operations, count):
        while self.model.least_slots[-1] < 4 * self.capacity:
            super().play(operations, count)
        for target in (self.table, self.witness, self.model):
            target.cut()
        self.check()
        self.read()


WRITES = {"vector_steps": 10, "rows": 4, "episode": 2, "forced_reset": 2, "cut": 1, "refuse_write": 1}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("view", VIEWS, ids=repr)
def test_every_view_with_every_selector(rng, stack, tmp_path, view, selector, seed):
    storage = STORAGES[(VIEWS.index(view) + SELECTORS.index(selector) + seed) % len(STORAGES)]
    run = ReplayRun(rng, stack, tmp_path, selector, storage, view, World(rng))
    run.play({**WRITES, **SHARED_OPERATIONS}, 20)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("kernels", "setting"),
    [
        ("native", "stacks"),
        ("twins", "short ring"),
        *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [("native", "short ring"), ("twins", "stacks")]),
    ],
    indirect=["kernels"],
)
@pytest.mark.parametrize("view", MORE_VIEWS, ids=repr)
@pytest.mark.filterwarnings("ignore:capacity is")
def test_windows_of_every_form_and_hindsight(rng, stack, tmp_path, view, setting, kernels, seed):
    storage = "private" if setting == "short ring" else STORAGES[(MORE_VIEWS.index(view) + seed) % len(STORAGES)]
    world, capacity = (
        World(rng, 3, 0, "screen") if setting == "stacks" else World(rng),
        9 if setting == "short ring" else None,
    )
    run = ReplayRun(rng, stack, tmp_path, str(rng.choice(SELECTORS)), storage, view, world, capacity=capacity)
    run.add_sampler(rb.SerialSampler, 3, 2)
    run.play({**WRITES, "rollout": 3, **SHARED_OPERATIONS}, 25)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40 * len(SEEDS)))
@pytest.mark.filterwarnings("ignore:capacity is")
def test_any_combination_of_a_windows_arguments(rng, stack, tmp_path, kernels, seed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    length, switches = (
        pick(1, 2, 3, 6),
        {name: pick(False, True) for name in ("across_episodes", "next_observation", "keys")},
    )
    forms = pick(False, True), pick("none", "all"), pick("zeros", "edge")
    view = model.Windows(length, pick(0, 1, 4), pick(1, 2, 5), *forms, observation_length=pick(None, 0, 1), **switches)
    world = World(rng, *pick((), (3, -1, "screen")))
    run = ReplayRun(rng, stack, tmp_path, pick(*SELECTORS), pick(*STORAGES), view, world)
    run.add_sampler(rb.SerialSampler, 3, 2)
    run.play({**WRITES, "rollout": 3, **SHARED_OPERATIONS}, 40)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stacking", [(4, 0, None), (3, -1, "screen"), (2, 0, "screen")], ids=repr)
@pytest.mark.parametrize("view", VIEWS[1::2], ids=repr)
def test_frame_stacks(rng, stack, tmp_path, view, stacking, seed):
    storage = str(rng.choice(STORAGES if stacking[2] else STORAGES[:4]))
    run = ReplayRun(rng, stack, tmp_path, str(rng.choice(SELECTORS)), storage, view, World(rng, *stacking))
    run.add_sampler(rb.SerialSampler, 3, 2)
    run.play({**WRITES, "rollout": 6, **SHARED_OPERATIONS}, 20)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("view", VIEWS, ids=repr)
def test_rollouts_from_several_samplers(rng, stack, tmp_path, view, seed):
    storage = STORAGES[(VIEWS.index(view) + seed) % len(STORAGES)]
    run = ReplayRun(rng, stack, tmp_path, "prioritized", storage, view, World(rng), capacity=53)
    run.add_sampler(rb.CpuSampler, 4, 3, workers=2, start_method="fork")
    run.add_sampler(rb.SerialSampler, 1, 2)
    run.add_sampler(rb.SerialSampler, 5, 1, stagger=4)
    run.play({"rollout": 16, "vector_steps": 2, "cut": 1, **SHARED_OPERATIONS}, 20)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("view", VIEWS, ids=repr)
def test_one_stream_in_a_ring_that_is_shorter_than_some_episodes(rng, stack, tmp_path, view, seed):
    run = ReplayRun(rng, stack, tmp_path, "prioritized", "private", view, World(rng), widths=[1], capacity=7)
    run.play({"vector_steps": 20, "forced_reset": 1, **SHARED_OPERATIONS}, 60)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("frames", [None, 3])
@pytest.mark.parametrize("view", VIEWS[1::2], ids=repr)
@pytest.mark.filterwarnings("ignore:capacity is")
def test_writes_that_are_longer_than_the_ring(rng, stack, tmp_path, view, frames, seed):
    run = ReplayRun(rng, stack, tmp_path, "prioritized", "private", view, World(rng, frames), capacity=8)
    run.add_sampler(rb.SerialSampler, 4, 3)
    run.play({**WRITES, "rollout": 3, **SHARED_OPERATIONS}, 50)


@pytest.mark.parametrize(("observation", "first"), [(2, False), (50, True)])
def test_a_stream_that_returns_after_all_its_steps_were_evicted(observation, first):
    replay = rb.Replay({"observation": ID, "action": ID}, 4)
    replay.add([1], [0], [0], [2], [False], [False])
    replay.add_episode([10, 11, 12, 13], [0, 0, 0], [0, 0, 0])
    step = replay.get(replay.add([observation], [0], [0], [observation + 1], [False], [False]))
    assert (step.observation.tolist(), step.first.tolist()) == ([observation], [first])
