"""What the cases of `fastattn check` are made of.

A case is a function of a device and a seed that returns the accuracy rule's verdicts. When
compiled it fills every pipeline, and in the interpreter it is just large enough to take each tile.
"""

from collections.abc import Callable, Iterator

import torch
import triton
from torch import Tensor

from fastattn.testing.accuracy import Verdict, tf32

Case = Callable[[str, int], list[Verdict]]
Cases = Iterator[tuple[str, Case]]

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPE_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}
DROPOUT = 0.1


def full_size() -> bool:
    """Compiled kernels get inputs that fill their pipelines. The interpreter is too slow for it."""
    return not triton.knobs.runtime.interpret


def with_tf32(case: Case, device: str, seed: int) -> list[Verdict]:
    with tf32():
        return case(device, seed)


def random_leaf(device: str, dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_()
