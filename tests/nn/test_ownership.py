"""A layer saves no caller's mask for backward, and overwrites nothing that an operator returned."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fastattn
from tests.helpers import DEVICE, randn
from tests.nn.helpers import (
    WIDTH,
    arguments,
    causal_mask,
    padding,
    tensors,
    twins,
    unpadding,
)


def gradients(model, output):
    return torch.autograd.grad(tensors(output)[0].sin().sum(), [*model.parameters()])


def with_attention_masks(kind, inputs, dense):
    """`inputs` with `dense` for each attention mask."""
    if kind == "MultiheadAttention":
        return *inputs, True, dense
    return tuple(dense if given is None else given for given in inputs)


@pytest.mark.parametrize("how", ["edited", "made under inference_mode"])
@pytest.mark.parametrize(
    ("kind", "packs"),
    [("MultiheadAttention", False), ("TransformerDecoder", False), ("TransformerEncoder", True)],
)
def test_a_mask_that_autograd_could_not_save(backend, kind, packs, how):
    ours, stock = unpadding(kind)
    with torch.inference_mode(how != "edited"):
        mask, dense = padding([3, 2], 3), torch.eye(3, dtype=torch.bool, device=DEVICE).flip(0)
    inputs = arguments(kind, mask)
    inputs = inputs if packs else with_attention_masks(kind, inputs, dense)
    outputs = ours(*inputs), stock(*inputs)
    if how == "edited":
        mask[:, 0] = dense[:, 0] = True
    assert_close(gradients(ours, outputs[0]), gradients(stock, outputs[1]))


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("score", ["general", "concat"])
def test_a_pointer_network_marks_what_it_has_seen_in_place(backend, score, prepared):
    layer = fastattn.nn.LuongAttention(4, score=score, device=DEVICE)
    queries, keys, results = randn(2, 2, 4), randn(2, 3, 4), []
    for in_place in (True, False):
        seen, loss = padding([3, 3], 3), 0
        memory = layer.prepare(keys, key_padding_mask=seen)
        for t, query in enumerate(queries):
            if prepared:
                context, _ = layer(query, memory._replace(key_padding_mask=seen))
            else:
                context, _ = layer(query, keys, key_padding_mask=seen)
            loss = loss + context.sin().sum()
            seen = seen if in_place else seen.clone()
            seen[:, t] = True
        results.append(torch.autograd.grad(loss, (queries, keys, layer.key_proj.weight)))
    assert_close(*results)


def assert_survives_saving_everything(model, run):
    """Checkpointing refuses a cached result that was changed, if its version says so."""
    policy = partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    )
    cached = checkpoint(run, use_reentrant=False, context_fn=policy)
    assert_close(gradients(model, cached), gradients(model, run()))


def test_packing_under_a_policy_that_saves_everything(backend):
    kind = "TransformerDecoder"
    ours, inputs = unpadding(kind, norm=False)[0], arguments(kind, padding([3, 2], 3))
    assert_survives_saving_everything(ours, lambda: ours(*inputs))


def test_masks_that_a_stack_builds_under_that_policy():
    ours, x = twins("TransformerEncoder", layers=1, heads=1)[0], randn(2, 3, WIDTH)
    layer, mask, causal = ours.layers[0], padding([3, 2], 3), causal_mask(3)
    layer._sa_block = layer._sa_block  # an override, which is given float masks as in torch
    assert_survives_saving_everything(ours, lambda: ours(x, causal, mask))
    assert_survives_saving_everything(ours, lambda: ours(x, None, mask, is_causal=True))
