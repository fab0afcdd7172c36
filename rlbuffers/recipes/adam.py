"""The recipes' optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam:
    """Takes the steps of `torch.optim.Adam(weights, lr, eps=1e-5, fused=True)`, and reads its `state_dict`.

    That class imports torch's compiler as it is made, which takes as long as importing torch. The function that it
    calls for each step does not.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        self.weights, self.lr = list(weights), lr
        self._state: dict[int, dict[str, Tensor]] = {}  # by place in `weights`, for those that have had a gradient

    def step(self) -> None:
        weights, gradients, states = [], [], []
        for place, weight in enumerate(self.weights):
            if (gradient := weight.grad) is not None:
                if place not in self._state:
                    self._state[place] = _first_state(weight)
                weights.append(weight)
                gradients.append(gradient)
                states.append(self._state[place])
        means, squares, steps = ([state[key] for state in states] for key in (*_MOMENTS, "step"))
        settings: dict[str, Any] = {"lr": self.lr, "beta1": 0.9, "beta2": 0.999, "eps": 1e-5, "weight_decay": 0}
        with torch.no_grad():
            adam(weights, gradients, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **settings)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = {place: _first_state(self.weights[place]) for place in state["state"]}
        for place, own in self._state.items():
            for key, tensor in own.items():
                tensor.copy_(state["state"][place][key].view_as(tensor))


def _first_state(weight: Tensor) -> dict[str, Tensor]:
    return {"step": weight.new_zeros((), dtype=torch.float32), **{key: torch.zeros_like(weight) for key in _MOMENTS}}
