"""The one accuracy rule.

For outputs and every gradient, the relative L2 error against float64 is at most twice that of the
unfused formula with each step rounded to the dtype, plus 2 eps (TF32's where that is on). A result
that is exactly zero has no relative error, and gets an absolute floor on its RMS instead. An
infinity has to be matched exactly.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

TF32_EPS = 2.0**-10
ZERO_FLOOR = 1e-5  # what float32 leaves of a sum of unit-sized terms that should cancel
FLOAT64_NOISE = 1e-12  # and what float64 leaves of it


@dataclass(frozen=True)
class Verdict:
    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed  # False for NaN

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, allowed {self.allowed:.3g}"


@contextmanager
def tf32() -> Iterator[None]:
    """Allow TF32 in the block, for torch, for the kernels and in the rule."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def judge(name: str, result: Tensor, unfused: Tensor, exact: Tensor) -> Verdict:
    """Apply the rule to one tensor, given the formula's value in the dtype and in float64."""
    if (result.shape, result.dtype) != (unfused.shape, unfused.dtype):
        got, expected = (f"{tuple(t.shape)} {t.dtype}" for t in (result, unfused))
        return Verdict(f"{name} is {got}, not {expected}", math.inf, 0.0)
    eps = torch.finfo(result.dtype).eps
    if result.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        eps = TF32_EPS
    result, unfused, exact = (t.detach() for t in (result, unfused, exact))
    if not math.isfinite(size := _rms(exact)):
        matched = exact.isinf() & (result == exact) & (unfused == exact)  # any other gives NaN
        result, unfused, exact = (t.masked_fill(matched, 0) for t in (result, unfused, exact))
        size = _rms(exact)
    error, baseline = (_rms(t.double() - exact) for t in (result, unfused))
    if size < FLOAT64_NOISE:
        return Verdict(name, error, 2 * baseline + max(2 * eps, ZERO_FLOOR))
    return Verdict(name, error / size, 2 * baseline / size + 2 * eps)


def measure(
    fused: Callable[..., Any], formula: Callable[..., Any], inputs: dict[str, Any], seed: int = 0
) -> list[Verdict]:
    """Judge `fused(**inputs)` by `formula(**inputs)`: each output, and each input's gradient.

    Both return a tensor or a tuple of them. Inputs keep their strides, and those that require a
    gradient get one. Each call follows `torch.manual_seed(seed)`.
    """
    wide = {name: _widened(value) for name, value in inputs.items()}
    incoming: list[Tensor] = []

    def run(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        outputs = function(**arguments)
        outputs = (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
        results = {f"output {i}" if i else "output": out for i, out in enumerate(outputs)}
        leaves = {name: t for name, t in arguments.items() if getattr(t, "requires_grad", False)}
        if leaves:
            if not incoming:
                generator = torch.Generator().manual_seed(seed + 1)
                incoming.extend(torch.randn(t.shape, generator=generator).to(t) for t in outputs)
            pairs = [
                (t, g.to(t)) for t, g in zip(outputs, incoming, strict=True) if t.requires_grad
            ]
            gradients: Sequence[Tensor] = [torch.zeros_like(leaf) for leaf in leaves.values()]
            if pairs:  # or no output depends on any of them
                roots, seeds = zip(*pairs, strict=True)
                gradients = torch.autograd.grad(
                    roots, list(leaves.values()), seeds, materialize_grads=True
                )
            results |= {f"{name} gradient": g for name, g in zip(leaves, gradients, strict=True)}
        return results

    results, unfused, exact = run(fused, inputs), run(formula, inputs), run(formula, wide)
    return [judge(name, results[name], unfused[name], exact[name]) for name in exact]


def assert_accurate(
    fused: Callable[..., Any], formula: Callable[..., Any], inputs: dict[str, Any], seed: int = 0
) -> None:
    """Raise AssertionError, naming each tensor that `measure` finds outside the rule."""
    failures = [str(verdict) for verdict in measure(fused, formula, inputs, seed) if not verdict.ok]
    if failures:
        raise AssertionError("; ".join(failures))


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(max(tensor.numel(), 1))


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value
