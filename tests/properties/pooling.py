"""The accuracy rule on enough elements to be fair, however small the call.

The rule compares two rounding errors, and in a few numbers the formula's can be next to nothing by
luck. So a small call is made on several draws of values, and each tensor is judged once, on all of
them together. Shapes and dtypes decide the number of draws, so this is no retry.
"""

import math
from contextlib import nullcontext
from unittest import mock

import torch

import tests.nn.helpers
from fastattn.testing import accuracy
from tests.properties.catalogue import draw, run_case
from tests.properties.choices import replayed

# Half precision needs fewer: its formula rounds after every step, where the kernels sum in float32.
ENOUGH_ELEMENTS = {torch.float32: 256, torch.float16: 16, torch.bfloat16: 16}
MOST_DRAWS = 8


def pooled_verdicts(check, choices):
    """A verdict for each tensor that the case puts to the rule."""
    draws = [_unjudged(run_case, check, choices)]
    needed = max((_draws_for(unfused) for _, (_, unfused, _) in draws[0]), default=1)
    draws += [_unjudged(draw, check, replayed(choices, step)) for step in range(1, needed)]

    verdicts = []
    for entries in zip(*draws, strict=True):
        labels, trios = zip(*entries, strict=True)
        ((name, in_tf32),) = set(labels)
        with accuracy.tf32() if in_tf32 else nullcontext():
            verdicts.append(accuracy.judge(name, *map(torch.stack, zip(*trios, strict=True))))
    return verdicts


def _draws_for(tensor):
    enough = ENOUGH_ELEMENTS[tensor.dtype]
    return min(math.ceil(enough / (tensor.numel() or enough)), MOST_DRAWS)


def _unjudged(run, check, choices):
    """Run the case, and keep what it would have judged. Its other assertions hold on each draw."""
    entries = []

    def keep(name, *trio):
        in_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        entries.append(((name, in_tf32), [tensor.detach() for tensor in trio]))
        return accuracy.Verdict(name, 0.0, 0.0)

    with (
        mock.patch.object(accuracy, "judge", keep),
        mock.patch.object(tests.nn.helpers, "judge", keep),
    ):
        run(check, choices)
    return entries
