"""Acting with an `MlpAgent`'s weights in NumPy. Nothing here imports torch, so its workers need not.

Between a simulator's steps the caches are cold, and a small network's time goes on fetching torch's own code. On
HalfCheetah that takes two fifths as long as the simulator's steps do, and this takes an eighth.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlbuffers.buffers.step import Decision, Step
from rlbuffers.core.tree import ArrayOrTensor, ArrayTree, leaves, namespace

LARGEST_INPUT = 10.0  # in standard deviations; an input that was constant until now would otherwise be huge
LEAST_VARIANCE = 1e-8

_LOG_ROOT_TAU = math.log(math.tau) / 2


class OneHot(NamedTuple):
    start: int
    classes: int


class Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


class BoxActions(NamedTuple):
    """Gaussians about `centre + reach * outputs`, with the deviations `reach * exp(log_std)`."""

    centre: np.ndarray
    reach: np.ndarray
    log_std: np.ndarray

    def choose(self, outputs: np.ndarray, step: Step, samples: bool) -> tuple[np.ndarray, np.ndarray]:
        """The actions and their log-probabilities."""
        centre, reach, log_std = self.centre.ravel(), self.reach.ravel(), self.log_std.ravel()
        noise = standard_normals(step, len(centre)).astype(np.float32) if samples else np.zeros_like(outputs)
        action = centre + reach * (outputs + noise * np.exp(log_std))
        log_probs = noise * noise * -0.5 - (log_std + np.log(reach) + _LOG_ROOT_TAU)
        return action.reshape(-1, *self.centre.shape), np.add.reduce(log_probs, 1)


class DiscreteActions(NamedTuple):
    """A choice by its logits, counted from `start`. It is the one that `rb.Categorical` would draw."""

    start: int

    def choose(self, logits: np.ndarray, step: Step, samples: bool) -> tuple[np.ndarray, np.ndarray]:
        """The actions and their log-probabilities."""
        choice = (logits - np.log(-np.log(step.random(logits.shape[1]))) if samples else logits).argmax(1)
        return choice + self.start, logits[np.arange(len(choice)), choice] - np.logaddexp.reduce(logits, 1)


@dataclass
class NumpyMlp:
    """A policy whose arrays are views of an agent's tensors, and so follow its training.

    `codes`, `mean` and `variance` are those of its `Inputs`. Each of `bodies` has a layer of the actor and one of the
    critic. Unless it `samples`, it takes the likeliest action.
    """

    codes: list[OneHot | None]
    mean: np.ndarray
    variance: np.ndarray
    bodies: list[Layer]
    actor: Layer
    critic: Layer
    actions: BoxActions | DiscreteActions
    samples: bool

    def __call__(self, step: Step) -> Decision:
        features = (self._flatten(step.observation) - self.mean) / np.sqrt(self.variance + LEAST_VARIANCE)
        features = np.minimum(np.maximum(features, -LARGEST_INPUT), LARGEST_INPUT)
        for weight, bias in self.bodies:
            features = np.tanh(features @ weight + bias)
        outputs = features[0] @ self.actor.weight.T + self.actor.bias
        value = features[1] @ self.critic.weight[0] + self.critic.bias
        action, log_prob = self.actions.choose(outputs, step, self.samples)
        return Decision(action, {"log_prob": log_prob, "value": value})

    def _flatten(self, observation: ArrayTree) -> np.ndarray:
        parts = [
            leaf.reshape(len(leaf), -1) if code is None else leaf[:, None] == code.start + np.arange(code.classes)
            for leaf, code in zip(leaves(observation), self.codes, strict=True)
        ]
        return np.concatenate(parts, 1, dtype=np.float32)


def standard_normals(step: Step, count: int) -> ArrayOrTensor:
    """[n, count], of the step's kind, by the Box-Muller transform."""
    uniforms = step.random(2 * count)
    library = namespace(uniforms)
    return library.sqrt(-2 * library.log(uniforms[:, :count])) * library.cos(math.tau * uniforms[:, count:])
