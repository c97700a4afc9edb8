"""tanh(query + key), with the exponentials taken out of the loop over pairs.

With `rising = exp(2 query)` and `falling = exp(-2 key)`,

    tanh(query + key) = (rising - falling) / (rising + falling) = 1 - 2 falling / (rising + falling)

so a pair costs one reciprocal. The denominator adds two positive numbers, and so never cancels,
whatever the signs of query and key. The error is a few float32 ulps of 1, which is negligible in
half precision and TF32 while the inputs stay within the bounds below. A program that meets other
inputs takes the direct tanh, as float32 without TF32 always does.
"""

import torch
import triton
import triton.language as tl

from fastattn.kernels.common.activations import LOG2_E
from fastattn.kernels.common.device import dot_precision

# Two denominators are multiplied, and exp(4 * 20) leaves 11 bits of exponent to spare.
LARGEST_INPUT = tl.constexpr(20.0)
# The softmax sees the scores' absolute error, which grows with score_weight.
LARGEST_WEIGHT = tl.constexpr(10.0)
# score_weight's gradient sees the tanh's relative error, which grows as all inputs near zero.
SMALLEST_INPUT = tl.constexpr(2.0**-6)


def factors(dtype: torch.dtype) -> bool:
    return dot_precision(dtype) != "ieee"


@triton.jit
def rising(query: tl.tensor) -> tl.tensor:
    return tl.exp2(query * (2 * LOG2_E))


@triton.jit
def falling(key: tl.tensor) -> tl.tensor:
    return tl.exp2(key * (-2 * LOG2_E))
