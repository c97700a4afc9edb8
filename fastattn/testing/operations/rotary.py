"""`apply_rotary`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.functional.rotary import Norms, Rotation, rotated_heads
from fastattn.reference import rotary as reference
from fastattn.testing.accuracy import Verdict, measure
from fastattn.testing.operations.case import BF16, FP16, FP32, Cases, full_size, random_leaf
from fastattn.testing.operations.entry import Operation, Sample

HEADS, KEY_HEADS = 6, 2


def _example(sample: Sample) -> dict[str, Any]:
    source = sample.source
    dim = source.shape[2]
    angles = source.detach()[..., : dim // 4 * 2]
    return {
        "query": source[:, None].expand(-1, sample.heads, -1, -1),
        "key": source.flip(1)[:, None].expand(-1, sample.key_heads, -1, -1),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "interleaved": False,
        "query_norm": sample.parameter(dim),
        "key_norm": sample.parameter(dim),
        "eps": 1e-6,
    }


def _cases(device: str) -> Cases:
    yield "apply_rotary bf16 d64", partial(_run, BF16, 64, 64, False, False)
    yield "apply_rotary bf16 d128 norms", partial(_run, BF16, 128, 128, False, True)
    yield "apply_rotary fp16 d80 partial norms", partial(_run, FP16, 80, 20, False, True)
    yield "apply_rotary bf16 d256 partial interleaved", partial(_run, BF16, 256, 64, True, False)
    yield "apply_rotary fp32 d64 interleaved norms", partial(_run, FP32, 64, 64, True, True)
    yield "apply_rotary bf16 d128 stacked norms", partial(_run_stacked, 128, False)
    yield "apply_rotary bf16 d512 stacked norms across heads", partial(_run_stacked, 512, True)


def _length(dim: int) -> int:
    """On a GPU each program of backward then takes several tiles."""
    return (2**17 if full_size() else 2**8) // dim + 3


def _tables(device: str, length: int, width: int) -> dict[str, Tensor]:
    angles = torch.randn(length, width, device=device)
    return {"cos": angles.cos(), "sin": angles.sin()}


def _run(
    dtype: torch.dtype, dim: int, rotary_dim: int, interleaved: bool, norms: bool, device: str,
    seed: int,
) -> list[Verdict]:  # fmt: skip
    length = _length(dim)
    inputs: dict[str, Any] = {
        "query": random_leaf(device, dtype, 2, HEADS, length, dim),
        "key": random_leaf(device, dtype, 2, KEY_HEADS, length, dim),
        "interleaved": interleaved,
    }
    if norms:
        inputs |= {name: random_leaf(device, dtype, dim) for name in ("query_norm", "key_norm")}
    return OPERATION.measure(inputs | _tables(device, length, rotary_dim), seed)


def _run_stacked(dim: int, across_heads: bool, device: str, seed: int) -> list[Verdict]:
    """As a layer calls it, on packed tokens."""

    def heads(
        stack: Tensor, query_norm: Tensor, key_norm: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, ...]:
        norms = Norms(query_norm, key_norm, 1e-6, 1.0, across_heads)
        return rotated_heads([stack], HEADS, KEY_HEADS, Rotation(cos, sin), norms)

    def formula(**inputs: Tensor) -> tuple[Tensor, ...]:
        with fastattn.use_backend("reference"):
            return heads(**inputs)

    tokens = 2 * _length(dim)
    inputs = {
        "stack": random_leaf(device, BF16, tokens, (HEADS + 2 * KEY_HEADS) * dim),
        "query_norm": random_leaf(device, BF16, dim * (HEADS if across_heads else 1)),
        "key_norm": random_leaf(device, BF16, dim * (KEY_HEADS if across_heads else 1)),
    }
    return measure(heads, formula, inputs | _tables(device, tokens, dim), seed)


OPERATION = Operation(
    function=fastattn.apply_rotary,
    formula=reference.apply_rotary,
    example=_example,
    cases=_cases,
    also_valid={
        "query": "longer 1, empty 1",
        "key": "longer 1, empty 1",
        "query_norm": "double",
        "key_norm": "double",
    },
)
