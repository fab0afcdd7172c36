"""What stands for a `DistributedDataParallel` wrapper in a copy of the policy."""

from __future__ import annotations

from typing import Any

import torch


class Unwrapped(torch.nn.Module):
    """Calls its `module`, as the wrapper does when there are no gradients to share."""

    def __init__(self, module: torch.nn.Module, training: bool) -> None:
        super().__init__()
        self.module, self.training = module, training

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)
