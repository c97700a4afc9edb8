"""From the arguments of a Triton launch to the bytes of a kernel's parameters."""

import struct
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg

from tests.compiled.ptx_runner.library import Fault, Storage

WINDOW = 2**44  # as in engine/global_memory.h
FORMATS = {
    **{"i1": "b", "i8": "b", "i16": "h", "i32": "i", "i64": "q"},
    **{"u1": "B", "u8": "B", "u16": "H", "u32": "I", "u64": "Q", "fp64": "d"},
}
FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def window_address(index: int) -> int:
    """Where the engine sees storage `index`. Storage 0 holds the parameters."""
    return (index + 1) * WINDOW + WINDOW // 2


class Arguments:
    """The bytes of each parameter, and the storages that they point into."""

    def __init__(self, signature: Iterable[Any], values: Iterable[Any], descriptors: Any) -> None:
        self.storages: list[Storage] = []
        self._descriptors = iter(descriptors or ())
        self.parameters = list(self._flattened(signature, values))
        self.parameters += [bytes(8)] * 2  # Triton's two scratch buffers, which must be unused

    def _flattened(self, kinds: Iterable[Any], values: Iterable[Any]) -> Iterator[bytes]:
        for kind, value in zip(kinds, values, strict=True):
            if isinstance(kind, tuple):
                yield from self._flattened(kind, value)
            elif kind.startswith("tensordesc"):
                yield from self._descriptor(value)
            elif kind.startswith("*"):
                yield struct.pack("<Q", 0 if value is None else self._address(value))
            elif kind in FLOATS:
                yield bytes(torch.tensor([value], dtype=FLOATS[kind]).view(torch.uint8).tolist())
            elif kind != "constexpr":
                yield struct.pack("<" + FORMATS[kind], value)

    def _descriptor(self, descriptor: Any) -> Iterator[bytes]:
        """A tensor map, or before sm_90 a pointer with sizes and flags. Then shape and strides."""
        layout, rank = next(self._descriptors, None), len(descriptor.shape)
        first, *rest = make_tensordesc_arg(descriptor, layout)
        kinds = ["i32"] * rank + ["i64"] * rank
        address = self._address(descriptor.base)
        if layout is None:
            kinds = ["i64"] * 2 * rank + ["i1"] * (len(rest) - 4 * rank) + kinds
        yield struct.pack("<Q", address) if layout is None else first.packed(address)
        yield from self._flattened(kinds, rest)

    def _address(self, pointer: torch.Tensor | int) -> int:
        tensor = _owner(pointer) if isinstance(pointer, int) else pointer
        if tensor.device.type != "cpu":
            raise ValueError(f"emulated kernels take tensors on the CPU, not on {tensor.device}")
        if not tensor.data_ptr():
            return 0
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        known = next((known for known in self.storages if known.data == start), None)
        if known is None:
            address = window_address(len(self.storages) + 1) + start % 16
            self.storages.append(known := Storage(start, address, storage.nbytes()))
        return known.address + (tensor.data_ptr() if tensor is pointer else pointer) - start


def _owner(address: int) -> torch.Tensor:
    """A plan passes bare addresses. Each has to lie in a tensor that the plan still holds."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_filename == "<fastattn plan>":
            for local in frame.f_locals.values():
                if isinstance(local, torch.Tensor):
                    storage = local.untyped_storage()
                    if 0 <= address - storage.data_ptr() < storage.nbytes():
                        return local
    raise Fault(f"no tensor of the running plan holds address {address:#x}")
