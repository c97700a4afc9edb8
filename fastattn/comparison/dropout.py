"""The kernels draw other masks than torch: so nothing is dropped, or stock gets our masks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from fastattn.backend import use_backend
from fastattn.comparison.call import Call, seed_all
from fastattn.testing import revealed_masks
from fastattn.testing.strict_interpreter import skipping

# Dropout is compiled in or out. This rate takes the kernels that training takes, and drops nothing.
IDLE_RATE = 1e-30
# A layer's modules that drop, in the order in which they run.
DROPOUTS = {
    nn.TransformerEncoderLayer: ("self_attn", "dropout1", "dropout", "dropout2"),
    nn.TransformerDecoderLayer: (
        "self_attn", "dropout1", "multihead_attn", "dropout2", "dropout", "dropout3",
    ),
}  # fmt: skip


def make_deterministic(
    ours: nn.Module, stock: nn.Module, call: Call, idle: list[str]
) -> Iterator[str]:
    """Drop nothing. Yields notes on how.

    In the modules named in `idle`, dropout still runs.
    """
    rates = [rate for name in idle for rate in _dropout_rates(ours.get_submodule(name))]
    for module, name in (*_dropout_rates(ours), *_dropout_rates(stock)):
        setattr(module, name, 0.0)
    if not call.train:
        return
    if _is_random(stock, call):
        ours.eval(), stock.eval()
        yield "The model is random even with its dropout rates at 0, so it is judged in eval mode."
    elif rates:
        for module, name in rates:
            setattr(module, name, IDLE_RATE)
        yield "The judged kernels have dropout compiled in, at a rate that drops nothing."


def _dropout_rates(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The attributes that hold a rate above 0."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and "Drop" in type(module).__name__)
            if is_rate and isinstance(value, float) and value > 0:
                yield module, name


def _is_random(stock: nn.Module, call: Call) -> bool:
    outputs = []
    for seed in (0, 1):
        seed_all(seed)
        with use_backend("reference"):
            outputs.append([t.detach() for t in call.copied().forward(stock).outputs.values()])
    pairs = zip(*outputs, strict=False)
    return not all(a.is_nested or torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)


def share_masks(ours: nn.Module, stock: nn.Module, call: Call) -> None:
    """Make `stock` drop what `ours` does after `seed_all(0)`.

    Its layers are torch's. Each runs once, padded, on the (batch, length) of the first input.
    """
    if any(getattr(module, "unpad", None) for module in ours.modules()):
        raise ValueError("the dropout masks of packed tokens can't be revealed: pass unpad=False")
    seed_all(0)
    with skipping(), _Draws() as mode, saved_tensors_hooks(mode.note_saved, _unchanged):
        call.copied().forward(ours)
    places = [(layer, name) for layer in stock.modules() for name in DROPOUTS.get(type(layer), ())]
    if len(mode.draws) != len(places):
        raise RuntimeError(f"the step drew {len(mode.draws)} dropout masks, not {len(places)}")
    batch, length = next(iter(call.inputs().values())).shape[:2]
    for (layer, name), draw in zip(places, mode.draws, strict=True):
        module = layer.get_submodule(name)
        rate: Any = module.dropout if name.endswith("attn") else module.p
        if draw.dtype != torch.bool:
            draw = _mask_of(draw, layer, name, (batch, length), rate)
        if name.endswith("attn"):
            vars(module)["forward"] = partial(_attend, module, partial(_drop, draw, rate))
            vars(module)["dropout"] = 0.0
        else:
            vars(module)["forward"] = partial(_drop, draw, rate)


class _Draws(TorchFunctionMode):
    """A kernel saves its seed for backward, so a saved-tensor hook sees it. Where PyTorch drops, on
    the reference backend or after a handover, this mode reveals the mask before it is drawn."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Tensor] = []  # for each dropout: a kernel's seed, or PyTorch's bool mask

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        sdpa = F.scaled_dot_product_attention
        if func is F.dropout and kwargs["training"] and kwargs["p"] > 0:
            reveal: Callable[..., Tensor] = revealed_masks.next_dropout_keep
        elif func is sdpa and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            reveal = revealed_masks.next_sdpa_keep
        else:
            return func(*args, **kwargs)
        # What these save, a seed or a mask of PyTorch's own, must not be taken for ours.
        with saved_tensors_hooks(Tensor.detach, _unchanged):
            self.draws.append(reveal(func, *args, **kwargs))
            return func(*args, **kwargs)

    def note_saved(self, saved: Tensor) -> Tensor:
        if saved.dtype == torch.int64 and saved.shape == (1,):
            self.draws.append(saved)
        return saved.detach()


def _mask_of(seed: Tensor, layer: Any, name: str, tokens: tuple[int, int], rate: float) -> Tensor:
    (batch, length), (hidden, width) = tokens, layer.linear1.weight.shape
    if name.endswith("attn"):
        scores = batch, layer.self_attn.num_heads, length, length
        return revealed_masks.attention_keep(scores, rate, str(seed.device), seed)
    x = layer.linear1.weight.new_empty(batch, length, width)
    if name == "dropout":
        return revealed_masks.feed_forward_keep(x, hidden, "relu", rate, seed)
    return revealed_masks.add_layer_norm_keep(x, rate, seed)


def _drop(keep: Tensor, rate: float, x: Tensor) -> Tensor:
    return x * keep.reshape(x.shape) * (1 / (1 - rate))


def _attend(
    module: Any, drop: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor,
    **masks: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Torch's own attention weights, then `drop` and the rest of the formula."""
    options: dict[str, Any] = masks | {"need_weights": True, "average_attn_weights": False}
    _, weights = nn.MultiheadAttention.forward(module, query, key, value, **options)
    values = F.linear(value, module.in_proj_weight.chunk(3)[2], module.in_proj_bias.chunk(3)[2])
    heads = drop(weights) @ values.unflatten(2, (module.num_heads, -1)).transpose(1, 2)
    return module.out_proj(heads.transpose(1, 2).flatten(2)), None


def _unchanged(saved: Tensor) -> Tensor:
    return saved
