"""What training and translating share: the precision, and a terminal that leaves stdout alone."""

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def mixed_precision(device: torch.device) -> torch.autocast:
    """bfloat16 on the GPUs that have it, which needs no loss scaling, and float32 elsewhere."""
    fast = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.autocast(device.type, torch.bfloat16, enabled=fast)


def progress_bar() -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
