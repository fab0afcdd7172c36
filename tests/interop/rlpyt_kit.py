"""An environment and an agent written to rlpyt's contracts, and a plain loop to compare the samplers with."""

import multiprocessing
from collections import namedtuple

import numpy as np
import torch

from rlbuffers.interop import rlpyt

Observation = rlpyt.namedarraytuple("Observation", "position clock")
Action = rlpyt.namedarraytuple("Action", "choice force")
Lives = namedtuple("Lives", "left lost")
EnvInfo = namedtuple("EnvInfo", "traj_done timeout lives")
Seen = rlpyt.namedarraytuple("Seen", "prev_action prev_reward")
AgentInfo = rlpyt.namedarraytuple("AgentInfo", "value prev_rnn_state seen itr rank unused")


class Box:
    def __init__(self, shape, dtype, null):
        self.shape, self.dtype, self.null = shape, np.dtype(dtype), null
        self.seed(None)

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def sample(self):
        return self.rng.integers(4, size=self.shape).astype(self.dtype)

    def null_value(self):
        return np.full(self.shape, self.null, self.dtype)


class Composite:
    def __init__(self, spaces, kind):
        self.spaces, self.kind = spaces, kind

    def seed(self, seed):
        for space in self.spaces:
            space.seed(seed)

    def sample(self):
        return self.kind(*(space.sample() for space in self.spaces))

    def null_value(self):
        return self.kind(*(space.null_value() for space in self.spaces))


class Game:
    """Losing a life is a `done`. Only the last life, or the time limit, ends the trajectory. It reuses its arrays."""

    def __init__(self, limit=9, bonus=0.0):
        self.limit, self.bonus = limit, bonus
        self.action_space = Composite([Box((), "int64", 3), Box((2,), "float32", 1)], Action)
        self.observation_space = Composite([Box((2,), "float32", 0), Box((), "uint8", 0)], Observation)
        self.spaces = rlpyt.EnvSpaces(self.observation_space, self.action_space)
        self.position, self.left = np.zeros(2, np.float32), np.zeros(1, np.int32)
        self.seed(None)

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.position[:], self.left[:], self.clock, self.over = self.rng.integers(1, 9, size=2), 2, 0, False
        return Observation(self.position, np.uint8(0))

    def step(self, action):
        assert not self.over and type(action) is Action and isinstance(action.force, np.ndarray)
        self.position += action.force
        self.clock += 1
        lost, timeout = self.rng.random() < 0.2, self.clock == self.limit
        self.left -= lost
        self.over = bool(timeout or not self.left[0])
        info = EnvInfo(self.over, timeout, Lives(self.left, lost))
        reward = int(action.choice) / 2 + self.bonus
        return rlpyt.EnvStep(Observation(self.position, np.uint8(self.clock)), reward, lost or timeout, info)


class Agent:
    """Recurrent, and exact in float32. Its state is [layers, B, hidden], and is put aside outside sample mode."""

    recurrent = True

    def __init__(self, lock=False):
        self.lock = multiprocessing.Lock() if lock else None  # as rlpyt's base agent has
        self.mode = self.state = self.kept = self.ranks = self.shared_model = None
        self.itr = -1

    def initialize(self, env_spaces, share_memory=False, global_B=1, env_ranks=None):
        self.initialized_with = env_spaces.action.spaces[1].shape, share_memory, global_B, env_ranks
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(self.model.weight)
        if share_memory:
            self.shared_model = self.model.share_memory()

    def to_device(self):
        """From here on, as on a GPU, the model that learns is not the one that workers read."""
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(self.model.weight)

    def sync_shared_memory(self):
        if self.shared_model is not self.model:
            self.shared_model.load_state_dict(self.model.state_dict())

    def collector_initialize(self, global_B=1, env_ranks=None):
        self.ranks = torch.tensor(env_ranks)

    def value(self, observation, prev_action, prev_reward):
        memory = 0 if self.state is None else self.state[0, :, 0]
        inputs = observation.position.sum(-1) + prev_action.choice + prev_action.force[:, 1] + 2 * prev_reward
        return self.model(inputs[:, None])[:, 0] + memory

    def step(self, observation, prev_action, prev_reward):
        assert type(observation) is Observation and not torch.is_grad_enabled()
        value, B = self.value(observation, prev_action, prev_reward), len(prev_reward)
        before = torch.zeros(1, B, 2) if self.state is None else self.state
        self.state = (value % 7)[None, :, None].repeat(1, 1, 2) + 1
        choice = (value.long() + (self.mode == "eval")) % 4
        ranks = self.ranks if self.mode == "sample" else torch.zeros(B, dtype=int)
        info = AgentInfo(
            value, before.transpose(0, 1), Seen(prev_action, prev_reward), choice * 0 + self.itr, ranks, None
        )
        return rlpyt.AgentStep(Action(choice, torch.stack([value % 2, value % 3], -1)), info)

    def reset(self):
        self.state = None

    def reset_one(self, idx):
        if self.state is not None:
            self.state[:, idx] = 0

    def _enter(self, mode, itr):
        if self.mode == "sample":
            self.kept = self.state
        self.mode, self.itr, self.state = mode, itr, self.kept if mode == "sample" else None

    def sample_mode(self, itr):
        self._enter("sample", itr)

    def train_mode(self, itr):
        self._enter("train", itr)

    def eval_mode(self, itr):
        self._enter("eval", itr)


