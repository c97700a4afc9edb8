"""Converted transformers models under DDP and FSDP."""

from importlib.util import find_spec
from unittest import TestCase

import pytest
import torch

import fastattn
from benchmarks import families
from tests.distributed.alone import BFLOAT16, assert_as_alone, replicated, sharded
from tests.distributed.ranks import on_ranks

pytestmark = pytest.mark.skipif(find_spec("transformers") is None, reason="needs transformers")


@on_ranks
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp in bfloat16"])
def test_bart_packs_and_fuses_its_loss(wrapper):
    def step(module, rank):
        loss = module(**families.batch(model, (7, 3 + rank))).loss
        loss.backward()
        return loss.detach()

    def spread(model):
        if wrapper == "ddp":
            return replicated(model)
        layers = "model.encoder.layers.0", "model.decoder.layers.0"
        return sharded(model, *layers, mp_policy=BFLOAT16)

    model = fastattn.convert(families.build("bart"), unpad=True, fused_loss=True)
    dtype = torch.float32 if wrapper == "ddp" else torch.bfloat16
    with fastattn.explain() as choices:
        assert_as_alone(model, spread, step, ["attention_grad", "cross_entropy"], dtype)
    assert choices.count(("unpad", "triton", "the stack runs packed")) == 2


@on_ranks
def test_revert_says_what_is_sharded_and_brings_the_logits_back():
    model = fastattn.convert(families.build("bert"), unpad=True, fused_loss=True)
    sharded(model, "bert.encoder.layer.0")
    with TestCase().assertLogs("fastattn") as logs:
        fastattn.revert(model)
    assert "call revert before fully_shard" in logs.output[0]
    assert model(**families.batch(model)).logits is not None
