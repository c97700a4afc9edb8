"""The property that every entry gets: its example, at any sizes, strides and dtype."""

from functools import partial

import torch

from fastattn.testing.operations import ALL_OPERATIONS
from fastattn.testing.operations.entry import Sample
from tests.helpers import DEVICE, LAYOUTS, randn


def property_of(name):
    operation = ALL_OPERATIONS[name]

    def check(c):
        backend = c.backend()
        inputs = operation.example(_sample(c, dropout_p=0.25 if backend == "triton" else 0.0))
        inputs = c.varied(inputs, LAYOUTS[:-1])  # the last would change the values of indices
        with c.settings(backend):
            verdicts = operation.measure(
                inputs, through=c.with_strided_gradients(operation.function)
            )
        failures = [str(verdict) for verdict in verdicts if not verdict.ok]
        assert not failures, "; ".join(failures)

    check.__name__ = f"{name}_example"
    return check


def _sample(c, dropout_p):
    random = partial(randn, dtype=c.dtype())
    batch, queries, keys = c.size("batch", 2), c.size("queries", 20), c.size("keys", 40)
    width = c.one_of("width", 8, 16, 19, 32)
    lengths = torch.tensor([[c.size("length", keys)] for _ in range(batch)], device=DEVICE)
    return Sample(
        random(batch, keys, width),
        random(batch, queries, width),
        torch.arange(keys, device=DEVICE) >= lengths,
        partial(random, scale=0.5),
        c.one_of("dropout_p", 0.0, dropout_p),
        *c.one_of("heads, key heads", (1, 1), (2, 2), (2, 1)),
    )
