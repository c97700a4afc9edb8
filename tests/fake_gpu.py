"""A stand-in for CUDA's clocks and memory counters, to run the code that times without a GPU."""

from types import SimpleNamespace

import torch

from fastattn import internals
from fastattn.bench import timing

EVENT_MS = 2.0
PEAK_BYTES = 3_000_000


def install(monkeypatch):
    """Returns the list that gains the name of each call that orders the GPU's work."""
    calls = []

    def event(enable_timing):
        return SimpleNamespace(
            record=lambda: calls.append("record"), elapsed_time=lambda _: EVENT_MS
        )

    cuda = SimpleNamespace(
        Event=event,
        synchronize=lambda: calls.append("synchronize"),
        reset_peak_memory_stats=lambda: None,
        memory_allocated=lambda: 1000,
        max_memory_allocated=lambda: 1000 + PEAK_BYTES,
    )
    assert all(hasattr(torch.cuda, name) for name in vars(cuda))
    flush = SimpleNamespace(zero_=lambda: calls.append("flush"))
    stand_in = SimpleNamespace(cuda=cuda, uint8=torch.uint8, empty=lambda *_, **__: flush)
    monkeypatch.setattr(timing, "torch", stand_in)
    monkeypatch.setattr(timing, "ROUNDS", (2, 2))
    monkeypatch.setattr(internals, "cuda_sleep", lambda cycles: calls.append("sleep"))
    return calls
