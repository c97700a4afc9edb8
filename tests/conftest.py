"""The same tests run on a GPU if there is one, and else in the strict interpreter.

With `PTX_ARCH=80`, 86 or 90 in the environment, they run that GPU's compiled kernels on the CPU.
"""

import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# torch.compile's graphs on disk are keyed neither by our operators' fakes and backward formulas nor
# by the CPU's vector width. A stale one would test old code, or write out of bounds.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["FASTATTN_HOME"] = os.devnull  # where no tuner has been
# A call that loses its plan still gives the right values. This fails its test, in any process.
os.environ["PYTHONWARNINGS"] = LOST_PLAN = "error:fastattn failed to plan"
if PTX_ARCH := int(os.environ.get("PTX_ARCH", 0)):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch

import fastattn
from fastattn.plans import plan
from fastattn.testing import strict_interpreter
from fastattn.testing.launches import recorded_launches

ON_GPU = torch.cuda.is_available()
if PTX_ARCH:
    from tests.compiled import emulation

    emulation.install(PTX_ARCH)
elif not ON_GPU:
    strict_interpreter.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and (ON_GPU or PTX_ARCH):
        pytest.skip("needs the interpreter's counts")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", LOST_PLAN)


def pytest_collection_finish():
    gc.freeze()  # or each collection would go through all that torch and transformers import


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    plan.forget()  # a test may patch what a trace has followed
    yield
    if ON_GPU:  # some tests reserve gigabytes, and the workers share one GPU
        torch.cuda.empty_cache()


@pytest.fixture
def kernels():
    """Runs the test on the Triton backend, and fails it if it launched nothing."""
    with fastattn.use_backend("triton"), recorded_launches() as names:
        yield names
    assert names, "no kernel was launched"


@pytest.fixture(params=["triton", "reference"])
def backend(request):
    """Runs the test on each backend. Under "triton" a call launches its kernels or raises."""
    with fastattn.use_backend(request.param):
        yield request.param
