"""The recipes' optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

_SETTINGS: Any = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-5, "weight_decay": 0.0, "amsgrad": False, "maximize": False}


class Adam:
    """Takes the steps of `torch.optim.Adam(weights, lr, eps=1e-5, fused=True)`, and reads its `state_dict`.

    That class imports torch's compiler as it is made, which takes as long as importing torch, and on a small network
    its bookkeeping takes longer than its one kernel. This calls the kernel.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        self.weights, self.lr = list(weights), lr
        self._state: dict[int, dict[str, Tensor]] = {}  # by place in `weights`, for those that have had a gradient
        self._steps = self.weights[0].new_zeros(len(self.weights), dtype=torch.float32)  # each state has a view

    def step(self, divisor: Tensor | None = None) -> None:
        """The gradients are first divided in place by `divisor`, if there is one."""
        weights, gradients, states = [], [], []
        for place, weight in enumerate(self.weights):
            if (gradient := weight.grad) is not None:
                weights.append(weight)
                gradients.append(gradient)
                states.append(self._state.get(place) or self._new_state(place))
        means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        torch._foreach_add_([self._steps] if len(weights) == len(self.weights) else steps, 1)
        with torch.no_grad():
            torch._fused_adam_(
                weights, gradients, means, squares, [], steps, lr=self.lr, grad_scale=divisor, **_SETTINGS
            )

    def _new_state(self, place: int) -> dict[str, Tensor]:
        means, squares = (torch.zeros_like(self.weights[place]) for _ in range(2))
        self._state[place] = {"step": self._steps[place], "exp_avg": means, "exp_avg_sq": squares}
        return self._state[place]

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state, self._steps = {}, torch.zeros_like(self._steps)
        for place, saved in state["state"].items():
            for key, tensor in self._new_state(place).items():
                tensor.copy_(saved[key].view_as(tensor))
