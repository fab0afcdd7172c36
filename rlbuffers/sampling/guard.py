"""The rules for calling any sampler: threads take turns, calls do not nest, and a closed sampler does no work."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, cast

from rlbuffers.core.errors import RLBuffersError
from rlbuffers.sampling.stream import Background

Method = TypeVar("Method", bound=Callable[..., Any])


class Guarded:
    """The base of a sampler, whose public methods are `guarded`. `_background` fills its streams' rollouts."""

    def __init__(self) -> None:
        self._lock, self._background = threading.RLock(), Background()
        self._calls_under_way, self._closed_by = 0, ""

    def close(self) -> None:
        self._closed_by = self._closed_by or "close()"

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """For work whose failure leaves the environments in mid-step."""
        try:
            yield
        except BaseException as error:
            self._close_after(error)
            raise

    def _close_after(self, error: BaseException) -> None:
        self._closed_by = self._closed_by or f"an earlier {type(error).__name__}"
        self.close()

    def _before_raising(self, error: BaseException) -> None:
        """Called with whatever a guarded method raises."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a sampler steps live environments, and cannot be pickled")


def guarded(method: Method, may_nest: bool = False) -> Method:
    @functools.wraps(method)
    def call(self: Guarded, /, *args: Any, **kwargs: Any) -> Any:
        if self._background.is_this_thread:
            raise in_another_call()
        with self._lock:
            if self._closed_by:
                raise RLBuffersError(f"This sampler was closed by {self._closed_by}. Make a new one.")
            if (outer_calls := self._calls_under_way) and not may_nest:
                raise in_another_call()
            try:
                self._calls_under_way = outer_calls + 1
                return method(self, *args, **kwargs)
            except BaseException as error:
                if self._closed_by == "close()" and isinstance(error, Exception):  # by a signal handler or a thread
                    raise RLBuffersError("This sampler was closed by close() while it was at work.") from None
                self._before_raising(error)
                raise
            finally:
                self._calls_under_way = outer_calls

    return cast(Method, call)


def guarded_but_nestable(method: Method) -> Method:
    """For a method that the policy, an environment or a signal handler may call in the middle of another."""
    return guarded(method, may_nest=True)


def in_another_call() -> RLBuffersError:
    return RLBuffersError(
        "This sampler is in the middle of another call, which a signal handler, the policy or an environment has "
        "interrupted. Set a flag there, and make this call between rollouts."
    )
