"""Pictures of attention weights. matplotlib is imported only when one is drawn."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fastattn.checks.arguments import check_tensors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CELL = 0.28  # inches, until a panel would outgrow LARGEST_PANEL
LARGEST_PANEL = 16.0
FONT_SIZE = 9.0


def plot_attention(
    weights: Any, source_tokens: Sequence[Any], target_tokens: Sequence[Any]
) -> "Figure":
    """Draw one sentence's alignment matrix, or a grid of its heads on one colour scale.

    Args:
        weights: A (target, source) or (heads, target, source) tensor or array, on any device.
        source_tokens: The labels of the columns. They are drawn as they are, never as TeX.
        target_tokens: The labels of the rows.

    Returns:
        A figure that pyplot doesn't hold, so it needs no display and no closing. Call its
        `savefig`, or leave it as the last value of a notebook's cell.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "plot_attention needs matplotlib: pip install '.[plot]' in a clone of fastattn"
        ) from error

    source, target = (
        _labels("source_tokens", source_tokens),
        _labels("target_tokens", target_tokens),
    )
    matrices = _matrices(weights, len(target), len(source))
    heads = matrices.reshape(-1, len(target), len(source))
    columns = len(heads) if len(heads) <= 4 else math.ceil(math.sqrt(len(heads) * 2))
    rows = math.ceil(len(heads) / columns)

    cell = min(CELL, LARGEST_PANEL / max(len(source) * columns, len(target) * rows, 1) * 2)
    text: dict[str, Any] = {
        "fontsize": FONT_SIZE * min(1, cell / 0.15),
        "usetex": False,
        "parse_math": False,
    }
    left, top = (text["fontsize"] / 100 * max(map(len, side)) for side in (target, source))
    width = columns * (max(len(source) * cell, 0.8) + 0.2) + left + 1.2
    height = rows * (max(len(target) * cell, 0.8) + top + 0.5) + 0.2
    figure = Figure(figsize=(width, height), layout="compressed")

    highest = float(heads.nan_to_num(0.0, 0.0, 0.0).max()) or 1.0
    panels = [figure.add_subplot(rows, columns, i + 1) for i in range(len(heads))]
    for index, (panel, head) in enumerate(zip(panels, heads, strict=True)):
        image = panel.imshow(
            head.numpy(), cmap="Blues", vmin=0, vmax=highest, interpolation="nearest"
        )
        panel.xaxis.tick_top()
        panel.set_xticks(range(len(source)), source, rotation=90, **text)
        panel.set_yticks(range(len(target)), target, **text)
        panel.tick_params(length=0, labelleft=index % columns == 0)
        if matrices.dim() == 3:
            panel.set_xlabel(f"head {index}", fontsize=FONT_SIZE)
    figure.colorbar(image, ax=panels, aspect=20 * rows).ax.tick_params(labelsize=FONT_SIZE)
    return figure


def _labels(name: str, tokens: Any) -> list[str]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(tokens, (str, bytes, set, Mapping)) or not hasattr(tokens, "__iter__"):
        raise TypeError(f"{name} must be a sequence of tokens, got {type(tokens).__name__}")
    # A newline or a tab is a token too, and has no glyph.
    labels = [text if text.isprintable() else repr(text)[1:-1] for text in map(str, tokens)]
    if not labels:
        raise ValueError(f"{name} must hold at least one token, got none")
    return labels


def _matrices(weights: Any, targets: int, sources: int) -> torch.Tensor:
    if weights is None:
        raise TypeError("weights must be a tensor, got None: call the layer with need_weights=True")
    try:
        if isinstance(weights, (list, tuple)) and weights and isinstance(weights[0], torch.Tensor):
            weights = torch.stack(list(weights))  # a decoder loop's rows
        elif hasattr(weights, "__array_interface__"):
            weights = weights.tolist()  # torch refuses a flipped array's strides
        matrices = torch.as_tensor(weights)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"weights must be a tensor, an array or rows of one length, got a "
            f"{type(weights).__name__} that isn't: {error}"
        ) from None
    check_tensors({"weights": matrices}, {})
    if matrices.is_complex() or matrices.is_meta:
        raise TypeError(
            f"weights must hold real numbers, got {matrices.dtype} on {matrices.device}"
        )
    if (
        matrices.dim() not in (2, 3)
        or matrices.shape[-2:] != (targets, sources)
        or not len(matrices)
    ):
        raise ValueError(
            f"weights must have shape (target, source) = {(targets, sources)} to match "
            "target_tokens and source_tokens, or (heads, target, source), got "
            f"{tuple(matrices.shape)}: pick one sentence of a batch, and cut its padding"
        )
    return matrices.detach().float().cpu()
