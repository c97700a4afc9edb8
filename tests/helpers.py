"""Tensors for tests, on the device that the kernels run on."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastattn.testing.accuracy import tf32
from fastattn.testing.count_work import CPU_KERNEL

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
ARCHITECTURES = [int(arch) for arch in os.environ.get("GPUS", "80 86 90 100").split()]
PORTABLE_ON_SM_90 = [
    pytest.param(arch, marks=[pytest.mark.portable] * (arch == 90)) for arch in ARCHITECTURES
]
LAYOUTS = ["contiguous", "transposed", "sliced", "misaligned", "expanded"]


def randn(*shape, dtype=torch.float32, grad=True, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype).requires_grad_(grad)


def laid_out(tensor, layout):
    """A leaf with the values of `tensor` in another layout. "expanded" repeats its first slice."""
    values = tensor.detach()
    if layout == "transposed":
        axes = list(reversed(range(values.dim())))
        values = values.permute(axes).contiguous().permute(axes)
    elif layout == "sliced":
        room = values.new_zeros([2 * size + 1 for size in values.shape])
        values = room[(slice(1, None, 2),) * values.dim()].copy_(values)
    elif layout == "misaligned":
        values = values.new_zeros(values.numel() + 1)[1:].view(values.shape).copy_(values)
    elif layout == "expanded":
        values = values[:1].expand(values.shape)
    return values.detach().requires_grad_(tensor.requires_grad)


def far_apart(tensor, axis):
    """A leaf with the values of `tensor` and a stride of 2**30 on `axis`, which has 3 entries."""
    values = tensor.detach().movedim(axis, 0)
    room = values.new_empty(2**31 + values[0].numel())  # pages that are never touched cost nothing
    view = room.as_strided(values.shape, (2**30, *values[0].contiguous().stride())).copy_(values)
    return view.movedim(0, axis).detach().requires_grad_(tensor.requires_grad)


@contextmanager
def keywords_of_calls(module, name):
    """The keywords of each call to that function of `module`, as a list that grows."""
    calls, function = [], getattr(module, name)

    def spy(*arguments, **keywords):
        calls.append(keywords)
        return function(*arguments, **keywords)

    with mock.patch.object(module, name, spy):
        yield calls


@contextmanager
def tf32_everywhere():
    """TF32 as on a GPU, where torch's matmuls, and so the formula's, take it too."""
    with tf32(), nullcontext() if DEVICE.type == "cuda" else _ProductsInTF32():
        yield


class _ProductsInTF32(TorchDispatchMode):
    """Rounds both factors to the nearest TF32, as cuBLAS does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fastattn":  # some of its matmuls are torch's
            with self:
                return function.redispatch(CPU_KERNEL, *args, **(kwargs or {}))
        if function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            if args[-1].dtype == torch.float32:
                bits = [factor.view(torch.int32) for factor in args[-2:]]
                args = *args[:-2], *(((b + 0x1000) & ~0x1FFF).view(torch.float32) for b in bits)
        return function(*args, **(kwargs or {}))
