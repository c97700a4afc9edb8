"""Both models, with their tied embeddings and fused loss, under DDP and FSDP."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastattn
from tests.distributed import alone
from tests.distributed.alone import BFLOAT16, assert_as_alone, launching, replicated, sharded, whole
from tests.distributed.ranks import also_on_gpus, on_ranks
from tests.helpers import DEVICE
from tests.models import tiny

FUSED = "attention_grad", "layer_norm_backward", "feed_forward_backward", "cross_entropy"
KERNELS = {
    "bahdanau": "window_backward",
    "luong": "factors_gather",
    "local-p": "window_backward",
}
LAYERS = "encoder.layers.0", "decoder.layers.0"


def build(kind, **changes):
    """One head and layer keep the interpreter short. A rounding can't tip GELU as it can ReLU."""
    smooth = {} if kind in tiny.RNNS else {"nhead": 1, "activation": "gelu"}
    return tiny.build(kind, **{"layers": 1} | smooth | changes)


def batch(rank):
    """Ranks differ in their number of sentences, and in their lengths."""
    torch.manual_seed(rank)
    if rank == 0:
        return tiny.sentences(5, 2), tiny.sentences(2, 3)
    return tiny.sentences(4), tiny.sentences(2)


def step(model, rank, **options):
    loss = model(*batch(rank), reduction="none", **options)
    loss *= 0.5  # in place, which would cost a view the hook that FSDP has put on it
    loss.sum().backward()
    return loss


def on_reference():
    """For what doesn't depend on the kernels."""
    return fastattn.use_backend("reference")


def assert_same_gradients(model, twin):
    """`twin` has run this rank's batch alone."""
    for (name, weight), other in zip(model.named_parameters(), twin.parameters(), strict=True):
        dist.all_reduce(other.grad)
        mean = other.grad / dist.get_world_size()
        assert_close(whole(weight.grad), mean, msg=lambda text, name=name: f"{name}: {text}")


def parts(kind):
    return ("encoder", "decoder") if kind in tiny.RNNS else LAYERS


@on_ranks
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("kind", ["post-norm", *KERNELS])
def test_a_step_is_that_of_one_process(kind, wrapper):
    spread = replicated if wrapper == "ddp" else lambda model: sharded(model, *parts(kind))
    kernels = (KERNELS[kind], "cross_entropy") if kind in KERNELS else FUSED
    assert_as_alone(build(kind), spread, step, kernels)


@on_ranks
@also_on_gpus
@pytest.mark.parametrize("wrapper", ["ddp under autocast", "fsdp in bfloat16"])
def test_mixed_precision_with_lengths_in_cpu_tensors(wrapper, group):
    def with_lengths(model, rank):
        source, target = ((side != tiny.PAD).sum(1).cpu() for side in batch(rank))
        return step(model, rank, source_lengths=source, target_lengths=target)

    model, autocast = build("pre-norm", unpad=True), wrapper == "ddp under autocast"
    spread = replicated if autocast else lambda model: sharded(model, *LAYERS, mp_policy=BFLOAT16)
    assert_as_alone(model, spread, with_lengths, FUSED, torch.bfloat16, autocast)
    assert all(weight.grad.dtype == torch.float32 for weight in model.parameters())


@on_ranks
@pytest.mark.parametrize(
    "names", [[], ["encoder", "decoder"], LAYERS], ids=["root", "stacks", "layers"]
)
def test_fsdp_leaves_fusion_and_unpadding_as_they_were(names):
    model = build("post-norm", unpad=True)
    twin, records = copy.deepcopy(model), []
    for each in (twin, sharded(model, *names)):
        with launching(*FUSED) as kernels, fastattn.explain() as choices:
            each.loss(*batch(0)).backward()
        records.append((kernels, choices))
    assert records[0] == records[1]
    assert ("unpad", "triton", "the stack runs packed") in records[1][1]
    assert_same_gradients(model, twin)


@on_ranks
@pytest.mark.parametrize("kind", ["pre-norm", "luong"])
def test_every_submodule_may_be_sharded_on_its_own(kind):
    model = build(kind, **({} if kind in tiny.RNNS else {"unpad": True}))
    names = [
        name
        for name, module in reversed(list(model.named_modules())[1:])
        if list(module.parameters())
        and not isinstance(module, nn.ModuleList)
        and not (kind in tiny.RNNS and name.startswith("decoder."))
    ]
    with fastattn.explain() as choices:
        kernels = KERNELS.get(kind, "attention_grad"), "cross_entropy"
        assert_as_alone(model, lambda model: sharded(model, *names), step, kernels)
    if kind not in tiny.RNNS:
        unfused = {op for op, _, reason in choices if "has to be called" in reason}
        assert unfused == {"feed_forward", "add_layer_norm", "sublayer", "unpad"}


@on_ranks
def test_sharding_inside_a_recurrent_decoder_is_refused():
    model = sharded(build("luong"), "decoder.attention")
    with pytest.raises(ValueError, match=r"decoder\.attention is sharded on its own"):
        model(*batch(0))


@on_ranks
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_accumulation_with_a_rank_that_has_only_padding(wrapper):
    """That rank's batch is empty in the pass that syncs, where its mean is 0 / 0."""

    def accumulate(model, rank):
        source, target = batch(0)
        source, target = (source, target) if rank == 0 else (source[:1] * 0, target[:1] * 0)
        sync = getattr(model, "set_requires_gradient_sync", lambda _: None)
        with getattr(model, "no_sync", nullcontext)(), on_reference():
            sync(False)
            first = step(model, 1 - rank)
        sync(True)
        model(source, target).backward()
        return first

    spread = replicated if wrapper == "ddp" else lambda model: sharded(model, *LAYERS)
    assert_as_alone(build("post-norm", unpad=True), spread, accumulate, FUSED)


