"""PEFT's LoRA on a converted model gives the outputs and gradients that it gives on a stock one."""

import copy

import pytest
import torch
from torch import nn

import fastattn
from fastattn.testing.accuracy import judge
from tests.helpers import randn
from tests.nn.helpers import WIDTH, assert_infers, build, padding

peft = pytest.importorskip("peft")


def adapted(model, targets):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def results(model, inputs, incoming):
    dtype = next(model.parameters()).dtype
    output = model(**{n: t.to(dtype) if t.is_floating_point() else t for n, t in inputs.items()})
    output.backward(incoming.to(dtype))
    trained = {name: p.grad for name, p in model.named_parameters() if "lora_" in name}
    return {"output": output} | trained


@pytest.mark.parametrize(
    ("kind", "targets", "converts_first"),
    [
        ("TransformerEncoder", ["linear1", "linear2"], True),
        ("TransformerEncoder", ["self_attn"], False),
        ("TransformerDecoder", ["self_attn", "multihead_attn", "linear2"], True),
    ],
)
def test_lora_trains_infers_and_merges_as_on_a_stock_model(backend, kind, targets, converts_first):
    base, x, mask = build(nn, kind, layers=1), randn(2, 3, WIDTH, grad=False), padding([3, 2], 3)
    inputs = {"src": x, "src_key_padding_mask": mask}
    if kind == "TransformerDecoder":
        inputs = {"tgt": x, "memory": x.flip(0), "memory_key_padding_mask": mask}
    stock, wide = (adapted(copy.deepcopy(base), targets) for _ in range(2))
    if converts_first:
        ours = adapted(fastattn.convert(base), targets)
    else:
        ours = fastattn.convert(adapted(base, targets))

    incoming = torch.randn_like(x)
    with fastattn.explain() as choices:
        fused = results(ours, inputs, incoming)
    unfused, exact = results(stock, inputs, incoming), results(wide.double(), inputs, incoming)
    attentions = {choice.backend for choice in choices if "attention" in choice.op.lower()}
    assert attentions == {backend} and len(exact) > 4
    verdicts = [judge(name, fused[name], unfused[name], exact[name]) for name in exact]
    assert not [str(verdict) for verdict in verdicts if not verdict.ok]

    with torch.no_grad():  # where torch's native layer would overlook the adapters
        inferred = ours.eval()(**inputs)
    real = ~mask
    assert judge("output", inferred[real], unfused["output"][real], exact["output"][real]).ok
    assert_infers(ours.merge_and_unload(), stock.merge_and_unload().eval(), inputs, where=real)
