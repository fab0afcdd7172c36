"""Misuses of a vector environment. Each is also the error that code written for Gymnasium's would catch."""

from __future__ import annotations

import multiprocessing

from gymnasium import error

from rlbuffers.core.errors import RLBuffersError, WaitTimeout


class Closed(RLBuffersError, error.ClosedEnvironmentError):
    """A vector environment was used after `close`, or after a failure that closed it."""


class ResetNeeded(RLBuffersError, error.ResetNeeded):
    """An environment was stepped before its first reset, or after its end with autoreset disabled."""


class AlreadyStepping(RLBuffersError, error.AlreadyPendingCallError):
    """A step, a reset or a call was started before the results of the last were received."""


class NotStepping(RLBuffersError, error.NoAsyncCallError):
    """Results were asked for, but their step, reset or call has not been started."""


class StepTimeout(WaitTimeout, multiprocessing.TimeoutError):
    """The results did not come in time. They can be waited for again."""
