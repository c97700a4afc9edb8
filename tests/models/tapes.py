"""CUDA graphs without a GPU."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from fastattn.models import replay


class Tape(TorchDispatchMode):
    """A CUDA graph without a GPU: replays a step's operators on the tensors that it saw."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        assert not waits, f"{op} needs a host sync"
        assert op is not torch.ops.aten.lift_fresh.default, "a tensor is copied from the host"
        self.calls.append((op, (args, kwargs or {}), result := op(*args, **kwargs or {})))
        return result

    def replay(self):
        fresh = {}
        for op, arguments, recorded in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: fresh.get(id(t), t), arguments)
            results = tree_flatten(op(*args, **kwargs))[0]
            fresh.update(zip(map(id, tree_flatten(recorded)[0]), results, strict=True))


def install(monkeypatch):
    """Stands in for `torch.cuda` in `replay`, and lists what is asked of it in `events`."""
    events, cuda = [], SimpleNamespace(fails=False)

    @contextmanager
    def on_side_stream(device):
        events.append("side")
        yield

    class Graph(Tape):
        def replay(self):
            events.append("replay")
            super().replay()

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op._schema.is_mutable:
                self.overwritten.append((args[0].detach(), args[0].clone()))
            return super().__torch_dispatch__(op, types, args, kwargs)

    def capture(work):
        events.append("capture")
        graph = Graph()
        graph.overwritten = []
        with graph:
            work()
        for tensor, before in reversed(graph.overwritten):  # a capture runs nothing
            tensor.copy_(before)
        if cuda.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        return graph

    vars(cuda).update(device=lambda _: nullcontext(), events=events)
    monkeypatch.setattr(replay, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr(replay, "capture", capture)
    monkeypatch.setattr(replay, "can_capture", lambda _: True)
    monkeypatch.setattr(replay, "on_side_stream", on_side_stream)
    return cuda
