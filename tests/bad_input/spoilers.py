"""The ways to get an argument wrong, by the kind of its right value."""

import math

import torch


def spoiled(value):
    """Yields `(how, wrong value)`. A `Call` says which of them it takes as valid."""
    yield "text", "no"
    if isinstance(value, bool):
        yield from {"fraction": 0.5, "tensor": torch.ones(2)}.items()
        return
    yield from {"none": None, "dict": {1: 1}}.items()
    if isinstance(value, torch.Tensor):
        yield from _tensors(value)
        return
    yield from {"true": True, "tensor": torch.ones(2)}.items()
    if isinstance(value, int):
        yield from {"negative": -2, "zero": 0, "fraction": 1.5, "huge": 2**70}.items()
    elif isinstance(value, float):
        yield from {"negative": -20.0, "nan": math.nan, "inf": math.inf, "complex": 1j}.items()
    elif isinstance(value, torch.dtype):
        yield from {"integers": torch.int64, "float8": torch.float8_e5m2}.items()
    elif type(value) in (tuple, list):
        yield "empty", []
        if isinstance(value[0], int):
            yield "longer", [*value, 1]
            for how, first in {"negative": -1, "fraction": 1.5, "true": True}.items():
                yield f"{how} entry", [first, *value[1:]]


def _tensors(tensor):
    yield from {"list": tensor.tolist(), "array": tensor.cpu().numpy(), "number": 1.0}.items()
    yield from {"meta": tensor.to("meta"), "sparse": tensor.to_sparse()}.items()
    rows = list(torch.atleast_2d(tensor))
    yield "nested", torch.nested.nested_tensor(rows)
    yield "jagged", torch.nested.nested_tensor(rows, layout=torch.jagged)

    yield from {"scalar": tensor.flatten()[0], "more axes": tensor[None, None]}.items()
    if tensor.dim() > 1:
        yield "fewer axes", tensor[0]
    for axis in range(tensor.dim()):
        yield f"longer {axis}", torch.cat([tensor, tensor.narrow(axis, -1, 1)], axis)
        yield f"empty {axis}", tensor.narrow(axis, 0, 0)

    dtypes = {"complex": torch.complex64, "float8": torch.float8_e5m2, "bytes": torch.uint8}
    dtypes |= {"bool": torch.bool, "integers": torch.int64, "double": torch.float64}
    yield from ((how, tensor.to(dtype)) for how, dtype in dtypes.items() if dtype != tensor.dtype)
    if tensor.dtype == torch.int64 and tensor.is_cpu:  # a GPU's assertion would end the process
        yield from {"negative": tensor - 1000, "too large": tensor + 1000}.items()
