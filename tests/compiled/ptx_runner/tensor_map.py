"""The host's description of a tensor for TMA, held to the rules of `cuTensorMapEncodeTiled`."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tests.compiled.ptx_runner.library import Fault

SWIZZLE_BYTES = (0, 32, 64, 128)
ROUNDED_TO_TF32 = 11  # an element type


@dataclass(frozen=True)
class TensorMap:
    """Its fields are the arguments of Triton's `fill_tma_descriptor`. Strides are in elements."""

    pointer: int
    swizzle: int
    element_bytes: int
    element_type: int
    box: Sequence[int]
    shape: Sequence[int]
    strides: Sequence[int]
    pads_with_nan: int

    def __post_init__(self) -> None:
        span, row = SWIZZLE_BYTES[self.swizzle], self.box[-1] * self.element_bytes
        strides = [stride * self.element_bytes for stride in self.strides[:-1]]
        rules = {
            "the rank is 1 to 5": 1 <= len(self.box) == len(self.shape) <= 5,
            "the address is a multiple of 16": self.pointer % 16 == 0,
            "each size is 1 to 2**32": all(1 <= size <= 2**32 for size in self.shape),
            "each stride is a multiple of 16 bytes": all(stride % 16 == 0 for stride in strides),
            "each stride is below 2**40 bytes": all(0 <= stride < 2**40 for stride in strides),
            "each side of the box is 1 to 256": all(1 <= side <= 256 for side in self.box),
            "a row of the box is a multiple of 16 bytes": row % 16 == 0,
            "a row of the box fits the swizzle": not span or row <= span,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise Fault(f"CUDA would refuse {self}, unless {' and '.join(broken)}")
        if self.pads_with_nan or self.element_type == ROUNDED_TO_TF32 or row < span:
            raise Fault(f"{self}: NaN padding, rounding and half-filled swizzles are not supported")

    def packed(self, address: int) -> bytes:
        """The 128 bytes that `engine/copies.cpp` reads, for a tensor at the engine's `address`."""

        def axes(values: Sequence[int], scale: int = 1) -> list[int]:
            return [value * scale for value in reversed(values)] + [0] * (5 - len(values))

        return struct.pack(
            "<11Q8H24x",
            address,
            *axes(self.shape),
            *axes(self.strides, self.element_bytes),
            *axes(self.box),
            len(self.shape),
            self.element_bytes,
            SWIZZLE_BYTES[self.swizzle],
        )
