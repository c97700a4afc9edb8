"""Compile every Triton launch of a program for a GPU that is not there.

    python -m fastattn.testing.dry_launch --arch 90 script.py [args...]

or, from a process that interprets kernels or has a real GPU, `compiled(90, function, *args)`.

A stand-in driver takes the GPU's place, so launches on CPU tensors go through Triton's real
specialisation, compiler and ptxas, and fail as the GPU would on shared memory or grid size.
Nothing executes: outputs stay uninitialised, and none of the figures is a time.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastattn.backend import use_backend
from fastattn.testing.strict_interpreter import GRID_LIMITS

# Compute capability -> (shared memory a block may use in bytes, SMs of a typical GPU).
CARDS = {
    75: (65536, 40),
    80: (166912, 108),
    86: (101376, 82),
    89: (101376, 128),
    90: (232448, 132),
    100: (232448, 148),
    120: (101376, 170),
}
SM_REGISTERS = 65536
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
MATRIX_OPS = ("HGMMA", "HMMA", "UTCHMMA")
ASYNC_COPIES = ("UTMALDG", "LDGSTS")


@dataclass
class Kernel:
    """What the compiler made of one specialisation of one kernel."""

    name: str
    warps: int
    shared: int
    registers: int
    stack: int  # bytes a thread; anything above 0 is spills or a local array
    cubin: bytes = field(repr=False)
    launches: int = 0

    def programs_per_sm(self, arch: int) -> int:
        """How many fit at once. Registers come in eights, and CUDA keeps 1 KB for each program."""
        registers = self.warps * 32 * (self.registers + -self.registers % 8)
        return min(SM_REGISTERS // registers, (CARDS[arch][0] + 1024) // (self.shared + 1024))

    @cached_property
    def code(self) -> list[tuple[int, str, str]]:
        """Each instruction's address, opcode and operands. Lazy, as disassembling is slow."""
        listing = INSTRUCTION.findall(_cuobjdump(self.cubin, "--dump-sass"))
        return [(int(address, 16), opcode, operands) for address, opcode, operands in listing]

    def count(self, prefix: str) -> int:
        return sum(opcode.startswith(prefix) for _, opcode, _ in self.code)

    def matrix_loops(self) -> list[Counter[str]]:
        """The opcode mix of each innermost loop that holds a tensor-core instruction."""
        return self.loops(MATRIX_OPS)

    def loops(self, holding: tuple[str, ...]) -> list[Counter[str]]:
        """The opcode mix of each innermost loop that holds one of these instructions."""
        spans = []
        for address, opcode, operands in self.code:
            target = re.search(r"0x([0-9a-f]+)\s*$", operands)
            if opcode.startswith("BRA") and target and int(target[1], 16) < address:
                spans.append((int(target[1], 16), address))
        # Barrier retry stubs sit after the last EXIT and jump back; they are not loops.
        end = max(address for address, opcode, _ in self.code if opcode == "EXIT")
        mixes = {
            (lo, hi): Counter(op.split(".")[0] for at, op, _ in self.code if lo <= at <= hi)
            for lo, hi in spans
            if hi < end
        }
        loops = [span for span, mix in mixes.items() if any(mix[op] for op in holding)]
        return [
            mixes[a]
            for a in loops
            if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops)
        ]


def _cuobjdump(cubin: bytes, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class DryDriver:
    """The part of Triton's driver interface that compiling and launching touch."""

    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.utils = self
        self.kernels: list[Kernel] = []
        self._warps = 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch  # Triton caches by device, so each architecture gets its own cache

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        shared, sms = CARDS[self.arch]
        return {"max_shared_mem": shared, "multiprocessor_count": sms}

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        self._warps = metadata.num_warps
        most_x, most_y, most_z = GRID_LIMITS

        def launch(x: int, y: int, z: int, stream: int, kernel: Kernel, *_: Any) -> None:
            if x > most_x or y > most_y or z > most_z:
                raise RuntimeError(f"{kernel.name}: grid {(x, y, z)} exceeds {GRID_LIMITS}")
            kernel.launches += 1

        return launch

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        usage = dict(re.findall(r"(REG|STACK):(\d+)", _cuobjdump(cubin, "--dump-resource-usage")))
        kernel = Kernel(name, self._warps, shared, int(usage["REG"]), int(usage["STACK"]), cubin)
        self.kernels.append(kernel)
        return kernel, kernel, kernel.registers, kernel.stack // 4, 1024

    def unload_module(self, module: Any) -> None:
        """Nothing was loaded."""


_DRIVERS: dict[int, DryDriver] = {}


def install(arch: int) -> DryDriver:
    """Make `arch` the target of later launches. Its driver lists every kernel compiled so far."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: interpreted kernels are never compiled")
    driver = _DRIVERS.setdefault(arch, DryDriver(arch))  # Triton loads each kernel only once
    triton.runtime.driver.set_active(driver)
    return driver


def compiled(arch: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Kernel]:
    """The kernels that `function(*args, **kwargs)` launches on `arch`, on the Triton backend.

    It runs in a worker process, so it must be importable, and it must make its tensors on the CPU.
    """
    return _worker().submit(_launched_by, arch, function, args, kwargs).result()


def result_of(arch: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What `function` returns when it runs as for `compiled`."""
    return _worker().submit(_run, arch, function, args, kwargs).result()


@cache
def _worker() -> ProcessPoolExecutor:
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    settings = {
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_DISABLE_LINE_INFO": "1",
    }
    with mock.patch.dict(os.environ, settings):
        worker.submit(int).result()  # starts the process while that environment holds
    return worker


def _launched_by(
    arch: int, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> list[Kernel]:
    driver = install(arch)
    for kernel in driver.kernels:
        kernel.launches = 0
    _run(arch, function, args, kwargs)
    return [kernel for kernel in driver.kernels if kernel.launches]


def _run(arch: int, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    install(arch)
    try:
        with use_backend("triton"):
            return function(*args, **kwargs)
    except triton.TritonError:  # these don't survive pickling
        raise RuntimeError(traceback.format_exc()) from None


def spills(loop: Counter[str]) -> int:
    """Accesses to local memory in one iteration of a loop."""
    return loop["LDL"] + loop["STL"]


def report(kernels: Iterable[Kernel]) -> str:
    lines = []
    for kernel in kernels:
        paths = " ".join(op for op in MATRIX_OPS + ASYNC_COPIES if kernel.count(op))
        lines.append(
            f"{kernel.name}: {kernel.launches} launches, {kernel.warps} warps, "
            f"{kernel.registers} registers, {kernel.stack} B stack, "
            f"{kernel.shared} B shared {paths}"
        )
        for mix in kernel.matrix_loops():
            top = " ".join(f"{op}:{n}" for op, n in mix.most_common(10))
            lines.append(f"    loop of {mix.total()} instructions, {spills(mix)} spills: {top}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", type=int, choices=CARDS, default=90)
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    driver = install(options.arch)
    sys.argv = [options.script, *options.args]
    try:
        runpy.run_path(options.script, run_name="__main__")
    finally:
        print(f"sm_{driver.arch}, triton {triton.__version__}\n{report(driver.kernels)}")


if __name__ == "__main__":
    main()
