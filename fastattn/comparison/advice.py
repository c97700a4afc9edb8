"""What would gain more, the largest gain first, and what is wrong with the inputs."""

from collections.abc import Iterator
from typing import Any

import torch

from fastattn.comparison.judging import Pair
from fastattn.comparison.report import Figures
from fastattn.comparison.survey import Survey
from fastattn.conversion.report import could_fuse_loss, some
from fastattn.functional.handovers import allows_tf32

WORTHWHILE_PADDING = 0.1


def advise(pair: Pair, ours: Figures, options: dict[str, Any], could_unpad: bool) -> Iterator[str]:
    model, _, call, survey = pair
    if call.autocast is None and all(p.dtype == torch.float32 for p in model.parameters()):
        yield "Run under torch.autocast with bfloat16, which takes the tensor cores."
        if not allows_tf32():
            yield "Or allow TF32: torch.set_float32_matmul_precision('high')."
    if could_unpad and survey.masks:
        padded = sum(int(mask.sum()) for mask in survey.masks)
        share = padded / sum(mask.numel() for mask in survey.masks)
        if share >= WORTHWHILE_PADDING:
            yield f"Convert with unpad=True, to skip the {share:.0%} of positions that are padding."
    if ours.pace == "host":
        graphs = "" if options.get("cuda_graph") else ", or convert with cuda_graph=True"
        yield f"Use larger batches{graphs}."
    if call.train and "labels" in call.kwargs and not options.get("fused_loss"):
        if any(map(could_fuse_loss, model.modules())):
            yield "Convert with fused_loss=True, so that the logits are never stored."
    for hint in sorted(set(survey.unhinted.values())):
        names = [name for name, lacked in survey.unhinted.items() if lacked == hint]
        yield f"Pass {hint}=True to {_some(names)}: the mask is causal, and need not be read."
    if survey.with_weights:
        yield f"Pass need_weights=False to {_some(survey.with_weights)}, unless you use them."


def warn(survey: Survey) -> Iterator[str]:
    if name := survey.fully_masking:
        yield (
            f"Change {name}: it hides every key from a query that feeds the loss, and stock may "
            "then look ahead. Leave the start token unmasked, or pad on the right."
        )


def _some(names: list[str]) -> str:
    return some([name or "the model" for name in names])
