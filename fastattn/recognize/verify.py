"""Holds a reading to the layer's own code: outputs and gradients, in float64, at other sizes.

Both run on one copy, with dropout off. A part that has to be called is a random function here.
"""

from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.blocks.block import with_rates
from fastattn.blocks.layer import Described
from fastattn.recognize.copies import call_own
from fastattn.recognize.forms import Form
from fastattn.recognize.graph import Refusal, leaves
from fastattn.recognize.inputs import Case, make_arguments, sizes_for
from fastattn.recognize.reading import Reading, run_alone
from fastattn.recognize.trace import FAILURES, Runner

SIZES = [3, 2, 4, 6, 9]
# A layer may round to float32 inside. That can put a unit on ReLU's other side, for the gradients.
OUTPUTS, GRADIENTS = 1e-4, 2e-2


class _Verifier(Runner):
    def __init__(self, layer: nn.Module, widths: dict[str, tuple[int, int]]) -> None:
        super().__init__(layer, torch.float64)
        self._parts = {path: self.copy.matrix(each, torch.float64) for path, each in widths.items()}
        for module in self.copy.module.modules():
            if vars(module).get("gradient_checkpointing"):
                module.gradient_checkpointing = False

    def call(self, path: str, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if path in self._parts:
            return (args[0] @ self._parts[path]).tanh()
        return super().call(path, module, *args, **kwargs)

    def run(self, op: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op in (
            "rand",
            "bernoulli",
        ):  # stochastic depth keeps every branch, and its factor is taken out below
            return super().run(op, function, args, kwargs).fill_(0.999 if op == "rand" else 1)
        return super().run(op, function, args, kwargs)


def verify(
    layer: nn.Module, form: Form, case: Case, reading: Reading, widths: dict[str, tuple[int, int]]
) -> None:
    """`widths` has those of the input and the output of each part that is called."""
    runner, sizes = _Verifier(layer, widths), sizes_for(form, case, SIZES)
    copy, inputs = runner.copy, []
    sublayers = [s._replace(scale=s.scale / (1 - s.drop_path)) for s in reading.block.sublayers]
    block = with_rates(reading.block._replace(sublayers=tuple(sublayers)), repeat(0.0))

    def note(tensor: Tensor, _: tuple, spec: Any) -> Tensor:
        is_free = tensor.is_floating_point() and not getattr(spec, "is_zero", False)
        inputs.append(tensor.requires_grad_(is_free))
        return tensor

    def results(is_ours: bool) -> list[Any]:
        inputs.clear()
        copy.generator.manual_seed(1)
        arguments = make_arguments(
            form, case, sizes, copy, note, lambda _, __, run, args: run(*args), sizes.values["past"]
        )
        if is_ours:
            output = run_alone(copy.module, reading, Described(copy.module, block), arguments)
        else:
            with runner:
                output = call_own(copy.module, arguments, form.positional)
        found = leaves(output)
        if form.records and case == Case():
            roots = [each for each in (*inputs, *copy.seeds) if each.requires_grad]
            incoming = torch.arange(found[0].numel()).cos().view(found[0].shape).double()
            found.append(torch.autograd.grad(found[0], roots, incoming, True, allow_unused=True))
        return found

    try:
        expected, found = results(False), results(True)
    except FAILURES as error:
        reason = f"it can't be verified, for {type(error).__name__}: {error}"
        raise Refusal(reason.partition("\n")[0]) from error
    if form.records and case == Case():
        pairs = [
            [0 * (b if a is None else a) if x is None else x for x in (a, b)]
            for a, b in zip(found.pop(), expected.pop(), strict=True)
            if a is not None or b is not None
        ]
        floor = max(float(b.norm()) for _, b in pairs) * 1e-5
        if not all(_is_close(a, b, GRADIENTS, floor) for a, b in pairs):
            raise Refusal("its gradients are not those of its operators")
    if len(found) != len(expected) or not all(map(_is_close, found, expected, repeat(OUTPUTS))):
        sizes_of_1 = f" when its {' and '.join(sorted(case.ones))} is 1" * bool(case.ones)
        raise Refusal(f"it computes something else than its operators show{sizes_of_1}")


def _is_close(found: Any, expected: Any, tolerance: float, floor: float = 0.0) -> bool:
    if not isinstance(expected, Tensor) or not isinstance(found, Tensor):
        return found is expected
    if found.shape != expected.shape:
        return False
    error = (found.double() - expected.double()).norm()
    return bool(error <= tolerance * expected.double().norm() + floor)
