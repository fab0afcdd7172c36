"""One of our samplers, stepping rlpyt's environments for an rlpyt agent."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from rlbuffers.interop.rlpyt.agents import Driver, act
from rlbuffers.interop.rlpyt.envs import EnvAdapter, Finished
from rlbuffers.interop.rlpyt.samples import call_if_present
from rlbuffers.interop.rlpyt.stage import Stage
from rlbuffers.sampling import samplers
from rlbuffers.sampling.sampler import Sampler


class Session:
    """One of our samplers on a stage, with the agent's drivers."""

    def __init__(
        self, kind: type[Sampler], stage: Stage, agent: Any, seed: int | None, options: Mapping[str, Any]
    ) -> None:
        self.stage, self._agent, self._driver = stage, agent, Driver(stage, agent)
        self._in_workers = kind is samplers.CpuSampler
        B, schema = len(stage.seeds), stage.schema
        stored = {"observation": {}, "action": schema["action"], "policy_info": {}}
        if not stage.evaluating:
            stored |= {name: schema[name] for name in ("observation", "env_info")}
            stored["policy_info"] = {"agent_info": schema["agent_info"]}
        factories = [partial(EnvAdapter, stage, b, self._driver if self._in_workers else None) for b in range(B)]
        spec: Any = (stage.T, B)
        self.sampler = kind(factories, partial(act, stage.key), spec, seed=seed, schema=stored, sync=False, **options)
        if not self._in_workers:
            self._driver.columns = list(range(B))
        self._everywhere(None, "open", self._in_workers or not stage.evaluating)

    def begin(self, itr: int) -> None:
        if self._in_workers:
            call_if_present(self._agent, "sync_shared_memory")
        self._everywhere("begin", "begin", itr)

    def collect(self) -> tuple[Any, list[Finished]]:
        """Our `samples`, and the trajectories that ended, in order of time."""
        samples = self.sampler.collect().samples
        finished = [entry for own in self._everywhere("take_finished", "end") for entry in own]
        return samples, sorted(finished, key=lambda entry: entry[:2])

    def _everywhere(self, on_envs: str | None, on_drivers: str, *arguments: Any) -> list[Any]:
        """Call a method of each environment, and one of each driver. A failure would leave them out of step."""
        try:
            results = self.sampler._each(partial(_visit, on_envs, on_drivers, arguments), recompile=False)
            if not self._in_workers:
                getattr(self._driver, on_drivers)(*arguments)
        except BaseException:
            self.sampler.close()
            raise
        return results


def _visit(on_env: str | None, on_driver: str, arguments: tuple[Any, ...], env: EnvAdapter, column: int) -> Any:
    result = on_env and getattr(env, on_env)()
    if env.driver is not None and column == env.driver.columns[-1]:
        getattr(env.driver, on_driver)(*arguments)
    return result
