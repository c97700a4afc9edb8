"""Checks on one attention's arguments, under the names that the caller gave them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastattn.casting import cast_dtype
from fastattn.checks.arguments import FLOATS, check_is_tensor
from fastattn.checks.attention import check_count


class Masks(NamedTuple):
    """One attention's masks, as `torch.nn` spells them: True is masked, and a float is added.

    They stay apart all the way to the kernel, which skips tiles by `padding` and `causal` alone.
    """

    dense: Tensor | None
    padding: Tensor | None
    causal: bool  # stands for `dense`, which is then never read and may be None
    overruled: bool = False  # whether the caller gave the causal hint, but `dense` is applied

    @property
    def hint(self) -> bool:
        """The `is_causal` to pass on to another module."""
        return self.causal or self.overruled


class Names(NamedTuple):
    query: str
    key: str
    value: str
    dense: str
    padding: str


MULTIHEAD = Names("query", "key", "value", "attn_mask", "key_padding_mask")
SOURCE = Names("src", "src", "src", "src_mask", "src_key_padding_mask")
SOURCE_OF_STACK = SOURCE._replace(dense="mask")
TARGET = Names("tgt", "tgt", "tgt", "tgt_mask", "tgt_key_padding_mask")
MEMORY = Names("tgt", "memory", "memory", "memory_mask", "memory_key_padding_mask")


def as_bool(name: str, flag: object) -> bool:
    """As in torch, a flag is anything with a truth value. A mask in its place has none."""
    if isinstance(flag, Tensor) and flag.numel() != 1:
        raise TypeError(f"{name} must be True or False, got a tensor: pass masks by keyword")
    return bool(flag)


def check_positive(**counts: int) -> None:
    for name, count in counts.items():
        check_count(name, count)
        if count == 0:
            raise ValueError(f"{name} must be 1 or more, got 0")


def check_factory(device: torch.device | str | None, dtype: torch.dtype | None) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype in FLOATS):
        raise TypeError(f"dtype must be a floating-point dtype of 16 bits or more, got {dtype!r}")
    try:
        torch.empty(0, device=device)
    except (TypeError, RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"device must be one that this machine has, got {device!r}: {cause}"
        ) from None


def check_sequences(name: str, tensor: Tensor, width: int) -> None:
    if tensor.dim() not in (2, 3) or tensor.size(-1) != width:
        got = f"a nested tensor of width {tensor.size(-1)}" if tensor.is_nested else _shape(tensor)
        raise ValueError(
            f"{name} must have 3 axes, or 2 without a batch, and the last must be {width} wide, "
            f"got {got}"
        )


def check_same_batch(
    name: str, tensor: Tensor, other: str, like: Tensor, batch_first: bool
) -> None:
    axis = 0 if batch_first else 1
    if tensor.dim() != like.dim():
        raise ValueError(
            f"{name} has {tensor.dim()} axes but {other} has {like.dim()}: batch both or neither"
        )
    if tensor.dim() == 3 and tensor.size(axis) != like.size(axis):
        raise ValueError(
            f"{name} must have {other}'s batch of {like.size(axis)} on axis {axis} "
            f"(batch_first={batch_first}), got {tensor.size(axis)}"
        )


def check_shapes(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    names: Names,
) -> None:
    """The inputs fit the module and each other, and the masks fit them."""
    batch_first = module.batch_first
    check_sequences(names.query, query, module.embed_dim)
    if key is not query or module.kdim != module.embed_dim:
        check_sequences(names.key, key, module.kdim)
        check_same_batch(names.key, key, names.query, query, batch_first)
    if value is not key or module.vdim != module.kdim:
        check_sequences(names.value, value, module.vdim)
        if value.shape[:-1] != key.shape[:-1]:
            raise ValueError(
                f"{names.value} must match {names.key} on every axis but the last, "
                f"got {_shape(value)} and {_shape(key)}"
            )
    if masks.padding is None and masks.dense is None:
        return

    batched = query.dim() == 3
    batch = query.shape[0 if batch_first else 1] if batched else 1
    axis = -2 if batch_first else 0
    queries, keys = query.shape[axis], key.shape[axis]
    if masks.padding is not None:
        _check_mask(names.padding, masks.padding, names.query, query)
        shape, meaning = ((batch, keys), "(batch, keys)") if batched else ((keys,), "(keys,)")
        if masks.padding.shape != shape:
            raise ValueError(
                f"{names.padding} must have shape {meaning} = {shape}, got {_shape(masks.padding)}"
            )
    if masks.dense is not None and not masks.causal:
        _check_mask(names.dense, masks.dense, names.query, query)
        shared, apart = (queries, keys), (batch * module.num_heads, queries, keys)
        if masks.dense.shape != (shared if masks.dense.dim() == 2 else apart):
            raise ValueError(
                f"{names.dense} must have shape (queries, keys) = {shared} or "
                f"(batch * heads, queries, keys) = {apart}, got {_shape(masks.dense)}"
            )


def check_input(module: nn.MultiheadAttention, name: str, tensor: Tensor) -> None:
    """It is a tensor with the weights' device and, unless autocast sees to it, their dtype."""
    check_is_tensor(name, tensor)
    # Not by attribute: that would run a parametrization once more.
    weight = module._parameters.get("in_proj_weight")
    if weight is None:
        weight = module._parameters.get("q_proj_weight")
    if weight is not None:
        if weight.is_meta:
            check_loaded(module, module, tensor)
        check_like_weight(name, tensor, weight)


def check_loaded(owner: nn.Module, part: nn.Module, x: Tensor) -> None:
    """For a `part` of `owner` whose own parameters are about to be applied to `x`.

    A weight on meta has no values, and torch's matmul can return garbage for it with no error.
    """
    for weight in part._parameters.values():
        if weight is not None and weight.is_meta and not x.is_meta:
            name = next(name for name, other in owner.named_parameters() if other is weight)
            raise not_loaded(name, type(owner).__name__, x)


def not_loaded(name: str, owner: str, x: Tensor) -> ValueError:
    return ValueError(
        f"{name} of a {owner} is on meta, but its input is on {x.device}: load that parameter first"
    )


def check_like_weight(name: str, tensor: Tensor, weight: Tensor) -> None:
    if tensor.device != weight.device:
        raise ValueError(
            f"{name} is on {tensor.device} but the weights are on {weight.device}: "
            "move them to one device"
        )
    if tensor.dtype != weight.dtype and not (cast_dtype(tensor) and cast_dtype(weight)):
        raise TypeError(
            f"{name} is {tensor.dtype} but the weights are {weight.dtype}: "
            "cast them to one dtype, or use autocast, which leaves float64 alone"
        )


def _check_mask(name: str, mask: Tensor, query_name: str, query: Tensor) -> None:
    check_is_tensor(name, mask)
    if mask.is_nested:
        raise ValueError(f"{name} must be a dense tensor, got a nested one: pad it")
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be bool (True is masked) or floating-point (added), got {mask.dtype}"
        )
    if mask.device != query.device:
        raise ValueError(
            f"{name} is on {mask.device} but {query_name} is on {query.device}: "
            "move them to one device"
        )


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)
