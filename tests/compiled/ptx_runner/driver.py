"""A stand-in for Triton's CUDA driver, whose launches run in the engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from fastattn.testing.dry_launch import CARDS
from fastattn.testing.strict_interpreter import GRID_LIMITS
from tests.compiled.ptx_runner.arguments import Arguments
from tests.compiled.ptx_runner.kernel import Kernel, Launch
from tests.compiled.ptx_runner.library import Fault
from tests.compiled.ptx_runner.tensor_map import TensorMap


@dataclass
class Recording:
    edit: Callable[[str], str] | None = None
    raises_hazards: bool = True
    launches: list[Launch] = field(default_factory=list)


class Driver:
    """The part of Triton's driver interface that compiling and launching touch."""

    fill_tma_descriptor = fill_tma_descriptor_tiled = TensorMap  # its names in 3.6 and in 3.7

    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.utils = self
        self.recording = Recording()

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return -self.arch  # Triton caches kernels by device, so this must be no other driver's

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        shared, multiprocessors = CARDS[self.arch]
        return {"max_shared_mem": shared, "multiprocessor_count": multiprocessors}

    def load_binary(self, name: str, ptx: bytes, shared: int, device: int) -> tuple[Any, ...]:
        return name, ptx.decode(), 0, 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module: Any) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        if metadata.num_ctas > 1 or metadata.global_scratch_size or metadata.profile_scratch_size:
            raise Fault(f"{metadata.name}: clusters and scratch memory are not supported")
        descriptors = getattr(metadata, "tensordesc_meta", None)

        def launch(x: int, y: int, z: int, stream: int, ptx: str, *rest: Any) -> None:
            grid, recording = (x, y, z), self.recording
            if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
                raise Fault(f"{metadata.name}: grid {grid} exceeds {GRID_LIMITS}")
            values = rest[4:]  # after Triton's metadata and hooks
            arguments = Arguments(source.signature.values(), values, descriptors)
            kernel = _loaded(recording.edit(ptx) if recording.edit else ptx)
            record = kernel.run(grid, metadata.num_warps, metadata.shared, arguments)
            recording.launches.append(record)
            if record.hazards and recording.raises_hazards:
                raise Fault("\n".join(record.hazards))

        return launch


_driver = cache(Driver)  # Triton loads each kernel only once, and keeps its launcher
_loaded = lru_cache(maxsize=32)(Kernel)


@contextmanager
def emulated(
    arch: int, *, edit: Callable[[str], str] | None = None, raise_hazards: bool = True
) -> Iterator[list[Launch]]:
    """Compile the block's Triton launches for `arch`, and run their PTX on CPU tensors.

    Yields a list that gains each launch. `edit` may change the PTX first, to plant a fault. A race
    raises `Fault`, or without `raise_hazards` is only listed in its launch.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: interpreted kernels are never compiled")
    driver, recording = _driver(arch), Recording(edit, raise_hazards)
    with (
        mock.patch.object(driver, "recording", recording),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        # The PTX takes the place of ptxas's output, so a real GPU must never see this cache.
        mock.patch.object(CUDABackend, "make_cubin", lambda _, ptx, *rest: ptx.encode()),
        mock.patch.object(triton.knobs, "propagate_env", False),  # nor a child process
        triton.knobs.cache.scope(),
    ):
        triton.knobs.cache.dir = triton.knobs.cache.dir.removesuffix("-ptx") + "-ptx"
        yield recording.launches
