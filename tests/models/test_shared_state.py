"""Threads that share a model, steps that are interrupted, and what an import may touch."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from fastattn.nn import CachedDecoder, KeyValueCache
from tests.models.tiny import build, lively, sentences

DROPOUTS = {"dropout": 0.5, "attention_dropout": 0.5, "activation_dropout": 0.5}


def in_training(kind):
    model = lively(kind, **({"dropout": 0.5} if kind == "luong" else DROPOUTS))
    source = sentences(5, 3)
    expected = model.generate(source, max_length=4, beams=2)
    return model.train(), lambda: assert_close(
        model.generate(source, max_length=4, beams=2), expected
    )


@pytest.mark.parametrize("kind", ["post-norm", "luong"])
def test_threads_generate_without_dropout_from_a_model_that_stays_in_training(kind):
    model, generates_as_in_eval = in_training(kind)
    together, modes = threading.Barrier(4, timeout=60), set()

    class Meeting(nn.Embedding):
        def forward(self, tokens):
            together.wait()
            modes.update(module.training for module in model.modules())
            return super().forward(tokens)

    model.embedding.__class__ = Meeting
    with ThreadPoolExecutor(4) as threads:
        for result in [threads.submit(generates_as_in_eval) for _ in range(4)]:
            result.result()
    assert modes == {True}


class OwnSwitch(nn.Module):
    def train(self, mode=True):
        self.drops = mode
        return super().train(mode)

    def forward(self, x):
        return torch.dropout(x, 0.5, self.drops)


@pytest.mark.parametrize("binding", ["forward", "block", "hook", "train", "script", "compile"])
def test_code_that_is_bound_to_a_module_drops_nothing_out_either(binding):
    model, generates_as_in_eval = in_training("post-norm")
    if binding == "forward":
        model.dropout.forward = model.dropout.forward
    elif binding == "block":
        model.encoder.layers[0]._ff_block = model.encoder.layers[0]._ff_block
    elif binding == "hook":
        model.adapter = nn.Dropout(0.5)
        model.encoder.layers[0].linear2.register_forward_hook(lambda _, __, x: model.adapter(x))
    elif binding == "train":
        model.dropout = OwnSwitch().train()
    elif binding == "script":
        model.dropout = torch.jit.script(nn.Dropout(0.5))
    else:
        model.dropout.compile(backend="eager")
    with ThreadPoolExecutor(4) as threads:
        for result in [threads.submit(generates_as_in_eval) for _ in range(4)]:
            result.result()
    assert all(module.training for module in model.modules())


class Interrupt(TorchFunctionMode):
    """Raises KeyboardInterrupt in place of one call of torch."""

    def __init__(self, after):
        super().__init__()
        self.left = after

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise KeyboardInterrupt
        return function(*args, **kwargs or {})


def until_it_passes(call, stride=1):
    """Interrupt `call` later and later. Returns the result of the first attempt that ends."""
    for after in range(0, 100_000, stride):
        try:
            with torch.no_grad(), Interrupt(after):
                result = call()
        except KeyboardInterrupt:
            continue
        assert after > 0
        return result
    pytest.fail("the call never ended")


@pytest.mark.parametrize("beams", [1, 2])
def test_an_interrupted_cached_step_can_be_tried_again(beams):
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 32), 2).eval()
    memory, parents = torch.randn(4, 1, 16), torch.arange(beams).flip(0)[None]
    calm, troubled = (CachedDecoder(decoder, memory, 4, beams=beams) for _ in range(2))
    for tgt in torch.randn(4, beams, 16).split([2, 1, 1]):
        with torch.no_grad(), Interrupt(after=10**6) as counter:
            expected = calm(tgt)
        last = 10**6 - counter.left - 1
        for after in range(last, 0, -61):
            with pytest.raises(KeyboardInterrupt), torch.no_grad(), Interrupt(after):
                troubled(tgt)
        assert_close(troubled(tgt), expected)
        until_it_passes(lambda: troubled.cache.reorder(parents))
        calm.cache.reorder(parents)
    assert troubled.cache.length == 4


def test_an_interrupted_extend_or_attend_can_be_tried_again():
    calm, troubled = (KeyValueCache(1, 1, 1, 3, 4, beams=2) for _ in range(2))
    for new in torch.randn(3, 2, 1, 3, 4).split([2, 1], 3):
        tokens = new.shape[3]
        assert_close(until_it_passes(lambda n=tokens: troubled.extend(n)), calm.extend(tokens))
        retried = until_it_passes(lambda new=new: troubled.attend(0, *new), stride=7)
        assert_close(retried, calm.attend(0, *new))


@pytest.mark.parametrize("kind", ["post-norm", "luong"])
def test_an_interrupted_generate_leaves_nothing_behind(kind):
    model, generates_as_in_eval = in_training(kind)
    until_it_passes(generates_as_in_eval, stride=997)
    assert all(module.training for module in model.modules())


IMPORT = """
import pickle, sys, torch, torch.distributed as dist
from torch.nn.modules import module
from torch.optim import optimizer

def state():
    owners = torch, torch.nn, torch.nn.functional, torch.nn.Module, torch.Tensor, module, optimizer
    return {
        (owner, name): (id(value), "hooks" in name and isinstance(value, dict) and len(value))
        for owner in (*owners, torch.nn.parallel.DistributedDataParallel)
        for name, value in vars(owner).items()
    }

before = state()
import fastattn
changed = before.items() - state().items()
assert not changed, changed

model = pickle.load(sys.stdin.buffer)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
wrapper = torch.nn.parallel.DistributedDataParallel(model)
try:
    model.loss(torch.tensor([[3, 2]]), torch.tensor([[2]]))
except RuntimeError as error:
    print(error)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_importing_changes_nothing_in_torch_yet_an_unpickled_model_is_guarded(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ran = subprocess.run(
        [sys.executable, "-c", IMPORT], input=pickle.dumps(build("luong").cpu()),
        capture_output=True, cwd=Path(__file__).parents[2],
    )  # fmt: skip
    assert ran.returncode == 0, ran.stderr.decode()
    assert b"goes around the model's DistributedDataParallel" in ran.stdout
