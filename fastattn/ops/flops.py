"""Tells torch's FLOP counter of our operators' formulas, once a program has imported it.

That module imports Triton, so `import fastattn` can't. As torch's own formulas do, ours count
matmuls alone, and give no discount for a mask.

They count attention's scores again in backward. A fused layer calls no submodule, so a counter
lists its FLOPs under the outermost module that is called.
"""

import sys
from collections.abc import Callable
from typing import Any

from fastattn import internals

_formulas: dict[Any, Callable[..., int]] = {}


def define(operator: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the operator's arguments."""
    _formulas[operator.overloadpacket] = lambda *arguments, out_val=None: formula(*arguments)
    publish()


def publish() -> None:
    if (module := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    # A counter copies the registry as it is made, so one that is running needs them too.
    for owner in (module, *internals.running_flop_counters()):
        for operator, formula in _formulas.items():
            owner.flop_registry.setdefault(operator, formula)
