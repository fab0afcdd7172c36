"""The source of one vector environment."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlbuffers.core.errors import ConfigError, SchemaError
from rlbuffers.core.text import describe
from rlbuffers.core.tree import leaves
from rlbuffers.envs.copies import NotCopyable, freeze, thaw
from rlbuffers.envs.results import TENSOR_SAMPLER, naming_envs
from rlbuffers.envs.schemas import complete_schema
from rlbuffers.envs.source import BatchRecorder, EnvFunction, EnvSource, Observe, ResetOptions, SavedCopy, Step
from rlbuffers.envs.vector.infos import final_info, has_every_row, info_row, truncation_watch
from rlbuffers.envs.vector.layers import intercepted
from rlbuffers.envs.vector.same_step import WrapperWatch, final_observation
from rlbuffers.envs.vector.vendors import Autoreset, OptionsSupport, VectorAdapter, adapter_for
from rlbuffers.schema import Array, Schema, as_field
from rlbuffers.schema.record import Record
from rlbuffers.workers.status import Activity, WorkerStatus

_WITH_THE_FIRST = b"in the first column of its vector environment"  # in place of a column's own pickle
_NO_BACKLOG = "the steps by which its vector environment's columns are ahead of one another are not saved"


class VectorSource(EnvSource):
    """Where its columns lag, the row after an episode's end is no transition, and holds the final observation."""

    steps_together = True

    def __init__(self, adapter: VectorAdapter, columns: range, observe: Observe | None, status: WorkerStatus) -> None:
        self.columns, self.staggers, self.options = columns, [0] * len(columns), [None] * len(columns)
        self._observe, self._status = observe, status
        self._staggering = self._gives_tensors = False
        self._resetting: Sequence[int] = ()  # where columns lag, those whose next step is only a reset
        self._early_reset: list[tuple[Any, Any]] = []
        self._watch_infos: Callable[[Any], None] | None = None
        self._adopt(adapter)

    def _adopt(self, adapter: VectorAdapter) -> None:
        self.adapter, self.envs = adapter, [adapter] * len(self.columns)
        self.lags, self._same_step = adapter.autoreset is Autoreset.NEXT_STEP, adapter.autoreset is Autoreset.SAME_STEP
        # In same-step mode the next row is already the new episode's, unless a stagger made the end.
        self.finals_in_next_row = adapter.resets_partially
        self._watch = WrapperWatch(adapter) if self._same_step and len(adapter.layers) > 1 else None
        self._final_info = final_info if self._watch is None else self._watch.final_info

    def compile_step(self, recorder: BatchRecorder, playing: list[int] | None = None) -> Step:
        adapter, observe, same_step, lags = self.adapter, self._observe, self._same_step, self.lags
        write_infos = self._compile_infos(recorder) if recorder.write_info else None
        env_step = self._status.marking(self._env_step(recorder), Activity.STEP, self.columns.start)
        reset_some = self._status.marking(adapter.reset_some, Activity.RESET, self.columns.start)
        read_actions = recorder.batch_action_reader(adapter.action_space)
        write_observations = recorder.write_observations
        write_outcomes, finish_step, with_infos = recorder.write_outcomes, recorder.finish_step, observe is not None
        options_each = adapter.traits.options is OptionsSupport.EACH

        def step(t: int) -> None:
            try:
                result = env_step(read_actions(t))
                if not isinstance(result, tuple | list) or len(result) != 5:
                    fix = "Return (observations, rewards, terminations, truncations, infos)."
                    raise SchemaError(f"returned {describe(result)}", fix, "step")
                observations, rewards, terminated, truncated, infos = result
                write_outcomes(t, rewards, terminated, truncated)
                if observe is None and not (type(observations) is tuple and any(each is None for each in observations)):
                    write_observations(t + 1, observations)
                else:
                    last = None if same_step else recorder.ended(t)
                    self._write_rows(recorder, t + 1, range(adapter.width), observations, infos, False, last)
                if write_infos is not None:
                    write_infos(t, infos)
                cut = self._count_down(recorder, t) if self._staggering else ()
                ended = finish_step(t, cut)
                if lags:
                    if ended is None or (ended and type(infos) is dict and "final_obs" in infos):
                        raise _not_next_step()
                    self._resetting = ended
                elif ended:
                    if same_step:
                        self._write_finals(recorder, [i for i in ended if i not in cut], infos)
                    chosen = cut if same_step else ended
                    if not chosen or (playing is not None and set(playing) <= set(ended)):
                        return  # with whole episodes, the last end is followed by a reset of every column
                    if options_each and any(self.options):
                        self._reset_by_options(recorder, t + 1, {i: self.options[i] for i in chosen}, None)
                    else:
                        self._write_rows(recorder, t + 1, chosen, *reset_some(chosen, with_infos))
            except BaseException as error:
                if self._gives_tensors:
                    error.add_note(f"This environment returns tensors, but got NumPy actions. {TENSOR_SAMPLER}")
                with naming_envs(self.columns):
                    raise

        return step

    def _env_step(self, recorder: BatchRecorder) -> Callable[[Any], Any]:
        """Infos are made exact only if they are read."""
        reads_infos = self._observe is not None or recorder.write_info is not None
        interceptors = self.adapter.exact_infos if reads_infos else {}
        if self._watch is None:
            layers = self.adapter.layers
            return intercepted(layers, interceptors).step if reads_infos else self.adapter.step_without_infos()
        stored_keys = getattr(as_field(recorder.schema["env_info"]), "keys", ()) if recorder.write_info else ()
        return self._watch.compile_step(interceptors, reads_infos, stored_keys)

    def _count_down(self, recorder: BatchRecorder, t: int) -> list[int]:
        """Take a step off the staggers. The result has the columns whose episodes that cuts."""
        cut = [i for i, ended in enumerate(recorder.ended(t).tolist()) if self.staggers[i] == 1 and not ended]
        self.staggers = [max(steps - 1, 0) for steps in self.staggers]
        self._staggering = any(self.staggers)
        recorder.truncate(t, cut)
        return cut

    def _write_rows(
        self,
        recorder: BatchRecorder,
        t: int,
        chosen: Sequence[int],
        observations: Any,
        infos: Any,
        compact: bool,
        last: np.ndarray | None = None,
    ) -> None:
        """Some of the observations that step `t` starts from. A `compact` batch has only the chosen rows.

        `last` marks those that end an episode, and so may be None.
        """
        pick, observe, write = self.adapter.pick, self._observe, recorder.write_observation
        is_array, first_row = type(observations) is np.ndarray, t * recorder.rows_per_step + recorder.first_row
        try:
            for place, i in enumerate(chosen):
                row = place if compact else i
                observation = observations[row] if is_array else pick(observations, row)
                if observe is not None:
                    (info := info_row(infos, row)).pop("final_info", None)
                    observation = observe(observation, info)
                (write if last is None or not last[i] else recorder.write_last_observation)(first_row + i, observation)
        except SchemaError as error:
            error.row = i
            raise

    def _write_finals(self, recorder: BatchRecorder, ended: list[int], infos: Any) -> None:
        """From the infos of same-step mode."""
        try:
            for i in ended:
                observation = final_observation(self.adapter, infos, i)
                if self._observe is not None:
                    observation = self._observe(observation, self._final_info(infos, i))
                recorder.replace_final_observation(i, observation)
        except SchemaError as error:
            error.row = i
            raise

    def _compile_infos(self, recorder: BatchRecorder) -> Callable[[int, Any], None]:
        if self.adapter.loses_final_info:
            raise ConfigError(
                "In same-step mode ale-py returns no info for an episode's last step, so env_info would be wrong "
                "there. Leave its autoreset_mode at next-step, which costs nothing here."
            )
        field, write_row, write_batch = as_field(recorder.schema["env_info"]), recorder.write_info, recorder.write_infos
        assert write_row is not None
        keys = field.keys if isinstance(field, Record) else None
        only_arrays = isinstance(field, Record) and all(type(member) is Array for member in field.fields)
        if not self.adapter.has_exact_infos:
            self._watch_infos = self._watch_infos or truncation_watch(field)
        watch = self._watch_infos

        def write(t: int, infos: Any) -> None:
            if watch is not None:
                watch(infos)
            in_final_info = recorder.ended(t).nonzero()[0].tolist() if self._same_step else ()
            if only_arrays and not in_final_info and has_every_row(infos, keys or ()):
                write_batch(t, infos)
                return
            first_row = t * recorder.rows_per_step + recorder.first_row
            skipped, last_steps = set(self._resetting), set(in_final_info)
            try:
                for i in range(self.adapter.width):
                    if i not in skipped:
                        write_row(
                            first_row + i, self._final_info(infos, i) if i in last_steps else info_row(infos, i, keys)
                        )
            except SchemaError as error:
                error.row = i
                raise

        return write

    def complete_schema(
        self, given: Mapping[str, Schema], maxima: Mapping[str, Any], seeds: Sequence[int]
    ) -> dict[str, Schema]:
        def first_observation() -> Any:
            assert self._observe is not None
            with naming_envs(self.columns):
                self._early_reset = [self._reset(list(seeds))]
                observations, infos = self._early_reset[0]
                return self._observe(self.adapter.pick(observations, 0), info_row(infos, 0))

        return complete_schema(given, maxima, self.adapter, first_observation if self._observe else None)

    def reset(self, recorder: BatchRecorder, arguments: Mapping[int, Mapping[str, Any]], t: int = 0) -> None:
        """Of every column."""
        seeds = [own["seed"] for own in arguments.values() if "seed" in own] or None
        options = [own.get("options", standing) for own, standing in zip(arguments.values(), self.options, strict=True)]
        self._resetting = ()
        with naming_envs(self.columns):
            if any(own is not options[0] for own in options):
                self._reset_by_options(recorder, t, dict(enumerate(options)), seeds)
                return
            observations, infos = self._early_reset.pop() if self._early_reset else self._reset(seeds, options[0])
            if self._observe is None:
                recorder.write_observations(t, observations)
            else:
                self._write_rows(recorder, t, range(self.adapter.width), observations, infos, False)

    def _reset(self, seeds: list[int] | None, options: ResetOptions = None) -> tuple[Any, Any]:
        self._status.mark(Activity.RESET, self.columns.start)
        result = self.adapter.reset(seeds, copy.deepcopy(options))
        self._status.mark(Activity.OTHER)
        self._gives_tensors = any(hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray) for x in leaves(result[0]))
        return result

    def _reset_by_options(
        self, recorder: BatchRecorder, t: int, options: Mapping[int, ResetOptions], seeds: list[int] | None
    ) -> None:
        """A reset takes one dict of options, so the columns that share a dict are reset together."""
        sharing = defaultdict(list)
        for i, own in options.items():
            sharing[id(own)].append(i)
        for chosen in sharing.values():
            self._status.mark(Activity.RESET, self.columns.start)
            result = self.adapter.reset_by_mask(chosen, seeds, copy.deepcopy(options[chosen[0]]))
            self._write_rows(recorder, t, chosen, *result)
        self._status.mark(Activity.OTHER)

    def set_staggers(self, staggers: Mapping[int, int]) -> None:
        for column, steps in staggers.items():
            self.staggers[column - self.columns.start] = steps
        self._staggering = any(self.staggers)

    def each(self, function: EnvFunction) -> dict[int, Any]:
        with naming_envs(self.columns):
            results = function(self.adapter, self.columns)
            if len(results) != len(self.columns):
                raise ConfigError(f"A vector environment of {len(self.columns)} gave {len(results)} results.")
        return dict(zip(self.columns, results, strict=True))

    def save(self, generators: dict[range, list[Any]]) -> list[SavedCopy]:
        self._status.mark(Activity.OTHER)
        try:
            if self.lags:
                raise NotCopyable(_NO_BACKLOG)
            data = freeze(self.adapter.env, generators.setdefault(self.columns, []))
        except NotCopyable as error:
            return [SavedCopy(None, str(error))] * len(self.columns)
        return [SavedCopy(data), *[SavedCopy(_WITH_THE_FIRST)] * (len(self.columns) - 1)]

    def load(self, copies: Sequence[SavedCopy]) -> dict[int, str]:
        self._status.mark(Activity.OTHER)
        replaced = self.adapter
        try:
            self._adopt(self._loaded(copies))
        except NotCopyable as error:
            return dict.fromkeys(self.columns, str(error))
        with naming_envs(self.columns):
            replaced.close()
        return {}

    def _loaded(self, copies: Sequence[SavedCopy]) -> VectorAdapter:
        first, *others = copies
        if first.data is None or self.lags:
            raise NotCopyable(first.problem if first.data is None else _NO_BACKLOG)
        unlike = NotCopyable("the saved environments are not vector environments of this size and autoreset mode")
        if first.data == _WITH_THE_FIRST or any(other.data != _WITH_THE_FIRST for other in others):
            raise unlike
        adapter = adapter_for(thaw(first.data, self.adapter.env))
        if adapter.traits != self.adapter.traits:
            adapter.close()
            raise unlike
        return adapter

    def close(self) -> None:
        self.adapter.close()


def _not_next_step() -> ConfigError:
    return ConfigError(
        "This vector environment says that it resets in the step after an end, but it does not. "
        "Correct its metadata['autoreset_mode']."
    )
