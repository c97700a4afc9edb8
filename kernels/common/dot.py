"""`tl.dot`, for products that feed one another.

Tensor cores cut a float32 factor down to TF32, where cuBLAS rounds it first (triton#4574). A cut
takes 2**-11 / (2 ln 2) of a number on average, and attention's gradients lie four or five cuts
deep. Rounding each factor would spill registers, so a product is given that average back instead.
"""

import triton
import triton.language as tl

TWO_CUTS = tl.constexpr(1.000704)


@triton.jit
def correct_tf32_bias(x: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """A product of two factors in DTYPE, or one of those factors."""
    return x * TWO_CUTS if DTYPE == tl.float32 and PRECISION == "tf32" else x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, for an `a` that was computed and so lies in registers."""
    return tl.dot(correct_tf32_bias(a, a.dtype, PRECISION), b, total, input_precision=PRECISION)
