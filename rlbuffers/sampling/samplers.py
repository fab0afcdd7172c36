"""The three samplers. They differ only in where the environments step and where the policy runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Unpack

from rlbuffers.core.checks import true_or_false, whole_number
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.machine import allowed_cpus, usable_cores
from rlbuffers.envs.factories import MakeEnv
from rlbuffers.sampling.arguments import Options, checked_spec
from rlbuffers.sampling.limits import MAX_SIDE
from rlbuffers.sampling.policy.replica import Policy
from rlbuffers.sampling.policy.server import ServerConfig
from rlbuffers.sampling.sampler import Sampler
from rlbuffers.sampling.spec import BatchSpec
from rlbuffers.workers.pool import WorkerConfig

_CORES_WITH_ONE_TO_SPARE = 4  # from here on, a GpuSampler's caller gets a core to itself


class SerialSampler(Sampler):
    """Everything runs in the caller, which makes it the one to debug with. See `Sampler` for the arguments.

    It has no worker to kill or replace, so it refuses `timeout` and `on_failure="restart"`.

    An environment's exception is raised as it is, with the environment's index in a note. Processes that an environment
    starts are left to its own `close`.

    Example:
        with rb.SerialSampler("CartPole-v1", None, rb.BatchSpec(T=16, B=4), seed=0) as sampler:
            assert sampler.collect().samples.observation.shape == (16, 4, 4)
    """


class CpuSampler(Sampler):
    """Each worker steps some environments with its own copy of the policy; they meet once a rollout.

    Args:
        workers: by default, the cores that this process may use. Never more than B.
        start_method: "spawn" is safe whatever the caller has done; "fork" pickles no `make_env`, but is unsafe
            once threads or CUDA are in use.
        pin: True holds each worker to one of the allowed cores; a list names the cores.

    See `Sampler` for the other arguments.

    On Linux, "spawn" forks workers from one helper process that has imported the libraries, and none of your code.
    "forkserver" works too. Each worker gets your current environment variables, directory and `sys.path`, and imports
    torch only if the policy or the environment does.

    Under `timeout`, each new import starts the count again, and a suspended job does not count. Starting Python,
    loading a policy and its first call, `call`, and copying or closing an environment get 60 s or ten timeouts,
    whichever is more. Windows gives no stack. A worker replaced during `reset(seed=)` gets fresh seeds, so reset again.

    Each worker leads a process group, so Ctrl-C reaches only the caller, and workers cannot read the terminal. When a
    worker ends, its descendants get SIGTERM and then SIGKILL. These can escape:

    - a process that leaves the group, if it has also lost its parent, or was started after start-up and its worker
      crashes, or the caller is killed while an environment holds the GIL;
    - under "forkserver", a stopped worker's children, when the caller's whole group is killed;
    - without the C kernels, a worker that hangs with the GIL held while the caller is killed.

    Example:
        with rb.CpuSampler("CartPole-v1", None, rb.BatchSpec(T=16, B=4), workers=2) as sampler:
            assert sampler.collect().samples.reward.shape == (16, 4)
    """

    def __init__(
        self,
        make_env: MakeEnv,
        policy: Policy | None,
        spec: BatchSpec,
        *,
        workers: int | None = None,
        start_method: str = "spawn",
        pin: bool | Sequence[int] = False,
        **options: Unpack[Options],
    ) -> None:
        self._config = WorkerConfig(_cpus(usable_cores() if workers is None else workers, spec, pin), start_method)
        super().__init__(make_env, policy, spec, **options)


class GpuSampler(Sampler):
    """Workers step the environments, and the caller runs the policy on all of them at once, on `device`.

    Args:
        device: a CUDA device or "cpu". By default, CUDA where it is available.
        groups: with 2, one half of the environments steps while the other is served.
        cuda_graph: capture a module's call as a CUDA graph, and replay it. It has no effect on the CPU.
        min_batch: for steps of uneven length. Serve whichever workers are ready, once that many environments wait or no
            more can come; `step.env_id` says which they are. By default every step waits for all.

    See `CpuSampler` for `workers`, `start_method` and `pin`, and `Sampler` for the other arguments.

    From four cores up, the default `workers` leaves one for the caller. A module on another device is copied over when
    it changes. A CUDA graph is captured again when an attribute or a CPU tensor changes, or a parameter is replaced; it
    is refused with `min_batch`. After a restart the policy is called again for the replaced columns, which moves any
    global generator that it draws from.

    Example:
        with rb.GpuSampler("CartPole-v1", lambda step: step.env_id % 2, rb.BatchSpec(16, 4), device="cpu") as sampler:
            assert sampler.collect().samples.action[0].tolist() == [0, 1, 0, 1]
    """

    def __init__(
        self,
        make_env: MakeEnv,
        policy: Policy | None,
        spec: BatchSpec,
        *,
        workers: int | None = None,
        device: Any = None,
        groups: int = 1,
        cuda_graph: bool = False,
        min_batch: int | None = None,
        start_method: str = "spawn",
        pin: bool | Sequence[int] = False,
        **options: Unpack[Options],
    ) -> None:
        self.device = _device(device)
        self._config = WorkerConfig(served_cpus(workers, spec, pin), start_method)
        self._serving = ServerConfig(
            self.device,
            whole_number("groups", groups),
            true_or_false("cuda_graph", cuda_graph),
            None if min_batch is None else whole_number("min_batch", min_batch),
        )
        if cuda_graph and min_batch is not None:
            raise ConfigError(
                "A CUDA graph needs a batch of one size, and with min_batch the size varies. Leave one of them out."
            )
        super().__init__(make_env, policy, spec, **options)


def served_cpus(workers: int | None, spec: BatchSpec, pin: bool | Sequence[int]) -> list[int | None]:
    """The core or None of each worker, where they meet the caller at every step."""
    if workers is None:
        cores = usable_cores()
        workers = cores - (cores >= _CORES_WITH_ONE_TO_SPARE)
    return _cpus(workers, spec, pin)


def _cpus(workers: int, spec: BatchSpec, pin: bool | Sequence[int]) -> list[int | None]:
    """The core of each worker, or None for one that is not pinned."""
    count, allowed = min(whole_number("workers", workers), checked_spec(spec).B, MAX_SIDE), allowed_cpus()
    if pin is False:
        return [None] * count
    if not hasattr(os, "sched_setaffinity"):
        raise ConfigError("This platform cannot pin a process to a core. Set pin=False.")
    chosen = allowed if pin is True else list(pin) if isinstance(pin, Sequence) else []
    if not chosen or any(cpu not in allowed for cpu in chosen):
        raise ConfigError(f"pin must be True, False or a list of cores among {allowed}, got {pin!r}.")
    return [chosen[index % len(chosen)] for index in range(count)]


def _device(device: Any) -> str:
    """The name of the CPU, or of a CUDA device with its index."""
    if str(device) == "cpu":
        return "cpu"
    import torch

    if device is None:
        return _device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = (f"cuda:{device}" if isinstance(device, int) else str(device)).partition(":")
    if kind != "cuda" or not (index or "0").isdigit():
        raise ConfigError(f"device must be 'cpu' or a CUDA device such as 'cuda:0', got {device!r}.")
    if int(index or 0) >= (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        raise ConfigError(f"device is {device!r}, but torch sees {count} CUDA devices. Use device='cpu'.")
    return f"cuda:{index or torch.cuda.current_device()}"