class Counter:
    """The least that an environment can be. `results` replaces parts of its third step."""

    def __init__(self, info=(), **results):
        self.info, self.results = info, results
        self.action_space = Box((), "int64", 0)
        self.spaces = rlpyt.EnvSpaces(Box((1,), "float32", 0), self.action_space)

    def reset(self):
        self.t = 0
        return np.zeros(1, np.float32)

    def step(self, action):
        self.t += 1
        step = rlpyt.EnvStep(np.full(1, self.t, np.float32), int(action), self.t == 4, self.info)
        return step._replace(**self.results) if self.t == 3 else step


class Bare:
    """The least that an agent can be. It ignores `share_memory`."""

    def __init__(self, info=None):
        self.info = info

    def initialize(self, env_spaces, **_):
        self.model = torch.nn.Linear(1, 1)

    def step(self, observation, prev_action, prev_reward):
        return self.model.weight.long().reshape(1).expand(len(observation)), self.info


class Diary(rlpyt.TrajInfo):
    _scale = 1

    def __init__(self):
        super().__init__()
        self.Clocks, self.Values, self.Choices, self.Lost = [], [], 0, 0

    def step(self, observation, action, reward, done, agent_info, env_info):
        super().step(observation, action, reward, done, agent_info, env_info)
        self.Clocks.append(int(observation.clock))
        self.Values.append(agent_info and agent_info.value)
        self.Choices += self._scale * int(action.choice)
        self.Lost += bool(done and env_info.lives.lost)

    def terminate(self, observation):
        self.Last, self.Values = observation.position.tolist(), [v if v is None else float(v) for v in self.Values]
        return self


def flat(tree, path=""):
    """A nest as a dict of arrays of its own, by path."""
    if not isinstance(tree, tuple):
        return {} if tree is None else {path: np.asarray(tree).copy()}
    return {
        k: v for name, part in zip(tree._fields, tree, strict=True) for k, v in flat(part, f"{path}.{name}").items()
    }


class Column:
    """One environment with an agent of its own, stepped in a plain loop."""

    def __init__(self, seed, rank=0, decorrelation=0, **env_kwargs):
        self.env, self.agent = Game(**env_kwargs), Agent()
        self.env.seed(seed)
        self.env.action_space.seed(seed)
        self.agent.initialize(self.env.spaces)
        self.agent.collector_initialize(env_ranks=[rank])
        if decorrelation is not None:
            self.start()
        for _ in range(np.random.default_rng(seed).integers(decorrelation) + 1 if decorrelation else 0):
            done, info = self.advance(self.env.action_space.sample(), None)
            if info.traj_done:
                self.observation, self.diary = self.env.reset(), Diary()
            if done:
                self.action, self.reward = self.env.action_space.null_value(), 0.0

    def start(self):
        self.observation, self.diary = self.env.reset(), Diary()
        self.action, self.reward = self.env.action_space.null_value(), 0.0

    def inputs(self):
        values = (self.observation, self.action, np.float32(self.reward))
        return rlpyt.buffer_func(values, lambda value: torch.tensor(np.array([value])))

    def decide(self):
        with torch.no_grad():
            return rlpyt.numpify_buffer(self.agent.step(*self.inputs()))[0]

    def advance(self, action, agent_info):
        before, self.action = rlpyt.buffer_method(self.observation, "copy"), action
        self.observation, self.reward, done, info = self.env.step(action)
        self.diary.step(before, action, self.reward, done, agent_info, info)
        return done, info

    def zero(self):
        self.action, self.reward = rlpyt.buffer_func(self.action, np.zeros_like), 0.0

    def end_trajectory(self):
        diary = self.diary.terminate(self.observation)
        self.observation, self.diary = self.env.reset(), Diary()
        return diary

    def batch(self, itr, T, waits, zeroes):
        """Its rows of `Samples`, its bootstrap value, and the trajectories that ended with their steps."""
        self.agent.sample_mode(itr)
        rows, ended, waiting, previous = [], [], False, (self.action, self.reward)
        for t in range(T):
            if waiting:
                self.decide()
                rows.append({path: np.zeros_like(value) for path, value in rows[-1].items()} | {".env.done": True})
                self.zero()
            else:
                row = flat(self.observation, ".env.observation")
                action, agent_info = self.decide()
                done, info = self.advance(action, agent_info)
                row |= flat(action, ".agent.action") | flat(agent_info, ".agent.agent_info")
                rows.append(row | flat(info, ".env.env_info") | {".env.done": done})
                if info.traj_done:
                    ended.append((t, self.end_trajectory()))
            rows[-1] |= flat(previous[0], ".agent.prev_action")
            rows[-1] |= {".env.prev_reward": np.float32(previous[1]), ".env.reward": np.float32(self.reward)}
            previous = self.action, self.reward
            if waits and done and not waiting:
                waiting, held = True, self.observation
                self.observation = rlpyt.buffer_func(held, np.zeros_like)
            elif done and not waits:
                self.agent.reset_one(0)
                if zeroes:
                    self.zero()
        if waiting:
            self.observation = held
            if zeroes or info.traj_done:
                self.agent.reset_one(0)
                self.zero()
        with torch.no_grad():
            return rows, self.agent.value(*self.inputs()).item(), ended

    def evaluation(self, itr, steps):
        self.start()
        self.agent.eval_mode(itr)
        ended = []
        for t in range(steps):
            done, info = self.advance(*self.decide())
            if info.traj_done:
                ended.append((t, self.end_trajectory()))
            if done:
                self.agent.reset_one(0)
                self.zero()
        return ended


def in_order(columns_ends):
    return [info for _, info in sorted((end for ends in columns_ends for end in ends), key=lambda end: end[0])]
