"""The values of `CollectorCls`. In rlpyt these run the loop; here they only say what happens at a `done`."""

from __future__ import annotations

from typing import Any, ClassVar

from rlbuffers.core.errors import ConfigError


class Collector:
    mid_batch_reset: ClassVar[bool] = True  # if not, an environment that is done waits for the batch to end
    zeroes_inputs: ClassVar[bool] = True  # whether prev_action and prev_reward are 0 after every done


class CpuResetCollector(Collector):
    zeroes_inputs = False


class CpuWaitResetCollector(Collector):
    mid_batch_reset = zeroes_inputs = False


class GpuResetCollector(Collector):
    pass


class GpuWaitResetCollector(Collector):
    mid_batch_reset = False


class SerialEvalCollector(Collector):
    pass


class CpuEvalCollector(Collector):
    pass


class GpuEvalCollector(Collector):
    pass


TRAINING = (CpuResetCollector, CpuWaitResetCollector, GpuResetCollector, GpuWaitResetCollector)
EVALUATION = (SerialEvalCollector, CpuEvalCollector, GpuEvalCollector)


def checked_collector(name: str, given: Any, known: tuple[type[Collector], ...]) -> type[Collector]:
    """One of `known`, or rlpyt's class of the same name. Any other has code of its own, which would not be run."""
    from_rlpyt = str(getattr(given, "__module__", "")).startswith("rlpyt.")
    for kind in known:
        if given is kind or (from_rlpyt and getattr(given, "__name__", None) == kind.__name__):
            return kind
    raise ConfigError(
        f"{name} must be one of {', '.join(kind.__name__ for kind in known)}, got {given!r}. A collector of your "
        "own cannot be run: move its work into the agent, an environment wrapper or TrajInfoCls."
    )
