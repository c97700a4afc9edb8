"""One kernel's PTX, loaded into the engine."""

import ctypes
import re
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.compiled.ptx_runner.arguments import Arguments, window_address
from tests.compiled.ptx_runner.library import Fault, Storage, engine

ENTRY = re.compile(r"\.entry\s+(\w+)\s*\((.*?)\)", re.DOTALL)
PARAMETER = re.compile(r"\.param\s+(?:\.align (\d+)\s+)?\.[a-z](\d+)\b.*?(\w+)(?:\[(\d+)\])?\s*$")


@dataclass
class Launch:
    """What one launch executed. Bytes are those that threads asked global memory for."""

    name: str
    grid: tuple[int, int, int]
    tensor_flops: int = 0
    bytes_loaded: int = 0
    bytes_stored: int = 0
    opcodes: Counter[str] = field(default_factory=Counter, repr=False)  # once for each warp
    hazards: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"{self.name} {self.grid}: {self.opcodes.total():,} warp instructions, "
            f"{self.tensor_flops:,} tensor-core FLOPs, {self.bytes_loaded:,} B loaded, "
            f"{self.bytes_stored:,} B stored"
        )


class Kernel:
    def __init__(self, ptx: str) -> None:
        self.ptx = ptx
        entry = ENTRY.search(ptx)
        if entry is None:
            raise Fault("the PTX has no entry")
        self.name = entry[1]
        self._places: dict[str, slice] = {}
        self._size = 0
        for match in filter(None, map(PARAMETER.search, entry[2].split(","))):
            alignment, bits, name, count = match.groups()
            size = int(bits) // 8 * int(count or 1)
            start = self._size + -self._size % int(alignment or size)
            self._size = start + size
            self._places[name] = slice(start, self._size)

        names = [name.encode() for name in self._places]
        addresses = [window_address(0) + place.start for place in self._places.values()]
        self._program = engine().ptx_load(
            ptx.encode(),
            len(names),
            (ctypes.c_char_p * len(names))(*names),
            (ctypes.c_uint64 * len(names))(*addresses),
        )
        if not self._program:
            raise self._fault()
        weakref.finalize(self, engine().ptx_free, self._program)

    def run(
        self, grid: tuple[int, int, int], warps: int, shared_bytes: int, arguments: Arguments
    ) -> Launch:
        sizes = [place.stop - place.start for place in self._places.values()]
        if sizes != (given := [len(parameter) for parameter in arguments.parameters]):
            raise Fault(f"{self.name} takes parameters of {sizes} bytes, and was given {given}")
        packed = bytearray(self._size)
        for place, parameter in zip(self._places.values(), arguments.parameters, strict=True):
            packed[place] = parameter
        buffer = ctypes.create_string_buffer(bytes(packed))
        parameters = Storage(ctypes.addressof(buffer), window_address(0), self._size)
        storages = (Storage * (1 + len(arguments.storages)))(parameters, *arguments.storages)
        blocks = (ctypes.c_uint32 * 3)(*grid)
        if not engine().ptx_launch(
            self._program, blocks, warps, shared_bytes, len(storages), storages
        ):
            raise self._fault()

        launch = Launch(self.name, grid)
        for line in engine().ptx_message().decode().splitlines():
            kind, key, value = line.split("\t")
            if kind == "opcode":
                launch.opcodes[key] = int(value)
            elif kind == "hazard":
                launch.hazards.append(f"{self.name}: {value}{self._where(int(key))}")
            else:
                setattr(launch, key, int(value))
        return launch

    def _fault(self) -> Fault:
        message = engine().ptx_message().decode()
        if located := re.fullmatch(r"line (\d+): (.*)", message):
            message = located[2] + self._where(int(located[1]))
        return Fault(f"{self.name}: {message}")

    def _where(self, line: int) -> str:
        """A line of the PTX, and the line of Python that it came from."""
        lines = self.ptx.splitlines()[:line]
        where = f"\n    PTX line {line}: {' '.join(lines[-1].split())[:160]}"
        mark = next((text.split() for text in reversed(lines) if ".loc\t" in text), None)
        if mark and (file := re.search(rf'\.file\s+{mark[1]}\s+"([^"]*)"', self.ptx)):
            where += f"\n    from {Path(file[1]).name}:{mark[2]}"
        return where
