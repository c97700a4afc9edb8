"""Training steps of a whole Transformer, with padding and dropout, on the compiled kernels.

    PTX_ARCH=80 python -m tests.compiled.test_training sentences.txt

takes such steps at the base model's width, on sentences of your own.
"""

import tests.conftest  # noqa: F401  (it installs the emulator)

# isort: split

import argparse
import copy
import sys

import pytest
import torch

import fastattn
from fastattn.cli import sentences
from fastattn.cli.translator import Shape, Translator
from fastattn.comparison.call import Call
from fastattn.comparison.measuring import judge_dropout
from fastattn.testing.launches import recorded_launches
from tests.plans.helpers import traces


def train(batches, **shape):
    """Yields each step's verdicts. The weights are float32, under bfloat16 autocast."""
    stock = Translator(Shape(**shape), max(batch.vocabulary for batch in batches))
    ours, gradients = fastattn.convert(copy.deepcopy(stock)), {}
    for weight in ours.parameters():
        weight.register_post_accumulate_grad_hook(lambda own: gradients.update({own: own.grad}))
    optimizer = torch.optim.Adam(ours.parameters(), 1e-4)
    for batch in batches:
        call = Call((batch,), {}, autocast=torch.bfloat16)
        with fastattn.use_backend("triton"):
            yield [each.ours for each in judge_dropout(ours, stock, call).agreements]
        for weight, gradient in gradients.items():
            weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()
        stock.load_state_dict(ours.state_dict())


def in_words_and_letters(text, size):
    """Short sequences take the backward pass of one launch. Spelled out, they take the other."""
    spelled = sentences.spelled_out(text)
    return [sentences.make_batch(each, size, 128, "cpu") for each in (text, spelled)]


@pytest.mark.core
def test_every_gradient_of_each_step_is_right():
    batches = in_words_and_letters(sentences.BUILT_IN, 4)
    with recorded_launches() as launches, traces() as programs:
        for verdicts in train(batches, layers=1, width=128, heads=2, feed_forward=256):
            assert len(verdicts) > 30 and not [str(each) for each in verdicts if not each.ok]
    assert {"attention_grad_short", "attention_grad_key_value"} <= set(launches)
    assert not [program.obstacle for program in programs if program.obstacle]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", help="one sentence a line")
    text, passed = sentences.read(parser.parse_args().text), True
    batches = in_words_and_letters(text[:8], 8) + in_words_and_letters(text[8:], 8)[:1]
    steps = train(batches, layers=6, width=512, heads=8, feed_forward=2048)
    for batch, verdicts in zip(batches, steps, strict=True):
        right = sum(verdict.ok for verdict in verdicts)
        nearest = max(verdicts, key=lambda verdict: verdict.error / verdict.allowed)
        print(f"{tuple(batch.source.shape)}: {right} of {len(verdicts)} right. Nearest: {nearest}")
        passed &= right == len(verdicts)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
