import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastattn
from fastattn import backend
from fastattn.kernels.common import toolchain
from tests.helpers import DEVICE, randn


def choice_for(x):
    with fastattn.explain() as choices:
        fastattn.attention(x, x, x)
    (choice,) = choices
    return choice


def python(code, **variables):
    """Run `code` in a process of its own, without the interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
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
    monkeypatch.setattr(backend, "TRITON_OBSTACLE", "Triton is not installed")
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


@pytest.mark.parametrize("second", ["reference", "triton"])
def test_blocks_in_two_threads_that_overlap_without_nesting(second):
    x = torch.ones(1, 1, 2, 4, device=DEVICE)
    before, theirs = choice_for(x), fastattn.use_backend(second)
    with ThreadPoolExecutor(1) as other:
        with fastattn.use_backend("reference"):
            other.submit(theirs.__enter__).result()
        between = choice_for(x)
        other.submit(theirs.__exit__, None, None, None).result()
    assert between[1:] == (second, "requested") and choice_for(x) == before


def test_a_block_inside_compiled_code(kernels):
    def mixed(x):
        with fastattn.use_backend("reference"):
            x = fastattn.attention(x, x, x)
        return fastattn.add_layer_norm(x, None)

    torch.compile(mixed, backend="eager", fullgraph=True)(randn(1, 1, 2, 4))
    assert len(kernels) == 1 and choice_for(randn(1, 1, 2, 4)).backend == "triton"


def test_explain_lists_its_own_threads_calls_and_backwards():
    x = randn(1, 1, 2, 4)

    def train():
        checkpoint(fastattn.add_layer_norm, x, None, use_reentrant=True).sum().backward()

    with fastattn.explain() as choices, ThreadPoolExecutor(1) as other:
        assert other.submit(choice_for, x).result().op == "attention"
        assert choices == []
        train()  # on a GPU, autograd's own thread recomputes
    assert [choice.op for choice in choices] == ["add_layer_norm"] * 2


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
        "with fastattn.use_backend('triton'): fastattn.attention(*torch.ones(3, 1, 1, 2, 4))",
        CUDA_VISIBLE_DEVICES="",
    )
    assert result.stdout == "False False\n"
    assert "ValueError: the triton backend can't run tensors on cpu" in result.stderr


WITHOUT_A_COMPILER = """
import torch, fastattn
layer = fastattn.nn.TransformerEncoderLayer(16, 1, 32, device="cuda")
x = torch.randn(3, 2, 16, device="cuda")
with fastattn.explain() as choices:
    layer(x).sum().backward()
print({(chosen, "C compiler" in reason) for op, chosen, reason in choices if op == "attention"})
with fastattn.use_backend("triton"):
    layer(x)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("missing", ["compiler", "Python.h"])
def test_auto_takes_the_reference_where_triton_cant_build(missing, tmp_path):
    hide = {
        "compiler": "import os; os.environ.pop('CC', None); os.environ['PATH'] = ''",
        "Python.h": "import sysconfig, triton, torch._dynamo; "
        f"sysconfig.get_paths = lambda **_: {{'include': {str(tmp_path)!r}}}",
    }
    result = python(hide[missing] + WITHOUT_A_COMPILER, TRITON_CACHE_DIR=str(tmp_path))
    assert result.stdout == "{('reference', True)}\n", result.stderr
    assert result.stderr.count("fastattn is running on PyTorch's operators") == 1
    error = result.stderr.splitlines()[-1]
    assert error.startswith("ValueError: the triton backend can't run") and "python3-dev" in error


@pytest.mark.parametrize("cached", [False, True], ids=["cold cache", "Triton 3.6's warm cache"])
def test_a_failed_build_is_one_warning(cached, monkeypatch, caplog):
    def build(*_):
        raise RuntimeError("Failed to find C compiler")

    driver = SimpleNamespace(active=None) if cached else type("", (), {"active": property(build)})()
    knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=False))
    runtime = SimpleNamespace(driver=driver)
    fake = SimpleNamespace(__version__="3.6.0" if cached else "3.7.1", knobs=knobs, runtime=runtime)
    monkeypatch.setattr(toolchain, "triton", fake)
    monkeypatch.setattr(toolchain.build, "_build", build)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9))
    for name in ("_device_obstacle", "_build_obstacle"):
        monkeypatch.setattr(backend, name, cache(getattr(backend, name).__wrapped__))
    for index in (0, 0, 1):
        x = SimpleNamespace(dtype=torch.float16, device=torch.device("cuda", index))
        assert not backend.takes_kernels("attention", x)
    (warning,) = caplog.messages
    assert "python3-dev" in warning and "Failed to find C compiler" in warning
