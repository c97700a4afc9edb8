"""Splits a block round its opaque parts, so that all between them can be plans.

A linear that has to be called ends one stage, and its result is `Given` to the next. Any other
opaque part makes its sublayer a stage that has no plan.
"""

from typing import Any, NamedTuple

from torch import nn

from fastattn.blocks.batch import Batch
from fastattn.blocks.block import (
    Attention,
    Block,
    Given,
    Opaque,
    Sublayer,
    Weights,
    opaque_parts,
)
from fastattn.blocks.stream import Stream, call, total

INPUT, OUTPUT = "the body's input", "the body's output"


class Calls(NamedTuple):
    """Opaque linears, each with the name of its result and whether it takes the memory."""

    parts: tuple[tuple[Opaque, str, bool], ...]
    takes_branch: bool  # which the stage before has left open, and not the stream's total

    def run(self, layer: nn.Module, stream: Stream, batch: Batch) -> tuple[Stream, Weights]:
        x: Any = stream.branch if self.takes_branch else total(stream)
        if stream.branch is not None:
            stream = Stream(stream.residual if self.takes_branch else x)
        inputs: Any = x, batch.memory
        results = {name: call(part, layer, inputs[cross]) for part, name, cross in self.parts}
        return stream, {INPUT: x, **results}


def stages(block: Block) -> list[Block | Calls]:
    found: list[Block | Calls] = []
    for sublayer in block.sublayers:
        for step in _steps(sublayer):
            last = found[-1] if found else None
            if isinstance(step, Calls):
                found.append(step)
            elif isinstance(last, Block) and bool(opaque_parts(last)) == bool(opaque_parts(step)):
                found[-1] = Block((*last.sublayers, step))
            else:
                found.append(Block((step,)))
    return found


def _steps(sublayer: Sublayer) -> list[Sublayer | Calls]:
    body: Any = sublayer.body
    if isinstance(body, Opaque):
        return [sublayer]
    attends = isinstance(body, Attention)
    firsts, last = (body.projections, body.out) if attends else ((body.up, body.gate), body.down)
    is_narrowed = attends and len(firsts) == 1 and (body.cross or body.extra_keys)
    if len(opaque_parts(sublayer)) > len(opaque_parts((last, () if is_narrowed else firsts))):
        return [sublayer]

    steps: list[Sublayer | Calls] = []
    before, after = (sublayer.norm, None) if sublayer.norm_first else (None, sublayer.norm)
    if opaque_parts(firsts):
        parts, given = [], list(firsts)
        for index, part in enumerate(firsts):
            if isinstance(part, Opaque):
                given[index] = Given(name := f"the result of linear {index}")
                parts.append((part, name, attends and body.cross and index > 0))
        if before is not None:
            steps.append(Sublayer(before, Given(), norm_first=True))
        steps.append(Calls(tuple(parts), takes_branch=before is not None))
        before = before and Given(INPUT)
        fields = {"projections": tuple(given)} if attends else {"up": given[0], "gate": given[1]}
        body = body._replace(**fields)
    if isinstance(last, Opaque):
        unfinished = body._replace(**{"out" if attends else "down": Given()})
        steps.append(Sublayer(before, unfinished, norm_first=True))
        steps.append(Calls(((last, OUTPUT, False),), takes_branch=True))
        before, body = None, Given(OUTPUT)
    return [*steps, sublayer._replace(norm=before or after, body=body)]
