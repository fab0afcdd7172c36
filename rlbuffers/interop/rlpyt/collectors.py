"""The values of `CollectorCls`. In rlpyt a collector runs the loop; here it only says what happens at a `done`."""

from __future__ import annotations

from typing import ClassVar

from rlbuffers.core.errors import ConfigError


class Collector:
    """Pass a subclass itself, as in `CpuSampler(..., CollectorCls=CpuWaitResetCollector)`."""

    mid_batch_reset: ClassVar[bool] = True  # if not, an environment that is done waits for the batch to end
    zeroes_inputs: ClassVar[bool] = True  # whether prev_action and prev_reward are 0 after every done


class CpuResetCollector(Collector):
    """The next step follows a `done` at once, with the last step's `prev_action` and `prev_reward`."""

    zeroes_inputs = False


class CpuWaitResetCollector(Collector):
    """After a `done`, an environment gives zeros until the batch ends. Only `traj_done` resets the agent.

    The next `prev_action` and `prev_reward` are zeros only after a `traj_done` too.
    """

    mid_batch_reset = zeroes_inputs = False


class GpuResetCollector(Collector):
    """The next step follows a `done` at once, with zeros for `prev_action` and `prev_reward`."""


class GpuWaitResetCollector(Collector):
    """After a `done`, an environment gives zeros until the batch ends, and then the agent is reset."""

    mid_batch_reset = False


class SerialEvalCollector(Collector):
    """The default of a `SerialSampler`'s evaluation, which treats a `done` as `GpuResetCollector` does."""


class CpuEvalCollector(Collector):
    """The default of a `CpuSampler`'s evaluation, which treats a `done` as `GpuResetCollector` does."""


class GpuEvalCollector(Collector):
    """The default of a `GpuSampler`'s evaluation, which treats a `done` as `GpuResetCollector` does."""


TRAINING = (CpuResetCollector, CpuWaitResetCollector, GpuResetCollector, GpuWaitResetCollector)
EVALUATION = (SerialEvalCollector, CpuEvalCollector, GpuEvalCollector)


def checked_collector(name: str, given: object, known: tuple[type[Collector], ...]) -> type[Collector]:
    """One of `known`, or rlpyt's class of the same name. Any other class's code would not be run."""
    from_rlpyt = str(getattr(given, "__module__", "")).startswith("rlpyt.")
    for kind in known:
        if given is kind or (from_rlpyt and getattr(given, "__name__", None) == kind.__name__):
            return kind
    raise ConfigError(
        f"{name} must be one of {', '.join(kind.__name__ for kind in known)}, got {given!r}. A collector of your "
        "own cannot be run: move its work into the agent, an environment wrapper or TrajInfoCls."
    )
