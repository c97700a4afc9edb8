import os
import subprocess
import sys
import threading

import pytest
import torch

import fastattn
from fastattn import backend
from tests.helpers import DEVICE, randn


def choice_for(x):
    with fastattn.explain() as choices:
        fastattn.attention(x, x, x)
    (choice,) = choices
    return choice


def python(code):
    """Run `code` in a process of its own, with neither the interpreter nor a GPU."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_auto_never_takes_the_interpreter():
    op, chosen, reason = choice_for(torch.ones(1, 1, 2, 4))
    assert (op, chosen) == ("attention", "reference") and "on cpu" in reason


@pytest.mark.gpu
def test_auto_takes_the_kernels_on_a_gpu():
    assert choice_for(randn(1, 1, 2, 4, dtype=torch.float16)).backend == "triton"


def test_float64_takes_the_reference_or_raises():
    x = randn(1, 1, 2, 4, dtype=torch.float64)
    assert "not torch.float64" in choice_for(x).reason
    with fastattn.use_backend("triton"), pytest.raises(ValueError, match=r"not torch\.float64"):
        choice_for(x)


def test_without_triton(monkeypatch):
    monkeypatch.setattr(backend, "HAS_TRITON", False)
    assert choice_for(randn(1, 1, 2, 4))[1:] == ("reference", "Triton is not installed")


def test_the_setting_reaches_other_threads_and_is_restored():
    x, seen = torch.ones(1, 1, 2, 4, device=DEVICE), []
    before = choice_for(x)
    with pytest.raises(KeyError), fastattn.use_backend("triton"):
        thread = threading.Thread(target=lambda: seen.append(choice_for(x)))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [("attention", "triton", "requested")] and choice_for(x) == before


def test_explain_nests_and_stops():
    x = torch.ones(1, 1, 2, 4)
    with fastattn.explain() as outer:
        inner = choice_for(x)
        fastattn.add_layer_norm(x, None)
    choice_for(x)
    assert outer[0] == inner and [choice.op for choice in outer] == ["attention", "add_layer_norm"]


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="got 'cuda'"), fastattn.use_backend("cuda"):
        pass


def test_import_is_light_and_a_missing_gpu_is_explained():
    result = python(
        "import sys, torch, fastattn\n"
        "print('triton' in sys.modules, torch.cuda.is_initialized())\n"
        "with fastattn.use_backend('triton'): fastattn.attention(*torch.ones(3, 1, 1, 2, 4))"
    )
    assert result.stdout == "False False\n"
    assert "ValueError: the triton backend can't run tensors on cpu" in result.stderr
