"""A caller may change its own tensor before backward, as `h += block(h)` does.

Torch's batch-first attention transposes its inputs, so its projections copy them and save the
copies. Ours project an input where it lies, and have to make that copy on purpose.
"""

from typing import Any

from torch import Tensor

from fastattn.casting import cast_dtype

_PROJECTIONS = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"


def unshared(attention: Any, *inputs: Tensor) -> list[Tensor]:
    """`inputs`, with a copy for each that `attention` would save and torch's would not.

    An input that repeats the one before it stays that one, which is how projections are stacked.
    """
    if not (getattr(attention, "batch_first", False) and _trains(attention)):
        return list(inputs)
    results: list[Tensor] = []
    for index, x in enumerate(inputs):
        if index and x is inputs[index - 1]:
            results.append(results[-1])
        else:
            is_cast = cast_dtype(x) not in (None, x.dtype)
            results.append(x.clone() if _folds(x) and not is_cast else x)
    return results


def _folds(x: Tensor) -> bool:
    """Whether a batch becomes a matrix as a view. A projection copies any other."""
    if x.dim() != 3:
        return False
    batch, length, _ = x.shape
    return x.is_contiguous() or batch == 1 or length == 1 or x.stride(0) == length * x.stride(1)


def _trains(attention: Any) -> bool:
    """Weights that are no parameters, as in a replica or under a parametrization, may train too."""
    weights = [w for w in map(attention._parameters.get, _PROJECTIONS) if w is not None]
    return not weights or any(weight.requires_grad for weight in weights)
