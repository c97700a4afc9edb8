"""Where the kernels can run on this machine, and the versions that a report of it needs."""

import platform
import subprocess
from dataclasses import dataclass

import torch

import fastattn
from fastattn import backend
from fastattn.testing import strict_interpreter


@dataclass(frozen=True)
class Machine:
    device: str  # "cuda" or "cpu"
    obstacle: str | None = None  # why the kernels can't run, if they can't

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def interprets(self) -> bool:
        return not self.on_gpu and self.obstacle is None


def prepare() -> Machine:
    """For a command: install the interpreter if there is no GPU."""
    if (machine := detect()).interprets:
        strict_interpreter.install()
    return machine


def detect() -> Machine:
    device = "cuda" if torch.cuda.is_available() and not torch.version.hip else "cpu"
    if backend.TRITON_OBSTACLE:
        return Machine(device, backend.TRITON_OBSTACLE)
    if device == "cpu":
        return Machine(device)
    if torch.cuda.get_device_properties(0).major < 8:
        return Machine(device, "the GPU is older than Ampere")
    from fastattn.kernels.common.toolchain import why_unable_to_build

    return Machine(device, why_unable_to_build())


def describe(machine: Machine) -> dict[str, str]:
    facts = {
        "fastattn": fastattn.__version__,
        "torch": str(torch.__version__),
        "triton": backend.TRITON_OBSTACLE or "",
        "python": platform.python_version(),
        "system": platform.platform(),
        "gpu": "none",
    }
    if not backend.TRITON_OBSTACLE:
        import triton

        facts["triton"] = triton.__version__
    if machine.on_gpu:
        gpu = torch.cuda.get_device_properties(0)
        facts["gpu"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB"
        facts["cuda"] = str(torch.version.cuda)
        facts["cudnn"] = str(torch.backends.cudnn.version())
        facts["driver"] = _driver_version()
    return facts


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).splitlines()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
