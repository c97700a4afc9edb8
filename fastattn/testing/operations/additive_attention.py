"""`additive_attention`. Local attention has no public function, so its cases are here too."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastattn
from fastattn.functional.decoder_step import Steps
from fastattn.functional.local_attention import local_attention
from fastattn.functional.recurrent_attention import Windows, recurrent_attention
from fastattn.reference import additive_attention as reference
from fastattn.reference.local_attention import local_attention as local_formula
from fastattn.testing.accuracy import Verdict, measure
from fastattn.testing.operations.case import (
    BF16,
    DTYPE_NAMES,
    FP16,
    FP32,
    Case,
    Cases,
    full_size,
    random_leaf,
    with_tf32,
)
from fastattn.testing.operations.entry import Operation, Sample


def _formula(*, need_weights: bool = False, **inputs: Any) -> Tensor | tuple[Tensor, Tensor]:
    output, weights = reference.additive_attention(**inputs)
    return (output, weights) if need_weights else output


def _example(sample: Sample) -> dict[str, Any]:
    return {
        "query": sample.target,
        "key": sample.source,
        "value": sample.source,
        "score_weight": sample.parameter(sample.source.shape[2]),
        "key_padding_mask": sample.padding,
        "need_weights": True,
    }


def _cases(device: str) -> Cases:
    def case(kind: str, dtype: torch.dtype, dim: int, queries: int, keys: int) -> tuple[str, Case]:
        name = f"{kind} {DTYPE_NAMES[dtype]} a{dim} {queries}x{keys}"
        return name, partial(_run, kind, dtype, dim, queries, keys)

    many, dim = (70, 512) if full_size() else (9, 40)
    for keys in (25, 55, 136):  # each block of backward, and several blocks
        yield case("additive", BF16, dim, many, keys)
    yield case("additive large-inputs", BF16, dim, many, 25)  # which take the direct tanh
    yield case("additive", FP16, dim + 1, many, 25)
    name, strict = case("additive", FP32, dim, many, 25)
    yield from ((name, strict), (f"{name} tf32", partial(with_tf32, strict)))
    for dtype, width in ((BF16, 512), (FP16, 40), (FP32, 1024)):
        yield case("additive", dtype, width, 1, 55)
    for kind in ("local-m dot", "local-p dot", "local-m concat", "local-p concat"):
        yield case(kind, BF16, dim, many, 55)
    yield case("local-p concat", FP32, 1024, 1, 55)
    for kind, dtype in (("dot", BF16), ("additive", FP16), ("local-p concat", BF16)):
        yield case(f"steps {kind}", dtype, dim, 5 if full_size() else 2, 55 if full_size() else 19)


def _run(
    kind: str, dtype: torch.dtype, dim: int, queries: int, keys: int, device: str, seed: int
) -> list[Verdict]:
    batch = 16 if full_size() else 2 if queries > 1 else 8
    random = partial(random_leaf, device, dtype)
    scale = 10.0 if "large-inputs" in kind else dim**-0.25 if "dot" in kind else 1.0
    lengths = torch.linspace(keys, keys // 3, batch, device=device).long()
    inputs: dict[str, Any] = {
        "query": random(batch, queries, dim, scale=scale),
        "key": random(batch, keys, dim, scale=scale),
        "value": random(batch, keys, dim),
        "score_weight": None if "dot" in kind else random(dim, scale=dim**-0.5),
    }
    if kind.startswith("additive"):
        inputs["key_padding_mask"] = torch.arange(keys, device=device) >= lengths[:, None]
        return OPERATION.measure(inputs | {"need_weights": True}, seed)
    if "local-p" in kind:
        centres = torch.rand(batch, queries, device=device) * lengths[:, None]
        inputs["centres"] = centres.requires_grad_()
    half_window = 10 if "local" in kind else keys
    inputs |= {"lengths": lengths, "half_window": half_window, "step": 20, "need_weights": True}
    return measure(_steps if "steps" in kind else local_attention, local_formula, inputs, seed)


def _steps(
    query: Tensor, key: Tensor, value: Tensor, score_weight: Tensor | None, lengths: Tensor,
    half_window: int, centres: Tensor | None = None, **_: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """One query at a time, as a decoder in training. Without centres, over the whole source."""
    padding = torch.arange(key.shape[1], device=key.device) >= lengths[:, None]
    steps, results = Steps(key, value, padding, lengths), []
    for t in range(query.shape[1]):
        windows = None if centres is None else Windows(half_window, lengths, centres[:, t, None], 0)
        result = steps.attend(0, query[:, t], None, score_weight, windows, True, checked=True)
        results.append(
            result
            or recurrent_attention(query[:, t], key, value, score_weight, padding, windows, True)
        )
    return tuple(torch.stack(parts, 1) for parts in zip(*results, strict=True))


OPERATION = Operation(
    function=fastattn.additive_attention,
    formula=_formula,
    example=_example,
    cases=_cases,
    also_valid={"query": "longer 1, empty 1", "value": "longer 2, empty 2"},
)