@on_ranks
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_logits_have_their_gradients_averaged(wrapper):
    model = build("post-norm")
    twin, inputs = copy.deepcopy(model), batch(dist.get_rank())
    if wrapper == "ddp":
        logits = partial(replicated(model), return_logits=True)
    else:
        logits = sharded(model, "embedding", *LAYERS).logits
    with on_reference():
        for call in (logits, twin.logits):
            call(*inputs).square().mean().backward()
    assert_same_gradients(model, twin)


@on_ranks
@pytest.mark.parametrize("between", ["no_grad", "generate", "another backward"])
@pytest.mark.parametrize("options", [{"return_logits": True}, {"reduction": "none"}], ids=str)
def test_backward_gathers_an_embedding_that_another_call_has_freed(between, options):
    model = build("post-norm")
    twin, inputs = copy.deepcopy(model), batch(dist.get_rank())
    for each in (sharded(model, "embedding", *LAYERS), twin):
        with on_reference():
            result = each(*inputs, **options)
            if between == "generate":
                each.generate(inputs[0], max_length=1)
            elif between == "no_grad":
                with torch.no_grad():
                    each(*inputs)
            else:
                each(*inputs).backward()
            result.square().mean().backward()
    assert_same_gradients(model, twin)


@on_ranks
@pytest.mark.parametrize("method", ["loss", "logits", "__call__"])
def test_going_around_ddp_is_refused(method):
    model = build("post-norm")
    wrapper, call = replicated(model), partial(getattr(model, method), *batch(0))
    with on_reference():
        with pytest.raises(RuntimeError, match=r"Call wrapper\(source, target\)"):
            call()
        with torch.no_grad():
            expected = call()
        with wrapper.no_sync():
            assert_close(call(), expected)
        assert_close(getattr(copy.deepcopy(model), method)(*batch(0)), expected)
        assert model.generate(batch(0)[0], max_length=2).tokens.shape[0] == 2
        del wrapper
        assert call().requires_grad


@on_ranks
def test_a_module_inside_ddp_may_call_loss_and_recompute_it():
    class Task(nn.ModuleList):
        def forward(self, *inputs):
            return checkpoint(self[0].loss, *inputs, use_reentrant=False)

    task = Task([build("post-norm", dropout=0.3)])
    twin = copy.deepcopy(task)
    with on_reference():
        for call in (replicated(task), twin[0]):
            call(*batch(dist.get_rank())).backward()
    assert_same_gradients(task, twin)


@on_ranks
@also_on_gpus
@pytest.mark.parametrize("kind", ["post-norm", "bahdanau"])
def test_fsdp_trains_on_after_generating(kind, group):
    """Each rank decodes for its own number of steps, and the first call of all is `generate`."""
    model, rank = build(kind), dist.get_rank()
    twin = copy.deepcopy(model)
    sharded(model, "embedding", *parts(kind))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    options = {"max_length": 2 + 2 * rank, "beams": 2, "need_alignments": True}
    with on_reference(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(3):
            with torch.inference_mode():
                found, expected = (m.generate(batch(rank)[0], **options) for m in (model, twin))
            assert_close(found, expected, rtol=1e-4, atol=1e-4)
            for each, optimizer in zip((model, twin), optimizers, strict=True):
                optimizer.zero_grad()
                each.loss(*batch(0)).backward()
                optimizer.step()
                with torch.no_grad():
                    each.loss(*batch(0))


@on_ranks
def test_generate_under_fsdp_keeps_the_kernels_and_other_hooks():
    model, calls = build("post-norm"), []
    for name in LAYERS:
        fully_shard(model.get_submodule(name), mesh=alone.mesh(), mp_policy=BFLOAT16)
    fully_shard(model, mesh=alone.mesh())  # in float32, unlike its layers
    model.encoder.layers[0].register_forward_hook(lambda *_: calls.append("hook"))
    with launching("attention_forward"), fastattn.explain() as choices:
        model.generate(batch(1)[0], max_length=1)
    assert calls == ["hook"] and {choice.backend for choice in choices} == {"triton"}


@on_ranks
def test_cudnn_never_moves_a_gathered_weight():
    model = sharded(build("luong"), "encoder", "decoder")
    with on_reference(), mock.patch.object(nn.RNNBase, "flatten_parameters") as flatten:
        step(model, 0)
        flatten.assert_not_called()
        build("luong")
        flatten.assert_called()


@on_ranks
@pytest.mark.parametrize("kind", ["pre-norm", "local-p"])
def test_a_model_from_the_meta_device_starts_like_any_other(kind):
    usual = build(kind, d_model=64, vocab_size=64)
    with torch.device("meta"):
        model = type(usual)(usual.config)
    sharded(model, *parts(kind)).to_empty(device=DEVICE)
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(torch.nan)
    torch.manual_seed(dist.get_rank())
    model.reset_parameters()
    for (name, drawn), weight in zip(model.named_parameters(), usual.parameters(), strict=True):
        sizes = whole(drawn).norm(), weight.norm()
        assert_close(*sizes, rtol=2 * weight.numel() ** -0.5, atol=0, msg=name)
    with on_reference():
        assert step(model, dist.get_rank()).isfinite().all()
