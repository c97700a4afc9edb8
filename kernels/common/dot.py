"""`tl.dot`, for matmuls that feed one another.

Tensor cores truncate a float32 operand to TF32, where cuBLAS rounds it first (triton#4574). That
shrinks a number by a fraction 2**-11 / (2 ln 2) on average, and attention's gradients pass through
four or five truncations. Rounding each operand would spill registers, so each matmul is scaled up
by the average loss instead.
"""

import triton
import triton.language as tl

TF32_CORRECTION = tl.constexpr(1.000704)


@triton.jit
def correct_tf32_bias(x: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Undo the bias of two truncations. `x` is a DTYPE matmul's result, or one of its operands."""
    return x * TF32_CORRECTION if DTYPE == tl.float32 and PRECISION == "tf32" else x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, for an `a` that was computed and so lies in registers."""
    return tl.dot(correct_tf32_bias(a, a.dtype, PRECISION), b, total, input_precision=PRECISION)
