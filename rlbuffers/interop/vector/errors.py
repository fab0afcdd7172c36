"""Misuses of a vector environment. Each is also the error that code written for Gymnasium's would catch."""

from __future__ import annotations

import multiprocessing

from gymnasium import error

from rlbuffers.core.errors import RLBuffersError, WaitTimeout


class Closed(RLBuffersError, error.ClosedEnvironmentError):
    """It was used after `close`, or after a failure that closed it."""


class ResetNeeded(RLBuffersError, error.ResetNeeded):
    """An environment was stepped before its first reset, or after its end with autoreset disabled."""


class AlreadyStepping(RLBuffersError, error.AlreadyPendingCallError):
    """An environment was sent an action before its last result was received."""


class NotStepping(RLBuffersError, error.NoAsyncCallError):
    """A result was asked for, but no action has been sent."""


class StepTimeout(WaitTimeout, multiprocessing.TimeoutError):
    """The results did not come in time. They can be waited for again."""
