"""Models with no mask and no dropout, whose long attentions a GPU hands to PyTorch."""

import copy

import pytest
import torch

import fastattn
from benchmarks import families
from tests.helpers import DEVICE
from tests.plans.helpers import traces

pytestmark = pytest.mark.gpu

SIZES = {
    "vit": lambda side: {"image_size": 2 * side},  # and so a token more than its square
    "whisper": lambda side: {"max_source_positions": side * side},
}


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("side", [8, 23, 39])
@pytest.mark.parametrize("family", SIZES)
def test_layers_keep_their_plans_at_every_length(family, side, repeats, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", repeats)
    stock = families.build(family, 2, 64, 1, **SIZES[family](side)).to(DEVICE)
    ours, inputs = fastattn.convert(copy.deepcopy(stock)), families.batch(stock, (3,), (3,))

    def gradients(model):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    with traces() as programs, fastattn.explain() as choices:
        got = gradients(ours)
    assert programs and all(program.run for program in programs)
    assert not [choice for choice in choices if choice.op == "plan"]
    handed_over = [choice for choice in choices if choice[:2] == ("attention", "reference")]
    assert len(handed_over) == (2 if side * side >= 512 else 0)
    expected = gradients(stock)
    assert (got - expected).norm() < 0.02 * expected.norm()
