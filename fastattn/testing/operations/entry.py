"""What an entry says about its operation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fastattn.testing.accuracy import Verdict, measure
from fastattn.testing.operations.case import Cases


class Sample(NamedTuple):
    """What an example is built from. The caller picks the sizes, the dtype and the device."""

    source: Tensor  # (batch, keys, width)
    target: Tensor  # (batch, queries, width)
    padding: Tensor  # (batch, keys), True at the end of a source
    parameter: Callable[..., Tensor]  # of a shape, which must not depend on batch or length
    dropout_p: float
    heads: int = 1
    key_heads: int = 1


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One public function.

    Attributes:
        formula: The definition. It takes the same arguments, and with dropout the mask as `keep`.
        example: A valid call with every argument. It is traced too, so it must not read a
            tensor's values or draw random numbers.
        keep: The dropout mask that the kernels draw for these arguments after this seed.
        cases: Those of `fastattn check` on a device: one for each tile setting. A function that
            launches only another's kernels has none.
        also_valid: By argument, the changes of the bad-input sweep that leave the example valid.
        also_valid_on_gpu: The same for values that only the CPU checks, to spare a host sync.
    """

    function: Callable[..., Any]
    formula: Callable[..., Any]
    example: Callable[[Sample], dict[str, Any]]
    keep: Callable[[dict[str, Any], int], Tensor] | None = None
    cases: Callable[[str], Cases] | None
    also_valid: dict[str, str] = field(default_factory=dict)
    also_valid_on_gpu: dict[str, str] = field(default_factory=dict)

    def measure(
        self, inputs: dict[str, Any], seed: int = 0, through: Callable[..., Any] | None = None
    ) -> list[Verdict]:
        """Judge one call by the accuracy rule. `through` is called in the function's place."""
        function = through or self.function
        if self.keep is None or not inputs.get("dropout_p"):
            return measure(function, self.formula, inputs, seed)
        keep = self.keep(inputs, seed)
        verdicts = measure(function, partial(self.formula, keep=keep), inputs, seed)
        return verdicts + _kept_share(keep, inputs["dropout_p"])


def _kept_share(keep: Tensor, dropout_p: float) -> list[Verdict]:
    """The formula is given the kernels' own mask, so the mask needs a check. Lists a failure."""
    deviation = math.sqrt(dropout_p * (1 - dropout_p) / keep.numel())
    error = abs(float(keep.float().mean()) - (1 - dropout_p))
    verdict = Verdict("share kept by dropout", error, 6 * deviation)
    return [] if verdict.ok else [verdict]
