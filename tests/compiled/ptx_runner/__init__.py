"""Run the PTX that Triton compiles, on the CPU, on CPU tensors. See README.md."""

from tests.compiled.ptx_runner.driver import Launch, emulated
from tests.compiled.ptx_runner.library import Fault

__all__ = ["Fault", "Launch", "emulated"]
