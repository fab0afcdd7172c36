"""The loop of a run: collect, learn, log, and keep a checkpoint when one is due."""

from __future__ import annotations

import math
import shlex
import time
import warnings
from typing import Any

import numpy as np

from rlbuffers.buffers.rollout import Episode
from rlbuffers.cli import checkpoint
from rlbuffers.cli.checkpoint import Checkpoint, EnvironmentsLost
from rlbuffers.cli.config import Config
from rlbuffers.cli.display import say, status_line, warn
from rlbuffers.cli.run_folder import RunFolder
from rlbuffers.cli.stopping import Overdue, Stop
from rlbuffers.core.errors import RLBuffersError, WorkerError
from rlbuffers.recipes.learner import Learner
from rlbuffers.runs.log import RunLog
from rlbuffers.runs.names import STEPS, UPDATES
from rlbuffers.sampling.sampler import Sampler


class Training:
    """Starts at the beginning, or else where the checkpoint `saved` was."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        sampler: Sampler,
        learner: Learner,
        saved: Checkpoint | None,
        stop: Stop,
    ) -> None:
        self.config, self.folder, self.sampler, self.learner = config, folder, sampler, learner
        self._stop = stop
        self._checkpointed: int | None = None  # the steps of the newest checkpoint
        self._due = time.monotonic() + config.checkpoint.seconds
        self._lost: EnvironmentsLost | None = None
        self._warned = False
        if saved:
            saved.restore(learner)
            self._checkpointed = learner.steps
            say(f"Resuming {folder.name} from step {learner.steps:,}.")
            self._restore_environments(saved)
        # The params are for people and for the report. A resumed run reads its checkpoint's copy.
        params = {"name": config.env.id, **config.to_data()}
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always", RuntimeWarning)
            self.log = RunLog(folder.path, params, resume=saved.log if saved else False, subfolder=False)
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
        except EnvironmentsLost as reason:
            # Other seeds than at the start, or the run would play its first episodes again.
            seeds = np.random.SeedSequence([self.config.sampler.seed, self.learner.steps])
            self.sampler.reset(seed=int(seeds.generate_state(1)[0]) if self.learner.steps else None)
            if self.learner.replay is not None:
                self.learner.replay.cut()
            warn(f"The episodes in progress were cut, and new ones begin: {reason}.")

    def run(self) -> None:
        """Train to the end, or until a signal. Either way, the newest checkpoint is then up to date."""
        learner, stop = self.learner, self._stop
        total = math.ceil(learner.settings.steps / learner.steps_each) * learner.steps_each
        with stop.deferred(self.config.checkpoint.grace), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot write the log", RuntimeWarning)  # the next checkpoint says so
            self._checkpoint()  # at the start, this finds a folder that cannot be written before any work is at stake
            with status_line(learner.steps, total) as show:
                while not learner.finished and stop.signal is None:
                    episodes = self._iterate()
                    try:
                        show(learner.steps, episodes)
                    except BrokenPipeError:  # Ctrl-C ends a `| tee` too
                        self._checkpoint()
                        raise
                    except OSError:  # stdout may be a file on the disk that is full
                        pass
                    if time.monotonic() >= self._due and stop.signal is None:
                        self._checkpoint_if_possible()
            self._checkpoint()
            if stop.signal is not None:
                name = shlex.quote(self.folder.name)
                say(f"Stopped at step {learner.steps:,}. To go on: rlbuffers train --resume {name}")

    def _iterate(self) -> list[Episode]:
        """One rollout and its update, unless a signal ends the rollout. Returns the episodes that ended."""
        stop, log, losses = self._stop, self.log, []
        try:
            with stop.abandonable():
                rollout = self.sampler.collect()
        except (Overdue, Exception) as error:
            if stop.signal is None:
                raise
            late = isinstance(error, Overdue)
            self._lost = EnvironmentsLost(f"the last rollout {'outlasted checkpoint.grace' if late else 'failed'}")
            return []
        log.add(rollout)
        with log.timed("learning"):
            for loss in self.learner.learn(rollout):
                losses.append(loss)
                if stop.overdue:
                    warn("The last update outlasted checkpoint.grace, and the rest of its gradient steps are left out.")
                    break
        # The learner's steps, since cloning counts its dataset's and not the rollouts'.
        log.write({STEPS: self.learner.steps, UPDATES: log.totals.get(UPDATES, 0) + len(losses), "loss": losses})
        return rollout.episodes

    def _checkpoint_if_possible(self) -> None:
        """A full disk is no reason to throw the work away: there may be room again by the next time."""
        try:
            self._checkpoint()
        except _NotSaved as error:
            warn(f"{error} Training goes on, and tries again in {self.config.checkpoint.seconds:g} s.")
        self._due = time.monotonic() + self.config.checkpoint.seconds

    def _checkpoint(self) -> None:
        steps = self.learner.steps
        state = None if steps == self._checkpointed else self._sampler_state()
        try:
            logged = self.log.state_dict()
            if state is None:
                return
            with self.folder.new_checkpoint(steps) as draft:
                lost = checkpoint.save(draft, self.config.to_data(), logged, self.learner, state)
        except (OSError, RLBuffersError) as error:
            cause = str(getattr(error.__cause__ or error, "strerror", None) or error).rstrip(".")
            earlier = "" if self._checkpointed is None else f" The one of step {self._checkpointed:,} is whole."
            raise _NotSaved(f"Cannot write a checkpoint in {self.folder.name}: {cause}.{earlier}") from None
        self._checkpointed = steps
        lost = lost or next((f"for env {b}, {why}" for b, why in enumerate(state["not_copied"]) if why), "")
        if lost and not self._warned:
            warn(f"Resuming from this checkpoint will cut the episodes in progress: {lost}.")
        self._warned = bool(lost)

    def _sampler_state(self) -> Any:
        try:
            with self._stop.abandonable():
                return self._lost or self.sampler.state_dict()
        except Overdue:
            return EnvironmentsLost("copying the environments outlasted checkpoint.grace")
        except WorkerError as error:  # the learner is still worth keeping
            return EnvironmentsLost(str(error).splitlines()[0].rstrip("."))


class _NotSaved(RLBuffersError):
    """A checkpoint could not be written."""
