"""Holds a reading to the layer's own code: outputs and gradients, in float64, at other sizes.

Both run on one copy, with dropout off. A part that has to be called is a random function here.
"""

import math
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
_WIDE, _RANK = 1536, 32


class _Verifier(Runner):
    def __init__(self, layer: nn.Module, widths: dict[str, tuple[int, int]]) -> None:
        super().__init__(layer, torch.float64)
        # `nn.MultiheadAttention` is one operator, whose matmuls can't be seen.
        self._saves_work = not any(isinstance(m, nn.MultiheadAttention) for m in layer.modules())
        self._parts = {path: self.copy.matrix(each, torch.float64) for path, each in widths.items()}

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
        at = {"linear": 1, "matmul": 1, "addmm": 2}.get(op, len(args))
        if self._saves_work and at < len(args) and args[at].dim() == 2:
            x, matrix = args[at - 1], args[at].t() if op == "linear" else args[at]
            if min(matrix.shape) > _WIDE:  # a few of its rows, for a few mixtures of the inputs
                mixing = torch.arange(_RANK * len(matrix)).square().sin().view(-1, _RANK).to(x)
                few = matrix[:_RANK].t() if op == "linear" else matrix[:_RANK]
                args = (*args[: at - 1], x @ mixing / math.sqrt(_RANK), few, *args[at + 1 :])
        return super().run(op, function, args, kwargs)


def verify(
    layer: nn.Module, form: Form, case: Case, reading: Reading, widths: dict[str, tuple[int, int]],
    rates: dict[str, float],
) -> None:  # fmt: skip
    """`widths` has those of the input and the output of each part that is called. `rates` are
    attributes to set, on which the reading claims not to depend."""
    runner, sizes = _Verifier(layer, widths), sizes_for(form, case, SIZES)
    copy, inputs = runner.copy, []
    for name, rate in rates.items():
        path, _, key = name.rpartition(".")
        setattr(copy.module.get_submodule(path), key, rate)
    sublayers = [s._replace(scale=s.scale / (1 - s.drop_path)) for s in reading.block.sublayers]
    block = with_rates(reading.block._replace(sublayers=tuple(sublayers)), repeat(0.0))

    def note(tensor: Tensor, _: tuple, spec: Any) -> Tensor:
        is_free = tensor.is_floating_point() and not getattr(spec, "is_zero", False)
        inputs.append(tensor.requires_grad_(is_free))
        return tensor

    def results(is_ours: bool) -> tuple[list[Any], Any]:
        inputs.clear()
        copy.generator.manual_seed(1)
        arguments = make_arguments(
            form, case, sizes, copy, note, lambda _, __, run, args: run(*args), sizes.values["past"]
        )
        with runner:
            if is_ours:
                output = run_alone(copy.module, reading, Described(copy.module, block), arguments)
            else:
                output = call_own(copy.module, arguments, form.positional)
        found = leaves(output)
        if not (form.records and case == Case()):
            return found, []
        roots = [each for each in (*inputs, *copy.seeds) if each.requires_grad]
        incoming = torch.arange(found[0].numel()).cos().view(found[0].shape).double()
        return found, torch.autograd.grad(found[0], roots, incoming, True, materialize_grads=True)

    try:
        (expected, right), (found, gradients) = results(False), results(True)
    except FAILURES as error:
        reason = f"it can't be verified, for {type(error).__name__}: {error}"
        raise Refusal(reason.partition("\n")[0]) from error
    floor = 1e-5 * max((float(each.norm()) for each in right), default=0.0)
    if not all(map(_is_close, gradients, right, repeat(GRADIENTS), repeat(floor))):
        raise Refusal("its gradients are not those of its operators")
    if len(found) != len(expected) or not all(map(_is_close, found, expected, repeat(OUTPUTS))):
        sizes_of_1 = f" when its {' and '.join(sorted(case.ones))} is 1" * bool(case.ones)
        raise Refusal(f"it computes something other than its operators show{sizes_of_1}")


def _is_close(found: Any, expected: Any, tolerance: float, floor: float = 0.0) -> bool:
    if not isinstance(expected, Tensor) or not isinstance(found, Tensor):
        return found is expected
    if found.shape != expected.shape:
        return False
    error = (found.double() - expected.double()).norm()
    return bool(error <= tolerance * expected.double().norm() + floor)
