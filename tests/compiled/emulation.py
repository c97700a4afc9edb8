"""Makes a test process run the compiled kernels, with the CPU in the place of cuBLAS."""

import warnings
from contextlib import ExitStack

import torch

from tests.compiled.ptx_runner import emulated

HALVES = torch.float16, torch.bfloat16
MATMULS = "mm", "mm.out", "bmm", "addmm", "addmm.out", "addmm_"

_for_good = ExitStack()
_overrides = torch.library.Library("aten", "IMPL")


def install(arch):
    _for_good.enter_context(emulated(arch))
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills torch.empty with NaN
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in MATMULS:
            _overrides.impl(name, _in_float32(name), "CPU", with_keyset=True)


def _in_float32(name):
    """Half-precision matmuls as cuBLAS sums them. Most CPUs are very slow at their own."""
    original = torch.library.get_kernel(f"aten::{name}", "CPU")
    functional = getattr(torch, name.removesuffix(".out").removesuffix("_"))

    def matmul(keys, *operands, **options):
        dtype = operands[0].dtype
        if dtype not in HALVES or any(operand.dtype != dtype for operand in operands):
            return original.call_boxed(keys, *operands, **options)
        out = operands[0] if name.endswith("_") else options.pop("out", None)
        result = functional(*(operand.float() for operand in operands), **options)
        return result.to(dtype) if out is None else out.copy_(result)

    return matmul
