"""How objects travel between the caller and its workers."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from rlbuffers.buffers.sharing import reduce_shared
from rlbuffers.core.errors import ConfigError


class Pickler(cloudpickle.Pickler):
    """Closures and what a script or notebook defines go by value, and shared buffers by reference."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray:
            return reduce_shared(obj) or NotImplemented
        if isinstance(obj, type | FunctionType):
            _send_by_value_unless_importable(obj.__module__)
        return super().reducer_override(obj)


class ReplyPickler(Pickler):
    """For a worker's replies. A class that came from the caller's script goes back by name, since cloudpickle
    would otherwise overwrite the original's methods with their copies."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<locals>" not in obj.__qualname__:
            return _from_main, (obj.__qualname__,)
        return super().reducer_override(obj)


class _StartPickler(Pickler):
    """While a process starts, multiprocessing's own values, arrays and pipes can travel too."""

    def reducer_override(self, obj: Any) -> Any:
        reduce = ForkingPickler._extra_reducers.get(type(obj))  # type: ignore[attr-defined]
        if reduce and reduce.__module__.removeprefix("multiprocessing.") in ("sharedctypes", "heap", "connection"):
            return reduce(obj)
        return super().reducer_override(obj)


def dumps(obj: Any, pickler: type[Pickler] = Pickler) -> bytes:
    file = io.BytesIO()
    pickler(file, pickle.HIGHEST_PROTOCOL).dump(obj)
    return file.getvalue()


class Parcel:
    """An argument of a new process. A forked one inherits it as it is. For any other it is pickled while the process
    starts, but its `data` `follows` through the worker's own pipe: `multiprocessing` would wait for ever to hand a
    large argument to a process that has died. It is unpickled only in `open`, where a failure can be reported."""

    def __init__(self, contents: Any, follows: bool = False) -> None:
        self._contents, self.follows = contents, follows
        self.data: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            self.data = dumps(self._contents, _StartPickler)
        except Exception as error:
            raise ConfigError(
                f"make_env and observe must be sent to the workers, but cannot be pickled: {error} "
                "Create that object inside make_env, or pass start_method='fork'."
            ) from error
        return Parcel, (None, True)

    def open(self) -> Any:
        return self._contents if self.data is None else pickle.loads(self.data)


@functools.cache
def _send_by_value_unless_importable(name: str | None) -> None:
    """A module that was loaded from a path, as plugins and test files are, cannot be imported by its name."""
    module, top = sys.modules.get(name or ""), (name or "").partition(".")[0]
    if top == "__main__" or module is None or not str(getattr(module, "__file__", "")).endswith(".py"):
        return
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if not any(finder.find_spec(top, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(module)


def _from_main(qualified: str) -> Any:
    return functools.reduce(getattr, qualified.split("."), sys.modules["__main__"])
