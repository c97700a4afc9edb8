"""Activations, their derivatives and other elementwise functions on tiles, computed in float32.

They are built from `exp2`, which is one instruction on a GPU and also runs in the interpreter.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
# GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = tl.constexpr(1.5957691216057308)  # sqrt(8 / pi)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
QUICK_GELU_SLOPE = tl.constexpr(1.702)


@triton.jit
def shifted_exp(scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """exp(scores - row_max), which is 0 while a row has seen nothing but -inf."""
    return tl.exp2((scores - tl.where(row_max == -float("inf"), 0.0, row_max)) * LOG2_E)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh of a float32 tile, to a few units in the last place, from 0 to infinity."""
    # An exponential that overflows leaves 2 / inf = 0, which is the right limit.
    far = 1 - 2 / (tl.exp2(tl.abs(x) * (2 * LOG2_E)) + 1)
    # Near zero that difference cancels, so a least-squares polynomial takes over.
    square = x * x
    series = -0.333329299 + square * (
        0.133204218 + square * (-0.0526555444 + square * 0.0164107018)
    )
    return tl.where(square < 0.55 * 0.55, x + x * square * series, tl.where(x < 0, -far, far))


@triton.jit
def activate(pre: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative, in float32. The compiler drops whichever is unused."""
    x = pre.to(tl.float32)
    if ACTIVATION == "relu":
        value = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        derivative = tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "relu2":
        positive = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
        value = positive * positive
        derivative = 2 * positive
    else:
        gate, gate_derivative = _gate(pre, ACTIVATION)
        value = x * gate
        derivative = gate + x * gate_derivative
    return value, derivative


@triton.jit
def _gate(pre: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A smooth activation is x times a gate from 0 to 1. Returns that gate and its derivative."""
    x = pre.to(tl.float32)
    if ACTIVATION == "silu" or ACTIVATION == "quick_gelu":
        SLOPE: tl.constexpr = 1.0 if ACTIVATION == "silu" else QUICK_GELU_SLOPE
        gate = _reciprocal(1 + tl.exp2(x * (-LOG2_E * SLOPE)), pre.dtype)
        derivative = (gate - gate * gate) * SLOPE
    elif ACTIVATION == "gelu_tanh":
        square = x * x
        exponent = x * (square * (-LOG2_E * GELU_CUBIC) - LOG2_E * GELU_LINEAR)
        gate = _reciprocal(1 + tl.exp2(exponent), pre.dtype)
        derivative = (gate - gate * gate) * (square * (3 * GELU_CUBIC) + GELU_LINEAR)
    else:
        bell = tl.exp2(x * x * (-0.5 * LOG2_E))
        derivative = bell * NORMAL_PEAK
        if pre.dtype == tl.float32:
            gate = 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
        else:
            # Abramowitz and Stegun's 7.1.26 errs by 1e-7, and reuses the derivative's exponential.
            t = _reciprocal(1 + tl.abs(x) * (0.3275911 * SQRT_HALF), pre.dtype)
            series = 0.7107068705 + t * (-0.7265760135 + t * 0.5307027145)
            tail = bell * t * (0.127414796 + t * (-0.142248368 + t * series))
            gate = tl.where(x < 0, tail, 1 - tail)
    return gate, derivative


@triton.jit
def _reciprocal(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """1 / x for positive x, as precisely as a result in DTYPE needs."""
    return 1 / x if DTYPE == tl.float32 else reciprocal(x)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for normal, positive x. A division takes five more instructions, for range checks."""
    root = tl.rsqrt(x)
    return root * root
