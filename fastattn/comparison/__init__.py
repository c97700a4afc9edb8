"""Is my model faster, and still right? `compare` runs it converted, stock and in float64.

call       a model's inputs, and one pass over them
copies     of the model, and the one in float64
survey     what a stock pass shows: the order of the modules, masks, and missing hints
judging    the accuracy rule on every output and gradient, and where a difference begins
padding    the positions that a stack has skipped, which are named and not judged
relu       keeps ReLU's kink out of that judgement
dropout    turns it off, or gives our masks to stock
costs      launches, memory and time
advice     what would gain more
measuring  runs all of those
report     the result, and its tables
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastattn.comparison.call import Call
from fastattn.comparison.report import Comparison
from fastattn.conversion import convert

__all__ = ["Comparison", "compare"]


def compare(
    model: nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    train: bool = True,
    autocast: torch.dtype | None = None,
    **convert_options: Any,
) -> Comparison:
    """Run `model(*args, **kwargs)` stock and converted, on copies, and report how they compare.

    The result's `agrees` is the verdict, and printing it gives the tables. Without a GPU the
    kernels run in Triton's interpreter, for this call alone, and nothing is timed.

    The model, its gradients and the random state stay as they were. A model whose copy would still
    call the original, as through a lambda, is refused. One that is converted already keeps its
    settings, and a compiled one runs eagerly. If it needs fastattn's own layers, stock is those on
    the reference. Past 10^11 FLOPs a step, the interpreter is too slow, so agreement is judged on
    the reference. With `cuda_graph`, the replays are timed and judged, but launches are counted
    without graphs.

    Args:
        model: Any module. Its outputs may lie in tuples, lists, dicts and dataclasses.
        args: Its positional arguments, or its one tensor.
        kwargs: Its keyword arguments.
        train: Compare a training pass with its gradients, or else inference in eval mode.
        autocast: `torch.bfloat16` or `torch.float16`, to run the model under autocast.
        **convert_options: For `convert`, such as `unpad=True`.
    """
    from fastattn.comparison.measuring import measure  # late: it brings in fastattn.testing

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if unknown := sorted(convert_options.keys() - set(convert.__kwdefaults__ or ())):
        raise TypeError(f"neither compare nor convert takes {unknown[0]}")
    return measure(model, Call.checked(args, kwargs, train, autocast), convert_options)
