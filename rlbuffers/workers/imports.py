"""What a worker does around each import."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from rlbuffers.workers.generators import ProcessGenerators
from rlbuffers.workers.status import WorkerStatus


class ImportHook:
    """An import leaves the process-wide generators as they were: a module that calls `np.random.seed(42)` would give
    every worker the same numbers. It also counts as progress, since a first constructor may import for longer than
    `timeout` allows a step.

    The functions in `listeners` get each module once it has run.
    """

    def __init__(self, generators: ProcessGenerators, status: WorkerStatus) -> None:
        self._generators, self._status = generators, status
        self._seen: set[str] = set()
        self._importing = False
        self.listeners: list[Callable[[ModuleType], None]] = []
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._seen:
            self._seen.add(name)
            self._status.note_progress()
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := getattr(finder, "find_spec", lambda *_: None)(name, path, target):
                if type(spec.loader) is SourceFileLoader:
                    spec.loader = _HookedLoader(spec.loader.name, spec.loader.path, self)
                return spec
        return None

    def run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        if self._importing or threading.current_thread() is not threading.main_thread():
            execute(module)
        else:
            state, self._importing = self._generators.get_state(), True
            try:
                execute(module)
            finally:
                self._importing = False
                self._generators.set_state(state)
        for listener in self.listeners:
            listener(module)


class _HookedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, hook: ImportHook) -> None:
        super().__init__(name, path)
        self._hook = hook

    def exec_module(self, module: ModuleType) -> None:
        self._hook.run(super().exec_module, module)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return SourceFileLoader, (self.name, self.path)
