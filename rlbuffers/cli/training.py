"""The loop of a run: collect, learn, log, and keep a checkpoint when one is due."""

from __future__ import annotations

import math
import shlex
import time
import warnings
from typing import Any

import numpy as np

from rlbuffers.buffers.rollout import Rollout
from rlbuffers.cli import checkpoint
from rlbuffers.cli.checkpoint import Checkpoint, SamplerStateUnavailable
from rlbuffers.cli.config import Config
from rlbuffers.cli.display import echo, status_line, warn
from rlbuffers.cli.run_folder import RunFolder
from rlbuffers.cli.signals import GraceExpired, StopSignals
from rlbuffers.core.errors import RLBuffersError, WorkerError
from rlbuffers.recipes.learner import Learner
from rlbuffers.runs.log import RunLog
from rlbuffers.runs.names import STEPS, UPDATES
from rlbuffers.sampling.sampler import Sampler


class Training:
    """The training loop of one run, from its beginning or from the checkpoint `saved`."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        sampler: Sampler,
        learner: Learner,
        saved: Checkpoint | None,
        signals: StopSignals,
    ) -> None:
        self.config, self.folder, self.sampler, self.learner = config, folder, sampler, learner
        self._signals = signals
        self._checkpoint_steps: int | None = None  # the steps of the newest checkpoint
        self._next_checkpoint_time = time.monotonic() + config.checkpoint.seconds
        self._sampler_failure: SamplerStateUnavailable | None = None
        self._rollout_error: WorkerError | None = None  # of a rollout collected ahead, which a checkpoint waited for
        self._warned_of_cuts = False
        if saved:
            saved.restore(learner)
            self._checkpoint_steps = learner.steps
            echo(f"Resuming {folder.name} from step {learner.steps:,}.")
            self._restore_environments(saved)
        # The params are for people and for the report. A resumed run reads its checkpoint's copy.
        params = {"name": config.env.id, **config.to_data()}
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always", RuntimeWarning)
            self.log = RunLog(folder.path, params, resume=saved.log_state if saved else False, subfolder=False)
        for notice in notices:
            warn(str(notice.message))

    def _restore_environments(self, saved: Checkpoint) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The episodes of", RuntimeWarning)  # said below, in one line
                cut = self.sampler.load_state_dict(saved.sampler_state()).cut
            if cut:
                some = f"{len(cut)} of {self.sampler.spec.B} environments"
                warn(f"In {some}, the episodes in progress were cut: for env {min(cut)}, {cut[min(cut)]}.")
        except SamplerStateUnavailable as reason:
            # Other seeds than at the start, or the run would play its first episodes again.
            seeds = np.random.SeedSequence([self.config.sampler.seed, self.learner.steps])
            self.sampler.reset(seed=int(seeds.generate_state(1)[0]) if self.learner.steps else None)
            if self.learner.replay is not None:
                self.learner.replay.cut()
            warn(f"The episodes in progress were cut, and new ones begin: {reason}.")

    def run(self) -> None:
        """Train to the end, or until a signal. Either way, the newest checkpoint is then up to date."""
        learner, signals = self.learner, self._signals
        total = math.ceil(learner.settings.steps / learner.steps_per_iteration) * learner.steps_per_iteration
        with signals.deferred(self.config.checkpoint.grace), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot write the log", RuntimeWarning)  # the next checkpoint says so
            self._checkpoint()  # at the start, this finds a folder that cannot be written before any work is at stake
            with status_line(learner.steps, total) as show:
                while not learner.finished and signals.signal is None:
                    returns = self._iterate()
                    try:
                        show(learner.steps, returns)
                    except BrokenPipeError:  # Ctrl-C ends a `| tee` too
                        self._checkpoint()
                        raise
                    except OSError:  # stdout may be a file on the disk that is full
                        pass
                    if time.monotonic() >= self._next_checkpoint_time and signals.signal is None:
                        self._checkpoint_if_possible()
            self._checkpoint()
            if signals.signal is not None:
                name = shlex.quote(self.folder.name)
                echo(f"Stopped at step {learner.steps:,}. To go on: rlbuffers train --resume {name}")

    def _iterate(self) -> list[float]:
        """The rollouts and updates of one log row, unless a signal ends them. Gives the episodes' returns."""
        learner, signals, log = self.learner, self._signals, self.log
        first_step, losses, returns = learner.steps, list[float](), list[float]()
        while learner.steps < first_step + learner.log_interval and not learner.finished:
            if (rollout := self._collect()) is None:
                break
            log.add(rollout)
            returns += learner.returns(rollout)
            with log.timed("learning"):
                for loss in learner.learn(rollout):
                    losses.append(loss)
                    if signals.grace_expired:
                        break
            if signals.grace_expired:
                warn("The last update outlasted checkpoint.grace, and the rest of its gradient steps are left out.")
                break
        # The learner's step count is logged, because cloning counts the dataset's steps and not the rollouts'.
        if learner.steps > first_step:
            updates = log.totals.get(UPDATES, 0) + len(losses)
            log.write({STEPS: learner.steps, UPDATES: updates, "Return": returns, "loss": losses})
        return returns

    def _collect(self) -> Rollout | None:
        """The next rollout, or None if it failed after a signal."""
        try:
            with self._signals.interruptible():
                return self.learner.collect(self.sampler)
        except (GraceExpired, Exception) as error:
            if self._signals.signal is None:
                raise
            timed_out = isinstance(error, GraceExpired)
            self._sampler_failure = SamplerStateUnavailable(
                f"the last rollout {'outlasted checkpoint.grace' if timed_out else 'failed'}"
            )
            return None

    def _checkpoint_if_possible(self) -> None:
        """A full disk is no reason to throw the work away: there may be room again by the next time."""
        try:
            self._checkpoint()
        except _CheckpointFailed as error:
            warn(f"{error} Training goes on, and tries again in {self.config.checkpoint.seconds:g} s.")
        self._next_checkpoint_time = time.monotonic() + self.config.checkpoint.seconds

    def _checkpoint(self) -> None:
        steps = self.learner.steps
        state = None if steps == self._checkpoint_steps else self._sampler_state()
        try:
            log_state = self.log.state_dict()
            if state is None:
                return
            with self.folder.new_checkpoint(steps) as draft:
                lost = checkpoint.save(draft, self.config.to_data(), log_state, self.learner, state)
        except (OSError, RLBuffersError) as error:
            cause = str(getattr(error.__cause__ or error, "strerror", None) or error).rstrip(".")
            earlier = "" if self._checkpoint_steps is None else f" The one of step {self._checkpoint_steps:,} is whole."
            raise _CheckpointFailed(f"Cannot write a checkpoint in {self.folder.name}: {cause}.{earlier}") from None
        self._checkpoint_steps = steps
        if not lost and isinstance(state, dict):
            lost = next((f"for env {b}, {why}" for b, why in enumerate(state["not_copied"]) if why), "")
        if lost and not self._warned_of_cuts:
            warn(f"Resuming from this checkpoint will cut the episodes in progress: {lost}.")
        self._warned_of_cuts = bool(lost)
        if self._rollout_error and self._signals.signal is None:
            raise self._rollout_error

    def _sampler_state(self) -> dict[str, Any] | SamplerStateUnavailable:
        try:
            with self._signals.interruptible():
                return self._sampler_failure or self.sampler.state_dict()
        except GraceExpired:
            return SamplerStateUnavailable("copying the environments outlasted checkpoint.grace")
        except WorkerError as error:  # the learner is still worth keeping
            if getattr(self.learner.settings, "overlap", False):
                self._rollout_error = error
            return SamplerStateUnavailable(str(error).splitlines()[0].rstrip("."))


class _CheckpointFailed(RLBuffersError):
    """A checkpoint could not be written."""
