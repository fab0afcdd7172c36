"""The thin CUDA layer of a `GpuSampler`: upload, call or replay, download, wait."""

from __future__ import annotations

from typing import Any

import torch

from rlbuffers.buffers.cuda import PageLock, Uploader
from rlbuffers.buffers.step import Step
from rlbuffers.buffers.storage import Storage
from rlbuffers.buffers.tensors import to_torch
from rlbuffers.core.errors import ConfigError
from rlbuffers.core.tree import is_tensor, leaves, named_leaves, tree_map
from rlbuffers.core.varying import Jagged
from rlbuffers.sampling.policy.actor import Actor, PolicyCall, call_module
from rlbuffers.schema.heap import gathered, has_spans

_WARM_UP_CALLS = 3  # libraries choose kernels and allocate on their first calls, which a capture forbids


class CudaCalls:
    """Runs a module on a stream of its own, so that a learner on the default stream is not held up."""

    def __init__(self, device: str, capture: bool) -> None:
        self._device, self._capture = torch.device(device), capture
        self._stream = torch.cuda.Stream(self._device)
        self._done = torch.cuda.Event()
        self._locks: dict[Storage, PageLock] = {}
        self._uploaders: dict[range, Uploader] = {}
        self._graphs: dict[range, tuple[Any, Any, Any]] = {}
        self._sources: dict[tuple[Actor, int], list[torch.Tensor]] = {}

    def call_once(self, module: Any, storage: Storage, columns: range) -> Any:
        step = to_torch(gathered(storage.following[columns.start : columns.stop]), self._device)
        return call_module(module, step)

    def caller(self, module: Any, identity: Any, actor: Actor, example: Step | None) -> PolicyCall:
        """`example` has the inputs for a capture. Without one, the module is called in the ordinary way."""
        if has_spans(actor.storage.following):
            return self.caller_of_any_size(module, actor)
        stream, done, columns, steps = self._stream, self._done, actor.columns, actor.tensor_steps
        if actor.storage not in self._locks:
            self._locks[actor.storage] = PageLock(actor.storage.arena, self._device)
        if columns not in self._uploaders:
            with torch.inference_mode(False):
                self._uploaders[columns] = Uploader(steps[0], self._device)
        uploader, sources = self._uploaders[columns], self._sources
        stream.wait_stream(torch.cuda.current_stream(self._device))  # the learner's last update, or a replica's
        graph = outputs = None
        if self._capture and example is not None:
            if identity is None or self._graphs.get(columns, (None,))[0] != identity:
                self._graphs.pop(columns, None)
                self._graphs[columns] = (identity, *self._record(module, uploader, to_torch(example)))
            _, graph, outputs = self._graphs[columns]

        def call(t: int) -> Any:
            if (actor, t) not in sources:
                sources[actor, t] = leaves(steps[t])
            with torch.cuda.stream(stream):
                uploader.upload(sources[actor, t])
                if graph is None:
                    answer = call_module(module, uploader.tree, uploader.tensors)
                else:
                    graph.replay()
                    answer = outputs
                answer = tree_map(_download, answer)
                done.record()
            # Only now may the answer be read, and the workers overwrite what was being uploaded.
            done.synchronize()
            return answer

        return call

    def caller_of_any_size(self, module: Any, actor: Actor) -> PolicyCall:
        """The sizes differ at every step, so there are no fixed tensors to upload into."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

        def call(t: int) -> Any:
            with torch.cuda.stream(self._stream):
                answer = tree_map(_download, call_module(module, actor.gathered_step(t, str(self._device))))
            self._stream.synchronize()
            return answer

        return call

    def _record(self, module: Any, uploader: Uploader, example: Any) -> tuple[Any, Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            uploader.upload(leaves(example))
            for _ in range(_WARM_UP_CALLS):
                call_module(module, uploader.tree, uploader.tensors)
            try:
                with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                    outputs = call_module(module, uploader.tree, uploader.tensors)
            except RuntimeError as error:
                raise ConfigError(
                    "The policy cannot be captured as a CUDA graph. It must use fixed shapes and never read a "
                    "value on the host: no .item(), boolean indexing, rb.pack or rb.to_pyg, and distributions "
                    "need validate_args=False. Change it, or set cuda_graph=False."
                ) from error
        for path, leaf in named_leaves(outputs):
            if not (is_tensor(leaf) and leaf.is_cuda):
                raise ConfigError(
                    f"With cuda_graph=True the policy must return only CUDA tensors, but {path or 'its action'} "
                    "is not one, and would never change. Compute it on the device, or set cuda_graph=False."
                )
        return graph, outputs

    def close(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()
        for cache in (self._uploaders, self._graphs, self._sources):
            cache.clear()


def _download(leaf: Any) -> Any:
    if isinstance(leaf, Jagged):
        return leaf._map(_download)
    return leaf.to("cpu", non_blocking=True) if is_tensor(leaf) else leaf
