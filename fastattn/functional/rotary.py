"""`apply_rotary`: the norms of queries and keys, and their rotation, as one operation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastattn.backend import KERNEL_DTYPES, takes_kernels
from fastattn.casting import autocast, cast_dtype, without_autocast
from fastattn.checks.arguments import (
    check_flag,
    check_number,
    check_same_float_dtype,
    check_shape,
    check_tensors,
)
from fastattn.ops import rotary as ops
from fastattn.plans.plan import planned
from fastattn.plans.trace import wants_gradient
from fastattn.reference import rotary as reference
from fastattn.reference.rotary import HeadNorm

MAX_WIDTH = 8192


class Rotation(NamedTuple):
    """These arguments of `apply_rotary`."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False


class Norms(NamedTuple):
    """RMSNorms of the queries and of the keys. Each scales by `offset + weight`, if it has one."""

    query: Tensor | None
    key: Tensor | None
    eps: float
    offset: float = 0.0
    across_heads: bool = False  # over a whole projection, with a weight as wide


def apply_rotary(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Rotary positions: `x * cos + rotate_half(x) * sin` for each head `x` of query and key.

    Only the first `r = cos.shape[-1]` features rotate. With `a` and `b` for the halves of those,
    `rotate_half(x)` is `(-b, a)`.

    Args:
        query: (batch, heads, length, dim), or packed as (tokens, heads, dim), with any strides.
        key: shaped as `query`, with any number of heads.
        cos, sin: (length, r) or (batch or 1, length, r), and (tokens, r) for packed heads. They
            may have any floating-point dtype. `r` is even, and at most `dim`.
        interleaved: Pair neighbours instead, so that `rotate_half(x)` is `(-x1, x0, -x3, x2, ...)`.
        query_norm, key_norm: (dim,): the weight of an RMSNorm over each head, applied first.
        eps: added to the norms' mean squares.

    Returns:
        `(query, key)`, in their own dtype or in autocast's.

    The tables have an entry for each feature, and not for each pair: `repeat` the angles, or with
    `interleaved` use `repeat_interleave`.

    The kernels compute in float32 and round once, and their results keep each token's heads
    together in memory, as a projection does. Backward keeps the tables, and the heads only if they
    have a norm, whose weights' gradients take one more small launch. Tables that need a gradient
    get it from the reference.
    """
    check_flag("interleaved", interleaved)
    return _apply_rotary(query, key, cos, sin, bool(interleaved), query_norm, key_norm, eps)


@planned("apply_rotary")
def _apply_rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool,
    query_norm: Tensor | None, key_norm: Tensor | None, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    check_tensors(
        {"query": query, "key": key, "cos": cos, "sin": sin},
        {"query_norm": query_norm, "key_norm": key_norm},
    )
    _check_heads(query, key)
    norms = Norms(query_norm, key_norm, eps)
    normalises = query_norm is not None, key_norm is not None
    rotation = Rotation(cos, sin, interleaved)
    query, key, _ = _rotate(_swap(query), _swap(key), key.shape[1], rotation, norms, normalises)
    return _swap(query), _swap(key)


def rotated_heads(
    projections: Sequence[Tensor],
    heads: int,
    key_heads: int,
    rotation: Rotation | None,
    norms: Norms | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The query, the key and the value as attention takes them, from their projections. Internal.

    `projections` is one tensor that has all three side by side, or three tensors. From
    (batch, length, width) come (batch, heads, length, dim), and from (tokens, width) come
    (tokens, heads, dim). The launch of the backward pass writes a stack's whole gradient.
    """
    key: Tensor | None
    if len(projections) == 1:
        query, key = projections[0].unflatten(-1, (heads + 2 * key_heads, -1)), None
        parts = ops.unstack(query, key_heads)
    else:
        counts = zip(projections, (heads, key_heads, key_heads), strict=True)
        query, key, _ = parts = tuple(each.unflatten(-1, (n, -1)) for each, n in counts)
    q, k, v = parts
    if rotation is not None or norms is not None:
        normalises = (norms is not None,) * 2
        q, k, value = _rotate(query, key, key_heads, rotation, norms or _NO_NORMS, normalises)
        v = v if value is None else value
    return _swap(autocast(q)), _swap(autocast(k)), _swap(autocast(v))


_NO_NORMS = Norms(None, None, 0.0)


def _swap(heads: Tensor) -> Tensor:
    """Between attention's (batch, heads, length, dim) and a projection's order of the axes."""
    return heads.transpose(1, 2) if heads.dim() == 4 else heads


def _rotate(
    query: Tensor, key: Tensor | None, key_heads: int, rotation: Rotation | None, norms: Norms,
    normalises: tuple[bool, ...],
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """For (..., heads, dim). Without `key`, `query` has the heads of all three, and the value
    comes back too if its gradient should join the others'."""
    cos, sin, interleaved = rotation or (None, None, False)
    q, k = ops.unstack(query, key_heads)[:2] if key is None else (query, key)
    widths = [x.shape[-1] * (x.shape[-2] if norms.across_heads else 1) for x in (q, k)]
    _check_norms(norms, *widths)
    if cos is not None and sin is not None:
        _check_tables(cos, sin, query.shape)

    others = {"cos": cos, "sin": sin, "query_norm": norms.query, "key_norm": norms.key}
    dtype = _result_dtype(query)
    if takes_kernels("apply_rotary", query, _limit(max(widths), others)):
        return ops.rotary(
            query, key, norms.query, norms.key, cos, sin, key_heads, interleaved, *normalises,
            float(norms.eps), float(norms.offset), norms.across_heads, ops.dtype_name(dtype),
            key is None and wants_gradient(query),
        )  # fmt: skip

    def rotated(x: Tensor, weight: Tensor | None, has_norm: bool) -> Tensor:
        norm = HeadNorm(weight, norms.eps, norms.offset, norms.across_heads) if has_norm else None
        return reference.rotate(x, cos, sin, interleaved, norm, dtype)

    with without_autocast(query):
        return rotated(q, norms.query, normalises[0]), rotated(k, norms.key, normalises[1]), None


def _result_dtype(x: Tensor) -> torch.dtype:
    return cast_dtype(x) or x.dtype


def _limit(width: int, others: dict[str, Tensor | None]) -> str | None:
    if width > MAX_WIDTH:
        return f"the kernels take heads and norms up to {MAX_WIDTH} wide"
    if wants_gradient(others["cos"], others["sin"]):
        return "the kernels have no gradient for cos and sin"
    for name, tensor in others.items():
        if tensor is not None and tensor.dtype not in KERNEL_DTYPES:
            return f"the kernels take float16, bfloat16 and float32, not a {tensor.dtype} {name}"
    return None


def _check_heads(query: Tensor, key: Tensor) -> None:
    if query.dim() not in (3, 4):
        raise ValueError(
            "query must have shape (batch, heads, length, dim) or (tokens, heads, dim), "
            f"got {tuple(query.shape)}"
        )
    if key.dim() != query.dim() or key.shape[0] != query.shape[0] or (
        key.shape[2:] != query.shape[2:]
    ):  # fmt: skip
        raise ValueError(
            f"key must have the shape of query, {tuple(query.shape)}, apart from its heads, "
            f"got {tuple(key.shape)}"
        )
    check_same_float_dtype(query=query)
    check_same_float_dtype(key=key)
    if _result_dtype(query) != _result_dtype(key):
        check_same_float_dtype(query=query, key=key)


def _check_tables(cos: Tensor, sin: Tensor, shape: tuple[int, ...]) -> None:
    """`shape` is that of the heads, as (..., heads, dim)."""
    *batch, length, _, dim = shape
    has_batch = len(batch) == 1 and cos.dim() == 3 and cos.shape[0] in (batch[0], 1)
    if not (cos.dim() == 2 or has_batch) or cos.shape[-2] != length:
        forms = f"(tokens, r) = ({length}, r)"
        if batch:
            forms = f"(length, r) or (batch or 1, length, r) = ({batch[0]}, {length}, r)"
        raise ValueError(f"cos must have shape {forms}, got {tuple(cos.shape)}")
    if cos.shape[-1] % 2 != 0 or cos.shape[-1] > dim:
        raise ValueError(f"cos must have an even width of at most {dim}, got {cos.shape[-1]}")
    check_shape("sin", sin, cos.shape, "cos.shape")
    check_same_float_dtype(cos=cos, sin=sin)


def _check_norms(norms: Norms, query_width: int, key_width: int) -> None:
    meaning = "(heads * dim,)" if norms.across_heads else "(dim,)"
    for name, weight, width in (
        ("query_norm", norms.query, query_width),
        ("key_norm", norms.key, key_width),
    ):
        if weight is not None:
            check_shape(name, weight, (width,), meaning)
            check_same_float_dtype(**{name: weight})
    check_number("eps", norms.eps)
    if not 0 <= norms.eps < math.inf:
        raise ValueError(f"eps must be 0 or more, and finite, got {norms.eps}")
